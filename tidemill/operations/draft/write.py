"""Write a drafted job's folder."""

import io
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from tidemill.core.database import Database
from tidemill.core.source import source_class
from tidemill.model.errors import InputError
from tidemill.model.records import Record
from tidemill.operations.draft.plan import Plan
from tidemill.operations.draft.schema import survey_database
from tidemill.operations.draft.survey import Surveyed, survey

EXAMPLE = {
    "customer.csv": "id,name,country\n1,North Traders,NO\n2,South Supplies,\n",
    "purchase.csv": "id,customer_id,total\n1,1,19.90\n2,1,5.00\n3,2,0.99\n",
}
ANY_KEY = {"str": "1", "bytes": b"1", "date": "2020-01-01", "timestamp": "2020-01-01"}
HEADING = """\
# Drafted from {}. Check the keys and the types, and take out the
# fields that you do not need: each one is mirrored.
"""
STEPS = """\
def build_row(
{parameters}):
    \"\"\"A lookup gives None where there is no row. Equal inputs must give equal results.\"\"\"
    return {{
{columns}    }}
"""
TEST = """\
from pathlib import Path

from tidemill.testing import Sandbox, check_parity

JOB = Path(__file__).parent


def test_a_row_needs_nothing_but_its_key():
    with Sandbox(JOB) as sandbox:
        sandbox.upsert({root!r}, {key!r})
        assert len(sandbox.rows({table!r})) == 1


def test_the_stream_equals_a_full_dump():
    check_parity(JOB, JOB / "sample")
"""


def new_job(folder: Path, input: str | None, root: str | None) -> Plan:
    if not re.fullmatch(r"[A-Za-z_][\w-]{0,99}", name := folder.resolve().name, re.ASCII):
        raise InputError(
            f"{name!r} cannot name a job: use letters, digits, _ and -, a letter first"
        )
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists; choose another name")
    with tempfile.TemporaryDirectory(prefix="tidemill-") as example:
        for file, text in EXAMPLE.items():
            Path(example, file).write_text(text, encoding="utf-8")
        is_database = input and issubclass(source_class(input)[1], Database)
        tables, versions = (
            survey_database(input) if input and is_database else (survey(input or example), "")
        )
        plan = Plan(tables, root, versions)

    if not plan.root.rows:  # as in a new database
        plan.root.rows.append(
            dict.fromkeys(plan.root.fields)
            | {f: ANY_KEY.get(plan.root.fields[f], 1) for f in plan.root.key}
        )
    sample, columns = plan.sample(), list(plan.columns())
    key = msgspec.to_builtins({field: plan.root.rows[0][field] for field in plan.root.key})
    files = {
        "job.yaml": HEADING.format(
            "the database's schema" if versions else "up to 100,000 rows of each file"
        )
        + _yaml(_job(name, plan)),
        "steps.py": STEPS.format(
            parameters="".join(
                f"    {n},\n" for n in (plan.parameter, *(j.name for j in plan.joins))
            ),
            columns="".join(f"        {column!r}: {code},\n" for column, _, code in columns),
        ),
        f"test_{name.replace('-', '_')}.py": TEST.format(root=plan.root.name, key=key, table=name),
        ".gitignore": ".tidemill/\n",
        "sample/_as_of": "0\n",
        **{f"sample/{source}.jsonl": _lines(rows) for source, rows in sample.items()},
    }
    try:
        (folder / "sample").mkdir(parents=True)
        for file, text in files.items():
            (folder / file).write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(str(error)) from None
    return plan


def _job(name: str, plan: Plan) -> dict[str, Any]:
    root = plan.root.name
    steps = {
        join.name: _inline(
            {"use": join.use, "input": join.input, "source": join.table.name, "by": join.by}
        )
        for join in plan.joins
    }
    steps["row"] = _inline({"use": "steps:build_row", "input": [root, *steps]})
    steps["save"] = _inline({"use": "put", "input": "row", "table": name})
    tables = plan.root, *(join.table for join in plan.joins)
    return {
        "name": name,
        **({"versions": plan.versions} if plan.versions else {}),
        "expressions": "sql",
        "sources": {table.name: _source(table) for table in tables},
        "tables": {name: {"row_per": root, "fields": {n: kind for n, kind, _ in plan.columns()}}},
        "chains": {root: steps},
    }


def _source(table: Surveyed) -> dict[str, Any]:
    upstream = {"table": table.file} if table.file != table.name else {}
    key = table.key[0] if len(table.key) == 1 else _inline(table.key)
    return {**upstream, "key": key, "fields": table.fields}


def _inline(value: dict[str, Any] | list[str]) -> Any:
    node = CommentedMap(value) if isinstance(value, dict) else CommentedSeq(value)
    node.fa.set_flow_style()
    return node


def _yaml(data: dict[str, Any]) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 200
    yaml.dump(data, text)
    return text.getvalue()


def _lines(rows: Iterable[Record]) -> str:
    return msgspec.json.Encoder().encode_lines(rows).decode()
