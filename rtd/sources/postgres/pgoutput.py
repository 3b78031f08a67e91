"""The replication stream, in version 1 of pgoutput. No library reads it into columns. Nothing here does I/O.

`StreamParser` sorts the messages by table and transaction, and leaves their values alone. `read_rows` then turns many
of one table's messages into columns at once.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rtd.errors import CorruptionError, InvalidInputError, UnsupportedError
from rtd.format.kinds import KIND_COLUMN, KIND_SPELLINGS, RowKind
from rtd.format.types import Field
from rtd.format.words import flags
from rtd.rows.order import Indices, Mask
from rtd.sources.postgres.catalog import UpstreamColumn
from rtd.sources.postgres.values import convert

NO_KEY = "it has no key, so it is mirrored as an append table, but PostgreSQL updated or deleted a row"

# PostgreSQL counts time from the start of the year 2000.
_EPOCH_S = 946_684_800
_FRAME_HEADER_BYTES = 25
# A change's first tuple comes after its action and its table's OID.
_FIRST_TUPLE_AT = 5
# A change and each of its cells cost this much memory, beyond their text.
_CHANGE_BYTES = 256
_CELL_BYTES = 32

_OID = struct.Struct(">I")
_KEEPALIVE = struct.Struct(">xQq?")
_BEGIN = struct.Struct(">xQ")
_COMMIT = struct.Struct(">xBQQq")
_FEEDBACK = struct.Struct(">cQQQq?")

_INSERT, _UPDATE, _DELETE = b"IUD"
_TEXT, _UNCHANGED, _NULL = b"tun"
_KINDS = pa.array(KIND_SPELLINGS)

Relation = tuple[UpstreamColumn, ...]
"""A table's columns as of some change."""
_Cells = NDArray[np.int64]
"""Where the values of some tuples are. It is indexed by `_TAG`, `_START` or `_END`, then by column, then by tuple."""
_TAG, _START, _END = range(3)


class ChangeId(NamedTuple):
    """Where a change stands among its table's. PostgreSQL gives the same order each time that it sends them."""

    lsn: int
    """The LSN of its transaction's commit."""
    number: int
    """Its number among the table's changes in that transaction."""


class Change(NamedTuple):
    id: ChangeId
    relation: Relation | None
    """A truncate has none."""
    message: bytes


def feedback(lsn: int, now_s: float) -> bytes:
    """The message which tells the server that it need never again send what ends at or before `lsn`."""
    return _FEEDBACK.pack(b"r", lsn, lsn, lsn, int((now_s - _EPOCH_S) * 1e6), False)


class StreamParser:
    """Holds changes until they are taken. One task owns it, and may call `feed` in a thread.

    `starts` has the first change that each table lacks, by OID. Earlier changes, and other tables', are dropped.
    A transaction is held back until its commit, unless it grows to `transaction_bytes_max`.
    """

    def __init__(self, starts: Mapping[int, ChangeId], transaction_bytes_max: int) -> None:
        self.end = 0
        """Every transaction that ends at or before this LSN has been received."""
        self.size = 0
        """The memory that the changes held here take, in bytes."""
        self.commit_time_s: float | None = None
        """When the latest transaction was committed, if one has come since the last `take`."""
        self.wants_feedback = False
        self.is_in_transaction = False
        self._starts = starts
        self._transaction_bytes_max = transaction_bytes_max
        self._relations: dict[int, Relation] = {}
        self._ready: dict[int, list[Change]] = defaultdict(list)
        self._ready_bytes = 0
        # These three describe the open transaction.
        self._held: list[tuple[int, Change]] = []
        self._lsn = 0
        self._counts: dict[int, int] = {}

    def feed(self, frames: Iterable[memoryview]) -> None:
        for frame in frames:
            try:
                if frame[0] == ord("w"):
                    self._read_message(bytes(frame[_FRAME_HEADER_BYTES:]))
                else:
                    self._read_keepalive(frame)
            except (struct.error, LookupError, UnicodeError) as error:
                raise CorruptionError(f"PostgreSQL sent a malformed replication message: {error!r}") from None
        if self.size - self._ready_bytes >= self._transaction_bytes_max:
            self._release()

    def take(self) -> dict[int, list[Change]]:
        """Hand over the changes that are ready, by their table's OID."""
        taken = self._ready
        self._ready = defaultdict(list)
        self.size -= self._ready_bytes
        self._ready_bytes = 0
        self.commit_time_s = None
        return taken

    def _read_keepalive(self, frame: memoryview) -> None:
        end, _, wants_feedback = _KEEPALIVE.unpack(frame)
        self.wants_feedback |= wants_feedback
        if not self.is_in_transaction:
            self.end = max(self.end, end)

    def _read_message(self, message: bytes) -> None:
        match message[:1]:
            case b"I" | b"U" | b"D":
                (oid,) = _OID.unpack_from(message, 1)
                self._hold(oid, self._relations[oid], message)
            case b"B":
                (self._lsn,) = _BEGIN.unpack_from(message)
                self.is_in_transaction = True
                self._counts = {}
            case b"C":
                _, _, end, time_us = _COMMIT.unpack(message)
                self.end = max(self.end, end)
                self.commit_time_s = _EPOCH_S + time_us / 1e6
                self.is_in_transaction = False
                self._release()
            case b"R":
                (oid,) = _OID.unpack_from(message, 1)
                self._relations[oid] = _read_relation(message)
            case b"T":
                for (oid,) in _OID.iter_unpack(message[6:]):
                    self._hold(oid, None, b"")
            case b"O" | b"Y":  # A transaction's origin and a type's name are of no use here.
                pass
            case other:
                raise UnsupportedError(f"PostgreSQL sent a message of the unknown kind {other!r}")

    def _hold(self, oid: int, relation: Relation | None, message: bytes) -> None:
        change_id = ChangeId(self._lsn, self._counts.get(oid, 0))
        self._counts[oid] = change_id.number + 1
        if oid in self._starts and change_id >= self._starts[oid]:
            self._held.append((oid, Change(change_id, relation, message)))
            self.size += len(message) + _CHANGE_BYTES + _CELL_BYTES * len(relation or ())

    def _release(self) -> None:
        for oid, change in self._held:
            self._ready[oid].append(change)
        self._held.clear()
        self._ready_bytes = self.size


def _read_relation(message: bytes) -> Relation:
    rest = message[5:].split(b"\0", 2)[2]  # The schema's and the table's name come first.
    (count,) = struct.unpack_from(">xH", rest)
    rest = rest[3:]
    columns = []
    for _column in range(count):
        # A column is a byte of flags, a name that ends in a zero, the type's OID and its modifier.
        name, _, rest = rest[1:].partition(b"\0")
        columns.append(UpstreamColumn(name.decode(), *struct.unpack_from(">Ii", rest)))
        rest = rest[8:]
    return tuple(columns)


def read_rows(
    messages: Sequence[bytes], fields: Sequence[Field], key: Sequence[str]
) -> tuple[pa.RecordBatch, dict[str, Mask], pa.RecordBatch | None]:
    """Read inserts, updates and deletes as the `rows`, `unchanged` and `old_keys` of `fill_unchanged`.

    A change of key becomes a delete and an insert.
    """
    # The padding lets `_walk` read a length after the last tag, whether or not one follows it.
    data = np.frombuffer(b"".join([*messages, bytes(4)]), np.uint8)
    lengths = np.fromiter(map(len, messages), np.int64, len(messages))
    heads = np.cumsum(lengths) - lengths
    actions = data[heads]
    if not key and (actions != _INSERT).any():
        raise InvalidInputError(NO_KEY)
    cells = _walk(data, heads + _FIRST_TUPLE_AT, len(fields))
    # An update begins with the old tuple if its key changed or is stored apart, or under REPLICA IDENTITY FULL.
    paired = np.flatnonzero((actions == _UPDATE) & (data[heads + _FIRST_TUPLE_AT] != ord("N")))
    kinds = np.select([actions == _UPDATE, actions == _DELETE], [RowKind.UPDATE_AFTER, RowKind.DELETE], RowKind.INSERT)
    names = [field.name for field in fields]
    origins = None
    if len(paired):
        cells, kinds, origins = _unpair(data, cells, kinds, paired, [names.index(name) for name in key])
    columns = [convert(_texts(data, cells[:, at]), field) for at, field in enumerate(fields)]
    rows = pa.record_batch([*columns, _KINDS.take(kinds)], names=[*names, KIND_COLUMN])
    unchanged = dict(zip(names, cells[_TAG] == _UNCHANGED, strict=True))
    return rows, unchanged, None if origins is None else rows.select(key).take(origins)


def _walk(data: NDArray[np.uint8], markers: Indices, width: int) -> _Cells:
    """Find the cells of the tuples that start at `markers`, a column at a time.

    A tuple is a marker, a count, and a tag for each cell. The tag of a text is followed by its length and its bytes.
    """
    cells = np.empty((3, width, len(markers)), np.int64)
    lengths = np.ndarray(len(data) - 3, ">u4", data, strides=(1,))
    at = markers + 3
    try:
        for column in range(width):
            tags = data[at]
            is_text = tags == _TEXT
            starts = at + 1 + 4 * is_text
            at = starts + lengths[at + 1] * is_text
            cells[:, column] = tags, starts, at
    except IndexError:
        raise CorruptionError("PostgreSQL sent a row with too few values") from None
    is_known = (cells[_TAG] == _TEXT) | (cells[_TAG] == _UNCHANGED) | (cells[_TAG] == _NULL)
    # Arrow is given the offsets unchecked, so they must end before the padding.
    if at.max() > len(data) - 4 or not is_known.all():
        raise CorruptionError("PostgreSQL sent a malformed row")
    return cells


def _unpair(
    data: NDArray[np.uint8], cells: _Cells, kinds: Indices, paired: Indices, key: list[int]
) -> tuple[_Cells, Indices, Indices]:
    """Give the `paired` updates their new tuples, and keep an old tuple only as the delete of a changed key.

    Returns the cells and the kinds of the rows, and for each row the row that holds its key before the change.
    """
    old = cells[:, :, paired]
    new = _walk(data, old[_END, -1], cells.shape[1])
    cells[:, :, paired] = np.where((new[_TAG] == _UNCHANGED) & (old[_TAG] == _TEXT), old, new)
    is_moved = np.zeros(len(paired), np.bool_)
    for column in key:
        is_moved |= flags(pc.not_equal(_texts(data, old[:, column]), _texts(data, new[:, column])))
    moved = paired[is_moved]
    kinds[moved] = RowKind.INSERT
    origins = np.arange(len(kinds) + len(moved))
    origins[moved + np.arange(len(moved)) + 1] -= 1
    return np.insert(cells, moved, old[:, :, is_moved], axis=2), np.insert(kinds, moved, RowKind.DELETE), origins


def _texts(data: NDArray[np.uint8], column: NDArray[np.int64]) -> pa.Array:
    tags, starts, ends = column
    # In an array over all the bytes, every second value is a cell. Only those are read.
    offsets = np.stack([starts, ends], axis=1).ravel()
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    pieces = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
    texts = pieces.take(pa.array(np.arange(0, len(offsets), 2), mask=tags != _TEXT))
    try:
        return texts.cast(pa.string())
    except pa.ArrowInvalid as error:
        raise CorruptionError(f"PostgreSQL sent a value that is not text: {error}") from None
