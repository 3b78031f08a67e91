"""Copying tables behind their old rows, while the other tables go on following."""

import logging
import shlex
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import anyio
import pyarrow as pa
from msgspec.structs import replace

from rtd.engine import Reload, Standing, Table
from rtd.errors import InvalidInputError, RtdError
from rtd.format.definition import TableDefinition
from rtd.format.options import CREATING_MIRROR
from rtd.format.types import Field
from rtd.sources.postgres.catalog import Look
from rtd.sources.postgres.columns import bound
from rtd.sources.postgres.context import MirrorContext
from rtd.sources.postgres.definition import Definition
from rtd.sources.postgres.following import CatchUp
from rtd.sources.postgres.loading import find
from rtd.sources.postgres.position import ChangeId, Position
from rtd.sources.postgres.replica import Replica
from rtd.sources.postgres.snapshot import MigratedMeanwhileError, Snapshot, take_snapshot
from rtd.sources.postgres.stalls import unless_stalled
from rtd.sources.postgres.table import MirroredTable, Phase
from rtd.sources.postgres.upstream import UpstreamTable
from rtd.sources.postgres.values import UnfitValueError

log = logging.getLogger(__name__)

# No table is begun on a snapshot that is older than this, since those before it wait to follow the stream.
_SNAPSHOT_S = 3.0


@dataclass
class Copier:
    """Makes copies on one snapshot after another. One task calls it."""

    context: MirrorContext
    horizon: Callable[[], int]
    """Gives the LSN that a new copy should reach before it joins the mirror's stream."""
    stall_s_max: float
    """A copy whose storage fails for this long is given up, since it holds a lock in PostgreSQL, and others wait."""

    async def copy(self, tables: Sequence[MirroredTable]) -> None:
        """Copy at least the first of these tables. An error is the trouble of the table whose turn it is."""
        for table in tables:
            table.begin_copy()
            table.progress = "waiting for PostgreSQL's open transactions to end"
        began = anyio.current_time()
        try:
            # The statistics lag. Read before the snapshot, they can count an edit that the copy has, but not miss one.
            before = (await self.context.watch.fresh()).look
            async with take_snapshot(self.context) as snapshot:
                await self.context.watch.fresh()  # A new copy must never be compared with a look that is older.
                deadline = anyio.current_time() + _SNAPSHOT_S
                for table in tables:
                    table.progress = None
                for table in tables:
                    began = anyio.current_time()
                    if began < deadline or table is tables[0]:
                        table.end_copy(await self._copy_table(table, snapshot, before), anyio.current_time() - began)
                    else:
                        table.end_copy(None)
                await self._catch_up([table for table in tables if table.phase is Phase.ASIDE], snapshot)
        except Exception as caught:
            error = self._as_failure(caught)
            unfinished = [table for table in tables if table.phase is Phase.COPYING]
            if not unfinished:
                log.warning("source %s: new copies could not catch up: %s", self.context.source, error)
            for table in unfinished:
                table.end_copy(error if table is unfinished[0] else None, anyio.current_time() - began)
        finally:
            for table in tables:
                table.leave_copier()

    def _as_failure(self, error: Exception) -> RtdError:
        if isinstance(error, RtdError):
            return error
        log.error("source %s has met an unexpected error in a copy", self.context.source, exc_info=error)
        return RtdError(f"an unexpected {error!r}")

    async def _copy_table(self, table: MirroredTable, snapshot: Snapshot, before: Look) -> Replica:
        context = self.context
        async with snapshot.holding(table.upstream_name, table.oid) as upstream:
            upstream.check()
            if not context.publications.carry(upstream):
                raise MigratedMeanwhileError(f"{upstream.name} was not yet published as its copy began")
            target, fields = await self._prepare(table, upstream)
            with unless_stalled(target, self.stall_s_max):
                async with target.jobs.reloading(fields, upstream.key_names) as reload:
                    definition = bound(Definition.of(upstream, before.edits), reload.schema, upstream)
                    estimate = sum(before.rows.get(part.oid, 0) for part in upstream.parts if part.file)
                    await self._copy_rows(table, snapshot, upstream, fields, reload.add, estimate)
                    position = await self._finish(reload, definition, snapshot.lsn)
        return Replica(context, target, position, snapshot.lsn, snapshot.lsn)

    async def _finish(self, reload: Reload, definition: Definition, lsn: int) -> Position:
        context = self.context
        position = Position(
            slot=context.slot.name,
            offset=0,
            copy=context.engine.runtime.uuid(),
            definition=definition.to_text(),
            last=ChangeId.before(lsn),
            server_start_us=context.server.start_us,
        )

        def position_at(standing: Standing) -> dict[str, str]:
            nonlocal position
            position = replace(position, offset=standing.offset, outside_snapshot=standing.outside_snapshot)
            return {context.source: position.to_text()}

        await reload.finish(position_at)
        return position

    async def _prepare(self, table: MirroredTable, upstream: UpstreamTable) -> tuple[Table, list[Field]]:
        """The rtd table, which is created if need be, and the columns of its new copy."""
        context = self.context
        stored = await find(context.engine, context.source, table.name)
        if stored:
            await stored.check(str(table.upstream_name), context.source, may_differ=table.is_recopy_asked)
            return stored.table, upstream.fields(stored.chosen_types(upstream))
        fields = upstream.fields({})
        # Without this mark, its types would be taken for a user's choice if this copy failed.
        definition = TableDefinition(tuple(fields), upstream.key_names, options={CREATING_MIRROR: context.source})
        await context.engine.create_table(table.name, definition)
        return await context.engine.table(table.name), fields

    async def _copy_rows(
        self,
        table: MirroredTable,
        snapshot: Snapshot,
        upstream: UpstreamTable,
        fields: Sequence[Field],
        add: Callable[[pa.RecordBatch], Awaitable[None]],
        estimate: int,
    ) -> None:
        copied = 0
        table.progress = "0 rows"
        try:
            async with snapshot.rows(upstream, fields) as batches:
                async for batch in batches:
                    await add(batch)
                    copied += batch.num_rows
                    self.context.status.rows += batch.num_rows
                    table.progress = f"{copied:,}" + f" of about {estimate:,}" * (estimate > copied) + " rows"
                    self.context.changed.notify()
        except UnfitValueError as error:
            setting = shlex.quote(f"{table.upstream_name}.{error.column}=STRING")
            raise InvalidInputError(
                f"{error}; correct the value, or keep the column as text: "
                f"`rtd mirror --name {self.context.source} --type {setting}`"
            ) from None

    async def _catch_up(self, tables: Sequence[MirroredTable], snapshot: Snapshot) -> None:
        if tables and (goal := self.horizon()) > snapshot.lsn:
            await snapshot.connection.execute("COMMIT")
            reader = CatchUp(self.context, snapshot.slot, tables, goal)
            for table in tables:
                table.expect(reader)
            await reader.run(snapshot.connection)
            if self.context.settings.confirm == "committed":  # The mirror's slot has discarded these changes already.
                for target in [table.replica.table for table in tables if table.replica]:
                    with unless_stalled(target, self.stall_s_max):
                        await target.commit()
