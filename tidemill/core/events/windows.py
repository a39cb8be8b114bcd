"""Work out a variable's results: a window's from the log, and a formula's from other results."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any, TypeVar

import msgspec

from tidemill.core.context import Context
from tidemill.core.events.baselines import Baselines
from tidemill.core.events.results import Result, Results
from tidemill.core.groups import reject_row
from tidemill.model.errors import TidemillError, described
from tidemill.model.job import Formula, Log, Node, Window
from tidemill.model.records import Record, convert, pack
from tidemill.state import members
from tidemill.state.layout import WINDOW
from tidemill.state.state import State
from tidemill.state.values import RecordLetter
from tidemill.stores import Cells

T = TypeVar("T")
R = TypeVar("R")
CHUNKS_AT_ONCE = 100
_pieces = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode


def window_results(
    context: Context, node: Window, shard: int, ends: Sequence[int]
) -> dict[int, Result]:
    """The ends are sorted, and lie close together, so that they share their periods."""
    values, shift = node.values, node.periods.shift
    sum_up = _summed_events if node.log.source.is_event else _summed_rows
    periods = sum_up(context, node, shard, shift(ends[0], -node.size) + 1, ends[-1] + 1)
    results = {}
    for end in ends:
        parts: dict[bytes, list[Any]] = defaultdict(list)
        for _, back in node.reads:
            for key, summary in periods.get(shift(end, -back), {}).items():
                parts[key].append(summary)
        results[end] = each_key(context, node, end, parts, lambda p: values.finish(values.merge(p)))
    return results


def _summed_events(
    context: Context, node: Window, shard: int, start: int, stop: int
) -> dict[int, dict[bytes, Any]]:
    """Return each key's summary, for each period that ends in a range."""
    state, periods = context.state, dict[int, dict[bytes, Any]]()

    def summed(events: list[Record]) -> dict[bytes, Any]:
        groups = _grouped(node, events, shard, state.job.shards)
        return {key: node.values.start(records) for key, records in groups.items()}

    for end, events in _periods(state, node, shard, start, stop):
        try:
            periods[end] = summed(events)
        except Exception:
            sound = [event for event in events if _is_sound(context, node, event)]
            with blaming(node):
                periods[end] = summed(sound)
    return periods


def _summed_rows(
    context: Context, node: Window, shard: int, start: int, stop: int
) -> dict[int, dict[bytes, Any]]:
    """The same for a window over a table, whose chain has summed up each row."""
    unpack = msgspec.msgpack.Decoder(list[tuple[list[bytes], node.values.summary]]).decode  # type: ignore[name-defined]
    periods: dict[int, dict[bytes, Any]] = defaultdict(dict)
    for page in _log_pages(context.state, node.log, shard, start, stop):
        parts: dict[tuple[int, bytes], list[Any]] = defaultdict(list)
        for row, cells in page.items():
            for keys, summary in unpack(members.live(cells, node.log.tag)):
                for key in keys:
                    parts[int.from_bytes(row[WINDOW.end]), key].append(summary)
        for (end, key), found in parts.items():
            earlier = [periods[end][key]] if key in periods[end] else []
            periods[end][key] = node.values.merge(earlier + found)
    return periods


def prune_members(context: Context, log: Log, shard: int, ends: Collection[int]) -> None:
    """Remove from a table's log what later builds have replaced."""
    oldest = context.state.ticket() - context.tuning.lease_ms
    for page in _log_pages(context.state, log, shard, min(ends), max(ends) + 1):
        found = {row: members.outdated(cells, oldest) for row, cells in page.items()}
        context.state.prune({row: names for row, names in found.items() if names})


def _log_pages(
    state: State, log: Log, shard: int, start: int, stop: int
) -> Iterator[dict[bytes, Cells]]:
    first, last = (WINDOW.join(log.name, shard, end) for end in (start, stop))
    return state.pages(first, last, CHUNKS_AT_ONCE)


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
    baselines = Baselines(context.state, node, ends, results)
    for end in ends:
        keys = {
            key for name, back in node.reads for key in results[name].get(shift(end, -back), ())
        }
        found[end] = {k: dict(zip(node.key.fields, node.key.decode(k), strict=True)) for k in keys}
        for alias, each in node.references.items():
            if each.statistic:
                for key, record in found[end].items():
                    record[alias] = baselines.of(each, key, end)
                continue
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
    for page in _log_pages(state, node.log, shard, start, stop):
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
