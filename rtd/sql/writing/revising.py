"""Carrying out an UPDATE, DELETE, MERGE or ON CONFLICT, by turning the rows of its query into a revision."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from rtd.engine import Table
from rtd.engine.conflicts import OvertakenError
from rtd.engine.edits import Revision
from rtd.errors import RtdError
from rtd.format.kinds import KIND_COLUMN
from rtd.format.schema import TableSchema
from rtd.realtime import TableView
from rtd.sql.statement import ConstraintError
from rtd.sql.writing import change_query as columns
from rtd.sql.writing.assignment import conformed
from rtd.sql.writing.change_query import TARGET, ChangeQuery, check_column_names, check_conflict_target, replaces_range
from rtd.sql.writing.execution import Execution
from rtd.sql.writing.inserting import selected_rows
from rtd.sql.writing.narrowing import Range, keys_of, range_of, terms_of
from rtd.sql.writing.one_row import change_one_row
from rtd.sql.writing.returning import Returning
from rtd.sql.writing.source import SMALL_SOURCE, TARGET_ROWS_MIN, small_source
from rtd.sql.writing.syntax import Action, Change, Insert, Match
from rtd.sql.writing.values import values_rows

_PROPOSED = "rtd proposed rows"


async def revise_rows(statement: Insert | Change, table: Table, execution: Execution, returning: Returning) -> int:
    """Returns how many rows were inserted, updated or deleted."""
    attempts: list[_Attempt] = []
    held = execution.memory.size

    @asynccontextmanager
    async def revise(view: TableView) -> AsyncIterator[Revision]:
        returning.restart()
        execution.memory.resize(held)
        attempt = _Attempt(statement, table.name, view, execution, returning)
        attempts[:] = [attempt]
        async with aclosing(attempt.batches()) as batches:
            # Only the first batch tells whether anything is removed.
            first = await anext(batches, None)
            yield Revision(_chained(first, batches), attempt.removes)

    try:
        await table.edits.revise(revise)
    except OvertakenError as error:
        raise ConstraintError(str(error), "40001") from None
    return attempts[0].count


async def describe_sources(change: Change, schema: TableSchema, execution: Execution) -> pa.Schema:
    """The columns that RETURNING gets besides the table's."""
    check_column_names(schema)
    query = ChangeQuery(schema, change.alias, execution.bindings).of_change(change, Range().condition)
    return _besides(await execution.describe(query, {TARGET: schema.arrow.empty_table()}))


@dataclass(frozen=True)
class _Outcome:
    """What one batch of the query's rows comes to."""

    revised: list[pa.RecordBatch]
    changed: pa.RecordBatch
    besides: pa.RecordBatch
    arriving: pa.RecordBatch | None
    """The keys that the table must not have."""
    replaced: int
    """How many of the table's rows were seen, be they changed or kept."""
    replaces: bool
    """Whether the statement replaces a range of a table without a key."""


class _Attempt:
    """The statement, as worked out from one view. One task uses it. `count` is final once `batches` has ended."""

    def __init__(
        self, statement: Insert | Change, table: str, view: TableView, execution: Execution, returning: Returning
    ) -> None:
        self.count = 0
        self.removes: str | None = None
        self._statement = statement
        self._table = table
        self._view = view
        self._schema = view.schema
        # By its full name the view also serves the statement's subqueries, so that they see the same moment.
        self._execution = replace(execution, given={**execution.given, table: view, TARGET: view})
        self._returning = returning
        self._range: Range | None = None

    async def batches(self) -> AsyncGenerator[pa.RecordBatch, None]:
        statement = self._statement
        check_column_names(self._schema)
        if isinstance(statement, Insert):
            check_conflict_target(statement, self._table, self._schema)
        row = await change_one_row(statement, self._view, self._execution)
        async with aclosing(self._of_query() if row is None else self._of_one_row(row)) as batches:
            async for batch in batches:
                yield batch
        self._execution.caller.before_commit()

    async def _of_one_row(self, row: pa.RecordBatch) -> AsyncGenerator[pa.RecordBatch, None]:
        self.count = row.num_rows
        self._returning.add(row)
        await self._returning.evaluate(self._execution, self._schema)
        if row.num_rows:
            yield _of_kind(row, "-D" if self._statement.command == "DELETE" else "+I")

    async def _of_query(self) -> AsyncGenerator[pa.RecordBatch, None]:
        statement = self._statement
        query = await (self._plan_upsert(statement) if isinstance(statement, Insert) else self._plan_change(statement))
        replaced = 0
        async with self._execution.open(query) as rows:
            async for batch in rows:
                outcome = await self._take_in(batch)
                replaced += outcome.replaced
                if self._range and outcome.replaces:
                    self.removes = self._range.filter
                for revised in outcome.revised:
                    yield revised
        if self.removes is not None and replaced != await self._view.count(self.removes):
            raise RtdError(f"DuckDB and rtd disagree on the rows where {self.removes}, so nothing was changed")
        await self._returning.evaluate(self._execution, self._schema, _besides(rows.schema))

    async def _plan_change(self, change: Change) -> str:
        bindings = self._execution.bindings
        needs_all = any(arm.match is Match.TARGET_ONLY for arm in change.arms)
        may_narrow = change.source and not needs_all and not replaces_range(change, self._schema)
        is_large = may_narrow and self._view.estimate_rows() >= TARGET_ROWS_MIN
        if is_large and (source := await small_source(change, self._execution)):
            change = source.change
            self._give(SMALL_SOURCE, source.rows)

        def plan() -> tuple[str, Range | None, pa.Table | None]:
            terms = [] if needs_all else terms_of(change.condition, change.alias, self._schema, bindings)
            within = range_of(terms, self._schema) if replaces_range(change, self._schema) else None
            builder = ChangeQuery(self._schema, change.alias, bindings)
            return builder.of_change(change, (within or Range()).condition), within, keys_of(terms, self._schema)

        query, self._range, keys = await self._execution.compute(plan)
        if self._range:
            self._execution = replace(self._execution, bindings={**bindings, **self._range.bindings})
        if keys is not None:
            await self._look_up(keys)
        return query

    async def _plan_upsert(self, insert: Insert) -> str:
        builder = ChangeQuery(self._schema, insert.alias, self._execution.bindings)
        if not insert.rows:
            return builder.of_upsert(insert, await selected_rows(insert, self._schema, self._execution))
        proposed = pa.Table.from_batches([await values_rows(insert, self._schema, self._execution)])
        self._give(_PROPOSED, proposed)
        await self._look_up(proposed.select(self._schema.primary_keys))
        return builder.of_upsert(insert, f'FROM "{_PROPOSED}"')

    async def _look_up(self, keys: pa.Table) -> None:
        """Have the query read just the rows of these keys."""
        async with aclosing(self._view.lookup(keys)) as batches:
            found = [self._execution.hold(batch) async for batch in batches]
        self._give(TARGET, pa.Table.from_batches(found, self._schema.arrow))

    def _give(self, name: str, rows: pa.Table) -> None:
        self._execution = replace(self._execution, given={**self._execution.given, name: rows})

    async def _take_in(self, batch: pa.RecordBatch) -> _Outcome:
        outcome = await self._execution.engine.runtime.compute(partial(self._outcome, batch), batch.nbytes)
        if outcome.arriving:
            async with aclosing(self._view.lookup(outcome.arriving)) as taken:
                async for existing in taken:
                    self._refuse_duplicates(existing)
        self.count += outcome.changed.num_rows
        self._returning.add(outcome.changed, outcome.besides)
        return outcome

    def _outcome(self, batch: pa.RecordBatch) -> _Outcome:
        """This changes nothing, so a thread may run it."""
        if isinstance(self._statement, Insert):  # A proposed row must be valid even if it is not inserted.
            self._rows(batch[f"{columns.SOURCE}0"])
        if batch[columns.TWICE].true_count:
            raise ConstraintError(
                f"this {self._statement.command} would change a row of {self._table} twice; "
                "make sure that no two rows of its source meet the same row",
                "21000",
            )
        batch = batch.filter(pc.not_equal(batch[columns.ACTION], Action.NOTHING.value))
        actions = batch[columns.ACTION]
        rows = self._rows(batch[columns.NEW])
        is_deleted = pc.equal(actions, Action.DELETE.value)
        written = rows.filter(pc.invert(is_deleted))
        arriving = None
        if columns.LEAVES in batch.schema.names:
            self._refuse_duplicates(rows.filter(batch[columns.COLLIDES]))
            arriving = rows.select(self._schema.primary_keys).filter(batch[columns.ARRIVES])
            gone = self._rows(batch[columns.OLD].filter(batch[columns.LEAVES]))
        else:
            gone = rows.filter(is_deleted)
        revised = [_of_kind(gone, "-D"), _of_kind(written, "+I")] if self._schema.primary_keys else [written]
        is_changed = pc.not_equal(actions, columns.KEEP)
        return _Outcome(
            [part for part in revised if part.num_rows],
            rows.filter(is_changed),
            batch.select(_besides(batch.schema).names).filter(is_changed),
            arriving,
            pc.not_equal(actions, Action.INSERT.value).true_count,
            columns.REPLACES in batch.schema.names and batch[columns.REPLACES].true_count > 0,
        )

    def _rows(self, structs: pa.StructArray) -> pa.RecordBatch:
        return conformed(dict(zip(self._schema.by_name, structs.flatten(), strict=False)), len(structs), self._schema)

    def _refuse_duplicates(self, rows: pa.RecordBatch) -> None:
        if rows.num_rows:
            keys = self._schema.primary_keys
            values = ", ".join(str(rows[name][0])[:80] for name in keys)
            raise ConstraintError(
                f"two rows of {self._table} would have the primary key ({', '.join(keys)})=({values})", "23505"
            )


def _besides(schema: pa.Schema) -> pa.Schema:
    return pa.schema([field for field in schema if field.name.startswith((columns.ACTION, columns.SOURCE))])


def _of_kind(rows: pa.RecordBatch, kind: str) -> pa.RecordBatch:
    return rows.append_column(KIND_COLUMN, pa.repeat(kind, rows.num_rows))


async def _chained(first: pa.RecordBatch | None, rest: AsyncIterator[pa.RecordBatch]) -> AsyncIterator[pa.RecordBatch]:
    if first is not None:
        yield first
        async for batch in rest:
            yield batch
