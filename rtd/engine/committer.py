"""Committing a table's rows: the steps of a commit, and when one is due."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import anyio

from rtd.engine.commands import Commit
from rtd.engine.monitor import Component, Monitor
from rtd.engine.pacer import PlaceInLine
from rtd.engine.pipeline import Pipeline
from rtd.engine.settings import Shared
from rtd.errors import CorruptionError
from rtd.format.buckets import BucketId
from rtd.lake import compaction
from rtd.lake.version_set import CommitPolicy
from rtd.realtime import RealtimeCommitProgress, RealtimeContext, RealtimeWriter
from rtd.tasks import Signal
from rtd.units import MIB
from rtd.wal import Log

_LIFT_RETRY_S = 300.0
_UNSORTED_BYTES_MAX = 64 * MIB
_THIN_BUCKET_BYTES = MIB
_SHARE_WORTH_A_COMMIT = 1000
"""While others wait for room, a table commits early if it holds one part in this many of the buffers."""
_CALM_BYTES_PER_S = MIB
_CALM_WAIT_S_MAX = 60.0


@dataclass(eq=False)
class CommitFailedError(Exception):
    """The session cannot go on, but the next one can serve at once."""

    error: Exception


class Committer:
    """Turns acknowledged rows into a snapshot, at the end of the commit interval or sooner if there is a need.

    Only `commit` moves `committed`. Recovery calls it before the committer's task starts, and after that only the task
    does. Other tasks ask for a commit through `request`, `note_progress` and `note_pressure`. Times are those of the
    event loop's clock.
    """

    def __init__(
        self,
        context: RealtimeContext,
        writer: RealtimeWriter,
        log: Log,
        pipeline: Pipeline,
        policy: CommitPolicy,
        shared: Shared,
        monitor: Monitor,
    ) -> None:
        self.committed = pipeline.watermark
        """The offset at which the rows that other engines can see end."""
        self.calm_at = anyio.current_time() + _CALM_WAIT_S_MAX
        """From when the writes leave time for compactions that can wait. Each commit puts it off, by its size."""
        self.files_lock = anyio.Lock(fast_acquire=True)
        """Whoever works out and publishes a change to the table's files holds this lock."""
        self.finished = Signal()
        """Notified after each commit."""
        self.requests: list[Commit] = []
        """The commands that wait for a commit."""
        self.touched: set[BucketId] = set()
        """The buckets that have new files. Upkeep empties it, as it takes them as candidates for compaction."""
        self._versions = context.versions
        self._context = context
        self._writer = writer
        self._log = log
        self._pipeline = pipeline
        self._policy = policy
        self._shared = shared
        self._monitor = monitor
        self._wake = Signal()
        self._place = PlaceInLine(shared.pacer)
        self._dirty_since: float | None = None
        """When the first row after the last commit's cut was published."""
        self._due = math.inf
        """When the next commit begins, if nothing asks for it sooner."""
        self._halfway = math.inf
        """When half of the commit interval is over, and the pacer is asked whether to begin early."""
        self._not_before = -math.inf
        """When the back-off after a failed commit ends."""
        self._has_leftovers = True
        """Whether an earlier session may have left a log to commit and trim, or files to lift."""
        self._unlifted: dict[BucketId, tuple[int, int, CorruptionError]] = {}
        """For each bucket that a damaged file keeps in level 0, the range of offsets that waits there, and why."""

    # The steps of a commit.

    async def commit(self) -> None:
        """Make every acknowledged row visible to other engines. Writes go on meanwhile, beyond the cut."""
        async with self.files_lock:
            # 1. Cut at the watermark. Nothing here waits, so the ledger and the log are cut at the same write.
            cut = self._pipeline.watermark
            properties = self._pipeline.ledger.properties(self._shared.runtime.steady_ms())
            self._dirty_since = None
            self._due = math.inf
            self._halfway = math.inf
            self._log.roll()
            progress: Sequence[RealtimeCommitProgress] = ()
            if cut > self.committed:
                self._put_off_calm()
                # 2. Seal the memtables at the cut, and flush them as level-0 files.
                progress = await self._writer.prepare_commit_with_progress(cut)
                # 3. Commit the files, the cut and the ledger in one snapshot. The log is then no longer needed.
                await self._writer.commit_with_progress(progress, lift=False, up_to=cut, properties=properties)
                # 4. Free the memtables that the snapshot covers.
                await self._writer.refresh_committed_snapshot()
                self.touched.update(entry.bucket for part in progress for entry in part.files)
                self._monitor.counters.commits += 1
            # 5. Where other engines skip level 0, lift the files out of it, by a second snapshot.
            await self._lift(progress)
            # 6. Take the segments below the cut out of the log.
            await self._log.trim(cut)
        self.committed = cut
        self._has_leftovers = False
        self._monitor.uncommitted_since = self._dirty_since
        self._monitor.clear(Component.COMMIT)
        for command in self.requests:
            if command.end <= cut:
                self._answer(command)
        self.requests = [command for command in self.requests if not command.reply.is_given]
        self.finished.notify()

    def _put_off_calm(self) -> None:
        now = anyio.current_time()
        delay_s = self._context.memory_bytes / _CALM_BYTES_PER_S
        self.calm_at = min(max(self.calm_at, now) + delay_s, now + _CALM_WAIT_S_MAX)

    async def _lift(self, progress: Sequence[RealtimeCommitProgress]) -> None:
        """A bucket with a damaged file keeps its level 0. Note which rows that hides from other engines."""
        if not compaction.needs_lift(self._versions):
            self._unlifted = {}
            return
        outcome = await compaction.lift(self._versions, self._policy)
        self.touched |= outcome.changed
        flushed = {part.files[0].bucket: part for part in progress if part.files} if outcome.damaged else {}
        unlifted: dict[BucketId, tuple[int, int, CorruptionError]] = {}
        for bucket, error in outcome.damaged.items():
            # It is not known which rows an earlier session left in level 0, so all of its rows count as hidden.
            start, end, _ = self._unlifted.get(bucket, (0, self.committed if self._has_leftovers else 0, error))
            if part := flushed.get(bucket):
                start = start if end else part.start
                end = part.end
            unlifted[bucket] = start, end, error
        self._unlifted = unlifted
        if unlifted:  # The file may be restored, and no further write may come to bring about a commit.
            self._due = min(self._due, anyio.current_time() + _LIFT_RETRY_S)

    def _answer(self, command: Commit) -> None:
        for start, end, error in self._unlifted.values():
            if max(start, command.start) < min(end, command.end):
                command.fail(
                    CorruptionError(
                        "the rows are kept, but other engines will not see those that share a bucket with a damaged "
                        f"file until it is restored or `rtd repair {self._versions.name}` drops it: {error}"
                    )
                )
                return
        command.reply.succeed(self._versions.version.id or None)

    # When a commit is due.

    def plan_first_commit(self, delay_s: float) -> None:
        """Once the log is replayed, plan a commit after `delay_s` if an earlier session has left anything to finish."""
        self._not_before = anyio.current_time() + delay_s
        self._has_leftovers = bool(self._log.segments) or compaction.needs_lift(self._versions)
        if self._has_leftovers:
            self._due = -math.inf
        else:
            self._monitor.uncommitted_since = None
            self._monitor.clear(Component.COMMIT)

    async def run(self, is_compaction_behind: Callable[[], bool]) -> None:
        """Commit whenever that is due. While compaction is behind, full buffers stall the writers instead."""
        while True:
            is_wanted = self.requests or (self.needs_flush and not is_compaction_behind())
            due = max(self._not_before, -math.inf if is_wanted else self._next_timer())
            if anyio.current_time() < due:
                await self._wake.wait_until(due)
                continue
            if not is_wanted:
                await self._place.wait()
            try:
                await self.commit()
            except Exception as error:
                raise CommitFailedError(error) from error
            await anyio.lowlevel.checkpoint()

    def _next_timer(self) -> float:
        """Halfway through the interval, a commit is brought forward if a crowd of them would otherwise be late."""
        if self._dirty_since is not None and anyio.current_time() >= self._halfway:
            self._halfway = math.inf
            deadline = self._dirty_since + self._shared.settings.commit_interval_s
            self._due = min(self._due, self._shared.pacer.latest_start(deadline))
        return min(self._due, self._halfway)

    def request(self, command: Commit) -> None:
        """Answer the command once its rows are committed. An urgent one also leaves the log empty."""
        # A full disk can leave a segment that has no rows.
        needs_trim = command.is_urgent and self._log.segments
        if command.end <= self.committed and not self._has_leftovers and not self._unlifted and not needs_trim:
            self._answer(command)
            return
        self.requests = [*(other for other in self.requests if not other.reply.is_given), command]
        if command.is_urgent:
            self._not_before = -math.inf
        self._hurry()

    def note_progress(self) -> None:
        """Start the commit interval, if the pipeline has just published the first rows after the last cut."""
        if self._dirty_since is None and self._pipeline.watermark > self.committed:
            interval_s = self._shared.settings.commit_interval_s
            self._dirty_since = anyio.current_time()
            self._halfway = self._dirty_since + interval_s / 2
            self._due = min(self._due, self._dirty_since + interval_s)
            self._shared.pacer.expect_commit(self._versions.name, self._dirty_since + interval_s)
            self._monitor.uncommitted_since = self._monitor.uncommitted_since or self._dirty_since
            self._wake.notify()
        self.note_pressure()

    def note_pressure(self) -> None:
        """Commit early, if that would free memory or log space that is running short."""
        if self.needs_flush:
            self._hurry()

    def _hurry(self) -> None:
        """A commit that somebody waits for does not stand in line with the background jobs."""
        self._wake.notify()
        self._place.skip()

    @property
    def needs_flush(self) -> bool:
        """Whether memory or the log is filling, and a commit of this table would make a difference."""
        if self._dirty_since is None:
            return False
        buffers = self._shared.budget.buffers
        space = self._shared.logs.space
        building_bytes = self._context.building_bytes
        if self._pipeline.is_disk_full:
            return True
        if buffers.contended and building_bytes * _SHARE_WORTH_A_COMMIT >= buffers.limit:
            return True
        # A commit costs a file for each bucket, so rows that are spread thinly are left to gather for longer.
        is_thin = building_bytes < _THIN_BUCKET_BYTES * self._context.bucket_count
        if buffers.used > (0.75 if is_thin else 0.5) * buffers.limit and 10 * building_bytes > buffers.used:
            return True
        if space.contended or (2 * space.live_bytes > space.limit and 10 * self._log.size > space.live_bytes):
            return True
        # Rows that need no sort gain nothing by waiting for more than a file's worth.
        is_large = building_bytes >= _UNSORTED_BYTES_MAX
        return is_large and not self._versions.schema.key_names and self._context.bucket_count == 1

    @property
    def is_idle(self) -> bool:
        return self.committed == self._pipeline.watermark and not self._has_leftovers and not self.requests

    @property
    def is_backing_off(self) -> bool:
        """Whether the last commit failed, and the next is being put off."""
        return anyio.current_time() < self._not_before
