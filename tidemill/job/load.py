"""Read a job file, and report every mistake in it at once."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tidemill.errors import JobError, unknown
from tidemill.job.chain import ChainChecker
from tidemill.job.code import Code
from tidemill.job.document import Document, Where
from tidemill.job.model import Chain, Job, Source, Step, Table
from tidemill.job.spec import JobSpec, SourceSpec, SubchainSpec, TableSpec
from tidemill.job.subchains import lay_out


def load_job(path: str | Path) -> Job:
    """Load a job from its file or its folder, or raise JobError with all of its mistakes."""
    file = Path(path) / "job.yaml" if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise JobError(f"{file}: no such job file")
    document = Document(file)
    spec = document.validate(JobSpec, document.data)
    sources = {
        name: _source(document, name, raw) for name, raw in _section(document.data, "sources")
    }
    tables = {
        name: _table(document, name, raw, sources)
        for name, raw in _section(document.data, "tables")
    }
    code = Code(file.parent)
    subchains = {
        name: document.validate(SubchainSpec, raw, ("subchains", name))
        for name, raw in _section(document.data, "subchains")
    }
    chains = {}
    for root, raw in _section(document.data, "chains"):
        if root not in sources:
            document.report(("chains", root), unknown("source", root, sources), at_key=True)
        if isinstance(raw, dict):
            steps = dict(lay_out(document, subchains, raw, ("chains", root), {root: root}))
            chains[root] = ChainChecker(document, code, sources, tables, root).check(steps)
    _check_written(document, tables, chains)
    data = _data_files(document, spec.files if spec else [])
    document.raise_problems()

    assert spec
    checked = {name: source for name, source in sources.items() if source}
    return Job(
        path=file.resolve(),
        name=spec.name,
        versions=spec.versions,
        epoch=spec.epoch,
        sources=checked,
        tables={name: table for name, table in tables.items() if table},
        chains={root: Chain(checked[root], steps) for root, steps in chains.items()},
        logic=_digest(spec, code, data),
        files=(file.resolve(), *code.paths, *data),
        imports=frozenset(code.imports | set(spec.requires)),
    )


def _section(data: Any, name: str) -> Iterable[tuple[str, Any]]:
    section = data.get(name) if isinstance(data, dict) else None
    return [(str(k), v) for k, v in section.items()] if isinstance(section, dict) else ()


def _source(document: Document, name: str, raw: Any) -> Source | None:
    spec = document.validate(SourceSpec, raw, ("sources", name))
    if spec and _is_key(document, ("sources", name), spec.key, spec.fields):
        return Source(name, spec)
    return None


def _table(
    document: Document, name: str, raw: Any, sources: Mapping[str, Source | None]
) -> Table | None:
    where = "tables", name
    if not (spec := document.validate(TableSpec, raw, where)):
        return None
    if spec.row_per not in sources:
        document.report((*where, "row_per"), unknown("source", spec.row_per, sources))
    if not (root := sources.get(spec.row_per)):
        return None
    start = ", ".join(f"{field}: {root.types[field].name}" for field in root.key.fields)
    if not spec.key and not spec.fields.keys() >= set(root.key.fields):
        message = f"a row needs the key of {root.name}: add {start}, or name its fields in `key`"
        document.report((*where, "fields"), message)
    elif _is_key(document, where, spec.key or root.key.fields, spec.fields):
        table = Table(name, spec, root)
        if table.key.classes[: len(root.key.classes)] == root.key.classes:
            return table
        document.report((*where, "key"), f"the key must begin with that of {root.name} ({start})")
    return None


def _is_key(
    document: Document, where: Where, key: Iterable[str], fields: Mapping[str, str]
) -> bool:
    valid = True
    for index, field in enumerate(key):
        if fields.get(field, "json") == "json":
            missing = unknown("field", field, fields)
            message = f"the json field {field!r} cannot be a key" if field in fields else missing
            document.report((*where, "key", index), message)
            valid = False
    return valid


def _check_written(
    document: Document, tables: Iterable[str], chains: Mapping[str, Iterable[Step]]
) -> None:
    written = {step.table for steps in chains.values() for step in steps}
    # A `put` with a mistake of its own has been reported already.
    named = {
        str(step["table"])
        for steps in (
            *(steps for _, steps in _section(document.data, "chains")),
            *(
                s.get("steps")
                for _, s in _section(document.data, "subchains")
                if isinstance(s, dict)
            ),
        )
        for step in (steps.values() if isinstance(steps, dict) else ())
        if isinstance(step, dict) and "table" in step
    }
    for name in set(tables) - written - named if named <= set(tables) else ():
        message = f"no step writes {name!r}; add {{use: put, input: ..., table: {name}}}"
        document.report(("tables", name), message, at_key=True)


def _data_files(document: Document, patterns: Iterable[str]) -> list[Path]:
    folder, found = document.path.parent.resolve(), set()
    for index, pattern in enumerate(patterns):
        inside = Path(pattern).parts and not (pattern.startswith("/") or ".." in pattern)
        if not (
            files := [path for path in folder.glob(pattern) if path.is_file()] if inside else []
        ):
            document.report(("files", index), f"no file in the job's folder matches {pattern!r}")
        found.update(files)
    return sorted(found)


def _digest(spec: JobSpec, code: Code, data: Iterable[Path]) -> str:
    fields = {name: source["fields"] for name, source in spec.sources.items()}
    steps = [spec.chains, spec.subchains]
    text = json.dumps([fields, spec.tables, steps, sorted(code.texts.items())], default=str)
    digest = hashlib.sha256(text.encode())
    for path in data:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
