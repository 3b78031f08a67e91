"""The rows of a write, and joining and thinning record batches without a copy where none is needed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rtd.format.kinds import VALUE_KIND
from rtd.format.words import as_arrow, contiguous, integers
from rtd.rows.order import Indices, Mask
from rtd.units import KIB

SYSTEM_BYTES_PER_ROW = 17
"""What a row's offset, sequence number and kind take in memory."""
# Every so many small batches are joined, so that one-row writes cost readers and the budget little.
JOIN_COUNT = 16
JOIN_BYTES_MAX = 512 * KIB
_SMALL_BYTES = 1024


@dataclass(frozen=True)
class Changes:
    """The rows of a write, as the log, the writer and the change feed pass them on."""

    rows: pa.RecordBatch
    """They have exactly the table's Arrow schema, and are fully validated."""
    kinds: NDArray[np.int8] | None
    """Each row's RowKind, or None if all are inserts."""

    @property
    def has_retractions(self) -> bool:
        return self.kinds is not None and bool((self.kinds & 1).any())

    def slice(self, first: int, end: int) -> "Changes":
        if first == 0 and end >= self.rows.num_rows:
            return self
        return Changes(self.rows.slice(first, end - first), None if self.kinds is None else self.kinds[first:end])

    @staticmethod
    def joined(parts: Sequence["Changes"]) -> "Changes":
        if len(parts) == 1:
            return parts[0]
        rows = concat([part.rows for part in parts])
        if all(part.kinds is None for part in parts):
            return Changes(rows, None)
        kinds = [np.zeros(len(part.rows), np.int8) if part.kinds is None else part.kinds for part in parts]
        return Changes(rows, np.concatenate(kinds))


def concat(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)


def empty(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.array([], field.type) for field in schema], schema=schema)


def as_batch(table: pa.Table) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([contiguous(column) for column in table.columns], schema=table.schema)


def keep(rows: pa.RecordBatch, mask: Mask) -> pa.RecordBatch:
    return rows if mask.all() else rows.take(as_arrow(mask.nonzero()[0]))


def pick(rows: pa.RecordBatch, indices: Indices) -> pa.RecordBatch:
    """The rows at distinct indices. If those are all of the rows, in order, nothing is copied."""
    is_everything = len(indices) == rows.num_rows and (indices[:-1] < indices[1:]).all()
    return rows if is_everything else rows.take(as_arrow(np.ascontiguousarray(indices)))


def retractions(rows: pa.RecordBatch) -> Mask:
    """Which rows are deletes, or the old halves of updates."""
    mask: Mask = (integers(rows.column(VALUE_KIND)) & 1).view(np.bool_)
    return mask


def counted(rows: int) -> pa.RecordBatch:
    """A batch that has this many rows and no columns."""
    return pa.record_batch({"": pa.nulls(rows)}).select([])


def copied(rows: pa.RecordBatch) -> pa.RecordBatch:
    """A copy of the rows. Arrow may have borrowed NumPy buffers that a caller fills again once its write returns."""
    return pa.RecordBatch.from_arrays([pa.concat_arrays([column]) for column in rows.columns], schema=rows.schema)


def size_of(rows: pa.Table | pa.RecordBatch) -> int:
    """The bytes of the rows themselves, even if they are a slice. It may count a few hundred more."""
    size: int = rows.get_total_buffer_size()
    if size <= _SMALL_BYTES:
        return size
    if not rows.num_rows:  # As a message, an empty slice would keep all the offsets of its texts and lists.
        return 0
    # Measuring a batch as a message is several times as quick as `nbytes`.
    return min(size, pa.ipc.get_record_batch_size(rows)) if isinstance(rows, pa.RecordBatch) else int(rows.nbytes)
