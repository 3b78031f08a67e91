"""Reads that stream: the rows of a scan or a query, and a table's changes, followed across broken connections."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator
from contextlib import AsyncExitStack, aclosing
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from rtd.backoff import Backoff
from rtd.client.session import Session, Stream, pause_after
from rtd.client.threads import LoopHandle, PulledBatches
from rtd.client.transport import Batches, Opening, TableCall, Transport
from rtd.errors import ConflictError, RtdError, UnavailableError
from rtd.format.kinds import OFFSET_COLUMN

if TYPE_CHECKING:
    import pandas
    import polars


class LazyRows:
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
        """All the rows, in memory."""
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


class Follower:
    """Batches of `_offset`, `_kind` and the table's columns: each acknowledged change once, in order.

    One task at a time reads it, and only that task moves `offset`.
    """

    offset: int | None
    """Pass this as `start` to go on after the batches seen so far. None until the initial rows are complete."""

    def __init__(self, session: Session, table: str, start: int | None, initial: bool, follow: bool) -> None:
        self.offset = start
        self._session = session
        self._table = table
        self._initial = initial
        """Whether the initial rows are wanted and not yet complete."""
        self._amid_initial_rows = False
        self._follow = follow
        self._stream: Stream | None = None

    @property
    def schema(self) -> pa.Schema:
        """The schema of the latest batch. It changes when the table is altered."""
        return self._open_feed.schema

    async def __aenter__(self) -> Self:
        self._amid_initial_rows = False
        await self._connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        stream = self._stream
        self._stream = None
        if stream is not None:
            await stream.aclose()

    async def __aiter__(self) -> AsyncIterator[pa.RecordBatch]:
        async with AsyncExitStack() as stack:
            if self._stream is None:
                await stack.enter_async_context(self)
            backoff = Backoff(self._session.retry_policy)
            breaks = 0  # They are counted since the feed last showed that it works.
            while True:
                try:
                    is_first = True
                    async for batch in self._open_feed:
                        # A feed opens with a heartbeat before it has read anything, so that one proves nothing.
                        if batch.num_rows or not is_first:
                            backoff.reset()
                            breaks = 0
                        is_first = False
                        self._amid_initial_rows = self._advance(batch)
                        if batch.num_rows:
                            yield batch
                    if not self._follow:
                        self._leave_initial_rows()
                        return
                    raise UnavailableError(f"the daemon ended the changes of {self._table}")
                except RtdError as error:
                    if self._amid_initial_rows:
                        raise UnavailableError(f"the initial rows may be incomplete; start again ({error})") from error
                    # The engine ends a feed at an alteration. Over HTTP that is a broken reply like any other.
                    maybe_altered = isinstance(error, ConflictError)
                    before = self.schema
                    if not maybe_altered and not await pause_after(error, backoff):
                        raise
                    breaks += 1
                    if breaks > 1 and not self._initial:
                        await self._ask_why()
                    await self._connect()
                    if maybe_altered and self.schema == before:
                        raise

    @property
    def _open_feed(self) -> Batches:
        if self._stream is None:
            raise RuntimeError("the changes are not open; use them inside `async with`")
        return self._stream.batches

    async def _connect(self) -> None:
        if self._stream is not None:
            await self._stream.aclose()
        self._stream = await self._open(initial=self._initial, follow=self._follow)
        if not self._initial:
            self.offset = self._open_feed.offset

    async def _open(self, *, initial: bool, follow: bool) -> Stream:
        arguments = {"start": self.offset, "initial": bool(initial), "follow": bool(follow)}
        # An idle feed sends heartbeats, so it is prompt.
        changes = TableCall[Batches]("changes", "GET /changes", arguments, is_prompt=True)
        return await self._session.stream(lambda transport: transport.stream(self._table, changes))

    async def _ask_why(self) -> None:
        """Raise the error that keeps breaking the feed, if there is one.

        A followed feed sends its HTTP status at once, and after that can report an error only by breaking. A feed
        that is not followed holds its status back until it has its first rows, so it can name the error.
        """
        stream = await self._open(initial=False, follow=False)
        await stream.aclose()

    def _advance(self, batch: pa.RecordBatch) -> bool:
        """Move past a batch, and say if it holds initial rows, which have no offsets. An empty batch is a heartbeat."""
        last = batch[OFFSET_COLUMN][-1].as_py() if batch.num_rows else None
        if batch.num_rows and last is None:
            return True
        self._leave_initial_rows()
        if last is not None:
            self.offset = last + 1
        return False

    def _leave_initial_rows(self) -> None:
        if self._initial:
            self._initial = False
            self.offset = self._open_feed.offset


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
