"""Using an event loop, and the streams that live on it, from threads that block."""

import asyncio
import logging
import os
import weakref
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import Future, wait
from typing import Any, Self, TypeVar

import pyarrow as pa

from rtd.client.session import Stream, check_process

T = TypeVar("T")

log = logging.getLogger(__name__)

_SIGNAL_LAG_S_MAX = 0.25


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
