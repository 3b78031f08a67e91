"""Whatever a parser is given, it returns a value or raises one of rtd's errors. The examples are seeded."""

import json
import struct
import zlib
from contextlib import suppress
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyroaring import BitMap, BitMap64

from rtd.errors import CorruptionError, InvalidInputError, UnsupportedError
from rtd.format.binary_row import EMPTY_ROW, decode_row, encode_row
from rtd.format.buckets import BucketId
from rtd.format.definition import TableDefinition
from rtd.format.deletion_vectors import DELETION_VECTORS, IndexFile, VectorRange, decode_vectors, encode_vectors
from rtd.format.options import TableOptions
from rtd.format.schema import TableSchema
from rtd.format.snapshot import PartitionBucket, Snapshot, decode_offsets, encode_offsets
from rtd.format.support import write_obstacle
from rtd.format.thrift import I32, LIST, STRUCT, ThriftReader
from rtd.format.types import parse_type
from tests.support.tables import definition

pytestmark = pytest.mark.timeout(60)
fuzz = settings(max_examples=120)

BUCKET = BucketId(EMPTY_ROW, 0)
ODD_VALUES = [None, True, -1, 0, 2**70, 1.5, float("nan"), "", "k", "\ud800", "ROW", [], [[]], ["k", 1], {}, {"a": []}]


@st.composite
def damaged(draw, sound):
    """The sound bytes, with a few stretches replaced, and perhaps cut short."""
    data = bytearray(sound)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        other = draw(st.binary(max_size=4))
        data[start : start + draw(st.sampled_from([len(other), 0, 1, len(data)]))] = other
    return bytes(data)


def with_one_value_changed(value):
    """Every copy of a JSON value in which one member or item, at any depth, is missing or is one of `ODD_VALUES`."""
    yield from ODD_VALUES
    if isinstance(value, dict):
        for key, member in value.items():
            yield {other: kept for other, kept in value.items() if other != key}
            yield from (value | {key: changed} for changed in with_one_value_changed(member))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from ([*value[:at], changed, *value[at + 1 :]] for changed in with_one_value_changed(item))


# Field 1 is the integer 3, field 2 a list of two integers, and field 3 a struct that holds a string and a double.
THRIFT = bytes.fromhex("1506 19250204 1c 18026869 170000000000000000 00 00")


def test_sound_thrift_is_read():
    reader = ThriftReader(THRIFT, 0)
    assert reader.struct() == {(1, I32): 3, (2, LIST): [1, 2], (3, STRUCT): {(1, 8): None, (2, 7): None}}
    assert reader.position == len(THRIFT)


@fuzz
@given(damaged(THRIFT) | st.binary(max_size=40))
def test_thrift(data):
    with suppress(InvalidInputError):
        ThriftReader(data, 0).struct()


@pytest.mark.parametrize(
    "data", [b"\x1c" * 5000, b"\x19" * 5000, b"\x15" + b"\xff" * 5000, b"\x19\xf7\xff\xff\xff\x7f"]
)
def test_thrift_that_nests_or_counts_without_end_is_refused(data):
    with pytest.raises(InvalidInputError):
        ThriftReader(data, 0).struct()


ROW = {
    "BOOLEAN": True,
    "INT": None,
    "DOUBLE": 0.5,
    "STRING": "longer than a slot",
    "VARCHAR(3)": "é",
    "BYTES": b"\0\xff",
    "DECIMAL(9, 2)": Decimal("-1.28"),
    "DECIMAL(30, 2)": Decimal("12345678901234567890.12"),
    "TIMESTAMP(3)": -1,
    "TIMESTAMP(6)": 1700000000123456,
}
ROW_TYPES = [parse_type(kind) for kind in ROW]


@fuzz
@given(damaged(encode_row(list(ROW.values()), ROW_TYPES)))
def test_binary_rows(data):
    with suppress(CorruptionError):
        assert len(decode_row(data, ROW_TYPES)) == len(ROW)


@fuzz
@given(st.text(max_size=20) | st.none(), st.integers(-(2**63), 2**63 - 1), st.integers(-(10**29), 10**29))
def test_binary_rows_give_back_their_values(text, number, digits):
    types = [parse_type(kind) for kind in ("STRING", "BIGINT", "TIMESTAMP(6)", "DECIMAL(30, 2)")]
    values = (text, number, number, Decimal(f"{digits}E-2"))
    assert decode_row(encode_row(values, types), types) == values


DEAD = BitMap([1, 5, 70_000, *range(200_000, 200_100)])


@pytest.mark.parametrize("wide", [False, True])
@fuzz
@given(data=st.data())
def test_a_damaged_deletion_vector_is_refused_or_unchanged(wide, data):
    sound, index = encode_vectors(BUCKET, "index", {"file": DEAD}, wide)
    with suppress(CorruptionError):
        assert decode_vectors(data.draw(damaged(sound)), index) == {"file": DEAD}


PAYLOADS = [
    struct.pack(">I", 1581511376) + DEAD.serialize(),
    struct.pack("<I", 1681511377) + BitMap64(DEAD).serialize(),
    struct.pack("<I", 1681511377) + BitMap64([2**40]).serialize(),
]


@fuzz
@given(st.sampled_from(PAYLOADS).flatmap(damaged))
def test_deletion_vectors_whose_checksum_fits_their_damage(payload):
    data = b"\x01" + struct.pack(">I", len(payload)) + payload + struct.pack(">I", zlib.crc32(payload))
    index = IndexFile(BUCKET, DELETION_VECTORS, "index", len(data), 1, {"file": VectorRange(1, len(payload), None)})
    with suppress(CorruptionError):
        decode_vectors(data, index)


TYPE_WORDS = "ROW ARRAY MAP MULTISET INT CHAR VARYING DECIMAL TIMESTAMP TIME WITH LOCAL ZONE NOT NULL a `a``b` `"
TYPE_TOKENS = [*TYPE_WORDS.split(), *"<>(),[]²", "0", "9", "38", "2147483647", "9" * 30]
TYPE = "ROW < a MAP < CHAR VARYING ( 9 ) , ARRAY < DECIMAL ( 38 , 9 ) NOT NULL > > , b TIMESTAMP ( 9 ) WITH TIME ZONE >"


@st.composite
def type_texts(draw):
    tokens = TYPE.split()
    for _ in range(draw(st.integers(0, 2))):
        start = draw(st.integers(0, len(tokens)))
        tokens[start : start + draw(st.integers(0, 3))] = draw(st.lists(st.sampled_from(TYPE_TOKENS), max_size=2))
    return " ".join(tokens)


@fuzz
@given(type_texts() | st.text(max_size=20))
def test_a_type_is_refused_or_reads_back_from_both_of_its_spellings(text):
    try:
        kind = parse_type(text)
    except InvalidInputError:
        return
    assert parse_type(str(kind)) == parse_type(kind.to_json()) == kind


FIELD_OPTIONS = ["stats-mode", "sequence-group", "aggregate-function", "ignore-retract", "list-agg-delimiter"]
OPTION_KEYS = [
    *TableOptions({}).known,
    *(f"fields.{name}.{key}" for name in ("v", "x", "v,k") for key in FIELD_OPTIONS),
]
OPTION_VALUES = ["", "-1", "0", "2", "9" * 5000, "²", "true", "k", "v", "v,v", "1 h", "1mb", "sum", "partial-update"]


@fuzz
@given(st.dictionaries(st.sampled_from(OPTION_KEYS), st.sampled_from(OPTION_VALUES) | st.text(max_size=5), max_size=3))
def test_options(options):
    with suppress(InvalidInputError):
        TableDefinition.from_json(definition({"k": "INT", "v": "INT"}, ["k"], options=options)).to_schema("id", 0)


def use_schema(data):
    """Decode a schema file, and work out from it what opening and writing a table do."""
    schema = TableSchema.decode(data)
    with suppress(InvalidInputError):  # An option may have a wrong value.
        write_obstacle(schema)
    return schema.arrow, schema.by_id, schema.key_fields, schema.partition_fields, schema.encode()


COLUMNS = {"k": "INT", "p": "STRING", "v": "ROW<a MAP<INT, ARRAY<DATE>>>"}
SNAPSHOT = {"id": 2, "schema_id": 0, "commit_identifier": 2, "time_ms": 5, "total_rows": 7, "properties": {"a": "b"}}
JSON_FILES = {
    "schema": (use_schema, TableDefinition.from_json(definition(COLUMNS, ["k", "p"], ["p"])).to_schema("", 1).encode()),
    "snapshot": (
        lambda data: Snapshot.decode(data).encode(),
        Snapshot(base_list="base", delta_list="delta", commit_user="me", kind="APPEND", **SNAPSHOT).encode(),
    ),
    "offsets": (decode_offsets, encode_offsets({PartitionBucket((("p", "a"),), 0): 7}, "clients")),
}


@pytest.mark.parametrize("name", JSON_FILES)
@fuzz
@given(data=st.data())
def test_json_files_with_damaged_bytes(name, data):
    decode, sound = JSON_FILES[name]
    with suppress(CorruptionError, UnsupportedError):
        decode(data.draw(damaged(sound)))


@pytest.mark.parametrize("name", JSON_FILES)
def test_json_files_with_any_one_wrong_value(name):
    decode, sound = JSON_FILES[name]
    decode(sound)
    for document in with_one_value_changed(json.loads(sound)):
        with suppress(CorruptionError, UnsupportedError):
            decode(json.dumps(document).encode())


@pytest.mark.parametrize("name", JSON_FILES)
def test_json_files_that_nest_without_end_are_refused(name):
    with pytest.raises(CorruptionError):
        JSON_FILES[name][0](b"[" * 200_000)
