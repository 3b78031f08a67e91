"""Running statements in the test's own process."""

from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
import pytest

from rtd.errors import RtdError
from rtd.sql import Caller, Statement

WRITER = Caller(may_write=True)


class Outcome(NamedTuple):
    command: str
    count: int | None
    table: pa.Table | None
    notice: str | None

    @property
    def rows(self):
        return list(zip(*(column.to_pylist() for column in self.table.columns), strict=True))


class Runner:
    """`await run(text, parameters)`. Keyword arguments change the caller, who by default may do everything."""

    def __init__(self, sql):
        self.sql = sql

    async def __call__(self, text, parameters=(), **caller):
        async with self.sql.run(Statement(text, parameters), replace(WRITER, **caller)) as result:
            rows = result.rows
            table = rows and pa.Table.from_batches([batch async for batch in rows], rows.schema)
        return Outcome(result.command, result.count, table, result.notice)

    async def all(self, *texts):
        for text in texts:
            await self(text)

    async def rows(self, table):
        return (await self(f"FROM {table} ORDER BY ALL")).rows

    async def fails(self, text, sqlstate, match=None, parameters=(), **caller):
        with pytest.raises(RtdError, match=match) as raised:
            await self(text, parameters, **caller)
        assert getattr(raised.value, "sqlstate", None) == sqlstate, raised.value
