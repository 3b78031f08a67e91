"""What a table's tasks tell the outside: counts, problems, and that something has moved."""

import math
from dataclasses import dataclass
from enum import Enum, auto

import anyio

from rtd.tasks import Signal

BRIEFLY_S = 60.0
"""How long a problem shows that is over, and that nothing will try again."""


@dataclass
class Counters:
    rows_written: int = 0
    requests_written: int = 0
    duplicates: int = 0
    commits: int = 0
    compactions: int = 0
    restarts: int = 0


class Part(Enum):
    """Where a problem lies, the gravest first."""

    TABLE = auto()
    LOG = auto()
    COMMIT = auto()
    CLAIM = auto()
    READ = auto()
    COMPACTION = auto()
    EXPIRY = auto()
    ORPHAN_REMOVAL = auto()
    ALTER = auto()
    CLIENT = auto()


class Monitor:
    """It lasts through a table's restarts, and any task may report here.

    No row's fate depends on it, but some timing does. A table with a problem is not closed, and holds up readiness no
    longer. A rise in `counters.commits` resets the back-off, and the first uncommitted row wakes the watcher.
    """

    def __init__(self) -> None:
        self.counters = Counters()
        self.changed = Signal()
        """The state, the watermark or what is known of storage has changed."""
        self.uncommitted_since: float | None = None
        """When the oldest row that is not committed was acknowledged, by the event loop's clock."""
        self._problems: dict[Part, tuple[str, float]] = {}

    def report(self, part: Part, problem: str, for_s: float = math.inf) -> None:
        """Show a problem until it is cleared. One that nothing will try again shows only for a while."""
        self._problems[part] = problem, anyio.current_time() + for_s

    def clear(self, part: Part) -> None:
        self._problems.pop(part, None)

    def problems(self) -> list[str]:
        now = anyio.current_time() if self._problems else 0
        shown = (self._problems[part] for part in Part if part in self._problems)
        return [problem for problem, until in shown if now < until]
