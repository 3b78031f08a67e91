"""Revisions that the log cannot carry: they are too large, or the merge engine would make something else of them.

A keyed revision takes every version of its keys out of the old files, so its rows stand alone under any engine.
A revision of an append table removes the rows that met a condition at one version, and spares those that came later.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa
from pyroaring import BitMap

from rtd.filters import parse_filter
from rtd.format.buckets import BucketId
from rtd.format.manifests import DataFile
from rtd.format.schema import TableSchema
from rtd.format.words import as_arrow
from rtd.lake.dead_rows import DeadRows
from rtd.lake.file_reader import FileReader
from rtd.lake.files import TableFiles
from rtd.lake.key_search import find_keys
from rtd.lake.version import Bucket, Version
from rtd.rows.batches import Changes, keep
from rtd.rows.keys import SortedKeys
from rtd.rows.routing import route
from rtd.staging.area import StagingArea, differing
from rtd.staging.change import Buckets, ChangeWithRows, Progress, Swap
from rtd.staging.inserting import Insertion
from rtd.staging.joining import Joining
from rtd.staging.matching import Matches
from rtd.staging.removal import BucketRemoval, Condition, Positions, Removal
from rtd.tasks import map_concurrently


def unmerged(schema: TableSchema) -> TableSchema:
    """The schema with the options of a table that stores each row as it is given, and takes any delete."""
    options = {key: text for key, text in schema.raw_options.items() if not key.endswith(".remove-record-on-delete")}
    options.pop("sequence.field", None)
    plain = {"merge-engine": "deduplicate", "ignore-delete": "false", "deletion-vectors.enabled": "false"}
    return replace(schema, raw_options=options | plain)


class KeyedRevising(ChangeWithRows):
    """An insert among its rows is what that key holds afterwards, and a retraction removes its key.

    It must be planned only under the schema that it was made with.
    """

    def __init__(self, area: StagingArea, schema: TableSchema) -> None:
        self._area = area
        self._schema = unmerged(schema)
        self._new: Buckets = {}
        self._gone: Buckets = {}
        """The keys that go, as rows. These files are only searched, and never published."""
        self._is_sealed = False
        self._joining = Joining(area)
        self._removals: dict[BucketId, BucketRemoval] = {}

    async def add(self, piece: Sequence[Changes]) -> None:
        new, gone = await self._area.versions.files.runtime.compute(partial(self._split, piece), bulk=True)
        self._new = await self._with(self._new, new)
        self._gone = await self._with(self._gone, gone)
        await self._area.keep_only(self._new, self._gone)

    def _split(self, piece: Sequence[Changes]) -> tuple[list[pa.RecordBatch], list[pa.RecordBatch]]:
        new = [part.rows if part.kinds is None else keep(part.rows, part.kinds & 1 == 0) for part in piece]
        gone = [self._blanked(keep(part.rows, part.kinds & 1 == 1)) for part in piece if part.kinds is not None]
        return new, gone

    def _blanked(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """The rows with null wherever that is allowed, so that little more than their keys is stored."""
        columns = [
            pa.nulls(len(rows), column.type) if field.nullable else column
            for field, column in zip(rows.schema, rows.columns, strict=True)
        ]
        return pa.RecordBatch.from_arrays(columns, schema=rows.schema)

    async def _with(self, buckets: Buckets, batches: list[pa.RecordBatch]) -> Buckets:
        parts = [Changes(rows, None) for rows in batches if rows.num_rows]
        if not parts:
            return buckets
        written = await self._area.write(buckets, self._schema, parts)
        return await self._area.compact(written, self._schema, differing(written, buckets))

    def _files_of(self, bucket: BucketId) -> list[DataFile]:
        return [file for staged in (self._new, self._gone) if bucket in staged for file in staged[bucket].files]

    async def touches(self, rows: pa.RecordBatch) -> bool:
        """Whether any of these rows has a key that the revision changes."""
        table = self._area.files(self._schema)
        for bucket, keys in await table.runtime.compute(partial(keys_by_bucket, rows, self._schema), rows.nbytes):
            for file in self._files_of(bucket):
                found, _ = await find_keys(FileReader(table, self._schema, bucket, file), keys, bulk=True)
                if len(found):
                    return True
        return False

    async def plan(self, version: Version, schema: TableSchema) -> Swap:
        if not self._is_sealed:
            self._new = await self._area.compact_fully(self._new, self._schema)
            self._is_sealed = True
            await self._area.keep_only(self._new, self._gone)
        touched = sorted({*self._new, *self._gone})
        table = self._area.files(schema)
        left = await map_concurrently(lambda at: self._without_keys(table, at, version.bucket(at)), touched)
        buckets = dict(zip(touched, left, strict=True))
        return Swap(
            buckets | await self._joining.joined({at: buckets[at] for at in self._new}, self._new, schema), None
        )

    async def _without_keys(self, table: TableFiles, bucket: BucketId, files: Bucket) -> Bucket:
        gone = await self._joining.displaced(table, bucket, files, self._files_of(bucket))
        if not gone:
            return files
        if bucket not in self._removals:
            self._removals[bucket] = BucketRemoval(bucket, Matches(parse_filter("", table.schema), Progress()))
        return await self._removals[bucket].without(table, files, gone)


def keys_by_bucket(rows: pa.RecordBatch, schema: TableSchema) -> list[tuple[BucketId, SortedKeys]]:
    """The distinct keys of these rows, as each bucket's files have them."""
    order, buckets = route(rows, schema)
    keys = rows.select(schema.key_names)
    keys = keys if order is None else keys.take(as_arrow(order))
    return [(bucket, SortedKeys.distinct(keys[place].columns)) for bucket, place in buckets]


class AppendRevising(ChangeWithRows):
    """Removes the rows of `base` that meet a condition, and adds its own. The caller keeps `base` pinned.

    It must be planned only for versions that appends and compactions have made of `base`. Those keep the order of each
    bucket's rows. So if a bucket had N matches then, they are its first N now, whichever files hold them.
    """

    def __init__(self, area: StagingArea, schema: TableSchema, base: Version, condition: Condition) -> None:
        self._area = area
        self._base = base
        self._condition = condition
        self._insertion = Insertion(area, schema)
        self._removal = Removal(area, condition, Progress())
        self._parts: dict[BucketId, BucketRemoval] = {}
        self._counts: dict[BucketId, int] | None = None
        """How many matches `base` has in each bucket that has any."""

    async def add(self, piece: Sequence[Changes]) -> None:
        await self._insertion.add(piece)

    async def plan(self, version: Version, schema: TableSchema) -> Swap:
        table = self._area.files(schema)
        if self._counts is None:
            found = await self._matches(table, self._base)
            self._counts = {
                bucket: sum(map(len, positions.values())) for bucket, positions in found.items() if positions
            }
        counts = self._counts
        matches = await self._matches(table, version)

        async def without_old_matches(bucket: BucketId) -> Bucket:
            files = version.bucket(bucket)
            part = self._parts.setdefault(bucket, self._removal.of(bucket))
            return await part.without(table, files, _first(counts[bucket], matches[bucket], files))

        left = dict(zip(counts, await map_concurrently(without_old_matches, counts), strict=True))
        return Swap(left | self._insertion.on_top_of({**version.buckets, **left}), None)

    async def _matches(self, table: TableFiles, version: Version) -> Mapping[BucketId, Positions]:
        await self._removal.find(version, table.schema)
        if not self._condition.takes_whole_partitions:
            return {bucket: part.matches.positions for bucket, part in self._removal.buckets.items()}

        async def live_rows(bucket: BucketId) -> Positions:
            files = version.bucket(bucket)
            dead = await DeadRows.load(table, bucket, files)
            return {file.name: BitMap(range(file.rows)) - dead.of(file.name) for file in files.files}

        whole = list(await self._removal.remaining(table.schema))
        return dict(zip(whole, await map_concurrently(live_rows, whole), strict=True))


def _first(count: int, positions: Positions, files: Bucket) -> Positions:
    """The oldest `count` of these rows of an append table's bucket."""
    first = {}
    for file in sorted(files.files, key=lambda file: file.min_sequence):
        if count and (rows := positions.get(file.name)):
            first[file.name] = rows if len(rows) <= count else rows[:count]
            count -= len(first[file.name])
    return first
