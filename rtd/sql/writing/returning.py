"""RETURNING, as a query over the rows that a statement is about to write."""

from collections.abc import AsyncIterator, Sequence

import pyarrow as pa

from rtd.client.transport import Batches
from rtd.errors import TooLargeError
from rtd.format.schema import TableSchema
from rtd.sql.names import folded, quote
from rtd.sql.writing.execution import Execution, Given
from rtd.sql.writing.syntax import Change, RowStatement
from rtd.sql.writing.tokens import Kind, Token, Tokens, rewritten, spelled, words
from rtd.units import format_size

_ACTION = "rtd action"


class Returning:
    """Collects a statement's rows, and evaluates its RETURNING before they take effect, so that an error undoes all.

    One task uses it. Without a RETURNING clause it does nothing, and `rows` stays `None`.
    """

    def __init__(self, statement: RowStatement, execution: Execution) -> None:
        self.rows: Batches | None = None
        self._statement = statement
        self._aliases = statement.source_aliases if isinstance(statement, Change) else ()
        self._execution = execution
        self._written: list[pa.RecordBatch] = []
        self._besides: list[pa.RecordBatch] = []
        self._size = 0

    def restart(self) -> None:
        """Forget the rows of an attempt that did not count."""
        self._written.clear()
        self._besides.clear()
        self._size = 0

    def add(self, rows: pa.RecordBatch, besides: pa.RecordBatch | None = None) -> None:
        """`besides` has each row's action, and then a struct for its row in each of the source's tables."""
        if self._statement.returning:
            self._written.append(self._held(rows))
            if besides is not None:
                self._besides.append(self._held(besides))

    async def evaluate(self, execution: Execution, schema: TableSchema, besides: pa.Schema | None = None) -> None:
        """`execution` is that of the attempt, which knows the moment at which subqueries read the table."""
        if self._statement.returning:
            async with execution.open(*self._query(schema, besides)) as result:
                self._size = 0
                batches = [self._held(batch.remove_column(batch.num_columns - 1)) async for batch in result]
            self.rows = Batches(result.schema.remove(len(result.schema) - 1), _streamed(batches))

    async def describe(self, schema: TableSchema, besides: pa.Schema | None = None) -> pa.Schema:
        columns = await self._execution.describe(*self._query(schema, besides))
        return columns.remove(len(columns) - 1)

    def _held(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        self._size += batch.nbytes
        limit = self._execution.engine.budget.request_bytes_max
        if self._size > limit:
            raise TooLargeError(
                f"the rows for RETURNING pass the limit of {format_size(limit)}, so nothing was changed; "
                "change fewer rows at a time, or do without RETURNING"
            )
        return self._execution.hold(batch)

    def _query(self, schema: TableSchema, besides: pa.Schema | None) -> tuple[str, Given]:
        """Row n of each given table belongs to the statement's row n, and each table has its alias of the statement.

        The last column is not the user's. It has DuckDB refuse an aggregate among the others.
        """
        statement = self._statement
        is_merge = statement.command == "MERGE"
        tables = [(statement.alias, pa.Table.from_batches(self._written, schema.arrow))]
        if self._aliases:
            actions, *structs = pa.Table.from_batches(self._besides, besides).columns
            sources = [pa.Table.from_arrays(struct.flatten(), struct.type.names) for struct in structs]
            named = list(zip(self._aliases, sources, strict=True))
            tables = named + tables if is_merge else tables + named
        everything = ", ".join(f"{quote(alias)}.*" for alias, _ in tables)
        items = statement.returning
        if is_merge:
            tables.append((_ACTION, pa.table({"merge_action": actions})))
            items = tuple(rewritten(item, _with_action) for item in items)
        selected = ", ".join(everything if words(item) == ["*"] else spelled(item) for item in items)
        selected += f', {quote(statement.alias)}.{quote(schema.fields[0].name)} IS NULL AS "rtd last"'
        joined = " POSITIONAL JOIN ".join(f'"rtd part {at}" AS {quote(alias)}' for at, (alias, _) in enumerate(tables))
        return f"SELECT {selected} FROM {joined}", {f"rtd part {at}": rows for at, (_, rows) in enumerate(tables)}


def _with_action(tokens: Tokens) -> Tokens:
    """Put a column in the place of each `merge_action()`."""
    kept: list[Token] = []
    for token in tokens:
        if token.text == "()" and kept and folded(kept[-1].name or "") == "merge_action":
            kept[-1] = Token(Kind.WORD, f"{quote(_ACTION)}.merge_action", lead=" ")
        else:
            kept.append(token)
    return tuple(kept)


async def _streamed(batches: Sequence[pa.RecordBatch]) -> AsyncIterator[pa.RecordBatch]:
    for batch in batches:
        yield batch
