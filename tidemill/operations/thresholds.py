"""Check floating thresholds from a file or a request, and store them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, zip_longest
from typing import Any

from tidemill.connectors.files.parts import Part, kind_of, read_part
from tidemill.connectors.files.reader import Unreadable
from tidemill.model.errors import InputError, TakenOver, TidemillError, unknown
from tidemill.model.job import Job, Rule
from tidemill.model.limits import MAX_GROUP_KEY_BYTES
from tidemill.model.records import Record
from tidemill.model.schemas import SourceSchema
from tidemill.model.spec import SourceSpec
from tidemill.model.times import now_ms, time_text, to_ms
from tidemill.state.layout import THRESHOLD
from tidemill.state.state import State
from tidemill.state.thresholds import ALL_KEYS
from tidemill.stores import Cells

NOTICE_MS = 5000
"""Long enough for a command to start, and store a threshold before its time has come."""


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


def listed(state: State, name: str, limit: int) -> list[dict[str, Any]]:
    """Return the first ones, as `write` takes them."""
    rule, start = _rule(state.job, name), THRESHOLD.join(name)

    def records() -> Iterator[dict[str, Any]]:
        for row, cells in (
            each for page in state.pages(start, size=limit) for each in page.items()
        ):
            values = rule.key.decode(key) if (key := row[THRESHOLD.key]) != ALL_KEYS else ()
            for since, value in sorted(cells.items()):
                found = {
                    "time": int.from_bytes(since),
                    "threshold": float(value) if value else None,
                }
                yield dict(zip_longest(rule.key.fields, values)) | found

    return list(islice(records(), limit))


def future_record(
    state: State, name: str, values: Sequence[str], time: int, value: float | None
) -> Record:
    """Return a record for `write` that changes no past window, and replaces no other threshold."""
    rule = _rule(state.job, name)
    if time < now_ms() - NOTICE_MS:
        raise InputError("that time has passed: for past windows, edit the rule's own `threshold`")
    time, key = max(time, now_ms() + NOTICE_MS), rule.key.require(values) if values else ALL_KEYS
    if time.to_bytes(8) in state.row(THRESHOLD.join(name, key)):
        raise TakenOver(f"this key has a threshold from {time_text(time)}: give a later time")
    return dict(zip_longest(rule.key.fields, values)) | {"time": time, "threshold": value}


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
    if not rules[name].has_threshold:
        raise TidemillError(f"the rule {name} does not use `threshold` in its `when`")
    return rules[name]


def _schema(job: Job, name: str) -> SourceSchema:
    key = _rule(job, name).key
    fields = {field: kind.name for field, kind in zip(key.fields, key.types, strict=True)}
    fields |= {"time": "timestamp(ms)", "threshold": "float"}
    return SourceSchema(name, SourceSpec(fields=fields, key=["time"]))
