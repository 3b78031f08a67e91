"""Turning the requests that are waiting into one log record."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from rtd.budget import Reservation
from rtd.engine.ledger import Ledger
from rtd.engine.log_format import Receipt, Record
from rtd.format.schema import TableSchema
from rtd.rows.batches import concat
from rtd.rows.casting import Changes
from rtd.tasks import Reply
from rtd.units import MIB

_GROUP_BYTES_MAX = 4 * MIB


@dataclass(frozen=True)
class WriteResult:
    rows: int
    offset: int
    """Where the request's rows end."""
    duplicate: bool = False


@dataclass(eq=False)
class PendingWrite:
    """A checked request. Its reservation is what bounds the queue, and outlives a caller who leaves."""

    changes: Changes
    schema: TableSchema
    reservation: Reservation
    producer: tuple[str, int, int] | None
    """Its name, and the first and last sequence that the request stands for."""
    position: tuple[str, str] | None
    reply: Reply[WriteResult | None] = field(default_factory=Reply)
    """`None` asks the caller to check the request again, against a new schema."""

    def succeed(self, result: WriteResult | None) -> None:
        self.reservation.release()
        self.reply.succeed(result)

    def fail(self, error: Exception) -> None:
        self.reservation.release()
        self.reply.fail(error)


class Group:
    """Requests that are logged together, and acknowledged together. So a duplicate never overtakes its original."""

    def __init__(
        self, inbox: deque[PendingWrite], schema: TableSchema, ledger: Ledger, offset: int, now_ms: int
    ) -> None:
        self.results: dict[PendingWrite, WriteResult] = {}
        self.size = 0
        self._start = self._end = offset
        self._accepted: list[Changes] = []
        self._producers: dict[str, Receipt] = {}
        self._positions: dict[str, str] = {}
        while inbox and (not self.size or self.size + inbox[0].reservation.size <= _GROUP_BYTES_MAX):
            write = inbox.popleft()
            if write.schema is not schema:
                write.succeed(None)
            else:
                self.results[write] = self._duplicate(write, ledger) or self._accept(write, now_ms)

    def _duplicate(self, write: PendingWrite, ledger: Ledger) -> WriteResult | None:
        if write.producer is None:
            return None
        name, first, sequence = write.producer
        latest = self._producers.get(name) or ledger.producers.get(name)
        if latest is None or first > latest.sequence:
            return None
        return WriteResult(latest.rows if sequence == latest.sequence else 0, latest.end, duplicate=True)

    def _accept(self, write: PendingWrite, now_ms: int) -> WriteResult:
        rows = write.changes.rows.num_rows
        self._accepted.append(write.changes)
        self._end += rows
        self.size += write.reservation.size
        if write.producer:
            self._producers[write.producer[0]] = Receipt(write.producer[2], rows, self._end, now_ms)
        if write.position:
            self._positions[write.position[0]] = write.position[1]
        return WriteResult(rows, self._end)

    @property
    def has_record(self) -> bool:
        return bool(self._accepted)

    @property
    def bytes_to_join(self) -> int:
        return self.size if len(self._accepted) > 1 else 0

    def record(self) -> Record:
        changes = self._accepted[0]
        if len(self._accepted) > 1:
            kinds = None
            if any(part.kinds is not None for part in self._accepted):
                kinds = np.concatenate(
                    [np.zeros(len(part.rows), np.int8) if part.kinds is None else part.kinds for part in self._accepted]
                )
            changes = Changes(concat([part.rows for part in self._accepted]), kinds)
        return Record(self._start, changes, self._producers, self._positions)
