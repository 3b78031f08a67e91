"""One table's uncommitted rows and durable progress, shared by its writer and its scans."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from os import PathLike

from rtd.budget import Reservation
from rtd.errors import ConflictError, UnavailableError
from rtd.format.buckets import BucketId
from rtd.format.manifests import ManifestEntry
from rtd.format.snapshot import DurableOffsets, PartitionBucket, name_bucket
from rtd.lake.breaks import has_other_key
from rtd.lake.version_set import VersionSet
from rtd.realtime.intake import Intake, OffsetRows, SortedRows
from rtd.realtime.layout import RealtimeSchemaLayout
from rtd.realtime.store import ArrowRealtimeStore, RealtimeStore, StoreFactory, StoreStatistics
from rtd.realtime.tickets import Tickets
from rtd.rows.merging import merge_engine
from rtd.rows.routing import count_by_bucket

OFFSET_MAX = 2**63 - 1
_BUCKET_OVERHEAD = 1536


@dataclass(frozen=True)
class RealtimeCommitProgress:
    """One bucket's rows with offsets from `start` up to `end`, written as files but not yet committed."""

    bucket: PartitionBucket
    start: int
    end: int
    previous_end: int
    """Where the range before this one ended. Offsets may have gaps, so only this shows that none was skipped."""
    files: tuple[ManifestEntry, ...] = field(repr=False)
    changelog: tuple[ManifestEntry, ...] = field(repr=False)


@dataclass(eq=False, slots=True)
class BucketState:
    """One bucket's store, and how far its rows have got. Only the context and its writer change it.

    In order of offset, a bucket has committed rows, then prepared ones that are flushed but not committed, then sealed
    ones, and then building ones. The fields that end in `_end` are the offsets at which each kind ends.
    """

    id: BucketId
    name: PartitionBucket
    store: RealtimeStore
    reservation: Reservation
    prepared_end: int
    sealed_end: int
    readable_end: int
    end: int
    """Where all rows end. This is ahead of `readable_end` only while the store is taking a write."""
    next_sequence: int = 0
    """The next sequence number in an append table, whose rows are numbered only as they are flushed."""
    building_bytes: int = 0
    held_for_readers: int = 0
    """These two are the store's sizes as `account` last saw them."""
    prepared: list[RealtimeCommitProgress] = field(default_factory=list)


class RealtimeContext:
    """Holds a table's uncommitted rows, starting from the offsets that it had when it was opened or last refreshed.

    Only the context's one writer adds or removes rows, always on the event loop. Readers pin them through views. Once
    the context has ended, by a failure or by `close`, it holds only what those views have pinned.

    `store_factory` makes the store of each bucket. By default that is an `ArrowRealtimeStore` that follows the table's
    `realtime.*` options, and spills to `spill_dir` or else the system's temporary folder.
    """

    def __init__(
        self,
        table: VersionSet,
        store_factory: StoreFactory | None = None,
        *,
        spill_dir: str | PathLike[str] | None = None,
    ) -> None:
        options = table.schema.options
        self.schema = table.schema
        self.layout = RealtimeSchemaLayout(table.schema)
        self.durable_offsets: DurableOffsets = table.version.offsets
        # The rest is for the writer and the views.
        self.versions = table
        self.files = table.files
        self.engine = merge_engine(table.schema)
        self.intake = Intake(table.files.budget, table.schema.primary_keys)
        self.buckets: dict[BucketId, BucketState] = {}
        self.tickets = Tickets(table.files.runtime, options.view_ttl_s)
        self.lazy_views: dict[Callable[[], None], None] = {}
        """A view pins a store only when it first reads it. For each such view, this has the call that pins all."""
        self.has_writer = False
        self.end = self.durable_offsets.end
        """An offset above those of all rows that have been written."""
        self._stores_building_bytes = 0
        self._stores_bytes = 0
        self._next_sequence = 0
        self._failure: BaseException | None = None
        self._new_store = store_factory or partial(
            ArrowRealtimeStore,
            spill_dir=(spill_dir or tempfile.gettempdir()) if options.spill else None,
            keeps_bounds=options.store_stats,
            runtime=table.files.runtime,
        )

    def statistics(self) -> StoreStatistics:
        """The sum over all stores. Rows that have not reached theirs count as building."""
        blocks = self.intake.blocks
        size = sum(block.size for block in blocks)
        unrouted = StoreStatistics(sum(len(block.rows.offsets) for block in blocks), size, memory_bytes=size)
        return sum((state.store.statistics() for state in self.buckets.values()), unrouted)

    async def statistics_by_bucket(self) -> dict[BucketId, StoreStatistics]:
        """As `statistics`. The size of rows that have not reached their store is shared out by their number."""
        figures = {bucket: state.store.statistics() for bucket, state in self.buckets.items()}
        batches = [block.rows.batch for block in self.intake.blocks]
        if batches:
            size = self.intake.size
            counts = await self.files.runtime.compute(partial(count_by_bucket, batches, self.schema), size)
            row_bytes = size // sum(counts.values())
            for bucket, rows in counts.items():
                unrouted = StoreStatistics(rows, rows * row_bytes, memory_bytes=rows * row_bytes)
                figures[bucket] = figures[bucket] + unrouted if bucket in figures else unrouted
        return figures

    @property
    def building_bytes(self) -> int:
        """The memory of the rows that are not sealed. Unlike `statistics`, this asks no store."""
        return self._stores_building_bytes + self.intake.size

    @property
    def memory_bytes(self) -> int:
        """The memory of all its rows, sealed ones too. This asks no store either."""
        return self._stores_bytes + self.intake.size

    @property
    def bucket_count(self) -> int:
        """How many buckets have a store."""
        return len(self.buckets)

    @property
    def has_open_views(self) -> bool:
        return bool(self.tickets.open)

    def drop_lapsed_views(self) -> None:
        """Free the rows and snapshots of the views that have gone unused for `realtime.read-view-ttl`."""
        self.tickets.sweep()

    def close(self) -> None:
        """Give up all uncommitted rows. Open scans keep theirs."""
        self.invalidate(UnavailableError("it was closed"))

    @property
    def has_ended(self) -> bool:
        return self._failure is not None

    def check(self) -> None:
        """Raise `UnavailableError` if the context has ended."""
        if self._failure is not None:
            raise UnavailableError(
                f"the real-time context of {self.files.name} has ended, because of {self._failure!r}; "
                "make a new context and writer, and replay from the durable offsets"
            ) from self._failure

    def check_key(self) -> None:
        """Raise `ConflictError` if a reload has changed the table's key, so that the rows here no longer fit it."""
        latest = self.versions.schema
        if latest is not self.schema and has_other_key(self.schema, latest):
            raise ConflictError(f"the primary key of {self.files.name} has changed; make a new context and writer")

    @contextmanager
    def poison_on_error(self) -> Iterator[None]:
        """Half-changed state is never used again: a failure or a cancellation in the block ends the context."""
        self.check()
        try:
            yield
        except BaseException as error:
            self.invalidate(error)
            raise

    def invalidate(self, cause: BaseException) -> None:
        """End the context, and free all rows that no view holds."""
        if self._failure is None:
            self._failure = cause
        self.pin_lazy_views()
        self.intake.clear()
        for state in self.states():
            self.account(state)

    async def sort(self, parts: Sequence[OffsetRows], size: int) -> SortedRows:
        """Sort rows by bucket, and give them sequence numbers above those of all rows that have been sorted before."""
        first = max(self._next_sequence, self.versions.version.next_sequence)
        self._next_sequence = first + sum(len(part.offsets) for part in parts)
        return await self.files.runtime.compute(
            lambda: SortedRows.of(OffsetRows.joined(parts), self.schema, self.layout, first), size
        )

    def state_of(self, bucket: BucketId) -> BucketState:
        """The state of a bucket, which is given a store if it has none."""
        state = self.buckets.get(bucket)
        if state is None:
            name = name_bucket(self.schema, bucket)
            start = self.durable_offsets.of(name)
            reservation = self.files.budget.buffers.take(0)
            state = BucketState(bucket, name, self._new_store(self.layout), reservation, start, start, start, start)
            self.buckets[bucket] = state
        return state

    def states(self) -> list[BucketState]:
        """A copy of the states, since buckets come and go while a caller waits or accounts for one."""
        return list(self.buckets.values())

    def adopt(self, offsets: DurableOffsets) -> None:
        """Take up the offsets of a snapshot. `release_committed` then frees the rows that they cover."""
        self.pin_lazy_views()
        self.durable_offsets = offsets
        self.end = max(self.end, offsets.end)

    def release_committed(self, state: BucketState) -> None:
        end = self.durable_offsets.of(state.name)
        state.prepared = [progress for progress in state.prepared if progress.end > end]
        state.prepared_end = max(state.prepared_end, end)
        state.sealed_end = max(state.sealed_end, end)
        state.readable_end = max(state.readable_end, end)
        state.end = max(state.end, end)
        state.store.release(end)
        self.account(state)

    def pin_lazy_views(self) -> None:
        """Have every open view pin all stores now, before those change in a way that the view would notice."""
        for pin_stores in list(self.lazy_views):
            pin_stores()

    def account(self, state: BucketState) -> None:
        """Let the budget follow a store, and forget a bucket that has nothing left, so that idle ones cost nothing."""
        if self.has_ended:
            state.store.release(OFFSET_MAX)
        figures = state.store.statistics()
        held = max(0, figures.memory_bytes - figures.building_bytes - figures.sealed_bytes)
        self.files.budget.held_for_readers += held - state.held_for_readers
        state.held_for_readers = held
        self._stores_building_bytes += figures.building_bytes - state.building_bytes
        state.building_bytes = figures.building_bytes
        is_idle = not figures.memory_bytes and (self.has_ended or state.end <= self.durable_offsets.of(state.name))
        size = 0 if is_idle else figures.memory_bytes + _BUCKET_OVERHEAD
        self._stores_bytes += size - state.reservation.size
        state.reservation.resize(size)
        if is_idle and self.buckets.get(state.id) is state:
            del self.buckets[state.id]
