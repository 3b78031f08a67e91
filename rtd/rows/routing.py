"""Which partition and bucket each row belongs to."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.errors import TooLargeError
from rtd.format.binary_row import EMPTY_ROW, encode_row
from rtd.format.buckets import BucketId, bucket_number, bucket_numbers, partition_folders
from rtd.format.schema import TableSchema
from rtd.format.types import DataType, Field, Stored, as_stored, to_stored
from rtd.format.words import as_arrow, is_bytes
from rtd.rows.batches import concat
from rtd.rows.keys import Key
from rtd.rows.order import Indices, firsts, groups

PARTITIONS_MAX = 10_000
KEY_BYTES_MAX = 16 * 1024
_FOLDER_BYTES_MAX = 255  # A local disk allows no longer name.
_PATH_BYTES_MAX = 512  # This leaves half of an S3 key to the warehouse, the table and the file.
_SPELLED_BYTES_MAX = 41  # No number or time takes more as text. The longest is a decimal.
_ESCAPED_BYTES = 3  # Escaping turns one byte into at most so many.


class Routes(NamedTuple):
    order: Indices | None
    """The row numbers, bucket by bucket, or `None` if the rows lie so already."""
    buckets: list[tuple[BucketId, slice]]
    """Each bucket, and its part of that order."""


def route(rows: pa.RecordBatch, schema: TableSchema) -> Routes:
    """Group rows by bucket, keeping their order within each. Only the partition and bucket-key columns are read."""
    count = rows.num_rows
    buckets = schema.options.buckets
    fields = schema.bucket_fields
    if not count:
        return Routes(None, [])
    if count == 1 or (buckets <= 1 and not schema.partition_keys):
        return Routes(None, [(_bucket_of_first(rows, schema), slice(0, count))])
    if buckets > 1:
        columns = [rows.column(field.name) for field in fields]
        numbers = bucket_numbers(columns, [field.type for field in fields], buckets)
    else:
        numbers = np.zeros(count, np.uint32)
    if schema.partition_keys:
        partition_columns = [rows.column(name) for name in schema.partition_keys]
        order, starts = groups([*partition_columns, as_arrow(numbers.view(np.int32))])
    else:  # NumPy sorts narrow integers by counting.
        narrow = numbers.astype(np.min_scalar_type(buckets - 1))
        order = np.argsort(narrow, kind="stable")
        starts = np.flatnonzero(firsts(narrow[order]))
    leaders = order[starts]
    cuts = [*starts.tolist(), count]
    ids = map(BucketId, _partitions(rows, schema, leaders), numbers[leaders].tolist())
    return Routes(order if len(starts) > 1 else None, list(zip(ids, map(slice, cuts, cuts[1:]), strict=True)))


def route_keys(keys: Iterable[Key], schema: TableSchema) -> dict[BucketId, list[Key]]:
    """Group a few primary keys by bucket. For so few, Python is quicker than the fixed cost of NumPy's calls."""
    buckets = schema.options.buckets
    partition_places = [schema.primary_keys.index(name) for name in schema.partition_keys]
    partition_types = [field.type for field in schema.partition_fields]
    hashed_places = [schema.primary_keys.index(field.name) for field in schema.bucket_fields]
    hashed_types = [field.type for field in schema.bucket_fields]
    routes: dict[tuple[bytes, int], list[Key]] = {}
    for key in keys:
        partition = encode_row([key[at] for at in partition_places], partition_types) if partition_types else EMPTY_ROW
        number = bucket_number([key[at] for at in hashed_places], hashed_types, buckets) if buckets > 1 else 0
        routes.setdefault((partition, number), []).append(key)
    return {BucketId(*bucket): routed for bucket, routed in routes.items()}


def count_by_bucket(batches: Sequence[pa.RecordBatch], schema: TableSchema) -> dict[BucketId, int]:
    names = list(dict.fromkeys([*schema.partition_keys, *(field.name for field in schema.bucket_fields)]))
    rows = concat([batch.select(names or schema.arrow.names[:1]) for batch in batches])
    return {bucket: place.stop - place.start for bucket, place in route(rows, schema).buckets}


def _bucket_of_first(rows: pa.RecordBatch, schema: TableSchema) -> BucketId:
    def first(fields: Sequence[Field]) -> tuple[list[Stored], list[DataType]]:
        return [as_stored(rows.column(field.name))[0].as_py() for field in fields], [field.type for field in fields]

    buckets = schema.options.buckets
    return BucketId(
        encode_row(*first(schema.partition_fields)) if schema.partition_keys else EMPTY_ROW,
        bucket_number(*first(schema.bucket_fields), buckets) if buckets > 1 else 0,
    )


def _partitions(rows: pa.RecordBatch, schema: TableSchema, at: Indices) -> list[bytes]:
    """The partition of each of the rows at these indices."""
    if not schema.partition_keys:
        return [EMPTY_ROW] * len(at)
    types = [field.type for field in schema.partition_fields]
    columns = [to_stored(rows.column(name).take(at)) for name in schema.partition_keys]
    partitions = list(zip(*columns, strict=True))
    encoded = {values: encode_row(values, types) for values in set(partitions)}
    return [encoded[values] for values in partitions]


def check_key_sizes(rows: pa.RecordBatch, schema: TableSchema) -> None:
    """Refuse very long keys, because keys are copied into manifests and hashed a word at a time."""
    for field in schema.key_fields or schema.bucket_fields:
        if is_bytes(field.type.arrow) and (column := rows.column(field.name)).get_total_buffer_size() > KEY_BYTES_MAX:
            row = pc.index(pc.greater(pc.binary_length(column), KEY_BYTES_MAX), True).as_py()
            if row >= 0:
                raise TooLargeError(f"row {row + 1}, column {field.name!r}: a key has at most {KEY_BYTES_MAX} bytes")


def check_partitions(rows: pa.RecordBatch, schema: TableSchema) -> None:
    """Refuse now what storage would refuse at the commit, when it is too late to tell the writer."""
    if not schema.partition_keys or not rows.num_rows:
        return
    if rows.num_rows <= PARTITIONS_MAX and _paths_surely_fit(rows, schema):
        return
    order, starts = groups([rows.column(name) for name in schema.partition_keys])
    if len(starts) > PARTITIONS_MAX:
        raise TooLargeError(f"the request has {len(starts)} partitions, and the limit is {PARTITIONS_MAX}")
    for row, partition in zip(order[starts].tolist(), _partitions(rows, schema, order[starts]), strict=True):
        sizes = [len(folder.encode()) for folder in partition_folders(schema, partition)]
        if max(sizes) > _FOLDER_BYTES_MAX or sum(sizes) > _PATH_BYTES_MAX:
            raise TooLargeError(
                f"row {row + 1}, column {schema.partition_keys[sizes.index(max(sizes))]!r}: a partition's folder name "
                f"has at most {_FOLDER_BYTES_MAX} bytes, and all of them together {_PATH_BYTES_MAX}"
            )


def _paths_surely_fit(rows: pa.RecordBatch, schema: TableSchema) -> bool:
    """Judge by the longest values alone, which spares most requests a look at each of their partitions."""
    sizes = []
    for name in schema.partition_keys:
        column = rows.column(name)
        longest = _SPELLED_BYTES_MAX
        if is_bytes(column.type):
            longest = pc.max(pc.binary_length(column)).as_py() or 0
        longest = max(longest, len(schema.options.default_partition.encode()))
        sizes.append(_ESCAPED_BYTES * (len(name.encode()) + longest) + 1)
    return max(sizes) <= _FOLDER_BYTES_MAX and sum(sizes) <= _PATH_BYTES_MAX
