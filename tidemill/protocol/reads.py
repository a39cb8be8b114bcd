"""What a page of roots reads from other sources, and the links that lead back to those roots."""

from collections import defaultdict
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

from tidemill.errors import InputError
from tidemill.job.model import Chain, Read
from tidemill.limits import MAX_KEY_BYTES
from tidemill.protocol.mirror import Mirror, children, newest
from tidemill.protocol.state import State, prefix
from tidemill.stores import Cells


def link_prefix(chain: Chain, read: Read) -> bytes:
    """Begins the key of the set of roots that have made this read with some value."""
    return prefix(b"l", chain.root.name, read.source, str(read.children), *read.fields)


class PageReader:
    """Gathers the reads of a round, and makes them in two store calls."""

    def __init__(
        self, state: State, mirror: Mirror, chain: Chain, floors: Mapping[str, bytes]
    ) -> None:
        self._state = state
        self._floors = floors
        self._plans = {}
        for read in chain.reads:
            source = state.job.sources[read.source]
            key, start = source.key, mirror.prefixes[read.source]
            if read.children:
                index = mirror.indexes[read.source][read.fields]
                key, start = index.key, index.prefix
            self._plans[read] = key.encode, start, link_prefix(chain, read), source
        self._links: dict[bytes, set[bytes]] = defaultdict(set)
        self._wanted: set[bytes] = set()
        self._rows: dict[bytes, Cells] = {}

    def ask(self, read: Read, root: bytes, wanted: Any) -> Any:
        if type(wanted) is list:
            return [self.ask(read, root, each) for each in wanted]
        encode, start, links, _ = self._plans[read]
        if wanted is None or (key := encode(wanted)) is None:
            return None
        if len(key) > MAX_KEY_BYTES:
            if read.children:
                raise InputError(f"children cannot be found by more than {MAX_KEY_BYTES} bytes")
            return None
        if not read.own:
            self._links[links + key].add(root)
        self._wanted.add(start + key)
        return start + key

    def fetch(self) -> None:
        # Link first: a change that this read misses is then sure to find the root.
        if self._links:
            self._state.store.add(self._state.sets, self._links)
        if self._wanted:
            self._rows = self._state.store.get(self._state.table, self._wanted)
        self._links, self._wanted = defaultdict(set), set()

    def answer(self, read: Read, token: Any) -> Any:
        """Each answer is unpacked afresh, so a step that alters it harms no other root."""
        if type(token) is list:
            return [self.answer(read, each) for each in token]
        (encode, start, _, source), cells = self._plans[read], self._rows.get(token)
        if read.children:
            records = [
                record
                for record in map(source.unpack, children(cells, self._floors[read.source]))
                if encode([record[field] for field in read.fields]) == token[len(start) :]
            ]
            return sorted(records, key=itemgetter(*source.key.fields))
        value = newest(cells, self._floors[read.source])
        return source.unpack(value) if value else None
