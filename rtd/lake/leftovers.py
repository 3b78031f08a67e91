"""The first half of a purge: rewriting the live files that hold *leftovers*.

Leftovers are the stored values that no read returns: dead rows, older versions of a key, tombstones and dropped
columns. The manifests tell which files may have any, so the other buckets are not read at all.
"""

import itertools
from collections import deque
from dataclasses import replace
from typing import NamedTuple, Self

from rtd.format.buckets import BucketId
from rtd.format.manifests import DataFile
from rtd.lake.compaction import Compaction, has_dropped_columns
from rtd.lake.file_reader import FileReader
from rtd.lake.file_writer import file_bytes_max
from rtd.lake.files import TableFiles
from rtd.lake.picking import Pick, pick_everything, pick_lift
from rtd.lake.version import Bucket
from rtd.lake.version_set import CommitPolicy, VersionSet

_PARTS_IN_A_STEP = 512
_LEVELS_MAX = 2**31
_ALL_LEVELS = range(_LEVELS_MAX)
# Commits must wait for a rewrite of the levels that lifts use, so those are done apart from the large ones above.
# Rows only ever move up, so the lower levels come first.
_LIFTED_LEVELS = range(2)
_UPPER_LEVELS = range(2, _LEVELS_MAX)


class _Part(NamedTuple):
    """Some levels of one bucket."""

    bucket: BucketId
    levels: range
    rows: int
    """The rows that they had when the work was planned."""


class Rewrite:
    """The buckets that are still to be rewritten. One caller takes it through its steps, and no other task uses it.

    Other compactions may run between two steps, but not while the work is planned. One that began before a row was
    deleted could otherwise put that row into a bucket that has been judged clean.
    """

    def __init__(self, versions: VersionSet, parts: list[_Part]) -> None:
        self.total_rows = sum(part.rows for part in parts)
        self.done_rows = 0
        self._versions = versions
        self._parts = deque(parts)
        self._parts_in_step = 0

    @classmethod
    async def plan(cls, versions: VersionSet) -> Self:
        table = versions.files
        buckets = versions.version.buckets
        passes = (_LIFTED_LEVELS, _UPPER_LEVELS) if versions.schema.has_lifts else (_ALL_LEVELS,)

        def find() -> list[_Part]:
            chosen = [bucket for bucket in sorted(buckets) if _has_leftovers(table, bucket, buckets[bucket])]
            return [
                _Part(bucket, levels, sum(file.rows for file in buckets[bucket].files if file.level in levels))
                for levels in passes
                for bucket in chosen
            ]

        return cls(versions, await table.runtime.compute(find, bulk=True))

    @property
    def is_done(self) -> bool:
        return not self._parts

    def next_step(self, policy: CommitPolicy) -> Compaction:
        """The compaction of the next few buckets. It is for the same ones again, until `finish_step` is called."""
        table = self._versions.files
        picks: dict[BucketId, list[Pick]] = {}
        size = 0
        self._parts_in_step = 0
        for part in itertools.islice(self._parts, _PARTS_IN_A_STEP):
            if size >= file_bytes_max(table) or part.levels != self._parts[0].levels:
                break
            self._parts_in_step += 1
            if chosen := _picks(table, part, self._versions.version.bucket(part.bucket)):
                picks[part.bucket] = chosen
                size += sum(file.size for pick in chosen for file in pick.files)
        return Compaction(self._versions, picks, policy)

    def finish_step(self) -> None:
        """Note that the last step has been published, in all of its buckets."""
        for _ in range(self._parts_in_step):
            self.done_rows += self._parts.popleft().rows


def _picks(table: TableFiles, part: _Part, bucket: Bucket) -> list[Pick]:
    options = table.schema.options
    if not table.schema.key_names:
        return [Pick((file,), 0) for file in bucket.files if _file_has_leftovers(table, bucket, file)]
    within = replace(bucket, files=tuple(file for file in bucket.files if file.level in part.levels))
    if not _has_leftovers(table, part.bucket, within):
        return []
    pick = pick_lift(bucket, options) if part.levels == _LIFTED_LEVELS else pick_everything(within, options)
    return [pick._replace(purges=True)] if pick else []


def _has_leftovers(table: TableFiles, bucket: BucketId, files: Bucket) -> bool:
    """Whether the files may hold leftovers, for all that their manifests say."""
    schema = table.schema
    if any(_file_has_leftovers(table, files, file) for file in files.files):
        return True
    if schema.has_lifts:  # Above level 0, each replaced row has been marked dead or dropped.
        return files.level_0_runs > 0
    if not schema.key_names or len(files.runs) < 2:
        return False
    ranges = sorted(FileReader(table, schema, bucket, file).key_range for file in files.files)
    return any(low <= high for (_, high), (low, _) in itertools.pairwise(ranges))


def _file_has_leftovers(table: TableFiles, files: Bucket, file: DataFile) -> bool:
    schema = table.schema
    has_dead_rows = file.name in files.dead_rows  # A vector counts even if the option has since been switched off.
    may_have_tombstones = bool(schema.key_names) and file.retractions != 0
    return has_dead_rows or may_have_tombstones or has_dropped_columns(table, file)
