"""Letting a small source narrow the scan of a large target.

`rtd.sql.narrowing` does that only for a source that is a table. So one that is a query is run first, and if it has few
rows, they take its place.
"""

import re
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from rtd.sql.names import quote
from rtd.sql.statement import StatementError
from rtd.sql.writing.execution import Execution
from rtd.sql.writing.syntax import Change
from rtd.sql.writing.tokens import Reader, Tokens, spelled, tokenize, words
from rtd.units import MIB

SMALL_SOURCE = "rtd small source"
TARGET_ROWS_MIN = 10_000
"""A smaller target is read sooner than its source is tried."""

_ROWS_MAX = 1024
_BYTES_MAX = 4 * MIB
_NO_ALIASES = ("AT", "TABLESAMPLE", "PIVOT", "UNPIVOT")
# DuckDB's other types come back from Arrow as different ones.
_SAME_IN_ARROW = re.compile(
    r"(BOOLEAN|(TINY|SMALL|BIG)INT|INTEGER|FLOAT|DOUBLE|DECIMAL\([0-9, ]+\)|VARCHAR|BLOB"
    r"|DATE|TIME|TIMESTAMP( WITH TIME ZONE)?)(\[\])*"
)


class SmallSource(NamedTuple):
    change: Change
    """The statement, with `SMALL_SOURCE` as its source."""
    rows: pa.Table


def is_table(change: Change) -> bool:
    """Whether the source is one table, whose rows are the same however often they are read."""
    if _sole_alias(change.source) is None or "(" in words(change.source):
        return False
    return not change.ctes or change.source[0].name == SMALL_SOURCE


async def small_source(change: Change, execution: Execution) -> SmallSource | None:
    """`None` if the source is to stay as it is."""
    alias = _sole_alias(change.source)
    source = spelled(change.source)
    if alias is None or is_table(change) or "COLLATE" in (execution.ctes + source).upper():
        return None
    query = f'SELECT *, typeof(COLUMNS(*)) AS "rtd type \\0" FROM {source} LIMIT {_ROWS_MAX + 1}'
    batches = []
    try:
        async with execution.open(query) as result:
            async for batch in result:
                batches.append(batch)
                if sum(part.nbytes for part in batches) > _BYTES_MAX:
                    return None
    except StatementError:  # It may refer to the target. If it is wrong, the statement's own query will say so.
        return None
    found = pa.Table.from_batches(map(execution.hold, batches), result.schema)
    width = found.num_columns // 2
    if not 0 < found.num_rows <= _ROWS_MAX:
        return None
    if not all(_SAME_IN_ARROW.fullmatch(kind[0].as_py()) for kind in found.columns[width:]):
        return None
    tokens = tokenize(f"{quote(SMALL_SOURCE)} AS {quote(alias)}")
    return SmallSource(replace(change, source=tokens), found.select(range(width)))


def _sole_alias(source: Tokens) -> str | None:
    """The name of the source, if it is one table, call or subquery with nothing but an alias after it."""
    reader = Reader(source)
    alias = reader.take().name if reader.peek().name else None
    if alias and reader.accept("."):
        alias = reader.take().name
    reader.accept("(")
    if reader.accept("AS") or (reader.peek().name and not reader.sees(*_NO_ALIASES)):
        alias = reader.take().name
        reader.accept("(")
    return alias if reader.is_done else None
