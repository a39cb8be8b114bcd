"""Read a job file, and report every mistake in it at once."""

import graphlib
import hashlib
import json
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from tidemill.jobfile.chain import ChainChecker
from tidemill.jobfile.code import Code
from tidemill.jobfile.document import Document
from tidemill.jobfile.outputs import check_outputs
from tidemill.jobfile.sources import check_foreign_keys
from tidemill.jobfile.subchains import lay_out
from tidemill.jobfile.tables import Tables
from tidemill.jobfile.variables import Variables
from tidemill.model.errors import JobError, unknown
from tidemill.model.job import Chain, Job, Step
from tidemill.model.spec import JobSpec, ReceiverSpec, SubchainSpec
from tidemill.model.upstreams import Upstream

TIMING = "time", "arrived", "lateness"


def load_job(path: str | Path) -> Job:
    """Load a job from its file or its folder, or raise JobError with all of its mistakes."""
    file = job_file(path)
    document, code = Document(file), Code(file.parent)
    spec = document.validate(JobSpec, document.data)
    known = Tables(document)
    variables = Variables(known)
    known.check_all()
    chains = _chains(document, code, known)
    _check_written(document, document.section("tables"), chains)
    levels = _levels(document, known, chains)
    receivers = {
        name: document.validate(ReceiverSpec, raw, ("receivers", name))
        for name, raw in document.section("receivers").items()
    }
    if spec and not known.tables:
        document.report((), "the job writes nothing: give `tables`, `totals` or `variables`")
    check_outputs(document, code, known, receivers)
    check_foreign_keys(document, known.inputs)
    upstreams = _upstreams(document, spec, known) if spec else {}
    data = _data_files(document, spec.files if spec else [])
    document.raise_problems()

    assert spec
    read = [step.read.source for steps in chains.values() for step in steps if step.read]
    sources = {name: each for name in (*known.inputs, *chains, *read) if (each := known[name])}
    return Job(
        path=file.resolve(),
        name=spec.name,
        position_kind=spec.versions,
        epoch=spec.epoch,
        sources=sources,
        tables={name: table for name, table in known.tables.items() if table},
        chains={root: Chain(sources[root], steps) for root, steps in chains.items()},
        logic=_digest(spec, code, data),
        files={path: path.stat().st_mtime_ns for path in (file.resolve(), *code.paths, *data)},
        imports=frozenset(code.imports | set(spec.requires)),
        levels=levels,
        shards=spec.shards,
        nodes=variables.nodes,
        absences=variables.absences,
        receivers={name: receiver for name, receiver in receivers.items() if receiver},
        upstreams=upstreams,
    )


def job_file(path: str | Path) -> Path:
    file = Path(path) / "job.yaml" if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise JobError(f"{file}: no such job file")
    return file


def just_its_name(path: str | Path) -> Job | None:
    """Return enough of a job that does not load to find its state."""
    file = job_file(path)
    name = re.search(rb"^name:\W*([\w-]+)", file.read_bytes(), re.MULTILINE)
    return name and Job(file.resolve(), name[1].decode(), "", 0, {}, {}, {}, "", {}, frozenset())


def _upstreams(document: Document, spec: JobSpec, known: Tables) -> dict[str, Upstream]:
    found = {
        name: Upstream(name, each.versions, each.epoch, each.format, tuple(each.writers))
        for name, each in ({"": spec} | spec.upstreams).items()
    }
    for key in {"versions", "writers"} & spec.model_fields_set if spec.upstreams else ():
        document.report((key,), f"with `upstreams`, each has its own `{key}`", at_key=True)
    used = {name for source in known.inputs.values() if source for name in source.upstreams}
    for name in spec.upstreams if all(known.inputs.values()) else ():
        if name not in used:
            document.report(("upstreams", name), "no source has this upstream", at_key=True)
        if [each.tag for each in found.values()].count(found[name].tag) > 1:
            problem = "by chance, this name has the hash of another: choose a different one"
            document.report(("upstreams", name), problem, at_key=True)
    return found


def _chains(document: Document, code: Code, known: Tables) -> dict[str, tuple[Step, ...]]:
    subchains = {
        name: document.validate(SubchainSpec, raw, ("subchains", name))
        for name, raw in document.section("subchains").items()
    }
    declared = {name: known.tables[name] for name in document.section("tables")}
    chains: dict[str, tuple[Step, ...]] = {}
    for root, raw in document.section("chains").items():
        if root not in known:
            document.report(("chains", root), unknown("source", root, known), at_key=True)
        if isinstance(raw, dict):
            steps = dict(lay_out(document, subchains, raw, ("chains", root), {root: root}))
            chains[root] = ChainChecker(document, code, known, declared, root).check(steps)
    for root, more in known.steps.items():
        chains[root] = tuple(sorted([*chains.get(root, ()), *more], key=lambda step: step.round))
    return chains


def _levels(
    document: Document, known: Tables, chains: Mapping[str, Iterable[Step]]
) -> list[list[str]]:
    written = ((step.table, root) for root, steps in chains.items() for step in steps)
    writers = {table: root for table, root in written if table not in known.inputs}
    sorter = graphlib.TopologicalSorter[str]()
    for root, steps in chains.items():
        read = [root, *(step.read.source for step in steps if step.read)]
        sorter.add(root, *(writers[name] for name in read if name in writers))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(error.args[1])
        message = f"these chains read each other's tables, or their own: {cycle}"
        document.report(("chains", error.args[1][0]), message, at_key=True)
    levels = []
    while ready := sorter.get_ready():
        levels.append(list(ready))
        sorter.done(*ready)
    return levels


def _check_written(
    document: Document, tables: Collection[str], chains: Mapping[str, Iterable[Step]]
) -> None:
    written = {step.table for steps in chains.values() for step in steps}
    # A `put` with a mistake of its own has been reported already.
    named = {
        str(step["table"])
        for steps in (
            *document.section("chains").values(),
            *(s.get("steps") for s in document.section("subchains").values() if type(s) is dict),
        )
        for step in (steps.values() if isinstance(steps, dict) else ())
        if isinstance(step, dict) and "table" in step
        if step.get("use") == "put" or str(step["table"]) in tables
    }
    for name in set(tables) - written - named if named <= set(tables) else ():
        message = f"no step writes {name!r}; add {{use: put, input: ..., table: {name}}}"
        document.report(("tables", name), message, at_key=True)


def _data_files(document: Document, patterns: Iterable[str]) -> list[Path]:
    folder, found = document.path.parent.resolve(), set()
    for index, pattern in enumerate(patterns):
        inside = Path(pattern).parts and not (pattern.startswith("/") or ".." in pattern)
        matches = (path for path in (folder.glob(pattern) if inside else ()) if path.is_file())
        if not (files := [p for p in matches if ".tidemill" not in p.relative_to(folder).parts]):
            document.report(("files", index), f"no file in the job's folder matches {pattern!r}")
        found.update(files)
    return sorted(found)


def _digest(spec: JobSpec, code: Code, data: Iterable[Path]) -> str:
    fields = {name: source["fields"] for name, source in spec.sources.items()}
    steps: list[object] = [spec.chains, spec.subchains]
    timing = {name: [each.get(o) for o in TIMING] for name, each in spec.sources.items()}
    rules = {name: rule | {"send": None} for name, rule in spec.rules.items()}
    steps += [timing, _unsent(spec.totals), _unsent(spec.variables), rules]
    steps += [spec.expressions] * (spec.expressions != "python")
    text = json.dumps(
        [fields, _unsent(spec.tables), steps, sorted(code.texts.items())], default=str
    )
    digest = hashlib.sha256(text.encode())
    for path in data:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _unsent(tables: Mapping[str, Mapping[str, object]]) -> dict[str, object]:
    """Where rows are sent does not change them, so a new receiver needs no rebuild."""
    return {name: {k: v for k, v in each.items() if k != "send"} for name, each in tables.items()}
