"""Refusing the alters and swaps after which a table could not be published for Iceberg's readers."""

from functools import partial
from typing import TYPE_CHECKING

from rtd.errors import ConflictError, UnsupportedError
from rtd.format.iceberg_files import named_columns, schema_obstacles
from rtd.format.iceberg_rules import check_location
from rtd.format.options import ICEBERG
from rtd.format.schema import TableSchema
from rtd.lake.outdated import OutdatedFilesError, check_buckets, check_files, check_schemas
from rtd.lake.version import Edit
from rtd.lake.version_set import VersionSet

if TYPE_CHECKING:
    from rtd.engine.running import RunningTable


async def check_alter(running: "RunningTable", before: TableSchema, after: TableSchema) -> None:
    """Raise `UnsupportedError` if Iceberg's readers would misread the table's files after this alter.

    Call this before writes are paused, since it may read the footer of every file.
    """
    check_location(after, running.versions.files.storage.url)
    if not after.options.iceberg:
        return
    if before.options.iceberg and not await _breaks_name_mapping(running, before, after):
        return
    versions = running.versions
    version = versions.version
    try:
        if after.options.buckets == before.options.buckets:
            with versions.pinned(version.id):
                await check_files(versions.files, after, version.buckets)
        elif version.buckets:  # A change of buckets rewrites every file, but under the present columns.
            for reason in schema_obstacles(before, after):
                raise OutdatedFilesError(reason, versions.files)
    except OutdatedFilesError as error:
        if before.options.iceberg:
            raise UnsupportedError(f"{ICEBERG} does not allow this alter yet: {error}") from None
        raise _cannot_enable(versions, after, error) from None


async def _breaks_name_mapping(running: "RunningTable", before: TableSchema, after: TableSchema) -> bool:
    """Whether readers find columns by name, and one of those names would come to mean another column, or none."""
    if before.fields == after.fields:
        return False
    await running.published()  # After a start, this reads the metadata.
    if not running.publisher.has_name_mapping:
        return False
    schemas = running.versions.files.schemas
    now, then = (named_columns(schemas, schema) for schema in (before, after))
    return any(name not in then or then[name].id != column.id for name, column in now.items())


async def check_enabling(versions: VersionSet, schema: TableSchema) -> None:
    """Check the files again, without I/O, once all rows are committed and the option is about to be switched on."""
    try:
        await versions.files.runtime.compute(partial(check_buckets, versions.files, schema, versions.version.buckets))
    except OutdatedFilesError as error:
        raise _cannot_enable(versions, schema, error) from None


async def check_swap(versions: VersionSet, schema: TableSchema, edit: Edit) -> None:
    """Refuse a job's files if they were staged before a change of type that Iceberg's readers cannot follow."""
    if schema.options.iceberg:
        added = (entry.file for entry in edit.entries if entry.adds)
        try:
            await versions.files.runtime.compute(partial(check_schemas, versions.files, schema, added))
        except OutdatedFilesError as error:
            raise ConflictError(
                f"{ICEBERG} was switched on for {versions.name} during the job, which must begin again: {error.reason}"
            ) from None


def _cannot_enable(versions: VersionSet, schema: TableSchema, error: OutdatedFilesError) -> UnsupportedError:
    cause = str(error)
    if schema.fields != versions.schema.fields:  # A compaction before this alter would keep the present columns.
        remedy = f"change the columns in an alter of their own, and then run `rtd compact {versions.name}`"
        cause = f"{error.reason}; {remedy}"
    return UnsupportedError(f"{ICEBERG} cannot be switched on yet: {cause}")
