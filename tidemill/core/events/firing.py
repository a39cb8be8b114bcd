"""Fire the timers that are due.

The watermark decides only when. An event that comes after its window has fired sets the timer
again, and the window and all that follows from it are worked out afresh, so the tables always end
the same. Only a sent alert cannot be taken back.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from tidemill.core.context import Context
from tidemill.core.events.intake import expire_again
from tidemill.core.events.results import Result, Results
from tidemill.core.events.rules import fire_absence, rule_results
from tidemill.core.events.windows import formula_results, prune_members, window_results
from tidemill.core.lease import Lease
from tidemill.core.meter import micros_since
from tidemill.core.writer import Writer
from tidemill.model.folds import Fold
from tidemill.model.job import Absence, Formula, Log, Node, Rule, Window
from tidemill.state.layout import TIMER_CELL
from tidemill.state.timers import Timer, Timers, oldest_timer

ENDS_AT_ONCE = 32
REST_RATIO = 20
"""Looking among old timers may take one part in this many of the time. HBase is slow at it."""


class Firing:
    """Works out the windows, formulas and rules whose timers the watermark has passed."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._state, self._job = writer, writer.state, writer.state.job
        self._timed = self._job.timed
        self._timers = {name: Timers(self._state, name) for name in self._timed}
        self._since, self._rest_until = 0, 0.0

    def tick(self, progress: int, shards: Collection[int]) -> Iterator[None]:
        """Fire what has become due since the last tick, and now and then all that is due."""
        started = time.monotonic()
        if started >= self._rest_until:
            self._since = oldest_timer(self._state) or progress
            self._rest_until = started + REST_RATIO * (time.monotonic() - started)
        yield from self.fire(progress, shards, min(self._since, progress))
        self._since = progress

    def fire(self, progress: int, shards: Collection[int], since: int = 0) -> Iterator[None]:
        """`progress` is a time before which every event has arrived, and is written."""
        since -= max((each.lateness for each in self._timed.values()), default=0)
        for name, timed in self._timed.items():
            until, again = self._reached(timed, progress) - timed.lateness, True
            while again:
                again = False
                for page in self._timers[name].due(since, until):
                    if timers := self._ours(page, shards):
                        again |= self._fire(timed, timers, until)
                        self._timers[name].delete(timers)
                    yield

    def fire_one(self, name: str, shard: int, end: int) -> None:
        """Work one window out again now. What reads it gets a timer."""
        self._fire(self._timed[name], [Timer(b"", end, 0, [TIMER_CELL.join(shard)])], end)

    def _reached(self, timed: Fold | Node | Absence, progress: int) -> int:
        """Hold it back while another worker has yet to do what it reads, or it might alert falsely.

        A dump sends no alerts, and goes over the shards again instead.
        """
        if not isinstance(timed, Node) or self._writer.context.quiet_until:
            return progress
        for name in timed.awaits:
            if (first := self._timers[name].first()) is not None:
                progress = min(progress, first + self._timed[name].lateness - 1)
        return progress

    def _ours(self, timers: list[Timer], shards: Collection[int]) -> list[Timer]:
        """A replay leaves a stream's timers alone: it cannot know how far that stream is."""
        timers = [
            each for each in timers if each.quiet_until or not self._writer.context.quiet_until
        ]
        timers = [t._replace(cells=[c for c in t.cells if c[0] in shards]) for t in timers]
        return [timer for timer in timers if timer.cells]

    def _fire(self, timed: Fold | Node | Absence, timers: list[Timer], until: int) -> bool:
        """Say if this has set more timers of its own."""
        quiet: dict[bytes, dict[int, int]] = defaultdict(dict)
        for timer in timers:
            for cell in timer.cells:
                dues = quiet[cell]
                dues[timer.due] = min(timer.quiet_until, dues.get(timer.due, timer.quiet_until))
        if isinstance(timed, Fold):
            for folded in self._writer.fold(timed.name, {c[TIMER_CELL.root] for c in quiet}, until):
                self._writer.propagate(folded)
            return False
        if isinstance(timed, Absence):
            roots = [(cell[TIMER_CELL.root], min(dues.values())) for cell, dues in quiet.items()]
            for at in range(0, len(roots), 1000):
                fire_absence(self._writer, timed, dict(roots[at : at + 1000]), until)
            return False
        owed: dict[tuple[str, int], dict[int, set[bytes]]] = defaultdict(lambda: defaultdict(set))
        for cell, dues in quiet.items():
            for run in _runs(dues, timed.periods.length):
                changed, later = self._results(timed, cell[0], run)
                for end in later:
                    owed[timed.name, min(run.values())][end].add(cell)
                for reader, back, cells in self._readers(timed, cell):
                    for end in changed:
                        owed[reader, run[end]][timed.periods.shift(end, back)].update(cells)
        rows = (self._timers[name].rows(cells, at) for (name, at), cells in owed.items())
        self._state.put({k: v for each in rows for k, v in each.items()})
        return any(name == timed.name for name, _ in owed)

    def _readers(self, node: Node, cell: bytes) -> Iterator[tuple[str, int, list[bytes]]]:
        """Yield what reads one shard of a node: how much later, and in which shards."""
        for reader in self._job.nodes.values():
            yield from ((reader.name, back, [cell]) for n, back in reader.reads if n == node.name)
            references = reader.references.values() if isinstance(reader, Formula) else ()
            if any(each.is_across_keys and each.variable == node.name for each in references):
                yield reader.name, 0, list(map(TIMER_CELL.join, range(self._job.shards)))

    def _results(
        self, node: Node, shard: int, quiet: Mapping[int, int]
    ) -> tuple[Collection[int], list[int]]:
        """Return the ends that its readers must look at, and those that it must itself."""
        if not isinstance(node, Window | Formula):
            if isinstance(node, Log) and not node.source.is_event:
                prune_members(self._writer.context, node, shard, quiet)
            return quiet, []  # a log, which is written already
        writer, lease = (
            self._writer,
            Lease(self._writer.context),
        )  # before the reads, as in any build
        horizons = self._state.view().horizons
        final = self._job.final_until(node, horizons)
        if not (quiet := {end: quiet[end] for end in quiet if end > final}):
            return [], []
        started = time.perf_counter_ns()
        # An end that is not on its grid comes of an earlier definition, and has no result now.
        on_grid = {end: quiet[end] for end in quiet if end == node.periods.start(end)}
        results, later = work_out(writer.context, node, shard, on_grid) if on_grid else ({}, [])
        results = {end: {} for end in quiet} | results
        writer.counts[f"step calls:{node.name}"] += sum(map(len, results.values()))
        writer.counts[f"step micros:{node.name}"] += micros_since(started)
        stored = Results(self._state, node, shard)

        def work_out_again() -> None:
            stored.claim_again(results, lease.ticket)
            cells = dict.fromkeys(results, (TIMER_CELL.join(shard),))
            self._timers[node.name].set(cells, min(quiet.values()))
            expire_again(self._state)

        with lease.redo_if_lapsed(work_out_again):
            stored.write(writer, results, lease.ticket, horizons.get(f"table {node.name}", 0))
        return sorted(quiet), later


def work_out(
    context: Context, node: Window | Formula, shard: int, quiet: Mapping[int, int]
) -> tuple[dict[int, Result], list[int]]:
    if isinstance(node, Rule):
        return rule_results(context, node, shard, quiet)
    if isinstance(node, Formula):
        return formula_results(context, node, shard, sorted(quiet)), []
    return window_results(context, node, shard, sorted(quiet)), []


def _runs(dues: Mapping[int, int], every: int) -> Iterator[dict[int, int]]:
    run: dict[int, int] = {}
    for due in sorted(dues):
        if run and due >= min(run) + ENDS_AT_ONCE * every:
            yield run
            run = {}
        run[due] = dues[due]
    yield run
