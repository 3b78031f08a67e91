"""Keeping checked rows until all are checked, and sending them so that an interrupted load can go on.

A load is a producer, and a part's sequence is the count of rows up to its end. The table's progress for that producer
is therefore the number of rows that it has.
"""

import re
import secrets
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import pyarrow as pa

from rtd.cli.progress import read_ahead
from rtd.cli.terminal import counted, remark, terminate_as_interrupt
from rtd.client.blocking import BlockingTable
from rtd.errors import ConflictError, InvalidInputError, RtdError, TooLargeError
from rtd.format.kinds import KIND_COLUMN, KIND_SPELLINGS
from rtd.rows.batches import Changes
from rtd.units import MIB

PART_BYTES = 4 * MIB

WritePart = Callable[[pa.RecordBatch, str, int], object]
"""Writes some rows under a producer and a sequence."""


class Spool:
    """Checked rows in a temporary file, so that what is sent is exactly what was checked.

    One thread adds all rows. After that, one thread may read the parts.
    """

    def __init__(self, schema: pa.Schema) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._schema = schema.append(pa.field(KIND_COLUMN, pa.string()))
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        self._writer = pa.ipc.new_stream(self._file, self._schema, options=options)
        self.rows = 0
        self.size = 0
        self.largest_row_bytes = 0
        """The size of the largest row that went into the file alone, as one does that is too large to share a part."""

    def close(self) -> None:
        self._file.close()

    def add(self, changes: Changes) -> None:
        count = changes.rows.num_rows
        kinds = pa.nulls(count, pa.string()) if changes.kinds is None else pa.array(KIND_SPELLINGS).take(changes.kinds)
        self._add(pa.RecordBatch.from_arrays([*changes.rows.columns, kinds], schema=self._schema))

    def _add(self, batch: pa.RecordBatch) -> None:
        size = batch.nbytes
        half = batch.num_rows // 2
        if size > PART_BYTES and half:
            self._add(batch[:half])
            self._add(batch[half:])
        elif batch.num_rows:
            self._writer.write_batch(batch)
            self.rows += batch.num_rows
            self.size += size
            self.largest_row_bytes = max(self.largest_row_bytes, 0 if half else size)

    def parts(self) -> Iterator[pa.RecordBatch]:
        """All rows in order, in parts of up to `PART_BYTES`. Nothing can be added afterwards."""
        self._writer.close()
        self._file.seek(0)
        waiting: list[pa.RecordBatch] = []
        size = 0
        for batch in pa.ipc.open_stream(self._file):
            if waiting and size + batch.nbytes > PART_BYTES:
                yield _joined(waiting)
                waiting = []
                size = 0
            waiting.append(batch)
            size += batch.nbytes
        if waiting:
            yield _joined(waiting)


def _joined(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    part = pa.concat_batches(batches)
    return part.drop_columns(KIND_COLUMN) if part[KIND_COLUMN].null_count == part.num_rows else part


@dataclass
class Bookmark:
    """How far a load has come. As text, it is the ID that `--resume` takes. Only the sending thread changes it."""

    load: str
    fingerprint: str
    """A hash of the input and of how it is read, so that other rows are never taken for the rest of these."""
    rows: int = 0

    @classmethod
    def for_input(cls, fingerprint: str, resume: str | None) -> Self:
        if resume is None:
            return cls(secrets.token_hex(8), fingerprint)
        if not (match := re.fullmatch(r"([0-9a-f]{16})-([0-9a-f]+)-([0-9]{1,18})", resume)):
            raise InvalidInputError(f"--resume takes the ID that the interrupted load printed, not {resume!r}")
        if match[2] != fingerprint:
            raise InvalidInputError("--resume needs the same input and the same flags as the interrupted load had")
        return cls(match[1], fingerprint, int(match[3]))

    @property
    def producer(self) -> str:
        return f"write-{self.load}"

    def __str__(self) -> str:
        return f"{self.load}-{self.fingerprint}-{self.rows}"

    def catch_up(self, table: BlockingTable) -> None:
        """The table may have one part more than was acknowledged, but never less."""
        rows = table.progress(self.producer) or 0
        if rows < self.rows:
            raise ConflictError(
                f"{table.name} no longer knows that this load wrote {counted(self.rows, 'row')}, "
                "so it cannot be resumed; it has been idle too long, or this is another table"
            )
        self.rows = rows


def send(spool: Spool, write: WritePart, bookmark: Bookmark) -> None:
    if spool.size > PART_BYTES:  # A process that is killed could not print the ID later.
        remark(f"sending {counted(spool.rows - bookmark.rows, 'row')}; if interrupted, add --resume {bookmark}")
    try:
        with (
            terminate_as_interrupt(),
            read_ahead(spool.parts(), "Writing", lambda: bookmark.rows, spool.rows) as parts,
        ):
            end = 0
            for part in parts:
                end += part.num_rows
                if end > bookmark.rows:
                    _send_part(part[bookmark.rows - end :], write, bookmark)
    except (RtdError, OSError, KeyboardInterrupt) as error:
        was_refused = isinstance(error, RtdError) and error.status < 500
        if bookmark.rows or not was_refused:
            remark(
                f"stopped after {bookmark.rows:,} of {counted(spool.rows, 'row')} were acknowledged; "
                f"to go on without duplicates, run the same command with --resume {bookmark}"
            )
        raise


def _send_part(part: pa.RecordBatch, write: WritePart, bookmark: Bookmark) -> None:
    try:
        write(part, bookmark.producer, bookmark.rows + part.num_rows)
    except TooLargeError:  # The part is too large for this daemon's memory, or has too many partitions.
        if not (half := part.num_rows // 2):
            raise
        _send_part(part[:half], write, bookmark)
        _send_part(part[half:], write, bookmark)
    else:
        bookmark.rows += part.num_rows
