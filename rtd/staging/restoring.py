"""The rows of an earlier snapshot, under the table's present columns and options.

A file that the table has dropped is never named again. Any engine's expiry deletes it together with the snapshot that
dropped it, even if a later one has brought it back. So the files that are no longer live are copied under new names.
"""

from dataclasses import replace

from rtd.errors import ConflictError
from rtd.format.buckets import BucketId
from rtd.format.manifests import DataFile
from rtd.format.options import IGNORE_DELETE_OPTIONS
from rtd.format.schema import TableSchema
from rtd.lake.breaks import find_break
from rtd.lake.dead_rows import DeadRows
from rtd.lake.file_reader import FileReader
from rtd.lake.files import TableFiles
from rtd.lake.outdated import OutdatedFilesError, check_files
from rtd.lake.time_travel import schema_at
from rtd.lake.version import NO_FILES, Bucket, Version
from rtd.staging.area import StagingArea
from rtd.staging.change import Buckets, Progress, StagedChange, Swap
from rtd.staging.copying import Copier
from rtd.staging.removal import count_of
from rtd.tasks import map_concurrently

_MERGING_OPTIONS = ("deletion-vectors.enabled", *IGNORE_DELETE_OPTIONS)


class Restore(StagedChange):
    """Brings back a version, which the caller keeps pinned."""

    def __init__(self, area: StagingArea, earlier: Version, progress: Progress) -> None:
        self._area = area
        self._earlier = earlier
        self._progress = progress
        self._wanted: Buckets | None = None
        """The earlier rows in the present layout. The files are a mix of earlier ones and staged ones."""
        self._bucket_count = 0
        self._copies: dict[str, DataFile] = {}
        """The copies that have been made, by the name of the original."""
        self._restored: dict[BucketId, tuple[list[DataFile], Bucket]] = {}
        """For each bucket, the files for which its deletion vectors were last written, and the result."""

    async def plan(self, version: Version, schema: TableSchema) -> Swap:
        versions = self._area.versions
        if found := find_break(versions.files.schemas, schema_at(versions, self._earlier).id, schema.id):
            raise ConflictError(
                f"snapshot {self._earlier.id} of {versions.name} cannot be restored, because {found.reason} since; "
                "its rows can still be read with as_of"
            )
        if self._wanted is None:
            self._wanted = await self._lay_out(version, schema)
            self._bucket_count = schema.options.buckets
        if self._bucket_count != schema.options.buckets:
            raise ConflictError("another engine has changed the number of buckets during the restore; try again")
        wanted = self._wanted
        table = self._area.files(schema)
        restored = await map_concurrently(lambda at: self._restore(table, at, wanted[at], version.bucket(at)), wanted)
        buckets = {**dict.fromkeys(version.buckets, NO_FILES), **dict(zip(wanted, restored, strict=True))}
        return Swap(buckets, count_of(buckets, table))

    async def _lay_out(self, version: Version, schema: TableSchema) -> Buckets:
        earlier = self._earlier
        then = schema_at(self._area.versions, earlier)
        has_same_buckets = all(files.total_buckets == schema.options.buckets for files in earlier.buckets.values())
        if has_same_buckets and _merging(then) == _merging(schema) and await self._suits_iceberg(version, schema):
            return await self._area.lift(earlier.buckets, schema)
        return await Copier(self._area, schema, self._progress).copy(earlier, _as_merged_by(then, schema))

    async def _suits_iceberg(self, version: Version, schema: TableSchema) -> bool:
        """Whether Iceberg's readers, if the table has any, can take the earlier files as they are."""
        if schema.options.iceberg:
            returning = {at: files for at, files in self._earlier.buckets.items() if files != version.bucket(at)}
            try:
                await check_files(self._area.files(schema), schema, returning)
            except OutdatedFilesError:
                return False
        return True

    async def _restore(self, table: TableFiles, bucket: BucketId, wanted: Bucket, now: Bucket) -> Bucket:
        """The wanted bucket, of files that are live now or that no snapshot has ever named."""
        is_live = {(file.level, file.name) for file in now.files}
        was_named = {file.name for file in self._earlier.bucket(bucket).files}
        files = []
        for file in wanted.files:
            is_usable = (file.level, file.name) in is_live or file.name not in was_named
            files.append(file if is_usable else await self._copy(table, bucket, file))
        if files == list(now.files) and wanted.indexes == now.indexes:
            return now
        if bucket not in self._restored or self._restored[bucket][0] != files:
            restored = replace(wanted, files=tuple(files), indexes=())
            dead = await DeadRows.load(table, bucket, wanted)
            renamed = DeadRows(table, bucket, restored, {})
            for old, new in zip(wanted.files, files, strict=True):
                if dead.count(old.name):
                    renamed.add(new.name, dead.of(old.name))
            self._restored[bucket] = files, replace(restored, indexes=await renamed.save(()) or ())
        return self._restored[bucket][1]

    async def _copy(self, table: TableFiles, bucket: BucketId, file: DataFile) -> DataFile:
        if file.name not in self._copies:
            self._progress.total += file.rows
            original = FileReader(table, table.schema, bucket, file)
            await original.open()  # This refuses a file that is missing or cut short.
            # The end of the name says whether the file is full. Other engines' file indexes are left behind.
            name = f"data-{table.runtime.uuid()}-{file.name.rpartition('-')[2]}"
            with await table.budget.stagings.reserve(file.size, table.storage.stall):
                await table.storage.write(table.data_path(bucket, name), await table.storage.read(original.path))
            self._copies[file.name] = replace(file, name=name, extra_files=())
            self._progress.done += file.rows
        return self._copies[file.name]


def _merging(schema: TableSchema) -> tuple[bool, bool]:
    """The options that another engine can change, and that decide which rows the same files hold."""
    return schema.has_lifts, schema.options.ignore_delete


def _as_merged_by(then: TableSchema, schema: TableSchema) -> TableSchema:
    """The present columns, with the options under which the earlier files were merged."""
    options = {key: value for key, value in schema.raw_options.items() if key not in _MERGING_OPTIONS}
    options |= {key: value for key, value in then.raw_options.items() if key in _MERGING_OPTIONS}
    return replace(schema, raw_options=options)
