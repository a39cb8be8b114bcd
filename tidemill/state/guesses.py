"""Rows that changed after their snapshot, and were read before their source had its new fields.

They have the snapshot's values in those, until a stream has read their changes again.
"""

from collections.abc import Iterable, Iterator

from tidemill.model.change import GUESSED
from tidemill.state.cells import fields_of, newest
from tidemill.state.layout import GUESS, MIRROR
from tidemill.state.state import State


def note(state: State, source: str, rows: Iterable[bytes]) -> None:
    state.save(GUESS, {GUESS.join(row): source for row in rows})


def noted(state: State, rows: Iterable[bytes]) -> set[bytes]:
    return {note.removeprefix(GUESS.start) for note in state.get(list(map(GUESS.join, rows)))}


def problems(state: State) -> Iterator[str]:
    for _, source, row, fields in _looks(state):
        if source in state.job.sources and (
            used := fields & state.job.sources[source].types.keys()
        ):
            key = state.job.sources[source].key.describe(row[MIRROR.key])
            yield (
                f"rows such as {source} {key} may have an old {min(used)}, until the stream has "
                "read their changes again. If its input no longer has them, run `tidemill full "
                f"--only {source}` on a new snapshot"
            )
            return


def forget_ended(state: State) -> None:
    """Up to the first that has not, since the stream is then still on its way."""
    if state.release().widening:  # a dump may have noted a row that it has yet to fill
        return
    ended = []
    for note, _, _, fields in _looks(state):
        if fields:
            break
        ended.append(note)
    state.delete({note: [GUESS.cell.name] for note in ended})


def _looks(state: State) -> Iterator[tuple[bytes, str, bytes, set[str]]]:
    """Yield each note's key, its source, its mirror row, and the fields that are guessed now."""
    floors = state.floors()
    for page in state.pages(GUESS.start):
        rows = state.get([note.removeprefix(GUESS.start) for note in page])
        for note, cells in page.items():
            source, row = GUESS.cell.of(cells) or "", note.removeprefix(GUESS.start)
            value = newest(rows.get(row), floors[source]) if source in floors else b""
            yield note, source, row, set(fields_of(value).get(GUESSED, ()) if value else ())
