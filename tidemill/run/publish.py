"""Put a changed job in the place of the running one, unless it would fail."""

import time
import uuid
from collections.abc import Callable
from contextlib import closing

from tidemill.errors import NeedsDump, StepError, TidemillError
from tidemill.events import recent
from tidemill.events.clock import work_out
from tidemill.job import load_job
from tidemill.job.conf import Tuning
from tidemill.job.model import Formula, Window
from tidemill.protocol.copies import copy_of
from tidemill.protocol.letters import DeadLetters, RootLetter
from tidemill.protocol.state import State
from tidemill.protocol.writer import Writer
from tidemill.run import versions
from tidemill.times import END_OF_TIME
from tidemill.verify.views import ReadOnly
from tidemill.watch.pulse import DUMP, Pulse, pulses

TRIAL_RANGES, TRIAL_ROWS = 10, 50
WAIT_S = 60


def publish(state: State) -> tuple[str, list[Pulse]]:
    """Return the version's id, and the workers that now run it."""
    stored = state.stored()
    assert stored
    try:
        state.check_mirrors(stored)
    except NeedsDump as error:
        raise NeedsDump(f"{error}. Running workers then take this version by themselves") from None
    id = versions.save(state)
    try:
        # From the stored copy, as workers will, so that a file that is not in `files` is missed.
        _try(state := State(load_job(versions.path(state, id)), state.store))
        inputs = {worker.input for worker in _ask(state, id)}
        versions.take_over(state)
    finally:
        versions.forget(state, id)

    def have_switched(workers: list[Pulse]) -> bool:
        return inputs <= {w.input for w in workers} and all(w.version == id for w in workers)

    return id, [worker for worker in _await(state, have_switched) if worker.version == id]


def _try(state: State) -> None:
    """Build a few hundred roots of each chain, and the latest windows, and write nothing."""
    known = {(e.source, e.key) for e in DeadLetters(state) if isinstance(e, RootLetter)}

    def refuse(error: StepError) -> None:
        if (error.source, error.key) not in known:
            raise error

    job = state.job
    with closing(Writer(job, ReadOnly(state.store), Tuning(cache_mb=0))) as writer:
        for root, chain in job.chains.items():
            ranges = writer.mirror.ranges(writer.mirror.prefixes[root], 1)
            for edges in ranges[:: -(-len(ranges) // TRIAL_RANGES)]:
                size = TRIAL_ROWS * max(1, TRIAL_RANGES // len(ranges))
                rows = state.store.scan(state.table, *edges, size)
                writer.compute(chain, rows, state.floors(), refuse)
        latest = max((recent.last_end(state, n) for n in job.nodes if n in job.tables), default=0)
        for node in job.nodes.values():
            if isinstance(node, Window | Formula) and (end := latest - latest % node.every):
                for shard in range(job.shards):
                    work_out(writer, node, shard, {end: END_OF_TIME})
    for table in job.tables.values():
        if table.redis:
            copy_of(job, table, retries=1).probe()


def _ask(state: State, id: str) -> list[Pulse]:
    """A worker's machine may lack what this one has."""
    proposal = f"{id} {uuid.uuid4().hex[:8]}"
    state.note("proposed", proposal.encode())
    try:
        workers = _await(state, lambda all_: all(proposal in w.answers for w in all_ if w.version))
    finally:
        state.note("proposed", b"")
    for worker in workers:
        silence = "it did not answer" if worker.version else "it is not `live`, so stop it first"
        if problem := worker.answers.get(proposal, silence):
            who = f"worker {worker.id} (pid {worker.pid} on {worker.host})"
            raise TidemillError(f"{who} cannot take this version: {problem}")
    return workers


def _await(state: State, is_ready: Callable[[list[Pulse]], bool]) -> list[Pulse]:
    deadline = time.monotonic() + WAIT_S
    while True:
        workers = [each for each in pulses(state) if each.is_alive and each.id != DUMP]
        if is_ready(workers) or time.monotonic() > deadline:
            return workers
        time.sleep(0.2)
