"""A running mirror, whose tasks each have one job and wait for nothing but their own."""

from collections.abc import Sequence
from functools import partial

import anyio
from psycopg import errors

from rtd.errors import InvalidInputError, UnavailableError
from rtd.lake.catalog import full_name
from rtd.sources.postgres import reporting
from rtd.sources.postgres.catalog import Catalog, Interest
from rtd.sources.postgres.checkpoints import Checkpointer
from rtd.sources.postgres.connection import Connection, translate
from rtd.sources.postgres.context import MirrorContext
from rtd.sources.postgres.copying import Copier
from rtd.sources.postgres.following import Follower
from rtd.sources.postgres.pgoutput import Round
from rtd.sources.postgres.position import Checkpoint, Entry
from rtd.sources.postgres.settings import TableName
from rtd.sources.postgres.slot import format_lsn
from rtd.sources.postgres.table import MirroredTable, Phase
from rtd.sources.source import SourceState
from rtd.tasks import map_concurrently, task_group

# Tables with more rows have a copier of their own, so that a small table never waits for a large one.
_LARGE_ROWS = 200_000
_IDLE_S = 1.0
# Tables that become ready together join the stream together, since it starts again each time.
_STREAM_S_MIN = 0.1
_REPORT_S = 0.02


class Mirror:
    """The tables of one source, for as long as its connections to PostgreSQL last.

    Only `_take_in` adds to `tables`, and only `_load_tables` takes one out. They keep `names` in step.
    """

    def __init__(self, context: MirrorContext, checkpoint: Checkpoint, names: dict[str, None]) -> None:
        self.context = context
        self.tables: list[MirroredTable] = []
        self.checkpointer = Checkpointer(context, self.tables)
        self._settings = context.settings
        self._watch = context.watch
        self._catalog: Catalog | None = None
        self._passed_by: list[str] = []
        self._names = names
        self._is_started = False
        oids = dict(checkpoint.oids)
        found = [TableName(*name.split(".")) for name in names if name not in self._settings.targets.values()]
        for upstream in dict.fromkeys([*self._settings.targets, *oids, *found]):
            if upstream in self._settings.targets or self._settings.takes_in(upstream):
                self._add(upstream, oids.get(upstream), checkpoint.tables)

    def interest(self) -> Interest:
        names = [table.upstream_name for table in self.tables]
        oids = [table.oid for table in self.tables if table.oid]
        return Interest(self.context.publications.names, names, oids, self._settings.schemas)

    def _add(self, upstream: TableName, oid: int | None, entries: dict[str, Entry]) -> None:
        name = self._settings.targets.get(upstream) or full_name(str(upstream))
        if upstream in self._settings.targets or name not in self._settings.targets.values():
            self.tables.append(MirroredTable(self.context, name, upstream, oid, entries.get(name)))
            self._names[name] = None

    def _take_in(self) -> Catalog:
        """Show the tables the latest catalog, and add those that are new in the mirrored schemas."""
        catalog = self._watch.latest.look.catalog
        if catalog is self._catalog:
            return catalog
        if self._catalog and catalog.money_settings != self._catalog.money_settings:
            raise UnavailableError("lc_monetary has been changed, which takes new connections")
        self._catalog = catalog
        known = {table.upstream_name for table in self.tables}
        self._passed_by = []
        for upstream, reason in self.context.selection.discover(catalog):
            if upstream not in known and reason:
                self._passed_by.append(f"{upstream} is not mirrored: {reason}")
            elif upstream not in known:
                self._add(upstream, None, {})
        for table in self.tables:
            table.see(catalog)
        self.context.changed.notify()
        return catalog

    def take_on_trust(self) -> None:
        """Vouch for the tables that an earlier rtd has published. Call this before anything else is."""
        self._take_in()
        for table in self.tables:
            if table.upstream and self.context.publications.carry(table.upstream):
                table.take_on_trust()

    async def publish(self) -> bool:
        """Give the publications the tables. Returns whether anything was changed."""
        catalog = self._take_in()
        upstreams = [table.upstream for table in self.tables if table.upstream]
        return await self.context.publications.mend(self.context.admin, catalog, upstreams)

    async def run(self, *, needs_slot: bool) -> None:
        async with task_group() as tasks:
            tasks.start_soon(self._watch.run)
            tasks.start_soon(self._keep_publishing)
            tasks.start_soon(self._keep_reporting)
            if needs_slot:
                await self._make_slot()
            for job in (self._load_tables, self._review_tables, self.checkpointer.run, self._follow):
                tasks.start_soon(job)
            for takes_large in (False, True):
                tasks.start_soon(partial(self._copy_tables, takes_large=takes_large))

    async def _make_slot(self) -> None:
        """The checkpoint comes first. It vouches for no table, so none can take the new slot for the old one."""
        await self.checkpointer.store()
        self.report()
        self.context.status.state = SourceState.COPYING
        self.context.status.progress = "waiting for PostgreSQL's open transactions to end"
        await self.context.slot.drop()
        async with self.context.replication() as connection:
            await self.context.slot.create(connection)

    async def _keep_publishing(self) -> None:
        while True:
            if await self.publish():
                await self._watch.fresh()
            else:
                await self._watch.after(self._watch.begun)

    async def _load_tables(self) -> None:
        while True:
            self._take_in()
            due = [table for table in self.tables if table.phase is Phase.UNREAD and table.is_due]
            await map_concurrently(MirroredTable.load, due)
            self._is_started = True
            if self.tables and all(table.is_foreign for table in self.tables):
                raise UnavailableError("another daemon has taken its tables over")
            if not due:
                await self.context.changed.wait_until(anyio.current_time() + _IDLE_S)
                await self._forget_dropped()

    async def _forget_dropped(self) -> None:
        """Forget the tables of the mirrored schemas that are gone both there and here."""
        gone = [table for table in self.tables if table.phase is Phase.WAITING and not table.upstream]
        for table in gone:
            if table.upstream_name not in self._settings.targets and await table.is_dropped() and not table.upstream:
                self.tables.remove(table)
                del self._names[table.name]
                self.context.changed.notify()

    async def _review_tables(self) -> None:
        sighting = self._watch.latest
        status = self.context.status
        while True:
            self._take_in()
            for table in [table for table in self.tables if table.needs_review(sighting)]:
                await table.review()
            self.report()
            # The position stands for migrations too, so it moves only once a look has been followed.
            if status.state is SourceState.FOLLOWING and sighting.stream_end:
                reaches = [
                    0 if table.needs_review(sighting) else table.replica.reach for table in self.tables if table.replica
                ]
                if position := min([sighting.stream_end, *reaches]):
                    status.position = format_lsn(position)
                    status.position_number = position
            if self._watch.stream_end:
                status.backlog = max(0, sighting.look.flushed - self._watch.stream_end)
            sighting = await self._watch.after(sighting.number)

    async def _follow(self) -> None:
        while True:
            began = anyio.current_time()
            async with self.context.replication() as connection:
                tables = [table for table in self.tables if table.phase is Phase.JOINING]
                await _SlotFollower(self, tables).run_or_give_up(connection)
            await anyio.sleep_until(began + _STREAM_S_MIN)

    async def _copy_tables(self, *, takes_large: bool) -> None:
        copier = Copier(self.context, lambda: max(self.checkpointer.promised, self._watch.stream_end))
        while True:
            ready = sorted(filter(self._can_copy, self.tables), key=self._rows_of)
            ready = [table for table in ready if (self._rows_of(table) > _LARGE_ROWS) == takes_large]
            # A failure ends a snapshot, so a table that has failed before gets one of its own.
            sound = [table for table in ready if not table.failure]
            if ready:
                await copier.copy(sound if sound and not takes_large else (sound or ready)[:1])
            else:
                await self.context.changed.wait_until(anyio.current_time() + _IDLE_S / 4)

    def _can_copy(self, table: MirroredTable) -> bool:
        if table.phase is not Phase.WAITING or not table.is_due or table.obstacle or not table.upstream:
            return False
        try:
            self.context.selection.check_exclusions(table.upstream_name, [other.upstream_name for other in self.tables])
        except InvalidInputError as error:
            table.obstacle = str(error)
            return False
        return self.context.publications.carry(table.upstream)

    def _rows_of(self, table: MirroredTable) -> int:
        rows = self._watch.latest.look.rows
        return sum(rows.get(part.oid, 0) for part in table.upstream.parts if part.file) if table.upstream else 0

    async def _keep_reporting(self) -> None:
        while True:
            await self.context.changed.wait()
            await anyio.sleep(_REPORT_S)
            self.report()

    def report(self) -> None:
        context = self.context
        status = context.status
        tables = self.tables
        status.stale = {table.name: cause for table in tables if (cause := reporting.staleness(context, table))}
        status.warnings = [*filter(None, [self.checkpointer.fault]), *self._passed_by]
        status.warnings += [warning for table in tables for warning in reporting.warnings(table)]
        if not self._is_started:
            return
        busy = [table for table in tables if self._is_being_copied(table)]
        shown = [f"{table.upstream_name}: {table.progress}" for table in busy if table.progress][:2]
        others = f"; {len(busy) - len(shown)} more to copy" * (len(busy) > len(shown))
        status.progress = "; ".join(shown) + others if shown else None
        if busy:
            status.state = SourceState.COPYING
        elif self._watch.stream_end:
            status.state = SourceState.FOLLOWING

    def _is_being_copied(self, table: MirroredTable) -> bool:
        """Whether a copy of the table is under way or about to be, and can be expected to succeed."""
        if table.replica:
            return not self.checkpointer.has(table) and not self.checkpointer.fault
        is_barred = table.obstacle or (table.upstream and self.context.publications.fault(table.upstream))
        return not table.is_failing and not is_barred and (table.is_due or table.failure is not None)


class _SlotFollower(Follower):
    """Follows the mirror's own slot, until a table waits to join."""

    def __init__(self, mirror: Mirror, tables: Sequence[MirroredTable]) -> None:
        super().__init__(mirror.context, mirror.context.slot, tables)
        self._mirror = mirror
        self._changed_at = anyio.current_time()

    async def run_or_give_up(self, connection: Connection) -> None:
        try:
            await self.run(connection)
        except errors.UndefinedObject as error:
            # The slot is gone, or cannot get past a time at which its publication was.
            await self._slot.drop()
            raise UnavailableError(f"{translate(error)}; the tables will be copied again") from None
        except errors.ObjectNotInPrerequisiteState as error:
            raise UnavailableError(str(translate(error))) from None

    def is_done(self) -> bool:
        return any(table.phase is Phase.JOINING for table in self._mirror.tables)

    def confirmable(self) -> int:
        return self._mirror.checkpointer.confirmable

    def note(self, stretch: Round, *, is_in_transaction: bool) -> None:
        context = self._context
        context.watch.stream_end = max(context.watch.stream_end, stretch.end)
        now = anyio.current_time()
        if stretch.commit_time_s is not None:
            context.status.lag_s = max(0.0, context.engine.runtime.now_ms() / 1000 - stretch.commit_time_s)
            self._changed_at = now
        elif now - self._changed_at >= _IDLE_S and not is_in_transaction:
            context.status.lag_s = 0.0
