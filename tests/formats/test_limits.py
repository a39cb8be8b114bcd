"""Input past the limits is refused quickly, and no input gives an error that is not ours."""

import gzip
import io
import json
import random
import resource
import sys
from contextlib import suppress

import pytest

from tests.support.helpers import copying, full, run, stream, table, write
from tests.support.messages import bare, canal, maxwell, with_schema
from tests.support.shop import write_lines
from tidemill import TidemillError, load_job
from tidemill.connectors.files.delimited import Delimited
from tidemill.connectors.files.jsonl import JsonLines
from tidemill.formats.decoder import FORMATS, Decoder
from tidemill.formats.message import Message
from tidemill.formats.statements import effect
from tidemill.model.change import parse_position, upsert
from tidemill.model.limits import MAX_RECORD_BYTES

TYPES = [
    "int",
    "float",
    "decimal",
    "decimal(2)",
    "str",
    "bool",
    "bytes",
    "date",
    "timestamp(ms)",
    "json",
]
ODD = [None, True, -1, 2**70, 1e308, "", "x", "\0", "1e999999999", "NaN", "AAAA", "9999-99-99", "٣"]
ODD += [
    [],
    {},
    [None],
    [[1]],
    {"scale": 10**30, "value": "AA=="},
    {"scale": "x", "value": 1},
    "0001-01-01T00:00+14:00",
]


@pytest.mark.parametrize(
    ("name", "start"), [("t.csv", b"id,v\n1,"), ("t.csv", b'id,v\n1,"'), ("t.jsonl", b"")]
)
def test_an_endless_record_is_refused_under_a_memory_cap(name, start, embedded, tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (400 << 20, 400 << 20))

    block = gzip.compress((b"x" * 1023 + (b"\n" if start.endswith(b'"') else b"x")) * 4096)
    write(tmp_path / "in", **{f"{name}_gz": gzip.compress(start) + block * 150})
    command = (
        "full",
        copying(tmp_path, "{id: int, v: str}"),
        "--input",
        tmp_path / "in",
        "--as-of",
        0,
    )
    options = {"preexec_fn": cap} if sys.platform == "linux" else {}
    assert "limit of 8 MiB" in run(*command, "--store", embedded, status=1, **options).stderr


def test_a_record_just_under_the_limit_is_stored(location, tmp_path):
    job, text = copying(tmp_path, "{id: int, v: str}"), "x" * (MAX_RECORD_BYTES - 100)
    full(job, location, write(tmp_path / "in", t_csv=f"id,v\n1,{text}\n"), "0")
    assert len(table(job, location)[1]["v"]) == len(text)


def test_a_stream_passes_a_line_past_the_limit_within_its_budget(embedded, tmp_path):
    job = copying(tmp_path, "{id: int, v: str}")
    log = write_lines(tmp_path / "log", [bare("x" * 3 * MAX_RECORD_BYTES), bare("a")])
    with pytest.raises(TidemillError, match=r"log:1: .* limit of 8 MiB"):
        stream(job, embedded, log)
    assert stream(job, embedded, log, error_budget=1)["rejected"] == 1
    assert table(job, embedded) == {1: {"id": 1, "v": "a"}}


@pytest.mark.parametrize(
    ("key", "depth", "message"),
    [("k" * 501, 1, "the limit is 500"), ("k", 101, "limit of 100"), ("k", 10**5, "limit of 100")],
    ids=["key", "nesting", "far deeper"],
)
def test_long_keys_and_deep_nesting_are_refused(key, depth, message, embedded, tmp_path):
    def dump(key, depth):
        line = f'{{"id": "{key}", "v": {"[" * depth}{"]" * depth}}}'
        return full(job, embedded, write(tmp_path / "in", t_jsonl=line), "0")

    job = copying(tmp_path, "{id: str, v: json}")
    with pytest.raises(TidemillError, match=message):
        dump(key, depth)
    assert dump("k" * 490, 100)["written"] == 1


def mutated(node, dice):
    if dice.random() < 0.06:
        return dice.choice(ODD)
    if isinstance(node, dict):
        return {name: mutated(value, dice) for name, value in node.items() if dice.random() > 0.02}
    return [mutated(each, dice) for each in node] if isinstance(node, list) else node


@pytest.mark.parametrize("kind", TYPES)
def test_any_message_gives_changes_or_our_error(kind, tmp_path):
    dice, decoded = random.Random(kind), 0
    names = "x.Decimal", "x.Bits", "x.MicroTime", "x.Timestamp"
    for versions in "binlog", "lsn", "time":
        job = load_job(copying(tmp_path, f"{{id: int, v: {kind}}}", top=f"versions: {versions}"))
        for value in ODD * 12:
            row = {"id": 1, "v": value}
            messages = [
                dice.choice([bare(value), with_schema(value, dice.choice(names), scale="2")]),
                canal("UPDATE", 1, row, old=[{"id": "2"}]),
                maxwell("update", row, position="log.1:4", xoffset=0, old={"id": 2}),
            ]
            for format, message in zip(FORMATS, messages, strict=True):
                with suppress(TidemillError):
                    data = json.dumps(mutated(message, dice)).encode()
                    decoded += len(
                        Decoder(job, format, job.upstreams[""]).decode(Message(data, ""))
                    )
    assert decoded


@pytest.mark.parametrize("dialect", ["null", "quoted", "escaped", "plain"])
def test_any_file_gives_records_or_our_error(dialect, tmp_path):
    job = copying(tmp_path, "{id: int, v: str}", source=f"dialect: {dialect}, columns: [id, v]")
    source, dice, read = load_job(job).source("t"), random.Random(dialect), 0
    pieces = [
        *b'id v 1 , ; " "" \\ \\N { } : [ \xff \x00 \x01'.split(),
        b"\t",
        b"\n",
        b"\r",
        b"id,v\n",
        b"1,a\n",
    ]
    for _ in range(1500):
        data = b"".join(dice.choices(pieces, k=dice.randint(0, 14)))
        for reader in (
            Delimited(io.BytesIO(data), source, source.types),
            JsonLines(io.BytesIO(data), (), 0, None),
        ):
            with suppress(TidemillError):
                read += len([upsert(source, raw, b"") for raw in reader if isinstance(raw, dict)])
        with suppress(TidemillError):
            parse_position(data.decode("latin-1"), dice.choice(["binlog", "lsn", "time"]))
        assert effect(data.decode("latin-1"), "d", "d", "t", ["v"]) == "none"
    assert read
