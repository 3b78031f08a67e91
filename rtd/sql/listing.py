"""The tables that a caller may read. Every catalog of SQL's is made from this listing, and from nothing else."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from rtd.access import Grant
from rtd.engine import Engine
from rtd.format.schema import TableSchema
from rtd.format.types import Field

DEFAULT_DATABASE = "default"


@dataclass(frozen=True)
class ListedTable:
    database: str
    name: str
    key_name: str
    """What its primary key is called, if it has one."""
    schema: TableSchema | None = field(default=None, hash=False)
    """`None` if it was not asked for, or if the table cannot be read."""

    @property
    def full_name(self) -> str:
        return f"{self.database}.{self.name}"

    @property
    def fields(self) -> tuple[Field, ...]:
        return self.schema.fields if self.schema else ()

    @property
    def key(self) -> tuple[str, ...]:
        return self.schema.primary_keys if self.schema else ()


async def list_tables(engine: Engine, grant: Grant, *, with_schemas: bool) -> tuple[ListedTable, ...]:
    """The readable tables, in order of name."""
    readable = _readable(tuple(await engine.directory.names()), grant)
    if not with_schemas:
        return tuple(readable.values())
    schemas = await engine.directory.schemas(list(readable))
    existing = ((table, schemas[name]) for name, table in readable.items() if name in schemas)
    return tuple(ListedTable(table.database, table.name, table.key_name, schema) for table, schema in existing)


@lru_cache(maxsize=8)
def _readable(all_names: tuple[str, ...], grant: Grant) -> dict[str, ListedTable]:
    """This is kept, since one query asks for the listing once for each table of the catalog that it names."""
    names = set(filter(grant.may_read, all_names))
    tables = {}
    for full_name in sorted(names):
        database, name = full_name.split(".")
        # A key shares its database's names with the tables, as in PostgreSQL.
        suffixes = (f"_pkey{number or ''}" for number in itertools.count())
        suffix = next(suffix for suffix in suffixes if full_name + suffix not in names)
        tables[full_name] = ListedTable(database, name, name + suffix)
    return tables


def databases_of(tables: Sequence[ListedTable]) -> list[str]:
    """A database exists through its tables, except for the default one, which always does."""
    return sorted({DEFAULT_DATABASE, *(table.database for table in tables)})
