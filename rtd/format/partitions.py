"""Partition values as text and as folders. Readers work the folders out again, so they must match Java's exactly."""

import re
from datetime import datetime, timedelta
from decimal import Decimal

from rtd.format.binary_row import decode_row, units_per_ms
from rtd.format.buckets import BucketId
from rtd.format.schema import TableSchema
from rtd.format.types import TIMESTAMPS, DataType, Stored

_EPOCH = datetime(1970, 1, 1)
_ESCAPED = re.compile(r"""[\x00-\x1f\x7f"#%'*/:=?\\{}\[\]^]""")
_BLANK = re.compile(r"[^\S\x85\xa0\u2007\u202f]*")  # Java's whitespace leaves out these four.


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
