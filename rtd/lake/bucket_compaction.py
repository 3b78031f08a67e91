"""One bucket's part of a compaction: rewriting or moving its picked files, and keeping its deletion vectors true."""

from collections.abc import Iterable, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial

import numpy as np

from rtd.format.buckets import BucketId
from rtd.format.manifests import DataFile, ManifestEntry
from rtd.lake.bucket_reader import BucketReader, live
from rtd.lake.dead_rows import DeadRows
from rtd.lake.file_reader import FileReader
from rtd.lake.file_writer import FileWriter, file_bytes_max, is_full
from rtd.lake.files import TableFiles
from rtd.lake.picking import Pick
from rtd.lake.version import Bucket, Edit
from rtd.rows.keys import Key
from rtd.rows.merging import merge_engine

_EXPANSION = 8  # How much larger rows may be in memory than in a file, for the purpose of reserving.


class BucketCompaction:
    """One bucket's part of a compaction, whose calls come one at a time. It writes files, and publishes none."""

    _reader: BucketReader

    def __init__(self, table: TableFiles, bucket: BucketId, files: Bucket, picks: Sequence[Pick]) -> None:
        self._table = table
        self._bucket = bucket
        self._files = files
        self._picks = picks
        self._total_buckets = files.total_buckets or table.schema.options.buckets
        self._options = table.schema.options
        self.removed: list[FileReader] = []
        self._moved: list[tuple[DataFile, int]] = []
        self._added: list[DataFile] = []

    async def rewrite(self, *, is_lift: bool) -> None:
        """Write the new data files."""
        reader = self._reader = await self._open(self._files)
        budget = self._table.budget
        for pick in self._picks:
            if pick.only_moves:
                self._moved += [(file, pick.level) for file in pick.files]
                continue
            names = {file.name for file in pick.files}
            inputs = [file for file in reader.files if file.file.name in names]
            size = min(_EXPANSION * sum(file.size for file in pick.files), 2 * file_bytes_max(self._table))
            stall = self._table.storage.stall
            with (
                await budget.compactions.reserve(0 if is_lift else size, stall),
                await budget.upkeep.reserve(size, stall),
            ):
                await (self._merge(pick, inputs) if reader.schema.key_names else self._join(inputs))

    async def conclude(self, edit: Edit) -> None:
        """Add this bucket's part to the edit."""
        if self._options.deletion_vectors:
            reader = self._reader
            handled = {file.file.name for file in self.removed} | {file.name for file, _ in self._moved}
            rest = (file for file in reader.files if file.file.name not in handled)
            self.removed += [file for file in rest if reader.dead.count(file.file.name) == file.file.rows]
            spent = {file.name for file in self._added if reader.dead.count(file.name) == file.rows}
            self._added = [file for file in self._added if file.name not in spent]
            if (indexes := await reader.dead.save({file.file.name for file in self.removed} | spent)) is not None:
                edit.indexes[self._bucket] = indexes
        # Deletes come first. Java's expiry would take an add and then a delete of one name for a dead file.
        deletes = [*(file.file for file in self.removed), *(file for file, _ in self._moved)]
        adds = [*(replace(file, level=level) for file, level in self._moved), *self._added]
        for is_add, files in ((False, deletes), (True, adds)):
            edit.entries += [ManifestEntry(is_add, self._bucket, self._total_buckets, file) for file in files]

    async def _open(self, files: Bucket) -> BucketReader:
        dead = await DeadRows.load(self._table, self._bucket, files)
        return BucketReader(self._table, merge_engine(self._table.schema), self._bucket, files, dead, bulk=True)

    async def catch_up(self, now: Bucket) -> None:
        """Rows that lifts have replaced since they were copied must be dead in the new files too.

        A lift drops a file whose last row it replaces. Only when all inputs have gone so can it take the new files'
        level, and then those have no live row either, and are left out.
        """
        if now is self._files or not self._options.deletion_vectors:
            return
        earlier = self._reader.dead
        reader = await self._open(now)
        reader.dead.adopt(earlier, [file.name for file in self._added])
        compute = partial(self._table.runtime.compute, bulk=True)
        present = {file.name for file in now.files}
        written = [FileReader(self._table, reader.schema, self._bucket, file) for file in self._added]
        for file in self.removed:
            name = file.file.name
            rows = file.file.rows
            if name in present and reader.dead.count(name) == earlier.count(name):
                continue
            dead = await compute(partial(reader.dead.between, name, 0, rows), rows) if name in present else None
            replaced = await compute(partial(earlier.alive, name, np.arange(rows) if dead is None else dead), rows)
            if len(replaced):
                keys = await compute(partial((await file.keys()).take, replaced), rows)
                for holder, positions in await reader.locate(keys, written):
                    reader.dead.add(holder.file.name, positions)
        self.removed = [file for file in self.removed if file.file.name in present]
        self._moved = [(file, level) for file, level in self._moved if file.name in present]
        self._reader = reader
        self._files = now

    async def _join(self, inputs: list[FileReader]) -> None:
        inputs.sort(key=lambda file: file.file.min_sequence)
        schema = self._reader.schema
        writer = FileWriter(self._table, schema, self._bucket, first_sequence=inputs[0].file.min_sequence)
        async with aclosing(self._reader.stream(inputs, schema.fields)) as batches:
            async for batch in batches:
                await writer.write(batch)
        self.removed += inputs
        self._added += [replace(file, source=1) for file in await writer.finish()]

    async def _merge(self, pick: Pick, inputs: list[FileReader]) -> None:
        """Rewrite the files that overlap or are small. Any other moves to the new level as it is."""
        lifts = self._options.hides_level_0 and any(file.level == 0 for file in pick.files)
        picked = set(inputs)
        above = [file for file in self._reader.files if file not in picked] if lifts else []
        waiting: list[FileReader] = []
        sections = _sections(inputs)
        for first, *others in sections:
            # In a lift a small file moves too, since a commit is waiting. Later compactions will join it to others.
            worth_moving = len(sections) == 1 or is_full(self._table, first.file) or (lifts and first.file.level == 0)
            if not others and worth_moving and self._can_move(first, pick, above):
                await self._rewrite(waiting, pick, above)
                await self._move(first, pick, above)
                waiting = []
            else:
                waiting += [first, *others]
        await self._rewrite(waiting, pick, above)

    def _can_move(self, file: FileReader, pick: Pick, above: Sequence[FileReader]) -> bool:
        if file.file.retractions != 0 and pick.drops_tombstones:
            return False
        # A file never moves down: its old identity, once deleted, could not be added again on the way back up.
        if file.file.level > pick.level or (pick.purges and self._reader.dead.count(file.file.name)):
            return False
        return self._reader.engine.newest_wins or not _overlapping(file, above)

    async def _move(self, file: FileReader, pick: Pick, above: Sequence[FileReader]) -> None:
        if file.file.level == 0 and (older := _overlapping(file, above)):
            for reader, positions in await self._reader.locate(await file.keys(), older):
                self._reader.dead.add(reader.file.name, positions)
        if file.file.level != pick.level:
            self._moved.append((file.file, pick.level))

    async def _rewrite(self, inputs: list[FileReader], pick: Pick, above: Sequence[FileReader]) -> None:
        if not inputs:
            return
        reader = self._reader
        writer = FileWriter(self._table, reader.schema, self._bucket, level=pick.level)
        async with aclosing(reader.key_ranges(inputs, base=above)) as ranges:
            async for versions in ranges:
                if self._options.deletion_vectors:
                    merged = await reader.merge_with_base(versions, above)
                else:
                    merged = await reader.merge_new_keys(versions, above)
                await writer.write(live(merged) if pick.drops_tombstones else merged)
        written = await writer.finish()
        # A tombstone's age is its file's, so a rewrite must not make it young again.
        ages = [file.file.created_ms for file in inputs if file.file.retractions]
        self._added += [replace(file, created_ms=max(ages)) if file.retractions and ages else file for file in written]
        self.removed += inputs


def _sections(files: Iterable[FileReader]) -> list[list[FileReader]]:
    """Groups of files that overlap one another and no other group, in key order."""
    sections: list[list[FileReader]] = []
    highest: Key = ()
    for file in sorted(files, key=lambda file: file.key_range):
        low, high = file.key_range
        if sections and low <= highest:
            sections[-1].append(file)
            highest = max(highest, high)
        else:
            sections.append([file])
            highest = high
    return sections


def _overlapping(file: FileReader, others: Iterable[FileReader]) -> list[FileReader]:
    low, high = file.key_range
    return [other for other in others if other.key_range[0] <= high and low <= other.key_range[1]]
