"""Follows the slot: receive, write, and only then confirm."""

from collections.abc import Sequence
from itertools import cycle, islice

import anyio
from psycopg import sql

from rtd.engine import Engine
from rtd.errors import UnavailableError
from rtd.sources.postgres.catalog import describe
from rtd.sources.postgres.connection import Connection, CopyStream
from rtd.sources.postgres.pgoutput import NO_KEY, StreamParser, feedback
from rtd.sources.postgres.slot import Slot, format_lsn
from rtd.sources.postgres.table import MirroredTable
from rtd.sources.source import SourceState, SourceStatus
from rtd.tasks import map_concurrently, task_group

# A write costs about the same for one row as for hundreds, so a busy stream is taken no more often than this.
_ROUND_S = 0.05
_IDLE_S = 1.0
_WATCH_INTERVAL_S = 2.0
_WATCHED_AT_ONCE = 10
# Changes are held as messages, as text and as values at once.
_COPIES_IN_MEMORY = 3


class SlotFollower:
    """Keeps copied tables up to date. One task applies the stream, and a second, which only reads, watches the catalog.

    Both ask their questions on the `catalog` connection, since the stream takes up its own.
    """

    def __init__(
        self, engine: Engine, status: SourceStatus, catalog: Connection, slot: Slot, tables: Sequence[MirroredTable]
    ) -> None:
        self._engine = engine
        self._status = status
        self._catalog = catalog
        self._slot = slot
        self._tables = {table.upstream.oid: table for table in tables}
        self._round_bytes_max = engine.budget.request_bytes_max // 4
        starts = {table.upstream.oid: table.position.next for table in tables if table.position.next}
        self._parser = StreamParser(starts, self._round_bytes_max)
        self._confirmed = 0
        self._confirmed_at = anyio.current_time()
        self._changed_at = anyio.current_time()

    async def follow(self, connection: Connection) -> None:
        """Start where the slot is. That may be before a table's position, and is never past a change that it lacks."""
        stream = CopyStream(connection)
        command = sql.SQL("START_REPLICATION SLOT {} LOGICAL 0/0 (proto_version '1', publication_names {})")
        await stream.start(command.format(sql.Identifier(self._slot.name), ",".join(self._slot.publications.values())))
        self._status.state = SourceState.FOLLOWING
        async with task_group() as tasks:
            tasks.start_soon(self._watch_catalog)
            await self._apply_stream(stream)
            await stream.finish()
            raise UnavailableError("PostgreSQL has ended the replication stream")

    async def _apply_stream(self, stream: CopyStream) -> None:
        parser = self._parser
        with self._engine.budget.requests.take(0) as memory:
            while stream.is_open:
                began = anyio.current_time()
                is_drained = await self._engine.runtime.compute(lambda: self._receive(stream))
                commit_time_s = parser.commit_time_s
                memory.resize(_COPIES_IN_MEMORY * parser.size)
                await self._apply_changes()
                memory.resize(parser.size)
                self._report_lag(commit_time_s)
                if not stream.is_open:
                    return
                await self._confirm(stream)
                if is_drained:
                    # The rest of a large transaction is on its way, so that is taken without a pause.
                    if commit_time_s is not None or not parser.is_in_transaction:
                        await anyio.sleep_until(began + _ROUND_S)
                    await stream.wait_readable()

    def _receive(self, stream: CopyStream) -> bool:
        """Parse one round's messages, and return whether they were all that has arrived.

        Changes that the parser drops count towards the limit too, so that a round always ends.
        """
        received = 0
        while stream.is_open and max(received, self._parser.size) < self._round_bytes_max:
            frames = stream.receive()
            if not frames:
                return True
            self._parser.feed(frames)
            received += sum(map(len, frames))
        return False

    async def _apply_changes(self) -> None:
        changes = self._parser.take()
        await map_concurrently(lambda oid: self._tables[oid].apply(changes[oid], self._catalog), changes)
        self._status.rows += sum(map(len, changes.values()))

    def _report_lag(self, commit_time_s: float | None) -> None:
        if commit_time_s is not None:
            self._status.lag_s = max(0.0, self._engine.runtime.now_ms() / 1000 - commit_time_s)
            self._changed_at = anyio.current_time()
        elif anyio.current_time() - self._changed_at >= _IDLE_S and not self._parser.is_in_transaction:
            self._status.lag_s = 0.0

    async def _confirm(self, stream: CopyStream) -> None:
        """Keepalives move the end too, so the slot advances while the tables are idle, with nothing written here."""
        end = self._parser.end
        if end > self._confirmed or self._parser.wants_feedback or anyio.current_time() - self._confirmed_at >= _IDLE_S:
            await stream.send(feedback(end, self._engine.runtime.now_ms() / 1000))
            self._confirmed = end
            self._confirmed_at = anyio.current_time()
            self._parser.wants_feedback = False
            if end:
                self._status.position = format_lsn(end)
                self._status.position_number = end

    async def _watch_catalog(self) -> None:
        """Look at a few tables at a time, for what the stream is silent about."""
        edits = {table: table.position.edits for table in self._tables.values()}
        in_turn = cycle(self._tables.values())
        while True:
            for table in islice(in_turn, min(len(self._tables), _WATCHED_AT_ONCE)):
                upstream = await describe(self._catalog, table.upstream.name)
                table.check_upstream(upstream)
                # A crash of PostgreSQL resets its statistics to zero.
                if not upstream.has_identity and upstream.edits not in (edits[table], 0):
                    raise table.broken(NO_KEY)
                edits[table] = upstream.edits
            if self._confirmed:
                self._status.backlog = max(0, await self._slot.log_end() - self._confirmed)
            await anyio.sleep(_WATCH_INTERVAL_S)
