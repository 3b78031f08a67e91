"""The way of a write: check, sequence, sync, and publish.

The stages overlap. While one group of writes is being synced, the next is checked, and the bucket tasks take the rows
of earlier ones. A group is whatever has come in by the time that the log is free, so a lone write waits for nothing.
"""

import itertools
from collections import deque
from collections.abc import Callable, Sequence

import anyio
import pyarrow as pa

from rtd.engine.commands import OffsetMovedError, Unchecked, Write, WriteResult
from rtd.engine.ledger import Ledger
from rtd.engine.monitor import Monitor, Part
from rtd.engine.shared import Shared
from rtd.errors import InvalidInputError, UnavailableError
from rtd.realtime import RealtimeContext, RealtimeWriter
from rtd.rows.batches import SYSTEM_BYTES_PER_ROW
from rtd.rows.changes import Changes
from rtd.tasks import Signal
from rtd.units import MIB
from rtd.wal import DiskFullError, LastWrite, Log, Record

_GROUP_BYTES_MAX = 4 * MIB
_REQUEST_OVERHEAD = 512


def overhead_of(rows: pa.RecordBatch) -> int:
    """The memory that publishing these rows takes, beyond their own bytes."""
    return SYSTEM_BYTES_PER_ROW * len(rows) + _REQUEST_OVERHEAD


class Pipeline:
    """The table's owner submits writes, and the pipeline's one task takes them through the log, in order.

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
        self._losses = shared.logs.losses(log.name.table)
        self._monitor = monitor
        self._on_progress = on_progress
        self._waiting: deque[Write] = deque()
        self._is_syncing = False
        self._arrived = Signal()
        self._drained = Signal()

    def submit(self, writes: Sequence[Write]) -> None:
        """Check those of the writes that their callers have not, and queue them all for the log."""
        for _, alike in itertools.groupby(writes, _form):
            self._check(list(alike))
        self._arrived.notify()

    def _check(self, writes: list[Write]) -> None:
        """Rows in the table's own types have one reading, so checking them together changes none of their values."""
        batches = [write.changes.rows for write in writes if isinstance(write.changes, Unchecked)]
        if batches:
            try:
                changes = self._writer.check(batches[0] if len(batches) == 1 else pa.Table.from_batches(batches))
            except Exception as error:
                if len(writes) == 1 or not isinstance(error, InvalidInputError):
                    for write in writes:
                        write.fail(error)
                else:  # Each write gets its own answer, in terms of its own rows.
                    self._check(writes[: len(writes) // 2])
                    self._check(writes[len(writes) // 2 :])
                return
            first_row = 0
            for write in writes:
                write.changes = changes
                write.first_row = first_row
                first_row += write.rows
        self._waiting += writes

    @property
    def is_idle(self) -> bool:
        return not self._waiting and not self._is_syncing

    async def drain(self) -> None:
        """Wait until every write that has been submitted is answered."""
        while not self.is_idle:
            await self._drained.wait()

    def take_back(self) -> list[Write]:
        """The writes that have not reached the log, once the task has ended."""
        writes = list(self._waiting)
        self._waiting.clear()
        return writes

    async def run(self) -> None:
        while True:
            while not self._waiting:
                self._drained.notify()
                await self._arrived.wait()
            self._is_syncing = True
            # A restart lets the group finish, so that no write is left in doubt.
            with anyio.CancelScope(shield=True):
                group = _Group(self._waiting, self.ledger, self.watermark, self._runtime.steady_ms(), self._losses)
                await self._log_group(group)
            self._is_syncing = False
            if self._waiting:
                await anyio.lowlevel.checkpoint()

    async def _log_group(self, group: "_Group") -> None:
        try:
            if group.has_record:
                record = await self._runtime.compute(group.record, group.bytes_to_join)
                await self._log.append(record, self._context.schema)
                self.publish(record)
                self._note_disk(None)
        except DiskFullError as error:
            self._note_disk(error)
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

    def publish(self, record: Record) -> None:
        """Make a durable record's rows readable."""
        # A context that has ended serves no reader, and its successor replays the record before it serves any.
        if not self._context.has_ended:
            self._writer.apply(record.changes, record.offset)
        self.watermark = record.end
        self.ledger.note(record)
        self._on_progress()
        self._monitor.changed.notify()

    def _note_disk(self, error: DiskFullError | None) -> None:
        self.is_disk_full = error is not None
        if error:
            self._monitor.report(Part.LOG, str(error))
            self._on_progress()
        else:
            self._monitor.clear(Part.LOG)


def _form(write: Write) -> int | None:
    return id(write.changes.form) if isinstance(write.changes, Unchecked) else None


class _Group:
    """Writes that are logged as one record and answered together. So a duplicate never overtakes its original."""

    def __init__(self, waiting: deque[Write], ledger: Ledger, offset: int, now_ms: int, losses: int) -> None:
        self._losses = losses
        self.results: list[tuple[Write, WriteResult]] = []
        self._size = 0
        self._start = offset
        self._end = offset
        self._parts: list[tuple[Changes, int, int]] = []
        """The rows of the accepted writes, each as checked changes with a first and an end row."""
        self._producers: dict[str, LastWrite] = {}
        self._positions: dict[str, str] = {}
        while waiting and (not self._size or self._size + waiting[0].reservation.size <= _GROUP_BYTES_MAX):
            write = waiting.popleft()
            if write.reply.is_given:  # Its time ran out.
                write.reservation.release()
            elif duplicate := self._duplicate(write, ledger):
                self.results.append((write, duplicate))
            elif write.if_offset not in (None, self._end):
                write.fail(OffsetMovedError(f"the table's rows end at {self._end}, and no longer at {write.if_offset}"))
            else:
                self.results.append((write, self._accept(write, now_ms)))

    def _duplicate(self, write: Write, ledger: Ledger) -> WriteResult | None:
        if write.sequences is None:
            return None
        producer, first, last = write.sequences
        latest = self._producers.get(producer) or ledger.last_write(producer)
        if latest is None or first > latest.sequence:
            return None
        return WriteResult(latest.rows if last == latest.sequence else 0, latest.end, True, self._losses)

    def _accept(self, write: Write, now_ms: int) -> WriteResult:
        changes = write.changes
        assert isinstance(changes, Changes)
        first_row = write.first_row
        if self._parts and self._parts[-1][0] is changes and self._parts[-1][2] == first_row:
            first_row = self._parts.pop()[1]
        self._parts.append((changes, first_row, write.first_row + write.rows))
        self._end += write.rows
        self._size += write.reservation.size
        if write.sequences:
            self._producers[write.sequences.producer] = LastWrite(write.sequences.last, write.rows, self._end, now_ms)
        if write.position:
            self._positions[write.position[0]] = write.position[1]
        return WriteResult(write.rows, self._end, False, self._losses)

    @property
    def has_record(self) -> bool:
        return bool(self._parts)

    @property
    def bytes_to_join(self) -> int:
        # Joining is a plain copy, and far quicker than the work by which the runtime judges sizes.
        return self._size // 8 if len(self._parts) > 1 else 0

    def record(self) -> Record:
        changes = Changes.joined([_cut(changes, first, end) for changes, first, end in self._parts])
        return Record(self._start, changes, self._producers, self._positions)

    def fail(self, error: Exception) -> None:
        for write, _ in self.results:
            write.fail(error)


def _cut(changes: Changes, first: int, end: int) -> Changes:
    if end - first == changes.rows.num_rows:
        return changes
    return Changes(changes.rows.slice(first, end - first), None if changes.kinds is None else changes.kinds[first:end])
