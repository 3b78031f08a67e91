"""Running tasks side by side, and letting them wait for one another.

The events here are asyncio's own, because every write waits on several and each of anyio's must look up its backend.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

import anyio
from anyio.abc import TaskGroup

from rtd.errors import CorruptionError, RtdError

T = TypeVar("T")
R = TypeVar("R")

log = logging.getLogger(__name__)

_TIME_RAN_OUT = TimeoutError()


def loop_time() -> float:
    """As `anyio.current_time`, at a tenth of the cost, for the paths that every request takes."""
    return asyncio.get_running_loop().time()


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """A task group that raises one error as it is, so that callers can catch it by type.

    Of several it raises the gravest, and logs those that say something else.
    """
    try:
        async with anyio.create_task_group() as group:
            yield group
    except BaseExceptionGroup as errors:
        gravest = max(errors.exceptions, key=_gravity)
        for other in errors.exceptions:
            if type(other) is not type(gravest):
                log.warning("another task failed as well: %r", other)
        raise gravest from gravest.__cause__


def _gravity(error: BaseException) -> int:
    """An error that nobody expected is the gravest. Then come damage, an outage, and last a refusal or a conflict."""
    if not isinstance(error, RtdError):
        return 3
    return 2 if isinstance(error, CorruptionError) else int(error.status >= 500)


def drop_tracebacks(error: BaseException | None) -> None:
    """Free the frames of an error that has been dealt with. They hold rows, in cycles that outlive reservations."""
    if error is not None and error.__traceback__ is not None:
        error.__traceback__ = None
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for other in (error.__cause__, error.__context__, *members):
            drop_tracebacks(other)


async def map_concurrently(work: Callable[[T], Awaitable[R]], items: Iterable[T], limit: int = 8) -> list[R]:
    """The results of `work` on each item, in order, with at most `limit` under way at once."""
    numbered = list(enumerate(items))
    if len(numbered) <= 1:
        return [await work(item) for _, item in numbered]
    waiting = iter(numbered)
    results: dict[int, R] = {}

    async def worker() -> None:
        for number, item in waiting:
            try:
                results[number] = await work(item)
            except asyncio.CancelledError as cancelled:
                drop_tracebacks(cancelled)
                raise
            if len(numbered) > limit:  # The work may never wait, and thousands of items would then stall the loop.
                await asyncio.sleep(0)

    try:
        async with task_group() as group:
            for _ in range(min(limit, len(numbered))):
                group.start_soon(worker)
        return [results[number] for number, _ in numbered]
    finally:
        results.clear()  # After an error, the workers' frames stay until the garbage collector finds them.


class Reply(Generic[T]):
    """An answer that one task gives and another awaits. The first answer stands, and later ones are ignored.

    It is not an `asyncio.Future`, since cancelling the task that waits would cancel that, and lose the answer.
    """

    _value: T

    def __init__(self) -> None:
        self._given = asyncio.Event()
        self._error: Exception | None = None

    def succeed(self, value: T) -> None:
        if not self._given.is_set():
            self._value = value
            self._given.set()

    def fail(self, error: Exception) -> None:
        if not self._given.is_set():
            self._error = error
            self._given.set()

    @property
    def is_given(self) -> bool:
        return self._given.is_set()

    async def wait(self, timeout_s: float | None = None, too_late: Callable[[], Exception] = TimeoutError) -> T:
        """If the time runs out first, the error of `too_late` becomes the answer."""
        timer = None
        if timeout_s is not None:
            timer = asyncio.get_running_loop().call_later(timeout_s, self.fail, _TIME_RAN_OUT)
        try:
            await self._given.wait()
        finally:
            if timer:
                timer.cancel()
        if self._error is _TIME_RAN_OUT:  # The error is made here, since the timer's callback runs outside any task.
            self._error = too_late()
        if self._error is not None:
            raise self._error
        return self._value


class Signal:
    """Wakes every task that is waiting at that moment. Waiters look at the state again, in a loop."""

    def __init__(self) -> None:
        self._event: asyncio.Event | None = None

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        if self._event is None:
            self._event = asyncio.Event()
        await self._event.wait()

    async def wait_until(self, deadline: float) -> bool:
        """Returns whether the signal came before the event loop's clock reached the deadline."""
        with anyio.CancelScope(deadline=deadline):
            await self.wait()
            return True
        return False
