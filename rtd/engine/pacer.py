"""Spreading the jobs of many tables over time."""

import math
from collections import OrderedDict

import anyio

_TURNS_BETWEEN_STARTS = 4
_TURN_S_MIN = 0.001
_SMALL_COMMIT_S = 0.025
"""About how long a commit of a few rows keeps the event loop busy. Only a crowd of such commits makes it matter."""


class Pacer:
    """Keeps the commits, claims and chores of many tables from beginning all at once.

    All tables of an engine share one, and any task on the event loop may call it.
    """

    def __init__(self) -> None:
        self._background = anyio.Lock(fast_acquire=True)
        self._awaited = anyio.Lock(fast_acquire=True)
        self._deadlines = OrderedDict[str, float]()
        """When the commit interval of each table with uncommitted rows ends, the earliest first."""

    async def wait_for_turn(self, *, is_awaited: bool = False) -> None:
        """Let jobs begin some turns of the event loop apart, so that hundreds at once cannot swamp it.

        Unlike a limit on the jobs that run, this cannot be used up by a table whose storage hangs. Jobs that a caller
        waits for have a line of their own.
        """
        async with self._awaited if is_awaited else self._background:
            for _ in range(_TURNS_BETWEEN_STARTS):
                await anyio.sleep(_TURN_S_MIN)

    def expect_commit(self, table: str, deadline: float) -> None:
        """Note when a table's commit interval ends. All tables have the same interval, so these come in order."""
        self._deadlines.pop(table, None)
        self._deadlines[table] = deadline
        while next(iter(self._deadlines.values()), math.inf) < anyio.current_time():
            self._deadlines.popitem(last=False)

    def latest_start(self, deadline: float) -> float:
        """When a commit with this deadline must begin, so that those that come due after it can begin in time too."""
        later = (other for other in self._deadlines.values() if other >= deadline)
        return min((other - place * _SMALL_COMMIT_S for place, other in enumerate(later)), default=deadline)


class PlaceInLine:
    """One task's wait among the background jobs, which any other task may end early."""

    def __init__(self, pacer: Pacer) -> None:
        self._pacer = pacer
        self._waiting: anyio.CancelScope | None = None

    @property
    def is_waiting(self) -> bool:
        return self._waiting is not None

    async def wait(self) -> None:
        with anyio.CancelScope() as self._waiting:
            await self._pacer.wait_for_turn()
        self._waiting = None

    def skip(self) -> None:
        """End the wait that is under way, if there is one."""
        if self._waiting:
            self._waiting.cancel()
