"""The store names one revision of its job, and holds its files, so that every worker can run it."""

import hashlib
import uuid
from pathlib import Path
from typing import Any

import msgspec

from tidemill.core.sink import Replica, replicas
from tidemill.jobfile.load import load_job
from tidemill.model.errors import TidemillError
from tidemill.model.job import Job
from tidemill.model.records import pack
from tidemill.model.settings import Tuning
from tidemill.model.times import now_ms
from tidemill.runtime.work import Files, files_of, unpacked
from tidemill.state.keys import Cell
from tidemill.state.layout import ERA, FILES, REPLICATED, REVISIONS, SCRATCH, STALE
from tidemill.state.state import State
from tidemill.state.values import Revision

KEPT = 10
CHUNK_BYTES = 512 << 10
MAX_BYTES = 32 << 20


def id_of(job: Job) -> str:
    return _digest(pack(files_of(job)))


def history(state: State) -> list[Revision]:
    """The current one comes first."""
    return state.noted(REVISIONS) or []


def save(state: State) -> str:
    """Store this job's files, unless they are too large, and return their id."""
    id = _digest(data := pack(files_of(state.job)))
    starts = range(0, len(data) if len(data) <= MAX_BYTES else 0, CHUNK_BYTES)
    state.save(
        FILES, {FILES.join(id, at.to_bytes(4)): data[at : at + CHUNK_BYTES] for at in starts}
    )
    return id


def take_over(state: State, tuning: Tuning) -> None:
    """Make this revision the store's. Workers of another switch to it, and dumps of another end."""
    id, earlier = save(state), history(state)
    known = earlier if earlier and earlier[0].id == id else [Revision(id, now_ms()), *earlier]
    notes: dict[Cell[Any], Any] = {REVISIONS: known[:KEPT]}
    if (stored := state.stored()) and stored.logic != state.job.logic:
        # Rows await a rebuild, and no earlier dump may resume, even if its logic comes back.
        notes |= {STALE: b"1", ERA: uuid.uuid4().hex.encode()}
    copied, kept_up = live_replicas(state, tuning), (state.noted(REPLICATED) or "").split()
    for name in copied.keys() - kept_up:
        copied[name].invalidate()
    notes[REPLICATED] = " ".join(copied)
    state.publish(loaded=False, notes=notes)
    for dropped in known[KEPT:]:
        forget(state, dropped.id)


def live_replicas(state: State, tuning: Tuning) -> dict[str, Replica]:
    return replicas(state, tuning, () if state.noted(SCRATCH) else state.job.tables.values())


def is_superseded(state: State) -> bool:
    ids = [revision.id for revision in history(state)]
    return (id := id_of(state.job)) in ids and id != ids[0]


def forget(state: State, id: str) -> None:
    if id not in (revision.id for revision in history(state)):
        state.delete({row: [FILES.cell.name] for row in _chunks(state, id)})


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
    """Return the state as the store's own revision of the job sees it, and that revision's id."""
    if not (known := history(state)) or known[0].id == ours:
        return state, ours
    return State(load_job(path(state, known[0].id)), state.store), known[0].id


def _chunks(state: State, id: str) -> dict[bytes, bytes]:
    return dict(state.load(FILES, id, b"", size=8))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
