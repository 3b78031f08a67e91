"""One table's uncommitted rows and durable progress, shared by its writer and its scans."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from os import PathLike

from rtd.budget import Reservation
from rtd.errors import UnavailableError
from rtd.format.buckets import BucketId
from rtd.format.offsets import DurableOffsets, PartitionBucket, name_bucket
from rtd.lake.versions import VersionSet
from rtd.realtime.arrow_store import ArrowRealtimeStore
from rtd.realtime.layout import RealtimeSchemaLayout
from rtd.realtime.progress import RealtimeCommitProgress
from rtd.realtime.store import ReadView, RealtimeStore, StoreFactory, StoreStatistics
from rtd.realtime.tickets import Ticket, Tickets
from rtd.rows.merging import merge_engine

Views = dict[BucketId, tuple[PartitionBucket, ReadView]]

OFFSET_MAX = 2**63 - 1
_BUCKET_OVERHEAD = 4096


@dataclass(eq=False)
class BucketState:
    """Along a bucket's offsets lie its committed rows, then its prepared, sealed and building ones."""

    id: BucketId
    name: PartitionBucket
    store: RealtimeStore
    reservation: Reservation
    prepared_end: int
    sealed_end: int
    readable_end: int
    end: int
    """Ahead of `readable_end` only while the store is taking a write."""
    next_sequence: int = 0
    held_for_readers: int = 0
    prepared: list[RealtimeCommitProgress] = field(default_factory=list)


class RealtimeContext:
    """Starts from the offsets that the table had when it was opened or last refreshed.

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
        self.layout = RealtimeSchemaLayout(table.schema)
        self.durable_offsets: DurableOffsets = table.version.offsets
        # The rest is for the writer and the scans.
        self.versions = table
        self.table = table.files
        self.engine = merge_engine(table.schema)
        self.buckets: dict[BucketId, BucketState] = {}
        self.tickets = Tickets(table.files.runtime, options.view_ttl_s)
        self.has_writer = False
        self._failure: BaseException | None = None
        self._new_store = store_factory or partial(
            ArrowRealtimeStore,
            spill_dir=(spill_dir or tempfile.gettempdir()) if options.spill else None,
            keeps_bounds=options.store_stats,
            runtime=table.files.runtime,
        )

    def statistics(self) -> StoreStatistics:
        """The sum over all stores."""
        return sum((state.store.statistics() for state in self.buckets.values()), StoreStatistics())

    def close(self) -> None:
        """Give up all uncommitted rows. Open scans keep theirs."""
        self.invalidate(UnavailableError("it was closed"))

    def check(self) -> None:
        if self._failure is not None:
            raise UnavailableError(
                f"the real-time context of {self.table.name} has ended, because of {self._failure!r}; "
                "make a new context and writer, and replay from the durable offsets"
            ) from self._failure

    @contextmanager
    def all_or_ended(self) -> Iterator[None]:
        """Half-changed state is never used again: a failure or a cancellation in the block ends the context."""
        self.check()
        try:
            yield
        except BaseException as error:
            self.invalidate(error)
            raise

    def invalidate(self, cause: BaseException) -> None:
        if self._failure is None:
            self._failure = cause
        for state in list(self.buckets.values()):
            state.store.release(OFFSET_MAX)
            self.account(state)

    def state_of(self, bucket: BucketId) -> BucketState:
        state = self.buckets.get(bucket)
        if state is None:
            name = name_bucket(self.engine.schema, bucket)
            start, reservation = self.durable_offsets.of(name), self.table.budget.buffers.take(0)
            state = BucketState(bucket, name, self._new_store(self.layout), reservation, start, start, start, start)
            self.buckets[bucket] = state
        return state

    def states(self, buckets: Iterable[BucketId] | None = None) -> list[BucketState]:
        return [
            self.buckets[bucket] for bucket in (self.buckets if buckets is None else buckets) if bucket in self.buckets
        ]

    def hold_views(self, ticket: Ticket, buckets: Iterable[BucketId] | None) -> Views:
        views = {}
        for state in self.states(buckets):
            view = state.store.view()
            views[state.id] = state.name, view
            ticket.held.callback(self.account, state)
            ticket.held.callback(view.close)
        return views

    def adopt(self, offsets: DurableOffsets) -> None:
        self.durable_offsets = offsets
        self.tickets.sweep()
        for state in self.states():
            end = offsets.of(state.name)
            state.prepared = [progress for progress in state.prepared if progress.end > end]
            state.prepared_end, state.sealed_end, state.readable_end, state.end = (
                max(mark, end) for mark in (state.prepared_end, state.sealed_end, state.readable_end, state.end)
            )
            state.store.release(end)
            self.account(state)

    def account(self, state: BucketState) -> None:
        """Let the budget follow a store, and forget a bucket that has nothing left, so that idle ones cost nothing."""
        figures = state.store.statistics()
        size, held = figures.memory_bytes, max(0, figures.memory_bytes - figures.building_bytes - figures.sealed_bytes)
        self.table.budget.held_for_readers += held - state.held_for_readers
        state.held_for_readers = held
        idle = not size and (self._failure is not None or state.end <= self.durable_offsets.of(state.name))
        state.reservation.resize(0 if idle else size + _BUCKET_OVERHEAD)
        if idle and self.buckets.get(state.id) is state:
            del self.buckets[state.id]
