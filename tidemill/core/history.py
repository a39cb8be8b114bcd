"""Keep a source's history in step with its snapshots, and forget what is past its time."""

from collections.abc import Iterator

from tidemill.core.versions import past_versions
from tidemill.core.writer import Writer
from tidemill.model import history
from tidemill.model.change import TOMBSTONE, Change
from tidemill.model.history import ORDER
from tidemill.model.records import Record
from tidemill.model.schemas import SourceSchema
from tidemill.model.times import END_OF_TIME
from tidemill.state.cells import accepted, children, newest
from tidemill.state.layout import CHILD, INDEX, MIRROR, STAMP
from tidemill.stores import Cells

KEYS_AT_ONCE = 200


def add_current(writer: Writer, source: SourceSchema, start: bytes, stop: bytes) -> Iterator[None]:
    """Make a version of each row in a range of the mirror, into which a dump loads blindly."""
    floor = writer.state.floors()[source.name]
    for page in writer.state.pages(start, stop, writer.context.tuning.page_rows):
        rows = [
            Change(source.name, row[MIRROR.key], max(accepted(c, floor))[STAMP.version], value, "")
            for row, c in page.items()
            if (value := newest(c, floor))
        ]
        writer.prune(writer.absorb(past_versions(writer.state.job, rows)))
        yield


def end_missing(
    writer: Writer, source: SourceSchema, start: bytes, stop: bytes, time: int
) -> Iterator[None]:
    """In a range of the index by key, end at this time each row that the snapshot has lacked."""
    state, past = writer.state, writer.state.job.histories[source.name]
    floor, mirror = state.floors()[source.name], writer.mirror.prefixes[source.name]
    for page in state.pages(start, stop, KEYS_AT_ONCE):
        rows, gone = state.get([mirror + row[INDEX.parent] for row in page]), []
        for row, cells in page.items():
            if not newest(rows.get(mirror + (key := row[INDEX.parent])), floor):
                held = history.as_of(_versions(past, cells), 1000 * END_OF_TIME)
                if held and held[ORDER] < floor[STAMP.version]:
                    gone.append(
                        Change(source.name, key, floor[STAMP.version], TOMBSTONE, "", b"", time)
                    )
        writer.prune(writer.absorb(past_versions(writer.state.job, gone)))
        yield


def forget_versions(
    writer: Writer, source: SourceSchema, past: SourceSchema, horizon: int
) -> Iterator[None]:
    """Remove the versions that ended before the horizon, as of which nothing may be read now."""
    state, indexes = writer.state, writer.mirror.indexes[past.name]
    for page in state.pages(indexes[source.key.fields].prefix, size=KEYS_AT_ONCE):
        known = (_versions(past, cells) for cells in page.values())
        keys = {past.key.of(each) for its in known for each in history.expired(its, 1000 * horizon)}
        rows = state.get([writer.mirror.prefixes[past.name] + key for key in keys])
        parents = {
            i.prefix + p for i in indexes.values() for c in rows.values() for p in i.parents(c)
        }
        copies = state.get(parents)
        gone = {row: [n for n in copies[row] if n[CHILD.key] in keys] for row in copies}
        state.prune({row: names for row, names in gone.items() if names})
        state.prune({row: list(cells) for row, cells in rows.items()})
        yield


def _versions(past: SourceSchema, cells: Cells) -> list[Record]:
    return list(map(past.unpack, children(cells, b"")))
