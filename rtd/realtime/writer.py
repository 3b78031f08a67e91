"""The writer: rows go in, become readable, are sealed, written as files, and committed with their offsets."""

from collections.abc import Mapping, Sequence
from functools import partial
from types import TracebackType
from typing import NamedTuple, Self

import anyio
import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from rtd.errors import ConflictError, InvalidInputError, UnsupportedError
from rtd.format.buckets import BucketId
from rtd.format.kinds import REALTIME_OFFSET, RowKind
from rtd.format.offsets import name_bucket
from rtd.format.words import as_arrow, contiguous, integers
from rtd.lake import compaction
from rtd.lake.versions import DEFAULT_POLICY, CommitPolicy, StaleError
from rtd.realtime.admission import admit
from rtd.realtime.context import OFFSET_MAX, RealtimeContext
from rtd.realtime.flush import Flush
from rtd.realtime.progress import RealtimeCommitProgress, edit_for
from rtd.rows.batches import copied
from rtd.rows.casting import Changes
from rtd.rows.routing import route
from rtd.tasks import map_concurrently

_COMMIT_ATTEMPTS = 10


class Routed(NamedTuple):
    """Checked rows of one bucket, in the input schema."""

    bucket: BucketId
    rows: pa.RecordBatch
    kinds: NDArray[np.int8] | None
    start: int
    end: int


class RealtimeWriter:
    """A context has one writer at a time. Writes may go on while it seals, prepares and commits.

    A failure or cancellation inside `write`, `seal` or `prepare_commit_with_progress` ends the writer and its context.
    """

    def __init__(self, context: RealtimeContext, policy: CommitPolicy = DEFAULT_POLICY) -> None:
        context.check()
        if obstacle := context.versions.write_obstacle():
            raise UnsupportedError(f"table {context.table.name} is read-only for rtd: {obstacle}")
        if context.has_writer:
            raise ConflictError("the context has a writer already; close that one first")
        context.has_writer = True
        self._context, self._table, self._schema = context, context.versions, context.engine.schema
        self.policy = policy
        self._writing, self._preparing = anyio.Lock(fast_acquire=True), anyio.Lock(fast_acquire=True)
        self._prepared_up_to = 0
        self._closed = False

    async def write(
        self, batch: pa.RecordBatch | pa.Table, kinds: ArrayLike | None = None, *, replay: bool = False
    ) -> None:
        """Make rows readable. `batch` has the layout's input schema, and `kinds` a `RowKind` for each row.

        Offsets must rise strictly within each bucket. With `replay`, rows that are committed already are left out.
        """
        self._check()
        with self._context.all_or_ended():
            async with self._writing:
                checking = partial(self._checked, batch, kinds, replay)
                for part in await self._table.files.runtime.compute(checking, batch.get_total_buffer_size()):
                    await self.write_routed(part)

    def _checked(self, batch: pa.RecordBatch | pa.Table, kinds: ArrayLike | None, replay: bool) -> list[Routed]:
        column = contiguous(batch.column(REALTIME_OFFSET)) if REALTIME_OFFSET in batch.schema.names else None
        if column is None or column.type != pa.int64() or column.null_count:
            raise InvalidInputError(f"the rows need an int64 column {REALTIME_OFFSET} without nulls")
        offsets, numbers = integers(column), None if kinds is None else np.asarray(kinds)
        if ((offsets < 0) | (offsets == OFFSET_MAX)).any():
            raise InvalidInputError(f"an offset must be at least 0 and below {OFFSET_MAX}")
        if numbers is not None and (numbers.shape != offsets.shape or not np.isin(numbers, list(RowKind)).all()):
            raise InvalidInputError("kinds must give one RowKind for each row")
        changes = admit(batch.drop_columns(REALTIME_OFFSET), self._context.engine, kinds=numbers)
        parts = []
        for part in self.route(Changes(copied(changes.rows), changes.kinds), offsets.copy()):
            name, offsets = name_bucket(self._schema, part.bucket), integers(part.rows.column(REALTIME_OFFSET))
            if (offsets[1:] <= offsets[:-1]).any():
                raise InvalidInputError(f"the offsets of {name} do not rise strictly")
            done = int(offsets.searchsorted(self._context.durable_offsets.of(name))) if replay else 0
            if done < len(offsets):
                rest = None if part.kinds is None else part.kinds[done:]
                parts.append(Routed(part.bucket, part.rows.slice(done), rest, int(offsets[done]), part.end))
        return parts

    def route(self, changes: Changes, offsets: NDArray[np.int64]) -> list[Routed]:
        """The first half of `write`, for rows that `admit` has passed. Changes nothing, so any thread may call it."""
        order, buckets = route(changes.rows, self._schema)
        rows, kinds = changes.rows, changes.kinds
        if order is not None:
            rows, offsets, kinds = rows.take(as_arrow(order)), offsets[order], None if kinds is None else kinds[order]
        rows = self._context.layout.to_input(rows, offsets)
        return [
            Routed(
                bucket,
                rows if order is None else rows.slice(at.start, at.stop - at.start),
                None if kinds is None else kinds[at],
                int(offsets[at.start]),
                int(offsets[at.stop - 1]) + 1,
            )
            for bucket, at in buckets
        ]

    async def write_routed(self, part: Routed) -> None:
        """The second half of `write`. Different buckets may be written at the same time."""
        context = self._context
        with context.all_or_ended():
            state = context.state_of(part.bucket)
            if part.start < state.end:
                raise InvalidInputError(
                    f"offset {part.start} of {state.name} is not above the last one, {state.end - 1}"
                )
            state.end, first = part.end, 0
            if context.layout.is_keyed:
                first = max(state.next_sequence, self._table.version.bucket(part.bucket).next_sequence)
                state.next_sequence = first + part.rows.num_rows
            await state.store.write(context.layout.to_store_write(part.rows, part.kinds, first))
            state.readable_end = part.end
            context.account(state)

    async def seal(self, up_to: int | None = None) -> None:
        """Freeze the building rows, or those below `up_to`. Writes no table file and no snapshot."""
        self._check()
        with self._context.all_or_ended():
            async with self._preparing:
                await self._seal(up_to)

    async def _seal(self, up_to: int | None) -> None:
        cuts = [
            (state, min(state.readable_end, OFFSET_MAX if up_to is None else up_to)) for state in self._context.states()
        ]
        for state, end in cuts:
            if end > state.sealed_end:
                await state.store.seal(end)
                state.sealed_end = end
                self._context.account(state)

    async def prepare_commit_with_progress(self, up_to: int | None = None) -> list[RealtimeCommitProgress]:
        """Seal, and write all sealed rows, or those below `up_to`, as durable files. They stay readable in memory."""
        self._check()
        with self._context.all_or_ended():
            async with self._preparing:
                await self._seal(up_to)
                limit = OFFSET_MAX if up_to is None else up_to
                due = [state for state in self._context.states() if state.prepared_end < min(state.sealed_end, limit)]
                prepared = await map_concurrently(
                    lambda state: Flush(self._context, state, self._table.files.retrying(self.policy.retry)).run(
                        min(state.sealed_end, limit)
                    ),
                    due,
                )
                self._prepared_up_to = max(self._prepared_up_to, up_to or 0)
                return [progress for progress in prepared if progress]

    async def commit_with_progress(
        self,
        progress: Sequence[RealtimeCommitProgress],
        *,
        lift: bool = True,
        up_to: int | None = None,
        properties: Mapping[str, str] | None = None,
    ) -> int | None:
        """Publish files and offsets in one snapshot, and return the latest snapshot's id. Safe to repeat.

        Where other engines skip level 0, a second snapshot then lifts it, unless `lift` leaves that to someone else.
        If that meets a damaged file, the rows are committed and all other buckets lifted before the error is raised.
        With table-wide offsets, `up_to` repeats that of the prepare, and records it for every bucket, idle ones too.
        `properties` go into the snapshot; those that start with `rtd.` or `realtime.` are reserved.
        """
        self._check()
        self._check_floor(progress, up_to or 0)
        table = self._table
        for attempts_left in reversed(range(_COMMIT_ATTEMPTS)):
            try:
                if edit := edit_for(table.version, progress, up_to or 0, self._context.layout.is_keyed):
                    edit.properties = properties or {}
                    await table.commit(table.version, edit, self.policy)
                if lift:
                    (await compaction.lift(table, self.policy)).raise_damage()
                break
            except StaleError:
                if (
                    not self.policy.rebases or not attempts_left
                ):  # A daemon adopts the commits of others by rebuilding instead.
                    raise
                await table.refresh()
        return table.version.id or None

    def _check_floor(self, progress: Sequence[RealtimeCommitProgress], up_to: int) -> None:
        given = {(part.bucket, part.end) for part in progress}
        left_out = any(
            part.start < up_to and (part.bucket, part.end) not in given
            for state in self._context.states()
            for part in state.prepared
            if part.end > self._table.version.offsets.of(part.bucket)
        )
        if left_out or up_to > max(self._prepared_up_to, self._table.version.offsets.floor):
            raise ConflictError(f"some rows below offset {up_to} are not prepared, or not among those being committed")

    async def refresh_committed_snapshot(self, snapshot_id: int | None = None) -> None:
        """Adopt the progress of a snapshot, by default the latest, and free the rows that it covers."""
        self._check()
        table, context = self._table, self._context
        if self.policy.rebases:
            await table.refresh()
        with table.pinned(snapshot_id or 0):
            version = table.version if snapshot_id is None else await table.version_at(snapshot_id)
        if not version.offsets.covers(context.durable_offsets):
            raise ConflictError(f"snapshot {version.id} is behind the progress that this context has adopted")
        context.adopt(version.offsets)

    async def close(self) -> None:
        """Leave the context to another writer. With rows that are not prepared, this raises and ends the context."""
        if self._closed:
            return
        self._closed, context = True, self._context
        with context.all_or_ended():
            async with self._writing, self._preparing:  # Calls that are under way finish first.
                states = context.states()
            for state in states:
                if state.prepared_end < state.end:
                    stage = "building" if state.sealed_end < state.end else "sealed"
                    raise ConflictError(
                        f"the writer was closed with {stage} rows in {state.name} that are not prepared"
                    )
        context.has_writer = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if error is None:
            await self.close()
        else:
            self._context.invalidate(error)

    def _check(self) -> None:
        self._context.check()
        if self._closed:
            raise ConflictError("the writer is closed")
