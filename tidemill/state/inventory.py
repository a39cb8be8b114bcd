"""What a job stores, by name. The release remembers it, so that `purge` finds what is retired."""

import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from tidemill.model.job import Job
from tidemill.model.schemas import declared_name
from tidemill.state import layout
from tidemill.state.values import Release

TABLE, FIELD, SOURCE, RECEIVER, QUEUE = "table", "field", "source", "receiver", "queue"


def of(job: Job) -> dict[str, list[bytes]]:
    """Return the prefixes of each thing's keys in the state table, by `KIND NAME`."""
    found = {f"{TABLE} {name}": of_table(name) for name in job.tables}
    for name, source in job.sources.items():
        kind = "copy of table" if source.is_table else SOURCE
        if source.is_history:
            found[f"history of {declared_name(name)}"] = [layout.MIRROR.join(name)]
            continue
        found[f"{kind} {name}"] = [layout.MIRROR.join(name)]
        found |= {f"{FIELD} {name}.{field}": [] for field in source.types if not source.is_table}
    for name, fold in job.folds.items():
        spaces = layout.FOLD_HEAD, layout.FOLD_BLOCK, layout.FOLD_EVENTS, layout.CHECKPOINT
        starts = [space.join(fold.place) for space in (*spaces, layout.GIVEN)]
        found[f"checkpoints of {fold.place}"] = [*starts, layout.CLAIM.join(name)]
    for name, fields in job.indexes:
        starts = [space.join((name, *fields)) for space in (layout.INDEX, layout.CASCADE)]
        found[f"index of {name} by {', '.join(fields)}"] = starts
    for name in job.nodes.keys() - job.tables.keys():
        found[f"log of {name}"] = [layout.WINDOW.join(name), layout.TIMER.join(name)]
    for name in job.receivers:
        if route := job.routes.get(name):
            starts = [space.join(route.id) for space in (layout.UNSENT, layout.SENT, layout.CALL)]
            found[f"{RECEIVER} of {route.table.name} {route.id}"] = starts
        else:
            found[f"{RECEIVER} {name}"] = [layout.OUTBOX.join(name)]
    urls = [*(url for table in job.tables.values() for url in table.sinks)]
    urls += (each.url for each in job.receivers.values())
    return found | {f"{QUEUE} {urlsplit(u).netloc}": [] for u in urls if u.startswith("queue://")}


def ever(release: Release) -> dict[str, list[bytes]]:
    """Format 1 kept no inventory, but did keep the key of each table."""
    start = "the key of table "
    tables = (what.removeprefix(start) for what in release.keys if what.startswith(start))
    return {f"{TABLE} {name}": of_table(name) for name in tables} | release.inventory


def retired(release: Release, ours: Release) -> dict[str, list[bytes]]:
    """Return what earlier versions stored and ours does not. A queue empties itself."""
    found = {what: starts for what, starts in ever(release).items() if what not in ours.inventory}
    in_use = {start for starts in ours.inventory.values() for start in starts}
    return {
        what: [start for start in starts if start not in in_use]
        for what, starts in sorted(found.items())
        if not what.startswith(QUEUE)
    }


def subject(what: str) -> str:
    """Return the table, source or SOURCE.FIELD that an entry is about."""
    found = re.match(
        r"(?:copy of table|(?:index|log|receiver|history|checkpoints) of|\w+) ([^\s~]+)", what
    )
    return found[1] if found else what


def named(found: Iterable[str], kind: str) -> list[str]:
    return [what.removeprefix(f"{kind} ") for what in found if what.startswith(f"{kind} ")]


def of_table(name: str) -> list[bytes]:
    spaces = layout.CLAIM, layout.GROUP, layout.WINDOW, layout.TIMER, layout.THRESHOLD
    return [space.join(name) for space in spaces]
