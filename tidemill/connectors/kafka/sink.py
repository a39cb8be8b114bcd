"""A message for each alert, with the alert's id as its key."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import msgspec
from confluent_kafka import Producer

from tidemill.core.sink import Sink, Update
from tidemill.model.errors import TidemillError
from tidemill.model.settings import expand

TIMEOUT_S = 10


class KafkaSink(Sink):
    takes_rows = False

    def open(self) -> None:
        settings = {"message.timeout.ms": TIMEOUT_S * 1000, "log_level": 0}
        settings |= expand(self.options.settings)
        self._producer = Producer(settings | {"bootstrap.servers": urlsplit(self.url).netloc})

    def write(self, updates: Sequence[Update]) -> None:
        outcomes, topic = list[Any](), urlsplit(self.url).path.strip("/")
        for each in updates:
            value = msgspec.json.encode(each.record)
            self._producer.produce(
                topic, value, each.id, on_delivery=lambda e, _: outcomes.append(e)
            )
        self._producer.flush(2 * TIMEOUT_S)
        if (error := next(filter(None, outcomes), None)) or len(outcomes) < len(updates):
            raise TidemillError(error.str() if error else "Kafka did not answer")
