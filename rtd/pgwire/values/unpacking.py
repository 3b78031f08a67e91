"""Binary numerics and arrays, which are the values whose size varies with their parts."""

import math
import struct
from decimal import Decimal

import numpy as np
import pyarrow as pa

from rtd.pgwire import types
from rtd.pgwire.types import PgType
from rtd.pgwire.values.cells import Vector, data_of, from_rows, offsets_of, sizes_of
from rtd.pgwire.values.numerals import NEGATIVE, NOT_FINITE, PLACE_VALUES
from rtd.pgwire.values.readers import read_each, round_numeric, round_numerics
from rtd.pgwire.values.syntax import DIMENSIONS_MAX, Nested, check_lower_bound
from rtd.sql.statement import StatementError

_NUMERIC_HEAD = struct.Struct("!HhHH")
_ARRAY_HEAD = struct.Struct("!iiI")
_INT32 = struct.Struct("!i")
_SCALE_MAX = 0x3FFF
_NOT_FINITE_NAMES = {sign: name for name, sign in NOT_FINITE.items()}
_TEXTS = (types.TEXT.oid, types.VARCHAR.oid, types.BPCHAR.oid, types.NAME.oid)
_GROUP_DIGITS = (np.arange(10_000)[:, None] // PLACE_VALUES % 10 + ord("0")).astype(np.uint8)


def bad_binary(kind: PgType) -> StatementError:
    return StatementError(f"incorrect binary data format for type {kind.sql_name}", "22P03")


def unpack_numeric(data: bytes) -> Decimal:
    """As in PostgreSQL, digits beyond the stated scale are dropped."""
    if len(data) < _NUMERIC_HEAD.size or len(data) != _NUMERIC_HEAD.size + 2 * int.from_bytes(data[:2]):
        raise bad_binary(types.NUMERIC)
    count, weight, sign, scale = _NUMERIC_HEAD.unpack_from(data)
    if sign in _NOT_FINITE_NAMES:
        return Decimal(_NOT_FINITE_NAMES[sign])
    groups = struct.unpack_from(f"!{count}H", data, _NUMERIC_HEAD.size)
    if sign not in (0, NEGATIVE) or scale > _SCALE_MAX or max(groups, default=0) > 9999:
        raise bad_binary(types.NUMERIC)
    length = max(4 * (weight + 1) + scale, 0)
    digits = "".join(f"{group:04}" for group in groups)[:length].ljust(length, "0")
    return Decimal(f"{'-' if sign else ''}0{digits}e-{scale}")


def unpack_numerics(cells: pa.Array, target: pa.DataType) -> pa.Array:
    """A column of numerics, rounded to a decimal type."""
    texts = _numeric_texts(cells, target)
    try:
        if texts is not None:
            return round_numerics(texts, 4 * (target.scale // 4 + 1), target)
    except pa.ArrowInvalid:
        pass  # Python finds the value, and says what is wrong with it.
    return read_each(cells, target, lambda data: round_numeric(unpack_numeric(data), target))


def _numeric_texts(cells: pa.Array, target: pa.DataType) -> pa.Array | None:
    """Texts of one width, with a place more than `target` at least, or `None` if a cell is bad or too large."""
    is_valid = sizes_of(cells, -1) >= 0
    sizes = sizes_of(cells)
    data = data_of(cells)
    starts = offsets_of(cells)[:-1, None]
    if not is_valid.any() or (sizes[is_valid] < _NUMERIC_HEAD.size).any():
        return None

    def words(places: Vector) -> Vector:
        at = starts + 2 * places
        return np.asarray(data.take(at, mode="clip").astype(np.int32) << 8 | data.take(at + 1, mode="clip"))

    counts, weights, signs, scales = (words(np.arange(4, dtype=np.int32)) * is_valid[:, None]).T
    weights = weights.astype(np.int16).astype(np.int32)
    whole_groups = max(int(weights.max()) + 1, 1)
    powers = np.arange(whole_groups - 1, -(target.scale // 4) - 2, -1, dtype=np.int32)
    if len(powers) > 18 or (is_valid & (sizes != 8 + 2 * counts)).any() or (signs & ~NEGATIVE).any():
        return None
    places = weights[:, None] - powers
    groups = words(4 + places) * ((places >= 0) & (places < counts[:, None]))
    if groups.max() > 9999 or scales.max() > _SCALE_MAX:
        return None
    digits = _GROUP_DIGITS[groups].reshape(len(cells), -1)
    point = 4 * whole_groups
    digits[np.arange(digits.shape[1]) >= point + scales[:, None]] = ord("0")
    marks = np.where(signs[:, None], ord("-"), ord("0")).astype(np.uint8)
    points = np.full_like(marks, ord("."))
    return from_rows(np.hstack([marks, digits[:, :point], points, digits[:, point:]]), cells).view(pa.string())


def unpack_array(data: bytes, kind: PgType) -> Nested:
    """The cells of an array's elements."""
    try:
        dimensions, flags, oid = _ARRAY_HEAD.unpack_from(data)
        if not 0 <= dimensions <= DIMENSIONS_MAX or flags not in (0, 1):
            raise bad_binary(kind)
        _check_element(oid, kind)
        bounds = struct.unpack_from(f"!{2 * dimensions}i", data, _ARRAY_HEAD.size)
        lengths = bounds[::2]
        position = _ARRAY_HEAD.size + 8 * dimensions
        items: Nested = []
        for _ in range(min(math.prod(lengths), len(data)) if lengths else 0):
            (size,) = _INT32.unpack_from(data, position)
            if size < -1:
                raise bad_binary(kind)
            items.append(None if size < 0 else data[position + 4 : position + 4 + size])
            position += 4 + max(size, 0)
    except struct.error:
        raise bad_binary(kind) from None
    if position != len(data) or min(lengths, default=0) < 0:
        raise bad_binary(kind)
    if items:
        for bound in bounds[1::2]:
            check_lower_bound(bound + (kind in types.VECTORS))
        for length in lengths[:0:-1]:
            items = [items[start : start + length] for start in range(0, len(items), length)]
    return items


def _check_element(oid: int, kind: PgType) -> None:
    """The types of text are alike, so it does not matter whether a client goes by the catalog or by a result."""
    expected = (kind.element or kind).oid
    if oid != expected and not (oid in _TEXTS and expected in _TEXTS):
        raise StatementError(f"binary data has array element type {oid} instead of that of {kind.sql_name}", "42804")
