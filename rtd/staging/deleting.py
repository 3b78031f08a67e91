"""The changes that only take rows away: a delete by condition, the expiry of rows, and dropping partitions."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Literal

import numpy as np
import pyarrow as pa
from pyroaring import BitMap

from rtd.format.data_files import SYSTEM_FIELDS
from rtd.format.kinds import RowKind
from rtd.format.retention import row_retention
from rtd.format.schema import TableSchema
from rtd.lake.bucket_reader import live
from rtd.lake.dead_rows import to_positions
from rtd.lake.file_reader import FileReader
from rtd.lake.version import NO_FILES, Version
from rtd.lake.version_set import VersionSet
from rtd.realtime.admission import admit
from rtd.rows.batches import Changes, concat, size_of
from rtd.rows.merging import MergeEngine, merge_engine
from rtd.staging.area import StagingArea
from rtd.staging.change import Plan, Progress, StagedChange, Swap
from rtd.staging.removal import BucketRemoval, Condition, Removal, count_of
from rtd.tasks import map_concurrently

ChoosePartitions = Callable[[Version, TableSchema], Collection[bytes]]

_NULL_BYTES_MAX = 16
"""A column of a tombstone takes at most about this much memory, though it holds no value."""


class DropPartitions(StagedChange):
    """Drops the partitions that `choose` names at the moment of the swap, or all of them. It holds no state."""

    def __init__(self, versions: VersionSet, choose: ChoosePartitions | None = None) -> None:
        self._table = versions.files
        self._choose = choose

    async def plan(self, version: Version, schema: TableSchema) -> Swap:
        dropped = version.buckets
        if self._choose:
            partitions = self._choose(version, schema)
            dropped = {bucket: files for bucket, files in dropped.items() if bucket.partition in partitions}
        return Swap(dict.fromkeys(dropped, NO_FILES), count_of(dropped, self._table))


class Delete(StagedChange):
    """Removes the rows that meet a condition.

    Where a tombstone removes its key, the rows are deleted by tombstones in the log, as Java deletes them by `-D` rows.
    Followers and streaming readers then see each one go. If the table has no such tombstones, or if they would not fit
    in one request, the rows are taken out of their files instead. So are expired rows, whose `kind` is COMPACT.
    """

    def __init__(
        self,
        area: StagingArea,
        condition: Condition,
        progress: Progress,
        kind: Literal["OVERWRITE", "COMPACT"] = "OVERWRITE",
    ) -> None:
        self._area = area
        self._kind = kind
        self._removal = Removal(area, condition, progress)
        self._may_use_log = kind == "OVERWRITE" and not condition.takes_whole_partitions
        self._keys: dict[str, tuple[BitMap, pa.RecordBatch]] = {}
        """For each file, some of its rows that include the matches, with the columns that a tombstone needs."""
        self._reservation = area.versions.files.budget.buffers.take(0)

    async def plan(self, version: Version, schema: TableSchema) -> Plan:
        count = await self._removal.find(version, schema)
        options = schema.options
        takes_tombstones = schema.key_names and options.merge_engine == "deduplicate" and not options.ignore_delete
        if count and takes_tombstones and self._may_use_log:
            if tombstones := await self._tombstones(schema, count):
                return tombstones
            self._may_use_log = False
            self.close()
        return Swap(await self._removal.remaining(schema), count, self._kind)

    def close(self) -> None:
        self._keys = {}
        self._reservation.release()

    async def _tombstones(self, schema: TableSchema, count: int) -> Changes | None:
        """A tombstone for each matching row, or `None` if they are more than one request may hold."""
        table = self._area.files(schema)
        engine = merge_engine(schema)
        needed = {*schema.primary_keys, *engine.columns}
        fields = [field for field in schema.fields if field.name in needed]
        wanted = pa.schema([field.arrow for field in (*SYSTEM_FIELDS, *fields)])
        parts = [part for part in self._removal.buckets.values() if part.matches.count]
        matches = {name: positions for part in parts for name, positions in part.matches.positions.items()}
        self._keys = {
            name: (held, rows)
            for name, (held, rows) in self._keys.items()
            if name in matches and matches[name] <= held and rows.schema == wanted
        }
        size = _NULL_BYTES_MAX * len(schema.fields) * count + sum(size_of(rows) for _, rows in self._keys.values())

        async def read_keys(part: BucketRemoval) -> None:
            nonlocal size
            for file in part.files.files:
                if file.name in matches and file.name not in self._keys and size <= table.budget.request_bytes_max:
                    reader = FileReader(table, schema, part.id, file)
                    rows = concat(await reader.take(to_positions(matches[file.name]), (*SYSTEM_FIELDS, *fields)))
                    self._keys[file.name] = matches[file.name], rows
                    size += size_of(rows)
                    self._reservation.resize(size)

        await map_concurrently(read_keys, parts)
        if size > table.budget.request_bytes_max:
            return None
        names = [field.name for field in fields]
        return await table.runtime.compute(partial(self._as_tombstones, parts, engine, names), size)

    def _as_tombstones(self, parts: list[BucketRemoval], engine: MergeEngine, columns: list[str]) -> Changes:
        tombstones = []
        for part in parts:
            rows = concat([self._matching_rows(name, positions) for name, positions in part.matches.positions.items()])
            if rows.num_rows > part.matches.count:  # Under `sequence.field` the tombstone must tie with the winner.
                rows = live(engine.merge(rows))
            tombstones.append(admit(rows.select(columns), engine, kinds=np.full(rows.num_rows, RowKind.DELETE)))
        return Changes.joined(tombstones)

    def _matching_rows(self, name: str, positions: BitMap) -> pa.RecordBatch:
        held, rows = self._keys[name]
        return rows if held == positions else rows.take(to_positions(held).searchsorted(to_positions(positions)))


class RowExpiry(Delete):
    """A delete by compaction, as in Java. It removes nothing if the options have changed by the time of its swap."""

    def __init__(self, area: StagingArea, condition: Condition, progress: Progress, schema: TableSchema) -> None:
        super().__init__(area, condition, progress, "COMPACT")
        self._retention = row_retention(schema)

    async def plan(self, version: Version, schema: TableSchema) -> Plan:
        if row_retention(schema) != self._retention:
            return Swap({}, 0, "COMPACT")
        return await super().plan(version, schema)
