"""One moment of a table: its schema, a snapshot, and the memory on top of it."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from rtd.errors import ConflictError, InvalidInputError, UnsupportedError
from rtd.filters import Predicate
from rtd.format.buckets import BucketId
from rtd.format.kinds import SEQUENCE_NUMBER
from rtd.format.schema import TableSchema
from rtd.format.support import read_obstacle
from rtd.format.types import Field
from rtd.lake.bucket_reader import BucketReader, ScanReport, SourceReport, sides
from rtd.lake.dead_rows import DeadRows
from rtd.lake.files import TableFiles
from rtd.lake.time_travel import others_skip_level_0, schema_at, version_as_of
from rtd.lake.version import Bucket, Version
from rtd.lake.version_set import VersionSet
from rtd.realtime.context import OFFSET_MAX, RealtimeContext
from rtd.realtime.layout import RealtimeSchemaLayout
from rtd.realtime.lookup import lookup, row_at_once
from rtd.realtime.memory import Memory, PinnedMemory
from rtd.realtime.scan import ScanPlan, Split
from rtd.realtime.tickets import Ticket, Tickets
from rtd.rows.merging import MergeEngine, merge_engine


async def plan_scan(
    source: RealtimeContext | VersionSet,
    *,
    where: str | None = None,
    columns: Sequence[str] | None = None,
    limit: int | None = None,
    snapshot_id: int | None = None,
    up_to: int | None = None,
    committed: bool = False,
    as_of: int | str | None = None,
) -> ScanPlan:
    """Pin one moment of a table, with a context's memory on top if one is given. Close the plan when done.

    `snapshot_id` is Paimon's `scan.snapshot-id`. `up_to` hides rows in memory from that offset on. `committed` reads
    what other engines see: no memory, and no level 0 where they skip it. `as_of` reads a snapshot id, a tag or a time
    from files alone, with level 0 and the columns of that time.
    """
    if as_of is not None and up_to is not None:
        raise InvalidInputError("give as_of or up_to, but not both: as_of reads no rows from memory")
    with await TableView.pin(source, snapshot_id=snapshot_id, up_to=up_to, committed=committed, as_of=as_of) as view:
        return await ScanPlan.of(view, where, columns, limit)


@dataclass(slots=True)
class TableView:
    """A moment that never changes. Use it in a `with` block, whose end frees what no open plan still needs.

    It holds no task, so another task may end the block. Its fields are for the scans and lookups that read it.
    """

    table: TableFiles
    engine: MergeEngine
    version: Version
    ticket: Ticket
    offset: int
    """With table-wide offsets, where the rows of this moment end."""
    hides_level_0: bool = False
    """Whether the view shows what other engines see, in a table whose level 0 they skip."""
    uncommitted: Memory | None = None
    layout: RealtimeSchemaLayout | None = None
    """The layout of the uncommitted rows, whose schema may be older than the view's."""

    @classmethod
    async def pin(
        cls,
        source: RealtimeContext | VersionSet,
        *,
        snapshot_id: int | None = None,
        up_to: int | None = None,
        committed: bool = False,
        as_of: int | str | None = None,
        refresh: bool = True,
    ) -> Self:
        """Pin a moment, with the arguments of `plan_scan`. Only `refresh`, `snapshot_id` and `as_of` take I/O."""
        if isinstance(source, RealtimeContext):
            source.check()
            versions = source.versions
            tickets = source.tickets
            context = None if committed else source
        else:
            versions = source
            tickets = Tickets(source.files.runtime, source.schema.options.view_ttl_s)
            context = None
        if as_of is not None:
            if snapshot_id is not None or committed:
                other = "committed" if committed else "snapshot"
                raise InvalidInputError(f"give as_of or {other}, but not both: each chooses the rows to be read")
            if refresh:
                await versions.refresh()
            return await cls._pin_as_of(versions, tickets, as_of)
        if up_to is None or context is None:
            up_to = OFFSET_MAX
        # Memory comes first and the snapshot second. A commit in between then covers rows that memory still holds.
        memory = PinnedMemory(context, up_to) if context else None
        adopted = context.durable_offsets if context else None
        has_rows = context is not None and bool(context.buckets or context.intake.blocks or context.durable_offsets.end)
        pinned_id = None

        def release() -> None:
            if memory:
                memory.close()
            if pinned_id is not None:
                versions.unpin(pinned_id)

        try:
            if refresh:
                await versions.refresh()
            if context:
                context.check_key()
            pinned_id = versions.version.id if snapshot_id is None else snapshot_id
            versions.pin(pinned_id)
            version = versions.version if snapshot_id is None else await versions.version_at(snapshot_id)
            if adopted and adopted is not version.offsets and not version.offsets.covers(adopted):
                raise ConflictError(
                    f"snapshot {version.id} is too old to put under the rows in memory, since later commits have taken "
                    "rows that lay between them; read it with committed=true to travel back in time"
                )
            is_earlier = version is not versions.version
            if has_rows and is_earlier and _has_other_buckets(version, versions.schema):
                raise ConflictError(
                    f"snapshot {version.id} is too old to put under the rows in memory, since the number of buckets "
                    "has changed; read it with as_of to travel back in time"
                )
        except BaseException:
            release()
            raise
        schema = versions.schema
        if snapshot_id is not None and version.snapshot and not has_rows:  # Time travel shows the columns of the time.
            schema = versions.files.schemas[version.snapshot.schema_id]
        engine = context.engine if context and context.schema is schema else merge_engine(schema)
        offset = max(version.offsets.end, up_to if up_to < OFFSET_MAX else 0)
        hides_level_0 = committed and others_skip_level_0(schema)
        layout = context.layout if context else None
        ticket = Ticket(tickets, release)
        return cls(versions.files, engine, version, ticket, offset, hides_level_0, memory, layout)

    @classmethod
    async def _pin_as_of(cls, versions: VersionSet, tickets: Tickets, as_of: int | str) -> Self:
        async with version_as_of(versions, as_of) as version:
            schema = schema_at(versions, version)
            if obstacle := read_obstacle(schema):
                raise UnsupportedError(f"rtd cannot read table {versions.name} at snapshot {version.id}: {obstacle}")
            engine = merge_engine(schema)
            versions.pin(version.id)  # The ticket's own pin outlasts this block.
            ticket = Ticket(tickets, lambda: versions.unpin(version.id))
            return cls(versions.files, engine, version, ticket, version.offsets.end)

    def __enter__(self) -> Self:
        self.ticket.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.ticket.close()
        self.ticket.__exit__()

    @property
    def schema(self) -> TableSchema:
        return self.engine.schema

    @asynccontextmanager
    async def scan(
        self, where: str | Predicate | None = None, columns: Sequence[str] | None = None, limit: int | None = None
    ) -> AsyncIterator[ScanPlan]:
        async with await ScanPlan.of(self, where, columns, limit) as plan:
            yield plan

    async def count(self, where: str | None = None) -> int:
        async with self.scan(where, ()) as batches:
            return sum([batch.num_rows async for batch in batches])

    def estimate_rows(self) -> int:
        """Roughly how many rows there are, from metadata alone. Each version of a key that is not merged yet counts."""
        committed = self.version.snapshot.total_rows if self.version.snapshot else None
        if committed is None:
            committed = sum(file.rows for bucket in self.version.buckets.values() for file in bucket.files)
        return committed + (self.uncommitted.estimate_rows() if self.uncommitted else 0)

    def lookup(self, keys: pa.Table | pa.RecordBatch) -> AsyncGenerator[pa.RecordBatch, None]:
        """The rows that have these primary keys, each once, in no particular order. Close the generator when done."""
        return lookup(self, keys)

    def row_at_once(self, key: Mapping[str, object]) -> Awaitable[pa.RecordBatch | None]:
        """The row of one key, or an empty batch. It is `None` if that takes a cast or I/O, and so needs `lookup`."""
        return row_at_once(self, key)

    async def export(self, splits: Sequence[Split]) -> dict[str, Any]:
        """What another process needs to read these splits with `open_view`, as JSON's types."""
        in_memory = await self.buckets_in_memory()
        return {
            "location": self.table.storage.url,
            "identity": self.table.identity,
            "schema_id": self.schema.id,
            "snapshot_id": self.version.id or None,
            "offset": self.offset,
            "skips_level_0": self.hides_level_0,
            "splits": [
                {"partition": split.id.partition.hex(), "bucket": split.id.bucket, "has_memory": split.id in in_memory}
                for split in splits
            ],
        }

    async def export_memory(self, partition: str, bucket: int) -> pa.Table | None:
        """The uncommitted rows of an exported split, oldest first and unmerged, or `None` if it has no memory."""
        split = BucketId(bytes.fromhex(partition), bucket)
        if self.layout is None or split not in await self.buckets_in_memory():
            return None
        batches = [self.layout.to_commit(batch) for batch in await self.stored(split, None, SourceReport())]
        return pa.Table.from_batches(batches, self.layout.commit)

    # The rest is for scans and lookups.

    async def buckets_in_memory(self) -> Collection[BucketId]:
        return await self.uncommitted.buckets() if self.uncommitted else ()

    def files(self, bucket: BucketId) -> Bucket:
        """The files of a bucket that this view shows."""
        files = self.version.bucket(bucket)
        return replace(files, files=tuple(file for file in files.files if file.level)) if self.hides_level_0 else files

    async def reader(
        self, bucket: BucketId, fields: Sequence[Field] | None, report: ScanReport, on_keys: Predicate | None = None
    ) -> BucketReader:
        """A reader of one bucket. If no file may match the filter `on_keys`, its deletion vectors are not loaded."""
        files = self.files(bucket)
        if any(file.may_match(on_keys) for file in sides(self.table, self.schema, bucket, files).files):
            dead = await DeadRows.load(self.table, bucket, files)
        else:
            dead = DeadRows(self.table, bucket, files, {})
        return BucketReader(self.table, self.engine, bucket, files, dead, fields, report)

    async def stored(self, bucket: BucketId, hint: Predicate | None, report: SourceReport) -> list[pa.RecordBatch]:
        """The bucket's rows that the snapshot lacks, oldest first, in the store-write schema."""
        return await self.uncommitted.read(bucket, self.version.offsets, hint, report) if self.uncommitted else []

    def to_query(self, stored: pa.RecordBatch, fields: Sequence[Field]) -> pa.RecordBatch:
        assert self.layout
        return self.layout.to_query(stored, fields)

    async def memory(
        self, bucket: BucketId, fields: Sequence[Field], hint: Predicate | None, report: SourceReport
    ) -> list[pa.RecordBatch]:
        """As `stored`, but with just these fields, and counted in the report."""
        stored = await self.stored(bucket, hint, report)
        report.parts_read += len(stored)
        report.rows_read += sum(batch.num_rows for batch in stored)
        return [self.to_query(batch, fields) for batch in stored]

    async def runs(self, bucket: BucketId, reader: BucketReader, rows: pa.RecordBatch) -> list[pa.RecordBatch]:
        """Rows from memory as sorted runs that are newer than every file."""
        if not rows.num_rows:
            return []
        # The snapshot may hold another writer's rows, or tombstones whose numbers have since been used again.
        behind = self.version.bucket(bucket).next_sequence - rows.column(SEQUENCE_NUMBER)[0].as_py()
        if behind > 0:
            rows = rows.set_column(0, rows.schema.field(0), pc.add(rows.column(SEQUENCE_NUMBER), behind))
        return await reader.runs_of(rows)


def _has_other_buckets(earlier: Version, schema: TableSchema) -> bool:
    return bool(schema.key_names) and not earlier.bucket_counts <= {schema.options.buckets, None}
