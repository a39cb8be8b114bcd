"""Changes that are absorbed and not yet built, and how to find the roots that they affect."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tidemill.core.context import Context
from tidemill.core.lookups import link_prefix
from tidemill.model.change import Change
from tidemill.model.job import Chain
from tidemill.state.fanouts import FanOuts
from tidemill.state.state import Garbage

Roots = dict[bytes, str]
"""By key, the place of a change that reached the root, for messages."""


@dataclass
class Pending:
    """Changes that are in the mirrors, and whose roots have yet to be built."""

    size: int = 0
    keys: dict[tuple[str, tuple[str, ...] | None], dict[bytes, str]] = field(default_factory=dict)
    """By source, the keys that changed. With the fields of an index, the parents that they name."""
    garbage: list[Garbage] = field(default_factory=list)
    """To prune last. Until the roots are built, a retry needs these cells to find them."""
    patches: dict[bytes, Change] = field(default_factory=dict)
    """The changes to some fields that found no row to take the others from."""


def merged(parts: Iterable[Pending]) -> Pending:
    whole = Pending()
    for part in parts:
        whole.size += part.size
        whole.garbage += part.garbage
        whole.patches |= part.patches
        for kind, keys in part.keys.items():
            whole.keys.setdefault(kind, {}).update(keys)
    return whole


def affected(
    context: Context, chain: Chain, pending: Pending, fanouts: FanOuts
) -> Iterator[tuple[bytes, str]]:
    """Yield each root of a chain that the changes reach. Very many are left to a fan-out."""
    # A large batch is behind anyway, and builds a root once for all that reach it.
    state, limit = context.state, max(context.tuning.fanout_rows, 2 * pending.size)
    linked: dict[bytes, str] = {}
    direct = [pending.keys.get((chain.root.name, None), {})]
    for read in chain.reads:
        keys = pending.keys.get((read.source, read.fields if read.children else None), {})
        if read.own:
            direct.append(keys)
        elif read.follow and keys:
            start = link_prefix(chain, read)
            linked |= {start + key: place for key, place in keys.items()}
    for link, roots in state.store.members(state.sets, linked, limit + 1) if linked else ():
        if len(roots) > limit:
            fanouts.add(link, chain.root.name, linked[link])
        else:
            yield from dict.fromkeys(roots, linked[link]).items()
    for keys in reversed(direct):
        yield from keys.items()
