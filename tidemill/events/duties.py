"""What a worker does by the clock, each in a thread of its own so that none holds up another."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, closing

from tidemill.events import expiry
from tidemill.events.clock import Clock, oldest_timer
from tidemill.events.intake import keeps
from tidemill.events.outbox import Sender
from tidemill.events.progress import Progress
from tidemill.job.conf import Tuning
from tidemill.job.model import Job
from tidemill.protocol.state import State
from tidemill.protocol.writer import Writer
from tidemill.run.peers import Peers, shard_of
from tidemill.schema import pack
from tidemill.stores import Store
from tidemill.stream.polls import Poller

TICK_S = 0.5

Duty = Callable[[Collection[int], int | None], Iterable[None]]
"""Takes the worker's shards, and at the end of an input the time up to which it was read."""


class Timekeeper:
    """The duties that change tables by the watermark."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._state = writer, writer.state
        self._clock, self._progress = Clock(writer), Progress(writer.state)

    def fire(self, shards: Collection[int], end: int | None) -> Iterator[None]:
        if (progress := self._reached(end)) is not None:
            yield from (self._clock.fire if end else self._clock.tick)(progress, shards)

    def expire(self, shards: Collection[int], end: int | None) -> Iterator[None]:
        writer, state, job = self._writer, self._state, self._state.job
        if 0 not in shards or not keeps(job) or (progress := self._reached(end)) is None:
            return
        horizons = pack(expiry.advance(state, min(progress, oldest_timer(state) or progress)))
        if horizons != (state.noted("expired") or pack({})):
            for source in expiry.expiring(job):
                start = writer.mirror.prefixes[source.name]
                yield from expiry.delete_events(writer, source, start, start + b"\xff")
            for table in job.tables.values():
                yield from expiry.delete_rows(writer, table)
            state.note("expired", horizons)
        yield from expiry.tidy(writer)

    def _reached(self, end: int | None) -> int | None:
        slowest = self._progress.slowest()
        return min(slowest.time, end or slowest.time) if slowest else end


class Duties:
    def __init__(
        self, job: Job, store: Store, tuning: Tuning, fail: Callable[[BaseException], None]
    ) -> None:
        self._job, self._fail, self._stack = job, fail, ExitStack()
        self._stop, self._threads = threading.Event(), list[threading.Thread]()
        self.counts: list[Counter[str]] = []

        def writer() -> Writer:
            made = self._stack.enter_context(closing(Writer(job, store, tuning)))
            self.counts.append(made.counts)
            return made

        duties = [_polling(Poller(writer(), s)) for s in job.inputs.values() if s.options.poll]
        if job.is_timed:
            duties += Timekeeper(writer()).fire, Timekeeper(writer()).expire
        for name in job.receivers:
            self.counts.append(Counter())
            sender = Sender(State(job, store), name, self.counts[-1])
            duties.append(_sending(self._stack.enter_context(closing(sender))))
        self._duties = [(duty, threading.Lock()) for duty in duties]
        if duties:
            self._peers = Peers(store, State(job, store).table, b"peers", job.shards)
            self._stack.callback(self._peers.leave)
            self._shards = self._peers.beat()
            for duty in (self._beat, threading.Lock()), *self._duties:
                self._threads.append(threading.Thread(target=self._repeat, args=duty, daemon=True))
                self._threads[-1].start()

    def finish(self, end: int) -> None:
        """Do all that is due if the input was read up to this time, whoever's shard it is."""
        for duty, lock in self._duties:
            with lock:
                for _ in duty(range(self._job.shards), end):
                    pass

    def close(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()
        self._stack.close()

    def _beat(self, shards: Collection[int], end: int | None) -> Iterable[None]:
        self._shards = self._peers.beat()
        return ()

    def _repeat(self, duty: Duty, lock: threading.Lock) -> None:
        try:
            while not self._stop.wait(TICK_S):
                with lock:
                    for _ in duty(self._shards, None):
                        if self._stop.is_set():
                            return
        except BaseException as error:
            self._fail(error)


def _polling(poller: Poller) -> Duty:
    def duty(shards: Collection[int], end: int | None) -> Iterable[None]:
        is_ours = shard_of(poller.source.name, poller.shards) in shards
        return poller.finish() if end else poller.tick() if is_ours else ()

    return duty


def _sending(sender: Sender) -> Duty:
    return lambda shards, end: sender.send(shards)
