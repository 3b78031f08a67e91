"""The headers of Arrow's messages, which rtd reads for itself."""

from contextlib import suppress

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rtd.codecs.decoding.ipc import decode_stream, parse_header, plain_batch
from rtd.codecs.decoding.sizes import Allowance
from rtd.errors import InvalidInputError
from rtd.units import MIB
from tests.codecs.damage import damaged

PLAIN = pa.record_batch({"n": [1, None], "s": ["a", "é"]})
NESTED = pa.record_batch({"l": [[1], None], "d": pa.array(["a", "b"]).dictionary_encode()})
USUAL = {PLAIN.schema.serialize().to_pybytes(): PLAIN.schema}


def stream_of(batch, compression=None):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write(batch)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_header_says_what_arrow_says_of_its_message(compression):
    messages = list(pa.ipc.MessageReader.open_stream(stream_of(NESTED, compression)))
    assert [message.type for message in messages] == ["schema", "dictionary", "record batch"]
    for message in messages:
        header = parse_header(message.metadata.to_pybytes())
        assert header.is_record_batch == (message.type == "record batch")
        assert header.is_compressed == (bool(compression) and message.type != "schema")
        assert header.body_bytes == (message.body.size if message.body else 0)
        assert 0 <= header.body_bytes - sum(header.buffers[-2:]) < 8, "the last buffer ends the body, but for padding"


@settings(max_examples=300)
@given(damaged(pa.ipc.read_message(NESTED.select(["l"]).serialize()).metadata.to_pybytes()) | st.binary())
def test_a_damaged_header_is_read_or_refused(header):
    with suppress(InvalidInputError):
        assert min([parse_header(header).body_bytes, *parse_header(header).buffers]) >= 0


@settings(max_examples=500)
@given(st.sampled_from([stream_of(PLAIN), stream_of(NESTED), stream_of(NESTED, "zstd")]).flatmap(damaged))
def test_a_damaged_stream_gives_sound_rows_or_a_refusal(stream):
    if (batch := plain_batch(stream, USUAL)) is not None:
        batch.validate()
    with suppress(InvalidInputError):
        decode_stream(stream, Allowance(MIB), USUAL).validate(full=True)
