"""Follow live records. The request and the stories pass through the store, on any container."""

import os
import random
import threading
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import contextmanager

import msgspec

from tidemill.errors import StepError
from tidemill.protocol.mirror import PREFIX_BYTES
from tidemill.protocol.runner import Runner
from tidemill.protocol.state import State, View
from tidemill.times import now_ms
from tidemill.watch.story import Story, Teller

START, STOP = b"trace/", b"trace0"
CELL = b"story"
MAX_PER_BATCH = 20
LASTS_MS = 10_000
"""A request lapses, so a killed command leaves no trace running."""


class Request(msgspec.Struct, frozen=True):
    source: str | None
    key: bytes | None
    sample: float
    until: int = 0


_decode = msgspec.json.Decoder(Request).decode


def chosen(view: View, source: str, keys: Iterable[bytes]) -> list[bytes]:
    request = _decode(view.trace) if view.trace else None
    if not request or request.until < now_ms() or request.source not in (None, source):
        return []
    wanted = [k for k in keys if request.key in (None, k) and random.random() < request.sample]
    return wanted[:MAX_PER_BATCH]


def post(state: State, stories: Iterable[Story]) -> None:
    start = START + now_ms().to_bytes(8) + os.urandom(8)
    rows = {start + bytes([n]): {CELL: msgspec.json.encode(s)} for n, s in enumerate(stories)}
    state.store.put(state.table, rows)


@contextmanager
def tracing(
    state: State, view: View, runner: Runner, rows: Collection[bytes]
) -> Iterator[Callable[[StepError], None]]:
    """Tell the stories that are asked for among these mirror rows. Gives a way to add a failure."""
    if not (roots := chosen(view, runner.chain.root.name, (row[PREFIX_BYTES:] for row in rows))):
        yield lambda error: None
        return
    runner.watch = teller = Teller(runner.chain, roots)
    try:
        yield teller.failed
    finally:
        runner.watch = None
        post(state, teller.stories())


def follow(state: State, request: Request, stop: threading.Event) -> Generator[Story, None, None]:
    """One trace runs at a time."""
    _take(state)
    try:
        while True:
            lasting = msgspec.structs.replace(request, until=now_ms() + LASTS_MS)
            state.note("trace", msgspec.json.encode(lasting))
            yield from _take(state)
            if stop.wait(0.25):
                return
    finally:
        state.note("trace", b"")
        _take(state)


def _take(state: State) -> list[Story]:
    rows = {
        row: c for page in state.store.pages(state.table, START, STOP) for row, c in page.items()
    }
    state.store.delete(state.table, rows)
    return [msgspec.json.decode(cells[CELL], type=Story) for cells in rows.values()]
