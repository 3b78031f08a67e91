"""One of PostgreSQL's tables as a mirror must treat it: its key, its columns, how it is published, and what bars it."""

import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from psycopg import sql

from rtd.errors import InvalidInputError, UnsupportedError
from rtd.format.definition import TableDefinition
from rtd.format.types import DataType, Field
from rtd.sources.postgres.catalog import Attribute, Catalog, CatalogTable, Key
from rtd.sources.postgres.settings import PostgresSettings, TableName
from rtd.sources.postgres.types import TEXT, ColumnType

_GENERATED_IDENTITY_FAILS_FROM = 18
# Before this version, a session that falls idle may keep its statistics to itself until its next transaction.
_PROMPT_STATISTICS_FROM = 15


class UpstreamTable:
    """A table as of one catalog. Nothing in it changes.

    `name` is the one that the settings know it by, and `withheld` has the numbers of the columns that are excluded.
    """

    def __init__(
        self,
        catalog: Catalog,
        root: CatalogTable,
        name: TableName,
        withheld: Collection[int],
        settings: PostgresSettings,
    ) -> None:
        self.catalog = catalog
        self.root = root
        self.name = name
        self.parts = catalog.tree(root)
        """The table itself, and then its partitions or the tables that inherit from it."""
        self.withheld = withheld
        self._warned: tuple[tuple[Field, ...], list[str]] | None = None
        # pgoutput does not send generated columns.
        self.columns = [at for at in root.attributes if not at.is_generated and at.number not in withheld]
        self.types = {column.number: ColumnType(catalog, column) for column in self.columns}
        self.chosen = settings.types_of(root.name) | settings.types_of(name)
        """The types that the settings give to columns, by their names."""
        self._excluded = settings.excluded_from(name)
        self._quoted = sql.Identifier(*root.name).as_string()

    @cached_property
    def key(self) -> Key | None:
        """What identifies a row, if anything does. No key holds across the tables that inherit from one another."""
        if self.root.is_partitioned:
            return next((key for key in self.root.keys if key.is_primary and _can_identify(self.root, key)), None)
        keys = [key for key in self.root.keys if _can_identify(self.root, key)] if len(self.parts) == 1 else []
        return next((key for key in keys if key.is_identity and self.root.identity == "i"), keys[-1] if keys else None)

    @property
    def key_columns(self) -> tuple[int, ...]:
        return self.key.columns if self.key else ()

    @property
    def key_names(self) -> tuple[str, ...]:
        names = {column.number: column.name for column in self.root.attributes}
        return tuple(names[number] for number in self.key_columns)

    @cached_property
    def members(self) -> dict[CatalogTable, bool]:
        """The tables to publish, each with whether its updates and deletes can be published without failing."""
        if not self.is_logged:
            return {}
        if not self.root.is_partitioned:
            return {part: self._has_identity(part) for part in self.parts}
        # A partitioned table needs a primary key, since later partitions get that but not REPLICA IDENTITY FULL.
        return {self.root: bool(self.key) and all(self._has_identity(part) for part in self.parts if part.file)}

    def _has_identity(self, part: CatalogTable) -> bool:
        if part.identity == "f":
            return not self._has_generated_identity(part)
        wanted = [key for key in part.keys if {"d": key.is_primary, "i": key.is_identity}.get(part.identity)]
        return any(_can_identify(part, key) for key in wanted)

    def _has_generated_identity(self, part: CatalogTable) -> bool:
        has_generated = any(column.is_generated for column in part.attributes)
        return part.identity == "f" and has_generated and self.catalog.version >= _GENERATED_IDENTITY_FAILS_FROM

    @property
    def is_logged(self) -> bool:
        stored = [part for part in self.parts if not part.is_partitioned]
        return all(part.kind == "r" and part.persistence == "p" and part.is_heap for part in stored)

    def check(self) -> None:
        """Raise an error that gives the fix, unless the table can be mirrored."""
        if not self.is_logged:
            raise UnsupportedError(
                f"{self.root.name} is a view, or in whole or in part is unlogged, foreign or of another access method "
                "than heap, so PostgreSQL does not log its changes"
            )
        names = {column.name for column in self.columns}
        for name in set(self.key_names) - names:
            raise InvalidInputError(f"column {name!r} is in the key of {self.root.name}, so it cannot be excluded")
        for part in self.parts:
            for column in part.attributes:
                if column.is_generated and column.name in names:
                    raise UnsupportedError(
                        f"column {column.name!r} is generated in {part.name}, so PostgreSQL does not replicate it; "
                        f"{self._advice_to_exclude(column.name)}"
                    )

    def _advice_to_exclude(self, column: str) -> str:
        return f"leave it out with --exclude {shlex.quote(f'{self.name}.{column}')}"

    def check_followable(self) -> None:
        """Raise for a table that could be kept equal only by copying it after each update, although that is mended
        easily. A table that comes to this later is mirrored all the same."""
        for part in self.parts:
            if self._has_generated_identity(part):
                raise UnsupportedError(
                    f"{part.name} has REPLICA IDENTITY FULL and a generated column, so PostgreSQL would refuse its "
                    "updates once they were published; give it a primary key and REPLICA IDENTITY DEFAULT"
                )
        if not self.key and not any(_can_identify(self.root, key) for key in self.root.keys):
            for key in self.root.keys:
                if not key.is_immediate:
                    raise UnsupportedError(
                        f"the key of {self.root.name} is DEFERRABLE, so two rows may share it; make it NOT DEFERRABLE"
                    )
                raise UnsupportedError(
                    f"the key of {self.root.name} has a generated column, which PostgreSQL does not replicate"
                )
        identities = "df" if self.root.is_partitioned else "dfi"
        if self.key and not all(part.identity in identities and self._has_identity(part) for part in self.parts):
            raise InvalidInputError(
                f"{self.root.name} does not log its key; "
                f"run ALTER TABLE {self._quoted} REPLICA IDENTITY DEFAULT, on any partitions too"
            )

    def fields(self, kept: Mapping[int, DataType]) -> list[Field]:
        """The rtd table's columns. `kept` has the types that were chosen for some before, by their numbers."""
        fields = [Field(-1, column.name, self._type_of(column, kept.get(column.number))) for column in self.columns]
        if error := _fault_of(fields, self.key_names):
            culprits = [field.name for field in fields if _fault_of([field], ())]
            advice = f"; rename it in PostgreSQL, or {self._advice_to_exclude(culprits[0])}" if culprits else ""
            raise type(error)(f"{self.root.name} cannot be mirrored: {error}{advice}")
        return fields

    def _type_of(self, column: Attribute, kept: DataType | None) -> DataType:
        kind = self.types[column.number]
        is_key = column.number in self.key_columns
        chosen = self.chosen.get(column.name)
        if chosen and not kind.can_be(chosen, is_key=is_key):
            others = " or ".join(dict.fromkeys(map(str, (self.default_type(column.number), TEXT))))
            raise InvalidInputError(
                f"column {column.name!r} of {self.root.name} cannot be read as {chosen}; choose {others}"
            )
        if not chosen and kept and kind.can_be(kept, is_key=is_key):
            chosen = kept
        return replace(chosen or self.default_type(column.number), nullable=True)

    def default_type(self, number: int) -> DataType:
        """The type that a column gets unless another is chosen."""
        kind = self.types[number]
        return TEXT if number in self.key_columns and not kind.can_be_key else kind.natural

    def warnings(self, fields: tuple[Field, ...]) -> list[str]:
        """What a user would not expect of the copy that has these columns. Every report asks, so the answer is kept."""
        if self._warned is None or self._warned[0] != fields:
            self._warned = fields, list(self._find_warnings(fields))
        return self._warned[1]

    def _find_warnings(self, fields: Collection[Field]) -> Iterator[str]:
        if self.root.name != self.name:
            yield f"{self.name} has been renamed to {self.root.name} in PostgreSQL, and is followed under its old name"
        if not self.key:
            cause = "has no primary key" if len(self.parts) == 1 or self.root.is_partitioned else "is inherited from"
            yield f"{self.name} {cause}, so it is copied again after each update or delete"
        elif not all(self.members.values()):
            yield (
                f"{self.name} has no replica identity that can be published, so it is copied again after each update "
                f"or delete; run ALTER TABLE {self._quoted} REPLICA IDENTITY DEFAULT, on any partitions too"
            )
        as_text = {field.name for field in fields if any(kind.root == "STRING" for kind in field.type.walk())}
        as_text -= self.chosen.keys()
        for column in self.root.attributes:
            label = f"{self.name}.{column.name}"
            kind = ColumnType(self.catalog, column)
            if column.number in self.withheld:
                if column.name not in self._excluded:
                    yield f"{label} is left out, since it is excluded under another name or from a related table"
            elif column.is_generated:
                yield f"{label} is generated, so it is left out"
            elif column.name in as_text and column.number in self.key_columns and not kind.can_be_key:
                yield f"{label} is in the key, where rtd takes no {kind.natural}, so it is kept as text"
            elif column.name in as_text and kind.is_number_as_text:
                yield (
                    f"{label} is a numeric that no DECIMAL is sure to hold, so it is kept as text, which does not sort "
                    f"as numbers do; choose a type, as with --type {shlex.quote(f'{label}=DECIMAL(38,10)')}"
                )

    @cached_property
    def doubt(self) -> str | None:
        """Why the copy could come to differ with nothing to show it, if it could."""
        if not all(self.members.values()):
            full = f", or run ALTER TABLE {self._quoted} REPLICA IDENTITY FULL" * (len(self.parts) == 1)
            fix = f"give it a primary key and REPLICA IDENTITY DEFAULT{full}"
            if self.catalog.counting_since is None:
                return f"it has no replica identity, and with track_counts off nothing shows its updates; {fix}"
            if self.catalog.version < _PROMPT_STATISTICS_FROM:
                return f"it has no replica identity, and before version 15 its updates may show very late; {fix}"
        for column in self.columns:
            if self.types[column.number].names_objects:
                return (
                    f"column {column.name!r} holds the names of other objects, and nothing shows when those are "
                    f"renamed; {self._advice_to_exclude(column.name)}"
                )
        return None


def _fault_of(fields: Collection[Field], key: tuple[str, ...]) -> InvalidInputError | None:
    try:
        TableDefinition(tuple(fields), key).to_schema("", 0)
    except InvalidInputError as error:
        return error
    return None


def _can_identify(table: CatalogTable, key: Key) -> bool:
    generated = {column.number for column in table.attributes if column.is_generated}
    return key.is_immediate and generated.isdisjoint(key.columns)
