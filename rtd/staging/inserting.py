"""More rows than the log takes at once, added as one write of them all would add them.

In an append table the staged files simply come last. With a primary key, the staged rows are merged among themselves,
tombstones and all, into one run for each bucket. That run goes on level 0 with a higher sequence number than any old
row has, so to every reader and compaction it is a large flush, which the merge engine puts on top of the old rows.
"""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from rtd.errors import TooLargeError
from rtd.format.buckets import BucketId
from rtd.format.kinds import SEQUENCE_NUMBER
from rtd.format.schema import TableSchema
from rtd.format.words import as_arrow
from rtd.lake.bucket_reader import BucketReader
from rtd.lake.file_writer import FileWriter, file_bytes_max
from rtd.lake.version import Bucket, Version
from rtd.rows.batches import Changes
from rtd.rows.merging import MergeEngine
from rtd.staging.area import StagingArea, differing
from rtd.staging.change import Buckets, ChangeWithRows, Swap
from rtd.staging.joining import appended, check_layout
from rtd.tasks import map_concurrently

_SEQUENCE_GAP = 2**32
"""So many rows may be written to the table before a staged run has to be numbered anew."""


class Insertion(ChangeWithRows):
    """Its rows have been checked against `schema`. Its swap is an APPEND, which streaming readers see."""

    def __init__(self, area: StagingArea, schema: TableSchema) -> None:
        self._area = area
        self._schema = schema
        if schema.key_names:  # With deletion vectors, a lift would drop the tombstones that are meant for old rows.
            self._schema = replace(schema, raw_options={**schema.raw_options, "deletion-vectors.enabled": "false"})
        self._rows = 0
        self._has_retractions = False
        self._staged: dict[BucketId, Bucket] = {}
        self._changelog: dict[BucketId, Bucket] = {}
        self._merged: set[BucketId] = set()
        """The buckets whose staged files share no key, though they lie on level 0."""

    async def add(self, piece: Sequence[Changes]) -> None:
        self._has_retractions |= any(changes.has_retractions for changes in piece)
        self._check_retractions()
        area = self._area
        staged = await area.write(self._staged, self._schema, piece)
        has_tombstones = self._has_retractions and not self._schema.options.ignore_delete
        compact = area.compact_keeping_tombstones if has_tombstones else area.compact
        self._staged = dict(await compact(staged, self._schema, differing(staged, self._staged)))
        await area.keep_only(self._staged)
        self._rows += sum(changes.rows.num_rows for changes in piece)

    def _check_retractions(self) -> None:
        options = self._schema.options
        if self._has_retractions and options.folds and (options.remove_on_delete or not options.ignore_delete):
            raise TooLargeError(
                f"under merge-engine={options.merge_engine}, rows of the kinds -U and -D must fit in one request, "
                "since their effect depends on the rows before them; insert fewer rows at a time"
            )

    async def plan(self, version: Version, schema: TableSchema) -> Swap:
        check_layout(self._area.versions.files, self._schema, schema, "insert")
        if schema.key_names:
            wants_changelog = schema.options.changelog_producer == "input"
            await map_concurrently(partial(self._make_newest_run, version, wants_changelog), list(self._staged))
        return Swap(self.on_top_of(version.buckets), self._rows, "APPEND", changelog=self._changelog)

    def on_top_of(self, buckets: Buckets) -> dict[BucketId, Bucket]:
        """Those of the buckets that get rows, with these. With a primary key, only `plan` may call it."""
        join = _with_level_0 if self._schema.key_names else appended
        return {at: join(buckets.get(at, replace(new, files=())), new) for at, new in self._staged.items()}

    async def _make_newest_run(self, version: Version, wants_changelog: bool, bucket: BucketId) -> None:
        """Write a staged bucket again, unless it is one run already and newer than every old row."""
        staged = self._staged[bucket]
        is_newest = min(file.min_sequence for file in staged.files) >= version.bucket(bucket).next_sequence
        is_one_run = len(staged.runs) == 1 or bucket in self._merged
        if is_newest and is_one_run and (bucket in self._changelog or not wants_changelog):
            return
        table = self._area.files(self._schema)
        reader = await BucketReader.for_upkeep(table, bucket, staged)
        sequence = version.next_sequence + _SEQUENCE_GAP
        run = FileWriter(table, self._schema, bucket)
        changelog = FileWriter(table, self._schema, bucket, changelog=True)
        size = min(8 * sum(file.size for file in staged.files), 2 * file_bytes_max(table))
        stall = table.storage.stall
        with await table.budget.compactions.reserve(size, stall), await table.budget.upkeep.reserve(size, stall):
            async with aclosing(reader.key_ranges(reader.files)) as ranges:
                async for versions in ranges:
                    merge = partial(_merged, reader.engine, versions, sequence)
                    rows = await table.runtime.compute(merge, versions.nbytes, bulk=True)
                    await run.write(rows)
                    if wants_changelog:
                        await changelog.write(rows)
            files = await run.finish()
            changelog_files = await changelog.finish()
        self._staged[bucket] = replace(staged, files=tuple(files))
        self._merged.add(bucket)
        if changelog_files:
            self._changelog[bucket] = replace(staged, files=tuple(changelog_files))


def _merged(engine: MergeEngine, versions: pa.RecordBatch, sequence: int) -> pa.RecordBatch:
    """One row for each key. As in a flush, all have the same sequence number."""
    rows = engine.merge(versions)
    at = rows.schema.get_field_index(SEQUENCE_NUMBER)
    return rows.set_column(at, rows.schema.field(at), as_arrow(np.full(rows.num_rows, sequence, np.int64)))


def _with_level_0(old: Bucket, new: Bucket) -> Bucket:
    return replace(old, files=(*old.files, *(replace(file, level=0) for file in new.files)))
