"""Helper processes, so that one worker can use every core.

They only ever take work that the caller would otherwise do itself. So nothing waits for one to
start, and a short run has none. ProcessPoolExecutor would not do: it cannot give a queued call
back, and it imports the main module again, which in a program that embeds a Worker runs that
program.
"""

import queue
import socket
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, Self, TypeVar

from tidemill.core.writer import Writer
from tidemill.model.errors import TidemillError
from tidemill.model.job import Job
from tidemill.model.settings import Tuning
from tidemill.runtime.work import Work
from tidemill.stores import Store

if TYPE_CHECKING:
    from tidemill.runtime.session import Session

DELAY_S = 0.1
T = TypeVar("T")
R = TypeVar("R")
Call = tuple[Work, Callable[["Session", Any], Any], Any]


class ProcessPool:
    def __init__(self, work: Work, logic: str, helpers: int) -> None:
        self._work, self._logic = work, logic
        self._calls: queue.SimpleQueue[tuple[Future[Any], Call] | None] = queue.SimpleQueue()
        self._closing, self._ready = threading.Event(), threading.Event()
        self._threads = [threading.Thread(target=self._serve, daemon=True) for _ in range(helpers)]
        for thread in self._threads:
            thread.start()

    @classmethod
    def of(cls, job: Job, store: Store, tuning: Tuning) -> Self | None:
        if (tuning.processes or 1) == 1:
            return None
        work = Work(str(job.path), store.location, dict(tuning), "", widening=job.widening)
        return cls(work, job.logic, (tuning.processes or 1) - 1)

    def map(
        self,
        work: Work,
        there: Callable[["Session", T], R],
        here: Callable[[T], R],
        items: Sequence[T],
        prefer_helper: bool = False,
    ) -> list[R]:
        """Return each item's result: from `there` in a helper, or from `here` if none took it.

        `there` must be picklable. With `prefer_helper`, a helper that has started gets them all.
        """
        futures = [Future[R]() for _ in items]
        for future, item in zip(futures[::-1], items[::-1], strict=True):
            self._calls.put((future, (work, there, item)))
        ours: dict[int, R] = {}
        try:
            for number, future in enumerate(futures):
                for done in (each for each in futures[number:] if each.done()):
                    done.result()  # a helper's failure stops this process's share too
                if not (prefer_helper and self._ready.is_set()) and future.cancel():
                    ours[number] = here(items[number])
            return [ours[n] if n in ours else future.result() for n, future in enumerate(futures)]
        finally:
            wait([future for future in futures if not future.cancel()])

    def spread(
        self,
        writer: Writer,
        call: Callable[[Writer, T], R],
        items: Sequence[T],
        prefer_helper: bool = False,
    ) -> list[R]:
        def here(item: T) -> tuple[R, Counter[str]]:
            return call(writer, item), Counter()

        answers = self.map(self._work, partial(_write, call), here, items, prefer_helper)
        for _, counts in answers:
            writer.counts.update(counts)
        return [result for result, _ in answers]

    def close(self) -> None:
        self._closing.set()
        for _ in self._threads:
            self._calls.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        if self._closing.wait(DELAY_S):
            return
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-m", "tidemill.runtime.helper", str(theirs.fileno())]
        # A session of its own keeps Ctrl-C from it. It ends when its stdin does.
        with theirs:
            helper = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], start_new_session=True
            )
        with helper:
            with Connection(ours.detach()) as line:
                if is_fit := self._greet(line):
                    self._ready.set()
                while each := self._calls.get():
                    if is_fit and each[0].set_running_or_notify_cancel():
                        _ask(line, *each)
            if is_fit:
                helper.wait()  # while it cleans the executors up

    def _greet(self, line: Connection) -> bool:
        """A helper loads the job from its files, and is no use if they have changed."""
        try:
            line.send((sys.path, self._work))
            while not line.poll(0.02):
                if self._closing.is_set():
                    return False
            return bool(line.recv() == self._logic)
        except (EOFError, OSError):
            return False


def _ask(line: Connection, future: Future[Any], call: Call) -> None:
    try:
        line.send(call)
        error, result = line.recv()
    except (EOFError, OSError):
        error = TidemillError("a helper process has died; was it out of memory?")
    except Exception as other:  # as from pickle. The caller would wait for ever
        error = other
    if error:
        future.set_exception(error)
    else:
        future.set_result(result)


def _write(call: Callable[[Writer, T], R], session: "Session", item: T) -> tuple[R, Counter[str]]:
    session.writer.counts.clear()
    return call(session.writer, item), session.writer.counts
