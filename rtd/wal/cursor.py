"""Reading a table's changes back out of its log, a little at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import anyio
import numpy as np
import pyarrow as pa

from rtd.budget import Budget
from rtd.errors import ConflictError, UnavailableError
from rtd.format.kinds import KIND_COLUMN, KIND_SPELLINGS, OFFSET_COLUMN
from rtd.format.schema import TableSchema
from rtd.rows.batches import Changes, concat, copied
from rtd.rows.evolution import evolve_batch
from rtd.runtime import Runtime
from rtd.units import KIB
from rtd.wal.disk import Disk
from rtd.wal.segment import DamagedLogError, LogRecord, RecordHead, Segment, SegmentReader

_PIECE_BYTES = 256 * KIB
_MISSES_MAX = 80  # With the growing pauses between them, these take about half a minute.
_KINDS = pa.array(KIND_SPELLINGS)


def change_schema(schema: TableSchema) -> pa.Schema:
    return pa.schema([pa.field(OFFSET_COLUMN, pa.int64()), pa.field(KIND_COLUMN, pa.string()), *schema.arrow])


def as_changes(records: Sequence[LogRecord], written: TableSchema, wanted: TableSchema) -> pa.RecordBatch:
    """The rows of records that were `written` in one schema, in the `change_schema` of another."""
    rows = evolve_batch(concat([record.changes.rows for record in records]), written.by_id, wanted.fields)
    counts = [record.changes.rows.num_rows for record in records]
    offsets = [np.arange(record.offset, record.offset + count) for record, count in zip(records, counts, strict=True)]
    kinds = [
        np.zeros(count, np.int8) if record.changes.kinds is None else record.changes.kinds
        for record, count in zip(records, counts, strict=True)
    ]
    columns = [pa.array(np.concatenate(offsets)), _KINDS.take(np.concatenate(kinds)), *rows.columns]
    return pa.RecordBatch.from_arrays(columns, schema=change_schema(wanted))


class _LargeRecord(NamedTuple):
    """The key under which the cache holds a record that is read in pieces."""

    segment: Segment
    offset: int


class LogCursor:
    """One follower's place in a table's changes. Between reads it holds no rows, so a slow follower costs nothing.

    Only that follower's task calls it. A record too large for one piece is loaded once into the cache, under a lock
    that all cursors share, and every follower copies its pieces from there.
    """

    def __init__(
        self,
        table: str,
        offset: int,
        segments: Callable[[], Sequence[Segment]],
        disk: Disk,
        runtime: Runtime,
        budget: Budget,
        reading_large_record: anyio.Lock,
    ) -> None:
        self.offset = offset
        """The offset of the next change to read."""
        self.schema_id = 0
        """The schema that the changes which were last read had been written under."""
        self._table = table
        self._segments = segments
        self._disk = disk
        self._runtime = runtime
        self._budget = budget
        self._reading_large_record = reading_large_record
        self._misses = 0
        self._segment: Segment | None = None
        self._reader = SegmentReader(disk, may_be_torn=False)

    async def read(self, end: int, schema: TableSchema) -> pa.RecordBatch | None:
        """The next changes below `end`, in the columns of `schema`. `None` means that the caller should ask again."""
        segment = self.locate()
        if segment is not self._segment:
            self._segment = segment
            self._reader = SegmentReader(self._disk, may_be_torn=False)
        missing = f"the changes of {self._table} from offset {self.offset} cannot be read"
        try:
            with await self._budget.scans.reserve(2 * min(segment.size - self._reader.position, _PIECE_BYTES)):
                records = await self._next_records(segment, min(end, segment.end))
                self._misses = 0
                return await self._as_changes(records, schema)
        except FileNotFoundError as error:  # A commit is moving the segment, or retention has just removed it.
            self._segment = None
            self._misses += 1
            if self._misses > _MISSES_MAX:
                raise ConflictError(f"{missing}: {error}; follow again with the current rows first") from error
            await anyio.sleep(0.01 * self._misses)
            return None
        except DamagedLogError as error:
            raise ConflictError(
                f"{missing}, since {segment.path} is damaged; follow again with the current rows first"
            ) from error
        except OSError as error:
            raise UnavailableError(f"{missing}: {error}") from error

    async def _next_records(self, segment: Segment, end: int) -> list[LogRecord]:
        reader = self._reader
        path = segment.path
        size = segment.size

        def read_unless_large() -> list[LogRecord] | RecordHead:
            head = reader.skip_to(path, size, self.offset)
            return head if head and head.size > _PIECE_BYTES else reader.read(path, size, end, _PIECE_BYTES)

        found = await self._runtime.block(read_unless_large)
        if isinstance(found, RecordHead):
            return [await self._piece_of(segment, found)]
        if not found:
            raise DamagedLogError(f"{path} ends too soon")
        return found

    async def _piece_of(self, segment: Segment, head: RecordHead) -> LogRecord:
        cache = self._budget.cache
        key = _LargeRecord(segment, head.offset)
        async with self._reading_large_record:
            record: LogRecord | None = cache.get(key)
            with self._budget.scans.take(0 if record else head.size):
                record = record or await self._runtime.block(partial(self._reader.peek, segment.path, head))
                cut = partial(_piece, record, self.offset - head.offset, head.rows * _PIECE_BYTES // head.size + 1)
                piece = await self._runtime.compute(cut)
            cache.put(key, record, head.size)
        return piece

    async def _as_changes(self, records: Sequence[LogRecord], schema: TableSchema) -> pa.RecordBatch:
        written = self._reader.schema
        start = self.offset
        assert written
        if written.id > schema.id and written.fields != schema.fields:
            raise ConflictError(
                f"the table's columns have changed; follow again from offset {start} to get the new ones"
            )
        rows = await self._runtime.compute(partial(as_changes, records, written, schema))
        self.offset = records[-1].end
        self.schema_id = written.id
        return rows.slice(start - records[0].offset)

    def locate(self) -> Segment:
        """The segment that has the next change. Raises `ConflictError` if that is no longer on disk."""
        segments = self._segments()
        for segment in reversed(segments):
            if segment.start <= self.offset < segment.end:
                return segment
        later = [segment.start for segment in segments if segment.start > self.offset]
        raise ConflictError(
            f"the changes of {self._table} at offset {self.offset} are not kept here: they are beyond the retention, "
            "or rows were replaced, restored, expired or deleted in bulk there, "
            "or the table was truncated, repaired, purged or written by another daemon; "
            "follow again with the current rows first" + (f", or from offset {later[0]}" if later else "")
        )


def _piece(record: LogRecord, start: int, count: int) -> LogRecord:
    """A copy of some rows, which does not keep the whole record in memory. Wide rows make for fewer."""
    rows = record.changes.rows.slice(start, count)
    while rows.num_rows > 1 and rows.nbytes > 2 * _PIECE_BYTES:
        rows = rows.slice(0, rows.num_rows // 2)
    kinds = record.changes.kinds
    kinds = None if kinds is None else kinds[start : start + rows.num_rows].copy()
    return LogRecord(record.offset + start, Changes(copied(rows), kinds))
