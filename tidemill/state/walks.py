"""The way from some rows that have changed to the roots that read them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from tidemill.model.job import Chain
from tidemill.model.times import time_key
from tidemill.model.wiring import Hop, Read, Way
from tidemill.state.keys import Keyspace
from tidemill.state.layout import FORMAT_1_LINK, KEY_INDEX, LINK, MIRROR, TIMED_ROOT
from tidemill.state.mirror import Mirror
from tidemill.state.state import State

KEYS_AT_ONCE = 10_000
TIMES_AT_ONCE = 200
FEW = 8
"""A set of this many costs less to go through than to leave for later."""


class Cause(NamedTuple):
    """A change: its key, and where it was read."""

    key: bytes
    place: str


class Detour(NamedTuple):
    """A set that a walk has left out, and the way on from its members."""

    set_key: bytes
    way: Way
    place: str
    since: bytes = b""


def link_prefix(chain: Chain, read: Read, space: Keyspace[bytes] = LINK) -> bytes:
    """Begins the key of the set of roots that have made this read with some value."""
    source = read.timeline or read.source
    return space.join((chain.name, source, str(read.children), *read.fields))


class Walk:
    """Yields roots, each with the place of a change that reaches it, and some more than once.

    Once a change has led to `limit` keys, its other sets go to `left_out`, for a fan-out.
    """

    def __init__(self, state: State, mirror: Mirror, limit: int) -> None:
        self._state, self._mirror, self._limit = state, mirror, limit
        self._reached: Counter[Cause] = Counter()
        self.left_out: list[Detour] = []

    def from_keys(self, keys: Mapping[bytes, Cause], way: Way) -> Iterator[tuple[bytes, str]]:
        if not way:
            yield from ((key, cause.place) for key, cause in keys.items())
        elif way[0].is_up:
            yield from self.from_keys(self._parents(way[0], keys), way[1:])
        else:
            start = KEY_INDEX.join((way[0].source, *way[0].fields))
            yield from self.from_sets(start, keys, way[1:])

    def from_sets(
        self, prefix: bytes, keys: Mapping[bytes, Cause], way: Way = ()
    ) -> Iterator[tuple[bytes, str]]:
        members = self._members({prefix + key: cause for key, cause in keys.items()}, way)
        while some := dict(islice(members, KEYS_AT_ONCE)):
            yield from self.from_keys(some, way)

    def from_times(
        self, prefix: bytes, keys: Mapping[bytes, Cause], times: Mapping[bytes, int]
    ) -> Iterator[tuple[bytes, str]]:
        """Yield the roots that have asked for these keys as of their time, or a later one."""
        ordered = sorted(keys, key=times.__getitem__)
        # One call has one lower edge, so it takes keys whose times lie close together.
        for at in range(0, len(ordered), TIMES_AT_ONCE):
            some = {prefix + key: key for key in ordered[at : at + TIMES_AT_ONCE]}
            lowest = time_key(times[ordered[at]])
            for row, members in read_sets(self._state, list(some), self._limit + 1, lowest):
                place, since = keys[some[row]].place, time_key(times[some[row]])
                if len(members) > self._limit:
                    self.left_out.append(Detour(row, (), place, since))
                else:
                    yield from ((each[TIMED_ROOT.root], place) for each in members if each > since)

    def _members(self, sets: Mapping[bytes, Cause], way: Way) -> Iterator[tuple[bytes, Cause]]:
        for key, members in read_sets(self._state, list(sets), self._limit + 1):
            cause, size = sets[key], len(members)
            if size > self._limit or (size > FEW and self._reached[cause] + size > self._limit):
                self.left_out.append(Detour(key, way, cause.place))
            else:
                self._reached[cause] += size
                yield from dict.fromkeys(members, cause).items()

    def _parents(self, hop: Hop, keys: Mapping[bytes, Cause]) -> dict[bytes, Cause]:
        # A stored fan-out may be of earlier logic. The dump for the new one builds all its roots.
        if not (index := self._mirror.indexes.get(hop.source, {}).get(hop.fields)):
            return {}
        rows = self._state.get([self._mirror.prefixes[hop.source] + key for key in keys])
        return {p: keys[row[MIRROR.key]] for row in rows for p in index.parents(rows[row])}


def read_sets(
    state: State, keys: list[bytes], limit: int, after: bytes = b""
) -> Iterator[tuple[bytes, list[bytes]]]:
    """The keys are all of one kind."""
    if not keys:
        return iter(())
    is_old = keys[0].startswith(FORMAT_1_LINK.start)
    return (state.store.members if is_old else state.store.entries)(state.sets, keys, limit, after)
