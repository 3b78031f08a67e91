"""A parsed filter, and the cache of them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

import pyarrow as pa

from rtd.errors import InvalidInputError, TooLargeError
from rtd.filters.nodes import TRUE, Node, all_of
from rtd.format.schema import TableSchema
from rtd.format.stats import Bounds
from rtd.format.types import Field, Stored

LENGTH_MAX = 2**20
_SHORT_LENGTH_MAX = 2**11


@dataclass(frozen=True)
class Predicate:
    """A condition on rows. Immutable, picklable and safe to share between threads."""

    _root: Node

    @cached_property
    def columns(self) -> frozenset[str]:
        return frozenset(self._root.columns)

    def __and__(self, other: "Predicate") -> "Predicate":
        return Predicate(all_of([self._root, other._root]))

    def mask(self, rows: pa.RecordBatch | pa.Table) -> pa.Array | pa.ChunkedArray:
        """True, false or null for each row; only true keeps it. Never raises on data."""
        if isinstance(rows, pa.Table):
            needed = rows.select(list(self.columns)) if self.columns else rows
            return pa.chunked_array([self.mask(batch) for batch in needed.to_batches()], pa.bool_())
        mask = self._root.evaluate(rows)
        return pa.repeat(mask, rows.num_rows) if isinstance(mask, pa.Scalar) else mask

    def may_match(self, bounds: Mapping[str, Bounds]) -> bool:
        """False only if no row within the bounds can match. An absent column may hold anything."""
        return self._root.may_match(bounds)

    def restricted_to(self, columns: Collection[str]) -> "Predicate | None":
        """A predicate over just those columns that this one implies, or None if it says nothing about them."""
        root = self._root.restricted_to(frozenset(columns))
        return None if root is TRUE else Predicate(root)

    def candidates(self, column: str) -> frozenset[Stored] | None:
        """The values that a matching row must have in a column, `None` among them for null; or None if any may do."""
        return self._root.candidates(column)


def parse_filter(text: str, schema: TableSchema) -> Predicate:
    """Blank text keeps every row. Raises `InvalidInputError`. A very long text takes seconds, so use a thread."""
    if len(text) > LENGTH_MAX:
        raise TooLargeError(f"the filter is longer than the limit of {LENGTH_MAX} characters")
    return (_parse_short if len(text) <= _SHORT_LENGTH_MAX else _parse_long)(text, schema.fields)


def _parse(text: str, fields: tuple[Field, ...]) -> Predicate:
    if not text.strip():
        return Predicate(TRUE)
    # sqlglot is slow to import, and many processes never see a filter.
    from rtd.filters.binding import bind
    from rtd.filters.syntax import parse

    return Predicate(bind(parse(text), fields))


# Two caches, so that long filters cannot hold much memory.
_parse_short = lru_cache(maxsize=256)(_parse)
_parse_long = lru_cache(maxsize=2)(_parse)


def is_valid_filter(text: str, schema: TableSchema) -> bool:
    """Tell whether a filter that was translated from another engine's can be used.

    Some values have no spelling in a filter, such as the year 10000, and filters have a limit to their size.
    """
    try:
        parse_filter(text, schema)
    except InvalidInputError:
        return False
    return True
