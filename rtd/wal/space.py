"""The disk space of all logs together, and the committed segments that are kept for followers while there is room."""

import logging
import math
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio

from rtd.errors import OverloadedError
from rtd.runtime import Runtime
from rtd.tasks import Signal
from rtd.units import format_size
from rtd.wal.directory import HISTORY, StateDirectory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LogLimits:
    bytes_max: int
    history_s: float
    """How long committed segments are kept for followers."""
    wait_s: float
    """How long a write waits for room."""


@dataclass(eq=False)
class Segment:
    """One file of a log. Only its `Log` changes it, until `LogSpace` keeps it as history. Followers only read it."""

    path: Path
    start: int
    end: int
    size: int
    committed_ms: int = 0

    def history_name(self) -> str:
        return f"{self.start:020}-{self.end:020}-{self.committed_ms}.log"


class LogSpace:
    """Each open log reports its size here, and hands over its committed segments. All calls are on the event loop."""

    def __init__(self, state: StateDirectory, runtime: Runtime, limits: LogLimits) -> None:
        self.limit = limits.bytes_max
        self.live_bytes = 0
        self.stalls = 0
        self.on_pressure: Callable[[], None] = lambda: None
        self.history: defaultdict[Path, deque[Segment]] = defaultdict(deque)
        """By the folder of the table, oldest first."""
        self._history_bytes = 0
        self._oldest_ms = math.inf
        """No segment of the history is older, so most commits need not look through it."""
        self._state = state
        self._runtime = runtime
        self._limits = limits
        self._waiting = 0
        self._freed = Signal()

    @property
    def contended(self) -> bool:
        return bool(self._waiting)

    def load_history(self) -> None:
        disk = self._state.disk
        top = self._state.root / "tables"
        folders = [top]
        for _ in ("database", "table", "identity"):
            folders = [folder / name for folder in folders for name in disk.names(folder)]
        for folder in folders:
            for path in (folder / HISTORY / name for name in disk.names(folder / HISTORY)):
                numbers = path.stem.split("-")
                if len(numbers) == 3 and all(map(str.isdecimal, numbers)):
                    start, end, committed_ms = map(int, numbers)
                    self.keep(folder, Segment(path, start, end, disk.size(path), committed_ms))

    async def wait_for_room(self, size: int) -> None:
        """Requests that are let in together may pass the limit by what they hold in memory, and no more."""
        if not self.live_bytes or self.live_bytes + size <= self.limit:
            return
        self._waiting += 1
        self.stalls += 1
        self.on_pressure()
        try:
            with anyio.move_on_after(self._limits.wait_s):
                while self.live_bytes and self.live_bytes + size > self.limit:
                    await self._freed.wait()
                return
        finally:
            self._waiting -= 1
        raise OverloadedError(f"the log has reached its limit of {format_size(self.limit)}; try again shortly")

    def adjust(self, change: int) -> None:
        self.live_bytes += change
        if change < 0:
            self._freed.notify()

    def keep(self, folder: Path, segment: Segment) -> None:
        for earlier in reversed(self.history[folder]):  # One that a wrong clock dated must not hold up the rest.
            if earlier.committed_ms <= segment.committed_ms:
                break
            earlier.committed_ms = segment.committed_ms
        self.history[folder].append(segment)
        self._history_bytes += segment.size
        self._oldest_ms = min(self._oldest_ms, segment.committed_ms)

    def forget(self, parent: Path) -> None:
        """The history below this folder has been removed."""
        for folder in [folder for folder in self.history if folder.is_relative_to(parent)]:
            self._history_bytes -= sum(segment.size for segment in self.history.pop(folder))

    async def prune(self, everything: bool = False) -> None:
        """History gets a quarter of the limit, and gives way to live segments."""
        horizon_ms = self._runtime.steady_ms() - 1000 * self._limits.history_s
        while True:
            is_crowded = self._history_bytes > min(self.limit // 4, self.limit - self.live_bytes)
            if not (everything or is_crowded or self._oldest_ms <= horizon_ms):
                return
            queues = [queue for queue in self.history.values() if queue]
            oldest = min(queues, key=lambda queue: queue[0].committed_ms, default=None)
            self._oldest_ms = oldest[0].committed_ms if oldest else math.inf
            if oldest is None or not (everything or is_crowded or self._oldest_ms <= horizon_ms):
                return
            segment = oldest.popleft()
            self._history_bytes -= segment.size
            try:
                await self._runtime.block(partial(self._state.disk.remove, segment.path))
            except OSError as error:
                log.warning("cannot remove %s, whose rows are committed: %s", segment.path, error)
