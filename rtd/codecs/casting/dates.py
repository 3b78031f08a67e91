"""Dates, times and timestamps from text."""

import re
from datetime import UTC, date, datetime, time, timedelta, timezone
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.epochs import EPOCH_COUNT, NAME_THE_UNIT, digits_kept, too_precise
from rtd.codecs.casting.spelling import Spelling, UnreadableError, read_distinct, read_plain
from rtd.codecs.remedies import Remedy
from rtd.format.types import TICKS_PER_SECOND, DataType, stored_type

NO_ZONE = "has no time zone, but the column holds instants", Remedy("names the zone of such values", time_zone=...)
HAS_ZONE = "has a time zone, but the column has none", Remedy("names the column's zone", time_zone=...)
NOT_MIDNIGHT = "has a time of day, which DATE would lose"

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:n]: month for month, name in enumerate(_MONTH_NAMES.split(), 1) for n in (3, 9)} | {"sept": 9}
_CLOCK = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,30}))?)?"
    r"(?:[ \u202f]?(?P<half>[ap]m))?"
)
_ZONE = r" ?(?P<zone>z|utc|gmt|(?P<sign>[+-])(?P<hours>\d\d)(?::?(?P<minutes>[0-5]\d))?)"
_EITHER_ORDER = r"(?P<first>\d\d?)[-/](?P<next>\d\d?)[-/](?P<year>\d{4})"
_FLAGS = re.ASCII | re.IGNORECASE
_TIME = re.compile(_CLOCK, _FLAGS)
_MOMENTS = [
    re.compile(rf"{day}(?:(?:t|,? +){_CLOCK}(?:{_ZONE})?)?", _FLAGS)
    for day in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        _EITHER_ORDER,
        r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})",
        r"(?:[a-z]{3}, )?(?P<day>\d\d?)[- ](?P<month>[a-z]{3,9})\.?[- ](?P<year>\d{4})",
        r"(?P<month>[a-z]{3,9})\.? (?P<day>\d\d?),? (?P<year>\d{4})",
    )
]
_EPOCH = datetime(1970, 1, 1)
_SECOND = timedelta(seconds=1)


def read_temporal(texts: pa.Array, kind: DataType, spelling: Spelling) -> pa.Array:
    if spelling.cut_digits and kind.root != "DATE":
        kept = rf"[.,][0-9]{{{digits_kept(kind)}}}" if digits_kept(kind) else ""
        texts = pc.replace_substring_regex(texts, rf"(:[0-9][0-9]{kept}){'' if kept else '[.,]'}[0-9]+", r"\1")
    # Arrow has no parser for times, and lets nanoseconds overflow.
    if kind.root != "TIME" and kind.precision <= 6 and (plain := read_plain(texts, kind.arrow)) is not None:
        return plain
    _settle_date_order(texts, spelling)
    read = {"DATE": _read_date, "TIME": _read_time}.get(kind.root, _read_timestamp)
    return read_distinct(texts, stored_type(kind.arrow), lambda text: read(text, kind, spelling)).view(kind.arrow)


def _settle_date_order(texts: pa.Array, spelling: Spelling) -> None:
    if spelling.date_order is None and spelling.settles:
        for order, pattern in (("dmy", r"^(1[3-9]|[23]\d)[-/]\d"), ("mdy", r"^\d\d?[-/](1[3-9]|[23]\d)[-/]")):
            if pc.match_substring_regex(texts, pattern).true_count:
                spelling.date_order = order
                return


def _read_date(text: str, kind: DataType, spelling: Spelling) -> int:
    moment, nanoseconds = _read_moment(text, spelling)
    if moment.time() != time() or nanoseconds or moment.tzinfo:
        raise UnreadableError(NOT_MIDNIGHT)
    return (moment - _EPOCH).days


def _read_time(text: str, kind: DataType, spelling: Spelling) -> int:
    try:
        if not (match := _TIME.fullmatch(text)):
            raise ValueError("write it like 23:59:30")
        clock, nanoseconds = _read_clock(match.groupdict())
    except ValueError as error:
        raise UnreadableError(f"is not a time: {error}") from None
    return _ticks(clock.hour * 3600 + clock.minute * 60 + clock.second, nanoseconds, kind)


def _read_timestamp(text: str, kind: DataType, spelling: Spelling) -> int:
    if re.match(EPOCH_COUNT, text):
        raise UnreadableError("is not a date, but a number", NAME_THE_UNIT)
    moment, nanoseconds = _read_moment(text, spelling)
    try:
        if (moment.tzinfo is not None) != (kind.root == "TIMESTAMP_LTZ"):
            moment = _change_zone(moment, spelling)
        if moment.tzinfo:
            moment = moment.astimezone(UTC).replace(tzinfo=None)
    except OverflowError:
        raise UnreadableError("is outside the years 1 to 9999") from None
    return _ticks((moment - _EPOCH) // _SECOND, nanoseconds, kind)


def _change_zone(moment: datetime, spelling: Spelling) -> datetime:
    """An instant's wall-clock time in the named zone, or the reverse."""
    if spelling.time_zone is None:
        raise UnreadableError(*(HAS_ZONE if moment.tzinfo else NO_ZONE))
    zone = ZoneInfo(spelling.time_zone)
    if moment.tzinfo:
        return moment.astimezone(zone).replace(tzinfo=None)
    moment = moment.replace(tzinfo=zone)
    if moment.utcoffset() != moment.replace(fold=1).utcoffset():
        raise UnreadableError(f"falls in a change of the clocks in {spelling.time_zone}; add its offset")
    return moment


def _ticks(seconds: int, nanoseconds: int, kind: DataType) -> int:
    ticks, lost = divmod(seconds * 10**9 + nanoseconds, 10**9 // TICKS_PER_SECOND[kind.arrow.unit])
    if lost:
        raise UnreadableError(*too_precise(kind))
    if not -(2**63) <= ticks < 2**63:
        raise UnreadableError("is out of range for nanoseconds")
    return ticks


def _read_moment(text: str, spelling: Spelling) -> tuple[datetime, int]:
    """The whole seconds, and the nanoseconds after them."""
    match = next(filter(None, (pattern.fullmatch(text) for pattern in _MOMENTS)), None)
    try:
        if match is None:
            raise ValueError("write it like 2024-01-31 or 2024-01-31T23:59:30, with all four digits of the year")
        parts = match.groupdict()
        clock, nanoseconds = _read_clock(parts) if parts["hour"] else (time(), 0)
        offset = timedelta(hours=int(parts["hours"] or 0), minutes=int(parts["minutes"] or 0))
        zone = timezone(-offset if parts["sign"] == "-" else offset) if parts["zone"] else None
        return datetime.combine(_read_day(parts, spelling), clock, zone), nanoseconds
    except ValueError as error:
        raise UnreadableError(f"is not a date: {error}") from None


def _read_day(parts: dict[str, str], spelling: Spelling) -> date:
    year = int(parts["year"])
    if "first" not in parts:
        month = parts["month"].lower()
        return date(year, int(month) if month.isdigit() else _MONTHS.get(month, 0), int(parts["day"]))
    first = int(parts["first"])
    second = int(parts["next"])
    if spelling.date_order is None and first != second and 1 <= first <= 12 and 1 <= second <= 12:
        raise UnreadableError(
            "is ambiguous",
            Remedy(f"reads it as {date(year, second, first)}", date_order="dmy"),
            Remedy(f"reads it as {date(year, first, second)}", date_order="mdy"),
        )
    is_day_first = spelling.date_order == "dmy" if spelling.date_order else first > 12
    day, month_number = (first, second) if is_day_first else (second, first)
    if spelling.date_order and month_number > 12:
        raise UnreadableError(
            f"is not a date: the column's order is {spelling.date_order}", Remedy("sets the order", date_order=...)
        )
    return date(year, month_number, day)


def _read_clock(parts: dict[str, str]) -> tuple[time, int]:
    hour = int(parts["hour"])
    fraction = (parts["fraction"] or "").ljust(9, "0")
    if parts["half"]:
        if not 1 <= hour <= 12:
            raise ValueError("the hour must be in 1..12")
        hour = hour % 12 + (12 if parts["half"].lower() == "pm" else 0)
    if int(fraction[9:] or 0):
        raise UnreadableError("is more precise than a nanosecond")
    return time(hour, int(parts["minute"]), int(parts["second"] or 0)), int(fraction[:9])
