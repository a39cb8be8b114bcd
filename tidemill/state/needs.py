"""What a job needs the mirrors to hold, and the least that would make them hold it."""

from collections.abc import Sequence
from typing import NamedTuple

from tidemill.model.cascades import ForeignKey
from tidemill.model.job import Job, Log
from tidemill.model.schemas import SourceSchema
from tidemill.model.times import span_text
from tidemill.model.upstreams import Upstream
from tidemill.state.values import Release

Index = tuple[str, tuple[str, ...]]


class Needs(NamedTuple):
    """What a job lacks in a store, by how it can be had."""

    sources: list[str]
    """These are new, or have new fields or foreign keys. Each can be loaded by itself."""
    indexes: list[Index]
    """These can be made from the mirrors."""
    others: list[str]
    """In words, what only a dump of everything gives."""


def holds(job: Job) -> list[str]:
    """List all that it needs, in the words that a release stores, which must never change."""
    found = [f"epoch {job.epoch}"]
    found += (of_epoch(upstream) for upstream in job.upstreams.values() if upstream.name)
    found += (need for source in job.inputs.values() for need in _of_source(job, source))
    found += (_of_index(index) for index in job.indexes if index[0] in job.inputs)
    found += map(_of_foreign_key, job.foreign_keys)
    found += (of_history(job.inputs[name]) for name in job.histories)
    logs = (node for node in job.nodes.values() if isinstance(node, Log))
    return found + [log.name for log in logs if log.source.is_event]


def lacking(held: Sequence[str], needed: Sequence[str]) -> list[str]:
    """Rows that were read under an option are no good to a source that has given it up."""
    found = [need for need in needed if need not in held]
    for name, _, option in (need.partition(" with `") for need in held if need not in needed):
        is_kept = any(need.startswith(f"source {name} from ") for need in needed)
        start = f"{name} with `{option.partition(':')[0]}:"
        if option and is_kept and not any(need.startswith(start) for need in needed):
            found.append(f"{name} without `{option}")
    return found


def unmet(job: Job, stored: Release) -> Needs:
    left, sources = lacking(stored.holds, holds(job)), []

    def is_held(start: str) -> bool:
        return any(need.startswith(start) for need in stored.holds)

    for name, source in job.captured.items():
        # One cell cannot hold a field in two types, so a new type is not among these.
        met = [_of_field(source, f) for f in source.types if not is_held(f"{name}.{f} as ")]
        met += (_of_foreign_key(key) for key in job.foreign_keys if key.child == name)
        if not has_source(stored, name):
            new = (job.upstreams[n] for n in source.upstreams if n and n not in stored.epochs)
            met += *_of_source(job, source), *map(of_epoch, new)
        if set(met) & set(left):
            sources.append(name)
            left = [need for need in left if need not in met]
    indexes = [index for index in job.indexes if _of_index(index) in left]
    return Needs(sources, indexes, [need for need in left if need not in map(_of_index, indexes)])


def has_source(stored: Release, name: str) -> bool:
    return any(need.startswith(f"source {name} from ") for need in stored.holds)


def new_fields(stored: Release, source: SourceSchema) -> list[str]:
    return [field for field in source.types if _of_field(source, field) not in stored.holds]


def of_epoch(upstream: Upstream) -> str:
    return f"epoch {upstream.epoch} of {upstream.name}"


def of_history(source: SourceSchema) -> str:
    kept, fields = source.options.history, ", ".join(sorted(source.types))
    span = f"for {span_text(kept)}" if isinstance(kept, int) else "for ever"
    return f"the history of {source.name} ({fields}), {span}"


def some(needs: Sequence[str]) -> str:
    return ", ".join(needs[:3]) + (f" and {len(needs) - 3} more" if len(needs) > 3 else "")


def _of_source(job: Job, source: SourceSchema) -> list[str]:
    name, options = source.name, source.options
    found = [f"source {name} from {', '.join(source.tables)}"]
    for option in "upstream", "timezone", "infinity", "epoch_is_null":
        if value := getattr(options, option):
            found.append(f"{name} with `{option}: {value}`")
    if source.is_event:
        if name in job.mirrored:
            found.append(f"each event of {name}")
        found.append(
            f"{name} by {options.time}, with {span_text(options.lateness)} of lateness "
            f"by {options.arrived or options.time}"
        )
    return found + [_of_field(source, field) for field in source.types]


def _of_field(source: SourceSchema, field: str) -> str:
    return f"{source.name}.{field} as {source.types[field].name}"


def _of_foreign_key(key: ForeignKey) -> str:
    rules = f"{key.on_delete} and {key.on_update}"
    return f"the cascades from {key.parent} to {key.child} by ({', '.join(key.by)}): {rules}"


def _of_index(index: Index) -> str:
    return f"the children of {index[0]} by ({', '.join(index[1])})"
