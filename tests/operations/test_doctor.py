from tests.support.helpers import CATALOG, run, write
from tests.support.receivers import sending_catalog


def test_it_tries_inputs_and_receivers_before_any_load(tmp_path, embedded):
    job = sending_catalog(tmp_path / "job", copy=f"sqlite:///{tmp_path}/missing/copy.db")
    partial = write(tmp_path / "partial", item_jsonl="")
    (partial / "_as_of").write_text("0")
    (garbage := tmp_path / "garbage").write_text("garbage\n")
    inputs = (
        CATALOG / "sample/snapshot",
        CATALOG / "sample/changes-shuffled.jsonl",
        partial,
        garbage,
    )
    options = (word for each in inputs for word in ("--input", each))
    lines = run("doctor", job, "--store", embedded, *options, status=1).stdout.splitlines()
    assert [line.split()[0] for line in lines if " input" in line[:12]] == [
        "ok",
        "ok",
        "FAIL",
        "FAIL",
    ]
    assert any(line.startswith("FAIL  receiver copy") for line in lines)
    assert lines[-1].startswith("ok    engine local")
