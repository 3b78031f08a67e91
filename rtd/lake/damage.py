"""Telling whether a file is still damaged, and going on without the files that are."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from rtd.format.buckets import BucketId
from rtd.format.deletion_vectors import DELETION_VECTORS
from rtd.format.manifests import DataFile, ManifestEntry
from rtd.lake.bucket_reader import BucketReader
from rtd.lake.dead_rows import DeadRows, forget_vectors
from rtd.lake.file_reader import DamagedFileError, FileReader, stored_fields
from rtd.lake.files import TableFiles
from rtd.lake.key_search import all_keys
from rtd.lake.version import Bucket, Edit, Version
from rtd.tasks import map_concurrently


async def read_through(table: TableFiles, bucket: BucketId, file: DataFile) -> None:
    """Decode all of a data file from storage, past the cache. Raises `DamagedFileError` at the first fault."""
    schema = table.schema_of(file)
    fields = stored_fields(schema)
    reader = FileReader(table, schema, bucket, file)
    reader.forget()
    opened = await reader.open()
    for group in opened.footer.groups:
        size = 2 * reader.decoded_size(opened.footer, group, fields)
        with await table.budget.upkeep.reserve(size, table.storage.stall):
            await reader.read(opened, group, fields, bulk=True)


async def find_damage(table: TableFiles, version: Version) -> dict[BucketId, list[str]]:
    """Read every file of a pinned version. Returns the names of those that are damaged or missing, by bucket."""
    found = await map_concurrently(lambda bucket: _damaged_in(table, bucket, version.bucket(bucket)), version.buckets)
    return {bucket: names for bucket, names in zip(version.buckets, found, strict=True) if names}


async def _damaged_in(table: TableFiles, bucket: BucketId, files: Bucket) -> list[str]:
    names = await _unreadable(table, bucket, files.files)
    forget_vectors(table, files)
    try:
        await DeadRows.load(table, bucket, files)
    except DamagedFileError as error:
        names.append(error.file_name)
    return names


async def _unreadable(table: TableFiles, bucket: BucketId, files: Iterable[DataFile]) -> list[str]:
    """The names of those of these data files that cannot be read."""
    names = []
    for file in files:
        try:
            await read_through(table, bucket, file)
        except DamagedFileError:
            names.append(file.name)
    return names


async def discarding(
    table: TableFiles, base: Version, suspects: Mapping[BucketId, Collection[str]]
) -> tuple[Edit, list[str]]:
    """The edit that drops the files of `find_damage` that are still there and still damaged, and their names.

    Every row of a discarded data file is lost, also those that could still have been read. What becomes of its keys
    depends on the file:

    - Above level 0 of a table with deletion vectors, or of a `first-row` table, the keys are gone. Their older
      versions were marked dead or dropped when the file was lifted, and stay so.
    - Otherwise the table is as if the file's changes had never been written. Older versions that other files still
      hold are read again, also of keys that the file deleted.

    Lost deletion vectors are worked out again from the keys. Replaced rows stay dead, but deleted ones may come back.

    The caller should lift after it has committed the edit, since the damage may have kept level 0 waiting.
    """
    edit = Edit("OVERWRITE")
    found = await map_concurrently(lambda at: _discard_in(table, at, base.bucket(at), suspects[at], edit), suspects)
    return edit, sorted(name for in_bucket in found for name in in_bucket)


async def _discard_in(
    table: TableFiles, bucket: BucketId, files: Bucket, suspects: Collection[str], edit: Edit
) -> list[str]:
    """Add one bucket's part to the edit, and return the names of the files that it drops."""
    names = await _unreadable(table, bucket, [file for file in files.files if file.name in suspects])
    total_buckets = files.total_buckets or table.schema.options.buckets
    edit.entries += [ManifestEntry(False, bucket, total_buckets, file) for file in files.files if file.name in names]
    sound = tuple(file for file in files.files if file.name not in names)
    forget_vectors(table, files)
    try:
        dead = await DeadRows.load(table, bucket, files)
    except DamagedFileError:
        names += [index.name for index in files.indexes if index.type == DELETION_VECTORS]
        edit.indexes[bucket] = files.other_indexes
        dead = await _replaced_rows(table, bucket, replace(files, files=sound, indexes=files.other_indexes))
    indexes = await dead.save(names) if names else None
    if indexes is not None:
        edit.indexes[bucket] = indexes
    return names


async def _replaced_rows(table: TableFiles, bucket: BucketId, files: Bucket) -> DeadRows:
    """The rows above level 0 whose key is also in a newer level."""
    reader = await BucketReader.for_upkeep(table, bucket, files)
    for newer in reader.base:
        if older := [file for file in reader.base if file.level > newer.level]:
            await reader.mark_dead(await all_keys(newer), older)
    return reader.dead
