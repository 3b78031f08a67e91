"""How much memory Arrow data takes once dictionaries, views and runs are spelled out, found without doing so."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rtd.codecs.casting.arrays import VIEWS, as_entries, is_list
from rtd.codecs.casting.names import check_column_count
from rtd.errors import TooLargeError, UnsupportedError
from rtd.format.types import NESTING_MAX
from rtd.units import format_size

_types = pa.types
_VARIABLE = (pa.string().id, pa.binary().id, pa.large_string().id, pa.large_binary().id)
# The types whose buffers hold each value in full.
_FLAT = frozenset(_VARIABLE) | {
    arrow.id
    for arrow in (
        *(pa.bool_(), pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.float32(), pa.float64()),
        *(pa.date32(), pa.time32("ms"), pa.timestamp("us"), pa.decimal128(1)),
    )
}


class Allowance:
    """What one input may take in memory. Only the thread that decodes the input spends from it."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._spent_bytes = 0.0

    def spend(self, size: float) -> None:
        self._spent_bytes += size
        self.check(self._spent_bytes)

    def check(self, size: float) -> None:
        if size > self.limit_bytes:
            raise TooLargeError(f"the rows decode to more than the limit of {format_size(self.limit_bytes)}")


def is_flat(schema: pa.Schema) -> bool:
    return all(arrow.id in _FLAT for arrow in schema.types)


def check_shape(schema: pa.Schema) -> None:
    """Refuse too many columns, and too deep ones. A reader calls this before it decodes any row."""
    check_column_count(len(schema.names))  # Reading the names also checks their UTF-8.
    others = [arrow for arrow in schema.types if arrow.id not in _FLAT]
    check_column_count(len(schema) - len(others) + sum(_count_leaves(arrow, 0) for arrow in others))


def _count_leaves(arrow: pa.DataType, depth: int) -> int:
    if depth > NESTING_MAX:
        raise TooLargeError(f"a column nests deeper than the limit of {NESTING_MAX} levels")
    if _types.is_union(arrow):
        raise UnsupportedError("Paimon has no type for Arrow's unions")
    if isinstance(arrow, pa.BaseExtensionType):
        return _count_leaves(arrow.storage_type, depth)
    if _types.is_dictionary(arrow):
        return _count_leaves(arrow.value_type, depth + 1)
    step = 0 if _types.is_map(arrow) else 1  # A map's entries are a level of their own.
    return sum(_count_leaves(arrow.field(at).type, depth + step) for at in range(arrow.num_fields)) or 1


def spend_and_validate(batch: pa.RecordBatch, allowance: Allowance) -> None:
    """Spend what the batch will take once it is spelled out. Raises Arrow's errors for malformed data."""
    batch.validate()
    # Full validation visits every stored value, so those are counted first, by what is safe to look at.
    stored = sum(map(_stored_bytes, batch.columns))
    allowance.check(stored)
    batch.validate(full=True)
    allowance.spend(max(stored, sum(float(_row_bytes(column).sum()) for column in batch.columns)))


def _children(array: pa.Array) -> list[pa.Array]:
    if isinstance(array.type, pa.BaseExtensionType):
        return [array.storage]
    if _types.is_dictionary(array.type):
        return [array.dictionary]
    if _types.is_struct(array.type):
        return [array.field(at) for at in range(array.type.num_fields)]
    return [array.values] if array.type.num_fields else []


def _stored_bytes(array: pa.Array) -> float:
    if array.type.id in VIEWS:
        return float(_view_lengths(array).sum()) + len(array)
    if children := _children(array):
        return len(array) + sum(map(_stored_bytes, children))
    return float(max(len(array), array.get_total_buffer_size()))


def _view_lengths(array: pa.Array) -> NDArray[np.float64]:
    if not len(array):
        return np.zeros(0)
    views = np.frombuffer(array.buffers()[1], np.uint32, 4 * (array.offset + len(array)))
    return views[4 * array.offset :: 4].astype(np.float64)


def _row_bytes(array: pa.Array) -> NDArray[np.float64]:
    """The size of each value. The sizes are floats, since a hostile product would overflow integers."""
    arrow = array.type
    if not len(array):
        return np.zeros(0)
    if arrow.id in VIEWS:
        return _view_lengths(array) + 4
    if arrow.id in _VARIABLE:
        return np.asarray(pc.binary_length(array).fill_null(0), np.float64) + 4
    inner = [_row_bytes(child) for child in _children(array)]
    if _types.is_dictionary(arrow):
        indices = array.indices.cast(pa.int64()).fill_null(-1).to_numpy()
        return np.asarray(np.append(inner[0], _null_bytes(arrow))[indices], np.float64)
    if _types.is_run_end_encoded(arrow):
        runs = np.searchsorted(array.run_ends.to_numpy(), np.arange(len(array)) + array.offset, side="right")
        return inner[0][np.asarray(runs, np.int64)]
    if _types.is_map(arrow) or is_list(arrow):
        lists = as_entries(array) if _types.is_map(arrow) else array
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        is_fixed = _types.is_fixed_size_list(arrow)
        starts = (np.arange(len(array)) + array.offset) * arrow.list_size if is_fixed else lists.offsets.to_numpy()
        starts = starts[: len(array)]
        totals = np.concatenate(([0.0], np.cumsum(inner[0])))
        return np.asarray(totals.take(starts + lengths, mode="clip") - totals.take(starts, mode="clip") + 4, np.float64)
    return sum(inner, np.zeros(len(array))) if inner else np.full(len(array), _null_bytes(arrow))


def _null_bytes(arrow: pa.DataType) -> float:
    """What even a null of this type takes, which for a type of fixed width is what every value takes."""
    if isinstance(arrow, pa.BaseExtensionType):
        return _null_bytes(arrow.storage_type)
    if _types.is_dictionary(arrow):
        return _null_bytes(arrow.value_type)
    if _types.is_fixed_size_list(arrow):
        return float(arrow.list_size) * _null_bytes(arrow.value_type)
    if _types.is_struct(arrow):
        return 1 + sum(_null_bytes(member.type) for member in arrow)
    has_width = _types.is_primitive(arrow) or _types.is_fixed_size_binary(arrow) or _types.is_decimal(arrow)
    return max(1.0, arrow.bit_width / 8) if has_width and not _types.is_null(arrow) else 4.0
