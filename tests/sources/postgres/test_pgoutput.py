import struct
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtd.errors import CorruptionError, InvalidInputError, RtdError, UnsupportedError
from rtd.format.types import Field, parse_type
from rtd.sources.postgres.pgoutput import Change, Relation, StreamParser, feedback, read_rows

OID = 7
UNCHANGED = object()
FIELDS = [Field(0, "id", parse_type("INT")), Field(1, "note", parse_type("STRING"))]


def data(message):
    return memoryview(b"w" + bytes(24) + message)


def begin(lsn, xid=0):
    return data(b"B" + struct.pack(">QqI", lsn, 0, xid))


def commit(lsn):
    return data(b"C" + struct.pack(">BQQq", 0, lsn, lsn + 1, 0))


def keepalive(lsn, *, wants_feedback=False):
    return memoryview(b"k" + struct.pack(">Qq?", lsn, 0, wants_feedback))


def relation(oid, *columns):
    """Each column is its name, its type's OID, and whether it is in the replica identity."""
    head = b"R" + struct.pack(">I", oid) + b"public\0t\0d" + struct.pack(">H", len(columns))
    parts = [bytes([is_key]) + name + b"\0" + struct.pack(">Ii", kind, -1) for name, kind, is_key in columns]
    return data(head + b"".join(parts))


RELATION = relation(OID, (b"id", 23, True), (b"note", 25, False))
INSERT = data(b"I" + struct.pack(">I", OID) + b"N\0\2nn")


def taken(parser):
    return [(change.lsn, change.number) for change in parser.take().changes[OID]]


def test_an_open_transaction_is_held_back_and_stops_keepalives_from_moving_the_end():
    parser = StreamParser(10**6)
    parser.feed([begin(10), RELATION, INSERT, commit(10), begin(20), INSERT, keepalive(99)])
    assert (taken(parser), parser.end) == ([(10, 0)], 11)
    parser.feed([INSERT, commit(20), keepalive(99)])
    assert (taken(parser), parser.end, parser.size) == ([(20, 0), (20, 1)], 99, 0)


def test_a_transaction_that_outgrows_the_limit_is_handed_over_in_parts_without_moving_the_end():
    parser = StreamParser(1)
    parser.start_at(5)
    parser.feed([begin(20), RELATION, INSERT, INSERT])
    assert (taken(parser), parser.end, parser.size) == ([(20, 0), (20, 1)], 5, 0)
    parser.feed([INSERT, commit(20)])
    assert (taken(parser), parser.end) == ([(20, 2)], 21)


def test_a_keepalive_from_before_the_start_does_not_move_the_end_back():
    parser = StreamParser(1)
    parser.start_at(50)
    parser.feed([keepalive(40, wants_feedback=True), keepalive(41)])
    assert (parser.end, parser.wants_feedback) == (50, True)


def test_each_change_keeps_the_relation_that_came_before_it():
    parser = StreamParser(10**6)
    altered = relation(OID, (b"note", 25, False), (b"id", 20, True))
    parser.feed([begin(10, 3), RELATION, INSERT, commit(10), begin(20, 4), INSERT, commit(20)])
    parser.feed([begin(30, 2**32 - 1), altered, INSERT, commit(30)])
    stretch = parser.take()
    assert [(change.relation.types, change.relation.identity) for change in stretch.changes[OID]] == [
        ((23, 25), (True, False)),
        ((23, 25), (True, False)),
        ((25, 20), (False, True)),
    ]
    assert stretch.migrations == {3, 2**32 - 1}


def test_a_truncate_is_a_change_of_each_of_its_tables():
    parser = StreamParser(10**6)
    both = data(b"T" + struct.pack(">IBII", 2, 3, OID, 8))
    parser.feed([begin(10), data(b"O" + bytes(9)), RELATION, relation(8), INSERT, both, commit(10)])
    changes = parser.take().changes
    assert {oid: [change.is_truncate for change in changes[oid]] for oid in changes} == {OID: [False, True], 8: [True]}


@pytest.mark.parametrize("frame", [data(b"S" + bytes(5)), memoryview(b"x" + bytes(keepalive(99))[1:])])
def test_a_message_of_an_unknown_kind_is_refused(frame):
    with pytest.raises(UnsupportedError, match="unknown kind"):
        StreamParser(1).feed([frame])


def test_feedback_calls_only_what_is_confirmed_flushed():
    assert struct.unpack(">cQQQq?", feedback(30, 20, 946_684_801)) == (b"r", 30, 20, 20, 10**6, False)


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


def read(*messages, places=None):
    """`places` has one layout for each message. By default its values are those of `FIELDS`."""
    places = places or [(0, 1)] * len(messages)
    relations = {layout: Relation(OID, (25,) * len(layout), (False,) * len(layout)) for layout in places}
    changes = [Change(10, at, 0, relations[places[at]], message) for at, message in enumerate(messages)]
    return read_rows(changes, {relation: layout for layout, relation in relations.items()}, FIELDS, ["id"])


def test_changes_become_rows():
    rows, unchanged, old_keys = read(*CHANGES)
    assert rows.to_pydict() == {
        "id": [1, 1, 1, 2, 2, 2],
        "note": ["é", None, None, None, "", None],
        "_kind": ["+I", "+U", "-D", "+I", "+U", "-D"],
    }
    assert unchanged["note"].nonzero()[0].tolist() == [1, 3]
    assert old_keys["id"].to_pylist() == [1, 1, 1, 1, 2, 2]


def test_relations_with_different_layouts_are_read_in_one_batch():
    places, messages = zip(
        ((0,), change(b"I", row(b"N", 1))),
        ((1, None, 0), change(b"I", row(b"N", "two", "secret", 2))),
        ((0, 1), change(b"U", row(b"K", 1, None), row(b"N", 3, "three"))),
        ((1, None, 0), change(b"U", row(b"O", "two", "secret", 2), row(b"N", UNCHANGED, None, 4))),
        ((0,), change(b"D", row(b"K", 3))),
        ((1, None, 0), change(b"U", row(b"N", UNCHANGED, UNCHANGED, 4))),
        strict=True,
    )
    rows, unchanged, old_keys = read(*messages, places=places)
    assert rows.to_pydict() == {
        "id": [1, 2, 1, 3, 2, 4, 3, 4],
        "note": [None, "two", None, "three", "two", "two", None, None],
        "_kind": ["+I", "+I", "-D", "+I", "-D", "+I", "-D", "+U"],
    }
    assert unchanged["note"].nonzero()[0].tolist() == [7]
    assert old_keys["id"].to_pylist() == [1, 2, 1, 1, 2, 2, 3, 4]


def test_a_key_that_is_stored_apart_and_unchanged_comes_from_the_old_tuple():
    rows, unchanged, _ = read(change(b"U", row(b"K", 1, None), row(b"N", UNCHANGED, "new")))
    assert rows.to_pylist() == [{"id": 1, "note": "new", "_kind": "+U"}]
    assert not unchanged["id"].any()


@pytest.mark.parametrize("values", [(1,), (1, "note", "more")])
def test_a_row_with_another_number_of_values_than_its_relation_is_refused(values):
    with pytest.raises(CorruptionError, match="PostgreSQL sent"):
        read(change(b"I", row(b"N", *values)), CHANGES[0])


@pytest.mark.parametrize("cell", [b"t\x7f\xff\xff\xffx", b"t\xff\xff\xff\xffx", b"b", b""])
def test_a_value_that_is_not_what_it_claims_is_refused(cell):
    with pytest.raises(CorruptionError, match="PostgreSQL sent"):
        read(change(b"I", row(b"N", 1, None))[:-1] + cell)


def test_a_value_that_is_not_utf8_is_the_fault_of_its_row():
    with pytest.raises(InvalidInputError, match="not text"):
        read(change(b"I", row(b"N", 1, None))[:-1] + b"t\0\0\0\1\xff")


TRUNCATE = data(b"T" + struct.pack(">IBI", 1, 0, OID))
FRAMES = [bytes(frame) for frame in (begin(10), RELATION, INSERT, TRUNCATE, commit(10), keepalive(99))]


@given(st.lists(damaged(FRAMES), max_size=6))
def test_any_stream_is_parsed_or_refused(frames):
    parser = StreamParser(1)
    parser.feed([RELATION])
    for frame in frames:
        with suppress(RtdError):
            parser.feed([memoryview(frame)])
    parser.feed([])
    parser.take()
    assert parser.size == 0


@given(st.lists(damaged(CHANGES), min_size=1, max_size=3))
def test_any_changes_are_read_or_refused(messages):
    parser = StreamParser(1)
    with suppress(RtdError):
        parser.feed([RELATION, *map(data, messages)])
        if passed := [change.message for change in parser.take().changes[OID] if not change.is_truncate]:
            read(*passed)[0].validate(full=True)
