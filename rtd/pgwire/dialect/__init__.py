"""From PostgreSQL's dialect to DuckDB's."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

import sqlglot

from rtd.pgwire import catalog
from rtd.pgwire.context import Context
from rtd.pgwire.types import BY_OID, TEXT, Column, PgType, column_of
from rtd.sql import Caller, Result, Statement
from rtd.sql.statement import Dialect

# SKELETON: the whole file. The signatures are the contract.

_POSTGRES = Dialect({"integer_division": True}, catalog.MACROS)


@dataclass(frozen=True)
class Prepared:
    """A statement that can be run any number of times, also after its tables or the session's settings have changed."""

    text: str
    parameters: Sequence[PgType]
    columns: Sequence[Column] | None
    """`None` if it gives no rows."""


def caller_of(context: Context) -> Caller:
    system_tables = partial(catalog.find_system_table, context)
    return Caller(context.grant, context.may_write, _POSTGRES, context.search_path, context.time_zone, system_tables)


async def prepare(text: str, declared: Sequence[int], context: Context) -> Prepared:
    """One query or statement that writes. `declared` has the OIDs of parameters, or 0 for one to infer."""
    tree = await catalog.rewrite(sqlglot.parse_one(text, "postgres"), context)
    count = max([len(declared), *(int(node.name) for node in tree.find_all(sqlglot.exp.Parameter))])
    types = [BY_OID.get(declared[at] if at < len(declared) else 0, TEXT) for at in range(count)]
    schema = await context.sql.describe(Statement(tree.sql("duckdb"), [None] * count), caller_of(context))
    return Prepared(text, types, None if schema is None else list(map(column_of, schema)))


@asynccontextmanager
async def execute(prepared: Prepared, values: Sequence[object], context: Context) -> AsyncIterator[Result]:
    """Run it with the values of `decode_parameter`. The rows of the result suit `prepared.columns`."""
    tree = await catalog.rewrite(sqlglot.parse_one(prepared.text, "postgres"), context)
    async with context.sql.run(Statement(tree.sql("duckdb"), values), caller_of(context)) as result:
        yield result
