"""The disk space of all logs together, and the committed segments that are kept for followers while there is room."""

import logging
import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio

from rtd.errors import OverloadedError
from rtd.runtime import Runtime
from rtd.tasks import Signal
from rtd.units import format_size
from rtd.wal.disk import Disk
from rtd.wal.segment import Segment

log = logging.getLogger(__name__)

HISTORY = "history"
"""The folder of a table's committed segments, which lies beside the folders of its logs."""


@dataclass(frozen=True)
class LogLimits:
    """The limits on all logs of a state directory together."""

    bytes_max: int
    history_s: float
    """How long committed segments are kept for followers."""
    wait_s: float
    """How long a write waits for room."""


class LogSpace:
    """Each open log reports its size here, and hands over its committed segments.

    `load_history` runs in a thread, before anything else. All other calls are made on the event loop.
    """

    def __init__(self, disk: Disk, runtime: Runtime, limits: LogLimits) -> None:
        self.limit = limits.bytes_max
        self.live_bytes = 0
        """The size of all open logs, without their history."""
        self.stalls = 0
        self.on_pressure: Callable[[], None] = lambda: None
        """Called whenever a write begins to wait for room."""
        self.history: defaultdict[Path, deque[Segment]] = defaultdict(deque)
        """The committed segments of each table, by the table's folder, and oldest first."""
        self._history_bytes = 0
        self._oldest_ms = math.inf
        """No segment of the history is older, so most commits need not look through it."""
        self._disk = disk
        self._runtime = runtime
        self._limits = limits
        self._waiting = 0
        self._freed = Signal()

    @property
    def contended(self) -> bool:
        return bool(self._waiting)

    def load_history(self, tables_folder: Path) -> None:
        """Find the segments that earlier runs have kept."""
        disk = self._disk
        folders = [tables_folder]
        for _ in ("database", "table", "identity"):
            folders = [folder / name for folder in folders for name in disk.names(folder)]
        for folder in folders:
            for path in (folder / HISTORY / name for name in disk.names(folder / HISTORY)):
                numbers = path.stem.split("-")
                if len(numbers) == 3 and all(map(str.isdecimal, numbers)):
                    start, end, committed_ms = map(int, numbers)
                    self.keep(folder, Segment(path, start, end, disk.size(path), committed_ms))

    async def wait_for_room(self, size: int) -> None:
        """Wait until a write fits. Those that are let in together may pass the limit by what they hold in memory."""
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
        """Add a committed segment to a table's history."""
        # Pruning goes in order, so a segment that a wrong clock dated in the future would keep all later ones.
        for earlier in reversed(self.history[folder]):
            if earlier.committed_ms <= segment.committed_ms:
                break
            earlier.committed_ms = segment.committed_ms
        self.history[folder].append(segment)
        self._history_bytes += segment.size
        self._oldest_ms = min(self._oldest_ms, segment.committed_ms)

    def forget(self, parent: Path) -> None:
        """Stop counting the history below this folder, which the caller is about to remove."""
        for folder in [folder for folder in self.history if folder.is_relative_to(parent)]:
            self._history_bytes -= sum(segment.size for segment in self.history.pop(folder))

    def discard(self, paths: Collection[Path]) -> None:
        """Stop counting these segments of the history, which the caller is about to remove."""
        for folder in {path.parent.parent for path in paths} & self.history.keys():
            segments = self.history[folder]
            self._history_bytes -= sum(segment.size for segment in segments if segment.path in paths)
            self.history[folder] = deque(segment for segment in segments if segment.path not in paths)

    async def prune(self, everything: bool = False) -> None:
        """Delete the oldest history, while it is past its retention or takes over a quarter of the limit.

        History also gives way to the open logs, and on a full disk `everything` goes.
        """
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
                await self._runtime.block(partial(self._disk.remove, segment.path))
            except OSError as error:
                log.warning("cannot remove %s, whose rows are committed: %s", segment.path, error)
