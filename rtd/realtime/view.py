"""One moment of a table: its schema, a snapshot, and the memory on top of it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from rtd.errors import ConflictError
from rtd.format.buckets import BucketId
from rtd.format.kinds import SEQUENCE_NUMBER
from rtd.format.types import Field
from rtd.lake.bucket_reader import BucketReader
from rtd.lake.dead_rows import DeadRows
from rtd.lake.files import TableFiles
from rtd.lake.report import ScanReport, SourceReport
from rtd.lake.version import Bucket, Version
from rtd.lake.versions import VersionSet
from rtd.realtime.context import OFFSET_MAX, RealtimeContext, Views
from rtd.realtime.tickets import Ticket, Tickets
from rtd.rows.filters import Predicate
from rtd.rows.merging import MergeEngine, merge_engine


@dataclass(frozen=True)
class TableView:
    table: TableFiles
    context: RealtimeContext | None
    engine: MergeEngine
    version: Version
    views: Views
    up_to: int
    hides_level_0: bool
    ticket: Ticket

    @classmethod
    async def pin(
        cls,
        source: RealtimeContext | VersionSet,
        *,
        snapshot_id: int | None = None,
        up_to: int | None = None,
        committed: bool = False,
        buckets: Iterable[BucketId] | None = None,
        refresh: bool = True,
    ) -> Self:
        """Pin memory first and the snapshot second. A commit in between then covers rows that the views still hold.

        Close the moment's ticket when done. With `buckets`, no others may be read.
        """
        if isinstance(source, RealtimeContext):
            source.check()
            table, context, ticket = source.versions, None if committed else source, source.tickets.issue()
        else:
            table, context, ticket = (
                source,
                None,
                Tickets(source.files.runtime, source.schema.options.view_ttl_s).issue(),
            )
        try:
            views = context.hold_views(ticket, buckets) if context else {}
            adopted = context.durable_offsets if context else None
            if refresh:
                await table.refresh()
            ticket.held.enter_context(table.pinned(table.version.id if snapshot_id is None else snapshot_id))
            version = table.version if snapshot_id is None else await table.version_at(snapshot_id)
            if adopted and adopted is not version.offsets and not version.offsets.covers(adopted):
                raise ConflictError(
                    f"snapshot {version.id} is too old to put under the rows in memory, since later commits have taken "
                    "rows that lay between them; read it with committed=true to travel back in time"
                )
        except BaseException:
            ticket.close()
            raise
        schema = table.schema
        if snapshot_id is not None and version.snapshot and not views and not (adopted and adopted.end):
            schema = table.files.schemas[version.snapshot.schema_id]
        engine = context.engine if context and context.engine.schema is schema else merge_engine(schema)
        options = schema.options
        merges = options.deletion_vectors and options.merge_on_read
        hides = committed and bool(schema.key_names) and options.hides_level_0 and not merges
        return cls(table.files, context, engine, version, views, OFFSET_MAX if up_to is None else up_to, hides, ticket)

    @property
    def offset(self) -> int:
        """With table-wide offsets, where the rows of this moment end."""
        return max(self.version.offsets.end, self.up_to if self.context and self.up_to < OFFSET_MAX else 0)

    def files(self, bucket: BucketId) -> Bucket:
        files = self.version.bucket(bucket)
        return replace(files, files=tuple(file for file in files.files if file.level)) if self.hides_level_0 else files

    async def reader(self, bucket: BucketId, fields: Sequence[Field] | None, report: ScanReport) -> BucketReader:
        files = self.files(bucket)
        return BucketReader(
            self.table, self.engine, bucket, files, await DeadRows.load(self.table, bucket, files), fields, report
        )

    async def stored(self, bucket: BucketId, hint: Predicate | None, report: SourceReport) -> list[pa.RecordBatch]:
        """The bucket's rows that the snapshot lacks, oldest first, as its store has them."""
        if bucket not in self.views:
            return []
        name, view = self.views[bucket]
        batches = view.read(self.version.offsets.of(name), self.up_to, hint, report)
        return [batch async for batch in batches if batch.num_rows]

    def to_query(self, stored: pa.RecordBatch, fields: Sequence[Field]) -> pa.RecordBatch:
        assert self.context
        return self.context.layout.to_query(stored, fields)

    async def memory(
        self, bucket: BucketId, fields: Sequence[Field], hint: Predicate | None, report: SourceReport
    ) -> list[pa.RecordBatch]:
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
