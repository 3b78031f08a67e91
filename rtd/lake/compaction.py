"""Compaction: choosing picks across buckets, and committing their result as one COMPACT snapshot.

Where level 0 is hidden from other engines, a *lift* is the compaction that makes a commit visible to them. It looks
each new key up in the levels above, and records the rows that it replaces in deletion vectors.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from rtd.format.buckets import BucketId
from rtd.lake.bucket_compaction import BucketCompaction
from rtd.lake.damage import read_through
from rtd.lake.file_reader import DamagedFileError, LostFileError
from rtd.lake.file_writer import file_bytes_max, is_full
from rtd.lake.picking import (
    Pick,
    pick_closing_gaps,
    pick_everything,
    pick_lift,
    pick_small_files,
    pick_universal,
    small_stretches,
)
from rtd.lake.version import Bucket, Edit, Version
from rtd.lake.versions import DEFAULT_POLICY, CommitPolicy, StaleError, VersionSet
from rtd.rows.merging import merge_engine
from rtd.tasks import map_concurrently
from rtd.units import MIB

_BUCKETS_AT_ONCE = 32
_BUCKETS_IN_A_STEP = 512
_SMALL_BUCKET_BYTES = MIB


class Outcome(NamedTuple):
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
        self._picks = picks
        self.buckets = set(picks)
        levels = (file.level for chosen in picks.values() for pick in chosen for file in pick.files)
        self.lets_commits_pass = not versions.schema.has_lifts or all(level > 1 for level in levels)
        """Whether rows may be committed between the two steps. Their lifts may rewrite levels 0 and 1."""

    async def run(self) -> Outcome:
        await self.rewrite()
        return await self.publish()

    async def rewrite(self) -> None:
        async def rewrite(bucket: BucketId) -> None:
            await self._check_known_damage(bucket)
            await self._parts[bucket].rewrite(is_lift=self._is_lift)

        await self._for_each(rewrite)

    async def catch_up(self, version: Version) -> None:
        """Take in a later version, to which only our own commits of rows have led."""
        if version is not self._base:
            self._base = version
            await self._for_each(lambda bucket: self._parts[bucket].catch_up(version.bucket(bucket)))

    async def publish(self) -> Outcome:
        edit = Edit("COMPACT")
        await self._for_each(lambda bucket: self._parts[bucket].conclude(edit))
        # A file that a later commit has dropped may be gone by right, and so may any if someone else has committed.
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

    async def _check_known_damage(self, bucket: BucketId) -> None:
        """Read first the file that failed last time, so that a retry does not merge a growing level 0 in vain."""
        known = self._known_damage.get(bucket)
        if known is None:
            return
        # A lift needs files beyond those that it picks. Another compaction may well do without the damaged one.
        picked = [file for pick in self._picks[bucket] if not pick.only_moves for file in pick.files]
        for file in self._base.bucket(bucket).files if self._is_lift else picked:
            if file.name == known.file_name:
                await read_through(self._table, bucket, file)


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
    # The level 0 of such a bucket would be part of any pick, and would keep commits waiting.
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


def everything(versions: VersionSet, policy: CommitPolicy = DEFAULT_POLICY) -> Compaction:
    """Each bucket into one run without dead rows or tombstones, or each stretch of an append table's small files."""

    def picks(files: Bucket) -> list[Pick]:
        if versions.schema.key_names:
            return [pick] if (pick := pick_everything(files, versions.schema.options)) else []
        return [
            Pick(stretch, 0) for stretch in small_stretches(files, partial(is_full, versions.files)) if len(stretch) > 1
        ]

    return Compaction(versions, {bucket: picks(files) for bucket, files in versions.version.buckets.items()}, policy)
