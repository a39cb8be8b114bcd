"""One stream that follows several inputs."""

import queue
import threading
from collections import Counter
from collections.abc import Generator
from concurrent.futures import wait
from contextlib import closing, suppress
from functools import partial

from msgspec.structs import replace

from tidemill.core.feed import Input
from tidemill.model.settings import Tuning
from tidemill.runtime.stream.reader import Reader
from tidemill.runtime.threads import in_background
from tidemill.state.state import State

REST_S = 0.1


class Readers:
    """A reader and its worker for each input, in a thread each, so that none waits for another.

    When one fails, the others finish their batches and stop.
    """

    def __init__(self, state: State, tuning: Tuning, input: Input) -> None:
        inputs = replace(input, beside=()), *input.beside
        self._readers = [Reader(state, tuning, each) for each in inputs]
        self._sizes: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._stop = threading.Event()

    def counts(self) -> Counter[str]:
        return sum((reader.counts() for reader in self._readers), Counter())

    def run(self) -> Generator[int, None, None]:
        outcomes = [in_background(partial(self._pump, reader)) for reader in self._readers]
        try:
            while not (self._stop.is_set() or all(each.done() for each in outcomes)):
                size = 0
                with suppress(queue.Empty):
                    size = self._sizes.get(timeout=REST_S)
                yield size
        finally:
            self._stop.set()
            wait(outcomes)
        for each in outcomes:
            each.result()

    def _pump(self, reader: Reader) -> None:
        try:
            with closing(reader.run()) as sizes:
                for size in sizes:
                    if self._stop.is_set():
                        return
                    if size:
                        self._sizes.put(size)
        except BaseException:
            self._stop.set()
            raise
