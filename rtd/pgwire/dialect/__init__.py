"""From PostgreSQL's dialect to DuckDB's. Each expression gets its PostgreSQL type, which then chooses its translation.

Read `translation` first, and then:

- `tokens`, `precedence`, `parser`, `naming` and `tables` give the tree, and the columns of its tables.
- `typed`, `constants`, `casts` and `overloads` are the rules of types.
- `expressions`, `calls`, `relations`, `queries` and `changes` write the text, each building on the one before, with
  the names of a `scope`. `definitions` does so for CREATE and ALTER, and `nested` for JSON that goes into a column.
- `operators`, `numeric`, `strings`, `datetimes`, `formats`, `containers`, `aggregates` and `macros` say what each
  function becomes. `bounds` helps filters to reach the scan.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import pyarrow as pa

from rtd.client.transport import Batches
from rtd.pgwire import catalog
from rtd.pgwire.context import Context
from rtd.pgwire.dialect.macros import MACROS
from rtd.pgwire.dialect.translation import Translation, is_current, translate
from rtd.pgwire.types import Column, PgType
from rtd.pgwire.values.calendar import spell_offset, zone_named
from rtd.sql import Caller, Result
from rtd.sql.statement import Dialect, StatementError

__all__ = ["Prepared", "caller_of", "execute", "prepare"]

_POSTGRES = Dialect(
    {"integer_division": True, "ieee_floating_point_ops": False, "order_by_non_integer_literal": True},
    (*MACROS, *catalog.MACROS),
    marks_types=True,
)


@dataclass(frozen=True)
class Prepared:
    """A statement that can be run any number of times, also after its tables or the session's settings have changed."""

    text: str
    parameters: Sequence[PgType]
    columns: Sequence[Column] | None
    """`None` if it gives no rows."""
    first: tuple[Translation, str] | None = field(default=None, repr=False, compare=False)
    """The translation that it was described by, with its time zone."""


def caller_of(context: Context) -> Caller:
    system_tables = partial(catalog.find_system_table, context)
    east_s = zone_named(context.time_zone).fixed or 0
    # DuckDB keeps the minutes of an offset only in this spelling, which counts to the east.
    time_zone = f"GMT{spell_offset(east_s)}" if east_s % 3600 else context.time_zone
    caller = Caller(context.grant, context.may_write, _POSTGRES, context.search_path, time_zone, system_tables)
    return replace(caller, before_commit=context.before_commit)


async def prepare(text: str, declared: Sequence[int], context: Context) -> Prepared:
    """One query or statement that writes. `declared` has the OIDs of parameters, or 0 for one to infer."""
    translation = await translate(text, declared, context, caller_of(context))
    return Prepared(text, translation.parameters, translation.columns, (translation, context.time_zone))


@asynccontextmanager
async def execute(prepared: Prepared, values: Sequence[object], context: Context) -> AsyncIterator[Result]:
    """Run it with the values of `decode_parameter`. The rows of the result suit `prepared.columns`."""
    if len(values) != len(prepared.parameters):
        raise StatementError(f"the statement takes {len(prepared.parameters)} parameters, not {len(values)}", "08P01")
    caller = caller_of(context)
    translation = await _current(prepared, values, context, caller)
    if translation.columns != prepared.columns:
        raise StatementError("cached plan must not change result type", "0A000")
    if translation.is_explained:
        yield _lines_of(await context.sql.explain(translation.statement(values), caller))
        return
    async with context.sql.run(translation.statement(values), caller) as result:
        yield _without_columns(result) if prepared.columns == [] else result


async def _current(prepared: Prepared, values: Sequence[object], context: Context, caller: Caller) -> Translation:
    declared = [kind.oid for kind in prepared.parameters]
    translation, time_zone = prepared.first or (None, None)
    if translation and not translation.is_lasting:
        return await translate(prepared.text, declared, context, caller, values)
    if not translation or time_zone != context.time_zone or not await is_current(translation, context, caller):
        translation = await translate(prepared.text, declared, context, caller)
    if translation.shaped or translation.read:
        return await translate(prepared.text, declared, context, caller, values, translation.variant(values))
    return translation


def _lines_of(plan: str) -> Result:
    lines = pa.record_batch({"QUERY PLAN": pa.array(plan.splitlines(), pa.string())})

    async def batches() -> AsyncIterator[pa.RecordBatch]:
        yield lines

    return Result("EXPLAIN", rows=Batches(lines.schema, batches()))


def _without_columns(result: Result) -> Result:
    """DuckDB was given one column for `SELECT FROM t`, as it needs one."""

    async def batches() -> AsyncIterator[pa.RecordBatch]:
        assert result.rows is not None
        async for batch in result.rows:
            yield batch.select([])

    return replace(result, rows=Batches(pa.schema([]), batches()))
