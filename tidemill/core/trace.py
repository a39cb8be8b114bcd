"""What each step of a chain made of one root. `explain` and `trace` both show it."""

import os
import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec

from tidemill.core.runner import Column
from tidemill.model.errors import StepError
from tidemill.model.job import Chain, Step
from tidemill.model.times import now_ms
from tidemill.state.layout import MIRROR, TRACE
from tidemill.state.state import State, View
from tidemill.state.values import StepTrace, Trace, Values

MAX_PER_BATCH = 20
MAX_VALUES = 50
MAX_VALUE_BYTES = 8 << 10


class Tracer:
    """A `Watch` that keeps what each step took and gave, for some roots."""

    def __init__(self, chain: Chain, roots: Collection[bytes]) -> None:
        self._chain, self._roots = chain, set(roots)
        self._steps: dict[bytes, dict[tuple[str, ...], StepTrace]] = defaultdict(dict)
        self._values: dict[bytes, Values] = defaultdict(dict)
        self._errors: dict[bytes, str] = {}
        self._running: dict[bytes, list[Any]] = {}

    def __call__(self, step: Step | None, columns: Mapping[str, Column], micros: float) -> None:
        root = self._chain.root.name
        if not step:
            self._running = self._ours(columns[root])
            self._values |= {key: {root: record} for key, record in self._running.items()}
            return
        outputs = {name: self._ours(columns[name]) for name in step.outputs}
        for key in self._running:
            values = self._values[key]
            values |= {name: found.get(key, []) for name, found in outputs.items()}
            inputs, made = ({_shown(n): values[n] for n in s} for s in (step.inputs, step.outputs))
            self._steps[key][step.outputs] = StepTrace(
                step.name, step.use, inputs, made, round(micros, 1)
            )

    def failed(self, error: StepError) -> None:
        self._errors[error.key] = str(error)

    def traces(self) -> list[Trace]:
        root = self._chain.root
        return [
            Trace(
                root.name,
                root.key.describe(key),
                list(self._steps[key].values()),
                self._errors.get(key, ""),
            )
            for key in sorted(self._roots)
        ]

    def dropping(self, root: bytes, table: str) -> str | None:
        """Name the first step that left a root with nothing for a table."""
        values, wanted, found = self._values[root], set[str](), None
        for step in reversed(self._chain.steps):
            if step.table == table or wanted & set(step.outputs):
                needed = step.outputs if step.table == table else wanted & set(step.outputs)
                if all(values.get(name) for name in step.inputs):
                    if not all(values.get(name) for name in needed):
                        found = step.name
                    elif step.table == table and values[step.outputs[0]] == [None]:
                        found = found or _shown(step.inputs[0] if step.use == "put" else step.name)
                wanted |= set(step.inputs)
        return found

    def _ours(self, column: Column) -> dict[bytes, list[Any]]:
        found: dict[bytes, list[Any]] = defaultdict(list)
        for at, value in zip(*column, strict=True):
            if at[0] in self._roots and len(found[at[0]]) < MAX_VALUES:
                found[at[0]].append(plain(value))
        return found


def chosen(view: View, source: str, keys: Iterable[bytes]) -> list[bytes]:
    """Return those of the keys that a running `tidemill trace` asks for."""
    if (
        not (request := view.trace)
        or request.until < now_ms()
        or request.source not in (None, source)
    ):
        return []
    wanted = [k for k in keys if request.key in (None, k) and random.random() < request.sample]
    return wanted[:MAX_PER_BATCH]


def post(state: State, traces: Iterable[Trace]) -> None:
    start = TRACE.join(now_ms().to_bytes(8) + os.urandom(8))
    state.save(TRACE, {start + bytes([n]): each for n, each in enumerate(traces)})


@contextmanager
def tracing(
    state: State, view: View, chain: Chain, rows: Iterable[bytes]
) -> Iterator[Tracer | None]:
    """Give a tracer if any of these mirror rows is asked for, and post what it saw."""
    roots = chosen(view, chain.root.name, (row[MIRROR.key] for row in rows))
    tracer = Tracer(chain, roots) if roots else None
    try:
        yield tracer
    finally:
        if tracer:
            post(state, tracer.traces())


def plain(value: Any) -> Any:
    """Copy any value as JSON would hold it, since a later step may alter it."""
    try:
        text = msgspec.json.encode(value, enc_hook=repr)
    except (TypeError, ValueError, OverflowError, RecursionError):
        text = msgspec.json.encode(ascii(value))
    if len(text) > MAX_VALUE_BYTES:
        return text[:MAX_VALUE_BYTES].decode(errors="ignore") + "..."
    return msgspec.json.decode(text)


def _shown(name: str) -> str:
    return name.partition("\0")[0]
