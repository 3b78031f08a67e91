"""Spreading the jobs of many tables over time."""

import anyio

_TURNS_BETWEEN_STARTS = 4
_TURN_S_MIN = 0.001
_SMALL_COMMIT_S = 0.025
"""About how long a commit of a few rows keeps the event loop busy. Only a crowd of such commits makes it matter."""


class Pacer:
    """All tables of an engine share one. Any task on the event loop may call it."""

    def __init__(self) -> None:
        self._background = anyio.Lock(fast_acquire=True)
        self._awaited = anyio.Lock(fast_acquire=True)
        self._busy_until = 0.0

    async def wait_for_turn(self, *, is_awaited: bool = False) -> None:
        """Let jobs begin some turns of the event loop apart, so that hundreds at once cannot swamp it.

        Unlike a limit on the jobs that run, this cannot be used up by a table whose storage hangs. Jobs that a caller
        waits for have a line of their own.
        """
        async with self._awaited if is_awaited else self._background:
            for _ in range(_TURNS_BETWEEN_STARTS):
                await anyio.sleep(_TURN_S_MIN)

    def expect_commit(self) -> None:
        """Note that a table's commit interval has begun."""
        self._busy_until = max(self._busy_until, anyio.current_time()) + _SMALL_COMMIT_S

    @property
    def backlog_s(self) -> float:
        """How late the last of the expected commits would end, if none began before its interval was over."""
        return max(0.0, self._busy_until - anyio.current_time())
