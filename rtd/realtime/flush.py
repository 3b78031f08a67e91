"""From sealed rows to a snapshot: writing each bucket's as level-0 files, and the edit that commits those."""

import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from rtd.errors import ConflictError
from rtd.format.kinds import REALTIME_OFFSET, SEQUENCE_NUMBER
from rtd.format.manifests import DataFile, ManifestEntry
from rtd.format.snapshot import DurableOffsets, PartitionBucket
from rtd.format.words import as_arrow
from rtd.lake.bucket_reader import BucketReader, SourceReport
from rtd.lake.dead_rows import DeadRows
from rtd.lake.file_reader import DamagedFileError
from rtd.lake.file_writer import FileWriter
from rtd.lake.files import TableFiles
from rtd.lake.version import Edit, Version
from rtd.realtime.context import BucketState, RealtimeCommitProgress, RealtimeContext
from rtd.rows.batches import concat, size_of
from rtd.rows.order import groups
from rtd.runtime import CORES
from rtd.tasks import map_concurrently

log = logging.getLogger(__name__)


class Flush:
    """Writes one bucket's sealed rows as files, and moves its `prepared_end` past them.

    One task runs it once, and no other flush of the bucket runs meanwhile. An append table's rows are written as they
    came. Those of a primary-key table are merged by key and written as sorted runs.
    """

    def __init__(self, context: RealtimeContext, state: BucketState, table: TableFiles) -> None:
        self._context = context
        self._state = state
        self._table = table
        self._schema = context.schema
        self._files: list[DataFile] = []
        self._changelog: list[DataFile] = []

    async def run(self, end: int) -> RealtimeCommitProgress | None:
        """Flush the rows below `end` that are not flushed yet. Returns `None` if there are none."""
        state = self._state
        budget = self._table.budget
        offsets = []
        with closing(state.store.view()) as view:
            async for piece, size in self._pieces(view.read(state.prepared_end, end, None, SourceReport())):
                offsets += [piece[0].column(REALTIME_OFFSET)[0].as_py(), piece[-1].column(REALTIME_OFFSET)[-1].as_py()]
                with await budget.upkeep.reserve(min(2 * size, budget.left_to_commits), self._table.storage.stall):
                    batches = [self._context.layout.to_commit(batch) for batch in piece]
                    await (self._write_runs(batches, size) if self._schema.key_names else self._append(batches))
        if not offsets:
            return None
        files = self._entries(self._files)
        changelog = self._entries(self._changelog)
        progress = RealtimeCommitProgress(state.name, offsets[0], offsets[-1] + 1, state.prepared_end, files, changelog)
        state.prepared_end = progress.end
        state.prepared.append(progress)
        return progress

    def _entries(self, files: list[DataFile]) -> tuple[ManifestEntry, ...]:
        return tuple(ManifestEntry(True, self._state.id, self._schema.options.buckets, file) for file in files)

    async def _pieces(self, batches: AsyncIterator[pa.RecordBatch]) -> AsyncIterator[tuple[list[pa.RecordBatch], int]]:
        """As many rows at a time as can be sorted in the memory that compactions leave."""
        budget = self._table.budget
        piece: list[pa.RecordBatch] = []
        size = 0
        async for whole in batches:
            for batch, batch_size in _slices(whole, (budget.upkeep.limit - budget.compactions.limit) // 2):
                if piece and 2 * (size + batch_size) > budget.left_to_commits:
                    yield piece, size
                    piece = []
                    size = 0
                piece.append(batch)
                size += batch_size
        if piece:
            yield piece, size

    async def _append(self, batches: list[pa.RecordBatch]) -> None:
        state = self._state
        first = max(state.next_sequence, self._context.versions.version.bucket(state.id).next_sequence)
        writer = self._writer(first_sequence=first)
        for batch in batches:
            await writer.write(batch)
        self._files += await writer.finish()
        state.next_sequence = self._files[-1].max_sequence + 1

    async def _write_runs(self, batches: list[pa.RecordBatch], size: int) -> None:
        """Most merge engines fold each key's rows into one, which makes one sorted run. The others may need several."""
        if self._schema.options.changelog_producer == "input":
            self._changelog += await self._writer(changelog=True).write_only(partial(self._unmerged, batches), size)
        if self._context.engine.folds_retractions:
            files = await self._writer().write_only(partial(self._one_run, batches), size)
            # The commit compares this with the numbers of other writers, so it must be that of the oldest row.
            oldest = batches[0].column(SEQUENCE_NUMBER)[0].as_py()
            self._files += [replace(file, min_sequence=oldest) for file in files]
            return
        runs = await self._runs(await self._table.runtime.compute(partial(concat, batches), size, bulk=True), size)
        for files in await map_concurrently(self._write_run, runs):
            self._files += files

    def _one_run(self, batches: list[pa.RecordBatch]) -> pa.RecordBatch:
        """The merged rows, all with the sequence number of the newest, which costs nothing to store or to decode.

        No key is in a run twice, and the bucket's other files hold only older or only newer rows, so no order is lost.
        """
        run = self._context.engine.merge_batches(batches)
        newest = np.full(run.num_rows, batches[-1].column(SEQUENCE_NUMBER)[-1].as_py(), np.int64)
        at = run.schema.get_field_index(SEQUENCE_NUMBER)
        return run.set_column(at, run.schema.field(at), as_arrow(newest))

    async def _write_run(self, run: pa.RecordBatch) -> list[DataFile]:
        return await self._writer().write_only(lambda: run, run.nbytes)

    async def _runs(self, rows: pa.RecordBatch, size: int) -> list[pa.RecordBatch]:
        """The rows as sorted runs, oldest first. What a retraction does may depend on whether its key exists."""
        engine = self._context.engine
        compute = partial(self._table.runtime.compute, size=size, bulk=True)
        to_look_up = await compute(partial(engine.rows_needing_lookup, rows))
        if to_look_up is None:
            return await compute(partial(engine.runs, rows))
        try:
            return await self._runs_on_files(rows)
        except DamagedFileError as error:
            # The commit of every other bucket waits for this one, and dropping a retraction could not be undone.
            log.warning("%s; retractions in %s are kept as if all their keys existed", error, self._state.name)
            order, starts = await compute(partial(groups, [to_look_up.column(name) for name in self._schema.key_names]))
            return await compute(lambda: engine.runs(rows, to_look_up.take(order[starts])))

    async def _runs_on_files(self, rows: pa.RecordBatch) -> list[pa.RecordBatch]:
        """The rows go on top of the committed files, and of those that are prepared but not yet committed."""
        table = self._table
        state = self._state
        version = self._context.versions.version
        durable = version.offsets.of(state.name)
        waiting = [entry.file for progress in state.prepared if progress.end > durable for entry in progress.files]
        committed = version.bucket(state.id)
        files = replace(committed, files=(*committed.files, *waiting, *self._files))
        with self._context.versions.pinned(version.id):
            dead = await DeadRows.load(table, state.id, files)
            return await BucketReader(table, self._context.engine, state.id, files, dead, bulk=True).runs_of(rows)

    def _unmerged(self, batches: list[pa.RecordBatch]) -> pa.RecordBatch:
        """Every change in order of key, for the changelog."""
        rows = self._context.engine.without_ignored(concat(batches))
        return rows.take(groups([rows.column(name) for name in self._schema.key_names])[0])

    def _writer(self, *, first_sequence: int = 0, changelog: bool = False) -> FileWriter:
        return FileWriter(
            self._table, self._schema, self._state.id, first_sequence=first_sequence, changelog=changelog, at_once=CORES
        )


def _slices(rows: pa.RecordBatch, bytes_max: int) -> list[tuple[pa.RecordBatch, int]]:
    """The rows in parts of about `bytes_max` at most, each with its size."""
    if not rows.num_rows:
        return []
    size = size_of(rows)
    if size <= bytes_max:
        return [(rows, size)]
    step = max(1, rows.num_rows * bytes_max // size)
    parts = [rows.slice(start, step) for start in range(0, rows.num_rows, step)]
    return [(part, part.nbytes) for part in parts]


def edit_for(version: Version, progress: Sequence[RealtimeCommitProgress], floor: int, keyed: bool) -> Edit | None:
    """The edit that publishes flushed files with their offsets, or `None` if the version covers them all already.

    With table-wide offsets, `floor` is the offset below which every bucket's rows are committed by this edit.
    """
    edit = Edit("APPEND")
    durable = version.offsets
    ends: dict[PartitionBucket, int] = {}
    for part in sorted(progress, key=lambda part: part.start):
        reached = ends.get(part.bucket, durable.of(part.bucket))
        if part.end <= reached:
            continue
        what = f"offsets {part.start} to {part.end} of {part.bucket}"
        if part.start < reached:
            raise ConflictError(f"{what} partly overlap those that are committed, which end at {reached}")
        if part.previous_end > reached:
            raise ConflictError(f"{what} follow a prepared range that ends at {part.previous_end} and is not committed")
        if keyed and any(entry.file.min_sequence < version.bucket(entry.bucket).next_sequence for entry in part.files):
            raise ConflictError(f"{what} would lose to rows that another writer committed; recover and replay them")
        ends[part.bucket] = part.end
        edit.entries += part.files
        edit.changelog += part.changelog
    if not ends and floor <= durable.floor:
        return None
    floor = max(floor, durable.floor)
    # Buckets that end at or below the floor are left out, so the file of offsets does not grow with the table.
    edit.offsets = DurableOffsets({bucket: end for bucket, end in durable.buckets.items() if end > floor} | ends, floor)
    return edit
