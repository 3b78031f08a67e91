"""The rows of INSERT ... VALUES. Plain constants go straight to Arrow, and only the other cells take a query.

A cell that is cast to JSON, and goes into a nested column, is read as rtd's other input is. So a value that a client
was given as JSON can be written back.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from rtd.format.schema import TableSchema
from rtd.format.types import DataType, Field
from rtd.sql.writing.assignment import cast, cast_value, conformed, fitted_columns, in_column_type, inserted_columns
from rtd.sql.writing.constants import NOT_PLAIN, Bindings, constant, exactly
from rtd.sql.writing.execution import Execution
from rtd.sql.writing.syntax import Insert
from rtd.sql.writing.tokens import Token, Tokens, tokenize, words
from rtd.units import KIB

_QUERY_LENGTH = 32 * KIB
"""Many cells are split over queries of about this length, since a query's tree is far larger than its text."""
_NULL = tokenize("NULL")
_MAY_BE_VOLATILE = re.compile(r'\b(?!(?:CAST|DECIMAL|NOW|TIMEZONE)\()\w+"?\s*\(|\bSELECT\b|\bFROM\b', re.IGNORECASE)


class _Column(NamedTuple):
    field: Field
    plain: pa.Array
    expressions: list[str]
    positions: list[int]
    """Where each row's value is, among the plain values and then those of the expressions."""


async def values_rows(insert: Insert, schema: TableSchema, execution: Execution) -> pa.RecordBatch:
    fields = inserted_columns(schema, insert.columns, len(insert.rows[0]))

    def sort_cells() -> list[list[_Column]]:
        cells = zip(*insert.rows, strict=True)
        return [_parts(field, own, execution.bindings) for field, own in zip(fields, cells, strict=True)]

    columns = await execution.compute(sort_cells)
    computed: list[pa.RecordBatch] = []
    for query in _queries([part for parts in columns for part in parts if part.expressions]):
        async with execution.open(query) as batches:
            computed += [execution.hold(batch) async for batch in batches]

    def join() -> pa.RecordBatch:
        arrays = {parts[0].field.name: _whole(parts, computed) for parts in columns}
        return conformed(arrays, len(insert.rows), schema)

    return await execution.compute(join)


def _parts(field: Field, cells: Sequence[Tokens], bindings: Bindings) -> list[_Column]:
    """The column, and if it is nested and has cells of JSON, a column of their texts."""
    texts = [_json_text(cell, bindings) for cell in cells] if field.type.is_nested else []
    if not any(texts):
        return [_column(field, cells, bindings)]
    others = (_NULL if text else cell for cell, text in zip(cells, texts, strict=True))
    text_field = Field(-1, f"rtd JSON of {field.name}", DataType("STRING"))
    return [_column(field, others, bindings), _column(text_field, (text or _NULL for text in texts), bindings)]


def _json_text(cell: Tokens, bindings: Bindings) -> Tokens | None:
    """What gives the text of a cell that is cast to JSON. For a plain constant, that is without its casts."""
    match cell:
        case [Token(word="CAST"), Token(word="(", inner=inner)] if words(inner[-2:]) == ["AS", "JSON"]:
            value = inner[:-2]
            return value if type(constant(value, bindings)) is str else _json_text(value, bindings) or cell
    return None


def _column(field: Field, cells: Iterable[Tokens], bindings: Bindings) -> _Column:
    """Equal expressions are evaluated once unless they may be volatile, so `now()` is the same in every row."""
    values = [(exactly(constant(cell, bindings), field.type), cell) for cell in cells]
    positions = list(range(len(values)))
    expressions: list[str] = []
    known: dict[str, int] = {}
    for row, (value, cell) in enumerate(values):
        if value is NOT_PLAIN:
            # Each cell has a cast of its own, or DuckDB would first bring a column's cells to one type.
            text = cast_value(cell, field.type, bindings)
            if text not in known or _MAY_BE_VOLATILE.search(text):
                known[text] = len(values) + len(expressions)
                expressions.append(text)
            positions[row] = known[text]
    plain = pa.array([None if value is NOT_PLAIN else value for value, _ in values], field.type.arrow)
    return _Column(field, plain, expressions, positions)


def _queries(columns: Sequence[_Column]) -> Iterator[str]:
    """Queries whose rows, one after another, hold the values of each column's expressions."""
    selected = fitted_columns([column.field for column in columns])
    names = ", ".join(f"v{at}" for at in range(len(columns)))
    count = max((len(column.expressions) for column in columns), default=0)
    rows: list[str] = []
    length = 0
    for at in range(count):
        cells = (c.expressions[at] if at < len(c.expressions) else cast("NULL", c.field.type) for c in columns)
        rows.append(f"({at}, {', '.join(cells)})")
        length += len(rows[-1])
        if length > _QUERY_LENGTH or at == count - 1:
            yield f"SELECT {selected} FROM (VALUES {', '.join(rows)}) AS cells (place, {names}) ORDER BY cells.place"
            rows = []
            length = 0


def _whole(parts: Sequence[_Column], computed: Sequence[pa.RecordBatch]) -> pa.Array:
    values, *texts = (_joined(part, computed) for part in parts)
    return pc.coalesce(values, in_column_type(texts[0], parts[0].field)) if texts else values


def _joined(column: _Column, computed: Sequence[pa.RecordBatch]) -> pa.Array:
    if not column.expressions:
        return column.plain
    parts = [in_column_type(batch[column.field.name], column.field) for batch in computed]
    return pa.concat_arrays([column.plain, *parts]).take(column.positions)
