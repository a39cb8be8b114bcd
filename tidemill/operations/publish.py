"""Put a changed job in the place of the running one, unless it would fail."""

import time
import uuid
from collections.abc import Callable
from contextlib import closing

from tidemill.core.builder import Builder
from tidemill.core.context import Context
from tidemill.core.events.firing import work_out
from tidemill.jobfile.load import load_job
from tidemill.model.errors import NeedsDump, StepError, TidemillError
from tidemill.model.job import Formula, Window
from tidemill.model.settings import Tuning
from tidemill.model.times import END_OF_TIME
from tidemill.runtime import revisions
from tidemill.state import recent
from tidemill.state.heartbeat import DUMP, heartbeats
from tidemill.state.layout import PROPOSED
from tidemill.state.letters import DeadLetters
from tidemill.state.state import State
from tidemill.state.values import Heartbeat, RootLetter
from tidemill.stores.readonly import ReadOnly

TRIAL_RANGES, TRIAL_ROWS = 10, 50
WAIT_S = 60


def publish(state: State, tuning: Tuning) -> tuple[str, list[Heartbeat]]:
    """Return the revision's id, and the workers that now run it."""
    stored = state.stored()
    assert stored
    try:
        state.check_mirrors(stored)
    except NeedsDump as error:
        raise NeedsDump(f"{error}. Running workers then take this version by themselves") from None
    id = revisions.save(state)
    try:
        # From the stored copy, as workers will, so that a file that is not in `files` is missed.
        _try(state := State(load_job(revisions.path(state, id)), state.store))
        for replica in revisions.live_replicas(state, tuning).values():
            replica.probe()
        inputs = {worker.input for worker in _ask(state, id)}
        revisions.take_over(state, tuning)
    finally:
        revisions.forget(state, id)

    def have_switched(workers: list[Heartbeat]) -> bool:
        return inputs <= {w.input for w in workers} and all(w.version == id for w in workers)

    return id, [worker for worker in _await(state, have_switched) if worker.version == id]


def _try(state: State) -> None:
    """Build a few hundred roots of each chain, and the latest windows, and write nothing."""
    known = {(e.source, e.key) for e in DeadLetters(state) if isinstance(e, RootLetter)}

    def refuse(error: StepError) -> None:
        if (error.source, error.key) not in known:
            raise error

    job = state.job
    with closing(Builder(context := Context(job, ReadOnly(state.store), Tuning()))) as builder:
        for root, chain in job.chains.items():
            ranges = context.mirror.ranges(context.mirror.prefixes[root], 1)
            for edges in ranges[:: -(-len(ranges) // TRIAL_RANGES)]:
                size = TRIAL_ROWS * max(1, TRIAL_RANGES // len(ranges))
                rows = state.scan(*edges, size)
                builder.compute(chain, rows, state.floors(), refuse)
        latest = max((recent.last_end(state, n) for n in job.nodes if n in job.tables), default=0)
        for node in job.nodes.values():
            if isinstance(node, Window | Formula) and (end := latest - latest % node.every):
                for shard in range(job.shards):
                    work_out(context, node, shard, {end: END_OF_TIME})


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
