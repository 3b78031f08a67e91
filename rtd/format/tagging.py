"""The options that make and remove tags by age."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rtd.format.schema import TableSchema

TAGGING_OPTIONS: tuple[str, ...] = ()


def check_tagging(schema: "TableSchema") -> None:
    """Raise unless rtd can honour these options."""
