"""What a publisher must read from storage again, since an error, a cancellation or someone else may have changed it."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Flag, auto


class Check(Flag):
    """Each member is a read of storage that must happen before the cached state is trusted."""

    NONE = 0
    METADATA = auto()
    """Find the current metadata file, and read the version hint."""
    OWN_HINT = auto()
    """See whether an interrupted write of ours has set the hint to an older version."""
    LINEAGE = auto()
    """See whether Paimon still has the current snapshot. Another engine may have rolled it back or expired it."""
    FILES = auto()
    """Verify the manifests and delete files of the current snapshot."""
    HISTORY = auto()
    """Verify the manifests and delete files of all snapshots."""
    TAGS = auto()
    """List the table's tags."""


class PendingChecks:
    """The checks that one table needs. Any task may add one at any moment, and only `performing` removes one."""

    def __init__(self) -> None:
        self.due = Check.METADATA | Check.FILES | Check.TAGS
        self.delayed = Check.NONE
        """These become due later, once a write that may still be in flight has had time to arrive."""

    def add(self, checks: Check) -> None:
        self.due |= checks

    def add_delayed(self, checks: Check) -> None:
        self.delayed |= checks

    def make_delayed_due(self) -> None:
        self.due |= self.delayed
        self.delayed = Check.NONE

    @contextmanager
    def performing(self, checks: Check) -> Iterator[Check]:
        """Yield those of `checks` that are due. They stay due if the block fails, or if they are added meanwhile."""
        due = self.due & checks
        self.due &= ~due
        try:
            yield due
        except BaseException:
            self.add(due)
            raise
