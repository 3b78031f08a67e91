"""Arrow arrays of scalars, cast to a scalar type."""

import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.dates import HAS_ZONE, NO_ZONE, NOT_MIDNIGHT
from rtd.codecs.casting.epochs import NAME_THE_UNIT, cut_digits, read_epochs, too_precise
from rtd.codecs.casting.faults import BadValueError, bad_value, cast_or_refuse, first_true, refuse_where
from rtd.codecs.casting.limits import check_limits
from rtd.codecs.casting.spelling import Spelling
from rtd.codecs.casting.text import NUMBERS, read_text
from rtd.codecs.casting.zones import to_instants, to_wall_clock
from rtd.codecs.remedies import Remedy
from rtd.format.types import FLOATS, INTEGERS, TEXTS, TICKS_PER_SECOND, TIMESTAMPS, DataType, is_number

_types = pa.types


def cast_scalars(array: pa.Array, kind: DataType, spelling: Spelling) -> pa.Array:
    cuts = spelling.cut_digits and kind.root in ("TIME", *TIMESTAMPS)
    if cuts and (_types.is_timestamp(array.type) or _types.is_time(array.type)):
        array = cut_digits(array, kind)
    if array.type != kind.arrow:
        array = _convert(array, kind, spelling)
        if cuts:  # A count may have given digits that the unit holds, but not the precision.
            array = cut_digits(array, kind)
    check_limits(array, kind)
    return array


def wrong_type(array: pa.Array, kind: DataType, *remedies: Remedy) -> BadValueError:
    wanted = str(kind).removesuffix(" NOT NULL")
    return bad_value(array, first_true(array.is_valid()) or 0, f"is {str(array.type)[:200]}, not {wanted}", *remedies)


def _convert(array: pa.Array, kind: DataType, spelling: Spelling) -> pa.Array:
    source = array.type
    if _types.is_string(source):
        return read_text(array, kind, spelling)
    if _types.is_binary(source) and kind.root in TEXTS:
        return cast_or_refuse(array, pa.string(), "is not UTF-8 text")
    if is_number(source):
        if kind.root in NUMBERS or (kind.root == "BOOLEAN" and _types.is_integer(source)):
            return _convert_number(array, kind)
        if kind.root in TIMESTAMPS and spelling.time_unit is None:
            raise wrong_type(array, kind, NAME_THE_UNIT)
        if kind.root in TIMESTAMPS:
            if _types.is_floating(source):
                _refuse_large_floats(array)
            return read_epochs(array.cast(pa.string()), kind, spelling)
    elif _types.is_time(source) and kind.root == "TIME":
        return cast_or_refuse(array, kind.arrow, *too_precise(kind))
    elif (_types.is_timestamp(source) or _types.is_date(source)) and kind.root in ("DATE", *TIMESTAMPS):
        return _convert_moment(array, kind, spelling)
    raise wrong_type(array, kind)


def _convert_number(array: pa.Array, kind: DataType) -> pa.Array:
    if _types.is_floating(array.type) and kind.root in FLOATS:
        rounded = array.cast(kind.arrow)
        refuse_where(array, pc.and_(pc.is_inf(rounded), pc.is_finite(array)), f"is out of range for {kind.root}")
        return rounded
    if _types.is_floating(array.type) and kind.root in INTEGERS:
        whole = cast_or_refuse(array, kind.arrow, f"is not a whole number in the range of {kind.root}")
        _refuse_large_floats(array)
        return whole
    if _types.is_integer(array.type) and kind.root in INTEGERS:
        return cast_or_refuse(array, kind.arrow, f"is out of range for {kind.root}")
    if _types.is_integer(array.type) and kind.root in FLOATS:
        return cast_or_refuse(array, kind.arrow, f"is too large for {kind.root} to hold exactly")
    # By its shortest text, the double 0.1 is the decimal 0.1, as its author meant.
    return read_text(array.cast(pa.string()), kind, Spelling(decimal="."))


def _refuse_large_floats(floats: pa.Array) -> None:
    exact_below = 2.0 ** (53 if floats.type == pa.float64() else 24)
    problem = "is a float too large to be sure of its last digits; send integers"
    refuse_where(floats, pc.greater_equal(pc.abs(floats), exact_below), problem)


def _convert_moment(array: pa.Array, kind: DataType, spelling: Spelling) -> pa.Array:
    if _types.is_date(array.type):
        array = array.cast(pa.timestamp("s" if array.type == pa.date32() else "ms"))
    if (array.type.tz is not None) != (kind.root == "TIMESTAMP_LTZ"):
        array = _change_zone(array, spelling)
    if kind.root == "DATE":
        seconds = cast_or_refuse(array, pa.timestamp("s"), NOT_MIDNIGHT).view(pa.int64())
        days = pc.divide(seconds, 86400)
        refuse_where(array, pc.not_equal(pc.multiply(days, 86400), seconds), NOT_MIDNIGHT)
        refuse_where(array, pc.greater(pc.abs(days), 2**31 - 1), "is outside the years 1 to 9999")
        return days.cast(pa.int32()).view(pa.date32())
    if TICKS_PER_SECOND[array.type.unit] > TICKS_PER_SECOND[kind.arrow.unit]:
        return cast_or_refuse(array, kind.arrow, *too_precise(kind))
    return cast_or_refuse(array, kind.arrow, "is out of range for the column")


def _change_zone(array: pa.Array, spelling: Spelling) -> pa.Array:
    zone = spelling.time_zone
    if zone is None:
        raise bad_value(array, first_true(array.is_valid()) or 0, *(HAS_ZONE if array.type.tz else NO_ZONE))
    return to_wall_clock(array, zone) if array.type.tz else to_instants(array, zone)
