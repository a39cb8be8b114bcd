"""Check a declared source."""

import re
from collections.abc import Collection, Iterable, Mapping
from datetime import date, datetime
from typing import Any

from tidemill.jobfile.document import Document, Where
from tidemill.model.errors import InputError, unknown
from tidemill.model.records import convert
from tidemill.model.schemas import EVENT_ID, SourceSchema
from tidemill.model.spec import PollSpec, SourceSpec
from tidemill.model.types import Type, parse_type

FOR_EVENTS = {"id", "arrived", "lateness", "keep", "pairs", "pattern", "time_format"}
FOR_CHANGES = {"upstream", "foreign_keys", "encodings", "defaults", "read_from", "history"}


def check_source(document: Document, name: str, raw: Any) -> SourceSchema | None:
    where = "sources", name
    if not (spec := document.validate(SourceSpec, raw, where)):
        return None
    if spec.key and not (spec.poll or spec.upstream) and len(document.section("upstreams")) == 1:
        spec = spec.model_copy(update={"upstream": list(document.section("upstreams"))})
    types = {field: parse_type(spelling) for field, spelling in spec.fields.items()}
    with document.watching() as problems:
        check_key(document, (*where, "key"), spec.key or (), types)
        check_key(document, (*where, "id"), spec.id or (), types)
        for option in "time", "arrived":
            if field := getattr(spec, option):
                check_time(document, (*where, option), field, types)
        upstreams = document.section("upstreams")
        for within, message in *_mistakes(spec), *_capture_mistakes(spec, upstreams):
            document.report((*where, *within), message, at_key=True)
    return None if problems else SourceSchema.declared_as(name, spec)


def check_key(
    document: Document, where: Where, key: Iterable[str], types: Mapping[str, Type]
) -> bool:
    with document.watching() as problems:
        for index, field in enumerate(key):
            if field not in types:
                document.report((*where, index), unknown("field", field, types))
            elif types[field].name in ("json", "list"):
                document.report((*where, index), f"the json field {field!r} cannot be a key")
    return not problems


def check_time(document: Document, where: Where, field: str, types: Mapping[str, Type]) -> bool:
    if field not in types:
        document.report(where, unknown("field", field, types))
    elif types[field].python not in (int, date, datetime):
        document.report(where, f"{field!r} is {types[field].name}, not a timestamp or an int of ms")
    else:
        return True
    return False


def _mistakes(spec: SourceSpec) -> Iterable[tuple[Where, str]]:
    if not (spec.key or spec.time):
        yield (), "'key' is missing; or, if these are events, 'time'"
    for option in sorted(FOR_EVENTS & spec.model_fields_set) if spec.key else ():
        yield (option,), f"`{option}` is for events, which have an `id` and no `key`"
    if not (spec.key or spec.id) and EVENT_ID in spec.fields:
        yield ("fields", EVENT_ID), f"if this names the event, add `id: {EVENT_ID}`"
    if spec.keep and spec.keep <= spec.lateness:
        yield ("keep",), "`keep` must be longer than `lateness`"
    if spec.pairs and spec.pattern:
        yield ("pattern",), "give `pairs` or `pattern`, not both"
    if spec.time_format and not (spec.pairs or spec.pattern):
        yield ("time_format",), "`time_format` is for lines that `pairs` or `pattern` reads"
    groups = re.compile(spec.pattern or "").groupindex
    for field in spec.fields if spec.pattern else ():
        if field not in groups and field != spec.arrived:
            yield ("pattern",), f"the pattern has no group (?P<{field}>...)"
    if spec.poll:
        yield from ((("poll",), message) for message in _poll_mistakes(spec.poll, spec.fields))


def _capture_mistakes(spec: SourceSpec, upstreams: Collection[str]) -> Iterable[tuple[Where, str]]:
    if spec.poll or not spec.key:
        for option in sorted(FOR_CHANGES & spec.model_fields_set):
            key = SourceSpec.model_fields[option].alias or option
            yield (key,), f"`{key}` is for a table that has a log of changes"
        if len(spec.table or ()) > 1:
            yield ("table",), "only a table that has a log of changes can have shards"
    elif upstreams and not spec.upstream:
        yield (), f"give its `upstream`: {', '.join(upstreams)}"
    for name in set(spec.upstream or ()) - set(upstreams):
        yield ("upstream",), unknown("upstream", name, upstreams)
    if len(set(spec.upstream or ())) < len(spec.upstream or ()):
        yield ("upstream",), "an upstream is named twice"
    if spec.history and spec.key and not spec.poll:
        if not spec.time:
            yield ("history",), "name the `time` from which each version holds, as `updated_at`"
        if len(spec.upstream or ()) > 1 or len(spec.table or ()) > 1 or "*" in str(spec.table):
            yield ("history",), "a source with shards can keep none: no one log orders its rows"
        if spec.foreign_keys:
            yield ("history",), "a cascade has no time of its own, so leave `foreign_keys` out"
    by_field = {"encodings": spec.encodings, "defaults": spec.defaults, "from": spec.read_from}
    for option, given in by_field.items():
        for field in given.keys() - spec.fields.keys():
            yield (option, field), unknown("field", field, spec.fields)
    columns = [name.lower() for f in spec.fields for name in spec.read_from.get(f, [f])]
    for field, names in spec.read_from.items():
        for name in (name for name in names if columns.count(name.lower()) > 1):
            yield ("from", field), f"the column {name!r} is read twice"
    for field in spec.defaults.keys() & spec.fields.keys():
        try:
            convert(field, parse_type(spec.fields[field]), spec.defaults[field])
        except InputError as error:
            yield ("defaults", field), str(error)


def check_foreign_keys(document: Document, sources: Mapping[str, SourceSchema | None]) -> None:
    for name, source in sources.items():
        for index, key in enumerate(source.options.foreign_keys if source else ()):
            assert source
            where, parent = ("sources", name, "foreign_keys", index), sources.get(key.source)
            if key.source not in sources:
                document.report((*where, "source"), unknown("source", key.source, sources))
            elif check_key(document, (*where, "by"), key.by, source.types) and parent:
                if len(key.by) != len(parent.key.fields):
                    message = f"give a field for each of ({', '.join(parent.key.fields)})"
                    document.report((*where, "by"), message)
                elif parent.is_event or not set(parent.upstreams) & set(source.upstreams):
                    document.report((*where, "source"), "the two must be tables of one upstream")


def _poll_mistakes(poll: PollSpec, fields: Mapping[str, str]) -> Iterable[str]:
    if poll.cursor and poll.cursor not in fields:
        yield unknown("field", poll.cursor, fields)
    if bool(poll.cursor) != (":cursor" in (poll.query or "")):
        yield "`cursor` goes with a `query` that uses :cursor, as in WHERE updated >= :cursor"
