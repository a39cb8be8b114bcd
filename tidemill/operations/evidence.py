"""The source rows that a build read."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import msgspec

from tidemill.core.trace import plain
from tidemill.model.change import TOOLS_SNAPSHOT, split_version
from tidemill.model.schemas import SourceSchema
from tidemill.model.times import END_OF_TIME, time_text
from tidemill.state.cells import accepted, floor_for, newest
from tidemill.state.layout import CHILD, MIRROR, PREFIX, STAMP
from tidemill.state.mirror import Mirror
from tidemill.state.state import State
from tidemill.stores import Cells, Store
from tidemill.stores.readonly import ReadOnly


class SourceRow(msgspec.Struct, frozen=True):
    source: str
    key: str
    version: str
    record: Any = None
    """Null if the source has no such row."""


class Recording(ReadOnly):
    """Finds what a build reads, by watching its calls to the store."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.rows: dict[bytes, Cells] = {}

    def get(self, table: str, keys: Collection[bytes]) -> dict[bytes, Cells]:
        found = super().get(table, keys)
        self.rows |= {key: found.get(key, {}) for key in keys}
        return found


def source_rows(state: State, rows: Mapping[bytes, Cells]) -> Iterator[SourceRow]:
    mirror, floors = Mirror(state), state.floors()
    mirrors = {start: name for name, start in mirror.prefixes.items()}
    indexes = {i.prefix: (n, i) for n, each in mirror.indexes.items() for i in each.values()}

    def described(name: str, key: bytes, cells: Cells) -> SourceRow:
        source, value = state.job.sources[name].view, newest(cells, floors[name])
        stamp = max(accepted(cells, floors[name]), default=b"")
        version = _version(state, source, stamp[STAMP.version]) if stamp else "never seen"
        if stamp and not value:
            version = (
                "not in the last snapshot"
                if stamp < floor_for(stamp, floors[name])
                else f"gone at {version}"
            )
        record = plain(source.unpack(value)) if value else None
        return SourceRow(name, source.key.describe(key), version, record)

    for row, cells in rows.items():
        start, key = row[PREFIX], row[MIRROR.key]
        if start in mirrors:
            yield described(mirrors[start], key, cells)
        elif start in indexes:
            (name, index), children = indexes[start], dict[bytes, Cells]()
            for cell, value in cells.items():
                children.setdefault(cell[CHILD.key], {})[cell[CHILD.stamp]] = value
            for child, versions in children.items():
                if (value := newest(versions, floors[name])) and index.parent(value) == key:
                    yield described(name, child, versions)


def _version(state: State, source: SourceSchema, version: bytes) -> str:
    _, position, run = split_version(version)
    if source.is_event and position[0] <= END_OF_TIME:
        return f"arrived {time_text(END_OF_TIME - position[0])}"
    if source.is_history:
        return "a past version"
    if source.name not in state.job.captured:
        return f"written {time_text(position[1])}"
    return "snapshot at " * (run <= TOOLS_SNAPSHOT) + state.job.upstream_of(
        source, version
    ).describe(position)
