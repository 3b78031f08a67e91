"""Following a table's changes across broken connections."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Self

import pyarrow as pa

from rtd.backoff import Backoff
from rtd.client.session import Session, pause_after
from rtd.client.stream import Stream
from rtd.client.transport import Batches
from rtd.errors import ConflictError, RtdError, UnavailableError
from rtd.format.kinds import OFFSET_COLUMN


class Changes:
    """Batches of `_offset`, `_kind` and the table's columns: each acknowledged change once, in order."""

    offset: int | None
    """Pass this as `start` to go on after the batches seen so far. None until the initial rows are complete."""

    def __init__(self, session: Session, table: str, start: int | None, initial: bool, follow: bool) -> None:
        self.offset = start
        self._session = session
        self._table = table
        self._initial = initial
        self._amid_initial_rows = False
        self._follow = follow
        self._stream: Stream | None = None

    @property
    def schema(self) -> pa.Schema:
        """That of the latest batch. It changes when the table is altered."""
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
            breaks = 0  # Since the feed last showed that it works.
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
        self._stream = await self._session.stream(
            lambda transport: transport.changes(self._table, self.offset, self._initial, self._follow)
        )
        if not self._initial:
            self.offset = self._open_feed.offset

    async def _ask_why(self) -> None:
        """Raise the error that keeps breaking the feed, if there is one.

        A followed feed sends its status at once, and can then only break. One that ends waits for its first rows.
        """
        stream = await self._session.stream(lambda transport: transport.changes(self._table, self.offset, False, False))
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
