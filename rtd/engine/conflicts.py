"""Finding out whether anything has got in the way of a revision since its view."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from rtd.engine.running import RunningTable
from rtd.errors import ConflictError, OverloadedError
from rtd.format.schema import TableSchema
from rtd.lake.version import Version
from rtd.rows.batches import concat, size_of
from rtd.rows.keys import KeyIndex, SortedKeys, index_keys
from rtd.runtime import Runtime
from rtd.staging.change import Plan, StagedChange
from rtd.wal import LogCursor

Touches = Callable[[pa.RecordBatch], Awaitable[bool]]
"""Tells whether any of these rows has a key that a revision changes."""


class OvertakenError(ConflictError):
    """What a revision was worked out from has changed. Nothing of the revision was kept."""


class Basis:
    """The moment that a revision was worked out from. One task at a time calls it, and a call may be cancelled."""

    def __init__(self, running: RunningTable, schema: TableSchema, offset: int, epoch: int) -> None:
        """`epoch` is the table's, from no later than the view."""
        self.schema = schema
        self.checked = offset
        """No write below this offset is in the revision's way."""
        self._running = running
        self._epoch = epoch
        self._cursor: LogCursor | None = None

    async def check(self, end: int, touches: Touches | None) -> None:
        """Raise `OvertakenError` unless all that has happened up to this offset are writes which it does not touch."""
        running = self._running
        if running.versions.schema is not self.schema:
            raise OvertakenError("it was altered")
        if running.epoch != self._epoch:
            raise OvertakenError("a job, a takeover or another engine changed it")
        while touches and self.checked < end:
            rows, offset = self._from_memory() or await self._from_log(end)
            if rows.num_rows and await touches(rows):
                raise OvertakenError("the same keys were written")
            self.checked = offset

    def _from_memory(self) -> tuple[pa.RecordBatch, int] | None:
        """The next writes and where they end, if they have not left the intake, as recent ones seldom have."""
        session = self._running.session
        blocks = session.context.intake.blocks if session and session.schema is self.schema else []
        if not blocks or not blocks[0].start <= self.checked < blocks[-1].end:
            return None
        block = next(block for block in blocks if block.end > self.checked)
        keys = block.rows.batch.select(self.schema.primary_keys)
        return keys.slice(int(block.rows.offsets.searchsorted(self.checked))), block.end

    async def _from_log(self, end: int) -> tuple[pa.RecordBatch, int]:
        running = self._running
        cursor = self._cursor
        self._cursor = None  # A read that is cancelled may leave the cursor beyond changes that it has not given.
        if cursor is None or cursor.offset != self.checked:
            cursor = running.shared.logs.follow(running.name, running.versions.files.identity, self.checked)
        try:
            while (changes := await cursor.read(end, self.schema)) is None:
                pass
        except (ConflictError, OverloadedError) as error:
            raise OvertakenError("it was changed in ways that its log does not show") from error
        self._cursor = cursor
        return changes.select(self.schema.primary_keys), cursor.offset


class KeySet:
    """The keys of some rows in memory. They never change."""

    def __init__(self, batches: Sequence[pa.RecordBatch], schema: TableSchema, runtime: Runtime) -> None:
        self._batches = batches
        self._names = schema.primary_keys
        self._runtime = runtime
        self._size = sum(map(size_of, batches))
        self._index: KeyIndex | None = None

    async def touches(self, rows: pa.RecordBatch) -> bool:
        self._index = self._index or await self._runtime.compute(self._make_index, self._size)
        return await self._runtime.compute(partial(self._has_any, self._index, rows), 16 * rows.num_rows)

    def _make_index(self) -> KeyIndex:
        return index_keys(SortedKeys.distinct(concat([rows.select(self._names) for rows in self._batches]).columns))

    def _has_any(self, index: KeyIndex, rows: pa.RecordBatch) -> bool:
        keys = SortedKeys.distinct(rows.select(self._names).columns)
        return bool(len(index.find(keys, slice(0, len(keys)))[0]))


@dataclass
class Guarded(StagedChange):
    """A change that is planned only for versions in which nothing has got in its way."""

    change: StagedChange
    basis: Basis
    touches: Touches | None

    async def plan(self, version: Version, schema: TableSchema) -> Plan:
        await self.basis.check(version.offsets.end, self.touches)
        return await self.change.plan(version, schema)
