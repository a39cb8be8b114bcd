"""Is it caught up? Everything here is read from the store, so any machine can ask."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

import msgspec

from tidemill.core.meter import labelled
from tidemill.model.change import describe_position, split_version
from tidemill.model.errors import TidemillError
from tidemill.model.times import now_ms
from tidemill.runtime.revisions import history
from tidemill.state import outbox
from tidemill.state.fanouts import pending
from tidemill.state.heartbeat import DUMP, heartbeats
from tidemill.state.layout import STALE, STAMP, UNFINISHED, VERIFIED
from tidemill.state.letters import DeadLetters
from tidemill.state.state import State
from tidemill.state.values import Heartbeat, Place, Revision, Verified
from tidemill.state.watermarks import Watermarks

FRESH_MS = 4000
"""A place that was written longer ago than this has stood still since."""
MAX_COUNTED = 10_000


class Process(msgspec.Struct):
    id: str
    state: str
    """`alive`, `lost`, `stopped`, `finished` or `failed`."""
    error: str
    host: str
    pid: int
    input: str
    version: str
    seen: int
    buffer: float
    hot_keys: list[str]


class Partition(msgspec.Struct):
    input: str
    name: str
    position: str
    lag_s: float | None
    sources: list[str]


class SourceStatus(msgspec.Struct):
    records: int
    rate: float
    lag_s: float | None


class StepStatus(msgspec.Struct):
    calls: int
    seconds: float
    errors: int
    rate: float
    busy: float
    """Seconds spent in it, for each second."""


class DumpStatus(msgspec.Struct):
    command: str
    stage: str
    is_running: bool
    done: float | None
    read: int
    written: int


class Status(msgspec.Struct):
    job: str
    time: int = msgspec.field(default_factory=now_ms)
    problems: list[str] = []
    """Empty if the job is healthy."""
    versions: list[Revision] = []
    needs_rebuild: bool = False
    snapshot: str | None = None
    dump: DumpStatus | None = None
    verified: Verified | None = None
    workers: list[Process] = []
    partitions: list[Partition] = []
    lag_s: float | None = None
    watermark: int | None = None
    held_by: str = ""
    sources: dict[str, SourceStatus] = {}
    steps: dict[str, StepStatus] = {}
    slowest_step: str | None = None
    rows_rate: float = 0
    cache_hits: float | None = None
    dead_letters: int = 0
    fanouts: int = 0
    unsent_alerts: dict[str, int] = {}
    ticket_lead_s: int = 0


def read(state: State, max_lag_s: float) -> tuple[Status, list[Heartbeat]]:
    job, status = state.job, Status(state.job.name)
    if not state.stored():
        status.problems.append("the store holds nothing of this job yet: run `tidemill full`")
        return status, []
    beating = _current(heartbeats(state))
    readers = [each for each in beating if each.id != DUMP]
    status.versions, status.needs_rebuild = history(state), bool(state.noted(STALE))
    if floor := min((f for name, f in state.floors().items() if name in job.captured), default=b""):
        status.snapshot = describe_position(
            split_version(floor[STAMP.version]).position, job.position_kind
        )
    if dump := state.noted(UNFINISHED):
        heartbeat = next((each for each in beating if each.id == DUMP), Heartbeat())
        figures = heartbeat.counts.get("read", 0), heartbeat.counts.get("written", 0)
        status.dump = DumpStatus(
            dump.command, dump.stage, heartbeat.is_alive, heartbeat.done, *figures
        )
    status.verified = state.noted(VERIFIED)
    if job.is_timed and (mark := Watermarks(state).slowest()):
        status.watermark, status.held_by = mark.time, f"{mark.input} {mark.partition}".strip()
    status.workers, status.partitions = list(map(_worker, readers)), _partitions(readers)
    status.lag_s = _worst(status.partitions)
    _add_figures(status, job.inputs, beating)
    status.dead_letters = _how_many(DeadLetters(state))
    status.fanouts = len(pending(state))
    status.unsent_alerts = {name: _how_many(outbox.waiting(state, name)) for name in job.receivers}
    status.ticket_lead_s = max(0, round((state.ticket() - now_ms()) / 1000))
    status.problems = list(_problems(state, status, max_lag_s))
    return status, beating


def _current(found: list[Heartbeat]) -> list[Heartbeat]:
    """A worker that has gone still counts, unless a live one has its input, or it was replaced."""
    readers = [each for each in found if each.id != DUMP]
    inputs = {each.input for each in readers if each.is_alive}

    def is_replaced(gone: Heartbeat) -> bool:
        later = [each for each in readers if each.started > gone.seen]
        carried = {name for each in later for name in each.sources}
        return gone.input in inputs or (bool(later) and carried.issuperset(gone.sources))

    return [each for each in found if each.is_alive or each.id == DUMP or not is_replaced(each)]


def _worker(heartbeat: Heartbeat) -> Process:
    state = "alive" if heartbeat.is_alive else heartbeat.ended or "lost"
    is_usual = state in ("alive", "lost", "stopped", "finished")
    state, error = (state, "") if is_usual else ("failed", state)
    where = heartbeat.host, heartbeat.pid, heartbeat.input, heartbeat.version
    return Process(
        heartbeat.id, state, error, *where, heartbeat.seen, heartbeat.buffer, heartbeat.hot_keys
    )


def _partitions(readers: list[Heartbeat]) -> list[Partition]:
    def lag_s(heartbeat: Heartbeat, place: Place) -> float | None:
        is_fresh = place.written > now_ms() - FRESH_MS
        if heartbeat.ended == "finished" or (is_fresh and not place.time):
            return None
        return (
            max(0, (place.written if is_fresh else now_ms()) - (place.time or place.written)) / 1e3
        )

    places = ((heartbeat, *named) for heartbeat in readers for named in heartbeat.places.items())
    latest = {
        (heartbeat.input, name): Partition(
            heartbeat.input, name, place.position, lag_s(heartbeat, place), heartbeat.sources
        )
        for heartbeat, name, place in sorted(places, key=lambda each: each[2].written)
    }
    return [latest[name] for name in sorted(latest)]


def _worst(partitions: Iterable[Partition]) -> float | None:
    return max((each.lag_s for each in partitions if each.lag_s is not None), default=None)


def _add_figures(status: Status, sources: Iterable[str], beating: list[Heartbeat]) -> None:
    alive, counts = [each for each in beating if each.is_alive], Counter[str]()
    for heartbeat in alive or beating:
        counts.update(heartbeat.counts)

    def rate(*names: str) -> float:
        return sum(heartbeat.rates.get(name, 0) for heartbeat in alive for name in names)

    for name in sources:
        lag_s = _worst(each for each in status.partitions if name in each.sources)
        kinds = f"from:{name}", f"read:{name}"
        status.sources[name] = SourceStatus(
            sum(counts[kind] for kind in kinds), rate(*kinds), lag_s
        )
    for name in sorted(labelled(counts, "step calls") | labelled(counts, "step errors")):
        calls, micros, errors = (f"step {kind}:{name}" for kind in ("calls", "micros", "errors"))
        so_far = counts[calls], counts[micros] / 1e6, counts[errors]
        status.steps[name] = StepStatus(*so_far, rate(calls), rate(micros) / 1e6)
    steps = status.steps
    status.slowest_step = max(steps, key=lambda n: (steps[n].busy, steps[n].seconds), default=None)
    status.rows_rate = rate("written")
    if lookups := counts["cache hits"] + counts["cache misses"]:
        status.cache_hits = counts["cache hits"] / lookups


def _problems(state: State, status: Status, max_lag_s: float) -> Iterable[str]:
    for worker in status.workers:
        if worker.state in ("lost", "failed"):
            what = f"failed: {worker.error}" if worker.error else "has stopped reporting"
            yield f"worker {worker.id} on {worker.host} {what}"
    if (status.lag_s or 0) > max_lag_s:
        idle = "" if any(w.state == "alive" for w in status.workers) else ", and no worker runs"
        yield f"the stream is {status.lag_s:,.0f} s behind{idle}"
    if (dump := status.dump) and not dump.is_running:
        yield f"a {dump.command} stopped in its {dump.stage} pass: run it again"
    if (last := status.verified) and last.wrong > last.repaired:
        yield f"the last verify found wrong rows: {last.wrong - last.repaired:,}"
    try:
        if not (dump and dump.is_running):
            state.join()
    except TidemillError as error:
        yield str(error)


def _how_many(things: Iterable[object]) -> int:
    return sum(1 for _ in islice(things, MAX_COUNTED))
