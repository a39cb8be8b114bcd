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
LIVE = "went live"


@contextmanager
def recorded(state: State, command: str) -> Iterator[Counter[str]]:
    """Give the counts to fill in. A command that was given the wrong store leaves nothing there."""
    who = f"{_user()}@{socket.gethostname()}"
    entry, counts = Entry(command, now_ms(), revisions.id_of(state.job), who), Counter[str]()
    row = HISTORY.join(f"{entry.started:015}-{os.urandom(4).hex()}")
    if state.stored():
        state.save(HISTORY, {row: entry})
    try:
        yield counts
        entry = replace(entry, outcome="ok")
    except Exception as error:
        entry = replace(entry, outcome=outcome_of(error), error=described(error)[:MOST_CHARACTERS])
        raise
    finally:
        with suppress(StoreError):
            state.store.probe()
            if state.stored() or dumps.notes(state):
                state.save(HISTORY, {row: replace(entry, ended=now_ms(), counts=dict(counts))})
                old = [key for page in state.pages(HISTORY.start) for key in page][:-KEPT]
                state.delete({key: [HISTORY.cell.name] for key in old})


def entries(state: State) -> list[Entry]:
    """The latest comes first. Among them are the moments at which versions went live."""
    found = [entry for _, entry in state.load(HISTORY)]
    found += (Entry(LIVE, r.since, r.id, "", "ok", r.since) for r in revisions.history(state))
    return sorted(found, key=lambda entry: -entry.started)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # as in a container whose user has no name
        return str(os.getuid())
