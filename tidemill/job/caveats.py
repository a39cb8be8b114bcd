"""Where a job asks for something that a replay cannot reproduce."""

from tidemill.job.model import Job


def caveats(job: Job) -> list[str]:
    found = []
    for step in (step for chain in job.chains.values() for step in chain.steps):
        if step.read and not step.read.follow:
            found.append(
                f"step {step.name!r} reads {step.read.source} as it is at the time: there is "
                "parity only while that stays the same, or with `follow: true`"
            )
        elif step.use == "hbase_get":
            found.append(
                f"step {step.name!r} reads another system's table: there is parity only while that "
                "stays the same"
            )
    return found
