"""What input to one schema is checked against, worked out once."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa

from rtd.codecs.casting.limits import has_limits
from rtd.codecs.casting.shortcut import Shortcut
from rtd.format.kinds import KIND_COLUMN
from rtd.format.schema import TableSchema
from rtd.format.types import BINARIES, TEXTS, DataType


@dataclass(frozen=True)
class Target:
    types: Mapping[str, DataType]
    """Of every column that input may have, `_kind` included."""
    nullable: pa.Schema
    """The table's columns as most senders declare them."""
    plain_keys: tuple[pa.Schema, ...]
    """The primary key's columns in the forms that need no cast."""
    usual: Mapping[bytes, pa.Schema]
    """The schemas that need no cast, by the message that begins an Arrow stream of each."""
    limited: tuple[int, ...]
    required: tuple[int, ...]
    row_bytes: int
    """The least that a row takes in memory, however little of it was sent."""
    shortcut: Shortcut
    key_shortcut: Shortcut
    """For rows that have the primary key's columns and no other."""


_targets: dict[int, Target] = {}


def target_of(schema: TableSchema) -> Target:
    # By identity, since hashing a schema would cost more than a one-row request.
    if (target := _targets.get(id(schema))) is None:
        fields = schema.fields
        required = tuple(at for at, f in enumerate(fields) if not f.type.nullable or f.name in schema.primary_keys)
        nullable = pa.schema([field.arrow.with_nullable(True) for field in fields])
        plain_keys = _plain_keys(schema)
        target = _targets[id(schema)] = Target(
            types={KIND_COLUMN: DataType("STRING")} | {field.name: field.type for field in fields},
            nullable=nullable,
            plain_keys=plain_keys,
            usual={usual.serialize().to_pybytes(): usual for usual in (schema.arrow, nullable, *plain_keys)},
            limited=tuple(at for at, field in enumerate(fields) if has_limits(field.type)),
            required=required,
            row_bytes=sum(_slot_bytes(field.type) for field in fields),
            shortcut=Shortcut(fields, [fields[at].name for at in required]),
            key_shortcut=Shortcut([schema.by_name[name] for name in schema.primary_keys], schema.primary_keys),
        )
        weakref.finalize(schema, _targets.pop, id(schema), None)
    return target


def _plain_keys(schema: TableSchema) -> tuple[pa.Schema, ...]:
    keys = [schema.by_name[name] for name in schema.primary_keys]
    if any(has_limits(key.type) for key in keys):
        return ()
    return tuple(pa.schema([key.arrow.with_nullable(nullable) for key in keys]) for nullable in (True, False))


def _slot_bytes(kind: DataType) -> int:
    if kind.root == "ROW":
        return sum(_slot_bytes(child.type) for child in kind.children)
    return 4 if kind.is_nested or kind.root in TEXTS + BINARIES else max(1, int(kind.arrow.bit_width) // 8)
