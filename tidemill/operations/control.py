"""Pause, stop and silence a job. Each goes through the store, so it reaches any container."""

import time
import uuid
from collections.abc import Callable, Collection, Sequence

import msgspec
from msgspec.structs import replace

from tidemill.model.errors import TidemillError, unknown
from tidemill.model.job import Job
from tidemill.model.records import Key
from tidemill.model.schemas import END
from tidemill.model.times import now_ms
from tidemill.operations import history
from tidemill.state import dumps, silences
from tidemill.state.heartbeat import DUMP, OWN_INPUT, heartbeats
from tidemill.state.layout import PAUSE, STOP_DUMPS, STOP_STREAMS
from tidemill.state.state import State
from tidemill.state.values import Heartbeat, Pause, Silence

WAIT_S, LOOK_S = 60, 1
SILENT_S = 3
"""A worker that has not beaten for this long has probably been killed."""


def readers(state: State) -> list[Heartbeat]:
    """Return the workers that are running or paused."""
    return [each for each in heartbeats(state) if each.id != DUMP and each.is_beating]


def check_no_dump(state: State) -> None:
    """For `start`, since two people may press the same button."""
    for note in (note for note in dumps.notes(state) if note.is_running):
        raise TidemillError(f"a {note.command} is running: let it end, or stop it")


def check_unread(state: State, inputs: Collection[str]) -> None:
    """A killed worker counts as alive for a while, and must not hold a restart up."""
    if seen := {worker.id: worker.seen for worker in readers(state) if worker.input in inputs}:
        time.sleep(SILENT_S)
    for worker in (each for each in readers(state) if each.seen > seen.get(each.id, each.seen)):
        how = "is paused: resume it" if worker.is_paused else "follows this input already"
        raise TidemillError(f"worker {worker.id} on {worker.host} {how}")


def pause(state: State) -> int:
    """Return how many workers wait, once none is reading. Streams that start later wait too."""
    if not state.noted(PAUSE):
        state.note(PAUSE, Pause(now_ms(), history.who()))
    count = len(readers(state))
    _await_none(state, lambda worker: worker.is_alive, "paused")
    return count


def resume(state: State) -> int:
    """Return how many workers were waiting."""
    count = sum(worker.is_paused for worker in readers(state))
    state.note(PAUSE, None)
    return count


def stop_streams(state: State) -> int:
    """Return how many workers there were, once all have ended."""
    ids = {worker.id for worker in readers(state)}
    state.note(STOP_STREAMS, uuid.uuid4().hex)
    _await_none(state, lambda worker: worker.id in ids, "stopped")
    return len(ids)


def stop_dumps(state: State) -> int:
    """Return how many there were. Other long commands stop too, but leave no sign to wait for."""
    runs = {note.run for note in dumps.notes(state) if note.is_running}
    state.note(STOP_DUMPS, uuid.uuid4().hex)
    deadline = time.monotonic() + WAIT_S
    while any(note.is_running and note.run in runs for note in dumps.notes(state)):
        if time.monotonic() > deadline:
            raise TidemillError(f"the dump has been asked to stop, and runs on after {WAIT_S} s")
        time.sleep(0.2)
    return len(runs)


class StopRequests:
    """Tells a command whether `tidemill stop` has been run since it began."""

    def __init__(self, state: State, is_stream: bool) -> None:
        self._state, self._cell = state, STOP_STREAMS if is_stream else STOP_DUMPS
        self._first, self._due = state.noted(self._cell), 0.0

    def has_new(self) -> bool:
        """Cheap enough to call often."""
        if time.monotonic() < self._due:
            return False
        self._due = time.monotonic() + LOOK_S
        return self._state.noted(self._cell) != self._first


def silence(state: State, rule: str, values: Sequence[str], span_ms: int) -> Silence:
    """With no values it is for every key. It ends any earlier one for the same, so 0 just ends."""
    key, now = alert_key(state.job, rule), now_ms()
    decoded = key.decode(key.require(values)) if values else ()
    # As an alert has them, once it has been through the outbox.
    named = msgspec.json.decode(msgspec.json.encode(dict(zip(key.fields, decoded, strict=False))))
    # By their values, since an edit may have given the rule's key other fields.
    same = (each for each in silences.current(state) if [*each.key.values()] == [*named.values()])
    earlier = [each for each in same if each.rule == rule]
    if not (span_ms or earlier):
        raise TidemillError(f"{rule} has no such silence: `tidemill status` lists them")
    for each in earlier:
        silences.save(state, replace(each, until=now))
    made = Silence(rule, named, now, now + span_ms, history.who())
    if span_ms:
        silences.save(state, made)
    return made


def alert_key(job: Job, rule: str) -> Key:
    if rule not in job.rules:
        raise TidemillError(unknown("rule", rule, job.rules))
    table = job.tables[rule]
    return Key([field for field in table.key.fields if field != END], table.types)


def _await_none(state: State, is_awaited: Callable[[Heartbeat], bool], done: str) -> None:
    deadline = time.monotonic() + WAIT_S
    while left := list(filter(is_awaited, readers(state))):
        is_embedded = all(worker.input == OWN_INPUT for worker in left)
        if is_embedded or time.monotonic() > deadline:
            who = f"worker {left[0].id} (pid {left[0].pid} on {left[0].host})"
            why = "it is part of another program" if is_embedded else f"it has had {WAIT_S} s"
            raise TidemillError(f"{who} has not {done}: {why}")
        time.sleep(0.2)
