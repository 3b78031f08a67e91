"""A table's files without the rows that meet a condition.

A condition on partitions alone drops whole buckets, and reads nothing. Otherwise the rows are added to the deletion
vectors, or where there are none, each file that has some is written again without them, at the same level.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

from pyroaring import BitMap

from rtd.errors import ConflictError
from rtd.filters import parse_filter
from rtd.format.buckets import BucketId
from rtd.format.manifests import DataFile
from rtd.format.schema import TableSchema
from rtd.lake.bucket_reader import BucketReader, count_from_metadata, surviving
from rtd.lake.dead_rows import DeadRows
from rtd.lake.file_reader import FileReader, stored_fields
from rtd.lake.file_writer import FileWriter, file_bytes_max
from rtd.lake.files import TableFiles
from rtd.lake.version import NO_FILES, Bucket, Version
from rtd.realtime.scan import matching_buckets
from rtd.rows.merging import merge_engine
from rtd.staging.area import StagingArea
from rtd.staging.change import Buckets, Progress
from rtd.staging.matching import Matches
from rtd.tasks import map_concurrently

_QUOTED_LENGTH_MAX = 200

Positions = Mapping[str, BitMap]
"""Some rows of one bucket, by the name of their file."""


class Condition:
    """A SQL condition, with the columns that it meant when it was given. It never changes."""

    def __init__(self, where: str, schema: TableSchema) -> None:
        """Parsing can take seconds, so make it in a thread."""
        self.text = where[:_QUOTED_LENGTH_MAX]
        """As much of it as an error message quotes."""
        self.predicate = parse_filter(where, schema)
        self.takes_whole_partitions = self.predicate.columns <= set(schema.partition_keys)
        self._fields = [field for field in schema.fields if field.name in self.predicate.columns]

    def check_columns(self, schema: TableSchema) -> None:
        for field in self._fields:
            if schema.by_name.get(field.name) != field:
                raise ConflictError(f"the condition's column {field.name!r} has been altered; nothing was changed")


class Removal:
    """Follows a table, and works out its files without the matching rows. One task at a time calls it.

    Call `find` for each version. The other methods then answer for that version.
    """

    def __init__(self, area: StagingArea, condition: Condition, progress: Progress) -> None:
        self.buckets: dict[BucketId, BucketRemoval] = {}
        """The buckets that may hold matching rows, unless the condition takes whole partitions."""
        self._area = area
        self._condition = condition
        self._progress = progress
        self._may_match: dict[tuple[BucketId, int | None], bool] = {}
        """Whether the condition allows a bucket. That depends on the number of buckets in its partition too."""
        self._whole: Buckets = {}

    async def find(self, version: Version, schema: TableSchema) -> int | None:
        """Take in a version, and return how many of its rows match, if that is known without reading partitions."""
        self._condition.check_columns(schema)
        table = self._area.files(schema)
        chosen = await table.runtime.compute(partial(self._choose, version, schema), 256 * len(version.buckets))
        if self._condition.takes_whole_partitions:
            self._whole = chosen
            return count_of(chosen, table)
        self.buckets = {bucket: self.of(bucket) for bucket in chosen}
        changed = [part for bucket, part in self.buckets.items() if part.is_behind(chosen[bucket], schema)]
        readers = await map_concurrently(lambda part: self._reader(table, part.id, chosen[part.id]), changed)
        for part, reader in zip(changed, readers, strict=True):
            self._progress.total += sum(file.file.rows for side in part.matches.untested(reader) for file in side)
        await map_concurrently(lambda at: changed[at].update(table, readers[at], chosen), range(len(changed)))
        return sum(part.matches.count for part in self.buckets.values())

    def _choose(self, version: Version, schema: TableSchema) -> Buckets:
        places = {bucket: (bucket, files.total_buckets) for bucket, files in version.buckets.items()}
        new = [bucket for bucket, place in places.items() if place not in self._may_match]
        matching = set(matching_buckets(new, version, schema, self._condition.predicate))
        self._may_match |= {places[bucket]: bucket in matching for bucket in new}
        return {bucket: version.bucket(bucket) for bucket, place in places.items() if self._may_match[place]}

    def of(self, bucket: BucketId) -> "BucketRemoval":
        return self.buckets.get(bucket) or BucketRemoval(bucket, Matches(self._condition.predicate, self._progress))

    async def _reader(self, table: TableFiles, bucket: BucketId, files: Bucket) -> BucketReader:
        engine = merge_engine(table.schema)
        needed = {*self._condition.predicate.columns, *engine.columns}
        fields = [field for field in table.schema.fields if field.name in needed]
        return BucketReader(table, engine, bucket, files, await DeadRows.load(table, bucket, files), fields, bulk=True)

    async def remaining(self, schema: TableSchema, but_for: Collection[BucketId] = ()) -> Buckets:
        """The new files of the buckets that lose rows."""
        if self._condition.takes_whole_partitions:
            return dict.fromkeys(self._whole, NO_FILES)
        table = self._area.files(schema)
        parts = [part for part in self.buckets.values() if part.matches.positions and part.id not in but_for]
        left = await map_concurrently(lambda part: part.without(table, part.files, part.matches.positions), parts)
        return {part.id: files for part, files in zip(parts, left, strict=True)}


class BucketRemoval:
    """One bucket's matches, and the files that have been written without them. One task at a time calls it."""

    def __init__(self, bucket: BucketId, matches: Matches) -> None:
        self.id = bucket
        self.matches = matches
        self.files = NO_FILES
        """The bucket as `matches` last saw it."""
        self._schema: TableSchema | None = None
        self._rewritten: dict[str, tuple[BitMap, list[DataFile]]] = {}
        """For each file, the rows that were left out of its last rewrite, and the files that this made."""
        self._last: tuple[Bucket, Positions, Bucket] | None = None
        """The arguments and the result of the last call to `without`."""

    def is_behind(self, files: Bucket, schema: TableSchema) -> bool:
        return files is not self.files or schema is not self._schema

    async def update(self, table: TableFiles, reader: BucketReader, buckets: Buckets) -> None:
        await self.matches.update(table, reader)
        self.files = buckets[self.id]
        self._schema = table.schema

    async def without(self, table: TableFiles, files: Bucket, gone: Positions) -> Bucket:
        """The bucket without these rows."""
        if self._last is None or self._last[0] is not files or self._last[1] != gone:
            self._last = files, gone, await self._without(table, files, gone)
        return self._last[2]

    async def _without(self, table: TableFiles, files: Bucket, gone: Positions) -> Bucket:
        dead = await DeadRows.load(table, self.id, files)
        for name, positions in gone.items():
            dead.add(name, positions)

        async def rest_of(file: DataFile) -> list[DataFile]:
            if dead.count(file.name) == file.rows:
                return []
            if file.name not in gone or table.schema.options.deletion_vectors:
                return [file]
            positions = dead.of(file.name)
            if file.name not in self._rewritten or self._rewritten[file.name][0] != positions:
                written = await _write_without(FileReader(table, table.schema, self.id, file), dead)
                self._rewritten[file.name] = positions, written
            # A compaction may have moved the file since it was rewritten.
            return [replace(part, level=file.level) for part in self._rewritten[file.name][1]]

        kept = tuple(file for rest in await map_concurrently(rest_of, files.files) for file in rest)
        indexes = await dead.save({file.name for file in files.files} - {file.name for file in kept})
        return replace(files, files=kept, indexes=files.indexes if indexes is None else indexes)


async def _write_without(file: FileReader, gone: DeadRows) -> list[DataFile]:
    """Write a file's other rows again. They keep their place among the bucket's runs, and their age."""
    table = file.table
    old = file.file
    writer = FileWriter(table, file.schema, file.bucket, level=old.level, first_sequence=old.min_sequence)
    size = min(16 * old.size, 2 * file_bytes_max(table), table.budget.left_to_commits)
    with await table.budget.upkeep.reserve(size, table.storage.stall):
        opened = await file.open()
        for group in opened.footer.groups:
            selection = surviving(file, opened, group, gone, None)
            await writer.write(await file.read(opened, group, stored_fields(file.schema), selection, bulk=True))
        written = [replace(new, created_ms=old.created_ms) for new in await writer.finish()]
    if file.schema.key_names:
        return [replace(new, min_sequence=old.min_sequence, max_sequence=old.max_sequence) for new in written]
    return written


def count_of(buckets: Buckets, table: TableFiles) -> int | None:
    """The live rows of these buckets, if their metadata gives the number exactly."""
    counts = [count_from_metadata(table.schema, files, table.schemas) for files in buckets.values()]
    return None if None in counts else sum(filter(None, counts))
