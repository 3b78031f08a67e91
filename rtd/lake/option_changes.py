"""Files that were written under other options than the table has now.

A read relies on what the options promise: that a key lies in the bucket of its hash, or that it is alive only once
above level 0. Another engine can change an option and leave the files as they are. Each data file names the schema that
it was written under, so rtd can tell. It then reads with more care where that is enough, and otherwise refuses.
"""

import itertools
from collections.abc import Iterator, Mapping

from rtd.format.buckets import BucketId, bucket_folder
from rtd.format.foreign_options import Effect
from rtd.format.schema import TableSchema
from rtd.format.support import column_functions, options_with
from rtd.lake.version import Bucket

Schemas = Mapping[int, TableSchema]


def lifts_since(schemas: Schemas, schema: TableSchema) -> int:
    """The first schema from which on, up to this one, a commit has left each key alive only once above level 0."""
    others = (old.id for old in schemas.values() if old.id < schema.id and _lifting(old) != _lifting(schema))
    return max(others, default=-1) + 1


def _lifting(schema: TableSchema) -> object:
    return schema.options.deletion_vectors, schema.options.merge_engine == "first-row"


def has_kept_vectors(schemas: Schemas) -> bool:
    """Whether deletion vectors are on and were never switched off. No writer tends them while they are off."""
    enabled = [schemas[number].options.deletion_vectors for number in sorted(schemas)]
    return enabled[-1] and all(before <= after for before, after in itertools.pairwise(enabled))


def files_obstacle(schemas: Schemas, buckets: Mapping[BucketId, Bucket]) -> str | None:
    """Why these files cannot be read under the newest schema, if they cannot. It names the option."""
    schema = schemas[max(schemas)]
    # Most alters change only columns, and then the files need not be looked at.
    others = {old.id: old for old in schemas.values() if _premises(old) != _premises(schema)}
    for bucket, files in buckets.items() if others else ():
        # The oldest run holds a whole row for each of its keys, by whichever rules it was made.
        newer = {file.schema_id for run in files.runs[files.level_0_runs : -1] for file in run}
        for number in sorted({file.schema_id for file in files.files} & others.keys()):
            changes = _fatal_changes(others[number], schema, bucket, files, is_above_oldest=number in newer)
            if change := next(changes, None):
                return f"it has files from schema {number}, {change}; rewrite the table with the engine that wrote it"
    return None


def _premises(schema: TableSchema) -> object:
    return schema.raw_options, schema.primary_keys, schema.partition_keys


def _fatal_changes(
    old: TableSchema, new: TableSchema, bucket: BucketId, files: Bucket, *, is_above_oldest: bool
) -> Iterator[str]:
    """`is_above_oldest` says whether a file of the `old` schema lies between level 0 and the bucket's oldest run."""
    before = old.options
    now = new.options
    for key in options_with(old, Effect.CHANGES_FILES):
        yield f"whose option {key} is not supported"
    if _ids(old, old.primary_keys) != _ids(new, new.primary_keys):
        yield "whose primary-key was another"
    if _ids(old, old.partition_keys) != _ids(new, new.partition_keys):
        yield "whose partition columns were others"
    if before.buckets == -2 and bucket.bucket < 0:
        yield "whose bucket=-2 left them unsorted"
    for option, is_changed in (
        ("partition.default-name", before.default_partition != now.default_partition),
        ("partition.legacy-name", before.legacy_partition_names != now.legacy_partition_names),
    ):
        if is_changed and bucket_folder(old, bucket) != bucket_folder(new, bucket):
            yield f"whose {option} gave them another folder"
    if not new.key_names:
        return
    if (files.total_buckets or 0) > 1:
        if [field.id for field in old.bucket_fields] != [field.id for field in new.bucket_fields]:
            yield "whose bucket-key put keys in other buckets"
        if before.bucket_function != now.bucket_function:
            yield "whose bucket-function.type put keys in other buckets"
    if now.merge_engine == "first-row" and before.merge_engine != "first-row":
        rows = [file for file in files.files if file.schema_id == old.id]
        if is_above_oldest or any(file.level == 0 or file.retractions for file in rows):
            yield f"which are not merged yet, and whose merge-engine was {before.merge_engine}"
    # Rows that deletion vectors have marked are not folded in again, so those levels can be read either way.
    if is_above_oldest and not before.deletion_vectors and _misreads_levels(old, new):
        yield "whose changelog-producer, force-lookup or deletion-vectors.enabled had its levels merge otherwise"


def _misreads_levels(old: TableSchema, new: TableSchema) -> bool:
    """Whether a read would skip older rows that are not folded in yet, or be wrong for folding some in again."""
    if old.options.repeats_older_levels == new.options.repeats_older_levels:
        return False
    if new.options.repeats_older_levels or new.options.remove_on_delete:
        return True
    # A retraction may have emptied a `last_non_null_value`, and the older row would then fill it again.
    return not {"sum", "product", "listagg", "last_non_null_value"}.isdisjoint(column_functions(new).values())


def _ids(schema: TableSchema, names: tuple[str, ...]) -> list[int]:
    return [schema.field(name).id for name in names]
