"""Merge-on-read in one bucket. Scans, lookups and compactions all go through it, and so all give the same answer.

A primary-key bucket has two sides. The *base* holds each key at most once, complete: every level above 0 where
deletion vectors have always been kept, and otherwise the oldest run. The *overlay* is everything newer, and memory.

1. The overlay streams past in key order, a range at a time (`key_ranges`).
2. Each range's keys are looked up in the base. Their rows there are marked dead, and join the merge if the engine
   needs them (`merge_with_base`).
3. What is left of the base is final, so it needs no sort and any filter may be pushed into it.
"""

import heapq
import math
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from rtd.filters import Predicate
from rtd.format.buckets import BucketId
from rtd.format.data_files import ROW_GROUP_ROWS, SYSTEM_FIELDS
from rtd.format.schema import TableSchema
from rtd.format.types import Field
from rtd.format.words import flags
from rtd.lake.dead_rows import DeadRows
from rtd.lake.file_cache import Kind
from rtd.lake.file_reader import FileReader, OpenFile, Selection
from rtd.lake.files import TableFiles
from rtd.lake.key_ranges import KeyRanges, Place, RunPart
from rtd.lake.key_search import find_keys
from rtd.lake.option_changes import Schemas, lifts_since
from rtd.lake.version import Bucket
from rtd.rows.batches import concat, keep, retractions
from rtd.rows.keys import Key, SortedKeys
from rtd.rows.merging import MergeEngine, merge_engine
from rtd.rows.order import Indices
from rtd.tasks import map_concurrently

_READER_BYTES = 2048


@dataclass
class SourceReport:
    """What a scan did in one source of rows. A part is a row group of a file, or a batch in memory."""

    files_read: int = 0
    files_skipped: int = 0
    parts_read: int = 0
    parts_skipped: int = 0
    rows_read: int = 0
    rows_passed: int = 0
    """The rows left after deletion vectors and whatever part of the filter was pushed into this source."""

    def count_parts(self, parts: int, rows_read: int, rows_passed: int) -> None:
        self.parts_read += parts
        self.rows_read += rows_read
        self.rows_passed += rows_passed


@dataclass
class ScanReport:
    """What a scan read and skipped. The scan's jobs add to it, all on the event loop."""

    buckets_read: int = 0
    buckets_skipped: int = 0
    upper_levels: SourceReport = field(default_factory=SourceReport)
    level_0: SourceReport = field(default_factory=SourceReport)
    memory: SourceReport = field(default_factory=SourceReport)

    @property
    def rows_read(self) -> int:
        return self.upper_levels.rows_read + self.level_0.rows_read + self.memory.rows_read

    def of_level(self, level: int) -> SourceReport:
        return self.upper_levels if level else self.level_0


class Sides(NamedTuple):
    """Readers of a bucket's files, and their division into base and overlay."""

    files: list[FileReader]
    """They come newest first in a primary-key table, and oldest first in an append table."""
    base: list[FileReader]
    overlay: list[FileReader]
    of: Bucket


_SIDES: Kind[Sides] = Kind("readers of a bucket's files", lambda found: _READER_BYTES * len(found.files))


def sides(table: TableFiles, schema: TableSchema, bucket: BucketId, files: Bucket) -> Sides:
    """The sides of each bucket's latest files are cached, since decoding their key ranges would be most of a lookup."""
    if not files.files:
        return Sides([], [], [], files)
    part = (bucket, schema.id, table.storage.retry)
    cached = table.cache.get(_SIDES, "", part)
    if cached and cached.of is files:
        return cached
    if schema.key_names:
        in_order = [file for run in files.runs for file in run]
    else:
        in_order = sorted(files.files, key=lambda file: file.min_sequence)
    readers = [FileReader(table, schema, bucket, file) for file in in_order]
    base_level = _lowest_base_level(schema, files, table.schemas)
    base = [reader for reader in readers if reader.level >= base_level]
    overlay = [reader for reader in readers if reader.level < base_level]
    found = Sides(readers, base, overlay, files)
    table.cache.put(_SIDES, "", found, part)
    return found


class BucketReader:
    """One bucket's files at one moment. It belongs to one scan, lookup or compaction.

    Only `merge_with_base` and `mark_dead` change it, by adding to its `dead`.
    """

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
        self.files, self.base, self.overlay, _ = sides(table, self.schema, bucket, files)
        self.report = report or ScanReport()
        self._compute = partial(table.runtime.compute, bulk=bulk)
        self._bulk = bulk

    @classmethod
    async def for_upkeep(cls, table: TableFiles, bucket: BucketId, files: Bucket) -> Self:
        """A reader of all columns in the newest schema, for work that no caller is waiting for."""
        dead = await DeadRows.load(table, bucket, files)
        return cls(table, merge_engine(table.schema), bucket, files, dead, bulk=True)

    def matching(self, files: Iterable[FileReader], predicate: Predicate | None) -> list[FileReader]:
        """The files that may have a live row which passes the predicate."""
        chosen = []
        for reader in files:
            report = self.report.of_level(reader.level)
            if self.dead.count(reader.name) < reader.file.rows and reader.may_match(predicate):
                report.files_read += 1
                chosen.append(reader)
            else:
                report.files_skipped += 1
        return chosen

    def matching_groups(self, reader: FileReader, opened: OpenFile, predicate: Predicate | None) -> list[int]:
        footer = opened.footer
        groups = [group for group in footer.groups if reader.group_may_match(footer, group, predicate)]
        self.report.of_level(reader.level).parts_skipped += len(footer.groups) - len(groups)
        return groups

    async def read_group(
        self, reader: FileReader, group: int, fields: Sequence[Field], predicate: Predicate | None
    ) -> pa.RecordBatch:
        """A row group without its dead rows and those that fail the predicate."""
        opened = await reader.open()
        selection = surviving(reader, opened, group, self.dead, predicate)
        rows = await reader.read(opened, group, fields, selection, bulk=self._bulk)
        self.report.of_level(reader.level).count_parts(1, opened.footer.rows(group), rows.num_rows)
        return rows

    async def open_ranges(
        self,
        files: Sequence[FileReader],
        memory: Sequence[RunPart],
        on_keys: Predicate | None,
        base: Sequence[FileReader],
    ) -> KeyRanges:
        """A walk over all versions of the keys in these files, and in sorted runs from memory.

        Rows of the `base` will join each range, and may be far wider than these. So a range is kept to about as many
        keys as fit in one of the base's row groups.
        """

        async def step_of(reader: FileReader) -> int:
            footer = (await reader.open()).footer
            return max(footer.rows(0), 1) if len(footer.groups) > 1 else ROW_GROUP_ROWS

        async def parts_of(reader: FileReader) -> list[RunPart]:
            groups = self.matching_groups(reader, await reader.open(), on_keys)
            return [partial(self.read_group, reader, group, self.fields, on_keys) for group in groups]

        steps = [] if self.engine.newest_wins else await map_concurrently(step_of, base)
        parts = dict(zip(files, await map_concurrently(parts_of, files), strict=True))
        runs = [[part for reader in chain for part in parts[reader]] for chain in _chain_runs(files)]
        return KeyRanges([*runs, *([run] for run in memory)], self.schema.key_names, min(steps, default=ROW_GROUP_ROWS))

    async def key_ranges(
        self, files: Sequence[FileReader], base: Sequence[FileReader] = ()
    ) -> AsyncGenerator[pa.RecordBatch, None]:
        """All versions of the keys in these files, unmerged, one range of keys at a time."""
        ranges = await self.open_ranges(files, (), None, base)
        place: Place | None = ranges.start
        while place is not None:
            parts, place = await ranges.read(place)
            if parts:
                yield await self._compute(partial(concat, parts), sum(part.nbytes for part in parts))

    async def merge_with_base(
        self, versions: pa.RecordBatch, base: Sequence[FileReader], dead: DeadRows | None = None
    ) -> pa.RecordBatch:
        """Merge a range of the overlay with its keys' rows in the base, and mark those dead. Tombstones stay.

        A caller that may repeat the call passes its own `dead` to be marked. The reader's then stays as it is, and so
        the same call gives the same rows again.
        """
        size = versions.nbytes
        older = []
        if base:
            keys = await self._compute(partial(self.distinct_keys, versions), size)
            for reader, positions in await self.locate(keys, base):
                if not self.engine.newest_wins:
                    older += await reader.take(positions, self.fields)
                    self.report.of_level(reader.level).rows_read += len(positions)
                (dead or self.dead).add(reader.name, positions)
        return await self._compute(lambda: self.engine.merge(concat([*older, versions])), size)

    async def merge_new_keys(self, versions: pa.RecordBatch, base: Sequence[FileReader]) -> pa.RecordBatch:
        """Merge a range of the overlay, without the keys that the base has: `first-row` keeps those as they are."""
        merged = await self._compute(partial(self.engine.merge, versions), versions.nbytes)
        keys = SortedKeys.of(merged, self.schema.key_names)
        new = np.ones(len(merged), np.bool_)
        for reader in base:
            known, _ = await find_keys(reader, keys, bulk=self._bulk)
            new[known] = False
        return await self._compute(partial(keep, merged, new), merged.nbytes)

    def distinct_keys(self, rows: pa.RecordBatch) -> SortedKeys:
        return SortedKeys.distinct([rows.column(name) for name in self.schema.key_names])

    async def locate(self, keys: SortedKeys, files: Iterable[FileReader]) -> list[tuple[FileReader, Indices]]:
        """Where these keys have a row that is not dead."""
        found = []
        for reader in files:
            _, positions = await find_keys(reader, keys, bulk=self._bulk)
            positions = await self._compute(partial(self.dead.alive, reader.name, positions), len(positions))
            if len(positions):
                found.append((reader, positions))
        return found

    async def mark_dead(self, keys: SortedKeys, files: Iterable[FileReader]) -> None:
        """Add the rows that these keys have in these files to `dead`."""
        for reader, positions in await self.locate(keys, files):
            self.dead.add(reader.name, positions)

    async def _existing(self, rows: pa.RecordBatch) -> pa.RecordBatch | None:
        """The live, merged rows that the files hold for the keys of these rows, in key order."""
        found = await self.locate(await self._compute(partial(self.distinct_keys, rows), rows.nbytes), self.files)
        fields = [field for field in self.fields if field in SYSTEM_FIELDS or field.name in self.engine.columns]
        versions = [batch for reader, positions in reversed(found) for batch in await reader.take(positions, fields)]
        return await self._compute(lambda: live(self.engine.merge(concat(versions))), rows.nbytes) if found else None

    async def runs_of(self, rows: pa.RecordBatch) -> list[pa.RecordBatch]:
        """Uncommitted rows as the sorted runs that a flush would put on top of these files."""
        size = rows.nbytes
        existing = None
        if not self.engine.folds_retractions:
            to_look_up = await self._compute(partial(self.engine.rows_needing_lookup, rows), size)
            existing = None if to_look_up is None else await self._existing(to_look_up)
        return await self._compute(partial(self.engine.runs, rows, existing), size)


def surviving(
    reader: FileReader, opened: OpenFile, group: int, dead: DeadRows, predicate: Predicate | None, count: int = 1
) -> Selection:
    """The rows of `count` adjacent row groups that are not dead, and that pass the predicate."""
    start = opened.footer.starts[group]
    end = opened.footer.starts[group + count]

    def choose(rows: pa.RecordBatch) -> Indices:
        mask = np.ones(end - start, np.bool_) if predicate is None else flags(predicate.mask(rows)).copy()
        if dead.count(reader.name):
            mask[dead.between(reader.name, start, end) - start] = False
        return mask.nonzero()[0]

    tested = predicate.columns if predicate else ()
    return Selection([field for field in reader.schema.fields if field.name in tested], choose)


def live(merged: pa.RecordBatch) -> pa.RecordBatch:
    """Merged rows without their tombstones."""
    return keep(merged, ~retractions(merged))


def _chain_runs(files: Iterable[FileReader]) -> list[list[FileReader]]:
    """Arrange files in as few chains as possible, each in key order and without overlap.

    The chains come roughly oldest first, which mostly saves the merge a sort by sequence number.
    """
    chains: list[list[FileReader]] = []
    ends: list[tuple[Key, int]] = []  # A heap of each chain's last key and its number.
    for reader in sorted(files, key=lambda reader: reader.key_range):
        low, high = reader.key_range
        if ends and ends[0][0] < low:
            number = heapq.heappop(ends)[1]
        else:
            number = len(chains)
            chains.append([])
        chains[number].append(reader)
        heapq.heappush(ends, (high, number))
    return sorted(chains, key=lambda chain: chain[0].file.max_sequence)


def count_from_metadata(schema: TableSchema, bucket: Bucket, schemas: Schemas) -> int | None:
    """The bucket's live rows. It is `None` if files must be merged, or a deletion vector's size was not recorded.

    `schemas` are all of the table's. They tell whether its files are from before deletion vectors were switched on.
    """
    if needs_merge(schema, bucket, schemas):
        return None
    vectors = [place for index in bucket.indexes for place in (index.ranges or {}).values()]
    if any(place.dead_rows is None for place in vectors):
        return None
    return sum(file.rows - bucket.dead_rows.get(file.name, 0) for file in bucket.files)


def needs_merge(schema: TableSchema, bucket: Bucket, schemas: Schemas) -> bool:
    """Whether the bucket's live rows are anything else than the rows of its files that no deletion vector marks."""
    base_level = _lowest_base_level(schema, bucket, schemas)
    return any(file.level < base_level for file in bucket.files)


def _lowest_base_level(schema: TableSchema, bucket: Bucket, schemas: Schemas) -> float:
    """The files of this level and above form the base. It is infinite if the bucket has no base."""
    if not schema.key_names:
        return 0
    upper = bucket.runs[bucket.level_0_runs :]
    lifted_from = lifts_since(schemas, schema) if schema.options.hides_level_0 else math.inf
    # While any file is from before the lifts began, even a newer one may repeat its keys, as a compaction's result.
    are_lifted = all(file.schema_id >= lifted_from for run in upper for file in run)
    base = [file for run in (upper if are_lifted else upper[-1:]) for file in run]
    # Old files do not count their retractions, but a lift is known to have left none.
    clean = (0, None) if are_lifted else (0,)
    return base[0].level if base and all(file.retractions in clean for file in base) else math.inf
