"""Where a job asks for something that a replay cannot reproduce."""

from tidemill.model.expression import passes_nulls
from tidemill.model.job import Job, Step


def is_unfollowed(step: Step) -> bool:
    return not step.read.follow if step.read else step.use == "hbase_get"


def caveats(job: Job) -> list[str]:
    found = []
    for step in (step for chain in job.chains.values() for step in chain.steps):
        if step.read and is_unfollowed(step):
            found.append(
                f"step {step.name!r} reads {step.read.source} as it is at the time: there is "
                "parity only while that stays the same, or with `follow: true`"
            )
        elif is_unfollowed(step):
            found.append(
                f"step {step.name!r} reads another system's table: there is parity only while that "
                "stays the same"
            )
    for name, source in job.events.items():
        if source.options.keep and not source.options.arrived:
            found.append(
                f"{name} has `keep` and no `arrived`: there is parity only while no event comes "
                "later than `keep`, since a stream drops it and a replay cannot tell"
            )
    return found


def null_caveats(job: Job) -> list[str]:
    """Name the filters that keep a null which the same `where` leaves out of a total."""
    steps = (step for chain in job.chains.values() for step in chain.steps if step.use == "filter")
    return [
        f"step {step.name!r} may pass a null, as Python does, where a total or a rule would not: "
        "test for None, or set `expressions: sql` in the job"
        for step in steps
        if not step.params.get("null_safe") and passes_nulls(step.params["where"])
    ]


def link_notes(job: Job) -> list[str]:
    """Name the reads that cost a write in each build, since no index leads back from them."""
    return [
        f"step {step.name!r} needs links: it does not ask by plain fields of one stored row, so "
        "each build stores what it asked for"
        for chain in job.chains.values()
        for step in chain.steps
        if step.read and step.read.needs_links and not (step.is_implied or step.read.as_of)
    ]
