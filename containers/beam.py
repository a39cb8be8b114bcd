"""Beam: a bounded pipeline for each pass of a dump, and an unbounded one for a stream."""

import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import apache_beam as beam
import requests
from apache_beam.io.restriction_trackers import OffsetRange, OffsetRestrictionTracker
from apache_beam.options.pipeline_options import PipelineOptions
from pydantic import Field

from tidemill.core.feed import Input
from tidemill.core.source import feed_class
from tidemill.model.settings import expand
from tidemill.model.spec import Options
from tidemill.runtime.container import Container
from tidemill.runtime.session import Session
from tidemill.runtime.work import Work

# DirectRunner would try a download first, and one of its fallbacks loses records.
LOCAL_RUNNER = "apache_beam.runners.portability.fn_api_runner.FnApiRunner"
# A runner checkpoints between turns, but the local one leaks a little with each.
TURN_S, LOCAL_TURN_S = 1, 30
# A runner deals elements out by hash, so it takes several to be sure that each worker has one.
TURNS_PER_WORKER = 8
ENDLESS = 1 << 62


class Beam(Container):
    class Params(Options):
        options: dict[str, Any] = Field({}, description="Beam's pipeline options.")

    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__(expand(params))
        self._options = {"runner": LOCAL_RUNNER, **self.params["options"]}
        self._cancelled = threading.Event()

    @property
    def is_remote(self) -> bool:
        return bool(self._options["runner"] != LOCAL_RUNNER)

    def run(self, work: Work, tasks: Sequence[str]) -> None:
        with beam.Pipeline(options=PipelineOptions([], **self._options)) as pipeline:
            pipeline | beam.Create(tasks) | "Perform" >> beam.ParDo(Perform(work))

    def stream(self, work: Work, input: Input) -> None:
        name = f"tidemill-{work.load_job().name}-{work.attempt[:8]}"
        options = {"max_bundle_size": 1, "job_name": name, **self._options, "streaming": True}
        is_shared = all(feed_class(each).is_shared for each in (input, *input.beside))
        workers = int(options.get("parallelism", 1)) if is_shared else 1
        turns = range(workers * TURNS_PER_WORKER if workers > 1 else 1)
        follow = Follow(work, input, TURN_S if self.is_remote else LOCAL_TURN_S)
        pipeline = beam.Pipeline(options=PipelineOptions([], **options))
        pipeline | beam.Create(turns) | "Follow" >> beam.ParDo(follow)
        result = pipeline.run()
        while not beam.runners.PipelineState.is_terminal(result.state):
            if self._cancelled.wait(1):
                if "flink_master" in options:
                    _cancel_on_flink(options["flink_master"], options["job_name"])
                result.cancel()
                return
        result.wait_until_finish()

    def cancel(self) -> None:
        """With checkpoints on, Flink keeps a finished source alive."""
        self._cancelled.set()


def _cancel_on_flink(master: str, name: str) -> None:
    """Beam's job server says that it has cancelled a job, but leaves it running."""
    jobs = f"{master if '://' in master else f'http://{master}'}/jobs"
    for job in requests.get(f"{jobs}/overview", timeout=60).json()["jobs"]:
        if job["name"] == name and job["end-time"] < 0:
            requests.patch(f"{jobs}/{job['jid']}?mode=cancel", timeout=60).raise_for_status()


def _open_session(work: Work) -> Session:
    if work.files:
        sys.stdout = sys.stderr  # a worker pool never reads its pipe, so `print` would block
    return Session(work)


class Perform(beam.DoFn):  # type: ignore[misc]
    def __init__(self, work: Work) -> None:
        self._work = work

    def setup(self) -> None:
        self._session = _open_session(self._work)

    def process(self, task: str) -> None:
        self._session.perform(task)

    def teardown(self) -> None:
        self._session.close()


class Batches(beam.RestrictionProvider):  # type: ignore[misc]
    """Numbers batches without end. The true position lives with the feed."""

    def initial_restriction(self, turn: int) -> Any:
        return OffsetRange(0, ENDLESS)

    def create_tracker(self, restriction: Any) -> Any:
        return Unbounded(restriction)

    def restriction_size(self, turn: int, restriction: Any) -> int:
        return 1


class Unbounded(OffsetRestrictionTracker):  # type: ignore[misc]
    def is_bounded(self) -> bool:
        return False

    def try_split(self, fraction_of_remainder: float) -> Any:
        """A reader can be paused for a checkpoint, but not shared."""
        return None if fraction_of_remainder else super().try_split(0)


TRACKER = beam.DoFn.RestrictionParam(Batches())


def _follow(work: Work, input: Input) -> Iterator[int]:
    with _open_session(work) as session:
        yield from session.follow(input)


# By attempt, and for the whole process: a runner may give the next turn to another DoFn instance.
_resting: dict[str, list[Iterator[int]]] = {}
_ended: set[str] = set()


class Follow(beam.DoFn):  # type: ignore[misc]
    """Reads, writes and commits in one stage: runners finalize a bundle before later stages run.

    Each element is a turn that comes round for ever, and any free reader may take it.
    """

    def __init__(self, work: Work, input: Input, turn_s: float) -> None:
        self._work = work
        self._input = input
        self._turn_s = turn_s

    @beam.DoFn.unbounded_per_element()  # type: ignore[untyped-decorator]
    def process(self, turn: int, tracker: Any = TRACKER) -> Iterator[int]:
        attempt, reader = self._work.attempt, None
        with suppress(IndexError):
            reader = _resting.setdefault(attempt, []).pop()
        if not reader and attempt in _ended:
            tracker.try_claim(ENDLESS)
            return
        reader = reader or _follow(self._work, self._input)
        number, pause = tracker.current_restriction().start, time.monotonic() + self._turn_s
        while tracker.try_claim(number):
            if (size := next(reader, None)) is None:
                _ended.add(attempt)
                tracker.try_claim(ENDLESS)
                return
            if size:
                yield size
            number += 1
            if time.monotonic() > pause:
                tracker.defer_remainder()
                break
        _resting[attempt].append(reader)
