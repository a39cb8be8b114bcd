"""The rows that the audit has found to differ from their databases, and has not mended."""

from collections.abc import Container, Iterable, Iterator

from tidemill.state.layout import DRIFT
from tidemill.state.state import State
from tidemill.state.values import Drift


def known(state: State) -> Iterator[Drift]:
    return (each for _, each in state.load(DRIFT) if each.source in state.job.captured)


def add(state: State, found: Iterable[Drift]) -> None:
    state.save(DRIFT, {DRIFT.join(each.source, each.key): each for each in found})


def remove(state: State, upstream: str, source: str, keys: Iterable[bytes]) -> None:
    rows = state.get([DRIFT.join(source, key) for key in keys])
    state.delete(
        {r: c for r, c in rows.items() if (e := DRIFT.cell.of(c)) and e.upstream == upstream}
    )


def forget(state: State, loaded: Container[tuple[str, str]], before: int) -> None:
    """A dump has read these again. Each is a source and an upstream."""
    rows = (
        r
        for r, each in state.load(DRIFT)
        if (each.source, each.upstream) in loaded and each.found < before
    )
    state.delete({row: [DRIFT.cell.name] for row in rows})
