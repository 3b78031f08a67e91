"""What a table's tasks tell the outside: their counters, their problems, and that the table has changed."""

import math
from dataclasses import dataclass
from enum import Enum, auto

import anyio

from rtd.tasks import Signal

BRIEFLY_S = 60.0
"""How long to show a problem that no later success will clear, because nothing will be tried again."""


@dataclass
class Counters:
    """What a table has done since the engine first opened it. The metrics read these by name."""

    rows_written: int = 0
    requests_written: int = 0
    duplicates: int = 0
    commits: int = 0
    compactions: int = 0
    restarts: int = 0


class Component(Enum):
    """The work that a problem concerns. Problems are shown in this order, the gravest first."""

    TABLE = auto()
    LOG = auto()
    COMMIT = auto()
    CLAIM = auto()
    READ = auto()
    ICEBERG = auto()
    COMPACTION = auto()
    EXPIRY = auto()
    ORPHAN_REMOVAL = auto()
    RETENTION = auto()
    TAGGING = auto()
    ALTER = auto()
    CLIENT = auto()


class Monitor:
    """The health of one table. It lasts through the table's restarts, and any task on the event loop may report here.

    No row's fate depends on it, but some timing does. A table with a problem is not closed, and the engine's start does
    not wait for it. A rise in `counters.commits` resets the back-off, and the first uncommitted row wakes the watcher.
    """

    def __init__(self) -> None:
        self.counters = Counters()
        self.changed = Signal()
        """Notified when the lifecycle or the watermark has changed, or a poll of storage has finished."""
        self.uncommitted_since: float | None = None
        """When the oldest row that is not committed was acknowledged, by the event loop's clock."""
        self._problems: dict[Component, tuple[str, float]] = {}

    def report(self, component: Component, problem: str, for_s: float = math.inf) -> None:
        """Show a problem until it is cleared or `for_s` is over. It replaces the component's last one."""
        self._problems[component] = problem, anyio.current_time() + for_s

    def clear(self, component: Component) -> None:
        self._problems.pop(component, None)

    def problems(self) -> list[str]:
        now = anyio.current_time() if self._problems else 0
        shown = (self._problems[component] for component in Component if component in self._problems)
        return [problem for problem, until in shown if now < until]
