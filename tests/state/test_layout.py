"""The layout names all that is stored, and nothing else spells a key."""

import re

import pytest

from tests.support.helpers import ROOT, full, stream
from tidemill import load_job
from tidemill.state import layout
from tidemill.state.keys import REST, Cell, Keyspace, Parts, after

DECLARED = vars(layout).values()


def test_parts_are_joined_and_taken_apart_on_either_side_of_the_rest():
    parts = Parts(a=1, b=REST, c=2, d=1)
    joined = parts.join(1, b"middle", 258, b"z")
    assert joined == b"\1middle\1\2z"
    assert [joined[each] for each in (parts.a, parts.b, parts.c, parts.d)] == [
        b"\1",
        b"middle",
        b"\1\2",
        b"z",
    ]


@pytest.mark.parametrize(("prefix", "stop"), [(b"dead/", b"dead0"), (b"m\1\xff\xff", b"m\2")])
def test_the_end_of_a_prefix(prefix, stop):
    assert after(prefix) == stop


@pytest.mark.parametrize("name", ["orders", "traffic", "behaviour"])
def test_every_stored_row_and_note_is_declared(name, store):
    folder = ROOT / "jobs" / name
    full(folder, store.location, folder / "sample" / "archive", processes=1)
    stream(folder, store.location, folder / "sample" / "feed", processes=1)
    rows = {
        key: cells
        for page in store.pages(f"{load_job(folder).name}.state")
        for key, cells in page.items()
    }
    spaces = [each for each in DECLARED if isinstance(each, Keyspace) and each.start]
    words = tuple(each.start for each in spaces if len(each.start) > 1)
    letters = tuple(each.start for each in spaces if len(each.start) == 1)
    is_text = re.compile(rb"[a-z]+(/|$)").match
    assert [key for key in rows if not key.startswith(words if is_text(key) else letters)] == []
    notes = tuple(each.name for each in DECLARED if isinstance(each, Cell))
    assert [cell for cell in rows[b"job"] if not cell.startswith(notes + words)] == []
