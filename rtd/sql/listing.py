"""The tables that a caller may read. Every catalog of SQL's is made from this listing, and from nothing else."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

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
    names = list(filter(grant.may_read, await engine.directory.names()))
    schemas = await engine.directory.schemas(names) if with_schemas else dict.fromkeys(names)
    tables = []
    for full_name in filter(schemas.__contains__, names):
        database, name = full_name.split(".")
        # A key shares its database's names with the tables, as in PostgreSQL.
        suffixes = (f"_pkey{number or ''}" for number in itertools.count())
        suffix = next(suffix for suffix in suffixes if full_name + suffix not in schemas)
        tables.append(ListedTable(database, name, name + suffix, schemas[full_name]))
    return tuple(tables)


def databases_of(tables: Sequence[ListedTable]) -> list[str]:
    """A database exists through its tables, except for the default one, which always does."""
    return sorted({DEFAULT_DATABASE, *(table.database for table in tables)})
