"""Changes that are absorbed and not yet built, and how to find the roots that they affect."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tidemill.core.context import Context
from tidemill.model.change import Change
from tidemill.model.job import Chain, Job
from tidemill.model.wiring import Read
from tidemill.state.fanouts import FanOuts
from tidemill.state.layout import FORMAT_1_LINK, INDEX, MIRROR, PREFIX
from tidemill.state.state import Garbage
from tidemill.state.values import Release
from tidemill.state.walks import Cause, Walk, link_prefix

Roots = dict[bytes, str]
"""By key, the place of a change that reached the root, for messages."""
Keyed = tuple[str, tuple[str, ...] | None]
"""What some keys are of: a source or a timeline, or with these fields an index."""


@dataclass
class Pending:
    """Changes that are in the mirrors, and whose roots have yet to be built."""

    size: int = 0
    keys: dict[Keyed, dict[bytes, str]] = field(default_factory=dict)
    """By source, the keys that changed. With the fields of an index, the parents that they name."""
    garbage: list[Garbage] = field(default_factory=list)
    """To prune last. Until the roots are built, a retry needs these cells to find them."""
    patches: dict[bytes, Change] = field(default_factory=dict)
    """The changes to some fields that found no row to take the others from."""
    reach: Literal["all", "direct", "indirect"] = "all"
    """A direct root has the key that changed, or is the parent of a child that did."""
    times: dict[Keyed, dict[bytes, int]] = field(default_factory=dict)
    """For the `keys` of a history or a timeline: the first time as of which each has changed."""
    unfolded: dict[str, set[bytes]] = field(default_factory=dict)
    """By fold, the keys that have new marks."""


class Halves(NamedTuple):
    direct: Pending
    indirect: Pending


def split(pending: Pending, job: Job) -> Halves | None:
    """Return None if the changes have only direct roots."""
    reads = (read for chain in job.chains.values() for read in chain.reads)
    kinds = {_kind(read) for read in reads if read.follow and read.way != ()}
    if not (keys := {kind: pending.keys[kind] for kind in kinds if pending.keys.get(kind)}):
        return None
    sources = {source for source, _ in keys}
    prefixes = {MIRROR.join(source) for source in sources}
    prefixes |= {INDEX.join((name, *fields)) for name, fields in job.indexes if name in sources}
    now = [{r: c for r, c in each.items() if r[PREFIX] not in prefixes} for each in pending.garbage]
    later = [{r: c for r, c in each.items() if r[PREFIX] in prefixes} for each in pending.garbage]
    return Halves(
        Pending(pending.size, pending.keys, now, reach="direct"),
        Pending(sum(map(len, keys.values())), keys, later, reach="indirect", times=pending.times),
    )


def merged(parts: Iterable[Pending]) -> Pending:
    """The parts have one reach."""
    whole = Pending()
    for part in parts:
        whole.size, whole.reach = whole.size + part.size, part.reach
        whole.garbage += part.garbage
        whole.patches |= part.patches
        for kind, keys in part.keys.items():
            whole.keys.setdefault(kind, {}).update(keys)
        for kind, times in part.times.items():
            ours = whole.times.setdefault(kind, {})
            ours |= {key: min(time, ours.get(key, time)) for key, time in times.items()}
        for name, marked in part.unfolded.items():
            whole.unfolded.setdefault(name, set()).update(marked)
    return whole


def affected(
    context: Context, chain: Chain, pending: Pending, fanouts: FanOuts, release: Release
) -> Iterator[tuple[bytes, str]]:
    """Yield each root of a chain that the changes reach. Very many are left to a fan-out."""
    # A large batch is behind anyway, and builds a root once for all that reach it.
    walk = Walk(context.state, context.mirror, max(context.tuning.fanout_rows, 2 * pending.size))
    direct = [pending.keys.get((chain.root.name, None), {})]
    for read in (read for read in chain.reads if read.follow):
        keys = pending.keys.get(_kind(read), {})
        if read.way == ():
            direct.append(keys)
        if read.way == () or pending.reach == "direct":
            continue
        causes = {key: Cause(key, place) for key, place in keys.items()}
        if read.as_of:
            times = pending.times.get(_kind(read), {})
            yield from walk.from_times(link_prefix(chain, read), causes, times)
            continue
        if read.way:
            yield from walk.from_keys(causes, read.way)
        else:
            yield from walk.from_sets(link_prefix(chain, read), causes)
        if release.has_format_1_links:
            yield from walk.from_sets(link_prefix(chain, read, FORMAT_1_LINK), causes)
    fanouts.add(chain.name, walk.left_out)
    for keys in reversed(direct) if pending.reach != "indirect" else ():
        yield from keys.items()


def _kind(read: Read) -> Keyed:
    """Return the entry of `Pending.keys` that has the keys which a read may have asked for."""
    return read.timeline or read.source, read.fields if read.children else None
