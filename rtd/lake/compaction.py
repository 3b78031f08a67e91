"""Compaction: choosing picks across buckets, and committing their result as one COMPACT snapshot.

Where level 0 is hidden from other engines, a *lift* is the compaction that makes a commit visible to them. It looks
each new key up in the levels above, and records the rows that it replaces in deletion vectors.
"""

from collections.abc import Mapping, Sequence
from functools import partial

from rtd.format.buckets import BucketId
from rtd.lake.bucket_compaction import BucketCompaction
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
from rtd.lake.versions import DEFAULT_POLICY, CommitPolicy, VersionSet
from rtd.rows.merging import merge_engine
from rtd.tasks import map_concurrently

_BUCKETS_AT_ONCE = 8


class Compaction:
    """`rewrite` does the long work and changes nothing. `publish` commits it."""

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
        table = versions.files.retrying(policy.retry)
        self._parts = {
            bucket: BucketCompaction(table, bucket, self._base.bucket(bucket), picks[bucket]) for bucket in picks
        }
        levels = (file.level for chosen in picks.values() for pick in chosen for file in pick.files)
        self.lets_commits_pass = not _has_lifts(versions) or all(level > 1 for level in levels)
        """Whether rows may be committed between the two steps. Their lifts may rewrite levels 0 and 1."""

    @property
    def buckets(self) -> set[BucketId]:
        return set(self._parts)

    async def run(self) -> set[BucketId]:
        await self.rewrite()
        return await self.publish()

    async def rewrite(self) -> None:
        await map_concurrently(lambda part: part.rewrite(is_lift=self._is_lift), self._parts.values(), _BUCKETS_AT_ONCE)

    async def catch_up(self, version: Version) -> None:
        """Take in a later version, to which only our own commits of rows have led."""
        self._base = version
        for bucket, part in self._parts.items():
            await part.catch_up(version.bucket(bucket))

    async def publish(self) -> set[BucketId]:
        """Returns the buckets that changed."""
        edit, parts = Edit("COMPACT"), self._parts
        await map_concurrently(lambda part: part.conclude(edit), parts.values(), _BUCKETS_AT_ONCE)
        if edit.entries:
            await self._versions.commit(self._base, edit, self._policy)
        for part in parts.values():
            for reader in part.removed:
                reader.forget()
        return {entry.bucket for entry in edit.entries}


def needs_lift(versions: VersionSet) -> bool:
    return bool(_lifts(versions))


async def lift(versions: VersionSet, policy: CommitPolicy = DEFAULT_POLICY) -> None:
    await Compaction(versions, _lifts(versions), policy, is_lift=True).run()


def _has_lifts(versions: VersionSet) -> bool:
    return bool(versions.schema.key_names) and versions.schema.options.hides_level_0


def _lifts(versions: VersionSet) -> dict[BucketId, list[Pick]]:
    buckets = versions.version.buckets if _has_lifts(versions) else {}
    picks = ((at, pick_lift(files, versions.schema.options)) for at, files in buckets.items() if files.level_0_runs)
    return {bucket: [pick] for bucket, pick in picks if pick}


def next_step(versions: VersionSet, candidates: set[BucketId], policy: CommitPolicy = DEFAULT_POLICY) -> Compaction:
    """One step of background work, in the buckets with the most runs. Sound buckets leave `candidates`."""
    schema, now_ms = versions.schema, versions.files.runtime.now_ms()
    folds_retractions = merge_engine(schema).folds_retractions
    if _has_lifts(versions):
        moves = {
            bucket: pick_closing_gaps(versions.version.bucket(bucket), schema.options) for bucket in sorted(candidates)
        }
        if any(moves.values()):
            return Compaction(versions, {bucket: picks for bucket, picks in moves.items() if picks}, policy)
    picks: dict[BucketId, list[Pick]] = {}
    size = 0
    for bucket in sorted(candidates, key=lambda bucket: (-len(versions.version.bucket(bucket).runs), bucket)):
        files = versions.version.bucket(bucket)
        if schema.key_names:
            pick = pick_universal(files, schema.options, folds_retractions, now_ms)
        else:
            pick = pick_small_files(files, schema.options.small_files_min, partial(is_full, versions.files))
        if pick is None:
            candidates.discard(bucket)
        elif size < file_bytes_max(versions.files):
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
