"""Carrying out a table's commands, one after another."""

import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import anyio

from rtd.engine.commands import (
    Alter,
    Claim,
    Close,
    Command,
    Commit,
    Drain,
    GuardedWrite,
    JobResult,
    Mailbox,
    Operation,
    Repair,
    Replace,
    SchemaChangedError,
    Stop,
    Takeover,
    UpkeepRequest,
    Write,
    offset_moved,
)
from rtd.engine.ledger import LOSS_PROPERTY
from rtd.engine.lifecycle import Closed, Restart, Stopped
from rtd.engine.monitor import BRIEFLY_S, Component, Monitor
from rtd.engine.ownership import Owned, Unowned, check_free, check_writable, claim, release
from rtd.engine.pipeline import overhead_of
from rtd.engine.publishable import check_enabling, check_swap
from rtd.engine.session import Stages, TableSession
from rtd.engine.settings import Shared
from rtd.errors import ConflictError, NotFoundError, RtdError, UnavailableError
from rtd.format.alteration import altered
from rtd.format.iceberg_rules import reuses_a_name
from rtd.format.schema import TableSchema
from rtd.format.snapshot import DurableOffsets
from rtd.lake.compaction import needs_lift
from rtd.lake.damage import discarding
from rtd.lake.version import TENURE_PROPERTY, Edit, Version, replacing
from rtd.lake.version_set import StaleError, VersionSet
from rtd.rows.batches import Changes, size_of
from rtd.staging.change import Swap

log = logging.getLogger(__name__)

_WRITES_PER_TURN = 256
_OUTAGE_S = 5
"""A command that needs a commit gives up, and lets writes go on, once storage has failed for this long."""
_PAUSE_S_MAX = 20
"""Such a command keeps writes waiting for at most this long, and a job or a repair for longer if it has much to do."""
_REPAIRED_ROWS_PER_S = 500_000
_BUCKET_BYTES = 256
"""Comparing the files of a bucket is about as much work as so many bytes of rows."""


class Dispatcher:
    """Takes commands out of a table's mailbox. Only the table's task calls it, and it lasts through restarts.

    It hands writes, commits and compactions on to the session's stages, which work side by side. It does the other
    commands itself, so no write is taken meanwhile. Those change the schema, the ownership or the offsets, all of
    which a session takes as given, so their functions return why the session must end.
    """

    def __init__(
        self, versions: VersionSet, mailbox: Mailbox, shared: Shared, monitor: Monitor, is_unused: Callable[[], bool]
    ) -> None:
        self.claimant = shared.runtime.uuid()
        """The id under which we claim the table. `rtd.engine.ownership` explains it."""
        self.rewrites = 0
        """How many snapshots may have changed or removed rows without the log."""
        self._name = versions.name
        self._versions = versions
        self._mailbox = mailbox
        self._shared = shared
        self._monitor = monitor
        self._is_unused = is_unused

    async def run(self, session: TableSession) -> Restart | Closed | Stopped:
        """Carry out commands until one ends the session. After a `StaleError`, the next session repeats the command."""
        claimant = self.claimant
        tenure = self._versions.version.properties.get(TENURE_PROPERTY)
        while True:
            command = await self._mailbox.peek()
            try:
                if ending := await self._carry_out(command, session):
                    return ending
            except (StaleError, NotFoundError):
                raise
            except RtdError as error:
                command.fail(error)
                if self.claimant != claimant or self._versions.version.properties.get(TENURE_PROPERTY) != tenure:
                    return Restart(reload=False)  # The command had changed the ownership before it failed.

    async def _carry_out(self, command: Command, session: TableSession) -> Restart | Closed | Stopped | None:
        if not isinstance(session.ownership, Owned) and self._needs_claim(command, session):
            return await self._claim(session)  # The command stays in the mailbox for the next session.
        match command:
            case Write():
                await self._write(session)
            case GuardedWrite():
                await self._guarded_write(command, session)
            case Drain():
                await self._drain(command, session)
            case Commit():
                self._commit(command, session)
            case UpkeepRequest():
                stages = session.writable_stages()
                self._mailbox.pop()
                stages.upkeep.request(command)
            case Alter():
                return await self._alter(command, session)
            case Replace():
                return await self._replace(command, session)
            case Repair():
                return await self._repair(command, session)
            case Claim() | Takeover():
                return await self._become_owner(command, session)
            case Close():
                return self._close(command, session)
            case Stop():
                return await self._stop(command, session)
        return None

    def _needs_claim(self, command: Command, session: TableSession) -> bool:
        if isinstance(command, Commit) and isinstance(session.ownership, Unowned) and session.writer:
            # An earlier owner may have stopped with rows that a damaged file kept from other engines.
            return session.committed > 0 and needs_lift(self._versions)
        return isinstance(command, Write | GuardedWrite | UpkeepRequest | Repair | Replace)

    async def _write(self, session: TableSession) -> None:
        """Hand the first write in the mailbox to the pipeline, together with those that directly follow it."""
        stages = session.stages or session.writable_stages()
        writes = self._mailbox.pop_writes(_WRITES_PER_TURN)
        for write in writes:
            if write.schema is not session.schema:
                write.fail(SchemaChangedError(f"table {self._name} has been altered"))
        stages.pipeline.submit([write for write in writes if write.schema is session.schema])
        if len(writes) == _WRITES_PER_TURN:
            await anyio.lowlevel.checkpoint()

    async def _guarded_write(self, command: GuardedWrite, session: TableSession) -> None:
        pipeline = session.writable_stages().pipeline
        await pipeline.drain()
        await command.check(pipeline.watermark)
        if not command.reply.is_given:
            command.write.if_offset = pipeline.watermark  # A restart may put the write back, behind others.
            command.is_handed_on = True
            pipeline.submit([command.write])
        self._succeed(command)

    async def _drain(self, command: Drain, session: TableSession) -> None:
        if session.stages:
            await session.stages.pipeline.drain()
        self._succeed(command)

    def _commit(self, command: Commit, session: TableSession) -> None:
        if command.set_aside_count != self._shared.logs.set_aside_count(self._name) or command.end > session.watermark:
            raise UnavailableError(f"table {self._name} was taken over before the commit, and its log is set aside")
        if session.stages:
            self._mailbox.pop()
            session.stages.committer.request(command)
            if command.is_urgent:
                session.stages.upkeep.cancel_blocking_compaction()
        else:
            self._succeed(command)

    async def _alter(self, command: Alter, session: TableSession) -> Restart:
        """The rows are committed first, so that a replay never crosses schemas."""
        check_writable(self._versions)
        check_free(session.ownership, self._name)
        schema = altered(session.schema, command.changes, self._shared.runtime.now_ms())
        if schema.options.buckets != session.schema.options.buckets:
            raise ConflictError(f"the buckets of {self._name} have just changed; nothing was altered, so try again")
        try:
            async with self._everything_committed(session):
                if schema.options.iceberg and not session.schema.options.iceberg:
                    await check_enabling(self._versions, schema)
                try:
                    await self._commit_schema(schema, session)
                except anyio.get_cancelled_exc_class():  # The next session must not make the same change again.
                    command.fail(UnavailableError(f"the alter of {self._name} may or may not have been made"))
                    raise
        except UnavailableError as error:
            # If the schema lands after all, it is taken in like another engine's.
            self._monitor.report(Component.ALTER, f"an alter failed: {error}", BRIEFLY_S)
            raise
        self._monitor.clear(Component.ALTER)
        self._succeed(command)
        return Restart(reload=False)

    async def _commit_schema(self, schema: TableSchema, session: TableSession) -> None:
        """A schema that needs a new Iceberg snapshot comes with an empty one of Paimon's, whose id that takes."""
        versions = self._versions
        is_published = versions.version.id and schema.options.iceberg and session.schema.options.iceberg
        if is_published and reuses_a_name(versions.files.schemas, session.schema.id, schema):
            await versions.commit(versions.version, Edit("COMPACT", schema=schema), session.policy)
        else:
            await versions.commit_schema(schema, session.policy)

    async def _replace(self, command: Replace, session: TableSession) -> Restart | None:
        versions = self._versions
        check_writable(versions)
        restart = None
        async with self._everything_committed(session, _PAUSE_S_MAX + command.spare_s):
            # The last session may have ended after the snapshot had been sent, and before the command was answered.
            command.result = session.ledger.earlier_job(command.sequences, versions.version.id)
            if command.result is None:
                if command.if_offset not in (None, session.watermark):
                    raise offset_moved(session.watermark, command.if_offset)
                with versions.pinned(versions.version.id):
                    plan = await command.change.plan(versions.version, session.schema)
                if isinstance(plan, Swap):
                    restart = await self._swap(plan, command, session)
                else:
                    command.write = self._log_plan(plan, command, session)
        self._succeed(command)
        return restart

    async def _swap(self, swap: Swap, command: Replace, session: TableSession) -> Restart | None:
        """Commit a staged change's files. If they are those that the table has, it takes no offset."""
        versions = self._versions
        runtime = self._shared.runtime
        work = partial(replacing, versions.version, swap.buckets)
        edit = await runtime.compute(work, _BUCKET_BYTES * len(swap.buckets))
        await check_swap(versions, swap.schema or session.schema, edit)
        is_fresh_start = command.positions is not None
        is_empty = not (edit.entries or edit.indexes or swap.schema or is_fresh_start)
        if is_empty and not command.may_be_resent:
            command.result = JobResult(swap.rows, session.watermark, versions.version.id)
            return None
        end = session.watermark + (is_fresh_start or (not is_empty and swap.schema is None))
        ledger = session.ledger.with_job(command.sequences, swap.rows, end, runtime.steady_ms())
        edit.kind = "COMPACT" if is_empty else swap.kind
        edit.schema = swap.schema
        edit.changelog = replacing(Version(), swap.changelog).entries
        if command.positions:
            ledger.positions.update(command.positions(replace(session.standing(), offset=end)))
        edit.properties = ledger.properties(runtime.steady_ms())
        if is_fresh_start:
            edit.properties = {**edit.properties, LOSS_PROPERTY: None}
        with command.area.publishing(swap.buckets, swap.changelog):
            await self._commit_at_an_offset(edit, end, session)
        versions.forget_dropped_damage()
        command.result = JobResult(swap.rows, end, versions.version.id)
        return Restart(reload=False)

    def _log_plan(self, changes: Changes, command: Replace, session: TableSession) -> Write:
        """Hand a staged change's rows to the pipeline, ahead of the writes that have been waiting."""
        # Those writes may hold all of the buffers, so this one must not wait for room.
        reservation = self._shared.budget.buffers.take(size_of(changes.rows) + overhead_of(changes.rows))
        write = Write(changes, changes.rows.num_rows, session.schema, reservation, command.sequences)
        session.writable_stages().pipeline.submit([write])
        return write

    async def _repair(self, command: Repair, session: TableSession) -> Restart:
        versions = self._versions
        check_writable(versions)
        # Lost deletion vectors are worked out again from all keys of their bucket, so large buckets get more time.
        rows = sum(file.rows for bucket in command.suspects for file in versions.version.bucket(bucket).files)
        async with self._everything_committed(session, _PAUSE_S_MAX + rows // _REPAIRED_ROWS_PER_S):
            edit, names = await discarding(versions.files, versions.version, command.suspects)
            # The names are noted first, since the snapshot may land even if the commit fails or is cut short.
            command.discarded = sorted({*command.discarded, *names})
            for name in names:
                log.warning("table %s: discarding %s, which cannot be read", self._name, name)
            if names:
                edit.properties = {LOSS_PROPERTY: "true"} if session.ledger.positions else {}
                await self._commit_at_an_offset(edit, session.watermark + 1, session)
        for bucket in command.suspects:
            versions.failed_lifts.pop(bucket, None)
            versions.failed_compactions.pop(bucket, None)
        self._monitor.clear(Component.READ)
        self._monitor.clear(Component.COMPACTION)
        self._succeed(command)
        return Restart(reload=False)

    async def _commit_at_an_offset(self, edit: Edit, end: int, session: TableSession) -> None:
        """A change to the rows that is not in the log takes one offset, so that no follower can pass it unaware.

        So `end` is one above the watermark, unless the edit changes no row.
        """
        edit.offsets = DurableOffsets({}, end)
        # If the snapshot landed late, it would take the offset of an acknowledged row. So until it is known to
        # have landed, the tenure counts as given up: claiming the next one shuts out a snapshot still on its way.
        claimant = self.claimant
        self.claimant = self._shared.runtime.uuid()
        sent = self._versions.snapshots_sent
        try:
            await self._versions.commit(self._versions.version, edit, session.policy)
            self.claimant = claimant
        finally:
            if self._versions.snapshots_sent == sent:  # No snapshot was sent, so none can land.
                self.claimant = claimant
            elif edit.kind != "APPEND" and end > session.watermark:
                self.rewrites += 1

    async def _become_owner(self, command: Claim | Takeover, session: TableSession) -> Restart | None:
        restart = None
        if not isinstance(session.ownership, Owned):
            restart = await self._claim(session, force=isinstance(command, Takeover))
        elif isinstance(command, Takeover) and not await self._versions.is_current():
            raise StaleError(f"table {self._name} has been changed by someone else")
        self._succeed(command)
        return restart

    async def _claim(self, session: TableSession, *, force: bool = False) -> Restart:
        """Begin a new tenure. If that fails, all writes that are waiting for it fail too, and none has been kept."""
        try:
            if not force:
                check_free(session.ownership, self._name)
            await self._shared.pacer.wait_for_turn(is_awaited=True)
            async with self._everything_committed(session):
                await claim(self._versions, self._shared.logs, self.claimant)
        except (StaleError, NotFoundError):
            raise
        except RtdError as error:
            if error.status >= 500:
                self._monitor.report(Component.CLAIM, str(error), BRIEFLY_S)
                self._monitor.changed.notify()
            for write in self._mailbox.waiting(Write):
                write.fail(error)
            raise
        return Restart(reload=False)

    def _close(self, command: Close, session: TableSession) -> Closed | None:
        self._succeed(command)
        return Closed() if self._is_unused() and session.is_idle and self._mailbox.is_empty else None

    async def _stop(self, command: Stop, session: TableSession) -> Stopped:
        if session.ownership.log:
            async with self._everything_committed(session, math.inf):
                # Publishing that fails or is slow must not prevent the release. It is logged, and a start catches up.
                wait_s_max = self._shared.settings.stop_timeout_s / 4
                failure = await session.publisher.publish_now(wait_s_max)
                oldest_published = session.publisher.oldest_snapshot_id
                await release(self._versions, self._shared.logs, session.ownership.log, oldest_published)
                if failure is None:
                    await session.publisher.publish_now(wait_s_max)
        self._succeed(command)
        return Stopped()

    def _succeed(self, command: Operation) -> None:
        command.reply.succeed(self._versions.version.id or None)

    @asynccontextmanager
    async def _everything_committed(self, session: TableSession, limit_s: float = _PAUSE_S_MAX) -> AsyncIterator[None]:
        """In the block the log is empty, and nothing else changes the table. A compaction may still write its files.

        Writes wait meanwhile, so the commit and the block are cut short with an error after `limit_s` in all.
        """
        with anyio.move_on_after(limit_s) as pause:
            if session.stages is None:
                yield
            else:
                await self._commit_and_lock(session.stages, waits_out_outage=limit_s == math.inf)
                try:
                    yield
                finally:
                    session.stages.committer.files_lock.release()
        if pause.cancelled_caught:
            cause = self._versions.files.storage.stall() or "storage is slow"
            raise UnavailableError(
                f"a change to {self._name} took over {limit_s} s, and may or may not have been made: {cause}"
            )

    async def _commit_and_lock(self, stages: Stages, *, waits_out_outage: bool) -> None:
        """Commit every write that has been handed on, and return with the files lock held."""
        await stages.pipeline.drain()
        watermark = stages.pipeline.watermark
        commit = Commit(watermark, watermark, self._shared.logs.set_aside_count(self._name), is_urgent=True)
        stages.committer.request(commit)
        failing_s = 0
        try:
            while True:
                stages.upkeep.cancel_blocking_compaction()
                with anyio.move_on_after(1):
                    await commit.reply.wait()
                    await stages.committer.files_lock.acquire()
                    return
                fault = self._versions.files.storage.stall()
                failing_s = failing_s + 1 if fault else 0
                if failing_s == _OUTAGE_S and not waits_out_outage:
                    raise UnavailableError(f"the rows of {self._name} must be committed first, and cannot be: {fault}")
        finally:
            commit.reply.succeed(None)  # This withdraws the request, if it is still open.
