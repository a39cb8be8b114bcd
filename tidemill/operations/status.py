"""Is it caught up? Everything here is read from the store, so any machine can ask."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

import msgspec
from msgspec.structs import replace

from tidemill.core.meter import labelled
from tidemill.model.change import position_of
from tidemill.model.errors import TidemillError
from tidemill.model.times import is_future, now_ms, time_text
from tidemill.model.upstreams import Upstream
from tidemill.operations.receivers import ReceiverStatus, receiver_status
from tidemill.runtime import widening
from tidemill.runtime.watchdog import stalls
from tidemill.state import clashes, drifts, dumps, guesses, outbox, owners, silences
from tidemill.state.cells import ABOVE_ALL
from tidemill.state.fanouts import Owed, pending
from tidemill.state.heartbeat import DUMP, forget, heartbeats
from tidemill.state.layout import DOUBT, OWED, PAUSE, STAMP, VERIFIED
from tidemill.state.letters import DeadLetters
from tidemill.state.state import State
from tidemill.state.values import (
    LOST_MS,
    Heartbeat,
    Pause,
    Place,
    Release,
    Revision,
    Silence,
    Stall,
    Verified,
)
from tidemill.state.watermarks import Watermarks

FRESH_MS = 4000
"""A place that was written longer ago than this has stood still since."""
MAX_COUNTED = 10_000


class Process(msgspec.Struct):
    id: str
    state: str
    """`alive`, `paused`, `lost`, `stopped`, `finished` or `failed`."""
    error: str
    host: str
    pid: int
    input: str
    version: str
    seen: int
    buffer: float
    hot_keys: list[str]
    dropping: str
    troubles: list[str]


class Partition(msgspec.Struct):
    input: str
    name: str
    position: str
    lag_s: float | None
    sources: list[str]
    upstream: str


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
    refusal: str = ""
    """Why it has changed nothing, if a guard refused it."""


class FinishedDump(msgspec.Struct):
    command: str
    started: int
    ended: int
    read: int
    written: int


class AuditStatus(msgspec.Struct):
    checked: int
    mended: int
    """Both count since the workers started."""
    drift: int
    """Rows that differ from their database now."""
    example: str
    lag_s: dict[str, float]
    """By audited upstream, how long the oldest suspect row has awaited its verdict."""


class Status(msgspec.Struct):
    job: str
    time: int
    problems: list[str] = []
    """Empty if the job is healthy."""
    versions: list[Revision] = []
    needs_rebuild: bool = False
    snapshot: str | None = None
    dump: DumpStatus | None = None
    """One that is running, has stopped or was refused."""
    last_dump: FinishedDump | None = None
    pause: Pause | None = None
    silences: list[Silence] = []
    verified: Verified | None = None
    audit: AuditStatus | None = None
    workers: list[Process] = []
    partitions: list[Partition] = []
    lag_s: float | None = None
    """Of the changes to roots and their children."""
    indirect_lag_s: float | None = None
    """Of the rows that follow from a change to a looked-up row."""
    watermark: int | None = None
    held_by: str = ""
    sources: dict[str, SourceStatus] = {}
    steps: dict[str, StepStatus] = {}
    slowest_step: str | None = None
    stalls: list[Stall] = []
    rows_rate: float = 0
    cache_hits: float | None = None
    dead_letters: int = 0
    fanouts: int = 0
    unsent_alerts: dict[str, int] = {}
    alert_lag_s: dict[str, float] = {}
    """By receiver, how long ago the window of its oldest unsent alert ended."""
    receivers: dict[str, ReceiverStatus] = {}
    """Those of rows."""
    ticket_lead_s: int = 0


def read(state: State, max_lag_s: float) -> tuple[Status, list[Heartbeat]]:
    job, status = state.job, Status(state.job.name, now_ms())
    release, beating = state.stored(), _current(heartbeats(state))
    status.dump = _dump(state, release, beating)
    if not release and (not status.dump or status.dump.refusal):
        status.problems.append("the store holds nothing of this job yet: run `tidemill full`")
        return status, []
    readers = [each for each in beating if each.id != DUMP]
    if release:
        status.versions, status.needs_rebuild = release.revisions, release.is_stale
    status.snapshot = _snapshots(state)
    status.audit = _audit(state, beating)
    notes = state.notes()
    status.verified, status.pause = VERIFIED.of(notes), PAUSE.of(notes)
    status.last_dump, status.silences = _last_dump(beating), silences.current(state)
    if release and job.is_timed and (mark := Watermarks(state).slowest()):
        status.watermark, status.held_by = mark.time, f"{mark.input} {mark.partition}".strip()
    status.workers, status.partitions = list(map(_worker, readers)), _partitions(readers)
    status.lag_s = _worst(status.partitions)
    _add_figures(status, job.inputs, beating)
    status.stalls = sorted(stalls(state), key=lambda stall: -stall.seconds)
    status.slowest_step = status.stalls[0].step if status.stalls else status.slowest_step
    status.dead_letters = _how_many(DeadLetters(state))
    status.fanouts = len(owed := pending(state))
    status.indirect_lag_s = _indirect_lag_s(readers, owed.values())
    for name in job.receivers:
        if route := job.routes.get(name):
            has_worker = any(each.is_alive and route.id in each.routes for each in readers)
            status.receivers[name] = receiver_status(state, route, has_worker, max_lag_s)
        else:
            ends = [alert.end_ms for _, alert in islice(outbox.waiting(state, name), MAX_COUNTED)]
            status.unsent_alerts[name] = len(ends)
            status.alert_lag_s[name] = max(0, now_ms() - min(ends, default=now_ms())) / 1e3
    status.ticket_lead_s = max(0, round((state.store.last_ticket(state.table) - now_ms()) / 1000))
    status.problems = [*_work_problems(status, max_lag_s), *_state_problems(state, status, release)]
    status.problems += (problem for each in status.receivers.values() for problem in each.problems)
    status.problems = list(dict.fromkeys(status.problems))  # several workers may say the same
    return status, beating


def forget_the_gone(state: State) -> None:
    """Forget the workers that have ended, their inputs, and dumps that never took effect."""
    forget(state, found := heartbeats(state))
    if state.stored():  # or an input that has gone would hold the windows back unseen
        watermarks, followed = Watermarks(state), {each.input for each in found if each.is_beating}
        for input in {mark.input for mark in watermarks.marks()} - followed if followed else ():
            watermarks.release(input)
    release, ended = state.stored(), (note for note in dumps.notes(state) if not note.is_running)
    dumps.forget(state, [note for note in ended if not dumps.is_in_effect(note, release)])
    widening.forget(state)


def _snapshots(state: State) -> str | None:
    stamps, lowest = state.stamps(), dict[Upstream, bytes]()
    for name, (_, upstream) in state.job.floors.items():
        lowest[upstream] = min(stamps.get(name, b""), lowest.get(upstream, ABOVE_ALL))
    described = (u.describe(position_of(s[STAMP.version])) for u, s in lowest.items() if s)
    return "; ".join(described) or None


def _audit(state: State, beating: list[Heartbeat]) -> AuditStatus | None:
    counts = [sum(each.counts.get(name, 0) for each in beating) for name in ("audited", "mended")]
    found, example = list(islice(drifts.known(state), MAX_COUNTED)), ""
    for each in found[:1]:
        example = f"{each.source} {state.job.sources[each.source].key.describe(each.key)}"
        example += f" is {each.kind}"
    lags = dict[str, float]()
    for heartbeat in (each for each in beating if each.is_alive and each.audit_lag_s is not None):
        lags[heartbeat.upstream] = max(lags.get(heartbeat.upstream, 0), heartbeat.audit_lag_s or 0)
    if not (found or counts[0] or lags):
        return None
    return AuditStatus(counts[0], counts[1], len(found), example, lags)


def _last_dump(beating: list[Heartbeat]) -> FinishedDump | None:
    for each in (each for each in beating if each.id == DUMP and each.ended == "finished"):
        figures = each.counts.get("read", 0), each.counts.get("written", 0)
        return FinishedDump(each.command or "dump", each.started, each.seen, *figures)
    return None


def _dump(state: State, release: Release | None, beating: list[Heartbeat]) -> DumpStatus | None:
    """Describe the unfinished dump, or else a staged one. Prefer one that is running."""
    notes = dumps.notes(state)
    if release and release.unfinished:
        ours = [note for note in notes if dumps.is_in_effect(note, release)]
        # One that will take its place may be loading.
        ours += [note for note in notes if note.is_running and dumps.is_staged(note, release)]
        if not ours:
            return DumpStatus(
                release.unfinished, "replay" if release.is_replaying else "build", False, None, 0, 0
            )
    elif not (ours := [note for note in notes if dumps.is_staged(note, release)]):
        return None
    note = max(ours, key=lambda each: (each.is_running, not each.refusal))
    heartbeat = next((each for each in beating if each.id == DUMP), Heartbeat())
    figures = heartbeat.counts.get("read", 0), heartbeat.counts.get("written", 0)
    return DumpStatus(
        note.command, note.stage, note.is_running, heartbeat.done, *figures, note.refusal
    )


def _current(found: list[Heartbeat]) -> list[Heartbeat]:
    """A worker that has gone still counts, unless a live one has its input, or it was replaced."""
    readers = [each for each in found if each.id != DUMP]
    inputs = {each.input for each in readers if each.is_alive}

    def is_replaced(gone: Heartbeat) -> bool:
        later = [e for e in readers if e.started > gone.seen and e.upstream == gone.upstream]
        carried = {name for each in later for name in each.sources}
        # One that opened its input and read nothing may have been the only reader of any source.
        is_known = gone.sources or not gone.places or gone.ended == "finished"
        is_covered = bool(later and is_known) and carried.issuperset(gone.sources)
        return gone.input in inputs or is_covered or gone.input in {each.input for each in later}

    return [each for each in found if each.is_alive or each.id == DUMP or not is_replaced(each)]


def _worker(heartbeat: Heartbeat) -> Process:
    state = "alive" if heartbeat.is_alive else heartbeat.ended or "lost"
    state = "paused" if heartbeat.is_paused else state
    is_usual = state in ("alive", "paused", "lost", "stopped", "finished")
    state, error = (state, "") if is_usual else ("failed", state)
    where = heartbeat.host, heartbeat.pid, heartbeat.input, heartbeat.version
    return Process(
        heartbeat.id,
        state,
        error,
        *where,
        heartbeat.seen,
        heartbeat.buffer,
        heartbeat.hot_keys,
        heartbeat.dropping,
        heartbeat.troubles if heartbeat.is_alive else [],
    )


def _indirect_lag_s(readers: list[Heartbeat], walks: Iterable[Owed]) -> float | None:
    lags = [_worst(_partitions([replace(each, places=each.indirect_places) for each in readers]))]
    since_ns = (int.from_bytes(min(owed)[OWED.since_ns]) for owed in walks)
    lags += (max(0, now_ms() - each // 10**6) / 1e3 for each in since_ns)
    return max((lag for lag in lags if lag is not None), default=None)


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
            heartbeat.input,
            name,
            place.position,
            lag_s(heartbeat, place),
            heartbeat.sources,
            heartbeat.upstream,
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


def _work_problems(status: Status, max_lag_s: float) -> Iterable[str]:
    if pause := status.pause:
        yield f"paused at {time_text(pause.since)} by {pause.who}: run `tidemill resume`"
    for worker in status.workers:
        who = f"worker {worker.id} on {worker.host}"
        if worker.state in ("lost", "failed"):
            yield (
                f"{who} failed: {worker.error}" if worker.error else f"{who} has stopped reporting"
            )
        elif worker.state == "stopped" and worker.seen < status.time - LOST_MS:
            yield f"no worker follows {worker.input or 'the polls'}: {who} was stopped"
        elif worker.state == "alive" and worker.dropping:
            yield f"the stream drops all that it reads from {worker.input}: {worker.dropping}"
        yield from worker.troubles
    for stall in status.stalls:
        on = f"on {stall.record}" if stall.record else "in one call"
        yield f"step {stall.step} has been {on} for {stall.seconds:,} s ({stall.process})"
    idle = not any(worker.state == "alive" for worker in status.workers)
    if (status.lag_s or 0) > max_lag_s:
        yield f"the stream is {status.lag_s:,.0f} s behind{', and no worker runs' * idle}"
    elif (status.indirect_lag_s or 0) > max_lag_s and not idle:  # idle has its own reason below
        yield f"rows that follow from a looked-up row are {status.indirect_lag_s:,.0f} s behind"
    if (dump := status.dump) and not (dump.is_running or dump.refusal):
        yield f"a {dump.command} stopped in its {dump.stage} pass: run it again"
    is_over = all(worker.state == "finished" for worker in status.workers)
    if status.fanouts and is_over and not (dump and dump.is_running):
        yield "some rows await a fan-out, and no worker runs: start the stream"


def _state_problems(state: State, status: Status, release: Release | None) -> Iterable[str]:
    if (last := status.verified) and last.wrong > last.repaired:
        yield f"the last verify found wrong rows: {last.wrong - last.repaired:,}"
    if (audit := status.audit) and audit.drift:
        yield (
            f"rows differ from their database: {audit.drift:,}, and {audit.example}. Run `tidemill "
            "full`, or the stream with --mend"
        )
    yield from clashes.lasting(state, LOST_MS) if release else ()
    if not release or (release.unfinished and status.dump and status.dump.is_running):
        return
    yield from guesses.problems(state) if release.rereads else ()
    if release.unready:
        yield f"changes do not reach {', '.join(release.unready)} until `tidemill rebuild` has run"
    if state.noted(DOUBT):
        yield "a process woke from a long pause, and a total may be wrong: run `tidemill rebuild`"
    if any(map(is_future, release.horizons.values())):
        yield "a time in the future has made all events expire: run `tidemill full --rewind`"
    try:
        state.check(release)
        owners.check(state.job, state.store, release)
    except TidemillError as error:
        yield str(error)


def _how_many(things: Iterable[object]) -> int:
    return sum(1 for _ in islice(things, MAX_COUNTED))
