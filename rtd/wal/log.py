"""One table's write-ahead log during one tenure: a folder of segments, each named after its first offset."""

import asyncio
import logging
import zlib
from collections.abc import AsyncGenerator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio

from rtd.errors import UnavailableError
from rtd.format.schema import TableSchema
from rtd.runtime import Runtime
from rtd.units import KIB, MIB
from rtd.wal.disk import Disk, File, is_disk_full
from rtd.wal.segment import LogRecord, Segment, SegmentReader, encode_record, encode_segment_head, segment_paths
from rtd.wal.space import HISTORY, LogSpace

logger = logging.getLogger(__name__)

_SEGMENT_BYTES_MAX = 64 * MIB
# A sync that makes a file grow must wait for the file system's journal, and one over existing bytes need not. So once
# small records keep coming, the segment is padded with zeros for the next ones to overwrite.
_SMALL_RECORD_BYTES = 16 * KIB
_SMALL_RECORDS_UNPADDED = 32
_PADDING = bytes(256 * KIB)


class DiskFullError(UnavailableError):
    """Nothing was kept, and the log is as it was."""


class LogName(NamedTuple):
    """A table has a new log for each tenure, which is one run of one daemon as its owner."""

    table: str
    identity: str
    """Tells the table from an earlier one of the same name that has been dropped."""
    tenure: str


class Log:
    """An open log. Call `replay` and `sync_tail` first, and `close` last.

    The pipeline's task appends while the committer's rolls and trims, and a lock keeps appending and trimming apart.
    Followers only read `segments`. The steps that wait for the disk run in a thread, one at a time.

    After any error but `DiskFullError` the disk's state is unknown, and the log must be opened and replayed again.
    """

    def __init__(self, name: LogName, folder: Path, disk: Disk, runtime: Runtime, space: LogSpace) -> None:
        self.name = name
        self.segments: list[Segment] = []
        self._folder = folder
        self._disk = disk
        self._runtime = runtime
        self._space = space
        self._file: File | None = None
        """The last segment, while records are being appended to it."""
        self._salt = 0
        self._must_roll = False
        self._small_records = 0
        """How many small records have been written in a row."""
        self._padded_end = 0
        """Where the zeros after the open segment's records end, if it has been padded."""
        self._replayed_tail: tuple[Segment, range | None] | None = None
        """The last segment of a replay, and where its last sound record lies."""
        self._lock = asyncio.Lock()

    @property
    def size(self) -> int:
        return sum(segment.size for segment in self.segments)

    async def replay(self) -> AsyncGenerator[tuple[TableSchema, LogRecord], None]:
        """The records that a former run left. A segment joins the log, and so can be trimmed, once it has been read."""
        # A torn segment whose removal was never synced could otherwise come back, behind a newer one.
        await self._runtime.block(partial(self._disk.sync_folder, self._folder))
        paths = await self._runtime.block(partial(segment_paths, self._disk, self._folder))
        for path in paths:
            reader = SegmentReader(self._disk, may_be_torn=path == paths[-1])
            size = await self._runtime.block(partial(self._disk.size, path))
            end = int(path.stem)
            while records := await self._runtime.block(partial(reader.read, path, size)):
                assert reader.schema
                for record in records:
                    yield reader.schema, record
                    end = record.end
            if reader.torn_bytes:
                logger.warning("dropped a torn record of %d bytes from the end of %s", reader.torn_bytes, path)
            self._add(Segment(path, int(path.stem), end, size))
            self._replayed_tail = self.segments[-1], reader.last_record

    async def sync_tail(self) -> None:
        """Make what was replayed durable, and cut off a torn end, so that new segments may follow.

        Only the last record can have missed its sync. Linux does not try again to write pages whose sync has failed,
        so the record is written over with the same bytes.
        """
        if self._replayed_tail is None:
            return
        segment, last_record = self._replayed_tail
        try:
            await self._runtime.block(partial(self._rewrite_tail, segment.path, last_record))
        except OSError as error:
            if not is_disk_full(error):
                raise
            raise self._full(error) from error
        size = last_record.stop if last_record else 0
        self._space.adjust(size - segment.size)
        segment.size = size
        if last_record is None:
            self.segments.remove(segment)
        self._replayed_tail = None

    def _rewrite_tail(self, path: Path, last_record: range | None) -> None:
        if last_record:
            self._disk.rewrite_end(path, last_record.start, self._disk.read(path, last_record.start, len(last_record)))
        else:
            self._disk.remove(path)
            self._disk.sync_folder(self._folder)

    def roll(self) -> None:
        """Begin a new segment with the next record, so that the commit now starting covers the old ones whole."""
        self._must_roll = True

    async def append(self, record: LogRecord, schema: TableSchema) -> None:
        """Returns once the record is durable. On a full disk it gives up the followers' history, and tries again."""
        async with self._lock:
            try:
                await self._append(record, schema)
            except DiskFullError:
                await self._space.prune(everything=True)
                await self._append(record, schema)

    async def _append(self, record: LogRecord, schema: TableSchema) -> None:
        if self._file is None or self._must_roll or self.segments[-1].size >= _SEGMENT_BYTES_MAX:
            self._must_roll = False
            if self._padded_end:  # Only the last segment may go on beyond its last record.
                await self._runtime.block(partial(self._truncate, self.segments[-1].size))
            self._close_file()
            self._salt = zlib.crc32(self._runtime.uuid().encode())
            path = self._folder / f"{record.offset:020}.log"
            head = encode_segment_head(schema, self._salt)
            # A segment of this name exists already if the disk was too full for its first record.
            if self.segments and self.segments[-1].path == path:
                self._space.adjust(-self.segments.pop().size)
            await self._runtime.block(partial(self._create_segment, path, head))
            self._add(Segment(path, record.offset, record.offset, len(head)))
        segment = self.segments[-1]
        size = await self._runtime.block(partial(self._write, record, segment.size))
        segment.size += size
        segment.end = record.end
        self._space.adjust(size)

    def _create_segment(self, path: Path, head: bytes) -> None:
        try:
            self._file = self._disk.create(path)
            self._file.write(0, [head])
            self._file.sync()
            self._disk.sync_folder(self._folder)
        except OSError as error:
            if not is_disk_full(error):
                raise
            self._close_file()
            self._disk.remove(path)
            self._disk.sync_folder(self._folder)
            raise self._full(error) from error

    def _write(self, record: LogRecord, size_before: int) -> int:
        """Write a record and sync it, and return its size. This sync is what an acknowledgement waits for."""
        assert self._file
        encoded = encode_record(record, self._salt)
        size = sum(map(len, encoded))
        self._small_records = self._small_records + 1 if size <= _SMALL_RECORD_BYTES else 0
        if self._small_records > _SMALL_RECORDS_UNPADDED and size_before + size > self._padded_end:
            encoded.append(_PADDING)
            self._padded_end = size_before + size + len(_PADDING)
        try:
            self._file.write(size_before, encoded)
            self._file.sync()
        except OSError as error:
            if not is_disk_full(error):
                raise
            self._truncate(size_before)
            raise self._full(error) from error
        return size

    def _truncate(self, size: int) -> None:
        assert self._file
        self._file.truncate(size)
        self._file.sync()
        self._padded_end = 0
        self._small_records = 0

    def _full(self, error: OSError) -> DiskFullError:
        return DiskFullError(f"cannot write the log in {self._folder}: {error.strerror}; nothing was kept")

    async def trim(self, committed: int) -> None:
        """Move the segments that end at or below a committed offset out of the log, into the followers' history."""
        history = self._folder.parent / HISTORY
        while self.segments and self.segments[0].end <= committed:
            async with self._lock:
                if not self.segments or self.segments[0].end > committed:  # An append has come in between.
                    break
                segment = self.segments[0]
                if len(self.segments) == 1:
                    if self._padded_end:
                        await self._runtime.block(partial(self._truncate, segment.size))
                    self._close_file()
                segment.committed_ms = self._runtime.steady_ms()
                target = history / segment.history_name()
                with anyio.CancelScope(shield=True):  # Once the file has moved, `segments` must follow.
                    kept = await self._runtime.block(partial(self._retire, segment, target))
                self._space.adjust(-self.segments.pop(0).size)
                if kept:
                    segment.path = target
                    self._space.keep(self._folder.parent, segment)
                await self._runtime.block(partial(self._disk.sync_folder, self._folder))
        await self._space.prune()

    def _retire(self, segment: Segment, target: Path) -> bool:
        """Move a segment to the history, and return True. One that is empty or cannot be moved is deleted instead."""
        kept = segment.end > segment.start
        try:
            if kept:
                self._disk.rename(segment.path, target)
        except OSError as error:
            if not is_disk_full(error) and not isinstance(error, FileNotFoundError):
                raise
            logger.warning("cannot keep %s for followers: %s", segment.path, error)
            kept = False
        if not kept:
            self._disk.remove(segment.path)
        return kept

    def close(self) -> None:
        self._close_file()
        self._space.adjust(-self.size)
        self.segments = []

    def _add(self, segment: Segment) -> None:
        self.segments.append(segment)
        self._space.adjust(segment.size)

    def _close_file(self) -> None:
        file = self._file
        self._file = None
        self._small_records = 0
        if file:
            file.close()
