"""The initial copy: tables as of one snapshot, whose LSN says which of the slot's changes they hold already."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import anyio
import pyarrow as pa
from anyio.abc import ObjectSendStream
from psycopg import sql
from pyarrow import csv

from rtd.engine import Engine
from rtd.errors import InvalidInputError, UnavailableError
from rtd.format.types import Field
from rtd.format.words import contiguous
from rtd.sources.postgres.catalog import describe, fields_of
from rtd.sources.postgres.connection import Connection, query
from rtd.sources.postgres.pgoutput import Place
from rtd.sources.postgres.slot import parse_lsn
from rtd.sources.postgres.target import Position, Target
from rtd.sources.postgres.values import convert
from rtd.sources.postgres.wire import Wire
from rtd.sources.source import SourceState, SourceStatus
from rtd.tasks import task_group
from rtd.units import MIB

# One byte of CSV, the comma after a null, can become a decimal's sixteen.
_GROWTH_MAX = 32
_CHUNK_BYTES_MAX = 4 * MIB
# One chunk is being received, while another is text, values and a log record.
_CHUNKS_IN_MEMORY = 6


class Copier:
    def __init__(self, engine: Engine, status: SourceStatus, connection: Connection, slot: str) -> None:
        self._engine = engine
        self._status = status
        self._connection = connection
        self._slot = slot
        self._chunk_bytes = min(engine.budget.request_bytes_max // _GROWTH_MAX, _CHUNK_BYTES_MAX)

    async def copy(self, targets: Sequence[Target], *, creates_slot: bool) -> None:
        """Only a new slot gives a snapshot with an LSN. If ours is there already, a temporary one does that."""
        status = self._status
        connection = self._connection
        status.state = SourceState.COPYING
        status.progress = "waiting for PostgreSQL's open transactions to end"
        name = self._slot if creates_slot else f"rtd_copy_{connection.info.backend_pid}"
        create = sql.SQL("CREATE_REPLICATION_SLOT {} {} LOGICAL pgoutput USE_SNAPSHOT")
        await connection.execute("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ")
        (slot,) = await query(
            connection, create.format(sql.Identifier(name), sql.SQL("TEMPORARY" * (not creates_slot)))
        )
        for number, target in enumerate(targets, 1):
            label = f"{target.upstream.name} (table {number} of {len(targets)})"
            with await self._engine.budget.requests.reserve(_CHUNKS_IN_MEMORY * self._chunk_bytes):
                await self._copy_table(target, parse_lsn(slot.consistent_point), label)
        status.progress = None

    async def _copy_table(self, target: Target, lsn: int, label: str) -> None:
        upstream = await describe(self._connection, target.upstream.name)
        if upstream.oid != target.upstream.oid:
            raise UnavailableError(f"{upstream.name} was replaced as its copy began")
        await target.define(await fields_of(self._connection, upstream.columns))
        position = Position(self._slot, upstream.oid, upstream.files, upstream.edits)
        await target.write(None, position)
        if await target.table.count():  # An interrupted copy's snapshot is gone, and so its rows must go too.
            await target.truncate(position)

        fields = [target.table.schema.field(column.name) for column in upstream.columns]
        # With every value in quotes, no text can be taken for a null or a byte order mark.
        command = sql.SQL("COPY (SELECT {} FROM {}) TO STDOUT (FORMAT csv, FORCE_QUOTE *)")
        wire = Wire(self._connection)
        copied = 0
        await wire.start(command.format(sql.SQL(", ").join(sql.Identifier(f.name) for f in fields), upstream.sql))
        sender, chunks = anyio.create_memory_object_stream[bytes]()
        with sender, chunks:
            async with task_group() as tasks:
                tasks.start_soon(self._receive, wire, sender)
                async for chunk in chunks:
                    try:
                        rows = await self._engine.runtime.compute(partial(_read_csv, chunk, fields), bulk=True)
                        await target.write(rows, position)
                    except InvalidInputError as error:
                        raise target.broken(str(error)) from None
                    copied += rows.num_rows
                    self._status.rows += rows.num_rows
                    estimate = f" of about {upstream.rows:,}" if upstream.rows > copied else ""
                    self._status.progress = f"{label}: {copied:,}{estimate} rows"
        if (await describe(self._connection, upstream.name)).is_rewritten:
            raise UnavailableError(f"{upstream.name} was rewritten as its copy began")
        await target.write(None, replace(position, next=Place(lsn, 0)))

    async def _receive(self, wire: Wire, chunks: ObjectSendStream[bytes]) -> None:
        pieces: list[bytes] = []

        def fill() -> bool:
            """Whether a chunk is ready."""
            size = sum(map(len, pieces))
            while wire.is_open and size < self._chunk_bytes:
                if not (piece := b"".join(wire.receive())):
                    return not wire.is_open
                pieces.append(piece)
                size += len(piece)
            return True

        async with chunks:
            while wire.is_open:
                if not await self._engine.runtime.compute(fill, bulk=True):
                    await wire.readable()
                elif pieces:
                    chunk = b"".join(pieces)
                    pieces[:] = []
                    await chunks.send(chunk)
            await wire.finish()


def _read_csv(chunk: bytes, fields: Sequence[Field]) -> pa.RecordBatch:
    names = [field.name for field in fields]
    texts = csv.read_csv(
        pa.BufferReader(chunk),
        read_options=csv.ReadOptions(column_names=names, block_size=len(chunk) + 1, use_threads=False),
        parse_options=csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
        convert_options=csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    return pa.record_batch([convert(contiguous(texts[field.name]), field) for field in fields], names=names)
