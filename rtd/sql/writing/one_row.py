"""The short way for what applications send most: an UPDATE, a DELETE or an ON CONFLICT of one row, given by its key.

Planning the general query takes DuckDB far longer than all else that such a statement does. So the row is looked up,
plain values are put into it here, and only the expressions that are left make a query.
"""

from contextlib import aclosing
from functools import partial

import pyarrow as pa

from rtd.format.schema import TableSchema
from rtd.format.types import Field
from rtd.realtime import TableView
from rtd.sql.names import folded, quote
from rtd.sql.writing.assignment import cast_value, conformed, duckdb_type, find_columns, find_name, fitted_columns
from rtd.sql.writing.change_query import PROPOSED, TARGET
from rtd.sql.writing.constants import NOT_PLAIN, constant, exactly
from rtd.sql.writing.execution import Execution
from rtd.sql.writing.narrowing import is_only_key, keys_of, terms_of
from rtd.sql.writing.syntax import Action, Arm, Change, Insert
from rtd.sql.writing.tokens import Token, Tokens, spelled
from rtd.sql.writing.values import values_rows

_Settings = list[tuple[Field, Tokens]]
"""Each column that is set, with its expression."""


async def change_one_row(statement: Insert | Change, view: TableView, execution: Execution) -> pa.RecordBatch | None:
    """The row that is written or deleted, or no row if nothing changes. `None` if the statement is not of this kind."""
    schema = view.schema
    if isinstance(statement, Insert):
        return await _upsert(statement, view, execution) if len(statement.rows) == 1 else None
    if statement.source or not schema.primary_keys or (settings := _settings(statement.arms[0], schema)) is None:
        return None
    terms = await execution.compute(partial(terms_of, statement.condition, statement.alias, schema, execution.bindings))
    key = keys_of(terms, schema, count_max=1)
    if key is None:
        return None
    condition = () if is_only_key(statement.condition, schema) else statement.condition
    return await _changed(await _look_up(key, view, execution), settings, condition, statement.alias, schema, execution)


async def _upsert(insert: Insert, view: TableView, execution: Execution) -> pa.RecordBatch | None:
    assert insert.conflict
    schema = view.schema
    arm = insert.conflict.arm
    if find_name("excluded", schema.by_name) or (settings := _settings(arm, schema, is_upsert=True)) is None:
        return None
    proposed = await values_rows(insert, schema, execution)
    old = await _look_up(proposed.select(schema.primary_keys), view, execution)
    # The expressions are checked even if there is no old row, so that a wrong one fails the first time.
    new = await _changed(old, settings, arm.condition, insert.alias, schema, execution, proposed)
    if not old.num_rows:
        return proposed
    return new if arm.action is Action.UPDATE else new.slice(0, 0)


def _settings(arm: Arm, schema: TableSchema, *, is_upsert: bool = False) -> _Settings | None:
    """`None` if the key may change, or if a subquery gives several columns."""
    if any(len(assignment.columns) > 1 for assignment in arm.assignments):
        return None
    fields = find_columns(schema, [assignment.columns[0] for assignment in arm.assignments], "42601")
    settings = [(field, assignment.value) for field, assignment in zip(fields, arm.assignments, strict=True)]
    keys = [(field, value) for field, value in settings if field.name in schema.primary_keys]
    return settings if all(is_upsert and _is_proposed(value, field) for field, value in keys) else None


def _is_proposed(value: Tokens, field: Field) -> bool:
    """Whether the expression is just this column of `excluded`, perhaps with a cast to its own type."""
    match value:
        case [table, Token(word="."), column]:
            return folded(table.name or "") == "excluded" and folded(column.name or "") == folded(field.name)
        case [Token(word="CAST"), Token(word="(", inner=[table, dot, column, Token(word="AS"), *kind])]:
            return spelled(kind) == duckdb_type(field.type) and _is_proposed((table, dot, column), field)
    return False


async def _look_up(key: pa.Table | pa.RecordBatch, view: TableView, execution: Execution) -> pa.RecordBatch:
    async with aclosing(view.lookup(key)) as batches:
        found = [execution.hold(batch) async for batch in batches if batch.num_rows]
    return found[0] if found else pa.RecordBatch.from_pylist([], view.schema.arrow)


async def _changed(
    old: pa.RecordBatch,
    settings: _Settings,
    condition: Tokens,
    alias: str,
    schema: TableSchema,
    execution: Execution,
    proposed: pa.RecordBatch | None = None,
) -> pa.RecordBatch:
    """The old row with its new values, if there is one and it meets the condition."""
    columns = dict(zip(schema.by_name, old.columns, strict=True))
    expressions = []
    for field, value in settings:
        if proposed is not None and _is_proposed(value, field):
            columns[field.name] = proposed[field.name]
        elif (plain := exactly(constant(value, execution.bindings), field.type)) is not NOT_PLAIN:
            columns[field.name] = pa.array([plain], field.type.arrow)
        else:
            expressions.append((field, value))
    count = old.num_rows
    if expressions or condition:
        given = {TARGET: pa.table(old)}
        if proposed is not None:
            given[PROPOSED] = pa.table({"excluded": proposed.to_struct_array()})
        query = _query(expressions, condition, alias, schema, execution, is_upsert=proposed is not None)
        async with execution.open(query, given) as batches:
            computed = [execution.hold(batch) async for batch in batches if batch.num_rows]
        count = len(computed)
        columns |= {field.name: batch[field.name] for batch in computed for field, _ in expressions}
    return conformed(columns, 1, schema) if count else old.slice(0, 0)


def _query(
    expressions: _Settings, condition: Tokens, alias: str, schema: TableSchema, execution: Execution, *, is_upsert: bool
) -> str:
    """A key column is selected too, which has DuckDB refuse an aggregate among the expressions."""
    values = [cast_value(value, field.type, execution.bindings) for field, value in expressions]
    selected = ", ".join([*values, f"{quote(alias)}.{quote(schema.primary_keys[0])}"])
    tables = f"{quote(TARGET)} AS {quote(alias)}" + (f", {quote(PROPOSED)}" if is_upsert else "")
    query = f"SELECT {selected} FROM {tables}" + (f" WHERE ({spelled(condition)})" if condition else "")
    if not expressions:
        return query
    names = ", ".join(f"v{at}" for at in range(len(values)))
    return f"SELECT {fitted_columns([field for field, _ in expressions])} FROM ({query}) AS cells ({names})"
