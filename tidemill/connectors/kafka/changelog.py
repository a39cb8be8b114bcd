"""A table as a compacted topic: the last message of each key is its row, or a tombstone."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import msgspec
from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaError,
    KafkaException,
    Producer,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    ConfigResource,
    NewTopic,
    OffsetSpec,
)

from tidemill.core.sink import Update
from tidemill.model.errors import InputError, Rejected, TidemillError
from tidemill.model.records import Record
from tidemill.model.schemas import Table

TIMEOUT_S = 10
HEADER = "tidemill"
EARLIEST = OffsetSpec.earliest()  # type: ignore[no-untyped-call]
REGISTRY = "schema.registry.url", "schema.registry.basic.auth.user.info"
# Java's partitioner, so that Kafka Streams can join the topic with others.
DEFAULTS = {"message.timeout.ms": TIMEOUT_S * 1000, "partitioner": "murmur2_random"}
FIXED = {"enable.idempotence": True, "allow.auto.create.topics": False}
OF_ONE_MESSAGE = KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.INVALID_RECORD
LASTING = (
    KafkaError._AUTHENTICATION,
    KafkaError._INVALID_ARG,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.POLICY_VIOLATION,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.TOPIC_EXCEPTION,
)

log = logging.getLogger("tidemill")


class Header(msgspec.Struct, frozen=True):
    """What another job needs, beside a message's value, to read the topic as a source."""

    table: str
    ticket: int
    key: dict[str, Any]


class JsonRows:
    def encode(self, record: Record) -> bytes:
        return msgspec.json.encode(record)

    def decode(self, data: bytes) -> Record:
        return msgspec.json.decode(data, type=Record)


class Changelog:
    """The part of the `kafka` sink that takes rows."""

    def __init__(
        self, brokers: str, topic: str, settings: Mapping[str, Any], table: Table, is_avro: bool
    ) -> None:
        self._topic, self._table, self._rows = topic, table, JsonRows()
        self._settings = {n: v for n, v in settings.items() if n not in REGISTRY}
        self._settings |= {"bootstrap.servers": brokers, "log_level": 0, "error_cb": self._note}
        self._trouble: Any = None
        self._is_checked = False
        if is_avro:
            from tidemill.formats.avro import Registry
            from tidemill.formats.avro_rows import AvroRows

            if not settings.get(REGISTRY[0]):
                raise TidemillError(f"Avro needs `{REGISTRY[0]}` in its `settings`")
            registry = Registry(*(settings.get(name, "") for name in REGISTRY))
            self._rows = AvroRows(table, registry, f"{topic}-value")  # type: ignore[assignment]
        with self._translating():
            self._producer = Producer(DEFAULTS | self._settings | FIXED)
            self._admin = AdminClient(self._settings)

    def prepare(self) -> str:
        """A topic counts as new once it has more partitions, or has lost its first messages.

        Compaction leaves the first offsets as they are. Retention and a purge move them.
        """
        with self._translating():
            try:
                found = self._describe()
            except KafkaException as error:
                if error.args[0].code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                    raise
                found = self._create()
            wanted = {TopicPartition(self._topic, p.id): EARLIEST for p in found.partitions}
            asked = self._admin.list_offsets(wanted, request_timeout=TIMEOUT_S)
            dropped = sum(each.result().offset for each in asked.values())
        if not self._is_checked:
            self._check_policy()
        return f"{found.topic_id} with {len(found.partitions)} partitions, from {dropped}"

    def write(self, updates: Sequence[Update]) -> None:
        rejected, errors = dict[bytes, str](), list[Any]()

        def note(error: Any, message: Any) -> None:
            if error and error.code() in OF_ONE_MESSAGE:
                rejected[message.key()] = error.str()
            elif error:
                errors.append(error)

        with self._translating():
            for each in updates:
                header = msgspec.json.encode(Header(self._table.name, each.ticket, each.key))
                try:
                    value = None if each.record is None else self._rows.encode(each.record)
                    self._producer.produce(
                        self._topic, value, each.id, on_delivery=note, headers=[(HEADER, header)]
                    )
                except InputError as error:
                    rejected[each.id] = str(error)
                except KafkaException as error:
                    if error.args[0].code() not in OF_ONE_MESSAGE:
                        raise
                    rejected[each.id] = error.args[0].str()
            if self._producer.flush(2 * TIMEOUT_S):
                raise TimeoutError("Kafka did not answer")
            if errors:
                raise KafkaException(errors[0])
        if rejected:
            raise Rejected(rejected)

    def held(self) -> Iterator[tuple[bytes, Record | None]]:
        reading = {"group.id": "tidemill", "enable.auto.commit": False}
        reading |= {"enable.partition.eof": True, "allow.auto.create.topics": False}
        with self._translating(), closing(Consumer(self._settings | reading)) as consumer:
            known = consumer.list_topics(self._topic, TIMEOUT_S).topics[self._topic]
            if known.error and known.error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                raise KafkaException(known.error)
            left = set(known.partitions)
            consumer.assign([TopicPartition(self._topic, n, OFFSET_BEGINNING) for n in left])
            while left:
                if (message := consumer.poll(TIMEOUT_S)) is None:
                    raise TimeoutError("Kafka did not answer")
                if not (error := message.error()):
                    yield message.key() or b"", self._record(message.value())
                elif error.code() == KafkaError._PARTITION_EOF:
                    left.discard(message.partition() or 0)
                else:
                    raise KafkaException(error)

    def close(self) -> None:
        """Nothing that is still queued may arrive after what is sent next."""
        self._producer.purge(blocking=False)
        self._producer.flush(0)

    def _record(self, value: bytes | None) -> Record | None:
        with suppress(InputError, ValueError):
            return None if value is None else self._rows.decode(value)
        return {}  # someone else's message, which equals no row

    def _describe(self) -> Any:
        asked = self._admin.describe_topics(
            TopicCollection([self._topic]), request_timeout=TIMEOUT_S
        )
        return asked[self._topic].result()

    def _create(self) -> Any:
        topic = NewTopic(self._topic, config={"cleanup.policy": "compact"})
        try:
            self._admin.create_topics([topic], request_timeout=TIMEOUT_S)[self._topic].result()
        except KafkaException as error:
            if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise
        self._producer.list_topics(self._topic, TIMEOUT_S)
        return self._describe()

    def _check_policy(self) -> None:
        [asked] = self._admin.describe_configs([ConfigResource("topic", self._topic)]).values()
        with suppress(KafkaException, TimeoutError):  # this needs a privilege of its own
            if "delete" in asked.result(TIMEOUT_S)["cleanup.policy"].value:
                log.warning("%s will drop old rows: set its cleanup.policy to compact", self._topic)
        self._is_checked = True

    def _note(self, error: Any) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._trouble = error

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as failure:
            with suppress(AttributeError):
                self._producer.poll(0)  # which delivers the reason for a timeout
            error = failure.args[0]
            if self._trouble and self._trouble.code() in LASTING:
                error = self._trouble
            kind = TidemillError if error.code() in LASTING else ConnectionError
            raise kind(f"Kafka: {error.str()}") from None
