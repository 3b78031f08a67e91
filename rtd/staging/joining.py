"""Putting staged files beside a table's own, and finding the old rows that they displace."""

from collections.abc import Sequence
from dataclasses import replace

from pyroaring import BitMap

from rtd.errors import ConflictError
from rtd.format.buckets import BucketId
from rtd.format.manifests import DataFile
from rtd.format.schema import TableSchema
from rtd.lake.breaks import find_break
from rtd.lake.compaction import overlapping
from rtd.lake.dead_rows import to_bitmap
from rtd.lake.file_reader import FileReader
from rtd.lake.files import TableFiles
from rtd.lake.key_search import all_keys, find_keys
from rtd.lake.version import Bucket
from rtd.staging.area import StagingArea
from rtd.staging.change import Buckets
from rtd.staging.removal import Positions


def check_layout(table: TableFiles, staged: TableSchema, now: TableSchema, kind: str) -> None:
    """Raise unless files that a job of this kind has staged under one schema can join the table under the other."""
    if staged.options.buckets != now.options.buckets:
        raise ConflictError(f"the table's number of buckets has changed since the {kind} began; begin it again")
    if found := find_break(table.schemas, staged.id, now.id):
        raise ConflictError(f"{found.reason} since the {kind} began; begin it again")


class Joining:
    """Joins staged files to one version after another, and repeats no work. The staged files must not change.

    One task at a time calls it.
    """

    def __init__(self, area: StagingArea) -> None:
        self._area = area
        self._displaced: dict[str, BitMap] = {}
        """For each old file that has been searched, the rows that have a staged key."""
        self._joined: dict[BucketId, tuple[Bucket, Bucket]] = {}
        """For each bucket that gets new rows, the old files that they last joined, and the result."""

    async def displaced(self, table: TableFiles, bucket: BucketId, old: Bucket, new: Sequence[DataFile]) -> Positions:
        """Where the old files have any version of the keys in the new ones."""
        readers = [FileReader(table, table.schema, bucket, file) for file in new]
        for file in old.files:
            if file.name not in self._displaced:
                self._displaced[file.name] = await _shared_keys(FileReader(table, table.schema, bucket, file), readers)
        return {file.name: self._displaced[file.name] for file in old.files if self._displaced[file.name]}

    async def joined(self, old: Buckets, staged: Buckets, schema: TableSchema) -> dict[BucketId, Bucket]:
        """The old buckets with the staged files, which are one run each and share no key with them.

        Making room for the new files may rewrite them, so that is done again only where the old ones differ.
        """
        changed = [at for at, files in old.items() if at not in self._joined or self._joined[at][0] is not files]
        lifted = await self._area.lift({at: _joined(old[at], staged[at], schema) for at in changed}, schema)
        self._joined |= {at: (old[at], lifted[at]) for at in changed}
        return {at: self._joined[at][1] for at in old}


async def _shared_keys(old: FileReader, new: list[FileReader]) -> BitMap:
    """The positions in the old file of the keys that the new files have too. The fewer keys are sought in the more."""
    shared = BitMap()
    if candidates := overlapping(old, new):
        table = old.table
        size = min(4 * old.file.size, table.budget.left_to_commits)
        with await table.budget.upkeep.reserve(size, table.storage.stall):
            is_old_larger = old.file.rows > sum(file.file.rows for file in candidates)
            old_keys = None if is_old_larger else await all_keys(old)
            for file in candidates:
                if old_keys is None:
                    _, positions = await find_keys(old, await all_keys(file), bulk=True)
                else:
                    positions, _ = await find_keys(file, old_keys, bulk=True)
                shared |= to_bitmap(positions)
    return shared


def _joined(old: Bucket, new: Bucket, schema: TableSchema) -> Bucket:
    if not schema.key_names:
        return appended(old, new)
    if not old.files:
        return new
    # The runs share no key, so any free level will do. If there is none, this is level 0, and a lift makes room.
    level = max(set(range(1, schema.options.top_level + 1)) - {file.level for file in old.files}, default=0)
    return replace(old, files=(*old.files, *(replace(file, level=level) for file in new.files)))


def appended(old: Bucket, new: Bucket) -> Bucket:
    """One bucket of an append table, in which the new files come after the old ones."""
    if not old.files:
        return new
    shift = old.next_sequence
    files = [
        replace(file, min_sequence=file.min_sequence + shift, max_sequence=file.max_sequence + shift)
        for file in new.files
    ]
    return replace(old, files=(*old.files, *files))
