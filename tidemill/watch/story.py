"""What each step of a chain made of one root. `explain` and `trace` both tell it."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from tidemill.errors import StepError
from tidemill.job.model import Chain, Step
from tidemill.protocol.runner import Column

MAX_VALUES = 50
MAX_VALUE_BYTES = 8 << 10

Values = dict[str, list[Any]]
"""By name. A dropped record has no value there, and an exploded one has several."""


class Told(msgspec.Struct):
    step: str
    use: str
    inputs: Values
    outputs: Values
    micros: float | None = None
    """The mean for each record of the batch."""


class Story(msgspec.Struct):
    source: str
    key: str
    steps: list[Told]
    error: str = ""


class Teller:
    """Watches a runner."""

    def __init__(self, chain: Chain, roots: Collection[bytes]) -> None:
        self._chain, self._roots = chain, set(roots)
        self._steps: dict[bytes, dict[tuple[str, ...], Told]] = defaultdict(dict)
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
            self._steps[key][step.outputs] = Told(
                step.name, step.use, inputs, made, round(micros, 1)
            )

    def failed(self, error: StepError) -> None:
        self._errors[error.key] = str(error)

    def stories(self) -> list[Story]:
        root = self._chain.root
        return [
            Story(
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
