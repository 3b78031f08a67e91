"""Files that are written beside a table, as the buckets of a version that no snapshot describes yet."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

from rtd.backoff import RetryPolicy
from rtd.format.buckets import BucketId
from rtd.format.schema import TableSchema
from rtd.lake import compaction
from rtd.lake.files import TableFiles
from rtd.lake.picking import pick_universal
from rtd.lake.storage import RETRY_BRIEFLY
from rtd.lake.version import Edit, Version, apply
from rtd.lake.version_set import DEFAULT_POLICY, CommitPolicy, VersionSet
from rtd.realtime import ArrowRealtimeStore, RealtimeContext, RealtimeWriter
from rtd.rows.batches import Changes
from rtd.staging.change import Buckets
from rtd.tasks import map_concurrently

_PATIENT = CommitPolicy(retry=RetryPolicy(0.05, 5.0, give_up_s=60.0))
"""A job may have hours of work behind it, so it outlasts a longer outage than a request does."""


class StagingArea:
    """Writes the files of one job, and remembers their paths so that it can delete those that are never published.

    One task at a time calls it. Each method takes buckets and returns new ones, so a failed call spoils nothing.
    While it has files, it is listed in the table's `stagings`, which keeps the sweep for orphans away.
    """

    def __init__(self, versions: VersionSet) -> None:
        self.versions = versions
        self.has_sent_snapshot = False
        """Whether a snapshot with the job's change was sent. From then on the job may have taken effect."""
        self._written: set[str] = set()
        self._storage = versions.files.storage.retrying(_PATIENT.retry).recording(self._written)

    def files(self, schema: TableSchema) -> TableFiles:
        """The table's files as they are under this schema. Whatever is written through them belongs to the area."""
        self.versions.stagings.add(self)
        return replace(self.versions.files.under(schema), storage=self._storage)

    async def write(
        self, buckets: Buckets, schema: TableSchema, parts: Sequence[Changes], *, lift: bool = True
    ) -> Buckets:
        """The buckets after these checked rows have been flushed, and with `lift` lifted, as by a commit."""
        # No engine reads the changelog of an overwrite.
        draft = self._draft(buckets, replace(schema, raw_options={**schema.raw_options, "changelog-producer": "none"}))
        with closing(RealtimeContext(draft, partial(ArrowRealtimeStore, runtime=draft.files.runtime))) as context:
            writer = RealtimeWriter(context, policy=_PATIENT)
            for changes in parts:
                writer.apply(changes, context.end)
            await writer.commit_with_progress(await writer.prepare_commit_with_progress(), lift=lift)
        return draft.version.buckets

    async def lift(self, buckets: Buckets, schema: TableSchema) -> Buckets:
        """The buckets without a level 0, if other engines would skip that."""
        draft = self._draft(buckets, schema)
        (await compaction.lift(draft, _PATIENT)).raise_damage()
        return draft.version.buckets

    async def compact(self, buckets: Buckets, schema: TableSchema, among: Collection[BucketId]) -> Buckets:
        """The buckets after the compactions that a live table's upkeep would make `among` them."""
        draft = self._draft(buckets, schema)
        candidates = set(among)
        while candidates:
            step = compaction.next_step(draft, candidates, _PATIENT)
            outcome = await step.run()
            outcome.raise_damage()
            candidates -= step.buckets - outcome.changed
        return draft.version.buckets

    async def compact_keeping_tombstones(
        self, buckets: Buckets, schema: TableSchema, among: Collection[BucketId]
    ) -> Buckets:
        """As one step of `compact`, for rows that will go on top of older ones. The engine must fold retractions."""
        draft = self._draft(buckets, schema)
        now_ms = draft.files.runtime.now_ms()
        due = {bucket: pick_universal(buckets[bucket], schema.options, True, now_ms) for bucket in among}
        picks = {bucket: [pick._replace(drops_tombstones=False)] for bucket, pick in due.items() if pick}
        (await compaction.Compaction(draft, picks, _PATIENT).run()).raise_damage()
        return draft.version.buckets

    async def compact_fully(self, buckets: Buckets, schema: TableSchema) -> Buckets:
        """The buckets with one run each, and with no dead row and no tombstone."""
        draft = self._draft(buckets, schema)
        (await compaction.everything(draft, _PATIENT).run()).raise_damage()
        return draft.version.buckets

    def _draft(self, buckets: Buckets, schema: TableSchema) -> "_Draft":
        return _Draft(self.files(schema), buckets)

    async def keep_only(self, *kept: Buckets) -> None:
        """Delete the area's files that none of these buckets has."""

        async def delete(path: str) -> None:
            await self._storage.delete(path)
            self._written.discard(path)

        await map_concurrently(delete, sorted(self._written - self._paths_in(kept)))

    @contextmanager
    def publishing(self, *published: Buckets) -> Iterator[None]:
        """Give up these files if a snapshot is sent in the block, since even one that seems to fail may land."""
        sent = self.versions.snapshots_sent
        try:
            yield
        finally:
            if self.versions.snapshots_sent != sent:
                self.has_sent_snapshot = True
                self._written -= self._paths_in(published)

    def _paths_in(self, versions: Sequence[Buckets]) -> set[str]:
        every = [files for buckets in versions for files in buckets.values()]
        names = {file.name for files in every for file in files.files}
        names |= {index.name for files in every for index in files.indexes}
        return {path for path in self._written if path.rpartition("/")[2] in names}

    async def close(self) -> None:
        """Delete all files that were not published. After an error, the rest are left to the sweep for orphans."""
        self._storage.retry = RETRY_BRIEFLY  # No work is at stake any more, and a caller may be waiting.
        try:
            await self.keep_only()
        finally:
            self.versions.stagings.discard(self)


def differing(later: Buckets, earlier: Buckets) -> set[BucketId]:
    """The buckets that have been changed or added between the two."""
    return {bucket for bucket, files in later.items() if files is not earlier.get(bucket)}


class _Draft(VersionSet):
    """Versions that exist only in memory, so that the writer and the compactions can work on staged files."""

    def __init__(self, files: TableFiles, buckets: Buckets) -> None:
        super().__init__(files)
        self._version = Version(buckets=buckets)

    async def commit(self, base: Version, edit: Edit, policy: CommitPolicy = DEFAULT_POLICY) -> Version:
        self._version = Version(buckets=apply(base.buckets, edit.entries, edit.indexes))
        return self._version

    async def is_current(self, retry: RetryPolicy = RETRY_BRIEFLY) -> bool:
        return True
