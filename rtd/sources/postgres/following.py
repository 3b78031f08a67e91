"""Applying a slot's stream to some tables."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import anyio
from psycopg import errors, sql

from rtd.backoff import Backoff
from rtd.errors import UnavailableError
from rtd.sources.postgres.connection import Connection, CopyStream
from rtd.sources.postgres.context import MirrorContext
from rtd.sources.postgres.pgoutput import Round, StreamParser, feedback
from rtd.sources.postgres.slot import AWAIT_RELEASE, Slot, format_lsn
from rtd.sources.postgres.table import MirroredTable
from rtd.tasks import map_concurrently, task_group

# A write costs about the same for one row as for hundreds, so a busy stream is taken no more often than this.
_ROUND_S = 0.05
_FEEDBACK_S = 1.0
# This ends a round whose messages take no memory, such as the empty transactions of PostgreSQL 14.
_READS_PER_ROUND_MAX = 2000
# Changes are held as messages, as text and as values at once.
_COPIES_IN_MEMORY = 3


class Follower(ABC):
    """Follows a slot for as long as one replication connection lasts. Subclasses say when to end, and what to confirm.

    One task receives and applies, in turns. A second answers the server meanwhile, which would hang up during a long
    write otherwise. They use the stream under `_streaming`.
    """

    def __init__(self, context: MirrorContext, slot: Slot, tables: Sequence[MirroredTable]) -> None:
        self.end = 0
        """The tables have been given all transactions that were committed before this LSN."""
        self._context = context
        self._slot = slot
        self._tables = tables
        self._round_bytes_max = context.engine.budget.request_bytes_max // 4
        self._parser = StreamParser(self._round_bytes_max)
        self._streaming = anyio.Lock(fast_acquire=True)
        self._waiting = anyio.CancelScope()
        self._confirmed = 0

    @abstractmethod
    def is_done(self) -> bool:
        """Whether to end once a round has been applied."""

    def confirmable(self) -> int:
        """The LSN before which the server may discard changes."""
        return 0

    def note(self, stretch: Round, *, is_in_transaction: bool) -> None:  # noqa: B027
        """This is called after each round."""

    async def run(self, connection: Connection) -> None:
        stream = await self._start(connection)
        # Until the slot was ours, someone else could move it.
        confirmed = await self._slot.confirmed()
        if confirmed is None:
            raise UnavailableError(f"the replication slot {self._slot.name} is lost")
        self._confirmed = confirmed
        self._parser.start_at(confirmed)
        try:
            for table in self._tables:
                table.join(self, confirmed)
            self._context.watch.hurry()
            async with task_group() as tasks:
                tasks.start_soon(self._answer, stream)
                await self._apply_stream(stream)
                tasks.cancel_scope.cancel()
        finally:
            for table in self._tables:
                table.leave(self)
        if not stream.is_open:
            await stream.finish()
            raise UnavailableError("PostgreSQL has ended the replication stream")

    async def _start(self, connection: Connection) -> CopyStream:
        """The server starts where the slot is, if that is later than what is asked for."""
        start = min((table.replica.reach for table in self._tables if table.replica), default=0)
        command = sql.SQL("START_REPLICATION SLOT {} LOGICAL {} (proto_version '1', publication_names {})").format(
            sql.Identifier(self._slot.name), sql.SQL(format_lsn(start)), ",".join(self._context.publications.names)
        )
        # Such a database holds any bytes. If the server checked them, one table's value would end the stream for all.
        if connection.info.parameter_status("server_encoding") == "SQL_ASCII":
            await connection.execute("SET client_encoding = SQL_ASCII")
        backoff = Backoff(AWAIT_RELEASE)
        while True:
            stream = CopyStream(connection)
            try:
                await stream.start(command)
                return stream
            except errors.ObjectInUse:
                await stream.finish()
                if not await backoff.pause():
                    raise

    async def _apply_stream(self, stream: CopyStream) -> None:
        parser = self._parser
        engine = self._context.engine
        with engine.budget.requests.take(0) as memory:
            while stream.is_open:
                began = anyio.current_time()
                async with self._streaming:
                    is_drained = await engine.runtime.compute(lambda: self._receive(stream))
                memory.resize(_COPIES_IN_MEMORY * parser.size)
                has_commit = await self._apply(parser.take())
                memory.resize(parser.size)
                if stream.is_open and parser.wants_feedback:
                    await self._send_feedback(stream)
                # A transaction that is too large for one round is finished first, or it might never be.
                if self.is_done() and (has_commit or not parser.is_in_transaction):
                    return
                if stream.is_open and is_drained:
                    with anyio.CancelScope() as self._waiting:
                        # The rest of a large transaction is on its way, so that is taken without a pause.
                        if has_commit or not parser.is_in_transaction:
                            await anyio.sleep_until(began + _ROUND_S)
                        await stream.wait_readable()

    def _receive(self, stream: CopyStream) -> bool:
        """Parse one round's messages, and return whether they were all that has arrived."""
        for _ in range(_READS_PER_ROUND_MAX):
            if not stream.is_open or self._parser.size >= self._round_bytes_max:
                break
            if not stream.receive(self._parser.feed):
                return True
        return False

    async def _apply(self, stretch: Round) -> bool:
        """Returns whether the round had a commit.

        Any migration of a table makes the server send its relation again. So if the catalog is looked at after each
        relation, no change is ever read under a definition that is older than it.
        """
        if stretch.migrations:
            sighting = await self._context.watch.seeing(stretch.migrations)
            await map_concurrently(
                MirroredTable.review, [table for table in self._tables if table.needs_review(sighting)]
            )
        affected = [table for table in self._tables if not table.try_to_pass(self, stretch)]
        await map_concurrently(lambda table: table.apply(self, stretch), affected)
        self.end = stretch.end
        self.note(stretch, is_in_transaction=self._parser.is_in_transaction)
        return stretch.commit_time_s is not None

    async def _answer(self, stream: CopyStream) -> None:
        due = 0.0
        while True:
            if self.is_done():
                self._waiting.cancel()
            if anyio.current_time() >= due or self.confirmable() > self._confirmed:
                due = anyio.current_time() + _FEEDBACK_S
                await self._send_feedback(stream)
            else:
                await self._context.changed.wait_until(due)

    async def _send_feedback(self, stream: CopyStream) -> None:
        async with self._streaming:
            # Some versions would move the slot back, and then claim to have changes that they have discarded.
            self._confirmed = max(self._confirmed, self.confirmable())
            if not stream.is_open:
                return
            now_s = self._context.engine.runtime.now_ms() / 1000
            received = self._parser.end
            await stream.send(feedback(received, self._confirmed, now_s))
            # The server goes by the last message in two things. It waits at a shutdown until all is confirmed, and it
            # may take a reader for its synchronous standby. It does neither for a reader that confirms nothing.
            await stream.send(feedback(received, 0, now_s))
            self._parser.wants_feedback = False


class CatchUp(Follower):
    """Brings new copies up to an LSN through their snapshot's own slot, so that the mirror's need not go back."""

    def __init__(self, context: MirrorContext, slot: Slot, tables: Sequence[MirroredTable], goal: int) -> None:
        super().__init__(context, slot, tables)
        self._goal = goal

    def is_done(self) -> bool:
        return self.end >= self._goal
