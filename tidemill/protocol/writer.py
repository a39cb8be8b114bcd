"""Apply changes and build roots. Any number of writers may do so at once, late or twice."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any

from tidemill.errors import StepError, TidemillError
from tidemill.job.conf import Tuning
from tidemill.job.model import Chain, Job
from tidemill.protocol.change import Change
from tidemill.protocol.mirror import PREFIX_BYTES, Mirror, newest
from tidemill.protocol.output import Output
from tidemill.protocol.reads import PageReader, link_prefix
from tidemill.protocol.runner import Runner
from tidemill.protocol.state import State, View
from tidemill.stores import Cells, Store

ROOTS_AT_ONCE = 200_000
LEASE_ATTEMPTS = 3


class Writer:
    """Belongs to one thread."""

    def __init__(self, job: Job, store: Store, tuning: Tuning) -> None:
        self.state = State(job, store)
        self.mirror = Mirror(self.state)
        self.counts: Counter[str] = Counter()
        self._job = job
        self._store = store
        self._tuning = tuning
        self._runners = {root: Runner(chain) for root, chain in job.chains.items()}
        self._view: View | None = None

    def apply(self, changes: Iterable[Change]) -> None:
        """Return once every row that these changes affect is written."""
        generation, floors = self._view = self._view or self.state.view()
        changes = list(changes)
        fresh = [
            change for change in changes if generation + change.version >= floors[change.source]
        ]
        latest = self.mirror.write(fresh, generation)
        # Reading back shows the versions that others wrote, and so the parents that a child left.
        rows = self._store.get(self.state.table, latest)
        garbage, parents = self.mirror.index((*latest[row][:2], rows[row]) for row in rows)
        causes: dict[Any, Change] = {(c.source, None, c.key): c for c in latest.values()}
        for (source, fields, parent), key in parents.items():
            causes[source, fields, parent] = causes[source, None, key]
        for chain in self._job.chains.values():
            affected = self._affected(chain, causes)
            while roots := dict(islice(affected, ROOTS_AT_ONCE)):
                self._build_roots(chain, roots)
        # Prune last: until now, a retry needed the old versions to find those parents.
        self._store.delete(self.state.table, garbage)
        self.counts.update(changes=len(changes), stale=len(changes) - len(fresh))

    def build_range(self, chain: Chain, start: bytes, stop: bytes) -> Iterator[None]:
        """Build the roots in a range of mirror keys, yielding after each page."""
        size = self._tuning.page_rows
        while rows := self._build(
            chain, partial(self._store.scan, self.state.table, start, stop, size)
        ):
            start = max(rows) + b"\0"
            yield

    def close(self) -> None:
        with ExitStack() as stack:
            for runner in self._runners.values():
                stack.callback(runner.close)

    def _affected(
        self, chain: Chain, causes: Mapping[Any, Change]
    ) -> Iterator[tuple[bytes, Change]]:
        """Yield each root that the changes reach, with a change that does."""
        linked = {}
        direct = []
        for read in chain.reads:
            links, wanted = (
                link_prefix(chain, read),
                (read.source, read.fields if read.children else None),
            )
            for cause, change in causes.items():
                if cause[:2] == wanted:
                    if read.own:
                        direct.append((cause[2], change))
                    else:
                        linked[links + cause[2]] = change
        if linked:
            for link, root in self._store.members(self.state.sets, linked):
                yield root, linked[link]
        yield from direct
        yield from (
            (c[2], change) for c, change in causes.items() if c[:2] == (chain.root.name, None)
        )

    def _build_roots(self, chain: Chain, roots: Mapping[bytes, Change]) -> None:
        keys = sorted(self.mirror.prefixes[chain.root.name] + root for root in roots)
        for at in range(0, len(keys), self._tuning.page_rows):
            page = keys[at : at + self._tuning.page_rows]
            try:
                self._build(chain, partial(self._store.get, self.state.table, page))
            except StepError as error:
                if (cause := roots.get(error.key)) and cause.place:
                    raise StepError(f"{cause.place}: {error}") from error.__cause__
                raise

    def _build(self, chain: Chain, read: Callable[[], dict[bytes, Cells]]) -> dict[bytes, Cells]:
        """Build the page of roots that `read` gives, and return it."""
        for _ in range(LEASE_ATTEMPTS):
            # Ticket first: whoever misses a change holds an older ticket than the build it causes.
            expiry = time.time() + self._tuning.lease_s
            ticket = self._store.ticket(self.state.table)
            rows = read()
            self._view = self.state.view()
            outputs = self._run(chain, rows, self._view.floors)
            # HBase forgets a delete in the end, and a very old ticket could bring the row back.
            if time.time() < expiry:
                for output in outputs:
                    self.counts += output.write(ticket)
                self.counts["built"] += len(rows)
                return rows
        raise TidemillError("a page keeps outlasting its ticket: lower page_rows or raise lease_s")

    def _run(
        self, chain: Chain, rows: Mapping[bytes, Cells], floors: Mapping[str, bytes]
    ) -> Iterable[Output]:
        root = chain.root
        values = {
            row[PREFIX_BYTES:]: newest(cells, floors[root.name]) for row, cells in rows.items()
        }
        tables = [table for table in self._job.tables.values() if table.root is root]
        outputs = {table.name: Output(self.state, table, values) for table in tables}
        self._runners[root.name].run(
            {key: root.unpack(value) for key, value in values.items() if value},
            PageReader(self.state, self.mirror, chain, floors),
            lambda table, key, record: outputs[table].add(key, record),
        )
        return outputs.values()
