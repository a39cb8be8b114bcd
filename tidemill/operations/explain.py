"""Why is this row as it is? Work it out again from the store, and show the working."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, Literal

import msgspec

from tidemill.core.builder import Builder
from tidemill.core.context import Context
from tidemill.core.events import rules, windows
from tidemill.core.events.absence import due
from tidemill.core.folds import FoldRunner
from tidemill.core.trace import Tracer, plain
from tidemill.model.caveats import is_unfollowed
from tidemill.model.errors import StepError
from tidemill.model.folds import Fold
from tidemill.model.job import Formula, Node, Rule, Window
from tidemill.model.records import Record, pack
from tidemill.model.schemas import ALERT_ID, END, Table
from tidemill.model.settings import Tuning
from tidemill.model.times import END_OF_TIME, key_time, now_ms, parse_time, time_text, to_ms
from tidemill.operations.evidence import Recording, SourceRow, source_rows
from tidemill.operations.letter_caveats import letter_caveats
from tidemill.state.fanouts import pending
from tidemill.state.folds import Ledger
from tidemill.state.layout import FOLD_EVENTS, MEMBER, PLACED, SUMMARY
from tidemill.state.members import member_id
from tidemill.state.rows import RowCodec
from tidemill.state.state import State
from tidemill.state.timers import Timers
from tidemill.state.values import Checkpoint, StepTrace, Trace
from tidemill.state.watermarks import Watermarks
from tidemill.stores import Cells

MAX_SCANNED = 100_000
"""A group does not name its members, so they are searched for among this many roots."""
MAX_TRACES = 10
MAX_ROWS = 200


class Explanation(msgspec.Struct):
    table: str
    key: str
    verdict: Literal["agrees", "different", "missing", "extra", "failed", "unchecked"] = "unchecked"
    notes: list[str] = []
    caveats: list[str] = []
    """Why it may not be the row that you expect, even if it agrees with the mirrors."""
    stored: dict[str, str] = {}
    """The row's cells."""
    expected: dict[str, str] = {}
    dropped_by: str | None = None
    rows: list[SourceRow] = []
    stories: list[Trace] = []

    @property
    def is_wrong(self) -> bool:
        return self.verdict not in ("agrees", "unchecked")


def explain(state: State, name: str, values: Sequence[Any]) -> Explanation:
    table = state.job.table(name)
    key = table.key.require(_with_end_parsed(table, values))
    context = Context(state.job, store := Recording(state.store), Tuning())
    with closing(Builder(context)) as builder:
        working = _Working(builder, store, table, key)
        expected, found = working.expected(), working.found
    stored = state.store.get(name, [row := RowCodec(table).key(key)]).get(row, {})
    found.stored, found.expected = _texts(stored), _texts(expected or {})
    if expected == stored:
        found.verdict = "agrees"
    elif working.doubt:
        found.notes.append(working.doubt)
    elif expected is not None:
        found.verdict = "extra" if not expected else "different" if stored else "missing"
        found.notes.append(_likely_cause(state))
    found.caveats = list(letter_caveats(state, table, key, found.rows))
    return found


def _with_end_parsed(table: Table, values: Sequence[Any]) -> list[Any]:
    """A window's end may be given as a person writes a time."""
    read = list(values)
    if table.key.fields[-1] == END and len(read) == len(table.key.fields):
        is_words = isinstance(read[-1], str) and not read[-1].strip().lstrip("-").isdecimal()
        read[-1] = parse_time(read[-1]) if is_words else read[-1]
    return read


class _Working:
    def __init__(self, builder: Builder, store: Recording, table: Table, key: bytes) -> None:
        self._builder, self._context, self._store = builder, builder.context, store
        self._state = builder.context.state
        self._table, self._key, self._values = table, key, table.key.decode(key)
        self._codec, self._view = RowCodec(table), self._state.view()
        self.found = Explanation(table.name, table.key.describe(key))
        self._is_searched = False
        self.doubt = ""
        """Why the stored row may differ, and yet be as the job says."""

    def expected(self) -> Cells | None:
        """Return None if the row cannot be worked out."""
        if node := self._state.job.nodes.get(self._table.name):
            return self._of_node(node)
        if fold := self._state.job.folds.get(self._table.name):
            return self._of_fold(fold)
        if self._table.group:
            return self._of_group()
        if self._table.is_per_root:
            return self._of_root()
        return self._note("A late event is kept as it came, so there is nothing to work out.")

    def _of_root(self) -> Cells | None:
        table = self._table
        root = pack(self._values[: len(table.root.key.fields)])
        tracer, owned = self._trace([root])
        if error := self.found.stories[0].error:
            self.found.verdict = "failed"
            return self._note(f"The row stays as it was, because {error}")
        if (made := owned[root].get(self._codec.key(self._key))) is None:
            if not self.found.rows[0].record:
                self._note(f"{table.root.name} has no row {table.root.key.describe(root)}.")
            elif owned[root]:
                self._note(f"Its {table.root.name} gives other rows, but none with this key.")
            elif dropped_by := tracer.dropping(root, table.name):
                self.found.dropped_by = dropped_by
                self._note(f"Step {dropped_by!r} dropped it.")
            return {}
        if rule := self._state.job.absences.get(table.name):
            if self._is_awaited(due(made[END]), rule.lateness):
                return self._note(
                    f"The wait ends at {time_text(made[END])}, and is not judged yet."
                )
            id = rules.alert_id(self._context, rule, root, made[END])
            return self._codec.cells(made | {ALERT_ID: id})
        return dict(made)

    def _of_group(self) -> Cells | None:
        table, group, members = self._table, self._table.group, {}
        assert group
        for root, owned in self._search():
            if self._key in owned:
                members[root] = group.start(root, owned[self._key])
        if not self._show_members(list(members)):
            return None
        first_live = table.frozen_before(self._view.horizons)
        if first_live is not None and to_ms(self._values[-1]) < first_live:
            return self._note("The events of its period have expired, so it stays as it is.")
        return self._cells(group.finish(group.merge(list(members.values()))) if members else None)

    def _of_fold(self, fold: Fold) -> Cells | None:
        """Fold the key from its first event, without any checkpoint."""
        key, ledger = pack(self._values[: len(fold.key.fields)]), Ledger(self._state, fold)
        periods: dict[int, Cells] = defaultdict(dict)
        roots = []
        for root, owned in self._search():
            for row, value in ((place[PLACED.row], owned[place]) for place in owned):
                if row[FOLD_EVENTS.key] == key:
                    periods[key_time(row[FOLD_EVENTS.period])][MEMBER.join(member_id(root), 0)] = (
                        value
                    )
                    roots.append(root)
        if not self._show_members(roots):
            return None
        head = ledger.heads([key]).get(key)
        stop = fold.periods.start(head.first_marked) if head and head.marks else END_OF_TIME
        if stop < END_OF_TIME:
            self.doubt = f"Its events from {time_text(stop)} on have yet to be folded."
        folder, checkpoint = FoldRunner(self._context, fold), Checkpoint(ledger.logic)
        row, cells, given = self._codec.key(self._key), Cells(), None
        for start in sorted(start for start in periods if start < stop):
            checkpoint = folder.advance(checkpoint, key, start, ledger.events(periods[start]))
            cells, given = (
                (checkpoint.rows[row], start) if row in checkpoint.rows else (cells, given)
            )
        if given is not None:
            self._note(f"It was last given in the period from {time_text(given)}.")
        if checkpoint.error:
            self.found.verdict = "failed"
            return self._note(f"Its key gives no more rows, because {checkpoint.error}")
        return cells

    def _search(self) -> Iterator[tuple[bytes, dict[bytes, Any]]]:
        """Yield what each root gives the table. A member does not name its root."""
        chain, floors = self._state.job.chains[self._table.chain], self._view.floors
        pages = self._state.pages(self._context.mirror.prefixes[chain.root.name])
        for page in islice(pages, MAX_SCANNED // 1000):
            for output in self._builder.compute(chain, page, floors, self._doubt_member):
                yield from output.owned.items() if output.table is self._table else ()
        self._is_searched = not next(pages, None)

    def _show_members(self, roots: list[bytes]) -> bool:
        """Say if these are all of them."""
        self._trace(roots[:MAX_TRACES])
        shown = f"; the first {MAX_TRACES} are shown" * (len(roots) > MAX_TRACES)
        self._note(f"Rows of {self._table.root.name} that count in it: {len(roots):,}{shown}.")
        if not self._is_searched:
            self._note(f"Only {MAX_SCANNED:,} were searched: `tidemill verify` checks all.")
        return self._is_searched

    def _of_node(self, node: Node) -> Cells | None:
        context, key, end = self._context, pack(self._values[:-1]), self._values[-1]
        shard, record = zlib.crc32(key) % self._state.job.shards, None
        if not 0 < end < END_OF_TIME or end != node.periods.start(end):
            grid = "is a multiple of" if node.periods.is_plain else "comes every"
            self._note(f"No window ends then: {END} {grid} {node.periods}.")
            return {}
        if isinstance(node, Window) and not node.log.source.is_event:
            record = self._of_rows(node, key, end)
        elif isinstance(node, Window):
            self._show_events(node, key, end)
            record = windows.window_results(context, node, shard, [end])[end].get(key)
        elif isinstance(node, Formula):
            if operands := rules.with_thresholds(context, node, shard, [end])[end].get(key):
                record = self._evaluate(node, operands)
            else:
                self._note("None of the variables that it reads has a row for this key and time.")
        if isinstance(node, Rule):
            hit = rules.rule_results(context, node, shard, {end: END_OF_TIME})[0][end].get(key)
            record = hit if hit and ALERT_ID in hit else None
            if hit and not record:
                self._note("It is a hit, but one of too few `hits`, or within the `cooldown`.")
        if self._is_awaited(end, node.lateness):
            return self._note(f"The window that ends at {time_text(end)} is not final yet.")
        reach = node.size if isinstance(node, Window) else 0
        horizon = max(self._view.horizons.values(), default=0)
        if end - reach < horizon and self._state.job.reads_events(node):
            return self._note("What it was worked out from may have expired.")
        return self._cells(record)

    def _of_rows(self, node: Window, key: bytes, end: int) -> Record | None:
        start, members = node.periods.shift(end, -node.size), {}
        unpack = msgspec.msgpack.Decoder(tuple[list[bytes], node.values.summary]).decode  # type: ignore[name-defined]
        for root, owned in self._search():
            for place, value in owned.items():
                keys, summary = unpack(value[SUMMARY.packed])
                if key in keys and start <= key_time(place[PLACED.time]) < end:
                    members[root] = summary
        if not self._show_members(list(members)):
            shard = zlib.crc32(key) % self._state.job.shards
            return windows.window_results(self._context, node, shard, [end])[end].get(key)
        return node.values.finish(node.values.merge(list(members.values()))) if members else None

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
            Trace(node.name, self.found.key, [StepTrace(node.name, use, inputs, outputs)])
        ]
        return record

    def _trace(self, roots: list[bytes]) -> tuple[Tracer, dict[bytes, dict[bytes, Any]]]:
        """Build these roots, and keep their traces and all that they read."""
        chain = self._state.job.chains[self._table.chain]
        if loose := [step.name for step in chain.steps if is_unfollowed(step)]:
            self.doubt = f"Step {loose[0]!r} read a row as it was then, which may have changed."
        tracer = Tracer(chain, roots)
        self._store.rows.clear()
        rows = self._builder.read_roots(chain.root.name, roots)
        outputs = self._builder.compute(chain, rows, self._view.floors, tracer.failed, tracer)
        self.found.rows = list(islice(source_rows(self._state, dict(self._store.rows)), MAX_ROWS))
        self.found.stories = tracer.traces()
        return tracer, {r: o.owned[r] for o in outputs if o.table is self._table for r in o.owned}

    def _doubt_member(self, error: StepError) -> None:
        self.doubt = f"It may still count a root as that was, because {error}"

    def _is_awaited(self, time: int, lateness: int) -> bool:
        slowest = Watermarks(self._state).slowest()
        is_set = next(Timers(self._state, self._table.name).due(time, time, 1), None)
        return bool(is_set) or time + lateness > (slowest.time if slowest else now_ms())

    def _cells(self, values: Record | None) -> Cells:
        key = dict(zip(self._table.key.fields, self._values, strict=True))
        return self._codec.cells(key | values) if values else {}

    def _note(self, text: str) -> Cells | None:
        self.found.notes.append(text)
        return None


def _likely_cause(state: State) -> str:
    if state.view().release.is_stale:
        return "An earlier version of the job may have written it: run `tidemill rebuild`."
    if pending(state):
        return "A fan-out is pending, and may not have reached it yet."
    return "Unless a change is in flight, `tidemill verify --repair` mends it."


def _texts(cells: Cells) -> dict[str, str]:
    pairs = ((n.decode(errors="replace"), cells[n].decode(errors="replace")) for n in cells)
    return dict(sorted(pairs))
