"""Where a table stands, for a source that must know whether the table still holds just what it wrote."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Standing:
    """A table at one moment. Whatever changes its rows moves either `offset` or `outside_snapshot`."""

    offset: int
    """The watermark."""
    positions: Mapping[str, str]
    """Each source's position, as of the watermark."""
    committed_positions: Mapping[str, str]
    """Each source's position, as of the latest snapshot."""
    foreign_owner: str | None
    """A description of the other daemon that owns the table, if one does."""
    outside_snapshot: int
    """The latest snapshot in which another engine appended or overwrote rows, or 0 if none is known."""
