"""Evaluate rules, and raise their alerts.

An alert goes to the outbox before its table, so a crash between the two loses none. One that a dump
finds in the past goes only to the table, unless a stream had yet to get there.
"""

import hashlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from tidemill.core.context import Context
from tidemill.core.events.absence import AbsenceOutput, due
from tidemill.core.events.results import Result, Results
from tidemill.core.events.windows import each_key, operands
from tidemill.core.lease import Lease
from tidemill.core.lookups import Lookups, Overfull
from tidemill.core.runner import Runner
from tidemill.core.writer import Writer
from tidemill.model.job import Absence, Formula, Rule
from tidemill.model.records import Record, pack
from tidemill.model.schemas import ALERT_ID, END
from tidemill.state import outbox, recent, thresholds
from tidemill.state.cells import newest
from tidemill.state.layout import MIRROR, OWED_ALERTS
from tidemill.state.rows import RowCodec
from tidemill.state.state import State
from tidemill.state.values import Alert
from tidemill.stores import Cells


class New(NamedTuple):
    """An alert that its table does not have yet."""

    alert: Alert
    row: bytes
    final: int
    """The watermark at which a stream would raise it."""
    quiet_until: int


def rule_results(
    context: Context, rule: Rule, shard: int, quiet: Mapping[int, int]
) -> tuple[dict[int, Result], list[int]]:
    """Fold over these ends, each with its `quiet_until`. Also returns later ends to fold again."""
    options, first, last, least_quiet = rule.options, min(quiet), max(quiet), min(quiet.values())
    stored = Results(context.state, rule, shard).between(
        first - rule.memory, last + rule.memory + 1
    )
    ends = sorted({*quiet, *(end for end in stored if first < end < last)})
    results = _hits(context, rule, shard, ends)
    hits: dict[bytes, list[int]] = defaultdict(list)
    alerted: dict[bytes, int] = {}
    news, after, codec = [], rule.periods.after, RowCodec(context.job.tables[rule.name])
    for end, result in sorted(({e: stored[e] for e in stored if e < first} | results).items()):
        for key, record in result.items():
            hits[key].append(end)
            recent = len(hits[key]) - bisect_right(hits[key], after(end, -(options.within or 1)))
            is_cool = key not in alerted or after(alerted[key], options.cooldown) <= end
            if end >= first and recent >= options.hits and is_cool:
                record[ALERT_ID] = alert_id(context, rule, key, end)
                if ALERT_ID not in stored.get(end, {}).get(key, {}):
                    named = dict(zip(rule.key.fields, rule.key.decode(key), strict=True))
                    alert = Alert(record[ALERT_ID], rule.name, named, end, record["values"])
                    row = codec.key(pack((*named.values(), end)))
                    news.append(New(alert, row, end + rule.lateness, quiet.get(end, least_quiet)))
            if ALERT_ID in record:
                alerted[key] = end
    context.counts["alerts"] += sum(ALERT_ID in r for f in results.values() for r in f.values())
    _post(context.state, options.send, news)
    return results, [end for end in stored if end > last]


def fire_absence(writer: Writer, rule: Absence, quiet: Mapping[bytes, int], until: int) -> None:
    """Look at these roots again, each with its `quiet_until`, and alert if their time is up."""
    context, state, root = writer.context, writer.state, rule.chain.root
    lease, table = Lease(context), state.job.tables[rule.name]
    start = writer.mirror.prefixes[root.name]
    rows, floors = state.get([start + key for key in quiet]), state.view().floors
    values = {row[MIRROR.key]: newest(cells, floors[root.name]) for row, cells in rows.items()}
    waits, lookups = AbsenceOutput(table, values), Lookups(context, rule.chain, floors)
    live = {key: root.unpack(value) for key, value in values.items() if value}
    try:
        Runner(rule.chain, context).run(live, lookups, {rule.name: waits.add})
    except Overfull:
        for half in list(quiet)[::2], list(quiet)[1::2]:
            fire_absence(writer, rule, {key: quiet[key] for key in half}, until)
        return
    found = {
        row: (key, record | {ALERT_ID: alert_id(context, rule, key, record[END])})
        for key, owned in waits.owned.items()
        for row, record in owned.items()
        if due(record[END]) <= until
    }
    alerts: dict[bytes, Cells] = {
        row: RowCodec(table).cells(each[1]) for row, each in found.items()
    }
    known = state.store.get(table.name, alerts)
    news = []
    for row, (key, record) in found.items():
        if row in known:
            continue
        named = _without(record, (ALERT_ID, END))
        alert = Alert(record[ALERT_ID], rule.name, named, record[END], {})
        news.append(New(alert, row, due(record[END]) + rule.lateness, quiet[key]))
    writer.counts["alerts"] += len(alerts)
    _post(state, rule.options.send, news)
    with lease.redo_if_lapsed(partial(writer.fanouts.add_roots, root.name, quiet)):
        writer.propagate(writer.write(table, alerts, lease.ticket))
    recent.note(state, table.name, {row: record[END] for row, (_, record) in found.items()})


def _post(state: State, receivers: Collection[str], news: list[New]) -> None:
    alerts = [each.alert for each in news if each.final > each.quiet_until]
    if receivers and len(alerts) < len(news) and (owed := state.noted(OWED_ALERTS)):
        # The stream will find these in the table, and so not post them. But it may have events
        # that the dump lacks, so they are held until it has had its say.
        alerts += (
            replace(each.alert, held_until=each.final, row=each.row)
            for each in news
            if owed[0] < each.final <= min(owed[1], each.quiet_until)
        )
    outbox.post(state, receivers, alerts)


def _hits(context: Context, rule: Rule, shard: int, ends: list[int]) -> dict[int, Result]:
    found, when = with_thresholds(context, rule, shard, ends), rule.values["when"]
    hits = {end: each_key(context, rule, end, keys, when.of) for end, keys in found.items()}
    return {
        end: {key: {"values": spelled(rule, found[end][key])} for key in keys if keys[key]}
        for end, keys in hits.items()
    }


def with_thresholds(
    context: Context, rule: Formula, shard: int, ends: list[int]
) -> dict[int, Result]:
    found = operands(context, rule, shard, ends)
    if isinstance(rule, Rule) and rule.has_threshold:
        at = thresholds.read(context.state, rule, {key for keys in found.values() for key in keys})
        for end, keys in found.items():
            for key, record in keys.items():
                record["threshold"] = at(key, end)
    return found


def spelled(node: Formula, operands: Record) -> Record:
    """Name the operands as the job file does."""
    texts = {alias: reference.text for alias, reference in node.references.items()}
    texts |= {"threshold": "threshold"}
    return {text: operands[alias] for alias, text in texts.items() if alias in operands}


def alert_id(context: Context, rule: Rule | Absence, key: bytes, end: int) -> str:
    parts = context.job.name, rule.name, rule.digest, key, end
    return hashlib.sha256(pack(parts)).hexdigest()[:32]


def _without(record: Record, fields: Collection[str]) -> dict[str, Any]:
    return {field: value for field, value in record.items() if field not in fields}
