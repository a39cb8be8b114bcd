"""What a batch of changes adds to the sources that keep history."""

from collections import defaultdict
from collections.abc import Iterable

from tidemill.core.pending import Keyed
from tidemill.model import history
from tidemill.model.change import EVERY_KEY, Change
from tidemill.model.errors import InputError
from tidemill.model.job import Job
from tidemill.model.times import END_OF_TIME
from tidemill.state.mirror import Parent


def past_versions(job: Job, changes: Iterable[Change]) -> list[Change]:
    found = list[Change]()
    for change in changes if job.histories else ():
        if change.key != EVERY_KEY and (past := job.histories.get(change.source)):
            try:
                found += history.versions(job.sources[change.source], past, change)
            except InputError as error:
                raise InputError(f"{change.place}: {error}".removeprefix(": ")) from None
    return found


def check_wholesale(job: Job, changes: Iterable[Change]) -> None:
    """Raise for a truncate or a cascade, unless a snapshot has replaced it."""
    for change in (change for change in changes if change.source in job.histories):
        problem = (
            f"{change.source} keeps `history`, and a truncate or a foreign key's cascade does not "
            "say which rows it changed: run `tidemill full` on a new snapshot"
        )
        raise InputError(f"{change.place}: {problem}".removeprefix(": "))


def changed_times(job: Job, parents: list[Parent]) -> dict[Keyed, dict[bytes, int]]:
    """Return `Pending.times`. A version's key ends in its time and its kind."""
    times: dict[Keyed, dict[bytes, int]] = defaultdict(dict)
    for source, fields, parent, key in parents:
        if job.sources[source].is_history:
            since, known = job.sources[source].key.decode(key)[-2], times[source, fields]
            known[parent] = min(int(since) // 1000, known.get(parent, END_OF_TIME))
    return times
