"""A column's value, from the text that both a query and pgoutput give for it."""

import re
from collections.abc import Callable
from datetime import UTC, date, datetime, time
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any

from tidemill.model.types import TYPES, Type

Read = Callable[[str], Any]

INTEGERS = "int2", "int4", "int8", "oid"
FIELD_TYPES = dict.fromkeys((*INTEGERS, "bit", "varbit"), "int") | {"bool": "bool", "date": "date"}
FIELD_TYPES |= dict.fromkeys(("json", "jsonb", "hstore"), "json") | {"money": "decimal(2)"}
FIELD_TYPES |= {"float4": "float", "float8": "float", "bytea": "bytes", "timestamptz": "timestamp"}
ELEMENTS = dict.fromkeys(INTEGERS, "int") | {"float4": "float", "float8": "float", "bool": "bool"}
SAME_IN_DEBEZIUM = {*ELEMENTS, "text", "varchar", "bpchar", "uuid", "enum"}
"""The elements of arrays that it spells as we do, with or without its schemas."""
QUOTED = r'"((?:[^"\\]|\\.)*)"'
ARRAY_PART = re.compile(rf"{QUOTED}|([{{}}])|([^,{{}}]+)", re.DOTALL)
PAIR = re.compile(rf"{QUOTED}=>(?:NULL|{QUOTED})", re.DOTALL)
INTERVAL = re.compile(
    r"P(?:(.+?)Y)?(?:([^T]+?)M)?(?:(.+?)D)?(?:T(?:(.+?)H)?(?:(.+?)M)?(?:(.+?)S)?)?"
)


def base_type(column_type: str) -> str:
    """A type is spelled as in `numeric(9,2)` or `int4[]`. A domain has the type under it."""
    return column_type.partition("(")[0]


def field_type(column_type: str) -> str:
    base, numbers = base_type(column_type), re.findall(r"\d+", column_type.partition("(")[2])
    if base.endswith("[]"):
        return "json"
    if base == "numeric":
        return f"decimal({numbers[1]})" if numbers[1:] else "decimal"
    if base == "timestamp":  # with the unit in which Debezium counts it
        return "timestamp(ms)" if numbers and int(numbers[0]) <= 3 else "timestamp(us)"
    return "bool" if column_type == "bit(1)" else FIELD_TYPES.get(base, "str")


@lru_cache(1024)
def reader(column_type: str, kind: Type, has_slot: bool) -> Read:
    """Without a slot of our own, the changes come from Debezium, and must agree with this."""
    base = base_type(column_type)
    if base.endswith("[]"):
        if kind.name != "json":
            raise ValueError("declare it as json")
        if not (has_slot or base[:-2] in SAME_IN_DEBEZIUM):
            raise ValueError("Debezium spells its elements in another way: leave it out")
        return partial(_array, TYPES[ELEMENTS.get(base[:-2], "str")].convert)
    if base == "interval" and kind.python is str and not has_slot:
        raise ValueError("Debezium sends microseconds, so declare it as int")
    if base == "interval":
        return _microseconds if kind.python is int else str
    if column_type == "numeric":  # which has no scale, so Debezium drops its last zeros
        return lambda text: text.rstrip("0").rstrip(".") if "." in text else text
    if base == "timestamptz" and kind.python is datetime:
        return _moment
    if base in INTEGERS:
        return int
    if base in ("float4", "float8") and kind.python is float:
        return float
    if base in ("bit", "varbit") and kind.python is int:
        return lambda text: int(text or "0", 2)
    if base == "bool" and kind.python is not str:
        return lambda text: text == "t"
    return {"money": _money, "hstore": _pairs, "timetz": _in_utc}.get(base, str)


def _moment(text: str) -> datetime | str:
    try:
        return datetime.fromisoformat(text)
    except ValueError:  # it is infinite, or before our era: the field's type knows what to do
        return text


def _unquoted(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text, flags=re.DOTALL)


def _array(read: Read, text: str) -> list[Any]:
    lists: list[list[Any]] = [[]]
    for match in ARRAY_PART.finditer(text, text.index("{")):  # any bounds stand before it
        quoted, bracket, word = match.groups()
        if bracket == "{":
            lists[-1].append(inner := list[Any]())
            lists.append(inner)
        elif bracket:
            lists.pop()
        else:
            lists[-1].append(None if word == "NULL" else read(word or _unquoted(quoted)))
    [array] = lists[0]
    return list(array)


def _pairs(text: str) -> dict[str, str | None]:
    return {_unquoted(m[1]): m[2] and _unquoted(m[2]) for m in PAIR.finditer(text)}


def _money(text: str) -> Decimal:
    return Decimal(re.sub(r"[$,]", "", text))


def _in_utc(text: str) -> str:
    moment = datetime.combine(date(2000, 1, 2), time.fromisoformat(re.sub("^24", "00", text)))
    spelled = moment.astimezone(UTC).time().isoformat()
    return (spelled.rstrip("0") if moment.microsecond else spelled) + "Z"


def _microseconds(text: str) -> int:
    """As Debezium counts an interval: a month is a twelfth of 365.25 days."""
    match = INTERVAL.fullmatch(text)
    assert match
    years, months, days, hours, minutes, seconds = (Decimal(each or 0) for each in match.groups())
    days += (12 * years + months) * Decimal("30.4375")
    return int((((days * 24 + hours) * 60 + minutes) * 60 + seconds) * 10**6)
