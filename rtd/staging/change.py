"""What a staged change offers to the engine, and the two forms in which it can take effect."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from rtd.format.buckets import BucketId
from rtd.format.schema import TableSchema
from rtd.lake.version import Bucket, Version
from rtd.rows.batches import Changes

Buckets = Mapping[BucketId, Bucket]


@dataclass
class Progress:
    """How many rows a job has worked through. Only its task changes this. The total grows as writes come in."""

    done: int = 0
    total: int = 0


@dataclass(frozen=True)
class Swap:
    """The files that some buckets are to have. All other buckets stay as they are."""

    buckets: Buckets
    rows: int | None
    """The count that the caller is told, if it is known."""
    kind: Literal["OVERWRITE", "COMPACT", "APPEND"] = "OVERWRITE"
    schema: TableSchema | None = None
    """The schema that takes effect with these files. Unless it is a reload, such a swap changes no row."""
    changelog: Buckets = field(default_factory=dict)
    """The changelog files that go with an APPEND."""


Plan = Swap | Changes
"""Rows that are given as `Changes` go through the log, like any write."""


class StagedChange(ABC):
    """A change that follows the table from version to version, until little is left to do while writes are paused.

    One task at a time calls it. A call may fail or be cancelled at any point, and the next one still gives the right
    plan.
    """

    @abstractmethod
    async def plan(self, version: Version, schema: TableSchema) -> Plan:
        """What makes the change, if it is applied to just this version. The caller has pinned the version.

        The first call does the long work. A later one, for a later version, costs about as much as what has changed.
        """

    async def tidy(self) -> None:  # noqa: B027
        """Do the work that can wait. The engine calls this between plans, and never while writes are paused."""

    def close(self) -> None:  # noqa: B027
        """Free the memory and the snapshots that the change holds."""


class ChangeWithRows(StagedChange):
    """A change that takes its rows through `add`, any number of times, before it is planned."""

    @abstractmethod
    async def add(self, piece: Sequence[Changes]) -> None:
        """Stage checked rows. After an error the change must be given up."""
