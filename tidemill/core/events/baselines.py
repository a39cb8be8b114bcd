"""What a key is compared with: its own recent windows, or all keys in the same window."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import dropwhile
from statistics import fmean

from tidemill.core.events.results import Result, Results
from tidemill.model.job import Formula, Reference
from tidemill.state.state import State


class Baselines:
    def __init__(
        self,
        state: State,
        node: Formula,
        ends: Sequence[int],
        results: Mapping[str, Mapping[int, Result]],
    ) -> None:
        """`results` has one shard's, by variable and end."""
        self._periods, self._results = node.periods, results
        self._across: dict[tuple[Reference, int], float | None] = {}
        self._windows: dict[tuple[Reference, int], list[Result]] = {}
        for each in (each for each in node.references.values() if each.is_across_keys):
            variable, shards = state.job.nodes[each.variable], range(state.job.shards)
            found = [Results(state, variable, shard).read(ends) for shard in shards]
            for end in ends:
                rows = (row for shard in found for row in shard.get(end, {}).values())
                self._across[each, end] = _statistic(each, (row.get(each.field) for row in rows))

    def of(self, reference: Reference, key: bytes, end: int) -> float | None:
        """A key's own leaves out this window, and those from before the key's first in the span."""
        if reference.is_across_keys:
            return self._across[reference, end]
        if (reference, end) not in self._windows:
            backs, results = (
                reference.backs(self._periods.length),
                self._results[reference.variable],
            )
            ends = (self._periods.shift(end, -back) for back in backs)
            self._windows[reference, end] = [results.get(each, {}) for each in ends]
        windows = dropwhile(lambda result: key not in result, self._windows[reference, end])
        field, absent = reference.field, reference.default
        return _statistic(reference, (w[key].get(field) if key in w else absent for w in windows))


def _statistic(reference: Reference, values: Iterable[float | str | None]) -> float | None:
    """The spread is a sample's standard deviation. Neither depends on the values' order."""
    known = [number for v in values if v is not None and math.isfinite(number := float(v))]
    if len(known) < (2 if reference.statistic == "spread" else 1):
        return None
    mean = math.fsum(each / len(known) for each in known) if _is_huge(known) else fmean(known)
    if reference.statistic == "mean":
        return mean
    return math.hypot(*sorted(each - mean for each in known)) / math.sqrt(len(known) - 1)


def _is_huge(numbers: Sequence[float]) -> bool:
    """Their sum may be more than a float can hold."""
    return math.isinf(max(map(abs, numbers)) * len(numbers))
