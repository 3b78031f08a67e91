"""The messages of protocol 3.0, from and to bytes. Nothing here does I/O.

A message is a byte for its kind, its length, and its body. The packets before a session has started have no kind.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from rtd.pgwire.errors import PROTOCOL_VIOLATION, FatalError, Report
from rtd.pgwire.types import Column, PgType
from rtd.sql.statement import StatementError

_INT16 = struct.Struct("!H")
_INT32 = struct.Struct("!i")
_OID = struct.Struct("!I")
_FIELD = struct.Struct("!IhIhih")

_CANCEL_CODE = 80877102
_SSL_CODE = 80877103
_GSS_CODE = 80877104
_KINDS = frozenset("QPBDECHSXFdcfp")


@dataclass(slots=True)
class Startup:
    minor_version: int
    parameters: dict[str, str]


@dataclass(slots=True)
class EncryptionRequest:
    is_tls: bool
    """The other kind is GSSAPI."""


@dataclass(slots=True)
class CancelRequest:
    process_id: int
    secret: bytes


@dataclass(slots=True)
class Parse:
    name: str
    text: str
    parameter_oids: list[int]


@dataclass(slots=True)
class Bind:
    portal: str
    statement: str
    binary_parameters: list[bool]
    parameters: list[bytes | None]
    binary_results: list[bool]


@dataclass(slots=True)
class Target:
    """What a Describe or a Close is about."""

    is_portal: bool
    name: str


@dataclass(slots=True)
class Execute:
    portal: str
    rows_max: int | None


class Framer:
    """Cuts a client's bytes into messages. Its owner bounds it, by looking at each header before it feeds more."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._to_skip = 0

    def __len__(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes) -> None:
        skipped = min(self._to_skip, len(data))
        self._to_skip -= skipped
        self._buffer += data[skipped:]

    def startup_size(self, bytes_max: int) -> int:
        """The size of the body of the next packet, whose 4 bytes of length must have come."""
        size: int = _INT32.unpack_from(self._buffer)[0]
        if not 8 <= size <= bytes_max:
            raise FatalError(
                "this is no startup packet of PostgreSQL's protocol, or too long a one", PROTOCOL_VIOLATION
            )
        return size - 4

    def header(self) -> tuple[str, int]:
        """The kind of the next message and the size of its body. Its first 5 bytes must have come."""
        kind = chr(self._buffer[0])
        size = _INT32.unpack_from(self._buffer, 1)[0] - 4
        if kind not in _KINDS:
            raise FatalError(f"invalid frontend message type {ord(kind)}", PROTOCOL_VIOLATION)
        if size < 0:
            raise FatalError("invalid message length", PROTOCOL_VIOLATION)
        return kind, size

    def take(self, header_size: int, size: int) -> bytes:
        """Remove a message that has come in full, and return its body."""
        with memoryview(self._buffer) as view:
            body = bytes(view[header_size : header_size + size])
        del self._buffer[: header_size + size]
        return body

    def skip(self, size: int) -> None:
        """Drop so many bytes, including those that are still to come."""
        self._to_skip = max(0, size - len(self._buffer))
        del self._buffer[:size]


class _Fields:
    """Reads the fields of one body in order."""

    def __init__(self, body: bytes) -> None:
        self._body = body
        self._at = 0

    def take(self, size: int) -> bytes:
        if not 0 <= size <= len(self._body) - self._at:
            raise _malformed("insufficient data left in message")
        self._at += size
        return self._body[self._at - size : self._at]

    def number(self, layout: struct.Struct) -> int:
        number: int = layout.unpack(self.take(layout.size))[0]
        return number

    def text(self) -> str:
        if (end := self._body.find(0, self._at)) < 0:
            raise _malformed("invalid string in message")
        data = self._body[self._at : end]
        self._at = end + 1
        try:
            return data.decode()
        except UnicodeDecodeError:
            raise StatementError('invalid byte sequence for encoding "UTF8"', "22021") from None

    def value(self) -> bytes | None:
        size = self.number(_INT32)
        return None if size == -1 else self.take(size)

    def formats(self) -> list[bool]:
        codes = [self.number(_INT16) for _ in range(self.number(_INT16))]
        if max(codes, default=0) > 1:
            raise StatementError(f"unsupported format code: {max(codes)}", "22023")
        return [code == 1 for code in codes]

    def end(self) -> None:
        if self._at != len(self._body):
            raise _malformed("invalid message format")


def _malformed(message: str) -> StatementError:
    return StatementError(message, PROTOCOL_VIOLATION)


def read_startup(body: bytes) -> Startup | EncryptionRequest | CancelRequest:
    fields = _Fields(body)
    code = fields.number(_OID)
    if code in (_SSL_CODE, _GSS_CODE):
        fields.end()
        return EncryptionRequest(code == _SSL_CODE)
    if code == _CANCEL_CODE:
        return CancelRequest(fields.number(_INT32), body[8:])
    major, minor = divmod(code, 1 << 16)
    if major != 3:
        raise StatementError(f"unsupported frontend protocol {major}.{minor}: rtd speaks 3.0", "0A000")
    parameters = {}
    while name := fields.text():
        parameters[name] = fields.text()
    fields.end()
    return Startup(minor, parameters)


def read_text(body: bytes) -> str:
    """The one field of a Query, a PasswordMessage or a CopyFail."""
    fields = _Fields(body)
    text = fields.text()
    fields.end()
    return text


def read_parse(body: bytes) -> Parse:
    fields = _Fields(body)
    parse = Parse(fields.text(), fields.text(), [fields.number(_OID) for _ in range(fields.number(_INT16))])
    fields.end()
    return parse


def read_bind(body: bytes) -> Bind:
    fields = _Fields(body)
    portal = fields.text()
    statement = fields.text()
    formats = fields.formats()
    parameters = [fields.value() for _ in range(fields.number(_INT16))]
    bind = Bind(portal, statement, spread_formats(formats, len(parameters), "parameters"), parameters, fields.formats())
    fields.end()
    return bind


def read_target(body: bytes) -> Target:
    fields = _Fields(body)
    if (kind := fields.take(1)) not in (b"S", b"P"):
        raise _malformed(f"invalid message subtype {kind[0]}")
    target = Target(kind == b"P", fields.text())
    fields.end()
    return target


def read_execute(body: bytes) -> Execute:
    fields = _Fields(body)
    execute = Execute(fields.text(), max(0, fields.number(_INT32)) or None)
    fields.end()
    return execute


def spread_formats(binary: list[bool], count: int, of: str) -> list[bool]:
    """A format for each value. A client sends none to mean text, or one for all."""
    if len(binary) <= 1:
        return (binary or [False]) * count
    if len(binary) != count:
        raise _malformed(f"bind message has {len(binary)} formats for {count} {of}")
    return binary


def _message(kind: bytes, body: bytes = b"") -> bytes:
    return kind + _INT32.pack(len(body) + 4) + body


def _text(text: str) -> bytes:
    # A zero byte would end the field early, and let users' text pass for the next one.
    return text.replace("\0", "\\0").encode(errors="backslashreplace") + b"\0"


AUTHENTICATION_OK = _message(b"R", _INT32.pack(0))
ASK_FOR_PASSWORD = _message(b"R", _INT32.pack(3))
PARSE_COMPLETE = _message(b"1")
BIND_COMPLETE = _message(b"2")
CLOSE_COMPLETE = _message(b"3")
NO_DATA = _message(b"n")
EMPTY_QUERY = _message(b"I")
PORTAL_SUSPENDED = _message(b"s")
COPY_DONE = _message(b"c")


def negotiate_version(unknown_options: Sequence[str]) -> bytes:
    return _message(b"v", struct.pack("!ii", 3 << 16, len(unknown_options)) + b"".join(map(_text, unknown_options)))


def backend_key(process_id: int, secret: bytes) -> bytes:
    return _message(b"K", _INT32.pack(process_id) + secret)


def parameter_status(name: str, value: str) -> bytes:
    return _message(b"S", _text(name) + _text(value))


def ready_for_query(status: bytes) -> bytes:
    return _message(b"Z", status)


def command_complete(tag: str) -> bytes:
    return _message(b"C", _text(tag))


def parameter_description(types: Sequence[PgType]) -> bytes:
    return _message(b"t", _INT16.pack(len(types)) + b"".join(_OID.pack(kind.oid) for kind in types))


def row_description(columns: Sequence[Column] | None, binary: Sequence[bool]) -> bytes:
    if columns is None:
        return NO_DATA
    fields = (
        _text(column.name) + _FIELD.pack(0, 0, column.type.oid, column.type.size, column.modifier, is_binary)
        for column, is_binary in zip(columns, binary, strict=True)
    )
    return _message(b"T", _INT16.pack(len(columns)) + b"".join(fields))


def copy_response(column_count: int, is_binary: bool, *, inward: bool) -> bytes:
    body = bytes([is_binary]) + _INT16.pack(column_count) + _INT16.pack(is_binary) * column_count
    return _message(b"G" if inward else b"H", body)


def report(severity: str, what: Report) -> bytes:
    """An ErrorResponse or a NoticeResponse, as the severity demands."""
    fields = {b"S": severity, b"V": severity, b"C": what.sqlstate, b"M": what.message, b"D": what.detail}
    body = b"".join(code + _text(text) for code, text in fields.items() if text is not None)
    return _message(b"E" if severity in ("ERROR", "FATAL") else b"N", body + b"\0")
