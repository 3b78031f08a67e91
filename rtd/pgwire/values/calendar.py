"""Days and time zones, over all of PostgreSQL's years. Python's own calendar has only the years 1 to 9999.

Dates count days since 1970, and timestamps microseconds. As in DuckDB, the greatest integer stands for infinity, and
its negative for minus infinity.
"""

import re
from collections.abc import Callable
from datetime import UTC, date, timedelta, timezone, tzinfo
from functools import cache, lru_cache
from zoneinfo import ZoneInfo, available_timezones

import numpy as np

from rtd.datetimes import DAY_S, EPOCH, SECOND
from rtd.pgwire.values.cells import FEW_ROWS, Vector
from rtd.sql.statement import StatementError

SECOND_US = 10**6
DAY_US = DAY_S * SECOND_US
INFINITE_DATE = 2**31 - 1
INFINITE_TIMESTAMP = 2**63 - 1

BINARY_EPOCH_DAYS = 10_957
"""Binary dates and timestamps count from the year 2000."""
FIRST_DAY = date.min.toordinal() - EPOCH.toordinal()
LAST_DAY = date.max.toordinal() - EPOCH.toordinal()

# The calendar repeats itself, weekdays included, every 400 years.
_CYCLE_DAYS = 146_097
_POSIX_ZONE = re.compile(r"(?:<[^<>]*>|[a-z]{3,})?([+-]?)(\d{1,2})(?::(\d\d))?(?::(\d\d))?", re.ASCII)


def day_number(year: int, month: int, day: int) -> int:
    """The year before 1 is 0. A day that does not exist raises a ValueError."""
    cycles, rest = divmod(year - 1, 400)
    return date(rest + 1, month, day).toordinal() - EPOCH.toordinal() + cycles * _CYCLE_DAYS


def spell_day(days: int) -> tuple[str, bool]:
    """A date such as `0044-03-15`, and whether it is BC."""
    cycles, rest = divmod(days - FIRST_DAY, _CYCLE_DAYS)
    day = date.fromordinal(rest + 1)
    year = day.year + 400 * cycles
    return f"{year if year > 0 else 1 - year:04}-{day.month:02}-{day.day:02}", year <= 0


def spell_clock(ticks: int, digits: int = 6) -> str:
    """A time of day such as `23:59:30.5`."""
    seconds, fraction = divmod(ticks, 10**digits)
    clock = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{clock}.{fraction:0{digits}}".rstrip("0") if fraction else clock


def spell_offset(seconds: int) -> str:
    """An offset from UTC such as `+01` or `-03:30`."""
    clock = spell_clock(abs(seconds), 0)
    return ("-" if seconds < 0 else "+") + clock[:2] + clock[2:].removesuffix(":00").removesuffix(":00")


class Zone:
    """A time zone. Its offsets are seconds east of UTC, and the times that it takes are seconds since 1970."""

    def __init__(self, rules: tzinfo) -> None:
        self._rules = rules
        offset = rules.utcoffset(None)
        self.fixed = None if offset is None else offset // SECOND

    def at_instant(self, seconds: int) -> int:
        moment = (EPOCH + _nearby(seconds) * SECOND).replace(tzinfo=UTC).astimezone(self._rules)
        return (moment.utcoffset() or timedelta()) // SECOND

    def at_wall_clock(self, seconds: int) -> int:
        """Where the clocks skip a time or show it twice, PostgreSQL takes the lesser offset."""
        moment = EPOCH + _nearby(seconds) * SECOND
        return min((self._rules.utcoffset(moment.replace(fold=fold)) or timedelta()) // SECOND for fold in (0, 1))

    def offsets(self, seconds: Vector, at: Callable[[int], int]) -> Vector:
        """`at_instant` or `at_wall_clock` for many times. Python is asked once a day, unless the clocks change then.

        Arrow's functions for zones know no summer time after 2037.
        """
        if self.fixed is not None:
            return np.full(len(seconds), self.fixed)
        if len(seconds) <= FEW_ROWS:
            return _ask(at, seconds)
        days, picks = np.unique(seconds // DAY_S, return_inverse=True)
        at_midnight = _ask(at, days * DAY_S)
        offsets: Vector = at_midnight[picks]
        is_day_of_change = (at_midnight != _ask(at, (days + 1) * DAY_S))[picks]
        distinct, picks = np.unique(seconds[is_day_of_change], return_inverse=True)
        offsets[is_day_of_change] = _ask(at, distinct)[picks]
        return offsets


def _ask(at: Callable[[int], int], seconds: Vector) -> Vector:
    return np.array([at(second) for second in seconds.tolist()], np.int64)


def _nearby(seconds: int) -> int:
    """A time in Python's calendar at which every zone has the same offset."""
    earliest = (FIRST_DAY + 2) * DAY_S
    latest = (LAST_DAY - 2) * DAY_S
    return max(seconds, earliest) if seconds <= latest else latest - (latest - seconds) % (_CYCLE_DAYS * DAY_S)


@cache
def _zone_names() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}


@lru_cache(maxsize=256)
def zone_named(name: str) -> Zone:
    """A zone of the IANA's in any case, or an offset as POSIX writes it: `GMT-1` and `<+01>-01` are east of UTC."""
    lower = name.lower()
    if lower in ("utc", "gmt"):
        return Zone(UTC)
    if (match := _POSIX_ZONE.fullmatch(lower)) and int(match[2]) < 23:
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0) % 60, seconds=int(match[4] or 0) % 60)
        return Zone(timezone(offset if match[1] == "-" else -offset))
    if lower not in _zone_names():
        raise StatementError(f"time zone {name[:80]!r} not recognized", "22023")
    return Zone(ZoneInfo(_zone_names()[lower]))
