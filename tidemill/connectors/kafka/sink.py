"""The `kafka` sink: a table's changelog, or a message for each alert under the alert's id."""

import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

import msgspec
from confluent_kafka import Producer

from tidemill.connectors.kafka.changelog import TIMEOUT_S, Changelog
from tidemill.core.sink import Sink, Update
from tidemill.model.errors import TidemillError
from tidemill.model.records import Record
from tidemill.model.settings import expand


class KafkaSink(Sink):
    keeps_tickets = False

    def open(self) -> None:
        url, settings = urlsplit(self.url), expand(self.options.settings)
        self._topic = url.path.strip("/")
        if "@" in url.netloc or not re.fullmatch(r"[\w.-]+", self._topic):
            raise TidemillError("a topic is spelled kafka://HOST:PORT/TOPIC")
        if self.table:
            is_avro = self.options.format == "avro"
            self._changelog = Changelog(url.netloc, self._topic, settings, self.table, is_avro)
        else:
            defaults = {"message.timeout.ms": TIMEOUT_S * 1000, "log_level": 0}
            self._producer = Producer(defaults | settings | {"bootstrap.servers": url.netloc})

    def write(self, updates: Sequence[Update]) -> None:
        if self.table:
            self._changelog.write(updates)
        else:
            self._write_alerts(updates)

    def prepare(self) -> str:
        return self._changelog.prepare()

    def held(self) -> Iterator[tuple[bytes, Record | None]]:
        return self._changelog.held()

    def close(self) -> None:
        if self.table:
            self._changelog.close()

    def _write_alerts(self, updates: Sequence[Update]) -> None:
        outcomes = list[Any]()
        for each in updates:
            value = msgspec.json.encode(each.record)
            self._producer.produce(
                self._topic, value, each.id, on_delivery=lambda e, _: outcomes.append(e)
            )
        self._producer.flush(2 * TIMEOUT_S)
        if (error := next(filter(None, outcomes), None)) or len(outcomes) < len(updates):
            raise TidemillError(error.str() if error else "Kafka did not answer")
