"""From whatever Arrow type a result has to the one that stands for its column's type, without loss or not at all."""

from collections.abc import Callable
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.arrays import is_list, plain
from rtd.datetimes import DAY_S
from rtd.format.types import TICKS_PER_SECOND, is_number
from rtd.pgwire import types
from rtd.pgwire.types import PgType, duckdb_type
from rtd.pgwire.values.calendar import DAY_US, INFINITE_DATE, INFINITE_TIMESTAMP, SECOND_US, Zone
from rtd.pgwire.values.cells import Vector, from_slots, lists_of, mask_of, slots
from rtd.pgwire.values.readers import ARROW_TYPES, read_texts
from rtd.sql.statement import StatementError

_SIMPLE = frozenset(arrow.id for arrow in ARROW_TYPES.values()) | {pa.decimal128(1).id}
_ODD_IN_ARROW = ("UHUGEINT", "BIT", "BIGNUM", "TIME WITH TIME ZONE")


def simplified(array: pa.Array) -> pa.Array:
    """The same values without an encoding or an extension."""
    if array.type.id in _SIMPLE:
        return array
    if getattr(array.type, "type_name", "") == "bignum":
        return _each(array.storage, _spell_bignum)
    if getattr(array.type, "extension_name", "") == "arrow.bool8":
        return array.storage.cast(pa.bool_())
    return plain(array)


def restored(array: pa.Array, field: pa.Field) -> pa.Array:
    """Undo what DuckDB does to the types for which Arrow has no equal."""
    name = duckdb_type(field)
    return _restored(array, name) if name in _ODD_IN_ARROW else array


def _restored(array: pa.Array, name: str) -> pa.Array:
    array = simplified(array)
    if is_list(array.type):
        sizes = pc.list_value_length(array).fill_null(0).to_numpy()
        return lists_of(sizes, _restored(array.flatten(), name), array)
    if name == "UHUGEINT" and pa.types.is_decimal128(array.type):
        words = np.zeros((len(array), 4), np.uint64)
        words[:, :2] = slots(array, "V16").view(np.uint64).reshape(-1, 2)
        return from_slots(words, pa.decimal256(39, 0), array)
    if name == "BIT" and pa.types.is_binary(array.type):
        return _each(array, _spell_bits)
    if name == "TIME WITH TIME ZONE" and pa.types.is_time(array.type) and array.null_count < len(array):
        raise StatementError("a time with time zone would lose its zone; cast it to text or to time", "0A000")
    return array


def _each(array: pa.Array, spell: Callable[[bytes], str]) -> pa.Array:
    return pa.array((None if data is None else spell(data) for data in array.to_pylist()), pa.string())


def _spell_bignum(data: bytes) -> str:
    """Three bytes hold the sign and the size. A negative number has all its bits flipped."""
    number = int.from_bytes(data[3:])
    return str(Decimal(number if data[0] & 0x80 else number + 1 - 256 ** len(data[3:])))


def _spell_bits(data: bytes) -> str:
    """The first byte counts the bits of padding."""
    return "".join(f"{byte:08b}" for byte in data[1:])[data[0] :]


def fit(array: pa.Array, kind: PgType, zone: Zone) -> pa.Array:
    """A simplified array as its type in `ARROW_TYPES`. An interval may also come as a duration in microseconds."""
    source = array.type
    target = ARROW_TYPES[kind.oid]
    if source == target:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), target)
    if pa.types.is_string(source):
        return read_texts(array, kind, target, zone)
    try:
        if kind in (types.DATE, types.TIMESTAMP, types.TIMESTAMPTZ):
            if pa.types.is_timestamp(source) or pa.types.is_date(source):
                return _fit_moments(array, target, zone)
        elif is_number(target) and is_number(source):
            return _fit_numbers(array, target)
        elif kind is types.TIME and pa.types.is_time(source):
            return array.cast(target)
        elif kind is types.INTERVAL and pa.types.is_duration(source):
            return array.cast(pa.duration("us"))
        elif kind is types.UUID and pa.types.is_binary(source):
            return array.cast(target)
    except pa.ArrowInvalid as error:
        sqlstate = "22008" if pa.types.is_temporal(source) else "22003"
        raise StatementError(f"a value does not fit the type {kind.sql_name}: {error}", sqlstate) from None
    raise StatementError(f"values of the type {source} cannot be sent as {kind.sql_name}", "42804")


def _fit_numbers(array: pa.Array, target: pa.DataType) -> pa.Array:
    """Only a float may round."""
    if pa.types.is_integer(target):
        return array.cast(target)
    # Arrow's own cast from a decimal is not always the nearest float.
    floats = (array.cast(pa.string()) if pa.types.is_decimal(array.type) else array).cast(target, safe=False)
    if pa.types.is_floating(array.type) and pc.is_inf(floats).true_count > pc.is_inf(array).true_count:
        raise pa.ArrowInvalid("it is out of range")
    return floats


def _fit_moments(array: pa.Array, target: pa.DataType, zone: Zone) -> pa.Array:
    """Dates and timestamps of any unit, infinite ones included."""
    source = array.type
    if pa.types.is_date32(source):
        ticks = slots(array, np.int32).astype(np.int64)
        is_infinite = np.abs(ticks) >= INFINITE_DATE
        per_day = 1
    else:
        ticks = slots(array, np.int64)
        is_infinite = (ticks >= INFINITE_TIMESTAMP) | (ticks <= -INFINITE_TIMESTAMP)
        per_day = DAY_S * TICKS_PER_SECOND[getattr(source, "unit", "ms")]
    micros = _rescaled(np.where(is_infinite, 0, ticks), per_day, DAY_US)
    is_instant = getattr(source, "tz", None) is not None
    if is_instant != (getattr(target, "tz", None) is not None):
        offsets = zone.offsets(micros // SECOND_US, zone.at_instant if is_instant else zone.at_wall_clock)
        micros = micros + offsets * (SECOND_US if is_instant else -SECOND_US)
    if pa.types.is_timestamp(target):
        return from_slots(np.where(is_infinite, np.sign(ticks) * INFINITE_TIMESTAMP, micros), target, array)
    is_day = ~is_infinite & mask_of(array.is_valid())
    days = np.where(is_infinite, np.sign(ticks) * INFINITE_DATE, _rescaled(micros * is_day, DAY_US, 1))
    return from_slots(days.astype(np.int32), target, array)


def _rescaled(ticks: Vector, per_day: int, wanted_per_day: int) -> Vector:
    if per_day > wanted_per_day:
        whole, rest = np.divmod(ticks, per_day // wanted_per_day)
        if rest.any():
            raise pa.ArrowInvalid("it is too precise")
        return np.asarray(whole)
    factor = wanted_per_day // per_day
    if np.abs(ticks).max() > (INFINITE_TIMESTAMP - DAY_US) // factor:
        raise pa.ArrowInvalid("it is out of range")
    return ticks * factor
