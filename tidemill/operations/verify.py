"""Find suspect rows on any container, tell those in flight from the wrong ones, and mend those."""

import logging
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from tidemill.core.writer import Writer
from tidemill.model.change import AFTER_EVERY_RUN
from tidemill.model.errors import Stopped, TidemillError
from tidemill.model.times import now_ms
from tidemill.operations.scratch import load_apart, open_scratch
from tidemill.operations.verify_receivers import verify_receiver
from tidemill.runtime import guards, passes
from tidemill.runtime.driver import Driver
from tidemill.runtime.naming import Given
from tidemill.runtime.snapshots import Origin, open_origins
from tidemill.runtime.tasks import checks
from tidemill.runtime.tasks.checks import CheckRoots, CheckRows, Span
from tidemill.runtime.tasks.compare import Check, Comparer
from tidemill.runtime.tasks.load import Load
from tidemill.runtime.tasks.ranges import row_ranges
from tidemill.state import batches, fanouts
from tidemill.state.heartbeat import peers
from tidemill.state.layout import OWED, VERIFIED
from tidemill.state.mirror import ROWS_PER_CUT
from tidemill.state.rows import RowCodec
from tidemill.state.tasks import TaskStatus
from tidemill.state.values import Difference, Verified
from tidemill.stores.base import MAX_TICKET_LAG_MS

LOOKS = 3
"""A busy row may be caught twice in the same state, but hardly this many times more."""
END_OF_LOG = (2**48 - 1, 2**64 - 1, 2**32 - 1)

log = logging.getLogger("tidemill")


@dataclass
class Verification:
    """One run of `verify`, for a job in which each row follows from one root."""

    driver: Driver
    input: Given = None
    as_of: Given = None
    scratch: str | None = None
    sample: int | None = None
    repair: bool = False
    counts: Counter[str] = field(default_factory=Counter)

    def run(self, report: Callable[[Difference, bool], None]) -> Counter[str]:
        """Call `report` with each wrong row, and whether it was mended."""
        state = self.driver.state
        if not (release := state.stored()):
            raise TidemillError(f"{state.store.location} holds nothing of {state.job.name}")
        state.check(release)
        if release.unfinished:
            raise TidemillError(
                f"a {release.unfinished} is unfinished: let it end, or run it again"
            )
        with ExitStack() as stack:
            self._verify(report, stack)
        for route in () if self.sample else state.job.routes.values():
            self.counts += verify_receiver(self.driver, route, self.repair, report)
        checked = self.counts["roots"] or self.counts["rows"]
        verified = Verified(now_ms(), checked, self.counts["wrong"], self.counts["repaired"])
        state.note(VERIFIED, verified)
        return self.counts

    def _verify(self, report: Callable[[Difference, bool], None], stack: ExitStack) -> None:
        state = self.driver.state
        check, origins = Check(random.getrandbits(62)), list[Origin]()
        if self.input:
            origins = stack.enter_context(open_origins(self.driver, self.input, self.as_of))
            check = self._load(origins, check.run, stack)
        stack.callback(self._clean_up, check)
        comparer = stack.enter_context(closing(Comparer(state, check)))
        spans = {span.name: span.encode() for span in self._spans(comparer, check)}
        self.counts += self.driver.run("verify", check.run, spans)
        for suspects in checks.saved(state, check):
            self._confirm(comparer, check, suspects)
        if self.repair and self.counts["wrong"] and origins:
            passes.load(self.driver, origins, passes.Flags(sends=False))
        for wrong in checks.saved(state, check):
            left = self._mend(comparer, wrong) if self.repair else wrong
            names = {each.name for each in left}
            self.counts["repaired"] += len(wrong) - len(left)
            for each in wrong:
                report(each, each.name not in names)

    def _load(self, origins: list[Origin], run: int, stack: ExitStack) -> Check:
        """Load the snapshots into a store of their own."""
        live, stamps, loads = self.driver.state, dict[str, bytes](), list[Load]()
        if missing := {up.name for _, up in live.job.floors.values()} - {
            o.upstream.name for o in origins
        }:
            raise TidemillError(
                f"a snapshot of each upstream is needed: give --input {min(missing)}=..."
            )
        for origin in origins:
            upstream, taken = (
                origin.upstream,
                origin.take(None, None if self.repair else END_OF_LOG),
            )
            guards.check_floor(live, upstream, taken.position)
            for source in live.job.captured_by(upstream.name):
                version = upstream.version(source, taken.position, AFTER_EVERY_RUN - 1)
                stamp = stamps[upstream.floor_name(source)] = live.view().generation + version
                loads += (Load(part, stamp) for part in taken.parts if part.source == source.name)
        load_apart(self.driver, state := open_scratch(self.driver, self.scratch, stack), loads)
        return Check(run, state.store.location, stamps)

    def _spans(self, comparer: Comparer, check: Check) -> Iterator[Span]:
        job, mirror = self.driver.state.job, comparer.context.mirror
        size = ROWS_PER_CUT if self.sample else self.driver.tuning.task_rows
        for root in job.chains:
            ranges = mirror.ranges(mirror.prefixes[root], size)
            yield from self._some(CheckRoots, check, root, list(ranges))
            for table in job.tables.values():
                if table.root.name == root:
                    yield from self._some(CheckRows, check, table.name, row_ranges(table, ranges))

    def _some(
        self, kind: type[Span], check: Check, subject: str, ranges: list[tuple[bytes, bytes | None]]
    ) -> list[Span]:
        if not self.sample:
            return [kind(check, subject, *edges, None) for edges in ranges]
        chosen = random.sample(ranges, min(len(ranges), math.ceil(self.sample / 100)))
        return [
            kind(check, subject, *edges, math.ceil(self.sample / len(chosen))) for edges in chosen
        ]

    def _confirm(self, comparer: Comparer, check: Check, suspects: list[Difference]) -> None:
        """Keep the rows that differ in the same way after all batches under way have ended."""
        failed = [each for each in suspects if each.kind == "failed"]
        wrong = [each for each in suspects if each.kind != "failed"]
        for _ in range(LOOKS):
            if wrong:
                self._await_batches()
                self._await_fanouts()
                wrong = _persisting(comparer, wrong)
        names = {each.name for each in wrong + failed}
        checks.forget(
            self.driver.state, check, (each for each in suspects if each.name not in names)
        )
        self.counts.update({"wrong": len(names), "in flight": len(suspects) - len(names)})

    def _await_batches(self) -> None:
        state, lease_s = self.driver.state, self.driver.tuning.lease_s
        patience = time.monotonic() + 10
        # A batch that is older than a lease has lost its writer.
        for waiting in batches.awaited(state, lease_s):
            if self.driver.stop.wait(0.05):
                raise Stopped("stopped")
            if time.monotonic() > patience:
                left_s = max(began for _, began in waiting) + lease_s - time.time()
                log.warning("waiting up to %.0f s for a slow, or killed, stream's batch", left_s)
                patience = math.inf

    def _await_fanouts(self) -> None:
        """Wait for those that are owed now, as long as some worker gets on with them."""
        state, now, started = self.driver.state, OWED.join(time.time_ns()), time.time()
        while earlier := [owed for owed in fanouts.pending(state).values() if min(owed) < now]:
            moved = max(started, *(walk.touched for owed in earlier for walk in owed.values()))
            if not peers(state) or time.time() > moved + 3 * fanouts.STUCK_S:
                log.warning("a stopped stream left fan-outs unfinished: run it again")
                return
            if self.driver.stop.wait(0.2):
                raise Stopped("stopped")

    def _mend(self, comparer: Comparer, wrong: list[Difference]) -> list[Difference]:
        """Return the rows that stay wrong."""
        state, job = self.driver.state, self.driver.state.job
        failed = [each for each in wrong if each.kind == "failed"]
        wrong = [each for each in wrong if each.kind != "failed"]
        self._outwait_edits()
        ticket = state.ticket()  # before the reads, as in any build
        current = comparer.again(wrong).values()
        with closing(Writer(job, state.store, self.driver.tuning)) as writer:
            for table in job.tables.values():
                ours = [each for each in current if each.table == table.name]
                writer.propagate(
                    writer.write(table, {e.row: {} for e in ours if e.kind == "extra"}, ticket)
                )
                roots = filter(None, (RowCodec(table).root(each.row) for each in ours))
                writer.build_roots(table.root.name, dict.fromkeys(roots, ""))
        return failed + _persisting(comparer, wrong)

    def _outwait_edits(self) -> None:
        """An edit by hand is stamped with the time, and the next ticket must be above that."""
        time.sleep(MAX_TICKET_LAG_MS / 1000 + 0.1)

    def _clean_up(self, check: Check) -> None:
        state = self.driver.state
        for found in checks.saved(state, check):
            checks.forget(state, check, found)
        TaskStatus(state, "", check.run).clear(finished=True)


def _persisting(comparer: Comparer, suspects: list[Difference]) -> list[Difference]:
    now = comparer.again(suspects)
    return [
        each
        for each in suspects
        if each.name in now and each.cells.items() & checks.shortened(now[each.name]).cells.items()
    ]
