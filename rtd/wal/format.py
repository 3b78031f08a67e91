"""The bytes of a log segment. docs/formats.md describes them.

All the requests of one group commit make one record. So only the last record of a segment can ever be partly written,
and a sound record after a bad one proves damage.
"""

import json
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from zlib_ng.zlib_ng import crc32  # zlib's checksum, several times as fast.

from rtd.errors import CorruptionError, UnsupportedError
from rtd.format.schema import TableSchema
from rtd.rows.changes import Changes
from rtd.wal.disk import Bytes

_VERSION = 1
_SEGMENT_MAGIC = b"rtd-log\n"
_SEGMENT = struct.Struct("<8sIIII")  # Magic, version, salt, the schema's length, a checksum of the rest.
SEGMENT_HEAD_SIZE = _SEGMENT.size

RECORD_MAGIC = b"\xf7rec"
_ROWS = 1
_RECORD = struct.Struct("<4sBBxxqqIII")  # Magic, type, has kinds, offset, rows, notes' length, length, checksum.
RECORD_HEAD_SIZE = _RECORD.size + 4


class LastWrite(NamedTuple):
    """A producer's latest request."""

    sequence: int
    rows: int
    end: int
    time_ms: int


@dataclass(frozen=True)
class Record:
    offset: int
    changes: Changes
    producers: Mapping[str, LastWrite] = field(default_factory=dict)
    positions: Mapping[str, str] = field(default_factory=dict)

    @property
    def end(self) -> int:
        """A record that only moves a source's position takes one offset, so that a commit can be seen to cover it."""
        return self.offset + max(int(self.changes.rows.num_rows), 1)


class RecordHead(NamedTuple):
    has_kinds: bool
    offset: int
    rows: int
    notes_size: int
    size: int
    checksum: int


def encode_segment_head(schema: TableSchema, salt: int) -> bytes:
    document = schema.encode()
    return _SEGMENT.pack(_SEGMENT_MAGIC, _VERSION, salt, len(document), crc32(document, salt)) + document


def segment_head_size(data: bytes) -> int | None:
    if len(data) < _SEGMENT.size or not data.startswith(_SEGMENT_MAGIC):
        return None
    return _SEGMENT.size + int(_SEGMENT.unpack_from(data)[3])


def decode_segment_head(data: bytes) -> tuple[TableSchema, int] | None:
    """The schema of the rows, and the salt. `None` if the bytes are not whole."""
    _, version, salt, size, checksum = _SEGMENT.unpack_from(data)
    document = data[_SEGMENT.size :]
    if version > _VERSION:
        raise UnsupportedError(f"the log has format version {version}, so it is damaged or a newer rtd wrote it")
    if version != _VERSION or len(document) != size or crc32(document, salt) != checksum:
        return None
    return TableSchema.decode(document), salt


def encode_record(record: Record, salt: int) -> list[Bytes]:
    """The salt keeps bytes inside a user's value from ever passing for a record."""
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


def decode_record_head(data: Bytes, salt: int) -> RecordHead | None:
    if len(data) < RECORD_HEAD_SIZE:
        return None
    magic, kind, *fields = _RECORD.unpack_from(data)
    if magic != RECORD_MAGIC or struct.unpack_from("<I", data, _RECORD.size)[0] != crc32(data[: _RECORD.size], salt):
        return None
    if kind != _ROWS:
        raise CorruptionError(f"a record has the unknown type {kind}")
    return RecordHead(*fields)


def decode_record(head: RecordHead, body: bytes, schema: TableSchema) -> Record | None:
    if len(body) != head.size or crc32(body) != head.checksum:
        return None
    producers, positions = json.loads(body[: head.notes_size]) if head.notes_size else ({}, {})
    kinds = np.frombuffer(body, np.int8, head.rows, head.notes_size) if head.has_kinds else None
    front = head.notes_size + (head.rows if head.has_kinds else 0)
    rows = pa.ipc.read_record_batch(pa.py_buffer(body)[front + -front % 8 :], schema.arrow)
    return Record(
        head.offset, Changes(rows, kinds), {name: LastWrite(*of) for name, of in producers.items()}, positions
    )
