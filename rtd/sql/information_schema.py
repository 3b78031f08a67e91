"""The `information_schema` of DuckDB's dialect. Each of rtd's databases is a schema, and types have rtd's names."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from rtd.engine import Engine
from rtd.format.types import TIMESTAMPS
from rtd.sql.listing import ListedTable, databases_of, list_tables
from rtd.sql.statement import Caller, Reference

_CATALOG = "rtd"
_TABLE = "table_catalog table_schema table_name"
_CONSTRAINT = f"constraint_catalog constraint_schema constraint_name {_TABLE}"
_NUMBERS = {"ordinal_position", "character_maximum_length", "numeric_precision", "numeric_scale", "datetime_precision"}

_Rows = Iterator[tuple[object, ...]]


async def find_system_table(engine: Engine, reference: Reference, caller: Caller) -> pa.Table | None:
    """The rows of one of its tables, as far as the caller may see them, or `None` for any other name."""
    if len(reference) != 2 or reference[0].lower() != "information_schema":
        return None
    if (view := _VIEWS.get(reference[1].lower())) is None:
        return None
    tables = await list_tables(engine, caller.grant, with_schemas=view.needs_schemas)
    return await engine.runtime.compute(lambda: view.build(tables))


class _View(NamedTuple):
    columns: str
    rows: Callable[[Sequence[ListedTable]], _Rows]
    needs_schemas: bool

    def build(self, tables: Sequence[ListedTable]) -> pa.Table:
        row = pa.struct([(name, pa.int32() if name in _NUMBERS else pa.string()) for name in self.columns.split()])
        return pa.Table.from_struct_array(pa.array(list(self.rows(tables)), row))


def _schemata(tables: Sequence[ListedTable]) -> _Rows:
    for database in databases_of(tables):
        yield _CATALOG, database


def _tables(tables: Sequence[ListedTable]) -> _Rows:
    for table in tables:
        yield _CATALOG, table.database, table.name, "BASE TABLE"


def _columns(tables: Sequence[ListedTable]) -> _Rows:
    for table in tables:
        for position, field in enumerate(table.fields, start=1):
            kind = field.type
            yield (
                *(_CATALOG, table.database, table.name, field.name, position, field.default),
                "YES" if kind.nullable else "NO",
                str(replace(kind, nullable=True)),
                kind.precision if kind.root in ("CHAR", "VARCHAR") else None,
                *((kind.precision, kind.scale) if kind.root == "DECIMAL" else (None, None)),
                kind.precision if kind.root in ("TIME", *TIMESTAMPS) else None,
                field.description,
            )


def _table_constraints(tables: Sequence[ListedTable]) -> _Rows:
    for table in tables:
        if table.key:
            yield *_constraint(table), "PRIMARY KEY"


def _key_column_usage(tables: Sequence[ListedTable]) -> _Rows:
    for table in tables:
        for position, name in enumerate(table.key, start=1):
            yield *_constraint(table), name, position


def _constraint(table: ListedTable) -> tuple[str, ...]:
    return _CATALOG, table.database, table.key_name, _CATALOG, table.database, table.name


_VIEWS = {
    "schemata": _View("catalog_name schema_name", _schemata, needs_schemas=False),
    "tables": _View(f"{_TABLE} table_type", _tables, needs_schemas=False),
    "columns": _View(
        f"{_TABLE} column_name ordinal_position column_default is_nullable data_type character_maximum_length "
        "numeric_precision numeric_scale datetime_precision column_comment",
        _columns,
        needs_schemas=True,
    ),
    "table_constraints": _View(f"{_CONSTRAINT} constraint_type", _table_constraints, needs_schemas=True),
    "key_column_usage": _View(f"{_CONSTRAINT} column_name ordinal_position", _key_column_usage, needs_schemas=True),
}
