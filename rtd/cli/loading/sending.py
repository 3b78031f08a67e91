"""Sending checked rows so that an interrupted load can go on without duplicates.

A load is a producer, and a part's sequence is the count of rows up to its end. The table's progress for that producer
is therefore the number of rows that it has.
"""

import re
import secrets
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol, Self

import pyarrow as pa

from rtd.cli.loading.display import progress_bar
from rtd.cli.loading.spool import PART_BYTES, Spool
from rtd.cli.loading.threads import read_ahead
from rtd.cli.terminal import counted, remark
from rtd.client.blocking import BlockingTable
from rtd.errors import ConflictError, InvalidInputError, RtdError, TooLargeError


class Write(Protocol):
    def __call__(self, part: pa.RecordBatch, /, *, producer: str, sequence: int) -> object: ...


@dataclass
class Bookmark:
    """The ID that `--resume` takes."""

    load: str
    fingerprint: str
    """Of the input and of how it is read: other rows must never be taken for the rest of these."""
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


def send(spool: Spool, write: Write, bookmark: Bookmark) -> None:
    if spool.size > PART_BYTES:  # A killed process has no last words.
        remark(f"sending {counted(spool.rows - bookmark.rows, 'row')}; if interrupted, add --resume {bookmark}")
    try:
        with _terminate_as_interrupt(), progress_bar("Writing", spool.rows) as show, read_ahead(spool.parts()) as parts:
            end = 0
            for part in parts:
                end += part.num_rows
                if end > bookmark.rows:
                    _send_part(part[bookmark.rows - end :], write, bookmark)
                show(end)
    except (RtdError, OSError, KeyboardInterrupt) as error:
        was_refused = isinstance(error, RtdError) and error.status < 500
        if bookmark.rows or not was_refused:
            remark(
                f"stopped after {bookmark.rows:,} of {counted(spool.rows, 'row')} were acknowledged; "
                f"to go on without duplicates, run the same command with --resume {bookmark}"
            )
        raise


def _send_part(part: pa.RecordBatch, write: Write, bookmark: Bookmark) -> None:
    try:
        write(part, producer=bookmark.producer, sequence=bookmark.rows + part.num_rows)
    except TooLargeError:  # For this daemon's memory, or with too many partitions.
        if not (half := part.num_rows // 2):
            raise
        _send_part(part[:half], write, bookmark)
        _send_part(part[half:], write, bookmark)
    else:
        bookmark.rows += part.num_rows


@contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
