"""The messages of a table's stream, which carries small writes and lookups between the client and the daemon.

Each is one binary WebSocket message: a JSON object on one line, and then an Arrow stream if it has rows. A request is
answered before the next is read, so no message needs an id. docs/http.md describes the fields.
"""

from typing import Annotated, Literal, TypeVar

import msgspec

from rtd.units import KIB, MIB

PROTOCOL = "rtd.v1"
"""The WebSocket subprotocol. A change that an older peer would misread takes a new name."""

REQUEST_BYTES_MAX = 128 * KIB
REPLY_ROWS_BYTES_MAX = MIB
"""A lookup that finds more is refused with 413. Its route can send any amount, at the reader's pace."""

_Sequence = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Request(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    op: Literal["write", "delete", "lookup"]
    producer: str | None = None
    sequence: _Sequence | None = None


class Failure(msgspec.Struct):
    code: str
    message: str


class Reply(msgspec.Struct, omit_defaults=True):
    status: int
    rows: int = 0
    offset: int = 0
    duplicate: bool = False
    error: Failure | None = None


Head = TypeVar("Head", Request, Reply)

_encode = msgspec.json.Encoder().encode


def pack(head: Request | Reply, *rows: bytes | memoryview) -> bytes:
    return b"".join((_encode(head), b"\n", *rows))


def unpack(message: bytes, kind: type[Head]) -> tuple[Head, bytes]:
    """The head and the Arrow stream. Raises `ValueError` if the head is not of this kind."""
    head, _, rows = message.partition(b"\n")
    try:
        return msgspec.json.decode(head, type=kind), rows
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
