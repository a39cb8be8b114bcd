"""The store names one version of its job, and holds its files, so that every worker can run it."""

import hashlib
import uuid
from pathlib import Path

import msgspec

from tidemill.errors import TidemillError
from tidemill.job import load_job
from tidemill.job.model import Job
from tidemill.protocol.copies import copies
from tidemill.protocol.state import State
from tidemill.run.work import Files, files_of, unpacked
from tidemill.schema import pack
from tidemill.times import now_ms

KEPT = 10
CHUNK_BYTES = 512 << 10
MAX_BYTES = 32 << 20
CELL = b"files"


class Version(msgspec.Struct, frozen=True):
    id: str
    """A digest of its files."""
    since: int


def id_of(job: Job) -> str:
    return _digest(pack(files_of(job)))


def history(state: State) -> list[Version]:
    """The current one comes first."""
    return msgspec.json.decode(state.noted("versions") or b"[]", type=list[Version])


def save(state: State) -> str:
    """Store this job's files, unless they are too large, and return their id."""
    id = _digest(data := pack(files_of(state.job)))
    starts = range(0, len(data) if len(data) <= MAX_BYTES else 0, CHUNK_BYTES)
    rows = {_start(id) + at.to_bytes(4): {CELL: data[at : at + CHUNK_BYTES]} for at in starts}
    state.store.put(state.table, rows)
    return id


def take_over(state: State) -> None:
    """Make this version the store's. Workers of another switch to it, and dumps of another end."""
    id, earlier = save(state), history(state)
    versions = earlier if earlier and earlier[0].id == id else [Version(id, now_ms()), *earlier]
    notes = {b"versions": msgspec.json.encode(versions[:KEPT])}
    if (stored := state.stored()) and stored.logic != state.job.logic:
        # Rows await a rebuild, and no earlier dump may resume, even if its logic comes back.
        notes |= {b"stale": b"1", b"era": uuid.uuid4().hex.encode()}
    copied, kept_up = copies(state), (state.noted("copied") or b"").decode().split()
    for name in copied.keys() - kept_up:
        copied[name].distrust()
    notes[b"copied"] = " ".join(copied).encode()
    state.publish(loaded=False, notes=notes)
    for dropped in versions[KEPT:]:
        forget(state, dropped.id)


def is_superseded(state: State) -> bool:
    ids = [version.id for version in history(state)]
    return (id := id_of(state.job)) in ids and id != ids[0]


def forget(state: State, id: str) -> None:
    if id not in (version.id for version in history(state)):
        state.store.delete(state.table, {row: [CELL] for row in _chunks(state, id)})


def files(state: State, id: str) -> Files:
    if _digest(data := b"".join(_chunks(state, id).values())) != id:
        raise TidemillError(
            f"the store lacks the files of version {id}, and holds none over {MAX_BYTES >> 20} "
            "MiB: restart the workers with them"
        )
    found: Files = msgspec.msgpack.decode(data, type=Files)
    return found


def path(state: State, id: str) -> Path:
    return unpacked(files(state, id))


def running(state: State, ours: str) -> tuple[State, str]:
    """Return the state as the store's own version of the job sees it, and that version's id."""
    if not (versions := history(state)) or versions[0].id == ours:
        return state, ours
    return State(load_job(path(state, versions[0].id)), state.store), versions[0].id


def _chunks(state: State, id: str) -> dict[bytes, bytes]:
    pages = state.store.pages(state.table, _start(id), _start(id) + b"\xff", 8)
    return {row: cells[CELL] for page in pages for row, cells in page.items()}


def _start(id: str) -> bytes:
    return f"version/{id}/".encode()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
