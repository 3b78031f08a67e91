"""New rows under a new schema, in the place of all that a table has.

The rows are staged as a table of their own, a large piece at a time. A copy of another database's table comes in the
order of its key as a rule, so a piece whose keys all lie beyond the earlier ones joins the oldest run as it is. Only
other pieces are lifted and compacted, as a live table's commits would be.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from rtd.errors import ConflictError, UnsupportedError
from rtd.format.buckets import BucketId
from rtd.format.reloading import reloaded
from rtd.format.schema import TableSchema
from rtd.format.stored_rules import check_stored_rules
from rtd.format.types import Field
from rtd.lake.file_reader import FileReader
from rtd.lake.version import NO_FILES, Bucket, Version
from rtd.rows.batches import Changes
from rtd.rows.keys import Key
from rtd.staging.area import StagingArea, differing
from rtd.staging.change import Buckets, ChangeWithRows, Progress, Swap


class Reloading(ChangeWithRows):
    """One task calls it. `staged` has the files of all rows that were added so far."""

    def __init__(self, area: StagingArea, schema: TableSchema, fields: Sequence[Field], progress: Progress) -> None:
        """`schema` is what `reloaded` has made of these fields."""
        self._area = area
        self._schema = schema
        self._fields = fields
        self._progress = progress
        self.staged: Buckets = {}
        self._highest: dict[BucketId, Key] = {}
        """The highest key that each bucket has been given."""

    async def add(self, piece: Sequence[Changes]) -> None:
        area = self._area
        schema = self._schema
        staged = dict(await area.write(self.staged, schema, piece, lift=False))
        to_merge = []
        for bucket in sorted(differing(staged, self.staged)) if schema.key_names else ():
            if in_order := self._with_new_files_on_top(bucket, staged[bucket]):
                staged[bucket] = in_order
            else:
                to_merge.append(bucket)
        self.staged = staged
        if to_merge:
            self.staged = await area.compact(await area.lift(staged, schema), schema, to_merge)
            await area.keep_only(self.staged)
        self._progress.done += sum(changes.rows.num_rows for changes in piece)

    def _with_new_files_on_top(self, bucket: BucketId, files: Bucket) -> Bucket | None:
        """The bucket with the files of the last flush on its top level, or `None` if they may share a key with any."""
        earlier = self.staged.get(bucket, NO_FILES).files
        new = files.files[len(earlier) :]
        table = self._area.files(self._schema)
        ranges = sorted(FileReader(table, self._schema, bucket, file).key_range for file in new)
        highest = self._highest.get(bucket, ())
        self._highest[bucket] = max(highest, *(high for _, high in ranges))
        if any(high >= low for (_, high), (low, _) in itertools.pairwise([((), highest), *ranges])):
            return None
        return replace(files, files=(*earlier, *(replace(file, level=self._schema.options.top_level) for file in new)))

    async def plan(self, version: Version, schema: TableSchema) -> Swap:
        target = self._target(schema)
        staged = self.staged
        if target.id != self._schema.id:
            staged = {bucket: _relabelled(files, target.id) for bucket, files in staged.items()}
        buckets = {**dict.fromkeys(version.buckets, NO_FILES), **staged}
        return Swap(buckets, self._progress.done, schema=None if target is schema else target)

    def _target(self, schema: TableSchema) -> TableSchema:
        """The schema after the swap. It takes in the alters that were made meanwhile, if the staged files suit them."""
        staged = self._schema
        target = reloaded(schema, self._fields, staged.primary_keys, self._area.versions.files.runtime.now_ms())
        problem = f"table {self._area.versions.name} was altered during the copy, which must begin again"
        if target.fields != staged.fields or target.options.buckets != staged.options.buckets:
            raise ConflictError(problem)
        try:
            check_stored_rules(staged, target)
        except UnsupportedError as error:
            raise ConflictError(f"{problem}: {error}") from error
        return target


def _relabelled(files: Bucket, schema_id: int) -> Bucket:
    """Only the manifest says which schema a file was written under, so one with the same columns can take it over."""
    return replace(files, files=tuple(replace(file, schema_id=schema_id) for file in files.files))
