"""Dates, times and timestamps: from text, from counts since 1970, and from Arrow's other temporal types."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rtd.codecs.casting.faults import bad_value, cast_or_refuse, first_failing, first_true, refuse_where, wrong_type
from rtd.codecs.casting.numbers import read_numbers, refuse_large_floats
from rtd.codecs.casting.spelling import Spelling, UnreadableError, any_match, read_distinct, read_plain
from rtd.codecs.remedies import Remedy
from rtd.datetimes import DAY_S, EPOCH, SECOND, AmbiguousDateError, DateOrderError, parse_datetime, parse_time
from rtd.format.types import TICKS_PER_SECOND, TIMESTAMPS, DataType, is_number, stored_type

TEMPORALS = ("DATE", "TIME", *TIMESTAMPS)

_NO_ZONE = "has no time zone, but the column holds instants", Remedy("names the zone of such values", time_zone=...)
_HAS_ZONE = "has a time zone, but the column has none", Remedy("names the column's zone", time_zone=...)
_NOT_MIDNIGHT = "has a time of day, which DATE would lose"
_OUTSIDE_THE_CALENDAR = "is outside the years 1 to 9999"
_NAME_THE_UNIT = Remedy("reads it as a count of s, ms, us or ns since 1970", time_unit=...)

_COUNT = r"^-?[0-9]+(\.[0-9]+)?([eE]\+?[0-9]+)?$"
_FIRST_DAY = (datetime.min - EPOCH).days
_LAST_DAY = (datetime.max - EPOCH).days
# Up to this many values, Python's `min` and `max` are quicker than a call into NumPy.
_FEW_ROWS = 32
# This stands for the offset of a time that the clocks skip or show twice. No zone has such an offset.
_NO_ONE_OFFSET = 10 * DAY_S


def cast_temporal(array: pa.Array, kind: DataType, spelling: Spelling) -> pa.Array:
    """The values as `kind.arrow`. Texts must have been tidied, and the caller then calls `check_temporal`."""
    array = _cut_digits(array, kind, spelling)
    if array.type == kind.arrow:
        return array
    # A count may give digits that the column's unit holds, but its precision does not.
    return _cut_digits(_convert(array, kind, spelling), kind, spelling)


def check_temporal(array: pa.Array, kind: DataType) -> None:
    """Refuse the values that are outside the calendar, or more precise than the column."""
    low, high, step = _allowed_ticks(kind)
    if _are_all_allowed(array, low, high, step):
        return
    ticks = array.view(stored_type(kind.arrow)).fill_null(0).to_numpy()
    outside = "is not a time of day" if kind.root == "TIME" else _OUTSIDE_THE_CALENDAR
    refuse_where(array, pa.array((ticks < low) | (ticks > high)), outside)
    refuse_where(array, pa.array(ticks % step != 0), *_too_precise(kind))


def _allowed_ticks(kind: DataType) -> tuple[int, int, int]:
    """The least and the greatest stored value, and the distance from each to the next."""
    if kind.root == "DATE":
        return _FIRST_DAY, _LAST_DAY, 1
    second = TICKS_PER_SECOND[kind.arrow.unit]
    day = DAY_S * second
    step = max(1, second // 10**kind.precision)
    if kind.root == "TIME":
        return 0, day - 1, step
    return max(_FIRST_DAY * day, -(2**63)), min((_LAST_DAY + 1) * day, 2**63) - 1, step


def _are_all_allowed(array: pa.Array, low: int, high: int, step: int) -> bool:
    """A quick look at the raw buffer. The slots of nulls hold anything, so False only means that one may be bad."""
    if not len(array):
        return True
    width = array.type.byte_width
    start = width * array.offset
    raw = memoryview(array.buffers()[1])[start : start + width * len(array)].cast("q" if width == 8 else "i")
    if len(raw) <= _FEW_ROWS:
        return low <= min(raw) and max(raw) <= high and (step == 1 or not any(tick % step for tick in raw))
    ticks = np.asarray(raw)
    return bool(low <= ticks.min() and ticks.max() <= high and (step == 1 or not (ticks % step).any()))


def _digits_kept(kind: DataType) -> int:
    return min(kind.precision, 3) if kind.root == "TIME" else kind.precision


def _too_precise(kind: DataType) -> tuple[str, Remedy]:
    problem = f"has more than the {_digits_kept(kind)} digits after the second that the column keeps"
    return problem, Remedy("drops the others", cut_digits=True)


def _cut_digits(array: pa.Array, kind: DataType, spelling: Spelling) -> pa.Array:
    """If the user asked for it, round timestamps or times towards the past, as cutting their text would."""
    has_digits = spelling.cut_digits and (pa.types.is_timestamp(array.type) or pa.types.is_time(array.type))
    if not has_digits or kind.root == "DATE":
        return array
    step = max(1, TICKS_PER_SECOND[array.type.unit] // 10 ** _digits_kept(kind))
    ticks = array.view(pa.int64() if array.type.bit_width == 64 else pa.int32())
    excess = pa.array(np.mod(ticks.fill_null(0).to_numpy(), step), ticks.type)
    return pc.subtract_checked(ticks, excess).view(array.type)


def _convert(array: pa.Array, kind: DataType, spelling: Spelling) -> pa.Array:
    source = array.type
    if pa.types.is_string(source) and kind.root in TIMESTAMPS and spelling.time_unit:
        is_count = pc.match_substring_regex(array, _COUNT)
        counted = _read_counts(pc.if_else(is_count, array, None), kind, spelling)
        return pc.coalesce(counted, read_temporal(pc.if_else(is_count, None, array), kind, spelling))
    if pa.types.is_string(source):
        return read_temporal(array, kind, spelling)
    if is_number(source) and kind.root in TIMESTAMPS:
        return _read_counts(array, kind, spelling)
    if pa.types.is_time(source) and kind.root == "TIME":
        return cast_or_refuse(array, kind.arrow, *_too_precise(kind))
    if pa.types.is_timestamp(source) and kind.root != "TIME":
        return _convert_timestamps(array, kind, spelling)
    if pa.types.is_date(source) and kind.root != "TIME":
        return _convert_timestamps(array.cast(pa.timestamp("s" if source == pa.date32() else "ms")), kind, spelling)
    raise wrong_type(array, kind)


def _convert_timestamps(array: pa.Array, kind: DataType, spelling: Spelling) -> pa.Array:
    if (array.type.tz is not None) != (kind.root == "TIMESTAMP_LTZ"):
        if spelling.time_zone is None:
            raise bad_value(array, first_true(array.is_valid()) or 0, *(_HAS_ZONE if array.type.tz else _NO_ZONE))
        change_zone = _to_wall_clock if array.type.tz else _to_instants
        array = change_zone(array, ZoneInfo(spelling.time_zone))
    if kind.root == "DATE":
        seconds = cast_or_refuse(array, pa.timestamp("s"), _NOT_MIDNIGHT).view(pa.int64())
        days = pc.divide(seconds, DAY_S)
        refuse_where(array, pc.not_equal(pc.multiply(days, DAY_S), seconds), _NOT_MIDNIGHT)
        refuse_where(array, pc.greater(pc.abs(days), 2**31 - 1), _OUTSIDE_THE_CALENDAR)
        return days.cast(pa.int32()).view(pa.date32())
    if TICKS_PER_SECOND[array.type.unit] > TICKS_PER_SECOND[kind.arrow.unit]:
        return cast_or_refuse(array, kind.arrow, *_too_precise(kind))
    return cast_or_refuse(array, kind.arrow, "is out of range for the column")


def _read_counts(counts: pa.Array, kind: DataType, spelling: Spelling) -> pa.Array:
    """Counts since 1970 in the unit that the user named. A column without a zone gets UTC's clock, or the named one."""
    if spelling.time_unit is None:
        raise wrong_type(counts, kind, _NAME_THE_UNIT)
    if pa.types.is_floating(counts.type):
        refuse_large_floats(counts)
    counts = counts.cast(pa.string())
    numbers = read_numbers(counts, DataType("DECIMAL", precision=30, scale=9), Spelling(decimal="."))
    factor = Decimal(TICKS_PER_SECOND[kind.arrow.unit]) / TICKS_PER_SECOND[spelling.time_unit]
    exact = pc.multiply(numbers.cast(pa.decimal256(30, 9)), pa.scalar(factor, pa.decimal256(19, 9)))
    whole = pc.floor(exact)
    if not spelling.cut_digits:
        refuse_where(counts, pc.not_equal(whole, exact), *_too_precise(kind))
    try:
        timestamps = whole.cast(pa.int64()).view(kind.arrow)
    except pa.ArrowInvalid:
        index = first_failing(whole, lambda part: part.cast(pa.int64()))
        raise bad_value(counts, index, f"is out of range for the column, as a count of {spelling.time_unit}") from None
    if kind.root == "TIMESTAMP" and spelling.time_zone:
        return _to_wall_clock(timestamps, ZoneInfo(spelling.time_zone))
    return timestamps


def read_temporal(texts: pa.Array, kind: DataType, spelling: Spelling) -> pa.Array:
    """Arrow reads the texts if they are all plain ISO 8601. Otherwise `rtd.datetimes` reads each distinct one."""
    if spelling.cut_digits and kind.root != "DATE":
        digits = _digits_kept(kind)
        surplus = rf"(:\d\d[.,]\d{{{digits}}})\d+" if digits else r"(:\d\d)[.,]\d+"
        texts = pc.replace_substring_regex(texts, surplus, r"\1")
    # Arrow has no parser for times, and lets nanoseconds overflow.
    if kind.root != "TIME" and kind.precision <= 6 and (plain := read_plain(texts, kind.arrow)) is not None:
        return plain
    if spelling.date_order is None and spelling.settles:
        spelling.date_order = _evident_date_order(texts)
    read = {"DATE": _read_date, "TIME": _read_time}.get(kind.root, _read_timestamp)
    return read_distinct(texts, stored_type(kind.arrow), lambda text: read(text, kind, spelling)).view(kind.arrow)


def _evident_date_order(texts: pa.Array) -> str | None:
    """A number above 12 cannot be the month."""
    if any_match(texts, r"^(1[3-9]|[23]\d)[-/]\d"):
        return "dmy"
    return "mdy" if any_match(texts, r"^\d\d?[-/](1[3-9]|[23]\d)[-/]") else None


def _read_date(text: str, kind: DataType, spelling: Spelling) -> int:
    moment, fraction = _read_datetime(text, spelling)
    if moment.time() != time() or fraction.strip("0") or moment.tzinfo:
        raise UnreadableError(_NOT_MIDNIGHT)
    return (moment - EPOCH).days


def _read_time(text: str, kind: DataType, spelling: Spelling) -> int:
    try:
        seconds, fraction = parse_time(text)
    except ValueError as error:
        raise UnreadableError(f"is not a time: {error}") from None
    return _ticks(seconds, fraction, kind)


def _read_timestamp(text: str, kind: DataType, spelling: Spelling) -> int:
    if re.match(_COUNT, text):
        raise UnreadableError("is not a date, but a number", _NAME_THE_UNIT)
    moment, fraction = _read_datetime(text, spelling)
    try:
        if (moment.tzinfo is not None) != (kind.root == "TIMESTAMP_LTZ"):
            moment = _change_zone(moment, spelling)
        if moment.tzinfo:
            moment = moment.astimezone(UTC).replace(tzinfo=None)
    except OverflowError:
        raise UnreadableError(_OUTSIDE_THE_CALENDAR) from None
    return _ticks((moment - EPOCH) // SECOND, fraction, kind)


def _read_datetime(text: str, spelling: Spelling) -> tuple[datetime, str]:
    try:
        return parse_datetime(text, spelling.date_order)
    except AmbiguousDateError as error:
        remedies = (Remedy(f"reads it as {day}", date_order=order) for order, day in error.readings.items())
        raise UnreadableError("is ambiguous", *remedies) from None
    except DateOrderError as error:
        raise UnreadableError(f"is not a date: {error}", Remedy("sets the order", date_order=...)) from None
    except ValueError as error:
        raise UnreadableError(f"is not a date: {error}") from None


def _ticks(seconds: int, fraction: str, kind: DataType) -> int:
    denominator: int = 10 ** len(fraction)
    numerator = seconds * denominator + int(fraction or 0)
    ticks, lost = divmod(numerator * TICKS_PER_SECOND[kind.arrow.unit], denominator)
    if lost:
        raise UnreadableError(*_too_precise(kind))
    if not -(2**63) <= ticks < 2**63:
        raise UnreadableError("is out of range for nanoseconds")
    return ticks


def _change_zone(moment: datetime, spelling: Spelling) -> datetime:
    """An instant's wall-clock time in the named zone, or the reverse."""
    if spelling.time_zone is None:
        raise UnreadableError(*(_HAS_ZONE if moment.tzinfo else _NO_ZONE))
    zone = ZoneInfo(spelling.time_zone)
    if moment.tzinfo:
        return moment.astimezone(zone).replace(tzinfo=None)
    moment = moment.replace(tzinfo=zone)
    if _offset_s(moment) == _NO_ONE_OFFSET:
        raise UnreadableError(f"falls in a change of the clocks in {zone}; add its offset")
    return moment


def _to_wall_clock(instants: pa.Array, zone: ZoneInfo) -> pa.Array:
    def offset_s(utc: datetime) -> int:
        return (utc.replace(tzinfo=UTC).astimezone(zone).replace(tzinfo=None) - utc) // SECOND

    return _shifted(instants, _offsets(instants, offset_s), None)


def _to_instants(times: pa.Array, zone: ZoneInfo) -> pa.Array:
    offsets = _offsets(times, lambda wall_clock: _offset_s(wall_clock.replace(tzinfo=zone)))
    problem = f"falls in a change of the clocks in {zone}; send it with its zone"
    refuse_where(times, pc.and_(pa.array(offsets == _NO_ONE_OFFSET), times.is_valid()), problem)
    return _shifted(times, -offsets, "UTC")


def _offset_s(wall_clock: datetime) -> int:
    if wall_clock.utcoffset() != wall_clock.replace(fold=1).utcoffset():
        return _NO_ONE_OFFSET
    return (wall_clock.utcoffset() or timedelta()) // SECOND


def _offsets(times: pa.Array, offset_s: Callable[[datetime], int]) -> NDArray[np.int64]:
    """Each time's offset from UTC. Python is asked once a day, and once a second only where the clocks change.

    Arrow's `assume_timezone` and `local_timestamp` stop at the last change of the clocks that the zone's file lists,
    which is in 2037 at the latest. They would be an hour off in every summer after that.
    """

    def at(seconds: NDArray[np.int64]) -> NDArray[np.int64]:
        distinct, picks = np.unique(seconds, return_inverse=True)
        return np.array([offset_s(EPOCH + second * SECOND) for second in distinct.tolist()], np.int64)[picks]

    ticks = times.view(pa.int64()).fill_null(0).to_numpy()
    # Python's dates may overflow within two days of the calendar's ends. A value beyond the ends is refused later.
    seconds = np.clip(ticks // TICKS_PER_SECOND[times.type.unit], (_FIRST_DAY + 2) * DAY_S, (_LAST_DAY - 2) * DAY_S)
    midnights = seconds - seconds % DAY_S
    offsets = at(midnights)
    is_day_of_change = (offsets != at(midnights + DAY_S)) | (offsets == _NO_ONE_OFFSET)
    offsets[is_day_of_change] = at(seconds[is_day_of_change])
    return offsets


def _shifted(times: pa.Array, offsets: NDArray[np.int64], zone_name: str | None) -> pa.Array:
    unit = times.type.unit
    ticks = pc.add_checked(times.view(pa.int64()), pa.array(offsets * TICKS_PER_SECOND[unit]))
    return ticks.view(pa.timestamp(unit, zone_name))
