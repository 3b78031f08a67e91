"""What a publisher must look at again, since an error, a cancellation or someone else may have changed it."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Flag, auto


class Doubt(Flag):
    """What must be looked at in storage before it is relied on."""

    NONE = 0
    METADATA = auto()
    """Which metadata file is current, and what the hint says."""
    OWN_HINT = auto()
    """Whether a write of ours, which was cut short, has turned the hint back."""
    LINEAGE = auto()
    """Whether Paimon still has the snapshot that is shown. Another engine may have rolled it back or expired it."""
    FILES = auto()
    """Whether the files of that snapshot are sound."""
    HISTORY = auto()
    """Whether those of all snapshots are."""
    TAGS = auto()
    """Which tags the table has."""


class Doubts:
    """One table's doubts. Any task may raise one at any moment, and only `settling` ends one."""

    def __init__(self) -> None:
        self.standing = Doubt.METADATA | Doubt.FILES | Doubt.TAGS
        self.later = Doubt.NONE
        """What a write that is still on its way could change. These are to be raised once it has had time to arrive."""

    def add(self, doubts: Doubt) -> None:
        self.standing |= doubts

    def add_later(self, doubts: Doubt) -> None:
        self.later |= doubts

    def raise_later_ones(self) -> None:
        self.standing |= self.later
        self.later = Doubt.NONE

    @contextmanager
    def settling(self, among: Doubt) -> Iterator[Doubt]:
        """Gives those of these doubts that stand. They end if the block succeeds, unless they are raised meanwhile."""
        doubts = self.standing & among
        self.standing &= ~doubts
        try:
            yield doubts
        except BaseException:
            self.add(doubts)
            raise
