"""The store, or memtable, of one bucket's uncommitted rows: what a context asks of one, and the built-in one.

A store appends rows to its *building* segment. A commit *seals* that, so that it can be flushed while a new one takes
writes, and *releases* it once its rows are in a snapshot.
"""

import os
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import pyarrow as pa

from rtd.filters import Predicate
from rtd.format.kinds import REALTIME_OFFSET
from rtd.format.stats import Bounds, measure
from rtd.format.types import type_from_arrow
from rtd.format.words import integers
from rtd.lake.bucket_reader import SourceReport
from rtd.realtime.layout import RealtimeSchemaLayout
from rtd.rows.batches import JOIN_BYTES_MAX, JOIN_COUNT, size_of
from rtd.runtime import Runtime

_COLUMN_OVERHEAD = 192


@dataclass(frozen=True)
class StoreStatistics:
    """The size of one store, or the sum over several."""

    building_rows: int = 0
    building_bytes: int = 0
    sealed_rows: int = 0
    sealed_bytes: int = 0
    memory_bytes: int = 0
    """What the store keeps in memory: not what it has spilled, but also released rows that a view still holds."""

    def __add__(self, other: "StoreStatistics") -> "StoreStatistics":
        return StoreStatistics(
            *(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )


class ReadView(Protocol):
    """The rows that a store held at one moment. Nothing that happens to the store changes them."""

    def read(self, start: int, end: int, hint: Predicate | None, report: SourceReport) -> AsyncIterator[pa.RecordBatch]:
        """The rows with offsets from `start` up to `end`, in order, in the store-write schema.

        A store may leave out rows that fail `hint`, and count the batches that it skips in `report.parts_skipped`.
        """

    def close(self) -> None: ...


class RealtimeStore(Protocol):
    """One bucket's uncommitted rows. Their offsets are in the column `_REALTIME_OFFSET`, and rise from row to row."""

    async def write(self, rows: pa.RecordBatch) -> None:
        """Add rows, in the store-write schema, to the building segment. Views taken after the return include them."""

    async def seal(self, end: int) -> None:
        """Freeze the building rows whose offsets are below `end`."""

    def view(self) -> ReadView: ...

    def release(self, end: int) -> None:
        """The rows below `end` are committed, or given up. Free them once no view holds them."""

    def statistics(self) -> StoreStatistics: ...


StoreFactory = Callable[[RealtimeSchemaLayout], RealtimeStore]


@dataclass(frozen=True)
class _Chunk:
    """A batch of rows, whose offsets lie from `start` up to `end`."""

    rows: pa.RecordBatch
    start: int
    end: int
    size: int
    bounds: Mapping[str, Bounds] | None = None
    joins: int = 0
    """How often its rows have been copied, to join small chunks."""

    @classmethod
    def of(cls, rows: pa.RecordBatch, bounds: Mapping[str, Bounds] | None = None, joins: int = 0) -> "_Chunk":
        offsets = rows.column(REALTIME_OFFSET)
        size = size_of(rows) + _COLUMN_OVERHEAD * rows.num_columns
        return cls(rows, offsets[0].as_py(), offsets[-1].as_py() + 1, size, bounds, joins)

    def between(self, start: int, end: int) -> pa.RecordBatch:
        if start <= self.start and self.end <= end:
            return self.rows
        first, last = integers(self.rows.column(REALTIME_OFFSET)).searchsorted((start, end))
        return self.rows.slice(first, last - first)


@dataclass(eq=False)
class _Segment:
    """Chunks in the order of their offsets, which are sealed and released together. Only its store changes it.

    Once it is sealed its rows never change, though a spill moves them to a file. `views` counts the open views and the
    spill that use it. After its release, the store keeps counting its memory, and keeps its file, until none is left.
    """

    chunks: list[_Chunk] = field(default_factory=list)
    rows: int = 0
    size: int = 0
    views: int = 0
    spill_path: str | None = None

    def add(self, chunk: _Chunk) -> None:
        self.chunks.append(chunk)
        self.rows += chunk.rows.num_rows
        self.size += chunk.size

    def pop(self) -> _Chunk:
        chunk = self.chunks.pop()
        self.rows -= chunk.rows.num_rows
        self.size -= chunk.size
        return chunk


class ArrowRealtimeStore:
    """The built-in store: Arrow batches in order of arrival, for append and primary-key tables alike.

    Its context's writer changes it, and readers take and close views, all on the event loop. With `spill_dir`, sealed
    segments move to Arrow IPC files there. With `keeps_bounds`, filters skip batches by their minimum and maximum.
    """

    def __init__(
        self,
        layout: RealtimeSchemaLayout,
        *,
        spill_dir: str | os.PathLike[str] | None = None,
        keeps_bounds: bool = False,
        runtime: Runtime | None = None,
    ) -> None:
        self._layout = layout
        self._spill_dir = spill_dir
        self._keeps_bounds = keeps_bounds
        self._runtime = runtime or Runtime()
        self._building = _Segment()
        self._sealed: list[_Segment] = []
        self._released: list[_Segment] = []

    async def write(self, rows: pa.RecordBatch) -> None:
        bounds = await self._runtime.compute(partial(_measure, rows), rows.nbytes) if self._keeps_bounds else None
        building = self._building
        building.add(_Chunk.of(rows, bounds))
        # Each chunk costs every read a step, so small ones are joined. Only those that have been joined equally often
        # go together, which copies a row just a few times.
        while len(tail := building.chunks[-JOIN_COUNT:]) == JOIN_COUNT and tail[0].joins == tail[-1].joins:
            if tail[-1].size > JOIN_BYTES_MAX // JOIN_COUNT or sum(chunk.size for chunk in tail) > JOIN_BYTES_MAX:
                break
            joined = pa.concat_batches([building.pop().rows for _ in tail][::-1])
            building.add(_Chunk.of(joined, bounds and _measure(joined), tail[0].joins + 1))

    async def seal(self, end: int) -> None:
        segment = self._building
        later = []
        if not segment.chunks or segment.chunks[0].start >= end:
            return
        while segment.chunks[-1].end > end:
            chunk = segment.pop()
            if chunk.start < end:  # The bounds of the whole still enclose each part, but its null counts do not.
                loose = chunk.bounds and {name: replace(of, nulls=None) for name, of in chunk.bounds.items()}
                segment.add(_Chunk.of(chunk.between(0, end), loose))
                chunk = _Chunk.of(chunk.between(end, chunk.end), loose)
            later.append(chunk)
        self._sealed.append(segment)
        self._building = _Segment()
        for chunk in reversed(later):
            self._building.add(chunk)
        if self._spill_dir is not None:
            await self._spill(segment)

    async def _spill(self, segment: _Segment) -> None:
        def write_and_map() -> list[_Chunk]:
            handle, segment.spill_path = tempfile.mkstemp(".arrow", "rtd-spill-", self._spill_dir)
            with open(handle, "wb") as file, pa.ipc.new_file(file, self._layout.store_write) as writer:
                for chunk in segment.chunks:
                    writer.write_batch(chunk.rows)
            with pa.memory_map(segment.spill_path) as mapped:
                reader = pa.ipc.open_file(mapped)
                return [replace(chunk, rows=reader.get_batch(at)) for at, chunk in enumerate(segment.chunks)]

        segment.views += 1
        try:
            segment.chunks = await self._runtime.block(write_and_map)
        finally:
            self._unref([segment])

    def view(self) -> ReadView:
        segments = [*self._sealed, self._building]
        for segment in segments:
            segment.views += 1
        return _View([chunk for segment in segments for chunk in segment.chunks], partial(self._unref, segments))

    def release(self, end: int) -> None:
        if self._building.chunks and self._building.chunks[-1].end <= end:
            self._sealed.append(self._building)
            self._building = _Segment()
        while self._sealed and self._sealed[0].chunks[-1].end <= end:
            self._released.append(self._sealed.pop(0))
        self._unref([])

    def _unref(self, segments: Sequence[_Segment]) -> None:
        """Count one view fewer of these segments, and free every released segment that has none left."""
        for segment in segments:
            segment.views -= 1
        for segment in [segment for segment in self._released if not segment.views]:
            self._released.remove(segment)
            if segment.spill_path:
                os.unlink(segment.spill_path)

    def statistics(self) -> StoreStatistics:
        building = self._building
        sealed = self._sealed
        return StoreStatistics(
            building.rows,
            building.size,
            sum(segment.rows for segment in sealed),
            sum(segment.size for segment in sealed),
            sum(segment.size for segment in (building, *sealed, *self._released) if not segment.spill_path),
        )


def _measure(rows: pa.RecordBatch) -> dict[str, Bounds]:
    columns = zip(rows.schema.names, rows.columns, strict=True)
    return {name: measure(column, type_from_arrow(column.type)) for name, column in columns}


class _View:
    """The chunks that a store had at one moment. They are frozen, so no later write, seal or release shows here.

    Any number of reads may run at once. `close` lets the store free the segments, and may be called more than once.
    """

    def __init__(self, chunks: list[_Chunk], unref: Callable[[], None]) -> None:
        self._chunks = chunks
        self._unref: Callable[[], None] | None = unref

    async def read(
        self, start: int, end: int, hint: Predicate | None, report: SourceReport
    ) -> AsyncIterator[pa.RecordBatch]:
        for chunk in self._chunks:
            if chunk.end <= start or chunk.start >= end:
                continue
            if hint and chunk.bounds and not hint.may_match(chunk.bounds):
                report.parts_skipped += 1
            else:
                yield chunk.between(start, end)

    def close(self) -> None:
        if self._unref:
            self._unref()
        self._chunks = []
        self._unref = None
