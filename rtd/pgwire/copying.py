"""The messages of COPY, in both directions."""

from collections.abc import AsyncIterator
from functools import partial

import pyarrow as pa

from rtd.budget import Reservation
from rtd.errors import OverloadedError
from rtd.pgwire import dialect, messages
from rtd.pgwire.commands import CopyFrom
from rtd.pgwire.connection import Connection
from rtd.pgwire.context import Context
from rtd.pgwire.errors import CANCELED, PROTOCOL_VIOLATION, FatalError
from rtd.pgwire.portals import Portal
from rtd.pgwire.transaction import Effect, Transaction
from rtd.pgwire.values import CopyDecoder, CopyEncoder, CopyOptions
from rtd.sql.statement import StatementError
from rtd.units import MIB

_CHUNK_BYTES = MIB


async def copy_out(connection: Connection, source: Portal, options: CopyOptions, context: Context) -> int:
    """Send all of the rows, and return their number."""
    columns = source.plan.columns or ()
    encoder = CopyEncoder(columns, options, context.time_zone)
    connection.send(messages.copy_response(len(columns), options.is_binary, inward=False))
    connection.send(encoder.start())
    count = 0
    async for batch in source.batches():
        connection.send(await context.sql.engine.runtime.compute(partial(encoder.encode, batch), batch.nbytes))
        count += batch.num_rows
        await connection.flush_if_full()
    connection.send(encoder.finish())
    connection.send(messages.COPY_DONE)
    return count


async def copy_in(
    connection: Connection, command: CopyFrom, transaction: Transaction, context: Context, idle_s: float
) -> int:
    """Write all of the rows that the client sends, or none, and return their number.

    After an error the client may go on sending, and the session drops what it sends.
    """
    engine = context.sql.engine
    caller = dialect.caller_of(context)
    options = CopyOptions.of(command.options)
    schema = await context.sql.copy_schema(command.table, command.columns, caller)
    decoder = CopyDecoder(schema, options, context.time_zone, connection.message_bytes_max)
    connection.send(messages.copy_response(len(schema), options.is_binary, inward=True))
    await connection.flush()

    share = engine.budget.requests
    undecoded = Reservation(share)

    async def batches() -> AsyncIterator[pa.RecordBatch]:
        has_more = True
        while has_more:
            chunk, has_more = await _receive_chunk(connection, idle_s)
            # The decoder holds all that has come since its last batch, which is much only if a row is long.
            if undecoded.size and share.used + len(chunk) > share.limit:
                raise OverloadedError(f"the memory for {share.name} is in use; try again shortly")
            undecoded.resize(undecoded.size + len(chunk))
            if (batch := await engine.runtime.compute(partial(decoder.feed, chunk), len(chunk))) is not None:
                undecoded.resize(0)
                yield batch
        if (batch := await engine.runtime.compute(decoder.finish)) is not None:
            yield batch
        transaction.effect = Effect.UNKNOWN  # Nothing can have been kept before the last row was in.

    with undecoded, transaction.writing():
        count = await context.sql.copy_in(command.table, batches(), caller)
    transaction.effect = Effect.KEPT if count else Effect.NONE
    return count


async def _receive_chunk(connection: Connection, idle_s: float) -> tuple[bytes, bool]:
    """The joined payloads of the next messages, and whether more follow. Many clients send a message for each row."""
    chunk = bytearray()
    while len(chunk) < _CHUNK_BYTES:
        if not connection.has_input and not await connection.wait_for_input(idle_s):
            raise FatalError(f"the client sent nothing for {idle_s:g} s during COPY", "57P05")
        kind, body, refusal = await connection.receive()
        if refusal:
            raise refusal
        match kind:
            case "d":
                chunk += body
            case "c":
                return bytes(chunk), False
            case "f":
                raise StatementError(f"COPY from stdin failed: {messages.read_text(body)}", CANCELED)
            case "H" | "S":
                pass  # A client sends these after any Execute, before it knows that the statement is a COPY.
            case _:
                raise FatalError(f"unexpected message type {ord(kind)} during COPY from stdin", PROTOCOL_VIOLATION)
    return bytes(chunk), True
