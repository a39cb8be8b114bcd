"""The two passes of verify: from roots to rows, and from rows back to roots."""

import random
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice

import msgspec

from tidemill.dump.task import Task
from tidemill.job.conf import Tuning
from tidemill.protocol.state import State
from tidemill.protocol.writer import Writer
from tidemill.stores import Cells
from tidemill.verify.compare import Check, Comparer, Difference

CELL = b"difference"
MAX_SHOWN_BYTES = 10_000


class Span(Task, frozen=True):
    check: Check
    subject: str
    start: bytes
    stop: bytes | None
    sample: int | None

    def _sampled(self, pages: Iterable[dict[bytes, Cells]]) -> Iterable[dict[bytes, Cells]]:
        if self.sample is None:
            return pages
        rows = [row for page in pages for row in page.items()]  # a sampled span is short
        return [dict(random.sample(rows, min(self.sample, len(rows))))]


class CheckRoots(Span, frozen=True):
    def run(self, writer: Writer, tuning: Tuning) -> Iterator[None]:
        with closing(Comparer(writer.state, self.check)) as comparer:
            view, chain = comparer.writer.state, writer.state.job.chains[self.subject]
            for page in self._sampled(
                view.store.pages(view.table, self.start, self.stop, tuning.page_rows)
            ):
                save(writer.state, self.check, comparer.roots(chain, page))
                writer.counts["roots"] += len(page)
                yield


class CheckRows(Span, frozen=True):
    def run(self, writer: Writer, tuning: Tuning) -> Iterator[None]:
        state = writer.state
        with closing(Comparer(state, self.check)) as comparer:
            for page in self._sampled(
                state.store.pages(self.subject, self.start, self.stop, tuning.page_rows)
            ):
                save(state, self.check, comparer.rows(state.job.tables[self.subject], page))
                writer.counts["rows"] += len(page)
                yield


def save(state: State, check: Check, found: Iterable[Difference]) -> None:
    rows = ((check.prefix + e.name, {CELL: msgspec.msgpack.encode(shortened(e))}) for e in found)
    while page := dict(islice(rows, 1000)):
        state.store.put(state.table, page)


def saved(state: State, check: Check) -> Iterator[list[Difference]]:
    for page in state.store.pages(state.table, check.prefix, check.prefix[:-1] + b"0"):
        yield [msgspec.msgpack.decode(cells[CELL], type=Difference) for cells in page.values()]


def forget(state: State, check: Check, found: Iterable[Difference]) -> None:
    state.store.delete(state.table, {check.prefix + each.name: [CELL] for each in found})


def shortened(difference: Difference) -> Difference:
    cells = {
        name: (ours and ours[:MAX_SHOWN_BYTES], theirs and theirs[:MAX_SHOWN_BYTES])
        for name, (ours, theirs) in difference.cells.items()
    }
    return msgspec.structs.replace(difference, cells=cells)
