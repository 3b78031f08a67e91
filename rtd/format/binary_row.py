"""Paimon's BinaryRow, one row at a time, in the serialized form that manifests hold.

A row is a field count, a null bitmap, one 8-byte slot per field, and a variable area. Rows are compared as bytes, so
every unused byte must be zero. `buckets` builds the same layout for whole columns.
"""

import struct
from collections.abc import Sequence
from decimal import Context, Decimal

from rtd.errors import CorruptionError
from rtd.format.types import BINARIES, TEXTS, TICKS_PER_SECOND, TIMESTAMPS, DataType, Stored

EMPTY_ROW = bytes(12)
COMPACT_DECIMAL_DIGITS = 18
COMPACT_TIMESTAMP_DIGITS = 3
PREFIX_SIZE = 4

_EXACT = Context(prec=80)
_FIXED = {
    "BOOLEAN": struct.Struct("<?"),
    "TINYINT": struct.Struct("<b"),
    "SMALLINT": struct.Struct("<h"),
    "INT": struct.Struct("<i"),
    "DATE": struct.Struct("<i"),
    "TIME": struct.Struct("<i"),
    "BIGINT": struct.Struct("<q"),
    "FLOAT": struct.Struct("<f"),
    "DOUBLE": struct.Struct("<d"),
}


def header_size(field_count: int) -> int:
    """The bytes before the first slot: one for the row's kind and a null bit for each field, in whole words."""
    return (field_count + 71) // 64 * 8


def units_per_ms(kind: DataType) -> int:
    return TICKS_PER_SECOND[kind.arrow.unit] // 1000


def encode_row(values: Sequence[Stored], types: Sequence[DataType]) -> bytes:
    first_slot = header_size(len(types))
    row = bytearray(first_slot + 8 * len(types))
    for index, (value, kind) in enumerate(zip(values, types, strict=True)):
        if value is None:
            row[1 + index // 8] |= 1 << index % 8
        slot, variable = _encode_field(value, kind)
        if variable:
            slot = slot.ljust(4, b"\0") + struct.pack("<I", len(row))
            row += variable
        at = first_slot + 8 * index
        row[at : at + len(slot)] = slot
    return struct.pack(">i", len(types)) + row


def _encode_field(value: Stored, kind: DataType) -> tuple[bytes, bytes]:
    """The start of the slot, and the padded variable part. Wide types keep their variable part even when null."""
    if kind.root == "DECIMAL":
        unscaled = int(value.scaleb(kind.scale, _EXACT)) if isinstance(value, Decimal) else None
        if kind.precision <= COMPACT_DECIMAL_DIGITS:
            return struct.pack("<q", unscaled or 0), b""
        if unscaled is None:
            return b"", bytes(16)
        digits = unscaled.to_bytes(max(unscaled, ~unscaled).bit_length() // 8 + 1, "big", signed=True)
        return struct.pack("<I", len(digits)), digits.ljust(16, b"\0")
    if kind.root in TIMESTAMPS:
        per_ms = units_per_ms(kind)
        millis, rest = divmod(value if isinstance(value, int) else 0, per_ms)
        if kind.precision <= COMPACT_TIMESTAMP_DIGITS:
            return struct.pack("<q", millis), b""
        return struct.pack("<I", rest * (1_000_000 // per_ms)), struct.pack("<q", millis)
    if value is None:
        return b"", b""
    if isinstance(value, str | bytes):
        data = value.encode() if isinstance(value, str) else value
        if len(data) < 8:
            return data.ljust(7, b"\0") + bytes([0x80 + len(data)]), b""
        return struct.pack("<I", len(data)), data + bytes(-len(data) % 8)
    return _FIXED[kind.root].pack(value), b""


def decode_row(row: bytes, types: Sequence[DataType]) -> tuple[Stored, ...]:
    return tuple(decode_field(row, index, kind) for index, kind in enumerate(types))


def field_count(row: bytes) -> int:
    return int.from_bytes(row[:PREFIX_SIZE], "big")


def decode_field(row: bytes, index: int, kind: DataType) -> Stored:
    try:
        return _decode_field(row, index, kind)
    except (IndexError, struct.error, UnicodeError) as error:
        raise CorruptionError(
            f"a row of keys, partition values or statistics has no {kind} in field {index}"
        ) from error


def _decode_field(row: bytes, index: int, kind: DataType) -> Stored:
    if kind.is_nested or row[PREFIX_SIZE + 1 + index // 8] >> index % 8 & 1:
        return None
    at = PREFIX_SIZE + header_size(field_count(row)) + 8 * index
    if kind.root in _FIXED:
        fixed: Stored = _FIXED[kind.root].unpack_from(row, at)[0]
        return fixed
    low, offset = struct.unpack_from("<II", row, at)
    start = PREFIX_SIZE + offset
    if kind.root in TEXTS or kind.root in BINARIES:
        # A value of under eight bytes lies in the slot itself, whose last byte is then 0x80 plus its length.
        mark = row[at + 7]
        data = row[at : at + mark - 0x80] if mark >= 0x80 else row[start : start + low]
        return data.decode() if kind.root in TEXTS else data
    whole = int.from_bytes(row[at : at + 8], "little", signed=True)
    if kind.root == "DECIMAL":
        if kind.precision > COMPACT_DECIMAL_DIGITS:
            whole = int.from_bytes(row[start : start + low], "big", signed=True)
        return Decimal(whole).scaleb(-kind.scale, _EXACT)
    if kind.precision <= COMPACT_TIMESTAMP_DIGITS:
        return whole
    per_ms = units_per_ms(kind)
    millis = int.from_bytes(row[start : start + 8], "little", signed=True)
    return millis * per_ms + int(low) // (1_000_000 // per_ms)
