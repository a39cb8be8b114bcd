"""Made-up histories of a few rows, and how to make a failing one short."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tidemill.model.job import Job
from tidemill.model.records import Record
from tidemill.model.times import from_ms, to_ms

CHANGES = 12


class Delivery(NamedTuple):
    """One arrival of one change. Any selection of deliveries is a history too."""

    position: int
    source: str
    row: Record
    is_delete: bool
    batch: int = 0
    crash: int | None = None
    """The writer dies at this store call, and a new one takes the batch again."""
    time_ms: int = 0
    """When a row was deleted, if its source keeps history."""

    def __str__(self) -> str:
        change = f"{'delete' if self.is_delete else 'upsert'} {self.source} {self.row}"
        change += f" at {self.time_ms}" * bool(self.time_ms)
        crash = f", crashing at store call {self.crash}" if self.crash else ""
        return f"batch {self.batch}{crash}: position {self.position}, {change}"


def make(job: Job, rows: Mapping[str, Sequence[Record]], dice: random.Random) -> list[Delivery]:
    """Insert the rows, change them, and then shuffle, repeat and crash the deliveries."""
    given = [(source, row, False) for source in rows for row in rows[source]]
    # What a lookup does not follow has parity only if it is there first, and stays the same.
    still = {read.source for c in job.chains.values() for read in c.reads if not read.follow}
    given.sort(key=lambda each: (each[0] in job.events, each[0] not in still))
    changing = {name: rows[name] for name in rows if name not in still and name not in job.events}
    changes = [*given, *_changes(job, changing, dice), *_repeats(job, rows, dice)]
    history = [Delivery(number, *change) for number, change in enumerate(changes, 1)]
    times = _times(job, rows)
    for number, each in enumerate(history):
        if each.is_delete and each.source in job.histories:
            history[number] = each._replace(time_ms=dice.choice(times))
    # Mostly the given rows come first, so that the changes have something to change.
    leading = changing.keys() | still if dice.random() < 0.7 else still
    first = sum(source in leading and source not in job.events for source, _, _ in given)
    rest = history[first:] + dice.sample(history, min(len(history), 3))
    dice.shuffle(rest)
    del history[first:]
    batch, crash = 0, None
    for number, delivery in enumerate(rest):
        if not number or dice.random() < CHANGES / 2 / len(rest):
            batch, crash = batch + 1, dice.randint(1, 14) if dice.random() < 0.3 else None
        history.append(delivery._replace(batch=batch, crash=crash))
    return history


def _times(job: Job, rows: Mapping[str, Sequence[Record]]) -> list[int]:
    sources = [job.sources[name] for name in rows if job.histories]
    found = (s.read(row).get(s.options.time or "") for s in sources for row in rows[s.name])
    return [to_ms(time) or 1 for time in found if time is not None]


def _changes(
    job: Job, rows: Mapping[str, Sequence[Record]], dice: random.Random
) -> Iterator[tuple[str, Record, bool]]:
    """A field only takes values that it has in some given row, so the rows stay plausible."""
    current = {source: [dict(row) for row in rows[source]] for source in rows if rows[source]}
    for _ in range(CHANGES if current else 0):
        source = dice.choice(list(current))
        key, other = job.sources[source].key.fields, dice.choice(rows[source])
        row, kind = (
            dice.choice(current[source]),
            dice.choice(("update", "update", "rekey", "delete")),
        )
        if kind != "update":
            yield source, {field: row[field] for field in key}, True
        if kind != "delete":
            others = [field for field in row if field not in key]
            field = dice.choice(others if kind == "update" and others else key)
            row[field] = other[field]
            yield source, dict(row), False


def _repeats(
    job: Job, rows: Mapping[str, Sequence[Record]], dice: random.Random
) -> Iterator[tuple[str, Record, bool]]:
    """Some events arrive a second time, in time or late."""
    for name, source in job.events.items():
        given, field = rows.get(name, ()), source.options.arrived
        for row in dice.sample(given, min(len(given), 3)) if field else ():
            arrived = source.times(source.read(row))[1]
            arrived += dice.randint(1, 2 * source.options.lateness + 1)
            is_int = source.types[field or ""].python is int
            yield name, {**row, field or "": arrived if is_int else from_ms(arrived)}, False


def shrink(history: list[Delivery], fails: Callable[[list[Delivery]], bool]) -> list[Delivery]:
    """Return a failing history from which no delivery, and no crash, can be taken."""
    size = len(history)
    while True:
        size, length, at = max(1, size // 2), len(history), 0
        while at < len(history):
            if fails(shorter := history[:at] + history[at + size :]):
                history = shorter
            else:
                at += size
        if size == 1 and len(history) == length:
            break
    for batch in sorted({each.batch for each in history if each.crash}):
        if fails(calm := [e._replace(crash=None) if e.batch == batch else e for e in history]):
            history = calm
    return history
