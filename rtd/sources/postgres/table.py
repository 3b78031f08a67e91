"""The rtd table that mirrors one of PostgreSQL's: its columns, its position, and the writes that move both."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Self

import msgspec
import pyarrow as pa

from rtd.backoff import Backoff, RetryPolicy
from rtd.engine import Engine, Table
from rtd.errors import (
    ConflictError,
    CorruptionError,
    InvalidInputError,
    NotFoundError,
    OverloadedError,
    TooLargeError,
    UnavailableError,
)
from rtd.format.definition import TableDefinition, column_json
from rtd.format.types import Field
from rtd.sources.postgres.catalog import TEXT, UpstreamTable, describe, fields_of
from rtd.sources.postgres.connection import Connection
from rtd.sources.postgres.pgoutput import Change, ChangeId, Relation, read_rows
from rtd.sources.postgres.slot import Slot, format_lsn
from rtd.sources.unchanged import fill_unchanged

log = logging.getLogger(__name__)

# A write never gives up for lack of room, since that would lose the snapshot of a copy, which may be hours old.
_AWAIT_ROOM = RetryPolicy(first_delay_s=0.25, delay_max_s=1.0)


class CopyNeededError(Exception):
    """A table's position now says that it must be copied again."""


class MirrorPosition(msgspec.Struct, frozen=True, tag_field="version", tag=1):
    """How far a table has come. It is stored as JSON with each write. `files` and `edits` are as of the copy."""

    slot: str
    oid: int
    files: int
    edits: int
    next: ChangeId | None = None
    """The first change that the table lacks. There is none until its copy is whole."""

    def to_text(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            return msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError as error:
            raise CorruptionError(
                f"{text[:200]!r} is not the position of a PostgreSQL source, or a newer rtd wrote it: {error}"
            ) from None

    def at(self, change: ChangeId | None) -> Self:
        return msgspec.structs.replace(self, next=change)

    def after(self, change: Change) -> Self:
        return self.at(ChangeId(change.id.lsn, change.id.number + 1))


class MirroredTable:
    """One table of a mirror, for as long as one connection to PostgreSQL lasts.

    `load` comes first. Then one task at a time changes it: the copy's, and after that the follower's.
    """

    table: Table
    """This is set by `load`, or by `define` if there was no such table."""

    def __init__(self, engine: Engine, source: str, name: str, upstream: UpstreamTable, slot: Slot) -> None:
        self.name = name
        self.upstream = upstream
        self.position = MirrorPosition(slot.name, upstream.oid, upstream.files, upstream.edits)
        """The stored position, once `load` has found one. Until then it says that the table is not copied."""
        self._engine = engine
        self._source = source
        self._slot = slot
        self._producer = f"source:{source}"
        self._sequence = 0
        self._exists = False
        self._relation: Relation | None = None

    @property
    def is_copied(self) -> bool:
        return self.position.next is not None

    async def load(self) -> None:
        """Read the position, if there is such a table."""
        try:
            self.table = await self._engine.table(self.name)
            self._sequence = await self.table.progress(self._producer) or 0
        except NotFoundError:
            return
        self._exists = True
        if stored := await self.table.position(self._source):
            self.position = MirrorPosition.parse(stored)
        elif await self.table.count():
            raise ConflictError(
                f"table {self.name} has rows that are not this mirror's; drop it, or choose another name, "
                f"as in {self.upstream.name}=database.name"
            )
        options = self.table.schema.options
        if options.merge_engine != "deduplicate" or options.sequence_fields or options.ignore_delete:
            raise self.broken("it has merge-engine, sequence.field or ignore-delete set, so it would not be a mirror")

    def broken(self, problem: str, advice: str = "To have it copied again, run") -> ConflictError:
        """The error that stops the mirror because of this table."""
        return ConflictError(
            f"table {self.name} cannot follow {self.upstream.name}: {problem}. "
            f"{advice} `rtd drop {self.name}`; then `rtd mirror --restart {self._source}`"
        )

    def check_upstream(self, upstream: UpstreamTable) -> None:
        """Raise if the slot's changes could not keep this table equal to that one."""
        key = self.table.schema.primary_keys if self._exists else upstream.key
        if set(key) != set(upstream.key):
            raise self.broken(f"its key is ({', '.join(key)}), and PostgreSQL's is ({', '.join(upstream.key)})")
        if self.is_copied and self.position.oid != upstream.oid:
            raise self.broken("another table has taken that name in PostgreSQL")
        if self.is_copied and not self._slot.publishes(upstream):
            raise self.broken("it left its publication or changed its replica identity, so changes may be missing")

    def check_definition(self, fields: Sequence[Field]) -> None:
        """Raise unless `define` would succeed."""
        if self._exists:
            self._new_columns(fields)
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
        elif added := self._new_columns(fields):
            await self.table.alter([{"add": column_json(field)} for field in added])

    def _new_columns(self, fields: Sequence[Field]) -> list[Field]:
        """The fields that the table lacks. Any other difference raises, since a rename looks like a drop and an add."""
        ours = self.table.schema.by_name
        theirs = {field.name: field.type for field in fields}
        for name, field in ours.items():
            if name not in theirs or replace(field.type, nullable=True) not in (theirs[name], TEXT):
                raise self.broken(
                    f"its column {name!r} is {theirs.get(name, 'gone')} in PostgreSQL",
                    f"Make the same change with `rtd alter {self.name}`, or have it copied again with",
                )
        return [field for field in fields if field.name not in ours]

    async def apply(self, changes: Sequence[Change], catalog: Connection) -> None:
        """Write changes from the slot, each batch with the position that follows it."""
        for relation, group in groupby(changes, attrgetter("relation")):
            run = list(group)
            if relation is None:
                await self.truncate(self.position.after(run[-1]))
                continue
            if relation != self._relation:
                await self._adopt(relation, catalog)
            await self._write_changes(run, [self.table.schema.field(column.name) for column in relation])

    async def _adopt(self, relation: Relation, catalog: Connection) -> None:
        """Give the table the columns that the next changes have."""
        fields = await fields_of(catalog, relation)
        if added := self._new_columns(fields):
            # The log says nothing of the values that old rows get from a new column's default.
            upstream = await describe(catalog, self.upstream.name)
            plain = {column.name for column in upstream.columns if not column.has_default and column.dimensions < 2}
            if upstream.files != self.position.files or any(field.name not in plain for field in added):
                await self.write(None, self.position.at(None))
                raise CopyNeededError(f"{upstream.name} has a new column, which its old rows may have values in")
            await self.define(fields)
        self._relation = relation

    async def _write_changes(self, changes: Sequence[Change], fields: Sequence[Field]) -> None:
        """A batch that fails is halved, so that everything before the transaction at fault is applied.

        The cuts are between transactions. One transaction is cut only if it is too large for a write.
        """
        reading = partial(read_rows, [change.message for change in changes], fields, self.table.schema.primary_keys)
        try:
            rows = await fill_unchanged(self._engine, self.table, *await self._engine.runtime.compute(reading))
            await self.write(rows, self.position.after(changes[-1]))
            return
        except InvalidInputError as error:
            cuts = [at for at, (one, other) in enumerate(pairwise(changes), 1) if one.id.lsn != other.id.lsn]
            if not cuts and not (isinstance(error, TooLargeError) and len(changes) > 1):
                raise self.broken(f"{error} (transaction {format_lsn(changes[0].id.lsn)})") from None
        rows = None  # The halves need its memory.
        cut = cuts[len(cuts) // 2] if cuts else len(changes) // 2
        await self._write_changes(changes[:cut], fields)
        await self._write_changes(changes[cut:], fields)

    async def write(self, rows: pa.RecordBatch | None, position: MirrorPosition) -> None:
        """Store the rows, if there are any, and the position in one atomic write."""
        rows = self.table.schema.arrow.empty_table() if rows is None else rows
        stored = (self._source, position.to_text())
        # A write that an earlier run gave up on may land after `load`. It has this sequence too, so only one counts.
        sequence = self._sequence + 1
        backoff = Backoff(_AWAIT_ROOM, self._engine.runtime.random)
        while True:
            try:
                result = await self.table.write(rows, producer=self._producer, sequence=sequence, position=stored)
                break
            except OverloadedError as error:
                log.warning("source %s is waiting: %s", self._source, error)
                await backoff.pause()
        if result.duplicate:
            raise UnavailableError(f"an earlier write to {self.name} has landed since its position was read")
        self._sequence = sequence
        self.position = position

    async def truncate(self, position: MirrorPosition) -> None:
        await self.table.truncate((self._source, position.to_text()))
        self.position = position
