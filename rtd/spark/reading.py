"""One task of a planned scan, on an executor: the lease's files from storage, and its memory from the daemon."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Self

import anyio
import pyarrow as pa
from anyio.from_thread import start_blocking_portal

from rtd.client.transport import Document
from rtd.format.types import Field, parse_field
from rtd.realtime import open_view
from rtd.spark.daemon import DaemonClient, TableAddress
from rtd.units import MIB

Batches = AsyncIterator[pa.RecordBatch]

_MEMORY_BYTES = 256 * MIB
# This is well within the time after which a daemon that is short of room takes a lease back.
_RENEWAL_INTERVAL_S = 1.5


@dataclass(frozen=True)
class ScanRequest:
    address: TableAddress
    where: str | None = None
    columns: list[str] | None = None
    snapshot: int | None = None
    committed: bool = False
    pushdown: bool = False
    as_of: str | None = None


@dataclass(frozen=True)
class RemotePlan:
    """A scan that the daemon has divided into tasks. Each run of it has a lease, which pins one moment."""

    scan: ScanRequest
    id: str
    tasks: int
    fields: tuple[Field, ...]

    @classmethod
    def of(cls, scan: ScanRequest) -> Self:
        asked = {"where": scan.where, "snapshot": scan.snapshot, "committed": scan.committed, "as_of": scan.as_of}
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


async def _keep_renewing(daemon: DaemonClient, path: str, ttl_s: float) -> None:
    while True:
        await anyio.sleep(min(ttl_s / 3, _RENEWAL_INTERVAL_S))
        await daemon.call("PUT", path)


@asynccontextmanager
async def _open_splits(daemon: DaemonClient, path: str, lease: Document, scan: ScanRequest) -> AsyncIterator[Batches]:
    async def read_memory(partition: str, bucket: int) -> Sequence[pa.RecordBatch]:
        return await daemon.fetch(f"{path}/memory", {"partition": partition, "bucket": bucket})

    async with (
        open_view(scan.address.table, lease, read_memory, memory_bytes=_MEMORY_BYTES) as view,
        view.scan(scan.where, scan.columns) as plan,
    ):
        yield aiter(plan)
