"""Moments and spans, as milliseconds."""

import re
import time
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta

from tidemill.model.errors import InputError
from tidemill.model.types import EPOCH, TYPES

UNITS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000, "w": 604_800_000}
END_OF_TIME = 253_402_300_800_000
"""The year 10000."""
MILLISECOND = timedelta(milliseconds=1)
DAYS_FROM_TODAY = {"": 0, "today": 0, "yesterday": -1, "tomorrow": 1}


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def to_ms(moment: int | date) -> int:
    if isinstance(moment, int):
        return moment
    if not isinstance(moment, datetime):
        moment = datetime(moment.year, moment.month, moment.day, tzinfo=UTC)
    return (moment - EPOCH) // MILLISECOND


def from_ms(ms: int) -> datetime:
    return EPOCH + ms * MILLISECOND


def time_text(ms: int) -> str:
    return f"{from_ms(ms):%Y-%m-%dT%H:%M:%SZ}"


def parse_time(text: str) -> int:
    """Read a moment as a person types it. It is in UTC, unless it gives an offset."""
    words, now = " ".join(text.replace(",", " ").split()), now_ms()
    with suppress(ValueError, OverflowError):
        if words.isdecimal() and 10**11 <= int(words) <= END_OF_TIME:  # fewer digits are no ms
            return int(words)
        if words.lower() == "now":
            return now
        if match := re.fullmatch(r"(.+) ago|in (.+)", words):
            return now - parse_span(match[1]) if match[1] else now + parse_span(match[2])
        match = re.fullmatch(r"(.*?) ?(?:\b(\d\d?)(:\d\d.*))?", words)
        if match and words and (day := _day(match[1].lower(), now)):
            words = f"{day} {match[2]:0>2}{match[3]}" if match[2] else str(day)
        return to_ms(TYPES["timestamp"].convert(words or "none"))
    raise InputError(
        f"{text[:80]!r} is not a time: write 2026-07-17 14:05, 17 Jul 2026, 14:05, yesterday or "
        "2h ago"
    )


def _day(text: str, now: int) -> date | None:
    """Day and month as two numbers are left out, since countries order them differently."""
    if text in DAYS_FROM_TODAY:
        return from_ms(now).date() + timedelta(DAYS_FROM_TODAY[text])
    for spelling in "%Y-%m-%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y":
        with suppress(ValueError):
            return datetime.strptime(text, spelling).date()
    return None


def parse_span(text: object) -> int:
    if text == 0:
        return 0
    if not (match := re.fullmatch(r"(\d{1,6}) ?(ms|[smhdw])", str(text))):
        raise ValueError(f"{text!r} is not a span of time: write it as in 30s, 5m, 2h or 7d")
    return int(match[1]) * UNITS[match[2]]


def span_text(ms: int) -> str:
    unit = next(unit for unit in ("d", "h", "m", "s", "ms") if ms % UNITS[unit] == 0)
    return f"{ms // UNITS[unit]}{unit}"


AHEAD_MS = 300_000
"""How far another machine's clock may be ahead of ours."""


def is_future(time_ms: int) -> bool:
    """A record with such a time is kept, but the time moves no watermark and no horizon."""
    return time_ms > now_ms() + AHEAD_MS


def time_key(time: int) -> bytes:
    """Return eight bytes that sort as times do, those before 1970 too."""
    return min(max(time + END_OF_TIME, 0), 2 * END_OF_TIME).to_bytes(8)


def key_time(data: bytes) -> int:
    return int.from_bytes(data) - END_OF_TIME


def to_us(moment: int | date) -> int:
    """Periods go by milliseconds, but order and `as_of` by all that a timestamp has."""
    return 1000 * to_ms(moment) + (moment.microsecond % 1000 if isinstance(moment, datetime) else 0)


def from_us(us: int) -> datetime:
    return EPOCH + timedelta(microseconds=us)
