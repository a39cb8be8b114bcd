"""Decide which keys alert. An alert goes to the outbox before its table, so none is lost."""

import hashlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from tidemill.events import outbox, recent, thresholds
from tidemill.events.frames import Frame, Frames
from tidemill.events.waits import Waits, due
from tidemill.events.windows import blaming, operands
from tidemill.job.model import Absence, Formula, Rule
from tidemill.job.variables import ALERT_ID, END
from tidemill.protocol.mirror import PREFIX_BYTES, newest
from tidemill.protocol.reads import PageReader
from tidemill.protocol.rows import Rows
from tidemill.protocol.runner import Runner
from tidemill.protocol.writer import Writer
from tidemill.schema import Record, pack
from tidemill.stores import Cells


def rule_frames(
    writer: Writer, rule: Rule, shard: int, quiet: Mapping[int, int]
) -> tuple[dict[int, Frame], list[int]]:
    """Fold over these ends, each with its `quiet_until`. Also returns later ends to fold again."""
    options, first, last = rule.options, min(quiet), max(quiet)
    stored = Frames(writer, rule, shard).between(first - rule.memory, last + rule.memory + 1)
    ends = sorted({*quiet, *(end for end in stored if first < end < last)})
    frames = _hits(writer, rule, shard, ends)
    hits: dict[bytes, list[int]] = defaultdict(list)
    alerted: dict[bytes, int] = {}
    news = []
    for end, frame in sorted(({e: stored[e] for e in stored if e < first} | frames).items()):
        for key, record in frame.items():
            hits[key].append(end)
            recent = len(hits[key]) - bisect_right(hits[key], end - (options.within or 1))
            is_cool = key not in alerted or alerted[key] + options.cooldown <= end
            if end >= first and recent >= options.hits and is_cool:
                record[ALERT_ID] = alert_id(writer, rule, key, end)
                earlier = stored.get(end, {}).get(key, {})
                if ALERT_ID not in earlier and end > quiet.get(end, min(quiet.values())):
                    named = dict(zip(rule.key.fields, rule.key.decode(key), strict=True))
                    news.append(
                        outbox.Alert(record[ALERT_ID], rule.name, named, end, record["values"])
                    )
            if ALERT_ID in record:
                alerted[key] = end
    writer.counts["alerts"] += sum(ALERT_ID in r for f in frames.values() for r in f.values())
    outbox.post(writer.state, options.send, news)
    return frames, [end for end in stored if end > last]


def fire_absence(writer: Writer, rule: Absence, quiet: Mapping[bytes, int], until: int) -> None:
    """Look at these roots again, each with its `quiet_until`, and alert if their time is up."""
    state, root, table = writer.state, rule.chain.root, writer.state.job.tables[rule.name]
    ticket, start = state.store.ticket(state.table), writer.mirror.prefixes[root.name]
    rows, floors = writer.read_roots([start + key for key in quiet]), state.view().floors
    values = {row[PREFIX_BYTES:]: newest(cells, floors[root.name]) for row, cells in rows.items()}
    waits, reader = (
        Waits(table, values),
        PageReader(state, writer.mirror, rule.chain, floors, None, writer.counts),
    )
    live = {key: root.unpack(value) for key, value in values.items() if value}
    Runner(rule.chain, writer.counts).run(live, reader, {rule.name: waits.add})
    found = {
        row: (key, record | {ALERT_ID: alert_id(writer, rule, key, record[END])})
        for key, owned in waits.owned.items()
        for row, record in owned.items()
        if due(record[END]) <= until
    }
    alerts: dict[bytes, Cells] = {row: Rows(table).cells(each[1]) for row, each in found.items()}
    known = state.store.get(table.name, alerts)
    news = [
        outbox.Alert(
            record[ALERT_ID], rule.name, _without(record, (ALERT_ID, END)), record[END], {}
        )
        for row, (key, record) in found.items()
        if row not in known and record[END] > quiet[key]
    ]
    writer.counts["alerts"] += len(alerts)
    outbox.post(state, rule.options.send, news)
    writer.write_rows(table, alerts, ticket)
    recent.note(state, table.name, {row: record[END] for row, (_, record) in found.items()})


def _hits(writer: Writer, rule: Rule, shard: int, ends: list[int]) -> dict[int, Frame]:
    found, when = with_thresholds(writer, rule, shard, ends), rule.values["when"]
    with blaming(rule):
        return {
            end: {
                key: {"values": spelled(rule, each)} for key, each in keys.items() if when.of(each)
            }
            for end, keys in found.items()
        }


def with_thresholds(writer: Writer, rule: Formula, shard: int, ends: list[int]) -> dict[int, Frame]:
    found = operands(writer, rule, shard, ends)
    if isinstance(rule, Rule) and "threshold" in rule.values["when"].names:
        at = thresholds.read(writer.state, rule, {key for keys in found.values() for key in keys})
        for end, keys in found.items():
            for key, record in keys.items():
                record["threshold"] = at(key, end)
    return found


def spelled(node: Formula, operands: Record) -> Record:
    """Name the operands as the job file does."""
    texts = {alias: reference.text for alias, reference in node.references.items()}
    texts |= {"threshold": "threshold"}
    return {text: operands[alias] for alias, text in texts.items() if alias in operands}


def alert_id(writer: Writer, rule: Rule | Absence, key: bytes, end: int) -> str:
    parts = writer.state.job.name, rule.name, rule.revision, key, end
    return hashlib.sha256(pack(parts)).hexdigest()[:32]


def _without(record: Record, fields: Collection[str]) -> dict[str, Any]:
    return {field: value for field, value in record.items() if field not in fields}
