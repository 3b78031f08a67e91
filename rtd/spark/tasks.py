"""One task of a planned scan, on an executor: the lease's files from storage, and its memory from the daemon."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Self

import anyio
import pyarrow as pa
from anyio.from_thread import start_blocking_portal

from rtd.backend import open_backend
from rtd.budget import Budget
from rtd.client.transport import Document
from rtd.errors import NotFoundError
from rtd.format.buckets import BucketId
from rtd.format.offsets import name_bucket
from rtd.format.types import Field, parse_field
from rtd.lake.files import TableFiles
from rtd.lake.report import SourceReport
from rtd.lake.storage import Storage
from rtd.lake.versions import VersionSet
from rtd.realtime.context import RealtimeContext, Views
from rtd.realtime.scan import Batches, ScanPlan, Split
from rtd.realtime.view import TableView
from rtd.rows.filters import Predicate
from rtd.runtime import Runtime
from rtd.spark.daemon import Daemon
from rtd.spark.options import Scan
from rtd.units import MIB

_MEMORY_BYTES = 256 * MIB
# Well within the time after which a daemon that is short of room takes a lease back.
_RENEWAL_INTERVAL_S = 1.5


@dataclass(frozen=True)
class Plan:
    scan: Scan
    id: str
    tasks: int
    fields: tuple[Field, ...]

    @classmethod
    def of(cls, scan: Scan) -> Self:
        asked = {"where": scan.where, "snapshot": scan.snapshot, "committed": scan.committed}
        reply = scan.address.ask(lambda daemon: daemon.call("POST", scan.address.path("/plans"), body=asked))
        return cls(scan, reply["plan"], reply["tasks"], tuple(map(parse_field, reply["columns"])))

    def read(self, run: int, task: int) -> Iterator[pa.RecordBatch]:
        """All tasks of one run see the same moment. The lease is renewed meanwhile, however slow the consumer is."""
        path = f"/v1/plans/{self.id}/leases/{run}"
        with (
            start_blocking_portal() as portal,
            portal.wrap_async_context_manager(self.scan.address.connected()) as daemon,
        ):
            lease = portal.call(daemon.call, "PUT", path, {"task": task})
            if not lease["splits"]:
                return
            renewing = portal.start_task_soon(_keep_renewing, daemon, path, lease["ttl_s"])
            try:
                with portal.wrap_async_context_manager(_open_splits(daemon, path, lease, self.scan)) as batches:
                    while (batch := portal.call(_next, batches)) is not None:
                        if renewing.done():
                            renewing.result()
                        yield batch
            finally:
                renewing.cancel()


async def _next(batches: Batches) -> pa.RecordBatch | None:
    return await anext(batches, None)


async def _keep_renewing(daemon: Daemon, path: str, ttl_s: float) -> None:
    while True:
        await anyio.sleep(min(ttl_s / 3, _RENEWAL_INTERVAL_S))
        await daemon.call("PUT", path)


@asynccontextmanager
async def _open_splits(daemon: Daemon, path: str, lease: Document, scan: Scan) -> AsyncIterator[Batches]:
    async with open_backend(lease["location"]) as backend:
        table = await _table_at(Storage(backend), lease, scan.address.table)
        splits, views = [], Views()
        for split in lease["splits"]:
            bucket = BucketId(bytes.fromhex(split["partition"]), split["bucket"])
            splits.append(Split(name_bucket(table.schema, bucket), bucket))
            if split["has_memory"]:
                views[bucket] = splits[-1].bucket, _DaemonMemory(daemon, path, bucket)
        pinned = await TableView.pin(RealtimeContext(table), refresh=False)
        view = replace(pinned, views=views, hides_level_0=lease["skips_level_0"])
        async with (
            await ScanPlan.of(view, scan.where, scan.columns, None, owns_view=True) as plan,
            aclosing(_in_turn(view, plan, splits)) as batches,
        ):
            yield batches


async def _in_turn(view: TableView, plan: ScanPlan, splits: list[Split]) -> Batches:
    with view.ticket.in_use():
        for split in splits:
            async with aclosing(plan.read(split)) as batches:
                async for batch in batches:
                    yield batch


async def _table_at(storage: Storage, lease: Document, name: str) -> VersionSet:
    """The table as the lease has it, whatever has been committed since."""
    gone = NotFoundError(
        f"this executor does not find table {name} at {storage.url}: it has been dropped, "
        "or the executor does not share the daemon's storage"
    )
    try:
        files = await TableFiles.open(name, storage, Runtime(), Budget(_MEMORY_BYTES))
    except NotFoundError:
        raise gone from None
    if files.identity != lease["identity"]:
        raise gone
    await files.load_schemas(list(range(lease["schema_id"] + 1)))
    table = VersionSet(files)
    if lease["snapshot_id"]:
        table._version = await table.version_at(lease["snapshot_id"])
        if await files.is_gone():  # A successor has the same snapshot numbers.
            raise gone
    return table


@dataclass(frozen=True)
class _DaemonMemory:
    """A `ReadView` whose rows the daemon has already cut to those between the lease's snapshot and its offset."""

    daemon: Daemon
    lease_path: str
    bucket: BucketId

    async def read(
        self, start: int, end: int, hint: Predicate | None, report: SourceReport
    ) -> AsyncIterator[pa.RecordBatch]:
        query: Document = {"partition": self.bucket.partition.hex(), "bucket": self.bucket.bucket}
        for batch in await self.daemon.fetch(f"{self.lease_path}/memory", query):
            yield batch

    def close(self) -> None:
        pass
