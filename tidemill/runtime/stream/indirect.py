"""The builds that changes to looked-up rows cause, which wait behind the direct changes.

They are held in memory. That is safe because their changes count as unfinished until then, so the
input's position stays before them.
"""

import threading
import time
from collections.abc import Callable, Iterator

from tidemill.core.pending import Pending, merged
from tidemill.core.writer import Writer
from tidemill.runtime.stream.background import BackgroundJob
from tidemill.runtime.stream.buffer import Buffer, Chunk
from tidemill.state.batches import BatchMarker
from tidemill.state.state import State

LONGEST_REST_S = 1


class IndirectBuilds:
    """A thread that takes all that has gathered as one batch, and so builds each root once."""

    def __init__(
        self, state: State, writer: Writer, buffer: Buffer, after_batch: Callable[[], None]
    ) -> None:
        self._writer, self._buffer, self._after_batch = writer, buffer, after_batch
        self._gathered: list[tuple[Pending, list[Chunk]]] = []
        self._size, self._lock, self._page_began = 0, threading.Lock(), 0.0
        self._markers = [BatchMarker(state), BatchMarker(state)]
        """That of the batch which is gathering, and that of the one which is being built."""
        self.job = BackgroundJob(self._run, self._close, buffer.fail)

    @property
    def has_room(self) -> bool:
        return self._size < self._writer.context.tuning.page_rows

    def add(self, chunks: list[Chunk], pending: Pending) -> None:
        """Take these chunks over, to finish them once the pending work is done."""
        self._buffer.set_aside(chunks)
        with self._lock:
            if not self._gathered:
                self._markers[0].begin()
                self.job.wake()
            self._gathered.append((pending, chunks))
            self._size += pending.size

    def _run(self, end: int | None) -> Iterator[float]:
        with self._lock:
            if not self._gathered or self._buffer.error:
                return
            work, self._gathered, self._size = self._gathered, [], 0
            self._markers.reverse()
        started = self._page_began = time.monotonic()
        self._writer.propagate(merged(pending for pending, _ in work), self._give_way)
        self._markers[1].end()
        self._buffer.finish([chunk for _, chunks in work for chunk in chunks])
        self._after_batch()
        if not (end or self._buffer.is_awaited):
            # Resting as long as it worked leaves the store to the direct changes, and lets repeats
            # gather.
            time.sleep(min(time.monotonic() - started, LONGEST_REST_S))
        yield LONGEST_REST_S

    def _give_way(self) -> None:
        self._buffer.give_way(time.monotonic() - self._page_began)
        self._page_began = time.monotonic()

    def _close(self) -> None:
        for marker in self._markers:
            marker.close()
        self._writer.close()
