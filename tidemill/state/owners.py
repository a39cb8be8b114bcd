"""Jobs may share a store, but each output table belongs to the first job that wrote it."""

from urllib.parse import urlsplit

from tidemill.model.errors import TidemillError
from tidemill.model.job import Job
from tidemill.state.layout import OWNER, OWNERS_TABLE
from tidemill.state.releases import has_had_table
from tidemill.state.values import Release
from tidemill.stores import Store

REMEDY = "give it another name, or use another store or HBase prefix"


def check(job: Job, store: Store, stored: Release | None) -> list[bytes]:
    """Raise if one of this job's tables is another's. Return those that nobody owns."""
    urls = (each.url for each in job.receivers.values() if each.url.startswith("store://"))
    for_alerts = [urlsplit(url).netloc for url in urls]
    rows = store.get(OWNERS_TABLE, [OWNER.join(name) for name in (*job.tables, *for_alerts)])
    for key, cells in rows.items():
        if (owner := OWNER.cell.of(cells)) != job.name:
            raise TidemillError(
                f"the table {key.decode()} belongs to the job {owner} in this store: {REMEDY}"
            )
    free = [name for name in job.tables if OWNER.join(name) not in rows]
    for name in free:
        # Format 1 recorded no owners. The last look is for this job's other workers.
        is_new = not (stored and has_had_table(stored, name))
        has_rows = is_new and store.scan(name, b"", None, 1)
        if has_rows and not store.get(OWNERS_TABLE, [OWNER.join(name)]):
            raise TidemillError(f"the table {name} has rows of another job: {REMEDY}")
    return list(map(OWNER.join, free))


def jobs(store: Store) -> set[str]:
    """Return the names of the jobs that own a table."""
    rows = (cells for page in store.pages(OWNERS_TABLE) for cells in page.values())
    return set(filter(None, map(OWNER.cell.of, rows)))


def take(job: Job, store: Store, stored: Release | None) -> None:
    """Own all of the job's tables, or none that it did not own before."""
    taken = []
    for key in sorted(check(job, store, stored)):
        if store.swap(OWNERS_TABLE, key, OWNER.cell.name, None, job.name.encode()):
            taken.append(key)
    try:
        check(job, store, stored)
    except TidemillError:
        store.delete(OWNERS_TABLE, dict.fromkeys(taken, (OWNER.cell.name,)))
        raise
