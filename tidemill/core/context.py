"""What stays the same for as long as one thread writes."""

from collections import Counter
from typing import Final

from tidemill.core.activity import Activity
from tidemill.core.meter import Metered
from tidemill.model.errors import TidemillError
from tidemill.model.job import Job
from tidemill.model.settings import Tuning
from tidemill.state.cache import Cache
from tidemill.state.letters import DeadLetters
from tidemill.state.mirror import Mirror
from tidemill.state.state import State
from tidemill.state.values import Letter
from tidemill.stores import Store


class Context:
    """The job's state and the settings that the write path works with. Nothing reassigns them."""

    def __init__(
        self,
        job: Job,
        store: Store,
        tuning: Tuning,
        cache: Cache | None = None,
        quiet_until: int = 0,
    ) -> None:
        self.counts: Final[Counter[str]] = Counter()
        """The metrics, which `meter` describes. It counts every call to the store."""
        self.state: Final = State(job, Metered(store, self.counts), pinned=True)
        self.mirror: Final = Mirror(self.state)
        self.letters: Final = DeadLetters(self.state, tuning.error_budget)
        self.activity: Final = Activity()
        self.job: Final = job
        self.tuning: Final = tuning
        self.cache: Final = cache
        self.quiet_until: Final = quiet_until
        """In a dump, the time that it counts as now. Alerts due by then are stored, not sent."""

    def reject(self, letter: Letter, error: TidemillError) -> None:
        """Keep a bad record as a dead letter, or raise the error if the budget has no room."""
        self.letters.add(letter, error)
        self.counts["rejected"] += 1
