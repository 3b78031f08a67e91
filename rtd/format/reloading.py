"""Making the next schema for a reload, which replaces every row and so may change what an alter cannot.

The files of earlier snapshots stay as they are, and other engines may read them under the new schema. So a column keeps
its id only if its old values still mean the same there.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from rtd.errors import InvalidInputError
from rtd.format.alteration import COLUMN_LISTS, widens
from rtd.format.definition import TableDefinition, check_schema
from rtd.format.foreign_options import column_of
from rtd.format.options import IGNORE_DELETE_OPTIONS
from rtd.format.retention import ROW_LIFETIME, TIME_FIELD, TIME_FIELD_TYPES
from rtd.format.schema import TableSchema
from rtd.format.types import TEXTS, DataType, Field

_SEQUENCE_OPTIONS = ("sequence.field", "sequence.field.sort-order")
_KEY_OPTIONS = (
    "bucket",
    "num-sorted-run.compaction-trigger",
    "num-levels",
    "merge-engine",
    "changelog-producer",
    "fields.default-aggregate-function",
    "partial-update.remove-record-on-delete",
    "aggregation.remove-record-on-delete",
    *IGNORE_DELETE_OPTIONS,
)
"""These need a primary key, or have defaults that depend on whether there is one.

Deletion vectors stay on when the key goes. Other engines read earlier snapshots by the newest options, and without that
one they would bring deleted rows back.
"""
_MERGING_SUFFIXES = (".aggregate-function", ".ignore-retract", ".list-agg-delimiter")
_GROUP_SUFFIX = ".sequence-group"


def reloaded(schema: TableSchema, fields: Sequence[Field], primary_key: Sequence[str], now_ms: int) -> TableSchema:
    """The next schema, with these columns and this key. If it has both already, it is the same schema."""
    key = tuple(primary_key)
    ids = itertools.count(schema.highest_field_id + 2)  # `is_reload` goes by the id that is left out.
    columns = tuple(_numbered(column, schema, key, ids) for column in fields)
    if columns == schema.fields and key == schema.primary_keys:
        return schema
    result = replace(
        schema, id=schema.id + 1, fields=columns, highest_field_id=next(ids) - 1, primary_keys=key, time_ms=now_ms
    )
    _check_partitioning(schema, result)
    result = replace(result, raw_options=_options_for(result, schema))
    check_schema(result, schema if key == schema.primary_keys else None)
    return result


def is_reload(before: TableSchema, after: TableSchema) -> bool:
    """Whether a reload led from one schema to the next. It leaves out the id that an alter's first new column gets."""
    return after.highest_field_id > before.highest_field_id and before.highest_field_id + 1 not in after.by_id


def _numbered(column: Field, schema: TableSchema, key: Collection[str], ids: Iterator[int]) -> Field:
    """The column with its id, which is that of the old column of its name if the old values fit it."""
    nullable = column.type.nullable and column.name not in key
    kind = replace(column.type, nullable=nullable)
    old = schema.by_name.get(column.name)
    if old is None:
        return replace(column, id=next(ids), type=kind.numbered(ids))
    column = replace(column, description=column.description or old.description)
    old_kind = replace(old.type, nullable=nullable)
    if str(old_kind) == str(kind):
        return replace(column, id=old.id, type=old_kind)
    if _may_widen(column.name, old_kind, kind, schema, key):
        return replace(column, id=old.id, type=kind)
    return replace(column, id=next(ids), type=kind.numbered(ids))


def _may_widen(name: str, old: DataType, new: DataType, schema: TableSchema, key: Collection[str]) -> bool:
    """A cast does not reach the bytes of keys and partitions, nor a value that is only partly merged."""
    if not widens(old, new):
        return False
    if old.root in TEXTS and new.root in TEXTS:  # All texts are stored and hashed alike.
        return True
    places_rows = name in (*key, *schema.primary_keys, *schema.partition_keys, *schema.options.bucket_key)
    return not places_rows and not schema.options.folds


def _check_partitioning(before: TableSchema, after: TableSchema) -> None:
    """The partitioning cannot change, since every engine finds the folders of old files by the newest schema."""
    remedy = "drop the table, or create it again with another partitioning"
    for old in before.partition_fields:
        new = after.by_name.get(old.name)
        if new is None:
            raise InvalidInputError(f"the table is partitioned by {old.name!r}, which is no longer a column; {remedy}")
        if new.id != old.id:
            raise InvalidInputError(
                f"the table is partitioned by {old.name!r}, which cannot go from {old.type} to {new.type}; {remedy}"
            )
        if after.primary_keys and old.name not in after.primary_keys:
            raise InvalidInputError(f"the table is partitioned by {old.name!r}, which its new key lacks; {remedy}")
    if after.primary_keys and not after.key_names:
        raise InvalidInputError(f"the new key has no column besides those that the table is partitioned by; {remedy}")


def _options_for(after: TableSchema, before: TableSchema) -> dict[str, str]:
    """The options that still apply. Where the key comes or goes, those that depend on it are a new table's."""
    # Only a table with a key merges rows, and it never merges the key's own columns.
    merged = set(after.by_name).difference(after.primary_keys) if after.primary_keys else set()
    adapted = {key: _adapted(key, value, before, after, merged) for key, value in before.raw_options.items()}
    dropped = {key for key, value in adapted.items() if value is None}
    if not merged.issuperset(before.options.sequence_fields):
        dropped.update(_SEQUENCE_OPTIONS)
    time_column = after.by_name.get(before.raw_options.get(TIME_FIELD, ""))
    if not (after.primary_keys and time_column and time_column.type.root in TIME_FIELD_TYPES):
        dropped.update((ROW_LIFETIME, TIME_FIELD))
    if not set(after.key_names or after.by_name).issuperset(before.options.bucket_key):
        dropped.update(["bucket-key"] if after.primary_keys else ["bucket-key", "bucket"])
    has_other_kind = bool(after.primary_keys) != bool(before.primary_keys)
    if has_other_kind:
        dropped.update(_KEY_OPTIONS)
    # A watermark of Flink's is a family of options, which go together.
    families = tuple(key.removesuffix("rowtime") for key in dropped if key.endswith(".rowtime"))
    options = {
        key: value
        for key, value in adapted.items()
        if value is not None and key not in dropped and not key.startswith(families)
    }
    defaults = TableDefinition(after.fields, after.primary_keys, after.partition_keys, options).default_options()
    return {key: value for key, value in defaults.items() if has_other_kind or key in dropped} | options


def _adapted(key: str, value: str, before: TableSchema, after: TableSchema, merged: set[str]) -> str | None:
    """The value of an option without the columns that it may no longer name, or `None` if nothing is left of it."""
    column = column_of(key)
    if COLUMN_LISTS.fullmatch(key):
        # An index on one entry of a map names it as `column[key]`.
        return ",".join(item for item in value.split(",") if item.partition("[")[0].strip() in after.by_name) or None
    if column and key.endswith(_GROUP_SUFFIX):
        members = ",".join(name for name in value.split(",") if name in merged)
        return members if members and merged.issuperset(column.split(",")) else None
    if column in before.by_name and column not in (merged if key.endswith(_MERGING_SUFFIXES) else after.by_name):
        return None
    return value
