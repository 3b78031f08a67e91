"""The clock, randomness and threads. They are passed in, so that a test can replace them and replay a run."""

import asyncio
import os
import random
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TypeVar

import anyio

from rtd.tasks import loop_time
from rtd.units import KIB

T = TypeVar("T")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

# Below this many bytes, the hand-off to a thread takes longer than the work.
_INLINE_BYTES_MAX = 32 * KIB
_CLOCK_JUMP_MS = 3600 * 1000
_CLOCK_DOUBT_MS = 86400 * 1000


_pools: dict[str, Executor] = {}
"""The process's threads. The pools are separate, so that no acknowledgement or query queues behind a compaction."""


def _make_pools() -> None:
    for name, threads in (("bulk", CORES), ("compute", CORES), ("disk", 32)):
        _pools[name] = ThreadPoolExecutor(threads, f"rtd-{name}")


_make_pools()
# A forked child inherits the pools but not their threads, and would wait for those for ever.
os.register_at_fork(after_in_child=_make_pools)


class Runtime:
    """The real clock, randomness and threads. Delays and deadlines are not here: they follow the event loop's clock.

    Its only state is that of `steady_ms`, which is called on the event loop.
    """

    _skew_ms: int | None = None
    """How far the wall clock was ahead of the event loop's when it was last believed."""
    _jumped_at_ms: int | None = None
    """When the jump that is not yet believed was first seen, by the event loop's clock."""

    def now_ms(self) -> int:
        return time.time_ns() // 1_000_000

    def steady_ms(self) -> int:
        """The wall clock, but a jump ahead by over an hour is believed only once it has lasted for a day.

        Whatever is deleted or forgotten for its age goes by this, so that a clock which is briefly wrong costs nothing.
        """
        loop_ms = int(1000 * loop_time())
        skew_ms = self.now_ms() - loop_ms
        if self._skew_ms is not None and skew_ms - self._skew_ms > _CLOCK_JUMP_MS:
            if self._jumped_at_ms is None:
                self._jumped_at_ms = loop_ms
            if loop_ms - self._jumped_at_ms < _CLOCK_DOUBT_MS:
                return loop_ms + self._skew_ms
        self._skew_ms = skew_ms
        self._jumped_at_ms = None
        return loop_ms + skew_ms

    def uuid(self) -> str:
        return str(uuid.uuid4())

    def random(self) -> float:
        """A number from 0 to 1, for jitter."""
        return random.random()

    async def compute(self, work: Callable[[], T], size: int | None = None, *, bulk: bool = False) -> T:
        """Run CPU work on about `size` bytes in a thread, or on the event loop if that is too little for a hand-off.

        `bulk` marks work that no caller is waiting for.
        """
        if size is not None and size <= _INLINE_BYTES_MAX:
            return work()
        return await self._hand_off(_pools["bulk" if bulk else "compute"], work)

    async def block(self, work: Callable[[], T]) -> T:
        """Run work that waits for the disk."""
        return await self._hand_off(_pools["disk"], work)

    async def _hand_off(self, pool: Executor, work: Callable[[], T]) -> T:
        loop = asyncio.get_running_loop()
        done = asyncio.Event()
        submitted = pool.submit(work)
        submitted.add_done_callback(lambda _: loop.call_soon_threadsafe(done.set))
        try:
            await done.wait()
        except asyncio.CancelledError:
            # A thread cannot be interrupted, and must not outlive the task that owns its files and memory.
            if not submitted.cancel():
                with anyio.CancelScope(shield=True):
                    await done.wait()
            raise
        return submitted.result()
