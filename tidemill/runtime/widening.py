"""Have the running workers mirror what the next version of the job reads, ahead of its dump.

They go on writing their own version's rows. Once the snapshot is loaded, every mirror cell that
counts has the new fields, so the switch needs no pause.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from tidemill.model.errors import Stopped, StoreError, TakenOver, TidemillError
from tidemill.model.job import Widening
from tidemill.runtime.driver import Driver
from tidemill.state import dumps, releases
from tidemill.state.heartbeat import DUMP, heartbeats
from tidemill.state.layout import NOT_WIDENED
from tidemill.state.needs import Needs
from tidemill.state.state import State
from tidemill.state.values import Release

WAIT_S = 60

log = logging.getLogger("tidemill")


@contextmanager
def widened(driver: Driver, needs: Needs) -> Iterator[int]:
    """Give the era in which all workers mirror these too, or 0 if nothing is needed.

    It outlasts a dump that is stopped or meets an outage, so that the dump can resume.
    """
    if not (needs.sources or needs.indexes):
        yield 0
        return
    state = driver.state
    era = _begin(state, needs)
    try:
        _await_workers(driver, era)
        yield era
    except TidemillError as error:
        if error.outcome not in ("stopped", "outage") and not _has_running_dump(state):
            with suppress(StoreError):
                _end(state, era)
        raise


def check(state: State, stored: Release, era: int) -> None:
    """Raise unless the workers have kept the mirrors wide since that era began."""
    if era and stored.era != era:
        if (note := state.noted(NOT_WIDENED) or "").startswith(f"{era} "):
            reason = note.partition(" ")[2]
            raise TidemillError(
                "the stream has met a change that it cannot read with this version's fields, and "
                f"runs on as it was: {reason}"
            )
        raise TakenOver("another version of the job came first, so this has changed nothing")


def give_up(state: State, era: int, reason: str) -> None:
    """For a worker that has met a change which it may be able to read without the widening."""
    log.warning("going on without the next version's fields: %s", reason)
    if state.release().era == era:
        state.note(NOT_WIDENED, f"{era} {reason}")
        _end(state, era)


def forget(state: State) -> None:
    """End a widening whose dump has gone."""
    if (release := state.release()).widening and not _has_running_dump(state):
        _end(state, release.era)


def _begin(state: State, needs: Needs) -> int:
    before = state.release()
    if before.unfinished:
        raise TidemillError(f"a {before.unfinished} is unfinished: let it end, or run it again")
    job = state.job
    sources = {name: job.sources[name].options.spelled() for name in needs.sources}
    wanted = Widening(sources, [*needs.indexes, *(i for i in job.indexes if i[0] in sources)])

    def widen(stored: Release) -> Release:
        if stored.turn != before.turn:
            raise TakenOver("another version of the job came first, so this has changed nothing")
        if stored.widening == wanted:
            return stored
        kept = state.ours.inventory | stored.inventory  # in case it never takes effect
        return replace(stored, widening=wanted, era=stored.era + 1, inventory=kept)

    return state.update(widen).era


def _await_workers(driver: Driver, era: int) -> None:
    state, deadline = driver.state, time.monotonic() + WAIT_S
    while late := [w for w in heartbeats(state) if w.is_alive and w.id != DUMP and w.era < era]:
        if time.monotonic() > deadline:
            raise TidemillError(f"worker {late[0].id} on {late[0].host} does not answer")
        if driver.stop.wait(0.2):
            raise Stopped("stopped before any row was loaded")
    check(state, state.release(), era)


def _has_running_dump(state: State) -> bool:
    return any(note.is_running for note in dumps.notes(state))


def _end(state: State, era: int) -> None:
    state.update(lambda stored: releases.without_widening(stored) if stored.era == era else stored)
