"""Try a job on the start of its snapshot, so that a slip shows before a long load and not after."""

import logging
from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from itertools import islice

from tidemill.connectors.files.parts import Part
from tidemill.connectors.files.reader import Unreadable
from tidemill.core.builder import Builder
from tidemill.core.context import Context
from tidemill.core.restarts import log_mark
from tidemill.model.change import keyed, version
from tidemill.model.errors import StepError
from tidemill.model.job import Chain
from tidemill.model.settings import Tuning
from tidemill.runtime.driver import Driver
from tidemill.runtime.tasks.reading import DatabasePart, read_part
from tidemill.state.layout import INDEX, MIRROR, PREFIX, STAMP
from tidemill.state.state import State
from tidemill.stores import Cells
from tidemill.stores.memory import MemoryStore

SAMPLED_ROWS, TRIED_ROOTS = 2000, 200
SAMPLE_STAMP = STAMP.join(0, version(0, (0, 0, 0)))

log = logging.getLogger("tidemill")


def try_sample(driver: Driver, parts: Sequence[Part | DatabasePart]) -> None:
    """Run the chains over the first rows of each source.

    A root that fails is refused if its failure cannot be for want of the other rows, and no stream
    can have changed it since. Otherwise the dump goes on, with a warning.
    """
    live, job = driver.state, driver.state.job
    if driver.tuning.error_budget:
        return
    context = Context(job, store := _Sample(), Tuning())
    has_streamed = any(any(log_mark(live, each).position) for each in job.upstreams.values())
    for name in (sources := {part.source for part in parts}):
        with closing(_rows(live, [part for part in parts if part.source == name])) as found:
            rows = dict(first := list(islice(found, SAMPLED_ROWS)))
        for _ in context.mirror.load(name, [rows], SAMPLE_STAMP):
            pass
        if len(first) < SAMPLED_ROWS:
            store.whole.add(context.mirror.prefixes[name])
            store.whole.update(index.prefix for index in context.mirror.indexes[name].values())
    floors = dict.fromkeys(job.sources, b"")
    with suppress(_CannotStart), closing(Builder(context)) as builder:
        for chain in (chain for chain in job.chains.values() if chain.sources <= sources):
            roots, failures = next(context.state.pages(MIRROR.join(chain.root.name)), {}), []
            for row in islice(roots, TRIED_ROOTS):
                store.has_missed = False
                if error := _failure(builder, chain, {row: roots[row]}, floors):
                    if not (store.has_missed or has_streamed):
                        raise error
                    failures.append(error)
            if len(failures) == min(len(roots), TRIED_ROOTS) > 0:
                log.warning("on a sample, perhaps for want of the other rows: %s", failures[0])


class _CannotStart(Exception):
    """An executor may need what only the cluster has."""


class _Sample(MemoryStore):
    """Notices a read whose answer the whole snapshot might change."""

    def __init__(self) -> None:
        super().__init__()
        self.whole: set[bytes] = set()
        self.has_missed = False

    def get(self, table: str, keys: Collection[bytes]) -> dict[bytes, Cells]:
        found = super().get(table, keys)
        for key in (key for key in keys if key[PREFIX] not in self.whole):
            self.has_missed |= key not in found or key.startswith(INDEX.start)
        return found


def _rows(state: State, parts: Iterable[Part | DatabasePart]) -> Generator[tuple[bytes, bytes]]:
    for part in parts:
        with read_part(state, part) as records:
            for raw in records:
                if isinstance(raw, Unreadable):
                    raise raw.error
                yield keyed(state.job.sources[part.source], raw | part.constants)


def _failure(
    builder: Builder, chain: Chain, rows: Mapping[bytes, Cells], floors: Mapping[str, bytes]
) -> StepError | None:
    failures: list[StepError] = []
    try:
        builder.compute(chain, rows, floors, failures.append)
    except StepError:
        raise _CannotStart from None
    return next(iter(failures), None)
