"""The one grammar of dates and times, for the values that are written and for those in filters.

Arrow's cast reads plain ISO 8601, and `casting` tries that first. `pc.strptime` cannot read the other spellings: it
knows no fractions of a second, and takes `1/31/24` for the year 24. Python's own parsers stop at microseconds.
"""

import re
from datetime import date, datetime, time, timedelta, timezone

EPOCH = datetime(1970, 1, 1)
SECOND = timedelta(seconds=1)
DAY_S = 86_400

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:n]: month for month, name in enumerate(_MONTH_NAMES.split(), 1) for n in (3, 9)} | {"sept": 9}
_DAYS = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",  # 2024-01-31
    r"(?P<first>\d\d?)[-/](?P<next>\d\d?)[-/](?P<year>\d{4})",  # 31/01/2024 or 1/31/2024
    r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})",  # 31.01.2024
    r"(?:[a-z]{3}, )?(?P<day>\d\d?)[- ](?P<month>[a-z]{3,9})\.?[- ](?P<year>\d{4})",  # Wed, 31 Jan 2024
    r"(?P<month>[a-z]{3,9})\.? (?P<day>\d\d?),? (?P<year>\d{4})",  # January 31, 2024
)
_CLOCK = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,30}))?)?"
    r"(?:[ \u202f]?(?P<half>[ap]m))?"
)
_ZONE = r" ?(?P<zone>z|utc|gmt|(?P<sign>[+-])(?P<hours>[01]\d|2[0-3])(?::?(?P<minutes>[0-5]\d))?)"
_TIME = re.compile(_CLOCK, re.ASCII | re.IGNORECASE)
_DATETIMES = [re.compile(rf"{day}(?:(?:t|,? +){_CLOCK}(?:{_ZONE})?)?", re.ASCII | re.IGNORECASE) for day in _DAYS]


class AmbiguousDateError(ValueError):
    """The day and the month could be either way round. `readings` has the date in each order, `dmy` and `mdy`."""

    def __init__(self, readings: dict[str, date]) -> None:
        super().__init__(f"it could be {readings['dmy']} or {readings['mdy']}")
        self.readings = readings


class DateOrderError(ValueError):
    """The day and the month are not in the order that the caller named."""


def parse_time(text: str) -> tuple[int, str]:
    """The whole seconds since midnight, and the digits after them. Any other text raises a ValueError."""
    match = _TIME.fullmatch(text)
    if not match:
        raise ValueError("write it like 23:59:30")
    clock = _clock(match)
    return clock.hour * 3600 + clock.minute * 60 + clock.second, match["fraction"] or ""


def parse_datetime(text: str, date_order: str | None = None) -> tuple[datetime, str]:
    """A date or timestamp to the whole second, and the digits after that. Any other text raises a ValueError."""
    for pattern in _DATETIMES:
        if match := pattern.fullmatch(text):
            return datetime.combine(_day(match, date_order), _clock(match), _zone(match)), match["fraction"] or ""
    raise ValueError("write it like 2024-01-31 or 2024-01-31T23:59:30, with all four digits of the year")


def _day(match: re.Match[str], date_order: str | None) -> date:
    year = int(match["year"])
    if "month" in match.re.groupindex:
        month = match["month"].lower()
        return date(year, int(month) if month.isdigit() else _MONTHS.get(month, 0), int(match["day"]))
    first = int(match["first"])
    second = int(match["next"])
    if date_order is None:
        if first != second and 1 <= first <= 12 and 1 <= second <= 12:
            raise AmbiguousDateError({"dmy": date(year, second, first), "mdy": date(year, first, second)})
        date_order = "dmy" if first > 12 else "mdy"
    elif (second if date_order == "dmy" else first) > 12:
        raise DateOrderError(f"the column's order is {date_order}")
    return date(year, second, first) if date_order == "dmy" else date(year, first, second)


def _clock(match: re.Match[str]) -> time:
    hour = int(match["hour"] or 0)
    if match["half"]:
        if not 1 <= hour <= 12:
            raise ValueError("the hour must be in 1..12")
        hour = hour % 12 + (12 if match["half"].lower() == "pm" else 0)
    return time(hour, int(match["minute"] or 0), int(match["second"] or 0))


def _zone(match: re.Match[str]) -> timezone | None:
    if not match["zone"]:
        return None
    offset = timedelta(hours=int(match["hours"] or 0), minutes=int(match["minutes"] or 0))
    return timezone(-offset if match["sign"] == "-" else offset)
