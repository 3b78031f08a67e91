"""A mirror as the daemon sees it: how it is checked, started and removed."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from rtd.engine import Engine
from rtd.errors import NotFoundError, UnavailableError
from rtd.sources.postgres.admission import check_new_mirror
from rtd.sources.postgres.checkpoints import find_slot, local_slot_name, note_name, read_checkpoint
from rtd.sources.postgres.connection import Connection, connect
from rtd.sources.postgres.context import MirrorContext
from rtd.sources.postgres.loading import survey
from rtd.sources.postgres.mirror import Mirror
from rtd.sources.postgres.moment import Moment, moment_of
from rtd.sources.postgres.position import Checkpoint
from rtd.sources.postgres.publications import Publications
from rtd.sources.postgres.selection import Selection
from rtd.sources.postgres.settings import PostgresSettings, TableName
from rtd.sources.postgres.slot import Slot, identify
from rtd.sources.postgres.table import MirroredTable
from rtd.sources.postgres.verifying import verify
from rtd.sources.postgres.watching import CatalogWatch
from rtd.sources.source import Source, SourceState


class PostgresSource(Source[PostgresSettings]):
    settings_type = PostgresSettings
    is_sole_writer = True

    def __init__(self, name: str, settings: PostgresSettings, engine: Engine) -> None:
        super().__init__(name, settings, engine)
        self._tables = dict.fromkeys(settings.targets.values())
        """The names of its tables, in order. A running mirror adds those that it finds in the schemas."""
        self._mirror: Mirror | None = None

    @property
    def tables(self) -> list[str]:
        return list(self._tables)

    def writes(self, table: str) -> bool:
        return table in self._tables

    @property
    def upstream(self) -> str:
        return self.settings.address

    async def run(self) -> None:
        slot_name = await self._find_slot()
        async with self._admin() as admin, connect(self.settings) as watching:
            try:
                self._mirror, needs_slot = await self._open(Slot(slot_name, admin), admin, watching)
                await self._mirror.run(needs_slot=needs_slot)
            finally:
                self._mirror = None
                self.status.stale = {}

    async def _open(self, slot: Slot, admin: Connection, watching: Connection) -> tuple[Mirror, bool]:
        """A mirror whose publications exist, and whether its slot must be made anew."""
        async with connect(self.settings, replication=True) as replication:
            server = await identify(replication)
            checkpoint = await read_checkpoint(self.engine, slot.name, server, replication)
            await slot.enable_failover(replication)
        confirmed = await slot.confirmed()
        # Only a slot from before checkpoints has none. It was confirmed as far as its state directory's log went.
        is_on_trust = checkpoint is None and slot.name == local_slot_name(self.engine, self.name)
        checkpoint = checkpoint or Checkpoint(server.system, server.timeline)
        needs_slot = confirmed is None or not (checkpoint.tables or is_on_trust)
        publications = Publications(slot.name)
        selection = Selection(self.settings, checkpoint.withheld)
        watch = CatalogWatch(self.engine.runtime, watching, admin, lambda: mirror.interest())
        context = MirrorContext(
            self.engine, self.name, self.settings, self.status, server, admin, slot, publications, selection, watch
        )
        mirror: Mirror = Mirror(context, checkpoint.up_to(confirmed), self._tables)
        await watch.look()
        if is_on_trust and not needs_slot:
            mirror.take_on_trust()
        if await mirror.publish():
            await watch.look()
        publications.check_exist(watch.latest.look.catalog)
        return mirror, needs_slot

    async def _find_slot(self) -> str:
        """This asks only storage, so the tables are known to be the mirror's even while PostgreSQL is down."""
        names = set(self.settings.targets.values())
        if self.settings.schemas:
            listed = await self.engine.list_tables()
            names |= {name for name in listed if self.settings.takes_in(TableName(*name.split(".")))}
        found, failures = await survey(self.engine, self.name, names)
        self._tables |= dict.fromkeys(stored.table.name for stored in found)
        return await find_slot(self.engine, self.name, self.settings, found, failures)

    @asynccontextmanager
    async def _admin(self) -> AsyncIterator[Connection]:
        async with connect(self.settings) as connection:
            # The locks that a mirror takes hold up no write, but would hold up migrations while they wait. This is
            # long enough for autovacuum to give way.
            await connection.execute("SET lock_timeout = '2s'")
            yield connection

    async def check(self, present: Source[Any] | None) -> None:
        slot_name = await self._find_slot()
        async with self._admin() as admin:
            await check_new_mirror(self, present, admin, Publications(slot_name))

    async def release(self) -> None:
        slot_name = await self._find_slot()
        async with self._admin() as admin:
            await Slot(slot_name, admin).drop()
            await Publications(slot_name).drop(admin)
        await self.engine.notes.delete(note_name(slot_name))

    async def recopy(self, table: str) -> None:
        mirror, mirrored = self._running(table)
        await mirrored.recopy()
        mirror.report()

    async def verify(self, table: str) -> dict[str, Any]:
        async with self.moment(table) as moment:
            return await verify(moment, self.engine.runtime)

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
