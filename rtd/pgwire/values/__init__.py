"""Values in PostgreSQL's text and binary formats: rows of results, parameters, and COPY in both directions.

Nothing here does I/O, and any thread may call it. Bad input raises a `StatementError` with PostgreSQL's SQLSTATE.
"""

import struct
from collections.abc import Mapping, Sequence

import pyarrow as pa

from rtd.pgwire.types import Column, PgType

# SKELETON: the whole file. The signatures are the contract.


def encode_rows(rows: pa.RecordBatch, columns: Sequence[Column], binary: Sequence[bool], time_zone: str) -> bytes:
    """One whole DataRow message for each row. Each array is cast to its column's type if need be."""
    messages = []
    for row in zip(*(array.to_pylist() for array in rows.columns), strict=True):
        cells = [None if v is None else ("ft"[v] if isinstance(v, bool) else str(v)).encode() for v in row]
        body = b"".join(struct.pack("!i", -1 if cell is None else len(cell)) + (cell or b"") for cell in cells)
        messages.append(b"D" + struct.pack("!ih", len(body) + 6, len(cells)) + body)
    return b"".join(messages)


def decode_parameter(data: bytes | None, kind: PgType, binary: bool, time_zone: str) -> object:
    """A Python value that DuckDB binds, and that `CAST($1 AS <kind.duckdb>)` turns into exactly what was sent.

    A numeric is a `Decimal`, or a float if it is not finite. An array is a list.
    """
    return data if data is None else data.decode()


class CopyOptions:
    """The options of a COPY, checked."""

    is_binary = False

    @classmethod
    def of(cls, options: Mapping[str, str | Sequence[str] | None]) -> "CopyOptions":
        """Names are in lower case, as in `format`, `header` and `force_null`. One without a value has `None`."""
        return cls()


class CopyEncoder:
    """The whole CopyData messages of one COPY TO: `start`, then `encode` for each batch, then `finish`."""

    def __init__(self, columns: Sequence[Column], options: CopyOptions, time_zone: str) -> None:
        pass

    def start(self) -> bytes:
        raise NotImplementedError

    def encode(self, rows: pa.RecordBatch) -> bytes:
        raise NotImplementedError

    def finish(self) -> bytes:
        raise NotImplementedError


class CopyDecoder:
    """The rows of one COPY FROM, as batches that a table with the columns of `schema` takes.

    `feed` takes the payloads of CopyData messages, cut anywhere. It holds back an unfinished row, of at most
    `row_bytes_max`. Callers join small payloads first, since each call has a fixed cost.
    """

    def __init__(self, schema: pa.Schema, options: CopyOptions, time_zone: str, row_bytes_max: int) -> None:
        pass

    def feed(self, data: bytes) -> pa.RecordBatch | None:
        raise NotImplementedError

    def finish(self) -> pa.RecordBatch | None:
        raise NotImplementedError
