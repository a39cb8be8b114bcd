"""Which step a thread is in, for a watchdog in another thread to see."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tidemill.model.job import Chain, Step


class Call(NamedTuple):
    chain: Chain
    step: Step
    lineages: Sequence[tuple[Any, ...]] = ()
    """Empty if the step is not going record by record."""
    results: Sequence[Any] = ()
    """Grows as the step goes on, so watching costs the step nothing."""

    def record(self) -> str:
        """Name the root that the step is on."""
        root, waiting = self.chain.root, self.lineages[len(self.results) :]
        return f"{root.name} {root.key.describe(waiting[0][0])}" if waiting else ""


class Activity:
    call: Call | None = None
