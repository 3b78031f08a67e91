"""The write pipeline, which takes writes through the log by group commit.

1. Check. `submit` checks the rows of the small writes whose callers have left that to it.
2. Sequence. When the log is free, the waiting writes become one group. Each is a duplicate, or gets its offsets.
3. Sync. The group is appended to the log as one record, with one fsync.
4. Publish. The record's rows become readable, the watermark moves past them, and the writes are acknowledged.

The steps overlap. While one group is being synced, the next is checked, and the bucket tasks take the rows of earlier
ones. No timer closes a group, so a lone write waits for nothing.
"""

import itertools
from collections import deque
from collections.abc import Callable, Sequence

import anyio
import pyarrow as pa

from rtd.engine.commands import Unchecked, Write, WriteResult, offset_moved
from rtd.engine.ledger import Ledger, duplicate_of
from rtd.engine.monitor import Component, Monitor
from rtd.engine.settings import Shared
from rtd.errors import InvalidInputError, UnavailableError
from rtd.realtime import RealtimeContext, RealtimeWriter
from rtd.rows.batches import SYSTEM_BYTES_PER_ROW, Changes
from rtd.tasks import Signal
from rtd.units import MIB
from rtd.wal import DiskFullError, LastWrite, Log, LogRecord

_GROUP_BYTES_MAX = 4 * MIB
_REQUEST_OVERHEAD = 512


def overhead_of(rows: pa.RecordBatch) -> int:
    """The memory that publishing these rows takes, beyond their own bytes."""
    return SYSTEM_BYTES_PER_ROW * len(rows) + _REQUEST_OVERHEAD


class Pipeline:
    """The dispatcher submits writes, and the pipeline's one task takes them through the log, in order.

    Only `publish` moves the watermark and adds to the ledger. Recovery calls it before the task starts, and after that
    only the task does. `on_progress` is called once rows have been published, or have found the disk full.
    """

    def __init__(
        self,
        context: RealtimeContext,
        writer: RealtimeWriter,
        log: Log,
        ledger: Ledger,
        shared: Shared,
        monitor: Monitor,
        on_progress: Callable[[], None],
    ) -> None:
        self.watermark = context.durable_offsets.end
        """Where the acknowledged rows end. It moves only between requests, and views and commits are cut at it."""
        self.ledger = ledger
        self.is_disk_full = False
        self._context = context
        self._writer = writer
        self._log = log
        self._runtime = shared.runtime
        self._set_aside_count = shared.logs.set_aside_count(log.name.table)
        self._monitor = monitor
        self._on_progress = on_progress
        self._waiting: deque[Write] = deque()
        self._rowless: deque[int] = deque()
        """The offsets that positions without rows have taken, at least since the last commit."""
        self._is_syncing = False
        self._arrived = Signal()
        self._drained = Signal()

    def submit(self, writes: Sequence[Write]) -> None:
        """Check the writes that are still unchecked, and queue all that pass for the log."""
        for _, alike in itertools.groupby(writes, _form):
            self._check_and_queue(list(alike))
        self._arrived.notify()

    def _check_and_queue(self, writes: list[Write]) -> None:
        """Unchecked rows need no cast, so checking them together changes none of their values."""
        batches = [write.changes.rows for write in writes if isinstance(write.changes, Unchecked)]
        if batches:
            try:
                changes = self._writer.check(batches[0] if len(batches) == 1 else pa.Table.from_batches(batches))
            except Exception as error:
                if len(writes) == 1 or not isinstance(error, InvalidInputError):
                    for write in writes:
                        write.fail(error)
                else:  # Halving finds the bad write, which then fails alone, in terms of its own rows.
                    self._check_and_queue(writes[: len(writes) // 2])
                    self._check_and_queue(writes[len(writes) // 2 :])
                return
            first_row = 0
            for write in writes:
                write.changes = changes
                write.first_row = first_row
                first_row += write.rows
        self._waiting += writes

    async def run(self) -> None:
        while True:
            while not self._waiting:
                self._drained.notify()
                await self._arrived.wait()
            self._is_syncing = True
            # A restart lets the group finish, so that no write is left in doubt.
            with anyio.CancelScope(shield=True):
                group = _WriteGroup(self.ledger, self.watermark, self._runtime.steady_ms(), self._set_aside_count)
                group.fill_from(self._waiting)
                await self._sync_and_acknowledge(group)
            self._is_syncing = False
            if self._waiting:
                await anyio.lowlevel.checkpoint()

    async def _sync_and_acknowledge(self, group: "_WriteGroup") -> None:
        try:
            if group.slices:  # A group of duplicates alone has nothing to log.
                # Joining is a plain copy, which costs about an eighth as much a byte as `compute` assumes.
                record = await self._runtime.compute(group.record, group.size // 8 if len(group.slices) > 1 else 0)
                await self._log.append(record, self._context.schema)
                self.publish(record)
                self.is_disk_full = False
                self._monitor.clear(Component.LOG)
        except DiskFullError as error:
            self.is_disk_full = True
            self._monitor.report(Component.LOG, str(error))
            self._on_progress()
            group.fail(error)
            return
        except BaseException as error:
            cause = str(error) if isinstance(error, Exception) else "it was interrupted"
            group.fail(UnavailableError(f"the write to {self._log.name.table} may or may not have been kept: {cause}"))
            raise
        counters = self._monitor.counters
        for write, result in group.results:
            if result.duplicate:
                counters.duplicates += 1
            else:
                counters.requests_written += 1
                counters.rows_written += result.rows
            write.succeed(result)

    def publish(self, record: LogRecord) -> None:
        """Make a durable record's rows readable."""
        # A context that has ended serves no reader, and its successor replays the record before it serves any.
        if not self._context.has_ended:
            self._writer.apply(record.changes, record.offset)
        if not record.changes.rows.num_rows:
            while self._rowless and self._rowless[0] < self._context.durable_offsets.end:
                self._rowless.popleft()
            self._rowless.append(record.offset)
        self.watermark = record.end
        self.ledger.note(record)
        self._on_progress()
        self._monitor.changed.notify()

    def rows_from(self, committed: int) -> int:
        """How many rows have been acknowledged from the offset of the latest commit on."""
        return max(0, self.watermark - committed) - sum(offset >= committed for offset in self._rowless)

    @property
    def is_idle(self) -> bool:
        return not self._waiting and not self._is_syncing

    async def drain(self) -> None:
        """Wait until every write that has been submitted is answered."""
        while not self.is_idle:
            await self._drained.wait()

    def take_unlogged(self) -> list[Write]:
        """Take out the writes that have not reached the log, once the task has ended."""
        writes = list(self._waiting)
        self._waiting.clear()
        return writes


def _form(write: Write) -> int | None:
    """A key that is the same for writes that can be checked together."""
    return id(write.changes.form) if isinstance(write.changes, Unchecked) else None


class _WriteGroup:
    """Writes that are logged as one record, from `offset` on. The pipeline's task fills it, and then only reads it.

    They are answered together, so a duplicate is never acknowledged before its original is durable.
    """

    def __init__(self, ledger: Ledger, offset: int, now_ms: int, set_aside_count: int) -> None:
        self.results: list[tuple[Write, WriteResult]] = []
        self.slices: list[tuple[Changes, int, int]] = []
        """The rows of the accepted writes: checked changes, the first row to take, and the row at which to stop."""
        self.size = 0
        self._ledger = ledger
        self._now_ms = now_ms
        self._set_aside_count = set_aside_count
        self._start = offset
        self._end = offset
        self._producers: dict[str, LastWrite] = {}
        self._positions: dict[str, str] = {}

    def fill_from(self, waiting: deque[Write]) -> None:
        """Take writes out of the queue, as many as fit and at least one, and work out the result of each."""
        while waiting and self._has_room_for(waiting[0]):
            write = waiting.popleft()
            if write.reply.is_given:  # Its caller's time ran out.
                write.reservation.release()
            elif duplicate := self._duplicate(write):
                self.results.append((write, duplicate))
            elif write.if_offset not in (None, self._end):
                write.fail(offset_moved(self._end, write.if_offset))
            else:
                self.results.append((write, self._accept(write)))

    def _has_room_for(self, write: Write) -> bool:
        """A write without rows gets a record of its own, so that it takes one offset whoever else is writing."""
        if not self.slices:
            return True
        _, first_row, end_row = self.slices[0]
        return end_row > first_row and write.rows > 0 and self.size + write.reservation.size <= _GROUP_BYTES_MAX

    def _duplicate(self, write: Write) -> WriteResult | None:
        """The result of a write that repeats an earlier one."""
        if write.sequences is None:
            return None
        producer = write.sequences.producer
        latest = self._producers.get(producer) or self._ledger.last_write(producer)
        return duplicate_of(write.sequences, latest, self._set_aside_count)

    def _accept(self, write: Write) -> WriteResult:
        changes = write.changes
        assert isinstance(changes, Changes)
        first_row = write.first_row
        # Writes that were checked together lie side by side, so one slice can grow to cover them all.
        if self.slices and self.slices[-1][0] is changes and self.slices[-1][2] == first_row:
            first_row = self.slices.pop()[1]
        self.slices.append((changes, first_row, write.first_row + write.rows))
        self._end += write.rows or 1
        self.size += write.reservation.size
        if sequences := write.sequences:
            self._producers[sequences.producer] = LastWrite(sequences.last, write.rows, self._end, self._now_ms)
        if write.position:
            self._positions[write.position[0]] = write.position[1]
        return WriteResult(write.rows, self._end, False, self._set_aside_count)

    def record(self) -> LogRecord:
        changes = Changes.joined([changes.slice(first, end) for changes, first, end in self.slices])
        return LogRecord(self._start, changes, self._producers, self._positions)

    def fail(self, error: Exception) -> None:
        for write, _ in self.results:
            write.fail(error)
