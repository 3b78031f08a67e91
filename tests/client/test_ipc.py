from contextlib import suppress

import pyarrow as pa
import pytest
from hypothesis import given, settings

import rtd
from rtd.client import ipc
from tests.codecs.damage import damaged

BATCHES = [
    pa.record_batch({"n": pa.array(numbers, pa.int64()), "s": pa.array(texts, pa.string()).dictionary_encode()})
    for numbers, texts in [([1, None], ["a", "b"]), ([], []), ([3], ["c"])]
]
STREAM = ipc.encode(pa.Table.from_batches(BATCHES)).to_pybytes()


async def pieces(data, size, taken=None):
    for start in range(0, len(data), size):
        if taken is not None:
            taken.append(start)
        yield data[start : start + size]


async def decode(chunks):
    schema, batches = await ipc.decode(chunks)
    return pa.Table.from_batches([batch async for batch in batches], schema)


@pytest.mark.parametrize("size", [1, 7, 100, len(STREAM)])
async def test_any_chunking_gives_the_same_rows(size):
    assert (await decode(pieces(STREAM, size))).to_pylist() == pa.Table.from_batches(BATCHES).to_pylist()


async def test_a_stream_cut_at_any_byte_raises():
    for cut in range(len(STREAM)):
        with pytest.raises(rtd.UnavailableError, match="broke off"):
            await decode(pieces(STREAM[:cut], 64))


async def test_a_batch_is_given_before_the_next_is_read():
    taken = []
    _, batches = await ipc.decode(pieces(STREAM, 1, taken))
    assert await anext(batches) == BATCHES[0]
    assert len(taken) == ipc.encoded_size(BATCHES[0]) - 8


async def test_batches_without_a_body_are_read():
    sink = pa.BufferOutputStream()
    empty = pa.record_batch({"n": pa.nulls(3)})
    with pa.ipc.new_stream(sink, empty.schema) as writer:
        writer.write(empty)
        writer.write(empty)
    assert (await decode(pieces(sink.getvalue().to_pybytes(), 5))).num_rows == 6


@settings(max_examples=300)
@given(damaged(STREAM))
async def test_a_damaged_stream_gives_rows_or_is_called_unavailable(stream):
    with suppress(rtd.UnavailableError):
        (await decode(pieces(stream, 64))).validate()


@settings(max_examples=300)
@given(damaged(ipc.encode(pa.record_batch({"n": [1, None], "s": ["a", "b"]})).to_pybytes()))
def test_a_damaged_single_batch_gives_rows_or_is_called_unavailable(stream):
    with suppress(rtd.UnavailableError):
        ipc.decode_single(stream).validate()


WORDS = pa.array(["a", "b", "a"]).dictionary_encode()


@pytest.mark.parametrize(
    "column", [pa.array(["a", None, "c"]), pa.array([], pa.int8()), WORDS, pa.StructArray.from_arrays([WORDS], ["w"])]
)
def test_a_small_request_is_the_same_stream_as_any_other(column):
    batch = pa.record_batch({"v": column})[1:]
    assert b"".join(ipc.encode_small(batch)) == ipc.encode(batch).to_pybytes()
