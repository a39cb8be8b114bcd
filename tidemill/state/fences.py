"""Which changes come too late: those below a floor, or below the fence of a `full --changed`."""

from collections.abc import Collection

from msgspec.structs import replace

from tidemill.model.change import Change
from tidemill.model.errors import TidemillError
from tidemill.state.cells import floor_for
from tidemill.state.layout import STAMP
from tidemill.state.state import State, View
from tidemill.state.values import Release


def not_stale(state: State, changes: list[Change], view: View) -> list[Change]:
    """Leave out those that the last snapshot, or a truncate, has replaced."""
    floors, release = view.floors, view.release
    lowest = {
        name: max(floor[STAMP.version], release.fences.get(name, b""))
        for name, floor in floors.items()
        if type(floor) is bytes
    }

    def is_current(change: Change) -> bool:
        floor = floor_for(STAMP.join(0, change.version), floors[change.source])
        return change.version >= floor[STAMP.version]

    changes = [
        c
        for c in changes
        if (c.version >= lowest[c.source] if c.source in lowest else is_current(c))
    ]
    if (coming := release.coming_fences) and any(
        change.version < coming.get(change.source, b"") for change in changes
    ):
        state.update(lambda stored: replace(stored, coming_fences={}))  # so it compares again
    return changes


def check_not_overtaken(began: Release, now: Release) -> None:
    """A fence waits for every batch, but for one that an earlier dump has given up on."""
    if now.turn > began.turn + 1 and not now.fences.items() <= began.fences.items():
        raise TidemillError(
            "this worker was paused during two dumps, and may have written changes that are older "
            "than the last: run `tidemill full`, without --changed"
        )


def without(release: Release, sources: Collection[str]) -> Release:
    """For a plain dump, whose floors take the place of these sources' fences."""
    return replace(
        release,
        fences={name: fence for name, fence in release.fences.items() if name not in sources},
        unapplied=[name for name in release.unapplied if name not in sources],
    )
