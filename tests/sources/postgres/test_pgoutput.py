import struct

from rtd.sources.postgres.pgoutput import ChangeId, StreamParser

OID = 7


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
