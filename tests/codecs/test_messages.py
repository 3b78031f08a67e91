"""The messages of a table's stream."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rtd.codecs.messages import StreamReply, StreamRequest, pack, row_of, unpack
from rtd.errors import InvalidInputError
from tests.codecs.damage import damaged

ROW = {"b": "AP8=", "at": "2024-01-02T03:04:05Z", "d": "2024-01-02", "t": "03:04:05", "n": "1.50"}
TYPES = {"b": "bytes", "at": "timestamp", "d": "date", "t": "time", "n": "decimal"}
REQUESTS = st.builds(
    StreamRequest,
    op=st.sampled_from(["write", "delete", "lookup", "get"]),
    producer=st.none() | st.text(),
    sequence=st.none() | st.integers(0, 2**63 - 1),
    key=st.none() | st.dictionaries(st.text(), st.integers() | st.text()),
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from(list(ROW.values())),
    st.lists,
    max_leaves=3,
)


@given(REQUESTS, st.binary())
def test_a_request_and_its_rows_come_back_as_they_were_packed(sent, rows):
    assert unpack(pack(sent, rows), StreamRequest) == (sent, rows)


@settings(max_examples=300)
@given(damaged(pack(StreamRequest("get", "producer", 7, {"id": 1, "name": "é"}), b"rows")) | st.binary())
def test_a_damaged_request_is_read_or_refused(message):
    with suppress(InvalidInputError):
        assert isinstance(unpack(message, StreamRequest)[0], StreamRequest)


@settings(max_examples=300)
@given(damaged(pack(StreamReply(200, row=ROW, types=TYPES))))
def test_a_damaged_reply_is_read_or_refused(message):
    with suppress(InvalidInputError):
        row_of(unpack(message, StreamReply)[0])


@settings(max_examples=300)
@given(VALUES, st.sampled_from([*TYPES.values(), "unheard of"]), st.sampled_from(["v", "absent"]))
def test_a_row_that_contradicts_its_types_is_read_or_refused(value, kind, column):
    message = json.dumps({"status": 200, "row": {"v": value}, "types": {column: kind}}).encode()
    with suppress(InvalidInputError):
        row_of(unpack(message, StreamReply)[0])


@pytest.mark.parametrize(
    "head", [b'{"status":200,"row":{"v":' + b"[" * 100_000, b'{"status":200,"row":{"v":"\xff"}}'], ids=len
)
def test_endless_nesting_and_broken_text_are_refused(head):
    with pytest.raises(InvalidInputError):
        unpack(head, StreamReply)
