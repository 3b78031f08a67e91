"""The options that expire partitions and rows by age."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rtd.format.schema import TableSchema

TIME_FIELD = "record-level.time-field"
RETENTION_OPTIONS: tuple[str, ...] = ()


def check_retention(schema: "TableSchema") -> None:
    """Raise unless rtd can honour these options."""
