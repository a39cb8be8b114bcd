"""Messages as Debezium, Canal and Maxwell really send them, each with its right value."""

import random
import time
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import count, permutations

import pytest

from tests.support.helpers import CATALOG, catalog_with, copying, full, stream, table, write, wrong
from tests.support.messages import bare, canal, change, maxwell, with_schema
from tests.support.shop import Event, Shop, write_lines
from tidemill import TidemillError

TOAST = "__debezium_unavailable_value"
INSTANT = datetime(2020, 7, 17, 10, 0, 0, 123000, UTC)


class Copy:
    def __init__(self, folder, fields="{id: int, v: str}", **options):
        self.job, self.store = copying(folder, fields, **options), str(folder / "store")
        self.logs = (folder / f"{number}.log" for number in count())

    def __call__(self, *messages, format="debezium"):
        """Stream the messages, and return the field `v` of each row."""
        self.counts = stream(self.job, self.store, write_lines(next(self.logs), messages), format)
        return {key: row["v"] for key, row in table(self.job, self.store).items()}

    def dump(self, text, as_of="0"):
        full(self.job, self.store, write(self.job / "in", t_csv=text), as_of, allow_deletes=True)
        return self()


@pytest.fixture
def copy(tmp_path):
    return Copy(tmp_path)


@pytest.mark.parametrize(
    ("format", "spell", "versions", "as_of", "shuffled"),
    [
        ("debezium", Event.debezium, "binlog", None, True),
        ("debezium", Event.postgres, "lsn", "0/64", True),
        ("maxwell", Event.maxwell, "binlog", None, True),
        ("maxwell", Event.maxwell, "time", "2020-09-13T12:26:40Z", False),
        ("canal", Event.canal, "time", "2020-09-13 14:26:40.5+02:00", False),
    ],
)
def test_the_catalogs_history(
    format, spell, versions, as_of, shuffled, history, embedded, tmp_path
):
    job = catalog_with(tmp_path, "versions: binlog", f"versions: {versions}")
    log = write_lines(tmp_path / "log", map(spell, history.mixed if shuffled else history.events))
    full(job, embedded, history.snapshot, as_of)
    stream(job, embedded, log, format, batch_records=200)
    assert wrong(embedded, history.after) == []


@pytest.mark.parametrize("wrap", [dict, lambda payload: {"schema": None, "payload": payload}])
def test_debeziums_ops_with_and_without_the_wrapper(copy, wrap):
    messages = [change(op, n, {"id": n, "v": op}) for n, op in enumerate("rcuc")]
    messages.append(change("d", 9, before={"id": 3}))
    assert copy(*map(wrap, messages)) == {0: "r", 1: "c", 2: "u"}


@pytest.mark.parametrize(
    ("format", "messages"),
    [
        ("debezium", [None, {"schema": None, "payload": None}, {"ts_ms": 1}, {"ddl": "ALTER"}]),
        ("debezium", [{"status": "BEGIN"}, change("c", 1, {"id": 1}, table="other")]),
        ("canal", [canal("ALTER", 1), canal("QUERY", 1), canal("INSERT", 1, {}) | {"table": "x"}]),
        ("maxwell", [maxwell("table-alter", None), maxwell("bootstrap-start", {})]),
    ],
)
def test_what_is_not_a_row_of_the_job_is_skipped_and_counted(copy, format, messages):
    assert copy(*messages, format=format) == {}
    assert copy.counts["skipped"] == len(messages)


@pytest.mark.parametrize(
    ("message", "given", "hint"),
    [
        (canal("INSERT", 1, {"id": "1"}), "debezium", "try --format canal"),
        (maxwell("insert", {"id": 1}), "canal", "try --format maxwell"),
        (change("c", 1, {"id": 1}), "maxwell", "try --format debezium"),
        (canal("INSERT", 1, {"id": "1"}), "canal", "set `versions: time`"),
        (change("c", None, {"id": 1}, file=None, lsn=7), "debezium", "set `versions: lsn`"),
    ],
)
def test_a_wrong_format_names_the_likely_one(copy, message, given, hint):
    with pytest.raises(TidemillError, match=hint):
        copy(message, format=given)


def test_a_truncate_stops_the_stream_until_a_later_snapshot(copy):
    messages = (
        change("c", 1, {"id": 1, "v": "a"}),
        change("t", 2),
        change("c", 3, {"id": 2, "v": "b"}),
    )
    with pytest.raises(TidemillError, match=r"log:2: t was truncated: set `on_truncate: delete`"):
        copy(*messages)
    copy.dump("id,v\n", "log.000001:3")
    assert copy(*messages) == {2: "b"}


def test_a_truncate_deletes_the_older_rows_in_any_order(tmp_path):
    messages = (
        change("c", 1, {"id": 1, "v": "a"}),
        change("t", 2),
        change("c", 3, {"id": 2, "v": "b"}),
    )
    for number, order in enumerate(permutations(messages)):
        copy = Copy(tmp_path / str(number), source="on_truncate: delete")
        assert [copy(message) for message in order][-1] == {2: "b"}


def test_truncating_children_reaches_their_parents(history, embedded, tmp_path):
    job = catalog_with(tmp_path, "sku:      {", "sku: {on_truncate: delete, ")
    full(job, embedded, history.snapshot)
    stream(job, embedded, write_lines(tmp_path / "log", [change("t", 9, table="sku")]))
    empty = {"sku_count": 0, "stock": 0, "colours": []}
    assert wrong(embedded, {key: row | empty for key, row in history.before.items()}) == []


def test_a_chain_of_key_changes_in_any_order(tmp_path):
    rows = [None, *({"id": key, "v": "a"} for key in (1, 2, 3))]
    messages = [change("u" if n else "c", n, rows[n + 1], rows[n]) for n in range(3)]
    for number, order in enumerate(permutations(messages)):
        assert Copy(tmp_path / str(number))(*order) == {3: "a"}


def test_a_value_goes_and_returns_and_so_does_a_row(copy):
    copy(change("c", 1, {"id": 1, "v": "a"}))
    assert copy(change("u", 2, {"id": 1, "v": None})) == {1: None}
    assert copy(change("u", 3, {"id": 1, "v": "b"})) == {1: "b"}
    assert copy(change("d", 4, before={"id": 1}), change("c", 5, {"id": 1, "v": "c"})) == {1: "c"}


def test_a_toast_placeholder_keeps_the_latest_value_in_any_order(tmp_path):
    later = [change("u", pos, {"id": 1, "v": v}) for pos, v in ((2, "b"), (3, TOAST), (4, TOAST))]
    for number, order in enumerate(permutations(later)):
        copy = Copy(tmp_path / str(number))
        copy(change("c", 1, {"id": 1, "v": "a"}))
        assert [copy(message) for message in order][-1] == {1: "b"}


def test_with_no_value_to_keep_the_upstream_setting_is_named(copy):
    with pytest.raises(TidemillError, match=r"log:1: t id=1: .* REPLICA IDENTITY FULL"):
        copy(change("u", 2, {"id": 1, "v": TOAST}))
    assert copy(change("c", 1, {"id": 1, "v": "a"})) == {1: "a"}


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_minimal_images_give_the_right_catalog(seed, embedded, tmp_path):
    shop = Shop(30, seed)
    full(CATALOG, embedded, shop.snapshot(tmp_path / "in"))
    whole, patches = [], []
    for event in (shop.change() for _ in range(600)):
        if event.op == "u" and "id" not in event.old:
            after = {field: event.after[field] for field in event.old}
            patches.append(
                event._replace(before={"id": event.before["id"]}, after=after or event.after)
            )
        else:
            whole.append(event)
    mixed = whole + patches + patches[::3]
    random.Random(seed).shuffle(mixed)
    log = write_lines(tmp_path / "log", map(Event.debezium, mixed))
    stream(CATALOG, embedded, log, batch_records=7, error_budget=1000)
    assert wrong(embedded, shop.expected()) == []


def test_a_patch_waits_for_the_insert_that_another_thread_holds(copy, tmp_path):
    messages = (change("u", n, {"id": n // 2, "v": TOAST if n % 2 else "a"}) for n in range(400))
    stream(
        copy.job, copy.store, write_lines(tmp_path / "log", messages), batch_records=1, threads=4
    )
    assert copy() == dict.fromkeys(range(200), "a")


def test_a_new_column_is_counted_and_a_lost_one_is_an_error(copy):
    assert copy(change("c", 1, {"id": 1, "v": "a", "w": 0})) == {1: "a"}
    assert copy.counts["ignored:t.w"] == 1
    for before in None, {"id": 1, "w": 0}:
        with pytest.raises(TidemillError, match=r"lacks t\.v\. If the column has gone"):
            copy(change("u", 2, {"id": 1, "w": 1}, before))


@pytest.fixture
def far_from_utc(monkeypatch):
    monkeypatch.setenv("TZ", "XYZ-9")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


@pytest.mark.usefixtures("far_from_utc")
@pytest.mark.parametrize(
    ("kind", "message", "in_csv", "expected"),
    [
        ("decimal(4)", bare("B1g="), "0.188", Decimal("0.1880")),
        ("decimal(2)", bare("/w=="), "-0.01", Decimal("-0.01")),
        ("decimal(0)", bare("AP//////////"), "18446744073709551615", Decimal(2**64 - 1)),
        ("decimal", with_schema("B1g=", "x.Decimal", scale="4"), "0.1880", Decimal("0.1880")),
        ("int", with_schema("AP//////////", "x.Decimal", scale="0"), str(2**64 - 1), 2**64 - 1),
        ("decimal", bare({"scale": 4, "value": "B1g="}), "0.1880", Decimal("0.1880")),
        ("decimal(2)", bare("12.50"), "12.5", Decimal("12.50")),
        ("decimal(2)", bare(0.1), "0.10", Decimal("0.10")),
        ("int", with_schema("AQI=", "io.debezium.data.Bits"), "513", 513),
        ("date", bare(18460), "2020-07-17", date(2020, 7, 17)),
        ("date", bare("0000-00-00"), "0000-00-00", None),
        ("timestamp", bare("0000-00-00 00:00:00"), "0000-00-00 00:00:00", None),
        ("timestamp(ms)", bare(1594980000123), "2020-07-17 10:00:00.123", INSTANT),
        ("timestamp(us)", bare(1594980000123000), "2020-07-17 12:00:00.123+02", INSTANT),
        ("timestamp", bare("2020-07-17T06:00:00.123-04:00"), "2020-07-17T10:00:00.123Z", INSTANT),
        (
            "timestamp(ms)",
            with_schema(1594980000123000, "x.MicroTimestamp"),
            "1594980000123",
            INSTANT,
        ),
        ("str", with_schema(3723500000, "x.MicroTime"), "01:02:03.5", "01:02:03.5"),
    ],
)
def test_a_change_and_a_snapshot_give_the_same_value(tmp_path, kind, message, in_csv, expected):
    copy = Copy(tmp_path, f"{{id: int, v: {kind}}}")
    copy.dump(f"id,v\n2,{in_csv}\n")
    assert repr(copy(message)).count(repr(copy()[2])) == 2
    assert copy() == {1: expected, 2: expected}


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        ("decimal", "B1g=", "declare the column's scale"),
        ("decimal(2)", "1234", "set `decimals: base64` or `decimals: text`"),
        ("int", "many", "set `decimals: base64`"),
        ("timestamp", 1594980000123, "declare its unit"),
    ],
)
def test_a_value_that_could_be_two_things_is_rejected(tmp_path, kind, value, message):
    with pytest.raises(TidemillError, match=message):
        Copy(tmp_path, f"{{id: int, v: {kind}}}")(bare(value))


@pytest.mark.parametrize(("mode", "expected"), [("text", "1234"), ("base64", "-26588.24")])
def test_the_source_settles_a_doubtful_decimal(tmp_path, mode, expected):
    copy = Copy(tmp_path, "{id: int, v: decimal(2)}", source=f"decimals: {mode}")
    assert copy(bare("1234")) == {1: Decimal(expected)}


def test_canal_is_typed_and_ordered_by_time_offset_and_row(tmp_path):
    copy = Copy(tmp_path, "{id: int, v: bytes}", top="versions: time")
    copy.dump("id,v\n7,\\x00\n8,\\x00\n")
    messages = [
        canal("UPDATE", 2, {"id": "7", "v": "a"}, {"id": "7", "v": "b"}, old=[{"v": ""}] * 2),
        canal("UPDATE", 2, {"id": "9", "v": "c"}, old=[{"id": "8"}]),
        canal("UPDATE", 2, {"id": "9", "v": "\xff"}, old=[{"v": "c"}]),
        canal("DELETE", 1, {"id": "7", "v": "old"}),
    ]
    assert copy(*messages, format="canal") == {7: b"b", 9: b"\xff"}
    with pytest.raises(TidemillError, match="truncated"):
        copy(canal("TRUNCATE", 3) | {"isDdl": True}, format="canal")


@pytest.mark.parametrize("versions", ["binlog", "time"])
def test_maxwells_transactions_and_bootstraps(tmp_path, versions):
    at = {"position": "log.000001:90", "xid": 7, "old": {"v": "x"}}
    updates = [
        maxwell("update", {"id": 1, "v": "first"}, xoffset=0, **at),
        maxwell("update", {"id": 1, "v": "last"}, commit=True, **at),
    ]
    loaded = [maxwell("bootstrap-insert", {"id": key, "v": ["a", "b"]}, ts=99) for key in (1, 2)]
    messages = *(updates if versions == "time" else updates[::-1]), *loaded
    copy = Copy(tmp_path, top=f"versions: {versions}")
    assert copy(*messages, format="maxwell") == {1: "last", 2: "a,b"}


def test_the_position_decides_and_not_the_time(copy):
    later = change("u", 20, {"id": 1, "v": "later"}, ts_ms=1000)
    assert copy(later, change("u", 10, {"id": 1, "v": "earlier"}, ts_ms=9000)) == {1: "later"}


@pytest.mark.parametrize(
    "restart",
    [
        {"file": "log.000001", "ts_ms": 2000},
        {"file": "log.000007", "ts_ms": 2000, "server_id": 2},
        {"file": "log.000007", "ts_ms": 4_000_000},
    ],
)
def test_positions_that_start_again_stop_the_stream_until_a_new_epoch(copy, tmp_path, restart):
    messages = [change("c", 900, {"id": 1, "v": "old log"}, file="log.000007", ts_ms=1000)]
    stream(copy.job, copy.store, log := write_lines(tmp_path / "log", messages))
    messages.append(change("u", 4, {"id": 1, "v": "new log"}, **restart))
    with pytest.raises(TidemillError, match=r"log:2: .* Set `epoch: 1`"):
        stream(copy.job, copy.store, write_lines(log, messages), error_budget=5)

    copying(copy.job, "{id: int, v: str}", top="epoch: 1")
    copy.dump("id,v\n1,new log\n", f"{restart['file']}:5")
    messages.append(change("u", 9, {"id": 1, "v": "since"}, **restart | {"ts_ms": 5_000_000}))
    stream(copy.job, copy.store, write_lines(log, messages))
    assert copy() == {1: "since"}


def test_a_change_from_after_the_snapshot_is_never_dropped_as_stale(copy):
    copy.dump("id,v\n1,a\n", "log.000007:4")
    with pytest.raises(TidemillError, match="started again"):
        copy(change("u", 4, {"id": 1, "v": "b"}, ts_ms=int(time.time() + 600) * 1000))


def test_a_new_key_with_fields_left_out_keeps_the_old_row(copy):
    copy(change("c", 1, {"id": 1, "v": "a"}))
    with pytest.raises(TidemillError, match="the key changes, but fields are left out"):
        copy(change("u", 2, {"id": 2}, {"id": 1}))
    assert copy() == {1: "a"}


def test_a_date_with_its_schema_is_a_date_even_as_text(copy):
    column = {"field": "v", "name": "io.debezium.time.Date"}
    schema = {"fields": [{"field": "after", "fields": [column]}]}
    assert copy({"schema": schema, "payload": change("c", 1, {"id": 1, "v": 18460})}) == {
        1: "2020-07-17"
    }


def test_a_bootstrap_follows_a_first_dump(copy):
    copy.dump("id,v\n1,a\n")
    assert copy(maxwell("bootstrap-insert", {"id": 2, "v": "b"}), format="maxwell") == {
        1: "a",
        2: "b",
    }


def test_the_tables_that_were_skipped_are_named(copy):
    copy(change("c", 1, {"id": 1}, table="tt"))
    assert copy.counts["other:tt"] == 1
