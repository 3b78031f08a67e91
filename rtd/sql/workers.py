"""Sandboxes with a thread each, which are kept from one query to the next."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import anyio

from rtd.sql.sandbox import Sandbox, Setup

T = TypeVar("T")

log = logging.getLogger(__name__)

_IDLE_MAX = 24


class Worker:
    """A sandbox and its thread. That waits for scans, so in a shared pool it could take the thread that they need.

    One query at a time has it, and calls it on the event loop. The thread does its work in order.
    """

    def __init__(self, setup: Setup) -> None:
        self.sandbox = Sandbox(setup)
        self._thread = ThreadPoolExecutor(1, "rtd-sql", self._find_clock)
        self._clock: int | None = None
        self._last: asyncio.Future[Any] | None = None

    def submit(self, work: Callable[[], T]) -> asyncio.Future[T]:
        """Do not cancel the future: the thread would go on all the same."""
        running = asyncio.get_running_loop().run_in_executor(self._thread, work)
        running.add_done_callback(_note_failure)
        self._last = running
        return running

    async def call(self, work: Callable[[], T]) -> T:
        running = self.submit(work)
        await asyncio.wait([running])
        return running.result()

    def cpu_s(self) -> float:
        """The time that the thread has computed for, or 0 if it has not begun."""
        if not hasattr(time, "pthread_getcpuclockid"):
            return time.process_time()
        return 0.0 if self._clock is None else time.clock_gettime(self._clock)

    async def stop(self) -> None:
        """End the query, whatever it is doing."""
        # An interrupt that comes between two statements is lost, so it is repeated.
        while self._last is not None and not self._last.done():
            self.sandbox.interrupt()
            await asyncio.wait([self._last], timeout=0.02)
        if self.sandbox.has_query:
            await self.call(self.sandbox.end)
        self._last = None

    async def close(self) -> None:
        closing = self.submit(self.sandbox.close)
        self._thread.shutdown(wait=False)
        await asyncio.shield(closing)

    def _find_clock(self) -> None:
        if hasattr(time, "pthread_getcpuclockid"):
            self._clock = time.pthread_getcpuclockid(threading.get_ident())


def _note_failure(running: asyncio.Future[Any]) -> None:
    """A caller that has left never sees the error with which its query stopped."""
    if error := running.exception():
        log.debug("a query ended with an error: %s", error)


class Workers:
    """The workers that no query has, the most recently used last. Any task on the event loop may borrow one."""

    def __init__(self) -> None:
        self._idle: list[Worker] = []

    @asynccontextmanager
    async def borrow(self, setup: Setup) -> AsyncIterator[Worker]:
        worker = next((idle for idle in reversed(self._idle) if idle.sandbox.setup == setup), None)
        if worker is None:
            worker = Worker(setup)
        else:
            self._idle.remove(worker)
        try:
            yield worker
        finally:
            with anyio.CancelScope(shield=True):
                await self._take_back(worker)

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            while self._idle:
                await self._idle.pop().close()

    async def _take_back(self, worker: Worker) -> None:
        try:
            await worker.stop()
        except BaseException:
            await worker.close()
            raise
        if not worker.sandbox.is_reusable:
            await worker.close()
            return
        self._idle.append(worker)
        if len(self._idle) > _IDLE_MAX:
            await self._idle.pop(0).close()
