"""Paimon's bytes, against values that Java computed."""

import math
from decimal import Decimal

import pyarrow as pa
import pytest
from pyroaring import BitMap

from rtd.errors import CorruptionError
from rtd.format.binary_row import EMPTY_ROW, decode_row, encode_row
from rtd.format.buckets import BucketId, bucket_number, bucket_numbers, hash_rows, partition_folders
from rtd.format.definition import TableDefinition
from rtd.format.deletion_vectors import decode_vectors, encode_vectors
from rtd.format.snapshot import decode_offsets, encode_offsets, name_bucket
from rtd.format.stats import loosen, measure
from rtd.format.types import from_stored, parse_type
from tests.support.tables import definition


@pytest.mark.parametrize(
    ("types", "values", "expected"),
    [
        (["STRING", "INT"], ("Alice", 1), "0000000000000000 416c696365000085 0100000000000000"),
        (["STRING"], ("abcdefgh",), "0000000000000000 0800000010000000 6162636465666768"),
        (["INT", "TIMESTAMP(6)"], (-1, None), "0002000000000000 ffffffff00000000 0000000018000000 0000000000000000"),
        (
            ["DECIMAL(30, 2)"],
            (Decimal("-1.28"),),
            "0000000000000000 0100000010000000 8000000000000000 0000000000000000",
        ),
        (["TIMESTAMP(6)"], (-1,), "0000000000000000 583e0f0010000000 ffffffffffffffff"),
    ],
)
def test_binary_rows_are_canonical(types, values, expected):
    types = [parse_type(kind) for kind in types]
    row = encode_row(values, types)
    assert row == len(types).to_bytes(4, "big") + bytes.fromhex(expected)
    assert decode_row(row, types) == values


def test_a_wide_row_has_a_longer_header():
    types, values = [parse_type("INT")] * 60, tuple(None if at % 7 == 0 else at for at in range(60))
    assert len(encode_row(values, types)) == 4 + 16 + 8 * 60
    assert decode_row(encode_row(values, types), types) == values


@pytest.mark.parametrize(
    ("kind", "hashes"),
    [
        ("INT", {0: -300363099, 1: 1465514398, -1: 1133687267, None: -1748325344}),
        ("BIGINT", {-1: -821098432, 1234567890123: -1873221036}),
        ("BOOLEAN", {True: 1465514398}),
        ("STRING", {"": 302122119, "abcdefgh": -843760178, "abcdefg": -1431907323, "é": -1531579217}),
        ("DATE", {19909: 166159446}),
        ("DECIMAL(5, 2)", {Decimal("34.95"): 14443360}),
        ("DECIMAL(30, 2)", {Decimal("-1.28"): 1196242097}),
        ("TIMESTAMP(3)", {1700000000123: -1285420957}),
        ("TIMESTAMP(6)", {1700000000123456: 1196670069, None: -340882661}),
    ],
)
def test_keys_hash_as_in_java_together_and_alone(kind, hashes):
    kind = parse_type(kind)
    column = from_stored(list(hashes), kind)
    assert hash_rows([column], [kind]).tolist() == list(hashes.values())
    assert bucket_numbers([column], [kind], 16).tolist() == [abs(value) % 16 for value in hashes.values()]
    assert [bucket_number([key], [kind], 16) for key in hashes] == [abs(value) % 16 for value in hashes.values()]
    assert [hash_rows([column.slice(at, 1)], [kind])[0] for at in range(len(column))] == list(hashes.values())


def partitioned_by(kind, **options):
    return TableDefinition.from_json(definition({"p": kind, "v": "INT"}, (), ["p"], options)).to_schema("", 0)


@pytest.mark.parametrize(
    ("kind", "value", "legacy", "modern"),
    [
        ("STRING", "a/b:c d", "a%2Fb%3Ac d", "a%2Fb%3Ac d"),
        ("STRING", " \t", "__DEFAULT_PARTITION__", "__DEFAULT_PARTITION__"),
        ("STRING", "\xa0", "\xa0", "\xa0"),
        ("DATE", 19909, "19909", "2024-07-05"),
        ("TIMESTAMP(3)", 1720173600000, "2024-07-05T10%3A00", "2024-07-05 10%3A00%3A00.000"),
        ("TIMESTAMP(6)", -1000, "1969-12-31T23%3A59%3A59.999", "1969-12-31 23%3A59%3A59.999000"),
        ("DECIMAL(12, 8)", Decimal("1E-8"), "0.00000001", "0.00000001"),
    ],
)
def test_partition_folders_are_named_as_in_java(kind, value, legacy, modern):
    partition = encode_row([value], [parse_type(kind)])
    assert partition_folders(partitioned_by(kind), partition) == [f"p={legacy}"]
    assert partition_folders(partitioned_by(kind, **{"partition.legacy-name": "false"}), partition) == [f"p={modern}"]


def test_partitions_that_share_a_folder_keep_their_own_offsets():
    schema, values = partitioned_by("STRING"), [None, "", " ", "__DEFAULT_PARTITION__", "\\__DEFAULT_PARTITION__"]
    buckets = [BucketId(encode_row([value], [parse_type("STRING")]), 0) for value in values]
    offsets = {name_bucket(schema, bucket): at for at, bucket in enumerate(buckets)}
    assert list(decode_offsets(encode_offsets(offsets))[0].values()) == [0, 1, 2, 3, 4]


def test_a_number_that_is_spelled_like_the_default_partition_is_not_null():
    schema = partitioned_by("INT", **{"partition.default-name": "0"})
    assert len({name_bucket(schema, BucketId(encode_row([value], [parse_type("INT")]), 0)) for value in (0, None)}) == 2


@pytest.mark.parametrize(
    "text",
    [
        '{"version":2,"offsets":[]}',
        '{"version":1,"offsets":[{"partition":{"p":1},"bucket":0,"offset":7}]}',
        '{"version":1,"offsets":[{"partition":{},"bucket":0,"offset":-1}]}',
        '{"version":1,"offsets":[{"partition":{},"bucket":0,"offset":1},{"partition":{},"bucket":0,"offset":2}]}',
    ],
)
def test_wrong_offset_files_are_refused(text):
    with pytest.raises(CorruptionError):
        decode_offsets(text.encode())


def test_deletion_vectors_have_javas_bytes_and_notice_damage():
    data, index = encode_vectors(BucketId(EMPTY_ROW, 0), "index", {"f": BitMap([4, 5], optimize=False)}, wide=False)
    assert data == bytes.fromhex("01 00000018 5e43f2d0 3a30000001000000000001001000000004000500 bba90e67")
    assert index.ranges == {"f": (1, 24, 2)}
    with pytest.raises(CorruptionError):
        decode_vectors(data.replace(b"\x04\x00\x05", b"\x04\x00\x06"), index)


@pytest.mark.parametrize(
    ("text", "high"),
    [("abc", "abc"), ("abcd", "abd"), ("ab\U0010ffffz", "ac"), ("ab\ud7ffz", "ab\ue000"), ("\U0010ffff" * 4, None)],
)
def test_a_cut_maximum_is_raised(text, high):
    kind = parse_type("STRING")
    assert loosen(measure(pa.array([text]), kind), kind, "truncate(3)").high == high


def test_float_bounds_cover_both_zeros_and_give_way_to_nan():
    kind = parse_type("DOUBLE")
    zeros = measure(pa.array([0.0]), kind)
    assert (math.copysign(1, zeros.low), math.copysign(1, zeros.high)) == (-1, 1)
    assert measure(pa.array([1.0, math.nan, None]), kind).high is None
