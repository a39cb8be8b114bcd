"""The passes that every dump ends with: layer by layer, and then those that go by time.

Building every root brings all rows up to date, as long as the state was kept by this logic. Where
it may not have been, a dump also mends: it removes whatever no root accounts for.
"""

from collections import Counter
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from tidemill.core.events import expiry
from tidemill.core.events.intake import keeps
from tidemill.model.job import WINDOWS, Chain, Formula
from tidemill.model.schemas import Table
from tidemill.runtime.dump import Dump
from tidemill.runtime.tasks import mend
from tidemill.runtime.tasks.events import Expire, Fire, Redo
from tidemill.runtime.tasks.folds import ClearGathered, FoldKeys, SweepFold
from tidemill.runtime.tasks.ranges import Build, row_ranges
from tidemill.runtime.tasks.task import Task
from tidemill.state.layout import DOUBT, FORMAT_1_LINK, JOB, KEY_INDEX, LINK
from tidemill.state.timers import oldest_timer
from tidemill.state.values import EVERY_PART, Release
from tidemill.state.watermarks import Watermarks


def build(dump: Dump, release: Release, mends: bool, loaded: Collection[str] = ()) -> Counter[str]:
    """Build the parts that the release names. This dump has written the indexes of `loaded`."""
    job, counts, mended = dump.state.job, Counter[str](), set(loaded)
    parts = {part for part in job.fingerprints if {part, EVERY_PART} & {*release.building}}
    is_whole = parts == job.fingerprints.keys()
    refills = mends or release.is_stale or (is_whole and release.has_format_1_links)
    if refills:
        _fill_key_indexes(dump, [job.chains[root] for root in parts & job.chains.keys()])
    for level in job.levels:
        chains = [job.chains[name] for name in level if name in parts]
        sources = {name for chain in chains for name in chain.sources}
        if mends:
            _mend_sources(dump, sorted(sources - mended), release.build_ticket)
            mended |= sources
        ranges = dump.driver.ranges
        counts += dump.do("build", [Build(c.name, *e) for c in chains for e in ranges(c.root.name)])
        if mends:
            _mend_tables(dump, chains, release)
        counts += _fold(dump, [name for c in chains for name in c.tables if name in job.folds])
        if mends:
            swept = (name for c in chains for name in c.tables if name in job.tables)
            dump.do("mend", [SweepFold(n, release.build_ticket) for n in swept if n in job.folds])
    redoes = bool(job.nodes) and WINDOWS in parts
    has_timers = any(job.tables[name].chain in parts for name in job.timed if name in job.tables)
    shards = range(job.shards if redoes or has_timers else 0)
    counts += dump.do("windows", [Redo(shard, mends) for shard in shards if redoes])
    # What reads all keys needs another pass, once every shard has been through the one before.
    formulas = (node for node in job.nodes.values() if isinstance(node, Formula))
    wide = sum(any(r.is_across_keys for r in each.references.values()) for each in formulas)
    for turn in range(1 + wide):
        counts += dump.do("windows", [Fire(shard, turn) for shard in shards])
    if mends and WINDOWS in parts:
        windowed = [name for name in job.nodes if name in job.tables]
        dump.do("mend", [mend.SweepWindows(name, release.build_ticket) for name in windowed])
        written = {step.table for chain in job.chains.values() for step in chain.steps}
        late = {f"{name}_late" for name in job.inputs} & job.tables.keys() - written - {*windowed}
        dump.do("mend", [mend.SweepLate(name, release.build_ticket) for name in sorted(late)])
    if not is_whole:
        return counts
    _sweep_sets(dump, release, refills)
    if mends:
        _end_doubt(dump, release.build_ticket)
    return counts + _expire(dump) if keeps(job) else counts


def _fold(dump: Dump, names: Iterable[str], propagates: bool = False) -> Counter[str]:
    job, tasks = dump.state.job, list[Task]()
    for name in names:
        parts = job.shards if job.folds[name].key.fields else 1
        tasks += (FoldKeys(name, part, parts, propagates) for part in range(parts))
    return dump.do("fold", tasks)


def _fill_key_indexes(dump: Dump, chains: Iterable[Chain]) -> None:
    """Earlier logic did not keep them. The build pass makes up for the roots missed until now."""
    indexed = {source for source, _ in dump.state.job.key_indexes}
    names = sorted({name for chain in chains for name in chain.sources & indexed})
    dump.do("mend", [mend.FillKeyIndexes(n, *e) for n in names for e in dump.driver.ranges(n)])


def _sweep_sets(dump: Dump, release: Release, has_refilled: bool) -> None:
    """Every root has been built since the dump's ticket, and has renewed the links it needs."""
    tasks, since = list[Task](), release.build_ticket
    if release.has_format_1_links:
        dump.update(lambda ours: replace(ours, has_format_1_links=False))
    if has_refilled:
        tasks += mend.SweepSets(KEY_INDEX.start, since), mend.SweepSets(FORMAT_1_LINK.start, None)
    reads = (read for chain in dump.state.job.chains.values() for read in chain.reads)
    if dump.before and (has_refilled or any(read.needs_links for read in reads)):
        tasks.append(mend.SweepSets(LINK.start, since))
    dump.do("prune", tasks)


def _mend_sources(dump: Dump, names: list[str], since: int) -> None:
    job = dump.state.job
    dump.do("mend", [mend.CopyLayer(name, since) for name in names if job.sources[name].is_table])
    fill_indexes(dump, names)


def fill_indexes(dump: Dump, names: Iterable[str]) -> None:
    """Make the indexes of these sources equal to their mirrors."""
    job, tasks = dump.state.job, list[Task]()
    for name in (name for name in names if any(name == source for source, _ in job.indexes)):
        tasks += (mend.FillIndex(name, *edges) for edges in dump.driver.ranges(name))
        tasks += (mend.SweepIndex(name, *edges) for edges in dump.index_ranges(name))
    dump.do("mend", tasks)


def _mend_tables(dump: Dump, chains: Collection[Chain], release: Release) -> None:
    job, since = dump.state.job, release.build_ticket
    gathered = {name: chain.name for chain in chains if chain.is_gatherer for name in chain.tables}
    written = {name for chain in chains for name in chain.tables} - gathered.keys()
    tables = [table for name, table in job.tables.items() if name in written]
    groups = [table.name for table in tables if table.group]
    clears: list[Task] = [mend.ClearMembers(name, since) for name in groups]
    dump.do("mend", clears + [ClearGathered(name, since, by) for name, by in gathered.items()])
    ready = {*groups, *gathered}
    dump.update(lambda r: replace(r, unready=[name for name in r.unready if name not in ready]))
    dump.do("mend", [task for table in tables for task in _sweeps(dump, table, release)])


def _sweeps(dump: Dump, table: Table, release: Release) -> Iterable[Task]:
    ranges = dump.driver.ranges(table.root.name)
    if not table.group:
        return [
            mend.SweepRows(table.name, release.build_ticket, *e) for e in row_ranges(table, ranges)
        ]
    # Only a table that was unready can lack rows.
    missing = [mend.FillGroups(table.root.name, *e, table.name) for e in ranges if release.is_stale]
    return [mend.SweepGroups(table.name, release.build_ticket), *missing]


def _end_doubt(dump: Dump, since: int) -> None:
    state = dump.state
    if (doubt := state.noted(DOUBT)) and doubt < since:
        state.store.swap(state.table, JOB.start, DOUBT.name, DOUBT.encode(doubt), b"")


def _expire(dump: Dump) -> Counter[str]:
    state, job, counts = dump.state, dump.state.job, Counter[str]()
    # A stream beside this dump may be behind it.
    slowest, now = Watermarks(state).slowest(), dump.quiet_until
    limit = min(now, slowest.time if slowest else now, oldest_timer(state) or now)
    horizons = expiry.advance(state, limit, for_run=dump.run)
    for name in (each.name for each in expiry.expiring(job) if each.name in horizons):
        counts += dump.do("expire", [Expire(name, *edges) for edges in dump.driver.ranges(name)])
    counts += _fold(dump, job.folds if horizons else (), propagates=True)
    tables = [name for name in job.tables if f"table {name}" in horizons]
    return counts + dump.do("expire", list(map(Expire, tables)))
