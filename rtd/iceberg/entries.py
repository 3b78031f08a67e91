"""Describing a bucket's files for Iceberg's manifests."""

from collections import defaultdict

from rtd.format.avro import AvroRecord
from rtd.format.buckets import BucketId, partition_values
from rtd.format.schema import TableSchema
from rtd.format.types import FLOATS
from rtd.iceberg.manifests import Content, Partition
from rtd.iceberg.schemas import encode_bound, value_of
from rtd.lake.file_reader import FileReader


def partition_of(schema: TableSchema, bucket: BucketId) -> Partition:
    values = partition_values(schema, bucket.partition)
    return tuple(value_of(values[column.name], column.type) for column in schema.partition_fields)


def describe_data_file(table_url: str, reader: FileReader, *, may_hide_nan: bool) -> AvroRecord:
    """The fields of a data file's entry. Its figures are those of Paimon's manifest, and so include dead rows.

    With `may_hide_nan`, floats get no bounds. pypaimon gives some even to a column that holds NaN.
    """
    file = reader.file
    figures: dict[str, list[AvroRecord]] = defaultdict(list)
    for column in reader.schema.fields:
        if column.type.is_nested:
            continue
        bounds = reader.bounds(column.name)
        low = value_of(bounds.low, column.type)
        high = value_of(bounds.high, column.type)
        has_bounds = low is not None and high is not None and not (may_hide_nan and column.type.root in FLOATS)
        for name, value in (
            ("value_counts", file.rows),
            ("null_value_counts", bounds.nulls),
            ("nan_value_counts", 0 if has_bounds and column.type.root in FLOATS else None),  # NaN leaves no bounds.
            ("lower_bounds", encode_bound(low, column.type) if has_bounds and low is not None else None),
            ("upper_bounds", encode_bound(high, column.type) if has_bounds and high is not None else None),
        ):
            if value is not None:
                figures[name].append({"key": column.id, "value": value})
    return {
        "content": Content.DATA.value,
        "file_path": f"{table_url}/{reader.path}",
        "file_format": "PARQUET",
        "record_count": file.rows,
        "file_size_in_bytes": file.size,
        **figures,
    }
