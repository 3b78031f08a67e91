"""Compaction: rewriting or moving the picked files of some buckets, and committing that as one COMPACT snapshot.

`lift`, `next_step` and `everything` choose the buckets and their picks. A `Compaction` then takes a `BucketCompaction`
for each bucket through the same steps.

Where level 0 is hidden from other engines, a *lift* is the compaction that makes a commit visible to them. It looks
each new key up in the levels above, and records the rows that it replaces in deletion vectors.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import anyio
import numpy as np

from rtd.format.buckets import BucketId
from rtd.format.manifests import DataFile, ManifestEntry
from rtd.format.schema import TableSchema
from rtd.lake.bucket_reader import BucketReader, live, needs_merge
from rtd.lake.damage import read_through
from rtd.lake.file_reader import DamagedFileError, FileReader, LostFileError
from rtd.lake.file_writer import FileWriter, file_bytes_max, is_full
from rtd.lake.files import TableFiles
from rtd.lake.key_search import all_keys
from rtd.lake.picking import (
    Pick,
    pick_closing_gaps,
    pick_everything,
    pick_including,
    pick_lift,
    pick_small_files,
    pick_universal,
    small_stretches,
)
from rtd.lake.version import Bucket, Edit, Version
from rtd.lake.version_set import DEFAULT_POLICY, CommitPolicy, StaleError, VersionSet
from rtd.rows.keys import Key
from rtd.rows.merging import merge_engine
from rtd.tasks import map_concurrently
from rtd.units import MIB

_BUCKETS_AT_ONCE = 32
_BUCKETS_IN_A_STEP = 512
_SMALL_BUCKET_BYTES = MIB
_EXPANSION = 8  # Memory is reserved as if rows were so many times larger there than in a file.


class Outcome(NamedTuple):
    """What a published compaction did."""

    changed: set[BucketId]
    damaged: dict[BucketId, DamagedFileError]
    """The buckets that were left as they are, level 0 included, because the work needs a file that cannot be read."""

    def raise_damage(self) -> None:
        if self.damaged:
            raise self.damaged[min(self.damaged)]


class Compaction:
    """One caller takes it through its steps. `rewrite` does the long work and changes nothing. `publish` commits it.

    A bucket that meets a damaged file drops out at that step, and the others go on.
    """

    def __init__(
        self,
        versions: VersionSet,
        picks: Mapping[BucketId, Sequence[Pick]],
        policy: CommitPolicy = DEFAULT_POLICY,
        *,
        is_lift: bool = False,
    ) -> None:
        self._versions = versions
        self._policy = policy
        self._base = versions.version
        self._is_lift = is_lift
        self._table = versions.files.retrying(policy.retry)
        self._parts = {
            bucket: BucketCompaction(self._table, bucket, self._base.bucket(bucket), chosen)
            for bucket, chosen in picks.items()
        }
        self._damaged: dict[BucketId, DamagedFileError] = {}
        self._known_damage = versions.failed_lifts if is_lift else versions.failed_compactions
        self.buckets = set(picks)
        levels = (file.level for chosen in picks.values() for pick in chosen for file in pick.files)
        self.lets_commits_pass = not versions.schema.has_lifts or all(level > 1 for level in levels)
        """Whether rows may be committed between the two steps. Their lifts may rewrite levels 0 and 1."""

    async def run(self) -> Outcome:
        await self.rewrite()
        return await self.publish()

    async def rewrite(self) -> None:
        await self._for_each(self._rewrite_bucket)

    async def catch_up(self, version: Version) -> None:
        """Take in a later version. Only this process's own commits of rows may have led to it."""
        # A swap ends the session, but this task may get the files lock before it learns of that.
        await anyio.lowlevel.checkpoint_if_cancelled()
        if version is not self._base:
            self._base = version
            await self._for_each(lambda bucket: self._parts[bucket].catch_up(version.bucket(bucket)))

    async def publish(self) -> Outcome:
        edit = Edit("COMPACT")
        await self._for_each(lambda bucket: self._parts[bucket].conclude(edit))
        # A missing file is no damage if one of our later commits has dropped it, or if someone else has committed.
        damaged = {at: error for at, error in self._damaged.items() if self._base.bucket(at).has(error.file_name)}
        is_lost = any(isinstance(error, LostFileError) for error in damaged.values())
        if edit.entries:
            await self._versions.commit(self._base, edit, self._policy)
        elif is_lost and not await self._versions.is_current():
            raise StaleError(f"table {self._versions.name} was changed by someone else during a compaction")
        for part in self._parts.values():
            for reader in part.removed:
                reader.forget()
        self._known_damage.update(damaged)
        # A bucket's note goes once its lift has passed, or once the damaged file is no longer live.
        for bucket in self._parts.keys() & self._known_damage.keys():
            if self._is_lift or not self._versions.version.bucket(bucket).has(self._known_damage[bucket].file_name):
                del self._known_damage[bucket]
        return Outcome({entry.bucket for entry in edit.entries}, damaged)

    async def _for_each(self, step: Callable[[BucketId], Awaitable[None]]) -> None:
        async def contained(bucket: BucketId) -> None:
            try:
                await step(bucket)
            except DamagedFileError as error:
                self._damaged[bucket] = error
                del self._parts[bucket]

        await map_concurrently(contained, self._parts, _BUCKETS_AT_ONCE)

    async def _rewrite_bucket(self, bucket: BucketId) -> None:
        """Read first the file that failed last time, so that a retry does not merge a growing level 0 in vain."""
        part = self._parts[bucket]
        if known := self._known_damage.get(bucket):
            # A lift needs files beyond those that it picks. Another compaction may well do without the damaged one.
            picked = [file for pick in part.picks if not pick.only_moves for file in pick.files]
            for file in self._base.bucket(bucket).files if self._is_lift else picked:
                if file.name == known.file_name:
                    await read_through(self._table, bucket, file)
        await part.rewrite(is_lift=self._is_lift)


def needs_lift(versions: VersionSet) -> bool:
    return versions.schema.has_lifts and bool(versions.version.with_level_0)


async def lift(versions: VersionSet, policy: CommitPolicy = DEFAULT_POLICY) -> Outcome:
    """Lift every bucket that has a level 0. Trying a damaged one again costs at most a read of the damaged file."""
    version = versions.version
    buckets = sorted(version.with_level_0) if versions.schema.has_lifts else []
    picks = {bucket: [pick_lift(version.bucket(bucket), versions.schema.options)] for bucket in buckets}
    return await Compaction(versions, picks, policy, is_lift=True).run()


def next_step(
    versions: VersionSet, candidates: set[BucketId], policy: CommitPolicy = DEFAULT_POLICY, *, is_calm: bool = False
) -> Compaction:
    """One step of background work, in the buckets with the most runs. Those that need none leave `candidates`."""
    schema = versions.schema
    version = versions.version
    table = versions.files
    # A bucket whose lift has failed keeps its level 0. That would be part of any pick, and would keep commits waiting.
    candidates.difference_update(versions.failed_lifts)
    if schema.has_lifts:
        moves = {bucket: pick_closing_gaps(version.bucket(bucket), schema.options) for bucket in sorted(candidates)}
        if any(moves.values()):
            return Compaction(versions, {bucket: picks for bucket, picks in moves.items() if picks}, policy)
    folds_retractions = merge_engine(schema).folds_retractions
    now_ms = table.runtime.now_ms()
    picks: dict[BucketId, list[Pick]] = {}
    size = 0
    for bucket in sorted(candidates, key=lambda bucket: (-len(version.bucket(bucket).runs), bucket)):
        if size >= file_bytes_max(table) or len(picks) == _BUCKETS_IN_A_STEP:
            break
        files = version.bucket(bucket)
        if schema.key_names:
            # For small buckets the snapshot is most of the cost, so those that are nearly due share this one.
            early = bool(picks) and sum(file.size for file in files.files) <= _SMALL_BUCKET_BYTES
            pick = pick_universal(files, schema.options, folds_retractions, now_ms, early=early, is_calm=is_calm)
        else:
            pick = pick_small_files(files, schema.options.small_files_min, partial(is_full, table))
        if pick is None:
            candidates.discard(bucket)
        else:
            picks[bucket] = [pick]
            size += sum(file.size for file in pick.files)
    return Compaction(versions, picks, policy)


def everything(
    versions: VersionSet, policy: CommitPolicy = DEFAULT_POLICY, outdated: frozenset[str] = frozenset()
) -> Compaction:
    """Each bucket into one run without dead rows or tombstones, or each stretch of an append table's small files.

    The files whose names are `outdated` are rewritten in any case.
    """

    def picks(files: Bucket) -> list[Pick]:
        if versions.schema.key_names:
            pick = pick_everything(files, versions.schema.options)
            return [pick._replace(outdated=outdated)] if pick else []
        joins = [stretch for stretch in small_stretches(files, partial(is_full, versions.files)) if len(stretch) > 1]
        joined = {file.name for stretch in joins for file in stretch}
        singles = [(file,) for file in files.files if file.name in outdated and file.name not in joined]
        return [Pick(stretch, 0) for stretch in (*joins, *singles)]

    return Compaction(versions, {bucket: picks(files) for bucket, files in versions.version.buckets.items()}, policy)


def only_outdated(versions: VersionSet, policy: CommitPolicy, outdated: frozenset[str]) -> Compaction:
    """The least work that rewrites the files with these names, in a table that Iceberg's readers may be shown."""
    schema = versions.schema

    def picks(files: Bucket) -> list[Pick]:
        if not schema.key_names:
            return [Pick((file,), 0) for file in files.files if file.name in outdated]
        if needs_merge(schema, files, versions.files.schemas):
            pick = pick_everything(files, schema.options)
        else:
            pick = pick_including(files, schema.options, outdated)
        return [pick._replace(outdated=outdated)] if pick else []

    buckets = versions.version.buckets.items()
    chosen = {bucket: picks(files) for bucket, files in buckets if bucket not in versions.failed_lifts}
    return Compaction(versions, {bucket: picks for bucket, picks in chosen.items() if picks}, policy)


def has_dropped_columns(table: TableFiles, file: DataFile) -> bool:
    """Whether the file holds a column, or a member of a nested row, that the table has since lost."""
    return file.schema_id != table.schema.id and not _field_ids(table.schema_of(file)) <= _field_ids(table.schema)


def _field_ids(schema: TableSchema) -> set[int]:
    rows = (kind for field in schema.fields for kind in field.type.walk() if kind.root == "ROW")
    return {field.id for field in schema.fields} | {member.id for kind in rows for member in kind.children}


class BucketCompaction:
    """One bucket's part of a `Compaction`, which makes its calls one at a time. It writes files, and publishes none.

    Each picked file ends up either in `removed`, because its rows were rewritten into `_added`, or in `_moved`, because
    it can change its level as it is. The rows that a lift replaces are marked in the reader's `dead`.
    """

    _reader: BucketReader

    def __init__(self, table: TableFiles, bucket: BucketId, files: Bucket, picks: Sequence[Pick]) -> None:
        self._table = table
        self._bucket = bucket
        self._files = files
        self.picks = picks
        self._total_buckets = files.total_buckets or table.schema.options.buckets
        self._options = table.schema.options
        self.removed: list[FileReader] = []
        self._moved: list[tuple[DataFile, int]] = []
        self._added: list[DataFile] = []

    async def rewrite(self, *, is_lift: bool) -> None:
        """Write the new data files."""
        self._reader = await BucketReader.for_upkeep(self._table, self._bucket, self._files)
        budget = self._table.budget
        stall = self._table.storage.stall
        for pick in self.picks:
            if pick.only_moves:
                self._moved += [(file, pick.level) for file in pick.files]
                continue
            names = {file.name for file in pick.files}
            inputs = [file for file in self._reader.files if file.name in names]
            size = min(_EXPANSION * sum(file.size for file in pick.files), 2 * file_bytes_max(self._table))
            with (
                await budget.compactions.reserve(0 if is_lift else size, stall),
                await budget.upkeep.reserve(size, stall),
            ):
                await (self._merge(pick, inputs) if self._reader.schema.key_names else self._join(inputs))

    async def conclude(self, edit: Edit) -> None:
        """Add this bucket's part to the edit."""
        if self._options.deletion_vectors:
            await self._save_vectors(edit)
        # Deletes come first. Java's expiry would take an add and then a delete of one name for a dead file.
        deletes = [*(file.file for file in self.removed), *(file for file, _ in self._moved)]
        adds = [*(replace(file, level=level) for file, level in self._moved), *self._added]
        edit.entries += [ManifestEntry(False, self._bucket, self._total_buckets, file) for file in deletes]
        edit.entries += [ManifestEntry(True, self._bucket, self._total_buckets, file) for file in adds]

    async def _save_vectors(self, edit: Edit) -> None:
        """Drop the files, old or new, that have no live row left, and write the deletion vectors of the others."""
        dead = self._reader.dead
        handled = {file.name for file in self.removed} | {file.name for file, _ in self._moved}
        rest = [file for file in self._reader.files if file.name not in handled]
        self.removed += [file for file in rest if dead.count(file.name) == file.file.rows]
        spent = {file.name for file in self._added if dead.count(file.name) == file.rows}
        self._added = [file for file in self._added if file.name not in spent]
        indexes = await dead.save({file.name for file in self.removed} | spent)
        if indexes is not None:
            edit.indexes[self._bucket] = indexes

    async def catch_up(self, now: Bucket) -> None:
        """Mark the rows that lifts have replaced since the rewrite as dead in the new files too.

        The new files' level stays free meanwhile, as long as one of the inputs is live. A lift drops an input only when
        it replaces that file's last row. So if a lift has taken the level, no new file has a live row either, and
        `conclude` leaves them all out.
        """
        if now is self._files or not self._options.deletion_vectors:
            return
        earlier = self._reader.dead
        reader = await BucketReader.for_upkeep(self._table, self._bucket, now)
        reader.dead.adopt(earlier, [file.name for file in self._added])
        compute = partial(self._table.runtime.compute, bulk=True)
        present = {file.name for file in now.files}
        written = [FileReader(self._table, reader.schema, self._bucket, file) for file in self._added]
        for file in self.removed:
            name = file.name
            rows = file.file.rows
            if name in present and reader.dead.count(name) == earlier.count(name):
                continue
            # If a lift has dropped the file, all of its rows are dead now.
            dead = await compute(partial(reader.dead.between, name, 0, rows), rows) if name in present else None
            replaced = await compute(partial(earlier.alive, name, np.arange(rows) if dead is None else dead), rows)
            if len(replaced):
                keys = await all_keys(file)
                await reader.mark_dead(await compute(partial(keys.take, replaced), rows), written)
        self.removed = [file for file in self.removed if file.name in present]
        self._moved = [(file, level) for file, level in self._moved if file.name in present]
        self._reader = reader
        self._files = now

    async def _join(self, inputs: list[FileReader]) -> None:
        """Write the files of an append table one after the other, as larger files."""
        inputs.sort(key=lambda file: file.file.min_sequence)
        schema = self._reader.schema
        writer = FileWriter(self._table, schema, self._bucket, first_sequence=inputs[0].file.min_sequence)
        for file in inputs:
            for group in (await file.open()).footer.groups:
                await writer.write(await self._reader.read_group(file, group, schema.fields, None))
        self.removed += inputs
        self._added += [replace(file, source=1) for file in await writer.finish()]

    async def _merge(self, pick: Pick, inputs: list[FileReader]) -> None:
        """Rewrite the files that overlap or are small. Any other moves to the new level as it is.

        `above` are the files in which a lift looks for the older versions of its keys.
        """
        lifts = self._options.hides_level_0 and any(file.level == 0 for file in pick.files)
        picked = set(inputs)
        above = [file for file in self._reader.files if file not in picked] if lifts else []
        waiting: list[FileReader] = []
        sections = _sections(inputs)
        for first, *others in sections:
            # In a lift a small file moves too, since a commit is waiting. Later compactions will join it to others.
            worth_moving = len(sections) == 1 or is_full(self._table, first.file) or (lifts and first.level == 0)
            if not others and worth_moving and self._can_move(first, pick, above):
                await self._write_merged(waiting, pick, above)
                await self._move(first, pick, above)
                waiting = []
            else:
                waiting += [first, *others]
        await self._write_merged(waiting, pick, above)

    def _can_move(self, file: FileReader, pick: Pick, above: Sequence[FileReader]) -> bool:
        if file.name in pick.outdated or (file.file.retractions != 0 and pick.drops_tombstones):
            return False
        # A file never moves down: its old identity, once deleted, could not be added again on the way back up.
        if file.level > pick.level:
            return False
        if pick.purges and (self._reader.dead.count(file.name) or has_dropped_columns(self._table, file.file)):
            return False
        return self._reader.engine.newest_wins or not overlapping(file, above)

    async def _move(self, file: FileReader, pick: Pick, above: Sequence[FileReader]) -> None:
        if file.level == 0 and (older := overlapping(file, above)):
            await self._reader.mark_dead(await all_keys(file), older)
        if file.level != pick.level:
            self._moved.append((file.file, pick.level))

    async def _write_merged(self, inputs: list[FileReader], pick: Pick, above: Sequence[FileReader]) -> None:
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


def overlapping(file: FileReader, others: Iterable[FileReader]) -> list[FileReader]:
    """Those of the others whose range of keys meets this file's."""
    low, high = file.key_range
    return [other for other in others if other.key_range[0] <= high and low <= other.key_range[1]]
