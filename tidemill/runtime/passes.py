"""`full` and `rebuild`, from their first checks to the receivers."""

import logging
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from tidemill.connectors.files.parts import place, read_part
from tidemill.model.errors import (
    InputError,
    NeedsDump,
    StepError,
    TidemillError,
    unknown,
)
from tidemill.runtime import building, differences, sending, widening
from tidemill.runtime.driver import Driver
from tidemill.runtime.dump import Dump, check_job
from tidemill.runtime.loading import Flags as Flags
from tidemill.runtime.loading import Full, Reload, checked, recascade, try_logic
from tidemill.runtime.naming import Given
from tidemill.runtime.snapshots import Files, Live, Origin, open_origins
from tidemill.state import releases
from tidemill.state.needs import Needs, some, unmet
from tidemill.state.state import State
from tidemill.state.values import EVERY_PART, Release

MAX_SEARCHED_BYTES = 256 << 20
NO_FLAGS, MENDING = Flags(), Flags(mend=True)

log = logging.getLogger("tidemill")


def full(driver: Driver, inputs: Given, flags: Flags = NO_FLAGS) -> Counter[str]:
    """Make the tables what the snapshots, and every change known to be later, give."""
    needs = _needs_beside(driver.state, flags) if flags.only else Needs([], [], [])
    with open_origins(driver, inputs, flags.as_of, flags.only) as origins:
        for origin in origins if needs.sources else ():
            origin.prepare()
        with widening.widened(driver, needs) as era:
            return load(driver, origins, flags, needs, era)


def rebuild(driver: Driver, flags: Flags = MENDING, only_stale: bool = False) -> Counter[str]:
    """Make all derived state again from the mirrors, or that of the parts whose logic is new."""
    state = driver.state
    needs = _needs_beside(state, flags)

    def following(stored: Release) -> Release:
        widening.check(state, stored, era)
        release = releases.following(stored, state.ours)
        return replace(release, holds=state.ours.holds) if era else checked(state, release)

    with (
        widening.widened(driver, needs) as era,
        Dump(driver, "rebuild", [era, only_stale], flags.again, False, flags.rolls_back) as dump,
    ):
        building.fill_indexes(dump, sorted({source for source, _ in needs.indexes}))
        try_logic(dump, state.floors())
        release = dump.take_effect(following, () if only_stale else [EVERY_PART])
        recascade(dump)
        counts = building.build(dump, release, flags.mend)
    return counts + sending.settle(driver) if flags.sends else counts


def load(
    driver: Driver,
    origins: Sequence[Origin],
    flags: Flags,
    needs: Needs | None = None,
    era: int = 0,
) -> Counter[str]:
    """With `flags.only`, the workers have been mirroring its `needs` since this era began."""
    identity = [origin.identity for origin in origins], flags.rewind, flags.only, era
    is_live = any(isinstance(origin, Live) for origin in origins)

    def dump(identity: object, passes: Callable[[Dump], Full]) -> Counter[str]:
        with Dump(driver, "full", identity, flags.again, is_live, flags.rolls_back) as begun:
            try:
                counts = passes(begun).run()
            except StepError as error:
                error.args = (f"{_place(driver, origins, error)}{error}",)
                raise
        return counts + sending.settle(driver) if flags.sends else counts

    if flags.changed:
        try:
            differences.check(driver, origins, flags)
            return dump(uuid.uuid4().hex, lambda d: differences.Differences(d, origins, flags))
        except differences.NeedsAll as reason:
            log.warning("%s, so this is a plain `full`", reason)
    if needs and flags.only:
        return dump(identity, lambda begun: Reload(begun, origins, flags, needs, era))
    return dump(identity, lambda begun: Full(begun, origins, flags))


def _needs_beside(state: State, flags: Flags) -> Needs:
    """Return what the job lacks, unless loading the sources of `only` would leave it lacking."""
    if not (stored := state.stored()):
        raise TidemillError("the store holds nothing of this job: run `tidemill full` first")
    check_job(state, stored, flags.again)
    for name in set(flags.only) - state.job.captured.keys():
        raise TidemillError(unknown("source with a snapshot", name, state.job.captured))
    if flags.rewind:
        raise TidemillError("--rewind is for every source, so leave --only out")
    if (needs := unmet(state.job, stored)).others:
        raise NeedsDump(
            f"the store does not hold {some(needs.others)}: run `tidemill full` first, on every "
            "source"
        )
    if not set(needs.sources) <= set(flags.only):
        options = " ".join(
            f"--only {name}" for name in dict.fromkeys([*flags.only, *needs.sources])
        )
        raise NeedsDump(
            f"the store does not hold {some(releases.lacking(stored, state.ours))}: run `tidemill "
            f"full` first, with {options} to load no more"
        )
    if not flags.allow_deletes:
        releases.check_keeps(stored, state.ours)
    return needs


def _place(driver: Driver, origins: Sequence[Origin], error: StepError) -> str:
    """Find the line of the root that a step failed on. Mirrors do not keep it, so search."""
    root = driver.state.job.chains[error.source].root.name if error.key else None
    known = (file for each in origins if isinstance(each, Files) for file in each.snapshot.files)
    files = [each for each in known if each[0].source == root]
    if sum(entry.size for _, entry in files) <= MAX_SEARCHED_BYTES:
        for part, _ in files:
            source = driver.state.job.sources[part.source]
            with read_part(source, part) as records:
                for raw in records:
                    with suppress(InputError):
                        if (
                            isinstance(raw, dict)
                            and source.key.of(raw | part.constants) == error.key
                        ):
                            return f"{place(part, records)}: "
    return ""
