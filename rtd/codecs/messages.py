"""The messages of a table's stream, which carries small writes and lookups between the client and the daemon.

Each is one binary WebSocket message: a JSON object on one line, and then an Arrow stream if it has rows. A request is
answered before the next is read, so no message needs an id. docs/http.md describes the fields.
"""

import math
from collections.abc import Sequence
from datetime import date, datetime, time
from decimal import Decimal
from typing import Annotated, Any, Literal, TypeVar
from zoneinfo import ZoneInfo

import msgspec
import pyarrow as pa

from rtd.errors import InvalidInputError
from rtd.format.types import BINARIES, FLOATS, INTEGERS, TEXTS, TIMESTAMPS, Field
from rtd.units import KIB, MIB

PROTOCOL = "rtd.v1"
"""The WebSocket subprotocol. A change that an older peer would misread takes a new name."""

REQUEST_BYTES_MAX = 128 * KIB
REPLY_ROWS_BYTES_MAX = MIB
"""A lookup that finds more is refused with 413. Its route can send any amount, at the reader's pace."""

_JSON_ROOTS = frozenset(("BOOLEAN", *INTEGERS, *FLOATS, *TEXTS))
_TYPE_NAMES = {
    **dict.fromkeys(BINARIES, "bytes"),
    **dict.fromkeys(TIMESTAMPS, "timestamp"),
    "DATE": "date",
    "TIME": "time",
    "DECIMAL": "decimal",
}
_PYTHON_TYPES = {"bytes": bytes, "timestamp": datetime, "date": date, "time": time, "decimal": Decimal}

_Sequence = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class StreamRequest(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    op: Literal["write", "delete", "lookup", "get"]
    producer: str | None = None
    sequence: _Sequence | None = None
    key: dict[str, int | str] | None = None
    """The key of a `get`. It and its row travel as JSON, which spares them the fixed cost of Arrow."""


class Failure(msgspec.Struct):
    code: str
    message: str


class StreamReply(msgspec.Struct, omit_defaults=True):
    status: int
    rows: int = 0
    offset: int = 0
    duplicate: bool = False
    error: Failure | None = None
    row: dict[str, Any] | None = None
    types: dict[str, str] = {}
    """The type of each column of `row` that JSON can hold only as text, such as `date`."""


Head = TypeVar("Head", StreamRequest, StreamReply)

_encode = msgspec.json.Encoder().encode


def pack(head: StreamRequest | StreamReply, *rows: bytes | memoryview) -> bytes:
    return b"".join((_encode(head), b"\n", *rows))


def unpack(message: bytes, kind: type[Head]) -> tuple[Head, bytes]:
    """The head and the Arrow stream. Raises `InvalidInputError` if the head is not of this kind."""
    head, _, rows = message.partition(b"\n")
    try:
        return msgspec.json.decode(head, type=kind), rows
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidInputError(str(error)) from None


def reply_with_row(found: pa.RecordBatch, fields: Sequence[Field]) -> StreamReply | None:
    """The reply to a `get`, or None if JSON cannot hold the row exactly and it must go as Arrow."""
    types = {}
    for field in fields:
        root = field.type.root
        if root in _JSON_ROOTS:
            continue
        if root not in _TYPE_NAMES or (root in TIMESTAMPS and field.type.precision > 6):
            return None
        types[field.name] = _TYPE_NAMES[root]
    if not found.num_rows:
        return StreamReply(200)
    row = found.to_pylist()[0]
    for value in row.values():
        if type(value) is float and not math.isfinite(value):
            return None
    return StreamReply(200, row=row, types=types)


def row_of(reply: StreamReply) -> dict[str, Any] | None:
    """The row of a reply to a `get`, with the values that Arrow would have given."""
    row = reply.row
    if row is None:
        return None
    try:
        for name, kind in reply.types.items():
            if row[name] is not None:
                value: Any = msgspec.convert(row[name], _PYTHON_TYPES[kind])
                row[name] = value.replace(tzinfo=ZoneInfo("UTC")) if kind == "timestamp" and value.tzinfo else value
    except (KeyError, ValueError) as error:
        raise InvalidInputError(f"the row does not have the types that its reply gives: {error}") from None
    return row
