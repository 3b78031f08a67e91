"""Parquet files from strangers, where a few bytes can stand for gigabytes."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from rtd.codecs.casting.names import check_column_count
from rtd.codecs.decoding.int96 import exact_unit
from rtd.codecs.decoding.ipc import ARROW_ERRORS
from rtd.codecs.decoding.pages import Pages, survey_pages
from rtd.codecs.decoding.sizes import Allowance, is_flat, spend_and_validate
from rtd.errors import InvalidInputError

_BATCH_ROWS = 1 << 16
_LIST_MAX = 1 << 16
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}


def decode_parquet(body: bytes, allowance: Allowance) -> pa.Table:
    try:
        file = pq.ParquetFile(pa.BufferReader(body), thrift_container_size_limit=_LIST_MAX)
        check_column_count(file.metadata.num_columns)
        is_flat(file.schema_arrow)
        batches = list(_read(body, file.metadata, allowance))
        table = pa.Table.from_batches(batches) if batches else file.schema_arrow.empty_table()
    except ARROW_ERRORS as error:
        raise InvalidInputError(f"the body is not a sound Parquet file: {error}") from None
    return table


def _read(body: bytes, metadata: pq.FileMetaData, allowance: Allowance) -> Iterator[pa.RecordBatch]:
    columns = [metadata.schema.column(at) for at in range(metadata.num_columns)]
    surveys = survey_pages(body, len(columns))
    allowance.check(sum(pages.inflated_bytes for pages in surveys))
    allowance.check(sum(map(_spelled_out_bytes, surveys, columns)))
    deltas = {at: pages.largest_delta_bytes for at, pages in enumerate(surveys) if pages.largest_delta_bytes}
    # As dictionaries, strings can be measured before they are spelled out. Arrow cannot do that for delta encodings,
    # so those come in batches too small to do harm.
    texts = [at for at, column in enumerate(columns) if column.physical_type == "BYTE_ARRAY" and at not in deltas]
    rows = max(1, min(_BATCH_ROWS, allowance.limit_bytes // max(1, sum(deltas.values()))))
    unit = exact_unit(pa.BufferReader(body), metadata)
    file = pq.ParquetFile(
        pa.BufferReader(body), metadata=metadata, read_dictionary=texts, coerce_int96_timestamp_unit=unit
    )
    for number in range(metadata.num_row_groups):
        pieces = file.iter_batches(rows, [number], use_threads=False) if deltas else _whole_group(file, number)
        for batch in pieces:
            spend_and_validate(batch, allowance)
            yield batch


def _spelled_out_bytes(pages: Pages, column: pq.ColumnSchema) -> int:
    width: int = _VALUE_BYTES.get(column.physical_type, max(column.length, 8))
    if column.max_repetition_level:  # One row of a list can hold every value, so no batch is small enough.
        width = max(width, pages.largest_delta_bytes)
    return pages.values * width


def _whole_group(file: pq.ParquetFile, number: int) -> list[pa.RecordBatch]:
    batches: list[pa.RecordBatch] = file.read_row_group(number, use_threads=False).to_batches()
    return batches
