"""The laws that every store keeps."""

import os
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tidemill import TidemillError, open_store
from tidemill.stores.memory import MemoryStore

AWKWARD = [b"'", b"''", b"\0", b"\xff\xfe", b"a:b", b") OR (", b"\\", b" ", b","]


@pytest.fixture(params=["memory", "embedded", pytest.param("hbase", marks=pytest.mark.services)])
def store(request):
    if request.param == "memory":
        yield MemoryStore()
    else:
        with open_store(request.getfixturevalue(request.param)) as store:
            yield store


def test_a_table_that_was_never_written_is_empty(store):
    assert store.get("t", [b"a"]) == {}
    assert store.scan("t", b"", None, 5) == {}
    assert list(store.members("s", [b"a"], 9)) == []


def test_put_merges_cells_and_delete_removes_only_those_named(store):
    store.put("t", {b"a": {b"x": b"1", b"y": b""}, b"b": {b"x": b"2"}})
    store.put("t", {b"a": {b"z": b"3"}})
    store.delete("t", {b"a": [b"x", b"absent"], b"b": [b"x"], b"c": [b"x"]})
    assert store.get("t", [b"a", b"b", b"c"]) == {b"a": {b"y": b"", b"z": b"3"}}
    assert list(store.scan("t", b"", None, 5)) == [b"a"]


def test_any_bytes_are_keys_names_and_values(store):
    rows = {key: {name: key + name for name in AWKWARD} for key in AWKWARD}
    store.put("t", rows)
    assert store.get("t", AWKWARD) == rows
    assert list(store.scan("t", b"", None, 99)) == sorted(AWKWARD)


def test_pages_cover_a_range_once_and_in_order(store):
    keys = [b"%05d" % n for n in range(5000)]
    store.put("t", {key: {b"v": key * 100} for key in keys})
    pages = list(store.pages("t", keys[10], keys[4010], size=1000))
    assert [key for page in pages for key in page] == keys[10:4010]
    assert max(map(len, pages)) == 1000
    assert len(store.get("t", keys)) == 5000


def test_close_keys_are_got_whatever_lies_between_them(store):
    keys = [b"k" + n.to_bytes(2) for n in range(0, 900) if n % 3]
    between = [key + bytes([n]) for key in keys[:400] for n in range(4)]
    store.put("t", {key: {b"v": key} for key in [*keys[1:], *between, b"k\0\3"]})
    assert store.get("t", keys) == {key: {b"v": key} for key in keys[1:]}


def test_the_highest_ticket_sets_the_whole_row_in_any_order(store):
    old, new = store.ticket("state"), store.ticket("state")
    writes = {
        b"shrinks": ({b"a": b"1", b"b": b"1"}, {b"a": b"2"}),
        b"goes": ({b"a": b"1"}, {}),
        b"returns": ({}, {b"b": b"2"}),
    }
    for name, order in (b"early ", (0, 1)), (b"late ", (1, 0)), (b"twice ", (1, 0, 1, 0)):
        for n in order:
            store.replace("t", {name + key: pair[n] for key, pair in writes.items()}, (old, new)[n])
        assert store.scan("t", name, name + b"~", 9) == {
            name + b"returns": {b"b": b"2"},
            name + b"shrinks": {b"a": b"2"},
        }


def test_tickets_are_even_unique_rising_and_near_the_clock(store):
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda _: [store.ticket("t") for _ in range(50)], range(4)))
    tickets = [ticket for run in runs for ticket in run]
    assert all(run == sorted(run) for run in runs)
    assert len(set(tickets)) == 200
    assert not any(ticket % 2 for ticket in tickets)
    assert abs(max(tickets) / 1000 - time.time()) < 60


def test_a_swap_writes_only_over_what_it_expects(store):
    assert not store.swap("t", b"row", b"cell", b"0", b"1")
    assert store.swap("t", b"row", b"cell", None, b"0")
    assert not store.swap("t", b"row", b"cell", None, b"1")

    def add_one(name):
        while True:
            old = store.get("t", [b"row"])[b"row"][b"cell"]
            if store.swap("t", b"row", b"cell", old, old + name):
                return

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, names := [b" %d" % n for n in range(1, 40)]))
    assert len(store.get("t", [b"row"])[b"row"][b"cell"].split()) == 1 + len(names)


def test_no_ticket_is_above_the_last(store):
    ticket = store.ticket("t")
    assert ticket <= store.last_ticket("t") <= store.ticket("t")


def test_sets_of_any_size_give_each_member_once(store):
    wide = {odd + b"%d" % n + odd for odd in AWKWARD for n in range(3000)}
    store.add("s", {b"wide": wide, b"small": [b"a"], b"other": [b"z"]})
    store.add("s", {b"small": [b"a", b"b"]})
    found = dict(store.members("s", [b"wide", b"small", b"none"], 99_999))
    assert found == {b"small": [b"a", b"b"], b"wide": sorted(wide)}
    for key, members in found.items():
        assert dict(store.members("s", [key], 1)) == {key: members[:1]}
        assert dict(store.members("s", [key], 5, members[0])) == {key: members[1:6]}
        assert dict(store.members("s", [key], 5, members[-1])) == {}


def test_an_entry_goes_only_under_a_higher_ticket_than_it_came(store):
    first, second, third = (store.ticket("t") for _ in range(3))
    store.enter("s", {b"k": [b"a", b"b"], b"l": [b"a"], b"other": [b"a"]}, first)
    store.enter("s", {b"k": [b"b", b"c"]}, third)
    store.enter("s", {b"k": [b"c", b"d"]}, first)
    store.withdraw("s", {b"k": [b"a", b"b", b"c", b"absent"]}, second)
    store.withdraw("s", {b"k": [b"b"]}, third)
    assert dict(store.entries("s", [b"k"], 9)) == {b"k": [b"b", b"c", b"d"]}
    assert dict(store.entries("s", [b"k"], 1, b"b")) == {b"k": [b"c"]}
    for prefix in b"k", b"l":
        store.sweep("s", prefix, second)
    left = {b"k": [b"b", b"c"], b"other": [b"a"]}
    assert dict(store.entries("s", [b"k", b"l", b"other"], 9)) == left


def test_a_row_of_many_megabytes_is_written_and_deleted(store):
    cells = {b"%06d" % n + bytes(40): bytes(40) for n in range(40_000)}
    store.put("t", {b"wide": cells})
    assert store.get("t", [b"wide"]) == {b"wide": cells}
    store.delete("t", {b"wide": list(cells)[1:]})
    assert list(store.get("t", [b"wide"])[b"wide"]) == [min(cells)]


@pytest.mark.services
def test_a_member_stays_text_in_the_filter_that_pages_a_set(hbase, monkeypatch):
    monkeypatch.setattr("tidemill.stores.hbase.MEMBERS_PER_CALL", 1)
    marker = next(m for n in range(99_999) if zlib.crc32(m := b"%d" % n) % 1024 == 0)
    members = sorted([marker, *AWKWARD, b"', true, '', false) OR KeyOnlyFilter("])
    with open_store(hbase) as store:
        store.add("s", {b"k": members})
        assert dict(store.members("s", [b"k"], 99)) == {b"k": members}


def test_processes_share_a_store(location):
    script = """if True:
        import sys, tidemill
        with tidemill.open_store(sys.argv[1]) as store:
            for n in range(40):
                print(store.ticket("t"))
                store.put("t", {b"row": {b"%s-%d" % (sys.argv[2].encode(), n): b""}})
                store.put("t", {b"%s-%d" % (sys.argv[2].encode(), n): {b"v": bytes(700_000)}})
    """
    with ThreadPoolExecutor(3) as pool:
        command = [sys.executable, "-c", script, location]
        outputs = list(pool.map(lambda name: subprocess.check_output([*command, name]), "abc"))
    assert len(set(b"".join(outputs).split())) == 120
    with open_store(location) as store:
        assert len(store.get("t", [b"row"])[b"row"]) == 120


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("hbsae://127.0.0.1/x", "did you mean 'hbase'"),
        ("hbase:///x", "hbase://HOST:PORT/PREFIX"),
        ("hbase://127.0.0.1/x?timeout=3", "unknown field `timeout`"),
    ],
)
def test_a_misspelt_location_is_explained(location, message):
    with pytest.raises(TidemillError, match=message):
        open_store(location)


def test_a_file_in_place_of_the_folder_is_explained(tmp_path):
    (tmp_path / "file").touch()
    with open_store(os.fspath(tmp_path / "file")) as store:
        with pytest.raises(TidemillError, match="cannot use the store in"):
            store.ticket("t")


def test_many_rows_of_a_table_that_was_never_written(location):
    with open_store(location) as store:
        assert store.get("none", [b"a", b"b"]) == {}
        assert list(store.members("none", [b"a", b"b"], 1)) == []
        store.put("none", {b"b": {b"c": b"1"}})
        assert store.get("none", [b"a", b"b"]) == {b"b": {b"c": b"1"}}
