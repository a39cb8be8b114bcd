"""Sort events into the expired, the late and those that windows count, and log the last.

A log's row holds one batch's events for one shard and period. Repeats are stored again, and left
out when a window is read, so taking a batch in costs a few blind writes whatever it holds.
"""

import hashlib
import zlib
from collections import defaultdict
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from tidemill.errors import InputError, TidemillError
from tidemill.events.timers import Timers
from tidemill.job.model import Job, Log, Window
from tidemill.job.schemas import Source
from tidemill.protocol.change import Change
from tidemill.protocol.letters import RecordLetter
from tidemill.protocol.rows import Rows
from tidemill.protocol.state import View, prefix
from tidemill.schema import Record, pack
from tidemill.stores import Cells
from tidemill.times import END_OF_TIME
from tidemill.watch import trace
from tidemill.watch.story import Story, Told, plain

if TYPE_CHECKING:
    from tidemill.protocol.writer import Writer

CHUNK_BYTES = 512 << 10
CELL = b"e"
LATEST = b"latest"
"""The row with a cell for each step of time in which some event arrived."""
STEPS_PER_KEEP = 10


def node_row(name: str, shard: int, end: int) -> bytes:
    """Begins the keys of what a log, a variable or a rule holds for one shard and end."""
    return prefix(b"w", name) + bytes([shard]) + max(end, 0).to_bytes(8)


def keeps(job: Job) -> dict[str, int]:
    """Return how long things are kept, by the name of their horizon."""
    found = {name: source.options.keep for name, source in job.events.items()}
    found |= {f"table {n}": table.expiry.keep for n, table in job.tables.items() if table.expiry}
    return {name: keep for name, keep in found.items() if keep}


def step(job: Job) -> int:
    """Horizons move by this much at a time."""
    return max(1, min(keeps(job).values()) // STEPS_PER_KEEP)


def _is_expired(source: Source, time: int, arrived: int, horizon: int) -> bool:
    return time < horizon or arrived - time > (source.options.keep or END_OF_TIME)


class Intake:
    def __init__(self, writer: "Writer") -> None:
        self._writer, self._job = writer, writer.state.job
        self._logs = [node for node in self._job.nodes.values() if isinstance(node, Log)]
        self._latest = 0

    def take(self, changes: list[Change]) -> list[Change]:
        """Return the changes that the mirrors should get."""
        by_source: dict[str, list[Change]] = defaultdict(list)
        for change in changes:
            by_source[change.source].append(change)
        view, kept = self._writer.state.view(), list[Change]()
        for name, each in by_source.items():
            if source := self._job.events.get(name):
                self._trace(source, each, view)
                each = self._events(source, each, view.horizons.get(name, 0))
            kept += each if name in self._job.mirrored else ()
        return kept

    def _trace(self, source: Source, changes: list[Change], view: View) -> None:
        if keys := trace.chosen(view, source.name, (change.key for change in changes)):
            values = {change.key: change.value for change in changes}
            horizon = view.horizons.get(source.name, 0)
            stories = (self._story(source, source.unpack(values[key]), horizon) for key in keys)
            trace.post(self._writer.state, stories)

    def _story(self, source: Source, record: Record, horizon: int) -> Story:
        given, time = {source.name: [plain(record)]}, source.times(record)[0]
        fate = "late" if source.is_late(record) else "on time"
        fate = "expired" if _is_expired(source, *source.times(record), horizon) else fate
        steps = [Told("arrival", "intake", given, {"arrival": [fate]})]
        for node in self._job.nodes.values() if fate == "on time" else ():
            if isinstance(node, Window) and node.log.source is source:
                first, keys = (time // node.every + 1) * node.every, list[bytes]()
                with suppress(Exception):  # whatever fails here is reported where it matters
                    keys = node.log.keys(record) if not node.where or node.where.of(record) else []
                ends = f"ends {first} to {first + node.size - node.every}"
                made = {node.name: [f"{node.key.describe(key)}, {ends}" for key in keys]}
                steps.append(Told(node.name, "window", given, made))
        return Story(source.name, source.key.describe(source.key.of(record)), steps)

    def _events(self, source: Source, changes: list[Change], horizon: int) -> list[Change]:
        lateness = source.options.lateness
        logs = {log: defaultdict[tuple[int, int], list[bytes]](list) for log in self._logs}
        logs = {log: periods for log, periods in logs.items() if log.source is source}
        kept, late, latest, shards = [], [], 0, self._job.shards
        for change in changes:
            time, arrived = source.times(record := source.unpack(change.value))
            if _is_expired(source, time, arrived, horizon):
                self._writer.counts["expired"] += 1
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
                    end = (time // log.every + 1) * log.every
                    for shard in {zlib.crc32(key) % shards for key in each}:
                        periods[shard, end].append(change.value)
            kept.append(change)
            latest = max(latest, arrived)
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
        state, rows = self._writer.state, dict[bytes, Cells]()
        timers: dict[int, list[bytes]] = defaultdict(list)
        for (shard, end), values in periods.items():
            size = max(1, CHUNK_BYTES // max(map(len, values)))
            for at in range(0, len(values), size):
                chunk = pack(list(map(msgspec.Raw, values[at : at + size])))
                name = hashlib.blake2b(chunk, digest_size=12).digest()
                rows[node_row(log.name, shard, end) + name] = {CELL: chunk}
            timers[end].append(bytes([shard]))
        state.store.put(state.table, rows)
        Timers(state, log.name).set(timers, self._writer.quiet_until)

    def _set_aside(self, source: Source, late: list[Record]) -> None:
        writer = self._writer
        writer.counts["late"] += len(late)
        if late and (table := self._job.tables.get(f"{source.name}_late")):
            spelling = Rows(table)
            rows = {spelling.key(table.key.of(record)): spelling.cells(record) for record in late}
            writer.write_rows(table, rows, writer.state.store.ticket(writer.state.table))

    def _note(self, arrived: int) -> None:
        if keeps(self._job) and (at := arrived - arrived % step(self._job)) > self._latest:
            state = self._writer.state
            state.store.put(state.table, {LATEST: {at.to_bytes(8): b""}})
            self._latest = at

    def _reject(self, change: Change, record: Record, error: InputError) -> None:
        data = msgspec.json.encode(record)
        letter = RecordLetter(change.place, "variables", str(error), data, change.source, b"")
        event = self._job.sources[change.source].key.describe(change.key)
        self._writer.letters.add(letter, TidemillError(f"{change.place}: {event}: {error}"))
        self._writer.counts["rejected"] += 1
