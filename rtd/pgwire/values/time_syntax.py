"""One date, time or interval from its text, as PostgreSQL reads it with the DateStyle `ISO, MDY`.

`rtd.datetimes` is another grammar: it has no eras, infinities or named zones, and refuses `1/2/2024` as ambiguous.
"""

import re
import time
from dataclasses import dataclass
from fractions import Fraction

from rtd.datetimes import DAY_S
from rtd.pgwire.values.calendar import (
    DAY_US,
    INFINITE_DATE,
    INFINITE_TIMESTAMP,
    SECOND_US,
    Zone,
    day_number,
    zone_named,
)
from rtd.pgwire.values.syntax import SPACES, invalid, out_of_range
from rtd.sql.statement import StatementError

DATES = range(day_number(-4713, 11, 24), day_number(5_874_898, 1, 1))
TIMESTAMPS = range(DATES.start * DAY_US, day_number(294_247, 1, 1) * DAY_US)
"""PostgreSQL's go on for another 30 years, which DuckDB's do not."""

_LENGTH_MAX = 256
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:n]: month for month, name in enumerate(_MONTH_NAMES.split(), 1) for n in (3, 9)} | {"sept": 9}
_MONTH = f"(?P<month>{'|'.join(_MONTHS)})"
_DAYS = (
    r"(?P<year>\d{3,7})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)",
    r"(?P<month>\d\d?)[-/.](?P<day>\d\d?)[-/.](?P<year>\d{4,7})",
    rf"(?P<day>\d\d?)[- ]{_MONTH}[- ](?P<year>\d{{4,7}})",
    rf"{_MONTH}[- ](?P<day>\d\d?),?[- ](?P<year>\d{{4,7}})",
    rf"(?P<year>\d{{4,7}})-{_MONTH}-(?P<day>\d\d?)",
    r"(?P<relative>yesterday|today|tomorrow)",
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun|(?:mon|tues|wednes|thurs|fri|satur|sun)day),? )?"
_CLOCK = r"(?P<clock>\d\d?:\d\d?(?::\d\d?(?:\.\d*)?)?|\d{6}(?:\.\d*)?)(?: ?(?P<half>[ap]m)\b)?"
_ZONE = r"(?: ?(?P<offset>[+-](?:\d\d?(?::\d\d?){0,2}|\d{3,4}))| ?(?P<zone>[a-z][a-z0-9/_+:-]*))?"
_MOMENTS = [re.compile(rf"{_WEEKDAY}{day}(?:(?:,? |t){_CLOCK})?{_ZONE}", re.ASCII) for day in _DAYS]
_TIME = re.compile(rf"(?:{_DAYS[0]} |t)?{_CLOCK}{_ZONE}", re.ASCII)
_ERA = re.compile(r" (bc|ad)\b")
_RELATIVE_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}
_INFINITIES = {"infinity": 1, "+infinity": 1, "-infinity": -1}
# These are fixed offsets in hours, even where a zone with summer time has the same name.
ABBREVIATIONS = {"z": 0, "zulu": 0, "ut": 0, "wet": 0, "bst": 1, "cet": 1, "met": 1, "cest": 2, "eet": 2, "eest": 3}
ABBREVIATIONS |= {"edt": -4, "est": -5, "cdt": -5, "cst": -6, "mdt": -6, "mst": -7, "pdt": -7, "pst": -8, "jst": 9}
ABBREVIATIONS |= {"hst": -10, "akst": -9, "ast": -4, "ist": 2, "msk": 3, "hkt": 8, "sgt": 8, "kst": 9, "aest": 10}


@dataclass(frozen=True)
class _Moment:
    """A date and a time of day, as they were written."""

    days: int
    seconds: int = 0
    fraction: str = ""
    zone: Zone | int | None = None


def _words(text: str, type_name: str) -> str:
    words = text.strip(SPACES)
    if len(words) > _LENGTH_MAX or not words.isascii():
        raise invalid(text, type_name, "22007")
    return re.sub(f"[{SPACES}]+", " ", words.lower())


def parse_date(text: str, zone: Zone) -> int:
    words = _words(text, "date")
    if words in _INFINITIES:
        return _INFINITIES[words] * INFINITE_DATE
    days = _read_moment(words, text, "date", zone).days
    if days not in DATES:
        raise out_of_range(text, "date", "22008")
    return days


def parse_timestamp(text: str, zone: Zone, *, is_instant: bool) -> int:
    """Microseconds since 1970. A zone in the text counts only for an instant."""
    type_name = "timestamp with time zone" if is_instant else "timestamp"
    words = _words(text, type_name)
    if words in _INFINITIES:
        return _INFINITIES[words] * INFINITE_TIMESTAMP
    moment = _read_moment(words, text, type_name, zone)
    seconds = moment.days * DAY_S + moment.seconds
    if is_instant:
        seconds -= _offset(zone if moment.zone is None else moment.zone, seconds)
    if seconds * SECOND_US not in TIMESTAMPS:
        raise out_of_range(text, type_name, "22008")
    return seconds * SECOND_US + _micros(moment.fraction)


def parse_timetz(text: str, offset: int) -> tuple[int, int]:
    """Microseconds since midnight, and the offset that the text states, or else the given one."""
    match = _TIME.fullmatch(_words(text, "time").replace("allballs", "00:00z"))
    if not match:
        raise invalid(text, "time", "22007")
    seconds, fraction = _read_clock(match, text, "time")
    zone = _read_zone(match, text, "time")
    today = _read_day(match, text, "time", is_bc=False) * DAY_S + seconds if match["year"] else int(time.time())
    return seconds * SECOND_US + _micros(fraction), offset if zone is None else _offset(zone, today)


def _micros(fraction: str) -> int:
    """PostgreSQL rounds by way of a double, which decides the ties."""
    return round(float(f"0.{fraction}") * SECOND_US)


def _offset(zone: Zone | int, wall_clock_s: int) -> int:
    return zone if isinstance(zone, int) else zone.at_wall_clock(wall_clock_s)


def _read_moment(words: str, text: str, type_name: str, zone: Zone) -> _Moment:
    if words == "epoch":
        return _Moment(0, zone=0)
    if words == "now":
        return _now(zone)
    era = _ERA.search(words)
    without_era = _ERA.sub("", words, count=1)
    match = next(filter(None, (pattern.fullmatch(without_era) for pattern in _MOMENTS)), None)
    if not match:
        raise invalid(text, type_name, "22007")
    if "relative" in match.re.groupindex:
        days = _now(zone).days + _RELATIVE_DAYS[match["relative"]]
    else:
        days = _read_day(match, text, type_name, is_bc=era is not None and era[1] == "bc")
    return _Moment(days, *_read_clock(match, text, type_name), _read_zone(match, text, type_name))


def _now(zone: Zone) -> _Moment:
    seconds, micros = divmod(time.time_ns() // 1000, SECOND_US)
    offset = zone.at_instant(seconds)
    days, seconds = divmod(seconds + offset, DAY_S)
    return _Moment(days, seconds, f"{micros:06}", offset)


def _read_day(match: re.Match[str], text: str, type_name: str, *, is_bc: bool) -> int:
    year = int(match["year"])
    month = _MONTHS.get(match["month"]) or int(match["month"])
    try:
        if year:
            return day_number(1 - year if is_bc else year, month, int(match["day"]))
    except ValueError:
        raise out_of_range(text, type_name, "22008") from None
    raise out_of_range(text, type_name, "22008")


def _read_clock(match: re.Match[str], text: str, type_name: str) -> tuple[int, str]:
    """Whole seconds, and the digits after them. A leap second and 24:00:00 are allowed."""
    whole, _, fraction = (match["clock"] or "0:0").partition(".")
    parts = whole.split(":") if ":" in whole else (whole[:2], whole[2:4], whole[4:])
    hour, minute, second = [*map(int, parts), 0][:3]
    is_valid = minute < 60 and second <= 60 and not (match["half"] and hour > 12)
    if match["half"]:
        hour = hour % 12 + (12 if match["half"] == "pm" else 0)
    seconds = hour * 3600 + minute * 60 + second
    if not is_valid or seconds * SECOND_US + _micros(fraction) > DAY_US:
        raise out_of_range(text, type_name, "22008")
    return seconds, fraction


def _read_zone(match: re.Match[str], text: str, type_name: str) -> Zone | int | None:
    if name := match["zone"]:
        if name in ABBREVIATIONS:
            return 3600 * ABBREVIATIONS[name]
        try:
            return zone_named(name)
        except StatementError:
            if "/" in name:
                raise
            raise invalid(text, type_name, "22007") from None
    if not match["offset"]:
        return None
    digits = match["offset"][1:]
    parts = (digits[:-2], digits[-2:]) if digits.isdigit() and len(digits) > 2 else digits.split(":")
    hours, minutes, seconds = [*map(int, parts), 0, 0][:3]
    if hours > 15 or minutes > 59 or seconds > 59:
        raise out_of_range(text, type_name, "22009")
    return (hours * 3600 + minutes * 60 + seconds) * (-1 if match["offset"].startswith("-") else 1)


_MONTHS_FIELD, _DAYS_FIELD, _MICROS_FIELD = range(3)
# Each unit's field and size, by its names.
_UNITS = {
    name: (field, size)
    for names, field, size in (
        ("millennium millennia millenniums mil mils", _MONTHS_FIELD, 12_000),
        ("century centuries cent c", _MONTHS_FIELD, 1200),
        ("decade decades dec decs", _MONTHS_FIELD, 120),
        ("year years yr yrs y", _MONTHS_FIELD, 12),
        ("month months mon mons", _MONTHS_FIELD, 1),
        ("week weeks w", _DAYS_FIELD, 7),
        ("day days d", _DAYS_FIELD, 1),
        ("hour hours hr hrs h", _MICROS_FIELD, 3600 * SECOND_US),
        ("minute minutes min mins m", _MICROS_FIELD, 60 * SECOND_US),
        ("second seconds sec secs s", _MICROS_FIELD, SECOND_US),
        ("millisecond milliseconds msec msecs ms", _MICROS_FIELD, 1000),
        ("microsecond microseconds usec usecs us", _MICROS_FIELD, 1),
    )
    for name in names.split()
}
_COUNT = r"(?:\d++\.?\d*+|\.\d++)"
_PART = re.compile(
    rf" ?(?P<sign>[+-]?) ?(?:(?P<clock>\d++:\d++(?::\d++)?(?:\.\d*+)?)|(?P<years>\d++)-(?P<months>\d++)"
    rf"|(?P<count>{_COUNT}) ?(?P<unit>[a-z]*+)),?"
)
_ISO_UNITS = ("year", "month", "week", "day", "hour", "minute", "second")
_ISO_PARTS = [rf"(?:(-?{_COUNT}){unit[0]})?" for unit in _ISO_UNITS]
_ISO_INTERVAL = re.compile(f"p(?=.){''.join(_ISO_PARTS[:4])}(?:t{''.join(_ISO_PARTS[4:])})?")


def parse_interval(text: str) -> tuple[int, int, int]:
    """The months, days and microseconds of `1 year 2 days 03:04:05`, `@ 3 hours ago`, `1-2` or `P1Y2DT3H`."""
    words = _words(text, "interval")
    if iso := _ISO_INTERVAL.fullmatch(words):
        parts = [(Fraction(count), unit) for count, unit in zip(iso.groups(), _ISO_UNITS, strict=True) if count]
    else:
        parts = _read_parts(words.removeprefix("@").removesuffix(" ago"), text)
    units = [_UNITS.get(unit) for _, unit in parts]
    if not parts or None in units or len(set(units)) < len(units):
        raise invalid(text, "interval", "22007")
    fields = [0, 0, 0]
    for count, unit in parts:
        _add(fields, -count if words.endswith(" ago") else count, *_UNITS[unit])
    months, days, micros = fields
    if not (-(2**31) <= months < 2**31 and -(2**31) <= days < 2**31 and abs(micros) < 2**63):
        raise out_of_range(text, "interval", "22015")
    return months, days, micros


def _read_parts(words: str, text: str) -> list[tuple[Fraction, str]]:
    parts = []
    position = 0
    while position < len(words):
        match = _PART.match(words, position)
        if not match:
            raise invalid(text, "interval", "22007")
        position = match.end()
        if match["clock"]:
            counts = [Fraction(part) for part in match["clock"].split(":")]
            # With a fraction, two numbers are minutes and seconds.
            hours, minutes, seconds = [Fraction(), *counts][-3:] if "." in match["clock"] else [*counts, Fraction()][:3]
            if minutes >= 60 or seconds >= 61:
                raise out_of_range(text, "interval", "22015")
            found = [(hours, "hour"), (minutes, "minute"), (seconds, "second")]
        elif match["years"]:
            if int(match["months"]) >= 12:
                raise out_of_range(text, "interval", "22015")
            found = [(Fraction(12 * int(match["years"]) + int(match["months"])), "month")]
        else:
            following = _PART.match(words, position)
            implied = "second" if not following else "day" if following["clock"] else "?"
            found = [(Fraction(match["count"]), match["unit"] or implied)]
        parts += [(-count if match["sign"] == "-" else count, unit) for count, unit in found]
    return parts


def _add(fields: list[int], count: Fraction, field: int, size: int) -> None:
    """A fraction of a year becomes whole months. That of a month or a day goes down into the next field."""
    amount = count * size
    if field == _MICROS_FIELD or (field == _MONTHS_FIELD and size > 1):
        fields[field] += round(amount)
        return
    fields[field] += int(amount)
    _add(fields, amount - int(amount), field + 1, 30 if field == _MONTHS_FIELD else DAY_US)
