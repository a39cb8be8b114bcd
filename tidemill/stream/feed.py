"""Where a stream's changes come from."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec

from tidemill.errors import InputError
from tidemill.formats.debezium import Debezium
from tidemill.protocol.change import Change
from tidemill.protocol.state import State

FORMATS = {"debezium": Debezium}


class Input(msgspec.Struct, frozen=True):
    location: str
    format: str = "debezium"
    until_idle: bool = False
    share: int = 0
    shares: int = 1
    """Several readers split an input, and this one reads share number `share`."""


class Batch(NamedTuple):
    changes: list[Change]
    commit: Callable[[], None] | None = None
    """Call it once these changes and all earlier ones are written, and no sooner."""


class Feed(ABC):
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

    def _decode(self, messages: Iterable[tuple[bytes, str]], commit: Callable[[], None]) -> Batch:
        """Decode each (message, place). Those before a bad one are applied, but not committed."""
        changes: list[Change] = []
        for message, place in messages:
            try:
                decoded = self._format.decode(message, place)
            except InputError as error:
                self._error = InputError(f"{place}: {error}")
                return Batch(changes)
            changes += decoded
            self.counts["skipped"] += not decoded
        return Batch(changes, commit)
