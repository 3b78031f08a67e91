"""A table as its callers see it: every write, read and operation that the engine offers begins here."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from typing import Any

import anyio
import pyarrow as pa

from rtd.budget import Reservation
from rtd.codecs.casting import plain_form
from rtd.engine import reporting
from rtd.engine.commands import (
    Alter,
    Claim,
    Commit,
    Compact,
    Drain,
    GuardedWrite,
    Operation,
    Repair,
    Replace,
    SchemaChangedError,
    Scrub,
    Sequences,
    Takeover,
    Unchecked,
    Write,
    WriteResult,
)
from rtd.engine.edits import TableEdits
from rtd.engine.feed import ChangeFeed, open_feed
from rtd.engine.lifecycle import Dropped, Failed, refusal
from rtd.engine.lookups import LookupBatcher
from rtd.engine.monitor import BRIEFLY_S, Component
from rtd.engine.ownership import Foreign, Owned, check_free, check_writable
from rtd.engine.pipeline import overhead_of
from rtd.engine.publishable import check_alter
from rtd.engine.running import RunningTable
from rtd.engine.session import TableSession
from rtd.engine.standing import Standing
from rtd.engine.table_jobs import TableJobs
from rtd.engine.tags import Tags
from rtd.errors import (
    CorruptionError,
    NotFoundError,
    RtdError,
    TooLargeError,
    UnavailableError,
    UnsupportedError,
)
from rtd.format.alteration import altered
from rtd.format.options import ICEBERG
from rtd.format.retention import wants_retention
from rtd.format.schema import TableSchema
from rtd.format.tagging import has_tagging
from rtd.iceberg.check import check_published
from rtd.iceberg.head import MetadataFile
from rtd.iceberg.pending_checks import Check
from rtd.lake.check import check_table
from rtd.realtime import ScanPlan, TableView
from rtd.rows.batches import Changes, copied, empty, size_of
from rtd.staging.area import StagingArea
from rtd.staging.deleting import DropPartitions
from rtd.tasks import map_concurrently
from rtd.units import KIB, MIB, format_size

_UNCHECKED_BYTES_MAX = 2 * KIB
_SMALL_WRITE_BYTES = 64 * KIB
_LOOKUP_AGE_S_MAX = 0.1
_COMMITS_AHEAD_MAX = 3
_PAUSED_COMMIT_BYTES = MIB
_DAMAGE_SHOWN_S = 3600.0

# How long a caller waits for each kind of answer. The setting `write_wait` bounds the wait for a table's recovery.
_SYNC_WAIT_S = 35.0
_COMMAND_WAIT_S = 600.0
_REWRITE_WAIT_S = 86400.0


class Table:
    """A handle that holds none of the table's state, and may be kept for as long as the table exists.

    Its methods run in the caller's task. They only read the running table and post commands to it, so any number of
    tasks may call them at once, and a cancelled call leaves nothing half done.
    """

    def __init__(self, running: RunningTable) -> None:
        self.name = running.name
        self.running = running
        self._versions = running.versions
        self._shared = running.shared
        self._lookups = LookupBatcher(self._find_alone)
        self.jobs = TableJobs(self)
        self.tags = Tags(self)
        self.edits = TableEdits(self)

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

        A `producer` numbers its writes by a rising `sequence`, so that a retry is recognised and kept only once.
        `position` is a source's name and how far it has read. It is stored with the rows, which may then be none.
        Such a write takes one offset all the same.
        With `first_sequence` the request stands for a range of sequences, and is a duplicate unless all are new.
        With `if_offset` it raises `OffsetMovedError` unless the table's rows still end there.
        Data that is `borrowed` may change after the return, so it is copied.
        """
        sequences = Sequences.of(producer, sequence, first_sequence)
        while True:
            session = await self.running.serving()
            changes = await self._check(data, session, delete, borrowed)
            rows = changes.rows.num_rows
            if not rows and position is None:
                return WriteResult(0, session.watermark, set_aside_count=self._shared.logs.set_aside_count(self.name))
            reservation = await self.reserve(changes.rows)
            write = Write(changes, rows, session.schema, reservation, sequences, position, if_offset)
            self.running.post(write)
            try:
                return await self.answer_to(write)
            except SchemaChangedError:  # The rows must be checked again, against the new schema.
                continue

    def answer_to(self, write: Write) -> Awaitable[WriteResult]:
        return write.reply.wait(self._shared.settings.write_wait_s + _SYNC_WAIT_S, self._write_is_late)

    async def commit_write(self, result: WriteResult) -> int | None:
        """Returns the snapshot's id once other engines can see the rows of a write."""
        try:
            return await self.perform(Commit(result.offset - result.rows, result.offset, result.set_aside_count))
        except RtdError as error:
            # Whatever the cause, a 4xx would say that nothing was kept.
            kind = CorruptionError if isinstance(error, CorruptionError) else UnavailableError
            raise kind(f"the rows are in the log, but not committed: {error}") from error

    async def _check(
        self, data: pa.Table | pa.RecordBatch, session: TableSession, delete: bool, borrowed: bool
    ) -> Changes | Unchecked:
        """Check and cast the rows in the caller's task. A few rows that need no cast are left to the pipeline."""
        if not isinstance(session.ownership, Owned) or session.writer is None:
            check_writable(self._versions)
            check_free(session.ownership, self.name)
        writer = session.writer
        assert writer  # Only a table that rtd cannot write has none.
        if isinstance(data, pa.Table) and len(batches := data.to_batches()) == 1:
            data = batches[0]
        size = data.get_total_buffer_size()
        form = plain_form(data.schema, session.schema)
        # Columns of nulls or of bits can hold very many rows in few bytes, so the rows are counted as well.
        is_few = size <= _UNCHECKED_BYTES_MAX and isinstance(data, pa.RecordBatch) and 0 < data.num_rows <= size
        if is_few and form is not None and not delete and not borrowed:
            return Unchecked(data, form)

        def check() -> Changes:
            changes = writer.check(data, delete=delete)
            return Changes(copied(changes.rows), changes.kinds) if borrowed else changes

        # Rows that need no cast are only read through. That is some 32 times quicker, and so counts for less.
        return await self._shared.runtime.compute(check, size // (1 if form is None else 32))

    def check_size(self, rows: pa.Table | pa.RecordBatch) -> int:
        """Return the size of the rows, unless they are too large for one request."""
        size = size_of(rows)
        limit = self._shared.budget.request_bytes_max
        if size > limit:
            raise TooLargeError(
                f"the rows take {format_size(size)}, and the limit for one request is {format_size(limit)}"
            )
        return size

    async def reserve(self, rows: pa.RecordBatch, *, is_holder: bool = False) -> Reservation:
        """Wait for log space and memory, and for a revision that holds the writes, unless the caller is that one.

        This is where writers stall when commits fall behind.
        """
        running = self.running
        budget = self._shared.budget
        size = self.check_size(rows)
        if running.hold.is_held and not is_holder:
            await running.hold.wait()
        await running.jobs.throttle.admit(rows.num_rows, is_large=size > _SMALL_WRITE_BYTES)
        await self._shared.logs.space.wait_for_room(size)
        size += overhead_of(rows)
        buffers = budget.buffers
        # A table that holds next to nothing may overdraw a little, so that a busy or stuck one cannot keep it out.
        is_modest = size <= _SMALL_WRITE_BYTES and 100 * (running.memory_bytes() + size) <= buffers.limit
        if is_modest and buffers.used + size <= budget.buffers_ceiling and not self._versions.files.storage.fault:
            reservation = buffers.take(size)
        else:
            reservation = await buffers.reserve(size, running.is_stuck, running.headroom_bytes)
        if running.hold.is_held and not is_holder:  # A hold has begun while the write was waiting.
            try:
                await running.hold.wait()
            except BaseException:
                reservation.release()
                raise
        return reservation

    def _write_is_late(self) -> RtdError:
        cause = reporting.problem(self.running)
        if cause is None:
            cause = "the log's disk is slow"
            self.running.monitor.report(Component.LOG, cause, BRIEFLY_S)
        return UnavailableError(f"the write to {self.name} may or may not have been kept: {cause}")

    async def progress(self, producer: str) -> int | None:
        """The last sequence of this producer that is durable."""
        last = (await self.running.serving()).ledger.last_write(producer)
        return last.sequence if last else None

    async def producer_horizon(self) -> int:
        """No named producer that wrote at or after this offset has been forgotten to make room for others."""
        return (await self.running.serving()).ledger.horizon

    async def position(self, source: str) -> str | None:
        """The position that came with this source's last durable write."""
        return (await self.running.serving()).ledger.positions.get(source)

    async def standing(self) -> Standing:
        """Where the table stands. This opens a closed table, and has storage polled as any read does."""
        return (await self.running.serving()).standing()

    def standing_if_open(self) -> Standing | None:
        """Where the table stands by memory alone, or `None` while it has no session. This does not count as use."""
        lifecycle = self.running.lifecycle
        if isinstance(lifecycle, Dropped):
            raise refusal(lifecycle, self.name)
        session = self.running.session
        return session.standing() if session else None

    # Commands.

    async def commit(self, offset: int | None = None) -> int | None:
        """Returns the snapshot's id once other engines can see every row below `offset`, by default all so far."""
        set_aside_count = self._shared.logs.set_aside_count(self.name)
        session = await self.running.serving()
        return await self.perform(Commit(0, session.watermark if offset is None else offset, set_aside_count))

    async def compact(self) -> int | None:
        """Commit, and then merge every bucket into one run without dead rows or tombstones."""
        await self.commit_despite_damage()
        return await self.perform(Compact(), _REWRITE_WAIT_S)

    async def repair(self) -> list[str]:
        """Take the files that cannot be read out of the table, with their rows, and return their names."""
        await self.running.serving()
        scrub = Scrub()
        await self.perform(scrub, _REWRITE_WAIT_S)
        command = Repair(scrub.damaged)
        if scrub.damaged:
            await self._commit_ahead()
            await self.perform(command, _REWRITE_WAIT_S)
        await self.commit_despite_damage()  # This lifts the rows that the damaged files kept from other engines.
        return command.discarded

    async def alter(self, changes: object, *, wait: bool = True) -> dict[str, Any] | None:
        """Apply all of the changes or none. A change of buckets is a job, whose document is returned."""
        session = await self.changeable()
        schema = altered(session.schema, changes, 0)  # Changes that will be refused should not bring about a commit.
        await check_alter(self.running, session.schema, schema)
        # The scheduler acts only on tables that we have claimed, and a start finishes the publishing of only those.
        if wants_retention(schema) or has_tagging(schema) or schema.options.iceberg or session.schema.options.iceberg:
            await self.perform(Claim())
        if schema.options.buckets != session.schema.options.buckets:
            return await self.jobs.rebucket(changes, wait=wait)
        await self._commit_ahead()
        await self.perform(Alter(changes))
        return None

    async def truncate(self, position: tuple[str, str] | None = None, if_offset: int | None = None) -> None:
        """Remove every row, in a snapshot of its own that takes one offset. `write` explains the arguments.

        This is for sources, so it does not wait for the table's jobs.
        """
        positions = dict([position] if position else [])
        sequences = Sequences.of_job(self._shared.runtime.uuid().replace("-", ""))
        change = DropPartitions(self._versions)
        await self._commit_ahead()
        await self.perform(Replace(change, StagingArea(self._versions), sequences, lambda _: positions, if_offset))

    async def takeover(self) -> int | None:
        """Claim the table whoever owns it. What that owner has not committed stays in its log."""
        if not self._versions.files.storage.backend.creates_atomically:
            raise UnsupportedError(
                "this storage cannot create a file only if it is absent, so it cannot fence an owner"
            )
        return await self.perform(Takeover())

    async def changeable(self) -> TableSession:
        """The table's session. It raises if rtd cannot write the table, or if another daemon owns it."""
        session = await self.running.serving()
        check_writable(self._versions)
        check_free(session.ownership, self.name)
        return session

    async def commit_despite_damage(self) -> int | None:
        """Commit, but raise no error for the rows that a damaged file keeps from other engines."""
        set_aside_count = self._shared.logs.set_aside_count(self.name)
        watermark = (await self.running.serving()).watermark
        return await self.perform(Commit(watermark, watermark, set_aside_count))

    async def _commit_ahead(self) -> None:
        """Before a command that pauses writes for a commit, commit all but a small rest while they go on.

        If that does not work, the command meets the same fault and reports it.
        """
        storage = self._versions.files.storage
        with anyio.move_on_after(_COMMAND_WAIT_S):
            for _ in range(_COMMITS_AHEAD_MAX):
                session = await self.running.serving()
                if session.context.memory_bytes <= _PAUSED_COMMIT_BYTES or storage.stall():
                    return
                watermark = session.watermark
                commit = Commit(watermark, watermark, self._shared.logs.set_aside_count(self.name), is_urgent=True)
                self.running.post(commit)
                while not commit.reply.is_given and not storage.stall():
                    with anyio.move_on_after(1), suppress(RtdError):
                        await commit.reply.wait()

    async def perform(self, command: Operation, wait_s: float = _COMMAND_WAIT_S) -> int | None:
        """Post a command and wait for its answer, and then until Iceberg's readers see what it has committed."""

        def too_late() -> RtdError:
            cause = reporting.problem(self.running) or "it is slow"
            return UnavailableError(f"the {type(command).__name__.lower()} of {self.name} is not done yet: {cause}")

        self.running.post(command)
        try:
            snapshot_id = await command.reply.wait(wait_s, too_late)
        finally:
            command.reply.succeed(None)  # If the caller has left, this withdraws a command that has not begun.
        if not isinstance(command, Drain | GuardedWrite):
            await self.running.published()
        return snapshot_id

    # Reading.

    @asynccontextmanager
    async def view(
        self, snapshot: int | None = None, committed: bool = False, as_of: int | str | None = None
    ) -> AsyncIterator[TableView]:
        """Every acknowledged row, or those of `as_of`, fixed until the block ends. Another task may end the block."""
        try:
            session = await self.running.serving()
            with await session.pin(snapshot, committed, as_of) as view:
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
        as_of: int | str | None = None,
    ) -> AsyncIterator[ScanPlan]:
        async with self.view(snapshot, committed, as_of) as view, view.scan(where, columns, limit) as plan:
            yield plan

    async def count(self, where: str | None = None, *, committed: bool = False, as_of: int | str | None = None) -> int:
        async with self.view(committed=committed, as_of=as_of) as view:
            return await view.count(where)

    def find(self, keys: pa.Table | pa.RecordBatch) -> AsyncGenerator[pa.RecordBatch, None]:
        """The rows that have these keys, in at least one batch. Close the generator when done.

        Only another engine's commit may be missed, for the time between two polls of storage.
        """
        if self._lookups.is_first_in_turn():
            return self._find_alone(keys)
        return self._find_batched(keys)

    async def _find_batched(self, keys: pa.Table | pa.RecordBatch) -> AsyncGenerator[pa.RecordBatch, None]:
        schema = (await self.running.serving(_LOOKUP_AGE_S_MAX)).schema
        if (rows := await self._lookups.join(keys, schema)) is not None:
            yield rows
            return
        async with aclosing(self._find_alone(keys)) as batches:
            async for batch in batches:
                yield batch

    async def _find_alone(self, keys: pa.Table | pa.RecordBatch) -> AsyncGenerator[pa.RecordBatch, None]:
        try:
            session = await self.running.serving(_LOOKUP_AGE_S_MAX)
            with await session.pin() as view:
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
        """What `find` would give for one key, if it is in memory or cached. After `None`, call `find`."""
        session = await self.running.serving(_LOOKUP_AGE_S_MAX)
        with await session.pin() as view:
            return await view.row_at_once(key)

    async def lookup(self, keys: pa.Table | pa.RecordBatch) -> pa.Table:
        """The rows that have these keys, as one table."""
        return pa.Table.from_batches([batch async for batch in self.find(keys)])

    def changes(
        self, start: int | None = None, *, initial: bool = False, follow: bool = True
    ) -> AbstractAsyncContextManager[ChangeFeed]:
        """Every acknowledged change from offset `start`, by default from now. `initial` puts the current rows first.

        Without `follow`, the feed ends with the changes that have been acknowledged so far.
        """
        return open_feed(self.running, start, initial, follow)

    # Inspecting.

    async def describe(self) -> dict[str, Any]:
        """The table's schema and figures. A failing table answers too, since this is where to learn why it fails."""
        if not isinstance(self.running.lifecycle, Failed) and not self._versions.files.storage.fault:
            try:
                await self.running.serving()
            except UnavailableError:
                if not reporting.problem(self.running):
                    raise
            if isinstance(self.running.ownership, Foreign):  # Only storage knows what the owner has published.
                await self.running.published()
        return await reporting.describe(self.running)

    async def iceberg(self) -> MetadataFile:
        """Iceberg's current metadata file. Raises `NotFoundError` if the table does not have the option."""
        if (await self.running.serving()).schema.options.iceberg is None:
            raise NotFoundError(f"table {self.name} is no Iceberg table, since it does not have the option {ICEBERG}")
        await self.running.published()
        return self.running.publisher.metadata_file()

    async def snapshots(self) -> list[dict[str, Any]]:
        metadata = self._versions.files.metadata
        snapshots = await map_concurrently(metadata.snapshot, await metadata.snapshot_ids(), 32)
        return [reporting.describe_snapshot(snapshot) for snapshot in snapshots if snapshot]

    async def check(self) -> list[str]:
        """Read all committed files, and return where they break the format's rules.

        Iceberg's own files are read too, and written anew if they are damaged.
        """
        await self.running.serving()
        self.running.publisher.request_attempt(Check.METADATA | Check.HISTORY | Check.TAGS)
        await self.running.published()
        problems = await check_table(self._versions)
        if problems:
            self._report_damage(problems[0])
        else:
            self.running.monitor.clear(Component.READ)
            self._versions.failed_compactions.clear()
        if self.schema.options.iceberg:
            problems += await check_published(self._versions)
        return problems

    def _report_damage(self, cause: object) -> None:
        self.running.monitor.report(Component.READ, f"a read met damage: {cause}", _DAMAGE_SHOWN_S)
