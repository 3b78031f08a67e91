"""Committing a table's rows: when that is due, and its steps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import anyio

from rtd.engine.commands import Commit
from rtd.engine.monitor import Monitor, Part
from rtd.engine.pacer import PlaceInLine
from rtd.engine.pipeline import Pipeline
from rtd.engine.shared import Shared
from rtd.errors import CorruptionError
from rtd.format.buckets import BucketId
from rtd.lake import compaction
from rtd.lake.storage import RETRY_FOREVER
from rtd.lake.versions import CommitPolicy, VersionSet
from rtd.realtime import RealtimeCommitProgress, RealtimeContext, RealtimeWriter
from rtd.tasks import Signal
from rtd.units import MIB
from rtd.wal import Log

_LIFT_RETRY_S = 300.0
_PLAIN_BYTES_MAX = 64 * MIB
_THIN_BUCKET_BYTES = MIB
_SHARE_WORTH_A_COMMIT = 1000
"""While others wait for room, a table commits early if it holds one part in this many."""
_CALM_BYTES_PER_S = MIB
_CALM_WAIT_S_MAX = 60.0


class CommitFailedError(Exception):
    """The session cannot go on, but the next one can serve at once."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


def patient(policy: CommitPolicy) -> CommitPolicy:
    """A commit of rows waits out a storage outage, while writes go on."""
    return replace(policy, retry=RETRY_FOREVER)


class Committer:
    """Cuts at the watermark, has the writer flush, publishes the files, and trims the log.

    Only `commit` moves `committed`. Recovery calls it before the committer's task starts, and after that only the task
    does. `files_lock` is held by whoever works out and publishes a change to the table's files.
    """

    def __init__(
        self,
        versions: VersionSet,
        context: RealtimeContext,
        writer: RealtimeWriter,
        log: Log,
        pipeline: Pipeline,
        policy: CommitPolicy,
        shared: Shared,
        monitor: Monitor,
    ) -> None:
        self.committed = pipeline.watermark
        """Where the rows that other engines can see end."""
        self.calm_at = anyio.current_time() + _CALM_WAIT_S_MAX
        """From when the writes leave time for work that can wait. Each commit puts it off, in step with its size."""
        self.files_lock = anyio.Lock(fast_acquire=True)
        self.finished = Signal()
        self._versions = versions
        self._context = context
        self._writer = writer
        self._log = log
        self._pipeline = pipeline
        self._policy = patient(policy)
        self._shared = shared
        self._monitor = monitor
        self._wake = Signal()
        self._requests: list[Commit] = []
        self._due = math.inf
        self._halfway = math.inf
        self._place = PlaceInLine(shared.pacer)
        self._not_before = -math.inf
        self._dirty_since: float | None = None
        self._is_first = True
        self._touched: set[BucketId] = set()
        self._hidden: dict[BucketId, tuple[int, int, CorruptionError]] = {}
        """For each bucket that a damaged file keeps from being lifted, the offsets of the rows that wait there."""

    def request(self, command: Commit) -> None:
        """Answer the command once its rows are committed. An urgent one also leaves the log empty."""
        # A full disk can leave a segment that has no rows.
        needs_trim = command.is_urgent and self._log.segments
        if command.end <= self.committed and not self._is_first and not self._hidden and not needs_trim:
            self._answer(command)
            return
        self._requests = [*(other for other in self._requests if not other.reply.is_given), command]
        if command.is_urgent:
            self._not_before = -math.inf
        self._hurry()

    def take_back(self) -> list[Commit]:
        """The requests that are not answered, once the task has ended."""
        return self._requests

    def take_touched(self) -> set[BucketId]:
        """The buckets that have had new files since the last call."""
        touched = self._touched
        self._touched = set()
        return touched

    def note_progress(self) -> None:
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
        if self.needs_flush:
            self._hurry()

    @property
    def is_idle(self) -> bool:
        return self.committed == self._pipeline.watermark and not self._is_first and not self._requests

    @property
    def is_backing_off(self) -> bool:
        """Whether the last commit failed, and the next is being put off."""
        return anyio.current_time() < self._not_before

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
        is_large = building_bytes >= _PLAIN_BYTES_MAX
        return is_large and not self._versions.schema.key_names and self._context.bucket_count == 1

    def begin(self, delay_s: float) -> None:
        """Once the log is replayed, plan a first commit if an earlier session has left anything to finish."""
        self._not_before = anyio.current_time() + delay_s
        self._is_first = bool(self._log.segments) or compaction.needs_lift(self._versions)
        if self._is_first:
            self._due = -math.inf
        else:
            self._monitor.uncommitted_since = None
            self._monitor.clear(Part.COMMIT)

    async def run(self, outruns_compaction: Callable[[], bool]) -> None:
        """Commit whenever that is due. While commits outrun compaction, full buffers make writers wait instead."""
        while True:
            is_wanted = self._requests or (self.needs_flush and not outruns_compaction())
            due = max(self._not_before, -math.inf if is_wanted else self._start_at())
            if anyio.current_time() < due:
                with anyio.CancelScope(deadline=due):
                    await self._wake.wait()
                continue
            if not is_wanted:
                await self._place.wait()
            try:
                await self.commit()
            except Exception as error:
                raise CommitFailedError(error) from error
            await anyio.lowlevel.checkpoint()

    def _start_at(self) -> float:
        """Halfway through the interval, a commit is brought forward if a crowd of them would otherwise be late."""
        if self._dirty_since is not None and anyio.current_time() >= self._halfway:
            self._halfway = math.inf
            deadline = self._dirty_since + self._shared.settings.commit_interval_s
            self._due = min(self._due, self._shared.pacer.latest_start(deadline))
        return min(self._due, self._halfway)

    def _hurry(self) -> None:
        """A commit that somebody waits for does not stand in line with the background jobs."""
        self._wake.notify()
        self._place.skip()

    async def commit(self) -> None:
        """Make every acknowledged row visible to other engines."""
        async with self.files_lock:
            cut = self._pipeline.watermark
            properties = self._pipeline.ledger.properties(self._shared.runtime.steady_ms())
            self._dirty_since = None
            self._due = math.inf
            self._halfway = math.inf
            self._log.roll()
            progress: Sequence[RealtimeCommitProgress] = ()
            if cut > self.committed:
                self._put_off_calm()
                progress = await self._writer.prepare_commit_with_progress(cut)
                await self._writer.commit_with_progress(progress, lift=False, up_to=cut, properties=properties)
                await self._writer.refresh_committed_snapshot()
                self._touched.update(entry.bucket for part in progress for entry in part.files)
                self._monitor.counters.commits += 1
            await self._lift(progress)
            await self._log.trim(cut)
        self.committed = cut
        self._is_first = False
        self._monitor.uncommitted_since = self._dirty_since
        self._monitor.clear(Part.COMMIT)
        for command in self._requests:
            if command.end <= cut:
                self._answer(command)
        self._requests = [command for command in self._requests if not command.reply.is_given]
        self.finished.notify()

    def _put_off_calm(self) -> None:
        now = anyio.current_time()
        delay_s = self._context.memory_bytes / _CALM_BYTES_PER_S
        self.calm_at = min(max(self.calm_at, now) + delay_s, now + _CALM_WAIT_S_MAX)

    async def _lift(self, progress: Sequence[RealtimeCommitProgress]) -> None:
        if not compaction.needs_lift(self._versions):
            self._hidden = {}
            return
        outcome = await compaction.lift(self._versions, self._policy)
        self._touched |= outcome.changed
        new = {part.files[0].bucket: part for part in progress if part.files} if outcome.damaged else {}
        hidden: dict[BucketId, tuple[int, int, CorruptionError]] = {}
        for bucket, error in outcome.damaged.items():
            # Of the rows from before this session, it is not known which wait there.
            start, end, _ = self._hidden.get(bucket, (0, self.committed if self._is_first else 0, error))
            if part := new.get(bucket):
                start = start if end else part.start
                end = part.end
            hidden[bucket] = start, end, error
        self._hidden = hidden
        if hidden:  # The file may be put back, and no further write may come.
            self._due = min(self._due, anyio.current_time() + _LIFT_RETRY_S)

    def _answer(self, command: Commit) -> None:
        for start, end, error in self._hidden.values():
            if max(start, command.start) < min(end, command.end):
                command.fail(
                    CorruptionError(
                        "the rows are kept, but other engines will not see those that share a bucket with a damaged "
                        f"file until it is restored or `rtd repair {self._versions.name}` drops it: {error}"
                    )
                )
                return
        command.reply.succeed(self._versions.version.id or None)
