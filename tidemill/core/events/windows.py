"""Work out a variable's results: a window's from the log, and a formula's from other results."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any, TypeVar

import msgspec

from tidemill.core.context import Context
from tidemill.core.events.results import Result, Results
from tidemill.core.groups import reject_row
from tidemill.model.errors import TidemillError, described
from tidemill.model.job import Formula, Node, Window
from tidemill.model.records import Record, convert, pack
from tidemill.state.layout import WINDOW
from tidemill.state.state import State
from tidemill.state.values import RecordLetter

T = TypeVar("T")
R = TypeVar("R")
CHUNKS_AT_ONCE = 100
_pieces = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode


def window_results(
    context: Context, node: Window, shard: int, ends: Sequence[int]
) -> dict[int, Result]:
    """The ends are sorted, and lie close together, so that they share their periods."""
    state, values, periods = context.state, node.values, dict[int, dict[bytes, Any]]()

    def summed(events: list[Record]) -> dict[bytes, Any]:
        groups = _grouped(node, events, shard, state.job.shards)
        return {key: values.start(records) for key, records in groups.items()}

    shift = node.periods.shift
    for end, events in _periods(state, node, shard, shift(ends[0], -node.size) + 1, ends[-1] + 1):
        try:
            periods[end] = summed(events)
        except Exception:
            sound = [event for event in events if _is_sound(context, node, event)]
            with blaming(node):
                periods[end] = summed(sound)
    results = {}
    for end in ends:
        parts: dict[bytes, list[Any]] = defaultdict(list)
        for _, back in node.reads:
            for key, summary in periods.get(shift(end, -back), {}).items():
                parts[key].append(summary)
        results[end] = each_key(context, node, end, parts, lambda p: values.finish(values.merge(p)))
    return results


def window_events(state: State, node: Window, key: bytes, end: int) -> list[Record]:
    """Return the events of one key in one window, before its `where` is applied."""
    shards, every = state.job.shards, replace(node, where=None)
    shard = zlib.crc32(key) % shards
    periods = _periods(state, node, shard, node.periods.shift(end, -node.size) + 1, end + 1)
    return [e for _, events in periods for e in _grouped(every, events, shard, shards).get(key, ())]


def operands(context: Context, node: Formula, shard: int, ends: Sequence[int]) -> dict[int, Result]:
    """Return what the expressions' names stand for, for each key that any of the variables has."""
    job, shift, results = context.job, node.periods.shift, {}
    for name in {name for name, _ in node.reads}:
        wanted = {shift(end, -back) for each, back in node.reads if each == name for end in ends}
        results[name] = Results(context.state, job.nodes[name], shard).read(wanted)
    found: dict[int, Result] = {}
    for end in ends:
        keys = {
            key for name, back in node.reads for key in results[name].get(shift(end, -back), ())
        }
        found[end] = {k: dict(zip(node.key.fields, node.key.decode(k), strict=True)) for k in keys}
        for alias, each in node.references.items():
            result = results[each.variable].get(shift(end, -each.back), {})
            is_decimal = job.tables[each.variable].types[each.field].python is Decimal
            for key, record in found[end].items():
                value = result[key].get(each.field) if key in result else each.default
                record[alias] = float(value) if is_decimal and value is not None else value
    return found


def formula_results(
    context: Context, node: Formula, shard: int, ends: Sequence[int]
) -> dict[int, Result]:
    found, types = operands(context, node, shard, ends), context.job.tables[node.name].types

    def values(record: Record) -> Record:
        return {name: convert(name, types[name], e.of(record)) for name, e in node.values.items()}

    return {end: each_key(context, node, end, keys, values) for end, keys in found.items()}


def each_key(
    context: Context, node: Node, end: int, given: Mapping[bytes, T], work_out: Callable[[T], R]
) -> dict[bytes, R]:
    """A key that fails is left out, and becomes a dead letter if there is a budget."""
    with suppress(Exception):
        return {key: work_out(each) for key, each in given.items()}
    results, table = {}, context.job.tables[node.name]
    for key, each in given.items():
        try:
            with blaming(node):
                results[key] = work_out(each)
        except TidemillError as error:
            ticket = context.state.ticket() if context.letters.budget else 0
            reject_row(context, table, pack((*node.key.decode(key), end)), ticket, error)
    return results


@contextmanager
def blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        problem, remedy = described(error), "correct it, and run `tidemill rebuild`"
        raise TidemillError(f"an expression of {node.name} failed: {problem}; {remedy}") from error


def _is_sound(context: Context, node: Window, event: Record) -> bool:
    """An event that an expression fails on becomes a dead letter, if there is a budget."""
    source = node.log.source
    try:
        with blaming(node):
            if not node.where or node.where.of(event):
                node.values.start([event])
    except TidemillError as error:
        error.args = (f"{source.name} {source.key.describe(source.key.of(event))}: {error}",)
        data = msgspec.json.encode(event)
        context.reject(RecordLetter("", node.name, str(error), data, source.name, b""), error)
        return False
    return True


def _periods(
    state: State, node: Window, shard: int, start: int, stop: int
) -> Iterator[tuple[int, list[Record]]]:
    source, current, events = node.log.source, 0, list[Record]()
    unpack = msgspec.msgpack.Decoder(list[source.typed]).decode  # type: ignore[name-defined]
    edges = (WINDOW.join(node.log.name, shard, end) for end in (start, stop))
    for page in state.pages(next(edges), next(edges), CHUNKS_AT_ONCE):
        for row, cells in page.items():
            if (end := int.from_bytes(row[WINDOW.end])) != current:
                yield current, events
                current, events = end, []
            try:
                events += unpack(cells[WINDOW.cell.name])
            except msgspec.ValidationError:
                events += (source.unpack(bytes(each)) for each in _pieces(cells[WINDOW.cell.name]))
    yield current, events


def _grouped(node: Window, events: list[Record], shard: int, shards: int) -> dict[bytes, Any]:
    source, first = node.log.source, dict[Any, Record]()
    fields = source.key.fields
    for event in events:
        name = event[fields[0]] if len(fields) == 1 else tuple(event[field] for field in fields)
        if (earlier := first.setdefault(name, event)) != event:
            first[name] = min(earlier, event, key=source.rank)
    if source.options.arrived:  # the log may be from a time when `lateness` was longer
        first = {name: event for name, event in first.items() if not source.is_late(event)}
    groups: dict[bytes, list[Record]] = defaultdict(list)
    for event in filter(node.where.of, first.values()) if node.where else first.values():
        for key in node.log.keys(event):
            groups[key].append(event)
    return {key: each for key, each in groups.items() if zlib.crc32(key) % shards == shard}
