"""Rules and variables may be edited away from the job's repository, as in the console.

The revision then lists those definitions. Files that lack them cannot take its place, so a nightly
dump from the repository does not undo an edit in silence.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from tidemill.jobfile.document import Document
from tidemill.model.errors import TakenOver, TidemillError
from tidemill.model.job import Job
from tidemill.model.records import pack
from tidemill.state.values import Release

SECTIONS = "variables", "rules"
REMOVED = ""


def definitions(file: Path) -> dict[str, str]:
    """Return a digest of each variable and rule, in which layout and comments do not count."""
    document = Document(file)
    return {
        f"{section}.{name}": hashlib.sha256(pack(repr(raw))).hexdigest()[:12]
        for section in SECTIONS
        for name, raw in document.section(section).items()
    }


def changed(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str]:
    names = sorted(before.keys() | after.keys())
    return {n: after.get(n, REMOVED) for n in names if before.get(n) != after.get(n)}


def is_from_the_repository(job: Job) -> bool:
    """Files that were taken out of the store have a `based_on`, or were unpacked by a rollback."""
    return not job.based_on and ".tidemill" not in job.path.parts


def check(job: Job, release: Release) -> None:
    """Raise if these files would undo an edit, or were taken from a version that has gone."""
    check_based_on(release, job.based_on)
    if job.based_on or not (release.revisions and (running := release.revisions[0]).edits):
        return
    ours = definitions(job.path)
    if lost := [
        name for name, digest in running.edits.items() if ours.get(name, REMOVED) != digest
    ]:
        raise TidemillError(
            f"the store's version {running.id} has edits that these files lack: "
            f"{', '.join(lost)}. `tidemill edits JOB` prints the patch to apply to them, and "
            "`tidemill edits JOB --forget` lets the edits go"
        )


def check_based_on(release: Release, based_on: str) -> None:
    if based_on and based_on != (id := release.revisions[0].id if release.revisions else "none"):
        raise TakenOver(
            f"this began from version {based_on}, but the store now runs {id}, so nothing has "
            "changed: start again from that one"
        )
