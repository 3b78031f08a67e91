"""The data files that Iceberg's readers would misread. A full compaction rewrites them, whatever their size.

The schema that a file was written under settles most cases. For another engine's file, the footer must be read too.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from rtd.errors import CorruptionError, UnsupportedError
from rtd.format.buckets import BucketId
from rtd.format.iceberg_files import Likeness, likeness, misnamed, named_columns, schema_obstacles
from rtd.format.iceberg_rules import table_obstacles
from rtd.format.manifests import DataFile
from rtd.format.schema import TableSchema
from rtd.format.support import write_obstacle
from rtd.lake.bucket_reader import needs_merge
from rtd.lake.file_reader import FOOTER, FileReader
from rtd.lake.files import TableFiles
from rtd.lake.option_changes import lifts_since
from rtd.lake.version import Bucket
from rtd.tasks import map_concurrently

log = logging.getLogger(__name__)

_UNMARKED = "some files may hold versions of rows that no deletion vector marks"


class OutdatedFilesError(UnsupportedError):
    """Some files must be rewritten before Iceberg's readers may see them."""

    def __init__(self, reason: str, table: TableFiles) -> None:
        remedy = f"`rtd compact {table.name}` rewrites them"
        if write_obstacle(table.schema):
            remedy = "rtd only reads this table, so the engine that wrote them must rewrite them"
        super().__init__(f"{reason}; {remedy}")
        self.reason = reason


async def check_files(table: TableFiles, schema: TableSchema, buckets: Mapping[BucketId, Bucket]) -> None:
    """Raise `OutdatedFilesError` if these files would be misread under this schema, even once they are lifted."""
    await table.runtime.compute(partial(check_buckets, table, schema, buckets), bulk=True)
    await check_footers(table, schema, await table.runtime.compute(partial(_readers, table, buckets), bulk=True))


def check_buckets(table: TableFiles, schema: TableSchema, buckets: Mapping[BucketId, Bucket]) -> None:
    """Make those checks of `check_files` that need no I/O."""
    check_schemas(table, schema, (file for files in buckets.values() for file in files.files))
    if any(needs_merge(schema, files, table.schemas) for files in buckets.values() if not files.level_0_runs):
        raise OutdatedFilesError(_UNMARKED, table)


def check_schemas(table: TableFiles, schema: TableSchema, files: Iterable[DataFile]) -> None:
    """Raise `OutdatedFilesError` if the schema that one of these files was written under does not fit this one."""
    for file in {file.schema_id: file for file in files if file.schema_id != schema.id}.values():
        for reason in _obstacles(table, table.schema_of(file), schema):
            raise OutdatedFilesError(reason, table)


def _obstacles(table: TableFiles, written: TableSchema, schema: TableSchema) -> Iterator[str]:
    yield from schema_obstacles(written, schema)
    if schema.has_lifts and written.id < lifts_since(table.schemas, schema):
        yield _UNMARKED


async def check_footers(table: TableFiles, schema: TableSchema, readers: Iterable[FileReader]) -> set[str]:
    """Check the field ids and Parquet types in these files, and return the names of the files that have no ids."""
    unknown = [reader for reader in readers if not _is_ours(reader)]
    without_ids = []
    for reader, found in zip(unknown, await map_concurrently(_likeness, unknown), strict=True):
        if found is Likeness.OTHER:
            reason = f"some files, such as {reader.name}, have other field ids or Parquet types than Iceberg needs"
            raise OutdatedFilesError(reason, table)
        if found is Likeness.WITHOUT_IDS:
            without_ids.append(reader)
    if without_ids:
        newest = max(schema, table.schema, key=lambda one: one.id)  # A tag's files are read by the newest names too.
        named = await table.runtime.compute(partial(named_columns, table.schemas, newest), bulk=True)
        schemas = {reader.written.id: reader.written for reader in without_ids}
        for name in filter(None, (misnamed(written, named) for written in schemas.values())):
            reason = f"some files have no field ids, so Iceberg cannot follow a change to the name {name!r}"
            raise OutdatedFilesError(reason, table)
    return {reader.name for reader in without_ids}


async def find_outdated(table: TableFiles, buckets: Mapping[BucketId, Bucket]) -> frozenset[str]:
    """Return the names of the files that must be rewritten before `rtd.iceberg` is allowed.

    Once the table has that option, they include all files without field ids, since those rule out a rename.
    """
    schema = table.schema
    if any(table_obstacles(schema)):  # No rewrite would help.
        return frozenset()
    readers = await table.runtime.compute(partial(_readers, table, buckets), bulk=True)
    written = {reader.written.id: reader.written for reader in readers}
    unfit = {number for number, earlier in written.items() if any(_obstacles(table, earlier, schema))}
    named = await table.runtime.compute(partial(named_columns, table.schemas, schema), bulk=True)
    needing_ids = {number for number, earlier in written.items() if schema.options.iceberg or misnamed(earlier, named)}

    async def is_outdated(reader: FileReader) -> bool:
        if reader.written.id in unfit:
            return True
        try:
            found = await _likeness(reader)
        except (CorruptionError, UnsupportedError) as error:  # Whatever needs this file reports it.
            log.info("table %s: not looking at the field ids of %s: %s", table.name, reader.name, error)
            return False
        return found is Likeness.OTHER or (found is Likeness.WITHOUT_IDS and reader.written.id in needing_ids)

    verdicts = await map_concurrently(is_outdated, readers)
    return frozenset(reader.name for reader, verdict in zip(readers, verdicts, strict=True) if verdict)


def _readers(table: TableFiles, buckets: Mapping[BucketId, Bucket]) -> list[FileReader]:
    return [FileReader(table, table.schema, bucket, file) for bucket, files in buckets.items() for file in files.files]


def _is_ours(reader: FileReader) -> bool:
    """Whether the cache shows that this process wrote the file. Such a file needs no check, and so no request."""
    opened = reader.table.cache.get(FOOTER, reader.name)
    return bool(opened and opened.footer.is_trusted)


async def _likeness(reader: FileReader) -> Likeness:
    footer = (await reader.open()).footer
    if footer.is_trusted:
        return Likeness.SAME
    return await reader.table.runtime.compute(partial(likeness, footer.schema, reader.written), footer.nbytes)
