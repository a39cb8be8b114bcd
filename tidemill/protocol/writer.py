"""Apply changes and build roots. Any number of writers may do so at once, late or twice."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any

from tidemill.errors import InputError, StepError, TidemillError
from tidemill.job.conf import Tuning
from tidemill.job.model import Chain, Job
from tidemill.protocol.change import EVERY_KEY, PARTIAL, Change
from tidemill.protocol.flights import Flight
from tidemill.protocol.letters import DeadLetters, PatchLetter, RootLetter
from tidemill.protocol.mirror import PREFIX_BYTES, Mirror, accepted, newest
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
        self.letters = DeadLetters(self.state, tuning.error_budget)
        self.runners = {root: Runner(chain) for root, chain in job.chains.items()}
        self.counts: Counter[str] = Counter()
        self._job = job
        self._store = store
        self._tuning = tuning
        self._flight = Flight(self.state)
        self._view: View | None = None

    def apply(
        self, changes: Iterable[Change], await_earlier: Callable[[], None] = lambda: None
    ) -> None:
        """Return once every row that these changes affect is written.

        `await_earlier` returns when other threads have written the changes that came before.
        """
        generation, floors = self._view = self._view or self.state.view()
        changes = list(changes)
        fresh = [c for c in changes if c.version >= floors[c.source][2:]]
        with self._flight.under_way():
            doubtful = self._apply([c for c in fresh if c.key != EVERY_KEY], generation, floors)
            for change in fresh:
                if change.key == EVERY_KEY:
                    self._truncate(change, generation)
        if doubtful:
            await_earlier()
            self._reject_patches(doubtful, generation)
        self.counts.update(changes=len(changes), stale=len(changes) - len(fresh))

    def build_roots(self, chain: Chain, roots: Mapping[bytes, Change | None]) -> None:
        """Build these roots. Each may come with the change that reached it, for messages."""
        keys = sorted(self.mirror.prefixes[chain.root.name] + root for root in roots)
        for at in range(0, len(keys), self._tuning.page_rows):
            page = keys[at : at + self._tuning.page_rows]
            self._build(chain, partial(self.read_roots, page), roots)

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
        root = chain.root
        values = {
            row[PREFIX_BYTES:]: newest(cells, floors[root.name]) for row, cells in rows.items()
        }
        tables = [table for table in self._job.tables.values() if table.root is root]
        outputs = {table.name: Output(self.state, table, values) for table in tables}
        try:
            self.runners[root.name].run(
                {key: root.unpack(value) for key, value in values.items() if value},
                PageReader(self.state, self.mirror, chain, floors),
                lambda table, key, record: outputs[table].add(key, record),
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
        return list(outputs.values())

    def close(self) -> None:
        with ExitStack() as stack:
            stack.callback(self._flight.close)
            for runner in self.runners.values():
                stack.callback(runner.close)

    def _apply(
        self, changes: list[Change], generation: bytes, floors: Mapping[str, bytes]
    ) -> dict[bytes, Change]:
        """Return the patches that found no row to patch."""
        latest = self.mirror.write(changes, generation)
        # Reading back shows the versions that others wrote, and so the parents that a child left.
        rows = self._store.get(self.state.table, latest)
        garbage, parents = self.mirror.index(((*latest[r][:2], rows[r]) for r in rows), floors)
        causes: dict[Any, Change] = {(c.source, None, c.key): c for c in latest.values()}
        for (source, fields, parent), key in parents.items():
            causes[source, fields, parent] = causes[source, None, key]
        for chain in self._job.chains.values():
            affected = self._affected(chain, causes)
            while roots := dict(islice(affected, ROOTS_AT_ONCE)):
                self.build_roots(chain, roots)
        # Prune last: until now, a retry needed the old versions to find those parents.
        self._store.delete(self.state.table, garbage)
        return _lacking(latest, rows, floors)

    def _reject_patches(self, patches: dict[bytes, Change], generation: bytes) -> None:
        rows = self._store.get(self.state.table, patches)
        for change in _lacking(patches, rows, self.state.floors()).values():
            problem = (
                f"{change.source} {self._job.sources[change.source].key.describe(change.key)}: the "
                "change leaves fields out, and the store has no row to take them from. Run "
                "`tidemill full` first, or set binlog_row_image=FULL on MySQL, or REPLICA IDENTITY "
                "FULL on PostgreSQL"
            )
            letter = PatchLetter(change.place, "mirror", problem, change, generation)
            self.letters.add(letter, InputError(f"{change.place}: {problem}"))
            self.counts["rejected"] += 1

    def _truncate(self, change: Change, generation: bytes) -> None:
        name = change.source
        if self._job.sources[name].options.on_truncate == "stop":
            raise InputError(
                f"{change.place}: {name} was truncated: set `on_truncate: delete` on the source, "
                "or run `tidemill full --allow-deletes` on a new snapshot"
            )
        self.state.raise_floors(generation + change.version, [name])
        for root, chain in self._job.chains.items():
            if name in (root, *(read.source for read in chain.reads)):
                start = self.mirror.prefixes[root]
                for _ in self.build_range(chain, start, start + b"\xff"):
                    pass

    def _affected(
        self, chain: Chain, causes: Mapping[Any, Change]
    ) -> Iterator[tuple[bytes, Change]]:
        """Yield each root that the changes reach, with a change that does."""
        linked = {}
        direct = []
        for read in chain.reads:
            links = link_prefix(chain, read)
            wanted = read.source, read.fields if read.children else None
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

    def _build(
        self,
        chain: Chain,
        read: Callable[[], dict[bytes, Cells]],
        causes: Mapping[bytes, Change | None],
    ) -> dict[bytes, Cells]:
        """Build the page of roots that `read` gives, and return it."""

        def reject(error: StepError) -> None:
            place = cause.place if (cause := causes.get(error.key)) else ""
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
            self._view = self.state.view()
            outputs = self.compute(chain, rows, self._view.floors, reject)
            # HBase forgets a delete in the end, and a very old ticket could bring the row back.
            if time.time() < expiry:
                for output in outputs:
                    self.counts += output.write(ticket)
                if self.letters.budget:
                    self.letters.remove_roots(
                        chain.root.name, {k for o in outputs for k in o.owned}
                    )
                self.counts["built"] += len(rows)
                return rows
        raise TidemillError("a page keeps outlasting its ticket: lower page_rows or raise lease_s")


def _lacking(
    changes: Mapping[bytes, Change], rows: Mapping[bytes, Cells], floors: Mapping[str, bytes]
) -> dict[bytes, Change]:
    """Return the patches that are the newest in their rows, and do not add up to a record."""
    return {
        row: change
        for row, change in changes.items()
        if change.value.startswith(PARTIAL)
        and (cells := accepted(rows.get(row, {}), floors[change.source]))
        and max(cells) >= floors[change.source]
        and cells[max(cells)]
        and not newest(cells, floors[change.source])
    }
