"""Forget what is past `keep`.

A horizon follows the latest arrival, and not the clock, so a replay ends with the same one. Raising
it deletes the events below it, through the protocol. A lease later, when no writer can still hold
one of them, their traces are removed as well.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

from tidemill.events.intake import LATEST, keeps, node_row, step
from tidemill.job.model import Job, Log, Rule
from tidemill.job.schemas import Source, Table
from tidemill.protocol.change import TOMBSTONE, Change, ticket_version
from tidemill.protocol.groups import SPLIT, tree_prefix
from tidemill.protocol.mirror import PREFIX_BYTES
from tidemill.protocol.output import claim_prefix
from tidemill.protocol.rows import Rows
from tidemill.protocol.state import STAMP_BYTES, State
from tidemill.protocol.writer import Writer
from tidemill.schema import pack
from tidemill.times import now_ms, to_ms

TOMBSTONES = TOMBSTONE, pack([])


def advance(state: State, limit: int) -> dict[str, int]:
    """Raise the horizons as far as the events that arrived by `limit` allow, and return them."""
    job, horizons = state.job, state.view().horizons
    steps = sorted(state.store.get(state.table, [LATEST]).get(LATEST, ()))
    if not steps:
        return horizons
    state.store.delete(state.table, {LATEST: steps[:-1]} if steps[1:] else {})
    latest = min(int.from_bytes(steps[-1]), limit - limit % step(job))
    # No period of a total may straddle a horizon.
    whole = math.lcm(*(t.group.every or 1 for t in job.tables.values() if t.group))
    wanted = {name: (latest - keep) // whole * whole for name, keep in keeps(job).items()}
    if higher := {name: at for name, at in wanted.items() if at > horizons.get(name, 0)}:
        state.raise_horizons(higher)
    return horizons | higher


def expiring(job: Job) -> list[Source]:
    """The start of a wait goes before what ended it, or an alert would seem due."""
    awaited = {rule.options.expect for rule in job.absences.values()}
    sources = (s for s in job.events.values() if s.options.keep and s.name in job.mirrored)
    return sorted(sources, key=lambda source: source.name in awaited)


def delete_events(writer: Writer, source: Source, start: bytes, stop: bytes) -> Iterator[None]:
    state = writer.state
    horizon = state.view().horizons.get(source.name, 0)
    for page in state.store.pages(state.table, start, stop) if horizon else ():
        old = [
            row[PREFIX_BYTES:]
            for row, cells in page.items()
            if any(v and source.times(source.unpack(v))[0] < horizon for v in cells.values())
        ]
        if old:
            at = ticket_version(state.job.epoch, state.store.ticket(state.table), expires=True)
            writer.pass_on([Change(source.name, key, at, TOMBSTONE, "") for key in old])
            writer.counts["expired"] += len(old)
        yield


def delete_rows(writer: Writer, table: Table) -> Iterator[None]:
    state, spelling = writer.state, Rows(table)
    horizon = state.view().horizons.get(f"table {table.name}", 0)
    for page in state.store.pages(table.name) if horizon and table.expiry else ():
        assert table.expiry
        times = {row: to_ms(spelling.record(row, c)[table.expiry.time]) for row, c in page.items()}
        if old := [row for row, time in times.items() if time < horizon]:
            writer.write_rows(table, {row: {} for row in old}, state.store.ticket(state.table))
        yield


def tidy(writer: Writer) -> Iterator[None]:
    """Remove what nobody reads any more. It changes no table."""
    state, job, before = writer.state, writer.state.job, now_ms() - writer.lease_ms
    horizons = state.settled_horizons(before)
    if not horizons or state.noted("tidied") == pack(horizons):
        return
    for start, stop in _dead_ranges(job, horizons):
        for page in state.store.pages(state.table, start, stop, 100):
            state.store.delete(state.table, page)
            yield
    for name, source in job.sources.items():
        if source.is_table or source.options.keep:
            for start in (
                writer.mirror.prefixes[name],
                *(index.prefix for index in writer.mirror.indexes[name].values()),
            ):
                yield from _remove_tombstones(state, start, STAMP_BYTES, before)
    for table in job.tables.values():
        for start in claim_prefix(table), tree_prefix(table):
            yield from _remove_tombstones(state, start, 8, before)
        state.store.compact(table.name, before)
    state.note("tidied", pack(horizons))


def _dead_ranges(job: Job, horizons: Mapping[str, int]) -> Iterator[tuple[bytes, bytes]]:
    for table in job.tables.values():
        if table.group and table.group.every and table.root.origin in horizons:
            yield tree_prefix(table), tree_prefix(table, horizons[table.root.origin or ""])
    logs = [node for node in job.nodes.values() if isinstance(node, Log)]
    lowest = min((horizons.get(log.source.name, 0) for log in logs), default=0)
    for node in job.nodes.values():
        # A window that ends above the horizon may yet be worked out again, with all it reads.
        backs = [b for each in job.nodes.values() for name, b in each.reads if name == node.name]
        stop = horizons.get(node.source.name, 0) if isinstance(node, Log) else lowest
        stop -= node.memory if isinstance(node, Rule) else max(backs, default=0)
        for shard in range(job.shards) if stop > 0 else ():
            yield node_row(node.name, shard, 0), node_row(node.name, shard, stop)


def _remove_tombstones(state: State, start: bytes, size: int, before: int) -> Iterator[None]:
    """A cell's name ends in `size` bytes of version. One with an older beside it is in flight."""
    ticket = slice(-20, -12) if size == STAMP_BYTES else slice(-8, None)
    for page in state.store.pages(state.table, start, start + b"\xff" * 8):
        garbage = {}
        for row, cells in page.items():
            subjects = defaultdict(list)
            for name in cells.keys() - {SPLIT}:
                subjects[name[:-size]].append(name)
            alone = (names[0] for names in subjects.values() if len(names) == 1)
            dead = [
                n for n in alone if cells[n] in TOMBSTONES and int.from_bytes(n[ticket]) < before
            ]
            if dead:
                garbage[row] = dead
        state.store.delete(state.table, garbage)
        yield
