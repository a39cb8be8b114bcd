"""A status as Prometheus's text, and as OpenTSDB's points."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from prometheus_client.core import Metric

from tidemill.core.meter import labelled
from tidemill.operations.status import Status
from tidemill.state.values import Heartbeat

# Each is a worker's own, so that it starts from zero only under a new label.
COUNTERS = {
    "from": ("changes", "source", "Changes and events that were applied."),
    "read": ("dumped_records", "source", "Records that a dump read."),
    "written": ("rows_written", "", "Rows that were written."),
    "step calls": ("step_calls", "step", "Records that a step took."),
    "step micros": ("step_seconds", "step", "Time in a step, with its share of store reads."),
    "step errors": ("step_errors", "step", "Failures of a step."),
    "store calls": ("store_calls", "call", "Calls to the store; each takes a batch."),
    "store micros": ("store_seconds", "call", "Time in calls to the store."),
    "cache hits": ("cache_hits", "", "Lookups that the cache answered."),
    "cache misses": ("cache_misses", "", "Lookups that it did not."),
    "rejected": ("rejected", "", "Records that became dead letters."),
    "late": ("late_events", "", "Events that came after their lateness."),
    "alerts": ("alerts", "", "Alerts that were raised."),
    "sent": ("alerts_sent", "", "Alerts that a receiver took."),
    "silenced": ("alerts_silenced", "", "Alerts that a silence kept from a receiver."),
    "rows sent": ("rows_sent", "", "Rows and deletes that a receiver took."),
    "unchanged": ("unchanged_rows", "", "Changes that altered no declared field."),
    "sends failed": ("sends_failed", "", "Sends that a receiver refused."),
    "audited": ("audited_rows", "", "Rows that the audit compared with their database."),
    "drifted": ("drifted_rows", "", "Times that it found one to differ."),
    "mended": ("mended_rows", "", "Rows that it mended."),
    "own": ("executor", "name", "What executors add with `tidemill.count`."),
}


def metrics(status: Status, heartbeats: list[Heartbeat]) -> list[Metric]:
    found = []
    for kind, (name, label, help) in COUNTERS.items():
        found.append(metric := Metric(f"tidemill_{name}", help, "counter"))
        for heartbeat in heartbeats:
            values = (
                labelled(heartbeat.counts, kind) if label else {"": heartbeat.counts.get(kind, 0)}
            )
            for text, value in values.items():
                labels = {"job_name": status.job, "worker": heartbeat.id} | {label: text}
                scale = 1e6 if kind.endswith("micros") else 1
                metric.add_sample(f"{metric.name}_total", _named(labels), value / scale)
    for name, help, samples in gauges(status):
        found.append(metric := Metric(f"tidemill_{name}", help, "gauge"))
        for labels, figure in samples:
            if figure is not None:
                metric.add_sample(metric.name, _named({"job_name": status.job} | labels), figure)
    return found


def points(found: list[Metric], time_ms: int) -> list[dict[str, Any]]:
    """OpenTSDB allows few characters in a tag."""
    return [
        {
            "metric": sample.name,
            "timestamp": time_ms // 1000,
            "value": sample.value,
            "tags": {name: re.sub(r"[^\w./-]", "_", text) for name, text in sample.labels.items()},
        }
        for metric in found
        for sample in metric.samples
    ]


def gauges(
    status: Status,
) -> Iterator[tuple[str, str, Sequence[tuple[dict[str, str], float | None]]]]:
    alive = [each for each in status.workers if each.state == "alive"]
    sources, last, dump = status.sources.items(), status.verified, status.dump
    lags = [({"input": p.input, "partition": p.name}, p.lag_s) for p in status.partitions]
    yield "healthy", "1 if `tidemill status` would exit 0.", [({}, float(not status.problems))]
    yield "workers", "Workers that are alive.", [({}, len(alive))]
    yield "rate", "Records a second.", [({"source": name}, s.rate) for name, s in sources]
    yield "lag_seconds", "A source's worst lag.", [({"source": n}, s.lag_s) for n, s in sources]
    yield (
        "indirect_lag_seconds",
        "The lag of rows that follow from a looked-up row.",
        [({}, status.indirect_lag_s)],
    )
    yield "partition_lag_seconds", "How far the tables are behind a partition.", lags
    yield (
        "buffer_use",
        "The part of a buffer in use.",
        [({"worker": w.id}, w.buffer) for w in alive],
    )
    yield "hot_keys", "Keys that are hot.", [({"worker": w.id}, len(w.hot_keys)) for w in alive]
    yield "dead_letters", "Dead letters in the store.", [({}, status.dead_letters)]
    yield "pending_fanouts", "Fan-outs that are owed.", [({}, status.fanouts)]
    unsent = status.unsent_alerts.items()
    yield "unsent_alerts", "Alerts in the outbox.", [({"receiver": n}, a) for n, a in unsent]
    receivers = [({"receiver": name}, each) for name, each in status.receivers.items()]
    yield "unsent_rows", "Keys in the outbox, up to 10,000.", [(n, r.backlog) for n, r in receivers]
    yield "receiver_lag_seconds", "The wait of the oldest.", [(n, r.lag_s) for n, r in receivers]
    filling = [(name, float(each.is_filling)) for name, each in receivers]
    yield "receiver_filling", "1 until it has been compared with the whole table.", filling
    passes = [({"pass": dump.stage}, dump.done)] if dump and not dump.refusal else []
    yield "dump_progress", "The part of a dump's pass that is done.", passes
    wrong = last.wrong - last.repaired if last else None
    yield "wrong_rows", "Wrong rows that the last verify left.", [({}, wrong)]
    drift = status.audit.drift if status.audit else None
    yield "drift_rows", "Rows that differ from their database.", [({}, drift)]
    yield "needs_rebuild", "1 if older logic wrote some rows.", [({}, float(status.needs_rebuild))]


def _named(labels: dict[str, str]) -> dict[str, str]:
    return {name: text for name, text in labels.items() if text}
