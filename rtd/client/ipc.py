"""Arrow IPC streams over a network: written with one copy, and read one message at a time.

Arrow's own reader blocks, and takes a stream that was cut between batches for a complete one. So the messages are
framed here, and it is handed only those that have arrived whole.

The structure of each batch is checked. Its values are trusted, since the daemon has checked them and a second look at
each would slow every scan.
"""

from collections import deque
from collections.abc import AsyncIterator
from functools import lru_cache

import pyarrow as pa

from rtd.client.transport import ArrowRows
from rtd.codecs.decoding.ipc import (
    ARROW_ERRORS,
    CONTINUATION,
    END_OF_STREAM,
    PREFIX_BYTES,
    MessageHeader,
    header_end,
    parse_header,
)
from rtd.errors import InvalidInputError, UnavailableError

_BROKE_OFF = "the reply broke off before its last row; the daemon's log may say why"
_NOT_ARROW = "the reply is not a sound Arrow stream"
_DECODING_ERRORS = (InvalidInputError, OverflowError, EOFError, *ARROW_ERRORS)
# Without options, Arrow would look for them in the environment at each call.
_OPTIONS = pa.ipc.IpcWriteOptions()


def encode(rows: ArrowRows) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    _write(rows, sink)
    return sink.getvalue()


def encode_small(rows: ArrowRows) -> tuple[bytes | pa.Buffer, ...]:
    """The same stream in pieces. For a few rows, opening a writer would take longer than all the rest."""
    if isinstance(rows, pa.RecordBatch) and _is_flat(schema := rows.schema.serialize().to_pybytes()):
        return schema, rows.serialize(), END_OF_STREAM
    return (encode(rows),)


@lru_cache(64)
def _is_flat(schema: bytes) -> bool:
    """Whether no column can have a dictionary, which takes messages of its own."""
    return not any(
        pa.types.is_nested(kind) or isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType | pa.BaseExtensionType)
        for kind in _schema(schema).types
    )


def encoded_size(rows: ArrowRows) -> int:
    sink = pa.MockOutputStream()
    _write(rows, sink)
    return int(sink.size())


def _write(rows: ArrowRows, sink: pa.NativeFile) -> None:
    with pa.ipc.new_stream(sink, rows.schema, options=_OPTIONS) as writer:
        writer.write(rows)


def decode_single(stream: bytes) -> pa.Table:
    """The quick way, for a whole stream that is known to have exactly one batch and no dictionary."""
    batch_at = header_end(stream)
    try:
        batch = pa.ipc.read_record_batch(pa.py_buffer(stream).slice(batch_at), _schema(stream[:batch_at]))
        batch.validate()
        return pa.Table.from_batches([batch])
    except (IndexError, *_DECODING_ERRORS) as error:
        raise UnavailableError(f"{_NOT_ARROW}: {error}") from None


@lru_cache(64)
def _schema(message: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(message))


async def decode(chunks: AsyncIterator[bytes]) -> tuple[pa.Schema, AsyncIterator[pa.RecordBatch]]:
    """The schema, and the batches that follow it. A stream without its end mark raises `UnavailableError`."""
    messages = _Messages(chunks)
    try:
        await messages.receive()
        reader = pa.ipc.open_stream(pa.PythonFile(messages, "r"))
    except _DECODING_ERRORS as error:
        raise UnavailableError(f"{_NOT_ARROW}: {error}") from None

    async def batches() -> AsyncIterator[pa.RecordBatch]:
        try:
            while (header := await messages.receive()) is not None:
                if header.is_record_batch:
                    batch = reader.read_next_batch()
                    batch.validate()
                    yield batch
        except _DECODING_ERRORS as error:
            raise UnavailableError(f"{_NOT_ARROW}: {error}") from None
        # Reading to the end frees the connection for the next request.
        async for _ in chunks:
            pass

    return reader.schema, batches()


class _Messages:
    """A file for Arrow's reader, which asks for each message in the pieces that `receive` queues."""

    closed = False

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self._unread = memoryview(b"")
        self._pieces: deque[bytes | memoryview] = deque()

    async def receive(self) -> MessageHeader | None:
        """Queue the next message and return its header, or None at the end mark."""
        prefix = bytes(await self._take(PREFIX_BYTES))
        if prefix == END_OF_STREAM:
            return None
        if not prefix.startswith(CONTINUATION):
            raise UnavailableError(_NOT_ARROW)
        encoded_header = await self._take(header_end(prefix) - PREFIX_BYTES)
        header = parse_header(bytes(encoded_header))
        self._pieces += (CONTINUATION, prefix[len(CONTINUATION) :], encoded_header)
        if header.body_bytes:
            self._pieces.append(await self._take(header.body_bytes))
        return header

    def read(self, size: int) -> bytes | memoryview:
        return self._pieces.popleft() if size and self._pieces else b""

    async def _take(self, size: int) -> memoryview:
        """The next bytes, copied once, into memory that Arrow has aligned."""
        target = memoryview(pa.allocate_buffer(size)).cast("B")
        filled = 0
        while filled < size:
            if not self._unread:
                chunk = await anext(self._chunks, None)
                if chunk is None:
                    raise UnavailableError(_BROKE_OFF)
                self._unread = memoryview(chunk)
            count = min(size - filled, len(self._unread))
            target[filled : filled + count] = self._unread[:count]
            self._unread = self._unread[count:]
            filled += count
        return target
