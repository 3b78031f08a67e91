"""Finding a mirror's slot, and recording how far its tables have come before the slot is told."""

import logging
from collections.abc import Sequence

import anyio
from msgspec.structs import replace

from rtd.engine import Engine
from rtd.errors import RtdError, UnavailableError
from rtd.sources.postgres.connection import Connection, query
from rtd.sources.postgres.context import MirrorContext
from rtd.sources.postgres.loading import Stored, Survey
from rtd.sources.postgres.position import Checkpoint
from rtd.sources.postgres.selection import ColumnId
from rtd.sources.postgres.settings import PostgresSettings
from rtd.sources.postgres.slot import Server, shared_history_end
from rtd.sources.postgres.table import MirroredTable

log = logging.getLogger(__name__)

_INTERVAL_S = 5.0


def note_name(slot: str) -> str:
    return f"mirrors/{slot}.json"


def slot_pattern(source: str) -> str:
    """A regular expression for the names that the source's slot can have."""
    return f"^rtd_{source}_[0-9a-f]{{8}}$"


def local_slot_name(engine: Engine, source: str) -> str:
    return f"rtd_{source}_{engine.state_id[:8]}"


def _check_not_foreign(found: Sequence[Stored]) -> None:
    """Raise if the mirror's tables are another daemon's, since the slot and the publications then are too."""
    if found and all(stored.standing.foreign_owner for stored in found):
        raise UnavailableError(
            f"its tables are owned by the daemon at {found[0].standing.foreign_owner}; "
            f"if that one is gone, take over each of them, as with `rtd takeover {found[0].table.name}`"
        )


async def find_slot(engine: Engine, source: str, settings: PostgresSettings, admin: Connection, survey: Survey) -> str:
    """The slot that has a checkpoint, or that the tables name, or else the name for a new one."""
    _check_not_foreign(survey.found)
    local = local_slot_name(engine, source)
    # A table may still name the slot of an earlier mirror, whose checkpoint was removed with it.
    named = [stored.position.slot for stored in survey.found if stored.position]
    for name in dict.fromkeys([*named, local]):
        if await engine.notes.read(note_name(name)) is not None:
            return name
    outages = [failure for failure in survey.failures if isinstance(failure, UnavailableError)]
    if outages and not named:
        raise outages[0]  # That table may name another slot.
    return await _find_abandoned_slot(engine, source, settings, admin) or (named[0] if named else local)


async def _find_abandoned_slot(
    engine: Engine, source: str, settings: PostgresSettings, admin: Connection
) -> str | None:
    """The slot of this mirror, if a host made it and was lost before any table had a copy that names it.

    Left alone, it would hold PostgreSQL's log for good, and nothing would keep its publications safe.
    """
    text = "SELECT pubname FROM pg_publication WHERE pubname ~ %s ORDER BY oid"
    for (name,) in await query(admin, text, [slot_pattern(source)]):
        if data := await engine.notes.read(note_name(name)):
            tables = [table for table, _ in Checkpoint.decode(data, note_name(name)).oids]
            if not tables or any(table in settings.targets or settings.takes_in(table) for table in tables):
                return str(name)
    return None


async def has_stray_slot(engine: Engine, source: str, found: Sequence[Stored]) -> bool:
    """Whether this daemon has made a slot of its own, and another that started with it has then made the tables."""
    name = local_slot_name(engine, source)
    is_others = [stored.standing.foreign_owner and stored.position and stored.position.slot != name for stored in found]
    return bool(found) and all(is_others) and await engine.notes.read(note_name(name)) is not None


async def read_checkpoint(
    engine: Engine, slot: str, confirmed: int | None, server: Server, replication: Connection
) -> Checkpoint | None:
    """The stored checkpoint, without what this server's history, and its slot at `confirmed`, do not bear out."""
    data = await engine.notes.read(note_name(slot))
    if data is None:
        return None
    checkpoint = Checkpoint.decode(data, note_name(slot))
    if checkpoint.system != server.system:
        log.warning("slot %s was on another PostgreSQL server or database, so its tables are copied again", slot)
        return Checkpoint(server.system, server.timeline, oids=[(name, 0) for name, _ in checkpoint.oids])
    if checkpoint.timeline != server.timeline:
        end = await shared_history_end(replication, server, checkpoint.timeline)
        shared = {name: entry for name, entry in checkpoint.tables.items() if entry.last.lsn < end}
        # A backup's slot can be later than the point that was recovered to.
        is_slot_shared = confirmed is not None and confirmed <= end
        checkpoint = replace(checkpoint, timeline=server.timeline, tables=shared if is_slot_shared else {})
    return checkpoint.up_to(confirmed)


class Checkpointer:
    """Writes the checkpoint every few seconds, and at once when a table gains or loses its copy, or catches up.

    One task calls it. Other tasks only read it.
    """

    def __init__(self, context: MirrorContext, tables: Sequence[MirroredTable]) -> None:
        self.confirmable = 0
        """The checkpoint is stored that allows the slot to be confirmed up to here."""
        self.promised = 0
        """The same, counting a checkpoint that is being written."""
        self.fault: str | None = None
        self._context = context
        self._tables = tables
        self._stored: Checkpoint | None = None
        self._allowed = 0
        """The highest that `confirmable` has been. The slot may be there."""

    def lacks(self, table: MirroredTable) -> bool:
        """Whether the table could go on now, but by the stored checkpoint would need a copy."""
        entry = table.entry()
        stored = self._stored.tables.get(table.name) if self._stored else None
        if entry is None or stored is None:
            return entry is not None
        return stored.copy != entry.copy or stored.reach < self._allowed <= entry.reach

    async def run(self) -> None:
        due = 0.0
        while True:
            if anyio.current_time() < due and (self.fault or not self._is_outdated()):
                await self._context.changed.wait_until(due)
                continue
            due = anyio.current_time() + _INTERVAL_S
            try:
                await self.store()
                self.fault = None
            except RtdError as error:
                self.fault = f"the slot keeps PostgreSQL's log, since the checkpoint cannot be written: {error}"
                log.warning("source %s: %s", self._context.source, self.fault)
            self._context.changed.notify()

    def _is_outdated(self) -> bool:
        stored = self._stored
        if stored is None or stored.withheld != self._withheld():
            return True
        vouched = {table.name for table in self._tables if table.entry()}
        return vouched != stored.tables.keys() or any(map(self.lacks, self._tables)) or self._can_pass_a_copy()

    def _can_pass_a_copy(self) -> bool:
        """Until the slot has passed a new copy, a restart of the server cannot be told from a restore."""
        reach = min((entry.reach for table in self._tables if (entry := table.entry())), default=0)
        positions = [table.replica.position for table in self._tables if table.replica]
        return any(new.server_start_us and self._allowed < new.last.reach <= reach for new in positions)

    def _withheld(self) -> dict[str, list[ColumnId]]:
        return {entry: sorted(columns) for entry, columns in self._context.selection.withheld.items()}

    async def store(self) -> None:
        context = self._context
        entries = {table.name: entry for table in self._tables if (entry := table.entry())}
        oids = [(table.upstream_name, table.oid or 0) for table in self._tables]
        checkpoint = Checkpoint(context.server.system, context.server.timeline, entries, oids, self._withheld())
        confirmable = min((entry.reach for entry in entries.values()), default=context.watch.stream_end)
        self.promised = max(self.promised, confirmable)
        if checkpoint != self._stored or self.fault:  # A write that failed may have landed.
            await context.engine.notes.write(note_name(context.slot.name), checkpoint.encode())
            self._stored = checkpoint
        self.confirmable = confirmable
        self._allowed = max(self._allowed, confirmable)
