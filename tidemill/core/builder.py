"""Run the executors over a page of roots, to compute their rows. The writer writes them."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from tidemill.core.context import Context
from tidemill.core.events.absence import AbsenceOutput
from tidemill.core.groups import GroupOutput
from tidemill.core.lease import LEASE_ATTEMPTS, Lease
from tidemill.core.lookups import Links, Lookups, Overfull
from tidemill.core.members import member_output
from tidemill.core.output import Output
from tidemill.core.runner import Runner, Watch
from tidemill.core.trace import Tracer, tracing
from tidemill.model.errors import StepError, TidemillError
from tidemill.model.job import Chain
from tidemill.state.cells import newest
from tidemill.state.layout import MIRROR
from tidemill.state.state import View
from tidemill.state.values import RootLetter
from tidemill.stores import Cells


class Page(NamedTuple):
    """A batch of roots that were read under one ticket, with their computed output."""

    lease: Lease
    view: View
    roots: dict[bytes, Cells]
    outputs: list[Output]


class Builder:
    """Runs the job's chains over mirror rows. It holds the executors, so it belongs to one thread.

    The writer calls `build`. `explain`, `verify` and `publish` call `compute` on a store that is
    read only, and so see just what a writer would write.
    """

    def __init__(self, context: Context, watch: Watch | None = None) -> None:
        self.context, self._watch = context, watch
        self._runners = {root: Runner(c, context) for root, c in context.job.chains.items()}
        self._room = dict.fromkeys(context.job.chains, context.tuning.page_rows)
        """How many roots the next page of each chain may have."""

    def build(
        self, chain: Chain, read: Callable[[int], dict[bytes, Cells]], places: Mapping[bytes, str]
    ) -> Page:
        """Take a ticket, `read` up to a number of roots, and work them out within the lease."""
        context, name, lapses = self.context, chain.name, 0

        def reject(tracer: Tracer | None, error: StepError) -> None:
            if tracer:
                tracer.failed(error)
            place = places.get(error.key, "")
            letter = RootLetter(place, error.step, str(error), error.source, error.key)
            if place:
                error.args = (f"{place}: {error}",)
            context.reject(letter, error)

        while lapses < LEASE_ATTEMPTS:
            # Ticket first: whoever misses a change holds an older ticket than the build it causes.
            lease = Lease(context)
            roots, view = read(self._room[name]), context.state.view()
            try:
                with tracing(context.state, view, chain, roots) as tracer:
                    on_failure = partial(reject, tracer)
                    links = Links(lease.ticket, view.release.has_format_1_links)
                    outputs = self._compute(chain, roots, view.floors, on_failure, tracer, links)
            except Overfull as overfull:
                self._room[name] = max(1, int(len(roots) * overfull.share))
                continue
            if not lease.is_over:
                self._room[name] = min(2 * self._room[name], context.tuning.page_rows)
                return Page(lease, view, roots, outputs)
            lapses += 1
        raise TidemillError("a page keeps outlasting its ticket: lower page_rows or raise lease_s")

    def read_roots(self, source: str, keys: Iterable[bytes]) -> dict[bytes, Cells]:
        """A root that the mirror lacks is there too, with no cells, and so loses any rows."""
        start = self.context.mirror.prefixes[source]
        rows: dict[bytes, Cells] = {start + key: {} for key in keys}
        return rows | self.context.state.get(rows)

    def compute(
        self,
        chain: Chain,
        rows: Mapping[bytes, Cells],
        floors: Mapping[str, bytes],
        on_failure: Callable[[StepError], None],
        watch: Watch | None = None,
    ) -> list[Output]:
        """Work out the output of these mirror rows, leaving out those that a step fails on."""
        try:
            return self._compute(chain, rows, floors, on_failure, watch)
        except Overfull:
            halves = _halves(rows.items())
        return [o for half in halves for o in self.compute(chain, half, floors, on_failure, watch)]

    def close(self) -> None:
        with ExitStack() as stack:
            for runner in self._runners.values():
                stack.callback(runner.close)

    def _compute(
        self,
        chain: Chain,
        rows: Mapping[bytes, Cells],
        floors: Mapping[str, bytes],
        on_failure: Callable[[StepError], None],
        watch: Watch | None,
        links: Links | None = None,
    ) -> list[Output]:
        root, floor = chain.root, floors[chain.root.name]
        values = {row[MIRROR.key]: newest(cells, floor) for row, cells in rows.items()}
        outputs = [self._output(name, values) for name in chain.tables]
        try:
            self._runners[chain.name].run(
                {key: root.unpack(value) for key, value in values.items() if value},
                Lookups(self.context, chain, floors, links),
                {output.table.name: output.add for output in outputs},
                watch or self._watch,
            )
        except StepError as error:
            if not error.key:
                raise
            on_failure(error)
            # In halves, so that many failures do not each cost a whole page.
            halves = _halves(item for item in rows.items() if item[0][MIRROR.key] != error.key)
            again = (self._compute(chain, h, floors, on_failure, watch, links) for h in halves)
            return [output for outputs in again for output in outputs]
        return outputs

    def _output(self, name: str, roots: Iterable[bytes]) -> Output:
        if members := member_output(job := self.context.job, name, roots):
            return members
        if (table := job.tables[name]).name in job.absences:
            return AbsenceOutput(table, roots)
        return (GroupOutput if table.group else Output)(table, roots)


def _halves(rows: Iterable[tuple[bytes, Cells]]) -> list[dict[bytes, Cells]]:
    listed = list(rows)
    return list(filter(None, (dict(listed[::2]), dict(listed[1::2]))))
