"""The uncommitted rows that one view sees, in the buckets' stores and in the intake."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.filters import Predicate
from rtd.format.buckets import BucketId
from rtd.format.snapshot import DurableOffsets, name_bucket
from rtd.format.words import flags, integers
from rtd.lake.bucket_reader import SourceReport
from rtd.realtime.context import BucketState, RealtimeContext
from rtd.realtime.intake import Block, OffsetRows, SortedRows
from rtd.realtime.store import ReadView
from rtd.rows.batches import concat
from rtd.rows.keys import Key
from rtd.rows.order import Indices, Mask


class Memory(ABC):
    """What a view asks of its uncommitted rows. `newest` and `narrowed` are shortcuts for lookups, and optional."""

    @abstractmethod
    async def buckets(self) -> Collection[BucketId]:
        """The buckets that may have rows here."""

    @abstractmethod
    async def read(
        self, bucket: BucketId, committed: DurableOffsets, hint: Predicate | None, report: SourceReport
    ) -> list[pa.RecordBatch]:
        """The bucket's rows beyond the committed ones, oldest first. Those that fail `hint` may be left out."""

    def estimate_rows(self) -> int:
        """Roughly how many rows are here, or 0 if that is not known."""
        return 0

    def newest(self, keys: Iterable[Key]) -> "Newest | None":
        """What an index says of a few primary keys, or `None` if there is no index to ask."""
        return None

    async def narrowed(self, keys: pa.RecordBatch) -> "Memory":
        """Memory that has every version of these primary keys, and may be cheaper to read. It need not be closed."""
        return self


class Newest(NamedTuple):
    """What the index of the intake knows about some primary keys."""

    rows: dict[Key, pa.RecordBatch | None]
    """The newest version of some of the keys, with the table's columns, or `None` if it is a retraction."""
    rest: Memory | None
    """Memory that has every version of the other keys, or `None` if they have none."""


class PinnedMemory(Memory):
    """A context's rows below `up_to`, as they were when this was made, and until it is closed.

    Making one costs the same however many buckets there are. It references the intake's blocks at once, but takes a
    store's view only when that bucket is read, or when the context is about to release rows. The tasks that read it
    and the context call it, all on the event loop.
    """

    def __init__(self, context: RealtimeContext, up_to: int) -> None:
        self._context = context
        self._up_to = min(up_to, context.end)  # A sorted copy that another reader made may have later rows.
        self._blocks = context.intake.blocks.copy()
        for block in self._blocks:
            block.ref()
        # These blocks and later ones may yet be routed, so the stores are read only below the first of them.
        self._stored_end = min(up_to, self._blocks[0].start if self._blocks else context.end)
        self._views: dict[BucketId, tuple[BucketState, ReadView]] = {}
        self._has_all_stores = False
        context.lazy_views[self.pin_stores] = None

    def pin_stores(self) -> None:
        if not self._has_all_stores:
            for bucket in self._context.buckets:
                self._view_of(bucket)
            self._has_all_stores = True
            del self._context.lazy_views[self.pin_stores]

    def close(self) -> None:
        context = self._context
        context.lazy_views.pop(self.pin_stores, None)
        self._has_all_stores = True
        for block in self._blocks:
            block.unref()
        self._blocks = []
        for state, view in self._views.values():
            view.close()
            context.account(state)
        self._views = {}

    async def buckets(self) -> Collection[BucketId]:
        self.pin_stores()
        unrouted = await self._sorted()
        return {*self._views, *(unrouted.routes if unrouted else ())}

    def estimate_rows(self) -> int:
        return max(0, self._up_to - self._context.durable_offsets.end)

    def newest(self, keys: Iterable[Key]) -> Newest | None:
        context = self._context
        rows: dict[Key, pa.RecordBatch | None] | None = {}
        if self._blocks:  # The index answers for the intake as it is now.
            is_current = self._blocks == context.intake.blocks and self._up_to >= context.end
            rows = context.intake.newest(keys) if is_current else None
        if rows is None:
            return None
        return Newest(rows, _NarrowedMemory(self, None) if self._views or context.buckets else None)

    async def narrowed(self, keys: pa.RecordBatch) -> Memory:
        if not self._blocks or self._is_sorted:
            return self
        context = self._context
        parts = [block.rows for block in self._blocks]
        size = sum(len(part.offsets) for part in parts) + 16 * keys.num_rows
        found = await context.files.runtime.compute(partial(_with_keys, parts, keys), size)
        return _NarrowedMemory(self, await context.sort(found, 64 * keys.num_rows) if found else None)

    async def read(
        self, bucket: BucketId, committed: DurableOffsets, hint: Predicate | None, report: SourceReport
    ) -> list[pa.RecordBatch]:
        return await self.read_with(await self._sorted(), bucket, committed, hint, report)

    async def read_with(
        self,
        unrouted: SortedRows | None,
        bucket: BucketId,
        committed: DurableOffsets,
        hint: Predicate | None,
        report: SourceReport,
    ) -> list[pa.RecordBatch]:
        """As `read`, with `unrouted` standing for the rows of the intake."""
        batches = []
        if pinned := self._view_of(bucket):
            state, view = pinned
            stored = view.read(committed.of(state.name), self._stored_end, hint, report)
            batches = [batch async for batch in stored if batch.num_rows]
        if unrouted and bucket in unrouted.routes:
            start = committed.floor
            if committed.end > self._stored_end:  # Only then is the bucket's name worth working out.
                start = committed.of(name_bucket(self._context.schema, bucket))
            if (batch := unrouted.between(bucket, start, self._up_to)) is not None:
                batches.append(batch)
        return batches

    def _view_of(self, bucket: BucketId) -> tuple[BucketState, ReadView] | None:
        if not self._has_all_stores and bucket not in self._views and (state := self._context.buckets.get(bucket)):
            self._views[bucket] = state, state.store.view()
        return self._views.get(bucket)

    @property
    def _is_sorted(self) -> bool:
        return len(self._blocks) == 1 and self._blocks[0].sorted is not None

    async def _sorted(self) -> SortedRows | None:
        """This view's rows in the intake, sorted by bucket, or `None` if it has none there."""
        if self._blocks and not self._is_sorted:
            async with self._context.intake.sorting:
                if self._blocks and not self._is_sorted:
                    await self._sort()
        return self._blocks[0].sorted if self._blocks else None

    async def _sort(self) -> None:
        """Swap this view's blocks for one sorted copy, which is another reader's if that covers them."""
        context = self._context
        intake = context.intake
        start = self._blocks[0].start
        copy = intake.sorted_copy
        if copy and copy.start == start and copy.end >= self._blocks[-1].end:
            copy.ref()
        else:
            # With the rows that have come since, the copy also serves all readers who are waiting for the lock.
            blocks = intake.blocks.copy() if intake.blocks and intake.blocks[0].start == start else self._blocks
            size = sum(block.size for block in blocks)
            with context.files.budget.buffers.take(size):
                by_bucket = await context.sort([block.rows for block in blocks], size)
            copy = Block(context.files.budget, by_bucket.rows, start, blocks[-1].end, by_bucket)
            copy.ref()
            intake.share(copy)
        spent = self._blocks or [copy]  # The view may have been closed meanwhile.
        self._blocks = [copy] if self._blocks else []
        for block in spent:
            block.unref()


class _NarrowedMemory(Memory):
    """All of a view's stores, but of its intake only the rows that a lookup may want. That spares sorting the rest."""

    def __init__(self, whole: PinnedMemory, unrouted: SortedRows | None) -> None:
        self._whole = whole
        self._unrouted = unrouted

    async def buckets(self) -> Collection[BucketId]:
        return await self._whole.buckets()

    async def read(
        self, bucket: BucketId, committed: DurableOffsets, hint: Predicate | None, report: SourceReport
    ) -> list[pa.RecordBatch]:
        return await self._whole.read_with(self._unrouted, bucket, committed, hint, report)


def _with_keys(parts: Sequence[OffsetRows], keys: pa.RecordBatch) -> list[OffsetRows]:
    places = positions_with_keys([part.batch for part in parts], keys)
    return [parts[number].take(positions) for number, positions in places]


def positions_with_keys(batches: Sequence[pa.RecordBatch], keys: pa.RecordBatch) -> list[tuple[int, Indices]]:
    """The number of each batch in which `may_have_key` finds rows, and their positions. It is one search in all."""
    names = keys.schema.names
    positions = np.flatnonzero(may_have_key(concat([batch.select(names) for batch in batches]), keys))
    starts = np.cumsum([0, *map(len, batches)])
    cuts = positions.searchsorted(starts)
    return [(at, positions[cuts[at] : cuts[at + 1]] - starts[at]) for at in np.flatnonzero(np.diff(cuts)).tolist()]


def may_have_key(rows: pa.RecordBatch, keys: pa.RecordBatch) -> Mask:
    """The rows in which each key column has a value of some key. That is exact for one key, or for one column."""
    masks = [_is_in(rows.column(name), values) for name, values in zip(keys.schema.names, keys.columns, strict=True)]
    return masks[0] if len(masks) == 1 else np.logical_and.reduce(masks)


def _is_in(column: pa.Array, values: pa.Array) -> Mask:
    if len(values) == 1 and pa.types.is_integer(values.type):  # For one integer, NumPy is much quicker than `is_in`.
        mask: Mask = integers(column) == values[0].as_py()
        return mask
    return flags(pc.is_in(column, values))
