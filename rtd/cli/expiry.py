"""Telling a person how many rows an alter's retention options would drop, before they are set."""

import time
from collections import Counter
from collections.abc import Collection
from typing import Any

import pyarrow as pa

from rtd.cli.terminal import confirm, count_to_ask, rows_in_words
from rtd.client.blocking import BlockingTable
from rtd.client.schemas import schema_described_by
from rtd.format.ages import older_than, partition_time_ms
from rtd.format.alteration import altered
from rtd.format.binary_row import encode_row
from rtd.format.retention import (
    PARTITION_LIFETIME,
    RETENTION_OPTIONS,
    ROW_LIFETIME,
    TIME_FIELD,
    PartitionRetention,
    RowRetention,
    partition_retention,
    row_retention,
)
from rtd.format.schema import TableSchema
from rtd.format.types import Stored, to_stored

_ROW_OPTIONS = {ROW_LIFETIME, TIME_FIELD}
_PARTITION_OPTIONS = set(RETENTION_OPTIONS) - _ROW_OPTIONS


def confirm_expiry(table: BlockingTable, changes: list[dict[str, Any]], keys: Collection[str]) -> None:
    """Ask if the alter, which sets or resets the options `keys`, changes what expires and leaves expiry on."""
    if not set(keys).intersection(RETENTION_OPTIONS):
        return
    before = schema_described_by(table.describe())
    after = altered(before, changes, 0)
    losses = []
    if _ROW_OPTIONS.intersection(keys) and (rows := row_retention(after)):
        count = rows_in_words(_old_rows(table, before, rows))
        losses.append(f"rows older than {after.raw_options[ROW_LIFETIME]} ({count} now)")
    if _PARTITION_OPTIONS.intersection(keys) and (partitions := partition_retention(after)):
        if partitions.goes_by_values:
            count = rows_in_words(_rows_of_old_partitions(table, after, partitions))
        else:  # Only the daemon knows when each file was written.
            count = f"up to {rows_in_words(count_to_ask(table))}"
        losses.append(f"partitions older than {after.raw_options[PARTITION_LIFETIME]} ({count} now)")
    if losses:
        confirm(f"From now on, {table.name} will drop {' and '.join(losses)}. Go on?", yes=False)


def _old_rows(table: BlockingTable, before: TableSchema, retention: RowRetention) -> int | None:
    """The same alter may add, rename or widen the time column, and then it cannot be counted by beforehand."""
    if before.by_name.get(retention.column.name) != retention.column:
        return None
    return count_to_ask(table, older_than(retention.column, int(time.time()) - retention.lifetime_s))


def _rows_of_old_partitions(table: BlockingTable, schema: TableSchema, retention: PartitionRetention) -> int:
    """Dates are read in this machine's time zone, which may put one partition on the other side than the daemon's."""
    names = list(schema.partition_keys)
    counts: Counter[tuple[Stored, ...]] = Counter()
    for batch in table.scan(columns=names):
        groups = pa.table(batch).group_by(names).aggregate([([], "count_all")]).combine_chunks()
        for group in groups.to_batches():
            *values, sizes = map(to_stored, group.columns)
            counts.update(dict(zip(zip(*values, strict=True), sizes, strict=True)))
    types = [field.type for field in schema.partition_fields]
    cutoff_ms = 1000 * (time.time() - retention.lifetime_s)
    times = {values: partition_time_ms(schema, retention, encode_row(values, types)) for values in counts}
    return sum(counts[values] for values, time_ms in times.items() if time_ms is not None and time_ms < cutoff_ms)
