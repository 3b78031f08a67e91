"""The rows of a scan or a query, in whichever form the caller wants them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from rtd.client.session import Session
from rtd.client.stream import Stream
from rtd.client.threads import LoopHandle, PulledBatches
from rtd.client.transport import Batches, Opening, Transport

if TYPE_CHECKING:
    import pandas
    import polars


class Rows:
    """A read that has not started. Each use runs it anew, and sees one moment.

    `async with` streams its batches, and `await` gathers them into a `pyarrow.Table`.
    """

    def __init__(self, session: Session, request: Callable[[Transport], Opening]) -> None:
        self._session = session
        self._request = request
        self._entered: Stream | None = None

    async def __aenter__(self) -> Batches:
        stream = await self._open()
        if self._entered is not None:
            await stream.aclose()
            raise RuntimeError("these rows are in another `async with`; make a second scan to read them twice at once")
        self._entered = stream
        return stream.batches

    async def __aexit__(self, *_: object) -> None:
        stream = self._entered
        self._entered = None
        if stream is not None:
            await stream.aclose()

    async def __aiter__(self) -> AsyncIterator[pa.RecordBatch]:
        async with aclosing(await self._open()) as stream:
            async for batch in stream:
                yield batch

    def __await__(self) -> Generator[Any, None, pa.Table]:
        return self.to_arrow().__await__()

    async def to_arrow(self) -> pa.Table:
        async with aclosing(await self._open()) as stream:
            return pa.Table.from_batches([batch async for batch in stream], stream.batches.schema)

    async def to_pandas(self) -> "pandas.DataFrame":
        """Integers and booleans get pandas's nullable types, since a float cannot hold every 64-bit integer."""
        return await asyncio.to_thread(_to_pandas, await self.to_arrow())

    async def to_polars(self) -> "polars.DataFrame":
        return await asyncio.to_thread(_to_polars, await self.to_arrow())

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Arrow's stream protocol. Its consumers block, so they must run outside the database's event loop."""
        batches = PulledBatches(LoopHandle(self._session.loop), self._open())
        return pa.RecordBatchReader.from_batches(batches.schema, batches).__arrow_c_stream__(requested_schema)

    async def _open(self) -> Stream:
        return await self._session.stream(self._request)


def _to_pandas(table: pa.Table) -> "pandas.DataFrame":
    import pandas

    def nullable(kind: pa.DataType) -> object:
        if pa.types.is_integer(kind):
            sign = "U" if pa.types.is_unsigned_integer(kind) else ""
            return pandas.api.types.pandas_dtype(f"{sign}Int{kind.bit_width}")
        return pandas.BooleanDtype() if pa.types.is_boolean(kind) else None

    return table.to_pandas(types_mapper=nullable, integer_object_nulls=True)


def _to_polars(table: pa.Table) -> "polars.DataFrame":
    import polars

    return polars.DataFrame(table)
