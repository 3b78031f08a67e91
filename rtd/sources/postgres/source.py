"""A mirror's life.

1. Check the server and the tables, and read each table's position.
2. Put the tables in the publications.
3. Copy those that have no whole copy. If that is all of them, the slot starts afresh.
4. Follow the slot, skipping for each table what it has already.
"""

import logging

from rtd.errors import ConflictError
from rtd.sources.postgres.applying import CopyNeededError
from rtd.sources.postgres.catalog import fields_of
from rtd.sources.postgres.connection import Connection, connect
from rtd.sources.postgres.copying import Copier
from rtd.sources.postgres.following import Follower
from rtd.sources.postgres.settings import PostgresSettings
from rtd.sources.postgres.slot import Slot, check_server
from rtd.sources.postgres.target import Target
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

    async def check(self) -> None:
        async with connect(self.settings) as catalog:
            slot = self._slot(catalog)
            targets = await self._inspect(catalog, slot)
            async with connect(self.settings, replication=True):
                await slot.publish([target.upstream for target in targets], rehearse=True)

    async def run(self) -> None:
        while True:
            try:
                await self._copy_and_follow()
            except CopyNeededError as reason:
                log.warning("source %s copies a table again: %s", self.name, reason)

    async def release(self) -> None:
        async with connect(self.settings) as catalog:
            slot = self._slot(catalog)
            await slot.drop()
            await slot.unpublish()

    async def _copy_and_follow(self) -> None:
        async with connect(self.settings) as catalog:
            slot = self._slot(catalog)
            targets = await self._inspect(catalog, slot)
            await slot.publish([target.upstream for target in targets])
            if lacking := [target for target in targets if not target.is_copied]:
                if is_afresh := len(lacking) == len(targets):
                    await slot.drop()
                async with connect(self.settings, replication=True) as connection:
                    await Copier(self.engine, self.status, connection, slot.name).copy(lacking, creates_slot=is_afresh)
            async with connect(self.settings, replication=True) as connection:
                await Follower(self.engine, self.status, catalog, slot, targets).follow(connection)

    async def _inspect(self, catalog: Connection, slot: Slot) -> list[Target]:
        await check_server(catalog)
        targets = []
        is_published = {}
        for upstream_name, name in self.settings.targets.items():
            upstream, is_published[upstream_name] = await slot.look_at(upstream_name)
            targets.append(target := Target(self.engine, self.name, name, upstream))
            await target.load()
        await self._check_slot(slot, [target for target in targets if target.is_copied])
        for target in targets:
            target.check_upstream(target.upstream, is_published=is_published[target.upstream.name])
            if not target.is_copied:
                target.check_definition(await fields_of(catalog, target.upstream.columns))
        return targets

    async def _check_slot(self, slot: Slot, copied: list[Target]) -> None:
        others = {target.position.slot for target in copied if target.position} - {slot.name}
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
        drops = ", ".join(f"`rtd drop {target.name}`" for target in copied)
        raise ConflictError(
            f"{problem}. To have the tables copied again, run {drops}; "
            f"then `rtd mirror --restart {self.name}`, or add the mirror if it was removed"
        )

    def _slot(self, catalog: Connection) -> Slot:
        """It is confirmed as far as this state directory's log goes, so its name ties it to that directory."""
        return Slot(f"rtd_{self.name}_{self.engine.state_id[:8]}", catalog)
