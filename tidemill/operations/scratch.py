"""Run a job afresh in a scratch store, and compare its tables with the live ones."""

import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace

import msgspec

from tidemill.connectors.files.parts import Part
from tidemill.core.writer import Writer
from tidemill.model.change import Change
from tidemill.model.errors import TidemillError
from tidemill.model.job import Job, Log
from tidemill.model.schemas import END, Table
from tidemill.model.settings import Tuning
from tidemill.model.times import END_OF_TIME, now_ms, to_ms
from tidemill.runtime import passes
from tidemill.runtime.driver import Driver
from tidemill.runtime.naming import Given
from tidemill.runtime.tasks import checks
from tidemill.runtime.tasks.compare import differences
from tidemill.runtime.tasks.load import Load
from tidemill.state.cells import newest
from tidemill.state.folds import Ledger
from tidemill.state.layout import MIRROR, STAMP, THRESHOLD, TICKETED, WINDOW
from tidemill.state.letters import DeadLetters
from tidemill.state.rows import RowCodec
from tidemill.state.state import State
from tidemill.state.timers import Timers, oldest_timer
from tidemill.state.values import Difference
from tidemill.stores import Cells, open_store

log = logging.getLogger("tidemill")


def open_scratch(driver: Driver, location: str | None, stack: ExitStack) -> State:
    if driver.container.is_remote and not location:
        raise TidemillError("on a cluster, this needs --scratch: an unused HBase prefix")
    location = location or stack.enter_context(tempfile.TemporaryDirectory(prefix="tidemill-"))
    job = replace(driver.state.job, based_on="")  # which is a version of the live store
    state = State(job, stack.enter_context(open_store(location)))
    if state.stored():
        raise TidemillError(f"{location} is in use: give --scratch an unused store")
    state.claim_as_scratch()
    return state


def load_apart(driver: Driver, scratch: State, loads: Collection[Load]) -> Counter[str]:
    """Databases are read from this machine, as in a dump."""
    driver = replace(driver, state=scratch)
    counts = driver.run_once("load", [each for each in loads if isinstance(each.part, Part)])
    with driver.locally() as local:
        others = [each for each in loads if not isinstance(each.part, Part)]
        return counts + local.run_once("load", others)


def copy_mirrors(live: State, scratch: State, names: Iterable[str]) -> None:
    position, floors = (0, scratch.ticket(), 0), live.floors()
    with closing(Writer(live.job, scratch.store, Tuning())) as writer:
        for name in names:
            source = live.job.sources[name]
            at = live.job.upstream_of(source).version(source, position)
            for page in live.pages(writer.mirror.prefixes[name]):
                values = {row[MIRROR.key]: newest(c, floors[name]) for row, c in page.items()}
                versions = {
                    r[MIRROR.key]: max(page[r])[STAMP.version] for r in page if source.is_history
                }
                copies = [Change(name, k, versions.get(k, at), values[k], "") for k in values]
                writer.prune(writer.absorb(copies))


class ScratchRun:
    """It starts from a snapshot, or else from the live mirrors and what is `there` already."""

    def __init__(
        self, driver: Driver, fresh: State, input: Given, as_of: Given, there: Collection[str] = ()
    ) -> None:
        self._driver, self.fresh, self._input, self._as_of = driver, fresh, input, as_of
        self._there, self._final = there, END_OF_TIME
        self._awaited: set[str] = set()
        """The tables that follow from a fold which the stream has yet to take up to now."""
        self.counts: Counter[str] = Counter()

    def run(self, error_budget: int = 0) -> None:
        """Make the scratch store's tables what the live ones should be."""
        live, job = self._driver.state, self._driver.state.job
        lateness = max(source.options.lateness for source in job.inputs.values())
        lateness = max([lateness, *(node.lateness for node in job.nodes.values())])
        # The stream has yet to fire these, or the replay may not get to them.
        self._final = (
            min(self._final, oldest_timer(live) or END_OF_TIME, now_ms() - lateness) - 1000
        )
        for name in job.folds.keys() & job.timed.keys():  # whose windows end before its timers
            self._final = min(
                self._final, (Timers(live, name).first() or END_OF_TIME) - lateness - 1
            )
        for name in job.nodes:
            self._copy(THRESHOLD.join(name))
        # What is a dead letter there will be one here.
        budget = max(error_budget, self._driver.tuning.error_budget) + sum(
            1 for _ in DeadLetters(live)
        )
        tuning = self._driver.tuning.model_copy(update={"error_budget": budget})
        conf = self._driver.conf.model_copy(update={"worker": tuning})
        driver = replace(self._driver, state=self.fresh, conf=conf)
        if self._input:
            # A dump adds to the versions that a store has, and its input may lack the old ones.
            copy_mirrors(live, self.fresh, [past.name for past in job.histories.values()])
            passes.full(
                driver,
                self._input,
                passes.Flags(self._as_of or "0", allow_deletes=True, allow_gap=True),
            )
        else:
            self._copy_inputs()
            passes.rebuild(driver, passes.NO_FLAGS)  # which would drop what was taken as it stands
        self._awaited = self._awaited_tables()

    def _awaited_tables(self) -> set[str]:
        """A fold that waits has come equally far in both stores only if neither has a timer due."""
        live, job = self._driver.state, self._driver.state.job
        behind = {
            name
            for name in job.folds.keys() & job.timed.keys()
            for state in (live, self.fresh)
            if (Timers(state, name).first() or END_OF_TIME) <= now_ms()
        }
        found = {name for part in job.parts_reading(behind) for name in job.chains[part].tables}
        if unchecked := sorted((found & job.tables.keys()) - job.nodes.keys()):
            log.warning("%s: not checked, while a fold above has periods due", ", ".join(unchecked))
        return set(unchecked)

    def _is_unfolded(self, table: Table, row: bytes) -> bool:
        """Say if a period gives this row that one of the stores has yet to fold, as it waits."""
        fold = self._driver.state.job.folds.get(table.name)
        if not (fold and fold.wait is not None):
            return False
        if (key := RowCodec(table).packed(row, fold.key)) is None:
            return False
        ledgers = [Ledger(state, fold) for state in (self._driver.state, self.fresh)]
        heads = (head for ledger in ledgers for head in ledger.heads([key]).values())
        marked = [fold.periods.start(head.first_marked) for head in heads if head.marks]
        return bool(marked) and max(each.last_given(key, row)[0] for each in ledgers) >= min(marked)

    def _copy_inputs(self) -> None:
        """What has expired cannot be worked out again, so what came of it is taken as it stands."""
        live, fresh = self._driver.state, self.fresh
        horizons = live.release().horizons
        names = [name for name, each in live.job.sources.items() if horizons or not each.is_table]
        copy_mirrors(live, fresh, [name for name in names if name not in self._there])
        for name, node in live.job.nodes.items():
            if not live.job.reads_events(node):
                continue  # the rows of its table are gathered again
            if isinstance(node, Log):
                self._copy(WINDOW.join(name))
            elif horizons:
                self._copy(
                    WINDOW.join(name), lambda cells: {TICKETED.join(b"", 0): cells[max(cells)]}
                )
        for table in live.job.tables.values() if horizons else ():
            if table.group and table.group.freezes_with:
                for page in live.store.pages(table.name):
                    frozen = {r: c for r, c in page.items() if self._is_past(table, c, horizons)}
                    fresh.store.replace(table.name, frozen, 2)
        fresh.update(lambda release: msgspec.structs.replace(release, horizons=horizons))

    def _copy(self, start: bytes, change: Callable[[Cells], Cells] = dict) -> None:
        live, fresh = self._driver.state, self.fresh
        for page in live.pages(start, size=100):
            fresh.put({row: change(cells) for row, cells in page.items()})

    def differences(self, table: Table) -> Iterator[Difference]:
        live, fresh = self._driver.state.store, self.fresh.store
        if table.name not in self._written_tables() and not self._input:
            return  # late events are kept nowhere else
        for page in fresh.pages(table.name):
            self.counts["rows"] += len(page)
            yield from self.differing(table, page)
        for page in live.pages(table.name):
            yield from self.differing(table, page.keys() - fresh.get(table.name, page))

    def _written_tables(self) -> set[str | None]:
        job = self._driver.state.job
        return {*job.nodes, *(step.table for chain in job.chains.values() for step in chain.steps)}

    def differing(self, table: Table, keys: Iterable[bytes]) -> Iterator[Difference]:
        live, keys = self._driver.state, list(keys)
        expected, stored = (s.store.get(table.name, keys) for s in (self.fresh, live))
        release = live.release()
        horizons = {} if self._input else release.horizons
        # Below a horizon that was taken back, the archive may have lacked some rows' events.
        horizons_of_extra = {} if self._input else release.final
        for each in differences(table, expected, stored, keys):
            cells = expected.get(each.row) or stored[each.row]
            is_open = END in table.types and _time(table, cells, END) >= self._final
            if is_open or table.name in self._awaited or self._is_unfolded(table, each.row):
                self.counts["in flight"] += 1
            elif not self._is_past(
                table, cells, horizons_of_extra if each.kind == "extra" else horizons
            ):
                yield checks.shortened(each)

    def _is_past(self, table: Table, cells: Cells, horizons: dict[str, int]) -> bool:
        job = self._driver.state.job
        if table.name in job.nodes and job.reads_events(job.nodes[table.name]):
            latest = max((horizons.get(name, 0) for name in job.events), default=0)
            return 0 < _time(table, cells, END) <= (latest and latest + _reach(job, table.name))
        first_live = table.frozen_before(horizons)
        return first_live is not None and 0 < _time(table, cells, "start") < first_live


def _time(table: Table, cells: Cells, field: str) -> int:
    """A row that does not fit has none."""
    try:
        return to_ms(RowCodec(table).record(b"", cells)[field] or 0)
    except TidemillError:
        return 0


def _reach(job: Job, name: str) -> int:
    return max((back + _reach(job, read) for read, back in job.nodes[name].reads), default=0)
