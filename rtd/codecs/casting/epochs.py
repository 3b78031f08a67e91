"""Timestamps from counts since 1970, and times without the digits that their column does not keep."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.faults import bad_value, first_failing, refuse_where
from rtd.codecs.casting.numbers import read_numbers
from rtd.codecs.casting.spelling import Spelling
from rtd.codecs.casting.zones import to_wall_clock
from rtd.codecs.remedies import Remedy
from rtd.format.types import TICKS_PER_SECOND, DataType

EPOCH_COUNT = r"^-?[0-9]+(\.[0-9]+)?([eE]\+?[0-9]+)?$"
NAME_THE_UNIT = Remedy("reads it as a count of s, ms, us or ns since 1970", time_unit=...)

_COUNT = DataType("DECIMAL", precision=30, scale=9)


def too_precise(kind: DataType) -> tuple[str, Remedy]:
    problem = f"has more than the {digits_kept(kind)} digits after the second that the column keeps"
    return problem, Remedy("drops the others", cut_digits=True)


def digits_kept(kind: DataType) -> int:
    return min(kind.precision, 3) if kind.root == "TIME" else kind.precision


def cut_digits(times: pa.Array, kind: DataType) -> pa.Array:
    """Timestamps or times in their own unit, rounded towards the past, as cutting their text would."""
    step = TICKS_PER_SECOND[times.type.unit] // 10 ** digits_kept(kind)
    if step <= 1:
        return times
    ticks = times.view(pa.int64() if times.type.bit_width == 64 else pa.int32())
    excess = pa.array(np.mod(ticks.fill_null(0).to_numpy(), step), ticks.type)
    return pc.subtract_checked(ticks, excess).view(times.type)


def read_epochs(counts: pa.Array, kind: DataType, spelling: Spelling) -> pa.Array:
    """Counts as text, in the unit that the user named. A column without a zone gets UTC's clock, or the named one."""
    assert spelling.time_unit
    unit = kind.arrow.unit
    scale = Decimal(TICKS_PER_SECOND[unit]) / TICKS_PER_SECOND[spelling.time_unit]
    numbers = read_numbers(counts, _COUNT, Spelling(decimal=".")).cast(pa.decimal256(_COUNT.precision, _COUNT.scale))
    exact = pc.multiply(numbers, pa.scalar(scale, pa.decimal256(19, 9)))
    whole = pc.floor(exact)
    if not spelling.cut_digits:
        refuse_where(counts, pc.not_equal(whole, exact), *too_precise(kind))
    try:
        ticks = whole.cast(pa.int64())
    except pa.ArrowInvalid:
        index = first_failing(whole, lambda part: part.cast(pa.int64()))
        raise bad_value(counts, index, f"is out of range for the column, as a count of {spelling.time_unit}") from None
    if kind.root == "TIMESTAMP" and spelling.time_zone:
        return to_wall_clock(ticks.view(pa.timestamp(unit)), spelling.time_zone)
    return ticks.view(kind.arrow)
