"""Where a stream's changes come from."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from time import sleep
from typing import Any, NamedTuple

import msgspec

from tidemill import plugins
from tidemill.errors import InputError
from tidemill.formats.event import Message
from tidemill.formats.messages import Decoder, WrongFormat
from tidemill.protocol.change import Change, arrival, split_version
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

    @property
    def name(self) -> str:
        """Its location, without any user or password."""
        return re.sub(r"(?<=://).*@", "", self.location)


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
        self.carried: set[str] = set()
        """The sources that it has given changes of."""
        self._times: dict[str, int] = {}
        """By partition, a time before which all that arrived has been given."""

    def poll(self, limit: int) -> Batch | None:
        """Return up to about `limit` messages' changes, waiting briefly. None ends the feed."""
        if self._error:
            raise self._error
        return self._poll(limit)

    def partitions(self) -> list[str]:
        """Name all of the input's partitions, whoever reads them."""
        return [""]

    def progress(self) -> dict[str, int]:
        """Say how far this reader has got in each of its partitions, by time of arrival."""
        return dict(self._times)

    def position(self, partition: str) -> str:
        """Describe the place that this reader has got to."""
        return ""

    @abstractmethod
    def _poll(self, limit: int) -> Batch | None: ...

    @abstractmethod
    def close(self) -> None: ...

    def _decode(self, messages: Iterable[Message], commit: Callable[[], None] | None) -> Batch:
        """Messages before one that stops the stream are applied, but not committed."""
        changes: list[Change] = []
        times: dict[str, int] = {}
        try:
            for message in messages:
                made, time = self._changes(message)
                changes += made
                if made:
                    self.carried.add(made[0].source)
                    # The least, in case the arrivals are only roughly in order.
                    times[message.partition] = min(time, times.get(message.partition, time))
            self._times |= times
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

    def _changes(self, message: Message) -> tuple[list[Change], int]:
        """Also returns when the message arrived."""
        changes, time = list[Change](), message.time_ms
        try:
            if sources := self._decoder.event_sources(message.origin):
                changes = self._decoder.events(sources, message)
                time = arrival(changes[0]) if changes else time
            else:
                for event, made in self._decoder.decode(message):
                    if self._restarts.is_current(event, split_version(made[0].version)[1]):
                        changes += made
                        time = event.time_ms if type(event.time_ms) is int else time
        except (Restarted, WrongFormat):
            raise
        except InputError as error:
            self._letters.add(self._letter(message, error), error)
            self.counts["rejected"] += 1
            return [], time
        self.counts["skipped"] += not changes
        return changes, time

    def _letter(self, message: Message, error: InputError) -> MessageLetter:
        how = message.data, self.input.format, message.offset, self._state.job.epoch
        if not self._decoder.event_sources(message.origin):
            return MessageLetter(message.place, "decode", str(error), *how)
        return MessageLetter(
            message.place, "decode", str(error), *how, message.origin, message.time_ms
        )


class NoFeed(Feed):
    """For a job whose sources are all polled."""

    def partitions(self) -> list[str]:
        return []

    def _poll(self, limit: int) -> Batch | None:
        sleep(0.1)
        return None if self.input.until_idle else Batch([])

    def close(self) -> None:
        pass


def feed_class(input: Input) -> type[Feed]:
    if not input.location:
        return NoFeed
    scheme, is_url, _ = input.location.partition("://")
    kind: type[Feed] = plugins.load("feed", scheme if is_url else "file")
    return kind
