"""The keys of a source with `type = "postgres"`."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Literal, NamedTuple, Self
from urllib.parse import quote

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict
from pydantic import Field, field_validator, model_validator

from rtd.format.types import DataType, parse_type
from rtd.lake.catalog import full_name
from rtd.sources.source import SourceSettings


class TableName(NamedTuple):
    """A name as PostgreSQL's catalog spells it: nothing is folded to lower case, and nothing is quoted."""

    schema: str
    table: str

    def __str__(self) -> str:
        return f"{self.schema}.{self.table}"


class PostgresSettings(SourceSettings):
    url: str = Field(repr=False)
    password: str | None = Field(None, repr=False)
    tables: tuple[str, ...] = ()
    schemas: tuple[str, ...] = ()
    without: tuple[str, ...] = ()
    """Tables of those schemas that are not mirrored."""
    exclude: tuple[str, ...] = ()
    """Columns that are left out, as `schema.table.column`."""
    types: dict[str, str] = Field(default_factory=dict)
    """The rtd types of columns, by `schema.table.column`."""
    confirm: Literal["logged", "committed"] = "logged"
    """How safe a change must be before PostgreSQL may discard it: in the state directory's log, or in the warehouse."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        _parameters(url)
        return url

    @field_validator("tables")
    @classmethod
    def _check_tables(cls, tables: tuple[str, ...]) -> tuple[str, ...]:
        for names in zip(*map(_parse_table, tables), strict=True):
            for name in {name for name in names if names.count(name) > 1}:
                raise ValueError(f"{name} is given twice")
        return tables

    @field_validator("schemas")
    @classmethod
    def _check_schemas(cls, schemas: tuple[str, ...]) -> tuple[str, ...]:
        for schema in schemas:
            if not schema or "\0" in schema:
                raise ValueError(f"{schema!r} is not a schema's name")
        return schemas

    @field_validator("without")
    @classmethod
    def _check_without(cls, tables: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(str(parse_name(table)) for table in tables)

    @field_validator("exclude")
    @classmethod
    def _check_exclude(cls, columns: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(_full_column, columns))

    @field_validator("types")
    @classmethod
    def _check_types(cls, types: dict[str, str]) -> dict[str, str]:
        for spelling in types.values():
            parse_type(spelling)
        return {_full_column(column): spelling for column, spelling in types.items()}

    @model_validator(mode="after")
    def _check_choice(self) -> Self:
        if not self.tables and not self.schemas:
            raise ValueError('tables: name at least one, such as "public.orders", or give schemas')
        for key, columns in (("exclude", self.exclude), ("types", self.types)):
            for column in columns:
                if not column.startswith(tuple(f"{owner}." for owner in (*self.targets, *self.schemas))):
                    raise ValueError(f"{key}: {column} is in no table of this mirror")
        return self

    @cached_property
    def targets(self) -> dict[TableName, str]:
        """The name of the rtd table that each of the named tables is mirrored to."""
        return dict(map(_parse_table, self.tables))

    def takes_in(self, table: TableName) -> bool:
        """Whether a table that is not named is mirrored because of its schema."""
        return table.schema in self.schemas and table not in self.targets and str(table) not in self.without

    def target_of(self, upstream_name: str) -> str | None:
        try:
            table = parse_name(upstream_name)
        except ValueError:
            return None
        return str(table) if self.takes_in(table) else self.targets.get(table)

    def excluded_from(self, table: TableName) -> list[str]:
        return [column.removeprefix(f"{table}.") for column in self.exclude if column.startswith(f"{table}.")]

    def types_of(self, table: TableName) -> dict[str, DataType]:
        prefix = f"{table}."
        return {
            key.removeprefix(prefix): parse_type(kind) for key, kind in self.types.items() if key.startswith(prefix)
        }

    @property
    def parameters(self) -> dict[str, str]:
        """The connection's parameters, under libpq's names."""
        return _parameters(self.url) | ({"password": self.password} if self.password else {})

    @property
    def address(self) -> str:
        """The URL without its secrets."""
        user, host, port, database = (self.parameters.get(key, "") for key in ("user", "host", "port", "dbname"))
        return f"postgresql://{user and user + '@'}{host}{port and ':' + port}/{database}"

    def secrets(self) -> Iterable[str]:
        found = [value for key, value in self.parameters.items() if re.search("password|secret", key)]
        return [*found, *(quote(secret, safe="") for secret in found)]


def _parameters(url: str) -> dict[str, str]:
    """Parse a URL so that no part of its password can show in a message.

    libpq's errors quote the URL. And if a password has a bare @ or /, libpq takes the rest for a host or a name.
    """
    problem = "write it like postgresql://user@host:5432/database, and percent-encode any @ / ? or % in a password"
    try:
        found = {key: str(value) for key, value in conninfo_to_dict(url).items()}
    except (ProgrammingError, UnicodeError):
        raise ValueError(problem) from None
    is_misread = "@" in found.get("host", "") + found.get("dbname", "") or found.get("port", "").strip("0123456789,")
    if is_misread or "\0" in url or not url.startswith(("postgresql://", "postgres://")):
        raise ValueError(problem)
    return found


def parse_name(spelling: str) -> TableName:
    """Read `schema.table`, or `table` in the schema `public`."""
    name = TableName(*(spelling.split(".", 1) if "." in spelling else ("public", spelling)))
    if not all(name) or "\0" in spelling:
        raise ValueError(f"{spelling!r} is not a table; write it like public.orders or public.orders=shop.orders")
    return name


def _full_column(spelling: str) -> str:
    """Read `schema.table.column`, or `table.column` in the schema `public`."""
    parts = spelling.split(".")
    if len(parts) < 2 or not all(parts[:3]) or "\0" in spelling:
        raise ValueError(f"{spelling!r} is not a column; write it like public.orders.total")
    return spelling if len(parts) > 2 else f"public.{spelling}"


def _parse_table(spelling: str) -> tuple[TableName, str]:
    """Read `schema.table=name` as the table's names in PostgreSQL and in rtd."""
    source, _, target = spelling.rpartition("=") if "=" in spelling else (spelling, "", "")
    name = parse_name(source)
    try:
        return name, full_name(target or str(name))
    except ValueError as error:
        raise ValueError(f"{error}. To mirror it under another name, write {source + '=database.name'!r}") from None
