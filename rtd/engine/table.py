"""A running table, as its callers see it. They read its state and post commands, so any call may be cancelled."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio
import pyarrow as pa

from rtd.budget import Reservation
from rtd.codecs.casting import plain_form
from rtd.engine import lookups, reporting
from rtd.engine.commands import (
    Alter,
    Commit,
    Compact,
    Repair,
    Replace,
    SchemaChangedError,
    Sequences,
    Survey,
    Takeover,
    Unchecked,
    Write,
    WriteResult,
)
from rtd.engine.feed import ChangeFeed
from rtd.engine.monitor import BRIEFLY_S, Part
from rtd.engine.ownership import Owned, check_free, check_writable, log_of
from rtd.engine.pipeline import overhead_of
from rtd.engine.running import RunningTable
from rtd.engine.session import Session
from rtd.engine.state import Closed, Failed, Serving, refusal
from rtd.errors import (
    ConflictError,
    CorruptionError,
    InvalidInputError,
    RtdError,
    TooLargeError,
    UnavailableError,
    UnsupportedError,
)
from rtd.format.alteration import altered
from rtd.format.schema import TableSchema
from rtd.lake.check import check_table
from rtd.realtime import ScanPlan, TableView
from rtd.rows.batches import copied, empty, size_of
from rtd.rows.changes import Changes
from rtd.tasks import map_concurrently
from rtd.units import KIB, MIB, format_size

PRODUCER_LENGTH_MAX = 200
_UNCHECKED_BYTES_MAX = 2 * KIB
_SMALL_WRITE_BYTES = 64 * KIB
_LOOKUP_AGE_S_MAX = 0.1
_FOLLOWER_AGE_S_MAX = 10.0
_COMMITS_AHEAD_MAX = 3
_PAUSED_COMMIT_BYTES = MIB
_DAMAGE_SHOWN_S = 3600.0

# The deadlines. That for a table's recovery is the setting `write_wait`.
_SYNC_WAIT_S = 35.0
_LOOK_WAIT_S = 40.0
_COMMAND_WAIT_S = 600.0
_REWRITE_WAIT_S = 86400.0


class Table:
    """It holds none of the table's state, and may be kept for as long as the table exists."""

    def __init__(self, running: RunningTable) -> None:
        self.name = running.name
        self._running = running
        self._versions = running.versions
        self._shared = running.shared
        self._lookups = lookups.JoinedLookups(self._find_alone)

    @property
    def schema(self) -> TableSchema:
        return self._versions.schema

    # Writing.

    async def write(
        self,
        data: pa.Table | pa.RecordBatch,
        *,
        delete: bool = False,
        producer: str | None = None,
        sequence: int | None = None,
        first_sequence: int | None = None,
        position: tuple[str, str] | None = None,
        if_offset: int | None = None,
        borrowed: bool = False,
    ) -> WriteResult:
        """Returns once the rows are in the log on disk and readable. If cancelled, they land whole or not at all.

        `position` is a source's name and how far it has read. It is stored with the rows, which may then be none.
        With `first_sequence` the request stands for a range of sequences, and is a duplicate unless all are new.
        With `if_offset` it raises `OffsetMovedError` unless the table's rows still end there.
        Data that is `borrowed` may change after the return, so it is copied.
        """
        sequences = _sequences(producer, sequence, first_sequence)
        while True:
            session = await self._serving()
            changes = await self._checked(data, session, delete, borrowed)
            rows = changes.rows.num_rows
            if not rows and position is None:
                return WriteResult(0, session.watermark, losses=self._shared.logs.losses(self.name))
            reservation = await self._room_for(changes.rows)
            write = Write(changes, rows, session.schema, reservation, sequences, position, if_offset)
            self._running.post(write)
            try:
                return await write.reply.wait(self._shared.settings.write_wait_s + _SYNC_WAIT_S, self._write_is_late)
            except SchemaChangedError:
                continue

    async def commit_write(self, result: WriteResult) -> None:
        """Returns once other engines can see the rows of a write."""
        try:
            await self._perform(Commit(result.offset - result.rows, result.offset, result.losses))
        except RtdError as error:
            # Whatever the cause, a 4xx would say that nothing was kept.
            kind = CorruptionError if isinstance(error, CorruptionError) else UnavailableError
            raise kind(f"the rows are in the log, but not committed: {error}") from error

    async def _checked(
        self, data: pa.Table | pa.RecordBatch, session: Session, delete: bool, borrowed: bool
    ) -> Changes | Unchecked:
        """Check the rows in the caller's task, beside other writes. A few plain ones are left to the pipeline."""
        if not isinstance(session.ownership, Owned) or session.writer is None:
            check_writable(self._versions)
            check_free(session.ownership, self.name)
        writer = session.writer
        assert writer
        if isinstance(data, pa.Table) and len(batches := data.to_batches()) == 1:
            data = batches[0]
        size = data.get_total_buffer_size()
        form = plain_form(data.schema, session.schema)
        is_few = size <= _UNCHECKED_BYTES_MAX and isinstance(data, pa.RecordBatch) and 0 < data.num_rows <= size
        if is_few and form is not None and not delete and not borrowed:
            return Unchecked(data, form)

        def check() -> Changes:
            changes = writer.check(data, delete=delete)
            return Changes(copied(changes.rows), changes.kinds) if borrowed else changes

        # Rows that need no cast are only read through, which is far quicker than the work that sizes stand for.
        return await self._shared.runtime.compute(check, size // (1 if form is None else 32))

    async def _room_for(self, rows: pa.RecordBatch) -> Reservation:
        """A write may wait here through a restart, so it asks the table about its memory, and never one session."""
        running = self._running
        budget = self._shared.budget
        size = size_of(rows)
        if size > budget.request_bytes_max:
            limit = format_size(budget.request_bytes_max)
            raise TooLargeError(f"the rows take {format_size(size)}, and the limit for one request is {limit}")
        await self._shared.logs.space.wait_for_room(size)
        size += overhead_of(rows)
        buffers = budget.buffers
        # A table that holds next to nothing may overdraw a little, so that a busy or stuck one cannot keep it out.
        is_modest = size <= _SMALL_WRITE_BYTES and 100 * (running.memory_bytes() + size) <= buffers.limit
        if is_modest and buffers.used + size <= budget.buffers_ceiling and not self._versions.files.storage.fault:
            return buffers.take(size)
        return await buffers.reserve(size, running.is_stuck, running.headroom_bytes)

    def _write_is_late(self) -> RtdError:
        cause = reporting.problem(self._running)
        if cause is None:
            cause = "the log's disk is slow"
            self._running.monitor.report(Part.LOG, cause, BRIEFLY_S)
        return UnavailableError(f"the write to {self.name} may or may not have been kept: {cause}")

    async def progress(self, producer: str) -> int | None:
        """The last sequence of this producer that is durable."""
        last = (await self._serving()).ledger.last_write(producer)
        return last.sequence if last else None

    async def producer_horizon(self) -> int:
        """No named producer that wrote at or after this offset has been forgotten to make room for others."""
        return (await self._serving()).ledger.horizon

    async def position(self, source: str) -> str | None:
        return (await self._serving()).ledger.positions.get(source)

    # Commands.

    async def commit(self, offset: int | None = None) -> int | None:
        """Returns the snapshot's id once other engines can see every row below `offset`, by default all so far."""
        losses = self._shared.logs.losses(self.name)
        session = await self._serving()
        return await self._perform(Commit(0, session.watermark if offset is None else offset, losses))

    async def compact(self) -> int | None:
        """Commit, and then merge every bucket into one run without dead rows or tombstones."""
        await self._commit_what_can_be()
        return await self._perform(Compact(), _REWRITE_WAIT_S)

    async def repair(self) -> list[str]:
        """Take the files that cannot be read out of the table, with their rows, and return their names."""
        await self._serving()
        survey = Survey()
        await self._perform(survey, _REWRITE_WAIT_S)
        command = Repair(survey.damaged)
        if survey.damaged:
            await self._commit_ahead()
            await self._perform(command, _REWRITE_WAIT_S)
        await self._commit_what_can_be()  # This lifts what the files kept from other engines.
        return command.discarded

    async def alter(self, changes: object) -> None:
        """Apply all of the changes or none."""
        session = await self._serving()
        check_writable(self._versions)
        check_free(session.ownership, self.name)
        altered(session.schema, changes, 0)  # One that is refused should disturb nothing.
        await self._commit_ahead()
        await self._perform(Alter(changes))

    async def truncate(self, position: tuple[str, str] | None = None) -> None:
        """Remove every row, in a snapshot of its own."""
        await self._commit_ahead()
        await self._perform(Replace(position))

    async def takeover(self) -> int | None:
        """Claim the table whoever owns it. What that owner has not committed stays in its log."""
        if not self._versions.files.storage.backend.creates_atomically:
            raise UnsupportedError(
                "this storage cannot create a file only if it is absent, so it cannot fence an owner"
            )
        return await self._perform(Takeover())

    async def _commit_what_can_be(self) -> None:
        losses = self._shared.logs.losses(self.name)
        watermark = (await self._serving()).watermark
        await self._perform(Commit(watermark, watermark, losses))

    async def _commit_ahead(self) -> None:
        """Before a command that pauses writes for a commit, commit all but a small rest while they go on.

        If that does not work, the command meets the same fault and reports it.
        """
        storage = self._versions.files.storage
        with anyio.move_on_after(_COMMAND_WAIT_S):
            for _ in range(_COMMITS_AHEAD_MAX):
                session = await self._serving()
                if session.context.memory_bytes <= _PAUSED_COMMIT_BYTES or storage.stall():
                    return
                watermark = session.watermark
                commit = Commit(watermark, watermark, self._shared.logs.losses(self.name), is_urgent=True)
                self._running.post(commit)
                while not commit.reply.is_given and not storage.stall():
                    with anyio.move_on_after(1), suppress(RtdError):
                        await commit.reply.wait()

    async def _perform(
        self, command: Commit | Compact | Survey | Repair | Alter | Replace | Takeover, wait_s: float = _COMMAND_WAIT_S
    ) -> int | None:
        def too_late() -> RtdError:
            cause = reporting.problem(self._running) or "it is slow"
            return UnavailableError(f"the {type(command).__name__.lower()} of {self.name} is not done yet: {cause}")

        self._running.post(command)
        try:
            return await command.reply.wait(wait_s, too_late)
        finally:
            command.reply.succeed(None)  # If the caller has left, a command that has not begun need not.

    # Reading.

    @asynccontextmanager
    async def view(self, snapshot: int | None = None, committed: bool = False) -> AsyncIterator[TableView]:
        """Every acknowledged row, fixed until the block ends. It holds no task, so another task may end it."""
        try:
            with await self._pin(await self._serving(), snapshot, committed) as view:
                yield view
        except CorruptionError as error:
            self._report_damage(error)
            raise

    @asynccontextmanager
    async def scan(
        self,
        where: str | None = None,
        columns: Sequence[str] | None = None,
        limit: int | None = None,
        snapshot: int | None = None,
        committed: bool = False,
    ) -> AsyncIterator[ScanPlan]:
        async with self.view(snapshot, committed) as view, view.scan(where, columns, limit) as plan:
            yield plan

    async def count(self, where: str | None = None, *, committed: bool = False) -> int:
        async with self.view(committed=committed) as view:
            return await view.count(where)

    def find(self, keys: pa.Table | pa.RecordBatch) -> AsyncGenerator[pa.RecordBatch, None]:
        """The rows that have these keys, in at least one batch. Close the generator when done.

        Only another engine's commit may be missed, for the time between two looks at storage.
        """
        if self._lookups.is_first_in_turn():
            return self._find_alone(keys)
        return self._find_in_company(keys)

    async def _find_in_company(self, keys: pa.Table | pa.RecordBatch) -> AsyncGenerator[pa.RecordBatch, None]:
        schema = (await self._serving(_LOOKUP_AGE_S_MAX)).schema
        if (rows := await self._lookups.join(keys, schema)) is not None:
            yield rows
            return
        async with aclosing(self._find_alone(keys)) as batches:
            async for batch in batches:
                yield batch

    async def _find_alone(self, keys: pa.Table | pa.RecordBatch) -> AsyncGenerator[pa.RecordBatch, None]:
        try:
            with await self._pin(await self._serving(_LOOKUP_AGE_S_MAX)) as view:
                is_empty = True
                async with aclosing(view.lookup(keys)) as batches:
                    async for batch in batches:
                        is_empty = False
                        yield batch
                if is_empty:
                    yield empty(view.schema.arrow)
        except CorruptionError as error:
            self._report_damage(error)
            raise

    async def row_at_once(self, key: Mapping[str, object]) -> pa.RecordBatch | None:
        """What `find` would give for one key, if it is in memory or cached. Otherwise it is `None`: use `find`."""
        with await self._pin(await self._serving(_LOOKUP_AGE_S_MAX)) as view:
            return await view.row_at_once(key)

    async def lookup(self, keys: pa.Table | pa.RecordBatch) -> pa.Table:
        """All that `find` gives."""
        return pa.Table.from_batches([batch async for batch in self.find(keys)])

    @asynccontextmanager
    async def changes(
        self, start: int | None = None, *, initial: bool = False, follow: bool = True
    ) -> AsyncIterator[ChangeFeed]:
        """Every acknowledged change from offset `start`, by default from now. `initial` puts the current rows first."""
        if initial and start is not None:
            raise InvalidInputError("follow either from an offset or with the current rows first, not both")
        session = await self._serving()
        now = session.watermark
        if start is not None and not 0 <= start <= now:
            raise ConflictError(f"offset {start} is not in table {self.name}, whose changes end at {now}")
        async with AsyncExitStack() as stack:
            first = None
            if initial:
                with await self._pin(session) as view:
                    first = await stack.enter_async_context(view.scan())
            serving = partial(self._serving, _FOLLOWER_AGE_S_MAX, owner_looks=False)
            offset = now if start is None else start
            feed = ChangeFeed(self._running, serving, session.schema, offset, None if follow else now, first)
            stack.push_async_callback(feed.close)
            if offset < now:
                feed.check_kept()
            yield feed

    async def describe(self) -> dict[str, Any]:
        """Answers for a failing table too, since this is where to learn why it fails."""
        if not isinstance(self._running.state.lifecycle, Failed) and not self._versions.files.storage.fault:
            try:
                await self._serving()
            except UnavailableError:
                if not reporting.problem(self._running):
                    raise
        return await reporting.describe(self._running)

    async def snapshots(self) -> list[dict[str, Any]]:
        metadata = self._versions.files.metadata
        snapshots = await map_concurrently(metadata.snapshot, await metadata.snapshot_ids(), 32)
        return [reporting.describe_snapshot(snapshot) for snapshot in snapshots if snapshot]

    async def check(self) -> list[str]:
        """Where the committed files break the format's rules. Reads all of them."""
        await self._serving()
        problems = await check_table(self._versions)
        if problems:
            self._report_damage(problems[0])
        else:
            self._running.monitor.clear(Part.READ)
            self._versions.failed_compactions.clear()
        return problems

    def _report_damage(self, cause: object) -> None:
        self._running.monitor.report(Part.READ, f"a read met damage: {cause}", _DAMAGE_SHOWN_S)

    async def _pin(self, session: Session, snapshot: int | None = None, committed: bool = False) -> TableView:
        return await TableView.pin(
            session.context, snapshot_id=snapshot, up_to=session.watermark, committed=committed, refresh=False
        )

    async def _serving(self, age_max_s: float = 0, *, owner_looks: bool = True) -> Session:
        """The session that serves the table, once the watcher has seen storage lately enough.

        For a table that we do not own, that is within `age_max_s`. Followers need no look at one that we do.
        """
        running = self._running
        watcher = running.watcher
        watcher.note_use()
        began = watcher.used_at
        look = None
        while True:
            lifecycle = running.state.lifecycle
            wait_s = self._shared.settings.write_wait_s
            if isinstance(lifecycle, Serving):
                has_log = log_of(lifecycle.session.ownership) is not None
                if look is None and has_log:
                    look = watcher.ask_as_owner() if owner_looks else 0
                elif look is None:
                    look = watcher.ask(age_max_s)
                if watcher.has_seen(look):
                    if look and not has_log:
                        watcher.check_last_look()
                    return lifecycle.session
                wait_s = _LOOK_WAIT_S
            elif isinstance(lifecycle, Closed):
                running.open()
            elif error := refusal(lifecycle, self.name):
                raise error
            with anyio.CancelScope(deadline=began + wait_s + (_LOOK_WAIT_S if look else 0)) as waiting:
                await running.monitor.changed.wait()
            if waiting.cancelled_caught:
                cause = self._versions.files.storage.fault or "it is recovering, or its storage is slow"
                raise UnavailableError(f"table {self.name} is out of service: {cause}")


def _sequences(producer: str | None, sequence: int | None, first: int | None) -> Sequences | None:
    if producer is None and sequence is None and first is None:
        return None
    if not producer or sequence is None:
        raise InvalidInputError("give a producer and a sequence together, or neither")
    if len(producer) > PRODUCER_LENGTH_MAX:
        raise InvalidInputError(f"a producer's name has at most {PRODUCER_LENGTH_MAX} characters")
    if not 0 <= sequence < 2**63:
        raise InvalidInputError(f"the sequence must be from 0 to {2**63 - 1}")
    if first is not None and not 0 <= first <= sequence:
        raise InvalidInputError("first_sequence must be from 0 to the sequence")
    return Sequences(producer, int(sequence if first is None else first), int(sequence))
