"""Each worker writes a row a second about itself, so one place shows the whole job."""

import os
import socket
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

import msgspec

from tidemill.errors import StoreError, TakenOver
from tidemill.protocol.state import State
from tidemill.times import UNITS, now_ms

START, STOP = b"pulse/", b"pulse0"
CELL = b"pulse"
DUMP = "dump"
"""The id of the pulse of the latest dump."""
LOST_MS = 15_000
FORGOTTEN_MS = UNITS["w"]
BEATS_PER_RATE = 5
BEATS_PER_SWEEP = 10


class Place(msgspec.Struct, frozen=True):
    """How far one partition has been written."""

    position: str
    time: int
    """All that arrived before this is in the tables. Zero if the messages have no times."""
    written: int


class Pulse(msgspec.Struct):
    id: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex[:8])
    host: str = msgspec.field(default_factory=socket.gethostname)
    pid: int = msgspec.field(default_factory=os.getpid)
    started: int = msgspec.field(default_factory=now_ms)
    seen: int = 0
    ended: str = ""
    """`finished`, `stopped`, or an error."""
    counts: dict[str, int] = {}
    rates: dict[str, float] = {}
    """For each second, over the last few."""
    buffer: float = 0
    hot_keys: list[str] = []
    input: str = ""
    sources: list[str] = []
    places: dict[str, Place] = {}
    version: str = ""
    """Empty if it cannot take a new one."""
    answers: dict[str, str] = {}
    """For a version that was proposed, why this worker cannot run it, or nothing if it can."""
    done: float | None = None
    """The part of a dump's pass."""

    @property
    def is_alive(self) -> bool:
        return not self.ended and self.seen > now_ms() - LOST_MS


def ending(error: BaseException) -> str:
    """A worker that another version has displaced has not failed."""
    return "stopped" if isinstance(error, TakenOver) else str(error) or type(error).__name__


def pulses(state: State) -> list[Pulse]:
    pages = state.store.pages(state.table, START, STOP)
    return [msgspec.json.decode(c[CELL], type=Pulse) for page in pages for c in page.values()]


def forget(state: State, found: Iterable[Pulse]) -> None:
    """Remove those that are not alive."""
    if rows := {START + each.id.encode(): [CELL] for each in found if not each.is_alive}:
        state.store.delete(state.table, rows)


class Heart:
    def __init__(self, state: State, pulse: Pulse) -> None:
        self.pulse, self._state = pulse, state
        self._earlier: deque[tuple[float, Mapping[str, int]]] = deque(maxlen=BEATS_PER_RATE)
        self._earlier.append((time.monotonic(), {}))
        self._stop, self._thread = threading.Event(), threading.Thread()

    def beat(self, counts: Mapping[str, int]) -> None:
        pulse, now, (then, before) = self.pulse, time.monotonic(), self._earlier[0]
        gains = {name: counts[name] - before.get(name, 0) for name in counts}
        pulse.rates = {name: gain / (now - then) for name, gain in gains.items() if gain > 0}
        pulse.counts, pulse.seen = dict(counts), now_ms()
        self._earlier.append((now, pulse.counts))
        row = START + pulse.id.encode()
        self._state.store.put(self._state.table, {row: {CELL: msgspec.json.encode(pulse)}})

    def start(self, read: Callable[[], Mapping[str, int]]) -> None:
        """Beat in the background. `read` returns the counts, and may fill the pulse in."""

        def repeat() -> None:
            beats = 0
            while not self._stop.wait(1):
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
        self.pulse.ended = how
        self._stop.set()
        self._thread.join()

    def _sweep(self) -> None:
        """This worker stands for those that read its input before."""
        ours = self.pulse
        others = (each for each in pulses(self._state) if each.id not in (ours.id, DUMP))
        old = now_ms() - FORGOTTEN_MS
        forget(
            self._state, (each for each in others if each.input == ours.input or each.seen < old)
        )
