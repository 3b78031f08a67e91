"""Rows that are readable, but have not yet gone to their buckets' stores.

Sorting each request into its buckets would cost a small batch for every bucket that it touches. So requests gather
here in order of arrival, for the whole table, and are sorted by bucket many at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rtd.budget import Budget
from rtd.format.buckets import BucketId
from rtd.format.schema import TableSchema
from rtd.format.words import as_arrow
from rtd.realtime.layout import RealtimeSchemaLayout
from rtd.rows.batches import concat, size_of
from rtd.rows.routing import route
from rtd.units import KIB

Offsets = NDArray[np.int64]

_COLUMN_OVERHEAD = 384
_SYSTEM_BYTES_PER_ROW = 17
_ROUTE_OVERHEAD = 256
# Small blocks are joined after this many writes, so that one-row writes cost readers and the budget little.
_JOIN_COUNT = 16
_JOIN_BYTES_MAX = 512 * KIB


@dataclass(frozen=True, slots=True)
class Rows:
    """Checked rows in the table's schema, each with its kind and offset. Within a bucket their offsets rise."""

    batch: pa.RecordBatch
    kinds: NDArray[np.int8] | None
    offsets: Offsets

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        kinds = None
        if any(part.kinds is not None for part in parts):
            kinds = np.concatenate(
                [np.zeros(len(part.offsets), np.int8) if part.kinds is None else part.kinds for part in parts]
            )
        return cls(concat([part.batch for part in parts]), kinds, np.concatenate([part.offsets for part in parts]))

    def take(self, positions: NDArray[np.intp]) -> "Rows":
        kinds = None if self.kinds is None else self.kinds[positions]
        return Rows(self.batch.take(as_arrow(positions)), kinds, self.offsets[positions])


@dataclass(frozen=True, slots=True)
class SortedRows:
    """Rows that lie bucket by bucket. `stored` has the same buffers as `rows`, in the store-write schema."""

    rows: Rows
    stored: pa.RecordBatch
    routes: dict[BucketId, slice]

    @classmethod
    def of(cls, rows: Rows, schema: TableSchema, layout: RealtimeSchemaLayout, first_sequence: int) -> Self:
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
    """Consecutive writes, and the memory that they take. That is counted until the last holder has let go."""

    __slots__ = ("_budget", "_holders", "_is_retired", "_reservation", "end", "rows", "size", "sorted", "start")

    def __init__(self, budget: Budget, rows: Rows, start: int, end: int, by_bucket: SortedRows | None = None) -> None:
        self.rows = rows
        self.start = start
        self.end = end
        self.sorted = by_bucket
        self.size = (
            size_of(rows.batch)
            + _SYSTEM_BYTES_PER_ROW * len(rows.offsets)
            + _COLUMN_OVERHEAD * rows.batch.num_columns
            + (_ROUTE_OVERHEAD * len(by_bucket.routes) if by_bucket else 0)
        )
        self._budget = budget
        self._reservation = budget.buffers.take(self.size)
        self._holders = 0
        self._is_retired = False

    def hold(self) -> None:
        self._holders += 1

    def let_go(self) -> None:
        self._holders -= 1
        if self._is_retired and not self._holders:
            self._budget.held_for_readers -= self.size
            self._reservation.release()

    def retire(self) -> None:
        """The intake has no more use for it, though readers may."""
        self._is_retired = True
        if self._holders:
            self._budget.held_for_readers += self.size
        else:
            self._reservation.release()


class Intake:
    """A context's unrouted rows, as blocks in order of offset. Their offsets are above those of every store's rows.

    The writer adds at the end, and removes from the start what the stores have taken. Anyone on the event loop may
    have blocks replaced by one that holds the same rows, except those that are `leaving` for the stores.
    """

    def __init__(self, budget: Budget) -> None:
        self.blocks: list[Block] = []
        self.size = 0
        self.leaving = 0
        """How many of the first blocks are being routed."""
        self._budget = budget
        self._unjoined = 0

    def add(self, rows: Rows, start: int, end: int) -> None:
        block = Block(self._budget, rows, start, end)
        self.blocks.append(block)
        self.size += block.size
        self._unjoined += 1
        if self._unjoined >= _JOIN_COUNT:
            self.join_small_blocks()

    def join_small_blocks(self) -> None:
        """Join the last blocks. An older one is copied again only if that makes it half as large again."""
        blocks = self.blocks
        first = len(blocks)
        size = 0
        while first > self.leaving and size + blocks[first - 1].size <= _JOIN_BYTES_MAX:
            if len(blocks) - first >= self._unjoined and blocks[first - 1].size > 2 * size:
                break
            first -= 1
            size += blocks[first].size
        self._unjoined = 0
        if len(blocks) - first > 1:
            rows = Rows.joined([block.rows for block in blocks[first:]])
            self._replace(first, len(blocks), [Block(self._budget, rows, blocks[first].start, blocks[-1].end)])

    def offer(self, originals: Sequence[Block], by_bucket: Block) -> None:
        """Keep a sorted copy of the first blocks in their place, so that the next reader need not sort them."""
        if not self.leaving and self.blocks[: len(originals)] == originals:
            self._replace(0, len(originals), [by_bucket])
        else:
            by_bucket.retire()

    def remove_leaving(self) -> None:
        self._replace(0, self.leaving, [])
        self.leaving = 0

    def clear(self) -> None:
        self.leaving = len(self.blocks)
        self.remove_leaving()

    def _replace(self, start: int, end: int, blocks: list[Block]) -> None:
        for block in self.blocks[start:end]:
            self.size -= block.size
            block.retire()
        self.size += sum(block.size for block in blocks)
        self.blocks[start:end] = blocks
