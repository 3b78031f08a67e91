"""The replication stream, version 1 of pgoutput, sorted into each table's changes. No I/O."""

import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rtd.errors import UnsupportedError
from rtd.sources.postgres.catalog import Column

_EPOCH_S = 946_684_800
_HEADER_BYTES = 25
# What a change and each of its cells cost in memory, beyond their text.
CHANGE_BYTES = 256
CELL_BYTES = 32

_OID = struct.Struct(">I")
_KEEPALIVE = struct.Struct(">xQq?")
_BEGIN = struct.Struct(">xQ")
_COMMIT = struct.Struct(">xBQQq")
_FEEDBACK = struct.Struct(">cQQQq?")


class Place(NamedTuple):
    """Where a change stands among its table's. PostgreSQL gives the same order each time that it sends them."""

    lsn: int
    """Of its transaction's commit."""
    number: int
    """Among the table's changes in that transaction."""


@dataclass(frozen=True)
class Relation:
    """A table's columns as of some change."""

    columns: tuple[Column, ...]


class Change(NamedTuple):
    place: Place
    relation: Relation | None
    """None for a truncate."""
    message: bytes


Changes = dict[int, list[Change]]
"""By the table's OID."""


def feedback(lsn: int, now_s: float) -> bytes:
    """Tells the server that it need never again send what ends at or before `lsn`."""
    return _FEEDBACK.pack(b"r", lsn, lsn, lsn, int((now_s - _EPOCH_S) * 1e6), False)


class Decoder:
    """Holds changes until they are taken. It drops those of other tables, and those before a table's start."""

    def __init__(self, starts: Mapping[int, Place]) -> None:
        self.end = 0
        """Every transaction that ends at or before this LSN has been received."""
        self.commit_time_s: float | None = None
        """Of the latest transaction since `take`."""
        self.wants_feedback = False
        self.is_in_transaction = False
        self._starts = starts
        self._relations: dict[int, Relation] = {}
        self._changes: list[tuple[int, Change]] = []
        self._sizes = [0, 0]  # Of committed transactions, and of the open one.
        self._committed = 0
        self._lsn = 0
        self._counts: dict[int, int] = {}

    @property
    def size(self) -> int:
        return sum(self._sizes)

    def feed(self, frames: Iterable[memoryview]) -> None:
        for frame in frames:
            if frame[0] == ord("w"):
                self._read(bytes(frame[_HEADER_BYTES:]))
                continue
            end, _, wants_feedback = _KEEPALIVE.unpack(frame)
            self.wants_feedback |= wants_feedback
            if not self.is_in_transaction:
                self.end = max(self.end, end)

    def take(self, transaction_bytes_max: int) -> Changes:
        """The committed transactions, and what has come of the open one if it is too large to wait for."""
        is_oversized = self._sizes[1] >= transaction_bytes_max
        count = len(self._changes) if is_oversized else self._committed
        taken: Changes = defaultdict(list)
        for oid, change in self._changes[:count]:
            taken[oid].append(change)
        del self._changes[:count]
        self._sizes = [0, 0 if is_oversized else self._sizes[1]]
        self._committed = 0
        self.commit_time_s = None
        return taken

    def _read(self, message: bytes) -> None:
        match message[:1]:
            case b"I" | b"U" | b"D":
                (oid,) = _OID.unpack_from(message, 1)
                self._add(oid, self._relations[oid], message)
            case b"B":
                (self._lsn,) = _BEGIN.unpack_from(message)
                self.is_in_transaction = True
                self._counts = {}
            case b"C":
                _, _, end, time_us = _COMMIT.unpack(message)
                self.end = max(self.end, end)
                self.commit_time_s = _EPOCH_S + time_us / 1e6
                self.is_in_transaction = False
                self._committed = len(self._changes)
                self._sizes = [self.size, 0]
            case b"R":
                oid, relation = _read_relation(message)
                # It is sent again after every VACUUM and ANALYZE, which must not split a batch.
                if self._relations.get(oid) != relation:
                    self._relations[oid] = relation
            case b"T":
                for (oid,) in _OID.iter_unpack(message[6:]):
                    self._add(oid, None, b"")
            case b"O" | b"Y":  # A transaction's origin, and a type's name.
                pass
            case other:
                raise UnsupportedError(f"PostgreSQL sent a message of the unknown kind {other!r}")

    def _add(self, oid: int, relation: Relation | None, message: bytes) -> None:
        place = Place(self._lsn, self._counts.get(oid, 0))
        self._counts[oid] = place.number + 1
        if oid in self._starts and place >= self._starts[oid]:
            self._changes.append((oid, Change(place, relation, message)))
            self._sizes[1] += len(message) + CHANGE_BYTES + (CELL_BYTES * len(relation.columns) if relation else 0)


def _read_relation(message: bytes) -> tuple[int, Relation]:
    rest = message[5:].split(b"\0", 2)[2]  # After the schema's and the table's name.
    (count,) = struct.unpack_from(">xH", rest)
    at = 3
    columns = []
    for _ in range(count):
        end = rest.index(0, at + 1)
        columns.append(Column(rest[at + 1 : end].decode(), *struct.unpack_from(">Ii", rest, end + 1)))
        at = end + 9
    return _OID.unpack_from(message, 1)[0], Relation(tuple(columns))
