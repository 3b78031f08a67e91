"""One file of a log: encoding its head and its records, and reading them back. docs/formats.md has the bytes.

All the requests of one group commit make one record. So only the last record of a segment can ever be partly written,
and a sound record after a bad one proves damage.
"""

import json
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from zlib_ng.zlib_ng import crc32  # zlib's checksum, several times as fast.

from rtd.errors import CorruptionError, UnsupportedError
from rtd.format.schema import TableSchema
from rtd.rows.batches import Changes
from rtd.units import MIB
from rtd.wal.disk import Bytes, Disk

_VERSION = 1
_SEGMENT_MAGIC = b"rtd-log\n"
_SEGMENT = struct.Struct("<8sIIII")  # Magic, version, salt, the schema's length, a checksum of the rest.

RECORD_MAGIC = b"\xf7rec"
_ROWS = 1
_RECORD = struct.Struct("<4sBBxxqqIII")  # Magic, type, has kinds, offset, rows, notes' length, length, checksum.
_RECORD_HEAD_SIZE = _RECORD.size + 4  # A checksum of the head follows it.

_BATCH_BYTES = 2 * MIB
_BATCH_RECORDS = 512


@dataclass(eq=False)
class Segment:
    """One file of a log. Only its `Log` changes it, until `LogSpace` keeps it as history. Followers only read it."""

    path: Path
    start: int
    end: int
    """The segment has the offsets from `start` up to this one."""
    size: int
    committed_ms: int = 0

    def history_name(self) -> str:
        return f"{self.start:020}-{self.end:020}-{self.committed_ms}.log"


def segment_paths(disk: Disk, folder: Path) -> list[Path]:
    """The segments of the log in a folder, in order."""
    return [folder / name for name in disk.names(folder) if name.endswith(".log") and name[:-4].isdecimal()]


class LastWrite(NamedTuple):
    """A producer's latest write: its sequence, its number of rows, the offset at which they end, and its time."""

    sequence: int
    rows: int
    end: int
    time_ms: int


@dataclass(frozen=True)
class LogRecord:
    """One group of writes: their rows from `offset` on, and how far they have brought their producers and sources."""

    offset: int
    changes: Changes
    producers: Mapping[str, LastWrite] = field(default_factory=dict)
    positions: Mapping[str, str] = field(default_factory=dict)

    @property
    def end(self) -> int:
        """A record that only moves a source's position takes one offset, so that a commit can be seen to cover it."""
        return self.offset + max(int(self.changes.rows.num_rows), 1)


class RecordHead(NamedTuple):
    """What a record says about its body. The body has notes on producers and sources, the rows' kinds, and the rows."""

    has_kinds: bool
    offset: int
    rows: int
    notes_size: int
    size: int
    checksum: int


def encode_segment_head(schema: TableSchema, salt: int) -> bytes:
    document = schema.encode()
    return _SEGMENT.pack(_SEGMENT_MAGIC, _VERSION, salt, len(document), crc32(document, salt)) + document


def _segment_head_size(data: bytes) -> int | None:
    """The size of the head that begins with these bytes, or `None` if they begin none."""
    if len(data) < _SEGMENT.size or not data.startswith(_SEGMENT_MAGIC):
        return None
    return _SEGMENT.size + int(_SEGMENT.unpack_from(data)[3])


def _decode_segment_head(data: bytes) -> tuple[TableSchema, int] | None:
    """The schema of the rows and the salt, or `None` if the head is not sound."""
    _, version, salt, size, checksum = _SEGMENT.unpack_from(data)
    document = data[_SEGMENT.size :]
    if version > _VERSION:
        raise UnsupportedError(f"the log has format version {version}, so it is damaged or a newer rtd wrote it")
    if version != _VERSION or len(document) != size or crc32(document, salt) != checksum:
        return None
    return TableSchema.decode(document), salt


def encode_record(record: LogRecord, salt: int) -> list[Bytes]:
    """The segment's random salt goes into the head's checksum, so that no user's value can pass for a record."""
    rows = record.changes.rows
    kinds = record.changes.kinds
    notes = json.dumps([record.producers, record.positions]).encode() if record.producers or record.positions else b""
    front = notes + (b"" if kinds is None else kinds.tobytes())
    front += bytes(-len(front) % 8)
    batch = memoryview(rows.serialize()).cast("B")
    checksum = crc32(batch, crc32(front))
    size = len(front) + len(batch)
    head = _RECORD.pack(
        RECORD_MAGIC, _ROWS, kinds is not None, record.offset, rows.num_rows, len(notes), size, checksum
    )
    return [head + struct.pack("<I", crc32(head, salt)), front, batch]


def _decode_record_head(data: Bytes, salt: int) -> RecordHead | None:
    if len(data) < _RECORD_HEAD_SIZE:
        return None
    magic, kind, *fields = _RECORD.unpack_from(data)
    if magic != RECORD_MAGIC or struct.unpack_from("<I", data, _RECORD.size)[0] != crc32(data[: _RECORD.size], salt):
        return None
    if kind != _ROWS:
        raise CorruptionError(f"a record has the unknown type {kind}")
    return RecordHead(*fields)


def _decode_record(head: RecordHead, body: bytes, schema: TableSchema) -> LogRecord | None:
    if len(body) != head.size or crc32(body) != head.checksum:
        return None
    producers, positions = json.loads(body[: head.notes_size]) if head.notes_size else ({}, {})
    kinds = np.frombuffer(body, np.int8, head.rows, head.notes_size) if head.has_kinds else None
    front = head.notes_size + (head.rows if head.has_kinds else 0)
    rows = pa.ipc.read_record_batch(pa.py_buffer(body)[front + -front % 8 :], schema.arrow)
    return LogRecord(
        head.offset, Changes(rows, kinds), {name: LastWrite(*of) for name, of in producers.items()}, positions
    )


class DamagedLogError(CorruptionError):
    """Acknowledged rows cannot be read back."""


class SegmentReader:
    """Reads one segment from its start. Its calls block, and one thread at a time may make them.

    Each call is given the path and the size, since a segment grows and is moved while a follower reads it. Only a log's
    last segment `may_be_torn`, because each earlier one was whole before the next was begun.
    """

    def __init__(self, disk: Disk, *, may_be_torn: bool) -> None:
        self.schema: TableSchema | None = None
        self.position = 0
        """The byte at which the next record begins."""
        self.last_record: range | None = None
        """The bytes of the last sound record so far."""
        self.torn_bytes = 0
        self._disk = disk
        self._may_be_torn = may_be_torn
        self._salt = 0

    def skip_to(self, path: Path, size: int, offset: int) -> RecordHead | None:
        """Pass by the records before the one that holds an offset, and return its head if that is sound."""
        if self.schema is None and size:
            self._read_segment_head(path, size)
        while self.schema and self.position < size and (head := self._record_head(path)):
            if offset < head.offset + max(head.rows, 1):
                return head
            self.position += _RECORD_HEAD_SIZE + head.size
        return None

    def peek(self, path: Path, head: RecordHead) -> LogRecord:
        """The record that `skip_to` has found. The reader stays in front of it."""
        if record := self._record(path, head):
            return record
        raise self._damaged(path)

    def read(self, path: Path, size: int, end: int | None = None, bytes_max: int = _BATCH_BYTES) -> list[LogRecord]:
        """The next few records within the first `size` bytes, up to offset `end`. Only the first may pass `bytes_max`.

        Returns none at the end. Damage is raised only once the sound records before it have been returned.
        """
        if self.schema is None and size:
            self._read_segment_head(path, size)
        records: list[LogRecord] = []
        limit = self.position + bytes_max
        while self.schema and self.position < size and len(records) < _BATCH_RECORDS:
            head = self._record_head(path)
            record_end = self.position + _RECORD_HEAD_SIZE + (head.size if head else 0)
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

    def _record_head(self, path: Path) -> RecordHead | None:
        return _decode_record_head(self._disk.read(path, self.position, _RECORD_HEAD_SIZE), self._salt)

    def _record(self, path: Path, head: RecordHead) -> LogRecord | None:
        assert self.schema
        return _decode_record(head, self._disk.read(path, self.position + _RECORD_HEAD_SIZE, head.size), self.schema)

    def _read_segment_head(self, path: Path, size: int) -> None:
        """A segment's head is synced before any record is written, so bytes beyond a bad head prove damage."""
        head_size = _segment_head_size(self._disk.read(path, 0, _SEGMENT.size))
        head = None
        try:
            if head_size and head_size <= size:
                head = _decode_segment_head(self._disk.read(path, 0, head_size))
        except UnsupportedError as error:
            raise DamagedLogError(f"{path}: {error}") from error
        if head and head_size:
            self.schema, self._salt = head
            self.position = head_size
        else:
            self._end_early(path, size, self._next_magic(path, 0, size) is not None)

    def _end_early(self, path: Path, size: int, more_follows: bool) -> None:
        """The bytes at `position` are not sound. They are a torn end only if nothing follows, and damage otherwise."""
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
        at = self._next_magic(path, self.position + 1, size)
        while at is not None and not _decode_record_head(self._disk.read(path, at, _RECORD_HEAD_SIZE), self._salt):
            at = self._next_magic(path, at + 1, size)
        return at is not None

    def _next_magic(self, path: Path, start: int, size: int) -> int | None:
        for window in range(start, size, MIB):
            found = self._disk.read(path, window, MIB + len(RECORD_MAGIC)).find(RECORD_MAGIC)
            if found >= 0:
                return window + found
        return None
