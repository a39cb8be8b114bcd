"""Helper processes, so that one worker can use every core.

They only ever take work that the caller would otherwise do itself. So nothing waits for one to
start, and a short run has none.
"""

import queue
import socket
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, wait
from multiprocessing.connection import Connection
from typing import Any, Self

from tidemill.errors import TidemillError
from tidemill.job.conf import Tuning
from tidemill.job.model import Job
from tidemill.protocol.writer import Writer
from tidemill.run.work import Work
from tidemill.stores import Store

DELAY_S = 0.1
Call = tuple[Work, str, tuple[Any, ...]]


class Crew:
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
        work = Work(str(job.path), store.location, dict(tuning), "")
        return cls(work, job.logic, (tuning.processes or 1) - 1)

    def offer(self, work: Work, method: str, *arguments: Any) -> Future[Any]:
        """Queue a call to a helper's session. Cancel the future to take the call back."""
        self._calls.put((future := Future[Any](), (work, method, arguments)))
        return future

    def spread(
        self, writer: Writer, method: str, calls: Sequence[tuple[Any, ...]], aside: bool = False
    ) -> list[Any]:
        futures = [self.offer(self._work, "write", method, call) for call in calls]
        results = {}
        try:
            if not (aside and self._ready.is_set()):
                for number in reversed(range(len(calls))):
                    if futures[number].cancel():
                        results[number] = getattr(writer, method)(*calls[number])
            for number, future in enumerate(futures):
                if number not in results:
                    results[number], counts = future.result()
                    writer.counts.update(Counter(counts))
        finally:
            wait([future for future in futures if not future.cancel()])
        return [results[number] for number in range(len(calls))]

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
        command = [sys.executable, "-P", "-m", "tidemill.run.helper", str(theirs.fileno())]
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
    if error:
        future.set_exception(error)
    else:
        future.set_result(result)
