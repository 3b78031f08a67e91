"""The writer, which takes rows through these steps:

1. `check` casts them, and `apply` adds them to the intake, where readers see them.
2. They are *routed*: sorted by bucket, many writes at a time, and appended to the buckets' stores.
3. `prepare_commit_with_progress` seals the stores, and flushes the sealed rows as level-0 files.
4. `commit_with_progress` publishes those files and their offsets in one snapshot.
5. `refresh_committed_snapshot` frees the rows in memory that the snapshot covers.

The daemon calls just these. `write` is for a program that chooses an offset for each row, and does the first two steps.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from types import TracebackType
from typing import Self

import anyio
import numpy as np
import pyarrow as pa
from anyio.abc import TaskGroup
from numpy.typing import ArrayLike

from rtd.errors import ConflictError, InvalidInputError, UnsupportedError
from rtd.format.kinds import REALTIME_OFFSET, RowKind
from rtd.format.snapshot import name_bucket
from rtd.format.words import contiguous, integers
from rtd.lake import compaction
from rtd.lake.version_set import DEFAULT_POLICY, CommitPolicy, StaleError
from rtd.realtime.admission import admit
from rtd.realtime.bucket_tasks import BucketTasks
from rtd.realtime.context import OFFSET_MAX, BucketState, RealtimeCommitProgress, RealtimeContext
from rtd.realtime.flush import Flush, edit_for
from rtd.realtime.intake import OffsetRows, SortedRows
from rtd.rows.batches import Changes, copied
from rtd.tasks import map_concurrently
from rtd.units import KIB, MIB

_COMMIT_ATTEMPTS = 10
# Rows are routed once each bucket would get this much, and the whole is worth a hand-off to a thread.
_ROUTED_BYTES_PER_BUCKET = 64 * KIB
_ROUTED_BYTES_MIN = MIB
_RELEASES_PER_TURN = 512
_FLUSHES_AT_ONCE = 32  # Enough to hide the latency of an object store.


class RealtimeWriter:
    """A context has one writer at a time. Writes may go on while it seals, prepares and commits.

    Its calls are made on one event loop. `_routing` orders the rows' way to the stores, and `_preparing` lets one seal
    or prepare run at a time. A failure or cancellation inside `write`, `seal` or `prepare_commit_with_progress` ends
    the writer and its context.

    With `tasks`, the rows of `apply` are routed to their buckets in the background, by tasks of that group. Without,
    they are routed by the next seal. `policy` is for a program that owns the table, as the daemon does.
    """

    def __init__(
        self, context: RealtimeContext, *, tasks: TaskGroup | None = None, policy: CommitPolicy = DEFAULT_POLICY
    ) -> None:
        context.check()
        if obstacle := context.versions.write_obstacle():
            raise UnsupportedError(f"table {context.files.name} is read-only for rtd: {obstacle}")
        if context.has_writer:
            raise ConflictError("the context has a writer already; close that one first")
        context.has_writer = True
        self._context = context
        self._versions = context.versions
        self._tasks = tasks
        self._policy = policy
        self._buckets = BucketTasks(context, tasks)
        self._routing = anyio.Lock(fast_acquire=True)
        self._preparing = anyio.Lock(fast_acquire=True)
        self._is_routing_in_background = False
        self._routed_bytes = _ROUTED_BYTES_MIN
        """How large the intake must be before it is worth routing. It follows the number of buckets last written."""
        self._prepared_up_to = 0
        """The highest table-wide offset that a prepare was asked for."""
        self._closed = False

    def check(self, batch: pa.RecordBatch | pa.Table, *, delete: bool = False) -> Changes:
        """Check and cast rows for `apply`. They have the table's columns, and perhaps `_kind`.

        It changes nothing, so any thread may call it, and a refusal leaves the writer as it was.
        """
        return admit(batch, self._context.engine, delete=delete)

    def apply(self, changes: Changes, offset: int) -> None:
        """Make checked rows readable at once, with table-wide offsets from `offset` on. It does not copy them."""
        self._check_open()
        context = self._context
        end = offset + changes.rows.num_rows
        if not context.end <= offset <= end < OFFSET_MAX:
            raise InvalidInputError(f"offsets {offset} to {end} are not from {context.end} and below {OFFSET_MAX}")
        if end == offset:
            return
        context.intake.add(OffsetRows(changes.rows, changes.kinds, np.arange(offset, end)), offset, end)
        context.end = end
        if self._tasks and not self._is_routing_in_background and self._is_due_for_routing:
            self._is_routing_in_background = True
            self._tasks.start_soon(self._route_in_background)

    async def write(
        self, batch: pa.RecordBatch | pa.Table, kinds: ArrayLike | None = None, *, replay: bool = False
    ) -> None:
        """Make rows readable. `batch` has the layout's input schema, and `kinds` a `RowKind` for each row.

        Offsets must rise strictly within each bucket. With `replay`, rows that are committed already are left out.
        """
        self._check_open()
        context = self._context
        size = batch.get_total_buffer_size()
        with context.poison_on_error():
            async with self._routing:
                await self._route(OFFSET_MAX)
                rows = await context.files.runtime.compute(partial(self._checked, batch, kinds), size)
                by_bucket = await context.sort([rows], size)
                by_bucket = await context.files.runtime.compute(partial(self._new_rows, by_bucket, replay), size)
                if context.intake.blocks:
                    raise ConflictError("rows were applied while a write was under way")
                # Views cannot tell these rows from older ones by a table-wide offset, so they must pin the stores now.
                context.pin_lazy_views()
                context.end = max(context.end, int(rows.offsets.max(initial=-1)) + 1)
                await self._buckets.append(by_bucket)

    def _checked(self, batch: pa.RecordBatch | pa.Table, kinds: ArrayLike | None) -> OffsetRows:
        column = contiguous(batch.column(REALTIME_OFFSET)) if REALTIME_OFFSET in batch.schema.names else None
        if column is None or column.type != pa.int64() or column.null_count:
            raise InvalidInputError(f"the rows need an int64 column {REALTIME_OFFSET} without nulls")
        offsets = integers(column)
        numbers = None if kinds is None else np.asarray(kinds)
        if ((offsets < 0) | (offsets == OFFSET_MAX)).any():
            raise InvalidInputError(f"an offset must be at least 0 and below {OFFSET_MAX}")
        if numbers is not None and (numbers.shape != offsets.shape or not np.isin(numbers, list(RowKind)).all()):
            raise InvalidInputError("kinds must give one RowKind for each row")
        changes = admit(batch.drop_columns(REALTIME_OFFSET), self._context.engine, kinds=numbers)
        return OffsetRows(copied(changes.rows), changes.kinds, offsets.copy())

    def _new_rows(self, rows: SortedRows, replay: bool) -> SortedRows:
        """Check each bucket's offsets, and in a replay leave out its committed rows."""
        routes = {}
        for bucket, place in rows.routes.items():
            name = name_bucket(self._context.schema, bucket)
            offsets = rows.rows.offsets[place]
            if (offsets[1:] <= offsets[:-1]).any():
                raise InvalidInputError(f"the offsets of {name} do not rise strictly")
            durable = self._context.durable_offsets.of(name)
            done = int(offsets.searchsorted(durable)) if replay else 0
            if done == len(offsets):
                continue
            state = self._context.buckets.get(bucket)
            if offsets[done] < (end := state.end if state else durable):
                raise InvalidInputError(f"offset {offsets[done]} of {name} is not above the last one, {end - 1}")
            routes[bucket] = slice(place.start + done, place.stop)
        return SortedRows(rows.rows, rows.stored, routes)

    @property
    def _is_due_for_routing(self) -> bool:
        """The rows of small writes stay longer, since lookups find them more quickly in the intake than in a store."""
        intake = self._context.intake
        return intake.size >= self._routed_bytes and (intake.has_bulk_rows or intake.size >= self._intake_bytes_max)

    @property
    def _intake_bytes_max(self) -> int:
        return self._context.files.budget.buffers.limit // 16

    async def _route_in_background(self) -> None:
        context = self._context
        try:
            while self._is_due_for_routing:
                async with self._routing:
                    with context.poison_on_error():
                        await self._route_some(OFFSET_MAX)
        finally:
            self._is_routing_in_background = False

    async def _route(self, up_to: int) -> None:
        """Move the rows below `up_to` that the intake has now to their stores. The caller holds `_routing`."""
        intake = self._context.intake
        up_to = min(up_to, self._context.end)
        while intake.blocks and intake.blocks[0].start < up_to:
            await self._route_some(up_to)

    async def _route_some(self, up_to: int) -> None:
        """Route the first blocks of the intake. They stay there, and readable, until every store has its part."""
        context = self._context
        intake = context.intake
        size = 0
        for block in intake.blocks:
            if block.start >= up_to or size >= self._intake_bytes_max:
                break
            size += block.size
            intake.leaving += 1
        blocks = intake.blocks[: intake.leaving]
        if not blocks:
            return
        by_bucket = await context.sort([block.rows for block in blocks], size)
        await self._buckets.append(by_bucket)
        intake.remove_leaving()
        wanted = min(_ROUTED_BYTES_PER_BUCKET * len(by_bucket.routes), self._intake_bytes_max)
        self._routed_bytes = max(wanted, _ROUTED_BYTES_MIN)

    async def seal(self, up_to: int | None = None) -> None:
        """Freeze the building rows, or those below `up_to`. Writes no table file and no snapshot."""
        self._check_open()
        with self._context.poison_on_error():
            async with self._preparing:
                await self._seal(OFFSET_MAX if up_to is None else up_to)

    async def prepare_commit_with_progress(self, up_to: int | None = None) -> list[RealtimeCommitProgress]:
        """Seal, and write all sealed rows, or those below `up_to`, as durable files. They stay readable in memory."""
        self._check_open()
        end = OFFSET_MAX if up_to is None else up_to
        with self._context.poison_on_error():
            async with self._preparing:
                await self._seal(end)
                due = [state for state in self._context.states() if state.prepared_end < min(state.sealed_end, end)]
                flushed = await map_concurrently(partial(self._flush, end), due, _FLUSHES_AT_ONCE)
        self._prepared_up_to = max(self._prepared_up_to, up_to or 0)
        return [progress for progress in flushed if progress]

    async def _seal(self, up_to: int) -> None:
        """The caller holds `_preparing`."""
        context = self._context
        if context.intake.blocks:
            async with self._routing:
                await self._route(up_to)
        due = [state.id for state in context.states() if state.sealed_end < state.readable_end]
        await self._buckets.seal(due, up_to)

    async def _flush(self, up_to: int, state: BucketState) -> RealtimeCommitProgress | None:
        context = self._context
        context.check()
        return await Flush(context, state, context.files.retrying(self._policy.retry)).run(min(state.sealed_end, up_to))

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
        self._check_open()
        self._check_floor(progress, up_to or 0)
        versions = self._versions
        for attempts_left in reversed(range(_COMMIT_ATTEMPTS)):
            self._context.check_key()
            try:
                if edit := edit_for(versions.version, progress, up_to or 0, self._context.layout.is_keyed):
                    edit.properties = properties or {}
                    await versions.commit(versions.version, edit, self._policy)
                if lift:
                    (await compaction.lift(versions, self._policy)).raise_damage()
                break
            except StaleError:
                if not self._policy.rebases or not attempts_left:
                    raise
                await versions.refresh()
        return versions.version.id or None

    def _check_floor(self, progress: Sequence[RealtimeCommitProgress], up_to: int) -> None:
        """A commit with `up_to` says that all rows below it are committed, so none of them may be left out."""
        committed = self._versions.version.offsets
        given = {(part.bucket, part.end) for part in progress}
        left_out = any(
            part.start < up_to and (part.bucket, part.end) not in given
            for state in self._context.states()
            for part in state.prepared
            if part.end > committed.of(part.bucket)
        )
        if left_out or up_to > max(self._prepared_up_to, committed.floor):
            raise ConflictError(f"some rows below offset {up_to} are not prepared, or not among those being committed")

    async def refresh_committed_snapshot(self, snapshot_id: int | None = None) -> None:
        """Adopt the progress of a snapshot, by default the latest, and free the rows that it covers."""
        self._check_open()
        versions = self._versions
        context = self._context
        if self._policy.rebases:
            await versions.refresh()
        with versions.pinned(snapshot_id or 0):
            version = versions.version if snapshot_id is None else await versions.version_at(snapshot_id)
        if not version.offsets.covers(context.durable_offsets):
            raise ConflictError(f"snapshot {version.id} is behind the progress that this context has adopted")
        context.tickets.sweep()
        context.adopt(version.offsets)
        for count, state in enumerate(context.states(), 1):
            context.release_committed(state)
            if count % _RELEASES_PER_TURN == 0:
                await anyio.lowlevel.checkpoint()

    async def close(self) -> None:
        """Leave the context to another writer. With rows that are not prepared, this raises and ends the context."""
        if self._closed:
            return
        self._closed = True
        context = self._context
        with context.poison_on_error():
            async with self._preparing, self._routing:  # Calls that are under way finish first.
                states = context.states()
            if context.intake.blocks:
                raise ConflictError("the writer was closed with building rows that are not prepared")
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

    def _check_open(self) -> None:
        self._context.check()
        if self._closed:
            raise ConflictError("the writer is closed")
