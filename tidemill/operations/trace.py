"""Follow live records. The request and the traces pass through the store, on any container."""

import threading
from collections.abc import Generator

import msgspec

from tidemill.model.times import now_ms
from tidemill.state.layout import TRACE, TRACING
from tidemill.state.state import State
from tidemill.state.values import Trace, TraceRequest

LASTS_MS = 10_000
"""A request lapses, so a killed command leaves no trace running."""


def follow(
    state: State, request: TraceRequest, stop: threading.Event
) -> Generator[Trace, None, None]:
    """One trace runs at a time."""
    _take(state)
    try:
        while True:
            lasting = msgspec.structs.replace(request, until=now_ms() + LASTS_MS)
            state.note(TRACING, lasting)
            yield from _take(state)
            if stop.wait(0.25):
                return
    finally:
        state.note(TRACING, None)
        _take(state)


def _take(state: State) -> list[Trace]:
    found = dict(state.load(TRACE))
    state.delete({row: [TRACE.cell.name] for row in found})
    return list(found.values())
