"""pgoutput's inserts, updates and deletes as columns. All messages are walked at once, one column at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rtd.errors import InvalidInputError
from rtd.format.kinds import KIND_COLUMN, KIND_SPELLINGS, RowKind
from rtd.format.types import Field
from rtd.format.words import flags
from rtd.rows.order import Indices, Mask
from rtd.sources.postgres.values import convert

_TEXT, _UNCHANGED = b"tu"
_INSERT, _UPDATE, _DELETE, _NEW = b"IUDN"
_MARKER_AT = 5
_KINDS = pa.array(KIND_SPELLINGS)
NO_KEY = "it has no key, so it is mirrored as an append table, but PostgreSQL updated or deleted a row"


@dataclass(frozen=True)
class Rows:
    """The arguments of `fill_unchanged`."""

    batch: pa.RecordBatch
    unchanged: dict[str, Mask]
    old_keys: pa.RecordBatch | None


_Cells = NDArray[np.int64]
"""Each cell's tag, start and end; then by column; then by tuple."""
_TAG, _START, _END = range(3)


def read_rows(messages: Sequence[bytes], fields: Sequence[Field], key: Sequence[str]) -> Rows:
    """A change of key becomes a delete and an insert."""
    data = np.frombuffer(b"".join([*messages, bytes(4)]), np.uint8)
    lengths = np.fromiter(map(len, messages), np.int64, len(messages))
    heads = np.cumsum(lengths) - lengths
    actions = data[heads]
    if not key and (actions != _INSERT).any():
        raise InvalidInputError(NO_KEY)
    cells = _walk(data, heads + _MARKER_AT, len(fields))
    kinds = np.select([actions == _UPDATE, actions == _DELETE], [RowKind.UPDATE_AFTER, RowKind.DELETE], RowKind.INSERT)
    # An update begins with the old tuple if its key changed or is stored apart, or under REPLICA IDENTITY FULL.
    paired = np.flatnonzero((actions == _UPDATE) & (data[heads + _MARKER_AT] != _NEW))
    names = [field.name for field in fields]
    origins = None
    if len(paired):
        cells, kinds, origins = _unpair(data, cells, kinds, paired, [names.index(name) for name in key])
    columns = [convert(_texts(data, cells[:, at]), field) for at, field in enumerate(fields)]
    batch = pa.record_batch([*columns, _KINDS.take(kinds)], names=[*names, KIND_COLUMN])
    unchanged = dict(zip(names, cells[_TAG] == _UNCHANGED, strict=True))
    return Rows(batch, unchanged, None if origins is None else batch.select(key).take(origins))


def _walk(data: NDArray[np.uint8], markers: Indices, width: int) -> _Cells:
    """A tuple is a marker, a count, and for each cell a tag, which a length and a text may follow."""
    cells = np.empty((3, width, len(markers)), np.int64)
    lengths = np.ndarray(len(data) - 3, ">i4", data, strides=(1,))
    at = markers + 3
    for column in range(width):
        tags = data[at]
        starts = at + 1 + 4 * (tags == _TEXT)
        at = starts + lengths[at + 1] * (tags == _TEXT)
        cells[:, column] = tags, starts, at
    return cells


def _unpair(
    data: NDArray[np.uint8], cells: _Cells, kinds: Indices, paired: Indices, key: list[int]
) -> tuple[_Cells, Indices, Indices]:
    """Add the new tuples, and keep an old one only as the delete of a changed key. Also says which row each follows."""
    old = cells[:, :, paired]
    new = _walk(data, old[_END, -1], cells.shape[1])
    cells[:, :, paired] = np.where((new[_TAG] == _UNCHANGED) & (old[_TAG] == _TEXT), old, new)
    is_moved = np.zeros(len(paired), np.bool_)
    for column in key:
        is_moved |= flags(pc.not_equal(_texts(data, old[:, column]), _texts(data, new[:, column])))
    moved = paired[is_moved]
    kinds[moved] = RowKind.INSERT
    origins = np.arange(len(kinds) + len(moved))
    origins[moved + np.arange(len(moved)) + 1] -= 1
    return np.insert(cells, moved, old[:, :, is_moved], axis=2), np.insert(kinds, moved, RowKind.DELETE), origins


def _texts(data: NDArray[np.uint8], column: NDArray[np.int64]) -> pa.Array:
    tags, starts, ends = column
    # An array over all the bytes, in which every second value is a cell. Only those are read.
    offsets = np.stack([starts, ends], axis=1).ravel()
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    pieces = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
    return pieces.take(pa.array(np.arange(0, len(offsets), 2), mask=tags != _TEXT)).cast(pa.string())
