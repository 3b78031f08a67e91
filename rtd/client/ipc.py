"""Arrow IPC streams over a network: written with one copy, and read one message at a time.

Arrow's own reader blocks, and takes a stream that was cut between batches for a complete one. So the messages are
framed here, and it is handed only those that have arrived whole.
"""

from collections import deque
from collections.abc import AsyncIterator
from functools import lru_cache

import pyarrow as pa

from rtd.client.flatbuffers import FlatTable
from rtd.client.transport import ArrowRows
from rtd.errors import UnavailableError

_CONTINUATION = b"\xff\xff\xff\xff"
_END_MARK = _CONTINUATION + bytes(4)
_BROKE_OFF = "the reply broke off before its last row; the daemon's log may say why"
# Fields of a message.
_HEADER_TYPE = 1
_BODY_LENGTH = 3
_RECORD_BATCH = 3  # A header type.
_OPTIONS = pa.ipc.IpcWriteOptions()  # Or Arrow looks for them in the environment each time.


def encode(rows: ArrowRows) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    _write(rows, sink)
    return sink.getvalue()


def encode_small(rows: ArrowRows) -> tuple[bytes | pa.Buffer, ...]:
    """The same stream in pieces. For a few rows, opening a writer would take longer than all the rest."""
    if isinstance(rows, pa.RecordBatch) and _is_flat(schema := rows.schema.serialize().to_pybytes()):
        return schema, rows.serialize(), _END_MARK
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


def decode_whole(stream: bytes) -> pa.Table:
    """The quick way for a small reply that has arrived in full."""
    if not stream.endswith(_END_MARK):
        raise UnavailableError(_BROKE_OFF)
    return pa.ipc.open_stream(stream).read_all()


def decode_single(stream: bytes) -> pa.Table:
    """The quickest way, for a stream that is known to have exactly one batch and no dictionary."""
    batch_at = 8 + int.from_bytes(stream[4:8], "little")
    batch = pa.ipc.read_record_batch(pa.py_buffer(stream).slice(batch_at), _schema(stream[:batch_at]))
    return pa.Table.from_batches([batch])


@lru_cache(64)
def _schema(message: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(message))


async def decode(chunks: AsyncIterator[bytes]) -> tuple[pa.Schema, AsyncIterator[pa.RecordBatch]]:
    """The schema, and the batches that follow it. A stream without its end mark raises `UnavailableError`."""
    messages = _Messages(chunks)
    await messages.receive()
    reader = pa.ipc.open_stream(pa.PythonFile(messages, "r"))

    async def batches() -> AsyncIterator[pa.RecordBatch]:
        while (kind := await messages.receive()) is not None:
            if kind == _RECORD_BATCH:
                yield reader.read_next_batch()
        # Reading to the end frees the connection for the next request.
        async for _ in chunks:
            pass

    return reader.schema, batches()


class _Messages:
    """A file for Arrow's reader, which asks for each message in the four pieces that `receive` queues."""

    closed = False

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self._unread = memoryview(b"")
        self._pieces: deque[memoryview] = deque()

    async def receive(self) -> int | None:
        """Queue the next message and return its kind, or None at the end mark."""
        prefix = await self._take(8)
        if prefix[:4] != _CONTINUATION:
            raise UnavailableError("the reply is not an Arrow stream")
        metadata_size = int.from_bytes(prefix[4:], "little")
        if not metadata_size:
            return None
        metadata = await self._take(metadata_size)
        message = FlatTable.root(metadata)
        kind = message.number(_HEADER_TYPE, "<B")
        body_size = message.number(_BODY_LENGTH, "<q")
        self._pieces += (prefix[:4], prefix[4:], metadata)
        if body_size:
            self._pieces.append(await self._take(body_size))
        return kind

    def read(self, size: int) -> memoryview:
        return self._pieces.popleft() if size else memoryview(b"")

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
