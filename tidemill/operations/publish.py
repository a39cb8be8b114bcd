"""Put a changed job in the place of the running one, unless it would fail."""

import dataclasses
import logging
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tidemill.jobfile.load import load_job
from tidemill.model.errors import NeedsDump, StoreError, TidemillError
from tidemill.model.job import Job
from tidemill.model.settings import Tuning
from tidemill.runtime import edits, revisions, trial
from tidemill.runtime.work import unpack
from tidemill.state import owners, releases
from tidemill.state.heartbeat import DUMP, heartbeats
from tidemill.state.layout import PROPOSED
from tidemill.state.state import State
from tidemill.state.values import Heartbeat, Release

WAIT_S = 60

log = logging.getLogger("tidemill")


def earlier_revision(state: State) -> str:
    """Return the id of the last revision before the running one that was not rolled back."""
    release = state.release()
    ids = [revision.id for revision in release.revisions]
    if not (left := [id for id in ids if id != ids[0] and id not in release.rolled_back]):
        rolled_back = " that was not rolled back" * bool(release.rolled_back)
        raise TidemillError(f"the store holds no earlier version of this job{rolled_back}")
    return left[0]


def restored(state: State, id: str) -> Job:
    """Unpack a revision beside the job's own files, for the user to compare, and load it."""
    place = state.job.place or state.job.path
    folder = place.parent / ".tidemill" / "versions" / id
    job = load_job(unpack(revisions.files(state, id), folder))
    log.warning("the files of version %s are in %s", id, folder)
    return dataclasses.replace(job, place=place)


def publish(state: State, tuning: Tuning, restores: bool = False) -> tuple[str, list[Heartbeat]]:
    """Return the revision's id, and the workers that now run it."""
    before, id = state.stored(), revisions.id_of(state.job)
    assert before
    left = before.revisions[0].id if restores else ""

    def decide(stored: Release) -> Release:
        try:
            releases.check_mirrors(stored, state.ours)
        except NeedsDump as error:
            raise NeedsDump(
                f"{error}. Running workers then take this version by themselves. `tidemill deploy` "
                "does both, and loads no more than it must"
            ) from None
        return revisions.rolling_back(stored, releases.following(stored, state.ours), left)

    decide(before)
    if not restores:
        edits.check(state.job, before)
    owners.check(state.job, state.store, before)
    with rehearsal(state, tuning) as inputs:
        revisions.take_over(state, tuning, decide)
    return id, await_switch(state, inputs)


@contextmanager
def rehearsal(state: State, tuning: Tuning) -> Iterator[set[str]]:
    """Try this revision on what the store holds, and on each worker. Give the workers' inputs."""
    id = revisions.save(state)
    try:
        # From the stored copy, as workers will, so that a file that is not in `files` is missed.
        copy = State(load_job(revisions.path(state, id)), state.store)
        if not releases.lacking(state.release(), state.ours):  # otherwise the dump tries it
            trial.try_chains(copy, copy.job.chains.values(), copy.floors())
            trial.try_windows(copy)
        for replica in revisions.live_replicas(copy, tuning).values():
            replica.probe()
        yield {worker.input for worker in _ask(copy, id)}
    finally:
        with suppress(StoreError):
            state.store.probe()
            revisions.forget(state, id)


def await_switch(state: State, inputs: set[str]) -> list[Heartbeat]:
    """Return the workers that run this revision, once those of these inputs do."""
    id = revisions.id_of(state.job)

    def have_switched(workers: list[Heartbeat]) -> bool:
        if next(failed_since(state, state.release().revisions[0].since), None):
            return True
        return inputs <= {w.input for w in workers} and all(w.version == id for w in workers)

    return [worker for worker in _await(state, have_switched) if worker.version == id]


def failed_since(state: State, time_ms: int) -> Iterator[Heartbeat]:
    """Yield the workers that have started since then and failed, unless another has their input."""
    workers = [each for each in heartbeats(state) if each.id != DUMP]
    followed = {each.input for each in workers if each.is_alive}
    for each in (
        each for each in workers if each.started >= time_ms and each.input not in followed
    ):
        if each.ended not in ("", "stopped", "finished"):
            yield each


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
