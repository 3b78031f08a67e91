"""The union scan: levels above 0, level 0 and memory as one stream of batches.

This module plans it. It leaves out the buckets that the filter cannot match, going by their partition and by the hash
of the keys that the filter names. `bucket_scan` reads the others.
"""

import itertools
import math
from collections.abc import AsyncGenerator, Collection, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from types import TracebackType
from typing import TYPE_CHECKING, Self

import pyarrow as pa

from rtd.errors import InvalidInputError
from rtd.filters import Predicate, parse_filter
from rtd.format.buckets import BucketId, bucket_numbers, partition_values
from rtd.format.schema import TableSchema
from rtd.format.snapshot import PartitionBucket, name_bucket
from rtd.format.stats import Bounds
from rtd.format.types import FLOATS, from_stored
from rtd.lake.bucket_reader import ScanReport
from rtd.lake.version import Version
from rtd.realtime.bucket_scan import BucketScan, ScanState
from rtd.realtime.read_ahead import Job, read_ahead

if TYPE_CHECKING:
    from rtd.realtime.view import TableView

Batches = AsyncGenerator[pa.RecordBatch, None]

_HASHED_KEYS_MAX = 10_000


@dataclass(frozen=True)
class Split:
    """One bucket's part of a scan. It can be read on its own, and more than once."""

    bucket: PartitionBucket
    id: BucketId = field(repr=False)


class ScanPlan:
    """A scan of one view. Iterate over it for all rows, or `read` its `splits` one by one, and then close it.

    Only the rows of an append table come in an order, which is that of their writes within each bucket. Several tasks
    on the event loop may read splits at once. Each reader has its own jobs, and all of them add to `report`.
    """

    def __init__(
        self,
        view: "TableView",
        in_memory: Collection[BucketId],
        predicate: Predicate | None,
        columns: Sequence[str],
        limit: int | None,
    ) -> None:
        schema = view.schema
        every = sorted({*view.version.buckets, *in_memory})
        self._buckets = matching_buckets(every, view.version, schema, predicate)
        self.schema = pa.schema([schema.field(name).arrow for name in columns])
        self.snapshot_id = view.version.id or None
        self.offset = view.offset
        self.report = ScanReport(buckets_skipped=len(every) - len(self._buckets))
        self.share = view.table.budget.scans
        """Where the reads reserve their memory. A caller may set another share before it begins to read."""
        self._view = view
        self._limit = limit
        self._is_closed = False
        if predicate and predicate.columns and predicate.columns <= set(schema.partition_keys):
            predicate = None  # Every row of the buckets that are left passes it.
        self._scan = ScanState(view, predicate, columns, self.report, eager=limit is None)
        self._open: list[Batches] = []

    @classmethod
    async def of(
        cls, view: "TableView", where: str | Predicate | None, columns: Sequence[str] | None, limit: int | None
    ) -> "ScanPlan":
        """The plan holds the view's rows until it is closed, even if the view is closed first."""
        schema = view.schema
        if limit is not None and limit < 0:
            raise InvalidInputError(f"the limit is {limit}, and cannot be negative")
        names = _column_names(schema, columns)

        def plan() -> "ScanPlan":
            return cls(view, in_memory, parse_filter(where, schema) if isinstance(where, str) else where, names, limit)

        with view.ticket:
            in_memory = await view.buckets_in_memory()
            size = 256 * (len(view.version.buckets) + len(in_memory))
            planned = await view.table.runtime.compute(plan, None if where else size)
            view.ticket.hold()
        return planned

    @property
    def rows_planned(self) -> int:
        """How many rows the row groups have that the readers have so far set out to read."""
        return self._scan.rows_planned

    @property
    def splits(self) -> list[Split]:
        return [Split(name_bucket(self._view.schema, bucket), bucket) for bucket in self._buckets]

    def skip_by(self, hint: Predicate) -> None:
        """Before reading: let the scan also leave out files and row groups in which no row can pass this filter."""
        scan = self._scan
        scan.pruning = scan.pruning & hint if scan.pruning else hint

    def expect_repeats(self) -> None:
        """Before reading: have even a first scan leave its columns in the cache, if there is room for all of them."""
        self._scan.expects_repeats = True

    def read(self, split: Split) -> Batches:
        """One split's rows, with the limit applied to it alone. An open reader outlasts the ticket's lifetime."""
        return self._read([split.id])

    def __aiter__(self) -> Batches:
        self._open.append(self._read(self._buckets))
        return self._open[-1]

    async def close(self) -> None:
        try:
            while self._open:
                await self._open.pop().aclose()
        finally:
            if not self._is_closed:
                self._is_closed = True
                self._view.ticket.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        await self.close()

    async def _read(self, buckets: Sequence[BucketId]) -> Batches:
        left = self._limit
        table = self._view.table
        with self._view.ticket:
            scans = [BucketScan(self._scan, bucket, self.share) for bucket in buckets]
            jobs = [Job(0, scan.open) for scan in scans]
            batches = read_ahead(jobs, self.share, table.budget.results, table.storage.stall, eager=left is None)
            try:
                async with aclosing(batches):
                    while left != 0 and (batch := await anext(batches, None)) is not None:
                        if left is not None:
                            batch = batch.slice(0, min(left, batch.num_rows))
                            left -= batch.num_rows
                        yield batch
            finally:
                for scan in scans:
                    scan.release()


def _column_names(schema: TableSchema, columns: Sequence[str] | None) -> list[str]:
    if columns is None:
        return list(schema.by_name)
    if isinstance(columns, str) or len(set(columns)) < len(columns):
        raise InvalidInputError(f"columns must be a list of distinct names, unlike {columns!r}")
    return [schema.field(name).name for name in columns]


def matching_buckets(
    buckets: Iterable[BucketId], version: Version, schema: TableSchema, predicate: Predicate | None
) -> list[BucketId]:
    """Those buckets that may hold a row which passes. For a predicate on partitions alone, all of their rows do."""
    if predicate is None:
        return list(buckets)
    numbers = _bucket_numbers(schema, predicate)
    count = schema.options.buckets
    # A partition that was written before a rescale has its keys in other buckets.
    buckets = [
        bucket
        for bucket in buckets
        if numbers is None or bucket.bucket in numbers or version.bucket(bucket).total_buckets not in (count, None)
    ]
    partitions = {bucket.partition for bucket in buckets}
    matching = {partition for partition in partitions if _may_match(schema, partition, predicate)}
    return [bucket for bucket in buckets if bucket.partition in matching]


def _may_match(schema: TableSchema, partition: bytes, predicate: Predicate) -> bool:
    values = partition_values(schema, partition)
    if values and predicate.columns and predicate.columns <= values.keys():
        row = pa.record_batch({name: from_stored([value], schema.field(name).type) for name, value in values.items()})
        return bool(predicate.mask(row)[0].as_py())
    return predicate.may_match({name: Bounds(value, value, int(value is None), 1) for name, value in values.items()})


def _bucket_numbers(schema: TableSchema, predicate: Predicate) -> set[int] | None:
    """The buckets that the filter's keys hash to, or `None` if it does not confine each bucket key to a few values."""
    options = schema.options
    fields = schema.bucket_fields
    if options.buckets < 2 or options.bucket_function != "default":
        return None
    choices = []
    for column in fields:
        values = None if column.type.is_nested or column.type.root in FLOATS else predicate.candidates(column.name)
        if values is None:
            return None
        choices.append(values)
    if math.prod(map(len, choices)) > _HASHED_KEYS_MAX:
        return None
    keys = list(itertools.product(*choices))
    columns = [from_stored([key[at] for key in keys], field.type) for at, field in enumerate(fields)]
    return set(bucket_numbers(columns, [field.type for field in fields], options.buckets).tolist()) if keys else set()
