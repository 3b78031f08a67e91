"""PostgreSQL's rows as of one LSN, which says which of a slot's changes they hold already."""

import io
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial

import anyio
import pyarrow as pa
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from psycopg import errors, sql

from rtd.errors import CorruptionError, InvalidInputError, NotFoundError, UnavailableError
from rtd.format.types import Field
from rtd.sources.postgres.catalog import Interest, ask
from rtd.sources.postgres.connection import Connection, CopyStream, query
from rtd.sources.postgres.context import MirrorContext
from rtd.sources.postgres.definition import Definition
from rtd.sources.postgres.settings import TableName
from rtd.sources.postgres.slot import Slot, parse_lsn
from rtd.sources.postgres.upstream import UpstreamTable
from rtd.sources.postgres.values import read_csv
from rtd.tasks import task_group
from rtd.units import MIB

# One byte of CSV, the comma after a null, can become a decimal's sixteen.
_GROWTH_MAX = 32
_CHUNK_BYTES_MAX = 3 * MIB
_CHUNKS_QUEUED = 1
# One chunk is being received, while another is text and values.
_CHUNKS_IN_MEMORY = 6 + _CHUNKS_QUEUED
# The server sends 8 KiB at a time, and each hand-off to a thread costs as much as reading five times that.
_GATHER_S = 0.001
_RIGHTS = """
    SELECT has_schema_privilege(relnamespace, 'USAGE')
            AND true = ALL(SELECT has_column_privilege(c.oid, number, 'SELECT') FROM unnest(%s::int2[]) number)
            AS is_readable,
        row_security_active(c.oid) AS is_filtered
    FROM pg_class c WHERE oid = %s
"""
_TABLEOID = -6


class MigratedMeanwhileError(UnavailableError):
    """The snapshot is too old for a table. The next one is likely to do."""


@asynccontextmanager
async def take_snapshot(context: MirrorContext, wait_s: float | None = None) -> AsyncIterator["Snapshot"]:
    """Only a new slot gives a snapshot with an LSN. Making it waits for the server's open transactions to end."""
    async with context.replication() as connection:
        name = f"rtd_copy_{connection.info.backend_pid}"
        create = sql.SQL("CREATE_REPLICATION_SLOT {} TEMPORARY LOGICAL pgoutput USE_SNAPSHOT")
        # PostgreSQL saves the mirror's slot when it is first confirmed up to the record that a new slot writes. Without
        # this commit an idle slot would be there already, and a restart would take it back to before the copy.
        await connection.execute("SELECT pg_current_xact_id()")
        await connection.execute("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ")
        with anyio.move_on_after(wait_s) as waiting:
            (slot,) = await query(connection, create.format(sql.Identifier(name)))
        if waiting.cancelled_caught:
            raise UnavailableError(f"a transaction in PostgreSQL has been open for over {wait_s:g} s; let it end first")
        yield Snapshot(context, connection, Slot(name, context.admin), parse_lsn(slot.consistent_point))


class Snapshot:
    """One transaction of a replication connection. One task uses it, and not after any error."""

    def __init__(self, context: MirrorContext, connection: Connection, slot: Slot, lsn: int) -> None:
        self.connection = connection
        self.slot = slot
        """It has the changes that come after the snapshot, for as long as the connection lasts."""
        self.lsn = lsn
        self._context = context
        self._engine = context.engine
        self._chunk_bytes = min(context.engine.budget.request_bytes_max // _GROWTH_MAX, _CHUNK_BYTES_MAX)

    @asynccontextmanager
    async def holding(self, name: TableName, oid: int | None) -> AsyncIterator[UpstreamTable]:
        """A table as the snapshot has it. No migration can rewrite it during the block.

        A query goes by the latest catalog, whatever its snapshot, and a table that was rewritten later looks empty. So
        this raises `MigratedMeanwhileError` unless the table is still as it was.
        """
        await self.connection.execute("SAVEPOINT holding")
        moved = MigratedMeanwhileError(f"{name} was migrated as its copy began")
        try:
            then = await self._describe(self.connection, name, oid)
            await check_readable(self.connection, then)
            await self.connection.execute(sql.SQL("{} LIMIT 0").format(_select(then)))
            now = await self._describe(self._context.admin, name, oid)
        except (NotFoundError, errors.UndefinedTable, errors.UndefinedColumn, errors.InvalidSchemaName):
            raise moved from None
        if then.root.name != now.root.name or Definition.of(then, {}) != Definition.of(now, {}):
            raise moved
        yield then
        # This releases the locks, which would hold up migrations, and behind them the application.
        await self.connection.execute("ROLLBACK TO holding")

    async def _describe(self, connection: Connection, name: TableName, oid: int | None) -> UpstreamTable:
        interest = Interest(self._context.publications.names, [name], [oid or 0], has_all_members=False)
        answer = await ask(connection, interest)
        look = await self._engine.runtime.compute(answer.parse, len(answer.catalog) // 8)
        return self._context.selection.resolve(look.catalog, name, oid)

    @asynccontextmanager
    async def rows(self, table: UpstreamTable, fields: Sequence[Field]) -> AsyncIterator[AsyncIterator[pa.RecordBatch]]:
        """The rows of a table that is being held, as `fields`, which has one for each of its columns.

        One task receives the next chunk, while the caller works on the last.
        """
        # With every value in quotes, no text can be taken for a null or a byte order mark.
        command = sql.SQL("COPY ({}) TO STDOUT (FORMAT csv, FORCE_QUOTE *)").format(_select(table))
        stream = CopyStream(self.connection)
        with await self._engine.budget.requests.reserve(_CHUNKS_IN_MEMORY * self._chunk_bytes):
            sender, chunks = anyio.create_memory_object_stream[bytes](_CHUNKS_QUEUED)
            batches = self._parse(stream, chunks, fields)
            async with sender, chunks, task_group() as tasks, aclosing(batches):
                tasks.start_soon(self._receive, stream, command, sender)
                yield batches

    async def _parse(
        self, stream: CopyStream, chunks: ObjectReceiveStream[bytes], fields: Sequence[Field]
    ) -> AsyncGenerator[pa.RecordBatch, None]:
        count = 0
        async for chunk in chunks:
            batch = await self._engine.runtime.compute(partial(read_csv, chunk, fields), len(chunk), bulk=True)
            count += batch.num_rows
            yield batch
        if count != stream.row_count:
            raise CorruptionError(f"PostgreSQL's copy had {count} rows, and the server counts {stream.row_count}")

    async def _receive(self, stream: CopyStream, command: sql.Composed, chunks: ObjectSendStream[bytes]) -> None:
        """After an error the chunks are left open, so that nobody takes a part of the table for all of it."""
        await stream.start(command)
        while stream.is_open:
            chunk = io.BytesIO()
            while not await self._engine.runtime.compute(partial(self._fill, chunk, stream), bulk=True):
                await anyio.sleep(_GATHER_S)
                await stream.wait_readable()
            if chunk.tell():
                await chunks.send(chunk.getvalue())
        await stream.finish()
        await chunks.aclose()

    def _fill(self, chunk: io.BytesIO, stream: CopyStream) -> bool:
        """Add the rows that have arrived to a chunk. Returns whether the chunk is full, or is the last."""
        while stream.is_open and chunk.tell() < self._chunk_bytes:
            if not stream.receive(chunk.writelines):
                return not stream.is_open
        return True


def _select(table: UpstreamTable) -> sql.Composed:
    names = sql.SQL(", ").join(sql.Identifier(column.name) for column in table.columns)
    if len(table.parts) == 1:
        return sql.SQL("SELECT {} FROM ONLY {}").format(names, sql.Identifier(*table.root.name))
    # No lock that a reader takes keeps a partition from being attached.
    oids = [part.oid for part in table.parts]
    return sql.SQL("SELECT {} FROM {} WHERE tableoid = ANY({}::oid[])").format(
        names, sql.Identifier(*table.root.name), oids
    )


async def check_readable(connection: Connection, table: UpstreamTable) -> None:
    """Raise an error that gives the fix, unless the user may read the mirrored columns of every row."""
    name = table.root.name
    user = connection.info.user
    quoted, schema, role = (sql.Identifier(*parts).as_string() for parts in (name, [name.schema], [user]))
    numbers = [column.number for column in table.columns] + [_TABLEOID] * (len(table.parts) > 1)
    for rights in await query(connection, _RIGHTS, [numbers, table.root.oid]):
        if rights.is_readable is False:
            raise InvalidInputError(
                f"{user} may not read {name}; run GRANT USAGE ON SCHEMA {schema} TO {role}; "
                f"GRANT SELECT ON {quoted} TO {role}"
            )
        if rights.is_filtered:
            raise InvalidInputError(f"row security hides rows of {name} from {user}; run ALTER ROLE {role} BYPASSRLS")
