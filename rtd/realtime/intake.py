"""Rows that are readable, but have not yet gone to their buckets' stores.

Sorting each request into its buckets would cost a small batch for every bucket that it touches. So requests gather
here in order of arrival, for the whole table, and are sorted by bucket many at a time.
"""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Self

import anyio
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rtd.budget import Budget
from rtd.format.buckets import BucketId
from rtd.format.schema import TableSchema
from rtd.format.types import to_stored
from rtd.format.words import as_arrow
from rtd.realtime.layout import RealtimeSchemaLayout
from rtd.rows.batches import JOIN_BYTES_MAX, JOIN_COUNT, SYSTEM_BYTES_PER_ROW, Changes, size_of
from rtd.rows.keys import Key
from rtd.rows.routing import route
from rtd.units import KIB

_COLUMN_OVERHEAD = 384
_ROUTE_OVERHEAD = 256
_BULK_ROWS = 512
_BULK_BYTES = 64 * KIB
_INDEXED_AT_ONCE = 8192
# What Python's objects take for an entry of the index, and for each value of its key.
_INDEX_ENTRY_BYTES = 112
_INDEX_VALUE_BYTES = 48
_END = attrgetter("end")


@dataclass(frozen=True, slots=True)
class OffsetRows:
    """Checked rows in the table's schema, each with its kind and offset."""

    batch: pa.RecordBatch
    kinds: NDArray[np.int8] | None
    offsets: NDArray[np.int64]

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        changes = Changes.joined([Changes(part.batch, part.kinds) for part in parts])
        return cls(changes.rows, changes.kinds, np.concatenate([part.offsets for part in parts]))

    def take(self, positions: NDArray[np.intp]) -> "OffsetRows":
        kinds = None if self.kinds is None else self.kinds[positions]
        return OffsetRows(self.batch.take(as_arrow(positions)), kinds, self.offsets[positions])


@dataclass(frozen=True, slots=True)
class SortedRows:
    """Rows that lie bucket by bucket. `stored` has the same buffers as `rows`, in the store-write schema."""

    rows: OffsetRows
    stored: pa.RecordBatch
    routes: dict[BucketId, slice]

    @classmethod
    def of(cls, rows: OffsetRows, schema: TableSchema, layout: RealtimeSchemaLayout, first_sequence: int) -> Self:
        """Pure, so any thread may call it."""
        order, buckets = route(rows.batch, schema)
        if order is not None:
            rows = rows.take(order)
        stored = layout.to_store_write(rows.batch, rows.kinds, rows.offsets, first_sequence)
        return cls(rows, stored, dict(buckets))

    def between(self, bucket: BucketId, start: int, end: int) -> pa.RecordBatch | None:
        """A bucket's rows with offsets from `start` up to `end`, if it has any."""
        if (place := self.routes.get(bucket)) is None:
            return None
        first, last = self.rows.offsets[place].searchsorted((start, end)).tolist()
        return self.stored.slice(place.start + first, last - first) if first < last else None


class Block:
    """The rows of consecutive writes, with the offsets from `start` up to `end`. The rows never change.

    Readers count their references to it, on the event loop. Its memory stays reserved until the intake has retired it
    and the last reference is gone. `sorted` is set only in a copy that a reader has sorted by bucket.
    """

    __slots__ = ("_budget", "_is_retired", "_refs", "_reservation", "end", "rows", "size", "sorted", "start")

    def __init__(
        self, budget: Budget, rows: OffsetRows, start: int, end: int, by_bucket: SortedRows | None = None
    ) -> None:
        self.rows = rows
        self.start = start
        self.end = end
        self.sorted = by_bucket
        self.size = (
            size_of(rows.batch)
            + SYSTEM_BYTES_PER_ROW * len(rows.offsets)
            + _COLUMN_OVERHEAD * rows.batch.num_columns
            + (_ROUTE_OVERHEAD * len(by_bucket.routes) if by_bucket else 0)
        )
        self._budget = budget
        self._reservation = budget.buffers.take(self.size)
        self._refs = 0
        self._is_retired = False

    def ref(self) -> None:
        self._refs += 1

    def unref(self) -> None:
        self._refs -= 1
        if self._is_retired and not self._refs:
            self._budget.held_for_readers -= self.size
            self._reservation.release()

    def retire(self) -> None:
        """Note that the intake has no more use for the block, though readers may."""
        self._is_retired = True
        if self._refs:
            self._budget.held_for_readers += self.size
        else:
            self._reservation.release()


class Intake:
    """A context's unrouted rows, as blocks in order of offset. Their offsets are above those of every store's rows.

    The writer adds at the end, and removes from the start what the stores have taken. Readers reference blocks, and
    leave two things here for one another: a copy that is sorted by bucket, and an index of the keys. Every call is made
    on the event loop, and none waits.
    """

    def __init__(self, budget: Budget, key_names: Sequence[str]) -> None:
        self.blocks: list[Block] = []
        self.size = 0
        self.leaving = 0
        """How many of the first blocks are being routed."""
        self.sorted_copy: Block | None = None
        """A copy of the first blocks, sorted by bucket. It is dropped as soon as any of them is routed."""
        self.sorting = anyio.Lock(fast_acquire=True)
        """Held by the reader who makes such a copy, so that the others wait for it and make none of their own."""
        self._budget = budget
        self._key_names = key_names
        self._bulk_end = 0
        """The offset at which the latest large write ends."""
        self._unjoined = 0
        """How many blocks have been added since small ones were last joined."""
        self._newest: dict[Key, int] = {}
        """The offset of each key's last row below `_indexed_end`."""
        self._indexed_end = 0
        self._index_reservation = budget.buffers.take(0)

    @property
    def has_bulk_rows(self) -> bool:
        """Whether any of the rows came in a large write."""
        return bool(self.blocks) and self._bulk_end > self.blocks[0].start

    def add(self, rows: OffsetRows, start: int, end: int) -> None:
        block = Block(self._budget, rows, start, end)
        self.blocks.append(block)
        self.size += block.size
        if end - start > _BULK_ROWS or block.size > _BULK_BYTES:
            self._bulk_end = end
        self._unjoined += 1
        if self._unjoined >= JOIN_COUNT:
            self._join_small_blocks()

    def _join_small_blocks(self) -> None:
        """Join the last blocks. An older one is copied again only if that makes it half as large again."""
        blocks = self.blocks
        first = len(blocks)
        size = 0
        while first > self.leaving and size + blocks[first - 1].size <= JOIN_BYTES_MAX:
            if len(blocks) - first >= self._unjoined and blocks[first - 1].size > 2 * size:
                break
            first -= 1
            size += blocks[first].size
        self._unjoined = 0
        if len(blocks) - first > 1:
            rows = OffsetRows.joined([block.rows for block in blocks[first:]])
            self._replace(first, len(blocks), [Block(self._budget, rows, blocks[first].start, blocks[-1].end)])

    def share(self, by_bucket: Block) -> None:
        """Keep a reader's sorted copy for other readers, unless its rows have been routed meanwhile."""
        if self.blocks and self.blocks[0].start == by_bucket.start:
            self._drop_sorted_copy()
            self.sorted_copy = by_bucket
        else:
            by_bucket.retire()

    def newest(self, keys: Iterable[Key]) -> dict[Key, pa.RecordBatch | None] | None:
        """The last row here of each of these primary keys that has any, with `None` for a retraction.

        The index costs Python's time for each row. Small writes have cost that already, but large ones have not, so
        while any of those is here the result is `None`. So it is while the index is still catching up.
        """
        if self.has_bulk_rows or not self._index_more():
            return None
        found: dict[Key, pa.RecordBatch | None] = {}
        for key in keys:
            if (offset := self._newest.get(key)) is not None:
                rows = self._block_at(offset).rows
                row = bisect.bisect_left(rows.offsets.data, offset)
                is_retraction = rows.kinds is not None and rows.kinds[row] & 1
                found[key] = None if is_retraction else rows.batch.slice(row, 1)
        return found

    def _index_more(self) -> bool:
        """Index some more rows, and return whether all rows are now indexed."""
        left = _INDEXED_AT_ONCE
        while self.blocks and self._indexed_end < self.blocks[-1].end:
            if left <= 0:
                return False
            block = self._block_at(self._indexed_end)
            first = bisect.bisect_left(block.rows.offsets.data, self._indexed_end)
            offsets = block.rows.offsets[first : first + left].tolist()
            columns = [block.rows.batch.column(name).slice(first, len(offsets)) for name in self._key_names]
            self._newest.update(zip(zip(*map(to_stored, columns), strict=True), offsets, strict=True))
            size = sum(_INDEX_VALUE_BYTES * len(column) + column.nbytes for column in columns)
            self._index_reservation.resize(self._index_reservation.size + size + _INDEX_ENTRY_BYTES * len(offsets))
            self._indexed_end = offsets[-1] + 1
            left -= len(offsets)
        return True

    def _block_at(self, offset: int) -> Block:
        """The first block that ends above an offset."""
        return self.blocks[bisect.bisect_right(self.blocks, offset, key=_END)]

    def remove_leaving(self) -> None:
        """Remove the blocks that have been routed. The sorted copy and the index cover them, and so go too."""
        self._replace(0, self.leaving, [])
        self.leaving = 0
        self._drop_sorted_copy()
        self._newest = {}
        self._indexed_end = 0
        self._index_reservation.release()

    def clear(self) -> None:
        self.leaving = len(self.blocks)
        self.remove_leaving()

    def _drop_sorted_copy(self) -> None:
        if self.sorted_copy:
            self.sorted_copy.retire()
            self.sorted_copy = None

    def _replace(self, start: int, end: int, blocks: list[Block]) -> None:
        for block in self.blocks[start:end]:
            self.size -= block.size
            block.retire()
        self.size += sum(block.size for block in blocks)
        self.blocks[start:end] = blocks
