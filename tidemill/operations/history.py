"""The commands that have changed a store, or tried to, with their results."""

import getpass
import os
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from tidemill.model.errors import StoreError, described, outcome_of
from tidemill.model.times import now_ms
from tidemill.runtime import revisions
from tidemill.state import dumps
from tidemill.state.layout import HISTORY
from tidemill.state.state import State
from tidemill.state.values import Entry

KEPT, MOST_CHARACTERS = 500, 2000
VERIFIES_KEPT = 50
"""Or a verify every few minutes would push all else out."""
VIA = "TIDEMILL_VIA"
"""Set for a command that another program starts, to say which."""
LIVE = "went live"


@contextmanager
def recorded(state: State, command: str, detail: str = "") -> Iterator[Counter[str]]:
    """Give the counts to fill in. A command that was given the wrong store leaves nothing there."""
    # A command that needs only the job's name has no files of its own.
    known = release.revisions if (release := state.stored()) else []
    version = revisions.id_of(state.job) if state.job.files or not known else known[0].id
    entry = Entry(command, now_ms(), version, who(), detail=detail[:MOST_CHARACTERS])
    counts = Counter[str]()
    row = HISTORY.join(f"{entry.started:015}-{os.urandom(4).hex()}")
    if release:
        state.save(HISTORY, {row: entry})
    try:
        yield counts
        entry = replace(entry, outcome="failed" if counts["wrong"] > counts["repaired"] else "ok")
    except Exception as error:
        entry = replace(entry, outcome=outcome_of(error), error=described(error)[:MOST_CHARACTERS])
        raise
    finally:
        with suppress(StoreError):
            state.store.probe()
            if state.stored() or dumps.notes(state):
                state.save(HISTORY, {row: replace(entry, ended=now_ms(), counts=dict(counts))})
                _trim(state)


def entries(state: State) -> list[Entry]:
    """The latest comes first. Among them are the moments at which versions went live."""
    found = [entry for _, entry in state.load(HISTORY, size=KEPT)]
    found += (Entry(LIVE, r.since, r.id, "", "ok", r.since) for r in revisions.history(state))
    return sorted(found, key=lambda entry: -entry.started)


def who() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # as in a container whose user has no name
        user = str(os.getuid())
    via = os.environ.get(VIA)
    return f"{user}@{socket.gethostname()}" + (f", from {via}" if via else "")


def _trim(state: State) -> None:
    found = dict(state.load(HISTORY, size=KEPT))
    verifies = [row for row in found if found[row].command == "verify"][:-VERIFIES_KEPT]
    others = [row for row in found if row not in verifies][:-KEPT]
    state.delete({row: [HISTORY.cell.name] for row in verifies + others})
