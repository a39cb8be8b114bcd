"""The structures that cells hold, as JSON or MessagePack. `layout` says which cell holds which.

Field names, their order and the tags are all stored, so a change to one is a change of format.
"""

import hashlib
import os
import socket
import uuid
from typing import Any, Literal

import msgspec

from tidemill.model.change import Change, Position
from tidemill.model.times import now_ms


class Fingerprint(msgspec.Struct, frozen=True):
    """What the store knows of the job that owns it."""

    logic: str
    epoch: int
    holds: list[str]
    """What the mirrors hold. A job that needs more needs a full dump."""
    keys: dict[str, str]
    """What may never change."""
    generation: int = 0
    """Raised when the mirrors must hold more. It is compared before the version, so that a row
    loaded with the new field beats one stored without it.
    """


class Revision(msgspec.Struct, frozen=True):
    """One state of the job's files. To users it is a version of the job."""

    id: str
    """A digest of its files."""
    since: int


class Unfinished(msgspec.Struct, frozen=True):
    """A dump that has begun. One with the same signature resumes it, under the same run."""

    command: str
    signature: str
    run: int
    stage: str = "start"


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


class LogMark(msgspec.Struct):
    """The highest position and the latest time that were seen in one epoch."""

    position: Position = (0, 0, 0)
    time_ms: int = 0
    server: str = ""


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
    sources: list[str] = []
    places: dict[str, Place] = {}
    version: str = ""
    """The id of the revision that it runs. Empty if it cannot switch to another."""
    answers: dict[str, str] = {}
    """For a revision that was proposed, why this worker cannot run it, or nothing if it can."""
    done: float | None = None
    """The part of a dump's pass."""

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


class FanOut(msgspec.Struct, frozen=True):
    """A walk over all the roots that are linked to one row."""

    source: str
    place: str
    cursor: bytes
    """The roots up to this one are built."""
    owner: bytes
    """The id of the worker that is on it. Any other may take it once that one has gone."""
    touched: float


class Alert(msgspec.Struct, frozen=True):
    """An alert that waits for one receiver."""

    id: str
    rule: str
    key: dict[str, Any]
    end_ms: int
    values: dict[str, Any]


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
    key: bytes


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


LETTERS: Any = MessageLetter | RecordLetter | PatchLetter | RootLetter
