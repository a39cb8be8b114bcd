"""Store what each root adds to a fold, or to a window over a table, and take back what it gave."""

import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from tidemill.core.context import Context
from tidemill.core.output import Output, Staged
from tidemill.model.change import TOOLS_SNAPSHOT, Change, split_version
from tidemill.model.errors import InputError
from tidemill.model.folds import Fold
from tidemill.model.job import Job, Log, Window
from tidemill.model.limits import MAX_RECORD_BYTES, TOO_LARGE
from tidemill.model.records import Record, pack
from tidemill.model.schemas import Table
from tidemill.model.times import key_time, now_ms, time_key
from tidemill.state.folds import Ledger
from tidemill.state.layout import FOLD_EVENTS, MEMBER, PLACED, TIMER_CELL, TOOL_LOADING, WINDOW
from tidemill.state.members import GONE, member_id
from tidemill.state.state import State, View
from tidemill.state.timers import Timers
from tidemill.stores import Cells

SNAPSHOT_PAUSE_MS = 60_000
"""A capture tool's snapshot is taken to be over once no row of it has come for this long."""


class MemberOutput(Output, ABC):
    """`owned` has each root's packed members, by where they are `PLACED`.

    Its step gives a root's packed `keys`, its `time`, and the `payload` that it adds to each.
    For a fold it gives the `exact` time too, in microseconds.
    """

    prefix: bytes
    """Begins the rows that hold the members."""

    def stage(self, context: Context, ticket: int, view: View) -> Staged:
        given_up, outdated = self._claim(context.state, ticket)
        members: dict[bytes, Cells] = defaultdict(dict)
        times: dict[bytes, int] = {}
        for root, owned in self.owned.items():
            name, gone = MEMBER.join(member_id(root), ticket), given_up.get(root, ())
            # A root whose time has moved within its period gives up one place in the row it keeps.
            for place in *gone, *(place for place in owned if place not in gone):
                if (row := place[PLACED.row]).startswith(self.prefix):
                    members[row][name] = GONE if place in gone else owned[place]
                    time = key_time(place[PLACED.time])
                    times[row] = min(time, times.get(row, time))
        return Staged({}, ticket, outdated, self.store(context, members, times))

    @abstractmethod
    def store(
        self, context: Context, members: Mapping[bytes, Cells], times: Mapping[bytes, int]
    ) -> list[bytes]:
        """Write members, with the earliest time in each row if it is known. Return keys to fold."""

    @abstractmethod
    def _placed(self, root: bytes, record: Record) -> Iterator[tuple[bytes, bytes]]:
        """Yield each row that a root is a member of, with its value there."""

    def _add(self, root: bytes, record: Record) -> None:
        for row, value in self._placed(root, record):
            if len(value) > MAX_RECORD_BYTES:
                raise InputError(TOO_LARGE)
            self.owned[root][row + time_key(record["time"])] = value


class FoldOutput(MemberOutput):
    def __init__(self, fold: Fold, roots: Iterable[bytes]) -> None:
        super().__init__(fold.table, roots)
        self._fold, self.prefix = fold, FOLD_EVENTS.join(fold.place)

    def store(
        self, context: Context, members: Mapping[bytes, Cells], times: Mapping[bytes, int]
    ) -> list[bytes]:
        fold, periods, earliest = self._fold, {}, dict[bytes, int]()
        for row, cells in members.items():
            key, start = row[FOLD_EVENTS.key], key_time(row[FOLD_EVENTS.period])
            periods[key, start], time = cells, times.get(row, start)
            earliest[key] = min(time, earliest.get(key, time))
        if periods:
            Ledger(context.state, fold).add(periods, earliest)
        if fold.wait is None:
            return list(earliest)
        set_timers(context, fold, periods)
        return []

    def _placed(self, root: bytes, record: Record) -> Iterator[tuple[bytes, bytes]]:
        fold, [key], time = self._fold, record["keys"], record["time"]
        event = pack((record["exact"], self.table.root.key.decode(root), record["payload"]))
        yield self.prefix + key + time_key(fold.periods.start(time)), fold.tag + event


class LogOutput(MemberOutput):
    def __init__(self, table: Table, log: Log, shards: int, roots: Iterable[bytes]) -> None:
        super().__init__(table, roots)
        self._log, self._shards, self.prefix = log, shards, WINDOW.join(log.name)

    def store(
        self, context: Context, members: Mapping[bytes, Cells], times: Mapping[bytes, int]
    ) -> list[bytes]:
        timers: dict[int, set[bytes]] = defaultdict(set)
        for row in members:
            timers[int.from_bytes(row[WINDOW.end])].add(TIMER_CELL.join(row[WINDOW.shard]))
        if members:
            context.state.put(members)
            Timers(context.state, self._log.name).set(timers, _quiet_until(context))
        return []

    def _placed(self, root: bytes, record: Record) -> Iterator[tuple[bytes, bytes]]:
        log, by_shard = self._log, defaultdict(list)
        for key in sorted(record["keys"]):
            by_shard[zlib.crc32(key) % self._shards].append(key)
        end, chunk = log.periods.end(record["time"]), member_id(root)[:1]
        for shard, keys in by_shard.items():
            yield (
                WINDOW.join(log.name, shard, end, chunk),
                log.tag + pack((keys, record["payload"])),
            )


def member_output(job: Job, name: str, roots: Iterable[bytes] = ()) -> MemberOutput | None:
    """Return None unless this names a fold, a timeline, or a window that a chain feeds."""
    if name in job.folds:
        return FoldOutput(job.folds[name], roots)
    if isinstance(node := job.nodes.get(name), Window):
        return LogOutput(job.tables[name], node.log, job.shards, roots)
    return None


def set_timers(context: Context, fold: Fold, periods: Iterable[tuple[bytes, int]]) -> None:
    timers: dict[int, list[bytes]] = defaultdict(list)
    for key, start in periods:
        timers[fold.due(start)].append(TIMER_CELL.join(zlib.crc32(key) % context.job.shards, key))
    if timers:
        Timers(context.state, fold.name).set(timers, context.quiet_until)


def note_tools_snapshot(state: State, changes: Iterable[Change]) -> None:
    """While a capture tool sends a table's old rows, its past windows are only half there."""
    logs = (node for node in state.job.nodes.values() if isinstance(node, Log))
    if any(not log.source.is_event for log in logs) and any(
        split_version(change.version).run == TOOLS_SNAPSHOT for change in changes
    ):
        state.note(TOOL_LOADING, now_ms())


def _quiet_until(context: Context) -> int:
    """As in a dump, windows that had ended by such a snapshot raise alerts without sending them."""
    seen = context.quiet_until or context.state.noted(TOOL_LOADING) or 0
    return seen if context.quiet_until or now_ms() < seen + SNAPSHOT_PAUSE_MS else 0
