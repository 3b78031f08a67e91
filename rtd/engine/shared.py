"""What all of an engine's tables share."""

from dataclasses import dataclass, field

import anyio

from rtd.budget import Budget
from rtd.engine.settings import EngineSettings
from rtd.runtime import Runtime
from rtd.wal import Logs

_START_INTERVAL_S = 0.001


@dataclass(frozen=True)
class Shared:
    settings: EngineSettings
    runtime: Runtime
    budget: Budget
    logs: Logs
    _starting: anyio.Lock = field(default_factory=lambda: anyio.Lock(fast_acquire=True))

    async def wait_for_turn(self) -> None:
        """Let background jobs begin one in each turn of the event loop, so that hundreds at once cannot swamp it.

        Unlike a limit on the jobs that run, this cannot be used up by a table whose storage hangs.
        """
        async with self._starting:
            await anyio.sleep(_START_INTERVAL_S)
