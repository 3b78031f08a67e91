"""Conditions that change no answer, but let a scan skip rows.

Where a column meets a value of a finer type, DuckDB casts the column, and such a filter does not reach the scan. So a
second one is added, which follows from the first and leaves the column bare.
"""

import re

from rtd.pgwire import types
from rtd.pgwire.dialect import numeric
from rtd.pgwire.dialect.casts import convert
from rtd.pgwire.dialect.typed import INTEGERS, Value

_COLUMN = re.compile(r'"[^"]+"\."[^"]+"')
_VARYING = re.compile(r'"\."|\{\d+\}|_item|SELECT |random|\bOVER\b')
_MIRRORED = {"=": "=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}


def implied(symbol: str, left: Value, right: Value, time_zone: str) -> list[str]:
    """What must hold of a column if `left symbol right` does. Each is null just where that is."""
    if symbol not in _MIRRORED:
        return []
    if not _COLUMN.fullmatch(left.sql):
        symbol, left, right = _MIRRORED[symbol], right, left
    if not _COLUMN.fullmatch(left.sql) or _VARYING.search(right.sql):
        return []
    if (ends := _ends(left, right, time_zone)) is None:
        return []
    low, high = f"{left.sql} >= {ends[0]}", f"{left.sql} <= {ends[1]}"
    return {"=": [low, high], ">": [low], "<": [high]}[symbol[0]]


def _ends(column: Value, value: Value, time_zone: str) -> tuple[str, str] | None:
    """Values of the column's own type, at least as far out as any of its values that is next to `value`."""
    if column.type in (types.DATE, types.TIMESTAMP) and value.type is types.TIMESTAMPTZ:
        # A change of a zone's offset moves its clocks by a day at most.
        slack = f"to_hours({0 if time_zone == 'UTC' else 24})"
        low, high = (f"CAST(CAST({value.sql} AS TIMESTAMP) {sign} {slack} AS {column.type.duckdb})" for sign in "-+")
        return low, high
    if column.type in (*INTEGERS, types.NUMERIC) and value.type is types.NUMERIC:
        own = convert(column, types.NUMERIC)
        is_finer = column.type in INTEGERS or value.scale > own.scale
        if is_finer and value.precision - value.scale < own.precision - own.scale:
            kind = column.type.duckdb if column.type in INTEGERS else numeric.decimal_type(own.precision, own.scale)
            return f"CAST({value.sql} AS {kind})", f"CAST({value.sql} AS {kind})"
    return None
