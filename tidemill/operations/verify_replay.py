"""Verify a job whose rows depend on many roots: run it afresh in a scratch store, and compare."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace

import msgspec

from tidemill.core.writer import Writer
from tidemill.jobfile.variables import END
from tidemill.model.change import Change
from tidemill.model.errors import TidemillError
from tidemill.model.job import Job, Log
from tidemill.model.schemas import Table
from tidemill.model.times import END_OF_TIME, now_ms, to_ms
from tidemill.operations.verify import Verification
from tidemill.runtime import passes
from tidemill.runtime.tasks import checks
from tidemill.runtime.tasks.compare import Check, differences
from tidemill.state.cells import newest
from tidemill.state.layout import MIRROR, THRESHOLD, TICKETED, WINDOW
from tidemill.state.letters import DeadLetters
from tidemill.state.rows import RowCodec
from tidemill.state.timers import oldest_timer
from tidemill.state.values import Difference
from tidemill.stores import Cells

FINDINGS = Check(0)


class ReplayVerification(Verification):
    def _verify(self, report: Callable[[Difference, bool], None], stack: ExitStack) -> None:
        live = self.driver.state
        if self.sample:
            raise TidemillError("a row of this job depends on many others, so it takes no --sample")
        self._fresh = fresh = self._open_scratch(stack)
        self._final = END_OF_TIME
        self._expect()
        for table in live.job.tables.values():
            checks.save(fresh, FINDINGS, self._compare(table))
        if not next(checks.saved(fresh, FINDINGS), None):
            return
        self._await_batches()
        self._outwait_edits()
        if not self.input:
            self._expect()
        for suspects in checks.saved(fresh, FINDINGS):
            now = self._again(suspects)
            changed = [each for each in suspects if now.get(each.name) != each]
            checks.forget(fresh, FINDINGS, changed)
            self.counts.update({"wrong": len(suspects) - len(changed), "in flight": len(changed)})
        if self.repair and self.counts["wrong"]:
            self._repair()
        for wrong in checks.saved(fresh, FINDINGS):
            left = self._again(wrong) if self.repair else {each.name: each for each in wrong}
            self.counts["repaired"] += len(wrong) - len(left)
            for each in wrong:
                report(each, each.name not in left)

    def _expect(self) -> None:
        """Make the scratch store's tables what the live ones should be."""
        live, job = self.driver.state, self.driver.state.job
        lateness = max(source.options.lateness for source in job.inputs.values())
        # The stream has yet to fire these, or the replay may not get to them.
        self._final = (
            min(self._final, oldest_timer(live) or END_OF_TIME, now_ms() - lateness) - 1000
        )
        for name in job.nodes:
            self._copy(THRESHOLD.join(name))
        # What is a dead letter there will be one here.
        budget = self.driver.tuning.error_budget + sum(1 for _ in DeadLetters(live))
        tuning = self.driver.tuning.model_copy(update={"error_budget": budget})
        conf = self.driver.conf.model_copy(update={"worker": tuning})
        driver = replace(self.driver, state=self._fresh, conf=conf)
        if self.input:
            passes.full(
                driver,
                self.input,
                passes.Flags(self.as_of or "0", allow_deletes=True, allow_gap=True),
            )
        else:
            self._copy_inputs()
            passes.rebuild(driver, mend=False)  # which would drop what was taken as it stands

    def _copy_inputs(self) -> None:
        """What has expired cannot be worked out again, so what came of it is taken as it stands."""
        live, fresh, view = self.driver.state, self._fresh, self.driver.state.view()
        position = 0, fresh.ticket(), 0
        with closing(Writer(live.job, fresh.store, self.driver.tuning)) as writer:
            for name in live.job.sources if view.horizons else live.job.inputs:
                start, floor = writer.mirror.prefixes[name], view.floors[name]
                source = live.job.sources[name]
                at = live.job.upstream_of(source).version(source, position)
                for page in live.pages(start):
                    values = {row[MIRROR.key]: newest(c, floor) for row, c in page.items()}
                    writer.prune(
                        writer.absorb([Change(name, k, at, values[k], "") for k in values])
                    )
        for name, node in live.job.nodes.items():
            if isinstance(node, Log):
                self._copy(WINDOW.join(name))
            elif view.horizons:
                self._copy(
                    WINDOW.join(name), lambda cells: {TICKETED.join(b"", 0): cells[max(cells)]}
                )
        for table in live.job.tables.values() if view.horizons else ():
            if table.group and table.group.freezes_with:
                for page in live.store.pages(table.name):
                    frozen = {
                        r: c for r, c in page.items() if self._is_past(table, c, view.horizons)
                    }
                    fresh.store.replace(table.name, frozen, 2)
        fresh.update(lambda release: msgspec.structs.replace(release, horizons=view.horizons))

    def _copy(self, start: bytes, change: Callable[[Cells], Cells] = dict) -> None:
        live, fresh = self.driver.state, self._fresh
        for page in live.pages(start, size=100):
            fresh.put({row: change(cells) for row, cells in page.items()})

    def _compare(self, table: Table) -> Iterator[Difference]:
        live, fresh = self.driver.state.store, self._fresh.store
        if table.name not in self._written_tables() and not self.input:
            return  # late events are kept nowhere else
        for page in fresh.pages(table.name):
            self.counts["rows"] += len(page)
            yield from self._differing(table, page)
        for page in live.pages(table.name):
            yield from self._differing(table, page.keys() - fresh.get(table.name, page))

    def _written_tables(self) -> set[str | None]:
        job = self.driver.state.job
        return {*job.nodes, *(step.table for chain in job.chains.values() for step in chain.steps)}

    def _differing(self, table: Table, keys: Iterable[bytes]) -> Iterator[Difference]:
        live, keys = self.driver.state, list(keys)
        expected, stored = (s.store.get(table.name, keys) for s in (self._fresh, live))
        release = live.view().release
        horizons = {} if self.input else release.horizons
        # Below a horizon that was taken back, the archive may have lacked some rows' events.
        horizons_of_extra = {} if self.input else release.final
        for each in differences(table, expected, stored, keys):
            cells = expected.get(each.row) or stored[each.row]
            if END in table.types and _time(table, cells, END) >= self._final:
                self.counts["in flight"] += 1
            elif not self._is_past(
                table, cells, horizons_of_extra if each.kind == "extra" else horizons
            ):
                yield checks.shortened(each)

    def _again(self, suspects: list[Difference]) -> dict[bytes, Difference]:
        tables, found = self.driver.state.job.tables, dict[bytes, Difference]()
        for name in {each.table for each in suspects}:
            rows = (each.row for each in suspects if each.table == name)
            found |= {each.name: each for each in self._differing(tables[name], rows)}
        return found

    def _is_past(self, table: Table, cells: Cells, horizons: dict[str, int]) -> bool:
        job = self.driver.state.job
        if table.name in job.nodes:
            latest = max((horizons.get(name, 0) for name in job.events), default=0)
            return 0 < _time(table, cells, END) <= (latest and latest + _reach(job, table.name))
        first_live = table.frozen_before(horizons)
        return first_live is not None and 0 < _time(table, cells, "start") < first_live

    def _repair(self) -> None:
        if self.input:
            # An extra row may come of events that only the archive lacks, so it stays.
            passes.full(self.driver, self.input, passes.Flags(self.as_of, mend=True, sends=False))
        else:
            passes.rebuild(self.driver, sends=False)


def _time(table: Table, cells: Cells, field: str) -> int:
    """A row that does not fit has none."""
    try:
        return to_ms(RowCodec(table).record(b"", cells)[field] or 0)
    except TidemillError:
        return 0


def _reach(job: Job, name: str) -> int:
    return max((back + _reach(job, read) for read, back in job.nodes[name].reads), default=0)
