"""Where a stream's changes come from."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec

from tidemill import plugins
from tidemill.errors import InputError
from tidemill.formats.event import Message
from tidemill.formats.messages import Decoder, WrongFormat
from tidemill.protocol.change import Change, split_version
from tidemill.protocol.letters import DeadLetters, MessageLetter
from tidemill.protocol.state import State
from tidemill.stream.restarts import Restarted, Restarts


class Input(msgspec.Struct, frozen=True):
    location: str
    format: str = "debezium"
    until_idle: bool = False
    settings: dict[str, Any] = {}
    """The feed's section of the profile, with its ${NAMES} still to be filled in."""
    error_budget: int = 0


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
        self._state = state
        self._decoder = Decoder(state.job, input.format, state.job.epoch)
        self._letters = DeadLetters(state, input.error_budget)
        self._restarts = Restarts(state)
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
        """Messages before one that stops the stream are applied, but not committed."""
        changes: list[Change] = []
        try:
            for message in messages:
                changes += self._changes(message)
        except InputError as error:
            self._error = InputError(f"{message.place}: {error}")
            return Batch(changes)
        finally:
            for column in self._decoder.ignored:
                self.counts[f"ignored:{column}"] = 1
            for table in self._decoder.other_tables:
                self.counts[f"other:{table}"] = 1
        mark = self._restarts.saving() if changes else b""

        def then() -> None:
            self._restarts.save(mark)
            if commit:
                commit()

        return Batch(changes, commit and then)

    def _changes(self, message: Message) -> list[Change]:
        try:
            changes = [
                change
                for event, made in self._decoder.decode(message)
                if self._restarts.is_current(event, split_version(made[0].version)[1])
                for change in made
            ]
        except (Restarted, WrongFormat):
            raise
        except InputError as error:
            origin = self.input.format, message.offset, self._state.job.epoch
            self._letters.add(
                MessageLetter(message.place, "decode", str(error), message.data, *origin), error
            )
            self.counts["rejected"] += 1
            return []
        self.counts["skipped"] += not changes
        return changes


def feed_class(input: Input) -> type[Feed]:
    scheme, is_url, _ = input.location.partition("://")
    kind: type[Feed] = plugins.load("feed", scheme if is_url else "file")
    return kind
