"""Which buckets a filter can match, going by their partition and by the hash of the keys that it names."""

import itertools
import math
from collections.abc import Iterable

import pyarrow as pa

from rtd.filters import Predicate
from rtd.format.bounds import Bounds
from rtd.format.buckets import BucketId, bucket_numbers
from rtd.format.partitions import partition_values
from rtd.format.schema import TableSchema
from rtd.format.types import FLOATS, from_stored
from rtd.lake.version import Version

_KEYS_MAX = 10_000


def matching_buckets(
    buckets: Iterable[BucketId], version: Version, schema: TableSchema, predicate: Predicate | None
) -> list[BucketId]:
    if predicate is None:
        return list(buckets)
    numbers = _bucket_numbers(schema, predicate)
    count = schema.options.buckets
    # A partition that was written before a rescale has its keys in other buckets.
    buckets = [
        b
        for b in buckets
        if numbers is None or b.bucket in numbers or version.bucket(b).total_buckets not in (count, None)
    ]
    partitions = {partition for partition in {b.partition for b in buckets} if _may_match(schema, partition, predicate)}
    return [bucket for bucket in buckets if bucket.partition in partitions]


def _may_match(schema: TableSchema, partition: bytes, predicate: Predicate) -> bool:
    values = partition_values(schema, partition)
    if values and predicate.columns and predicate.columns <= values.keys():
        row = pa.record_batch({name: from_stored([value], schema.field(name).type) for name, value in values.items()})
        return bool(predicate.mask(row)[0].as_py())
    return predicate.may_match({name: Bounds(value, value, int(value is None), 1) for name, value in values.items()})


def is_settled_by_partition(schema: TableSchema, predicate: Predicate) -> bool:
    """Whether every row of a matching bucket passes the filter."""
    return bool(predicate.columns) and predicate.columns <= set(schema.partition_keys)


def _bucket_numbers(schema: TableSchema, predicate: Predicate) -> set[int] | None:
    options = schema.options
    fields = schema.bucket_fields
    if options.buckets < 2 or options.bucket_function != "default":
        return None
    choices = []
    for field in fields:
        values = None if field.type.is_nested or field.type.root in FLOATS else predicate.candidates(field.name)
        if values is None:
            return None
        choices.append(values)
    if math.prod(map(len, choices)) > _KEYS_MAX:
        return None
    keys = list(itertools.product(*choices))
    columns = [from_stored([key[at] for key in keys], field.type) for at, field in enumerate(fields)]
    return set(bucket_numbers(columns, [field.type for field in fields], options.buckets).tolist()) if keys else set()
