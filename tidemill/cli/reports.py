"""A status, an explanation and a trace, as text for a terminal."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from tidemill.cli.terminal import counted, describe
from tidemill.model.times import time_text
from tidemill.operations.explain import Explanation
from tidemill.operations.plan import Plan
from tidemill.operations.status import Status
from tidemill.state.values import Entry, Trace, Values

VERDICTS = {
    "different": "the stored row is WRONG",
    "missing": "the row is MISSING from the table",
    "extra": "the table should NOT have this row",
    "failed": "a step FAILS on this row",
    "unchecked": "not checked",
}


def printable(line: str) -> str:
    """Data must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)


def status(found: Status) -> str:
    return "\n".join(map(printable, _status(found)))


def explanation(found: Explanation) -> str:
    return "\n".join(map(printable, _explanation(found)))


def trace(traced: Trace, is_timed: bool) -> str:
    return "\n".join(map(printable, _trace(traced, is_timed)))


def plan(found: Plan) -> str:
    return "\n".join(map(printable, _plan(found)))


def entry(found: Entry) -> str:
    result = found.error.partition("\n")[0] or (
        describe(Counter(found.counts)) if found.counts else ""
    )
    seconds = (
        f" in {(found.ended - found.started) / 1000:,.1f} s" if found.who and found.ended else ""
    )
    outcome = found.outcome or "running, or killed"
    command = f"{found.command} {found.detail}".rstrip()
    facts = f"{command}  {outcome}{seconds}  {found.who}" if found.who else command
    return printable(
        f"{time_text(found.started // 1000 * 1000)}  {found.version}  {facts}  {result}".rstrip()
    )


def _plan(found: Plan) -> Iterator[str]:
    yield f"{found.job}: version {found.version}, beside the running {found.running or 'one'}"
    for name, table in found.tables.items():
        unit = "alert" if table.is_rule else "row"
        rows = counted(table.rows, f"{'sampled ' * found.is_sample}{unit}(s)")
        added, removed = (
            ("would have been raised", "would not") if table.is_rule else ("added", "removed")
        )
        yield ""
        yield (
            f"{name}: {rows}; {table.added.count:,} {added}, {table.removed.count:,} {removed}, "
            f"{table.changed:,} changed"
        )
        yield from (f"  + {each.row}" for each in table.added.examples)
        yield from (f"  - {each.row}" for each in table.removed.examples)
        for column, changed in table.columns.items():
            yield f"  {column}: {counted(changed.count, f'{unit}(s)')}"
            for each in changed.examples:
                yield f"    {each.row}: {_json(each.before)} -> {_json(each.after)}"
    for name, reason in found.unplanned.items():
        yield from ("", f"{name}: not worked out, since {reason}")
    if found.failures.count:
        yield from ("", f"{counted(found.failures.count, 'record(s)')} would fail")
        yield from (f"  {each.after}" for each in found.failures.examples)
    if found.retired:
        yield from ("", f"kept until `tidemill purge`: {', '.join(found.retired)}")
    yield from ("", "`tidemill deploy` would:" if found.steps else "there is nothing to deploy")
    yield from (f"  {step}" for step in found.steps)


def _status(found: Status) -> Iterator[str]:
    yield f"{found.job} is {'NOT healthy' if found.problems else 'healthy'}"
    alive = sum(worker.state == "alive" for worker in found.workers)
    yield f"workers: {alive} alive"
    for each in found.workers:
        load = f", buffer {each.buffer:.0%}" if each.state == "alive" else ""
        hot = f", hot: {'; '.join(each.hot_keys)}" if each.hot_keys and load else ""
        yield f"  {each.id}  {each.state}, pid {each.pid} on {each.host}, {each.input}{load}{hot}"
    if found.partitions:
        yield f"lag: {_seconds(found.lag_s)}"
    for part in found.partitions:
        position = part.position or "nothing read"
        yield f"  {part.name or part.input}  {position}, lag {_seconds(part.lag_s)}"
    if found.indirect_lag_s is not None:
        yield f"indirect lag: {_seconds(found.indirect_lag_s)}"
    if rates := [f"{name} {s.rate:,.1f}/s" for name, s in found.sources.items() if s.rate]:
        yield f"rate: {', '.join(rates)}"
    if found.watermark is not None:
        yield f"watermark: {time_text(found.watermark)}, held by {found.held_by}"
    if found.stalls:
        yield f"slowest step: {found.slowest_step}, stuck for {found.stalls[0].seconds:,} s"
    elif name := found.slowest_step:
        step, total = found.steps[name], sum(each.seconds for each in found.steps.values())
        cost = f"{1e6 * step.seconds / max(1, step.calls):,.1f} µs a record"
        yield f"slowest step: {name}, {cost}, {step.seconds / (total or 1):.0%} of the steps' time"
    yield f"snapshot: {found.snapshot or 'none'}"
    if (dump := found.dump) and dump.refusal:
        yield f"refused, and changed nothing: a {dump.command}: {dump.refusal}"
    elif dump:
        done = f", {dump.done:.0%} of its tasks done" if dump.done is not None else ""
        how = "running" if dump.is_running else "unfinished"
        yield f"{how}: {dump.command}, in its {dump.stage} pass{done}"
    if ended := found.last_dump:
        figures = f"{ended.read:,} read, {ended.written:,} written"
        yield f"last {ended.command}: {time_text(ended.ended)}, {figures}"
    if last := found.verified:
        repaired = f", {last.repaired:,} repaired" * bool(last.repaired)
        figures = f"{last.checked:,} checked, {last.wrong:,} wrong{repaired}"
        yield f"last verify: {time_text(last.time)}, {figures}"
    else:
        yield "last verify: never"
    if audit := found.audit:
        yield f"audit: {audit.checked:,} checked, {audit.drift:,} differ, {audit.mended:,} mended"
    for version in found.versions[:1]:
        stale = "; earlier logic wrote some rows: run `tidemill rebuild`" * found.needs_rebuild
        yield f"version: {version.id}, since {time_text(version.since)}{stale}"
        if version.edits:
            yield f"edits that `tidemill edits` has the patch for: {', '.join(version.edits)}"
    for silence in found.silences:
        key = "".join(f" {field}={value}" for field, value in silence.key.items())
        yield f"silenced: {silence.rule}{key}, until {time_text(silence.until)}, by {silence.who}"
    yield f"dead letters: {found.dead_letters}"
    yield f"pending fan-outs: {found.fanouts}"
    for receiver, number in found.unsent_alerts.items():
        yield f"outbox of {receiver}: {counted(number, 'alert(s)')}"
    for receiver, outbox in found.receivers.items():
        facts = [counted(outbox.backlog, "row(s)"), f"lag {_seconds(outbox.lag_s)}"]
        facts += ["being filled"] if outbox.is_filling else []
        facts += [f"{outbox.rejected:,} rejected"] if outbox.rejected else []
        yield f"outbox of {receiver}: {', '.join(facts)}"
    yield f"tickets: {found.ticket_lead_s} s ahead of the clock"


def _explanation(found: Explanation) -> Iterator[str]:
    right = "the stored row is right" if found.stored else "there is no row, which is right"
    right = "it agrees with the mirrors, but may be wrong" if found.caveats else right
    yield f"{found.table} {found.key}: {VERDICTS.get(found.verdict, right)}"
    yield from (f"  {note}" for note in found.caveats + found.notes)
    if names := sorted(found.stored | found.expected):
        yield from ("", "cells")
    is_unknown = found.verdict in ("failed", "unchecked")
    for name in names:
        stored, expected = (_json(each.get(name)) for each in (found.stored, found.expected))
        is_same = stored == expected or (is_unknown and not found.expected)
        yield (
            f"  {name}: {stored}" if is_same else f"! {name}: stored {stored}, expected {expected}"
        )
    if found.rows:
        yield from ("", "source rows")
    for row in found.rows:
        yield f"  {row.source} {row.key}  ({row.version})"
        if row.record:
            yield f"    {_json(row.record)}"
    for traced in found.stories:
        if traced.steps or traced.error:
            yield from ("", *_trace(traced, is_timed=False))


def _trace(traced: Trace, is_timed: bool) -> Iterator[str]:
    yield f"steps for {traced.source} {traced.key}"
    shown: set[str] = set()
    for step in traced.steps:
        if all(step.inputs.values()):
            yield from _values({n: v for n, v in step.inputs.items() if n not in shown}, "  ")
            time = f"  {step.micros:,.1f} µs" if is_timed and step.micros is not None else ""
            yield f"  {step.step}: {step.use}({', '.join(step.inputs)}){time}"
            yield from _values(step.outputs, "    ")
            shown |= {*step.inputs, *step.outputs}
    if traced.error:
        yield f"  {traced.error}"
    elif not traced.steps:
        yield "  the source has no such row now, so its rows are removed"


def _values(values: Values, indent: str) -> Iterator[str]:
    for name, each in values.items():
        yield from (f"{indent}{name} = {text}" for text in [*map(_json, each)] or ["dropped"])


def _json(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def _seconds(lag_s: float | None) -> str:
    return "none known" if lag_s is None else f"{lag_s:,.1f} s"
