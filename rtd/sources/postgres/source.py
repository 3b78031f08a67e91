"""A mirror's life.

1. Check the server and the tables, and read each table's position.
2. Put the tables in the publications.
3. Copy those that have no whole copy. If that is all of them, the slot starts afresh.
4. Follow the slot, skipping for each table what it has already.
"""

import logging
from typing import Any

from rtd.errors import ConflictError
from rtd.sources.postgres.catalog import describe, fields_of
from rtd.sources.postgres.connection import Connection, connect
from rtd.sources.postgres.copying import Copier
from rtd.sources.postgres.following import SlotFollower
from rtd.sources.postgres.settings import PostgresSettings
from rtd.sources.postgres.slot import Slot, check_server
from rtd.sources.postgres.table import CopyNeededError, MirroredTable
from rtd.sources.source import Source

log = logging.getLogger(__name__)


class PostgresSource(Source[PostgresSettings]):
    settings_type = PostgresSettings
    is_sole_writer = True

    @property
    def tables(self) -> list[str]:
        return list(self.settings.targets.values())

    @property
    def upstream(self) -> str:
        return self.settings.address

    async def check(self, present: Source[Any] | None) -> None:
        async with connect(self.settings) as catalog:
            slot = self._slot(catalog)
            tables = await self._load_tables(catalog, slot)
            async with connect(self.settings, replication=True):
                await slot.publish([table.upstream for table in tables], rehearse=True)

    async def run(self) -> None:
        while True:
            try:
                async with connect(self.settings) as catalog:
                    await self._copy_and_follow(catalog)
            except CopyNeededError as reason:
                log.warning("source %s copies a table again: %s", self.name, reason)

    async def release(self) -> None:
        async with connect(self.settings) as catalog:
            slot = self._slot(catalog)
            await slot.drop()
            await slot.unpublish()

    async def _copy_and_follow(self, catalog: Connection) -> None:
        slot = self._slot(catalog)
        tables = await self._load_tables(catalog, slot)
        await slot.publish([table.upstream for table in tables])
        lacking = [table for table in tables if not table.is_copied]
        starts_afresh = len(lacking) == len(tables)
        if starts_afresh:
            await slot.drop()
        if lacking:
            async with connect(self.settings, replication=True) as connection:
                await Copier(self.engine, self.status, connection, slot.name).copy(lacking, creates_slot=starts_afresh)
        async with connect(self.settings, replication=True) as connection:
            await SlotFollower(self.engine, self.status, catalog, slot, tables).follow(connection)

    async def _load_tables(self, catalog: Connection, slot: Slot) -> list[MirroredTable]:
        """Read the tables' positions, and raise unless every table can be mirrored from there."""
        await check_server(catalog)
        tables = []
        for upstream_name, name in self.settings.targets.items():
            table = MirroredTable(self.engine, self.name, name, await describe(catalog, upstream_name), slot)
            await table.load()
            tables.append(table)
        await self._check_slot(slot, [table for table in tables if table.is_copied])
        for table in tables:
            table.check_upstream(table.upstream)
            if not table.is_copied:
                table.check_definition(await fields_of(catalog, table.upstream.columns))
        return tables

    async def _check_slot(self, slot: Slot, copied: list[MirroredTable]) -> None:
        """Raise unless the slot still holds every change that the copied tables lack."""
        others = {table.position.slot for table in copied} - {slot.name}
        if others:
            problem = (
                f"the tables were mirrored from another state directory, whose log may hold changes that they lack. "
                f"In PostgreSQL, drop the slot {min(others)} and the publications named after it"
            )
        elif copied and not await slot.is_usable():
            problem = (
                f"the replication slot {slot.name} is lost, and the changes in it: it was dropped, "
                "the server was replaced, or it fell further behind than max_slot_wal_keep_size"
            )
        else:
            return
        drops = ", ".join(f"`rtd drop {table.name}`" for table in copied)
        raise ConflictError(
            f"{problem}. To have the tables copied again, run {drops}; "
            f"then `rtd mirror --restart {self.name}`, or add the mirror if it was removed"
        )

    def _slot(self, catalog: Connection) -> Slot:
        """The slot is confirmed as far as this state directory's log goes, so its name ties it to that directory."""
        return Slot(f"rtd_{self.name}_{self.engine.state_id[:8]}", catalog)
