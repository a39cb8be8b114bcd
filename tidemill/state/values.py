"""The structures that cells hold, as JSON or MessagePack. `layout` says which cell holds which.

Field names, their order and the tags are all stored, so a change to one is a change of format.
"""

import hashlib
import os
import socket
import uuid
from collections.abc import Container
from typing import Any, Literal

import msgspec

from tidemill.model.change import Change, Position
from tidemill.model.job import Widening
from tidemill.model.schemas import SourceSchema
from tidemill.model.times import now_ms
from tidemill.model.upstreams import Upstream
from tidemill.model.wiring import Way

EVERY_PART = "*"
"""Among the parts of a job, it stands for all of them."""


class Revision(msgspec.Struct, frozen=True):
    """One state of the job's files. To users it is a version of the job."""

    id: str
    """A digest of its files."""
    since: int
    edits: dict[str, str] = {}
    """The definitions that the job's repository lacks, as after an edit in the console. Each is a
    digest, under a name such as `rules.failing`.
    """
    base: str = ""
    """If it was edited: the last revision that was not. Those files are kept for the patch."""


class LogMark(msgspec.Struct):
    """The highest position and the latest time that were seen in one epoch."""

    position: Position = (0, 0, 0)
    time_ms: int = 0
    server: str = ""
    """The id of the server that made the highest change, a space, and its binlog's name."""
    servers: list[str] = []
    """The same for every server that has been seen."""
    rewinds: int = 0
    """The release's, when the mark was made. A rewind makes all earlier marks void."""
    databases: dict[str, str] = {}
    """For each source whose `table` names no database, the one that its changes have come from."""
    read: Position = (0, 0, 0)
    read_ms: int = 0
    """The position and the time of the capture tool's own last snapshot."""


class SnapshotMark(msgspec.Struct, frozen=True):
    """The last snapshot of one upstream."""

    position: Position = (0, 0, 0)
    time_ms: int = 0
    """No change that was made after this can rightly lie before the snapshot."""
    end: Position = (0, 0, 0)
    """If it was read while the database was changing, how far the log had got by its end."""
    tables: dict[str, Any] = {}
    """What the connector noted of the tables, so that its stream can tell what has changed."""
    database: str = ""


class KeyRange(msgspec.Struct, frozen=True, array_like=True):
    """The rows of a table upstream with after < key <= until. Both are SQL, or empty for no end."""

    source: str
    database: str
    table: str
    after: list[str] = []
    until: list[str] = []


class Plan(msgspec.Struct, frozen=True):
    """How a dump reads one database. Run again, it reads what is left, under the same position."""

    position: Position
    tables: dict[str, Any]
    ranges: list[KeyRange]


class Drift(msgspec.Struct, frozen=True):
    """A row that differs between a mirror and its database."""

    upstream: str
    source: str
    key: bytes
    kind: Literal["missing", "extra", "different"]
    found: int


class Shape(msgspec.Struct, frozen=True):
    """How one release spells a table's rows."""

    layout: str
    """`columns`, `json`, or `list` for a `newest` table."""
    fields: dict[str, str]
    group: str = ""
    """If many roots make each row, a digest of how."""


class Fill(msgspec.Struct, frozen=True):
    """How one receiver stands with its table, apart from the keys in its outbox."""

    identity: str
    """What the receiver calls itself. Another means that it was made again."""
    seed: int
    """Goes into the digests of what it was sent, so that a new one makes them void."""
    turn: int = 0
    """Raised whenever rows may have passed the outbox by. A fill counts only in its own turn."""
    is_owed: bool = True
    is_whole: bool = False
    """A fill has ended since it was new, lost its rows, or was left out of the job."""


class Round(msgspec.Struct, frozen=True):
    """The part of a receiver's outbox that takes new keys."""

    number: int = 0
    since: int = 0


class Call(msgspec.Struct, frozen=True):
    """The rows that a sender is writing to a receiver. Between its calls, `rows` is empty."""

    since: int
    rows: list[bytes]


class Sending(msgspec.Struct, frozen=True):
    """What a command that waits for a receiver says, once a second."""

    seen: int
    error: str = ""

    @property
    def is_alive(self) -> bool:
        return self.seen > now_ms() - LOST_MS


class Release(msgspec.Struct, frozen=True):
    """Everything that a `full`, a `rebuild` or a `publish` changes, so that one write does it."""

    logic: str
    epoch: int
    holds: list[str]
    """What the mirrors hold. A job that needs more needs a full dump."""
    keys: dict[str, str]
    """What may never change."""
    generation: int = 0
    """Raised when all input must be read again. It is compared before the version, so that a row
    loaded with a new field beats one stored without it.
    """
    era: int = 0
    """Raised by each change of logic or generation. A writer works within one era."""
    turn: int = 0
    """Raised by each era and each dump. A dump takes effect only in the turn in which it began."""
    revisions: list[Revision] = []
    """The current one, and then earlier ones."""
    rolled_back: dict[str, str] = {}
    """The logic of each revision that `publish --restore` has left. Empty if just its files
    are barred, since the one that it went back to has the same logic.
    """
    shapes: dict[str, Shape] = {}
    earlier_shapes: dict[str, list[Shape]] = {}
    fingerprints: dict[str, str] = {}
    """As `Job.fingerprints`."""
    stale: list[str] = []
    """The parts of the job that have rows of an earlier era."""
    building: list[str] = []
    """The parts that the unfinished dump, and any that it took over from, have to build."""
    widening: Widening | None = None
    inventory: dict[str, list[bytes]] = {}
    """All that any revision has stored and nothing has purged, with the prefixes of its keys."""
    unready: list[str] = []
    """Totals and `newest` tables that lack members, and so are not written until a rebuild."""
    replicated: list[str] = []
    """The tables whose replicas have been getting every write."""
    fills: dict[str, Fill] = {}
    """By the id of a route, once its receiver has been reached."""
    floors: dict[str, bytes] = {}
    """The stamp of each source's snapshot, or of each `SOURCE@UPSTREAM` if it has several."""
    snapshots: dict[str, SnapshotMark] = {}
    epochs: dict[str, int] = {}
    """Both are by upstream. The nameless one has `epoch`."""
    reloads: dict[str, SnapshotMark] = {}
    """Named as `floors`: the snapshots of single sources, since that of their upstream."""
    fences: dict[str, bytes] = {}
    """By source, the version of the last `full --changed`. Changes below it are dropped."""
    coming_fences: dict[str, bytes] = {}
    """Those of one that is comparing. A writer with a change below one clears them all."""
    unapplied: list[str] = []
    """The sources that have their fence, but perhaps not yet their differences."""
    rereads: dict[str, int] = {}
    """By upstream, how often such a snapshot has had the streams read their input again."""
    rewinds: int = 0
    """How often `full --rewind` has taken a position back."""
    run: int = 0
    """The id of the last dump to take effect."""
    build_ticket: int = 0
    """Taken once that dump took effect, and before it built any root."""
    unfinished: str = ""
    """The command of that dump, until it ends."""
    is_replaying: bool = False
    """It has yet to take in all of its archive and its polls."""
    has_archive: bool = False
    """A dump has replayed events for these totals and this `keep`. If not, some may be lacking."""
    keeps: dict[str, int] = {}
    """By source of events, its `keep`, or the end of time."""
    horizons: dict[str, int] = {}
    """By source of events, or `table NAME`, the time before which its rows have expired."""
    withdrawn: dict[str, int] = {}
    """The highest horizons that were taken back. Rows below them may have lost their events."""
    has_format_1_links: bool = False
    """The key indexes are incomplete, so builds keep a link for every read, as format 1 did."""

    def snapshot(self, upstream: str) -> SnapshotMark:
        return self.snapshots.get(upstream) or SnapshotMark()

    def snapshot_of(self, source: SourceSchema, upstream: Upstream) -> SnapshotMark:
        return self.reloads.get(upstream.floor_name(source)) or self.snapshot(upstream.name)

    def lacks_input(self, sources: Container[str]) -> bool:
        """Say if a `full` has taken effect, and has yet to take in all that it was given."""
        return self.is_replaying or any(name in sources for name in self.unapplied)

    @property
    def is_stale(self) -> bool:
        return bool(self.stale)

    @property
    def final(self) -> dict[str, int]:
        """The times below which a row is kept even though nothing stored accounts for it."""
        names = self.horizons.keys() | self.withdrawn.keys()
        return {
            name: max(self.horizons.get(name, 0), self.withdrawn.get(name, 0)) for name in names
        }


class DumpNote(msgspec.Struct, frozen=True):
    """A dump that has begun. One with the same signature resumes it, under the same run."""

    command: str
    signature: str
    run: int
    turn: int
    started: int
    quiet_until: int
    """Its start by the clock, or a live stream's watermark if that is earlier."""
    stage: str = "start"
    seen: int = 0
    """When its command last reported. Zero once that has ended."""
    refusal: str = ""
    found: Revision | None = None
    """The revision that the store ran when it began."""

    @property
    def is_running(self) -> bool:
        return self.seen > now_ms() - LOST_MS


class Expired(msgspec.Struct, frozen=True):
    """How far expiry has got, as horizons, in one era."""

    era: int
    deleted: dict[str, int] = {}
    tidied: dict[str, int] = {}
    waiting: dict[str, int] = {}
    """To be tidied a lease after `ticket`."""
    ticket: int = 0


class Stall(msgspec.Struct, frozen=True):
    """A step that has been on one record, or one batch, for too long."""

    step: str
    record: str
    seconds: int
    process: str
    seen: int


class Verified(msgspec.Struct, frozen=True):
    """The result of the last verify."""

    time: int
    checked: int
    wrong: int
    repaired: int


class Difference(msgspec.Struct, frozen=True):
    """A row that verify found, or suspects, to be wrong."""

    table: str
    row: bytes
    kind: Literal["missing", "extra", "different", "failed"]
    cells: dict[bytes, tuple[bytes | None, bytes | None]]
    """The expected and the stored value of each cell that differs."""
    error: str = ""

    @property
    def name(self) -> bytes:
        return hashlib.sha256(self.table.encode() + b"/" + self.row).digest()[:16]


class FilePosition(msgspec.Struct, frozen=True):
    """How far a file has been read."""

    offset: int = 0
    lines: int = 0
    check: int = 0
    """A checksum of the bytes just before the offset. If they differ, this is another file."""
    earlier_lines: int = 0
    """Those of the files that had this name before, so that messages' offsets keep rising."""
    in_long_line: bool = False


class Watermark(msgspec.Struct, frozen=True):
    """How far one partition of one input has been written, by time of arrival."""

    input: str
    partition: str
    time: int
    """All that arrived before this is written."""
    seen: int
    sources: list[str]
    """Those that the input has been seen to carry."""


class Place(msgspec.Struct, frozen=True):
    """How far one partition has been written."""

    position: str
    time: int
    """All that arrived before this is in the tables. Zero if the messages have no times."""
    written: int


LOST_MS = 15_000
"""After this long without a heartbeat, a worker counts as lost."""


class Heartbeat(msgspec.Struct):
    """What a worker or a dump says of itself, once a second."""

    id: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex[:8])
    host: str = msgspec.field(default_factory=socket.gethostname)
    pid: int = msgspec.field(default_factory=os.getpid)
    started: int = msgspec.field(default_factory=now_ms)
    seen: int = 0
    ended: str = ""
    """`finished`, `stopped`, or an error."""
    counts: dict[str, int] = {}
    rates: dict[str, float] = {}
    """For each second, over the last few."""
    buffer: float = 0
    hot_keys: list[str] = []
    input: str = ""
    upstream: str = ""
    sources: list[str] = []
    places: dict[str, Place] = {}
    """Of the direct changes."""
    indirect_places: dict[str, Place] = {}
    """Of the builds that changes to looked-up rows cause, but for stored fan-outs."""
    version: str = ""
    """The id of the revision that it runs. Empty if it cannot switch to another."""
    answers: dict[str, str] = {}
    """For a revision that was proposed, why this worker cannot run it, or nothing if it can."""
    done: float | None = None
    """The part of a dump's pass."""
    dropping: str = ""
    """Why nothing that it has read of late reaches a table, if that is so."""
    troubles: list[str] = []
    """What it cannot read or send just now, and keeps trying to."""
    era: int = 0
    routes: list[str] = []
    """The ids of the routes whose outboxes this worker puts keys in."""
    audit_lag_s: float | None = None
    """If it audits its upstream, how long the oldest suspect row has awaited its verdict."""
    fired_until: int = 0
    """The watermark up to which it, or a worker before it, has judged the rules."""
    awaits_resume: bool = False
    """It has stopped for a `Pause`, and beats on until that ends."""
    command: str = ""
    """A dump's."""

    @property
    def is_beating(self) -> bool:
        return self.is_alive or self.is_paused

    @property
    def is_paused(self) -> bool:
        return self.awaits_resume and self.seen > now_ms() - LOST_MS

    @property
    def is_alive(self) -> bool:
        return not self.ended and self.seen > now_ms() - LOST_MS


class Report(msgspec.Struct, frozen=True):
    """What a task or a reader tells the command that started it."""

    counts: dict[str, int] = {}
    error: str = ""
    source: str = ""
    key: bytes = b""
    ended: bool = False
    """A reader has ended, and starting it again would not help."""
    outcome: str = ""
    """That of the error."""


class Entry(msgspec.Struct, frozen=True):
    """A command that may have changed the store, for `tidemill history`."""

    command: str
    started: int
    version: str
    who: str
    outcome: str = ""
    """Empty until it ends."""
    ended: int = 0
    error: str = ""
    counts: dict[str, int] = {}
    detail: str = ""
    """What it was given, where the command alone says too little."""


class Pause(msgspec.Struct, frozen=True):
    """While it is stored, every stream of the job waits."""

    since: int
    who: str


class Silence(msgspec.Struct, frozen=True):
    """Alerts that go to their rule's table as ever, and to no receiver."""

    rule: str
    key: dict[str, Any]
    """Empty for every key."""
    since: int
    until: int
    who: str


class FanOut(msgspec.Struct, frozen=True):
    """A walk over a large set, on the way from a change to its roots."""

    source: str
    place: str
    cursor: bytes
    """The members up to this one are done."""
    owner: bytes
    """The id of the worker that is on it. Any other may take it once that one has gone."""
    touched: float
    roots: list[bytes] = []
    """If given, these stand in for the set."""
    set_key: bytes = b""
    way: Way = ()
    """What leads on from the set's members to the roots."""
    since: bytes = b""
    """Set if each member begins with a time: only those from this one on count."""


class Checkpoint(msgspec.Struct, frozen=True, array_like=True):
    """What a fold had come to, for one key, at the end of one period."""

    logic: str
    """The fingerprint of the fold that wrote it. No other goes on from it."""
    state: bytes = b""
    rows: dict[bytes, dict[bytes, bytes]] = {}
    """The cells of those that it gave in this period, by their row keys."""
    error: str = ""
    """If it failed in this period or an earlier one, why."""
    failed_at: int = 0


class Alert(msgspec.Struct, frozen=True):
    """An alert that waits for one receiver."""

    id: str
    rule: str
    key: dict[str, Any]
    end_ms: int
    values: dict[str, Any]
    held_until: int = 0
    """Set if a dump raised it in a stream's place. It is sent once the stream has got this far."""
    row: bytes = b""
    """With that, its key in the rule's table. If the stream has removed it, it is not sent."""

    def record(self) -> dict[str, Any]:
        """Return it as a receiver gets it."""
        return {name: getattr(self, name) for name in ("id", "rule", "key", "end_ms", "values")}


class Item(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A change to a row of a table, or, with no table, an event."""

    data: bytes
    table: str = ""
    ticket: int = 0
    is_delete: bool = False


def letter_id(*parts: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()[:16]


class Letter(msgspec.Struct, frozen=True):
    """A dead letter: a record that was passed by, with where it came from and what failed."""

    place: str
    step: str
    error: str

    @property
    def id(self) -> str:
        """The same for each failure of one record, so that a retry adds nothing."""
        return letter_id(*msgspec.structs.astuple(self)[3:])


class MessageLetter(Letter, frozen=True, tag="MessageLetter"):
    """A message that could not be decoded."""

    data: bytes
    format: str
    offset: int
    epoch: int
    origin: tuple[str, ...] = ()
    time_ms: int = 0
    upstream: str = ""

    @property
    def id(self) -> str:
        *parts, upstream = msgspec.structs.astuple(self)[3:]
        return letter_id(*parts, upstream) if upstream else letter_id(*parts)  # as in format 1


class RecordLetter(Letter, frozen=True, tag="RecordLetter"):
    """A snapshot's record that could not be decoded."""

    data: bytes
    source: str
    version: bytes


class PatchLetter(Letter, frozen=True, tag="PatchLetter"):
    """A change to some fields of a row whose other fields are unknown."""

    change: Change
    generation: bytes


class RootLetter(Letter, frozen=True, tag="RootLetter"):
    """A root that a step failed on. Its rows stay as they were."""

    source: str
    """The name of its chain."""
    key: bytes


class GroupLetter(Letter, frozen=True, tag="GroupLetter"):
    """A row of a total, a `newest` table or a variable that cannot be made, and so is left out."""

    table: str
    key: bytes
    ticket: int

    @property
    def id(self) -> str:
        return letter_id("row", self.table, self.key)


class FoldLetter(GroupLetter, frozen=True, tag="FoldLetter"):
    """A key that a fold failed on. It gives no rows from that period on."""

    start: int = 0


class SendLetter(Letter, frozen=True, tag="SendLetter"):
    """A row that a receiver has rejected. It keeps what it had under that key."""

    route: str
    row: bytes
    budget: int
    """The error budget at the time. These letters never stop a table, but do make it unhealthy."""

    @property
    def id(self) -> str:
        return letter_id("send", self.route, self.row)


class TraceRequest(msgspec.Struct, frozen=True):
    """Which records `tidemill trace` wants to see, and until when."""

    source: str | None
    key: bytes | None
    sample: float
    until: int = 0


Values = dict[str, list[Any]]
"""By name. A dropped record has no value there, and an exploded one has several."""


class StepTrace(msgspec.Struct):
    """What one step took and gave."""

    step: str
    use: str
    inputs: Values
    outputs: Values
    micros: float | None = None
    """The mean for each record of the batch."""


class Trace(msgspec.Struct):
    """What each step of a chain made of one root."""

    source: str
    key: str
    steps: list[StepTrace]
    error: str = ""


LETTERS: Any = (
    MessageLetter | RecordLetter | PatchLetter | RootLetter | GroupLetter | SendLetter | FoldLetter
)
