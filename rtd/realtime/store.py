"""What a context asks of the store that holds one bucket's uncommitted rows."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from rtd.filters import Predicate
from rtd.lake.report import SourceReport
from rtd.realtime.layout import RealtimeSchemaLayout


@dataclass(frozen=True)
class StoreStatistics:
    building_rows: int = 0
    building_bytes: int = 0
    sealed_rows: int = 0
    sealed_bytes: int = 0
    memory_bytes: int = 0
    """What the store keeps in memory: not what it has spilled, but also released rows that a view still holds."""

    def __add__(self, other: "StoreStatistics") -> "StoreStatistics":
        return StoreStatistics(
            *(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )


class ReadView(Protocol):
    """The rows that a store held at one moment. Nothing that happens to the store changes them."""

    def read(self, start: int, end: int, hint: Predicate | None, report: SourceReport) -> AsyncIterator[pa.RecordBatch]:
        """The rows with offsets from `start` up to `end`, in order, in the store-write schema.

        A store may leave out rows that fail `hint`, and count the batches that it skips in `report.parts_skipped`.
        """

    def close(self) -> None: ...


class RealtimeStore(Protocol):
    """Offsets are in the column `_REALTIME_OFFSET`, and rise from row to row."""

    async def write(self, rows: pa.RecordBatch) -> None:
        """Add rows, in the store-write schema, to the building segment. Views taken after the return include them."""

    async def seal(self, end: int) -> None:
        """Freeze the building rows whose offsets are below `end`."""

    def view(self) -> ReadView: ...

    def release(self, end: int) -> None:
        """The rows below `end` are committed, or given up. Free them once no view holds them."""

    def statistics(self) -> StoreStatistics: ...


StoreFactory = Callable[[RealtimeSchemaLayout], RealtimeStore]
