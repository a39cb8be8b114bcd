"""Try dead letters again. Each keeps its version, so it cannot beat a newer change."""

import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from tidemill.core import filling
from tidemill.core.delivery import Delivery
from tidemill.core.events.firing import Firing
from tidemill.core.groups import regroup
from tidemill.core.writer import Writer
from tidemill.formats.decoder import Decoder
from tidemill.formats.json import read_json
from tidemill.formats.lines import is_text, read_line
from tidemill.formats.message import Message
from tidemill.model.change import Change, event, just_above, ticket_version, upsert
from tidemill.model.errors import InputError, ReceiverError, StoreError, TidemillError
from tidemill.model.job import Job
from tidemill.model.records import pack
from tidemill.model.settings import Tuning
from tidemill.model.times import now_ms
from tidemill.state.folds import Ledger
from tidemill.state.heartbeat import peers
from tidemill.state.letters import DeadLetters
from tidemill.state.state import State
from tidemill.state.values import (
    FoldLetter,
    GroupLetter,
    Letter,
    MessageLetter,
    PatchLetter,
    RecordLetter,
    RootLetter,
    SendLetter,
)
from tidemill.state.watermarks import Watermarks


def describe(letter: Letter) -> dict[str, Any]:
    listed = {"id": letter.id, "place": letter.place, "step": letter.step, "error": letter.error}
    if isinstance(letter, MessageLetter | RecordLetter):
        listed["record"] = letter.data.decode(errors="replace").strip()
    return listed


def drop(state: State, ids: Collection[str]) -> int:
    """Remove these, or with `all` every one. Return how many that was."""
    letters = DeadLetters(state)
    known = {letter.id for letter in letters}
    for id in set(ids) - known - {"all"}:
        raise TidemillError(f"no dead letter has the id {id!r}")
    letters.remove(dropped := known if "all" in ids else set(ids))
    return len(dropped)


def replay(
    state: State, tuning: Tuning, fixed: Mapping[str, bytes]
) -> tuple[Counter[str], list[str]]:
    """Remove the letters that now pass, and return the others' errors. `fixed` is by id."""
    state.join()
    letters, counts, errors = DeadLetters(state), Counter[str](), []
    with closing(Writer(state.job, state.store, Tuning(connectors=tuning.connectors))) as writer:
        for letter in letters:
            try:
                _replay(writer, letter, fixed.get(letter.id))
                writer.finish()
            except StoreError:
                raise
            except TidemillError as error:
                errors.append(f"{letter.id}: {error}")
            else:
                letters.remove([letter.id])
                counts["replayed"] += 1
        errors += _send_replayed(writer)
    return counts + writer.counts, errors


def _send_replayed(writer: Writer) -> Iterator[str]:
    """Empty the outboxes, unless a stream will. Yield what stands in the way."""
    state = writer.state
    for route in () if peers(state) else state.job.routes.values():
        with closing(Delivery(writer.context, route)) as delivery:
            try:
                if next(delivery.outbox.pages(1), None):
                    filling.prepare(delivery)
                    delivery.drain()
            except ReceiverError as error:
                yield str(error)


def _replay(writer: Writer, letter: Letter, fixed: bytes | None) -> None:
    job = writer.state.job
    match letter:
        case MessageLetter() if upstream := job.upstreams.get(letter.upstream):
            how = letter.place, letter.offset, letter.origin, letter.time_ms
            message, decoder = (
                Message(fixed or letter.data, *how),
                Decoder(job, letter.format, replace(upstream, epoch=letter.epoch)),
            )
            if letter.origin:
                writer.apply(decoder.events(decoder.event_sources(letter.origin), message))
            else:
                writer.apply(change for _, made in decoder.decode(message) for change in made)
        case RecordLetter() if letter.source in job.inputs:
            writer.apply([_record(job, letter, fixed or letter.data)])
        case PatchLetter() if letter.change.source in job.sources:
            if letter.generation == writer.state.view().generation:
                writer.apply([letter.change])
        case RootLetter() if letter.source in job.chains:
            writer.build_roots(letter.source, {letter.key: ""})
        case SendLetter() if route := next(
            (route for route in job.routes.values() if route.id == letter.route), None
        ):
            with closing(Delivery(writer.context, route)) as delivery:
                for reason in delivery.send([letter.row], by_force=True).values():
                    raise TidemillError(f"{route.receiver} rejects it still: {reason}")
        case FoldLetter():
            if fold := job.folds.get(letter.table):
                Ledger(writer.state, fold).mark({letter.key: letter.start})
                for folded in writer.fold(fold.name, [letter.key], _reached(writer.state)):
                    writer.propagate(folded)
        case GroupLetter() if letter.table in job.nodes:
            *key, end = job.tables[letter.table].key.decode(letter.key)
            Firing(writer).fire_one(letter.table, zlib.crc32(pack(key)) % job.shards, end)
        case GroupLetter() if letter.table in job.tables:
            table = job.tables[letter.table]
            made = regroup(writer.context, table, {letter.key: {}}, writer.state.view())
            writer.propagate(writer.write(table, *made))


def _reached(state: State) -> int:
    slowest = Watermarks(state).slowest()
    return slowest.time if slowest else now_ms()


def _record(job: Job, letter: RecordLetter, data: bytes) -> Change:
    source = job.sources[letter.source]
    raw = read_line(source, data) if is_text(source) and data[:1] != b"{" else read_json(data)
    if not isinstance(raw, dict):
        raise InputError("expected the record as one JSON object")
    if source.is_event:
        return event(source, raw, job.epoch, letter.place)
    # It must beat the row that stood in for it.
    at = letter.version or ticket_version(job.epoch, 0)  # any poll's row is newer
    return upsert(source, raw, just_above(at), letter.place)
