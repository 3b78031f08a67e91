"""Runs of rows as readers find them, and as a table wants them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.faults import BadValueError, Place, bad_value, first_true, row_number
from rtd.codecs.casting.names import NameMatchError, match_names
from rtd.codecs.casting.objects import cast_objects, refuse_nested_keys
from rtd.codecs.casting.spelling import TEXT_NULLS, Spelling
from rtd.codecs.casting.tables import cast_column, target_of, validated
from rtd.codecs.decoding.options import ReadOptions
from rtd.codecs.remedies import OptionError, Remedy
from rtd.errors import InvalidInputError
from rtd.format.schema import TableSchema
from rtd.format.types import FLOATS, is_number

_PART_ROWS = 1 << 14


@dataclass(frozen=True)
class Part:
    """Some rows of the input, not yet cast."""

    names: Sequence[str]
    columns: Sequence[pa.Array | list[Any]]
    """Arrow arrays, or lists of parsed JSON."""
    rows: int
    place: Place
    spelling: Spelling
    """What the format and the options say, before any value has been seen."""
    delimiter: str | None = None
    """Set for CSV and TSV, where every value arrives as text."""
    header_line: int | None = None
    quotes_all: bool = False
    """Whether the CSV quotes even its numbers, so that quotes do not tell the text "NA" from null."""
    is_json: bool = False
    """If so, the types of the arrays are those that the parser was told to expect, and not the input's own."""

    def place_of_name(self, name: str) -> str:
        """Where a column's name first occurs, as the start of a message. It is empty if that is not known."""
        if self.header_line is not None:
            return f"line {self.header_line}: "
        column = self.columns[self.names.index(name)] if name in self.names else None
        if isinstance(column, list):
            return self.place(next((at for at, value in enumerate(column) if value is not None), 0)) + ": "
        return ""


def parts_of(schema: pa.Schema, batches: Iterable[pa.RecordBatch], options: ReadOptions) -> Iterator[Part]:
    """Arrow data as parts. The first has no rows, so that the columns are checked even if no row follows."""
    yield Part(schema.names, [pa.nulls(0, arrow) for arrow in schema.types], 0, row_number, options.spelling())
    rows_before = 0
    for batch in batches:
        validated(batch, _counting_from(rows_before))
        for start in range(0, batch.num_rows, _PART_ROWS):
            piece = batch.slice(start, _PART_ROWS)
            yield Part(schema.names, piece.columns, piece.num_rows, _counting_from(rows_before), options.spelling())
            rows_before += piece.num_rows


def _counting_from(rows_before: int) -> Place:
    return lambda index: row_number(rows_before + index)


class Caster:
    """Casts the parts of one input, holding each column to the conventions that its earlier values showed.

    One thread gives it all parts, in order.
    """

    def __init__(self, schema: TableSchema, options: ReadOptions, *, leaves_floats: bool = False) -> None:
        """With `leaves_floats`, numbers stay as they are in float columns, whose width a client cannot be sure of."""
        self._leaves_floats = leaves_floats
        options.check_columns(schema.by_name)
        self._keys = schema.primary_keys
        self._types = target_of(schema).types
        self._options = options
        self._spellings: dict[str, Spelling] = {}

    def cast(self, part: Part) -> pa.RecordBatch:
        """The part's columns under the table's names and types. `conform` does the rest."""
        try:
            positions = match_names(part.names, self._types, ignore_unknown=self._options.ignore_unknown)
        except NameMatchError as error:
            raise OptionError(f"{part.place_of_name(error.name)}{error}", *error.remedies) from None
        if part.rows and not positions:
            raise InvalidInputError(f"{part.place(0)}: the row has none of the table's columns")
        return pa.RecordBatch.from_arrays([self._column(part, *item) for item in positions.items()], list(positions))

    def _column(self, part: Part, name: str, position: int) -> pa.Array:
        values = part.columns[position]
        kind = self._types[name]
        if name not in self._spellings:
            self._spellings[name] = replace(part.spelling, time_unit=self._options.time_unit_of(name))
        spelling = self._spellings[name]
        try:
            if isinstance(values, list):
                if name in self._keys:
                    refuse_nested_keys(values, kind)
                array = cast_objects(values, kind, spelling)
            elif self._leaves_floats and kind.root in FLOATS and is_number(values.type):
                array = values
            else:
                array = cast_column(values, name, kind, spelling, part.place)
            if part.quotes_all and kind.arrow == pa.string():
                array = self._quoted_nulls(array)
            if array.null_count and name in self._keys:
                problem = "null is not allowed, since the column is part of the primary key"
                remedies = []
                if part.delimiter and kind.arrow == pa.string():
                    remedies.append(Remedy("reads NA and NULL as text, as quotes around them would", null=""))
                raise BadValueError(first_true(array.is_null()) or 0, problem, *remedies)
        except BadValueError as fault:
            raise fault.located(name, part.place) from None
        return array

    def _quoted_nulls(self, texts: pa.Array) -> pa.Array:
        """Where every field is quoted, only the `null` option can say whether "NA" is null or text."""
        given = self._options.null
        is_null = pc.is_in(texts, pa.array([text for text in given or TEXT_NULLS if text], pa.string()))
        if given is None and (index := first_true(is_null)) is not None:
            as_null = Remedy("reads it as null", null=texts[index].as_py())
            as_text = Remedy("reads it as text", null="")
            raise bad_value(texts, index, "may be null or text, since every field is quoted", as_null, as_text)
        return pc.if_else(is_null, None, texts)
