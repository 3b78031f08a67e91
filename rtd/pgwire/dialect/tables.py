"""The tables that a statement names, and their columns as its session may see them."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from sqlglot import exp

from rtd.format.types import Field
from rtd.pgwire import catalog
from rtd.pgwire.context import Context
from rtd.pgwire.dialect.scope import RELATIONS_MAX
from rtd.pgwire.dialect.typed import JSONS, OPAQUE, name_of
from rtd.pgwire.types import Column, column_of, table_column
from rtd.sql import Caller, Statement
from rtd.sql.names import find_table, quote
from rtd.sql.statement import Reference, StatementError


class Source(NamedTuple):
    """`moment` is the AT clause of a table that is read as it was, when its columns may have been others."""

    reference: Reference
    moment: str = ""


class Shape(NamedTuple):
    columns: tuple[Column, ...]
    keys: tuple[str, ...] = ()
    fields: tuple[Field, ...] = ()
    """The columns as they are stored, if the table can be written."""


Tables = dict[Source, Shape]


def reference_of(table: exp.Expr) -> Reference:
    """A third name would be the database of the connection, and any such name gives the same tables."""
    return tuple(name_of(part) for part in (table.args.get("db"), table.this) if part)


def source_of(table: exp.Expr) -> Source:
    moment = table.args.get("when")
    return Source(reference_of(table), moment.sql("duckdb") if moment and not moment.find(exp.Parameter) else "")


def sources_in(tree: exp.Expr) -> list[Source]:
    if any(len(clause.expressions) > RELATIONS_MAX for clause in tree.find_all(exp.With)):
        raise StatementError(f"a WITH can have at most {RELATIONS_MAX} queries", "54001")
    tables = (node for node in tree.find_all(exp.Table) if isinstance(node.this, exp.Identifier))
    read = (table for table in tables if not isinstance(table.parent, exp.Into) and not _is_cte(table))
    return list(dict.fromkeys(map(source_of, read)))


async def look_up(sources: Iterable[Source], context: Context, caller: Caller) -> Tables:
    return {source: await _shape(source, context, caller) for source in sources}


async def _shape(source: Source, context: Context, caller: Caller) -> Shape:
    if (system := catalog.system_columns(source.reference)) is not None:
        return Shape(tuple(system), ("oid",) if any(column.name == "oid" for column in system[:1]) else ())
    if source.moment:
        text = f"SELECT * FROM {'.'.join(map(quote, source.reference))} {source.moment}"
        schema = await context.sql.describe(Statement(text), caller)
        return Shape(tuple(_opaque_if_nested(column_of(field), str(field.type)) for field in schema or ()))
    table = await find_table(context.sql.engine, source.reference, caller)
    return Shape(_table_columns(table.schema.fields), table.schema.primary_keys, table.schema.fields)


@lru_cache(maxsize=64)
def _table_columns(fields: tuple[Field, ...]) -> tuple[Column, ...]:
    return tuple(_opaque_if_nested(table_column(field), str(field.type)) for field in fields)


def _opaque_if_nested(column: Column, spelling: str) -> Column:
    """Clients get maps and structs as JSON, but DuckDB holds them as they are. The modifier changes with a member."""
    return Column(column.name, OPAQUE, hash(spelling)) if column.type in JSONS else column


def _is_cte(table: exp.Expr) -> bool:
    if (
        table.args.get("db")
        or isinstance(table.parent, exp.Schema)
        or (isinstance(table.parent, exp.DML) and table.arg_key == "this")
    ):
        return False
    name = name_of(table.this)
    node = table
    while (parent := node.parent) is not None:
        visible = []
        if isinstance(parent, exp.With):
            is_recursive = bool(parent.args.get("recursive")) and isinstance(node.this, exp.Union)
            visible = parent.expressions[: (node.index or 0) + is_recursive]
        elif (clause := parent.args.get("with_")) and clause is not node:
            visible = clause.expressions
        if any(name_of(cte.args["alias"].this) == name for cte in visible):
            return True
        node = parent
    return False
