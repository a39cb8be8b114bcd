"""Which receivers have to be compared with their whole table."""

from msgspec.structs import replace

from tidemill.model.job import Job
from tidemill.state.values import Fill, Release


def after_a_dump(release: Release) -> Release:
    """It has written rows without putting their keys in the outboxes."""
    return with_fills(release, {id: _owed(fill) for id, fill in release.fills.items()})


def owed_unless_in(release: Release, job: Job) -> Release:
    """A job fills only the outboxes of its own receivers, so any other is owed a fill.

    Its digests are void too, since one of this job's routes may write to the same place.
    """
    others = release.fills.keys() - {route.id for route in job.routes.values()}
    fills = {id: _owed(release.fills[id]) for id in others}
    return with_fills(
        release, {id: replace(f, seed=f.seed + 1, is_whole=False) for id, f in fills.items()}
    )


def with_fills(release: Release, fills: dict[str, Fill]) -> Release:
    return replace(release, fills=release.fills | fills)


def _owed(fill: Fill) -> Fill:
    return replace(fill, turn=fill.turn + 1, is_owed=True)
