"""New rows in the place of all rows, or of those that meet a condition.

The new rows are staged as a table of their own, and end up as one sorted run in each bucket. An old row that has the
key of a new one goes too, whether or not it meets the condition. So the new run shares no key with the old files, and
can join them as it is, whatever the merge engine.
"""

from functools import partial

import pyarrow as pa
from pyroaring import BitMap

from rtd.errors import InvalidInputError
from rtd.format.buckets import BucketId
from rtd.format.kinds import KIND_COLUMN, KIND_SPELLINGS
from rtd.format.schema import TableSchema
from rtd.format.words import flags
from rtd.lake.files import TableFiles
from rtd.lake.version import Bucket, Version
from rtd.realtime.admission import admit
from rtd.rows.batches import Changes, size_of
from rtd.rows.merging import merge_engine
from rtd.staging.area import StagingArea, differing
from rtd.staging.change import Buckets, Progress, StagedChange, Swap
from rtd.staging.joining import Joining, check_layout
from rtd.staging.removal import BucketRemoval, Condition, Removal, count_of
from rtd.tasks import map_concurrently


class Replacement(StagedChange):
    """Takes rows through `add`, any number of times, and is then planned like any change."""

    def __init__(self, area: StagingArea, condition: Condition, progress: Progress) -> None:
        self.rows = 0
        """How many rows have been added."""
        self._area = area
        self._condition = condition
        self._progress = progress
        self._removal = Removal(area, condition, progress)
        self._staged: Buckets = {}
        self._schema: TableSchema | None = None
        """The table's schema when rows were last staged."""
        self.is_sealed = False
        """Whether it has been planned, after which no row may be added."""
        self._displacing: dict[BucketId, BucketRemoval] = {}
        """The buckets that get new rows beside old ones."""
        self._joining = Joining(area)

    async def add(self, data: pa.Table | pa.RecordBatch, schema: TableSchema) -> None:
        """Stage rows. After an error, none of them is staged."""
        self._check_layout(schema)
        table = self._area.files(schema)
        changes = await table.runtime.compute(partial(self._checked, data, schema))
        # The rows are in memory already. This only makes them wait their turn for the copies that a flush makes.
        with await table.budget.stagings.reserve(size_of(changes.rows), table.storage.stall):
            staged = await self._area.write(self._staged, schema, [changes])
        staged = await self._area.compact(staged, schema, differing(staged, self._staged))
        await self._area.keep_only(self._staged, staged)
        self._staged = staged
        self._schema = schema
        self.rows += changes.rows.num_rows
        self._progress.total += changes.rows.num_rows
        self._progress.done += changes.rows.num_rows

    def _checked(self, data: pa.Table | pa.RecordBatch, schema: TableSchema) -> Changes:
        changes = admit(data, merge_engine(schema))
        check_new_rows(changes, self._condition)
        return changes

    def _check_layout(self, schema: TableSchema) -> None:
        self._condition.check_columns(schema)
        if self._schema is not None:
            check_layout(self._area.versions.files, self._schema, schema, "replace")

    async def plan(self, version: Version, schema: TableSchema) -> Swap:
        self._check_layout(schema)
        if not self.is_sealed:
            await self._seal(schema)
        table = self._area.files(schema)
        await self._removal.find(version, schema)
        shared = []
        if schema.key_names and not self._condition.takes_whole_partitions:
            shared = [bucket for bucket in self._staged if bucket in version.buckets]
        buckets = dict(await self._removal.remaining(schema, but_for=set(shared)))
        left = await map_concurrently(lambda at: self._without_new_keys(table, at, version.bucket(at)), shared)
        buckets |= zip(shared, left, strict=True)
        old = {bucket: buckets.get(bucket, version.bucket(bucket)) for bucket in self._staged}
        return Swap(buckets | await self._joining.joined(old, self._staged, schema), self.rows)

    async def _seal(self, schema: TableSchema) -> None:
        staged = await self._area.compact_fully(self._staged, schema)
        if schema.options.merge_engine in ("partial-update", "aggregation"):
            # Rows that each meet the condition may merge into one that does not.
            meeting = await Removal(self._area, self._condition, Progress()).find(Version(buckets=staged), schema)
            if meeting != count_of(staged, self._area.files(schema)):
                raise InvalidInputError(
                    f"new rows of one key merge into a row that does not meet the condition {self._condition.text}"
                )
        await self._area.keep_only(self._staged, staged)
        self._staged = staged
        self.is_sealed = True

    async def _without_new_keys(self, table: TableFiles, bucket: BucketId, files: Bucket) -> Bucket:
        """The bucket without its matching rows, and without any version of the new rows' keys."""
        part = self._displacing.setdefault(bucket, self._removal.of(bucket))
        matches = self._removal.of(bucket).matches.positions
        displaced = await self._joining.displaced(table, bucket, files, self._staged[bucket].files)
        gone = {name: displaced.get(name, BitMap()) | matches.get(name, BitMap()) for name in {*displaced, *matches}}
        return await part.without(table, files, gone)


def check_new_rows(new: Changes, condition: Condition) -> None:
    """Raise unless a replace under this condition may take these rows."""
    refuse_retractions(new)
    meets = flags(condition.predicate.mask(new.rows))
    if not meets.all():
        raise InvalidInputError(f"row {meets.argmin() + 1} does not meet the condition {condition.text}")


def refuse_retractions(new: Changes) -> None:
    if new.kinds is not None and (is_retraction := new.kinds & 1).any():
        row = int(is_retraction.argmax())
        kind = KIND_SPELLINGS[new.kinds[row]]
        raise InvalidInputError(f"row {row + 1}, column {KIND_COLUMN!r}: a replace takes only new rows, not {kind}")
