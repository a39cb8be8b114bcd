"""An event as one line: JSON, pairs of names and values, or whatever a pattern matches."""

import codecs
import hashlib
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote_plus

from tidemill.formats.json import ONE_PER_LINE, read_json
from tidemill.model.errors import InputError
from tidemill.model.limits import MAX_LINE_BYTES
from tidemill.model.schemas import EVENT_ID, SourceSchema
from tidemill.model.spec import PairsSpec
from tidemill.model.times import to_ms

NULLS = ["", "-"]


def is_text(source: SourceSchema) -> bool:
    return bool(source.options.pairs or source.options.pattern)


def stems(name: str) -> tuple[str, str]:
    """Return the sources that a file may be named for, as in request.jsonl or request-0717.log."""
    stem = name.partition(".")[0]
    return stem, re.sub(r"[-_]\d.*", "", stem)


def read_line(source: SourceSchema, line: bytes) -> Mapping[str, Any]:
    options = source.options
    if not is_text(source):
        if not isinstance(raw := read_json(line), dict):
            raise InputError(ONE_PER_LINE)
        return respelled(source, raw)
    if len(line) > MAX_LINE_BYTES:
        raise InputError(f"the line is over the limit of {MAX_LINE_BYTES >> 10} KiB")
    # Servers log whatever bytes a client sent.
    text = line.removeprefix(codecs.BOM_UTF8).decode(errors="backslashreplace").rstrip("\r\n")
    if options.pairs:
        texts = respelled(source, _pairs(text, options.pairs))
        content = repr([pair for pair in texts.items() if pair[0] != options.arrived])
    elif match := re.match(options.pattern or "", text):
        texts = match.groupdict()
        start, stop = match.span(options.arrived or 0) if options.arrived in texts else (0, 0)
        content = text[:start] + text[stop:]
    else:
        raise InputError(f"the line does not match the pattern of {source.name}")
    nulls = NULLS if options.nulls is None else options.nulls
    record: dict[str, Any] = {name: None if v in nulls else v for name, v in texts.items()}
    if not options.id:  # two requests may differ only in what no field declares
        record[EVENT_ID] = hashlib.blake2b(content.encode(), digest_size=16).hexdigest()
    if options.time_format and (time := record.get(field := options.time or "")):
        try:
            moment = datetime.strptime(time, options.time_format)
        except ValueError as error:
            raise InputError(f"field {field!r}: {error}") from None
        moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
        record[field] = to_ms(moment) if source.types[field].python is int else moment
    return record


def respelled(source: SourceSchema, raw: Mapping[str, Any]) -> Mapping[str, Any]:
    """Name the declared fields as they are declared, whatever their letter case."""
    if raw.keys() <= source.types.keys():
        return raw
    spellings = {folded(field): field for field in source.declared if field not in raw}
    spellings |= source.aliases
    named = {spellings.get(folded(name), name): raw[name] for name in raw}
    if source.aliases and len(named) < len(raw):
        raise InputError(f"a column of {source.name} comes under two of the names in its `from`")
    return named


def _pairs(text: str, spec: PairsSpec) -> dict[str, str]:
    """A value in double quotes may hold the separator."""
    between, within = re.escape(spec.between), re.escape(spec.within)
    word, quoted = f"(?:(?!{between}|{within}).)*", r'"(?:[^"\\]|\\.)*"'
    pair = f"(?:^|{between})({word}){within}({quoted}|.*?)(?={between}|$)"
    pairs = {}
    for name, value in re.findall(pair, text):
        if len(value) > 1 and value[0] == value[-1] == '"':
            value = re.sub(r'\\(["\\])', r"\1", value[1:-1])
        pairs[name.strip()] = unquote_plus(value) if spec.encoded else value
    return pairs


def folded(name: str) -> str:
    """Spell a column's name so that letter case and padding do not count."""
    return name.strip().lower()
