"""Kafka topics, read by a consumer group whose offsets live in the store, beside the rows.

A broker forgets the offsets of a quiet group, and that would hide a loss. It gets a copy of them
all the same, for the tools that watch lag.
"""

import logging
import re
import time
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_END,
    Consumer,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, ConfigResource  # type: ignore[attr-defined]
from pydantic import BaseModel

from tidemill.connectors.kafka.changelog import HEADER, REGISTRY, Header
from tidemill.connectors.kafka.tombstones import Tombstones
from tidemill.core.feed import Batch, Feed
from tidemill.core.source import Source
from tidemill.formats import debezium
from tidemill.formats.json import decode_json
from tidemill.formats.message import Message, RowChange, published
from tidemill.model.errors import InputError, Unreachable
from tidemill.model.times import now_ms
from tidemill.state.layout import OFFSETS, TOPIC_ID

WAIT_S = 15
IDLE_S = 0.1
IDS_S = 5
RELOAD = "Run `tidemill full` on a new snapshot, then `tidemill stream --from-start`"
NEW_KEY = "__debezium.newkey"
DEFAULTS = {
    "session.timeout.ms": 10_000,  # how long a killed reader keeps its partitions
    "heartbeat.interval.ms": 1000,
    "topic.metadata.refresh.interval.ms": 10_000,  # how soon a new partition is found
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 50,
}
FIXED = {
    "enable.auto.commit": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
    "partition.assignment.strategy": "roundrobin",
}
REFUSALS = (
    KafkaError._AUTHENTICATION,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
)

Offsets = dict[tuple[str, int], int]
log = logging.getLogger("tidemill")


class KafkaFeed(Feed):
    is_shared = True

    def open(self) -> None:
        input, state = self.input, self._state
        if not (url := re.fullmatch(r"kafka://([^/@]+)/([\w.-]+(?:,[\w.-]+)*)", input.location)):
            raise InputError("a Kafka input is spelled kafka://HOST:PORT/TOPIC[,TOPIC...]")
        self._brokers, self._topics = url[1], url[2].split(",")
        self._read: Offsets = {}
        self._written: deque[Offsets] = deque()
        self._trouble, own = "", {name: self.params.pop(name, "") for name in REGISTRY}
        self._registry: Any = None
        self._registry_settings = list(own.values())
        self._tombstones = Tombstones()
        self._ids: dict[str, bytes] = {}
        self._compacted: dict[str, bool] = {}
        self._ids_due = 0.0
        settings = {**DEFAULTS, "group.id": f"tidemill-{state.job.name}-{self._reader_id}"}
        settings |= self.params | FIXED | {"bootstrap.servers": self._brokers}
        try:
            quiet = logging.getLogger(__name__)
            self._consumer = Consumer(settings, logger=quiet, error_cb=self._note)
            self._admin = AdminClient(
                self.params | {"bootstrap.servers": self._brokers}, logger=quiet
            )
        except KafkaException as error:
            raise InputError(f"the profile's kafka section: {error.args[0].str()}") from None
        try:
            cluster = self._consumer.list_topics(timeout=WAIT_S)
            self._row = partial(OFFSETS.join, self._reader_id, str(cluster.cluster_id))
            self._partitions = [
                f"{topic}[{number}]"
                for topic in set(self._topics) & cluster.topics.keys()
                for number in cluster.topics[topic].partitions
            ]
            self._check_ids()
            self._ends = self._find_ends(cluster.topics)
            self._consumer.subscribe(self._topics, on_assign=self._assign)
        except KafkaException as error:
            self.close()  # which delivers the reason
            reason = self._trouble or error.args[0].str()
            raise Unreachable(f"Kafka at {self._brokers}: {reason}") from None
        except BaseException:
            self.close()
            raise

    def partitions(self) -> list[str]:
        return self._partitions

    def progress(self) -> dict[str, int]:
        """Silence may mean that the broker is out of reach, so ask it where each partition ends."""
        now, ours = now_ms(), self._consumer.assignment()
        asked = [TopicPartition(each.topic, each.partition, OFFSET_END) for each in ours]
        with suppress(KafkaException):
            for end in self._consumer.offsets_for_times(asked, 1) if asked else ():
                if not end.error and 0 <= end.offset <= self._read.get(
                    (end.topic, end.partition), -1
                ):
                    self._times[f"{end.topic}[{end.partition}]"] = now
        names = (f"{each.topic}[{each.partition}]" for each in ours)
        return {name: self._times[name] for name in names if name in self._times}

    def position(self, partition: str) -> str:
        offsets = {"{}[{}]".format(*each): f"offset {at}" for each, at in self._read.items()}
        return offsets.get(partition, "")

    def read(self, limit: int) -> Batch | None:
        self._tell_broker()
        if time.monotonic() > self._ids_due:
            self._check_ids()
        if (first := self._consumer.poll(IDLE_S)) is None:  # a tombstone is falsy
            return None if self.input.until_idle and self._is_at_end() else Batch([])
        messages, reached = list[Message | RowChange](), {}
        for each in first, *self._consumer.consume(limit - 1, 0):
            error, partition = each.error(), (each.topic() or "", each.partition() or 0)
            if error and error.code() != KafkaError._PARTITION_EOF:
                self._check(error, partition)
                continue
            offset = each.offset() or 0
            if self.input.until_idle and offset >= (end := self._ends.get(partition, 0)):
                self._consumer.pause([TopicPartition(*partition)])
                if end:
                    messages += self._tombstones.release(partition)
                    reached[partition] = end
            elif error:
                messages += self._tombstones.release(partition)
                reached[partition] = offset  # past any transaction markers
            elif (headers := each.headers()) and (header := dict(headers).get(HEADER)):
                messages.append(self._of_changelog(each, partition, header))
                reached[partition] = offset + 1
            else:
                messages += self._tombstones.take(
                    partition, self._message(each, partition), each.key()
                )
                reached[partition] = offset + 1
        reached |= self._tombstones.held_at()
        self._read |= reached
        return self.batch(messages, partial(self._commit, reached))

    def close(self) -> None:
        self._tell_broker()
        self._consumer.close()

    def _message(self, each: Any, partition: tuple[str, int]) -> Message:
        name, offset = "{}[{}]".format(*partition), each.offset()
        origin: tuple[str, ...] = partition[:1]
        data, key = self._as_json(each.value() or b"null"), b""
        if data == b"null" and self._tombstones.is_alone(partition, each.key()):
            is_change = self.input.format == "debezium" and not self._decoder.event_sources(origin)
            if is_change and (origin := self._deleted_from(partition[0])):
                key = self._as_json(each.key())
        elif self._decoder.foreign_keys and (new := dict(each.headers() or ()).get(NEW_KEY)):
            data = debezium.with_new_key(data, self._as_json(new))
        time_ms = max(0, each.timestamp()[1])
        return Message(
            data, f"{name}@{offset}", offset, origin or partition[:1], time_ms, name, key
        )

    def _of_changelog(
        self, each: Any, partition: tuple[str, int], header: Any
    ) -> Message | RowChange:
        """Read a row that another job has sent. Its source is named as its table or the topic."""
        name, value = "{}[{}]".format(*partition), each.value()
        data, place = self._as_json(value or b"null"), f"{name}@{each.offset()}"
        message = Message(data, place, each.offset(), partition[:1], each.timestamp()[1], name)
        try:
            about = msgspec.json.decode(header, type=Header)
            row = decode_json(data) if value else about.key
        except (InputError, ValueError):
            return message  # which the decoder will refuse
        if self._decoder.event_sources(message.origin) or not isinstance(row, dict):
            return message
        sources = self._state.job.captured_by(self.input.upstream)
        table = about.table if any(s.name_for(about.table) for s in sources) else partition[0]
        if value and value[0]:  # in Avro, a JSON field is text already
            ours = (source.types.items() for source in sources if source.name_for(table))
            for field in {field for types in ours for field, kind in types if kind.is_nested}:
                if isinstance(row.get(field), str):  # or it would be parsed again
                    row[field] = msgspec.json.encode(row[field]).decode()
        return published(table, row, not value, about.ticket, place, name)

    def _as_json(self, data: bytes) -> bytes:
        if data[0] or len(data) < 5:  # Avro begins with a zero, and the id of its schema
            return data
        if not self._registry:
            from tidemill.formats.avro import Registry

            if not self._registry_settings[0]:
                raise InputError(f"this may be Avro: set `{REGISTRY[0]}` in the profile's `kafka`")
            self._registry = Registry(*self._registry_settings)
        return bytes(self._registry.as_json(data))

    def _deleted_from(self, topic: str) -> tuple[str, ...]:
        """Name the table that a tombstone in a topic deletes from, if it is one of the job's."""
        sources = self._state.job.captured_by(self.input.upstream)
        *databases, table = topic.split(".")
        if any(source.name_for(table, databases[-1:]) for source in sources):
            return (topic,)
        # Debezium's own names for topics have three parts, and so this is another table's.
        if len(databases) > 1 or not self._is_compacted(topic):
            return ()
        if len(sources) != 1:
            raise InputError(
                f"{topic} is compacted, and one of its tombstones may delete from any source: give "
                "each table a topic that is named after it"
            )
        return (sources[0].upstream.replace("*", ""),)

    def _is_compacted(self, topic: str) -> bool:
        if topic not in self._compacted:
            [asked] = self._admin.describe_configs([ConfigResource("topic", topic)]).values()
            try:
                self._compacted[topic] = "compact" in asked.result(WAIT_S)["cleanup.policy"].value
            except (KafkaException, TimeoutError) as error:
                raise InputError(
                    f"Kafka at {self._brokers}: is {topic} compacted? {error}"
                ) from None
        return self._compacted[topic]

    def _check_ids(self) -> None:
        """A topic that was made again may well have grown past our offsets. But it has a new id."""
        self._ids_due = time.monotonic() + IDS_S
        asked = self._admin.describe_topics(TopicCollection(self._topics), request_timeout=2)
        stored = self._state.get(rows := [self._row(topic) for topic in self._topics])
        for topic, row in zip(self._topics, rows, strict=True):
            with suppress(KafkaException):  # the consumer reports what lasts
                id = self._ids[topic] = str(asked[topic].result().topic_id).encode()
                if stored.get(row, {}).get(TOPIC_ID, id) != id:
                    raise InputError(f"the topic {topic} was deleted and made again. {RELOAD}")

    def _find_ends(self, known: dict[str, Any]) -> Offsets:
        """Return the end of each partition that has messages to read."""
        ends, stored = {}, self._stored()
        for topic in self._topics:
            if topic not in known:
                if self.input.until_idle:
                    raise InputError(f"Kafka at {self._brokers} has no topic {topic!r}")
                log.warning("waiting for the topic %r to be created", topic)
                continue
            for number in known[topic].partitions:
                low, high = self._consumer.get_watermark_offsets(
                    TopicPartition(topic, number), WAIT_S
                )
                if not low <= (start := stored.get((topic, number), low)) <= high:
                    raise _lost((topic, number))
                if start < high:
                    ends[topic, number] = high
        return ends

    def _is_at_end(self) -> bool:
        """Other readers may hold some of the partitions."""
        stored = self._stored()
        return all(
            max(self._read.get(p, 0), stored.get(p, 0)) >= end for p, end in self._ends.items()
        )

    def _assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        stored = self._stored()
        self._times.clear()
        self._tombstones = Tombstones()
        for each in partitions:
            each.offset = stored.get((each.topic, each.partition), OFFSET_BEGINNING)
        consumer.assign(partitions)

    def _stored(self) -> Offsets:
        topics = {self._row(topic): topic for topic in self._topics}
        rows = self._state.get(topics)
        return {
            (topics[row], int(n)): int(offset)
            for row in rows
            for n, offset in rows[row].items()
            if n != TOPIC_ID
        }

    def _commit(self, offsets: Offsets) -> None:
        """Store the offsets. That is safe after a rebalance too: all before them is written."""
        rows: dict[bytes, dict[bytes, bytes]] = {}
        for (topic, number), offset in offsets.items():
            rows.setdefault(self._row(topic), {})[b"%d" % number] = b"%d" % offset
            if id := self._ids.get(topic):
                rows[self._row(topic)][TOPIC_ID] = id
        if rows:
            self._state.put(rows)
            self._written.append(offsets)

    def _tell_broker(self) -> None:
        """Only the polling thread may: another would wait for the consumer, for seconds on end."""
        offsets: Offsets = {}
        while self._written:
            offsets |= self._written.popleft()
        if offsets:
            with suppress(KafkaException):
                self._consumer.commit(offsets=[TopicPartition(*p, at) for p, at in offsets.items()])

    def _check(self, error: KafkaError, partition: tuple[str, int]) -> None:
        if error.code() == KafkaError._AUTO_OFFSET_RESET:
            raise _lost(partition)
        self._note(error)
        if error.fatal() or error.code() in REFUSALS:
            raise InputError(f"Kafka at {self._brokers}: {error.str()}")

    def _note(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._trouble = error.str()


class Kafka(Source):
    class Params(BaseModel, extra="allow"):
        """Any settings of librdkafka's consumer. For Avro, also `schema.registry.url` and
        `schema.registry.basic.auth.user.info`.
        """

    feed, can_poll = KafkaFeed, False


def _lost(partition: tuple[str, int]) -> InputError:
    return InputError(
        f"{partition[0]}[{partition[1]}] no longer holds the next unread message: retention took "
        f"it, or the topic is new. {RELOAD}"
    )
