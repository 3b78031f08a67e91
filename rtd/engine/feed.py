"""Following a table's changes. Followers read the log from disk, so a slow one costs writers nothing."""

from collections.abc import AsyncGenerator, Awaitable, Callable

import anyio
import pyarrow as pa

from rtd.engine.running import RunningTable
from rtd.engine.session import Session
from rtd.errors import ConflictError
from rtd.format.kinds import KIND_SPELLINGS, RowKind
from rtd.format.schema import TableSchema
from rtd.realtime import ScanPlan
from rtd.rows.batches import empty
from rtd.wal import change_schema

_HEARTBEAT_S = 5.0


class ChangeFeed:
    """Batches of `_offset`, `_kind` and the table's columns, for one reader. An empty one is a heartbeat."""

    def __init__(
        self,
        running: RunningTable,
        serving: Callable[[], Awaitable[Session]],
        schema: TableSchema,
        offset: int,
        end: int | None,
        first: ScanPlan | None,
    ) -> None:
        self.schema = change_schema(schema)
        self.offset = offset
        self._running = running
        self._serving = serving
        self._table_schema = schema
        self._end = end
        self._first = first
        self._logs = running.shared.logs
        self._losses = self._logs.losses(running.name)
        self._cursor = self._logs.follow(running.name, running.versions.files.identity, offset)
        self._batches = self._follow()

    def __aiter__(self) -> AsyncGenerator[pa.RecordBatch, None]:
        return self._batches

    def check_kept(self) -> None:
        self._cursor.check_kept()

    async def close(self) -> None:
        await self._batches.aclose()

    async def _follow(self) -> AsyncGenerator[pa.RecordBatch, None]:
        if self._first:
            insert = pa.scalar(KIND_SPELLINGS[RowKind.INSERT])
            async for rows in self._first:
                columns = [pa.nulls(len(rows), pa.int64()), pa.repeat(insert, len(rows)), *rows.columns]
                yield pa.RecordBatch.from_arrays(columns, schema=self.schema)
            await self._first.close()
        cursor = self._cursor
        heartbeat_at = anyio.current_time() + _HEARTBEAT_S
        while self._end is None or cursor.offset < self._end:
            watermark = (await self._serving()).watermark
            if self._logs.losses(self._running.name) != self._losses:
                raise ConflictError(
                    f"a log of {self._running.name} has been set aside, so changes that were followed may not "
                    "be in the table; follow again with the current rows first"
                )
            batch = None
            if cursor.offset < watermark:
                batch = await cursor.read(min(watermark, self._end or watermark), self._table_schema)
            else:
                with anyio.CancelScope(deadline=heartbeat_at) as waiting:
                    await self._running.monitor.changed.wait()
                batch = empty(self.schema) if waiting.cancelled_caught else None
            if batch is not None:
                yield batch
                heartbeat_at = anyio.current_time() + _HEARTBEAT_S
