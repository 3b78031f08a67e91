"""A mirrored table and PostgreSQL's own, both as of one LSN, so that they can be compared while writes go on."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial

import anyio
import pyarrow as pa

from rtd.errors import ConflictError, UnavailableError
from rtd.realtime import TableView
from rtd.sources.postgres.context import MirrorContext
from rtd.sources.postgres.snapshot import take_snapshot
from rtd.sources.postgres.table import MirroredTable, Phase

# The table takes no changes while the snapshot is being made.
_SNAPSHOT_WAIT_S = 20.0


@dataclass(frozen=True)
class Moment:
    table: str
    upstream: str
    lsn: int
    view: TableView
    rows: Callable[[], AbstractAsyncContextManager[AsyncIterator[pa.RecordBatch]]]
    """Gives PostgreSQL's rows, under the view's names and types. They must be read to their end."""


@asynccontextmanager
async def moment_of(context: MirrorContext, table: MirroredTable) -> AsyncIterator[Moment]:
    """The table steps aside, so that it cannot pass the snapshot's LSN, and then follows the stream to there."""
    if table.until is not None or not await table.step_aside():
        cause = context.status.stale.get(table.name, "it is catching up, or is being verified already")
        raise ConflictError(f"table {table.name} cannot be verified now: {cause}")
    replica = table.replica
    async with AsyncExitStack() as stack:
        try:
            snapshot = await stack.enter_async_context(take_snapshot(context, _SNAPSHOT_WAIT_S))
            upstream = await stack.enter_async_context(snapshot.holding(table.upstream_name, table.oid))
            await context.watch.fresh()
            await table.review()
            table.rejoin(until=snapshot.lsn)
            while table.replica is replica and table.phase is not Phase.ASIDE:
                if not await context.changed.wait_until(anyio.current_time() + 1):
                    await context.admin.execute("")  # This raises if the mirror has lost its server meanwhile.
            if replica is None or table.replica is not replica:
                raise UnavailableError(f"table {table.name} stopped following as it was being verified")
            view = await stack.enter_async_context(replica.table.view())
        finally:
            if table.replica is replica:
                table.rejoin()
            table.until = None
        if view.schema.by_name.keys() != {column.name for column in upstream.columns}:
            raise UnavailableError(f"{upstream.name} was migrated as it was being verified")
        fields = [view.schema.field(column.name) for column in upstream.columns]
        yield Moment(table.name, str(upstream.root.name), snapshot.lsn, view, partial(snapshot.rows, upstream, fields))
