"""A table between two restarts: one schema, one ownership, one context, and the stages that work on them.

Recovery:

1. Replay the log's records beyond the snapshot's offset, committing whenever memory fills.
2. Write the last record again and sync it. It may have been read from the page cache, and never have reached the disk.
3. Serve. The first commit runs in the background, so a warehouse that is full or out of reach stops no read.
"""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial

from anyio.abc import TaskGroup

from rtd.engine.commands import Command
from rtd.engine.committer import Committer, patient
from rtd.engine.ledger import LOSS_PROPERTY, Ledger
from rtd.engine.monitor import Monitor
from rtd.engine.ownership import Owned, Ownership, check_version, check_writable, log_of, policy_of
from rtd.engine.pipeline import Pipeline, overhead_of
from rtd.engine.shared import Shared
from rtd.engine.upkeep import Schedule, Upkeep
from rtd.engine.watcher import Watcher
from rtd.lake.versions import VersionSet
from rtd.realtime import ArrowRealtimeStore, RealtimeContext, RealtimeWriter
from rtd.rows.batches import size_of
from rtd.rows.evolution import evolve_batch
from rtd.wal import DamagedLogError, DiskFullError, Log


@dataclass(frozen=True)
class Stages:
    """What a table has while we hold its log and may write it."""

    pipeline: Pipeline
    committer: Committer
    upkeep: Upkeep


class Session:
    """The table's owner makes, starts and closes it. Its tasks live in the owner's task group, and end together.

    Its schema and its ownership never change: whatever changes either ends the session, and so does any failure.
    Callers only read it. `Pipeline` and `Committer` say who moves the two offsets.
    """

    def __init__(
        self,
        versions: VersionSet,
        ownership: Ownership,
        watcher: Watcher,
        schedule: Schedule,
        shared: Shared,
        monitor: Monitor,
        tasks: TaskGroup,
    ) -> None:
        self.schema = versions.schema
        self.ownership = ownership
        # The daemon commits early instead of spilling, so it ignores the table's option for that.
        stores = partial(ArrowRealtimeStore, keeps_bounds=self.schema.options.store_stats, runtime=shared.runtime)
        self.context = RealtimeContext(versions, stores)
        self.ledger = Ledger(versions.version.properties)
        self._versions = versions
        self._watcher = watcher
        self._monitor = monitor
        self._tasks = tasks
        self._budget = shared.budget
        policy = policy_of(ownership)
        name = log_of(ownership)
        self._log = shared.logs.open(name) if name else None
        self.writer = None
        if not versions.write_obstacle():
            self.writer = RealtimeWriter(self.context, tasks=tasks, policy=patient(policy))
        self.stages: Stages | None = None
        if self._log and self.writer:
            context = self.context
            writer = self.writer
            log = self._log
            pipeline = Pipeline(context, writer, log, self.ledger, shared, monitor, self._note_progress)
            committer = Committer(versions, context, writer, log, pipeline, policy, shared, monitor)
            upkeep = Upkeep(versions, context, committer, policy, schedule, shared, monitor, watcher.confirm)
            self.stages = Stages(pipeline, committer, upkeep)

    @property
    def watermark(self) -> int:
        """Where the acknowledged rows end."""
        return self.stages.pipeline.watermark if self.stages else self.context.durable_offsets.end

    @property
    def committed(self) -> int:
        """Where the rows that other engines can see end."""
        return self.stages.committer.committed if self.stages else self.context.durable_offsets.end

    @property
    def log_bytes(self) -> int:
        return self._log.size if self._log else 0

    @property
    def is_idle(self) -> bool:
        """Whether closing the table would interrupt nothing, and leave nothing undone."""
        versions = self._versions
        if self.context.has_open_views or versions.oldest_pin:
            return False
        has_damage = self.stages and (versions.failed_lifts or versions.failed_compactions)
        if self._monitor.problems() or has_damage or LOSS_PROPERTY in versions.version.properties:
            return False  # A closed table shows no problem.
        stages = self.stages
        return stages is None or (stages.pipeline.is_idle and stages.committer.is_idle and stages.upkeep.is_idle)

    def is_stuck(self) -> bool:
        """Whether the table cannot commit just now, so that its memory will not soon be free."""
        return bool(self._versions.files.storage.stall() or (self.stages and self.stages.committer.is_backing_off))

    async def recover(self, make_room: Callable[[], None], *, abandons_damaged_log: bool) -> str | None:
        """Replay the log. Returns why it must be set aside, if it must; what could be replayed is then committed.

        `make_room` is called before each record that does not fit in the buffers.
        """
        if self._log is None:
            self._monitor.uncommitted_since = None
            return None
        check_version(self._versions)
        try:
            fault = await self._replay(self._log, make_room)
        except DamagedLogError:
            if not abandons_damaged_log:
                raise
            fault = "it is damaged, and a takeover was asked for"
        if self.stages is None:
            await self._log.trim(self.watermark)
        elif fault:
            await self.stages.committer.commit()
        else:
            try:
                await self._log.secure()
            except DiskFullError:  # Then only a commit can make sure that what is served cannot be lost.
                await self.stages.committer.commit()
        return fault

    async def _replay(self, log: Log, make_room: Callable[[], None]) -> str | None:
        async with aclosing(log.replay()) as records:
            async for schema, record in records:
                if record.end <= self.watermark:
                    continue
                if record.offset != self.watermark:
                    return f"it goes on from offset {record.offset}, but the table's rows end at {self.watermark}"
                check_writable(self._versions)
                assert self.stages
                if schema.id != self.schema.id:  # Another engine altered the table.
                    rows = evolve_batch(record.changes.rows, schema.by_id, self.schema.fields)
                    record = replace(record, changes=replace(record.changes, rows=rows))
                size = size_of(record.changes.rows) + overhead_of(record.changes.rows)
                if self._budget.buffers.used + size > self._budget.buffers.limit:
                    make_room()
                if self._outgrows_memory(size) and self.stages.committer.needs_flush:
                    await self.stages.committer.commit()
                self.stages.pipeline.publish(record)
        return None

    def _outgrows_memory(self, size: int) -> bool:
        """A commit needs storage, so whatever a run with this budget could have admitted is served without one.

        That is the share for one table, and the overdraft for all, with a margin for rows that are batched otherwise.
        """
        buffers = self._budget.buffers
        is_too_large = self.context.building_bytes + size > buffers.limit
        return is_too_large or buffers.used + size > self._budget.buffers_ceiling + buffers.limit // 16

    def start(self, commit_delay_s: float) -> None:
        self._tasks.start_soon(self._watcher.run, self._log is not None, lambda: self.watermark > self.committed)
        if stages := self.stages:
            stages.committer.begin(commit_delay_s)
            self._tasks.start_soon(stages.committer.run, stages.upkeep.outruns_compaction)
            if isinstance(self.ownership, Owned):
                self._tasks.start_soon(stages.pipeline.run)
                self._tasks.start_soon(stages.upkeep.run)
            else:
                self._tasks.start_soon(stages.upkeep.run_before_claim)

    def close(self) -> list[Command]:
        """Free everything, once the tasks have ended. Returns the commands that they have left unanswered."""
        self.context.close()
        if self._log:
            self._log.close()
        stages = self.stages
        return (
            [*stages.pipeline.take_back(), *stages.committer.take_back(), *stages.upkeep.take_back()] if stages else []
        )

    def _note_progress(self) -> None:
        assert self.stages
        if self._monitor.uncommitted_since is None:
            self._watcher.note_uncommitted_rows()
        self.stages.committer.note_progress()
