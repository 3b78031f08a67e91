"""Growing pauses between the attempts at something that may fail for a while."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import anyio


@dataclass(frozen=True)
class RetryPolicy:
    """The shortest and the longest pause, before jitter takes up to half off each."""

    first_delay_s: float
    delay_max_s: float
    give_up_s: float = math.inf
    """How long after the first failure the last attempt begins."""


class Backoff:
    """The pauses of one series of attempts. Each is up to twice the last, with jitter so that callers drift apart.

    It belongs to the one task that makes the attempts. `draw` gives a number from 0 to 1.

    A retry library would own the loop. Some callers here serve requests during the pause, or hand its length on to
    another task, and a simulation must be able to supply the random numbers.
    """

    def __init__(self, policy: RetryPolicy, draw: Callable[[], float] = random.random) -> None:
        self._policy = policy
        self._draw = draw
        self._ceiling_s = policy.first_delay_s
        self._deadline: float | None = None

    def next_delay_s(self) -> float | None:
        """Count a failure. Returns how long to wait before the next attempt, or `None` if there is to be none."""
        now = anyio.current_time()
        if self._deadline is None:
            self._deadline = now + self._policy.give_up_s
        if now >= self._deadline:
            return None
        delay_s = self._ceiling_s * (1 + self._draw()) / 2
        self._ceiling_s = min(2 * self._ceiling_s, self._policy.delay_max_s)
        return min(delay_s, self._deadline - now)

    async def pause(self) -> bool:
        """Count a failure and wait for the next attempt. Returns `False` at once if there is to be none."""
        delay_s = self.next_delay_s()
        if delay_s is not None:
            await anyio.sleep(delay_s)
        return delay_s is not None

    def reset(self) -> None:
        """Begin a new series, after a success."""
        self._ceiling_s = self._policy.first_delay_s
        self._deadline = None
