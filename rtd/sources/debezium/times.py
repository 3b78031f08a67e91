"""Dates, times and timestamps, from Debezium's counts and structures to what the casts take."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.dates import check_temporal
from rtd.codecs.casting.faults import BadValueError, cast_or_refuse, refuse_where, show
from rtd.format.types import TICKS_PER_SECOND, DataType

_AS_TEXT = "a STRING column holds it, if the events carry their schema"
# PostgreSQL's connector sends these counts for infinity and for minus infinity.
_INFINITIES = {
    "days": (-2147472692, -2147472691),
    "ms": (9223372036825200, -9223372036832400),
    "us": (9223372036825200000, -9223372036832400000),
    "ns": (2**63 - 1, -(2**63)),
}
_INFINITY_TEXTS = ("infinity", "-infinity")
_SPECIAL_VALUES = {"POSITIVE_INFINITY": "infinity", "NEGATIVE_INFINITY": "-infinity"}
_DIGITS = {"ms": 3, "us": 6, "ns": 9}
# MySQL's TIME is a duration of less than this, with either sign.
_HOURS_LIMIT = 839
# As microseconds these are beyond any time and beyond the year 9999, so a greater count must be of nanoseconds.
_MICROSECONDS_LIMITS = {"TIME": _HOURS_LIMIT * 3600 * 10**6, "TIMESTAMP": 253402300800 * 10**6}

_DATE_PARTS = ("year", "month", "day")
_CLOCK_PARTS = ("hour", "minute", "second", "nanos")
_DURATION_PARTS = ("years", "months", "days", "hours", "minutes", "seconds", "nanos")


def needs_unit(ticks: pa.Array, root: str) -> pa.Array:
    """Which counts have several readings. The others can be read as nanoseconds."""
    limit = _MICROSECONDS_LIMITS[root]
    is_small = pc.and_(pc.greater(ticks, -limit), pc.less(ticks, limit))
    return pc.or_(pc.and_(is_small, pc.not_equal(ticks, 0)), pc.is_in(ticks, pa.array(_INFINITIES["us"])))


def moments(ticks: pa.Array, root: str, unit: str) -> pa.Array:
    """Counts without nulls as Arrow's dates, times or timestamps."""
    if root == "TIME":
        day = 86400 * TICKS_PER_SECOND[unit]
        is_outside = pc.or_(pc.less(ticks, 0), pc.greater_equal(ticks, day))
        refuse_where(ticks, is_outside, f"is not a time of day; {_AS_TEXT}")
        return ticks.cast(pa.int32()).view(pa.time32(unit)) if unit == "ms" else ticks.view(pa.time64(unit))
    is_infinite = pc.is_in(ticks, pa.array(_INFINITIES[unit]))
    refuse_where(ticks, is_infinite, f"stands for infinity, which is outside the years 1 to 9999; {_AS_TEXT}")
    if root == "DATE":
        return cast_or_refuse(ticks, pa.int32(), "is outside the years 1 to 9999").view(pa.date32())
    return ticks.view(pa.timestamp(unit))


def moment_texts(ticks: pa.Array, root: str, unit: str) -> pa.Array:
    """Counts without nulls as text, which also holds infinity and the times that are not within a day."""
    if root == "TIME":
        return _clock_texts(ticks, unit)
    infinities = pa.array(_INFINITY_TEXTS).take(pc.index_in(ticks, pa.array(_INFINITIES[unit])))
    finite = moments(pc.if_else(infinities.is_valid(), 0, ticks), root, unit)
    check_temporal(finite, DataType(root, precision=_DIGITS.get(unit, 0)))
    return pc.coalesce(infinities, finite.cast(pa.string()))


def _clock_texts(ticks: pa.Array, unit: str) -> pa.Array:
    hour = 3600 * TICKS_PER_SECOND[unit]
    limit = _HOURS_LIMIT * hour
    refuse_where(ticks, pc.or_(pc.less(ticks, -limit), pc.greater(ticks, limit)), "is too long for a time")
    hours, rest = np.divmod(np.abs(ticks.to_numpy()), hour)
    signs = pc.if_else(pc.less(ticks, 0), "-", "")
    hour_texts = pc.utf8_lpad(pa.array(hours).cast(pa.string()), 2, "0")
    rest_texts = pc.utf8_slice_codeunits(moments(pa.array(rest), "TIME", unit).cast(pa.string()), 2)
    return pc.binary_join_element_wise(signs, hour_texts, rest_texts, "")


def structured_texts(values: list[dict[str, Any]]) -> pa.Array:
    """The objects of `time.precision.mode=structured` as ISO 8601."""
    texts = list(map(_structured_text, values))
    if None in texts:
        index = texts.index(None)
        raise BadValueError(index, f"{show(values[index])} lacks parts that time.precision.mode=structured writes")
    return pa.array(texts, pa.string())


def _structured_text(value: dict[str, Any]) -> str | None:
    if value.get("specialValue") is not None:
        return _SPECIAL_VALUES.get(str(value["specialValue"]))
    groups = [parts for parts in (_DATE_PARTS, _CLOCK_PARTS, _DURATION_PARTS, ("offsetSeconds",)) if parts[0] in value]
    if not groups or any(type(value.get(part)) is not int for parts in groups for part in parts):
        return None
    if _DURATION_PARTS in groups:
        nanos = value["seconds"] * 10**9 + value["nanos"]
        seconds = f"{'-' * (nanos < 0)}{abs(nanos) // 10**9}{_fraction(abs(nanos) % 10**9)}"
        return "P{years}Y{months}M{days}DT{hours}H{minutes}M".format_map(value) + f"{seconds}S"
    halves = []
    if _DATE_PARTS in groups:
        halves.append("{year:04}-{month:02}-{day:02}".format_map(value))
    if _CLOCK_PARTS in groups:
        halves.append("{hour:02}:{minute:02}:{second:02}".format_map(value) + _fraction(value["nanos"]))
    return "T".join(halves) + (_offset(value["offsetSeconds"]) if "offsetSeconds" in value else "")


def _fraction(nanos: int) -> str:
    return f".{nanos:09}".rstrip("0") if nanos else ""


def _offset(offset_s: int) -> str:
    if not offset_s:
        return "Z"
    minutes, seconds = divmod(abs(offset_s), 60)
    text = f"{'-' if offset_s < 0 else '+'}{minutes // 60:02}:{minutes % 60:02}"
    return f"{text}:{seconds:02}" if seconds else text
