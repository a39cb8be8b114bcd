"""Digests of what decides a job's rows. Comments, layout and unused functions are no part of it."""

import ast
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tidemill.jobfile.code import Code
from tidemill.jobfile.subchains import Placed
from tidemill.model.job import WINDOWS, Job
from tidemill.model.schemas import SourceSchema, declared_name
from tidemill.model.spec import JobSpec

TIMING = "time", "arrived", "lateness"
REFLECTION = {"globals", "locals", "vars", "eval", "exec", "modules", "__dict__", "__globals__"}
REFLECTION |= {"__subclasses__", "import_module", "__import__", "__doc__", "getdoc"}
"""With one of these names in it, there is no telling what parts of itself a module uses."""


def fingerprints(
    job: Job, spec: JobSpec, steps: Mapping[str, Mapping[str, Placed]], code: Code, data: list[Path]
) -> dict[str, str]:
    """Return one for each chain, by its name, and one for the windows. Each covers all it reads."""
    declared = _without_send(spec.tables | spec.totals | spec.folds | spec.variables | spec.rules)
    written = {name: sorted(options.items()) for name, options in declared.items()}
    found, folder = {}, job.path.parent
    files = {str(p.relative_to(folder)): hashlib.sha256(p.read_bytes()).hexdigest() for p in data}
    if job.events or job.nodes:
        nodes = {name: written[name] for name in sorted(job.nodes) if name in written}
        found[WINDOWS] = _digest(nodes, {n: _source(job.events[n]) for n in sorted(job.events)})
    for root in (root for level in job.levels for root in level):
        chain, placed = job.chains[root], steps.get(root, {})
        given = {
            name: [each.spec.use, each.inputs, each.outputs, sorted(_options(each).items())]
            for name, each in sorted(placed.items())
            if each.spec
        }
        modules = [
            _executor(code, use) for use in sorted({s.use for s in chain.steps}) if ":" in use
        ]
        tables = {name: written[declared_name(name)] for name in sorted(chain.tables)}
        read = {}
        for source in map(job.sources.__getitem__, sorted(chain.sources)):
            if table := source.table:
                read[source.name] = found[WINDOWS if table.name in job.nodes else table.chain]
            else:
                read[source.name] = _digest(_source(source))
        for timeline in sorted({each.timeline for each in chain.reads if each.timeline}):
            read[timeline] = found[job.folds[timeline].table.chain]
        found[root] = _digest(given, modules, tables, read, files, spec.expressions)
    return found


def logic(job: Job, found: Mapping[str, str]) -> str:
    """Two versions of a job may write one store at once only if this is the same."""
    sources = {name: _source(job.inputs[name]) for name in sorted(job.inputs)}
    return _digest(sorted(found.items()), sources, job.indexes, list(map(repr, job.foreign_keys)))


def format_1_logic(spec: JobSpec, code: Code, data: Iterable[Path]) -> str:
    """Format 1 stored this digest of the texts, by which its stores are still recognised."""
    fields = {name: source["fields"] for name, source in spec.sources.items()}
    timing = {name: [each.get(o) for o in TIMING] for name, each in spec.sources.items()}
    rules = {name: rule | {"send": None} for name, rule in spec.rules.items()}
    steps: list[object] = [spec.chains, spec.subchains, timing]
    steps += [_without_send(spec.totals), _without_send(spec.variables), rules]
    # Format 1 had none of these, so a job with one is not the job that wrote the store.
    steps += [spec.expressions] * (spec.expressions != "python")
    steps += [each["from"] for each in spec.sources.values() if "from" in each]
    steps += [spec.folds] * bool(spec.folds)
    steps += [each["history"] for each in spec.sources.values() if "history" in each]
    parts = [fields, _without_send(spec.tables), steps, sorted(code.texts.items())]
    digest = hashlib.sha256(json.dumps(parts, default=str).encode())
    for path in data:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(_typed(parts)).encode()).hexdigest()[:16]


def _typed(value: object) -> object:
    """JSON alone would spell the keys 1 and "1" alike, and a date as its text."""
    if isinstance(value, Mapping):
        return {"mapping": _typed(list(value.items()))}
    if isinstance(value, list | tuple):
        return list(map(_typed, value))
    return value if isinstance(value, str | int | float | None) else {"other": str(value)}


def _options(step: Placed) -> dict[str, Any]:
    return (step.spec and step.spec.model_extra) or {}


def _source(source: SourceSchema) -> object:
    view = source.view
    fields = [[f, view.options.stored_name(f), kind.name] for f, kind in view.types.items()]
    return [fields, view.key.fields, [getattr(view.options, option) for option in TIMING]]


def _without_send(tables: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Where rows are sent does not change them, so a new receiver needs no rebuild."""
    return {name: {k: v for k, v in each.items() if k != "send"} for name, each in tables.items()}


def _executor(code: Code, use: str) -> object:
    """Return the syntax of all of the job's own code that an executor may run."""
    module, _, name = use.partition(":")
    others = code.imported_by(module)
    used = {module, *others} & code.trees.keys()
    for importer in (
        each for each in code.trees if each != module and used & code.imported_by(each)
    ):
        others |= {importer, *code.imported_by(importer)}  # which may alter what it imports
    trees = {each: code.trees[each] for each in sorted({module, *others}) if each in code.trees}
    if any(REFLECTION.intersection(_names(tree)) for tree in code.trees.values()):
        return [_syntax(code.trees[each], keeps_docs=True) for each in sorted(code.trees)]
    if module in trees and module not in others:
        trees[module] = ast.Module(_needed(trees[module].body, name), [])
    return [_syntax(tree, keeps_docs=False) for tree in trees.values()]


def _needed(statements: list[ast.stmt], name: str) -> list[ast.stmt]:
    """Leave out the plain functions and executors that nothing which stays refers to."""
    wanted, kept = {name}, list[ast.stmt]()
    while more := [s for s in statements if s not in kept and _defined(s) in (None, *wanted)]:
        kept += more
        wanted.update(each for statement in more for each in _names(statement))
    return [each for each in statements if each in kept]


def _defined(statement: ast.stmt) -> str | None:
    """Return its name, if all that it does is to define that. A decorator may do more."""
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() if not statement.decorator_list:
            return statement.name
        case ast.ClassDef(bases=[ast.Name("Executor") | ast.Attribute(attr="Executor")]):
            return None if statement.decorator_list or statement.keywords else statement.name
    return None


def _names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Attribute):
            yield node.id if isinstance(node, ast.Name) else node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from [node.value] if node.value.isidentifier() else ()  # as in an annotation


def _syntax(node: Any, keeps_docs: bool) -> Any:
    """`ast.dump` differs between versions of Python, mostly in fields that are empty."""
    if isinstance(node, list):
        return [_syntax(each, keeps_docs) for each in node if keeps_docs or not _is_doc(each)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):  # Python 3.12 pads some with empty text
        parts = [each for each in node.values if getattr(each, "value", None) != ""]
        return ["JoinedStr", _syntax(parts, keeps_docs)]
    if isinstance(node, ast.AST):
        fields = ((n, v) for n, v in ast.iter_fields(node) if v is not None and v != [])
        return [type(node).__name__, {name: _syntax(value, keeps_docs) for name, value in fields}]
    return node


def _is_doc(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
