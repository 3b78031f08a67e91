"""Dates, times and intervals as PostgreSQL writes them in its ISO and `postgres` styles."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.encoding.values import join
from rtd.datetimes import DAY_S
from rtd.format.types import TICKS_PER_SECOND
from rtd.pgwire.values.calendar import (
    FIRST_DAY,
    INFINITE_DATE,
    INFINITE_TIMESTAMP,
    LAST_DAY,
    SECOND_US,
    Zone,
    spell_clock,
    spell_day,
    spell_offset,
)
from rtd.pgwire.values.cells import Vector, from_slots, patch, patch_each, slots

INTERVAL_FIELDS = np.dtype([("months", "i4"), ("days", "i4"), ("nanos", "i8")])

_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_HOUR_US = 3600 * SECOND_US
_INVERSE_OF_125 = np.uint64(pow(125, -1, 2**64))


def spell_dates(dates: pa.Array) -> pa.Array:
    days = slots(dates, np.int32)
    return patch_each(dates.cast(pa.string()), (days < FIRST_DAY) | (days > LAST_DAY), days, _spell_far_date)


def _spell_far_date(days: int) -> str:
    if abs(days) >= INFINITE_DATE:
        return "infinity" if days > 0 else "-infinity"
    day, is_bc = spell_day(days)
    return day + " BC" * is_bc


def spell_times(times: pa.Array) -> pa.Array:
    """Times of day, in microseconds or nanoseconds."""
    ticks = slots(times, np.int64)
    is_midnight = ticks >= DAY_S * TICKS_PER_SECOND[times.type.unit]
    spell = partial(spell_clock, digits=_DIGITS[times.type.unit])
    return patch_each(_trimmed(times), is_midnight, ticks, spell)


def _trimmed(array: pa.Array) -> pa.Array:
    """Arrow's text without the zeros at the end of the fraction."""
    return pc.ascii_rtrim(pc.ascii_rtrim(array.cast(pa.string()), "0"), ".")


def spell_timestamps(timestamps: pa.Array, zone: Zone) -> pa.Array:
    """Timestamps in microseconds or nanoseconds. Instants are given in the zone, with its offset."""
    unit = timestamps.type.unit
    second = TICKS_PER_SECOND[unit]
    ticks = slots(timestamps, np.int64)
    limit = INFINITE_TIMESTAMP - DAY_S * second
    is_far = (ticks < max((FIRST_DAY + 1) * DAY_S * second, -limit)) | (ticks > min(LAST_DAY * DAY_S * second, limit))
    if timestamps.type.tz is None:
        texts = _trimmed(timestamps)
    elif zone.fixed == 0:
        texts = join(_trimmed(timestamps.view(pa.timestamp(unit))), "+00")
    else:
        offsets = zone.offsets(ticks // second, zone.at_instant)
        local = from_slots(ticks + offsets * second, pa.timestamp(unit), timestamps)
        texts = join(_trimmed(local), _spell_offsets(offsets))
    spell = partial(_spell_far_timestamp, digits=_DIGITS[unit], zone=zone if timestamps.type.tz else None)
    return patch_each(texts, is_far, ticks, spell)


def _spell_offsets(offsets: Vector) -> pa.Array | str:
    if len(offsets) and (offsets == offsets[0]).all():
        return spell_offset(int(offsets[0]))
    encoded = pa.array(offsets).dictionary_encode()
    return pa.array(map(spell_offset, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


def _spell_far_timestamp(ticks: int, digits: int, zone: Zone | None) -> str:
    if abs(ticks) >= INFINITE_TIMESTAMP:
        return "infinity" if ticks > 0 else "-infinity"
    second = 10**digits
    offset = zone.at_instant(ticks // second) if zone else 0
    days, rest = divmod(ticks + offset * second, DAY_S * second)
    day, is_bc = spell_day(days)
    return f"{day} {spell_clock(rest, digits)}{spell_offset(offset) if zone else ''}{' BC' * is_bc}"


def interval_fields(intervals: pa.Array) -> tuple[Vector, Vector, Vector]:
    """The months, days and microseconds of DuckDB's intervals, or of Arrow's durations in microseconds."""
    if pa.types.is_duration(intervals.type):
        zeros = np.zeros(len(intervals), np.int32)
        return zeros, zeros, slots(intervals, np.int64)
    fields = slots(intervals, INTERVAL_FIELDS)
    # DuckDB lets the nanoseconds wrap around beyond 292 years. Dividing modulo 2**64 undoes that for 36,000 years.
    micros = (fields["nanos"].astype(np.uint64) * _INVERSE_OF_125).view(np.int64) >> 3
    return fields["months"], fields["days"], micros


def spell_intervals(intervals: pa.Array) -> pa.Array:
    """Such as `-1 years -2 mons +3 days 04:05:06.5`. A part has a plus if the one before it has a minus."""
    months, days, micros = interval_fields(intervals)
    years = np.sign(months) * (np.abs(months.astype(np.int64)) // 12)
    is_first = np.ones(len(intervals), bool)
    follows_minus = ~is_first
    pieces: list[pa.Array] = []
    for counts, unit in ((years, " year"), (months - 12 * years, " mon"), (days, " day")):
        is_shown = counts != 0
        if is_shown.any():
            units = pc.if_else(counts == 1, f"{unit} ", f"{unit}s ")
            part = join(pc.if_else(follows_minus & (counts > 0), "+", ""), pa.array(counts).cast(pa.string()), units)
            pieces.append(pc.if_else(is_shown, part, ""))
            is_first = is_first & ~is_shown
            follows_minus = np.where(is_shown, counts < 0, follows_minus)
    hours, rest = np.divmod(np.abs(micros), _HOUR_US)
    signs = pa.array(["", "+", "-"]).take(np.where(micros < 0, 2, follows_minus))
    minutes = pc.binary_replace_slice(_trimmed(from_slots(rest, pa.time64("us"), intervals)), 0, 2, "")
    clocks = join(signs, pc.ascii_lpad(pa.array(hours).cast(pa.string()), 2, "0"), minutes)
    clocks = patch(clocks, ~is_first & (micros == 0), lambda chosen: pa.repeat("", len(chosen)))
    return pc.ascii_rtrim(join(*pieces, clocks), " ")
