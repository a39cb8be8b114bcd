"""The task of `plan`: build roots without writing, and count how the stored rows would change."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing

import msgspec

from tidemill.core.builder import Builder
from tidemill.core.context import Context
from tidemill.core.output import claimed_keys
from tidemill.core.writer import Writer
from tidemill.model.errors import InputError, StepError
from tidemill.model.job import Chain
from tidemill.model.schemas import Table
from tidemill.runtime.tasks.compare import differences
from tidemill.runtime.tasks.ranges import Range
from tidemill.state.heartbeat import peers
from tidemill.state.layout import CLAIM, MIRROR, PREFIX
from tidemill.state.mirror import Mirror
from tidemill.state.rows import RowCodec
from tidemill.state.state import State
from tidemill.state.values import Difference
from tidemill.stores import Cells, Store, open_store
from tidemill.stores.readonly import ReadOnly

MAX_EXAMPLES, SHOWN_CHARACTERS = 50, 200
MOST_IN_FLIGHT, FLIGHT_S = 200, 1
KINDS = {"missing": "added", "extra": "removed", "different": "changed"}


class Example(msgspec.Struct, frozen=True, omit_defaults=True):
    row: str
    before: str | None = None
    after: str | None = None


def tally(counts: Counter[str], difference: Difference) -> None:
    """Count it as `KIND:TABLE`, and each of its cells as `column:TABLE:NAME`, with examples."""
    kind, table = KINDS[difference.kind], difference.table
    if kind != "changed":
        count(counts, f"{kind}:{table}", difference.row)
        return
    counts[f"changed:{table}"] += 1
    for name, (after, before) in difference.cells.items():
        count(counts, f"column:{table}:{_text(name)}", difference.row, before, after)


def count(counts: Counter[str], name: str, *example: bytes | None) -> None:
    counts[name] += 1
    if counts[name] <= MAX_EXAMPLES:
        texts = [None if each is None else _text(each) for each in example]
        counts[f"example of {name}:{msgspec.json.encode(texts).decode()}"] = 1


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")[:SHOWN_CHARACTERS]


class Preview(Range, frozen=True, tag="Preview"):
    """For a chain whose rows each follow from one root, and from sources that are no tables."""

    most: int | None = None
    scratch: str = ""
    apart: list[str] = []  # noqa: RUF012
    """The sources that are to be read from the store `scratch`."""

    def run(self, writer: Writer) -> Iterator[None]:
        live, size = writer.state, self.most or writer.context.tuning.page_rows
        with ExitStack() as stack:
            store, floors = ReadOnly(live.store), live.floors()
            if self.apart:
                scratch = State(live.job, stack.enter_context(open_store(self.scratch)))
                store = _Merged(live, scratch.store, self.apart)
                floors |= {name: scratch.floors()[name] for name in self.apart}
            context = Context(live.job, store, writer.context.tuning)
            builder = stack.enter_context(closing(Builder(context)))
            roots = _Roots(builder, live.job.chains[self.source], floors, writer.counts)
            room = MOST_IN_FLIGHT if peers(live) else 0
            suspects = set[bytes]()
            for page in context.state.pages(self.start, self.stop, size):
                found = roots.compare(page, is_first=True)
                if len(suspects) + len(found) <= room:  # so few may only have a change on its way
                    suspects |= found.keys()
                else:
                    roots.tally(found)
                yield
                if self.most:
                    break
            if suspects:
                time.sleep(FLIGHT_S)
                roots.tally(roots.compare(builder.read_roots(self.source, suspects), False))


class _Roots:
    def __init__(
        self, builder: Builder, chain: Chain, floors: Mapping[str, bytes], counts: Counter[str]
    ) -> None:
        self._builder, self._chain, self._floors, self._counts = builder, chain, floors, counts
        self._state = builder.context.state

    def compare(self, page: Mapping[bytes, Cells], is_first: bool) -> dict[bytes, list[Difference]]:
        """Return the differences by root. A root that fails keeps its rows, and so has none."""
        found: dict[bytes, list[Difference]] = defaultdict(list)
        counts, failures = self._counts if is_first else Counter[str](), list[StepError]()
        outputs = self._builder.compute(self._chain, page, self._floors, failures.append)
        for table in map(self._state.job.tables.__getitem__, self._chain.tables):
            owners = self._owners(table, [row[MIRROR.key] for row in page])
            built, expected = set[bytes](), dict[bytes, Cells]()
            for output in (each for each in outputs if each.table is table):
                built |= output.owned.keys()
                for root, owned in output.owned.items():
                    expected |= owned
                    owners |= dict.fromkeys(owned, root)
            stored = self._state.store.get(table.name, owners)
            counts[f"rows:{table.name}"] += len(stored)
            rows = (row for row, root in owners.items() if root in built)
            for each in differences(table, expected, stored, rows):
                found[owners[each.row]].append(each)
        for error in failures:
            name = f"{error.source} {self._chain.root.key.describe(error.key)}"
            count(counts, "failed", name.encode(), None, str(error).encode())
        counts["roots"] += len(page)
        return found

    def tally(self, found: Mapping[bytes, list[Difference]]) -> None:
        for each in (each for of_root in found.values() for each in of_root):
            tally(self._counts, each)

    def _owners(self, table: Table, roots: Iterable[bytes]) -> dict[bytes, bytes]:
        """Return the rows that these roots may have now, each with its root."""
        if len(table.key.fields) > len(table.root.key.fields):
            claims = self._state.get([CLAIM.join(table.name, root) for root in roots])
            return {
                row: claim[CLAIM.root]
                for claim, cells in claims.items()
                for rows in map(claimed_keys, cells.values())
                for row in rows
            }
        codec, owners = RowCodec(table), {}
        for root in roots:
            try:
                owners[codec.key(root)] = root
            except InputError:
                continue  # no row can have such a key
        return owners


class _Merged(ReadOnly):
    """The live store, with the mirrors and indexes of some sources taken from another."""

    def __init__(self, live: State, scratch: Store, sources: Collection[str]) -> None:
        super().__init__(live.store)
        mirror, self._table, self._scratch = Mirror(live), live.table, scratch
        self._starts = {mirror.prefixes[name] for name in sources}
        self._starts |= {i.prefix for name in sources for i in mirror.indexes[name].values()}

    def get(self, table: str, keys: Collection[bytes]) -> dict[bytes, Cells]:
        apart = {key for key in keys if table == self._table and key[PREFIX] in self._starts}
        return super().get(table, set(keys) - apart) | self._scratch.get(table, apart)

    def scan(self, table: str, start: bytes, stop: bytes | None, limit: int) -> dict[bytes, Cells]:
        rows = super().scan(table, start, stop, limit)
        if table != self._table or start[PREFIX] not in self._starts:
            return rows
        # A root that only the live mirror has is there with no cells, and so loses its rows.
        rows = {row: {} for row in rows} | self._scratch.scan(table, start, stop, limit)
        return dict(sorted(rows.items())[:limit])
