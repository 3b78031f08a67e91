"""The union scan: levels above 0, level 0 and memory as one stream of batches."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from types import TracebackType
from typing import Self

import pyarrow as pa

from rtd.errors import InvalidInputError
from rtd.format.buckets import BucketId
from rtd.format.offsets import PartitionBucket, name_bucket
from rtd.format.schema import TableSchema
from rtd.format.words import flags
from rtd.lake.bucket_reader import BucketReader, live
from rtd.lake.file_reader import FileReader
from rtd.lake.report import ScanReport
from rtd.lake.versions import VersionSet
from rtd.realtime.context import RealtimeContext
from rtd.realtime.pruning import is_settled_by_partition, matching_buckets
from rtd.realtime.read_ahead import Job, read_ahead
from rtd.realtime.view import TableView
from rtd.rows.batches import concat, counted, keep
from rtd.rows.filters import Predicate, parse_filter
from rtd.tasks import map_concurrently
from rtd.units import MIB

Batches = AsyncGenerator[pa.RecordBatch, None]

_BUCKETS_AT_ONCE = 8
_MERGE_BYTES_PER_FILE_MAX = 16 * MIB


@dataclass(frozen=True)
class Split:
    """One bucket's part of a scan. It can be read on its own, and more than once."""

    bucket: PartitionBucket
    id: BucketId = field(repr=False)


async def plan_scan(
    source: RealtimeContext | VersionSet,
    *,
    where: str | None = None,
    columns: Sequence[str] | None = None,
    limit: int | None = None,
    snapshot_id: int | None = None,
    up_to: int | None = None,
    committed: bool = False,
) -> "ScanPlan":
    """Pin one moment of a table, with a context's memory on top if one is given. Close the plan when done.

    `snapshot_id` is Paimon's `scan.snapshot-id`. `up_to` hides rows in memory from that offset on. `committed` reads
    what other engines see: no memory, and no level 0 where they skip it.
    """
    view = await TableView.pin(source, snapshot_id=snapshot_id, up_to=up_to, committed=committed)
    try:
        return await ScanPlan.of(view, where, columns, limit, owns_view=True)
    except BaseException:
        view.ticket.close()
        raise


class ScanPlan:
    """Iterate over it for all rows, or `read` its `splits` one by one. Only append tables have an order, per bucket."""

    def __init__(
        self, view: TableView, predicate: Predicate | None, columns: Sequence[str], limit: int | None, owns_view: bool
    ) -> None:
        schema = view.engine.schema
        every = sorted({*view.version.buckets, *view.views})
        self._buckets = matching_buckets(every, view.version, schema, predicate)
        self.schema = pa.schema([schema.field(name).arrow for name in columns])
        self.snapshot_id = view.version.id or None
        self.offset = view.offset
        self.report = ScanReport(buckets_skipped=len(every) - len(self._buckets))
        self._view, self._columns, self._limit, self._owns_view = view, list(columns), limit, owns_view
        self._predicate = None if predicate and is_settled_by_partition(schema, predicate) else predicate
        self._on_keys = self._predicate and self._predicate.restricted_to(schema.primary_keys)
        wanted = {*columns, *(self._predicate.columns if self._predicate else ())}
        self._fields = [field for field in schema.fields if field.name in wanted]
        self._merge_fields = [f for f in schema.fields if f.name in wanted or f.name in view.engine.columns]
        self._compute = view.table.runtime.compute
        self.share = view.table.budget.scans
        self._open: list[Batches] = []
        self._decoded_bytes = 0

    @classmethod
    async def of(
        cls,
        view: TableView,
        where: str | None,
        columns: Sequence[str] | None,
        limit: int | None,
        owns_view: bool = False,
    ) -> "ScanPlan":
        schema = view.engine.schema
        if limit is not None and limit < 0:
            raise InvalidInputError(f"the limit is {limit}, and cannot be negative")
        names = _column_names(schema, columns)

        def plan() -> "ScanPlan":
            return cls(view, None if where is None else parse_filter(where, schema), names, limit, owns_view)

        return await view.table.runtime.compute(plan, None if where else 256 * len(view.version.buckets))

    @property
    def splits(self) -> list[Split]:
        return [Split(name_bucket(self._view.engine.schema, bucket), bucket) for bucket in self._buckets]

    def read(self, split: Split) -> Batches:
        """One split's rows, with the limit applied to it alone. An open reader outlasts the ticket's lifetime."""
        return self._limited([split.id])

    def __aiter__(self) -> Batches:
        self._open.append(self._limited(self._buckets))
        return self._open[-1]

    async def close(self) -> None:
        try:
            while self._open:
                await self._open.pop().aclose()
        finally:
            if self._owns_view:
                self._view.ticket.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        await self.close()

    async def _limited(self, buckets: Sequence[BucketId]) -> Batches:
        left = self._limit
        with self._view.ticket.in_use():
            async with aclosing(self._batches(buckets)) as batches:
                while left != 0 and (batch := await anext(batches, None)) is not None:
                    if left is not None:
                        batch = batch.slice(0, min(left, batch.num_rows))
                        left -= batch.num_rows
                    if batch.num_rows:
                        yield batch

    async def _batches(self, buckets: Sequence[BucketId]) -> Batches:
        for start in range(0, len(buckets), _BUCKETS_AT_ONCE):
            some = buckets[start : start + _BUCKETS_AT_ONCE]
            jobs: list[Job] = []
            for bucket, (reader, base, overlay) in zip(
                some, await map_concurrently(self._open_bucket, some), strict=True
            ):
                self.report.buckets_read += 1
                if reader.schema.key_names:
                    async with aclosing(self._merged(bucket, reader, overlay)) as merged:
                        async for batch in merged:
                            yield batch
                for file in base:
                    jobs += await self._file_jobs(reader, file)
                if not reader.schema.key_names:
                    jobs += await self._memory_jobs(bucket)
            async with aclosing(read_ahead(jobs, self.share, eager=self._limit is None)) as results:
                async for batch in results:
                    yield batch

    async def _open_bucket(self, bucket: BucketId) -> tuple[BucketReader, list[FileReader], list[FileReader]]:
        reader = await self._view.reader(bucket, self._merge_fields, self.report)
        base, overlay = reader.matching(reader.base, self._predicate), reader.matching(reader.overlay, self._on_keys)
        if self._limit is None:  # Footers are fetched together, since each may be a request to another machine.
            await map_concurrently(FileReader.open, [*overlay, *base] if self._fields else overlay)
        return reader, base, overlay

    async def _merged(self, bucket: BucketId, reader: BucketReader, overlay: list[FileReader]) -> Batches:
        """The rows of every key in level 0 or memory. Only a filter on the key may come before this merge."""
        batches = await self._view.memory(bucket, reader.fields, self._on_keys, self.report.memory)
        if not batches and not overlay:
            return
        size = sum(batch.nbytes for batch in batches)
        for_files = sum(min(8 * file.file.size, _MERGE_BYTES_PER_FILE_MAX) for file in overlay)
        # No scan may take the whole share. The sorted copy of uncommitted rows counts with them, beyond what fits here.
        granted, buffers = min(size + for_files, self.share.limit // 4), self._view.table.budget.buffers
        with await self.share.reserve(granted), buffers.take(max(0, size - granted)):
            runs = []
            if batches:
                rows = await self._compute(lambda: _passing(concat(batches), self._on_keys), size)
                self.report.memory.rows_passed += rows.num_rows
                runs = await self._view.runs(bucket, reader, rows)
                del rows
            # When the newest version wins, a base row matters only if it could pass the filter.
            wins = reader.engine.newest_wins
            base = [file for file in reader.base if file.may_match(self._predicate if wins else self._on_keys)]
            async with aclosing(reader.key_ranges(overlay, runs, self._on_keys, base)) as ranges:
                async for versions in ranges:
                    merged = await reader.absorb(versions, base)
                    yield await self._compute(partial(self._finished_merge, merged), merged.nbytes)

    def _finished_merge(self, merged: pa.RecordBatch) -> pa.RecordBatch:
        return self._finished(live(merged))

    def _finished(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        return _passing(rows, self._predicate).select(self._columns)

    async def _file_jobs(self, reader: BucketReader, file: FileReader) -> list[Job]:
        if not self._fields and not self._predicate:  # A count needs only the manifest and the dead rows.
            return [
                Job(0, partial(self._compute, partial(counted, file.file.rows - reader.dead.count(file.file.name)), 0))
            ]
        opened, is_repeated = await file.open(), file.note_scan()

        async def run(group: int) -> pa.RecordBatch:
            # Rows are worth keeping once they are wanted again, and only if the next scan could find all of them.
            keeps = is_repeated and self._decoded_bytes <= self._view.table.budget.cache.spare_room
            read = partial(file.scan, keeps=keeps)
            return await reader.read_group(file, opened, group, self._fields, self._predicate, self._columns, read)

        groups = reader.matching_groups(file, opened, self._predicate)
        sizes = [file.decoded_size(opened.footer, group, self._fields) for group in groups]
        self._decoded_bytes += sum(sizes)
        return [Job(2 * size, partial(run, group)) for group, size in zip(groups, sizes, strict=True)]

    async def _memory_jobs(self, bucket: BucketId) -> list[Job]:
        report = self.report.memory

        async def run(batch: pa.RecordBatch) -> pa.RecordBatch:
            rows = await self._compute(partial(self._finished, batch), batch.nbytes if self._predicate else 0)
            report.rows_passed += rows.num_rows
            return rows

        batches = await self._view.memory(bucket, self._fields, self._predicate, report)
        return [Job(batch.nbytes if self._predicate else 0, partial(run, batch)) for batch in batches]


def _passing(rows: pa.RecordBatch, predicate: Predicate | None) -> pa.RecordBatch:
    return rows if predicate is None else keep(rows, flags(predicate.mask(rows)))


def _column_names(schema: TableSchema, columns: Sequence[str] | None) -> list[str]:
    if columns is None:
        return list(schema.by_name)
    if isinstance(columns, str) or len(set(columns)) < len(columns):
        raise InvalidInputError(f"columns must be a list of distinct names, unlike {columns!r}")
    return [schema.field(name).name for name in columns]
