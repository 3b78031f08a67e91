"""Arrow streams from strangers.

Arrow takes a stream that ends between batches for a whole one, and inflates compressed buffers to whatever size they
claim. So the header of each message is checked here before Arrow sees the stream.

A message is the four bytes of `CONTINUATION`, the size of its header in four more, the header, and then a body.
"""

import struct
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa

from rtd.codecs.decoding.sizes import Allowance, check_shape, is_flat, spend_and_validate
from rtd.codecs.flatbuffers import FlatTable
from rtd.errors import InvalidInputError, TooLargeError

ARROW_ERRORS = (pa.ArrowException, OSError, UnicodeError)
CONTINUATION = b"\xff\xff\xff\xff"
END_OF_STREAM = CONTINUATION + bytes(4)
PREFIX_BYTES = 8
CUT_SHORT = "the Arrow stream is cut short: it lacks the end-of-stream marker that closing a writer adds"

_PLAIN_HEADER_BYTES_MAX = 1 << 15
_BATCHES_MAX = 1 << 16
_ARRAY_OVERHEAD_BYTES = 128
# Version 4 of the format could declare compression in a message's custom metadata.
_OLD_COMPRESSION = b"ARROW:experimental_compression"
# Two kinds of message, and the positions of fields, as Arrow's Message.fbs declares them.
_DICTIONARY_BATCH = 2
_RECORD_BATCH = 3
_MESSAGE_KIND = 1
_MESSAGE_CONTENT = 2
_MESSAGE_BODY_BYTES = 3
_DICTIONARY_VALUES = 1
_BATCH_BUFFERS = 2
_BATCH_COMPRESSION = 3


class MessageHeader(NamedTuple):
    is_record_batch: bool
    body_bytes: int
    buffers: tuple[int, ...] = ()
    """The offset and the length of each buffer in the body, in turn."""
    is_compressed: bool = False


def header_end(stream: bytes, position: int = 0) -> int:
    """Where the header of the message at this position ends, and so where its body begins."""
    return position + PREFIX_BYTES + int.from_bytes(stream[position + 4 : position + PREFIX_BYTES], "little")


def parse_header(header: bytes) -> MessageHeader:
    try:
        message = FlatTable.root(header)
        kind = message.number(_MESSAGE_KIND, "<B")
        body_bytes = message.number(_MESSAGE_BODY_BYTES, "<Q")
        if kind not in (_DICTIONARY_BATCH, _RECORD_BATCH):
            return MessageHeader(False, body_bytes)
        batch = message.table(_MESSAGE_CONTENT)
        if kind == _DICTIONARY_BATCH:
            batch = batch.table(_DICTIONARY_VALUES)
        is_compressed = batch.has(_BATCH_COMPRESSION) or _OLD_COMPRESSION in header
        return MessageHeader(kind == _RECORD_BATCH, body_bytes, batch.pairs(_BATCH_BUFFERS), is_compressed)
    except (struct.error, IndexError, OverflowError):
        raise InvalidInputError("the Arrow stream is malformed: a header names parts that it does not hold") from None


def plain_batch(body: bytes, plain: Mapping[bytes, pa.Schema]) -> pa.RecordBatch | None:
    """The commonest body, which is one uncompressed batch in a `plain` schema. None for any other, or a faulty one.

    The batch points into the body, and only its structure is checked, so the time taken does not grow with its rows.
    """
    batch_at = header_end(body)
    if batch_at > _PLAIN_HEADER_BYTES_MAX or (schema := plain.get(body[:batch_at])) is None:
        return None
    rows_at = header_end(body, batch_at)
    if rows_at - batch_at > _PLAIN_HEADER_BYTES_MAX or not body.endswith(END_OF_STREAM):
        return None
    try:
        if _plain_body_bytes(body[batch_at:rows_at]) != len(body) - rows_at - len(END_OF_STREAM):
            return None
        batch = pa.ipc.read_record_batch(pa.py_buffer(body).slice(batch_at), schema)
        batch.validate()
    except (InvalidInputError, *ARROW_ERRORS):
        return None  # `decode_stream` says what is wrong.
    return batch


# Requests of a few rows differ only in the lengths of their values, so the same few headers come again and again.
@lru_cache(256)
def _plain_body_bytes(start_of_message: bytes) -> int | None:
    """The size of the message's body, if that is an uncompressed batch whose buffers fit in it."""
    header = parse_header(start_of_message[PREFIX_BYTES:])
    is_plain = start_of_message.startswith(CONTINUATION) and header.is_record_batch and not header.is_compressed
    return header.body_bytes if is_plain and sum(header.buffers[1::2]) <= header.body_bytes else None


def decode_stream(body: bytes, allowance: Allowance, plain: Mapping[bytes, pa.Schema]) -> pa.Table:
    """All the rows, validated. The `plain` schemas, which are keyed by their messages, need no check of their own."""
    plain_start = next(filter(body.startswith, plain), b"")
    messages = _check_messages(body, len(plain_start), allowance)
    try:
        reader = pa.ipc.open_stream(body)
        schema = reader.schema
        is_plain = any(map(schema.equals, plain.values()))
        if not is_plain:
            check_shape(schema)
        flat = is_plain or is_flat(schema)
        if messages > 2:
            allowance.check(messages * len(schema) * _ARRAY_OVERHEAD_BYTES)
        if flat:
            table = reader.read_all()
            table.validate(full=True)
        else:
            table = pa.Table.from_batches(_checked(reader, allowance), schema)
    except ARROW_ERRORS as error:
        raise InvalidInputError(f"the Arrow stream is malformed: {error}") from None
    return table


def _checked(reader: pa.RecordBatchReader, allowance: Allowance) -> Iterator[pa.RecordBatch]:
    for batch in reader:
        spend_and_validate(batch, allowance)
        yield batch


def _check_messages(stream: bytes, position: int, allowance: Allowance) -> int:
    """Check that the stream is whole and that its buffers fit. Returns the number of messages from the position on."""
    messages = 0
    size = 0
    while not stream.startswith(END_OF_STREAM, position):
        if position + len(CONTINUATION) <= len(stream) and not stream.startswith(CONTINUATION, position):
            hint = " but an Arrow file; send the stream format" if stream.startswith(b"ARROW1") else ""
            raise InvalidInputError(f"the body is not an Arrow stream{hint} (at byte {position})")
        messages += 1
        if messages > _BATCHES_MAX:
            raise TooLargeError(f"the Arrow stream has more than the limit of {_BATCHES_MAX} batches")
        body_at = header_end(stream, position)
        if body_at > len(stream):
            raise InvalidInputError(CUT_SHORT)
        header = parse_header(stream[position + PREFIX_BYTES : body_at])
        position = body_at + header.body_bytes
        if position > len(stream):
            raise InvalidInputError(CUT_SHORT)
        size += _decoded_bytes(header, stream, body_at)
        allowance.check(size)
    if position + len(END_OF_STREAM) != len(stream):
        raise InvalidInputError(f"bytes follow the end of the Arrow stream at byte {position + len(END_OF_STREAM)}")
    return messages


def _decoded_bytes(header: MessageHeader, stream: bytes, body_at: int) -> int:
    """What a message's buffers take in memory. They may overlap, so even uncompressed ones can outgrow the body."""
    lengths = header.buffers[1::2]
    if not header.is_compressed:
        return sum(lengths)
    size = 0
    for offset, length in zip(header.buffers[::2], lengths, strict=True):
        if length:
            # A compressed buffer begins with its size once inflated, or with -1 if it is stored as it is.
            start = body_at + offset
            size += max(length, int.from_bytes(stream[start : start + 8], "little", signed=True))
    return size
