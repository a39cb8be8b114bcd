"""The tasks by which a rebuild fills in what state lacks, and removes what no root accounts for.

`since` is a ticket from before the build pass. So what still has an older one is left over, and a
removal under it loses to anything that a live stream has written meanwhile. Index copies have no
ticket, and are compared with their mirror.
"""

import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress

from tidemill.core.events.results import Results
from tidemill.core.groups import is_frozen, regroup, tree_prefix
from tidemill.core.lease import Lease
from tidemill.core.output import claimed_keys
from tidemill.core.trees import Trees
from tidemill.core.writer import Writer, as_changes
from tidemill.model.change import ticket_version
from tidemill.model.errors import DamagedRow, InputError
from tidemill.model.records import pack
from tidemill.model.schemas import Table
from tidemill.runtime.tasks.ranges import Range
from tidemill.runtime.tasks.task import Task
from tidemill.state.indexes import Reading
from tidemill.state.keys import after
from tidemill.state.layout import CHILD, CLAIM, DOUBT, MIRROR
from tidemill.state.letters import DeadLetters
from tidemill.state.members import member_id
from tidemill.state.rows import RowCodec
from tidemill.state.values import RootLetter
from tidemill.stores import Cells

WIDE_ROWS = 200
"""A page of rows that each hold many children or members."""


class TableTask(Task, frozen=True):
    table: str
    since: int


class CopyLayer(TableTask, frozen=True, tag="CopyLayer"):
    """Make the mirror of a table that serves as a source equal that table."""

    def run(self, writer: Writer) -> Iterator[None]:
        state, table = writer.state, writer.state.job.tables[self.table]
        codec, start = RowCodec(table, state), writer.mirror.prefixes[table.name]
        at = ticket_version(state.job.epoch, self.since)
        stamp = state.view().generation + at

        def copy(keys: Iterable[bytes]) -> None:
            with in_time(writer):
                rows: dict[bytes, Cells] = {codec.key(key): {} for key in keys}
                rows |= state.store.get(table.name, rows)
                writer.prune(writer.absorb(as_changes(codec, _readable(codec, rows), at)))

        for page in state.pages(start):
            copy(row[MIRROR.key] for row, c in page.items() if max(c) < stamp and c[max(c)])
            yield
        for page in state.store.pages(table.name):
            keys = list(filter(None, keys_of(codec, page).values()))
            mirrored = state.get([start + key for key in keys])
            copy(key for key in keys if max(mirrored.get(start + key, [b""])) < stamp)
            yield


class FillIndex(Range, frozen=True, tag="FillIndex"):
    """Copy each row in a range of a mirror under its parents."""

    def run(self, writer: Writer) -> Iterator[None]:
        floors = writer.state.floors()  # no view, since a new index is filled before the switch
        for page in writer.state.pages(self.start, self.stop, writer.context.tuning.page_rows):
            writer.mirror.index(((self.source, r[MIRROR.key], page[r]) for r in page), floors)
            yield


class FillKeyIndexes(Range, frozen=True, tag="FillKeyIndexes"):
    """Enter each row in a range of a mirror again, under a new ticket."""

    def run(self, writer: Writer) -> Iterator[None]:
        ticket = writer.state.ticket()
        for page in writer.state.pages(self.start, self.stop, writer.context.tuning.page_rows):
            rows = [Reading(row[MIRROR.key], cells, cells) for row, cells in page.items()]
            writer.mirror.key_indexes.update(self.source, rows, ticket)
            yield


class SweepSets(Task, frozen=True, tag="SweepSets"):
    """Remove the links, or the entries of key indexes, that this dump has not written again."""

    prefix: bytes
    since: int | None

    def run(self, writer: Writer) -> Iterator[None]:
        writer.state.store.sweep(writer.state.sets, self.prefix, self.since)
        yield


class SweepIndex(Range, frozen=True, tag="SweepIndex"):
    """In a range of an index, put what the mirror has in the place of each other copy."""

    def run(self, writer: Writer) -> Iterator[None]:
        state, start = writer.state, writer.mirror.prefixes[self.source]
        for page in state.pages(self.start, self.stop, WIDE_ROWS):
            mirrored = state.get({start + name[CHILD.key] for c in page.values() for name in c})
            copies: dict[bytes, Cells] = defaultdict(dict)
            strays = defaultdict(list)
            for row, name in ((row, name) for row, cells in page.items() for name in cells):
                versions = mirrored.get(start + (key := name[CHILD.key]), {})
                if name[CHILD.stamp] not in versions:
                    copies[row] |= {key + stamp: value for stamp, value in versions.items()}
                    strays[row].append(name)
                elif page[row][name] != (value := versions[name[CHILD.stamp]]):
                    copies[row][name] = value
            state.put({row: cells for row, cells in copies.items() if cells})
            state.delete(strays)
            yield


class SweepRows(TableTask, frozen=True, tag="SweepRows"):
    """In a range of a table with rows per root, remove those that no root gives."""

    start: bytes
    stop: bytes | None

    def run(self, writer: Writer) -> Iterator[None]:
        state, table = writer.state, writer.state.job.tables[self.table]
        codec, mirror = RowCodec(table), writer.mirror.prefixes[table.root.name]
        size = writer.context.tuning.page_rows
        for page in state.store.pages(table.name, self.start, self.stop, size):
            roots = {
                row: codec.root(row) or b"" for row, key in keys_of(codec, page).items() if key
            }
            mirrored = state.get({mirror + root for root in roots.values()})
            given = {row for row, root in roots.items() if mirror + root in mirrored}
            if len(table.key.fields) > len(table.root.key.fields):
                claims = state.get({CLAIM.join(table.name, root) for root in roots.values()})
                given &= _claimed(claims.values())
            remove(writer, table, page.keys() - given, self.since)
            yield


class ClearMembers(TableTask, frozen=True, tag="ClearMembers"):
    """Take out of a table's groups the members that the build pass has not written."""

    def run(self, writer: Writer) -> Iterator[None]:
        state, table = writer.state, writer.state.job.tables[self.table]
        assert table.group
        letters = (each for each in DeadLetters(state) if isinstance(each, RootLetter))
        failed = {member_id(each.key) for each in letters if each.source == table.root.name}
        horizon = table.frozen_before(state.view().horizons)
        for page in state.pages(tree_prefix(table, horizon), after(tree_prefix(table)), WIDE_ROWS):
            with in_time(writer):
                Trees(writer.context, table).clear(page, self.since, spared=failed)
            yield


class SweepGroups(TableTask, frozen=True, tag="SweepGroups"):
    """Sum up again each group that has a row."""

    def run(self, writer: Writer) -> Iterator[None]:
        state, table = writer.state, writer.state.job.tables[self.table]
        final = state.view().release.final
        for page in state.store.pages(table.name):
            keys = _own_keys(RowCodec(table, state), page)
            remove(writer, table, [row for row in keys if not keys[row]], self.since)
            _sum_up(
                writer, table, (k for k in keys.values() if k and not is_frozen(table, k, final))
            )
            yield


class FillGroups(Range, frozen=True, tag="FillGroups"):
    """Sum up those groups of a range of roots that `SweepGroups` passes by.

    They are the ones without a row, and frozen ones whose events an archive has brought back.
    """

    table: str

    def run(self, writer: Writer) -> Iterator[None]:
        state, table = writer.state, writer.state.job.tables[self.table]
        codec, final = RowCodec(table), state.view().release.final
        start, stop = (CLAIM.join(table.name, e[MIRROR.key]) for e in (self.start, self.stop))
        for page in state.pages(start, stop, writer.context.tuning.page_rows):
            keys = {codec.key(key): key for key in _claimed(page.values())}
            rows = state.store.get(table.name, keys)
            passed_by = (k for r, k in keys.items() if r not in rows or is_frozen(table, k, final))
            _sum_up(writer, table, passed_by)
            yield


class SweepWindows(TableTask, frozen=True, tag="SweepWindows"):
    """Remove the rows of a variable or a rule that no stored result has."""

    def run(self, writer: Writer) -> Iterator[None]:
        state, job = writer.state, writer.state.job
        table, node = job.tables[self.table], job.nodes[self.table]
        final = job.final_until(node, state.view().release.final)
        for page in state.store.pages(table.name):
            keys, extra = _own_keys(RowCodec(table, state), page), []
            by_result = defaultdict(list)
            for row, packed in keys.items():
                if not packed:
                    extra.append(row)
                elif (values := table.key.decode(packed))[-1] > final:
                    key = pack(values[:-1])
                    by_result[zlib.crc32(key) % job.shards, values[-1]].append((row, key))
            for (shard, end), rows in by_result.items():
                results = Results(state, node, shard)
                shown = set(results.shown(results.read([end]).get(end, {})))
                extra += (row for row, key in rows if key not in shown)
            writer.propagate(writer.write(table, {row: {} for row in extra}, self.since))
            yield
        writer.finish()


class SweepLate(TableTask, frozen=True, tag="SweepLate"):
    """Remove from a source's table of late events those that its `lateness` now allows."""

    def run(self, writer: Writer) -> Iterator[None]:
        state, table = writer.state, writer.state.job.tables[self.table]
        codec = RowCodec(table, state)
        for page in state.store.pages(table.name):
            rows = _readable(codec, dict(page)).items()
            late = {r for r, cells in rows if cells and table.root.is_late(codec.record(r, cells))}
            remove(writer, table, page.keys() - late, self.since)
            yield


def keys_of(codec: RowCodec, rows: Iterable[bytes]) -> dict[bytes, bytes]:
    """Return each row's packed key. It is empty unless the job would spell that key just so."""
    keys = dict.fromkeys(rows, b"")
    for row in keys:
        with suppress(InputError):
            if (key := codec.packed(row, codec.table.key)) and codec.key(key) == row:
                keys[row] = key
    return keys


def _own_keys(codec: RowCodec, rows: Mapping[bytes, Cells]) -> dict[bytes, bytes]:
    """As `keys_of`, but a row's cells must name it too. Of a frozen row, no more can be checked."""
    keys = keys_of(codec, rows)
    for row, key in keys.items():
        with suppress(DamagedRow, InputError):
            keys[row] = key if codec.table.key.of(codec.record(row, rows[row])) == key else b""
    return keys


def _readable(codec: RowCodec, rows: dict[bytes, Cells]) -> dict[bytes, Cells]:
    """A row that was damaged by hand counts as none."""
    for row, cells in rows.items():
        try:
            if cells:
                codec.record(row, cells)
        except DamagedRow:
            rows[row] = {}
    return rows


def _claimed(claims: Iterable[Cells]) -> set[bytes]:
    return {key for cells in claims for key in claimed_keys(cells[max(cells)])}


def remove(writer: Writer, table: Table, rows: Collection[bytes], since: int) -> None:
    writer.prune(
        writer.write(table, {row: {} for row in rows}, since)
    )  # the next layer comes later


def _sum_up(writer: Writer, table: Table, keys: Iterable[bytes]) -> None:
    with in_time(writer):
        rows, ticket = regroup(writer.context, table, {k: {} for k in keys}, writer.state.view())
        writer.prune(writer.write(table, rows, ticket))


def in_time(writer: Writer) -> AbstractContextManager[None]:
    """A task that was suspended for a lease cannot know what it has undone."""
    return Lease(writer.context).redo_if_lapsed(
        lambda: writer.state.note(DOUBT, writer.state.ticket())
    )
