"""Options that are given for each upstream, as in --input crm=postgresql://..."""

import re
from collections.abc import Sequence
from pathlib import Path

from tidemill.model.errors import TidemillError, unknown
from tidemill.model.job import Job

Given = str | Sequence[str] | None


def default_upstream(job: Job) -> str:
    """Return the one that a value with no name is for. Among several, that is the events'."""
    names = list(filter(None, job.upstreams))
    return names[0] if len(names) == 1 else ""


def named(job: Job, given: Given) -> list[tuple[str, str]]:
    """Return (upstream, value) for each that was given."""
    pairs = []
    for text in filter(None, [given] if isinstance(given, str) else given or ()):
        match = re.fullmatch(r"([\w-]+)=(.+)", text, re.DOTALL)
        if match and match[1] in job.upstreams:
            pairs.append((match[1], match[2]))
        elif match and not Path(text).exists():  # which Hive's dt=2020 would
            raise TidemillError(unknown("upstream", match[1], filter(None, job.upstreams)))
        else:
            pairs.append((default_upstream(job), text))
    return pairs


def by_upstream(job: Job, given: Given, option: str) -> dict[str, str]:
    found = dict(pairs := named(job, given))
    if len(found) < len(pairs):
        raise TidemillError(f"{option} is given twice for one upstream: each NAME= takes one")
    return found
