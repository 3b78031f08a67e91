"""Merge-on-read in one bucket. Scans, lookups and compactions all go through it, and so all give the same answer.

A primary-key bucket has two sides. The *base* holds each key at most once, complete: every level above 0 where
deletion vectors are kept, and otherwise the oldest run. The *overlay* is everything newer, memory included.

1. The overlay streams past in key order, a range at a time (`key_ranges`).
2. Each range's keys are looked up in the base. Their rows there are marked dead, and join the merge if the engine
   needs them (`absorb`).
3. What is left of the base is final, so it needs no sort and any filter may be pushed into it.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rtd.format.buckets import BucketId
from rtd.format.data_files import ROW_GROUP_ROWS, SYSTEM_FIELDS
from rtd.format.manifests import DataFile
from rtd.format.schema import TableSchema
from rtd.format.types import Field
from rtd.format.words import flags
from rtd.lake.dead_rows import DeadRows
from rtd.lake.file_reader import FileReader, OpenFile, Refine
from rtd.lake.files import TableFiles
from rtd.lake.report import ScanReport
from rtd.lake.version import Bucket
from rtd.rows.batches import concat, counted, keep, retractions
from rtd.rows.filters import Predicate
from rtd.rows.keys import Key, KeyIndex, SortedKeys
from rtd.rows.merging import MergeEngine
from rtd.rows.order import Indices
from rtd.tasks import map_concurrently

Source = AsyncGenerator[pa.RecordBatch, None]
"""Batches in key order, with each key once."""

Read = Callable[[OpenFile, int, Sequence[Field], Refine], Awaitable[pa.RecordBatch]]

_NOWHERE: Indices = np.empty(0, np.intp)


class Sides(NamedTuple):
    files: list[FileReader]
    """Newest first in a primary-key table, and oldest first in an append table."""
    base: list[FileReader]
    overlay: list[FileReader]


def sides(table: TableFiles, schema: TableSchema, bucket: BucketId, files: Bucket) -> Sides:
    """Worked out once for each set of files, since decoding their key ranges would be most of a lookup."""
    found: Sides | None = files.memo.get((schema.id, table.storage.retry)) if files.files else Sides([], [], [])
    if found is None:
        if schema.key_names:
            in_order = [file for run in files.runs for file in run]
        else:
            in_order = sorted(files.files, key=lambda file: file.min_sequence)
        readers, in_base = [FileReader(table, schema, bucket, file) for file in in_order], _base_test(schema, files)
        base = [reader for reader in readers if in_base(reader.file)]
        found = files.memo[schema.id, table.storage.retry] = Sides(
            readers, base, [reader for reader in readers if not in_base(reader.file)]
        )
    return found


class BucketReader:
    def __init__(
        self,
        table: TableFiles,
        engine: MergeEngine,
        bucket: BucketId,
        files: Bucket,
        dead: DeadRows,
        fields: Sequence[Field] | None = None,
        report: ScanReport | None = None,
        bulk: bool = False,
    ) -> None:
        """`fields` are the user columns to merge, the engine's own among them; all by default."""
        self.schema: TableSchema = engine.schema
        self.engine = engine
        self.dead = dead
        self.fields = (*SYSTEM_FIELDS, *(self.schema.fields if fields is None else fields))
        self.files, self.base, self.overlay = sides(table, self.schema, bucket, files)
        self.report = report or ScanReport()
        self._compute = partial(table.runtime.compute, bulk=bulk)
        self._bulk = bulk
        self._indexes: dict[int, tuple[FileReader, KeyIndex]] | None = None

    def matching(self, files: Iterable[FileReader], predicate: Predicate | None) -> list[FileReader]:
        chosen = []
        for reader in files:
            report = self.report.of_level(reader.file.level)
            if self.dead.count(reader.file.name) < reader.file.rows and reader.may_match(predicate):
                report.files_read += 1
                chosen.append(reader)
            else:
                report.files_skipped += 1
        return chosen

    def matching_groups(self, reader: FileReader, opened: OpenFile, predicate: Predicate | None) -> list[int]:
        footer = opened.footer
        groups = [group for group in footer.groups if reader.group_may_match(footer, group, predicate)]
        self.report.of_level(reader.file.level).parts_skipped += len(footer.groups) - len(groups)
        return groups

    async def read_group(
        self,
        reader: FileReader,
        opened: OpenFile,
        group: int,
        fields: Sequence[Field],
        predicate: Predicate | None,
        columns: Sequence[str] | None = None,
        read: Read | None = None,
    ) -> pa.RecordBatch:
        """A row group without its dead rows and those that fail the predicate, and then only `columns`."""
        start, end = opened.footer.starts[group : group + 2]

        def thin(rows: pa.RecordBatch) -> pa.RecordBatch:
            mask = np.ones(end - start, np.bool_) if predicate is None else flags(predicate.mask(rows)).copy()
            mask[self.dead.between(reader.file.name, start, end) - start] = False
            rows = rows if columns is None else rows.select(columns)
            return keep(rows, mask) if rows.num_columns else counted(int(np.count_nonzero(mask)))

        rows = await (read or partial(reader.read, bulk=self._bulk))(opened, group, fields, thin)
        report = self.report.of_level(reader.file.level)
        report.parts_read += 1
        report.rows_read += end - start
        report.rows_passed += rows.num_rows
        return rows

    async def stream(
        self, files: Iterable[FileReader], fields: Sequence[Field], predicate: Predicate | None = None
    ) -> Source:
        for reader in files:
            opened = await reader.open()
            for group in self.matching_groups(reader, opened, predicate):
                yield await self.read_group(reader, opened, group, fields, predicate)

    async def key_ranges(
        self,
        files: Sequence[FileReader],
        memory: Sequence[pa.RecordBatch] = (),
        on_keys: Predicate | None = None,
        base: Sequence[FileReader] = (),
    ) -> Source:
        """All versions of the keys in these files and sorted runs, unmerged, one range of keys at a time.

        Rows of the `base` will join each range, and may be far wider. Its row groups show how many of them fit.
        """
        footers = (
            [] if self.engine.newest_wins else [file.footer for file in await map_concurrently(FileReader.open, base)]
        )
        step = min((max(footer.rows(0), 1) for footer in footers if len(footer.groups) > 1), default=ROW_GROUP_ROWS)
        sources = [*(self.stream(run, self.fields, on_keys) for run in chain_runs(files)), *map(_whole, memory)]
        cursors = [_Cursor(source, self.schema.key_names) for source in sources]
        self._indexes = {}
        try:
            while cursors := [cursor for cursor in cursors if await cursor.fill()]:
                bound = _bound(cursors, step)
                parts = [part for cursor in cursors if (part := cursor.take_through(bound)).num_rows]
                yield await self._compute(partial(concat, parts), sum(part.nbytes for part in parts))
        finally:
            self._indexes = None
            for source in sources:
                await source.aclose()

    async def absorb(self, versions: pa.RecordBatch, base: Sequence[FileReader]) -> pa.RecordBatch:
        """Merge a range of the overlay with its keys' rows in the base, and mark those dead. Tombstones stay."""
        size, older = versions.nbytes, []
        if base:
            keys = await self._compute(partial(self.distinct_keys, versions), size)
            for reader, positions in await self.locate(keys, base):
                if not self.engine.newest_wins:
                    older += await reader.take(positions, self.fields)
                    self.report.of_level(reader.file.level).rows_read += len(positions)
                self.dead.add(reader.file.name, positions)
        return await self._compute(lambda: self.engine.merge(concat([*older, versions])), size)

    async def unseen(self, versions: pa.RecordBatch, base: Sequence[FileReader]) -> pa.RecordBatch:
        """Merge a range of the overlay, without the keys that the base has: `first-row` keeps those as they are."""
        merged = await self._compute(partial(self.engine.merge, versions), versions.nbytes)
        keys, new = SortedKeys([merged.column(name) for name in self.schema.key_names]), np.ones(len(merged), np.bool_)
        for reader in base:
            new[(await self._find(keys, reader))[0]] = False
        return await self._compute(partial(keep, merged, new), merged.nbytes)

    def distinct_keys(self, rows: pa.RecordBatch) -> SortedKeys:
        return SortedKeys.distinct([rows.column(name) for name in self.schema.key_names])

    async def locate(self, keys: SortedKeys, files: Iterable[FileReader]) -> list[tuple[FileReader, Indices]]:
        """Where these keys have a row that is not dead."""
        found = []
        for reader in files:
            _, positions = await self._find(keys, reader)
            positions = await self._compute(partial(self.dead.alive, reader.file.name, positions), len(positions))
            if len(positions):
                found.append((reader, positions))
        return found

    async def _find(self, keys: SortedKeys, reader: FileReader) -> tuple[Indices, Indices]:
        part = keys.between(*reader.key_range)
        if part.start == part.stop:
            return _NOWHERE, _NOWHERE
        # During `key_ranges`, holding one index a level means that none is built twice, even with no cache.
        indexes = {} if self._indexes is None else self._indexes
        held = indexes.get(reader.file.level)
        if held is None or held[0] is not reader:
            held = indexes[reader.file.level] = reader, await reader.key_index()
        return await self._compute(partial(held[1].find, keys, part), 8 * (part.stop - part.start))

    async def lookup(self, keys: SortedKeys, memory: Sequence[pa.RecordBatch] = ()) -> list[pa.RecordBatch]:
        """The live rows of these keys, with all fields. `memory` has the sorted runs of their uncommitted versions."""
        if self.engine.newest_wins and memory and memory[0].num_rows == len(keys):
            return [live(memory[0])]
        found = await self.locate(keys, self.files)
        versions = [await reader.rows(positions) for reader, positions in reversed(found)]
        if not memory and all(reader in self.base for reader, _ in found):
            return versions
        return [await self._compute(lambda: live(self.engine.merge(concat([*versions, *memory]))), 16 * len(keys))]

    async def _existing(self, rows: pa.RecordBatch) -> pa.RecordBatch | None:
        """Those of the rows' keys that the files hold, in key order. It bypasses the cache, which reserves memory."""
        found = await self.locate(await self._compute(partial(self.distinct_keys, rows), rows.nbytes), self.files)
        fields = [field for field in self.fields if field in SYSTEM_FIELDS or field.name in self.engine.columns]
        versions = [batch for reader, positions in reversed(found) for batch in await reader.take(positions, fields)]
        return await self._compute(lambda: live(self.engine.merge(concat(versions))), rows.nbytes) if found else None

    async def runs_of(self, rows: pa.RecordBatch) -> list[pa.RecordBatch]:
        """Uncommitted rows as the sorted runs that a flush would put on top of these files."""
        size, existing = rows.nbytes, None
        doubtful = (
            None if self.engine.folds_retractions else await self._compute(partial(self.engine.doubtful, rows), size)
        )
        if doubtful is not None:
            existing = await self._existing(doubtful)
        return await self._compute(partial(self.engine.runs, rows, existing), size)


def live(merged: pa.RecordBatch) -> pa.RecordBatch:
    return keep(merged, ~retractions(merged))


def chain_runs(files: Iterable[FileReader]) -> list[list[FileReader]]:
    """Files as few chains, each in key order and without overlap. Oldest first, roughly, which saves merges a sort."""
    chains: list[list[FileReader]] = []
    for reader in sorted(files, key=lambda reader: reader.key_range):
        chain = next((chain for chain in chains if chain[-1].key_range[1] < reader.key_range[0]), None)
        if chain is None:
            chains.append([reader])
        else:
            chain.append(reader)
    return sorted(chains, key=lambda chain: chain[0].file.max_sequence)


def _base_test(schema: TableSchema, bucket: Bucket) -> Callable[[DataFile], bool]:
    if not schema.key_names:
        return lambda file: True
    upper = bucket.runs[bucket.level_0_runs :]
    candidates = upper if schema.options.hides_level_0 else upper[-1:]
    # Old files do not count their retractions, but are then known to have none where level 0 is hidden.
    clean = (0, None) if schema.options.hides_level_0 else (0,)
    if not candidates or any(file.retractions not in clean for run in candidates for file in run):
        return lambda file: False
    return lambda file: file.level >= candidates[0][0].level


async def _whole(run: pa.RecordBatch) -> Source:
    yield run


class _Cursor:
    def __init__(self, source: Source, key_names: Sequence[str]) -> None:
        self._source, self._key_names = source, key_names
        self._rows = counted(0)
        self._taken = 0

    async def fill(self) -> bool:
        """Whether any row is left."""
        while self._taken == self._rows.num_rows:
            rows = await anext(self._source, None)
            if rows is None:
                return False
            self._rows, self._taken = rows, 0
            self._keys = SortedKeys([rows.column(name) for name in self._key_names])
        return True

    def key_after(self, rows: int) -> Key:
        return self._keys[min(self._taken + rows, len(self._keys)) - 1]

    def rows_through(self, bound: Key) -> int:
        return max(0, self._keys.search(bound, "right") - self._taken)

    def take_through(self, bound: Key) -> pa.RecordBatch:
        rows = self._rows.slice(self._taken, self.rows_through(bound))
        self._taken += rows.num_rows
        return rows


def _bound(cursors: Sequence[_Cursor], step: int) -> Key:
    """A key up to which every source has all of its rows at hand: about two steps' worth, however many sources."""
    bound = min(cursor.key_after(step) for cursor in cursors)
    counts = [cursor.rows_through(bound) for cursor in cursors] if len(cursors) > 2 else []
    if sum(counts) <= 2 * step:
        return bound
    return min(cursor.key_after(max(1, max(counts) * 2 * step // sum(counts))) for cursor in cursors)
