"""Arrow streams from strangers.

Arrow takes a stream that ends between batches for a whole one, and inflates compressed buffers to whatever size they
claim. So the messages' headers (FlatBuffers, laid out in Arrow's Message.fbs) are looked over first.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from struct import Struct, unpack_from
from struct import error as StructError

import pyarrow as pa

from rtd.codecs.decoding.sizes import Allowance, is_flat, spend_and_validate
from rtd.errors import InvalidInputError, TooLargeError

ARROW_ERRORS = (pa.ArrowException, OSError, UnicodeError)
END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
CUT_SHORT = "the Arrow stream is cut short: it lacks the end-of-stream marker that closing a writer adds"

# Version 4 could declare compression in a message's custom metadata.
_OLD_COMPRESSION = b"ARROW:experimental_compression"
_USUAL_HEADER_BYTES_MAX = 1 << 15
_BATCHES_MAX = 1 << 16
_ARRAY_OVERHEAD_BYTES = 128
_DICTIONARY_BATCH = 2
_RECORD_BATCH = 3
_slots, _int, _offset, _long = (Struct(form).unpack_from for form in ("<6H", "<i", "<I", "<q"))


def usual_batch(body: bytes, usual: Mapping[bytes, pa.Schema]) -> pa.RecordBatch | None:
    """The commonest body, which is one uncompressed batch in a `usual` schema. None for any other, or a faulty one.

    The batch points into the body, and only its structure is checked, so the time taken does not grow with its rows.
    """
    start = 8 + int.from_bytes(body[4:8], "little")
    if start > _USUAL_HEADER_BYTES_MAX or (schema := usual.get(body[:start])) is None:
        return None
    try:
        rows_at = start + 8 + _offset(body, start + 4)[0]
        if rows_at - start > _USUAL_HEADER_BYTES_MAX or not body.endswith(END_OF_STREAM):
            return None
        if _plain_batch_bytes(body[start:rows_at]) != len(body) - rows_at - len(END_OF_STREAM):
            return None
        batch = pa.ipc.read_record_batch(pa.py_buffer(body).slice(start), schema)
        batch.validate()
    except (StructError, IndexError, OverflowError, InvalidInputError, *ARROW_ERRORS):
        return None  # `decode_stream` says what is wrong.
    return batch


# Requests of a few rows differ only in the lengths of their values, so the same few headers come again and again.
@lru_cache(256)
def _plain_batch_bytes(header: bytes) -> int | None:
    """The length of the data that follows this message header, if it is an uncompressed batch that fits in it."""
    _, kind_at, batch_at, length_at = _fields(header, 8)
    if not (header.startswith(END_OF_STREAM[:4]) and kind_at and length_at and header[kind_at] == _RECORD_BATCH):
        return None
    _, _, buffers_at, compression_at = _fields(header, batch_at)
    if compression_at or _OLD_COMPRESSION in header:
        return None
    length: int = _long(header, length_at)[0]
    return length if _buffer_bytes(header, buffers_at, 0, len(header), False) <= length else None


def decode_stream(body: bytes, allowance: Allowance, usual: Mapping[bytes, pa.Schema]) -> pa.Table:
    """The `usual` schemas, given by their messages, need no second look."""
    head = next(filter(body.startswith, usual), b"")
    try:
        messages = _prescan(body, len(head), allowance)
    except (StructError, IndexError, OverflowError):
        raise InvalidInputError(CUT_SHORT) from None
    try:
        reader = pa.ipc.open_stream(body)
        schema = reader.schema
        flat = any(map(schema.equals, usual.values())) or is_flat(schema)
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


def _prescan(body: bytes, position: int, allowance: Allowance) -> int:
    """Check that the stream is whole and its buffers fit, and count its messages from a position on."""
    messages = size = 0
    while not body.startswith(END_OF_STREAM, position):
        if not body.startswith(END_OF_STREAM[:4], position):
            if position + 4 > len(body):
                raise InvalidInputError(CUT_SHORT)
            hint = " but an Arrow file; send the stream format" if body.startswith(b"ARROW1") else ""
            raise InvalidInputError(f"the body is not an Arrow stream{hint} (at byte {position})")
        if (messages := messages + 1) > _BATCHES_MAX:
            raise TooLargeError(f"the Arrow stream has more than the limit of {_BATCHES_MAX} batches")
        start = position + 8 + _offset(body, position + 4)[0]
        _, kind_at, header_at, length_at = _fields(body, position + 8)
        length = _long(body, length_at)[0] if length_at else 0
        if length < 0 or start + length > len(body):
            raise InvalidInputError(CUT_SHORT)
        if kind_at and body[kind_at] in (_DICTIONARY_BATCH, _RECORD_BATCH):
            batch_at = _fields(body, header_at)[1] if body[kind_at] == _DICTIONARY_BATCH else header_at
            _, _, buffers_at, compression_at = _fields(body, batch_at)
            is_compressed = bool(compression_at) or _OLD_COMPRESSION in body[position:start]
            size += _buffer_bytes(body, buffers_at, start, start - position, is_compressed)
            allowance.check(size)
        position = start + length
    if position + len(END_OF_STREAM) != len(body):
        raise InvalidInputError(f"bytes follow the end of the Arrow stream at byte {position + len(END_OF_STREAM)}")
    return messages


def _buffer_bytes(body: bytes, buffers_at: int, start: int, header_bytes: int, is_compressed: bool) -> int:
    """Buffers may overlap, so even uncompressed ones can add up to more than the body."""
    if not buffers_at:
        return 0
    first = buffers_at + _offset(body, buffers_at)[0] + 4
    count = _offset(body, first - 4)[0]
    if 16 * count > header_bytes:
        raise InvalidInputError("the Arrow stream is malformed: a batch lists more buffers than it has room for")
    spans = unpack_from(f"<{2 * count}Q", body, first)
    if not is_compressed:
        return int(sum(spans[1::2]))
    pairs = zip(spans[::2], spans[1::2], strict=True)
    return sum(max(length, _long(body, start + offset)[0]) for offset, length in pairs if length)


def _fields(body: bytes, pointer: int) -> list[int]:
    """Where the first four fields of the table at a pointer are; 0 for an absent one."""
    table = pointer + _offset(body, pointer)[0]
    size, _, *offsets = _slots(body, table - _int(body, table)[0])
    return [table + offset if offset and 2 * slot + 4 < size else 0 for slot, offset in enumerate(offsets)]
