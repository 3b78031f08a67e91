"""What a database and its tables share: the transport, the rules for trying again, and the open streams."""

import asyncio
import logging
import os
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import Any, Self, TypeVar

import anyio
import pyarrow as pa

from rtd.backoff import Backoff, RetryPolicy
from rtd.client.transport import (
    ArrowRows,
    Batches,
    Executed,
    NotSentError,
    Opening,
    Transport,
    UnreachableError,
    WriteResult,
)
from rtd.codecs.parameters import encode_parameters
from rtd.errors import CorruptionError, InvalidInputError, OverloadedError, RtdError, UnavailableError

T = TypeVar("T")

log = logging.getLogger(__name__)

# The daemon remembers every producer for a while, so further writers wait for a free one.
PRODUCERS_MAX = 128
_UNDO_S_MAX = 10.0


async def pause_after(error: RtdError, backoff: Backoff) -> bool:
    """Wait before the next attempt. Returns False if the error will not pass, or if the time for attempts is up."""
    if isinstance(error, CorruptionError | UnreachableError):
        return False
    may_pass = isinstance(error, OverloadedError) or error.status >= 500
    if not may_pass or not await backoff.pause():
        return False
    log.info("trying again after: %s", error)
    return True


def check_process(opened_in: int) -> None:
    """A fork copies neither the threads that a database needs, nor its connections: it shares them with the parent."""
    if os.getpid() != opened_in:
        raise RuntimeError("the database was opened before this process was forked; open it again in this process")


async def _undo(undo: Callable[[], Awaitable[None]]) -> None:
    with anyio.move_on_after(_UNDO_S_MAX, shield=True) as waiting:
        await undo()
    if waiting.cancelled_caught:
        log.warning("the daemon has not confirmed within %g s that a job was cancelled", _UNDO_S_MAX)


class Stream:
    """An open stream of batches. Any task of the event loop may read or close it, and a lock makes them take turns.

    A generator that has failed or been closed goes on to say that it is finished. This raises instead, so that a part
    of the rows is never taken for all of them.
    """

    def __init__(self, source: Batches, exits: AsyncExitStack) -> None:
        self._source = source
        self._exits = exits
        self._lock = asyncio.Lock()
        self._current_read = anyio.CancelScope()
        self._has_ended = False
        self._is_complete = False

    @property
    def batches(self) -> Batches:
        """The stream as users see it, with its schema and its place in the table."""
        return replace(self._source, batches=self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> pa.RecordBatch:
        async with self._lock:
            if not self._has_ended:
                with anyio.CancelScope() as self._current_read:
                    try:
                        return await anext(self._source.batches)
                    except BaseException as error:
                        self._is_complete = isinstance(error, StopAsyncIteration)
                        self._has_ended = True
                        raise
        if self._is_complete:
            raise StopAsyncIteration
        raise UnavailableError("the stream was closed or interrupted before its last row")

    async def aclose(self) -> None:
        self._has_ended = True
        self._current_read.cancel()
        with anyio.CancelScope(shield=True):
            async with self._lock:
                await self._exits.aclose()


class Session:
    """An open database. It owns the streams and the tasks that it starts, and `close` ends them.

    Only the event loop that opened it may use it, and only in the same process, so it needs no lock.
    """

    def __init__(self, transport: Transport, retry_s: float) -> None:
        self.retry_policy = RetryPolicy(first_delay_s=0.05, delay_max_s=1.0, give_up_s=retry_s)
        self._transport = transport
        self._loop: asyncio.AbstractEventLoop | None = None
        self._pid = os.getpid()
        self._streams: set[Stream] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._undos: set[Callable[[], Awaitable[None]]] = set()
        self._idle_producers: list[tuple[str, int]] = []
        """The producers that have no request in flight, each with its last sequence."""
        self._producer_slots = asyncio.Semaphore(PRODUCERS_MAX)

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            raise RuntimeError("the database is not open; use it inside `async with`")
        check_process(self._pid)
        return self._loop

    @property
    def transport(self) -> Transport:
        _ = self.loop  # This raises unless the database is open in this process.
        return self._transport

    async def open(self) -> None:
        if self._loop is not None:
            raise RuntimeError("the database is open already")
        await self._transport.open()
        self._loop = asyncio.get_running_loop()
        self._pid = os.getpid()

    async def close(self) -> None:
        # What a forked child has inherited is still in use in its parent.
        if self._loop is not None and self._pid == os.getpid():
            async with AsyncExitStack() as closing:
                closing.push_async_callback(self._end_tasks)
                closing.push_async_callback(self._transport.close)
                for stream in self._streams:
                    closing.push_async_callback(stream.aclose)
                try:
                    for undo in list(self._undos):
                        await _undo(undo)
                finally:
                    self._loop = None

    @asynccontextmanager
    async def undone_on_error(self, undo: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
        """Call `undo` if the block raises or is cancelled. `close` calls it too, while requests can still be made."""
        self._undos.add(undo)
        try:
            yield
        except BaseException:
            if self._loop is not None:
                await _undo(undo)
            raise
        finally:
            self._undos.discard(undo)

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run work that serves several callers, or must outlast the one that it has. `close` ends it."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _end_tasks(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    async def retry(self, attempt: Callable[[Transport], Awaitable[T]]) -> T:
        """Make a request that is harmless to repeat."""
        backoff = Backoff(self.retry_policy)
        while True:
            try:
                return await attempt(self.transport)
            except RtdError as error:
                if not await pause_after(error, backoff):
                    raise

    async def stream(self, request: Callable[[Transport], Opening]) -> Stream:
        """Open a stream. If its reader has not closed it by then, it is closed with the session."""
        exits = AsyncExitStack()
        stream = Stream(await self.retry(lambda transport: exits.enter_async_context(request(transport))), exits)
        self._streams.add(stream)
        exits.callback(self._streams.discard, stream)
        return stream

    async def execute(self, query: str, parameters: object) -> Executed:
        """Run a statement that may write. It may not run twice, so it is repeated only if nothing was kept."""
        encoded = encode_parameters(parameters)
        backoff = Backoff(self.retry_policy)
        while True:
            try:
                return await self.transport.execute(query, encoded)
            except NotSentError as error:
                if not await pause_after(error, backoff):
                    raise type(error)(f"the statement was not sent: {error}") from error
            except OverloadedError as error:
                if not await pause_after(error, backoff):
                    raise
            except RtdError as error:
                if error.status < 500 or isinstance(error, CorruptionError):
                    raise
                raise UnavailableError(
                    f"the statement may have taken effect, so it is not repeated: {error}"
                ) from error

    async def write_as(self, attempt: Callable[[], Awaitable[WriteResult]]) -> WriteResult:
        """Repeat a write that carries a producer and a sequence. Only a 4xx error promises that nothing was kept."""
        backoff = Backoff(self.retry_policy)
        doubt: RtdError | None = None
        while True:
            try:
                return await attempt()
            except RtdError as error:
                if error.status >= 500 and not isinstance(error, UnreachableError):
                    doubt = error
                if await pause_after(error, backoff):
                    continue
                if doubt is None or isinstance(error, CorruptionError):
                    raise
                causes = str(error) if error is doubt else f"{doubt}; and then: {error}"
                raise UnavailableError(f"the write may or may not have landed: {causes}") from error

    async def write(
        self, table: str, rows: ArrowRows, *, delete: bool = False, committed: bool = False, evolve: bool = False
    ) -> int:
        """Write exactly once, under a producer that has no other request in flight. Returns the offset past the rows.

        Only a retry of ours can be a duplicate, and to the caller that is one write, so it is not reported.
        """
        async with self._producer_slots:
            idle = self._idle_producers
            producer, last = idle.pop() if idle else (uuid.uuid4().hex, 0)
            sequence = last + 1
            # Any other failure, cancellation too, retires the producer: its request may still be on its way.
            try:
                result = await self.write_as(
                    lambda: self.transport.write(
                        table, rows, producer, sequence, delete=delete, committed=committed, evolve=evolve
                    )
                )
            except (InvalidInputError, OverloadedError):
                idle.append((producer, sequence))
                raise
            idle.append((producer, sequence))
            return result.offset
