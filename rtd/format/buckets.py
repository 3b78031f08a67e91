"""Where a row lies: the number of its bucket, and the folder of its partition. Both must match Java's exactly.

The bucket function is MurmurHash3 over each key's BinaryRow. For whole columns the rows are never laid out. Their
8-byte words are made column by column, in the order that the hash reads them.
"""

import re
import struct
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

import mmh3
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rtd.format.binary_row import (
    COMPACT_DECIMAL_DIGITS,
    COMPACT_TIMESTAMP_DIGITS,
    PREFIX_SIZE,
    decode_row,
    encode_row,
    header_size,
    units_per_ms,
)
from rtd.format.schema import TableSchema
from rtd.format.types import TIMESTAMPS, DataType, Stored
from rtd.format.words import ALL, ByteWords, SomeRows, Words, flags, integers, is_bytes

_SEED = 42
_ONE_BIGINT = struct.Struct("<8xq")
_Hashes = NDArray[np.uint32]
_Variable = Iterable[tuple[SomeRows, Words]]

_EPOCH = datetime(1970, 1, 1)
_ESCAPED = re.compile(r"""[\x00-\x1f\x7f"#%'*/:=?\\{}\[\]^]""")
_BLANK = re.compile(r"[^\S\x85\xa0\u2007\u202f]*")  # Java's whitespace leaves out these four.


class BucketId(NamedTuple):
    """One bucket of one partition. The partition is its serialized row, as in a manifest."""

    partition: bytes
    bucket: int


def bucket_number(key: Sequence[Stored], types: Sequence[DataType], buckets: int) -> int:
    """The bucket of one key. NumPy's cost for each call would be many times that of the hash itself."""
    if len(types) == 1 and types[0].root == "BIGINT" and key[0] is not None:  # This is the commonest key.
        return abs(mmh3.hash(_ONE_BIGINT.pack(key[0]), _SEED)) % buckets
    return abs(mmh3.hash(encode_row(key, types)[PREFIX_SIZE:], _SEED)) % buckets


def bucket_numbers(columns: Sequence[pa.Array], types: Sequence[DataType], buckets: int) -> NDArray[np.uint32]:
    # The absolute value of the lowest int32 wraps to itself, which is right once it is read as unsigned.
    return np.abs(hash_rows(columns, types)).view(np.uint32) % np.uint32(buckets)


def hash_rows(columns: Sequence[pa.Array], types: Sequence[DataType]) -> NDArray[np.int32]:
    """What mmh3 gives for each row's `encode_row`. That library hashes one value a call, which is too slow here."""
    count = len(columns[0])
    # Without nulls every row has the same header, which is then hashed just once.
    has_nulls = any(column.null_count for column in columns)
    header = np.zeros((header_size(len(columns)) // 8, count if has_nulls else 1), np.uint64)
    sizes = np.full(count, 8 * (len(header) + len(columns)), np.uint64)
    slots = []
    variables = []
    for index, (column, kind) in enumerate(zip(columns, types, strict=True)):
        valid = flags(column.is_valid()) if column.null_count else None
        if valid is not None:
            word, bit = divmod(index + 8, 64)
            header[word] |= (~valid).astype(np.uint64) << bit
        slot, variable = _field(column, kind, valid, sizes)
        slots.append(slot)
        variables.append(variable)

    hashes = np.full(1, _SEED, np.uint32)
    for words in (*header, *slots):
        hashes = _mix(hashes, words)
    for variable in variables:
        for rows, words in variable:
            hashes[rows] = _mix(hashes[rows], words)
    hashes ^= sizes.astype(np.uint32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        hashes ^= hashes >> shift
        hashes *= factor
    hashes ^= hashes >> 16
    return hashes.view(np.int32)


def _field(column: pa.Array, kind: DataType, valid: NDArray[np.bool_] | None, sizes: Words) -> tuple[Words, _Variable]:
    """A column's slots and the words of its variable part, whose size is added to `sizes`."""

    def present(words: NDArray[np.integer]) -> Words:
        unsigned = words.astype(np.uint64)
        return unsigned if valid is None else unsigned * valid

    def reserve(size: int | Words) -> Words:
        offset: Words = sizes << np.uint64(32)
        np.add(sizes, size, out=sizes)
        return offset

    if is_bytes(column.type):
        text = ByteWords(column)
        lengths = text.lengths.view(np.uint64)
        long = lengths >= 8
        pointer = reserve((lengths + 7) // 8 * 8 * long) | lengths
        slot = pointer if text.shortest >= 8 else np.where(long, pointer, text.word(0) | (lengths | 0x80) << 56)
        return present(slot), text.all_words(length_min=8)
    values = integers(column)
    if kind.root == "DECIMAL" and kind.precision > COMPACT_DECIMAL_DIGITS:
        digits, counts = _shortest_big_endian(values)
        return reserve(16) | present(counts), [(ALL, present(digits[:, half])) for half in (0, 1)]
    if kind.root == "DECIMAL":
        return present(values[:, 0]), ()
    if kind.root in TIMESTAMPS and kind.precision > COMPACT_TIMESTAMP_DIGITS:
        millis, rest = np.divmod(values, units_per_ms(kind))
        return reserve(8) | present(rest * (1_000_000 // units_per_ms(kind))), [(ALL, present(millis))]
    return present(values.view(f"<u{values.itemsize}")), ()


def _shortest_big_endian(decimals: NDArray[np.int64]) -> tuple[Words, NDArray[np.intp]]:
    """Each decimal as Java's `BigInteger.toByteArray` gives it, padded to 16 bytes, and its length."""
    big = np.ascontiguousarray(decimals).view(np.int8)[:, ::-1]
    redundant = big[:, :-1] == big[:, 1:] >> 7  # A byte that only repeats the sign of the next.
    skipped = np.cumprod(redundant, axis=1).sum(axis=1)
    padded = np.concatenate([big, np.zeros_like(big)], axis=1)
    return np.take_along_axis(padded, skipped[:, None] + np.arange(16), axis=1).view(np.uint64), 16 - skipped


def _mix(hashes: _Hashes, words: Words) -> _Hashes:
    blocks = words.view(np.uint32) * 0xCC9E2D51
    blocks = (blocks << 15 | blocks >> 17) * 0x1B873593
    for half in (0, 1):
        hashes = hashes ^ blocks[half::2]
        hashes = (hashes << 13 | hashes >> 19) * 5 + 0xE6546B64
    return hashes


def partition_values(schema: TableSchema, partition: bytes) -> dict[str, Stored]:
    values = decode_row(partition, [field.type for field in schema.partition_fields])
    return dict(zip(schema.partition_keys, values, strict=True))


def partition_texts(schema: TableSchema, partition: bytes) -> dict[str, str]:
    """Each value as its folder spells it, before escaping. Null and blank values share the default name."""
    options = schema.options
    texts = {}
    for name, value in partition_values(schema, partition).items():
        text = "" if value is None else _spell(value, schema.field(name).type, options.legacy_partition_names)
        texts[name] = options.default_partition if _BLANK.fullmatch(text) else text
    return texts


def partition_folders(schema: TableSchema, partition: bytes) -> list[str]:
    return [f"{_escape(name)}={_escape(text)}" for name, text in partition_texts(schema, partition).items()]


def bucket_folder(schema: TableSchema, bucket: BucketId) -> str:
    return "/".join([*partition_folders(schema, bucket.partition), f"bucket-{bucket.bucket}"])


def _escape(text: str) -> str:
    return _ESCAPED.sub(lambda match: f"%{ord(match[0]):02X}", text)


def _spell(value: Stored, kind: DataType, legacy: bool) -> str:
    """With `legacy`, a date is its number of days, and a timestamp is as Java's `toString` gives it."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, int) and kind.root in TIMESTAMPS:
        return _spell_timestamp(value * (1_000_000 // units_per_ms(kind)), kind.precision, legacy)
    if isinstance(value, int) and kind.root == "DATE" and not legacy:
        return (_EPOCH + timedelta(days=value)).date().isoformat()
    return str(value)


def _spell_timestamp(nanoseconds: int, precision: int, legacy: bool) -> str:
    seconds, fraction = divmod(nanoseconds, 10**9)
    moment = _EPOCH + timedelta(seconds=seconds)
    digits = f"{fraction:09}"
    if not legacy:
        return moment.isoformat(" ") + (f".{digits[:precision]}" if precision else "")
    if fraction:
        return f"{moment.isoformat()}.{digits.removesuffix('000').removesuffix('000')}"
    return moment.isoformat(timespec="seconds" if moment.second else "minutes")
