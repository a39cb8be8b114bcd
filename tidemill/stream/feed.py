"""Where a stream's changes come from."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec

from tidemill import plugins
from tidemill.errors import InputError
from tidemill.formats.debezium import Debezium
from tidemill.protocol.change import Change
from tidemill.protocol.state import State

FORMATS = {"debezium": Debezium}


class Input(msgspec.Struct, frozen=True):
    location: str
    format: str = "debezium"
    until_idle: bool = False
    settings: dict[str, Any] = {}
    """The feed's section of the profile, with its ${NAMES} still to be filled in."""


class Message(NamedTuple):
    data: bytes
    place: str
    offset: int = 0
    """Orders the messages of one second, in a format that has no log position."""


class Batch(NamedTuple):
    changes: list[Change]
    commit: Callable[[], None] | None = None
    """Call it once these changes and all earlier ones are written, and no sooner."""


class Feed(ABC):
    is_shared = False
    """Several readers of one input split it between them."""

    def __init__(self, input: Input, state: State) -> None:
        self.input = input
        self.counts: Counter[str] = Counter()
        self._format = FORMATS[input.format](state.job)
        self._error: InputError | None = None

    def poll(self, limit: int) -> Batch | None:
        """Return up to about `limit` messages' changes, waiting briefly. None ends the feed."""
        if self._error:
            raise self._error
        return self._poll(limit)

    @abstractmethod
    def _poll(self, limit: int) -> Batch | None: ...

    @abstractmethod
    def close(self) -> None: ...

    def _decode(self, messages: Iterable[Message], commit: Callable[[], None] | None) -> Batch:
        """Decode the messages. Those before a bad one are applied, but not committed."""
        changes: list[Change] = []
        for message, place, _ in messages:
            try:
                decoded = self._format.decode(message, place)
            except InputError as error:
                self._error = InputError(f"{place}: {error}")
                return Batch(changes)
            changes += decoded
            self.counts["skipped"] += not decoded
        return Batch(changes, commit)


def feed_class(input: Input) -> type[Feed]:
    scheme, is_url, _ = input.location.partition("://")
    kind: type[Feed] = plugins.load("feed", scheme if is_url else "file")
    return kind
