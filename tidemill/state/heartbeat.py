"""Each worker writes a heartbeat a second. It is the one sign of who is alive.

`status` reports from it, and workers divide shards and adopt each other's fan-outs by it.
"""

import hashlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from tidemill.model.errors import StoreError, TakenOver, described
from tidemill.model.times import UNITS, now_ms
from tidemill.state.layout import HEARTBEAT
from tidemill.state.state import State
from tidemill.state.values import Heartbeat

DUMP = "dump"
"""The id of the heartbeat of the latest dump."""
OWN_INPUT = "a Worker"
"""The input of a worker that a program feeds itself."""
TAKEOVER_MS = 6000
"""Peers take a silent worker's share this soon. If it is only slow, two do the same work."""
FORGOTTEN_MS = UNITS["w"]
BEATS_PER_RATE = 5
BEATS_PER_SWEEP = 10


def ending(error: BaseException) -> str:
    """A worker that another revision has displaced has not failed."""
    return "stopped" if isinstance(error, TakenOver) else described(error)


def heartbeats(state: State) -> list[Heartbeat]:
    return [each for _, each in state.load(HEARTBEAT)]


def peers(state: State) -> dict[str, Heartbeat]:
    """Return the workers that can be counted on for their share, by id."""
    alive = (each for each in heartbeats(state) if each.is_alive and each.id != DUMP)
    return {each.id: each for each in alive if each.seen > now_ms() - TAKEOVER_MS}


def fired_until(found: Iterable[Heartbeat]) -> int | None:
    """Return how far the stream has judged the rules, or None if no stream owes any alerts."""
    known = [each for each in found if each.fired_until]
    if alive := [each.fired_until for each in known if each.is_alive]:
        return min(alive)
    last = max(known, key=lambda each: each.seen, default=None)
    return last.fired_until if last and last.ended != "finished" else None


def share(state: State, worker: str, shards: int, input: str | None = None) -> set[int]:
    """Return a worker's shards, when all the live ones, or all that read an input, divide them."""

    def is_reading(peer: Heartbeat) -> bool:
        # A reader that is stuck still beats, but writes none of its places.
        written = max((place.written for place in peer.places.values()), default=peer.started)
        return peer.input == input and written > now_ms() - TAKEOVER_MS

    others = (id for id, peer in peers(state).items() if input is None or is_reading(peer))
    ids = sorted({worker, *others})
    return set(range(ids.index(worker), shards, len(ids)))


def forget(state: State, found: Iterable[Heartbeat]) -> None:
    """Remove those that no longer beat."""
    gone = (each for each in found if not each.is_beating)
    if rows := {HEARTBEAT.join(each.id): [HEARTBEAT.cell.name] for each in gone}:
        state.delete(rows)


def note_failed_start(
    state: State, upstreams: Mapping[str, str], error: BaseException, started: int
) -> None:
    """For a stream that ended before any worker could say so. `upstreams` is by input."""
    ours = [e for e in heartbeats(state) if e.input in upstreams and e.started >= started]
    if any(each.ended not in ("", "stopped", "finished") for each in ours):
        return
    for input, upstream in upstreams.items():
        id = hashlib.sha256(input.encode()).hexdigest()[:8]  # so that a crash loop leaves only one
        failed = Heartbeat(
            id, input=input, upstream=upstream, seen=now_ms(), ended=described(error)
        )
        state.save(HEARTBEAT, {HEARTBEAT.join(id): failed})


class Reporter:
    """Writes one heartbeat again and again, with the latest counts and their rates."""

    def __init__(self, state: State, heartbeat: Heartbeat) -> None:
        self.heartbeat, self._state = heartbeat, state
        self._earlier: deque[tuple[float, Mapping[str, int]]] = deque(maxlen=BEATS_PER_RATE)
        self._earlier.append((time.monotonic(), {}))
        self._stop, self._thread = threading.Event(), threading.Thread()

    def beat(self, counts: Mapping[str, int]) -> None:
        ours, now, (then, before) = self.heartbeat, time.monotonic(), self._earlier[0]
        gains = {name: counts[name] - before.get(name, 0) for name in counts}
        ours.rates = {name: gain / (now - then) for name, gain in gains.items() if gain > 0}
        ours.counts, ours.seen = dict(counts), now_ms()
        self._earlier.append((now, ours.counts))
        self._state.save(HEARTBEAT, {HEARTBEAT.join(ours.id): ours})

    def start(self, read: Callable[[], Mapping[str, int]]) -> None:
        """Beat in the background. `read` returns the counts, and may fill the heartbeat in."""

        def repeat() -> None:
            beats = 0
            while not (beats and self._stop.wait(1)):
                with suppress(StoreError):  # the work itself will meet it, and say so
                    self.beat(read())
                    if beats % BEATS_PER_SWEEP == 0:
                        self._sweep()
                beats += 1
            with suppress(StoreError):
                self._state.store.probe()
                self.beat(read())
                self._sweep()

        self._thread = threading.Thread(target=repeat, daemon=True)
        self._thread.start()

    def end(self, how: str) -> None:
        self.heartbeat.ended = how
        self._stop.set()
        self._thread.join()

    def _sweep(self) -> None:
        """This worker stands for those that read its input before."""
        ours = self.heartbeat
        others = (each for each in heartbeats(self._state) if each.id not in (ours.id, DUMP))
        old = now_ms() - FORGOTTEN_MS
        forget(
            self._state, (each for each in others if each.input == ours.input or each.seen < old)
        )
