"""Parquet, as a request's body and as a file.

A body may come from a stranger, and a few bytes of it can stand for gigabytes. So its pages are measured first.
"""

import io
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rtd.codecs.casting.arrays import leaves
from rtd.codecs.casting.names import check_column_count
from rtd.codecs.decoding.ipc import ARROW_ERRORS
from rtd.codecs.decoding.sizes import Allowance, check_shape, spend_and_validate
from rtd.errors import InvalidInputError, TooLargeError
from rtd.format.thrift import I32, I64, LIST, STRUCT, ThriftReader
from rtd.units import MIB, format_size

_BODY_BATCH_ROWS = 1 << 16
_FILE_BATCH_ROWS = 1 << 14
_MICROSECONDS_MAX = (2**63 - 1) // 1000 - 1
_LIST_MAX = 1 << 16
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}
_PAGES_MAX = 1 << 16
_FOOTER_BYTES_MAX = 4 * MIB

# These are fields of parquet.thrift. Each is a number and a type, since Thrift skips a field of another type.
_ROW_GROUPS = (4, LIST)
_CHUNKS = (1, LIST)
_CHUNK_METADATA = (3, STRUCT)
_CHUNK_BYTES = (7, I64)
_FIRST_DATA_PAGE = (9, I64)
_DICTIONARY_PAGE = (11, I64)
_INFLATED_BYTES = (2, I32)
_STORED_BYTES = (3, I32)
_VALUES = (1, I32)
_ENCODING_OF_DATA_PAGE = {(5, STRUCT): (2, I32), (8, STRUCT): (4, I32)}
_DELTA_STRING_ENCODINGS = (6, 7)


def open_parquet(file: io.BufferedIOBase) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """The schema and the rows of a file of any size. Raises Arrow's errors for a malformed one."""
    metadata = pq.read_metadata(file)
    unit = _int96_unit(file, metadata)
    parquet = pq.ParquetFile(
        file, metadata=metadata, buffer_size=MIB, pre_buffer=False, coerce_int96_timestamp_unit=unit
    )
    return parquet.schema_arrow, parquet.iter_batches(_FILE_BATCH_ROWS, use_threads=False)


def decode_parquet(body: bytes, allowance: Allowance) -> pa.Table:
    try:
        file = pq.ParquetFile(pa.BufferReader(body), thrift_container_size_limit=_LIST_MAX)
        check_column_count(file.metadata.num_columns)
        check_shape(file.schema_arrow)
        batches = list(_read(body, file.metadata, allowance))
        return pa.Table.from_batches(batches) if batches else file.schema_arrow.empty_table()
    except ARROW_ERRORS as error:
        raise InvalidInputError(f"the body is not a sound Parquet file: {error}") from None


def _read(body: bytes, metadata: pq.FileMetaData, allowance: Allowance) -> Iterator[pa.RecordBatch]:
    columns = list(metadata.schema)
    measures = _measure_pages(body, len(columns))
    allowance.check(sum(pages.inflated_bytes for pages in measures))
    allowance.check(sum(map(_Pages.spelled_out_bytes, measures, columns)))
    deltas = {at: pages.largest_delta_bytes for at, pages in enumerate(measures) if pages.largest_delta_bytes}
    # As dictionaries, strings can be measured before they are spelled out. Arrow cannot do that for delta encodings,
    # so those come in batches too small to do harm.
    texts = [at for at, column in enumerate(columns) if column.physical_type == "BYTE_ARRAY" and at not in deltas]
    rows = max(1, min(_BODY_BATCH_ROWS, allowance.limit_bytes // max(1, sum(deltas.values()))))
    unit = _int96_unit(pa.BufferReader(body), metadata)
    file = pq.ParquetFile(
        pa.BufferReader(body), metadata=metadata, read_dictionary=texts, coerce_int96_timestamp_unit=unit
    )
    for number in range(metadata.num_row_groups):
        if deltas:
            batches = file.iter_batches(rows, [number], use_threads=False)
        else:
            batches = file.read_row_group(number, use_threads=False).to_batches()
        for batch in batches:
            spend_and_validate(batch, allowance)
            yield batch


@dataclass
class _Pages:
    """The sums over the pages of one column, in all row groups."""

    inflated_bytes: int = 0
    values: int = 0
    largest_delta_bytes: int = 0
    """The largest page of delta-encoded strings, any value of which can be as long as the page."""

    def spelled_out_bytes(self, column: pq.ColumnSchema) -> int:
        width: int = _VALUE_BYTES.get(column.physical_type, max(column.length, 8))
        if column.max_repetition_level:  # One row of a list can hold every value, so no batch is small enough.
            width = max(width, self.largest_delta_bytes)
        return self.values * width


def _measure_pages(body: bytes, column_count: int) -> list[_Pages]:
    """What the pages will really inflate to.

    The footer says so too, but Arrow goes by the pages' own headers, which it does not show. The footer is read here
    as well, since asking Arrow about a malformed column chunk aborts the process.
    """
    if (footer_bytes := int.from_bytes(body[-8:-4], "little")) > _FOOTER_BYTES_MAX:
        raise TooLargeError(f"the Parquet footer is larger than the limit of {format_size(_FOOTER_BYTES_MAX)}")
    cursor = ThriftReader(body, len(body) - 8 - footer_bytes)
    columns = [_Pages() for _ in range(column_count)]
    count = 0
    try:
        for group in cursor.struct()[_ROW_GROUPS]:
            for pages, chunk in zip(columns, group[_CHUNKS], strict=True):
                metadata = chunk[_CHUNK_METADATA]
                start = metadata[_FIRST_DATA_PAGE]
                if 0 < metadata.get(_DICTIONARY_PAGE, 0) < start:
                    start = metadata[_DICTIONARY_PAGE]
                cursor.position = start
                while start > 0 and cursor.position < start + metadata[_CHUNK_BYTES] and count <= _PAGES_MAX:
                    _add_page(pages, cursor)
                    count += 1
    except (LookupError, ValueError, TypeError) as error:
        raise InvalidInputError(f"the Parquet file is malformed near byte {cursor.position}: {error!r}") from None
    if count > _PAGES_MAX:
        raise TooLargeError(f"the Parquet file has more than the limit of {_PAGES_MAX} pages")
    return columns


def _add_page(pages: _Pages, cursor: ThriftReader) -> None:
    header = cursor.struct()
    inflated = _size(header[_INFLATED_BYTES])
    stored = _size(header[_STORED_BYTES])
    pages.inflated_bytes += max(inflated, stored)
    cursor.position += stored
    for version, encoding in _ENCODING_OF_DATA_PAGE.items():
        if version in header:
            pages.values += _size(header[version][_VALUES])
            if header[version][encoding] in _DELTA_STRING_ENCODINGS:
                pages.largest_delta_bytes = max(pages.largest_delta_bytes, inflated, stored)


def _size(number: int) -> int:
    if not 0 <= number < 2**31:
        raise ValueError(f"a size of {number}")
    return number


def _int96_unit(source: io.BufferedIOBase | pa.NativeFile, metadata: pq.FileMetaData) -> str:
    """The unit that loses nothing of the old INT96 timestamps, which Spark, Hive and Impala write.

    They hold a day and its nanoseconds. Arrow reads them into 64 bits of one unit, and says nothing if that wraps the
    year around or drops digits.
    """
    paths = [column.path for column in metadata.schema if column.physical_type == "INT96"]
    if not paths:
        return "ns"

    def ticks(unit: str) -> Iterator[pa.Array]:
        file = pq.ParquetFile(source, metadata=metadata, pre_buffer=False, coerce_int96_timestamp_unit=unit)
        for batch in file.iter_batches(_FILE_BATCH_ROWS, columns=paths, use_threads=False):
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
