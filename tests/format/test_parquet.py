"""Damaged footers, and decoding single pages."""

import gc
import weakref

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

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


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("rows", [[0], [19_999], [999, 1000], [3, 7500, 7501, 18_000]])
def test_a_few_rows_are_decoded_from_their_pages_alone(version, rows):
    numbers = np.arange(20_000)
    table = pa.table(
        {
            "nullable": pa.array(numbers, mask=numbers % 3 == 0),
            "flag": numbers % 7 == 0,
            "few": pa.array(numbers % 5).cast(pa.string()),
            "outgrows its dictionary": pa.array(numbers * 1_000_003).cast(pa.string()),
            "nested": pa.FixedSizeListArray.from_arrays(pa.array(numbers), 1).cast(pa.list_(pa.int64())),
        }
    )
    sink = pa.BufferOutputStream()
    options = {"max_rows_per_page": 1000, "dictionary_pagesize_limit": 20_000, "data_page_version": version}
    pq.write_table(table, sink, compression="none", write_page_checksum=True, store_schema=False, **options)
    # A page that none of the rows needs fails its checksum.
    data = sink.getvalue().to_pybytes().replace(b"%d" % (12_345 * 1_000_003), b"x" * 11)
    footer = Footer(data[-footer_size(data) :], len(data))
    columns = footer.decode({0: data}, 0, table.column_names, pa.array(rows))
    assert {name: column.to_pylist() for name, column in columns.items()} == table.take(rows).to_pydict()
    with pytest.raises(CorruptionError):
        footer.decode({0: data}, 0, table.column_names, pa.array([12_345]))
