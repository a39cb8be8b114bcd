"""The types of a field: how each is read from input, and written as the text of a cell."""

import base64
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta
from decimal import Context, Decimal, Inexact, InvalidOperation
from functools import cache, partial
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from tidemill.model.errors import unknown
from tidemill.model.limits import MAX_NESTING

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
MAX_DIGITS = 1000
WHOLE = re.compile(r"\s*([-+]?\d{1,20})(?:\.00?)?\s*")
LONG = re.compile(rb"\d{19}").search
TRUTH = dict.fromkeys(("true", "t", "yes", "y", "1"), True)
TRUTH |= dict.fromkeys(("false", "f", "no", "n", "0"), False)
INFINITE_DAYS = {2146033979: 1, -2147472692: 1, -2147472691: -1}
"""By the number that Debezium's versions send, the sign."""
INFINITE_COUNT = 9_223_372_036_000_000_000

EXACT = Context(prec=2 * MAX_DIGITS, traps=[Inexact, InvalidOperation])
_single = struct.Struct("f").pack
to_json = msgspec.json.Encoder(order="deterministic").encode
_with_numbers = msgspec.json.Encoder(order="deterministic", decimal_format="number").encode


@dataclass(frozen=True)
class Type:
    name: str
    python: Any
    convert: Callable[[Any], Any]
    """Turn any spelling of a value into the value, or raise ValueError."""
    to_text: Callable[[Any], bytes]
    from_text: Callable[[bytes], Any]
    plain: type | None = None
    """Values of exactly this class need no converting."""
    scale: int | None = None

    @property
    def is_nested(self) -> bool:
        """It is `json`, or the list of a `newest` table."""
        return self.name in ("json", "list")


def _decimal(value: Any, scale: int | None = None) -> Decimal:
    if type(value) in (str, Decimal) and _is_as_stored(scale)(text := str(value)):
        return Decimal(text)
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal):
        raise ValueError
    try:
        number = Decimal(str(value))
        if not number.is_finite() or max(abs(number.adjusted()), len(str(number))) > MAX_DIGITS:
            raise ValueError
        if scale is not None:
            number = number.quantize(Decimal(1).scaleb(-scale), context=EXACT)
        return number or abs(number)
    except Inexact:
        raise ValueError(f"it has more than {scale} decimal places") from None
    except InvalidOperation:
        raise ValueError(_comma_hint(value)) from None


@cache
def _is_as_stored(scale: int | None) -> Callable[[str], object]:
    """Most decimals arrive with just their scale, and need none of the slow checks."""
    places = r"(?:\.[0-9]{1,60})?" if scale is None else rf"\.[0-9]{{{scale}}}" * bool(scale)
    return re.compile(rf"(?=.{{1,200}}$)(?:-?[1-9][0-9]*|0){places}").fullmatch


def _comma_hint(value: object) -> str:
    return "write a decimal point, and no thousands separator" if "," in str(value) else ""


def _int(value: Any) -> int:
    if isinstance(value, str):
        # A data frame writes 7 as 7.0. But 7.000 may mean 7000, and 1.2E+15 has lost digits.
        if not (match := WHOLE.fullmatch(value)):
            raise ValueError
        return int(match[1])
    if not isinstance(value, int) and _decimal(value) != int(value):
        raise ValueError
    return int(value)


def _float(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal):
        raise ValueError
    try:
        return float(value)
    except (ValueError, OverflowError):
        raise ValueError(_comma_hint(value)) from None


def _str(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | Decimal):
        raise ValueError
    return f"{_decimal(value):f}" if isinstance(value, Decimal) else str(value)


def _bool(value: Any) -> bool:
    if (truth := TRUTH.get(str(value).strip().lower())) is None:
        raise ValueError
    return truth


def _bytes(value: Any) -> bytes:
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    try:
        if value.startswith("\\x"):
            return bytes.fromhex(value[2:])
        return base64.b64decode(value, validate=True)
    except (AttributeError, ValueError):
        raise ValueError("write it in base64, or as \\x and hex") from None


def infinity(value: Any, is_date: bool = False) -> int:
    """Return 1 or -1 for PostgreSQL's infinite times, as it spells them and as Debezium does."""
    if type(value) is int:
        return (
            INFINITE_DAYS.get(value, 0)
            if is_date
            else (value > INFINITE_COUNT) - (value < -INFINITE_COUNT)
        )
    return {"infinity": 1, "-infinity": -1}.get(value.lower(), 0) if isinstance(value, str) else 0


def _refuse_infinity(value: Any, is_date: bool = False) -> None:
    if infinity(value, is_date):
        raise ValueError("it is infinite; set `infinity: clamp` on the source")


def _moment(text: str) -> datetime | None:
    text = text.strip()
    if text.startswith("0000-00-00"):
        return None
    _refuse_infinity(text)
    try:
        # Digits alone could be a date or a count since 1970.
        if text.isdecimal():
            raise ValueError
        return datetime.fromisoformat(text.replace("/", "-").replace(" UTC", "Z"))
    except ValueError:
        raise ValueError("write it year first, as in 2020-07-17") from None


def _date(value: Any) -> date | None:
    if type(value) is int:
        _refuse_infinity(value, is_date=True)
        return EPOCH.date() + timedelta(days=value)
    if isinstance(value, str):
        value = _moment(value)
    if isinstance(value, datetime):
        if value.time() != datetime.min.time():
            raise ValueError("it has a time of day")
        return value.date()
    if value is None or isinstance(value, date):
        return value
    raise ValueError


def _timestamp(value: Any, unit: str | None = None) -> datetime | None:
    if type(value) is datetime and value.tzinfo is UTC:
        return value
    if type(value) is int or (isinstance(value, str) and value.lstrip("-").isdecimal()):
        _refuse_infinity(value)
        if not unit:
            raise ValueError("declare its unit, as in timestamp(ms) or timestamp(us)")
        return EPOCH + timedelta(microseconds=_int(value) * NANOSECONDS[unit] // 1000)
    if isinstance(value, str):
        value = _moment(value)
    if value is None:
        return None
    if not isinstance(value, datetime):
        raise ValueError
    return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)


@dataclass(frozen=True)
class Moments:
    """A source's options for its dates and times."""

    zone: str | None
    are_counts_local: bool
    clamps: bool
    is_epoch_null: bool

    def convert(self, kind: Type, value: Any) -> Any:
        if self.clamps and (sign := infinity(value, kind.python is date)):
            end = (datetime.max if sign > 0 else datetime.min).replace(tzinfo=UTC)
            return end if kind.python is datetime else end.date()
        moment = kind.convert(value)
        if moment is None or (self.is_epoch_null and moment in (EPOCH, EPOCH.date())):
            return None
        if self.zone and kind.python is datetime and self._is_local(value):
            return moment.replace(tzinfo=ZoneInfo(self.zone)).astimezone(UTC)
        return moment

    def _is_local(self, value: Any) -> bool:
        if str(value).lstrip("-").isdecimal():
            return self.are_counts_local
        return not getattr(_moment(value) if isinstance(value, str) else value, "tzinfo", None)


def _json(value: Any) -> Any:
    # Databases hand a JSON column over as text. Keys are sorted, as they do not all keep the order.
    try:
        parsed = msgspec.json.decode(value) if isinstance(value, str) else value
        text = _with_numbers(parsed)
        if text.count(b"[") + text.count(b"{") > MAX_NESTING and _is_too_deep([parsed]):
            raise RecursionError
        return (
            _within_64_bits(msgspec.json.decode(text)) if LONG(text) else msgspec.json.decode(text)
        )
    except RecursionError:
        raise ValueError(f"it nests deeper than the limit of {MAX_NESTING}") from None
    except TypeError:
        raise ValueError from None


def _within_64_bits(value: Any) -> Any:
    """Some tools write 1e100 out in full."""
    if isinstance(value, dict):
        return {name: _within_64_bits(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_within_64_bits, value))
    return float(value) if type(value) is int and not -(2**63) <= value < 2**64 else value


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        lists = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for inner in lists for each in inner if isinstance(each, dict | list | tuple)]
    return bool(level)


def _bare(value: Any) -> bytes:
    return to_json(value)[1:-1]


def _digits(value: Decimal) -> bytes:
    return f"{value:f}".encode()


TYPES = {
    kind.name: kind
    for kind in (
        Type("int", int, _int, b"%d".__mod__, int, int),
        Type("float", float, _float, b"%r".__mod__, float, float),
        Type("decimal", Decimal, _decimal, _digits, lambda text: _decimal(text.decode())),
        Type("str", str, _str, str.encode, bytes.decode, str),
        Type("bool", bool, _bool, to_json, lambda text: _bool(text.decode()), bool),
        Type("bytes", bytes, _bytes, bytes, bytes, bytes),
        Type("date", date, _date, _bare, lambda text: _date(text.decode()), date),
        Type("timestamp", datetime, _timestamp, _bare, lambda text: _timestamp(text.decode())),
        Type("json", Any, _json, to_json, msgspec.json.decode),
    )
}


@cache
def parse_type(spelling: str) -> Type:
    """Read a type's name, or `decimal(SCALE)`, or `timestamp(UNIT)`."""
    if spelling in TYPES:
        return TYPES[spelling]
    if match := re.fullmatch(r"decimal\((\d{1,3})\)", spelling):
        convert = partial(_decimal, scale=int(match[1]))
        return replace(TYPES["decimal"], name=spelling, convert=convert, scale=int(match[1]))
    if match := re.fullmatch(r"timestamp\((s|ms|us|ns)\)", spelling):
        return replace(
            TYPES["timestamp"], name=spelling, convert=partial(_timestamp, unit=match[1])
        )
    raise ValueError(unknown("type", spelling, [*TYPES, "decimal(2)", "timestamp(ms)"]))


def time_text(value: timedelta) -> str:
    """Spell a database's TIME, which a job declares as str."""
    minutes, seconds = divmod(abs(value) // timedelta(seconds=1), 60)
    fraction = f".{abs(value).microseconds:06}".rstrip("0").rstrip(".")
    sign = "-" if value < timedelta() else ""
    return f"{sign}{minutes // 60:02}:{minutes % 60:02}:{seconds:02}{fraction}"


def short_float(value: float) -> float:
    """A float of 32 bits that was written as 1.1 arrives as 1.100000023841858."""
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    exact = (c for c in candidates if abs(c) < 3.4028236e38 and _single(c) == _single(value))
    return next(exact, value)
