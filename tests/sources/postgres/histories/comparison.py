"""A table's rows as `select *` gives them and as rtd does, in one form. It shares no code with the mirror."""

import struct
from collections import Counter
from datetime import UTC, datetime
from typing import NamedTuple

import pyarrow as pa
from psycopg import DataError, postgres
from psycopg.adapt import Transformer
from psycopg.pq import Format

_TYPED = ("bool", "int2", "int4", "int8", "oid", "float4", "float8", "date", "timestamp", "timestamptz", "bytea")
_ARRAYS = ("int4", "int8", "text")
_LOADED = {postgres.types[name].oid for name in _TYPED} | {postgres.types[name].array_oid for name in _ARRAYS}
_TEXT, _NUMERIC, _REAL = (postgres.types[name] for name in ("text", "numeric", "float4"))


class UnfitError(Exception):
    """rtd's types cannot hold the table."""


class Rows(NamedTuple):
    """Values are spelled by `repr`, so that 1, 1.0 and "1" differ."""

    names: list[str]
    rows: Counter


def select_all(connection, table, left_out, key=()):
    """Read a table without its generated columns, and without those that are named in `left_out`.

    `key` has the rtd table's key, in which a floating-point number or an array is promised as text.
    """
    cursor = connection.execute(f"SELECT * FROM {table}")
    types = {column.name: column.type for column in table.stored if column.name not in left_out}
    if not types:
        raise UnfitError
    columns = {}
    for place, column in enumerate(cursor.description):
        if column.name in types:
            load = _loader(connection, column, types[column.name], is_key=column.name in key)
            texts = (cursor.pgresult.get_value(row, place) for row in range(cursor.rowcount))
            columns[column.name] = [None if text is None else load(text) for text in texts]
    return _rows(columns)


def from_arrow(body):
    return _rows(pa.ipc.open_stream(body).read_all().to_pydict())


def difference(ours, theirs):
    """Say how rtd's rows differ from PostgreSQL's, or return None."""
    if ours.names != theirs.names:
        return f"rtd has the columns {ours.names}, and PostgreSQL has {theirs.names}"
    if ours.rows == theirs.rows:
        return None
    lines = [f"rtd has {ours.rows.total()} rows of {ours.names}, and PostgreSQL has {theirs.rows.total()}"]
    for side, extra in (("rtd", ours.rows - theirs.rows), ("PostgreSQL", theirs.rows - ours.rows)):
        for row in sorted(extra.elements())[:3]:
            lines.append(f"  only in {side} (of {extra.total()}): {', '.join(value[:60] for value in row)}")
    return "\n".join(lines)


def _loader(connection, column, declared, *, is_key):
    """The driver parses the types that rtd has too. Any other value is the text that PostgreSQL prints."""
    oid = column.type_code
    if is_key and (declared in ("real", "double precision") or declared.endswith("[]")):
        oid = _TEXT.oid
    elif oid not in _LOADED and not (oid == _NUMERIC.oid and column.precision):
        oid = _TEXT.array_oid if declared.endswith("[]") else _TEXT.oid
    loader = Transformer(connection).get_loader(oid, Format.TEXT)

    def load(text):
        try:
            value = loader.load(text)
        except DataError as error:  # Python has no infinite date either.
            raise UnfitError from error
        if oid == _NUMERIC.oid and value.is_nan():
            raise UnfitError
        return struct.unpack("f", struct.pack("f", value))[0] if oid == _REAL.oid else value

    return load


def _rows(columns):
    return Rows(list(columns), Counter(zip(*(map(_spell, values) for values in columns.values()), strict=True)))


def _spell(value):
    if isinstance(value, datetime):
        return str(value.astimezone(UTC) if value.tzinfo else value)
    return repr(value)
