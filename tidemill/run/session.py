"""What a description of work opens into, in the process that does it."""

import gc
import uuid
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, Self

import msgspec

from tidemill.dump.events import Expire, Fire, Redo, Replay
from tidemill.dump.load import Compare, Load
from tidemill.dump.ranges import Build, Count, Prune
from tidemill.errors import StoreError
from tidemill.job.conf import Tuning
from tidemill.job.model import Job
from tidemill.protocol.state import State
from tidemill.protocol.writer import Writer
from tidemill.run.board import Board, Stopped
from tidemill.run.work import Work
from tidemill.stores import open_store
from tidemill.stream.feed import Input
from tidemill.stream.reader import Reader
from tidemill.verify.tasks import CheckRoots, CheckRows

# A page's records all die with it, by their reference counts. Looking for cycles among them as
# often as Python likes would take a third of the time.
ALLOCATIONS_PER_COLLECTION = 200_000

_decode_task = msgspec.json.Decoder(
    Load | Compare | Count | Build | Prune | CheckRoots | CheckRows | Replay | Redo | Fire | Expire
).decode


class Session:
    """The job, the store and the executors, opened for one thread of a container."""

    def __init__(self, work: Work, job: Job | None = None) -> None:
        gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
        self.job = job or work.load_job()
        self.tuning = Tuning(**work.tuning)
        self._stack = ExitStack()
        self.store = self._stack.enter_context(open_store(work.store))
        self.writer = self._stack.enter_context(closing(Writer(self.job, self.store, self.tuning)))
        self._board = Board(State(self.job, self.store), work.attempt, work.run)
        self._run = work.run

    def perform(self, text: str, alive: Callable[[], object] = lambda: None) -> Counter[str]:
        """Do one task, calling `alive` between pages. It may be done twice, even at once."""
        task = _decode_task(text)
        (counts := self.writer.counts).clear()
        self.writer.quiet_until = self._run
        self.writer.is_in_pass = isinstance(task, Build | Replay)
        with self._reporting(task.name, lambda: counts), suppress(Stopped):
            self._board.beat(task.name, lambda: counts)
            for _ in task.run(self.writer, self.tuning):
                self._board.beat(task.name, lambda: counts)
                alive()
            self._board.finish(task.name, counts)
        return counts.copy()

    def write(self, method: str, arguments: tuple[Any, ...]) -> tuple[Any, Counter[str]]:
        """Do a piece of another writer's batch."""
        self.writer.counts.clear()
        return getattr(self.writer, method)(*arguments), self.writer.counts

    def follow(self, input: Input, processes: int = 1) -> Generator[int, None, None]:
        """Apply a stream until it ends or is stopped, yielding the size of each poll."""
        name, tuning = f"reader {uuid.uuid4().hex[:8]}", {"processes": processes}
        reader = Reader(State(self.job, self.store), self.tuning.model_copy(update=tuning), input)
        with self._reporting(name, reader.counts):
            with closing(reader.run()) as sizes, suppress(Stopped):
                for size in sizes:
                    self._board.beat(name, reader.counts)
                    yield size
            self._board.report(name, reader.counts(), ended=True)

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @contextmanager
    def _reporting(self, name: str, counts: Callable[[], Counter[str]]) -> Iterator[None]:
        """Engines bury a task's error in their logs, so the driver gets it from the board."""
        try:
            yield
        except Exception as error:
            with suppress(StoreError):
                self.store.probe()
                self._board.report(name, counts(), error)
            raise
