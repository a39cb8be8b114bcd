"""The catalog beside Flink SQL, Pathway and Spark SQL, each with its input laid out to suit it."""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.catalog import Bench
from benchmarks.measure import Cost, Result, cost, medians
from tests.support.shop import COLUMNS, FIELDS, Event, write_lines

PEERS = Path(__file__).parent / "peers"
PATHWAY = "pathway", "opentelemetry-sdk<1.40"  # it imports a name that later ones lack
Row = dict[str, Any]


def peers(bench: Bench) -> Iterator[Result]:
    history = bench.history
    flink = _lay_out(bench, "flink", _for_flink)
    pathway = _lay_out(bench, "pathway", _for_pathway)
    trials = {
        "ours": partial(bench.tidemill, "embedded"),
        "Flink SQL": partial(_run, _python("apache-flink"), "flink", flink, history.after),
        "Pathway": partial(_run, _python(*PATHWAY), "pathway", pathway, history.after),
        "Spark SQL": partial(_run, Path(sys.executable), "spark", history.snapshot, history.before),
    }
    costs = medians(bench.runs, trials)
    full, stream = costs["ours"]
    for name in "Flink SQL", "Pathway":
        ours, [theirs] = full.then(stream), costs[name]
        yield Result(f"full and stream / {name}: time", ours.seconds, theirs.seconds, target=1)
        yield Result(f"full and stream / {name}: heap", ours.megabytes, theirs.megabytes, "MB", 0.5)
    yield Result("full / Spark SQL", full.seconds, costs["Spark SQL"][0].seconds, target=0.5)


def _python(package: str, *limits: str) -> Path:
    """Install a peer into an environment of its own, once."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    python = cache / "tidemill" / "peers" / package / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    subprocess.run([python, "-m", "pip", "install", "-qq", package, *limits], check=True)
    return python


def _lay_out(bench: Bench, name: str, spell: Callable[[Event], list[Row]]) -> Path:
    (folder := bench.folder / name).mkdir()
    for table in FIELDS:
        lines = (bench.history.snapshot / f"{table}.jsonl").read_bytes().splitlines()
        events = [Event(-1, table, None, json.loads(line)) for line in lines]
        events += [event for event in bench.history.events if event.table == table]
        write_lines(folder / f"{table}.jsonl", (row for event in events for row in spell(event)))
    return folder


def _for_flink(event: Event) -> list[Row]:
    if event.op == "u" and "id" in event.old:  # as Debezium itself sends a new key
        return [*_for_flink(event._replace(after=None)), *_for_flink(event._replace(before=None))]
    return [{"op": event.op, "before": event.before, "after": event.after}]


def _for_pathway(event: Event) -> list[Row]:
    rows = {row["id"]: row for row in (event.before, event.after) if row}
    return [
        {"key": key, "number": event.number, "gone": row is not event.after}
        | {field: value for field, value in row.items() if field != "id"}
        for key, row in rows.items()
    ]


def _run(python: Path, name: str, input: Path, expected: dict[int, Row]) -> tuple[Cost]:
    with tempfile.TemporaryDirectory() as output:
        path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
        spent = cost(
            python, PEERS / f"on_{name}.py", input, output, env=os.environ | {"PATH": path}
        )
        rows: Counter[str] = Counter()
        for file in Path(output).glob("[a-z]*"):
            for line in map(json.loads, file.read_bytes().splitlines()):
                row = line.get("after") or line.get("before") or line
                rows[_text(row)] += -1 if line.get("op") == "d" else line.get("diff", 1)
    assert +rows == Counter(map(_text, expected.values())) and not -rows, f"{name} is wrong"
    return (spent,)


def _text(row: Row) -> str:
    colours = row["colours"] or []
    colours = sorted(set(colours.split(",") if isinstance(colours, str) else colours))
    return repr([({"id": row.get("key")} | row | {"colours": colours})[name] for name in COLUMNS])
