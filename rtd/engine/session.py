"""A table between two restarts: one schema, one ownership, one set of memtables, and the tasks that work on them.

Every session begins with recovery:

1. Replay the log's records beyond the snapshot's offset, committing whenever memory fills.
2. Write the last record again and sync it. It may have been read from the page cache, and never have reached the disk.
3. Serve. The first commit runs in the background, so a warehouse that is full or out of reach stops no read.
"""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial

from anyio.abc import TaskGroup

from rtd.engine.commands import Command
from rtd.engine.committer import Committer
from rtd.engine.ledger import LOSS_PROPERTY, Ledger, stored_positions
from rtd.engine.monitor import Monitor
from rtd.engine.ownership import Foreign, Owned, Ownership, check_version, check_writable
from rtd.engine.pipeline import Pipeline, overhead_of
from rtd.engine.publisher import Publisher
from rtd.engine.settings import Shared
from rtd.engine.standing import Standing
from rtd.engine.upkeep import Schedule, Upkeep
from rtd.engine.watcher import Watcher
from rtd.lake.storage import RETRY_FOREVER
from rtd.lake.version import OUTSIDE_PROPERTY
from rtd.lake.version_set import CommitPolicy, VersionSet
from rtd.realtime import ArrowRealtimeStore, RealtimeContext, RealtimeWriter, TableView
from rtd.rows.batches import size_of
from rtd.rows.evolution import evolve_batch
from rtd.wal import DamagedLogError, DiskFullError, Log


@dataclass(frozen=True)
class Stages:
    """The workers that a session has if we hold the table's log and rtd can write the table."""

    pipeline: Pipeline
    committer: Committer
    upkeep: Upkeep


class TableSession:
    """The table's task makes, recovers, starts and closes it. Callers only read it.

    Its schema and its ownership never change. Whatever changes either ends the session, and so does an error in any of
    its tasks, which all live in `tasks`. The next session is then made from the snapshot and the log alone.
    """

    def __init__(
        self,
        versions: VersionSet,
        ownership: Ownership,
        watcher: Watcher,
        publisher: Publisher,
        schedule: Schedule,
        shared: Shared,
        monitor: Monitor,
        tasks: TaskGroup,
    ) -> None:
        self.schema = versions.schema
        self.ownership = ownership
        self.tasks = tasks
        self.publisher = publisher
        # The daemon commits early instead of spilling, so it ignores the table's option for that.
        stores = partial(ArrowRealtimeStore, keeps_bounds=self.schema.options.store_stats, runtime=shared.runtime)
        self.context = RealtimeContext(versions, stores)
        """The uncommitted rows."""
        self.ledger = Ledger(versions.version.properties)
        # A daemon takes in the commits of others by replaying its log on top of them, and never by rebasing.
        self.policy = CommitPolicy(ownership.log.tenure if ownership.log else None, rebases=False)
        self._versions = versions
        self._watcher = watcher
        self._monitor = monitor
        self._budget = shared.budget
        self._log = shared.logs.open(ownership.log) if ownership.log else None
        # A commit of rows waits out a storage outage, while writes go on.
        rows_policy = replace(self.policy, retry=RETRY_FOREVER)
        is_read_only = versions.write_obstacle()
        self.writer = None if is_read_only else RealtimeWriter(self.context, tasks=tasks, policy=rows_policy)
        """A table that we do not own has one too, to check the rows of the write that will claim it."""
        self.stages: Stages | None = None
        if self._log and self.writer:
            pipeline = Pipeline(self.context, self.writer, self._log, self.ledger, shared, monitor, self._on_progress)
            committer = Committer(self.context, self.writer, self._log, pipeline, rows_policy, shared, monitor)
            upkeep = Upkeep(self.context, committer, self.policy, schedule, watcher, publisher, shared, monitor)
            self.stages = Stages(pipeline, committer, upkeep)

    @property
    def watermark(self) -> int:
        """The offset at which the acknowledged rows end."""
        return self.stages.pipeline.watermark if self.stages else self.context.durable_offsets.end

    @property
    def committed(self) -> int:
        """The offset at which the rows that other engines can see end."""
        return self.stages.committer.committed if self.stages else self.context.durable_offsets.end

    @property
    def log_bytes(self) -> int:
        return self._log.size if self._log else 0

    @property
    def is_idle(self) -> bool:
        """Whether closing the table would interrupt nothing, and leave nothing undone."""
        versions = self._versions
        stages = self.stages
        if self.context.has_open_views or versions.oldest_pin or not self.publisher.is_idle:
            return False
        has_damage = stages and (versions.failed_lifts or versions.failed_compactions)
        if self._monitor.problems() or has_damage or LOSS_PROPERTY in versions.version.properties:
            return False  # Closing the table would hide the problem from the operator.
        return stages is None or (stages.pipeline.is_idle and stages.committer.is_idle and stages.upkeep.is_idle)

    def standing(self) -> Standing:
        properties = self._versions.version.properties
        ownership = self.ownership
        return Standing(
            offset=self.watermark,
            positions=dict(self.ledger.positions),
            committed_positions=stored_positions(properties),
            foreign_owner=(ownership.owner or "an unknown place") if isinstance(ownership, Foreign) else None,
            outside_snapshot=int(properties.get(OUTSIDE_PROPERTY, 0)),
        )

    def is_stuck(self) -> bool:
        """Whether the table cannot commit just now, so that its memory will not soon be free."""
        return bool(self._versions.files.storage.stall() or (self.stages and self.stages.committer.is_backing_off))

    def writable_stages(self) -> Stages:
        """The stages of a session that has a log. Raises `UnsupportedError` if rtd cannot write the table."""
        check_writable(self._versions)
        assert self.stages
        return self.stages

    def pin(
        self, snapshot: int | None = None, committed: bool = False, as_of: int | str | None = None
    ) -> Awaitable[TableView]:
        """A view of every acknowledged row. It takes no I/O, unless it is of a given snapshot, tag or time."""
        return TableView.pin(
            self.context, snapshot_id=snapshot, up_to=self.watermark, committed=committed, as_of=as_of, refresh=False
        )

    async def recover(self, make_room: Callable[[], None], *, abandons_damaged_log: bool) -> str | None:
        """Replay the log. If it must be set aside, commit what could be replayed and return the reason.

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
                await self._log.sync_tail()
            except DiskFullError:  # Then only a commit can make sure that what is served cannot be lost.
                await self.stages.committer.commit()
        return fault

    async def _replay(self, log: Log, make_room: Callable[[], None]) -> str | None:
        """Publish the records that the snapshot lacks. If they do not follow on from it, say so and stop."""
        async with aclosing(log.replay()) as records:
            async for schema, record in records:
                if record.end <= self.watermark:
                    continue
                if record.offset != self.watermark:
                    return f"it goes on from offset {record.offset}, but the table's rows end at {self.watermark}"
                stages = self.writable_stages()
                if schema.id != self.schema.id:  # Another engine altered the table.
                    rows = evolve_batch(record.changes.rows, schema.by_id, self.schema.fields)
                    record = replace(record, changes=replace(record.changes, rows=rows))
                size = size_of(record.changes.rows) + overhead_of(record.changes.rows)
                if self._budget.buffers.used + size > self._budget.buffers.limit:
                    make_room()
                if self._outgrows_memory(size) and stages.committer.needs_flush:
                    await stages.committer.commit()
                stages.pipeline.publish(record)
        return None

    def _outgrows_memory(self, size: int) -> bool:
        """Whether the replay has more rows than a run with this budget could have admitted.

        A commit needs storage, so a replay makes none below that. One table may fill the buffers, and all tables
        together may overdraw them. A sixteenth is added, because replayed rows are batched differently.
        """
        buffers = self._budget.buffers
        is_too_large = self.context.building_bytes + size > buffers.limit
        return is_too_large or buffers.used + size > self._budget.buffers_ceiling + buffers.limit // 16

    def start(self, commit_delay_s: float, publishing_delay_s: float) -> None:
        """Start the session's tasks, once it has recovered."""
        self.tasks.start_soon(self._watcher.run, self._log is not None, lambda: self.watermark > self.committed)
        # A table that rtd only reads is published too, unless a later rtd may have set options that this one misreads.
        may_write = not (isinstance(self.ownership, Foreign) or self.schema.options.faults)
        self.publisher.begin_session(may_write=may_write)
        self.tasks.start_soon(self.publisher.run, publishing_delay_s)
        if stages := self.stages:
            stages.committer.plan_first_commit(commit_delay_s)
            self.tasks.start_soon(stages.committer.run, stages.upkeep.is_compaction_behind)
            if isinstance(self.ownership, Owned):
                self.tasks.start_soon(stages.pipeline.run)
                self.tasks.start_soon(stages.upkeep.run)
            else:
                self.tasks.start_soon(stages.upkeep.run_before_claim)
        else:
            self.tasks.start_soon(self.publisher.sweep_periodically)

    def close(self) -> list[Command]:
        """Free everything, once the tasks have ended. Returns the commands that they have left unanswered."""
        self.context.close()
        if self._log:
            self._log.close()
        if self.stages is None:
            return []
        return [*self.stages.pipeline.take_unlogged(), *self.stages.committer.requests, *self.stages.upkeep.requests]

    def _on_progress(self) -> None:
        """The pipeline calls this when it has published rows, or has found the disk full."""
        assert self.stages
        if self._monitor.uncommitted_since is None:
            self._watcher.wake.notify()  # It polls far more often while the log holds uncommitted rows.
        self.stages.committer.note_progress()
