"""The initial copy: tables as of one snapshot, whose LSN says which of the slot's changes they hold already."""

from collections.abc import Sequence
from functools import partial

import anyio
from anyio.abc import ObjectSendStream
from psycopg import sql

from rtd.engine import Engine
from rtd.errors import InvalidInputError, UnavailableError
from rtd.sources.postgres.catalog import UpstreamTable, describe, fields_of
from rtd.sources.postgres.connection import Connection, CopyStream, query
from rtd.sources.postgres.pgoutput import ChangeId
from rtd.sources.postgres.slot import parse_lsn
from rtd.sources.postgres.table import MirroredTable, MirrorPosition
from rtd.sources.postgres.values import read_csv
from rtd.sources.source import SourceState, SourceStatus
from rtd.tasks import task_group
from rtd.units import MIB

# One byte of CSV, the comma after a null, can become a decimal's sixteen.
_GROWTH_MAX = 32
_CHUNK_BYTES_MAX = 4 * MIB
# One chunk is being received, while another is text, values and a log record.
_CHUNKS_IN_MEMORY = 6


class Copier:
    """Copies tables in one transaction of a replication connection, which nothing else may use."""

    def __init__(self, engine: Engine, status: SourceStatus, connection: Connection, slot: str) -> None:
        self._engine = engine
        self._status = status
        self._connection = connection
        self._slot = slot
        self._chunk_bytes = min(engine.budget.request_bytes_max // _GROWTH_MAX, _CHUNK_BYTES_MAX)

    async def copy(self, tables: Sequence[MirroredTable], *, creates_slot: bool) -> None:
        """Only a new slot gives a snapshot with an LSN. If the mirror's slot is there already, a temporary one does."""
        self._status.state = SourceState.COPYING
        self._status.progress = "waiting for PostgreSQL's open transactions to end"
        name = self._slot if creates_slot else f"rtd_copy_{self._connection.info.backend_pid}"
        lifetime = sql.SQL("" if creates_slot else "TEMPORARY")
        create = sql.SQL("CREATE_REPLICATION_SLOT {} {} LOGICAL pgoutput USE_SNAPSHOT")
        await self._connection.execute("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ")
        (slot,) = await query(self._connection, create.format(sql.Identifier(name), lifetime))
        for number, table in enumerate(tables, 1):
            label = f"{table.upstream.name} (table {number} of {len(tables)})"
            with await self._engine.budget.requests.reserve(_CHUNKS_IN_MEMORY * self._chunk_bytes):
                await self._copy_table(table, parse_lsn(slot.consistent_point), label)
        self._status.progress = None

    async def _copy_table(self, table: MirroredTable, lsn: int, label: str) -> None:
        upstream = await describe(self._connection, table.upstream.name)
        if upstream.oid != table.upstream.oid:
            raise UnavailableError(f"{upstream.name} was replaced as its copy began")
        await table.define(await fields_of(self._connection, upstream.columns))
        await table.write(None, MirrorPosition(self._slot, upstream.oid, upstream.files, upstream.edits))
        if await table.table.count():  # An interrupted copy's snapshot is gone, and so its rows must go too.
            await table.truncate(table.position)
        await self._copy_rows(table, upstream, label)
        if (await describe(self._connection, upstream.name)).is_rewritten:
            raise UnavailableError(f"{upstream.name} was rewritten as its copy began")
        await table.write(None, table.position.at(ChangeId(lsn, 0)))

    async def _copy_rows(self, table: MirroredTable, upstream: UpstreamTable, label: str) -> None:
        """One task receives the next chunk, while this one parses and writes the last."""
        fields = [table.table.schema.field(column.name) for column in upstream.columns]
        names = sql.SQL(", ").join(sql.Identifier(field.name) for field in fields)
        # With every value in quotes, no text can be taken for a null or a byte order mark.
        command = sql.SQL("COPY (SELECT {} FROM {}) TO STDOUT (FORMAT csv, FORCE_QUOTE *)").format(names, upstream.sql)
        copied = 0
        sender, chunks = anyio.create_memory_object_stream[bytes]()
        async with sender, chunks, task_group() as tasks:
            tasks.start_soon(self._receive, command, sender)
            async for chunk in chunks:
                try:
                    rows = await self._engine.runtime.compute(partial(read_csv, chunk, fields), bulk=True)
                    await table.write(rows, table.position)
                except InvalidInputError as error:
                    raise table.broken(str(error)) from None
                copied += rows.num_rows
                self._status.rows += rows.num_rows
                estimate = f" of about {upstream.rows:,}" if upstream.rows > copied else ""
                self._status.progress = f"{label}: {copied:,}{estimate} rows"

    async def _receive(self, command: sql.Composed, chunks: ObjectSendStream[bytes]) -> None:
        stream = CopyStream(self._connection)
        async with chunks:
            await stream.start(command)
            while stream.is_open:
                # Growing one bytearray instead would cost the whole copy a third more CPU time.
                pieces: list[bytes] = []
                while not await self._engine.runtime.compute(partial(self._fill, pieces, stream), bulk=True):
                    await stream.wait_readable()
                if pieces:
                    chunk = b"".join(pieces)
                    pieces.clear()
                    await chunks.send(chunk)
            await stream.finish()

    def _fill(self, pieces: list[bytes], stream: CopyStream) -> bool:
        """Add the rows that have arrived to a chunk's pieces. Returns whether the chunk is full, or is the last."""
        size = sum(map(len, pieces))
        while stream.is_open and size < self._chunk_bytes:
            piece = b"".join(stream.receive())
            if not piece:
                return not stream.is_open
            pieces.append(piece)
            size += len(piece)
        return True
