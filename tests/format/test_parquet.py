"""Damaged footers."""

import gc
import weakref

import pyarrow as pa
import pyarrow.parquet as pq

from rtd.errors import CorruptionError
from rtd.format.parquet import Footer, footer_size
from rtd.format.types import DataType


def read_whole(data):
    footer = Footer(data[-footer_size(data) :], len(data))
    for group in footer.groups:
        for name, kind in zip(footer.schema.names, ("BIGINT", "STRING"), strict=False):
            footer.decoded_size(group, [name])
            footer.ranges(group, [name], 0)
            footer.bounds(group, name, DataType(kind))
            footer.decode({0: data}, group, [name])


def small_file():
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"a": [1, None], "b": ["x", "y"]}), sink, store_schema=False)
    return sink.getvalue().to_pybytes()


def test_no_flipped_bit_in_a_footer_ends_the_process_or_raises_another_error():
    sound, refused = small_file(), 0
    read_whole(sound)
    for bit in range(8 * (len(sound) - footer_size(sound)), 8 * (len(sound) - 8)):
        data = bytearray(sound)
        data[bit // 8] ^= 1 << bit % 8
        try:
            read_whole(bytes(data))
        except CorruptionError:
            refused += 1
    assert refused > 100


def test_checking_a_footer_keeps_nothing_alive():
    data = small_file()
    footer = weakref.ref(Footer(data[-footer_size(data) :], len(data)))
    gc.collect()
    assert footer() is None
