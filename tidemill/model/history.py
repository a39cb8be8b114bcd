"""A source's past versions, which lie in a source of their own, and the row that held at a time.

A version holds from its row's `time`, and a delete from when it was committed. Each is stored under
its key and time, so those from snapshots, archives and the stream add up alike in any order.
Times here are in microseconds.
"""

from collections.abc import Iterable, Iterator
from enum import IntEnum

from tidemill.model.change import PARTIAL, Change, floorless, just_below
from tidemill.model.errors import InputError
from tidemill.model.records import Record, pack
from tidemill.model.schemas import SINCE, SourceSchema, history_of
from tidemill.model.times import now_ms, to_us

KIND, ORDER = "(kind)", "(order)"
"""With SINCE, the fields that a version has beside its row's. ORDER is its place in the log."""


class VersionKind(IntEnum):
    ROW = 0
    DELETE = 1


def versions_source(source: SourceSchema) -> SourceSchema:
    options = source.view.options
    fields = options.fields | {SINCE: "int", KIND: "int", ORDER: "bytes"}
    changed = {"fields": fields, "key": [*(options.key or ()), SINCE, KIND], "cache": "none"}
    return SourceSchema.declared_as(history_of(source.name), options.model_copy(update=changed))


def check(source: SourceSchema, change: Change) -> None:
    """Raise for a change that does not tell what its row was, and from when."""
    if change.value.startswith(PARTIAL):
        raise InputError(
            f"{source.name} keeps `history`, and this change leaves fields out: set "
            "binlog_row_image=FULL on MySQL, or REPLICA IDENTITY FULL on PostgreSQL"
        )
    if change.value and source.unpack(change.value)[source.options.time or ""] is None:
        raise InputError(
            f"{source.name} {source.key.describe(change.key)} lacks its time, "
            f"{source.view.options.time!r}, from which `history` has it hold"
        )


def versions(source: SourceSchema, history: SourceSchema, change: Change) -> Iterator[Change]:
    """Yield what a change adds to the history. A delete that no log told of holds from now."""
    check(source, change)
    time = source.options.time or ""
    for value, order in (change.before, just_below(change.version)), (change.value, change.version):
        if value and (record := source.unpack(value))[time] is not None:
            yield _version(
                history, record, to_us(record[time]), VersionKind.ROW, order, change.place
            )
    if not change.value:
        key = dict(zip(source.key.fields, source.key.decode(change.key), strict=True))
        since = 1000 * (now_ms() if change.time_ms is None else change.time_ms)
        yield _version(history, key, since, VersionKind.DELETE, change.version, change.place)


def as_of(known: Iterable[Record], time: int) -> Record | None:
    """Return the one among a key's versions that held at a time, if the row existed then.

    A delete ends what came before it in the log, whatever their times: a row's own time and that of
    a commit are from two clocks, and a transaction may well delete a row and insert it again.
    """
    past = [each for each in known if each[SINCE] <= time]
    deleted = max((each[ORDER] for each in past if each[KIND] == VersionKind.DELETE), default=b"")
    rows = (each for each in past if each[KIND] == VersionKind.ROW)
    return max((r for r in rows if r[ORDER] > deleted), key=lambda r: r[SINCE], default=None)


def expired(known: list[Record], horizon: int) -> list[Record]:
    """Return those of a key's versions that no time from the horizon on has a use for."""
    held, old = as_of(known, horizon), [each for each in known if each[SINCE] <= horizon]
    # The last delete stays, since a repeat of an earlier version must lose to it.
    deletes = [each for each in old if each[KIND] == VersionKind.DELETE]
    last = max(deletes, key=lambda each: each[ORDER], default=None)
    return [each for each in old if each is not held and each is not last]


def row_of(version: Record) -> Record:
    return {field: value for field, value in version.items() if field not in (SINCE, KIND, ORDER)}


def _version(
    history: SourceSchema, row: Record, since: int, kind: VersionKind, order: bytes, place: str
) -> Change:
    record = dict.fromkeys(history.types) | row | {SINCE: since, KIND: kind.value, ORDER: order}
    return Change(history.name, history.key.of(record), floorless(order), pack(record), place)
