"""The time that a partition's values or a row's time column stand for, by the rules of a table's retention."""

import math
from datetime import datetime, timedelta

import pyarrow as pa
import pyarrow.compute as pc

from rtd.format.binary_row import units_per_ms
from rtd.format.buckets import partition_texts, partition_values
from rtd.format.retention import PartitionRetention
from rtd.format.schema import TableSchema
from rtd.format.stats import Bounds
from rtd.format.types import TIMESTAMPS, Field

_EPOCH = datetime(1970, 1, 1)
_YEAR_1_S = (datetime.min - _EPOCH).total_seconds()
_MILLISECONDS_FROM = 10**12
"""Paimon takes a BIGINT for milliseconds from here on, and for seconds below."""


def local_time_ms(moment: datetime) -> int:
    """A time on this machine's wall clock. Where the clocks change it has two readings, and the later deletes less."""
    return round(1000 * max(moment.replace(fold=fold).timestamp() for fold in (0, 1)))


def partition_time_ms(schema: TableSchema, retention: PartitionRetention, partition: bytes) -> float | None:
    """The time that a partition's values spell, or `None` if they spell none. With a null it is infinitely young.

    As in Java, text is read in this machine's time zone, and so is a date. Timestamps are in UTC, as everywhere in rtd.
    """
    values = partition_values(schema, partition)
    columns = [piece for piece in retention.template if isinstance(piece, Field)]
    if any(values[column.name] is None for column in columns):
        return math.inf
    first = values[columns[0].name]
    kind = columns[0].type
    texts = partition_texts(schema, partition)
    try:
        if retention.reads_time_types and len(retention.template) == 1 and isinstance(first, int):
            if kind.root in TIMESTAMPS:
                return first / units_per_ms(kind)
            if kind.root == "DATE":
                return local_time_ms(_EPOCH + timedelta(days=first))
        for column in columns:
            if column.type.root == "DATE" and isinstance(days := values[column.name], int):
                texts[column.name] = (_EPOCH + timedelta(days=days)).date().isoformat()
        text = "".join(piece if isinstance(piece, str) else texts[piece.name] for piece in retention.template)
        moment = retention.formatter.parse(text)
        return None if moment is None else local_time_ms(moment)
    except (ValueError, OverflowError):  # The date is beyond Python's calendar.
        return None


def older_than(column: Field, cutoff_s: int) -> str:
    """The SQL condition for the rows whose time is before the cutoff. A row without a time never meets it."""
    name = '"' + column.name.replace('"', '""') + '"'
    if column.type.root in TIMESTAMPS:
        cutoff = _EPOCH + timedelta(seconds=max(cutoff_s, _YEAR_1_S))
        return f"{name} < TIMESTAMP '{cutoff.isoformat(' ')}'"
    if column.type.root == "BIGINT":
        return f"{name} < {cutoff_s} OR ({name} >= {_MILLISECONDS_FROM} AND {name} < {1000 * cutoff_s})"
    return f"{name} < {cutoff_s}"


def earliest_within(bounds: Bounds, column: Field) -> float:
    """A time in seconds that no row within these bounds is older than."""
    if bounds.nulls == bounds.rows:
        return math.inf
    if not isinstance(bounds.low, int):
        return -math.inf
    if column.type.root in TIMESTAMPS:
        return bounds.low // (1000 * units_per_ms(column.type))
    if bounds.low >= _MILLISECONDS_FROM:
        return bounds.low // 1000
    has_milliseconds = not isinstance(bounds.high, int) or bounds.high >= _MILLISECONDS_FROM
    return min(bounds.low, _MILLISECONDS_FROM // 1000) if has_milliseconds else bounds.low


def earliest_of(values: pa.Array, column: Field) -> float:
    """The earliest of these values of the time column, in seconds."""
    numbers = values.cast(pa.int64())
    if column.type.root == "BIGINT":
        numbers = pc.if_else(pc.greater_equal(numbers, _MILLISECONDS_FROM), pc.divide(numbers, 1000), numbers)
    low: int | None = pc.min(numbers).as_py()
    if low is None:
        return math.inf
    return low // (1000 * units_per_ms(column.type)) if column.type.root in TIMESTAMPS else low
