"""COPY FROM: from a stream of bytes to batches of rows."""

from dataclasses import replace

import pyarrow as pa

from rtd.codecs.casting.faults import show
from rtd.pgwire.values.calendar import zone_named
from rtd.pgwire.values.columns import ColumnReader
from rtd.pgwire.values.lines import LineSplitter
from rtd.pgwire.values.options import CopyOptions
from rtd.pgwire.values.readers import CellError
from rtd.pgwire.values.splitting import Rows, malformed
from rtd.pgwire.values.tuples import header_size, split_tuples
from rtd.sql.statement import StatementError

_BOM = b"\xef\xbb\xbf"


class CopyDecoder:
    """The rows of one COPY FROM, as batches that a table with the columns of `schema` takes.

    `feed` takes the payloads of CopyData messages, cut anywhere. It holds back at most `row_bytes_max`, which is also
    the limit of one row. Callers join small payloads first, since each call has a fixed cost. A field's metadata
    `paimon` may spell its declared type, for the length or the precision. After an error, or after `finish`, the
    decoder is spent.
    """

    def __init__(self, schema: pa.Schema, options: CopyOptions, time_zone: str, row_bytes_max: int) -> None:
        if options.force_quote != ():
            raise StatementError("FORCE_QUOTE is only for COPY TO", "0A000")
        zone = zone_named(time_zone)
        self._schema = schema
        self._options = options
        self._row_bytes_max = row_bytes_max
        self._readers = [ColumnReader.of(field, options.is_binary, zone) for field in schema]
        self._splitter = LineSplitter(schema.names, options)
        self._pending = bytearray()
        """The input from the start of a row."""
        self._next_try = 0
        """An unfinished row is looked at again once it has doubled, which keeps the time linear."""
        self._lines = 0
        """How many lines came before the pending input."""
        self._has_begun = False
        self._has_ended = False

    def feed(self, data: bytes) -> pa.RecordBatch | None:
        self._pending += data
        if len(self._pending) < self._next_try:
            return None
        batch = self._decode()
        if len(self._pending) > self._row_bytes_max:
            raise self._too_long(0)
        self._next_try = min(2 * len(self._pending), self._row_bytes_max + 1)
        return batch

    def finish(self) -> pa.RecordBatch | None:
        is_binary = self._options.is_binary
        batches = [self._decode()]
        if self._pending and not is_binary:
            self._pending += b"\n"  # The last line need not have its own.
            batches.append(self._decode())
        if self._pending or (is_binary and not self._has_begun):
            problem = "unterminated CSV quoted field" if self._options.is_csv else "unexpected end of the data"
            raise self._located(malformed(0, problem), 0)
        found = [batch for batch in batches if batch is not None]
        return pa.concat_batches(found) if found else None

    def _decode(self) -> pa.RecordBatch | None:
        try:
            rows = self._take_rows()
        except CellError as error:
            raise self._located(error, error.index) from None
        batch = None if rows is None else self._read(rows)
        if self._has_ended:
            if self._pending.strip(b"" if self._options.is_binary else b"\r\n"):
                raise self._located(malformed(0, "there is data after the end-of-copy marker"), 0)
            self._pending.clear()
        return batch

    def _take_rows(self) -> Rows | None:
        if self._has_ended or not self._pending or not (self._has_begun or self._take_header()) or not self._pending:
            return None
        data = bytes(self._pending)
        rows = split_tuples(data, len(self._schema)) if self._options.is_binary else self._splitter.split(data)
        del self._pending[: rows.end]
        self._has_ended = rows.is_last
        return rows

    def _take_header(self) -> bool:
        """Drop what comes before the first row, once all of it is there."""
        data = bytes(self._pending)
        if self._options.is_binary:
            size = header_size(data)
        elif len(data) < len(_BOM) and _BOM.startswith(data):
            size = None
        else:
            size = len(_BOM) if data.startswith(_BOM) else 0
            if self._options.header:
                size = self._skip_names(data, size)
        if size is not None:
            del self._pending[:size]
            self._has_begun = True
        return self._has_begun

    def _skip_names(self, data: bytes, start: int) -> int | None:
        size = self._splitter.first_row_size(data[start:])
        if size is None:
            return None
        header = data[start : start + size]
        if size > self._row_bytes_max:
            raise self._too_long(0)
        if self._options.match_header:
            names = self._schema.names
            plain = replace(self._options, force_null=(), force_not_null=())
            found = [cells[0].as_py() for cells in LineSplitter(names, plain).split(header).columns]
            for name, given in zip(names, found or [None] * len(names), strict=True):
                if given != name.encode():
                    shown = "null" if given is None else show(given.decode(errors="replace"))
                    raise malformed(0, f"column name mismatch in header line: got {shown}, expected {name!r}")
        self._lines += header.count(b"\n")
        return start + size

    def _read(self, rows: Rows) -> pa.RecordBatch | None:
        is_too_long = rows.sizes > self._row_bytes_max
        if is_too_long.any():
            raise self._too_long(int(rows.lines[is_too_long.argmax()]))
        arrays = []
        for name, reader, cells in zip(self._schema.names, self._readers, rows.columns, strict=False):
            try:
                arrays.append(reader.read(cells))
            except CellError as error:
                raise self._located(error, int(rows.lines[error.index]), name) from None
        self._lines += int(rows.lines[-1]) + rows.is_last
        return pa.record_batch(arrays, names=self._schema.names) if arrays else None

    def _too_long(self, line: int) -> StatementError:
        hint = "; a quote may not be closed" if self._options.is_csv else ""
        error = StatementError(f"a row is longer than the limit of {self._row_bytes_max} bytes{hint}", "54000")
        return self._located(error, line)

    def _located(self, error: StatementError, line: int, column: str | None = None) -> StatementError:
        """`line` counts from the start of the input that is being read."""
        place = f"line {self._lines + line + 1}" + ("" if column is None else f', column "{column}"')
        return StatementError(f"COPY, {place}: {error}", error.sqlstate)
