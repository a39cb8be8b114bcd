"""Snapshot files as databases, Hive and spreadsheets really write them."""

import csv
import gzip
import io
import json
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.helpers import CATALOG, catalog_with, copying, full, run, table, write, wrong
from tests.support.shop import FIELDS
from tidemill import TidemillError

ROWS = {1: 'a,"b"\n\tc\\', 2: None, 3: "", 4: "é"}
CSV = 'id,v\n1,"a,""b""\n\tc\\"\n2,\n3,""\n4,é\n'
ESCAPED = '1\ta,"b"\\n\\tc\\\\\n2\t\\N\n3\t\n4\té\n'
NO_HEADER = "columns: [id, v], "


def load(tmp_path, files, source="", fields="{id: int, v: str}"):
    for name, data in files.items():
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        data = data.encode() if isinstance(data, str) else data
        path.write_bytes(gzip.compress(data) if name.lower().endswith(".gz") else data)
    job, store = copying(tmp_path, fields, source=source), str(tmp_path / "store")
    full(job, store, tmp_path / "in", "0", task_bytes=16)
    return {key: row["v"] for key, row in table(job, store).items()}


def parquet(columns, **options):
    pq.write_table(pa.table(columns), file := io.BytesIO(), **options)
    return file.getvalue()


def delimited(rows, fields, **options):
    writer = csv.DictWriter(text := io.StringIO(), fields, **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def mysql_text(rows):
    def spell(value):
        return "\\N" if value is None else str(value).replace("\t", "\\\t").replace("\n", "\\\n")

    return "".join("\t".join(map(spell, row.values())) + "\n" for row in rows)


WRITERS = {
    "csv": lambda rows, fields: delimited(rows, fields).encode(),
    "tsv": lambda rows, fields: delimited(rows, fields, delimiter="\t").encode(),
    "csv.gz": lambda rows, fields: gzip.compress(delimited(rows, fields, delimiter=";").encode()),
    "jsonl.gz": lambda rows, _: gzip.compress("\n".join(map(json.dumps, rows)).encode()),
    "parquet": lambda rows, fields: parquet(
        {f: [r[f] for r in rows] for f in fields}, row_group_size=200
    ),
    "txt": lambda rows, fields: ("\t".join(fields) + "\n" + mysql_text(rows)).encode(),
}


def convert(snapshot, folder, endings):
    folder.mkdir()
    for (name, fields), ending in zip(FIELDS.items(), endings, strict=True):
        rows = list(map(json.loads, (snapshot / f"{name}.jsonl").read_bytes().splitlines()))
        (folder / f"{name}.{ending}").write_bytes(WRITERS[ending](rows, fields))
    return folder


@pytest.mark.parametrize("ending", WRITERS)
def test_the_catalog_in_each_format(ending, history, embedded, tmp_path):
    job = catalog_with(tmp_path, "key: id", "key: id")
    if ending == "txt":
        text = (job / "job.yaml").read_text().replace("{key: id", "{dialect: escaped, key: id")
        write(job, job_yaml=text.replace("    key: id", "    key: id\n    dialect: escaped"))
    full(
        job,
        embedded,
        convert(history.snapshot, tmp_path / "in", [ending] * 4),
        "0",
        task_bytes=5000,
    )
    assert wrong(embedded, history.before) == []


@pytest.mark.parametrize("on", ["hadoop", "spark", "beam"])
def test_every_container_reads_the_formats_alike(on, history, embedded, tmp_path):
    folder = convert(history.snapshot, tmp_path / "in", ["tsv", "parquet", "csv.gz", "jsonl.gz"])
    run("full", CATALOG, "--input", folder, "--as-of", 0, "--on", on, "--store", embedded)
    assert wrong(embedded, history.before) == []


@pytest.mark.parametrize(
    ("files", "source"),
    [
        ({"t.csv": CSV}, ""),
        ({"T.CSV.GZ": "\ufeff" + CSV.replace("id,v", " ID , V ")}, ""),
        ({"t.csv": 'id;v\r\n\r\n1;"a,""b""\n\tc\\"\r\n;\r\n2;\r\n3;""\r\n4;é'}, ""),
        ({"t.csv": "Export of t,\n\n" + CSV}, ""),
        ({"t.csv": CSV.replace("2,\n", "2,\\N\nid,v\n")}, ""),
        ({"t.csv": CSV.replace("2,\n", "2,NULL\n").replace('3,""', "3,")}, "nulls: ['NULL']"),
        ({"t.csv": CSV.removeprefix("id,v\n")}, NO_HEADER),
        ({"t.tsv": 'id\tv\n1\t"a,""b""\n\tc\\"\n2\t\n3\t""\n4\té\n'}, ""),
        ({"t.tsv": ESCAPED}, NO_HEADER + "dialect: escaped"),
        ({"t.txt": ESCAPED.replace("\\n\\t", "\\\n\\\t")}, NO_HEADER + "dialect: escaped"),
        (
            {
                "t/a.csv": CSV[: CSV.index("3,")],
                "t/b/c.jsonl": '{"id": 4, "v": "é"}',
                "t/d.csv": 'v,id\n"",3',
                "t/_SUCCESS": "",
            },
            "",
        ),
        (
            {
                "t.jsonl": "\ufeff"
                + "\r\n\r\n".join(json.dumps({"id": k, "v": v}) for k, v in ROWS.items())
            },
            "",
        ),
        (
            {"t/000000_0": parquet({"ID": list(ROWS), "V": list(ROWS.values())}), "t/.x.crc": "?"},
            "",
        ),
    ],
)
def test_the_same_rows(tmp_path, files, source):
    assert load(tmp_path, files, source) == ROWS


def test_hives_text_and_partitions(tmp_path):
    files = {
        "t/v=a%2Fb/000000_0": '1\x01"x\\\n',
        "t/v=__HIVE_DEFAULT_PARTITION__/000000_0.gz": "2\x01\\N\n",
    }
    assert load(tmp_path, files, "columns: [id, w]", "{id: int, w: str, v: str}") == {
        1: "a/b",
        2: None,
    }
    assert [row["w"] for row in table(tmp_path, str(tmp_path / "store")).values()] == ['"x\\', None]


@pytest.mark.parametrize(
    ("kind", "column", "expected"),
    [
        ("decimal(2)", pa.array([Decimal("1.5")], pa.decimal128(9, 1)), Decimal("1.50")),
        ("float", pa.array([1.1], pa.float32()), 1.1),
        ("str", pa.array(["é".encode()]), "é"),
        ("str", pa.array(["a"]).dictionary_encode(), "a"),
        (
            "timestamp",
            pa.array([10**18 + 1999], pa.timestamp("ns", "Asia/Tokyo")),
            datetime(2001, 9, 9, 1, 46, 40, 1, UTC),
        ),
        ("json", pa.array([[("k", [1])]], pa.map_(pa.string(), pa.list_(pa.int8()))), {"k": [1]}),
    ],
)
def test_parquets_types(tmp_path, kind, column, expected):
    files = {"t.parquet": parquet({"id": [1], "v": column})}
    assert load(tmp_path, files, fields=f"{{id: int, v: {kind}}}") == {1: expected}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"u.csv": CSV}, "no file named 't'"),
        ({"t.csv": ""}, "no rows of t"),
        ({"t.csv": CSV[:12]}, r"t\.csv:2: broken quoting, or a file cut short"),
        ({"t.csv": "id,v\n1,a\n2"}, r"t\.csv:3: the row has 1 fields"),
        (
            {"t.jsonl": '{"id": 1, "v": "a"}\n' * 3 + '{"id": 2, "v'},
            r"t\.jsonl:4: expected one whole",
        ),
        ({"t.parquet": parquet({"id": [1], "v": ["a"]})[:-9]}, "is cut short"),
        ({"t.csv": CSV, "_counts.json": '{"t": 5}'}, "4 rows, but _counts.json says 5"),
        ({"t.csv": CSV.encode("utf-16")}, "not UTF-8"),
        ({"t.csv": CSV.encode("latin-1")}, "not UTF-8"),
        ({"t.csv": "id,w\n1,a\n"}, "no column named 'v'"),
        ({"t.parquet": parquet({"id": [1]})}, "no column named 'v'"),
        ({"t.jsonl": '{"id": 1, "vv": "a"}'}, "did you mean 'vv'"),
        ({"t.tsv": ESCAPED}, "list the file's columns in `columns`"),
        ({"t.tsv": "id\tv\n1\ta\\tb\n"}, r"t\.tsv:2: this backslash .* set `dialect`"),
        ({"t.tsv": 'id\tv\n1\t"Heroes"\n'}, "this quote .* set `dialect`"),
        ({"t.csv": "id,v\n1,NULL\n"}, "'NULL' may be null or text"),
        ({"t.csv": "id,v\n1,\\N\n2,\n"}, "may be null or text"),
        ({"t.csv": "id,v\n1.2E+15,a\n"}, "not a valid int"),
        ({"t.xlsx": "PK"}, "a snapshot file ends in"),
    ],
)
def test_a_message_names_the_cause(tmp_path, files, message):
    with pytest.raises(TidemillError, match=message):
        load(tmp_path, files)


def test_a_gzip_that_is_cut_short_is_refused(tmp_path, embedded):
    write(tmp_path / "in", **{"t.csv_gz": gzip.compress(CSV.encode())[:-5]})
    with pytest.raises(TidemillError, match="ended before the end"):
        full(copying(tmp_path, "{id: int, v: str}"), embedded, tmp_path / "in", "0")


@pytest.mark.parametrize(
    ("name", "text", "source", "expected"),
    [
        ("t.csv", 'id, v\n1, a\n2, "b, c"\n3, \n', "", {1: "a", 2: "b, c", 3: None}),
        ("t.csv", "id,v\n1, a\n", "", {1: " a"}),
        ("t.csv", '"id","v"\n"1",""\n', 'nulls: [""]', {1: None}),
        ("t.csv", '"id","v"\n"1",""\n', "dialect: quoted", {1: ""}),
        ("t.jsonl", '{"id": 1, "v": "a"}\n{"ID": 2, "V": "b"}\n', "", {1: "a", 2: "b"}),
    ],
)
def test_padding_quoted_nulls_and_letter_case(tmp_path, name, text, source, expected):
    assert load(tmp_path, {name: text}, source) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", '"id","v"\n"1",""\n', "may be null or text"),
        ("t.json", '[\n{"id": 1, "v": "a"}\n]\n', "not an array"),
    ],
)
def test_quoted_nulls_and_arrays_are_named(tmp_path, name, text, message):
    with pytest.raises(TidemillError, match=message):
        load(tmp_path, {name: text})
