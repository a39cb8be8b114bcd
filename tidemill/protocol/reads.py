"""What a page of roots reads from other sources, and the links that lead back to those roots."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from operator import itemgetter
from typing import Any

from tidemill.errors import InputError
from tidemill.job.model import Chain, Read
from tidemill.limits import MAX_KEY_BYTES
from tidemill.protocol.cache import Cache
from tidemill.protocol.mirror import PREFIX_BYTES, Mirror, children, newest
from tidemill.protocol.state import State, prefix
from tidemill.schema import Key, Record
from tidemill.stores import Cells


def link_prefix(chain: Chain, read: Read) -> bytes:
    """Begins the key of the set of roots that have made this read with some value."""
    return prefix(b"l", chain.root.name, read.source, str(read.children), *read.fields)


class PageReader:
    """Gathers the reads of a round, and makes them together. A read's token is its row's key."""

    def __init__(
        self,
        state: State,
        mirror: Mirror,
        chain: Chain,
        floors: Mapping[str, bytes],
        cache: Cache | None,
        counts: Counter[str],
    ) -> None:
        self._state, self._mirror, self._chain = state, mirror, chain
        self._floors, self._cache, self._counts = floors, cache, counts
        self._asked: dict[Read, dict[bytes, list[bytes]]] = defaultdict(lambda: defaultdict(list))
        """The roots that want each row."""
        self._values: dict[bytes, bytes] = {}
        self._rows: dict[bytes, Cells] = {}

    def ask(self, read: Read, roots: Iterable[bytes], wanted: Iterable[Any]) -> Iterator[Any]:
        (key, start), asked = self._place(read), self._asked[read]
        encode = key.encode
        for root, values in zip(roots, wanted, strict=True):
            if type(values) is list:
                yield list(self.ask(read, [root] * len(values), values))
            elif values is None or (packed := encode(values)) is None:
                yield None
            elif len(packed) <= MAX_KEY_BYTES:
                asked[row := start + packed].append(root)
                yield row
            elif read.children:
                raise InputError(f"children cannot be found by more than {MAX_KEY_BYTES} bytes")
            else:
                yield None

    def fetch(self) -> None:
        # Link first: a change that this read misses is then sure to find the root.
        links: dict[bytes, list[bytes]] = {}
        for read, asked in self._asked.items():
            if read.follow and not read.own:
                start = link_prefix(self._chain, read)
                links |= {start + row[PREFIX_BYTES:]: roots for row, roots in asked.items()}
        if links:
            self._state.store.add(self._state.sets, links)
        if any(self._asked.values()):
            self._read()
        self._asked.clear()

    def answer(self, read: Read, tokens: Iterable[Any]) -> list[Any]:
        """Each answer is unpacked afresh, so a step that alters it harms no other root."""
        if read.children:
            return self._children(read, tokens)
        unpack, values = self._state.job.sources[read.source].unpack, self._values
        return [
            self.answer(read, token)
            if type(token) is list
            else unpack(value)
            if (value := values.get(token))
            else None
            for token in tokens
        ]

    def _place(self, read: Read) -> tuple[Key, bytes]:
        if read.children:
            index = self._mirror.indexes[read.source][read.fields]
            return index.key, index.prefix
        return self._state.job.sources[read.source].key, self._mirror.prefixes[read.source]

    def _read(self) -> None:
        state, cache, self._values = self._state, self._cache, {}
        cached: dict[bytes, bytes] = {}
        direct: dict[bytes, bytes] = {}
        parents: set[bytes] = set()
        for read, asked in self._asked.items():
            floor, mode = self._floors[read.source], state.job.sources[read.source].options.cache
            if read.children:
                parents.update(asked)
            elif cache and mode == "whole" and not read.own:
                whole = cache.whole(state, self._mirror.prefixes[read.source], floor, asked)
                self._values |= {row: whole.get(row, b"") for row in asked}
            else:
                is_cached = cache and mode == "lru" and not read.own
                (cached if is_cached else direct).update(dict.fromkeys(asked, floor))
        others = [*direct, *parents]
        if cache and cached:
            values, self._rows, hits = cache.read(state, cached, others)
            self._values |= values
            self._counts.update({"cache hits": hits, "cache misses": len(cached) - hits})
        else:
            self._rows = state.store.get(state.table, others) if others else {}
        self._values |= {row: newest(self._rows.get(row), floor) for row, floor in direct.items()}

    def _children(self, read: Read, tokens: Iterable[Any]) -> list[Any]:
        source, floor = self._state.job.sources[read.source], self._floors[read.source]
        decode, unpack, rows = self._place(read)[0].decode, source.unpack, self._rows
        named, order = itemgetter(*read.fields), itemgetter(*source.key.fields)
        as_named = itemgetter(*range(len(read.fields)))

        def of(token: Any) -> list[Any]:
            if type(token) is list:
                return [of(each) for each in token]
            if not (values := children(rows.get(token), floor)):
                return []
            parent = as_named(decode(token[PREFIX_BYTES:]))
            records: list[Record] = [r for r in map(unpack, values) if named(r) == parent]
            records.sort(key=order)
            return records

        return list(map(of, tokens))
