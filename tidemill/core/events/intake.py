"""Sort events into the expired, the late and those that windows count, and log the last.

A log's row holds one batch's events for one shard and period. Repeats are stored again, and left
out when a window is read, so taking a batch in costs a few blind writes whatever it holds.
"""

import hashlib
import zlib
from collections import defaultdict
from contextlib import suppress

import msgspec

from tidemill.core import trace
from tidemill.core.context import Context
from tidemill.core.trace import plain
from tidemill.model.change import Change
from tidemill.model.errors import InputError, TidemillError
from tidemill.model.job import Job, Log, Window
from tidemill.model.records import Record, pack
from tidemill.model.schemas import SourceSchema
from tidemill.model.times import END_OF_TIME, is_future
from tidemill.state.layout import EXPIRED, LATEST, TIMER_CELL, WINDOW
from tidemill.state.rows import RowCodec
from tidemill.state.state import State, View
from tidemill.state.timers import Timers
from tidemill.state.values import Expired, RecordLetter, StepTrace, Trace

CHUNK_BYTES = 512 << 10
STEPS_PER_KEEP = 10


def keeps(job: Job) -> dict[str, int]:
    """Return how long things are kept, by the name of their horizon."""
    found = {name: source.options.keep for name, source in job.events.items()}
    found |= {f"table {n}": table.expiry.keep for n, table in job.tables.items() if table.expiry}
    for name, past in job.histories.items():
        found[past.name] = keep if isinstance(keep := job.inputs[name].options.history, int) else 0
    return {name: keep for name, keep in found.items() if keep}


def step(job: Job) -> int:
    """Horizons move by this much at a time."""
    return max(1, min(keeps(job).values()) // STEPS_PER_KEEP)


def expire_again(state: State) -> None:
    """Have expiry go over everything once more, since something old may have been written since."""
    state.note(EXPIRED, Expired(era=-1, ticket=state.ticket()))


def _is_expired(source: SourceSchema, time: int, arrived: int, horizon: int) -> bool:
    return time < horizon or arrived - time > (source.options.keep or END_OF_TIME)


class Intake:
    """Takes each batch's events before the mirrors do."""

    def __init__(self, context: Context) -> None:
        self._context, self._job = context, context.job
        self._logs = [node for node in self._job.nodes.values() if isinstance(node, Log)]
        self._latest, self._expires = 0, bool(keeps(self._job))

    def take(self, changes: list[Change]) -> list[Change]:
        """Return the changes that the mirrors should get."""
        by_source: dict[str, list[Change]] = defaultdict(list)
        for change in changes:
            by_source[change.source].append(change)
        view, kept = self._context.state.view(), list[Change]()
        for name, each in by_source.items():
            if source := self._job.events.get(name):
                self._trace(source, each, view)
                each = self._events(source, each, view.horizons.get(name, 0))
            kept += each if name in self._job.mirrored else ()
        if self._expires and self._context.state.view().horizons != view.horizons:
            expire_again(self._context.state)
        return kept

    def _trace(self, source: SourceSchema, changes: list[Change], view: View) -> None:
        if keys := trace.chosen(view, source.name, (change.key for change in changes)):
            values = {change.key: change.value for change in changes}
            horizon = view.horizons.get(source.name, 0)
            traces = (self._traced(source, source.unpack(values[key]), horizon) for key in keys)
            trace.post(self._context.state, traces)

    def _traced(self, source: SourceSchema, record: Record, horizon: int) -> Trace:
        given, time = {source.name: [plain(record)]}, source.times(record)[0]
        fate = "late" if source.is_late(record) else "on time"
        fate = "expired" if _is_expired(source, *source.times(record), horizon) else fate
        steps = [StepTrace("arrival", "intake", given, {"arrival": [fate]})]
        for node in self._job.nodes.values() if fate == "on time" else ():
            if isinstance(node, Window) and node.log.source is source:
                first, keys = node.periods.end(time), list[bytes]()
                last = node.periods.shift(first, node.size - node.periods.length)
                with suppress(Exception):  # whatever fails here is reported where it matters
                    keys = node.log.keys(record) if not node.where or node.where.of(record) else []
                ends = f"ends {first} to {last}"
                made = {node.name: [f"{node.key.describe(key)}, {ends}" for key in keys]}
                steps.append(StepTrace(node.name, "window", given, made))
        return Trace(source.name, source.key.describe(source.key.of(record)), steps)

    def _events(self, source: SourceSchema, changes: list[Change], horizon: int) -> list[Change]:
        lateness = source.options.lateness
        logs = {log: defaultdict[tuple[int, int], list[bytes]](list) for log in self._logs}
        logs = {log: periods for log, periods in logs.items() if log.source is source}
        kept, late, latest, shards = [], [], 0, self._job.shards
        for change in changes:
            time, arrived = source.times(record := source.unpack(change.value))
            if _is_expired(source, time, arrived, horizon):
                self._context.counts["expired"] += 1
                continue
            if arrived - time > lateness:
                late.append(record)
            elif logs:
                try:
                    keys = [self._keys(log, record) for log in logs]
                except InputError as error:
                    self._reject(change, record, error)
                    continue
                for (log, periods), each in zip(logs.items(), keys, strict=True):
                    end = log.periods.end(time)
                    for shard in {zlib.crc32(key) % shards for key in each}:
                        periods[shard, end].append(change.value)
            kept.append(change)
            if arrived > latest and not is_future(arrived):
                latest = arrived
        for log, periods in logs.items():
            self._log(log, periods)
        self._set_aside(source, late)
        self._note(latest)
        return kept

    def _keys(self, log: Log, record: Record) -> list[bytes]:
        """A key that cannot be stored is no fault in an event that no window wants."""
        try:
            return log.keys(record)
        except InputError:
            nodes = self._job.nodes.values()
            wheres = [n.where for n in nodes if isinstance(n, Window) and n.log.name == log.name]
            with suppress(Exception):
                if not any(where.of(record) if where else True for where in wheres):
                    return []
            raise

    def _log(self, log: Log, periods: dict[tuple[int, int], list[bytes]]) -> None:
        state, rows = self._context.state, dict[bytes, bytes]()
        timers: dict[int, list[bytes]] = defaultdict(list)
        for (shard, end), values in periods.items():
            size = max(1, CHUNK_BYTES // max(map(len, values)))
            for at in range(0, len(values), size):
                chunk = pack(list(map(msgspec.Raw, values[at : at + size])))
                name = hashlib.blake2b(chunk, digest_size=12).digest()
                rows[WINDOW.join(log.name, shard, end, name)] = chunk
            timers[end].append(TIMER_CELL.join(shard))
        state.save(WINDOW, rows)
        Timers(state, log.name).set(timers, self._context.quiet_until)

    def _set_aside(self, source: SourceSchema, late: list[Record]) -> None:
        context = self._context
        context.counts["late"] += len(late)
        if late and (table := self._job.tables.get(f"{source.name}_late")):
            codec = RowCodec(table)
            rows = {codec.key(table.key.of(record)): codec.cells(record) for record in late}
            context.state.store.replace(table.name, rows, context.state.ticket())
            context.counts["written"] += len(rows)

    def _note(self, arrived: int) -> None:
        if self._expires and (at := arrived - arrived % step(self._job)) > self._latest:
            state = self._context.state
            state.put({LATEST.start: {at.to_bytes(8): b""}})
            self._latest = at

    def _reject(self, change: Change, record: Record, error: InputError) -> None:
        data = msgspec.json.encode(record)
        letter = RecordLetter(change.place, "variables", str(error), data, change.source, b"")
        event = self._job.sources[change.source].key.describe(change.key)
        self._context.reject(letter, TidemillError(f"{change.place}: {event}: {error}"))
