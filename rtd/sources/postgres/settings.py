"""The keys of a source with `type = "postgres"`."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple
from urllib.parse import quote

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict
from pydantic import Field, field_validator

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
    tables: tuple[str, ...]

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        _parameters(url)
        return url

    @field_validator("tables")
    @classmethod
    def _check_tables(cls, tables: tuple[str, ...]) -> tuple[str, ...]:
        if not tables:
            raise ValueError('name at least one, such as "public.orders"')
        for names in zip(*map(_parse_table, tables), strict=True):
            for name in {name for name in names if names.count(name) > 1}:
                raise ValueError(f"{name} is given twice")
        return tables

    @cached_property
    def targets(self) -> dict[TableName, str]:
        """The name of the rtd table that each of PostgreSQL's is mirrored to."""
        return dict(map(_parse_table, self.tables))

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


def _parse_table(spelling: str) -> tuple[TableName, str]:
    """Read `schema.table=name` as the table's names in PostgreSQL and in rtd."""
    source, _, target = spelling.rpartition("=") if "=" in spelling else (spelling, "", "")
    name = TableName(*(source.split(".", 1) if "." in source else ("public", source)))
    if not all(name) or "\0" in source:
        raise ValueError(f"{spelling!r} is not a table; write it like public.orders or public.orders=shop.orders")
    try:
        return name, full_name(target or str(name))
    except ValueError as error:
        raise ValueError(f"{error}. To mirror it under another name, write {source + '=database.name'!r}") from None
