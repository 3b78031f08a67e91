"""The options that a table's stored files rely on, which an alter must therefore leave as they are.

Options are compared by their effect and not by their text, so stating a default or respelling a value is no change.
"""

from collections.abc import Iterator

from rtd.errors import UnsupportedError
from rtd.format.iceberg_rules import misfits
from rtd.format.options import ICEBERG, IDENTITY
from rtd.format.schema import TableSchema
from rtd.format.support import column_functions

_PLACED = "it decided which bucket each stored row is in"
_FOLDERS = "the stored files are in folders that it named"
_MERGED = "the stored rows were merged by it, some of them only in part"

# Java never lets these change once a table has a snapshot. rtd cannot set them, but a table that it writes may have
# them with a value that does nothing, and it could be asked to reset one.
_FIXED_IN_JAVA = (
    "type",
    "primary-key",
    "primary-key.nullable",
    "partition",
    "sequence.snapshot-ordering",
    "dynamic-bucket.initial-buckets",
    "force-lookup",
    "row-tracking.enabled",
    "data-evolution.enabled",
    "pk-clustering-override",
)


def check_stored_rules(before: TableSchema, after: TableSchema) -> None:
    """Raise unless the files that were written under one schema mean the same under the next."""
    for find in (_layout_changes, _merge_changes, _column_changes):
        for option, reason in find(before, after):
            raise UnsupportedError(f"the option {option} cannot change: {reason}")
    if before.options.iceberg and after.options.iceberg:
        for reason in misfits(before, after):
            raise UnsupportedError(f"{reason}; add a new column instead, or switch {ICEBERG} off first")


def _layout_changes(before: TableSchema, after: TableSchema) -> Iterator[tuple[str, str]]:
    old = before.options
    new = after.options
    if old.identity != new.identity:
        yield IDENTITY, "it ties the table to its log"
    if old.buckets != new.buckets and min(old.buckets, new.buckets) < 0:
        yield "bucket", "a table can go from one number of buckets to another, but not to or from having none"
    if (old.bucket_key or before.key_names) != (new.bucket_key or after.key_names):
        yield "bucket-key", _PLACED
    if old.bucket_function != new.bucket_function:
        yield "bucket-function.type", _PLACED
    if before.partition_keys and old.default_partition != new.default_partition:
        yield "partition.default-name", _FOLDERS
    if before.partition_keys and old.legacy_partition_names != new.legacy_partition_names:
        yield "partition.legacy-name", _FOLDERS
    if old.index_in_bucket != new.index_in_bucket:
        yield "index-file-in-data-file-dir", _FOLDERS
    if old.file_format != new.file_format:
        yield "file.format", "rtd's data files are Parquet"
    if old.manifest_format != new.manifest_format:
        yield "manifest.format", "rtd's manifests are Avro"
    if old.deletion_vectors and not new.deletion_vectors:
        yield "deletion-vectors.enabled", "the rows that the vectors mark as deleted would come back"
    if new.deletion_vectors and not old.deletion_vectors and before.primary_keys:
        yield "deletion-vectors.enabled", "the stored files hold old versions of rows that no vector marks"
    if old.deletion_vectors and old.bitmap64 != new.bitmap64:
        yield "deletion-vectors.bitmap64", "other engines cannot add to a stored vector of the other width"
    if before.primary_keys and new.top_level < old.top_level:
        yield "num-levels", f"stored files may be on any of its {old.top_level + 1} levels, so it can only grow"
    for key in _FIXED_IN_JAVA:
        if key in before.raw_options and key not in after.raw_options:
            yield key, "Paimon fixes it when the table is created"


def _merge_changes(before: TableSchema, after: TableSchema) -> Iterator[tuple[str, str]]:
    old = before.options
    new = after.options
    if old.merge_engine != new.merge_engine:
        yield "merge-engine", _MERGED
    if old.sequence_fields != new.sequence_fields:
        yield "sequence.field", _MERGED
    if old.sequence_fields and old.sequence_descending != new.sequence_descending:
        yield "sequence.field.sort-order", _MERGED
    if old.remove_on_delete != new.remove_on_delete:
        yield f"{old.merge_engine}.remove-record-on-delete", _MERGED
    if old.ignore_delete and not new.ignore_delete:
        yield "ignore-delete", "the stored files may hold deletes, which would take effect"
    if new.ignore_delete and not old.ignore_delete and before.primary_keys and old.merge_engine != "first-row":
        yield "ignore-delete", "the stored deletes would be skipped, and their rows would come back"


def _column_changes(before: TableSchema, after: TableSchema) -> Iterator[tuple[str, str]]:
    """A column that this alter adds has no stored values, so it may be given any rules."""
    old_rules = _column_rules(before)
    for column_id, rules in _column_rules(after).items():
        for suffix, old in old_rules.get(column_id, {}).items():
            if rules[suffix] != old:
                name = after.by_id[column_id].name
                yield f"fields.*.{suffix}", f"the stored values of column {name!r} were merged by it"


def _column_rules(schema: TableSchema) -> dict[int, dict[str, object]]:
    """How each column is merged, by its id, since a rename changes the names in the options."""
    options = schema.options
    functions = column_functions(schema)
    groups = {name: by for by, members in options.sequence_groups.items() for name in (*by, *members)}
    return {
        column.id: {
            "sequence-group": groups.get(column.name),
            "aggregate-function": functions.get(column.name),
            "ignore-retract": options.ignore_retract.get(column.name, False),
            "list-agg-delimiter": options.delimiters.get(column.name, ","),
        }
        for column in schema.fields
    }
