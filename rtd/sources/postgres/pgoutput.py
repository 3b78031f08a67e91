"""The replication stream, in version 1 of pgoutput. No library reads it into columns. Nothing here does I/O.

`StreamParser` sorts the messages by table and transaction, and leaves their values alone. `read_rows` then turns many
of one table's messages into columns at once.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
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
from rtd.sources.postgres.values import convert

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
_BEGIN = struct.Struct(">xQqI")
_COMMIT = struct.Struct(">xBQQq")
_FEEDBACK = struct.Struct(">cQQQq?")

_INSERT, _UPDATE, _DELETE = b"IUD"
_TEXT, _UNCHANGED, _NULL = b"tun"
_KINDS = pa.array(KIND_SPELLINGS)

_Cells = NDArray[np.int64]
"""Where the values of some tuples are. It is indexed by `_TAG`, `_START` or `_END`, then by column, then by tuple."""
_TAG, _START, _END = range(3)


@dataclass(frozen=True, eq=False)
class Relation:
    """A table's columns as of some changes. The stream sends a new one after anything that may have altered them."""

    oid: int
    types: tuple[int, ...]
    identity: tuple[bool, ...]
    """For each column, whether an update or a delete gives its old value."""


class Change(NamedTuple):
    """Changes sort in their order, which is the same each time that PostgreSQL sends them."""

    lsn: int
    """The LSN of its transaction's commit."""
    number: int
    """Its number among the changes of that transaction."""
    commit_us: int
    relation: Relation
    message: bytes

    @property
    def is_truncate(self) -> bool:
        return not self.message

    @property
    def is_edit(self) -> bool:
        """Whether it is an update or a delete."""
        return self.message[0] != _INSERT


@dataclass
class Round:
    """A stretch of the stream."""

    changes: dict[int, list[Change]] = field(default_factory=lambda: defaultdict(list))
    """They are sorted by their relation's OID."""
    end: int = 0
    """With this round, all transactions that were committed before this LSN have been received whole."""
    migrations: set[int] = field(default_factory=set)
    """The ids of the transactions in which a relation was sent. They may have altered a table, or come after that."""
    commit_time_s: float | None = None
    """When the latest whole transaction was committed, if there is one."""


def feedback(received: int, confirmed: int, now_s: float) -> bytes:
    """The message which tells the server that it need never again send what was committed before `confirmed`."""
    return _FEEDBACK.pack(b"r", received, confirmed, confirmed, int((now_s - _EPOCH_S) * 1e6), False)


class StreamParser:
    """Holds changes until they are taken. One task owns it, and may call `feed` in a thread.

    A transaction is held back until its commit, unless it grows to `transaction_bytes_max`.
    """

    def __init__(self, transaction_bytes_max: int) -> None:
        self.size = 0
        """The memory that the changes held here take, in bytes."""
        self.wants_feedback = False
        self.is_in_transaction = False
        self._transaction_bytes_max = transaction_bytes_max
        self._relations: dict[int, Relation] = {}
        self._ready = Round()
        self._ready_bytes = 0
        # The rest describes the open transaction.
        self._held: list[Change] = []
        self._lsn = 0
        self._commit_us = 0
        self._xid = 0
        self._count = 0

    @property
    def end(self) -> int:
        return self._ready.end

    def start_at(self, lsn: int) -> None:
        """Note where the stream begins. The server says nothing until its log goes beyond that."""
        self._ready.end = lsn

    def feed(self, frames: Iterable[memoryview]) -> None:
        for frame in frames:
            try:
                if frame[0] == ord("w"):
                    self._read_message(bytes(frame[_FRAME_HEADER_BYTES:]))
                elif frame[0] == ord("k"):
                    self._read_keepalive(frame)
                else:
                    raise UnsupportedError(f"PostgreSQL sent a frame of the unknown kind {bytes(frame[:1])!r}")
            except (struct.error, LookupError) as error:
                raise CorruptionError(f"PostgreSQL sent a malformed replication message: {error!r}") from None
        if self.size - self._ready_bytes >= self._transaction_bytes_max:
            self._release()

    def take(self) -> Round:
        """Hand over the changes that are ready."""
        taken = self._ready
        self._ready = Round(end=taken.end)
        self.size -= self._ready_bytes
        self._ready_bytes = 0
        return taken

    def _read_keepalive(self, frame: memoryview) -> None:
        end, _, wants_feedback = _KEEPALIVE.unpack(frame)
        self.wants_feedback |= wants_feedback
        if not self.is_in_transaction:
            self._ready.end = max(self._ready.end, end)

    def _read_message(self, message: bytes) -> None:
        match message[:1]:
            case b"I" | b"U" | b"D":
                (oid,) = _OID.unpack_from(message, 1)
                self._hold(self._relations[oid], message)
            case b"B":
                self._lsn, self._commit_us, self._xid = _BEGIN.unpack(message)
                self.is_in_transaction = True
                self._count = 0
            case b"C":
                _, _, end, time_us = _COMMIT.unpack(message)
                self._ready.end = max(self._ready.end, end)
                self._ready.commit_time_s = _EPOCH_S + time_us / 1e6
                self.is_in_transaction = False
                self._release()
            case b"R":
                relation = _read_relation(message)
                self._relations[relation.oid] = relation
                self._ready.migrations.add(self._xid)
            case b"T":
                for (oid,) in _OID.iter_unpack(message[6:]):
                    self._hold(self._relations[oid], b"")
            case b"O" | b"Y":  # A transaction's origin and a type's name are of no use here.
                pass
            case other:
                raise UnsupportedError(f"PostgreSQL sent a message of the unknown kind {other!r}")

    def _hold(self, relation: Relation, message: bytes) -> None:
        self._held.append(Change(self._lsn, self._count, self._commit_us, relation, message))
        self._count += 1
        self.size += len(message) + _CHANGE_BYTES + _CELL_BYTES * len(relation.types)

    def _release(self) -> None:
        changes = self._ready.changes
        for change in self._held:
            changes[change.relation.oid].append(change)
        self._held.clear()
        self._ready_bytes = self.size


def _read_relation(message: bytes) -> Relation:
    (oid,) = _OID.unpack_from(message, 1)
    rest = message[5:].split(b"\0", 2)[2]  # The schema's and the table's name come first.
    (count,) = struct.unpack_from(">xH", rest)
    rest = rest[3:]
    types = []
    identity = []
    for _column in range(count):
        # A column is a byte of flags, a name that ends in a zero, the type's OID and its modifier.
        identity.append(bool(rest[0] & 1))
        rest = rest[1:].partition(b"\0")[2]
        types.append(_OID.unpack_from(rest)[0])
        rest = rest[8:]
    return Relation(oid, tuple(types), tuple(identity))


Places = tuple[int | None, ...]
"""For each value of a relation's rows, the index of the field that it belongs in, if it is to be read."""


def read_rows(
    changes: Sequence[Change], places: Mapping[Relation, Places], fields: Sequence[Field], key: Sequence[str]
) -> tuple[pa.RecordBatch, dict[str, Mask], pa.RecordBatch | None]:
    """Read inserts, updates and deletes as the `rows`, `unchanged` and `old_keys` of `fill_unchanged`.

    A change of key becomes a delete and an insert. A field that a relation has no value for is null.
    """
    messages = [change.message for change in changes]
    # The padding lets `_Tuples` read a length after the last tag, whether or not one follows it.
    data = np.frombuffer(b"".join([*messages, bytes(4)]), np.uint8)
    lengths = np.fromiter(map(len, messages), np.int64, len(messages))
    heads = np.cumsum(lengths) - lengths
    actions = data[heads]
    tuples = _Tuples(data, changes, places, len(fields))
    cells, ends = tuples.walk(np.arange(len(heads)), heads + _FIRST_TUPLE_AT)
    # An update begins with the old tuple if its key changed or is stored apart, or under REPLICA IDENTITY FULL.
    paired = np.flatnonzero((actions == _UPDATE) & (data[heads + _FIRST_TUPLE_AT] != ord("N")))
    new = None
    if len(paired):
        new, ends[paired] = tuples.walk(paired, ends[paired])
    # Arrow is given the offsets unchecked, so they must lie within their messages.
    if (ends != heads + lengths).any():
        raise CorruptionError("PostgreSQL sent a row that does not fit its table's columns")
    kinds = np.select([actions == _UPDATE, actions == _DELETE], [RowKind.UPDATE_AFTER, RowKind.DELETE], RowKind.INSERT)
    names = [column.name for column in fields]
    origins = None
    if new is not None:
        cells, kinds, origins = _unpair(data, cells, new, kinds, paired, [names.index(name) for name in key])
    columns = [convert(_texts(data, cells[:, at]), column) for at, column in enumerate(fields)]
    rows = pa.record_batch([*columns, _KINDS.take(kinds)], names=[*names, KIND_COLUMN])
    unchanged = dict(zip(names, cells[_TAG] == _UNCHANGED, strict=True))
    return rows, unchanged, None if origins is None else rows.select(key).take(origins)


class _Tuples:
    """Finds the cells of the changes' tuples, a column at a time, for all changes whose relations are alike at once.

    A tuple is a marker, a count, and a tag for each cell. The tag of a text is followed by its length and its bytes.
    """

    def __init__(
        self, data: NDArray[np.uint8], changes: Sequence[Change], places: Mapping[Relation, Places], width: int
    ) -> None:
        self._data = data
        self._lengths = np.ndarray(len(data) - 3, ">u4", data, strides=(1,))
        self._width = width
        self._shapes = list(set(places.values()))
        self._shape_of = np.zeros(len(changes), np.int64)
        if len(self._shapes) > 1:
            numbers = {relation: self._shapes.index(shape) for relation, shape in places.items()}
            self._shape_of[:] = [numbers[change.relation] for change in changes]

    def walk(self, rows: Indices, markers: Indices) -> tuple[_Cells, Indices]:
        """The cells of the tuples that start at `markers` in these changes, and where each tuple ends."""
        cells = np.zeros((3, self._width, len(rows)), np.int64)
        cells[_TAG] = _NULL
        ends = np.empty(len(rows), np.int64)
        for number, shape in enumerate(self._shapes):
            alike = np.flatnonzero(self._shape_of[rows] == number) if len(self._shapes) > 1 else slice(None)
            at = markers[alike] + 3
            for place in shape:
                tags, starts, at = self._step(at)
                if place is not None:
                    cells[:, place, alike] = tags, starts, at
            ends[alike] = at
        is_known = (cells[_TAG] == _TEXT) | (cells[_TAG] == _UNCHANGED) | (cells[_TAG] == _NULL)
        if not is_known.all():
            raise CorruptionError("PostgreSQL sent a malformed row")
        return cells, ends

    def _step(self, at: Indices) -> tuple[NDArray[np.uint8], Indices, Indices]:
        """The tags of the cells that begin here, and where their texts start and end."""
        try:
            tags = self._data[at]
            is_text = tags == _TEXT
            starts = at + 1 + 4 * is_text
            return tags, starts, starts + self._lengths[at + 1] * is_text
        except IndexError:
            raise CorruptionError("PostgreSQL sent a row with too few values") from None


def _unpair(
    data: NDArray[np.uint8], cells: _Cells, new: _Cells, kinds: Indices, paired: Indices, key: list[int]
) -> tuple[_Cells, Indices, Indices]:
    """Give the `paired` updates their `new` tuples, and keep an old tuple only as the delete of a changed key.

    Returns the cells and the kinds of the rows, and for each row the row that holds its key before the change.
    """
    old = cells[:, :, paired]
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
        raise InvalidInputError(f"PostgreSQL sent a value that is not text: {error}") from None
