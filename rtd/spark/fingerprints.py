"""A checksum of rows that depends neither on their order nor on how they are batched."""

import numpy as np
import pyarrow as pa

from rtd.format.buckets import hash_rows
from rtd.format.types import type_from_arrow


def fingerprint(rows: pa.RecordBatch) -> int:
    """The fingerprint of several batches is the sum of theirs."""
    return rows.num_rows + _of_columns(rows.columns)  # type: ignore[no-any-return]


def _of_columns(columns: list[pa.Array]) -> int:
    """Flat values are hashed row by row. The members of a nested column count as rows of their own."""
    total = 0
    flat = []
    for column in columns:
        if pa.types.is_map(column.type):
            column = column.cast(pa.list_(pa.struct([column.type.key_field, column.type.item_field])))
        if pa.types.is_struct(column.type):
            total += _of_columns(column.flatten())
            flat.append(column.is_valid())
        elif pa.types.is_nested(column.type):
            total += _of_columns([column.flatten()])
            flat.append(column.value_lengths())
        elif not pa.types.is_null(column.type):
            kind = type_from_arrow(column.type)
            flat.append(column if column.type == kind.arrow else column.cast(kind.arrow))
    if flat and len(flat[0]):
        total += int(hash_rows(flat, [type_from_arrow(column.type) for column in flat]).sum(dtype=np.int64))
    return total
