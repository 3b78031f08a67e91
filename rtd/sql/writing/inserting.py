"""The plain INSERT, which writes its rows as they are, and the query for the rows of INSERT ... SELECT."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

import pyarrow as pa

from rtd.engine import Table
from rtd.format.schema import TableSchema
from rtd.sql.names import folded
from rtd.sql.writing.assignment import cast, conformed_batch, fitted_columns, inserted_columns
from rtd.sql.writing.errors import RefusedError
from rtd.sql.writing.execution import Execution
from rtd.sql.writing.returning import Returning
from rtd.sql.writing.syntax import Insert
from rtd.sql.writing.tokens import Reader, spelled
from rtd.sql.writing.values import values_rows


async def insert_rows(insert: Insert, table: Table, execution: Execution, returning: Returning) -> int:
    schema = table.schema
    _check_returning(insert, schema)

    async def batches() -> AsyncGenerator[pa.RecordBatch, None]:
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
        execution.caller.before_commit()

    async with aclosing(batches()) as proposed:
        return await table.edits.insert(proposed)


def _check_returning(insert: Insert, schema: TableSchema) -> None:
    """A write reads nothing, so only the key is certain to be what the table holds afterwards."""
    options = schema.options
    if not insert.returning or (options.merge_engine == "deduplicate" and not options.sequence_fields):
        return
    keys = [[folded(name)] for name in schema.primary_keys]
    keys += [[folded(insert.alias), ".", *key] for key in keys]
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
    return f"SELECT {fitted_columns(schema.fields)} FROM ({selected})"
