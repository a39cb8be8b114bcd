"""Write docs/reference from the declarations: python -m scripts.reference"""

import ast
import inspect
import json
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import msgspec
import typer
from pydantic import BaseModel

from tidemill import plugins
from tidemill.cli.commands import app
from tidemill.jobfile.schema import job_schema
from tidemill.model import settings, spec
from tidemill.operations import metrics
from tidemill.operations.status import Status
from tidemill.state import layout
from tidemill.state.keys import Cell, Keyspace, Parts

FOLDER = Path(__file__).parent.parent / "docs" / "reference"
NOTICE = "`python -m scripts.reference` writes this page from the code."
SECTIONS = {
    "Top level": spec.JobSpec,
    "`sources`": spec.SourceSpec,
    "A source's `pairs`": spec.PairsSpec,
    "A source's `poll`": spec.PollSpec,
    "Any table, total, variable or rule": spec.Stored,
    "A source's `foreign_keys`": spec.ForeignKeySpec,
    "`upstreams`": spec.UpstreamSpec,
    "`tables`": spec.TableSpec,
    "A step in `chains`": spec.StepSpec,
    "A step with an async executor": spec.Pace,
    "`subchains`": spec.SubchainSpec,
    "`totals`": spec.TotalSpec,
    "`variables`: a window": spec.WindowSpec,
    "`variables`: a formula": spec.FormulaSpec,
    "`rules`: on variables": spec.RuleSpec,
    "`rules`: on absence": spec.AbsenceSpec,
    "`receivers`": spec.ReceiverSpec,
}


def table(heads: str, rows: Iterable[Iterable[str]]) -> str:
    lines = [heads.split(), ["---"] * len(heads.split()), *rows]
    return "\n".join(
        f"| {' | '.join(cell.replace('|', '&#124;') for cell in line)} |" for line in lines
    )


def spelled(value: object, is_required: bool) -> str:
    if is_required:
        return "required"
    if isinstance(value, BaseModel):
        return ""
    if str(value).startswith("python3."):
        return "`python3.X`, as the driver's"
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    return "" if value in (None, "", [], {}) else f"`{value!r}`" if value == " " else f"`{value}`"


def options(model: type[BaseModel]) -> str:
    is_shared = issubclass(model, spec.Stored) and model is not spec.Stored
    rows = (
        (f"`{field.alias or name}`", spelled(field.default, field.is_required()), field.description)
        for name, field in model.model_fields.items()
        if not field.exclude and not (is_shared and name in spec.Stored.model_fields)
    )
    return table("key default meaning", rows)


def job_file() -> Iterator[str]:
    yield (
        "A span of time is written as in `30s`, `5m`, `2h` or `7d`. See also "
        "[Jobs](../concepts/jobs.md)."
    )
    for title, model in SECTIONS.items():
        yield from (f"## {title}", options(model))


def profile() -> Iterator[str]:
    yield from (options(settings.Conf), "## `worker`", options(settings.Tuning))
    yield from ("## `kerberos`", options(settings.Kerberos))
    yield from ("## Each of `streams`", options(settings.NamedStream))
    yield from ("## Each of `dumps`", options(settings.NamedDump))
    for name in "beam", "hadoop", "spark":
        yield from (f"## `{name}`", options(plugins.load("container", name).Params))
    for name in "kafka", "mysql", "postgresql":
        yield from (f"## `{name}`", inspect.getdoc(params := plugins.load("source", name).Params))
        yield from [options(params)] * bool(params.model_fields)


def executors() -> Iterator[str]:
    for name, entry in sorted(plugins.installed("executor").items()):
        if entry.module.startswith("tidemill."):
            yield from (f"## `{name}`", inspect.getdoc(entry.load()), options(entry.load().Params))


def commands() -> Iterator[str]:
    yield (
        "Progress and summaries go to stderr. SIGINT or SIGTERM finishes the batch in hand: a "
        "stream then exits 0, and a dump exits 130. Killing either is safe too."
    )
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        words = [
            (each.name.upper() + "..." * (each.nargs < 0), each.required) for each in arguments
        ]
        usage = " ".join(
            [name, *(word if is_required else f"[{word}]" for word, is_required in words)]
        )
        yield from (f"## `{usage}`", command.help)
        rows = [
            (f"`{each.name.upper()}`", "", each.help)
            if each in arguments
            else (f"`{each.opts[0]}`", spelled(each.default or None, each.required), each.help)
            for each in command.params
            if each.help
        ]
        if rows:
            yield table("option default meaning", rows)


def metric_names() -> Iterator[str]:
    yield "Each has the label `job_name`. See also [Operating](../how-to/operating.md#metrics)."
    yield "## Counters"
    yield "Each also has the label `worker`, which is `dump` for the latest dump."
    counters = metrics.COUNTERS.values()
    yield table(
        "name label meaning",
        ((f"`tidemill_{n}_total`", spelled(label, False), h) for n, label, h in counters),
    )
    yield "## Gauges"
    yield table(
        "name meaning", ((f"`tidemill_{n}`", h) for n, h, _ in metrics.gauges(Status("", 0)))
    )


def stored_format() -> Iterator[str]:
    """A table for each comment that heads declarations, and a row for each with a docstring."""
    yield (
        f"This is format {layout.FORMAT}, which `tidemill/state/layout.py` declares. The number "
        "after a part is its width in bytes; a part of 5 is a hash of names. The structures are in "
        "`tidemill/state/values.py`. [Stores](../concepts/stores.md#reading-the-table) has "
        "output tables."
    )
    for block in inspect.getsource(layout).split("\n# ")[1:]:
        title, _, code = block.partition("\n")
        rows = [
            (f"`{name}`", shape(getattr(layout, name)), " ".join(doc.value.value.split()))
            for first, doc in pairwise(ast.parse(code).body)
            if isinstance(doc, ast.Expr)
            for name in re.findall(r"\w+", ast.unparse(first.targets[0]))
        ]
        if rows:
            yield from (f"## {title.rstrip('.')}", table("name shape meaning", rows))


def shape(declared: object) -> str:
    if isinstance(declared, Cell):
        return f"`{declared.name.decode()}`{content(declared)}"
    if not isinstance(declared, Parts):
        return f"`{declared.decode()}`" if isinstance(declared, bytes) else ""
    is_key = isinstance(declared, Keyspace)
    widths = declared.own_widths if is_key else declared.widths
    parts = [name.replace("_", " ") + f" ({width})" * bool(width) for name, width in widths.items()]
    if not is_key:
        return ", ".join(parts)
    start, cell = declared.start.decode(), declared.cell
    key = f"`{start}` " * bool(start) + (" / " if start.endswith("/") else ", ").join(parts)
    return key.strip() + f"; cell `{cell.name.decode()}`" * bool(cell.name) + content(cell)


def content(cell: Cell) -> str:
    if cell.kind in (bytes, str):
        return ""
    if cell.kind is int:
        return ": a number"
    names = re.findall(r"values\.(\w+)", str(cell.kind))
    many = "a list of " * str(cell.kind).startswith("list")
    codec = "JSON" if cell.codec is msgspec.json else "MessagePack"
    return f": {many}{' or '.join(names) or 'values'}, as {codec}"


def pages() -> dict[Path, str]:
    made = {"Job file": job_file, "Profile": profile, "Executors": executors}
    made |= {"Commands": commands, "Metrics": metric_names, "Format": stored_format}
    return {
        FOLDER / f"{title.lower().replace(' ', '-')}.md": "\n\n".join(
            [f"# {title}", NOTICE, *parts()]
        )
        + "\n"
        for title, parts in made.items()
    } | {FOLDER / "job.schema.json": json.dumps(job_schema(), indent=1) + "\n"}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
