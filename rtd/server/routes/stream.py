"""A table's stream: small writes and lookups over a WebSocket, at a fraction of the cost of an HTTP request each.

Requests on one stream are answered one at a time. That bounds what a connection can hold to one request and one reply,
as on a kept HTTP connection, and a client that wants more at once joins its calls or opens more streams.
"""

import asyncio
import itertools
import time
from contextlib import aclosing

import pyarrow as pa

from rtd.access import Scope
from rtd.codecs import messages
from rtd.codecs.casting.tables import target_of
from rtd.codecs.decoding.ipc import END_OF_STREAM
from rtd.codecs.media import ARROW
from rtd.codecs.messages import PROTOCOL, REPLY_ROWS_BYTES_MAX, Failure, StreamReply
from rtd.engine import Table
from rtd.errors import InvalidInputError, TooLargeError
from rtd.rows.batches import concat, size_of
from rtd.server.bodies import Body
from rtd.server.listener import STOP_GRACE_S
from rtd.server.replies import BROKEN, HangUp, shortened
from rtd.server.request import Request
from rtd.server.routing import Needs, RouteList
from rtd.sources.debezium.writing import wait_for_debezium_retry
from rtd.units import format_size

route = RouteList()

_REQUESTS_IN_A_TURN_MAX = 16
"""Requests that a client has sent ahead may never wait. After this many of them, other tasks get their turn."""


@route("GET", "/v1/tables/{table}/stream", Needs.READ_TABLE, is_websocket=True)
async def stream(request: Request) -> None:
    """Open a WebSocket for small writes and lookups, with the subprotocol rtd.v1. Its writes take the write scope."""
    offered = [name.strip() for name in request.headers.get("sec-websocket-protocol", "").split(",")]
    if PROTOCOL not in offered:
        raise InvalidInputError(f"this daemon speaks the subprotocol {PROTOCOL}; name it in Sec-WebSocket-Protocol")
    await request.receive()
    request.has_begun_reply = True
    await request.send({"type": "websocket.accept", "subprotocol": PROTOCOL})
    timeout_s = request.service.config.client_timeout
    reply = None
    # A stop ends an idle stream at once, and lets a request that is under way have its reply.
    with request.service.until_stop(), request.service.until_stop(STOP_GRACE_S) as request_under_way:
        for number in itertools.count(1):
            try:
                async with asyncio.timeout(timeout_s):
                    if reply is not None:
                        await request.send({"type": "websocket.send", "bytes": reply})
                        reply = None
                    request_under_way.shield = False
                    if number % _REQUESTS_IN_A_TURN_MAX == 0:
                        await asyncio.sleep(0)
                    event = await request.receive()
            except TimeoutError:
                if reply is not None:
                    request.report_slow_client()
                raise HangUp from None
            except OSError:  # This is how ASGI says that the client has left.
                raise HangUp from None
            if event["type"] == "websocket.disconnect":
                return
            request_under_way.shield = True
            reply = await _answer(request, event.get("bytes"))


async def _answer(request: Request, message: bytes | None) -> bytes:
    """Answer one message. It is checked and counted as a request to the route that it stands for."""
    service = request.service
    began = time.perf_counter()
    name = "unknown"
    status = BROKEN
    try:
        asked, rows = _parse(message)
        name = "lookup" if asked.op in ("lookup", "get") else "write"
        request.require(Scope.READ if name == "lookup" else Scope.WRITE)
        table = await request.table()
        if name == "write":
            request.check_not_mirrored(table)
        if asked.op == "get":
            reply = await _get(table, asked.key)
        else:
            async with Body(request, received=rows) as body:
                batch = await body.rows(table.schema, ARROW)
                if asked.op == "lookup":
                    reply = _as_arrow(await _lookup(table, batch))
                else:
                    await wait_for_debezium_retry(service.engine, table)
                    reply = await _write(table, asked, batch)
        status = 200
        return reply
    except Exception as failure:
        error = service.explain(failure, f"{name} on {request.path}")
        status = error.status
        return messages.pack(StreamReply(status, error=Failure(error.code, shortened(request.message_of(error)))))
    finally:
        # The counting is put off, so that the reply goes out first.
        seconds = time.perf_counter() - began
        asyncio.get_running_loop().call_soon(
            service.metrics.observe, name, status, seconds, f"{name} on {request.path}"
        )


def _parse(message: bytes | None) -> tuple[messages.StreamRequest, bytes]:
    if message is None:
        raise InvalidInputError("a request is a binary message, and this one is text")
    try:
        return messages.unpack(message, messages.StreamRequest)
    except ValueError as error:
        raise InvalidInputError(f"the first line of the message is not a request: {error}") from None


async def _write(table: Table, asked: messages.StreamRequest, rows: pa.Table | pa.RecordBatch) -> bytes:
    result = await table.write(rows, delete=asked.op == "delete", producer=asked.producer, sequence=asked.sequence)
    return messages.pack(StreamReply(200, result.rows, result.offset, result.duplicate))


async def _get(table: Table, key: dict[str, int | str] | None) -> bytes:
    schema = table.schema
    found = await table.row_at_once(key or {})
    if found is None:
        keys = target_of(schema).key_shortcut.batch([key])
        if keys is None:
            raise InvalidInputError("a get takes a key with exactly the primary key's columns, in their own types")
        found = await _lookup(table, keys)
    # After an alteration the row may have other columns than `schema` says, and Arrow describes itself.
    reply = messages.reply_with_row(found, schema.fields) if table.schema is schema else None
    if reply is not None:
        return messages.pack(reply)
    # As a slice, a row with an empty list would take along the offsets of its whole row group.
    row = pa.concat_batches([found])
    _check_reply_size(size_of(row))
    return _as_arrow(row)


async def _lookup(table: Table, keys: pa.Table | pa.RecordBatch) -> pa.RecordBatch:
    found = []
    size = 0
    async with aclosing(table.find(keys)) as batches:
        async for batch in batches:
            found.append(batch)
            size += size_of(batch)
            _check_reply_size(size)
    return concat(found)


def _check_reply_size(size: int) -> None:
    if size > REPLY_ROWS_BYTES_MAX:
        raise TooLargeError(f"the rows pass {format_size(REPLY_ROWS_BYTES_MAX)}; look them up with POST .../lookup")


def _as_arrow(rows: pa.RecordBatch) -> bytes:
    return messages.pack(StreamReply(200), rows.schema.serialize(), rows.serialize(), END_OF_STREAM)
