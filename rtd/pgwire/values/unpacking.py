"""Binary numerics and arrays, which are the values whose size varies with their parts."""

import math
import struct
from decimal import Decimal

import numpy as np
import pyarrow as pa

from rtd.pgwire import types
from rtd.pgwire.types import PgType
from rtd.pgwire.values.cells import (
    FEW_ROWS,
    Vector,
    cut_cells,
    data_of,
    from_rows,
    int32_at_each,
    lists_of,
    mask_of,
    offsets_from,
    offsets_of,
    sizes_of,
)
from rtd.pgwire.values.numerals import NEGATIVE, NOT_FINITE, PLACE_VALUES
from rtd.pgwire.values.readers import read_each, round_numeric, round_numerics
from rtd.pgwire.values.syntax import DIMENSIONS_MAX, Nested, check_count, check_lower_bound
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
    length = max(4 * (weight + 1) + scale, 0) if any(groups) else 0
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
        count = min(math.prod(lengths), len(data)) if lengths else 0
        check_count(count)
        for _ in range(count):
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


def split_usual_arrays(cells: pa.Array, element: PgType) -> pa.Array | None:
    """Lists of the elements' cells, found for all rows at once. It is `None` if `unpack_array` must do the work."""
    present = cells.drop_null()
    octets = data_of(present)
    offsets = offsets_of(present).astype(np.int64)
    if sizes_of(present).min() < _ARRAY_HEAD.size:
        return None
    words = int32_at_each(octets)

    def read(positions: Vector) -> Vector:
        return np.asarray(words[np.minimum(positions, len(words) - 1)], np.int64)

    dimensions, flags, oids, lengths, bounds = (read(offsets[:-1] + 4 * place) for place in range(5))
    counts = lengths * dimensions
    has_usual_shape = (dimensions == 0) | ((dimensions == 1) & (bounds == 1) & (counts >= 0))
    is_usual = has_usual_shape & (flags >> 1 == 0) & (oids == element.oid) & (4 * counts < sizes_of(present))
    # Each step takes the next element of every array, which pays only if there are many.
    if not is_usual.all() or counts.sum() < FEW_ROWS * counts.max():
        return None
    firsts = offsets_from(counts)
    starts = np.empty(firsts[-1], np.int64)
    positions = offsets[:-1] + _ARRAY_HEAD.size + 8 * dimensions
    rows = np.arange(len(present))
    for step in range(counts.max()):
        rows = rows[counts[rows] > step]
        starts[firsts[rows] + step] = positions[rows]
        positions[rows] += 4 + np.maximum(read(positions[rows]), 0)
    sizes = read(starts)
    if (positions != offsets[1:]).any() or (sizes < -1).any():
        return None
    all_counts = np.zeros(len(cells), np.int64)
    all_counts[mask_of(cells.is_valid())] = counts
    return lists_of(all_counts, cut_cells(octets, starts + 4, starts + 4 + np.maximum(sizes, 0), sizes < 0), cells)


def _check_element(oid: int, kind: PgType) -> None:
    """The types of text are alike, so it does not matter whether a client goes by the catalog or by a result."""
    expected = (kind.element or kind).oid
    if oid != expected and not (oid in _TEXTS and expected in _TEXTS):
        raise StatementError(f"binary data has array element type {oid} instead of that of {kind.sql_name}", "42804")
