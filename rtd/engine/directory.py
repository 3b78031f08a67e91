"""The names, schemas and sizes of many tables at once, for SQL's catalogs. It starts no table and keeps none open."""

import logging
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import anyio

from rtd.engine.roster import Roster
from rtd.engine.running import RunningTable
from rtd.engine.table import Table
from rtd.errors import NotFoundError, RtdError, UnavailableError
from rtd.format.schema import TableSchema
from rtd.lake.catalog import Catalog
from rtd.lake.version import Version
from rtd.tasks import loop_time, map_concurrently

T = TypeVar("T")

log = logging.getLogger(__name__)

NAMES_AGE_S_MAX = 2.0
DETAILS_AGE_S_MAX = 60.0
_READS_AT_ONCE = 32


class TableSize(NamedTuple):
    """What a table holds in files and in memory. Replaced and deleted rows count until compaction drops them."""

    rows: int
    bytes: int


class Directory:
    """What this engine does to a table shows at once, and what others do shows once the copy here has aged.

    Any task on the event loop may call it. The engine calls `forget` when a name comes to mean another table.
    """

    def __init__(self, catalog: Catalog, roster: Roster, tables: Mapping[str, Table]) -> None:
        self._catalog = catalog
        self._roster = roster
        self._tables = tables
        self._listed_at = -math.inf
        self._listing = anyio.Lock(fast_acquire=True)
        self._schemas = _Copies(catalog.schema, roster)
        self._sizes = _Copies(self._read_size, roster)

    async def names(self) -> list[str]:
        """All tables, in order. While storage is out of reach, they are those that were last known."""
        async with self._listing:
            if loop_time() - self._listed_at > NAMES_AGE_S_MAX:
                try:
                    await self._roster.relist(lambda: self._catalog.names(set(self._roster.tables), lenient=True))
                except UnavailableError as error:
                    log.warning("cannot list the tables: %s", error)
                    if self._listed_at == -math.inf:
                        # The cause may name a database that the caller must not hear of.
                        raise UnavailableError("cannot list the tables; the daemon's log says why") from None
                    self._schemas.prolong()
                    self._sizes.prolong()
                self._listed_at = loop_time()
                self._schemas.prune()
                self._sizes.prune()
        return sorted(self._roster.tables)

    async def schemas(self, names: Sequence[str]) -> dict[str, TableSchema | None]:
        """The schema of each table that still exists, or `None` if it cannot be read."""
        owned = {name: running.versions.schema for name in names if (running := self._owned(name))}
        found = await self._schemas.get([name for name in names if name not in owned])
        for name, stored in found.items():
            # A table that has been used since its schema was read may know a later one.
            if (table := self._tables.get(name)) and (stored is None or table.schema.id > stored.id):
                found[name] = table.schema
        return found | owned

    async def sizes(self, names: Sequence[str]) -> dict[str, TableSize | None]:
        """The size of each table that still exists, or `None` if it cannot be read."""
        owned = {name: _size_in_memory(running) for name in names if (running := self._owned(name))}
        return await self._sizes.get([name for name in names if name not in owned]) | owned

    def forget(self, name: str) -> None:
        self._schemas.forget(name)
        self._sizes.forget(name)

    def _owned(self, name: str) -> RunningTable | None:
        table = self._tables.get(name)
        return table.running if table and table.running.ownership.log else None

    async def _read_size(self, name: str) -> TableSize:
        return _stored_size((await self._catalog.open(name)).version)


def _stored_size(version: Version) -> TableSize:
    return TableSize(version.rows, sum(file.size for bucket in version.buckets.values() for file in bucket.files))


def _size_in_memory(running: RunningTable) -> TableSize:
    stored = _stored_size(running.versions.version)
    if (session := running.session) is None:
        return stored
    uncommitted = max(0, session.watermark - running.versions.version.offsets.end)
    return TableSize(stored.rows + uncommitted, stored.bytes + session.context.memory_bytes)


@dataclass
class _Copy(Generic[T]):
    value: T | None = None
    expires_at: float = -math.inf


class _Copies(Generic[T]):
    """One fact about each table, as storage last gave it. Callers take turns to read, so that they share the work."""

    def __init__(self, read: Callable[[str], Awaitable[T]], roster: Roster) -> None:
        self._read = read
        self._roster = roster
        self._copies: dict[str, _Copy[T]] = {}
        self._reading = anyio.Lock(fast_acquire=True)

    async def get(self, names: Sequence[str]) -> dict[str, T | None]:
        copies = {name: self._copies.get(name) or self._copies.setdefault(name, _Copy()) for name in names}

        def expired() -> list[tuple[str, _Copy[T]]]:
            now = loop_time()
            return [(name, copy) for name, copy in copies.items() if copy.expires_at < now]

        if expired():
            async with self._reading:
                await map_concurrently(lambda entry: self._renew(*entry), expired(), _READS_AT_ONCE)
        return {name: copy.value for name, copy in copies.items() if name in self._roster.tables}

    def forget(self, name: str) -> None:
        """A read that is under way fills a copy that no later caller gets."""
        self._copies.pop(name, None)

    def prolong(self) -> None:
        """During an outage, each table's read would wait out its retries and then leave the copy as it is."""
        for copy in self._copies.values():
            if copy.value is not None:
                copy.expires_at = loop_time() + DETAILS_AGE_S_MAX

    def prune(self) -> None:
        self._copies = {name: copy for name, copy in self._copies.items() if name in self._roster.tables}

    async def _renew(self, name: str, copy: _Copy[T]) -> None:
        age_s_max = DETAILS_AGE_S_MAX
        try:
            value = await self._read(name)
            if value != copy.value:  # Keeping the same object lets callers keep what they have made of it.
                copy.value = value
        except NotFoundError:
            if self._copies.get(name) is copy:
                self._roster.note_gone(name)
                self.forget(name)
        except RtdError as error:
            log.warning("cannot read table %s for a listing: %s", name, error)
            if not isinstance(error, UnavailableError):
                copy.value = None
            elif copy.value is None:
                age_s_max = NAMES_AGE_S_MAX
        copy.expires_at = loop_time() + age_s_max
