"""A table's rows in another number of buckets."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import ExitStack, aclosing
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from rtd.format.alteration import altered
from rtd.format.buckets import BucketId
from rtd.format.data_files import SYSTEM_FIELDS
from rtd.format.kinds import VALUE_KIND
from rtd.format.manifests import ManifestEntry
from rtd.format.schema import TableSchema
from rtd.format.snapshot import Snapshot
from rtd.format.words import integers
from rtd.lake.bucket_reader import BucketReader, live
from rtd.lake.file_reader import FileReader, stored_fields
from rtd.lake.file_writer import file_bytes_max
from rtd.lake.version import NO_FILES, Bucket, Version
from rtd.rows.batches import Changes, size_of
from rtd.staging.area import StagingArea, differing
from rtd.staging.change import Buckets, Progress, StagedChange, Swap

Rows = AsyncGenerator[pa.RecordBatch, None]
"""Batches with the columns of data files, so with the system columns if the table has a primary key."""


class Copier:
    """Writes rows from a table's files into staged buckets that are laid out as `schema` says. It holds no state."""

    def __init__(self, area: StagingArea, schema: TableSchema, progress: Progress) -> None:
        self._area = area
        self._schema = schema
        self._table = area.files(schema)
        self._progress = progress

    async def copy(self, version: Version, merged_by: TableSchema) -> Buckets:
        """All of a pinned version's rows, as that schema merges them. The area's other files are deleted."""
        self._progress.total += version.rows
        staged: Buckets = {}
        async with aclosing(self._rows_of(version, merged_by)) as rows:
            while (written := await self._write_piece(staged, rows)) is not None:
                staged = written
                await self._area.keep_only(staged)
        return staged

    async def replay(self, staged: Buckets, entries: Iterable[ManifestEntry]) -> Buckets:
        """The staged buckets after the changes in these flushed files, which come oldest first."""
        async with aclosing(self._changes_in(entries)) as rows:
            while (written := await self._write_piece(staged, rows)) is not None:
                staged = written
        return staged

    async def _write_piece(self, staged: Buckets, rows: Rows) -> Buckets | None:
        """Write as many of the rows as fit in memory. Returns `None` if there are no more.

        No memory stays reserved between two pieces, or two jobs could each wait for what the other holds.
        """
        share = self._table.budget.stagings
        size_max = share.limit // 2
        with await share.reserve(size_max, self._table.storage.stall):
            parts = []
            size = 0
            with share.take(file_bytes_max(self._table)):  # This is for the merge that gives the rows.
                while size < size_max and (batch := await anext(rows, None)) is not None:
                    parts.append(self._as_changes(batch))
                    size += size_of(batch)
            if not parts:
                return None
            written = await self._area.write(staged, self._schema, parts)
            parts.clear()
        if size < size_max:  # This is the last piece, for which writes may be waiting.
            return written
        return await self._area.compact(written, self._schema, differing(written, staged))

    def _as_changes(self, stored: pa.RecordBatch) -> Changes:
        if not self._schema.key_names:
            return Changes(stored, None)
        rows = pa.RecordBatch.from_arrays(stored.columns[len(SYSTEM_FIELDS) :], schema=self._schema.arrow)
        return Changes(rows, integers(stored.column(VALUE_KIND)).astype(np.int8))

    async def _rows_of(self, version: Version, schema: TableSchema) -> Rows:
        for bucket, files in sorted(version.buckets.items()):
            done = self._progress.done + sum(file.rows for file in files.files)
            async with aclosing(self._rows_in(bucket, files, schema)) as batches:
                async for batch in batches:
                    self._progress.done += batch.num_rows
                    yield batch
            self._progress.done = done

    async def _rows_in(self, bucket: BucketId, files: Bucket, schema: TableSchema) -> Rows:
        """A bucket's merged rows. Its tombstones come too, where they outrank late rows."""
        reader = await BucketReader.for_upkeep(self._area.files(schema), bucket, files)
        if not schema.key_names:
            for file in reader.files:
                for group in (await file.open()).footer.groups:
                    yield await reader.read_group(file, group, schema.fields, None)
            return

        def merge(versions: pa.RecordBatch) -> pa.RecordBatch:
            merged = reader.engine.merge(versions)
            return merged if schema.options.keeps_tombstones and not schema.has_lifts else live(merged)

        async with aclosing(reader.key_ranges(reader.files)) as ranges:
            async for versions in ranges:
                yield await self._table.runtime.compute(partial(merge, versions), versions.nbytes, bulk=True)

    async def _changes_in(self, entries: Iterable[ManifestEntry]) -> Rows:
        for entry in entries:
            self._progress.total += entry.file.rows
            file = FileReader(self._table, self._schema, entry.bucket, entry.file)
            opened = await file.open()
            for group in opened.footer.groups:
                yield await file.read(opened, group, stored_fields(self._schema), bulk=True)
            self._progress.done += entry.file.rows


class Rebucketing(StagedChange):
    """An alter that changes the number of buckets.

    It copies the table once. After that it replays the files that each commit has flushed, which a pin keeps from
    expiry. The staged files are written under the table's present schema, since only one option sets the two apart.
    """

    def __init__(self, area: StagingArea, changes: object, progress: Progress) -> None:
        self._area = area
        self._changes = changes
        self._progress = progress
        self._staged: Buckets = {}
        self._schema: TableSchema | None = None
        """The schema of the staged buckets, once there are any."""
        self._snapshot_id = 0
        """The snapshot whose rows the staged buckets hold."""
        self._untidy: set[BucketId] = set()
        self._pin = ExitStack()

    async def plan(self, version: Version, schema: TableSchema) -> Swap:
        versions = self._area.versions
        target = altered(schema, self._changes, versions.files.runtime.now_ms())
        layout = replace(schema, raw_options={**schema.raw_options, "bucket": str(target.options.buckets)})
        copier = Copier(self._area, layout, self._progress)
        flushes = await self._flushes_since(version, schema)
        if flushes is None:
            self._schema = None
            staged = await copier.copy(version, schema)
        else:
            staged = self._staged
            for entries in filter(None, flushes):
                staged = await copier.replay(staged, entries)
            self._untidy |= differing(staged, self._staged)
        self._staged = staged
        self._schema = layout
        self._snapshot_id = version.id
        self._pin.close()
        self._pin.enter_context(versions.pinned(version.id))
        return Swap({**dict.fromkeys(version.buckets, NO_FILES), **staged}, None, schema=target)

    async def tidy(self) -> None:
        if self._schema:
            self._staged = await self._area.compact(self._staged, self._schema, self._untidy)
            self._untidy = set()
            await self._area.keep_only(self._staged)

    def close(self) -> None:
        self._pin.close()

    async def _flushes_since(self, version: Version, schema: TableSchema) -> list[list[ManifestEntry]] | None:
        """The files that were flushed after the staged snapshot, or `None` if a replay would not give the same rows."""
        if self._schema is None:
            return None
        metadata = self._area.files(schema).metadata
        # There each lift forgets its tombstones, so the commits must be lifted one by one again.
        keeps_commits_apart = schema.has_lifts and schema.options.keeps_tombstones
        flushes: list[list[ManifestEntry]] = [[]]
        for number in range(self._snapshot_id + 1, version.id + 1):
            snapshot = await metadata.snapshot(number)
            if snapshot is None or snapshot.commit_user != self._area.versions.commit_user:
                return None
            if snapshot.kind == "COMPACT" and not schema.options.keeps_tombstones:
                continue
            entries = await metadata.entries(await metadata.manifest_list(snapshot.delta_list))
            if snapshot.kind == "APPEND" and keeps_commits_apart:
                flushes.append(entries)
            elif snapshot.kind == "APPEND":
                flushes[-1] += entries
            elif not _changes_no_merge(snapshot, entries, schema):
                return None
        return flushes


def _changes_no_merge(snapshot: Snapshot, entries: list[ManifestEntry], schema: TableSchema) -> bool:
    """Whether this is a compaction after which a late row has the same fate, because it has forgotten no delete."""
    if snapshot.kind != "COMPACT":
        return False
    if schema.has_lifts:
        return True
    had_tombstones = {entry.bucket for entry in entries if not entry.adds and entry.file.retractions}
    # A compaction keeps its tombstones exactly if its files stay below the top level.
    kept = {entry.bucket for entry in entries if entry.adds and entry.file.level < schema.options.top_level}
    return had_tombstones <= kept
