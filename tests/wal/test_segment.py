"""Whatever has happened to a segment, reading it gives a prefix of what was written, and says if that is not all."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtd.format.definition import TableDefinition
from rtd.rows.batches import Changes
from rtd.wal.segment import (
    RECORD_MAGIC,
    DamagedLogError,
    LastWrite,
    LogRecord,
    SegmentReader,
    encode_record,
    encode_segment_head,
)
from tests.support.tables import definition

SCHEMA = TableDefinition.from_json(definition({"v": "BYTES"})).to_schema("id", 0)
PATH, SALT = Path("segment.log"), 7


class Holding:
    def __init__(self, data):
        self._data = bytes(data)

    def read(self, _, start, size):
        return self._data[start : start + size]


def segment(requests, salt=SALT):
    """The bytes, and where the head and each record end."""
    data, offset = encode_segment_head(SCHEMA, salt), 0
    ends = [len(data)]
    for values in requests:
        rows = pa.record_batch([pa.array(values, pa.binary())], schema=SCHEMA.arrow)
        kinds = np.full(len(values), 3, np.int8) if len(values) % 2 else None
        record = LogRecord(offset, Changes(rows, kinds), {"p": LastWrite(offset, 1, 2, 3)}, {"source": "é"})
        data, offset = data + b"".join(encode_record(record, salt)), record.end
        ends.append(len(data))
    return data, ends


def read(data, may_be_torn=True):
    """The requests, and the error if it ended in one."""
    reader, requests = SegmentReader(Holding(data), may_be_torn=may_be_torn), []
    try:
        while records := reader.read(PATH, len(data)):
            requests += [record.changes.rows["v"].to_pylist() for record in records]
    except DamagedLogError as error:
        return requests, str(error)
    return requests, None


THREE = [[b"a"], [b"b", None], [RECORD_MAGIC * 20]]
values = st.none() | st.binary(max_size=20) | st.just(RECORD_MAGIC)
histories = st.lists(st.lists(values, max_size=4), min_size=1, max_size=5)


def test_a_cut_at_any_byte_drops_only_the_torn_record():
    data, ends = segment(THREE)
    for cut in range(len(data) + 1):
        whole = THREE[: sum(end <= cut for end in ends[1:])]
        assert read(data[:cut]) == (whole, None)
        found, error = read(data[:cut], may_be_torn=False)
        assert (found, error is None) == (whole, cut in (0, *ends))


def test_a_flipped_bit_at_any_byte_before_the_last_record_is_reported_with_its_place():
    data, ends = segment(THREE)
    for at in range(ends[-2]):
        damaged = bytearray(data)
        damaged[at] ^= 1 << at % 8
        found, error = read(damaged)
        assert found == THREE[: sum(end <= at for end in ends[1:])]
        assert str(PATH) in error
        assert at < ends[0] or f"at byte {max(end for end in ends if end <= at)}," in error


def test_a_record_inside_a_value_does_not_pass_for_one():
    inner, _ = segment(THREE, salt=SALT + 1)
    data, ends = segment([[b"a"], [inner]])
    assert read(data[: ends[1]] + bytes(50) + data[ends[1] + 50 :]) == ([[b"a"]], None)


@given(histories, st.data())
def test_any_damage_gives_a_prefix_and_is_silent_only_if_no_later_record_shows_it(requests, draw):
    data, ends = segment(requests)
    damaged = bytearray(data)
    for _ in range(draw.draw(st.integers(0, 3))):
        at, junk = draw.draw(st.integers(0, len(data) - 1)), draw.draw(st.binary(max_size=60))
        damaged[at : at + len(junk)] = junk
    found, error = read(damaged)
    assert found == requests[: len(found)]
    is_intact = [damaged[start:end] == data[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    assert len(found) == max(0, [*is_intact, False].index(False) - 1)
    assert error or not any(is_intact[len(found) + 1 :])


@given(st.booleans(), st.lists(st.binary(max_size=40) | st.sampled_from([RECORD_MAGIC, b"rtd-log\n", b"\xff" * 8])))
def test_junk_is_never_a_record(has_head, pieces):
    assert read((segment([])[0] if has_head else b"") + b"".join(pieces))[0] == []


def test_a_newer_format_is_not_taken_for_a_torn_tail():
    data = bytearray(segment([])[0])
    data[8] += 1
    with pytest.raises(DamagedLogError, match="newer rtd"):
        SegmentReader(Holding(data), may_be_torn=True).read(PATH, len(data))
