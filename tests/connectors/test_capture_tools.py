"""Messages and files in the forms that capture and export tools really give them."""

from datetime import UTC, date, datetime
from decimal import Decimal

import fastavro
import pytest

from tests.support.helpers import append, copying, full, stream, table, write
from tidemill import TidemillError

TEXT, LSN, TIME = "{id: int, v: str}", "versions: lsn", "versions: time"
NOON = datetime(2021, 3, 4, 12, tzinfo=UTC)


def mysql(after, before=None, op="u", pos=9, **source):
    origin = {"connector": "mysql", "db": "shop", "table": "t", "file": "log.1", "pos": pos}
    return {"op": op, "before": before, "after": after, "source": origin | source}


def postgres(after, lsn, op="u", **source):
    origin = {"connector": "postgresql", "db": "shop", "schema": "public", "table": "t", "lsn": lsn}
    return {"op": op, "after": after, "source": origin | source}


def maxwell(kind, data, **more):
    return {"database": "shop", "table": "t", "type": kind, "ts": 5, "data": data, **more}


@pytest.fixture
def streamed(tmp_path, embedded):
    def streamed(messages, fields=TEXT, source="", top="", format=None):
        job = copying(tmp_path, fields, source=source, top=top)
        append(tmp_path / "log", messages)
        stream(job, embedded, tmp_path / "log", format, processes=1)
        return {id: row["v"] for id, row in table(job, embedded).items()}

    return streamed


@pytest.fixture
def dumped(tmp_path, embedded):
    def dumped(fields=TEXT, source="", top="", as_of="0", **files):
        job = copying(tmp_path, fields, source=source, top=top)
        full(job, embedded, write(tmp_path / "files", **files), as_of, processes=1)
        return {id: row["v"] for id, row in table(job, embedded).items()}

    return dumped


def test_columns_in_any_letter_case(streamed):
    assert streamed([mysql({"ID": 1, "V": "a"}), mysql(None, {"Id": 2}, "d")]) == {1: "a"}


def test_flattened_rows(streamed):
    at = {"__table": "t", "__source_file": "log.1"}
    rows = [{"id": id, "v": "a", "op": "mine", "__op": "c", "__pos": id} | at for id in (1, 2)]
    assert streamed([*rows, {"id": 1, "__deleted": "true", "__source_pos": 3} | at]) == {2: "a"}
    with pytest.raises(TidemillError, match=r"add\.fields"):
        streamed([{"id": 1, "v": "b", "__deleted": "false", "__table": "t"}])


@pytest.mark.parametrize("runs", [1, 2])
def test_the_statements_of_a_compressed_transaction_share_an_offset(streamed, runs):
    rows = [{"id": 1, "v": v} for v in "abc"]
    log = [mysql(rows[0], op="c", row=7), mysql(rows[1], rows[0]), mysql(rows[2], rows[1])]
    if runs == 2:
        streamed([log.pop(0)])
    assert streamed(log) == {1: "c"}


def test_an_incremental_snapshot_fills_in_and_beats_no_change(streamed):
    reads = [postgres({"id": id, "v": "read"}, None, "r") for id in (1, 2)]
    assert streamed([postgres({"id": 1, "v": "a"}, 4), *reads], top=LSN) == {1: "a", 2: "read"}


def test_a_transaction_that_was_open_during_debeziums_snapshot(streamed):
    streamed([postgres({"id": id, "v": "read"}, 900, "r", ts_ms=50) for id in (1, 2)], top=LSN)
    log = [postgres({"id": 1, "v": v}, lsn, ts_ms=60) for v, lsn in (("a", 700), ("b", 800))]
    replayed = postgres({"id": 2, "v": "old"}, 600, ts_ms=40)
    assert streamed([*log, replayed], top=LSN) == {1: "b", 2: "read"}


def test_several_writers_of_one_binlog(streamed):
    def by(server, file, time_s):
        return mysql({"id": server, "v": file}, file=file, server_id=server, ts_ms=1000 * time_s)

    assert len(streamed([by(1, "log.5", 1), by(2, "log.4", 2)], top="writers: [1, 2]")) == 2
    with pytest.raises(TidemillError, match="list their ids in `writers`"):
        streamed([by(3, "log.4", 1)], top="writers: [1, 2]")


def test_writers_that_overtake_each_other_in_one_file(streamed):
    def by(server, id, pos):
        return mysql({"id": id, "v": f"by {server}"}, pos=pos, server_id=server, ts_ms=2000 - pos)

    assert streamed([by(1, 1, 900), by(2, 2, 500)]) == {1: "by 1", 2: "by 2"}
    with pytest.raises(TidemillError, match="started again"):
        streamed([by(1, 3, 950), by(2, 3, 400)])


def test_changes_from_before_a_column_was_added(dumped, streamed):
    dumped(as_of="log.1:20", t_csv="id,v\n1,a\n")
    assert streamed([mysql({"id": 1}, pos=19)]) == {1: "a"}
    with pytest.raises(TidemillError, match="give its value in the source's `defaults`"):
        streamed([mysql({"id": 2}, pos=21)])
    assert streamed([], source="defaults: {v: b}") == {1: "a", 2: "b"}


def test_maxwell_leaves_nulls_out(streamed):
    log = [maxwell("insert", {"id": 1}), maxwell("insert", {"id": 2, "v": "a"})]
    log.append(maxwell("update", {"id": 2}, old={"v": "a"}))
    assert streamed(log, top=TIME, format="maxwell") == {1: None, 2: None}


@pytest.mark.parametrize(
    ("column", "number", "text"),
    [("enum('x','it''s')", "2", "it's"), ("SET('x','y','z')", "5", "x,z"), ("text", "2", "2")],
)
def test_canal_numbers_its_enums(streamed, column, number, text):
    message = {"type": "INSERT", "es": 5, "table": "t", "data": [{"id": "1", "v": number}]}
    assert streamed([message | {"mysqlType": {"V": column}}], top=TIME, format="canal") == {1: text}


@pytest.mark.parametrize(
    "placeholder",
    [list(b"__debezium_unavailable_value"), ["b68a35a7-17ad-35b3-af2a-ae46edb4545a"]],
)
def test_a_large_array_that_has_not_changed(streamed, placeholder):
    log = [postgres({"id": 1, "v": [7]}, 1), postgres({"id": 1, "v": placeholder}, 2)]
    assert streamed(log, "{id: int, v: json}", top=LSN) == {1: [7]}


def test_a_truncate_that_comes_only_as_ddl(streamed):
    ddl = {
        "ddl": "/* x */ truncate `t`",
        "databaseName": "shop",
        "source": {"file": "log.1", "pos": 10},
    }
    assert streamed([mysql({"id": 1, "v": "a"}), ddl], source="on_truncate: delete") == {}


def test_one_name_in_two_databases(streamed):
    streamed([mysql({"id": 1, "v": "live"})])
    with pytest.raises(TidemillError, match=r"t is in both shop and test: .*`table: shop\.t`"):
        streamed([mysql({"id": 1, "v": "test"}, pos=10, db="test")])


def test_a_database_that_is_renamed_under_a_row(streamed):
    rows = [{"id": 1, "v": v} for v in "ab"]
    assert streamed([mysql(rows[0]), mysql(rows[1], rows[0], pos=10, db="new")]) == {1: "b"}


def test_a_table_that_looks_like_a_partition(streamed):
    with pytest.raises(TidemillError, match="t_2021_03 may be a partition of t"):
        streamed([postgres({"id": 1, "v": "a"}, 1, table="t_2021_03")], top=LSN)


def test_a_pattern_that_no_table_matches_is_mentioned(streamed, caplog):
    assert streamed([mysql({"id": 1, "v": "a"})], source="table: u_*") == {}
    assert "no table that changed matches u_*, but one is named t" in caplog.text


@pytest.mark.parametrize(
    ("message", "name"),
    [
        (
            {"op": "c", "after": {}, "source": {"connector": "sqlserver", "table": "t"}},
            "SQL Server",
        ),
        ({"op": "c", "after": {}, "source": {"connector": "oracle", "table": "T"}}, "Oracle"),
        ({"op": "c", "after": "{}", "source": {"connector": "mongodb"}}, "MongoDB"),
        ({"data": {"id": 1}, "metadata": {"record-type": "data"}}, "AWS DMS"),
    ],
)
def test_other_databases_are_refused_by_name(streamed, message, name):
    with pytest.raises(TidemillError, match=name):
        streamed([message])


@pytest.mark.parametrize(
    ("kind", "option", "sent", "expected"),
    [
        ("int", "encodings: {v: bit}", "AgA=", 2),
        ("str", "encodings: {v: time}", 61_500_000, "00:01:01.5"),
        ("str", "", 61_000_000, "61000000"),
        ("date", "epoch_is_null: true", 0, None),
        ("date", "infinity: clamp", "-infinity", date.min),
        ("timestamp(s)", "timezone: Europe/Oslo", int(NOON.timestamp()) + 3600, NOON),
        ("timestamp", "timezone: Europe/Oslo", "2021-03-04T12:00:00Z", NOON),
    ],
)
def test_an_option_says_what_a_message_cannot(streamed, kind, option, sent, expected):
    assert streamed([mysql({"id": 1, "v": sent})], f"{{id: int, v: {kind}}}", option) == {
        1: expected
    }


def test_a_snapshot_in_local_time(dumped):
    rows = "id,v\n1,2021-03-04 13:00:00\n2,2021-07-04 14:00:00\n"
    found = dumped("{id: int, v: timestamp}", "timezone: Europe/Oslo", t_csv=rows)
    assert found == {1: NOON, 2: NOON.replace(month=7)}


def test_sparks_csv(dumped, tmp_path):
    part = {"part-00000-1f-c000_csv": 'id,v\n1,"c:\\\\"\n2,"a \\"b\\",\nc"\n3,""\n4,\n'}
    write(tmp_path / "files" / "t", **part)
    with pytest.raises(TidemillError, match="set `dialect` on t to spark"):
        dumped()
    assert dumped(source="dialect: spark") == {1: "c:\\", 2: 'a "b",\nc', 3: "", 4: None}


def test_sqoops_text(dumped, tmp_path):
    (write(tmp_path / "files" / "t") / "part-m-00000").write_text("1,null\n2,a\n")
    with pytest.raises(TidemillError, match="'null' may be null or text"):
        dumped(source="columns: [id, v]")
    assert dumped(source="columns: [id, v], nulls: ['null']") == {1: None, 2: "a"}


def test_mysqldumps_tab(dumped):
    files = {"t_txt": "1\ta\\\tb\n", "t_sql": "create table t (id int, v text);"}
    assert dumped(source="columns: [id, v], dialect: escaped", **files) == {1: "a\tb"}


def test_the_files_of_shards(dumped):
    files = {"t_0_csv": "id,v\n1,a\n", "t_1_csv": "id,v\n2,b\n", "u_csv": "id,v\n3,c\n"}
    assert dumped(source="table: shop.t_*", **files) == {1: "a", 2: "b"}


@pytest.mark.parametrize(
    ("column", "kind", "value"),
    [
        ("float", "float", 1.1),
        ({"type": "long", "logicalType": "timestamp-millis"}, "timestamp", NOON),
        (
            {"type": "bytes", "logicalType": "decimal", "precision": 5, "scale": 2},
            "decimal",
            Decimal("1.50"),
        ),
    ],
)
def test_avro_files(dumped, tmp_path, column, kind, value):
    fields = [{"name": "ID", "type": "int"}, {"name": "v", "type": ["null", column]}]
    with (path := write(tmp_path / "files") / "t.avro").open("wb") as file:
        schema = {"type": "record", "name": "t", "fields": fields}
        fastavro.writer(file, schema, [{"ID": 1, "v": value}, {"ID": 2, "v": None}], "deflate")
    assert dumped(f"{{id: int, v: {kind}}}") == {1: value, 2: None}
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(TidemillError, match="cut short"):
        dumped(f"{{id: int, v: {kind}}}")
