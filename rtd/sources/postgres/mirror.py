"""A running mirror, whose tasks each have one job and wait for nothing but their own."""

from collections.abc import Sequence
from functools import partial

import anyio
from psycopg import errors

from rtd.errors import InvalidInputError, UnavailableError
from rtd.sources.postgres.checkpoints import Checkpointer
from rtd.sources.postgres.connection import Connection, translate
from rtd.sources.postgres.context import MirrorContext
from rtd.sources.postgres.copying import Copier
from rtd.sources.postgres.following import Follower
from rtd.sources.postgres.pgoutput import Round
from rtd.sources.postgres.reporting import Reporter
from rtd.sources.postgres.roster import Roster
from rtd.sources.postgres.table import MirroredTable, Phase
from rtd.sources.source import SourceState
from rtd.tasks import map_concurrently, task_group

# Tables with more rows have a copier of their own, so that a small table never waits for a large one.
_LARGE_ROWS = 200_000
# The copy of a large table is worth a longer wait for failing storage.
_SMALL_STALL_S_MAX = 5.0
_LARGE_STALL_S_MAX = 120.0
_IDLE_S = 1.0
# Tables that become ready together join the stream together, since it starts again each time.
_STREAM_S_MIN = 0.1


class Mirror:
    """One source's work, for as long as its connections to PostgreSQL last. Its tasks meet only in the tables."""

    def __init__(self, context: MirrorContext, roster: Roster) -> None:
        self.context = context
        self.tables = roster.tables
        self.checkpointer = Checkpointer(context, self.tables)
        self.reporter = Reporter(context, roster, self.checkpointer)
        self._roster = roster
        self._watch = context.watch

    async def open(self, *, needs_slot: bool, is_on_trust: bool) -> None:
        """Make sure of the publications, which must be older than the slot.

        Before anything is made in PostgreSQL, a checkpoint says so. For a new slot it vouches for no table, so none
        can take that for the old one.
        """
        await self._watch.look()
        self._roster.refresh()
        if is_on_trust and not needs_slot:
            # A later run could not tell the tables that are published now from those that had been all along.
            self._roster.take_on_trust()
        if is_on_trust or needs_slot:
            await self.checkpointer.store()
        if await self._publish():
            await self._watch.look()
        self.context.publications.check_exist(self._watch.latest.look.catalog)

    async def run(self, *, needs_slot: bool) -> None:
        async with task_group() as tasks:
            for job in (self._watch.run, self._keep_publishing, self.reporter.run):
                tasks.start_soon(job)
            if needs_slot:
                await self._make_slot()
            for job in (self._load_tables, self._review_tables, self.checkpointer.run, self._follow):
                tasks.start_soon(job)
            for takes_large in (False, True):
                tasks.start_soon(partial(self._copy_tables, takes_large=takes_large))

    async def _make_slot(self) -> None:
        self.reporter.report()
        self.context.status.state = SourceState.COPYING
        self.context.status.progress = "waiting for PostgreSQL's open transactions to end"
        await self.context.slot.drop()
        async with self.context.replication() as connection:
            await self.context.slot.create(connection)

    async def _publish(self) -> bool:
        """Give the publications the tables. Returns whether anything was changed."""
        catalog = self._roster.refresh()
        upstreams = [table.upstream for table in self.tables if table.upstream]
        return await self.context.publications.mend(self.context.admin, catalog, upstreams)

    async def _keep_publishing(self) -> None:
        while True:
            if self.context.admin.closed:  # The table that found this out has taken it for a trouble of its own.
                raise UnavailableError("a connection to PostgreSQL has been lost")
            if await self._publish():
                await self._watch.fresh()
            else:
                await self._watch.after(self._watch.begun)

    async def _load_tables(self) -> None:
        while True:
            self._roster.refresh()
            due = [table for table in self.tables if table.phase is Phase.UNREAD and table.is_due]
            await map_concurrently(MirroredTable.load, due)
            self.reporter.is_started = True
            if self._roster.is_taken_over:
                raise UnavailableError("another daemon has taken its tables over")
            if not due:
                await self.context.changed.wait_until(anyio.current_time() + _IDLE_S)
                await self._roster.forget_dropped()

    async def _review_tables(self) -> None:
        sighting = self._watch.latest
        while True:
            self._roster.refresh()
            for table in [table for table in self.tables if table.needs_review(sighting)]:
                await table.review()
            self.reporter.report_look(sighting)
            sighting = await self._watch.after(sighting.number)

    async def _follow(self) -> None:
        while True:
            began = anyio.current_time()
            async with self.context.replication() as connection:
                tables = [table for table in self.tables if table.phase is Phase.JOINING]
                await _SlotFollower(self, tables).run_or_give_up(connection)
            await anyio.sleep_until(began + _STREAM_S_MIN)

    async def _copy_tables(self, *, takes_large: bool) -> None:
        stall_s_max = _LARGE_STALL_S_MAX if takes_large else _SMALL_STALL_S_MAX
        copier = Copier(self.context, lambda: max(self.checkpointer.promised, self._watch.stream_end), stall_s_max)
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
        if table.phase is not Phase.WAITING or table.is_with_copier or not table.is_due:
            return False
        if table.obstacle or not table.upstream:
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


class _SlotFollower(Follower):
    """Follows the mirror's own slot, until a table waits to join."""

    def __init__(self, mirror: Mirror, tables: Sequence[MirroredTable]) -> None:
        super().__init__(mirror.context, mirror.context.slot, tables)
        self._mirror = mirror
        self._changed_at = anyio.current_time()
        self._moved_at = self._changed_at
        """When the stream last moved on, or was at the end of the server's log."""
        for table in tables:
            table.expect(self)

    async def run_or_give_up(self, connection: Connection) -> None:
        try:
            await self.run(connection)
        except (errors.UndefinedObject, errors.UndefinedFile, errors.DataError) as error:
            # The slot is gone, or the log that it needs. Or it can never get past a time at which its publication was
            # gone, or past a value that has no equal in UTF-8.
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
        now = anyio.current_time()
        if stretch.end > context.watch.stream_end or stretch.end >= context.watch.latest.look.flushed:
            self._moved_at = now
        context.watch.stream_end = max(context.watch.stream_end, stretch.end)
        if stretch.commit_time_s is not None:
            context.status.lag_s = max(0.0, context.engine.runtime.now_ms() / 1000 - stretch.commit_time_s)
            self._changed_at = now
        elif now - self._changed_at >= _IDLE_S and not is_in_transaction:
            # A silent stream need not be idle. The server holds it back for `synchronized_standby_slots`, for one.
            context.status.lag_s = now - self._moved_at
