"""Parsed statements. They know no table yet, and are shared between runs, so nothing in them changes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from rtd.format.types import DataType, Field
from rtd.sql.statement import Reference
from rtd.sql.writing.tokens import Tokens

# Statements that write rows.


class Match(Enum):
    BOTH = auto()
    SOURCE_ONLY = auto()
    TARGET_ONLY = auto()


class Action(StrEnum):
    INSERT = "INSERT"
    UPDATE = "UPDATE"
    DELETE = "DELETE"
    NOTHING = "NOTHING"


@dataclass(frozen=True)
class Assignment:
    columns: tuple[str, ...]
    value: Tokens
    """With several columns, this is a subquery that gives one row."""


@dataclass(frozen=True)
class Arm:
    """One WHEN of a MERGE. UPDATE, DELETE and ON CONFLICT each have one arm."""

    action: Action
    match: Match = Match.BOTH
    condition: Tokens = ()
    assignments: tuple[Assignment, ...] = ()
    values: tuple[Tokens, ...] = ()
    """The values of an INSERT that names no columns."""


@dataclass(frozen=True, kw_only=True)
class RowStatement:
    command: str
    ctes: Tokens
    """The WITH clause before the statement, if it has one."""
    table: Reference
    alias: str
    returning: tuple[Tokens, ...]


@dataclass(frozen=True)
class Conflict:
    arm: Arm
    columns: tuple[str, ...] = ()
    constraint: str | None = None


@dataclass(frozen=True, kw_only=True)
class Insert(RowStatement):
    """It has either `rows` or a `query`."""

    columns: tuple[str, ...]
    by_name: bool
    rows: tuple[tuple[Tokens, ...], ...]
    query: Tokens
    conflict: Conflict | None


@dataclass(frozen=True, kw_only=True)
class Change(RowStatement):
    """An UPDATE, a DELETE or a MERGE."""

    source: Tokens
    """What follows FROM or USING."""
    source_aliases: tuple[str, ...]
    """The names of the source's tables, as far as RETURNING and MERGE need them."""
    condition: Tokens
    """What follows WHERE, or the ON of a MERGE."""
    arms: tuple[Arm, ...]


# Statements about tables.


@dataclass
class CreateTable:
    """Only its parser changes it."""

    table: Reference
    if_not_exists: bool
    fields: list[Field] = field(default_factory=list)
    query_names: list[str] = field(default_factory=list)
    """New names for the first columns of `query`."""
    primary_key: tuple[str, ...] = ()
    key_name: str | None = None
    partition_by: tuple[str, ...] = ()
    options: dict[str, str] = field(default_factory=dict)
    query: Tokens = ()
    with_data: bool = True


@dataclass(frozen=True)
class AddColumn:
    column: Field
    if_not_exists: bool


@dataclass(frozen=True)
class DropColumn:
    name: str
    if_exists: bool


@dataclass(frozen=True)
class RenameColumn:
    name: str
    new_name: str


@dataclass(frozen=True)
class RetypeColumn:
    name: str
    type: DataType


@dataclass(frozen=True)
class ChangeOptions:
    values: Mapping[str, str | None]
    """An option without a value is reset."""


Alteration = AddColumn | DropColumn | RenameColumn | RetypeColumn | ChangeOptions


@dataclass(frozen=True)
class AlterTable:
    table: Reference
    if_exists: bool
    alterations: tuple[Alteration, ...]


@dataclass(frozen=True)
class DropTable:
    table: Reference
    if_exists: bool


@dataclass(frozen=True)
class Truncate:
    table: Reference


@dataclass(frozen=True)
class CreateSchema:
    name: str
    if_not_exists: bool


@dataclass(frozen=True)
class CreateIndex:
    table: Reference
    columns: tuple[str, ...]


TableStatement = CreateTable | AlterTable | DropTable | Truncate | CreateSchema | CreateIndex
