"""The engine in this process, behind the same API as a daemon."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar, cast

import anyio
import pyarrow as pa

from rtd.client.database import RETRY_S, Database
from rtd.client.transport import ArrowRows, Batches, Document, EncodedParameters, Executed, TableCall, WriteResult
from rtd.codecs.parameters import decode_parameters
from rtd.engine import Engine, EngineSettings, open_engine
from rtd.engine.evolution import stage_evolving, write_evolving
from rtd.errors import UnavailableError
from rtd.format.definition import TableDefinition
from rtd.sql import Caller, Sql, Statement, open_sql
from rtd.units import parse_duration, parse_size

T = TypeVar("T")


def open(
    path: str | os.PathLike[str] = "rtd-data",
    *,
    warehouse: str | os.PathLike[str] | None = None,
    memory: str | int = "1GiB",
    commit_interval: str | float = "10s",
    iceberg: str = "off",
    storage_options: Mapping[str, Any] | None = None,
    retry_s: float = RETRY_S,
) -> Database:
    """The tables under `path`, run in this process, for use in `async with`. Leaving the block commits them.

    If that commit fails, leaving raises `UnavailableError`, and the rows stay in the log for the next opening.

    The log is in `path/state`, and the tables are in `path/warehouse` unless `warehouse` names another place.
    `memory` is in bytes and `commit_interval` in seconds, or either is text with a unit.
    `iceberg` is the option `rtd.iceberg` of each new table that does not state it.
    """
    root = Path(path).expanduser().absolute()
    settings = EngineSettings(
        warehouse=os.fspath(warehouse or root / "warehouse"),
        state_dir=root / "state",
        memory_bytes=parse_size(memory) if isinstance(memory, str) else memory,
        commit_interval_s=parse_duration(commit_interval) if isinstance(commit_interval, str) else commit_interval,
        iceberg=iceberg,
        storage_options=storage_options or {},
    )
    return Database(EngineTransport(settings), retry_s)


class EngineTransport:
    """The transport that calls the engine directly.

    The engine holds a task group, so it gets a task of its own, and callers may open and close it from any other.
    """

    _engine: Engine
    _sql: Sql
    _task: asyncio.Task[None]
    _stopping: asyncio.Event

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings

    async def open(self) -> None:
        started = asyncio.Event()
        self._stopping = asyncio.Event()
        self._task = asyncio.create_task(self._run(started), name="rtd engine")
        self._task.add_done_callback(lambda _: started.set())
        try:
            await started.wait()
        except asyncio.CancelledError:
            await self.close()
            raise
        if self._task.done():
            self._task.result()

    async def close(self) -> None:
        self._stopping.set()
        # The engine bounds its own stop, and must not outlive its caller.
        with anyio.CancelScope(shield=True):
            await asyncio.shield(self._task)

    async def _run(self, started: asyncio.Event) -> None:
        async with open_engine(self._settings) as self._engine, open_sql(self._engine) as self._sql:
            started.set()
            await self._stopping.wait()
        if tables := self._engine.left_uncommitted:
            raise UnavailableError(
                f"the last commit of {', '.join(tables)} failed, so other engines do not see its latest rows. They are "
                f"safe in the log: keep {self._settings.state_dir}, and they are committed when it is next opened"
            )

    @property
    def engine(self) -> Engine:
        if self._task.done():
            cause = None if self._task.cancelled() else self._task.exception()
            raise UnavailableError(f"the engine has stopped: {cause or 'it was cancelled'}") from cause
        return self._engine

    async def tables(self) -> list[str]:
        return await self.engine.list_tables()

    async def create(self, table: str, definition: Document) -> None:
        await self.engine.create_table(table, TableDefinition.from_json(definition))

    async def drop(self, table: str) -> None:
        await self.engine.drop_table(table)

    @asynccontextmanager
    async def sql(self, query: str, parameters: EncodedParameters) -> AsyncIterator[Batches]:
        async with self._sql.run(Statement(query, decode_parameters(parameters)), Caller()) as result:
            assert result.rows
            yield result.rows

    async def execute(self, query: str, parameters: EncodedParameters) -> Executed:
        async with self._sql.run(Statement(query, decode_parameters(parameters)), Caller(may_write=True)) as result:
            if result.rows is None:
                return Executed(result.count, result.command, notice=result.notice)
            return await Executed.with_rows(result.rows, result.count)

    async def call(self, table: str, operation: TableCall[T]) -> T:
        method = attrgetter(operation.engine_method)(await self.engine.table(table))
        return cast(T, await method(**operation.arguments))

    @asynccontextmanager
    async def stream(self, table: str, operation: TableCall[Batches]) -> AsyncIterator[Batches]:
        method = getattr(await self.engine.table(table), operation.engine_method)
        async with method(**operation.arguments) as rows:
            # A feed of changes reads no one snapshot.
            yield Batches(rows.schema, aiter(rows), getattr(rows, "snapshot_id", None), rows.offset)

    async def write(
        self,
        table: str,
        rows: ArrowRows,
        producer: str,
        sequence: int,
        *,
        delete: bool,
        committed: bool,
        evolve: bool = False,
    ) -> WriteResult:
        target = await self.engine.table(table)
        if evolve:
            result = await write_evolving(target, rows, producer=producer, sequence=sequence, borrowed=True)
        else:
            result = await target.write(rows, delete=delete, producer=producer, sequence=sequence, borrowed=True)
        if committed:
            await target.commit_write(result)
        return WriteResult(result.rows, result.offset, result.duplicate)

    async def stage(
        self, table: str, job_id: str, rows: ArrowRows, producer: str, sequence: int, *, evolve: bool
    ) -> None:
        target = await self.engine.table(table)
        if evolve:
            await stage_evolving(target, job_id, rows, producer=producer, sequence=sequence)
        else:
            await target.jobs.stage(job_id, rows, producer=producer, sequence=sequence)

    async def lookup(self, table: str, keys: ArrowRows) -> pa.Table:
        return await (await self.engine.table(table)).lookup(keys)

    async def get(self, table: str, key: Document) -> None:
        """There is no quicker way than `lookup` here."""
