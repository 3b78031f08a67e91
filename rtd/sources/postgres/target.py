"""The rtd table that mirrors one of PostgreSQL's: its columns, its position, and the writes that move it."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Self

import anyio
import pyarrow as pa

from rtd.engine import Engine, Table
from rtd.errors import (
    ConflictError,
    CorruptionError,
    InvalidInputError,
    NotFoundError,
    OverloadedError,
    UnavailableError,
)
from rtd.format.definition import TableDefinition, column_json
from rtd.format.types import Field
from rtd.sources.postgres.catalog import TEXT, UpstreamTable
from rtd.sources.postgres.pgoutput import Place

log = logging.getLogger(__name__)

_VERSION = 1
_OVERLOAD_DELAY_S = 0.25


@dataclass(frozen=True)
class Position:
    slot: str
    oid: int
    files: int
    edits: int
    """This and `files` are the upstream table's, as of the copy."""
    next: Place | None = None
    """The first change that the table lacks. None until its copy is whole."""

    def encode(self) -> str:
        return json.dumps({"version": _VERSION, **asdict(self)}, separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> Self:
        try:
            document = json.loads(text)
            if document.pop("version") != _VERSION:
                raise ValueError("a newer rtd wrote it")
            return cls(**document | {"next": document["next"] and Place(*document["next"])})
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise CorruptionError(f"{text[:200]!r} is not the position of a PostgreSQL source: {error!r}") from None


class Target:
    table: Table

    def __init__(self, engine: Engine, source: str, name: str, upstream: UpstreamTable) -> None:
        self.name = name
        self.upstream = upstream
        self.position: Position | None = None
        self._engine = engine
        self._source = source
        self._producer = f"source:{source}"
        self._sequence = 0
        self._exists = False

    @property
    def is_copied(self) -> bool:
        return bool(self.position and self.position.next)

    async def load(self) -> None:
        """Read the position, if there is such a table."""
        try:
            self.table = await self._engine.table(self.name)
            self._sequence = await self.table.progress(self._producer) or 0
        except NotFoundError:
            return
        self._exists = True
        if stored := await self.table.position(self._source):
            self.position = Position.decode(stored)
        elif await self.table.count():
            raise ConflictError(
                f"table {self.name} has rows that are not this mirror's; drop it, or choose another name, "
                f"as in {self.upstream.name}=database.name"
            )
        schema = self.table.schema
        options = schema.options
        if options.merge_engine != "deduplicate" or options.sequence_fields or options.ignore_delete:
            raise self.broken("it has merge-engine, sequence.field or ignore-delete set, so it would not be a mirror")

    def check_upstream(self, upstream: UpstreamTable, *, is_published: bool) -> None:
        """Raise if the slot's changes could not keep this table equal to that one."""
        if self._exists and set(ours := self.table.schema.primary_keys) != set(upstream.key):
            raise self.broken(f"its key is ({', '.join(ours)}), and PostgreSQL's is ({', '.join(upstream.key)})")
        if self.position and self.position.next:
            if self.position.oid != upstream.oid:
                raise self.broken("another table has taken that name in PostgreSQL")
            if not is_published:
                raise self.broken("it left its publication or changed its replica identity, so changes may be missing")

    def check_definition(self, fields: Sequence[Field]) -> None:
        """Raise unless `define` would succeed."""
        if self._exists:
            self.new_columns(fields)
            return
        try:
            TableDefinition(tuple(fields), self.upstream.key).to_schema("", 0)
        except InvalidInputError as error:
            raise type(error)(f"{self.upstream.name} cannot be mirrored: {error}") from None

    async def define(self, fields: Sequence[Field]) -> None:
        """Create the table, or add the columns that it lacks."""
        self.check_definition(fields)
        if not self._exists:
            await self._engine.create_table(self.name, TableDefinition(tuple(fields), self.upstream.key))
            self.table = await self._engine.table(self.name)
            self._exists = True
        elif added := self.new_columns(fields):
            await self.table.alter([{"add": column_json(field)} for field in added])

    def new_columns(self, fields: Sequence[Field]) -> list[Field]:
        """Raises for any other difference, since a rename cannot be told from a drop and an add."""
        ours = self.table.schema.by_name
        theirs = {field.name: field.type for field in fields}
        for name, field in ours.items():
            if replace(field.type, nullable=True) not in (theirs.get(name), TEXT) or name not in theirs:
                difference = f"is {theirs[name]}" if name in theirs else "is gone"
                raise self.broken(
                    f"its column {name!r} {difference} in PostgreSQL",
                    f"Make the same change with `rtd alter {self.name}`, or have it copied again with",
                )
        return [field for field in fields if field.name not in ours]

    def broken(self, problem: str, advice: str = "To have it copied again, run") -> ConflictError:
        return ConflictError(
            f"table {self.name} cannot follow {self.upstream.name}: {problem}. "
            f"{advice} `rtd drop {self.name}`; then `rtd mirror --restart {self._source}`"
        )

    async def write(self, rows: pa.RecordBatch | None, position: Position) -> None:
        rows = self.table.schema.arrow.empty_table() if rows is None else rows
        stored = (self._source, position.encode())
        sequence = self._sequence + 1
        while True:
            try:
                # A write that an earlier run gave up on may land after `load`. It has this sequence, so one counts.
                result = await self.table.write(rows, producer=self._producer, sequence=sequence, position=stored)
                break
            except OverloadedError as error:  # Giving up would lose the snapshot of a copy, which may be hours old.
                log.warning("source %s is waiting: %s", self._source, error)
                await anyio.sleep(_OVERLOAD_DELAY_S)
        if result.duplicate:
            raise UnavailableError(f"an earlier write to {self.name} has landed since its position was read")
        self._sequence = sequence
        self.position = position

    async def truncate(self, position: Position) -> None:
        await self.table.truncate((self._source, position.encode()))
        self.position = position
