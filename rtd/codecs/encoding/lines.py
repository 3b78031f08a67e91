"""JSON, JSON Lines, CSV and TSV."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.arrays import plain
from rtd.codecs.casting.spelling import TEXT_NULLS, text_bytes
from rtd.codecs.encoding.values import as_text, join, json_objects
from rtd.format.kinds import KIND_COLUMN, KIND_SPELLINGS
from rtd.format.types import is_number

# Whatever a reader could take for a separator, a null, padding or a line of totals.
_NEEDS_QUOTES = (
    rf'[",;|\t\r\n]|^[\s\x{{feff}}]|\s$|^({"|".join(map(re.escape, TEXT_NULLS))})$|(?i:^(grand )?totals?:?$)|^sep='
)
_FORMULA = r"^\s*[-=+@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}]|^[\t\r\n]"
_HARMLESS = r"^[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?$"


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
    """Null is an empty field, and empty text is `""`."""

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
            runs = pc.match_substring_regex(texts, _FORMULA)
            if runs.true_count:
                runs = pc.and_not(runs, pc.match_substring_regex(texts, _HARMLESS))
                if name == KIND_COLUMN:
                    runs = pc.and_not(runs, pc.is_in(texts, pa.array(KIND_SPELLINGS)))
                texts = pc.if_else(runs, join("'", texts), texts)
        return _quote(texts)


def _quote(texts: pa.Array) -> pa.Array:
    needs_quotes = pc.match_substring_regex(texts, _NEEDS_QUOTES)
    if not needs_quotes.true_count:
        return texts
    return pc.if_else(needs_quotes, join('"', pc.replace_substring(texts, '"', '""'), '"'), texts)
