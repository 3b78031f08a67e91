"""Using an event loop, and the streams that live on it, from threads that block. The loop works until the very exit."""

import asyncio
import logging
import os
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future, wait
from typing import Any, Self, TypeVar

import anyio
import pyarrow as pa

from rtd.client.session import Stream, check_process

T = TypeVar("T")

log = logging.getLogger(__name__)

_SIGNAL_LAG_S_MAX = 0.25


def is_refusal_at_exit(error: RuntimeError) -> bool:
    """Whether a thread pool refused work because it has been shut down, as happens at exit.

    Python shuts every `ThreadPoolExecutor` down before it runs the `atexit` functions, and the last commit of a
    database that was left open is one of those. The refusal has no type of its own, so it is known by its text.
    """
    return str(error).startswith("cannot schedule new futures")


class LastingEventLoop(asyncio.SelectorEventLoop):
    """An event loop that can still hand work to a thread at exit. It then uses anyio's threads, which are no pool's."""

    def run_in_executor(self, executor: Any, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:  # type: ignore[override]
        try:
            return super().run_in_executor(executor, work, *arguments)
        except RuntimeError as error:
            if not is_refusal_at_exit(error):
                raise
        return self.create_task(anyio.to_thread.run_sync(work, *arguments))


class LoopHandle:
    """An event loop as other threads use it. It is of no use in a forked child, where nothing runs the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._pid = os.getpid()

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._pid

    @property
    def is_running(self) -> bool:
        return self._loop.is_running() and not self.is_inherited

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` on the loop and block until it is done. Ctrl-C cancels it."""
        try:
            self._check_usable()
        except RuntimeError:
            work.close()
            raise
        future = self.submit(work)
        try:
            # A signal that arrives just before a wait begins, or in another thread, is not handled until the wait ends.
            while not future.done():
                wait([future], _SIGNAL_LAG_S_MAX)
            return future.result()
        finally:
            future.cancel()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _check_usable(self) -> None:
        check_process(self._pid)
        if self._loop.is_closed():
            raise RuntimeError("the database is closed")
        if _running_loop() is self._loop:
            raise RuntimeError(
                "this call blocks, and would stop the event loop that it waits for; "
                "await the rows first, make the call in asyncio.to_thread, or use rtd.blocking"
            )


class PulledBatches:
    """A stream as a blocking iterator, for one thread at a time.

    It closes the stream at its end, or when it is dropped, since consumers of Arrow streams never say that they left.
    """

    def __init__(self, loop: LoopHandle, opening: Coroutine[Any, Any, Stream]) -> None:
        self._loop = loop
        self._stream = loop.wait_for(opening)
        self._close_later = weakref.finalize(self, _close_later, loop, self._stream)
        source = self._stream.batches
        self.schema = source.schema
        self.snapshot_id = source.snapshot_id
        self.offset = source.offset

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pa.RecordBatch:
        batch = self._loop.wait_for(next_or_none(self._stream))
        if batch is None:
            self.close()
            raise StopIteration
        return batch

    def close(self) -> None:
        if self._close_later.detach() and self._loop.is_running:
            self._loop.wait_for(self._stream.aclose())


async def next_or_none(batches: AsyncIterator[pa.RecordBatch]) -> pa.RecordBatch | None:
    return await anext(batches, None)


def _close_later(loop: LoopHandle, stream: Stream) -> None:
    """The collector may call this on any thread, the loop's included, so it cannot wait."""
    if loop.is_running:
        loop.submit(stream.aclose()).add_done_callback(_report)


def _report(closing: Future[None]) -> None:
    if not closing.cancelled() and closing.exception():
        log.warning("could not close an abandoned stream", exc_info=closing.exception())


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
