"""Arrow columns as machine words, for NumPy to hash and sort."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Words = NDArray[np.uint64]
SomeRows = NDArray[np.intp] | slice

ALL = slice(None)
_BYTES_IDS = (pa.string().id, pa.binary().id)
_INTEGER_TYPES = {1: pa.int8(), 2: pa.int16(), 4: pa.int32(), 8: pa.int64()}
_KEEP_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


def is_bytes(kind: pa.DataType) -> bool:
    return kind.id in _BYTES_IDS


def contiguous(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def integers(column: pa.Array) -> NDArray[Any]:
    """The bits of a fixed-width column as signed integers, without a copy. What a null holds is arbitrary.

    A decimal gives two columns: its low and its high 64 bits.
    """
    width = column.type.bit_width // 8
    if not width:
        return np.asarray(column.fill_null(False).to_numpy(zero_copy_only=False)).view(np.int8)
    data = column.buffers()[1] or b""
    if width == 16:
        return np.frombuffer(data, np.int64, 2 * len(column), 16 * column.offset).reshape(-1, 2)
    return np.frombuffer(data, f"<i{width}", len(column), width * column.offset)


def as_arrow(values: NDArray[np.signedinteger]) -> pa.Array:
    """Contiguous integers as an Arrow array, without a copy or the cost of type inference."""
    return pa.Array.from_buffers(_INTEGER_TYPES[values.itemsize], len(values), [None, pa.py_buffer(values)], 0)


def flags(mask: pa.Array | pa.ChunkedArray) -> NDArray[np.bool_]:
    """A boolean column, with false for null."""
    return np.asarray((mask.fill_null(False) if mask.null_count else mask).to_numpy(zero_copy_only=False))


class ByteWords:
    """A string or binary column, read eight bytes at a time. A null reads as empty."""

    def __init__(self, column: pa.Array) -> None:
        _, offset_buffer, data = column.buffers()
        offsets = np.frombuffer(offset_buffer or bytes(4), np.int32, len(column) + 1, 4 * column.offset)
        first = int(offsets[0])
        end = int(offsets[-1])
        self._offsets = offsets
        self.lengths = np.subtract(offsets[1:], offsets[:-1], dtype=np.intp)
        if column.null_count:
            self.lengths[flags(column.is_null())] = 0
        self.shortest = int(self.lengths.min()) if len(column) else 0
        self.longest = int(self.lengths.max(initial=0))
        padded = np.zeros(end - first + 8, np.uint8)
        padded[: end - first] = np.frombuffer(data or b"", np.uint8, end - first, first)
        # With a stride of one byte the words overlap, so a word can be read from any position.
        self._at_every_byte: Words = np.ndarray((end - first + 1,), "<u8", padded, strides=(1,))

    def word(self, position: int, rows: SomeRows = ALL) -> Words:
        """The little-endian word at a byte position, with zeros past each value's end."""
        if position < self.shortest == self.longest:  # As with UUIDs, the words lie evenly apart.
            words: Words = self._at_every_byte[position :: self.longest][: len(self.lengths)][rows]
            return np.asarray(words & _KEEP_BYTES[min(self.longest - position, 8)])
        at = np.add(self._offsets[:-1][rows], position - int(self._offsets[0]), dtype=np.intp)
        if position + 8 <= self.shortest:
            return np.asarray(self._at_every_byte[at])
        words = self._at_every_byte[np.minimum(at, len(self._at_every_byte) - 1)]
        words &= _KEEP_BYTES.take(self.lengths[rows] - position, mode="clip")
        return words

    def all_words(self, length_min: int = 0) -> Iterator[tuple[SomeRows, Words]]:
        """Each word in turn, for the rows that reach it and have at least `length_min` bytes."""
        rows: SomeRows = ALL
        for position in range(0, self.longest, 8):
            needed = max(position + 1, length_min)
            if needed > self.shortest:
                reaching = np.flatnonzero(self.lengths[rows] >= needed)
                rows = reaching if isinstance(rows, slice) else rows[reaching]
            yield rows, self.word(position, rows)
