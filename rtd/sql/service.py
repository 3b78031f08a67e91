"""Running a statement of any kind."""

from collections.abc import AsyncIterable, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib import import_module
from typing import TYPE_CHECKING

import pyarrow as pa

from rtd.engine import Engine
from rtd.errors import UnsupportedError
from rtd.sql.statement import Caller, Guard, Reference, Result, Statement

if TYPE_CHECKING:
    from rtd.sql.query import Queries
    from rtd.sql.writing import Writes

TIME_LIMIT_S = 300.0


@asynccontextmanager
async def open_sql(
    engine: Engine, guard: Guard | None = None, time_limit_s: float = TIME_LIMIT_S
) -> AsyncIterator["Sql"]:
    """SQL over an engine's tables. Every statement must have ended before the block does."""
    sql = Sql(engine, guard, time_limit_s)
    try:
        yield sql
    finally:
        await sql.close()


class Sql:
    """Any number of tasks on the event loop may call it at once. Cancelling a call stops its statement.

    DuckDB is optional and slow to import, so it is loaded by the first statement.
    """

    def __init__(self, engine: Engine, guard: Guard | None, time_limit_s: float) -> None:
        self.engine = engine
        self._guard = guard
        self._time_limit_s = time_limit_s
        self._loaded: tuple[Queries, Writes] | None = None

    @asynccontextmanager
    async def run(self, statement: Statement, caller: Caller) -> AsyncIterator[Result]:
        """The statement's result, whose rows stream. It may be entered, read and left in different tasks."""
        queries, writes = await self._load()
        if write := await writes.parse(statement, caller):
            async with writes.execute(write, caller) as result:
                yield result
        else:
            async with queries.open(statement, caller) as rows:
                yield Result("SELECT", rows=rows)

    async def describe(self, statement: Statement, caller: Caller) -> pa.Schema | None:
        """The columns of the statement's result, if it has one. The statement is not run."""
        queries, writes = await self._load()
        if write := await writes.parse(statement, caller):
            return await writes.describe(write, caller)
        return await queries.describe(statement, caller)

    async def explain(self, statement: Statement, caller: Caller) -> str:
        """DuckDB's plan for a query, which is screened as ever and is not run."""
        queries, _ = await self._load()
        return await queries.explain(statement, caller)

    async def copy_schema(self, table: Reference, columns: Sequence[str] | None, caller: Caller) -> pa.Schema:
        """The columns that `copy_in` takes, by default all. It raises if the caller may not write the table."""
        _, writes = await self._load()
        return await writes.copy_schema(table, columns, caller)

    async def copy_in(self, table: Reference, batches: AsyncIterable[pa.RecordBatch], caller: Caller) -> int:
        """Write all of the rows or none, as a plain INSERT does, and return their number."""
        _, writes = await self._load()
        return await writes.copy_in(table, batches, caller)

    async def close(self) -> None:
        if self._loaded:
            await self._loaded[0].close()

    async def _load(self) -> tuple["Queries", "Writes"]:
        if self._loaded is None:
            await self.engine.runtime.block(_import)
        if self._loaded is None:  # Another statement may have been quicker.
            from rtd.sql.query import Queries
            from rtd.sql.writing import Writes

            queries = Queries(self.engine, self._time_limit_s)
            self._loaded = queries, Writes(self.engine, queries, self._guard)
        return self._loaded


def _import() -> None:
    try:
        import_module("duckdb")
    except ImportError as error:
        raise UnsupportedError("SQL needs DuckDB where the engine runs: pip install 'rtd-lake[sql]'") from error
    import_module("rtd.sql.query")
    import_module("rtd.sql.writing")
