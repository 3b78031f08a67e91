"""Arrow's arrays as the bytes that they are. A *cell* is the bytes of one value on the wire, or null."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

from rtd.sql.statement import StatementError

Vector = NDArray[Any]

FEW_ROWS = 24
"""Python is done with this many values before the functions of Arrow and NumPy have started."""

_SKIP_NULLS = pc.JoinOptions("skip")


def mask_of(flags: pa.Array) -> Vector:
    """Booleans, in which null counts as false."""
    mask: Vector = (flags.fill_null(False) if flags.null_count else flags).to_numpy(zero_copy_only=False)
    return mask


def slots(array: pa.Array, dtype: DTypeLike) -> Vector:
    """The values of an array of fixed width, with zeros for its nulls. The result must not be changed."""
    if not len(array):
        return np.zeros(0, dtype)
    values = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * array.type.byte_width)
    if array.null_count:
        values = values.copy()
        values[mask_of(array.is_null())] = np.zeros((), dtype)
    return values


def offsets_of(cells: pa.Array) -> Vector:
    if not len(cells):
        return np.zeros(1, np.int32)
    return np.frombuffer(cells.buffers()[1], np.int32, len(cells) + 1, 4 * cells.offset)


def data_of(cells: pa.Array) -> Vector:
    """The bytes into which the offsets point."""
    return np.frombuffer(cells.buffers()[2] or b"", np.uint8)


def sizes_of(cells: pa.Array, null: int = 0) -> Vector:
    offsets = offsets_of(cells)
    sizes: Vector = offsets[1:] - offsets[:-1]
    return np.where(mask_of(cells.is_null()), null, sizes) if cells.null_count else sizes


def offsets_from(sizes: Vector) -> Vector:
    offsets = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(out=offsets[1:])
    return offsets


def _validity(like: pa.Array | None) -> pa.Buffer | None:
    if like is None or not like.null_count:
        return None
    return pa.py_buffer(np.packbits(mask_of(like.is_valid()), bitorder="little"))


def from_slots(values: Vector, arrow: pa.DataType, like: pa.Array | None = None) -> pa.Array:
    """An array of fixed width, which is null where `like` is."""
    return pa.Array.from_buffers(arrow, len(values), [_validity(like), pa.py_buffer(np.ascontiguousarray(values))])


def from_offsets(offsets: Vector, data: Vector | bytes, like: pa.Array | None = None) -> pa.Array:
    """Cells, which are null where `like` is."""
    if offsets[-1] >= 2**31:
        raise StatementError("the values of one batch of rows take more than 2 GiB", "54000")
    buffers = [_validity(like), pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)


def from_rows(values: Vector, like: pa.Array | None = None) -> pa.Array:
    """A cell for each value of a vector, or for each row of a matrix, in the byte order that it has."""
    width = values.itemsize * (values.shape[1] if values.ndim == 2 else 1)
    return from_offsets(np.arange(0, width * len(values) + 1, width), np.ascontiguousarray(values), like)


def cut_cells(octets: Vector, starts: Vector, ends: Vector, is_null: Vector | None = None) -> pa.Array:
    """Copy out spans that follow each other. Seen with the gaps between them, they are already an array."""
    offsets = np.zeros(2 * len(starts) + 1, np.int64)
    offsets[1::2] = starts
    offsets[2::2] = ends
    return from_offsets(offsets, octets).take(pa.array(np.arange(1, len(offsets), 2), mask=is_null))


def int32_at_each(data: Vector) -> Vector:
    """The big-endian integer that starts at each byte, without a copy."""
    return np.ndarray(max(len(data) - 3, 0), ">i4", data, strides=(1,))


def lists_of(sizes: Vector, elements: pa.Array, like: pa.Array | None = None) -> pa.Array:
    """Lists of these sizes, which are null where `like` is."""
    is_null = like.is_null() if like is not None and like.null_count else None
    return pa.ListArray.from_arrays(pa.array(offsets_from(sizes), pa.int32()), elements, mask=is_null)


@lru_cache(maxsize=256)
def constant(data: bytes) -> pa.Scalar:
    """Making a scalar costs as much as joining a few rows."""
    return pa.scalar(data, pa.binary())


def concatenate(pieces: Sequence[pa.Array | bytes]) -> pa.Array:
    """Each row's pieces, end to end, without those that are null. One of the pieces must be free of nulls."""
    arguments = [constant(piece) if isinstance(piece, bytes) else piece for piece in (*pieces, b"")]
    return pc.call_function("binary_join_element_wise", arguments, _SKIP_NULLS)


def sized(cells: pa.Array) -> list[pa.Array]:
    """The two pieces of a binary field: its size, which is -1 for null, and its cell."""
    return [from_rows(sizes_of(cells, -1).astype(">i4")), cells]


def patch(texts: pa.Array, mask: Vector, rewrite: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Put what `rewrite` makes of the chosen values in their places."""
    if not mask.any():
        return texts
    chosen = pa.array(mask)
    return pc.replace_with_mask(texts, chosen, rewrite(texts.filter(chosen)))


def patch_each(texts: pa.Array, mask: Vector, values: Vector, spell: Callable[[Any], str]) -> pa.Array:
    """The same for rare values that Arrow cannot spell. Python is asked once for each distinct one."""

    def rewrite(_: pa.Array) -> pa.Array:
        distinct, picks = np.unique(values[mask], return_inverse=True)
        return pa.array(map(spell, distinct.tolist()), pa.string()).take(picks)

    return patch(texts, mask, rewrite)
