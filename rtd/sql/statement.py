"""What goes into SQL and what comes out: a statement, its caller, and its result or its error."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from rtd.access import EVERYTHING, Grant
from rtd.client.transport import Batches
from rtd.errors import ConflictError, InvalidInputError
from rtd.realtime import TableView

Reference = tuple[str, ...]
"""A table as a statement names it: (name,) or (database, name)."""

Parameters = Sequence[object] | Mapping[str, object]
"""Python values for `?` and `$1` by position, or for `$name` by name."""

SystemTables = Callable[[Reference], Awaitable[pa.Table | None]]
"""Gives the rows of a table such as `information_schema.columns`, or `None` for any other name."""


class StatementError(InvalidInputError):
    """A wrong statement, with the SQLSTATE that says how it is wrong."""

    def __init__(self, message: str, sqlstate: str) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate


class ConstraintError(ConflictError):
    """A statement that the tables as they are forbid, with its SQLSTATE."""

    def __init__(self, message: str, sqlstate: str) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate


@dataclass(frozen=True, eq=False)
class Dialect:
    """How DuckDB is set up for a kind of caller. There are few of these, and each lasts as long as the process."""

    settings: Mapping[str, str | bool] = field(default_factory=dict)
    macros: Sequence[str] = ()
    """`CREATE MACRO` statements. They name no table, and no two dialects define the same name."""
    marks_types: bool = False
    """Whether each field of a result has DuckDB's name for its type in its metadata, under `duckdb`."""


DUCKDB = Dialect()


@dataclass(frozen=True)
class Caller:
    """Who runs a statement, and how its names and times are read."""

    grant: Grant = EVERYTHING
    may_write: bool = False
    """Whether the caller has asked to write. The grant must allow it as well."""
    dialect: Dialect = DUCKDB
    search_path: Sequence[str] = ("default",)
    """The databases in which a name without one is looked for. A new table goes into the first."""
    time_zone: str = "UTC"
    system_tables: SystemTables | None = None
    """Without these, there is the `information_schema` of DuckDB's dialect."""
    before_commit: Callable[[], None] = lambda: None
    """Called before a write may take effect. One that ends without this call has kept nothing, however it ends."""


@dataclass(frozen=True)
class Statement:
    """One statement in DuckDB's dialect."""

    text: str
    parameters: Parameters = ()
    given: Mapping[str, pa.Table | TableView] = field(default_factory=dict)
    """Rows that a query can name like a table, ahead of any table of that name. No rule of access covers them.

    Those under a table's full name stand for that table, however the query spells its name.
    """


@dataclass(frozen=True)
class Result:
    """The outcome of a statement. One that writes is durable by the time that this exists."""

    command: str
    """The kind of statement, as in `SELECT`, `INSERT` or `CREATE TABLE`."""
    count: int | None = None
    """How many rows were written, if the statement writes rows."""
    rows: Batches | None = None
    notice: str | None = None
    """What the caller should know although the statement succeeded, such as that it did nothing."""
    is_skipped: bool = False
    """Whether a definition changed nothing, as under IF NOT EXISTS."""

    @classmethod
    def skipped(cls, command: str, notice: str) -> "Result":
        return cls(command, notice=notice, is_skipped=True)


class Guard(Protocol):
    """Refuses changes to tables that something else keeps. It is given their full names, and who is asking."""

    def check_rows(self, table: str, grant: Grant) -> None: ...

    def check_alter(self, table: str, changes: Sequence[Mapping[str, Any]], grant: Grant) -> None: ...
