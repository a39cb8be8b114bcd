"""What a page of roots reads from other sources, and the links that lead back to those roots."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from tidemill.core.context import Context
from tidemill.core.past import PastReads
from tidemill.model.errors import InputError
from tidemill.model.job import Chain
from tidemill.model.limits import MAX_KEY_BYTES
from tidemill.model.records import Key, Record
from tidemill.model.wiring import Read
from tidemill.state.cells import children, newest
from tidemill.state.keys import Keyspace
from tidemill.state.layout import FORMAT_1_LINK, LINK, MIRROR
from tidemill.state.walks import link_prefix
from tidemill.stores import Cells

MAX_COPIED_BYTES = 64 << 20


class Overfull(Exception):
    """Each root gets its own copy of what it looks up, and these would not fit in memory."""

    def __init__(self, share: float) -> None:
        self.share = share
        """Roughly the part of the page's roots that would."""


class Links(NamedTuple):
    """How a build stores its links."""

    ticket: int
    as_format_1: bool


class Lookups:
    """Gathers the reads of a round, and makes them together. `ask` yields the row key of each."""

    def __init__(
        self,
        context: Context,
        chain: Chain,
        floors: Mapping[str, bytes],
        links: Links | None = None,
    ) -> None:
        """Links matter only to rows that are written."""
        self._links = links
        self._state, self._mirror, self._chain = context.state, context.mirror, chain
        self._floors, self._cache, self._counts = floors, context.cache, context.counts
        self._asked: dict[Read, dict[bytes, list[bytes]]] = defaultdict(lambda: defaultdict(list))
        """The roots that want each row."""
        self._values: dict[bytes, bytes] = {}
        self._rows: dict[bytes, Cells] = {}
        self._copied = 0
        self._past = PastReads(context, chain, links.ticket if links else 0)

    def ask(self, read: Read, roots: Iterable[bytes], wanted: Iterable[Any]) -> Iterator[Any]:
        """Note what each root wants, and yield what `answer` takes for it."""
        if read.as_of:
            yield from self._past.ask(read, roots, wanted)
            return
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
        """Read all that has been asked for."""
        if self._links:  # first, so that a change which this read misses is sure to find the root
            self._link(self._links)
        if any(self._asked.values()):
            self._read()
            self._check_size()
        self._asked.clear()
        self._past.fetch()

    def answer(self, read: Read, asked_rows: Iterable[Any]) -> Iterable[Any]:
        """Each answer is unpacked afresh, so a step that alters it harms no other root."""
        if read.as_of:
            return map(partial(self._past.answer, read), asked_rows)  # lazily, as one may fail
        if read.children:
            return self._children(read, asked_rows)
        unpack, values = self._state.job.sources[read.source].view.unpack, self._values
        return [
            self.answer(read, row)
            if type(row) is list
            else unpack(value)
            if (value := values.get(row))
            else None
            for row in asked_rows
        ]

    def _link(self, links: Links) -> None:
        def sets(space: Keyspace[bytes], reads: Iterable[Read]) -> dict[bytes, set[bytes]]:
            found = defaultdict(set)
            for read in reads:
                start = link_prefix(self._chain, read, space)
                for row, roots in self._asked[read].items():
                    found[start + row[MIRROR.key]].update(roots)
            return found

        store, table = self._state.store, self._state.sets
        if needed := sets(LINK, (read for read in self._asked if read.needs_links)):
            store.enter(table, needed, links.ticket)
        if links.as_format_1:
            store.add(
                table, sets(FORMAT_1_LINK, (r for r in self._asked if r.follow and not r.own))
            )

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
            self._rows = state.get(others) if others else {}
        self._values |= {row: newest(self._rows.get(row), floor) for row, floor in direct.items()}

    def _check_size(self) -> None:
        def size(row: bytes) -> int:
            return len(self._values.get(row, b"")) or sum(
                map(len, self._rows.get(row, {}).values())
            )

        shared = [
            (row, by) for each in self._asked.values() for row, by in each.items() if len(by) > 1
        ]
        self._copied += sum(size(row) * (len(roots) - 1) for row, roots in shared)
        if self._copied > MAX_COPIED_BYTES and any(len(set(roots)) > 1 for _, roots in shared):
            raise Overfull(min(0.5, MAX_COPIED_BYTES / self._copied))

    def _children(self, read: Read, asked_rows: Iterable[Any]) -> list[Any]:
        source, floor = self._state.job.sources[read.source].view, self._floors[read.source]
        fields = {source.options.stored_name(field): field for field in source.types}
        decode, unpack, rows = self._place(read)[0].decode, source.unpack, self._rows
        named, order = itemgetter(*map(fields.get, read.fields)), itemgetter(*source.key.fields)
        as_named = itemgetter(*range(len(read.fields)))

        def of(row: Any) -> list[Any]:
            if type(row) is list:
                return [of(each) for each in row]
            if not (values := children(rows.get(row), floor)):
                return []
            parent = as_named(decode(row[MIRROR.key]))
            records: list[Record] = [r for r in map(unpack, values) if named(r) == parent]
            records.sort(key=order)
            return records

        return list(map(of, asked_rows))
