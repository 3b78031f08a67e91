"""Writing one task's rows, so that another attempt at the task doubles none of them.

1. Every attempt writes under the same producer. A request's sequence holds its micro-batch, the number of the task's
   rows up to its end, and a fingerprint of those rows.
2. An attempt skips as many rows as the table has, and there the fingerprints must agree. After a shuffle, Spark may
   give a retry its rows in another order, and skipping by count alone would double some and lose others.
3. A request lands only if it starts where the producer's last one ended. Attempts can overlap, and cut their rows
   differently: when a task fails, its Python worker may take that for the end of the rows, and send a short request.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from rtd.client.connection import Query
from rtd.errors import ConflictError, TooLargeError
from rtd.format.buckets import hash_rows
from rtd.format.types import type_from_arrow
from rtd.spark.daemon import DaemonClient, TableAddress

# A sequence has 63 bits. When its micro-batches run out, the next producer takes over. A write that has none counts
# its rows in their bits too.
_BATCHES_PER_PRODUCER = 2**14
_ROWS_PER_BATCH = 2**29
_FINGERPRINTS = 2**20


class Mark(NamedTuple):
    """How far a producer has come."""

    row: int
    fingerprint: int

    @classmethod
    def of(cls, sequence: int) -> Self:
        return cls(*divmod(sequence, _FINGERPRINTS))

    @property
    def sequence(self) -> int:
        return self.row * _FINGERPRINTS + self.fingerprint

    def after(self, rows: pa.Table) -> "Mark":
        total = self.fingerprint + sum(map(fingerprint, rows.to_batches()))
        return Mark(self.row + rows.num_rows, total % _FINGERPRINTS)


@dataclass(frozen=True)
class TaskWriter:
    """One attempt at a task. `name` is the same for all of its attempts, and `batch` numbers a micro-batch."""

    address: TableAddress
    name: str
    batch: int | None
    request_bytes: int
    earlier_attempts_from: int | None = None
    """If there were earlier attempts, the table's offset before any of them wrote."""

    @property
    def _producer(self) -> str:
        return f"{self.name}/{(self.batch or 0) // _BATCHES_PER_PRODUCER}"

    @property
    def _start(self) -> Mark:
        return Mark((self.batch or 0) % _BATCHES_PER_PRODUCER * _ROWS_PER_BATCH, 0)

    def send(self, batches: Iterable[pa.RecordBatch]) -> int:
        """Returns how many rows the task has, whichever attempt wrote them."""
        return self.address.ask(lambda daemon: self._send(daemon, batches))

    async def _send(self, daemon: DaemonClient, batches: Iterable[pa.RecordBatch]) -> int:
        """`ours` is how far this attempt has read its rows, and `landed` how far the table has them.

        Waiting for Spark's rows blocks the event loop, which has nothing else to do.
        """
        ours = self._start
        landed = await self._resume_from(daemon)
        for rows in _requests(batches, self.request_bytes):
            while rows.num_rows:
                if ours == landed:
                    end = ours.after(rows)
                    overtaken_to = await self._write(daemon, rows, ours, end)
                    if overtaken_to is None:
                        ours = end
                        landed = end
                        break
                    landed = overtaken_to
                if landed.row <= ours.row:
                    raise self._mismatch()
                skipped = rows.slice(0, landed.row - ours.row)
                ours = ours.after(skipped)
                rows = rows.slice(skipped.num_rows)
        if ours != landed:
            raise self._mismatch()
        return ours.row - self._start.row

    async def _resume_from(self, daemon: DaemonClient) -> Mark:
        landed = await self._landed(daemon)
        if landed is None:
            await self._check_remembered(daemon)
        return max(landed or self._start, self._start)

    async def _write(self, daemon: DaemonClient, rows: pa.Table, start: Mark, end: Mark) -> Mark | None:
        """If the producer is past `start` already, this writes nothing and returns how far it is."""
        if self._is_in_later_batch(end):
            raise TooLargeError(f"a task may write {_ROWS_PER_BATCH - 1} rows in a micro-batch; use more partitions")
        query: Query = {"producer": self._producer, "first_sequence": start.sequence + 1, "sequence": end.sequence}
        if (await daemon.call("POST", self.address.path("/rows"), query, rows))["duplicate"]:
            return await self._landed(daemon) or start
        return None

    async def _landed(self, daemon: DaemonClient) -> Mark | None:
        sequence = await daemon.table.progress(self._producer)
        if sequence is not None and self._is_in_later_batch(Mark.of(sequence)):
            raise ConflictError(
                f"{self.name} has already written a later batch than {self.batch}; "
                "a query that starts over needs a new name in the option producer"
            )
        return None if sequence is None else Mark.of(sequence)

    def _is_in_later_batch(self, mark: Mark) -> bool:
        return self.batch is not None and mark.row >= self._start.row + _ROWS_PER_BATCH

    async def _check_remembered(self, daemon: DaemonClient) -> None:
        if self.earlier_attempts_from is not None:
            reply = await daemon.call("GET", self.address.path("/producers"))
            if reply["remembered_from"] > self.earlier_attempts_from:
                raise ConflictError(
                    f"table {self.address.table} has had too many producers since this job began to tell what an "
                    f"earlier attempt of {self.name} wrote, so a retry could double rows; use fewer partitions"
                )

    def _mismatch(self) -> ConflictError:
        return ConflictError(
            f"an earlier attempt of {self.name} wrote other rows, or had them in another order, so going on could "
            "double some and lose others; make each partition repeatable, as with sortWithinPartitions"
        )


def _requests(batches: Iterable[pa.RecordBatch], bytes_max: int) -> Iterator[pa.Table]:
    """The same rows in requests of up to `bytes_max`, or of one row that is larger."""
    request: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        for part in _halves(batch, bytes_max):
            if request and size + part.nbytes > bytes_max:
                yield pa.Table.from_batches(request)
                request = []
                size = 0
            request.append(part)
            size += part.nbytes
    if request:
        yield pa.Table.from_batches(request)


def _halves(batch: pa.RecordBatch, bytes_max: int) -> Iterator[pa.RecordBatch]:
    if batch.nbytes > bytes_max and batch.num_rows > 1:
        middle = batch.num_rows // 2
        yield from _halves(batch.slice(0, middle), bytes_max)
        yield from _halves(batch.slice(middle), bytes_max)
    elif batch.num_rows:
        yield batch


def fingerprint(rows: pa.RecordBatch) -> int:
    """A checksum that does not depend on the rows' order. That of several batches is the sum of theirs."""
    return rows.num_rows + _of_columns(rows.columns)  # type: ignore[no-any-return]


def _of_columns(columns: list[pa.Array]) -> int:
    """Flat values are hashed row by row. The members of a nested column count as rows of their own."""
    total = 0
    flat = []
    for column in columns:
        if pa.types.is_map(column.type):
            column = column.cast(pa.list_(pa.struct([column.type.key_field, column.type.item_field])))
        if pa.types.is_struct(column.type):
            total += _of_columns(column.flatten())
            flat.append(column.is_valid())
        elif pa.types.is_nested(column.type):
            total += _of_columns([column.flatten()])
            flat.append(column.value_lengths())
        elif not pa.types.is_null(column.type):
            kind = type_from_arrow(column.type)
            flat.append(column if column.type == kind.arrow else column.cast(kind.arrow))
    if flat and len(flat[0]):
        total += int(hash_rows(flat, [type_from_arrow(column.type) for column in flat]).sum(dtype=np.int64))
    return total
