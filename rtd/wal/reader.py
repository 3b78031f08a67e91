"""Reading a log segment. These calls block."""

from pathlib import Path

from rtd.errors import CorruptionError, UnsupportedError
from rtd.format.schema import TableSchema
from rtd.units import MIB
from rtd.wal.disk import Disk
from rtd.wal.format import (
    RECORD_HEAD_SIZE,
    RECORD_MAGIC,
    SEGMENT_HEAD_SIZE,
    Record,
    RecordHead,
    decode_record,
    decode_record_head,
    decode_segment_head,
    segment_head_size,
)

_BATCH_BYTES = 2 * MIB
_BATCH_RECORDS = 512


class DamagedLogError(CorruptionError):
    """Acknowledged rows cannot be read back."""


class SegmentReader:
    """Only a log's last segment `may_be_torn`: an earlier one was whole before the next was begun."""

    def __init__(self, disk: Disk, *, may_be_torn: bool) -> None:
        self.schema: TableSchema | None = None
        self.position = 0
        self.last_record: range | None = None
        """The bytes of the last sound record so far."""
        self.torn_bytes = 0
        self._disk = disk
        self._may_be_torn = may_be_torn
        self._salt = 0

    def skip_to(self, path: Path, size: int, offset: int) -> RecordHead | None:
        """Pass by the records before the one that holds an offset, and return its head if that is sound."""
        if self.schema is None and size:
            self._read_head(path, size)
        while self.schema and self.position < size and (head := self._head(path)):
            if offset < head.offset + max(head.rows, 1):
                return head
            self.position += RECORD_HEAD_SIZE + head.size
        return None

    def peek(self, path: Path, head: RecordHead) -> Record:
        """The record that `skip_to` has found. The reader stays in front of it."""
        if record := self._record(path, head):
            return record
        raise self._damaged(path)

    def read(self, path: Path, size: int, end: int | None = None, bytes_max: int = _BATCH_BYTES) -> list[Record]:
        """The next few records within the first `size` bytes, up to offset `end`. Only the first may pass `bytes_max`.

        Returns none at the end. Damage is raised only once the sound records before it have been returned.
        """
        if self.schema is None and size:
            self._read_head(path, size)
        records: list[Record] = []
        limit = self.position + bytes_max
        while self.schema and self.position < size and len(records) < _BATCH_RECORDS:
            head = self._head(path)
            record_end = self.position + RECORD_HEAD_SIZE + (head.size if head else 0)
            if records and record_end > limit:
                break
            record = head and self._record(path, head)
            if not record:
                if not records:
                    more_follows = (
                        self._has_data(path, record_end, size) if head else self._has_later_record(path, size)
                    )
                    self._end_early(path, size, more_follows)
                break
            records.append(record)
            self.last_record = range(self.position, record_end)
            self.position = record_end
            if end is not None and record.end >= end:
                break
        return records

    def _head(self, path: Path) -> RecordHead | None:
        return decode_record_head(self._disk.read(path, self.position, RECORD_HEAD_SIZE), self._salt)

    def _record(self, path: Path, head: RecordHead) -> Record | None:
        assert self.schema
        return decode_record(head, self._disk.read(path, self.position + RECORD_HEAD_SIZE, head.size), self.schema)

    def _read_head(self, path: Path, size: int) -> None:
        """A segment's head is synced before any record is written, so bytes beyond a bad head prove damage."""
        head_size = segment_head_size(self._disk.read(path, 0, SEGMENT_HEAD_SIZE))
        try:
            head = decode_segment_head(self._disk.read(path, 0, head_size)) if head_size and head_size <= size else None
        except UnsupportedError as error:
            raise DamagedLogError(f"{path}: {error}") from error
        if head and head_size:
            self.schema, self._salt = head
            self.position = head_size
        else:
            self._end_early(path, size, self._next_magic(path, 0, size) is not None)

    def _end_early(self, path: Path, size: int, more_follows: bool) -> None:
        if more_follows or not self._may_be_torn:
            raise self._damaged(path)
        if self._has_data(path, self.position, size):
            self.torn_bytes = size - self.position
        self.position = size

    def _damaged(self, path: Path) -> DamagedLogError:
        return DamagedLogError(
            f"the log {path} is damaged at byte {self.position}, before its end; `rtd log export` gets the rows "
            "before that out, and `rtd takeover` sets the log aside and carries on without the rest"
        )

    def _has_data(self, path: Path, start: int, size: int) -> bool:
        """Whether anything but padding follows."""
        return any(self._disk.read(path, window, MIB).strip(b"\0") for window in range(start, size, MIB))

    def _has_later_record(self, path: Path, size: int) -> bool:
        at: int | None = self.position
        while at is not None and (at := self._next_magic(path, at + 1, size)) is not None:
            if decode_record_head(self._disk.read(path, at, RECORD_HEAD_SIZE), self._salt):
                return True
        return False

    def _next_magic(self, path: Path, start: int, size: int) -> int | None:
        for window in range(start, size, MIB):
            found = self._disk.read(path, window, MIB + len(RECORD_MAGIC)).find(RECORD_MAGIC)
            if found >= 0:
                return window + found
        return None
