"""How time is cut into periods: evenly from 1970, or by a time zone's clock and calendar."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import Literal, Self
from zoneinfo import ZoneInfo

from tidemill.model.times import END_OF_TIME, MILLISECOND, UNITS, from_ms, parse_span, span_text

Length = int | str
"""Milliseconds, or calendar units, as in `1 week` and `3 months`."""

HOUR, DAY = UNITS["h"], UNITS["d"]
LONGEST = {"week": 7 * DAY, "month": 31 * DAY}
WALL_EPOCH = datetime(1970, 1, 1)
FIRST_MONDAY = 4 * DAY
RECENT_MIDNIGHT = 20_089 * DAY
"""New Year 2025. In 1970, some zones were another part of an hour from UTC than they are now."""
FIRST_DAY, LAST_DAY = -62_135_596_800_000 + 2 * DAY, END_OF_TIME - 2 * DAY
"""Between these, Python can tell the time in any zone."""


def parse_length(text: object) -> Length:
    if match := re.fullmatch(r"(?:([1-9]\d{0,2}) ?)?(week|month)s?", str(text)):
        return f"{match[1] or 1} {match[2]}" + "s" * (int(match[1] or 1) > 1)
    if not (span := parse_span(text)):
        raise ValueError("a period cannot be empty: write it as in 5m, 1d, week or 3 months")
    return span


@dataclass(frozen=True)
class Periods:
    """An *edge* is where one period ends and the next begins. Times are in milliseconds."""

    length: int
    """Not counting daylight saving, and with 31 days for each month."""
    unit: Literal["", "week", "month"] = ""
    zone: str | None = None

    @classmethod
    def of(cls, length: Length, zone: str | None = None) -> Self:
        if isinstance(length, int):
            return cls(length, "", zone)
        unit: Literal["week", "month"] = "week" if "week" in length else "month"
        return cls(int(length.split()[0]) * LONGEST[unit], unit, zone)

    def __str__(self) -> str:
        count = self.length // LONGEST.get(self.unit, 1)
        text = f"{count} {self.unit}" + "s" * (count > 1) if self.unit else span_text(self.length)
        return f"{text} in {self.zone}" if self.zone else text

    @property
    def is_plain(self) -> bool:
        """Its edges are the multiples of its length."""
        return not (self.unit or self.zone)

    def start(self, time: int) -> int:
        """Return the last edge that is not after this time."""
        if (offset := self._even_offset) is not None:
            return time - (time - offset) % self.length
        return self._edge(self._number(time))

    def end(self, time: int) -> int:
        """Return the first edge that is after this time."""
        return self.shift(self.start(time), self.length)

    def shift(self, edge: int, span: int) -> int:
        """Return the edge that lies a `span` of whole periods later, or earlier if negative."""
        if self._even_offset is not None:
            return edge + span
        return self._edge(self._number(edge) + span // self.length)

    def after(self, edge: int, span: int) -> int:
        """Add any span. A day later is the same time tomorrow, even if the clocks change."""
        is_whole = self.unit != "month" and span % self.length == 0
        return self.shift(edge, span) if is_whole else edge + span

    def span(self, length: Length) -> int | None:
        """Return what `shift` takes for a length, or None unless that is so many whole periods."""
        other = Periods.of(length)
        is_alike = (other.unit == "month") == (self.unit == "month") or not other.length
        return other.length if is_alike and other.length % self.length == 0 else None

    @cached_property
    def _even_offset(self) -> int | None:
        """If all periods are equally long, one of their edges.

        Those of up to an hour are, so an hour that the clocks repeat is two periods.
        """
        if self.unit == "month" or (self.zone and self.length > HOUR):
            return None
        return self._from_wall(RECENT_MIDNIGHT) if self.zone else self._first_wall

    def _number(self, time: int) -> int:
        time = min(max(time, FIRST_DAY), LAST_DAY)
        wall = from_ms(time).astimezone(ZoneInfo(self.zone or "UTC")).replace(tzinfo=None)
        if self.unit == "month":
            number = (wall.year * 12 + wall.month - 1) // (self.length // LONGEST["month"])
        else:
            number = ((wall - WALL_EPOCH) // MILLISECOND - self._first_wall) // self.length
        # Around a change of the clocks, the wall shows some times twice and others never.
        while self._edge(number) > time:
            number -= 1
        while self._edge(number + 1) <= time:
            number += 1
        return number

    def _edge(self, number: int) -> int:
        if self.unit != "month":
            return self._from_wall(self._first_wall + number * self.length)
        year, month = divmod(number * (self.length // LONGEST["month"]), 12)
        if not 0 < year < 10_000:
            return END_OF_TIME if year > 0 else FIRST_DAY - 2 * DAY
        first = WALL_EPOCH.replace(year=year, month=month + 1)
        return self._from_wall((first - WALL_EPOCH) // MILLISECOND)

    @property
    def _first_wall(self) -> int:
        return FIRST_MONDAY if self.unit else 0

    def _from_wall(self, wall: int) -> int:
        near = WALL_EPOCH + timedelta(milliseconds=min(max(wall, FIRST_DAY), LAST_DAY))
        return wall - (ZoneInfo(self.zone or "UTC").utcoffset(near) or timedelta()) // MILLISECOND
