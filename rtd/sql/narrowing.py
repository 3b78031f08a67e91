"""Narrowing one side of a join to the keys of the other.

DuckDB reads the small side of a hash join to its end before it begins the large one. So the keys of every scan that a
link names are noted as they pass, and a scan that begins later is filtered by them. A few keys become a list, which
leads to their buckets and row groups. Many become a range, if the table is ordered or partitioned by the column.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rtd.filters.nodes import FALSE, TRUE, Beyond, ColumnRef, Node, OneOf, all_of
from rtd.format.types import to_stored
from rtd.realtime import TableView
from rtd.sql.joins import Column
from rtd.sql.names import folded
from rtd.sql.parsing import Query

_LISTED_KEYS_MAX = 1024
# A scan that gives more rows than this is no small side, and is watched no further.
_WATCHED_ROWS_MAX = 100_000
# A table this small is read sooner than it is narrowed.
_NARROWED_ROWS_MIN = 1000


class Keys:
    """The values of one column in all the rows that a source gave."""

    def __init__(self) -> None:
        self.is_complete = False
        self.parts: list[pa.Array] = []

    def condition(self, column: ColumnRef, *, is_ordered: bool) -> Node:
        """A condition that every row passes whose column equals one of the keys."""
        if not self.is_complete:
            return TRUE
        if not self.parts:
            return FALSE
        keys = pc.unique(pa.chunked_array(self.parts)).drop_null()
        if len(keys) <= _LISTED_KEYS_MAX:
            values: list[Any] = [value for value in to_stored(keys) if _fits(value, column.type)]
            return OneOf(column, tuple(sorted(values))) if values else FALSE
        if not is_ordered:
            return TRUE
        low, high = to_stored(pa.array(pc.min_max(keys).values(), keys.type))
        bounds = [Beyond(column, low, above=True, inclusive=True), Beyond(column, high, above=False, inclusive=True)]
        return all_of(bound for bound in bounds if _fits(bound.limit, column.type))


class Narrowing:
    """What one source gives to other sources and takes from them. Only the event loop uses it."""

    def __init__(self) -> None:
        self.gives: dict[str, Keys] = defaultdict(Keys)
        self.takes: list[tuple[ColumnRef, Keys]] = []
        self._rows = 0

    def conditions(self, ordered_by: Collection[str]) -> list[Node]:
        """What the scans that have ended say about the rows of this source that can matter."""
        return [keys.condition(column, is_ordered=column.name in ordered_by) for column, keys in self.takes]

    def watch(self, batch: pa.RecordBatch) -> None:
        """Note a batch of the source's only scan."""
        self._rows += batch.num_rows
        for name, keys in list(self.gives.items()):
            if self._rows > _WATCHED_ROWS_MAX or name not in batch.schema.names:
                del self.gives[name]
                keys.parts = []
            else:
                keys.parts.append(batch.column(name))

    def finish(self) -> None:
        """Note that the scan has given its last batch. A recursive query may run it again, with the same rows."""
        for keys in self.gives.values():
            keys.is_complete = True
        self.gives.clear()


def plan_narrowing(query: Query, tables: Mapping[str, pa.Table | TableView]) -> dict[str, Narrowing]:
    """The narrowing of each source of a query, for one run of it."""
    narrowings = {source: Narrowing() for source in tables}
    if not query.links:
        return narrowings
    schemas = {name: rows.schema if isinstance(rows, pa.Table) else rows.schema.arrow for name, rows in tables.items()}
    sizes = {name: rows.estimate_rows() for name, rows in tables.items() if isinstance(rows, TableView)}

    def resolve(column: Column) -> tuple[str, pa.Field] | None:
        found = [
            (number, field)
            for number in column.among
            for field in schemas[query.mentions[number].source]
            if folded(field.name) == column.name
        ]
        if len(found) != 1 or found[0][0] not in column.side:
            return None
        return query.mentions[found[0][0]].source, found[0][1]

    for link in query.links:
        giver = resolve(link.giver)
        taker = resolve(link.taker)
        if not giver or not taker or giver[0] == taker[0] or sizes.get(taker[0], 0) < _NARROWED_ROWS_MIN:
            continue
        if _compare_plainly(giver[1].type, taker[1].type):
            keys = narrowings[giver[0]].gives[giver[1].name]
            narrowings[taker[0]].takes.append((ColumnRef(taker[1].name, taker[1].type), keys))
    for name, rows in tables.items():
        if isinstance(rows, pa.Table):  # DuckDB reads these rows by itself.
            for batch in rows.to_batches():
                narrowings[name].watch(batch)
            narrowings[name].finish()
    return narrowings


def _compare_plainly(one: pa.DataType, other: pa.DataType) -> bool:
    """Whether DuckDB finds two values equal just when their stored values are."""
    if pa.types.is_signed_integer(one) and pa.types.is_signed_integer(other):
        return True
    if pa.types.is_timestamp(one):
        return bool(one == other and one.unit != "ns")
    return bool(one == other and (one in (pa.string(), pa.binary(), pa.date32()) or pa.types.is_decimal128(one)))


def _fits(value: Any, kind: pa.DataType) -> bool:
    """The two sides of a join may be integers of different widths."""
    return not pa.types.is_integer(kind) or bool(-(2 ** (kind.bit_width - 1)) <= value < 2 ** (kind.bit_width - 1))
