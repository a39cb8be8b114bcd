"""Read a job file, and report every mistake in it at once."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tidemill.jobfile import logic
from tidemill.jobfile.chain import ChainChecker
from tidemill.jobfile.code import Code
from tidemill.jobfile.document import Document
from tidemill.jobfile.folds import Folds
from tidemill.jobfile.mappings import defined_in, written_out
from tidemill.jobfile.order import Order
from tidemill.jobfile.outputs import check_outputs
from tidemill.jobfile.sources import check_foreign_keys
from tidemill.jobfile.subchains import Placed, lay_out
from tidemill.jobfile.tables import Tables
from tidemill.jobfile.variables import Variables
from tidemill.jobfile.ways import with_ways
from tidemill.model.errors import JobError, unknown
from tidemill.model.history import versions_source
from tidemill.model.job import Chain, Job, Step
from tidemill.model.queries import Query
from tidemill.model.spec import JobSpec, QuerySpec, ReceiverSpec, SubchainSpec
from tidemill.model.upstreams import Upstream

JobLike = str | Path | Mapping[str, Any] | Job


def load_job(path: JobLike, folder: str | Path = ".") -> Job:
    """Load a job, or raise JobError with all of its mistakes.

    Give its file, its folder, a Python file that defines `job`, or a mapping with the keys of a job
    file. A mapping's modules and data files are in `folder`.
    """
    if isinstance(path, Job):
        return path
    if isinstance(path, Mapping):
        return _from_mapping(path, Path(folder).resolve() / "job")
    if (file := job_file(path)).suffix == ".py":
        return _from_mapping(defined_in(file), file.resolve())
    return _load(Document(file))


def outline(path: str | Path) -> Job:
    """Load a job without importing its modules. One that Python builds has to be run, though."""
    file = job_file(path)
    return load_job(file) if file.suffix == ".py" else _load(Document(file), is_outline=True)


def _from_mapping(mapping: Mapping[str, Any], place: Path) -> Job:
    """It is written out as a job file, which is what the store and other machines get."""
    checked = _load(document := Document(place, mapping))
    return replace(_load(Document(written_out(checked, document))), place=place)


def _load(document: Document, is_outline: bool = False) -> Job:
    file, code = document.path.resolve(), Code(document.path.parent, is_outline)
    spec = document.validate(JobSpec, document.data)
    known = Tables(document)
    folds = Folds(known, code)
    variables = Variables(known)
    known.check_all()
    chains, placed = _chains(document, code, known, folds)
    if not is_outline:  # which cannot tell what a user's own executor writes
        _check_written(document, document.section("tables"), chains)
    chains = _with_gatherers(chains, known.gatherers)
    roots = {name: name for name in chains} | {n: c.root.name for n, c in known.gatherers.items()}
    order = Order(known, folds.folds, chains, roots)
    levels = order.levels()
    order.check_timers(variables.nodes.keys() | variables.absences.keys())
    queries = _queries(document, code)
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
    names = (*known.inputs, *roots.values(), *read)
    sources = {name: each for name in names if (each := known.get(name))}
    past = [versions_source(each) for each in sources.values() if each.options.history]
    sources |= {each.name: each for each in past}
    rank = {name: number for number, level in enumerate(levels) for name in level}
    ordered = dict(sorted(folds.folds.items(), key=lambda each: rank[each[1].table.chain]))
    paths = [*[file] * document.is_file, *code.paths, *data]
    job = Job(
        path=file,
        name=spec.name,
        position_kind=spec.versions,
        epoch=spec.epoch,
        sources={name: each.stored for name, each in sources.items()},
        tables={name: table for name, table in known.tables.items() if table},
        chains={
            name: known.gatherers.get(name)
            or Chain(sources[name], tuple(with_ways(sources[name], steps, sources)))
            for name, steps in chains.items()
        },
        logic="",
        files={path: path.stat().st_mtime_ns for path in paths},
        imports=frozenset(code.imports | set(spec.requires)),
        levels=levels,
        shards=spec.shards,
        nodes=order.scheduled(variables.nodes, ordered),
        folds=ordered,
        queries=queries,
        absences=variables.absences,
        receivers={name: receiver for name, receiver in receivers.items() if receiver},
        upstreams=upstreams,
        format_1_logic=logic.format_1_logic(spec, code, data),
    )
    if is_outline:
        return replace(job, is_outline=True)
    found = logic.fingerprints(job, spec, placed, code, data)
    return replace(job, logic=logic.logic(job, found), fingerprints=found)


def job_file(path: str | Path) -> Path:
    file = Path(path) / "job.yaml" if Path(path).is_dir() else Path(path)
    if Path(path).is_dir() and not file.exists() and (Path(path) / "job.py").is_file():
        return Path(path) / "job.py"
    if not file.is_file():
        raise JobError(f"{file}: no such job file")
    return file


def just_its_name(path: str | Path) -> Job | None:
    """Return enough of a job that does not load to find its state."""
    if (file := job_file(path)).suffix == ".py":
        try:
            name = defined_in(file).get("name")
        except JobError as error:
            raise JobError(
                f"{error}. For this command, a job file with just its `name` does"
            ) from None
    else:
        try:
            data = Document(file).data
            name = data.get("name") if isinstance(data, dict) else None
        except JobError:
            found = re.search(rb"^name:\W*([\w-]+)", file.read_bytes(), re.MULTILINE)
            name = found and found[1].decode()
    return empty_job(name, file.resolve()) if isinstance(name, str) else None


def empty_job(name: str, path: Path) -> Job:
    return Job(path, name, "", 0, {}, {}, {}, "", {}, frozenset())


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


def _chains(
    document: Document, code: Code, known: Tables, folds: Folds
) -> tuple[dict[str, tuple[Step, ...]], dict[str, dict[str, Placed]]]:
    """Return each chain's steps: checked, and as the file gives them."""
    subchains = {
        name: document.validate(SubchainSpec, raw, ("subchains", name))
        for name, raw in document.section("subchains").items()
    }
    declared = {name: known.tables[name] for name in document.section("tables")}
    chains: dict[str, tuple[Step, ...]] = {}
    placed: dict[str, dict[str, Placed]] = {}
    for root, raw in document.section("chains").items():
        if root not in known:
            document.report(("chains", root), unknown("source", root, known), at_key=True)
        if isinstance(raw, dict):
            placed[root] = steps = dict(
                lay_out(document, subchains, raw, ("chains", root), {root: root})
            )
            checker = ChainChecker(document, code, known, declared, root, folds.timeline)
            chains[root] = checker.check(steps)
    for root, more in known.steps.items():
        chains[root] = tuple(sorted([*chains.get(root, ()), *more], key=lambda step: step.round))
    return chains, placed


def _with_gatherers(
    chains: Mapping[str, tuple[Step, ...]], gatherers: Mapping[str, Chain]
) -> dict[str, tuple[Step, ...]]:
    """Return all chains, in the order in which a batch goes through them.

    A timeline comes just before its first reader: sooner it would hold the other tables up, and
    later that reader would be built twice.
    """
    found: dict[str, tuple[Step, ...]] = {}
    for name, steps in chains.items():
        read = {step.read.timeline for step in steps if step.read}
        found |= {each.name: each.steps for each in gatherers.values() if read & {*each.tables}}
        found[name] = steps
    return found | {name: each.steps for name, each in gatherers.items()}


def _queries(document: Document, code: Code) -> dict[str, Query]:
    found: dict[str, Query] = {}
    for name, raw in document.section("queries").items():
        if spec := document.validate(QuerySpec, raw, ("queries", name)):
            with document.catching(("queries", name, "use")):
                function = code.function(spec.use)
                found |= {} if code.is_outline else {name: Query(function)}
    return found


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
