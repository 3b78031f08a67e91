"""The keys of a source with `type = "postgres"`."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self
from urllib.parse import quote

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict
from pydantic import Field, field_validator, model_validator

from rtd.errors import ConflictError, InvalidInputError, NotFoundError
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
    """Tables that are not mirrored, even if their schema is. They may keep their entries in `exclude` and `types`."""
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
        return tuple(dict.fromkeys(schemas))

    @field_validator("without")
    @classmethod
    def _check_without(cls, tables: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(str(parse_name(table)) for table in tables))

    @field_validator("exclude")
    @classmethod
    def _check_exclude(cls, columns: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(_full_column, columns)))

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
        if both := set(map(str, self.targets)).intersection(self.without):
            raise ValueError(f"without: {min(both)} is in tables too; take it out of one of them")
        owners = tuple(f"{owner}." for owner in (*self.targets, *self.schemas, *self.without))
        for key, columns in (("exclude", self.exclude), ("types", self.types)):
            for column in columns:
                if not column.startswith(owners):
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

    @property
    def databases(self) -> Collection[str]:
        return self.schemas

    def excluded_from(self, table: TableName) -> list[str]:
        return [column.removeprefix(f"{table}.") for column in self.exclude if column.startswith(f"{table}.")]

    def types_of(self, table: TableName) -> dict[str, DataType]:
        prefix = f"{table}."
        return {
            key.removeprefix(prefix): parse_type(kind) for key, kind in self.types.items() if key.startswith(prefix)
        }

    def replaced_by(self, document: Mapping[str, Any]) -> dict[str, Any]:
        """A null gives a key its default. A table that is named again leaves `without`."""
        kept = self.model_dump(mode="json", exclude_defaults=True)
        if document.get("url", self.url) != self.url:
            kept.pop("password", None)  # It would override a password in the new URL.
        if self.without and isinstance(tables := document.get("tables"), list):
            named = {_upstream_part(str(spelling)) for spelling in tables}
            kept["without"] = [table for table in self.without if table not in named]
        return {key: value for key, value in (kept | dict(document)).items() if value is not None}

    def amended_by(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The lists and `types` grow. Only `without`, `include` and a null in `types` take anything away."""
        try:
            known = self.targets.items()
            named = [spelling for spelling in changes.get("tables", ()) if _parse_table(spelling) not in known]
            grown = {
                "tables": [*self.tables, *named],
                "schemas": list(dict.fromkeys([*self.schemas, *changes.get("schemas", ())])),
                "exclude": self._exclude_after(changes.get("exclude", ()), changes.get("include", ())),
                "types": self._types_after(changes.get("types", {})),
            }
            others = {key: changes[key] for key in ("url", "password", "confirm") if key in changes}
            document = self.replaced_by(others | grown)
            for spelling in changes.get("without", ()):
                _take_out(document, spelling)
        except ValueError as error:
            raise InvalidInputError(str(error)) from None
        return {key: value for key, value in document.items() if value}

    def _exclude_after(self, added: Iterable[str], removed: Iterable[str]) -> list[str]:
        excluded = set(map(_full_column, added))
        included = set(map(_full_column, removed))
        if both := excluded & included:
            raise ValueError(f"{min(both)} is given to both exclude and include")
        return [column for column in (*self.exclude, *sorted(excluded - set(self.exclude))) if column not in included]

    def _types_after(self, changes: Mapping[str, str | None]) -> dict[str, str]:
        types = self.types | {_full_column(column): spelling for column, spelling in changes.items()}
        return {column: spelling for column, spelling in types.items() if spelling is not None}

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


def _upstream_part(spelling: str) -> str:
    """The `schema.table` of an entry of `tables`, which need not be valid."""
    source = spelling.rpartition("=")[0] or spelling
    return source if "." in source else f"public.{source}"


def _take_out(document: dict[str, Any], spelling: str) -> None:
    """Have a document of settings no longer mirror the table that has this name in rtd, or else in PostgreSQL."""
    entries = {entry: _parse_table(entry) for entry in document["tables"]}
    by_target = {target: table for table, target in entries.values()}
    table = by_target.get(spelling) or by_target.get(f"default.{spelling}") or parse_name(spelling)
    without = document.setdefault("without", [])
    is_in_schema = table.schema in document["schemas"]
    if table not in by_target.values() and not is_in_schema and str(table) not in without:
        raise NotFoundError(f"{spelling} is no table of this mirror")
    document["tables"] = [entry for entry, (named, _) in entries.items() if named != table]
    if not document["tables"] and not document["schemas"]:
        raise ConflictError(f"{spelling} is the mirror's last table; remove the mirror with `rtd mirror --remove`")
    # The entries of its columns are kept, so that naming the table again lets no excluded column through.
    has_entries = any(column.startswith(f"{table}.") for column in (*document["exclude"], *document["types"]))
    if (is_in_schema or has_entries) and str(table) not in without:
        without.append(str(table))
