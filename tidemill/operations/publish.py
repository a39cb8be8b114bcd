"""Put a changed job in the place of the running one, unless it would fail."""

import time
import uuid
from collections.abc import Callable

from msgspec.structs import replace

from tidemill.jobfile.load import load_job
from tidemill.model.errors import NeedsDump, TidemillError
from tidemill.model.settings import Tuning
from tidemill.runtime import revisions, trial
from tidemill.state import owners, releases
from tidemill.state.heartbeat import DUMP, heartbeats
from tidemill.state.layout import PROPOSED
from tidemill.state.state import State
from tidemill.state.values import Heartbeat, Release

WAIT_S = 60
ROLLBACKS_KEPT = 100


def earlier_revision(state: State) -> str:
    """Return the id of the last revision before the running one that was not rolled back."""
    release = state.release()
    ids = [revision.id for revision in release.revisions]
    if not (left := [id for id in ids if id != ids[0] and id not in release.rolled_back]):
        rolled_back = " that was not rolled back" * bool(release.rolled_back)
        raise TidemillError(f"the store holds no earlier version of this job{rolled_back}")
    return left[0]


def publish(state: State, tuning: Tuning, restores: bool = False) -> tuple[str, list[Heartbeat]]:
    """Return the revision's id, and the workers that now run it."""
    before, id = state.stored(), revisions.id_of(state.job)
    assert before

    def decide(stored: Release) -> Release:
        try:
            releases.check_mirrors(stored, state.ours)
        except NeedsDump as error:
            raise NeedsDump(
                f"{error}. Running workers then take this version by themselves"
            ) from None
        release = releases.following(stored, state.ours)
        if not restores or stored.revisions[0].id == id:
            return release
        if stored.revisions[0] != before.revisions[0]:
            raise TidemillError("another version was published meanwhile")
        left = [*stored.rolled_back.items(), (stored.revisions[0].id, stored.logic)]
        # Where the logic is the same, only the files were at fault.
        marks = {
            id: "" if logic == release.logic else logic for id, logic in left[-ROLLBACKS_KEPT:]
        }
        return replace(release, rolled_back=marks)

    decide(before)
    owners.check(state.job, state.store, before)
    revisions.save(state)
    try:
        # From the stored copy, as workers will, so that a file that is not in `files` is missed.
        state = State(load_job(revisions.path(state, id)), state.store)
        trial.try_chains(state, state.job.chains.values(), state.floors())
        trial.try_windows(state)
        for replica in revisions.live_replicas(state, tuning).values():
            replica.probe()
        inputs = {worker.input for worker in _ask(state, id)}
        revisions.take_over(state, tuning, decide)
    finally:
        revisions.forget(state, id)

    def have_switched(workers: list[Heartbeat]) -> bool:
        return inputs <= {w.input for w in workers} and all(w.version == id for w in workers)

    return id, [worker for worker in _await(state, have_switched) if worker.version == id]


def _ask(state: State, id: str) -> list[Heartbeat]:
    """A worker's machine may lack what this one has."""
    proposal = f"{id} {uuid.uuid4().hex[:8]}"
    state.note(PROPOSED, proposal)
    try:
        workers = _await(state, lambda all_: all(proposal in w.answers for w in all_ if w.version))
    finally:
        state.note(PROPOSED, None)
    for worker in workers:
        silence = "it did not answer" if worker.version else "it is not `live`, so stop it first"
        if problem := worker.answers.get(proposal, silence):
            who = f"worker {worker.id} (pid {worker.pid} on {worker.host})"
            raise TidemillError(f"{who} cannot take this version: {problem}")
    return workers


def _await(state: State, is_ready: Callable[[list[Heartbeat]], bool]) -> list[Heartbeat]:
    deadline = time.monotonic() + WAIT_S
    while True:
        workers = [each for each in heartbeats(state) if each.is_alive and each.id != DUMP]
        if is_ready(workers) or time.monotonic() > deadline:
            return workers
        time.sleep(0.2)
