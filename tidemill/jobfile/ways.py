"""Work out how a change to a row that a chain reads can find its roots, without stored links.

It can where the read asks by plain fields of one mirrored row: an index of that source by those
fields leads to the row, and the same reasoning leads on from there to the root.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tidemill.model.job import Step
from tidemill.model.schemas import SourceSchema
from tidemill.model.types import TYPES
from tidemill.model.wiring import Hop, Read, Way

ASKING_BY = {"lookup": "by", "get": "by", "children": "of"}
RESHAPING = "filter", "compute", "select", "explode", "merge", "put"


class Origin(NamedTuple):
    """The mirrored rows that one step has read, or the roots."""

    name: str
    source: SourceSchema
    way: Way
    """From the key of such a row to the roots."""


Plain = dict[str, tuple[Origin, str]]
"""The fields of some records that are still just a mirrored row's field, and which one."""


def with_ways(
    root: SourceSchema, steps: Iterable[Step], sources: Mapping[str, SourceSchema]
) -> Iterator[Step]:
    """The steps are in running order."""
    plain = {root.name: _fields_of(Origin(root.name, root, ()))}
    # By name, the origins whose very records may be among its values.
    shares = {root.name: {root.name}}
    exposed: set[str] = set()
    for step in steps:
        inputs = [plain.get(name, {}) for name in step.inputs]
        shared = set[str]().union(*(shares.get(name, ()) for name in step.inputs))
        fields: Plain = {}
        if read := step.read:
            source = sources[read.source]
            way = () if read.own else _way_back(step, read, source, inputs[0], exposed)
            step = replace(step, read=replace(read, way=way))
            if way is not None and step.use in ("lookup", "children"):
                up = [Hop(read.source, read.fields, is_up=True)] * read.children
                fields = _fields_of(Origin(step.outputs[0], source, (*up, *way)))
        elif step.use in RESHAPING:
            fields = _reshaped(step, inputs)
        if step.use in ASKING_BY:
            shared = {step.outputs[0]}
        elif not (step.use in RESHAPING or step.is_implied):
            exposed |= shared  # a user's code may alter the records that it is given
        plain |= dict.fromkeys(step.outputs, fields)
        shares |= dict.fromkeys(step.outputs, shared)
        yield step


def _fields_of(origin: Origin) -> Plain:
    return {field: (origin, field) for field in origin.source.types}


def _way_back(
    step: Step, read: Read, target: SourceSchema, plain: Plain, exposed: set[str]
) -> Way | None:
    if step.use not in ASKING_BY or not read.follow or read.as_of or step.params.get("day"):
        return None
    names: Sequence[str] = step.params[ASKING_BY[step.use]]
    if not all(name in plain for name in names):
        return None
    origins, fields = zip(*map(plain.__getitem__, names), strict=True)
    origin: Origin = origins[0]
    source = origin.source
    if origin.name in exposed or any(each.name != origin.name for each in origins):
        return None
    # The index packs a key by our types, and a change by its own.
    theirs = step.params["by"] if read.children else target.key.fields
    kinds = [source.types[field].name for field in fields]
    if TYPES["json"].name in kinds or kinds != [target.types[field].name for field in theirs]:
        return None
    if fields == source.key.fields:
        return origin.way
    if len(set(fields)) < len(fields):
        return None
    return Hop(source.name, tuple(map(source.options.stored_name, fields))), *origin.way


def _reshaped(step: Step, inputs: list[Plain]) -> Plain:
    params, first = step.params, inputs[0]
    if step.use == "select":
        names, rename = params["fields"] or first, params["rename"]
        renamed = {new: first[old] for old, new in rename.items() if old in first}
        taken = {*rename, *rename.values()}
        kept = {name: first[name] for name in names if name in first and name not in taken}
        return kept | renamed if len(set(rename.values())) == len(rename) else kept
    if step.use == "merge":
        # A record of unknown shape might bring any field, and the last input to bring one wins.
        known = zip(params["prefixes"], inputs, strict=True) if params["is_known"] else ()
        return {prefix + name: each[name] for prefix, each in known for name in each}
    changed = params["set"] if step.use == "compute" else [params.get("field")]
    return {name: first[name] for name in first if name not in changed}
