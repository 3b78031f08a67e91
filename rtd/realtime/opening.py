"""Opening a table without a daemon, or a view that another process holds."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from os import PathLike, fspath
from typing import Any

import pyarrow as pa

from rtd.backend import open_backend
from rtd.budget import Budget
from rtd.errors import NotFoundError
from rtd.filters import Predicate
from rtd.format.buckets import BucketId
from rtd.format.definition import TableDefinition
from rtd.format.snapshot import DurableOffsets
from rtd.lake.bucket_reader import SourceReport
from rtd.lake.catalog import Catalog
from rtd.lake.files import TableFiles
from rtd.lake.storage import Storage
from rtd.lake.time_travel import version_as_of
from rtd.lake.version import Version
from rtd.lake.version_set import VersionSet
from rtd.realtime.layout import RealtimeSchemaLayout
from rtd.realtime.memory import Memory
from rtd.realtime.tickets import Ticket, Tickets
from rtd.realtime.view import TableView
from rtd.rows.merging import merge_engine
from rtd.runtime import Runtime
from rtd.units import GIB


@asynccontextmanager
async def open_table(
    warehouse: str | PathLike[str],
    name: str,
    *,
    create: Mapping[str, Any] | None = None,
    memory_bytes: int = GIB,
    storage_options: Mapping[str, Any] | None = None,
) -> AsyncIterator[VersionSet]:
    """A handle to give to `RealtimeContext` or `plan_scan`. Its members are private.

    `create` defines the table if it may not exist yet, with the keys `columns`, `primary_key`, `partition_by` and
    `options`, as over HTTP. `memory_bytes` bounds caches, scans and compaction, but not uncommitted rows.
    """
    async with open_backend(fspath(warehouse), storage_options) as backend:
        catalog = Catalog(backend, Runtime(), Budget(memory_bytes))
        if create is not None:
            await catalog.create(name, TableDefinition.from_json(dict(create)))
        yield await catalog.open(name)


ReadMemory = Callable[[str, int], Awaitable[Sequence[pa.RecordBatch]]]


@asynccontextmanager
async def open_view(
    name: str, exported: Mapping[str, Any], read_memory: ReadMemory, *, memory_bytes: int = GIB
) -> AsyncIterator[TableView]:
    """The splits that `TableView.export` described, whatever has been committed since. The exporter must keep its view.

    The files come from storage. `read_memory(partition, bucket)` must fetch what `export_memory` gives for the two.
    """
    gone = NotFoundError(
        f"this process does not find table {name} at {exported['location']}: it has been dropped, "
        "or the process does not share the daemon's storage"
    )
    async with open_backend(exported["location"]) as backend:
        try:
            files = await TableFiles.open(name, Storage(backend), Runtime(), Budget(memory_bytes))
        except NotFoundError:
            raise gone from None
        if files.identity != exported["identity"]:
            raise gone
        await files.load_schemas(list(range(exported["schema_id"] + 1)))
        schema = files.schemas[exported["schema_id"]]
        version = Version()
        if exported["snapshot_id"]:
            # This also finds a snapshot that only a tag has kept. It is the exporter's pin that keeps the files.
            async with version_as_of(VersionSet(files), exported["snapshot_id"]) as version:
                if await files.is_gone():  # A new table of the same name has the same snapshot numbers.
                    raise gone
        splits = {BucketId(bytes.fromhex(split["partition"]), split["bucket"]): split for split in exported["splits"]}
        version = replace(version, buckets={bucket: version.bucket(bucket) for bucket in splits})
        memory = _RemoteMemory({bucket for bucket, split in splits.items() if split["has_memory"]}, read_memory)
        ticket = Ticket(Tickets(files.runtime, schema.options.view_ttl_s), release=lambda: None)
        engine = merge_engine(schema)
        layout = RealtimeSchemaLayout(schema)
        offset = exported["offset"]
        with TableView(files, engine, version, ticket, offset, exported["skips_level_0"], memory, layout) as view:
            yield view


@dataclass(frozen=True)
class _RemoteMemory(Memory):
    """Rows that the exporter has already cut to those between its snapshot and its offset."""

    _buckets: Collection[BucketId]
    _read: ReadMemory

    async def buckets(self) -> Collection[BucketId]:
        return self._buckets

    async def read(
        self, bucket: BucketId, committed: DurableOffsets, hint: Predicate | None, report: SourceReport
    ) -> list[pa.RecordBatch]:
        batches = await self._read(bucket.partition.hex(), bucket.bucket) if bucket in self._buckets else ()
        return [batch for batch in batches if batch.num_rows]
