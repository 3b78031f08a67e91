"""Following a table's changes. Followers read the log from disk, so a slow one costs writers nothing."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass

import anyio
import pyarrow as pa

from rtd.engine.running import RunningTable
from rtd.errors import ConflictError, InvalidInputError
from rtd.format.kinds import KIND_SPELLINGS, RowKind
from rtd.format.schema import TableSchema
from rtd.lake.breaks import find_break
from rtd.realtime import ScanPlan
from rtd.rows.batches import empty
from rtd.wal import LogCursor, change_schema

_HEARTBEAT_S = 5.0
_POLL_AGE_S_MAX = 10.0


@dataclass(frozen=True)
class ChangeFeed:
    """Batches of `_offset`, `_kind` and the table's columns, for one reader. An empty one is a heartbeat."""

    schema: pa.Schema
    offset: int
    """The offset of the first change."""
    _batches: AsyncIterator[pa.RecordBatch]

    def __aiter__(self) -> AsyncIterator[pa.RecordBatch]:
        return self._batches


@asynccontextmanager
async def open_feed(running: RunningTable, start: int | None, initial: bool, follow: bool) -> AsyncIterator[ChangeFeed]:
    """`Table.changes` explains the arguments."""
    if initial and start is not None:
        raise InvalidInputError("follow either from an offset or with the current rows first, not both")
    session = await running.serving()
    now = session.watermark
    offset = now if start is None else start
    if not 0 <= offset <= now:
        raise ConflictError(f"offset {start} is not in table {running.name}, whose changes end at {now}")
    async with AsyncExitStack() as stack:
        current_rows = None
        if initial:
            with await session.pin() as view:
                current_rows = await stack.enter_async_context(view.scan())
        logs = running.shared.logs
        cursor = logs.follow(running.name, running.versions.files.identity, offset)
        if offset < now:
            cursor.locate()  # Changes that are no longer kept are refused here, before a response has begun.
        end = None if follow else now
        batches = _batches(running, session.schema, current_rows, cursor, end, logs.set_aside_count(running.name))
        async with aclosing(batches):
            yield ChangeFeed(change_schema(session.schema), offset, batches)


async def _batches(
    running: RunningTable,
    schema: TableSchema,
    current_rows: ScanPlan | None,
    cursor: LogCursor,
    end: int | None,
    set_aside_count: int,
) -> AsyncGenerator[pa.RecordBatch, None]:
    """The current rows as inserts without an offset, and then the log's changes up to `end`, or for ever."""
    feed_schema = change_schema(schema)
    if current_rows:
        insert = pa.scalar(KIND_SPELLINGS[RowKind.INSERT])
        async for rows in current_rows:
            columns = [pa.nulls(len(rows), pa.int64()), pa.repeat(insert, len(rows)), *rows.columns]
            yield pa.RecordBatch.from_arrays(columns, schema=feed_schema)
        await current_rows.close()
    heartbeat_at = anyio.current_time() + _HEARTBEAT_S
    while end is None or cursor.offset < end:
        watermark = (await running.serving(_POLL_AGE_S_MAX, polls_as_owner=False)).watermark
        if running.shared.logs.set_aside_count(running.name) != set_aside_count:
            raise ConflictError(
                f"a log of {running.name} has been set aside, so changes that were followed may not "
                "be in the table; follow again with the current rows first"
            )
        batch = None
        if cursor.offset < watermark:
            batch = await cursor.read(min(watermark, end or watermark), schema)
            if batch is not None and (found := find_break(running.versions.files.schemas, cursor.schema_id, schema.id)):
                raise ConflictError(
                    f"the changes of {running.name} at this offset do not fit its columns, because {found.reason} "
                    "since; follow again with the current rows first"
                )
        elif not await running.monitor.changed.wait_until(heartbeat_at):
            batch = empty(feed_schema)
        if batch is not None:
            yield batch
            heartbeat_at = anyio.current_time() + _HEARTBEAT_S
