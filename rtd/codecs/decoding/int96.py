"""Parquet's old INT96 timestamps, as Spark, Hive and Impala write them.

They hold a day and its nanoseconds. Arrow reads them into 64 bits of one unit, and says nothing if that wraps the year
around or drops digits. So each file is looked through for the unit that loses nothing.
"""

import io
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rtd.codecs.casting.arrays import leaves
from rtd.errors import InvalidInputError

_BATCH_ROWS = 1 << 14
_MICROSECONDS_MAX = (2**63 - 1) // 1000 - 1


def exact_unit(source: io.BufferedIOBase | pa.NativeFile, metadata: pq.FileMetaData) -> str:
    columns = (metadata.schema.column(at) for at in range(metadata.num_columns))
    paths = [column.path for column in columns if column.physical_type == "INT96"]
    if not paths:
        return "ns"

    def ticks(unit: str) -> Iterator[pa.Array]:
        file = pq.ParquetFile(source, metadata=metadata, pre_buffer=False, coerce_int96_timestamp_unit=unit)
        for batch in file.iter_batches(_BATCH_ROWS, columns=paths, use_threads=False):
            yield from (
                leaf.view(pa.int64()) for leaf in leaves(batch.to_struct_array()) if pa.types.is_timestamp(leaf.type)
            )

    needs_nanoseconds = False
    overflows_nanoseconds = False
    for coarse, fine in zip(ticks("us"), ticks("ns"), strict=True):
        # The product wraps around just as Arrow's reading did.
        needs_nanoseconds |= bool(pc.not_equal(pc.multiply(coarse, 1000), fine).true_count)
        overflows_nanoseconds |= bool(pc.greater(pc.abs(coarse), _MICROSECONDS_MAX).true_count)
    if needs_nanoseconds and overflows_nanoseconds:
        raise InvalidInputError(
            "the file's INT96 timestamps have both nanoseconds and years outside 1678 to 2261, and no type holds both"
        )
    return "ns" if needs_nanoseconds else "us"
