"""The rows that an INSERT proposes, and the plain INSERT, which writes them as they are."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing
from functools import partial

import pyarrow as pa

from rtd.engine import Table
from rtd.format.schema import TableSchema
from rtd.format.types import Field
from rtd.sql.names import quote
from rtd.sql.screening import folded
from rtd.sql.writing.assignment import cast, cast_value, conformed, conformed_batch, fitted, inserted_columns
from rtd.sql.writing.constants import NOT_PLAIN, Bindings, constant, exactly
from rtd.sql.writing.errors import RefusedError
from rtd.sql.writing.execution import Execution
from rtd.sql.writing.returning import Returning
from rtd.sql.writing.syntax import Insert
from rtd.sql.writing.tokens import Reader, Tokens, spelled
from rtd.units import KIB

_QUERY_LENGTH = 32 * KIB
"""Long VALUES are split over queries of about this length."""
_WORK_PER_CELL = 64
"""A cell takes about as long as this many bytes do in Arrow."""


async def insert_rows(insert: Insert, table: Table, execution: Execution, returning: Returning) -> int:
    schema = table.schema
    _check_returning(insert, schema)

    async def batches() -> AsyncIterator[pa.RecordBatch]:
        if insert.rows:
            rows = await values_rows(insert, schema, execution)
            returning.add(rows)
            yield rows
        else:
            async with execution.open(await selected_rows(insert, schema, execution)) as selected:
                async for batch in selected:
                    rows = await execution.engine.runtime.compute(partial(conformed_batch, batch, schema), batch.nbytes)
                    returning.add(rows)
                    yield rows
        await returning.evaluate(execution, schema)

    async with aclosing(batches()) as proposed:  # type: ignore[type-var]
        return await table.edits.insert(proposed)


def _check_returning(insert: Insert, schema: TableSchema) -> None:
    """A write reads nothing, so only the key is certain to be what the table holds afterwards."""
    options = schema.options
    if not insert.returning or (options.merge_engine == "deduplicate" and not options.sequence_fields):
        return
    prefixes = ([], [folded(insert.alias), "."])
    keys = [[*prefix, folded(name)] for name in schema.primary_keys for prefix in prefixes]
    for item in insert.returning:
        if [folded(token.name or token.text) for token in Reader(item).until("AS")] not in keys:
            raise RefusedError(
                "RETURNING more than the key from a plain INSERT into a table that merges rows",
                "use ON CONFLICT, or read the rows afterwards",
            )


async def selected_rows(insert: Insert, schema: TableSchema, execution: Execution) -> str:
    """A query for the rows of INSERT ... SELECT, with all of the table's columns."""
    query = spelled(insert.query)
    names = (await execution.describe(query)).names
    fields = inserted_columns(schema, names if insert.by_name else insert.columns, len(names))
    values = {field.name: f"c{at}" for at, field in enumerate(fields)}
    casts = [f"{cast(values.get(field.name, 'NULL'), field.type)} AS v{at}" for at, field in enumerate(schema.fields)]
    selected = f"SELECT {', '.join(casts)} FROM ({query}) AS selected ({', '.join(values.values())})"
    return f"SELECT {_fitted_columns(schema.fields)} FROM ({selected})"


async def values_rows(insert: Insert, schema: TableSchema, execution: Execution) -> pa.RecordBatch:
    """The rows of INSERT ... VALUES. Only the columns that hold more than plain constants take a query."""
    rows = insert.rows
    fields = inserted_columns(schema, insert.columns, len(rows[0]))
    compute = partial(execution.engine.runtime.compute, size=len(rows) * len(fields) * _WORK_PER_CELL)
    columns = await compute(partial(_plain_columns, rows, fields, execution.bindings))
    if others := {at: field for at, field in enumerate(fields) if field.name not in columns}:
        parts = []
        for query in await compute(lambda: list(_values_queries(rows, others, execution.bindings))):
            async with execution.open(query) as batches:
                parts += [execution.hold(batch) async for batch in batches]
        columns |= zip((field.name for field in others.values()), pa.concat_batches(parts).columns, strict=True)
    batch: pa.RecordBatch = await compute(partial(conformed, columns, len(rows), schema))
    return batch


def _plain_columns(rows: Sequence[Sequence[Tokens]], fields: list[Field], bindings: Bindings) -> dict[str, pa.Array]:
    columns = {}
    for at, field in enumerate(fields):
        values = []
        for row in rows:
            value = exactly(constant(row[at], bindings), field.type)
            if value is NOT_PLAIN:
                break
            values.append(value)
        else:
            columns[field.name] = pa.array(values, field.type.arrow)
    return columns


def _values_queries(rows: Sequence[Sequence[Tokens]], fields: dict[int, Field], bindings: Bindings) -> Iterator[str]:
    """Each cell has a cast of its own, or DuckDB would first bring a column's cells to one type."""
    names = ", ".join(f"v{at}" for at in range(len(fields)))
    columns = _fitted_columns(list(fields.values()))
    texts: list[str] = []
    length = 0
    for number, row in enumerate(rows, 1):
        cells = ", ".join(cast_value(row[at], field.type, bindings) for at, field in fields.items())
        texts.append(f"({len(texts)}, {cells})")
        length += len(texts[-1])
        if length > _QUERY_LENGTH or number == len(rows):
            yield f"SELECT {columns} FROM (VALUES {', '.join(texts)}) AS cells (place, {names}) ORDER BY cells.place"
            texts = []
            length = 0


def _fitted_columns(fields: Sequence[Field]) -> str:
    """The values `v0`, `v1` and so on as these columns."""
    values = (fitted(f"v{at}", field.type) for at, field in enumerate(fields))
    return ", ".join(f"{value} AS {quote(field.name)}" for value, field in zip(values, fields, strict=True))
