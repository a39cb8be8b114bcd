"""Work out the rows of some roots, and write them under a ticket."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial

from tidemill.errors import StepError, TidemillError
from tidemill.events.waits import Waits
from tidemill.job.conf import Tuning
from tidemill.job.model import Chain, Job
from tidemill.job.schemas import Table
from tidemill.protocol.cache import Cache
from tidemill.protocol.groups import GroupOutput
from tidemill.protocol.letters import DeadLetters, RootLetter
from tidemill.protocol.mirror import PREFIX_BYTES, Mirror, newest
from tidemill.protocol.output import Output
from tidemill.protocol.reads import PageReader
from tidemill.protocol.runner import Runner
from tidemill.protocol.state import State, View
from tidemill.stores import Cells, Store
from tidemill.watch.meter import Metered
from tidemill.watch.trace import tracing

LEASE_ATTEMPTS = 3


class Builder:
    """Belongs to one thread."""

    def __init__(self, job: Job, store: Store, tuning: Tuning, cache: Cache | None = None) -> None:
        self.counts: Counter[str] = Counter()
        self.state = State(job, store := Metered(store, self.counts))
        self.mirror = Mirror(self.state)
        self.letters = DeadLetters(self.state, tuning.error_budget)
        self.runners = {root: Runner(chain, self.counts) for root, chain in job.chains.items()}
        self._job = job
        self._store = store
        self._tuning = tuning
        self._cache = cache
        self._view: View | None = None
        self.lease_ms = int(tuning.lease_s * 1000)
        self.quiet_until = 0
        """Set in a replay, to the time of its start. It sends no alert that is due by then."""

    def build_roots(self, source: str, roots: Mapping[bytes, str]) -> None:
        """Build these roots. Each has the place of the change that reached it, for messages."""
        keys = sorted(self.mirror.prefixes[source] + root for root in roots)
        for at in range(0, len(keys), self._tuning.page_rows):
            page = keys[at : at + self._tuning.page_rows]
            self._build(self._job.chains[source], partial(self.read_roots, page), roots)

    def build_range(self, chain: Chain, start: bytes, stop: bytes) -> Iterator[None]:
        """Build the roots in a range of mirror keys, yielding after each page."""
        scan = partial(self._store.scan, self.state.table, limit=self._tuning.page_rows)
        while rows := self._build(chain, partial(scan, start, stop), {}):
            start = max(rows) + b"\0"
            yield

    def read_roots(self, keys: list[bytes]) -> dict[bytes, Cells]:
        """A root that the mirror lacks is there too, with no cells, and so loses any rows."""
        return {key: {} for key in keys} | self._store.get(self.state.table, keys)

    def compute(
        self,
        chain: Chain,
        rows: Mapping[bytes, Cells],
        floors: Mapping[str, bytes],
        on_failure: Callable[[StepError], None],
    ) -> list[Output]:
        """Work out the output of these mirror rows, leaving out those that a step fails on."""
        root, floor = chain.root, floors[chain.root.name]
        values = {row[PREFIX_BYTES:]: newest(cells, floor) for row, cells in rows.items()}
        tables = dict.fromkeys(step.table for step in chain.steps if step.table)
        outputs = [self._output(self._job.tables[name], values) for name in tables]
        try:
            self.runners[root.name].run(
                {key: root.unpack(value) for key, value in values.items() if value},
                PageReader(self.state, self.mirror, chain, floors, self._cache, self.counts),
                {output.table.name: output.add for output in outputs},
            )
        except StepError as error:
            if not error.key:
                raise
            on_failure(error)
            # In halves, so that many failures do not each cost a whole page.
            rest = [item for item in rows.items() if item[0][PREFIX_BYTES:] != error.key]
            halves = filter(None, (dict(rest[::2]), dict(rest[1::2])))
            return [
                each for half in halves for each in self.compute(chain, half, floors, on_failure)
            ]
        return outputs

    def write_rows(self, table: Table, rows: Mapping[bytes, Cells], ticket: int) -> None:
        self._store.replace(table.name, rows, ticket)
        self.counts["written"] += sum(map(bool, rows.values()))

    def close(self) -> None:
        with ExitStack() as stack:
            for runner in self.runners.values():
                stack.callback(runner.close)

    def _output(self, table: Table, roots: Iterable[bytes]) -> Output:
        if table.name in self._job.absences:
            return Waits(table, roots)
        return (GroupOutput if table.group else Output)(table, roots)

    def _build(
        self, chain: Chain, read: Callable[[], dict[bytes, Cells]], places: Mapping[bytes, str]
    ) -> dict[bytes, Cells]:
        """Build the page of roots that `read` gives, and return it."""

        def reject(failed: Callable[[StepError], None], error: StepError) -> None:
            failed(error)
            place = places.get(error.key, "")
            letter = RootLetter(place, error.step, str(error), error.source, error.key)
            if place:
                error.args = (f"{place}: {error}",)
            self.letters.add(letter, error)
            self.counts["rejected"] += 1

        for _ in range(LEASE_ATTEMPTS):
            # Ticket first: whoever misses a change holds an older ticket than the build it causes.
            expiry = time.time() + self._tuning.lease_s
            ticket = self._store.ticket(self.state.table)
            rows = read()
            view = self._view = self.state.view()
            with tracing(self.state, view, self.runners[chain.root.name], rows) as failed:
                outputs = self.compute(chain, rows, view.floors, partial(reject, failed))
            # HBase forgets a delete in the end, and a very old ticket could bring the row back.
            if time.time() < expiry:
                for output in outputs:
                    output.write(self, ticket, view)
                if self.letters.budget:
                    self.letters.remove_roots(
                        chain.root.name, {k for o in outputs for k in o.owned}
                    )
                self.counts["built"] += len(rows)
                return rows
        raise TidemillError("a page keeps outlasting its ticket: lower page_rows or raise lease_s")
