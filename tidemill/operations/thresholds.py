"""Check floating thresholds from a file or a request, and store them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from tidemill.connectors.files.parts import Part, kind_of, read_part
from tidemill.connectors.files.reader import Unreadable
from tidemill.model.errors import InputError, TidemillError, unknown
from tidemill.model.job import Job, Rule
from tidemill.model.limits import MAX_GROUP_KEY_BYTES
from tidemill.model.schemas import SourceSchema
from tidemill.model.spec import SourceSpec
from tidemill.model.times import to_ms
from tidemill.state.layout import THRESHOLD
from tidemill.state.state import State
from tidemill.state.thresholds import ALL_KEYS
from tidemill.stores import Cells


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
        key = ALL_KEYS if values.count(None) == len(values) else rule.key.encode(values)
        if key is None or len(key) > MAX_GROUP_KEY_BYTES:
            raise InputError(f"give all of ({', '.join(rule.key.fields)}), or none for every key")
        if math.isnan(record["threshold"] or 0):
            raise InputError("a threshold of NaN would silence the rule: leave it empty to end one")
        since = max(0, to_ms(record["time"] or 0)).to_bytes(8)
        value = b"" if record["threshold"] is None else b"%r" % record["threshold"]
        rows[THRESHOLD.join(name, key)][since] = value
    state.put(rows)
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


def _schema(job: Job, name: str) -> SourceSchema:
    key = _rule(job, name).key
    fields = {field: kind.name for field, kind in zip(key.fields, key.types, strict=True)}
    fields |= {"time": "timestamp(ms)", "threshold": "float"}
    return SourceSchema(name, SourceSpec(fields=fields, key=["time"]))
