"""Jobs may share a store, but each output table belongs to the first job that wrote it."""

from tidemill.model.errors import TidemillError
from tidemill.model.job import Job
from tidemill.state.layout import OWNER, OWNERS_TABLE
from tidemill.stores import Store


def check(job: Job, store: Store) -> list[bytes]:
    """Raise if another job owns one of this job's tables. Return those that nobody owns."""
    rows = store.get(OWNERS_TABLE, keys := [OWNER.join(name) for name in job.tables])
    owners = {key: OWNER.cell.of(rows.get(key, {})) for key in keys}
    for key, owner in owners.items():
        if owner not in (None, job.name):
            raise TidemillError(
                f"the table {key.decode()} belongs to the job {owner} in this store: give it "
                "another name, or use another store or HBase prefix"
            )
    return [key for key in keys if not owners[key]]


def take(job: Job, store: Store) -> None:
    """Own all of the job's tables, or none that it did not own before."""
    taken = []
    for key in sorted(check(job, store)):
        if store.swap(OWNERS_TABLE, key, OWNER.cell.name, None, job.name.encode()):
            taken.append(key)
    try:
        check(job, store)
    except TidemillError:
        store.delete(OWNERS_TABLE, dict.fromkeys(taken, (OWNER.cell.name,)))
        raise
