"""What a database and its tables share: the transport, and the rules for trying again."""

import asyncio
import logging
import os
import uuid
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack
from typing import Any, TypeVar

from rtd.backoff import Backoff, RetryPolicy
from rtd.client.stream import Stream
from rtd.client.transport import Opening, Transport, UnreachableError, WriteResult
from rtd.errors import CorruptionError, InvalidInputError, OverloadedError, RtdError, UnavailableError

T = TypeVar("T")

log = logging.getLogger(__name__)

# The daemon remembers every producer for a while, so further writers wait for a free one.
PRODUCERS_MAX = 128


async def pause_after(error: RtdError, backoff: Backoff) -> bool:
    """Wait before the next attempt. False if there is to be none."""
    if not _may_pass(error) or (delay_s := backoff.next_delay_s()) is None:
        return False
    log.info("trying again after: %s", error)
    await asyncio.sleep(delay_s)
    return True


def _may_pass(error: RtdError) -> bool:
    if isinstance(error, CorruptionError | UnreachableError):
        return False
    return isinstance(error, OverloadedError) or error.status >= 500


def check_process(opened_in: int) -> None:
    """A fork copies neither the threads that a database needs, nor its connections: it shares them with the parent."""
    if os.getpid() != opened_in:
        raise RuntimeError("the database was opened before this process was forked; open it again in this process")


class Session:
    """Open from `open` to `close`, on one event loop in one process. It owns the streams and tasks that it starts."""

    def __init__(self, transport: Transport, retry_s: float) -> None:
        self.retry_policy = RetryPolicy(first_delay_s=0.05, delay_max_s=1.0, give_up_s=retry_s)
        self._transport = transport
        self._loop: asyncio.AbstractEventLoop | None = None
        self._pid = os.getpid()
        self._streams: set[Stream] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._idle_producers: list[tuple[str, int]] = []
        self._producer_slots = asyncio.Semaphore(PRODUCERS_MAX)

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            raise RuntimeError("the database is not open; use it inside `async with`")
        check_process(self._pid)
        return self._loop

    @property
    def transport(self) -> Transport:
        _ = self.loop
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
            self._loop = None
            async with AsyncExitStack() as closing:
                closing.push_async_callback(self._end_tasks)
                closing.push_async_callback(self._transport.close)
                for stream in self._streams:
                    closing.push_async_callback(stream.aclose)

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run work that serves several callers, and handles its own errors. `close` ends it."""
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
        stream = await self.retry(lambda transport: Stream.open(request(transport), self._streams.discard))
        self._streams.add(stream)
        return stream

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

    async def write(self, attempt: Callable[[str, int], Awaitable[WriteResult]]) -> WriteResult:
        """Write exactly once, under a producer that has no other request in flight."""
        async with self._producer_slots:
            idle = self._idle_producers
            producer, last = idle.pop() if idle else (uuid.uuid4().hex, 0)
            sequence = last + 1
            # Any other failure, cancellation too, retires the producer: its request may still be on its way.
            try:
                result = await self.write_as(lambda: attempt(producer, sequence))
            except (InvalidInputError, OverloadedError):
                idle.append((producer, sequence))
                raise
            idle.append((producer, sequence))
            return result
