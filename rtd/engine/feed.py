"""Following a table's changes. Followers read the log from disk, so a slow one costs writers nothing."""

from collections.abc import AsyncGenerator, Sequence
from functools import partial

import anyio
import numpy as np
import pyarrow as pa

from rtd.engine.log_format import Record
from rtd.engine.log_reader import BATCH_BYTES, DamagedLogError, SegmentReader
from rtd.engine.log_space import Segment
from rtd.engine.supervisor import Supervisor
from rtd.errors import ConflictError, UnavailableError
from rtd.format.kinds import KIND_COLUMN, KIND_SPELLINGS, OFFSET_COLUMN
from rtd.format.schema import TableSchema
from rtd.realtime.scan import ScanPlan
from rtd.rows.batches import concat, empty
from rtd.rows.evolution import evolve_batch

_HEARTBEAT_S = 5.0
_MISSES_MAX = 80  # About half a minute in all.
_KINDS = pa.array(KIND_SPELLINGS)


def change_schema(schema: TableSchema) -> pa.Schema:
    return pa.schema([pa.field(OFFSET_COLUMN, pa.int64()), pa.field(KIND_COLUMN, pa.string()), *schema.arrow])


def as_changes(records: Sequence[Record], written: TableSchema, wanted: TableSchema) -> pa.RecordBatch:
    rows = evolve_batch(concat([record.changes.rows for record in records]), written.by_id, wanted.fields)
    counts = [record.changes.rows.num_rows for record in records]
    offsets = [np.arange(record.offset, record.offset + count) for record, count in zip(records, counts, strict=True)]
    kinds = [
        np.zeros(count, np.int8) if record.changes.kinds is None else record.changes.kinds
        for record, count in zip(records, counts, strict=True)
    ]
    columns = [pa.array(np.concatenate(offsets)), _KINDS.take(np.concatenate(kinds)), *rows.columns]
    return pa.RecordBatch.from_arrays(columns, schema=change_schema(wanted))


class ChangeFeed:
    """Batches of `_offset`, `_kind` and the table's columns. An empty one is a heartbeat."""

    def __init__(
        self, supervisor: Supervisor, schema: TableSchema, offset: int, end: int | None, first: ScanPlan | None
    ) -> None:
        self.schema = change_schema(schema)
        self.offset = offset
        self._supervisor, self._table_schema, self._first = supervisor, schema, first
        self._next, self._end = offset, end
        self._losses = supervisor.ownership.losses
        self._misses = 0
        self._segment: Segment | None = None
        self._reader = SegmentReader(supervisor.shared.state.disk, may_be_torn=False)
        self._batches = self._follow()

    def __aiter__(self) -> AsyncGenerator[pa.RecordBatch, None]:
        return self._batches

    async def close(self) -> None:
        await self._batches.aclose()
        if self._first:
            await self._first.close()

    async def _follow(self) -> AsyncGenerator[pa.RecordBatch, None]:
        if self._first:
            async for rows in self._first:
                columns = [pa.nulls(len(rows), pa.int64()), pa.repeat(_KINDS[0], len(rows)), *rows.columns]
                yield pa.RecordBatch.from_arrays(columns, schema=self.schema)
            await self._first.close()
        while self._end is None or self._next < self._end:
            watermark = (await self._supervisor.current()).watermark
            if self._supervisor.ownership.losses != self._losses:
                raise ConflictError(
                    f"a log of {self._supervisor.table.name} has been set aside, so changes that were followed may not "
                    "be in the table; follow again with the current rows first"
                )
            if self._next < watermark:
                if (changes := await self._read(min(watermark, self._end or watermark))) is not None:
                    yield changes
                continue
            with anyio.move_on_after(_HEARTBEAT_S) as waiting:
                await self._supervisor.moved.wait()
            if waiting.cancelled_caught:
                yield empty(self.schema)

    async def _read(self, end: int) -> pa.RecordBatch | None:
        """`None` if the segment has to be located again."""
        shared, segment = self._supervisor.shared, self.locate()
        if segment is not self._segment:
            self._segment, self._reader = segment, SegmentReader(shared.state.disk, may_be_torn=False)
        missing = f"the changes of {self._supervisor.table.name} from offset {self._next} cannot be read"
        try:
            with await shared.budget.scans.reserve(2 * min(segment.size - self._reader.position, BATCH_BYTES)):
                reading = partial(self._reader.read, segment.path, segment.size, self._next, min(end, segment.end))
                records = await shared.runtime.block(reading)
                if not records:
                    raise DamagedLogError(f"{segment.path} ends too soon")
                self._misses = 0
                return await self._changes(records)
        except FileNotFoundError as error:  # A commit is moving the segment, or retention has just removed it.
            self._segment, self._misses = None, self._misses + 1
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

    async def _changes(self, records: Sequence[Record]) -> pa.RecordBatch:
        shared, reader, start = self._supervisor.shared, self._reader, self._next
        assert reader.schema
        if reader.schema.id > self._table_schema.id:
            raise ConflictError(
                f"the table's columns have changed; follow again from offset {start} to get the new ones"
            )
        rows = await shared.runtime.compute(partial(as_changes, records, reader.schema, self._table_schema))
        self._next = records[-1].end
        return rows.slice(start - records[0].offset)

    def locate(self) -> Segment:
        """The segment that holds the next change."""
        table, shared, log = self._supervisor.table, self._supervisor.shared, self._supervisor.ownership.log
        segments: list[Segment] = [
            *shared.space.history[shared.state.folder(table.name, table.files.identity)],
            *(log.segments if log else ()),
        ]
        for segment in reversed(segments):
            if segment.start <= self._next < segment.end:
                return segment
        later = [segment.start for segment in segments if segment.start > self._next]
        raise ConflictError(
            f"the changes of {table.name} at offset {self._next} are not kept here: they are beyond the retention, or "
            "the table was truncated or written by another daemon; follow again with the current rows first"
            + (f", or from offset {later[0]}" if later else "")
        )
