"""A few plain rows to Arrow in one call, since each call into Arrow costs as much as checking a row in Python.

This accepts only what the general rules accept, with the same result. Everything else, errors too, is left to them.
"""

import math
import re
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import partial
from typing import Any

import msgspec
import pyarrow as pa

from rtd.codecs.casting.objects import JsonNumber
from rtd.format.types import INTEGERS, TIMESTAMPS, DataType, Field

_ROWS_MAX = 32
_BEYOND_MICROSECONDS = re.compile(r"\.\d{7}")
_PLAIN_DECIMAL = re.compile(r"-?\d{1,19}(\.\d{1,19})?", re.ASCII)


class _NotPlainError(ValueError):
    """The general rules must read this value."""


class Shortcut:
    """Converts rows of the given fields. It never changes, so any thread may use it."""

    def __init__(self, fields: Sequence[Field], required: Sequence[str]) -> None:
        self._struct = pa.struct([field.arrow for field in fields])
        self._readers = {field.name: _reader(field.type) for field in fields}
        self._required = required

    def batch(self, rows: Sequence[Any]) -> pa.RecordBatch | None:
        """The rows in the table's schema, if they are few, and are dicts of plain values under the exact names."""
        values = self.read(rows)
        return None if values is None else self.joined(values)

    def read(self, rows: Sequence[Any]) -> list[dict[str, Any]] | None:
        """The first half of `batch`: copies of the rows, in which each value has its only reading."""
        if len(rows) > _ROWS_MAX:
            return None
        try:
            return list(map(self._row, rows))
        except (ValueError, KeyError, OverflowError, msgspec.ValidationError):
            return None

    def joined(self, values: list[dict[str, Any]]) -> pa.RecordBatch | None:
        """The second half, for the results of any number of `read`s. None if a value is out of its type's range."""
        try:
            return pa.RecordBatch.from_struct_array(pa.array(values, self._struct))
        except (ValueError, OverflowError):
            return None

    def _row(self, row: Any) -> dict[str, Any]:
        if type(row) is not dict or not row:
            raise _NotPlainError
        for name in self._required:
            if row.get(name) is None:
                raise _NotPlainError
        return {name: self._readers[name](value) for name, value in row.items()}


def _reader(kind: DataType) -> Callable[[Any], Any]:
    if kind.root in TIMESTAMPS and kind.precision <= 6:
        return partial(_timestamp, kind)
    if kind.root == "DECIMAL":
        return partial(_decimal, kind)
    if kind.root == "VARCHAR":
        return partial(_short_text, kind.precision)
    natives = {"STRING": str, "BYTES": bytes, "BOOLEAN": bool} | dict.fromkeys(INTEGERS, int)
    return {"DOUBLE": _double, "DATE": _date}.get(kind.root) or partial(_native, natives.get(kind.root))


def _native(wanted: type | None, value: Any) -> Any:
    if type(value) is wanted or value is None:
        return value
    raise _NotPlainError


def _short_text(length_max: int, value: Any) -> Any:
    return value if type(value) is str and len(value) <= length_max else _native(None, value)


def _double(value: Any) -> Any:
    if type(value) in (JsonNumber, int) and math.isfinite(number := float(value)):
        return number
    return _native(float, value)


def _decimal(kind: DataType, value: Any) -> Any:
    if type(value) in (JsonNumber, int, Decimal) and _PLAIN_DECIMAL.fullmatch(text := str(value)):
        whole, _, fraction = text.lstrip("-0").partition(".")
        if len(whole) <= kind.precision - kind.scale and len(fraction) <= kind.scale:
            return Decimal(text)
    return _native(None, value)


def _date(value: Any) -> Any:
    return msgspec.convert(value, date) if type(value) is str else _native(date, value)


def _timestamp(kind: DataType, value: Any) -> Any:
    # msgspec reads RFC 3339 and nothing else, unlike `fromisoformat`. But it would round further digits away.
    if type(value) is str and not _BEYOND_MICROSECONDS.search(value):
        value = msgspec.convert(value, datetime)
    if type(value) is datetime and not value.microsecond % 10 ** (6 - kind.precision):
        if kind.root == "TIMESTAMP" and value.tzinfo is None:
            return value
        if kind.root == "TIMESTAMP_LTZ" and value.utcoffset() is not None:
            return value.astimezone(UTC)
    return _native(None, value)
