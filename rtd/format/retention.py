"""The options that expire partitions and rows by age."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rtd.errors import InvalidInputError
from rtd.format.date_patterns import DEFAULT_PATTERN, DatePattern
from rtd.format.option_values import integer, lifetime, read_option
from rtd.format.types import INTEGERS, TEXTS, TIMESTAMPS, Field
from rtd.units import parse_option_duration

if TYPE_CHECKING:
    from rtd.format.schema import TableSchema

PARTITION_LIFETIME = "partition.expiration-time"
ROW_LIFETIME = "record-level.expire-time"
TIME_FIELD = "record-level.time-field"
TIME_FIELD_TYPES = ("INT", "BIGINT", *TIMESTAMPS)
_CHECK_INTERVAL = "partition.expiration-check-interval"
_STRATEGY = "partition.expiration-strategy"
_MAX_NUM = "partition.expiration-max-num"
_BATCH_SIZE = "partition.expiration-batch-size"
_FORMATTER = "partition.timestamp-formatter"
_PATTERN = "partition.timestamp-pattern"

RETENTION_OPTIONS: tuple[str, ...] = (
    PARTITION_LIFETIME,
    _CHECK_INTERVAL,
    _STRATEGY,
    _MAX_NUM,
    _BATCH_SIZE,
    _FORMATTER,
    _PATTERN,
    ROW_LIFETIME,
    TIME_FIELD,
)


@dataclass(frozen=True)
class PartitionRetention:
    """How long a table keeps its partitions, and how it tells their age."""

    lifetime_s: float
    check_interval_s: float
    count_max: int
    """How many partitions one check may drop."""
    goes_by_values: bool
    """If not, a partition is as old as its newest file."""
    template: tuple[str | Field, ...]
    """The columns and the text between them that together spell a partition's time."""
    formatter: DatePattern
    reads_time_types: bool
    """Whether a `DATE` or `TIMESTAMP` value counts as the time that it is.

    Java parses its own spelling of them instead, which for a `DATE` is a number that never fits. Such a table has kept
    all of its partitions so far, and rtd must not begin to drop them. So this holds only for tables that rtd created.
    """


@dataclass(frozen=True)
class RowRetention:
    """How long a table keeps its rows, and the column that tells their age."""

    lifetime_s: int
    column: Field


def wants_retention(schema: "TableSchema") -> bool:
    """Whether the options ask for anything to expire, be they right or wrong."""
    return PARTITION_LIFETIME in schema.raw_options or ROW_LIFETIME in schema.raw_options


def check_retention(schema: "TableSchema") -> None:
    """Raise unless rtd can honour these options."""
    partition_retention(schema)
    row_retention(schema)


def partition_retention(schema: "TableSchema") -> PartitionRetention | None:
    """`None` if partitions do not expire. Raises `InvalidInputError` if an option is wrong."""
    lifetime_s = read_option(schema.raw_options, PARTITION_LIFETIME, lifetime, None)
    check_interval_s = read_option(schema.raw_options, _CHECK_INTERVAL, parse_option_duration, 3600.0)
    count_max = read_option(schema.raw_options, _MAX_NUM, integer(1), 100)
    # This one bounds Java's memory, and is only checked. rtd drops all of the partitions in one snapshot.
    read_option(schema.raw_options, _BATCH_SIZE, integer(1), None)
    goes_by_values = read_option(schema.raw_options, _STRATEGY, _is_values_time, True)
    if lifetime_s is not None and not schema.partition_keys:
        raise InvalidInputError(f"the option {PARTITION_LIFETIME} needs a table with partitions")
    formatter = DEFAULT_PATTERN
    template: tuple[str | Field, ...] = schema.partition_fields[:1]
    if goes_by_values:
        formatter = read_option(schema.raw_options, _FORMATTER, DatePattern.of, formatter)
        template = read_option(schema.raw_options, _PATTERN, lambda text: _template(text, schema), template)
    if lifetime_s is None:
        return None
    is_ours = schema.options.identity is not None
    retention = PartitionRetention(
        lifetime_s, check_interval_s, count_max, goes_by_values, template, formatter, is_ours
    )
    if goes_by_values:
        _check_time_columns(retention)
    return retention


def row_retention(schema: "TableSchema") -> RowRetention | None:
    """`None` if rows do not expire. Raises `InvalidInputError` if an option is wrong."""
    lifetime_s = read_option(schema.raw_options, ROW_LIFETIME, lifetime, None)
    column = read_option(schema.raw_options, TIME_FIELD, schema.field, None)
    if column and column.type.root not in TIME_FIELD_TYPES:
        raise InvalidInputError(
            f"option {TIME_FIELD}: column {column.name!r} must be an INT, a BIGINT or a timestamp, not {column.type}"
        )
    if lifetime_s is None:
        return None
    if column is None:
        raise InvalidInputError(f"the option {ROW_LIFETIME} needs {TIME_FIELD}, the column that has each row's time")
    if not schema.primary_keys:
        raise InvalidInputError(f"the option {ROW_LIFETIME} needs a primary key; an append table expires by partition")
    return RowRetention(int(lifetime_s), column)


def _is_values_time(text: str) -> bool:
    if text not in ("values-time", "update-time"):
        raise ValueError(f"{text!r} is not one of values-time, update-time")
    return text == "values-time"


def _template(text: str, schema: "TableSchema") -> tuple[str | Field, ...]:
    """Split text such as `$day $hour:00:00`. As in Java, the longest name that fits a `$` is meant."""
    names = sorted(schema.partition_keys, key=len, reverse=True)
    pieces = re.split(rf"\$({'|'.join(map(re.escape, names))})", text) if names else [text]
    if len(pieces) == 1 or any("$" in between for between in pieces[::2]):
        raise ValueError(f"{text!r} must name partition columns, and nothing else, by a $ before each")
    return tuple(schema.field(piece) if at % 2 else piece for at, piece in enumerate(pieces) if piece)


def _check_time_columns(retention: PartitionRetention) -> None:
    """Refuse settings under which no partition could ever expire."""
    hint = f"set {_PATTERN} and {_FORMATTER}, or {_STRATEGY}=update-time"
    for column in retention.template:
        if isinstance(column, str):
            continue
        root = column.type.root
        if root == "DATE" and not retention.reads_time_types:
            raise InvalidInputError(
                f"option {PARTITION_LIFETIME}: Paimon reads no time from the DATE column {column.name!r}, "
                f"and so neither does rtd in a table that another engine created; set {_STRATEGY}=update-time"
            )
        is_alone = len(retention.template) == 1
        is_bare_number = root in INTEGERS and retention.formatter is DEFAULT_PATTERN
        if is_alone and (is_bare_number or root not in (*TEXTS, *INTEGERS, "DATE", *TIMESTAMPS)):
            raise InvalidInputError(
                f"option {PARTITION_LIFETIME}: the {root} column {column.name!r} does not spell a date; {hint}"
            )
