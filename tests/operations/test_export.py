import csv
import json
import uuid
from decimal import Decimal

import pyarrow.parquet as pq
import pytest

from tests.support.helpers import CATALOG, copying, driver, full, run, table, write
from tests.support.receivers import EVERY_TYPE, NASTY, ODD_ROWS
from tests.support.shop import write_lines
from tidemill import TidemillError, open_store
from tidemill.operations.export import export


@pytest.fixture
def job(tmp_path, embedded):
    job = copying(tmp_path / "job", json.dumps(EVERY_TYPE))
    rows = [
        *ODD_ROWS,
        *({"id": str(n), "more": json.dumps(v)} for n, v in enumerate(("12", "", 5))),
    ]
    full(job, embedded, write_lines(write(tmp_path / "in") / "t.jsonl", rows).parent, "0")
    return job


def exported(job, location, format, folder, **tuning):
    with driver(job, location, **tuning) as each:
        [schema] = each.state.job.tables.values()
        export(each, schema, format, str(folder))
    return folder


@pytest.mark.parametrize("format", ["parquet", "csv", "jsonl"])
def test_full_reads_an_export_back(tmp_path, embedded, job, format):
    folder = exported(job, embedded, format, tmp_path / "out")
    second = copying(tmp_path / "second", json.dumps(EVERY_TYPE), source="table: out")
    full(second, f"{embedded}2", folder, "0")
    assert table(second, f"{embedded}2") == table(job, embedded)


def test_parquet_is_typed(tmp_path, embedded, job):
    read = pq.read_table(exported(job, embedded, "parquet", tmp_path / "out"))
    kinds = [str(read.schema.field(name).type) for name in ("d", "cents", "day", "at")]
    assert kinds == [
        "decimal128(38, 10)",
        "decimal128(38, 2)",
        "date32[day]",
        "timestamp[us, tz=UTC]",
    ]
    assert Decimal(ODD_ROWS[0]["d"]) in read["d"].to_pylist()


def test_a_spreadsheet_runs_no_cell(tmp_path, embedded, job):
    [part] = exported(job, embedded, "csv", tmp_path / "out").glob("part-*")
    with part.open(newline="", encoding="utf-8") as file:
        rows = {row["id"]: row for row in csv.DictReader(file)}
    assert rows[f"'{NASTY}"]["n"] == str(-(2**63))


def test_the_folder_appears_whole_or_not_at_all(tmp_path, embedded, job):
    before = set(tmp_path.iterdir())
    with open_store(embedded) as store:
        store.replace("out", {b"zz": {b"id": b"zz", b"n": b"many"}}, store.ticket("copy.state"))
    with pytest.raises(TidemillError, match="zz"):
        exported(job, embedded, "parquet", tmp_path / "out")
    assert set(tmp_path.iterdir()) == before
    with pytest.raises(TidemillError, match="is not empty"):
        exported(job, embedded, "csv", job)


@pytest.mark.parametrize(
    "on", ["local", "beam", "spark", pytest.param("hadoop", marks=pytest.mark.slow)]
)
def test_each_container_writes_the_parts(tmp_path, embedded, history, on):
    full(CATALOG, embedded, history.snapshot)
    site = "--store", embedded, "--on", on, "--output", tmp_path / "out"
    run("export", CATALOG, "catalog", "--format", "parquet", *site)
    rows = pq.read_table(tmp_path / "out").to_pylist()
    assert len(rows) == len(history.before)
    assert {r["id"]: r | {"colours": json.loads(r["colours"])} for r in rows} == history.before


@pytest.mark.services
@pytest.mark.parametrize("on", ["local", pytest.param("hadoop", marks=pytest.mark.slow)])
def test_to_hdfs_and_back(tmp_path, hbase, embedded, on):
    job = copying(tmp_path / "job", json.dumps(EVERY_TYPE))
    full(job, hbase, write_lines(write(tmp_path / "in") / "t.jsonl", ODD_ROWS).parent, "0")
    folder = f"hdfs://127.0.0.1/tmp/{uuid.uuid4().hex}/out"
    site = "--store", hbase, "--conf", "cluster", "--on", on
    run("export", job, "out", "--format", "parquet", "--output", folder, *site)
    second = copying(tmp_path / "second", json.dumps(EVERY_TYPE), source="table: out")
    full(second, embedded, folder, "0")
    assert table(second, embedded) == table(job, hbase)
