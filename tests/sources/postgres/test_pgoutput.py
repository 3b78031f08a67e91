import struct
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtd.errors import CorruptionError, RtdError
from rtd.format.types import Field, parse_type
from rtd.sources.postgres.pgoutput import ChangeId, StreamParser, read_rows

OID = 7
UNCHANGED = object()
FIELDS = [Field(0, "id", parse_type("INT")), Field(1, "note", parse_type("STRING"))]


def data(message):
    return memoryview(b"w" + bytes(24) + message)


def begin(lsn):
    return data(b"B" + struct.pack(">Qqi", lsn, 0, 0))


def commit(lsn):
    return data(b"C" + struct.pack(">BQQq", 0, lsn, lsn + 1, 0))


def keepalive(lsn):
    return memoryview(b"k" + struct.pack(">Qq?", lsn, 0, False))


RELATION = data(b"R" + struct.pack(">I", OID) + b"public\0t\0d\0\1\1n\0" + struct.pack(">Ii", 23, -1))
INSERT = data(b"I" + struct.pack(">I", OID) + b"N\0\1n")


def taken(parser):
    return [change.id for change in parser.take().get(OID, [])]


def test_an_open_transaction_is_held_back_and_stops_keepalives_from_moving_the_end():
    parser = StreamParser({OID: ChangeId(0, 0)}, 10**6)
    parser.feed([begin(10), RELATION, INSERT, commit(10), begin(20), INSERT, keepalive(99)])
    assert (taken(parser), parser.end) == ([(10, 0)], 11)
    parser.feed([INSERT, commit(20), keepalive(99)])
    assert (taken(parser), parser.end, parser.size) == ([(20, 0), (20, 1)], 99, 0)


def test_a_transaction_that_was_applied_in_part_resumes_at_the_next_change():
    parser = StreamParser({OID: ChangeId(20, 2)}, 1)
    parser.feed([begin(10), RELATION, INSERT, commit(10), begin(20), *[INSERT] * 4])
    assert (taken(parser), parser.end) == ([(20, 2), (20, 3)], 11)


def row(marker, *values):
    cells = []
    for value in values:
        text = str(value).encode()
        cells.append({None: b"n", UNCHANGED: b"u"}.get(value, b"t" + struct.pack(">I", len(text)) + text))
    return marker + struct.pack(">H", len(values)) + b"".join(cells)


def change(action, *tuples):
    return action + struct.pack(">I", OID) + b"".join(tuples)


@st.composite
def damaged(draw, originals):
    """One of the originals, with up to three pieces cut out, overwritten or put in."""
    data = bytearray(draw(st.sampled_from(originals)))
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(data)))
        piece = draw(st.binary(max_size=4) | st.sampled_from([b"\xff" * 4, b"\x7f\xff\xff\xff", b"t", b"u", b"\0"]))
        data[at : at + draw(st.sampled_from([0, 1, 4, 1000]))] = piece
    return bytes(data)


CHANGES = [
    change(b"I", row(b"N", 1, "é")),
    change(b"U", row(b"N", 1, UNCHANGED)),
    change(b"U", row(b"K", 1, None), row(b"N", 2, UNCHANGED)),
    change(b"U", row(b"O", 2, "old"), row(b"N", 2, "")),
    change(b"D", row(b"K", 2, None)),
]


def test_changes_become_rows():
    rows, unchanged, old_keys = read_rows(CHANGES, FIELDS, ["id"])
    assert rows.to_pydict() == {
        "id": [1, 1, 1, 2, 2, 2],
        "note": ["é", None, None, None, "", None],
        "_kind": ["+I", "+U", "-D", "+I", "+U", "-D"],
    }
    assert unchanged["note"].nonzero()[0].tolist() == [1, 3]
    assert old_keys["id"].to_pylist() == [1, 1, 1, 1, 2, 2]


@pytest.mark.parametrize("cell", [b"t\x7f\xff\xff\xffx", b"t\xff\xff\xff\xffx", b"t\0\0\0\1\xff", b"b", b""])
def test_a_value_that_is_not_what_it_claims_is_refused(cell):
    with pytest.raises(CorruptionError, match="PostgreSQL sent"):
        read_rows([change(b"I", row(b"N", 1, None))[:-1] + cell], FIELDS, ["id"])


TRUNCATE = data(b"T" + struct.pack(">IBI", 1, 0, OID))
FRAMES = [bytes(frame) for frame in (begin(10), RELATION, INSERT, TRUNCATE, commit(10), keepalive(99))]


@given(st.lists(damaged(FRAMES), max_size=6))
def test_any_stream_is_parsed_or_refused(frames):
    parser = StreamParser({OID: ChangeId(0, 0)}, 1)
    parser.feed([RELATION])
    for frame in frames:
        with suppress(RtdError):
            parser.feed([memoryview(frame)])
    parser.feed([])
    parser.take()
    assert parser.size == 0


@given(st.lists(damaged(CHANGES), min_size=1, max_size=3))
def test_any_changes_are_read_or_refused(messages):
    parser = StreamParser({OID: ChangeId(0, 0)}, 1)
    with suppress(RtdError):
        parser.feed([RELATION, *map(data, messages)])
        if passed := [change.message for change in parser.take()[OID] if change.relation]:
            read_rows(passed, FIELDS, ["id"])[0].validate(full=True)
