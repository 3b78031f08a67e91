"""Statements that write. DuckDB only ever runs a query, whose rows are the changes that the engine then makes."""

from collections.abc import AsyncIterable, Sequence

import pyarrow as pa

from rtd.engine import Engine
from rtd.sql.query import Queries
from rtd.sql.statement import Caller, Guard, Reference, Result, Statement


class Write:  # SKELETON: the whole file.
    """A parsed statement that writes."""


class Writes:
    def __init__(self, engine: Engine, queries: Queries, guard: Guard | None) -> None:
        pass

    async def parse(self, statement: Statement, caller: Caller) -> Write | None:
        """`None` for anything that is to be tried as a query. Every query passes here, so that case must be quick."""
        return None

    async def execute(self, write: Write, caller: Caller) -> Result:
        raise NotImplementedError

    async def describe(self, write: Write, caller: Caller) -> pa.Schema | None:
        raise NotImplementedError

    async def copy_schema(self, table: Reference, columns: Sequence[str] | None, caller: Caller) -> pa.Schema:
        raise NotImplementedError

    async def copy_in(self, table: Reference, batches: AsyncIterable[pa.RecordBatch], caller: Caller) -> int:
        raise NotImplementedError
