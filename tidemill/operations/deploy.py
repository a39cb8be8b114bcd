"""Take a changed job live, or an earlier one, by the least work that leaves every row right."""

from collections import Counter
from typing import NamedTuple

from tidemill.model.errors import NeedsDump, StepError, TidemillError
from tidemill.model.times import now_ms
from tidemill.operations import publish
from tidemill.runtime import passes, revisions, sending
from tidemill.runtime.driver import Driver
from tidemill.runtime.dump import check_job
from tidemill.runtime.naming import Given
from tidemill.state import dumps, releases
from tidemill.state.needs import Needs, some, unmet
from tidemill.state.state import State
from tidemill.state.values import EVERY_PART


class Course(NamedTuple):
    """What lies between the store and this version of its job."""

    is_new: bool
    needs: Needs
    loads_all: bool
    parts: list[str]
    """The chains, and the windows, that have to be built."""


def course(state: State, again: bool = False) -> Course:
    """Raise if no deploy could take it live."""
    job = state.job
    if not (stored := state.stored()):
        raise TidemillError("the store holds nothing of this job: run `tidemill full` first")
    check_job(state, stored, again)
    needs = unmet(job, stored)
    loads_all = bool(needs.others) or stored.lacks_input(job.captured)
    parts = {*releases.changed_parts(stored, state.ours), *stored.building}
    parts |= job.parts_reading(needs.sources)
    listed = [part for part in job.fingerprints if loads_all or {part, EVERY_PART} & parts]
    is_new = [revisions.id_of(job)] != [each.id for each in stored.revisions[:1]]
    return Course(is_new, needs, loads_all, listed)


def deploy(driver: Driver, inputs: Given, flags: passes.Flags) -> Counter[str]:
    """Run it again, and it does what is left."""
    started, counts = now_ms(), _take_live(driver, inputs, flags)
    for worker in publish.failed_since(driver.state, started):
        raise StepError(f"this version is live, but worker {worker.id} has failed: {worker.ended}")
    return counts


def _take_live(driver: Driver, inputs: Given, flags: passes.Flags) -> Counter[str]:
    state = driver.state
    needed, before = course(state, flags.again), state.release()
    needs_all = needed.loads_all
    if (needs_all or needed.needs.sources) and not inputs and not _is_all_polled(state):
        lacking = some(releases.lacking(before, state.ours)) or "all of its archive"
        which = "every source" if needs_all else ", ".join(needed.needs.sources)
        raise NeedsDump(f"the store does not hold {lacking}: give --input, a snapshot of {which}")
    if not (needs_all or needed.parts or before.unfinished or releases.lacking(before, state.ours)):
        if needed.is_new or before.revisions[0].base:  # these files may have gained its edits
            publish.publish(state, driver.tuning, restores=bool(flags.rolls_back))
        return sending.settle(driver)
    with publish.rehearsal(state, driver.tuning) as followed:
        if needs_all:
            counts = passes.full(driver, inputs, flags)
        elif needed.needs.sources:
            counts = passes.full(driver, inputs, flags._replace(only=needed.needs.sources))
        else:
            counts = passes.rebuild(driver, flags._replace(mend=True), only_stale=True)
    publish.await_switch(state, followed)
    return counts


def way_back(state: State) -> tuple[str, str]:
    """Return the revision to go back to, and the one to leave.

    A rollback that was cut short is finished, so that running it again goes no further back.
    """
    release = state.release()
    if len(release.revisions) > 1 and release.revisions[1].id in release.rolled_back:
        running, unfinished = release.revisions[0], dumps.notes(state) if release.unfinished else []
        if any(note.run == release.run and note.found != running for note in unfinished):
            return running.id, ""
    return publish.earlier_revision(state), release.revisions[0].id


def _is_all_polled(state: State) -> bool:
    return all(source.options.poll for source in state.job.inputs.values())
