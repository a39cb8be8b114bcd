"""A description of work that can be sent to another process, and what it opens into there."""

import atexit
import shutil
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, Self

import msgspec

from tidemill.dump.load import Compare, Load
from tidemill.dump.ranges import Build, Count, Prune
from tidemill.errors import StoreError
from tidemill.job import load_job
from tidemill.job.conf import Tuning
from tidemill.job.model import Job
from tidemill.protocol.writer import Writer
from tidemill.run.board import Board, Stopped
from tidemill.stores import open_store
from tidemill.stream.feed import Batch, Feed, Input, feed_class
from tidemill.verify.tasks import CheckRoots, CheckRows

_decode_task = msgspec.json.Decoder(
    Load | Compare | Count | Build | Prune | CheckRoots | CheckRows
).decode


class Work(msgspec.Struct, frozen=True):
    job: str
    store: str
    tuning: dict[str, Any]
    attempt: str
    run: int = 0
    files: tuple[tuple[str, bytes], ...] = ()
    """The job's files, the job file first, for machines that lack its folder."""

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def decode(cls, text: str) -> Self:
        return msgspec.json.decode(text, type=cls)

    def load_job(self) -> Job:
        return load_job(_unpacked(self.files) if self.files else self.job)


@cache
def _unpacked(files: tuple[tuple[str, bytes], ...]) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="tidemill-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name, content in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder / files[0][0]


class Session:
    """The job, the store and the executors, opened for one thread of a container."""

    def __init__(self, work: Work) -> None:
        self.job = work.load_job()
        self.tuning = Tuning(**work.tuning)
        self._stack = ExitStack()
        self.store = self._stack.enter_context(open_store(work.store))
        self.writer = self._stack.enter_context(closing(Writer(self.job, self.store, self.tuning)))
        self._board = Board(self.writer.state, work.attempt, work.run)

    def perform(self, text: str, alive: Callable[[], object] = lambda: None) -> Counter[str]:
        """Do one task, calling `alive` between pages. It may be done twice, even at once."""
        task = _decode_task(text)
        self.writer.counts = counts = Counter[str]()
        with self._reporting(task.name, lambda: counts), suppress(Stopped):
            self._board.beat(task.name, counts)
            for _ in task.run(self.writer, self.tuning):
                self._board.beat(task.name, counts)
                alive()
            self._board.finish(task.name, counts)
        return counts

    @contextmanager
    def read(
        self, input: Input, counts: Callable[[], Counter[str]] | None = None
    ) -> Iterator[Iterator[Batch]]:
        """Open a stream's batches, which end when it is stopped. Idle, they are empty.

        The caller writes and commits them inside the block. `counts` gives its figures, if it
        writes with something other than this session's writer.
        """

        def batches(feed: Feed) -> Iterator[Batch]:
            with suppress(Stopped):
                self._board.beat(name, figures())
                while batch := feed.poll(self.tuning.batch_records):
                    yield batch
                    self._board.beat(name, figures())

        def figures() -> Counter[str]:
            return skipped + (counts() if counts else self.writer.counts)

        name, skipped = f"reader {uuid.uuid4().hex[:8]}", Counter[str]()
        with self._reporting(name, figures):
            with closing(feed_class(input)(input, self.writer.state)) as feed:
                skipped = feed.counts
                yield batches(feed)
            self._board.report(name, figures(), ended=True)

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
