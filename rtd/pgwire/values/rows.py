"""Rows as messages: DataRow for results, and CopyData for COPY TO."""

import struct
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.spelling import text_bytes
from rtd.codecs.encoding.values import join
from rtd.pgwire.types import Column
from rtd.pgwire.values.calendar import Zone, zone_named
from rtd.pgwire.values.cells import FEW_ROWS, concatenate, from_rows, mask_of, patch, sized, sizes_of
from rtd.pgwire.values.fitting import restored
from rtd.pgwire.values.options import CopyOptions, chosen_columns
from rtd.pgwire.values.tuples import SIGNATURE, TRAILER
from rtd.pgwire.values.writers import write_binary, write_texts
from rtd.sql.statement import StatementError

_INT32 = struct.Struct("!i").pack
_NULL_FIELD = _INT32(-1)
_ESCAPES = {"\\": "\\\\", "\b": "\\b", "\f": "\\f", "\n": "\\n", "\r": "\\r", "\t": "\\t", "\v": "\\v", "\0": "\\000"}


def encode_rows(rows: pa.RecordBatch, columns: Sequence[Column], binary: Sequence[bool], time_zone: str) -> bytes:
    """One whole DataRow message for each row. Each array is cast to its column's type if need be."""
    return _tuples(b"D", _cells(rows, columns, binary, zone_named(time_zone)), len(rows))


def _cells(rows: pa.RecordBatch, columns: Sequence[Column], binary: Sequence[bool], zone: Zone) -> list[pa.Array]:
    """Binary values have Arrow's binary type, and texts are strings."""
    cells = []
    for array, field, column, is_binary in zip(rows.columns, rows.schema, columns, binary, strict=True):
        write = write_binary if is_binary else write_texts
        try:
            cells.append(write(restored(array, field), column.type, zone))
        except StatementError as error:
            raise StatementError(f'column "{column.name}": {error}', error.sqlstate) from None
    return cells


def _message(tag: bytes, body: bytes) -> bytes:
    return tag + _INT32(len(body) + 4) + body


def _messages(tag: bytes, pieces: Sequence[pa.Array | bytes]) -> bytes:
    """A message of each row's pieces, of which one at least is an array."""
    sizes = sum((len(piece) if isinstance(piece, bytes) else sizes_of(piece) for piece in pieces), 4)
    messages: bytes = text_bytes(concatenate([tag, from_rows(np.asarray(sizes, ">i4")), *pieces])).to_pybytes()
    return messages


def _tuples(tag: bytes, columns: Sequence[pa.Array], rows: int) -> bytes:
    """Results and binary COPY have the same rows: a count of fields, and each field after its size."""
    count = len(columns).to_bytes(2)
    if not columns:
        return _message(tag, count) * rows
    cells = [column.view(pa.binary()) for column in columns]
    if rows > FEW_ROWS:
        return _messages(tag, [count, *(piece for column in cells for piece in sized(column))])
    fields = [[_NULL_FIELD if cell is None else _INT32(len(cell)) + cell for cell in c.to_pylist()] for c in cells]
    return b"".join(_message(tag, count + b"".join(row)) for row in zip(*fields, strict=True))


class CopyEncoder:
    """The whole CopyData messages of one COPY TO: `start`, then `encode` for each batch, then `finish`.

    As with PostgreSQL, each row is a message, and the binary header shares the first one. ADBC relies on that.
    """

    def __init__(self, columns: Sequence[Column], options: CopyOptions, time_zone: str) -> None:
        if options.force_null != () or options.force_not_null != () or options.match_header:
            raise StatementError("FORCE_NULL, FORCE_NOT_NULL and HEADER MATCH are only for COPY FROM", "0A000")
        self._columns = columns
        self._options = options
        self._zone = zone_named(time_zone)
        self._is_forced = chosen_columns("FORCE_QUOTE", options.force_quote, [column.name for column in columns])
        self._unsent = SIGNATURE + bytes(8) if options.is_binary else b""

    def start(self) -> bytes:
        if not self._options.header:
            return b""
        names = [pa.array([column.name]) for column in self._columns]
        return self._lines(names, [False] * len(names), 1)

    def encode(self, rows: pa.RecordBatch) -> bytes:
        if not len(rows):
            return b""
        cells = _cells(rows, self._columns, [self._options.is_binary] * len(self._columns), self._zone)
        if self._options.is_binary:
            return self._with_header(_tuples(b"d", cells, len(rows)))
        return self._lines(cells, self._is_forced, len(rows))

    def finish(self) -> bytes:
        return self._with_header(_message(b"d", TRAILER)) if self._options.is_binary else b""

    def _with_header(self, messages: bytes) -> bytes:
        header = self._unsent
        if not header:
            return messages
        self._unsent = b""
        return b"d" + _INT32(int.from_bytes(messages[1:5]) + len(header)) + header + messages[5:]

    def _lines(self, columns: Sequence[pa.Array], is_forced: Sequence[bool], rows: int) -> bytes:
        if not columns:
            return _message(b"d", b"\n") * rows
        options = self._options
        pieces: list[pa.Array | bytes] = []
        for texts, force in zip(columns, is_forced, strict=True):
            written = self._quoted(texts, force) if options.is_csv else self._escaped(texts)
            filled = written.fill_null(options.null.decode()) if written.null_count else written
            pieces += [filled.view(pa.binary()), options.delimiter]
        return _messages(b"d", [*pieces[:-1], b"\n"])

    def _escaped(self, texts: pa.Array) -> pa.Array:
        delimiter = self._options.delimiter.decode()
        data = text_bytes(texts).to_pybytes()
        # The backslash goes first, as the others add more.
        for character, escape in (_ESCAPES | {delimiter: _ESCAPES.get(delimiter, "\\" + delimiter)}).items():
            if character.encode() in data:
                texts = pc.replace_substring(texts, character, escape)
        return texts

    def _quoted(self, texts: pa.Array, force: bool) -> pa.Array:
        if force:
            return self._quote(texts)
        options = self._options
        data = text_bytes(texts).to_pybytes()
        is_unclear = mask_of(pc.equal(texts, options.null.decode()))
        if len(self._columns) == 1:
            is_unclear = is_unclear | mask_of(pc.equal(texts, "\\."))
        for special in (options.delimiter, options.quote, b"\n", b"\r"):
            if special in data:
                is_unclear = is_unclear | mask_of(pc.match_substring(texts, special))
        return patch(texts, is_unclear, self._quote)

    def _quote(self, texts: pa.Array) -> pa.Array:
        quote = self._options.quote.decode()
        escape = self._options.escape.decode()
        for special in dict.fromkeys((escape, quote)):
            texts = pc.replace_substring(texts, special, escape + special)
        return join(quote, texts, quote)
