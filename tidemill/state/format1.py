"""Format 1 kept the parts of a release in cells of their own. It had links, and no key indexes.

Such a store is read as it is. The first change to its release writes that as one cell, and the
first dump of the whole job puts key indexes in the place of its links.
"""

import msgspec

from tidemill.model.job import Job
from tidemill.state.inventory import FIELD
from tidemill.state.keys import REST, Cell, Keyspace
from tidemill.state.values import EVERY_PART, Release, Revision, SnapshotMark
from tidemill.stores import Cells

JOB = Cell(b"job", Release)
"""Only the fields up to `generation`."""
REVISIONS = Cell(b"versions", list[Revision])
STALE = Cell(b"stale", bytes)
REPLICATED = Cell(b"copied", str)
DUMP = Cell(b"dump", dict[str, str | int])
SNAPSHOT = Cell(b"snapshot:", SnapshotMark)
HORIZON = Keyspace[bytes](b"horizon:", name=REST, time=8)


def release(cells: Cells, reader: Job) -> Release | None:
    if not (job := JOB.of(cells)):
        return None
    if job.logic == reader.format_1_logic:
        job = msgspec.structs.replace(job, logic=reader.logic, fingerprints=reader.fingerprints)
    fields = (need.partition(" as ")[0] for need in job.holds if " as " in need)
    horizons = (name for name in sorted(cells) if name.startswith(HORIZON.start))
    unfinished = str((DUMP.of(cells) or {}).get("command", ""))
    return msgspec.structs.replace(
        job,
        inventory={f"{FIELD} {field}": [] for field in fields},
        revisions=REVISIONS.of(cells) or [],
        stale=[EVERY_PART] if STALE.of(cells) else [],
        building=[EVERY_PART] if unfinished else [],
        replicated=(REPLICATED.of(cells) or "").split(),
        snapshots={"": SNAPSHOT.numbered(job.epoch).of(cells) or SnapshotMark()},
        unfinished=unfinished,
        is_replaying=unfinished == "full",
        has_format_1_links=True,
        has_archive=DUMP.name in cells,  # which each dump has left empty
        horizons={n[HORIZON.name].decode(): int.from_bytes(n[HORIZON.time]) for n in horizons},
    )
