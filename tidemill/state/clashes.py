"""Keys that two shards have at once. The table can show only one of the rows.

A row that moves between shards may look so for a moment. So a writer only notes the key, and
whoever reports it looks at the mirror again.
"""

from collections.abc import Iterator, Mapping

from tidemill.model.change import SHARD
from tidemill.model.schemas import SourceSchema
from tidemill.model.times import now_ms
from tidemill.state.cells import fields_of, holders
from tidemill.state.layout import CLASH, MIRROR, STAMP
from tidemill.state.state import State
from tidemill.stores import Cells

MOST_REPORTED = 10


def note(state: State, source: str, rows: Mapping[bytes, Cells], floor: bytes) -> None:
    """Look at mirror rows that have just been written."""
    keys = (row[MIRROR.key] for row, c in rows.items() if len(c) > 1 and len(holders(c, floor)) > 1)
    if found := [CLASH.join(source, key) for key in keys]:
        state.save(CLASH, dict.fromkeys(found - state.get(found).keys(), now_ms()))


def lasting(state: State, for_ms: int) -> Iterator[str]:
    """Describe those that were noted at least this long ago, and are still there."""
    reported = 0
    for _, since, problem in _noted(state):
        if problem and since <= now_ms() - for_ms and reported < MOST_REPORTED:
            reported += 1
            yield problem


def forget_ended(state: State) -> None:
    for row, since, problem in _noted(state):
        if not problem:
            state.delete({row: [CLASH.cell.name]})
            if _problem(state, row):  # it has come back meanwhile
                state.save(CLASH, {row: since})


def places(state: State, source: SourceSchema, cells: Cells, floor: bytes) -> list[tuple[str, str]]:
    """Return the upstream, and the table if it is known, of each shard that has a row."""
    return [
        (state.job.upstream_of(source, stamp[STAMP.version]).name, fields_of(value).get(SHARD, ""))
        for stamp, value in holders(cells, floor).items()
    ]


def two_shards(source: SourceSchema, key: bytes, shards: list[str]) -> str:
    return (
        f"{source.name} {source.key.describe(key)} is on two shards, {' and '.join(sorted(shards))}"
        ": delete it from one, or add to `key` a field that tells them apart"
    )


def _noted(state: State) -> Iterator[tuple[bytes, int, str]]:
    if any(source.is_sharded for source in state.job.captured.values()):
        for row, since in state.load(CLASH):
            yield row, since, _problem(state, row)


def _problem(state: State, row: bytes) -> str:
    name, _, key = row.removeprefix(CLASH.start).partition(b"/")
    if not (source := state.job.captured.get(name.decode())):
        return ""
    cells = state.row(MIRROR.join(source.name, key))
    found = places(state, source, cells, state.floors()[source.name]) if source.is_sharded else []
    return two_shards(source, key, [" ".join(each).strip() for each in found]) if found[1:] else ""
