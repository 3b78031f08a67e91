"""A mirror as the daemon sees it: how it is checked, started and removed."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import anyio

from rtd.engine import Engine
from rtd.errors import NotFoundError, UnavailableError
from rtd.sources.postgres.admission import check_new_mirror
from rtd.sources.postgres.checkpoints import (
    find_slot,
    has_stray_slot,
    local_slot_name,
    note_name,
    read_checkpoint,
    slot_pattern,
)
from rtd.sources.postgres.connection import Connection, connect
from rtd.sources.postgres.context import MirrorContext
from rtd.sources.postgres.guard import keep_guard
from rtd.sources.postgres.loading import Survey, survey
from rtd.sources.postgres.mirror import Mirror
from rtd.sources.postgres.moment import Moment, moment_of
from rtd.sources.postgres.position import Checkpoint
from rtd.sources.postgres.publications import Publications
from rtd.sources.postgres.roster import Roster
from rtd.sources.postgres.selection import Selection
from rtd.sources.postgres.settings import PostgresSettings, TableName
from rtd.sources.postgres.slot import Slot, identify
from rtd.sources.postgres.table import MirroredTable
from rtd.sources.postgres.verifying import verify
from rtd.sources.postgres.watching import CatalogWatch
from rtd.sources.source import Source, SourceState
from rtd.tasks import task_group


class PostgresSource(Source[PostgresSettings]):
    """Only `run` sets `_mirror`. While there is none, the guard watches the publications in its place."""

    settings_type = PostgresSettings
    is_sole_writer = True

    def __init__(self, name: str, settings: PostgresSettings, engine: Engine) -> None:
        super().__init__(name, settings, engine)
        self._tables = dict.fromkeys(settings.targets.values())
        """The names of its tables, in order. A running mirror adds those that it finds in the schemas."""
        self._mirror: Mirror | None = None
        self._slot_name: str | None = None
        self._guarding = anyio.CancelScope()

    @property
    def tables(self) -> list[str]:
        return list(self._tables)

    def writes(self, table: str) -> bool:
        return table in self._tables

    @property
    def upstream(self) -> str:
        return self.settings.address

    async def supervise(self) -> None:
        """The guard goes on after a lasting fault has stopped the mirror."""
        async with task_group() as tasks:
            tasks.start_soon(self._guard)
            await super().supervise()

    async def _guard(self) -> None:
        with self._guarding:
            await keep_guard(self.settings, self.engine.runtime, self._unwatched_publications)

    def _unwatched_publications(self) -> str | None:
        """Only storage knows how the slot's name ends, and storage may be what is down."""
        if self._mirror:
            return None
        return f"^{self._slot_name}$" if self._slot_name else slot_pattern(self.name)

    async def stop(self) -> None:
        self._guarding.cancel()
        await super().stop()

    async def run(self) -> None:
        tables = await self._survey()
        if not tables.failures and await has_stray_slot(self.engine, self.name, tables.found):
            async with self._admin() as admin:
                await self._drop(admin, local_slot_name(self.engine, self.name))
        async with self._admin() as admin, connect(self.settings) as watching:
            self._slot_name = await find_slot(self.engine, self.name, self.settings, admin, tables)
            try:
                self._mirror, needs_slot = await self._open(Slot(self._slot_name, admin), admin, watching)
                await self._mirror.run(needs_slot=needs_slot)
            finally:
                # From here on the state speaks for every table, so it changes before the connections are closed.
                self._mirror = None
                self.status.state = SourceState.RETRYING
                self.status.stale = {}

    async def _open(self, slot: Slot, admin: Connection, watching: Connection) -> tuple[Mirror, bool]:
        """A mirror whose publications exist, and whether its slot must be made anew."""
        await slot.claim(watching)
        # It may be of a history that a restore has undone.
        self.status.position = None
        self.status.position_number = None
        async with connect(self.settings, replication=True) as replication:
            server = await identify(replication)
            await slot.enable_failover(replication)
            confirmed = await slot.confirmed()
            checkpoint = await read_checkpoint(self.engine, slot.name, confirmed, server, replication)
        # Only a slot from before checkpoints has none. It was confirmed as far as its state directory's log went.
        is_on_trust = checkpoint is None and slot.name == local_slot_name(self.engine, self.name)
        checkpoint = checkpoint or Checkpoint(server.system, server.timeline)
        needs_slot = confirmed is None or not (checkpoint.tables or is_on_trust)
        publications = Publications(slot.name)
        selection = Selection(self.settings, checkpoint.withheld)
        watch = CatalogWatch(self.engine.runtime, watching, admin, lambda: roster.interest())
        context = MirrorContext(
            self.engine, self.name, self.settings, self.status, server, admin, slot, publications, selection, watch
        )
        roster: Roster = Roster(context, checkpoint, self._tables)
        mirror = Mirror(context, roster)
        await mirror.open(needs_slot=needs_slot, is_on_trust=is_on_trust)
        return mirror, needs_slot

    async def _survey(self) -> Survey:
        """This asks only storage, so the tables are known to be the mirror's even while PostgreSQL is down."""
        names = set(self.settings.targets.values())
        if self.settings.schemas:
            listed = await self.engine.list_tables()
            names |= {name for name in listed if self.settings.takes_in(TableName(*name.split(".")))}
        tables = await survey(self.engine, self.name, names)
        self._tables |= dict.fromkeys(stored.table.name for stored in tables.found)
        return tables

    @asynccontextmanager
    async def _admin(self) -> AsyncIterator[Connection]:
        async with connect(self.settings) as connection:
            # The locks that a mirror takes hold up no write, but would hold up migrations while they wait. This is
            # long enough for autovacuum to give way.
            await connection.execute("SET lock_timeout = '2s'")
            yield connection

    async def check(self, present: Source[Any] | None) -> None:
        tables = await self._survey()
        async with self._admin() as admin:
            publications = Publications(await find_slot(self.engine, self.name, self.settings, admin, tables))
            await check_new_mirror(self, present, {stored.table.name for stored in tables.found}, admin, publications)

    async def release(self) -> None:
        tables = await self._survey()
        async with self._admin() as admin:
            await self._drop(admin, await find_slot(self.engine, self.name, self.settings, admin, tables))

    async def _drop(self, admin: Connection, slot_name: str) -> None:
        slot = Slot(slot_name, admin)
        await slot.claim(admin)
        await slot.drop()
        await Publications(slot_name).drop(admin)
        await self.engine.notes.delete(note_name(slot_name))

    async def recopy(self, table: str) -> None:
        mirror, mirrored = self._running(table)
        await mirrored.recopy()
        mirror.reporter.report()

    async def verify(self, table: str) -> dict[str, Any]:
        mirror, mirrored = self._running(table)
        async with self.moment(table) as moment:
            result = await verify(moment, self.engine.runtime)
        if result["equal"]:
            mirrored.was_upgraded = False
            mirror.reporter.report()
        return result

    def moment(self, table: str) -> AbstractAsyncContextManager[Moment]:
        mirror, mirrored = self._running(table)
        return moment_of(mirror.context, mirrored)

    def _running(self, table: str) -> tuple[Mirror, MirroredTable]:
        if self._mirror is None and self.status.state is SourceState.STARTING:
            raise UnavailableError(f"source {self.name} is starting; try again shortly")
        if self._mirror is None:
            raise UnavailableError(f"source {self.name} is {self.status.state}: {self.status.last_error}")
        for mirrored in self._mirror.tables:
            if mirrored.name == table:
                return self._mirror, mirrored
        raise NotFoundError(f"source {self.name} does not mirror {table}")
