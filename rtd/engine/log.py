"""One table's write-ahead log during one tenure: a folder of segments, each named after its first offset."""

import logging
import zlib
from collections.abc import AsyncGenerator
from functools import partial
from pathlib import Path

import anyio

from rtd.engine.disk import Disk, File, is_disk_full
from rtd.engine.log_format import Record, encode_record, encode_segment_head
from rtd.engine.log_reader import SegmentReader
from rtd.engine.log_space import LogSpace, Segment
from rtd.engine.state import HISTORY
from rtd.errors import UnavailableError
from rtd.format.schema import TableSchema
from rtd.runtime import Runtime
from rtd.units import MIB

logger = logging.getLogger(__name__)

_SEGMENT_BYTES_MAX = 64 * MIB


class DiskFullError(UnavailableError):
    """Nothing was kept, and the log is as it was."""


def segment_paths(disk: Disk, folder: Path) -> list[Path]:
    return [folder / name for name in disk.names(folder) if name.endswith(".log") and name[:-4].isdecimal()]


class Log:
    """After any error but `DiskFullError` the disk's state is unknown, and the log must be replayed."""

    def __init__(self, folder: Path, disk: Disk, runtime: Runtime, space: LogSpace) -> None:
        self.folder = folder
        self.segments: list[Segment] = []
        self._disk, self._runtime, self._space = disk, runtime, space
        self._file: File | None = None
        self._salt = 0
        self._rolls = False
        self._lock = anyio.Lock(fast_acquire=True)

    @property
    def size(self) -> int:
        return sum(segment.size for segment in self.segments)

    async def replay(self) -> AsyncGenerator[tuple[TableSchema, Record], None]:
        """The records that a former run left. A segment joins the log, and so can be trimmed, once it has been read."""
        # A torn segment whose removal was never synced could otherwise come back, behind a newer one.
        await self._runtime.block(partial(self._disk.sync_folder, self.folder))
        paths = await self._runtime.block(partial(segment_paths, self._disk, self.folder))
        for path in paths:
            reader = SegmentReader(self._disk, may_be_torn=path == paths[-1])
            size = await self._runtime.block(partial(self._disk.size, path))
            start = end = int(path.stem)
            while records := await self._runtime.block(partial(reader.read, path, size)):
                assert reader.schema
                for record in records:
                    yield reader.schema, record
                    end = record.end
            if reader.torn_bytes:
                logger.warning("dropped a torn record of %d bytes from the end of %s", reader.torn_bytes, path)
            self._add(Segment(path, start, end, size))

    def roll(self) -> None:
        """Begin a new segment with the next record, so that the commit now starting covers the old ones whole."""
        self._rolls = True

    async def append(self, record: Record, schema: TableSchema) -> None:
        """Returns once the record is durable."""
        async with self._lock:
            try:
                await self._append(record, schema)
            except DiskFullError:
                await self._space.prune(everything=True)
                await self._append(record, schema)

    async def _append(self, record: Record, schema: TableSchema) -> None:
        if self._file is None or self._rolls or self.segments[-1].size >= _SEGMENT_BYTES_MAX:
            self._rolls = False
            self._close_file()
            self._salt = zlib.crc32(self._runtime.uuid().encode())
            path, head = self.folder / f"{record.offset:020}.log", encode_segment_head(schema, self._salt)
            # One of this name was begun already, if the disk was too full for its first record.
            if self.segments and self.segments[-1].path == path:
                self._space.adjust(-self.segments.pop().size)
            await self._runtime.block(partial(self._begin, path, head))
            self._add(Segment(path, record.offset, record.offset, len(head)))
        segment = self.segments[-1]
        size = await self._runtime.block(partial(self._write, record, segment.size))
        segment.size, segment.end = segment.size + size, record.end
        self._space.adjust(size)

    def _begin(self, path: Path, head: bytes) -> None:
        try:
            self._file = self._disk.create(path)
            self._file.append([head])
            self._file.sync()
            self._disk.sync_folder(self.folder)
        except OSError as error:
            if not is_disk_full(error):
                raise
            self._close_file()
            self._disk.remove(path)
            self._disk.sync_folder(self.folder)
            raise self._full(error) from error

    def _write(self, record: Record, size_before: int) -> int:
        assert self._file
        encoded = encode_record(record, self._salt)
        try:
            self._file.append(encoded)
            self._file.sync()
        except OSError as error:
            if not is_disk_full(error):
                raise
            self._file.truncate(size_before)
            self._file.sync()
            raise self._full(error) from error
        return sum(map(len, encoded))

    def _full(self, error: OSError) -> DiskFullError:
        return DiskFullError(f"cannot write the log in {self.folder}: {error.strerror}; nothing was kept")

    async def trim(self, committed: int) -> None:
        """Hand the segments that a commit covers to the followers' history."""
        history = self.folder.parent / HISTORY
        while self.segments and self.segments[0].end <= committed:
            async with self._lock:
                if not self.segments or self.segments[0].end > committed:  # An append has come in between.
                    break
                segment = self.segments[0]
                if len(self.segments) == 1:
                    self._close_file()
                segment.committed_ms = self._runtime.now_ms()
                target = history / segment.history_name()
                with anyio.CancelScope(shield=True):  # A segment that has moved must be known to have.
                    kept = await self._runtime.block(partial(self._retire, segment, target))
                self._space.adjust(-self.segments.pop(0).size)
                if kept:
                    segment.path = target
                    self._space.keep(self.folder.parent, segment)
                await self._runtime.block(partial(self._disk.sync_folder, self.folder))
        await self._space.prune()

    def _retire(self, segment: Segment, target: Path) -> bool:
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
        file, self._file = self._file, None
        if file:
            file.close()
