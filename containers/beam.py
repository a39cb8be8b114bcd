"""Beam: a bounded pipeline for each pass of a dump, and an unbounded one for a stream."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import apache_beam as beam
import msgspec
from apache_beam.io.restriction_trackers import OffsetRange, OffsetRestrictionTracker
from apache_beam.options.pipeline_options import PipelineOptions
from pydantic import Field

from tidemill.job.spec import Options
from tidemill.run.container import Container
from tidemill.run.work import Session, Work
from tidemill.stream.feed import Batch, Input

# DirectRunner would try a download first, and one of its fallbacks loses records.
LOCAL_RUNNER = "apache_beam.runners.portability.fn_api_runner.FnApiRunner"
# A runner checkpoints between bundles, but the local one leaks a little with each.
BUNDLE_S = 10
ENDLESS = 1 << 62


class Beam(Container):
    class Params(Options):
        options: dict[str, Any] = Field({}, description="Beam's pipeline options.")

    def run(self, work: Work, tasks: Sequence[str]) -> None:
        with self._pipeline() as pipeline:
            pipeline | beam.Create(tasks) | "Perform" >> beam.ParDo(Perform(work))

    def stream(self, work: Work, input: Input) -> None:
        with self._pipeline(streaming=True) as pipeline:
            pipeline | beam.Create([0]) | "Follow" >> beam.ParDo(Follow(work, input))

    def _pipeline(self, **fixed: Any) -> Any:
        options = {"runner": LOCAL_RUNNER, **self.params["options"], **fixed}
        return beam.Pipeline(options=PipelineOptions([], **options))


class Perform(beam.DoFn):  # type: ignore[misc]
    def __init__(self, work: Work) -> None:
        self._work = work

    def setup(self) -> None:
        self._session = Session(self._work)

    def process(self, task: str) -> None:
        self._session.perform(task)

    def teardown(self) -> None:
        self._session.close()


class Batches(beam.RestrictionProvider):  # type: ignore[misc]
    """Numbers a reader's batches without end. Its true position lives with the feed."""

    def initial_restriction(self, share: int) -> Any:
        return OffsetRange(0, ENDLESS)

    def create_tracker(self, restriction: Any) -> Any:
        return Unbounded(restriction)

    def restriction_size(self, share: int, restriction: Any) -> int:
        return 1


class Unbounded(OffsetRestrictionTracker):  # type: ignore[misc]
    def is_bounded(self) -> bool:
        return False

    def try_split(self, fraction_of_remainder: float) -> Any:
        """A reader can be paused for a checkpoint, but not shared."""
        return None if fraction_of_remainder else super().try_split(0)


TRACKER = beam.DoFn.RestrictionParam(Batches())


class Follow(beam.DoFn):  # type: ignore[misc]
    """Reads, writes and commits in one stage: runners finalize a bundle before later stages run."""

    def __init__(self, work: Work, input: Input) -> None:
        self._work = work
        self._input = input

    def setup(self) -> None:
        self._readers: dict[int, tuple[ExitStack, Session, Iterator[Batch]]] = {}

    @beam.DoFn.unbounded_per_element()  # type: ignore[untyped-decorator]
    def process(self, share: int, tracker: Any = TRACKER) -> Iterator[int]:
        stack, session, batches = (
            self._readers.pop(share) if share in self._readers else self._open(share)
        )
        number, pause = tracker.current_restriction().start, time.monotonic() + BUNDLE_S
        with stack:
            while tracker.try_claim(number):
                if (batch := next(batches, None)) is None:
                    tracker.try_claim(ENDLESS)
                    return
                if batch.changes:
                    session.writer.apply(batch.changes)
                    yield len(batch.changes)
                if batch.commit:
                    batch.commit()
                number += 1
                if time.monotonic() > pause:
                    tracker.defer_remainder()
                    break
            self._readers[share] = stack.pop_all(), session, batches

    def teardown(self) -> None:
        for stack, _, _ in self._readers.values():
            stack.close()

    def _open(self, share: int) -> tuple[ExitStack, Session, Iterator[Batch]]:
        with ExitStack() as stack:
            session = stack.enter_context(Session(self._work))
            input = msgspec.structs.replace(self._input, share=share)
            batches = stack.enter_context(session.read(input))
            return stack.pop_all(), session, batches
