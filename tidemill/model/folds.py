"""A fold: a key's events, in order of time and id, become a state and some rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from tidemill.model.aggregates import Aggregates
from tidemill.model.errors import InputError
from tidemill.model.periods import Periods
from tidemill.model.records import Key, Record, pack
from tidemill.model.schemas import Table
from tidemill.model.times import from_us

Member = tuple[int, tuple[Any, ...], Any]
"""An event as it is stored: its time in microseconds, its root's key, and a payload."""
Advance = Callable[[bytes, Record, Sequence[Member]], tuple[bytes, Sequence[Record]]]
"""From a packed state, the key and one period's events, to the next state and its rows.

The first state is empty. Each is packed before the next period gets it, so a fold that goes on from
a checkpoint sees exactly what one that ran through would have seen.
"""

DECIMAL, DATE = 1, 2
"""MessagePack's extension types, for the values that it would otherwise turn into text."""
PLAIN = type(None), bool, int, float, str, bytes


@dataclass(frozen=True, eq=False)
class Fold:
    table: Table
    """Gets its rows. That of a total's timeline is not among the job's, and never has any."""
    key: Key
    periods: Periods
    tag: bytes
    """Tells its events from those of an earlier definition."""
    payload: Any
    """The type of an event's last part."""
    advance: Advance
    wait: int | None = None
    """If set, a period is folded only once the watermark is this far past its end."""
    expires_with: str = ""
    """If its periods go by the time of some events, their source."""
    use: str = ""
    """The user's function, as MODULE:NAME."""
    total: Aggregates | None = None
    """Set for a timeline, whose state is what the total had summed up to."""
    gap: int = 0
    """For sessions: how long after its last event a row may still grow."""
    lateness = 0
    """As for a window, whose timers are due that much later. A fold's include its `wait`."""

    @property
    def name(self) -> str:
        return self.table.name

    @property
    def place(self) -> str:
        """Names its stored state, which is no use to a fold with other keys or periods."""
        return f"{self.name} by ({', '.join(self.key.fields)}) every {self.periods}"

    @cached_property
    def unpack(self) -> Callable[[bytes], list[Member]]:
        event = tuple[int, tuple[self.table.root.key.classes], self.payload]  # type: ignore[name-defined]
        return msgspec.msgpack.Decoder(list[event]).decode

    def due(self, start: int) -> int:
        """Return when the period that begins then is to be folded, if the fold waits."""
        return self.periods.end(start) + (self.wait or 0)


def by_function(function: Callable[..., Any]) -> Advance:
    def advance(state: bytes, key: Record, events: Sequence[Member]) -> Any:
        result = function(unpack_state(state), [record for _, _, record in events])
        if not (isinstance(result, tuple) and len(result) == 2):
            raise InputError(f"a fold returns (state, rows), not {type(result).__name__}")
        if isinstance(result[1], Mapping):
            raise InputError("a fold's rows are a list, even if there is just one")
        return pack_state(result[0]), list(result[1] or ())

    return advance


def sessions(gap: int, values: Aggregates) -> Advance:
    """The state is the last session. Its row is given again in each period in which it grows."""
    unpack = msgspec.msgpack.Decoder(tuple[int, int, values.summary]).decode  # type: ignore[name-defined]

    def advance(state: bytes, key: Record, events: Sequence[Member]) -> Any:
        start, end, summary = unpack(state) if state else (0, 0, None)
        parts, touched = [] if summary is None else [summary], {}
        for time, _, summary in events:
            if not parts or time - end > 1000 * gap:
                start, parts = time, []
            parts.append(summary)
            touched[start] = (end := time), parts
        rows = [
            key | {"start": from_us(first), "end": from_us(last)} | values.finish(values.merge(its))
            for first, (last, its) in touched.items()
        ]
        return pack((start, end, values.merge(parts))), rows

    return advance


class Roles(NamedTuple):
    """What an event can be in a sequence."""

    is_first: bool
    is_then: bool


def sequences(within: int, id: Key) -> Advance:
    """Pair each A with the first B after it. The state is the As that still wait."""
    unpack = msgspec.msgpack.Decoder(list[tuple[int, tuple[id.classes]]]).decode  # type: ignore[name-defined]
    later = [f"then_{field}" for field in id.fields]

    def advance(state: bytes, key: Record, events: Sequence[Member]) -> Any:
        waiting, rows = unpack(state) if state else [], list[Record]()
        for time, root, roles in events:
            if roles.is_then:
                then = dict(zip(later, root, strict=True)) | {"end": from_us(time)}
                rows += (
                    key | dict(zip(id.fields, first, strict=True)) | {"start": from_us(at)} | then
                    for at, first in waiting
                    if time - at <= 1000 * within
                )
                waiting = []
            if roles.is_first:
                waiting.append((time, root))
        return pack([each for each in waiting if time - each[0] <= 1000 * within]), rows

    return advance


def running_total(values: Aggregates) -> Advance:
    unpack = msgspec.msgpack.Decoder(values.summary).decode

    def advance(state: bytes, key: Record, events: Sequence[Member]) -> Any:
        earlier = [unpack(state)] if state else []
        return pack(values.merge([*earlier, *(summary for _, _, summary in events)])), []

    return advance


def pack_state(state: Any) -> bytes:
    return b"" if state is None else pack(_as_data(state))


def unpack_state(data: bytes) -> Any:
    return _unpack(data) if data else None


def _as_data(value: Any) -> Any:
    """Refuse whatever would not come back as it went in. But for two things, it does:

    A tuple becomes a list, unless it is a key, and a timestamp is in UTC.
    """
    kind = type(value)
    if kind is dict:
        if all(type(v) in PLAIN for part in (value, value.values()) for v in part):
            return value
        parts = (part for key in value for part in (key if type(key) is tuple else [key]))
        if any(type(part) not in PLAIN for part in parts):
            raise InputError("a key in a fold's state is a number, a text, or a tuple of those")
        return {key: _as_data(each) for key, each in value.items()}
    if kind in (list, tuple):
        return [each if type(each) in PLAIN else _as_data(each) for each in value]
    if kind in (Decimal, date):
        return msgspec.msgpack.Ext(DECIMAL if kind is Decimal else DATE, str(value).encode())
    if kind in PLAIN or (kind is datetime and value.tzinfo):
        return value
    name = "datetime without a zone" if kind is datetime else kind.__name__
    raise InputError(
        f"a fold's state is stored as data, which a {name} is not: use dicts, lists, numbers, "
        "texts, bytes, decimals, dates and timestamps"
    )


def _from_extension(code: int, data: memoryview) -> Decimal | date:
    text = bytes(data).decode()
    return Decimal(text) if code == DECIMAL else date.fromisoformat(text)


_unpack = msgspec.msgpack.Decoder(ext_hook=_from_extension).decode
