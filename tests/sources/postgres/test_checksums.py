"""Checksums of batches, with no database."""

import datetime
import struct
import tracemalloc
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from rtd.sources.postgres.checksums import NAMED_KEYS_MAX, Checksums, Layout, Sample, hash_values
from rtd.units import MIB

NAN = float("nan")
NOON = datetime.datetime(2024, 1, 31, 12)
# Within each list, no two values are equal.
DISTINCT = [
    (pa.bool_(), [True, False]),
    (pa.int16(), [0, 1, -1]),
    (pa.int32(), [0, 1, -1, 2**31 - 1]),
    (pa.int64(), [0, 1, -1, 2**32, -(2**63)]),
    (pa.float32(), [0.0, -0.0, NAN, float("inf"), 1.5]),
    (pa.float64(), [0.0, -0.0, NAN, float("inf"), 5e-324]),
    (pa.decimal128(38, 0), [Decimal(number) for number in (0, 1, -1, 2**64, 2**64 + 1, -(2**64))]),
    (pa.date32(), [NOON.date(), datetime.date(1, 1, 1)]),
    (pa.timestamp("us", "UTC"), [NOON, NOON + datetime.timedelta(microseconds=1)]),
    (pa.string(), ["", " ", "a", "é", "12345678", "123456789", "12345678abcdefgh", "abcdefgh12345678", "x" * 9999]),
    (pa.binary(), [b"", b"\0", b"\0" * 8, b"\0" * 9, b"\0" * 16, b"\xff"]),
    (pa.list_(pa.int32()), [[], [None], [0], [0, 0], [1, 2], [2, 1], [None, 1], [1, None]]),
    (pa.list_(pa.string()), [[], [""], [None], ["", ""], ["ab", "c"], ["a", "bc"], ["abc"]]),
    (pa.list_(pa.float64()), [[NAN], [NAN, NAN], [None]]),
    (pa.list_(pa.list_(pa.bool_())), [[[]], [None], [[True], []], [[], [True]]]),
]


def checksums(*batches, key=()):
    sums = Checksums(Layout(batches[0].schema.names, key))
    for batch in batches:
        sums.add(batch)
    return sums


def differ(one, other, key=()):
    return len(checksums(one, key=key).differing_buckets(checksums(other, key=key))) > 0


def batch(**columns):
    return pa.record_batch(columns)


@pytest.mark.parametrize(("kind", "values"), DISTINCT, ids=str)
def test_a_hash_depends_on_the_value_and_on_nothing_else(kind, values):
    values = [*values, None]
    column = pa.array(values, kind)
    hashes = hash_values(column).tolist()
    assert len(set(hashes)) == len(values)
    for at, value in enumerate(values):
        assert hash_values(pa.array([value], kind)).tolist() == [hashes[at]]
        assert hash_values(column.slice(at)).tolist() == hashes[at:]
    assert len(hash_values(column.slice(len(values)))) == 0


def test_what_lies_under_a_null_or_in_a_nan_does_not_count():
    for values in (pa.array([7, 8]), pa.array(["seven", "eight"]), pa.array([[7], [8]])):
        own = values.buffers()[1 : values.type.num_buffers]
        children = [values.values] if pa.types.is_list(values.type) else None
        masked = pa.Array.from_buffers(values.type, 2, [pa.py_buffer(b"\x02"), *own], children=children)
        assert hash_values(masked).tolist() == hash_values(pa.array(masked.to_pylist())).tolist()
    nans = np.frombuffer(struct.pack("<2Q", 0x7FF8000000000000, 0xFFF8000000000001), np.float64)
    assert len(set(hash_values(pa.array(nans)).tolist())) == 1


@pytest.mark.parametrize("key", [(), ("id",)])
def test_order_and_batches_do_not_matter(key):
    rows = batch(id=range(50_000), note=[str(number) * 3 for number in range(50_000)])
    shuffled = rows.take(np.random.default_rng(1).permutation(len(rows)))
    one = checksums(rows, key=key)
    other = checksums(shuffled[:1], shuffled[1:1], shuffled[1:], key=key)
    assert (len(one.differing_buckets(other)), one.differing_columns(other), other.rows) == (0, [], 50_000)


def test_duplicates_count():
    assert differ(batch(n=[1, 1, 2, 2]), batch(n=[3, 3, 2, 2]))
    assert differ(batch(n=[1, 1, 1, 2]), batch(n=[1, 2, 2, 2]))


@pytest.mark.parametrize("key", [(), ("id",)])
def test_values_that_swap_rows_or_columns_are_caught(key):
    rows = batch(id=[1, 2], a=[10, 20], b=[30, 40])
    assert differ(rows, batch(id=[1, 2], a=[20, 10], b=[30, 40]), key)
    assert differ(rows, batch(id=[1, 2], a=[30, 40], b=[10, 20]), key)


def test_columns_are_named_only_while_the_keys_agree():
    def columns(**other):
        ours = checksums(batch(id=[1, 2], a=[10, 20], b=[1, 1]), key=["id"])
        return ours.differing_columns(checksums(batch(**other), key=["id"]))

    assert columns(id=[1, 2], a=[20, 10], b=[1, 1]) == ["a"]
    assert columns(id=[1, 3], a=[10, 20], b=[1, 1]) == []
    assert columns(id=[1], a=[10], b=[1]) == []


def find(ours, theirs, layout, rows_max):
    sums = [Checksums(layout), Checksums(layout)]
    for side, rows in zip(sums, (ours, theirs), strict=True):
        side.add(rows)
    buckets = sums[0].buckets_to_sample(sums[1], rows_max)
    samples = [Sample(layout, ours.schema, buckets) for _ in range(2)]
    for side, rows in zip(samples, (ours, theirs), strict=True):
        side.add(rows)
    return samples[0].compare(samples[1])


def test_a_rare_kind_of_difference_is_named_beside_a_common_one():
    theirs = batch(id=range(20_000), a=[0] * 20_000, b=[0] * 20_000)
    ours = batch(id=[*range(15_000), -5], a=[0] * 15_001, b=[0] * 77 + [1] + [0] * 14_923)
    found = find(ours, theirs, Layout(["id", "a", "b"], ["id"]), rows_max=100)
    assert (found.extra.to_pylist(), found.changed.to_pylist(), found.columns) == ([{"id": -5}], [{"id": 77}], ["b"])
    assert len(found.missing) == NAMED_KEYS_MAX
    assert min(found.missing["id"].to_pylist()) >= 15_000


def test_a_bucket_that_is_too_large_to_sample_can_be_narrowed():
    theirs = batch(id=np.arange(600_000))
    ours = theirs.slice(1)
    whole = [checksums(rows, key=["id"]) for rows in (ours, theirs)]
    assert whole[0].buckets_to_sample(whole[1], rows_max=1) == []
    (bucket,) = whole[0].differing_buckets(whole[1])
    found = find(ours, theirs, whole[0].layout.narrowed_to(int(bucket)), rows_max=1)
    assert found.missing.to_pylist() == [{"id": 0}]


def test_a_large_batch_is_hashed_in_little_memory():
    rows = batch(id=np.arange(100_000), note=pa.repeat("x" * 300, 100_000))
    tracemalloc.start()
    try:
        checksums(rows, key=["id"])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * MIB < rows.nbytes / 4
