"""Which lane takes a change. A lane is a queue in the buffer, which some of the threads serve."""

import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence

from tidemill.model.change import PARTIAL, Change
from tidemill.model.errors import TidemillError, unknown
from tidemill.model.job import Job
from tidemill.model.records import pack
from tidemill.model.settings import Tuning

HOT = -1
"""The lane of hot keys."""
WINDOW_S = 1
LEAST_HOT = 20
"""A key with fewer changes than this in a window is not hot, whatever its share."""


class Dispatcher:
    def __init__(self, job: Job, tuning: Tuning) -> None:
        self._job, self._tuning = job, tuning
        known = {"round_robin", "key", *(f for s in job.sources.values() for f in s.types)}
        if tuning.dispatch not in known:
            raise TidemillError(f"dispatch: {unknown('field', tuning.dispatch, known)}")
        # In round robin the threads share one lane, so that none waits while another is free.
        self.lanes = 1 if tuning.dispatch == "round_robin" else tuning.threads
        self.hot: frozenset[tuple[str, bytes]] = frozenset()
        self._seen: Counter[tuple[str, bytes]] = Counter()
        self._since = time.monotonic()

    def deal(self, changes: Sequence[Change]) -> dict[int, Sequence[Change]]:
        # So many at once make a large batch, which collapses its repeats anyway.
        is_few = len(changes) < self._tuning.page_rows
        if is_few:
            self._count(changes)
        if self.lanes == 1 and not (is_few and self.hot):
            return {0: changes} if changes else {}
        lanes: dict[int, list[Change]] = defaultdict(list)
        for change in changes:
            is_hot = is_few and (change.source, change.key) in self.hot
            lanes[HOT if is_hot else self._lane(change)].append(change)
        return dict(lanes)

    def _count(self, changes: Sequence[Change]) -> None:
        self._seen.update((change.source, change.key) for change in changes)
        if (now := time.monotonic()) >= self._since + WINDOW_S:
            least = max(LEAST_HOT, self._tuning.hot_share * self._seen.total())
            self.hot = frozenset(key for key, count in self._seen.items() if count > least)
            self._seen, self._since = Counter(), now

    def _lane(self, change: Change) -> int:
        if self.lanes == 1:
            return 0
        source, field, value = self._job.sources[change.source], self._tuning.dispatch, change.key
        if field in source.types and change.value and not change.value.startswith(PARTIAL):
            value = pack([source.unpack(change.value)[field]])
        # hash() is salted per process, and a run should be repeatable.
        return zlib.crc32(value) % self.lanes
