"""The half of the `Source` contract that gives a stream its changes and events."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec

from tidemill.core.ordering import Ordering
from tidemill.core.restarts import Restarts
from tidemill.formats import debezium
from tidemill.formats.decoder import Decoder
from tidemill.formats.message import Message, RowChange, Unfollowable
from tidemill.model.change import Change, arrival
from tidemill.model.errors import InputError, TidemillError
from tidemill.model.records import Record
from tidemill.model.settings import expand
from tidemill.model.times import AHEAD_MS, now_ms
from tidemill.state.layout import POSITION
from tidemill.state.letters import DeadLetters
from tidemill.state.state import State
from tidemill.state.values import MessageLetter

NO_MESSAGE = Message(b"", "")


class Input(msgspec.Struct, frozen=True):
    """What `--input` names, and how to read it. It travels to the workers."""

    location: str
    format: str = "debezium"
    until_idle: bool = False
    settings: dict[str, Any] = {}
    """The connector's section of the profile, with its ${NAMES} still to be filled in."""
    error_budget: int = 0
    worker: str = ""
    """The id in the heartbeat of the worker that reads it."""
    upstream: str = ""
    audit: "Input | None" = None
    """The database that its sources' mirrors are compared with."""
    mends: bool = False
    """The audit puts right what it finds."""
    beside: "tuple[Input, ...]" = ()
    """Further inputs that the same stream follows."""

    @property
    def name(self) -> str:
        """Its location, without any user or password."""
        return re.sub(r"(?<=://).*@", "", self.location)


class Batch(NamedTuple):
    changes: list[Change]
    commit: Callable[[], None] | None = None
    """Called once these changes and all earlier ones are written, and no sooner."""


class Feed:
    """Reads one input for one worker. Define `read`, and `open` and `close` if it holds anything.

    The stream's reader polls it from one thread. It may give a change late or twice, but must
    give each at least once: so it starts at the position that it last committed.
    """

    is_shared = False
    """Several readers of one input split it between them."""

    def __init__(self, input: Input, state: State) -> None:
        self.input, self.params, self._state = input, expand(input.settings), state
        self.counts: Counter[str] = Counter()
        self.carried: set[str] = set()
        """The sources that it has given changes of."""
        self.trouble = ""
        """While it waits for its input to come back, why. `status` is then unhealthy."""
        self.latest_ms = 0
        """When the last change that it gave was made upstream, if that is known."""
        self._upstream = upstream = state.job.upstreams[input.upstream]
        self._letters = DeadLetters(state, input.error_budget)
        self._restarts = Restarts(state, upstream)
        self._ordering = Ordering(state, upstream, self._restarts.high)
        self._decoder = Decoder(state.job, input.format, upstream, self._restarts.check_table)
        self._reader_id = state.reader_id()
        if upstream.name:  # whose new epoch, unlike the job's, begins no new generation
            self._reader_id += f"-{upstream.name}-{upstream.epoch}"
        if rereads := state.release().rereads.get(upstream.name):
            self._reader_id += f"-again{rereads}"
        self._error: InputError | None = None
        self._times: dict[str, int] = {}
        """By partition, a time before which all that arrived has been given."""
        self.open()

    def open(self) -> None:
        """Called once, before the first read."""

    def read(self, limit: int) -> Batch | None:
        """Return `self.batch` of up to about `limit` items, waiting briefly if there are none.

        Return None only with `input.until_idle`, once all that was there has been given.
        """
        return self._poll(limit)

    def _poll(self, limit: int) -> Batch | None:
        """What a feed that was written for Tidemill 0.1 defines in place of `read`."""
        raise TidemillError(f"{type(self).__name__} must define read(limit)")

    def close(self) -> None:
        """Called once at the end, after a failure too."""

    def partitions(self) -> list[str]:
        """Name all of the input's partitions, whoever reads them."""
        return [""]

    def progress(self) -> dict[str, int]:
        """Say how far this reader has got in each of its partitions, by time of arrival."""
        return dict(self._times)

    def position(self, partition: str) -> str:
        """Describe the place that this reader has got to, for `status`."""
        return ""

    def upsert(self, table: str, record: Record, position: str | int) -> RowChange:
        """Return the item for an insert or an update. The higher position wins."""
        place = f"{self.input.name}@{position}"
        return RowChange("insert", table, (), None, record, None, position=position, place=place)

    def delete(self, table: str, record: Record, position: str | int) -> RowChange:
        """Return the item for a delete of the row with this record's key."""
        place = f"{self.input.name}@{position}"
        return RowChange("delete", table, (), record, None, None, position=position, place=place)

    def saved(self) -> str | None:
        """Return what was last given to `save` for this input, unless positions were forgotten."""
        return POSITION.cell.of(self._state.row(self._position_row()))

    def save(self, position: str) -> None:
        """Keep a position in the store. Call it from a batch's `commit`."""
        self._state.save(POSITION, {self._position_row(): position})

    def poll(self, limit: int) -> Batch | None:
        """As `read`, but raises the error that cut the last batch short."""
        if self._error:
            raise self._error
        return self.read(limit)

    def batch(
        self, items: Iterable[Message | RowChange], commit: Callable[[], None] | None = None
    ) -> Batch:
        """Decode items. Those before one that stops the stream are applied, but not committed."""
        changes: list[Change] = []
        times: dict[str, int] = {}
        self._restarts.refresh()
        now, marks = now_ms(), self._restarts.of_sources
        self._decoder.snapshots = {source: mark.position for source, mark in marks.items()}
        try:
            for item in items:
                made, time = self._changes(item)
                changes += made
                if made:
                    self.carried.add(made[0].source)
                    if time <= now + AHEAD_MS:
                        # The least, in case the arrivals are only roughly in order.
                        times[item.partition] = min(time, times.get(item.partition, now))
            changes += self._ordering.leftovers()
            self._times |= times
        except InputError as error:
            self._error = InputError(f"{item.place}: {error}")
            return Batch(changes)
        finally:
            for note in self._decoder.notes:
                self.counts[note] = 1
        save = self._restarts.saving() if changes and commit else None

        def then() -> None:
            if save:
                save()
            if commit:
                commit()

        return Batch(changes, commit and then)

    _decode = batch  # its name in Tidemill 0.1

    def _position_row(self) -> bytes:
        name = hashlib.sha256(self.input.name.encode()).hexdigest()[:32]
        return POSITION.join(self._reader_id, name)

    def _changes(self, item: Message | RowChange) -> tuple[list[Change], int]:
        """Also returns when the item arrived."""
        decoder, changes = self._decoder, list[Change]()
        message = item if isinstance(item, Message) else NO_MESSAGE
        time, events = message.time_ms, item is message and decoder.event_sources(message.origin)
        try:
            if events:
                changes = decoder.events(events, message)
                time = arrival(changes[0]) if changes else time
            else:
                for given, made in decoder.decode(item):
                    if given.is_tombstone or self._restarts.is_current(given, made[0]):
                        is_debezium = item is message and self.input.format == "debezium"
                        if is_debezium and given.position is None:
                            made = self._ordering.placed(message.partition, given, made)
                        changes += made
                        if type(given.time_ms) is int:
                            time = self.latest_ms = given.time_ms
        except Unfollowable:
            raise
        except InputError as error:
            how = message.data, self.input.format
            if isinstance(item, RowChange):
                how = debezium.encode(item), "debezium"
            where = message.offset, self._upstream.epoch
            more = (message.origin, message.time_ms) if events else ((), 0)
            text, upstream = str(error), self._upstream.name
            letter = MessageLetter(item.place, "decode", text, *how, *where, *more, upstream)
            self._letters.add(letter, error)
            self.counts["rejected"] += 1
            return [], time
        self.counts["skipped"] += not changes
        return changes, time
