"""Why is this row as it is? Work it out again from the store, and show the working."""

import zlib
from collections.abc import Sequence
from contextlib import closing
from itertools import islice
from typing import Any, Literal

import msgspec

from tidemill.errors import StepError
from tidemill.events import rules, windows
from tidemill.events.progress import Progress
from tidemill.events.timers import Timers
from tidemill.events.waits import due
from tidemill.job.caveats import is_unfollowed
from tidemill.job.conf import Tuning
from tidemill.job.model import Formula, Node, Rule, Window
from tidemill.job.schemas import Table
from tidemill.job.variables import ALERT_ID, END
from tidemill.protocol.fanouts import pending
from tidemill.protocol.rows import Rows
from tidemill.protocol.state import State
from tidemill.protocol.writer import Writer
from tidemill.schema import Record, pack
from tidemill.stores import Cells
from tidemill.times import END_OF_TIME, now_ms, span_text, time_text, to_ms
from tidemill.watch.evidence import Recording, SourceRow, source_rows
from tidemill.watch.story import Story, Teller, Told, plain

MAX_SCANNED = 100_000
"""A group does not name its members, so they are searched for among this many roots."""
MAX_STORIES = 10
MAX_ROWS = 200


class Explanation(msgspec.Struct):
    table: str
    key: str
    verdict: Literal["agrees", "different", "missing", "extra", "failed", "unchecked"] = "unchecked"
    notes: list[str] = []
    stored: dict[str, str] = {}
    """The row's cells."""
    expected: dict[str, str] = {}
    dropped_by: str | None = None
    rows: list[SourceRow] = []
    stories: list[Story] = []

    @property
    def is_wrong(self) -> bool:
        return self.verdict not in ("agrees", "unchecked")


def explain(state: State, name: str, values: Sequence[Any]) -> Explanation:
    table = state.job.table(name)
    key = table.key.require(values)
    with closing(Writer(state.job, store := Recording(state.store), Tuning(cache_mb=0))) as writer:
        working = _Working(writer, store, table, key)
        expected, found = working.expected(), working.found
    stored = state.store.get(name, [row := Rows(table).key(key)]).get(row, {})
    found.stored, found.expected = _texts(stored), _texts(expected or {})
    if expected == stored:
        found.verdict = "agrees"
    elif working.doubt:
        found.notes.append(working.doubt)
    elif expected is not None:
        found.verdict = "extra" if not expected else "different" if stored else "missing"
        found.notes.append(_likely_cause(state))
    return found


class _Working:
    def __init__(self, writer: Writer, store: Recording, table: Table, key: bytes) -> None:
        self._writer, self._state, self._store = writer, writer.state, store
        self._table, self._key, self._values = table, key, table.key.decode(key)
        self._spelling, self._view = Rows(table), writer.state.view()
        self.found = Explanation(table.name, table.key.describe(key))
        self.doubt = ""
        """Why the stored row may differ, and yet be as the job says."""

    def expected(self) -> Cells | None:
        """Return None if the row cannot be worked out."""
        if node := self._state.job.nodes.get(self._table.name):
            return self._of_node(node)
        if self._table.group:
            return self._of_group()
        if self._table.is_per_root:
            return self._of_root()
        return self._note("A late event is kept as it came, so there is nothing to work out.")

    def _of_root(self) -> Cells | None:
        table = self._table
        root = pack(self._values[: len(table.root.key.fields)])
        teller, owned = self._tell([root])
        if error := self.found.stories[0].error:
            self.found.verdict = "failed"
            return self._note(f"The row stays as it was, because {error}")
        if (made := owned[root].get(self._spelling.key(self._key))) is None:
            if not self.found.rows[0].record:
                self._note(f"{table.root.name} has no row {table.root.key.describe(root)}.")
            elif owned[root]:
                self._note(f"Its {table.root.name} gives other rows, but none with this key.")
            elif dropped_by := teller.dropping(root, table.name):
                self.found.dropped_by = dropped_by
                self._note(f"Step {dropped_by!r} dropped it.")
            return {}
        if rule := self._state.job.absences.get(table.name):
            if self._is_awaited(due(made[END]), rule.lateness):
                return self._note(
                    f"The wait ends at {time_text(made[END])}, and is not judged yet."
                )
            id = rules.alert_id(self._writer, rule, root, made[END])
            return self._spelling.cells(made | {ALERT_ID: id})
        return dict(made)

    def _of_group(self) -> Cells | None:
        table, state, group = self._table, self._state, self._table.group
        assert group
        chain, start = (
            state.job.chains[table.root.name],
            self._writer.mirror.prefixes[table.root.name],
        )
        pages, members = state.store.pages(state.table, start, start + b"\xff", 1000), {}
        for page in islice(pages, MAX_SCANNED // 1000):
            for output in self._writer.compute(chain, page, self._view.floors, self._doubt_member):
                for root, owned in output.owned.items() if output.table is table else ():
                    if self._key in owned:
                        members[root] = group.start(root, owned[self._key])
        self._tell(list(members)[:MAX_STORIES])
        shown = f"; the first {MAX_STORIES} are shown" * (len(members) > MAX_STORIES)
        self._note(f"Rows of {table.root.name} that count in it: {len(members):,}{shown}.")
        if next(pages, None):
            return self._note(f"Only {MAX_SCANNED:,} were searched: `tidemill verify` checks all.")
        if group.every and to_ms(self._values[-1]) < self._view.horizons.get(
            table.root.origin or "", 0
        ):
            return self._note("The events of its period have expired, so it stays as it is.")
        return self._cells(group.finish(group.merge(list(members.values()))) if members else None)

    def _of_node(self, node: Node) -> Cells | None:
        writer, key, end = self._writer, pack(self._values[:-1]), self._values[-1]
        shard, record = zlib.crc32(key) % self._state.job.shards, None
        if end % node.every or not 0 < end < END_OF_TIME:
            self._note(f"No window ends then: {END} is a multiple of {span_text(node.every)}.")
            return {}
        if isinstance(node, Window):
            self._show_events(node, key, end)
            record = windows.window_frames(writer, node, shard, [end])[end].get(key)
        elif isinstance(node, Formula):
            if operands := rules.with_thresholds(writer, node, shard, [end])[end].get(key):
                record = self._evaluate(node, operands)
            else:
                self._note("None of the variables that it reads has a row for this key and time.")
        if isinstance(node, Rule):
            hit = rules.rule_frames(writer, node, shard, {end: END_OF_TIME})[0][end].get(key)
            record = hit if hit and ALERT_ID in hit else None
            if hit and not record:
                self._note("It is a hit, but one of too few `hits`, or within the `cooldown`.")
        if self._is_awaited(end, node.lateness):
            return self._note(f"The window that ends at {time_text(end)} is not final yet.")
        reach = node.size if isinstance(node, Window) else 0
        if end - reach < max(self._view.horizons.values(), default=0):
            return self._note("What it was worked out from may have expired.")
        return self._cells(record)

    def _show_events(self, node: Window, key: bytes, end: int) -> None:
        source, events = node.log.source, windows.window_events(self._state, node, key, end)
        counted = [event for event in events if not node.where or node.where.of(event)]
        for event in counted[:MAX_ROWS]:
            name, arrived = source.key.describe(source.key.of(event)), source.times(event)[1]
            row = SourceRow(source.name, name, f"arrived {time_text(arrived)}", plain(event))
            self.found.rows.append(row)
        dropped = f", and `where` dropped {len(events) - len(counted):,}" * bool(node.where)
        self._note(f"Events in time for this window: {len(events):,}{dropped}.")
        if events and not counted:
            self.found.dropped_by = "where"

    def _evaluate(self, node: Formula, operands: Record) -> Record:
        with windows.blaming(node):
            record = {name: expression.of(operands) for name, expression in node.values.items()}
        named = rules.spelled(node, operands), record
        inputs, outputs = ({name: [plain(each[name])] for name in each} for each in named)
        use = "rule" if isinstance(node, Rule) else "formula"
        self.found.stories = [
            Story(node.name, self.found.key, [Told(node.name, use, inputs, outputs)])
        ]
        return record

    def _tell(self, roots: list[bytes]) -> tuple[Teller, dict[bytes, dict[bytes, Any]]]:
        """Build these roots, and keep their stories and all that they read."""
        writer, source = self._writer, self._table.root.name
        chain, start = self._state.job.chains[source], writer.mirror.prefixes[source]
        if loose := [step.name for step in chain.steps if is_unfollowed(step)]:
            self.doubt = f"Step {loose[0]!r} read a row as it was then, which may have changed."
        writer.runners[source].watch = teller = Teller(chain, roots)
        self._store.rows.clear()
        rows = writer.read_roots([start + root for root in roots])
        outputs = writer.compute(chain, rows, self._view.floors, teller.failed)
        self.found.rows = list(islice(source_rows(self._state, dict(self._store.rows)), MAX_ROWS))
        self.found.stories = teller.stories()
        return teller, {r: o.owned[r] for o in outputs if o.table is self._table for r in o.owned}

    def _doubt_member(self, error: StepError) -> None:
        self.doubt = f"It may still count a root as that was, because {error}"

    def _is_awaited(self, time: int, lateness: int) -> bool:
        slowest = Progress(self._state).slowest()
        is_set = next(Timers(self._state, self._table.name).due(time, time, 1), None)
        return bool(is_set) or time + lateness > (slowest.time if slowest else now_ms())

    def _cells(self, values: Record | None) -> Cells:
        key = dict(zip(self._table.key.fields, self._values, strict=True))
        return self._spelling.cells(key | values) if values else {}

    def _note(self, text: str) -> Cells | None:
        self.found.notes.append(text)
        return None


def _likely_cause(state: State) -> str:
    if state.noted("stale"):
        return "An earlier version of the job may have written it: run `tidemill rebuild`."
    if pending(state):
        return "A fan-out is pending, and may not have reached it yet."
    return "Unless a change is in flight, `tidemill verify --repair` mends it."


def _texts(cells: Cells) -> dict[str, str]:
    pairs = ((n.decode(errors="replace"), cells[n].decode(errors="replace")) for n in cells)
    return dict(sorted(pairs))
