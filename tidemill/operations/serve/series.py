"""Read a variable by key: its latest window, and its windows beside the rules that watch it."""

import ast
import re
from collections.abc import Iterator
from itertools import islice, pairwise, takewhile

import msgspec

from tidemill.model.errors import InputError
from tidemill.model.expression import parse
from tidemill.model.job import Job, Node, Rule
from tidemill.model.records import Record
from tidemill.model.schemas import END
from tidemill.model.times import END_OF_TIME, now_ms
from tidemill.operations.serve.service import Service
from tidemill.operations.serve.tables import Page, TableReader, paged, resumed, values_of
from tidemill.state import recent, thresholds
from tidemill.state.keys import after
from tidemill.state.rows import RowCodec

THIRTEEN_DIGITS = 10**12
"""From 2001 on, times in milliseconds sort as their texts do."""
PROBE_ROWS, USUAL_WINDOWS, MAX_WINDOWS = 50, 120, 2000


class Threshold(msgspec.Struct):
    rule: str
    value: str
    """The value of the variable that the rule compares with it."""
    points: list[float | None]
    """One for each row."""


class Series(msgspec.Struct):
    latest: Record | None
    since: int
    until: int
    every: int
    rows: list[Record] = []
    is_cut: bool = False
    """There are more windows before `until`."""
    thresholds: list[Threshold] = []
    alerts: dict[str, list[int]] = {}
    """The ends at which each rule that follows from the variable has alerted for this key."""


class VariableReader:
    """A key is spelled as in a row key. None stands for that of a variable with no `by`."""

    def __init__(self, service: Service, node: Node) -> None:
        self._service, self._node, self._job = service, node, service.state.job
        self._table = TableReader(service, self._job.tables[node.name])
        self._codec = RowCodec(self._job.tables[node.name], service.state)

    def latest(self, key: str | None, likely: int = 0) -> Record | None:
        """No store scans backwards. So look ever further back until there is a row, then bisect."""
        every = back = self._node.periods.length
        since, reached, beyond = likely or now_ms(), 0, 0
        while since >= THIRTEEN_DIGITS:
            found = list(islice(self._windows(key, since), PROBE_ROWS))
            if 0 < len(found) < PROBE_ROWS:
                return found[-1]
            reached, beyond = (found[-1][END], beyond) if found else (reached, since)
            if not reached:
                since, back = since - back, 8 * back
            else:
                since = (
                    (reached + beyond) // 2 if beyond - reached > PROBE_ROWS * every else reached
                )
        return max(self._windows(key, 0), key=lambda record: record[END], default=None)

    def keys(self, starts: str, cursor: str | None, limit: int) -> Page:
        """Return the latest row of each key that begins with a text."""
        likely = recent.last_end(self._service.reach(), self._node.name)
        if not self._node.key.fields:
            return [*filter(None, [self.latest(None, likely)])], None
        firsts = self._table.starting(starts, resumed(cursor), 1, lambda row: after(_stem(row)))
        stems = [_stem(key) for key, _, _ in islice(firsts, limit + 1)]
        # No time begins with this byte, so a cursor that ends in it is past all of a key's rows.
        found = ((stem + b"\xff", self.latest(stem[:-1].decode(), likely)) for stem in stems)
        return paged([(last, record) for last, record in found if record], limit)

    def series(self, key: str | None, since: int | None, until: int | None) -> Series:
        state, every = self._service.reach(), self._node.periods.length
        latest = self.latest(key, recent.last_end(state, self._node.name))
        if until is None:
            until = max(latest[END] if latest else now_ms(), since or 0)
        if since is None:
            since = max(0, until - USUAL_WINDOWS * every)
        if since > until:
            raise InputError("the start of the chart is after its end")
        rows = self._between(key, since, until)
        found = Series(latest, since, until, every, rows[:MAX_WINDOWS], len(rows) > MAX_WINDOWS)
        packed = self._node.key.require(self._values(key))
        for rule in _watching(self._job, self._node):
            alerts = VariableReader(self._service, rule)._between(key, since, until)
            found.alerts[rule.name] = [alert[END] for alert in alerts]
            floating = thresholds.read(state, rule, [packed])
            for value, number in _compared(rule, self._node.name):
                ends = (row[END] for row in found.rows)
                points = [floating(packed, end) if number is None else number for end in ends]
                found.thresholds.append(Threshold(rule.name, value, points))
        return found

    def _between(self, key: str | None, since: int, until: int) -> list[Record]:
        records = self._windows(key, since)
        if since < THIRTEEN_DIGITS:
            records = iter(sorted(records, key=lambda record: record[END]))
        return list(islice(takewhile(lambda r: r[END] <= until, records), MAX_WINDOWS + 1))

    def _windows(self, key: str | None, since: int) -> Iterator[Record]:
        """From 2001 on, they come in order."""
        least = b"%d" % min(since, END_OF_TIME) if since >= THIRTEEN_DIGITS else b""
        if self._values(key):
            start, stop = self._table.range(key or "")
            rows = self._table.rows(start + least, stop, PROBE_ROWS if least else 1000)
        else:  # the end is the whole key, and so decides the salt
            rows = ((row, cells) for _, row, cells in self._table.starting("", least, PROBE_ROWS))
        records = (self._codec.record(row, cells) for row, cells in rows)
        return (record for record in records if record[END] >= since)

    def _values(self, key: str | None) -> list[str]:
        fields = self._node.key.fields
        is_given = key is not None and (key or fields)
        values = values_of(self._node.key, key or "", is_escaped=True) if is_given else []
        if len(values) != len(fields):
            raise InputError(f"`key` takes the values of ({', '.join(fields)})")
        return values


def _stem(row: bytes) -> bytes:
    """Return a row key without its window's end."""
    return row[: row.rindex(b"|") + 1]


def _watching(job: Job, variable: Node) -> Iterator[Rule]:
    following = {variable.name}
    for name, node in job.nodes.items():
        if following & {read for read, _ in node.reads}:
            following.add(name)
            if isinstance(node, Rule):
                yield node


def _compared(rule: Rule, variable: str) -> Iterator[tuple[str, float | None]]:
    """Yield each value that the rule compares with a number or, for None, with `threshold`."""
    for node in ast.walk(parse(rule.options.when)):
        operands = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
        for one, other in *pairwise(operands), *pairwise(reversed(operands)):
            if isinstance(one, ast.Attribute) and ast.unparse(one.value) == variable:
                if (text := ast.unparse(other)) == "threshold":
                    yield one.attr, None
                elif re.fullmatch(r"-?[\d.]+(e[+-]\d+)?", text):
                    yield one.attr, float(text)
