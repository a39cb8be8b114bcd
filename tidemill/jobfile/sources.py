"""Check a declared source."""

import re
from collections.abc import Iterable, Mapping
from datetime import date, datetime
from typing import Any

from tidemill.jobfile.document import Document, Where
from tidemill.model.errors import unknown
from tidemill.model.schemas import EVENT_ID, SourceSchema
from tidemill.model.spec import PollSpec, SourceSpec
from tidemill.model.types import Type, parse_type

FOR_EVENTS = {"id", "arrived", "lateness", "keep", "pairs", "pattern", "time_format"}


def check_source(document: Document, name: str, raw: Any) -> SourceSchema | None:
    where = "sources", name
    if not (spec := document.validate(SourceSpec, raw, where)):
        return None
    types = {field: parse_type(spelling) for field, spelling in spec.fields.items()}
    with document.watching() as problems:
        check_key(document, (*where, "key"), spec.key or (), types)
        check_key(document, (*where, "id"), spec.id or (), types)
        for option in "time", "arrived":
            if field := getattr(spec, option):
                check_time(document, (*where, option), field, types)
        for within, message in _mistakes(spec):
            document.report((*where, *within), message, at_key=True)
    return None if problems else SourceSchema(name, spec)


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


def _poll_mistakes(poll: PollSpec, fields: Mapping[str, str]) -> Iterable[str]:
    if poll.cursor and poll.cursor not in fields:
        yield unknown("field", poll.cursor, fields)
    if bool(poll.cursor) != (":cursor" in (poll.query or "")):
        yield "`cursor` goes with a `query` that uses :cursor, as in WHERE updated >= :cursor"
