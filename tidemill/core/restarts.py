"""Notice changes that cannot belong to the job's log. They would be dropped as stale.

One sign is a change that is newer than all so far, and yet has a lower position: the log has
started again. Clocks are a little out of order anyway, so the closer the positions, the more time
it takes to be sure. The other sign is a second server.
"""

import re
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec

from tidemill.formats.message import Row, RowChange, Unfollowable
from tidemill.model.change import Change, Position, position_of
from tidemill.model.errors import InputError
from tidemill.model.schemas import SourceSchema
from tidemill.model.times import AHEAD_MS, is_future, now_ms, time_text
from tidemill.model.upstreams import Upstream
from tidemill.state.layout import END_MARK, LOG_MARK, MIRROR, STAMP
from tidemill.state.state import State
from tidemill.state.values import LogMark, SnapshotMark

SLACK_MS = {0: 3_600_000, 1: 60_000}
"""By how many binlog files lie between the two positions. More than these need no slack."""
REFRESH_S = 1
PARTITION = re.compile(r"_([a-z]?\d[\da-z_]*|default)$", re.IGNORECASE)


class Overtaken(NamedTuple):
    """Another server's change, that is a little newer than the high mark and a little below it.

    That is how several writers of one binlog look, and also a failover. It matters only if the
    change loses to an earlier one of its row.
    """

    change: Change
    high: Position
    time_ms: int


class Restarts:
    """Looks at each change that one feed reads, and keeps the log's high mark in the store."""

    def __init__(self, state: State, upstream: Upstream) -> None:
        self._state, self._upstream, notes = state, upstream, state.notes()
        self.high, self.snapshot = log_mark(state, upstream), SnapshotMark()
        self.of_sources: dict[str, SnapshotMark] = {}
        """The same as `snapshot`, or a later one of that source alone."""
        epochs = range(upstream.epoch)
        cells = (cell.numbered(n, upstream.name) for cell in (LOG_MARK, END_MARK) for n in epochs)
        times = (mark.time_ms for cell in cells if (mark := cell.of(notes)))
        self._earlier_ms = max((each for each in times if not is_future(each)), default=-1)
        self._now, self._refresh_at = now_ms(), 0.0
        self._origin: tuple[object, ...] = ()
        self._server = ""
        self._last: RowChange | None = None
        self._overtaken: list[Overtaken] = []

    def refresh(self) -> None:
        """Learn, now and then, of a new snapshot and of what other readers have seen."""
        self._now = now_ms()
        if time.monotonic() >= self._refresh_at:
            self._refresh_at = time.monotonic() + REFRESH_S
            release, upstream = self._state.release(), self._upstream
            self.snapshot, sources = release.snapshot(upstream.name), self._state.job.captured
            self.of_sources = {n: release.snapshot_of(s, upstream) for n, s in sources.items()}
            ours, theirs = self.high, log_mark(self._state, self._upstream)
            ours.servers = sorted({*ours.servers, *theirs.servers})
            ours.databases = theirs.databases | ours.databases
            ours.read, ours.read_ms = max((ours.read, ours.read_ms), (theirs.read, theirs.read_ms))

    def check_table(self, change: RowChange, sources: list[SourceSchema]) -> None:
        """Look at the first change of a table, with the sources that it is taken to belong to."""
        database, known = ".".join(map(str, filter(None, change.databases))), self.high.databases
        for source in sources if database else ():
            if source.tables != [source.name_for(change.table)] or source.gathers_tables:
                continue
            # A row that goes on under another database's name shows that to have been renamed.
            is_renamed = change.before and self._last and _alike(change.before, self._last.after)
            if (first := known.get(source.name, database)) != database and not is_renamed:
                ours, theirs = (each.rpartition(".")[2] for each in (first, database))
                raise Unfollowable(
                    f"{change.table} is in both {first} and {database}: say which on "
                    f"{source.name}, as in `table: {ours}.{change.table}`; if they are shards, "
                    f"list {theirs}.{change.table} too"
                )
            self.high.databases = known = known | {source.name: database}
        stem = PARTITION.sub("", change.table).lower()
        for source in self._state.job.captured_by(self._upstream.name):
            is_unseen = not (sources or source.options.table or source.name in known)
            if is_unseen and change.lsn and source.name.lower() == stem != change.table.lower():
                raise Unfollowable(
                    f"{change.table} may be a partition of {source.name}: if so, set "
                    f'`table: ["{stem}", "{stem}_*"]` on that source, and if not, `table: {stem}`'
                )

    def is_current(self, change: RowChange, made: Change) -> bool:
        """Say False for a change from an earlier epoch, which a snapshot has since replaced."""
        high, position, self._last = self.high, position_of(made.version), change
        if self._upstream.kind == "time":
            if position[0] > self._now + AHEAD_MS:
                when = time_text(position[0])
                raise InputError(f"its time, {when}, is in the future: it would beat all others")
            high.position = max(high.position, position)
            return True
        time_ms = change.time_ms if type(change.time_ms) is int else None
        if time_ms is not None and time_ms <= self._earlier_ms:
            return False
        if change.op == "read":
            return True
        if (change.server, change.file) != self._origin:
            self._origin = change.server, change.file
            self._server = f"{change.server or ''} {str(change.file).rpartition('.')[0]}"
        server = self._server
        if time_ms is not None:
            for mark in high, self.of_sources.get(made.source, self.snapshot):
                if position < mark.position and mark.time_ms:
                    files = mark.position[0] - position[0]
                    is_same = mark is not high or high.server in ("", server)
                    is_same = is_same or change.server in self._upstream.writers
                    slack = SLACK_MS.get(files, 0) if is_same or not files else 0
                    if time_ms > mark.time_ms + slack:
                        self._stop(time_ms)
                    if time_ms > mark.time_ms and not is_same:
                        self._overtaken.append(Overtaken(made, mark.position, time_ms))
            if high.time_ms < time_ms <= self._now + AHEAD_MS:
                high.time_ms = time_ms
        if server not in high.servers:
            # Within one file, the changes of several writers may well overtake each other.
            is_dropped = position < self.snapshot.position <= high.position
            is_lower = is_dropped or position[0] < high.position[0]
            self._check_server(server, is_lower and change.server not in self._upstream.writers)
        if position > high.position:
            high.position, high.server = position, server
        return True

    def saving(self) -> Callable[[], None]:
        """Return what to call once the changes so far are written, before committing them."""
        overtaken, self._overtaken = self._overtaken, []
        return partial(self._save, msgspec.structs.replace(self.high), overtaken)

    def _save(self, mark: LogMark, overtaken: list[Overtaken]) -> None:
        rows = [MIRROR.join(each.change.source, each.change.key) for each in overtaken]
        found = self._state.get(rows) if rows else {}
        for row, (change, high, time_ms) in zip(rows, overtaken, strict=True):
            others = (position_of(stamp[STAMP.version]) for stamp in found.get(row, ()))
            if any(position_of(change.version) < position <= high for position in others):
                self._stop(time_ms, f"{change.place}: ")
        if any(mark.position + mark.read):
            self._state.note(LOG_MARK.numbered(self._upstream.epoch, self._upstream.name), mark)

    def _check_server(self, server: str, is_lower: bool) -> None:
        """A replica's binlog holds changes of several servers, but has one name and one order."""
        id, _, binlog = server.partition(" ")
        known = [each.partition(" ") for each in self.high.servers]
        ids, binlogs = {each[0] for each in known} - {""}, {each[2] for each in known} - {""}
        if (binlog and binlogs - {binlog}) or (is_lower and id and ids and id not in ids):
            raise Unfollowable(
                f"this change is from {_named(server)}, but the job follows "
                f"{_named(self.high.server or self.high.servers[0])}. The positions of two logs "
                "cannot be compared: declare `upstreams`. If the servers write to one binlog, list "
                f"their ids in `writers`. After a failover, set {self._upstream.failover_remedy}"
            )
        self.high.servers = [*self.high.servers, server]

    def _stop(self, time_ms: int, place: str = "") -> None:
        upstream, end = self._upstream, LogMark(time_ms=min(time_ms, self._now + AHEAD_MS))
        # The next snapshot holds all up to now, so the next epoch can skip the old log's messages.
        self._state.note(END_MARK.numbered(upstream.epoch, upstream.name), end)
        raise Unfollowable(
            f"{place}this change is newer than any before it, but its position is lower: the log "
            f"has started again, as after a failover. Set {upstream.failover_remedy} on a new "
            "snapshot. If instead a position was mistyped, run `tidemill full --rewind` with the "
            "right one. If several servers write to one binlog, list their ids in `writers`"
        )


def log_mark(state: State, upstream: Upstream) -> LogMark:
    """Return how far the streams have followed this epoch's log."""
    rewinds = state.release().rewinds
    mark = state.noted(LOG_MARK.numbered(upstream.epoch, upstream.name))
    if not mark or mark.rewinds != rewinds:
        return LogMark(rewinds=rewinds)
    mark.time_ms = 0 if is_future(mark.time_ms) else mark.time_ms
    if mark.server and not mark.servers:  # as in format 1
        mark.servers = [mark.server]
    return mark


def _named(server: str) -> str:
    id, _, binlog = server.partition(" ")
    return " with ".join([f"server {id}"] * bool(id) + [f"the binlog {binlog}"] * bool(binlog))


def _alike(one: Row, other: Row | None) -> bool:
    """A snapshot and the binlog put different spaces in a JSON column."""
    return str(one).replace(" ", "") == str(other).replace(" ", "")
