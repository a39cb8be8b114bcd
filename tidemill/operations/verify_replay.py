"""Verify a job whose rows depend on many roots: run it afresh in a scratch store, and compare."""

from collections.abc import Callable
from contextlib import ExitStack

from tidemill.model.errors import TidemillError
from tidemill.operations.scratch import ScratchRun, open_scratch
from tidemill.operations.verify import Verification
from tidemill.runtime import passes
from tidemill.runtime.tasks import checks
from tidemill.runtime.tasks.compare import Check
from tidemill.state.values import Difference

FINDINGS = Check(0)


class ReplayVerification(Verification):
    def _verify(self, report: Callable[[Difference, bool], None], stack: ExitStack) -> None:
        live = self.driver.state
        if self.sample:
            raise TidemillError("a row of this job depends on many others, so it takes no --sample")
        fresh = open_scratch(self.driver, self.scratch, stack)
        self._replay = ScratchRun(self.driver, fresh, self.input, self.as_of)
        self._replay.counts = self.counts
        self._replay.run()
        for table in live.job.tables.values():
            checks.save(fresh, FINDINGS, self._replay.differences(table))
        if not next(checks.saved(fresh, FINDINGS), None):
            return
        self._await_batches()
        self._outwait_edits()
        if not self.input:
            self._replay.run()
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

    def _again(self, suspects: list[Difference]) -> dict[bytes, Difference]:
        tables, found = self.driver.state.job.tables, dict[bytes, Difference]()
        for name in {each.table for each in suspects}:
            rows = (each.row for each in suspects if each.table == name)
            found |= {each.name: each for each in self._replay.differing(tables[name], rows)}
        return found

    def _repair(self) -> None:
        if self.input:
            # An extra row may come of events that only the archive lacks, so it stays.
            passes.full(self.driver, self.input, passes.Flags(self.as_of, mend=True, sends=False))
        else:
            passes.rebuild(self.driver, passes.Flags(mend=True, sends=False))
