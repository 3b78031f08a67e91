"""What the parts of a running mirror share."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from rtd.engine import Engine
from rtd.sources.postgres.connection import Connection, connect
from rtd.sources.postgres.publications import Publications
from rtd.sources.postgres.selection import Selection
from rtd.sources.postgres.settings import PostgresSettings
from rtd.sources.postgres.slot import Server, Slot
from rtd.sources.postgres.watching import CatalogWatch
from rtd.sources.source import SourceStatus
from rtd.tasks import Signal


@dataclass(frozen=True)
class MirrorContext:
    """It lasts as long as the connections to one run of one server."""

    engine: Engine
    source: str
    settings: PostgresSettings
    status: SourceStatus
    server: Server
    admin: Connection
    """Any task may send single statements here. None waits long for a lock."""
    slot: Slot
    publications: Publications
    selection: Selection
    watch: CatalogWatch
    changed: Signal = field(default_factory=Signal)
    """Notified whenever a table moves on to another phase, or more of the slot may be confirmed."""

    @asynccontextmanager
    async def replication(self) -> AsyncIterator[Connection]:
        async with connect(self.settings, replication=True) as connection:
            await self.server.check_is_at(connection)
            yield connection
