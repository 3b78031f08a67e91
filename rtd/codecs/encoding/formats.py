"""One encoder for each format. An encoder serves one output, and its caller makes one call at a time."""

import io
import re
from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs import media
from rtd.codecs.casting.arrays import plain
from rtd.codecs.casting.spelling import TEXT_NULLS, text_bytes
from rtd.codecs.encoding.values import as_text, join, json_objects
from rtd.errors import InvalidInputError, UnsupportedError
from rtd.format.kinds import KIND_COLUMN, KIND_SPELLINGS
from rtd.format.types import is_number
from rtd.units import MIB

_ROW_GROUP_BYTES = 16 * MIB
# Without options, Arrow would look for them in the environment each time.
_IPC_OPTIONS = pa.ipc.IpcWriteOptions()
# A field is quoted if a reader could take it for a separator, a null, padding or a line of totals.
_NEEDS_QUOTES = (
    rf'[",;|\t\r\n]|^[\s\x{{feff}}]|\s$|^({"|".join(map(re.escape, TEXT_NULLS))})$|(?i:^(grand )?totals?:?$)|^sep='
)
# A spreadsheet would run such a field, unless it is just a number.
_FORMULA = r"^\s*[-=+@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}]|^[\t\r\n]"
_NUMBER = r"^[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?$"


class Encoder(Protocol):
    def encode(self, batch: pa.RecordBatch) -> bytes:
        """The next bytes of the output, which may be none."""

    def finish(self) -> bytes:
        """The last bytes. The output is whole even if there was no batch."""


def open_encoder(media_type: str, schema: pa.Schema, *, escape_formulas: bool) -> Encoder:
    """`escape_formulas` puts an apostrophe before CSV and TSV text that a spreadsheet would run."""
    match media_type:
        case media.ARROW:
            return ArrowEncoder(schema)
        case media.PARQUET:
            return ParquetEncoder(schema)
        case media.NDJSON:
            return JsonLinesEncoder()
        case media.JSON:
            return JsonArrayEncoder()
        case media.CSV | media.TSV:
            return DelimitedEncoder(schema, "," if media_type == media.CSV else "\t", escape_formulas)
    raise InvalidInputError(f"rows cannot be written as {media_type!r}")


def _drain(sink: io.BytesIO) -> bytes:
    """Take what has been written so far. Arrow's writers count their own position, so they do not notice."""
    data = sink.getvalue()
    sink.seek(0)
    sink.truncate()
    return data


class ArrowEncoder:
    def __init__(self, schema: pa.Schema) -> None:
        self._sink = io.BytesIO()
        self._writer = pa.ipc.new_stream(self._sink, schema, options=_IPC_OPTIONS)

    def encode(self, batch: pa.RecordBatch) -> bytes:
        self._writer.write_batch(batch)
        return _drain(self._sink)

    def finish(self) -> bytes:
        self._writer.close()
        return _drain(self._sink)


class ParquetEncoder:
    """Batches wait until they fill a row group, since small groups make a file slow to read."""

    def __init__(self, schema: pa.Schema) -> None:
        import pyarrow.parquet as pq  # It is slow to import, and most output is not Parquet.

        self._sink = io.BytesIO()
        self._waiting: list[pa.RecordBatch] = []
        self._waiting_bytes = 0
        try:
            self._writer = pq.ParquetWriter(self._sink, schema, compression="zstd")
        except pa.ArrowNotImplementedError as error:
            raise UnsupportedError(f"Parquet cannot hold these columns: {error}") from None

    def encode(self, batch: pa.RecordBatch) -> bytes:
        if batch.num_rows:
            self._waiting.append(batch)
            self._waiting_bytes += batch.nbytes
        if self._waiting_bytes >= _ROW_GROUP_BYTES:
            self._write_row_group()
        return _drain(self._sink)

    def finish(self) -> bytes:
        if self._waiting:
            self._write_row_group()
        self._writer.close()
        return _drain(self._sink)

    def _write_row_group(self) -> None:
        self._writer.write_table(pa.Table.from_batches(self._waiting))
        self._waiting = []
        self._waiting_bytes = 0


class JsonLinesEncoder:
    def encode(self, batch: pa.RecordBatch) -> bytes:
        return bytes(text_bytes(json_objects(batch.schema.names, batch.columns, batch.num_rows, "\n")))

    def finish(self) -> bytes:
        return b""


class JsonArrayEncoder:
    def __init__(self) -> None:
        self._has_begun = False

    def encode(self, batch: pa.RecordBatch) -> bytes:
        if not batch.num_rows:
            return b""
        objects = text_bytes(json_objects(batch.schema.names, batch.columns, batch.num_rows, ",\n"))
        opening = b",\n" if self._has_begun else b"["
        self._has_begun = True
        return b"".join((opening, objects[:-2]))

    def finish(self) -> bytes:
        return b"]\n" if self._has_begun else b"[]\n"


class DelimitedEncoder:
    """Null is an empty field, and empty text is `""`.

    Arrow's CSV writer would quote every string, takes no nested or binary values, and cannot escape formulas.
    """

    def __init__(self, schema: pa.Schema, delimiter: str, escape_formulas: bool) -> None:
        self._delimiter = delimiter
        self._escape_formulas = escape_formulas
        names = self._fields(pa.array(schema.names, pa.string()), "").to_pylist()
        self._unsent_header = f"{delimiter.join(names)}\n".encode()

    def encode(self, batch: pa.RecordBatch) -> bytes:
        if not batch.num_rows or not batch.num_columns:
            return self.finish()
        columns = map(self._fields, batch.columns, batch.schema.names)
        lines = pc.binary_join_element_wise(*(column.fill_null("") for column in columns), self._delimiter)
        # Readers skip blank rows, so a row of nulls spells one out.
        blank = pc.equal(pc.binary_length(lines), batch.num_columns - 1)
        if blank.true_count:
            lines = pc.if_else(blank, join("NULL", lines), lines)
        return b"".join((self.finish(), text_bytes(join(lines, "\n"))))

    def finish(self) -> bytes:
        header = self._unsent_header
        self._unsent_header = b""
        return header

    def _fields(self, column: pa.Array, name: str) -> pa.Array:
        column = plain(column)
        texts = as_text(column)
        if is_number(column.type) or pa.types.is_timestamp(column.type):
            return texts
        if self._escape_formulas:
            is_formula = pc.match_substring_regex(texts, _FORMULA)
            if is_formula.true_count:
                is_formula = pc.and_not(is_formula, pc.match_substring_regex(texts, _NUMBER))
                if name == KIND_COLUMN:
                    is_formula = pc.and_not(is_formula, pc.is_in(texts, pa.array(KIND_SPELLINGS)))
                texts = pc.if_else(is_formula, join("'", texts), texts)
        needs_quotes = pc.match_substring_regex(texts, _NEEDS_QUOTES)
        if not needs_quotes.true_count:
            return texts
        return pc.if_else(needs_quotes, join('"', pc.replace_substring(texts, '"', '""'), '"'), texts)
