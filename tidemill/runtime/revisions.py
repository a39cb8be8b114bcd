"""The store names one revision of its job, and holds its files, so that every worker can run it."""

import hashlib
from collections.abc import Callable
from dataclasses import replace as with_fields
from pathlib import Path, PurePath

import msgspec
from msgspec.structs import replace

from tidemill.core.sink import Replica, replicas
from tidemill.jobfile.load import load_job, outline
from tidemill.model.errors import SignatureError, TakenOver, TidemillError
from tidemill.model.job import Job
from tidemill.model.records import pack
from tidemill.model.settings import Tuning
from tidemill.model.times import now_ms
from tidemill.runtime import edits, signing
from tidemill.runtime.work import Files, files_of, unpacked
from tidemill.state import fills, owners, releases
from tidemill.state.layout import FILES, SCRATCH, SIGNATURE
from tidemill.state.state import State
from tidemill.state.values import DumpNote, Release, Revision

KEPT, ROLLBACKS_KEPT = 10, 100
CHUNK_BYTES = 512 << 10
MAX_BYTES = 32 << 20


def id_of(job: Job) -> str:
    return _digest(pack(files_of(job)))


def history(state: State) -> list[Revision]:
    """The current one comes first."""
    return state.release().revisions


def save(state: State) -> str:
    """Store this job's files, unless they are too large, and return their id."""
    id = _digest(data := pack(files_of(state.job)))
    starts = range(0, len(data) if len(data) <= MAX_BYTES else 0, CHUNK_BYTES)
    state.save(
        FILES, {FILES.join(id, at.to_bytes(4)): data[at : at + CHUNK_BYTES] for at in starts}
    )
    if signature := signing.sign(state.job.name, data):
        state.put({SIGNATURE.join(id): {signature: b""}})  # beside any that another key made
    return id


def take_over(
    state: State,
    tuning: Tuning,
    decide: Callable[[Release], Release | None],
    dump: DumpNote | None = None,
) -> Release:
    """Make this revision the store's, in one write. Workers switch to it, and other dumps end.

    `decide` turns the stored release into ours. It may raise, or return None, to change nothing.
    A revision of the same logic that came after the `dump` began stays in place.
    """
    id, copies = id_of(state.job), live_replicas(state, tuning)

    def change(stored: Release) -> Release:
        if not (release := decide(stored)):
            return stored
        owners.take(state.job, state.store, state.stored())
        save(state)
        for name in copies.keys() - stored.replicated:
            copies[name].invalidate()
        known = list(stored.revisions)
        is_newer = known and dump and known[0] != dump.found
        if not (known and (known[0].id == id or (is_newer and stored.logic == release.logic))):
            known.insert(0, _next(state, id, stored, release))
        elif known[0].id == id and edits.is_from_the_repository(state.job):
            known[0] = Revision(id, known[0].since)  # which now has any edits
        left = {
            other: logic
            for other, logic in release.rolled_back.items()
            if other != id and logic != release.logic
        }
        release = fills.owed_unless_in(release, state.job)
        return replace(release, revisions=known[:KEPT], replicated=list(copies), rolled_back=left)

    before, release = _kept(state.release()), state.update(change)
    for dropped in before - _kept(release) - {""}:
        forget(state, dropped)
    return release


def _next(state: State, id: str, stored: Release, release: Release) -> Revision:
    """Return the revision that follows the running one. Raises if an edit would be lost."""
    job, running = state.job, next(iter(stored.revisions), None)
    if running and running.id in release.rolled_back:  # the earlier one comes back as it was
        earlier = next((each for each in stored.revisions if each.id == id), Revision(id, 0))
        return replace(earlier, since=now_ms())
    edits.check(job, stored)
    if not (running and job.based_on):
        return Revision(id, now_ms())
    # One that is edited back stays listed, since the repository may have had the patch by now.
    before, ours = edits.definitions(path(state, running.id)), edits.definitions(job.path)
    edited = running.edits | edits.changed(before, ours)
    return Revision(id, now_ms(), edited, running.base or running.id)


def adopt(state: State, tuning: Tuning) -> None:
    """As a stream starts: its files become the store's, if they have the same logic."""
    id = id_of(state.job)

    def decide(stored: Release) -> Release | None:
        state.check(stored)
        return None if id in stored.rolled_back else releases.following(stored, state.ours)

    state.join()
    take_over(state, tuning, decide)


def rolling_back(stored: Release, release: Release, left: str) -> Release:
    """Mark the revision that a rollback leaves, if any, in the release that follows `stored`."""
    if not left or left in stored.rolled_back:
        return release
    if stored.revisions[0].id != left:
        raise TakenOver("another version was published meanwhile")
    known = [*stored.rolled_back.items(), (left, stored.logic)][-ROLLBACKS_KEPT:]
    # Where the logic is the same, only the files were at fault.
    marks = {id: "" if logic == release.logic else logic for id, logic in known}
    return replace(release, rolled_back=marks)


def check_not_rolled_back(job: Job, release: Release) -> None:
    ours = id_of(job)
    for id, logic in release.rolled_back.items():
        if id == ours or logic == job.logic:
            raise TidemillError(
                f"these files hold version {id} of the job, which was rolled back. Correct them, "
                f"or use those of the store's version {release.revisions[0].id}, which the "
                "rollback unpacked. To bring it back as it is, add --again"
            )


def live_replicas(state: State, tuning: Tuning) -> dict[str, Replica]:
    return replicas(state, tuning, () if state.noted(SCRATCH) else state.job.tables.values())


def is_superseded(state: State) -> bool:
    release, id = state.release(), id_of(state.job)
    return id in (*_kept(release), *release.rolled_back) and id != release.revisions[0].id


def forget(state: State, id: str) -> None:
    if id not in _kept(state.release()):
        state.delete({row: [FILES.cell.name] for row in _chunks(state, id)})
        state.delete(state.get([SIGNATURE.join(id)]))


def files(state: State, id: str) -> Files:
    """Every way from the store to running code leads through here."""
    if data := b"".join(_chunks(state, id).values()):
        signing.verify(state.job.name, id, data, state.row(SIGNATURE.join(id)))
    if _digest(data) != id:
        raise TidemillError(
            f"the store lacks the files of version {id}, and holds none over {MAX_BYTES >> 20} "
            "MiB: restart the workers with them"
        )
    found: Files = msgspec.msgpack.decode(data, type=Files)
    names = [PurePath(name) for name, _ in found]
    # Even with no key, unpacking them or reading their outline must run nothing.
    if (
        not names
        or names[0].suffix == ".py"
        or any(n.is_absolute() or ".." in n.parts for n in names)
    ):
        raise SignatureError(f"version {id} of the job has files that Tidemill did not store")
    return found


def path(state: State, id: str) -> Path:
    return unpacked(files(state, id))


def running(state: State, ours: str) -> tuple[State, str]:
    """Return the state as the store's own revision of the job sees it, and that revision's id."""
    if not (known := history(state)) or known[0].id == ours:
        return state, ours
    return State(load_job(path(state, known[0].id)), state.store), known[0].id


def outlined(state: State, ours: str) -> tuple[State, str]:
    """As `running`, but none of the job's code is run, so its steps cannot be either.

    With no id of `ours`, the job stays that of the state.
    """
    job, release = state.job, state.stored()
    if ours and release and release.revisions and release.revisions[0].id != ours:
        job = outline(path(state, ours := release.revisions[0].id))
    # An outline has no logic of its own, without which no view of the store can be had.
    if release and job.is_outline and job.logic != release.logic:
        job = with_fields(job, logic=release.logic, fingerprints=release.fingerprints)
    return state if job is state.job else State(job, state.store), ours


def _kept(release: Release) -> set[str]:
    return {id for revision in release.revisions for id in (revision.id, revision.base)}


def _chunks(state: State, id: str) -> dict[bytes, bytes]:
    return dict(state.load(FILES, id, b"", size=8))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
