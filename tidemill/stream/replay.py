"""Try dead letters again. Each keeps its version, so it cannot beat a newer change."""

from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from tidemill.errors import InputError, StepError
from tidemill.formats.event import Message
from tidemill.formats.jsonl import read_json
from tidemill.formats.messages import Decoder
from tidemill.job.conf import Tuning
from tidemill.protocol.change import upsert
from tidemill.protocol.letters import (
    DeadLetters,
    Letter,
    MessageLetter,
    PatchLetter,
    RecordLetter,
    RootLetter,
)
from tidemill.protocol.state import State
from tidemill.protocol.writer import Writer


def describe(letter: Letter) -> dict[str, Any]:
    listed = {"id": letter.id, "place": letter.place, "step": letter.step, "error": letter.error}
    if isinstance(letter, MessageLetter | RecordLetter):
        listed["record"] = letter.data.decode(errors="replace").strip()
    return listed


def replay(state: State, fixed: Mapping[str, bytes]) -> tuple[Counter[str], list[str]]:
    """Remove the letters that now pass, and return the others' errors. `fixed` is by id."""
    state.join()
    letters, counts, errors = DeadLetters(state), Counter[str](), []
    with closing(Writer(state.job, state.store, Tuning())) as writer:
        for letter in letters:
            try:
                _replay(writer, letter, fixed.get(letter.id))
                writer.finish()
            except (InputError, StepError) as error:
                errors.append(f"{letter.id}: {error}")
            else:
                letters.remove([letter.id])
                counts["replayed"] += 1
    return counts + writer.counts, errors


def _replay(writer: Writer, letter: Letter, fixed: bytes | None) -> None:
    job = writer.state.job
    match letter:
        case MessageLetter():
            message = Message(fixed or letter.data, letter.place, letter.offset)
            decoded = Decoder(job, letter.format, letter.epoch).decode(message)
            writer.apply(change for _, changes in decoded for change in changes)
        case RecordLetter() if letter.source in job.sources:
            if not isinstance(raw := read_json(fixed or letter.data), dict):
                raise InputError("expected the record as one JSON object")
            # Just above the row that stood in for it. Runs are even, so no dump has this version.
            version = letter.version[:-1] + bytes([letter.version[-1] | 1])
            writer.apply([upsert(job.sources[letter.source], raw, version, letter.place)])
        case PatchLetter() if letter.change.source in job.sources:
            if letter.generation == writer.state.view().generation:
                writer.apply([letter.change])
        case RootLetter() if letter.source in job.chains:
            writer.build_roots(letter.source, {letter.key: ""})
