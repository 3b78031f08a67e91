"""Checked rows, kept in a temporary file until all are checked. What is sent is thus exactly what was checked."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import pyarrow as pa

from rtd.format.kinds import KIND_COLUMN, KIND_SPELLINGS
from rtd.rows.changes import Changes
from rtd.units import MIB

PART_BYTES = 4 * MIB


class Spool:
    def __init__(self, file: IO[bytes], schema: pa.Schema) -> None:
        self._file = file
        self._schema = schema.append(pa.field(KIND_COLUMN, pa.string()))
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        self._writer = pa.ipc.new_stream(file, self._schema, options=options)
        self.rows = 0
        self.size = 0
        self.largest_row_bytes = 0
        """Of the rows too large to share a part."""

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


@contextmanager
def open_spool(schema: pa.Schema) -> Iterator[Spool]:
    with tempfile.TemporaryFile() as file:
        yield Spool(file, schema)
