"""Floating thresholds: for one key or for all, each from a time on."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from tidemill.errors import InputError, TidemillError, unknown
from tidemill.formats.parts import Part, kind_of, read_part
from tidemill.formats.reader import Unreadable
from tidemill.job.model import Job, Rule
from tidemill.job.schemas import Source
from tidemill.job.spec import SourceSpec
from tidemill.limits import MAX_GROUP_KEY_BYTES
from tidemill.protocol.state import State, prefix
from tidemill.stores import Cells
from tidemill.times import to_ms

EVERY_KEY = b""


def read(state: State, rule: Rule, keys: Collection[bytes]) -> Callable[[bytes, int], float | None]:
    """Return the function that gives the threshold of one of these keys at a time."""
    start = prefix(b"h", rule.name)
    rows = state.store.get(state.table, [start + key for key in {*keys, EVERY_KEY}])

    def at(key: bytes, time: int) -> float | None:
        for cells in rows.get(start + key, {}), rows.get(start + EVERY_KEY, {}):
            since = max((name for name in cells if int.from_bytes(name) <= time), default=None)
            if since and cells[since]:
                return float(cells[since])
        return rule.options.threshold

    return at


def write(state: State, name: str, records: Iterable[Mapping[str, Any]]) -> int:
    """Store all of the records or none, and return how many. A null threshold ends an earlier."""
    rule, schema = _rule(state.job, name), _schema(state.job, name)
    rows: dict[bytes, Cells] = defaultdict(dict)
    for raw in records:
        if "threshold" not in raw:
            raise InputError(unknown("field", "threshold", raw))
        for field in raw.keys() - schema.types.keys() if schema.types.keys() - raw.keys() else ():
            raise InputError(unknown("field", field, schema.types))
        record = schema.read(raw)
        values = [record[field] for field in rule.key.fields]
        key = EVERY_KEY if values.count(None) == len(values) else rule.key.encode(values)
        if key is None or len(key) > MAX_GROUP_KEY_BYTES:
            raise InputError(f"give all of ({', '.join(rule.key.fields)}), or none for every key")
        if math.isnan(record["threshold"] or 0):
            raise InputError("a threshold of NaN would silence the rule: leave it empty to end one")
        since = max(0, to_ms(record["time"] or 0)).to_bytes(8)
        value = b"" if record["threshold"] is None else b"%r" % record["threshold"]
        rows[prefix(b"h", name) + key][since] = value
    state.store.put(state.table, rows)
    return sum(map(len, rows.values()))


def load(state: State, name: str, path: str) -> int:
    def records(reader: Iterable[dict[str, Any] | Unreadable]) -> Iterable[dict[str, Any]]:
        for raw in reader:
            if isinstance(raw, Unreadable):
                raise raw.error
            yield raw

    with read_part(_schema(state.job, name), Part(name, path, kind_of(path))) as reader:
        return write(state, name, records(reader))


def _rule(job: Job, name: str) -> Rule:
    rules = {n: node for n, node in job.nodes.items() if isinstance(node, Rule)}
    if name not in rules:
        raise TidemillError(unknown("rule", name, rules))
    if "threshold" not in rules[name].values["when"].names:
        raise TidemillError(f"the rule {name} does not use `threshold` in its `when`")
    return rules[name]


def _schema(job: Job, name: str) -> Source:
    key = _rule(job, name).key
    fields = {field: kind.name for field, kind in zip(key.fields, key.types, strict=True)}
    fields |= {"time": "timestamp(ms)", "threshold": "float"}
    return Source(name, SourceSpec(fields=fields, key=["time"]))
