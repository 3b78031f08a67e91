"""Writes one table's changes, each with the position that follows it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from operator import attrgetter

from rtd.engine import Engine
from rtd.errors import InvalidInputError, TooLargeError
from rtd.format.types import Field
from rtd.sources.postgres.catalog import describe, fields_of
from rtd.sources.postgres.connection import Connection
from rtd.sources.postgres.pgoutput import Change, Place, Relation
from rtd.sources.postgres.slot import format_lsn
from rtd.sources.postgres.target import Position, Target
from rtd.sources.postgres.tuples import read_rows
from rtd.sources.unchanged import fill_unchanged


class CopyNeededError(Exception):
    """A table's position now says that it must be copied again."""


class Applier:
    def __init__(self, engine: Engine, catalog: Connection, target: Target) -> None:
        self._engine = engine
        self._catalog = catalog
        self._target = target
        self._relation: Relation | None = None
        self._fields: list[Field] = []

    async def apply(self, changes: Sequence[Change]) -> None:
        for relation, group in groupby(changes, attrgetter("relation")):
            run = list(group)
            if relation is None:
                await self._target.truncate(self._after(run[-1]))
                continue
            if relation is not self._relation:
                await self._adopt(relation)
            await self._write(run)

    async def _adopt(self, relation: Relation) -> None:
        target = self._target
        position = self._target.position
        assert position
        fields = await fields_of(self._catalog, relation.columns)
        if added := target.new_columns(fields):
            # The log says nothing of the values that old rows get from a new column's default.
            upstream = await describe(self._catalog, target.upstream.name)
            plain = {column.name for column in upstream.columns if not column.has_default and column.dimensions < 2}
            if upstream.files != position.files or any(field.name not in plain for field in added):
                await target.write(None, replace(position, next=None))
                raise CopyNeededError(f"{upstream.name} has a new column, which its old rows may have values in")
            await target.define(fields)
        self._fields = [target.table.schema.field(field.name) for field in fields]
        self._relation = relation

    async def _write(self, changes: Sequence[Change]) -> None:
        """Halve what fails, so that all is applied up to the transaction at fault. Only its size can split that."""
        try:
            await self._write_whole(changes)
            return
        except InvalidInputError as error:
            cuts = [at for at, (a, b) in enumerate(pairwise(changes), 1) if a.place.lsn != b.place.lsn]
            if not cuts and not (isinstance(error, TooLargeError) and len(changes) > 1):
                raise self._target.broken(f"{error} (transaction {format_lsn(changes[0].place.lsn)})") from None
        cut = cuts[len(cuts) // 2] if cuts else len(changes) // 2
        await self._write(changes[:cut])
        await self._write(changes[cut:])

    async def _write_whole(self, changes: Sequence[Change]) -> None:
        table = self._target.table
        messages = [change.message for change in changes]
        reading = partial(read_rows, messages, self._fields, table.schema.primary_keys)
        rows = await self._engine.runtime.compute(reading)
        filled = await fill_unchanged(self._engine, table, rows.batch, rows.unchanged, rows.old_keys)
        await self._target.write(filled, self._after(changes[-1]))

    def _after(self, change: Change) -> Position:
        assert self._target.position
        return replace(self._target.position, next=Place(change.place.lsn, change.place.number + 1))
