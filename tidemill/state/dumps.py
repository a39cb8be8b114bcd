"""The notes that dumps keep of themselves, so that they resume and `status` can show them."""

from collections.abc import Iterable

from tidemill.model.times import UNITS, now_ms
from tidemill.state import staging
from tidemill.state.layout import DUMP_NOTE, PLAN
from tidemill.state.state import State
from tidemill.state.tasks import TaskStatus
from tidemill.state.values import DumpNote, Release


def notes(state: State) -> list[DumpNote]:
    """The latest comes first."""
    return sorted((note for _, note in state.load(DUMP_NOTE)), key=lambda note: -note.run)


def save(state: State, note: DumpNote) -> None:
    state.save(DUMP_NOTE, {DUMP_NOTE.join(note.run): note})


def is_staged(note: DumpNote, release: Release | None) -> bool:
    """It has yet to take effect, and still can."""
    return note.turn == (release.turn if release else 0)


def is_in_effect(note: DumpNote, release: Release | None) -> bool:
    """It has taken effect, and nothing has since."""
    return bool(release and release.run == note.run and release.turn == note.turn + 1)


def may_resume(note: DumpNote) -> bool:
    """Say if a staged dump of a database goes on where it was. The log must still reach back."""
    return not note.refusal and (note.is_running or note.started > now_ms() - UNITS["d"])


def forget(state: State, found: Iterable[DumpNote]) -> None:
    for note in found:
        TaskStatus(state, "", note.run).clear(finished=True)
        staging.forget(state, note.run)
        state.delete(state.get([PLAN.join(note.run)]))
        state.delete({DUMP_NOTE.join(note.run): [DUMP_NOTE.cell.name]})
