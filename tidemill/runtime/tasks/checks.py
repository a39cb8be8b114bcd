"""The two passes of verify: from roots to rows, and from rows back to roots."""

import random
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice

import msgspec

from tidemill.core.writer import Writer
from tidemill.model.times import now_ms
from tidemill.runtime.tasks.compare import Check, Comparer
from tidemill.runtime.tasks.task import Task
from tidemill.state.layout import SUSPECT
from tidemill.state.state import State
from tidemill.state.values import Difference
from tidemill.stores import Cells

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


class CheckRoots(Span, frozen=True, tag="CheckRoots"):
    def run(self, writer: Writer) -> Iterator[None]:
        with closing(Comparer(writer.state, self.check)) as comparer:
            view, chain = comparer.context.state, writer.state.job.chains[self.subject]
            for page in self._sampled(
                view.pages(self.start, self.stop, writer.context.tuning.page_rows)
            ):
                save(writer.state, self.check, comparer.roots(chain, page))
                writer.counts["roots"] += len(page)
                yield


class CheckRows(Span, frozen=True, tag="CheckRows"):
    def run(self, writer: Writer) -> Iterator[None]:
        state = writer.state
        with closing(Comparer(state, self.check)) as comparer:
            for page in self._sampled(
                state.store.pages(
                    self.subject, self.start, self.stop, writer.context.tuning.page_rows
                )
            ):
                save(state, self.check, comparer.rows(state.job.tables[self.subject], page))
                writer.counts["rows"] += len(page)
                yield


def save(state: State, check: Check, found: Iterable[Difference]) -> None:
    rows = ((SUSPECT.join(check.run, each.name), shortened(each)) for each in found)
    while page := dict(islice(rows, 1000)):
        state.save(SUSPECT, page)


def saved(state: State, check: Check) -> Iterator[list[Difference]]:
    for page in state.pages(SUSPECT.join(check.run, b"")):
        yield [SUSPECT.cell.decode(cells[SUSPECT.cell.name]) for cells in page.values()]


def forget(state: State, check: Check, found: Iterable[Difference]) -> None:
    state.delete({SUSPECT.join(check.run, each.name): [SUSPECT.cell.name] for each in found})


def shortened(difference: Difference) -> Difference:
    cells = {
        name: (ours and ours[:MAX_SHOWN_BYTES], theirs and theirs[:MAX_SHOWN_BYTES])
        for name, (ours, theirs) in difference.cells.items()
    }
    return msgspec.structs.replace(difference, cells=cells)


class Ping(Task, frozen=True, tag="Ping"):
    """For `doctor`: to have run at all is its finding."""

    sent_ms: int

    def run(self, writer: Writer) -> Iterator[None]:
        writer.counts["early_s"] = max(0, self.sent_ms - now_ms()) // 1000
        yield
