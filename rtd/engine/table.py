"""A running table, as its callers see it. Any call may be cancelled: the table's own tasks do the changing."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import anyio
import pyarrow as pa

from rtd.engine import reporting
from rtd.engine.feed import ChangeFeed
from rtd.engine.ingest import PendingWrite, WriteResult
from rtd.engine.ledger import PRODUCERS_MAX
from rtd.engine.reading import Moment
from rtd.engine.session import Session
from rtd.engine.supervisor import POLL_INTERVAL_S, Supervisor
from rtd.engine.upkeep import Job
from rtd.errors import ConflictError, InvalidInputError, TooLargeError, UnavailableError, UnsupportedError
from rtd.format.alteration import altered
from rtd.format.buckets import BucketId
from rtd.format.manifests import ManifestEntry
from rtd.format.offsets import DurableOffsets
from rtd.format.schema import TableSchema
from rtd.lake import compaction
from rtd.lake.check import check_table
from rtd.lake.version import Edit
from rtd.lake.versions import StaleError
from rtd.realtime.admission import admit
from rtd.realtime.lookup import locate_keys, lookup
from rtd.realtime.scan import ScanPlan
from rtd.realtime.view import TableView
from rtd.rows.batches import copied, size_of
from rtd.rows.casting import Changes
from rtd.tasks import map_concurrently
from rtd.units import format_size

Decoding = Callable[[Callable[[pa.Table], Changes]], Awaitable[tuple[pa.Table, Changes]]]
"""Decodes a body, and runs the given check in the same thread, which saves a hand-off."""

PRODUCER_LENGTH_MAX = 200
_REQUEST_OVERHEAD = 512
_SYSTEM_BYTES_PER_ROW = 17
_COMMIT_WAIT_S = 600.0


class Table:
    def __init__(self, supervisor: Supervisor) -> None:
        self.name = supervisor.table.name
        self._supervisor, self._lake, self._ownership = supervisor, supervisor.table, supervisor.ownership
        self._compute = supervisor.shared.runtime.compute

    @property
    def schema(self) -> TableSchema:
        return self._lake.schema

    async def write(
        self,
        data: pa.Table | pa.RecordBatch | Decoding,
        *,
        delete: bool = False,
        producer: str | None = None,
        sequence: int | None = None,
        first_sequence: int | None = None,
        position: tuple[str, str] | None = None,
        borrowed: bool = False,
    ) -> WriteResult:
        """Returns once the rows are in the log on disk and readable. If cancelled, they land whole or not at all.

        `position` is a source's name and how far it has read. It is stored with the rows, which may then be none.
        With `first_sequence` the request stands for a range of sequences, and is a duplicate unless all are new.
        Data that is `borrowed` may change after the return, so it is copied.
        """
        identity, shared = _producer(producer, sequence, first_sequence), self._supervisor.shared
        while True:
            session = await self._supervisor.current(None if self._ownership.is_ours else 0)
            if not self._ownership.is_ours:
                self._ownership.check_writable()
                self._ownership.check_free()
            check = partial(admit, engine=session.context.engine, delete=delete)
            if callable(data):
                data, changes = await data(check)
            else:
                changes = await self._compute(partial(check, data), size_of(data))
            rows, size = changes.rows.num_rows, size_of(changes.rows)
            if borrowed:
                changes = Changes(await self._compute(partial(copied, changes.rows), size), changes.kinds)
            if size > shared.budget.request_bytes_max:
                limit = format_size(shared.budget.request_bytes_max)
                raise TooLargeError(f"the rows take {format_size(size)}, and the limit for one request is {limit}")
            if not rows and position is None:
                return WriteResult(0, session.watermark)
            await shared.space.wait_for_room(size)
            reservation = await shared.budget.buffers.reserve(size + _SYSTEM_BYTES_PER_ROW * rows + _REQUEST_OVERHEAD)
            pending = PendingWrite(changes, session.schema, reservation, identity, position)
            self._supervisor.submit(pending)
            if result := await pending.reply.wait():
                return result

    async def progress(self, producer: str) -> int | None:
        """The last sequence of this producer that is durable."""
        receipt = (await self._supervisor.current(0)).ledger.producers.get(producer)
        return receipt.sequence if receipt else None

    async def producer_horizon(self) -> int:
        """No producer that wrote at or after this offset has been forgotten to make room for others."""
        producers = (await self._supervisor.current(0)).ledger.producers
        return next(iter(producers.values())).end if len(producers) >= PRODUCERS_MAX else 0

    async def position(self, source: str) -> str | None:
        return (await self._supervisor.current(0)).ledger.positions.get(source)

    async def commit(self, offset: int | None = None) -> int | None:
        """Returns the snapshot's id once other engines can see every row below `offset`, by default all so far."""
        supervisor, losses = self._supervisor, self._ownership.losses
        session: Session | None = await supervisor.current(0 if offset is None else None)
        assert session
        target = session.watermark if offset is None else offset
        supervisor.upkeep.demanded = max(supervisor.upkeep.demanded, target)
        supervisor.upkeep.wake.notify()
        with anyio.move_on_after(_COMMIT_WAIT_S):
            while self._ownership.losses == losses and (session is None or session.committed < target):
                await supervisor.moved.wait()
                supervisor.check_in_service()
                session = supervisor.session
            if self._ownership.losses != losses:
                raise UnavailableError(f"table {self.name} was taken over before the commit, and its log is set aside")
            return self._lake.version.id or None
        raise UnavailableError(
            f"the commit of {self.name} is not done yet: {self._lake.files.storage.fault or 'it is slow'}"
        )

    async def compact(self) -> int | None:
        """Commit, and then merge every bucket into one run without dead rows or tombstones."""

        async def run(session: Session) -> None:
            if not self._ownership.is_ours:
                async with session.writing:
                    await self._own()
            if not await session.compact(partial(compaction.everything, self._lake, self._ownership.policy)):
                raise UnavailableError(f"the compaction of {self.name} gave way to a stop or a change of the table")

        return await self._perform(Job(run))

    async def alter(self, changes: object) -> None:
        """Apply all of the changes or none. Rows are committed first, so that a replay never crosses schemas."""

        async def run(_: Session) -> None:
            self._ownership.check_writable()
            self._ownership.check_free()
            await self._lake.commit_schema(
                altered(self.schema, changes, self._lake.files.runtime.now_ms()), self._ownership.policy
            )

        await self._perform(Job(run, is_barrier=True))

    async def truncate(self, position: tuple[str, str] | None = None) -> None:
        """Remove every row, in a snapshot of its own. It takes one offset, so that no follower can pass it unaware."""

        async def run(session: Session) -> None:
            await self._own()
            version, edit = self._lake.version, Edit("OVERWRITE", offsets=DurableOffsets({}, session.watermark + 1))
            for bucket, files in version.buckets.items():
                edit.entries += [ManifestEntry(False, bucket, files.total_buckets or -1, file) for file in files.files]
                edit.indexes[bucket] = ()
            session.ledger.positions.update([position] if position else [])
            edit.properties = session.ledger.properties(self._lake.files.runtime.now_ms())
            try:
                await self._lake.commit(version, edit, self._ownership.policy)
            except BaseException:
                self._ownership.renounce()  # If it landed later, it would take the offset of an acknowledged row.
                raise

        await self._perform(Job(run, is_barrier=True))

    async def takeover(self) -> int | None:
        """Claim the table whoever owns it. What that owner has not committed stays in its log."""

        async def run(_: Session) -> None:
            if not self._ownership.is_ours:
                await self._ownership.claim(force=True)
            elif not await self._lake.is_current():
                raise StaleError(f"table {self.name} has been changed by someone else")

        if not self._lake.files.storage.backend.creates_atomically:
            raise UnsupportedError(
                "this storage cannot create a file only if it is absent, so it cannot fence an owner"
            )
        self._supervisor.abandons_damaged_log = True
        try:
            return await self._supervisor.perform(Job(run, is_barrier=True))
        finally:
            self._supervisor.abandons_damaged_log = False

    async def _own(self) -> None:
        if not self._ownership.is_ours:
            await self._ownership.claim()

    async def _perform(self, job: Job) -> int | None:
        await self._supervisor.current(0)
        snapshot_id = await self._supervisor.perform(job)
        await self._supervisor.settled()
        return snapshot_id

    async def _pin(
        self,
        session: Session,
        snapshot: int | None = None,
        committed: bool = False,
        buckets: Iterable[BucketId] | None = None,
    ) -> TableView:
        return await TableView.pin(
            session.context,
            snapshot_id=snapshot,
            up_to=session.watermark,
            committed=committed,
            buckets=buckets,
            refresh=False,
        )

    @asynccontextmanager
    async def moment(self, snapshot: int | None = None, committed: bool = False) -> AsyncIterator[Moment]:
        """Every acknowledged row, fixed until the block ends. It holds no task, so another task may end it."""
        view = await self._pin(await self._supervisor.current(0), snapshot, committed)
        try:
            with view.ticket.in_use():
                yield Moment(view)
        finally:
            view.ticket.close()

    @asynccontextmanager
    async def scan(
        self,
        where: str | None = None,
        columns: Sequence[str] | None = None,
        limit: int | None = None,
        snapshot: int | None = None,
        committed: bool = False,
    ) -> AsyncIterator[ScanPlan]:
        async with self.moment(snapshot, committed) as moment, moment.scan(where, columns, limit) as plan:
            yield plan

    async def count(self, where: str | None = None, *, committed: bool = False) -> int:
        async with self.moment(committed=committed) as moment:
            return await moment.count(where)

    async def lookup(self, keys: pa.Table | pa.RecordBatch) -> pa.Table:
        """The rows that exist. Only another engine's commit may be missed, for the time between two polls."""
        size = 0 if keys.num_rows <= 1 else 16 * keys.num_rows
        while True:
            session = await self._supervisor.current(None if self._ownership.log else POLL_INTERVAL_S / 20)
            locating = partial(locate_keys, keys, session.schema, self._lake.version, session.hashes_keys)
            wanted = await self._compute(locating, size)
            if session is self._supervisor.session:
                break
        view = await self._pin(session, buckets=[bucket for bucket, _ in wanted])
        try:
            with view.ticket.in_use():
                return pa.Table.from_batches([rows async for rows in lookup(view, wanted)], session.schema.arrow)
        finally:
            view.ticket.close()

    @asynccontextmanager
    async def changes(
        self, start: int | None = None, *, initial: bool = False, follow: bool = True
    ) -> AsyncIterator[ChangeFeed]:
        """Every acknowledged change from offset `start`, by default from now. `initial` puts the current rows first."""
        if initial and start is not None:
            raise InvalidInputError("follow either from an offset or with the current rows first, not both")
        session = await self._supervisor.current(0)
        now = session.watermark
        if start is not None and not 0 <= start <= now:
            raise ConflictError(f"offset {start} is not in table {self.name}, whose changes end at {now}")
        first = await ScanPlan.of(await self._pin(session), None, None, None, owns_view=True) if initial else None
        feed = ChangeFeed(
            self._supervisor, session.schema, now if start is None else start, None if follow else now, first
        )
        try:
            if feed.offset < now:
                feed.locate()
            yield feed
        finally:
            await feed.close()

    async def describe(self) -> dict[str, Any]:
        """Answers for a failing table too, since this is where to learn why it fails."""
        if self._supervisor.session and not self._lake.files.storage.fault:
            await self._supervisor.current(0)
        return reporting.describe(self._supervisor)

    async def snapshots(self) -> list[dict[str, Any]]:
        metadata = self._lake.files.metadata
        snapshots = await map_concurrently(metadata.snapshot, await metadata.snapshot_ids(), 32)
        return [reporting.describe_snapshot(snapshot) for snapshot in snapshots if snapshot]

    async def check(self) -> list[str]:
        """Where the committed files break the format's rules. Reads all of them."""
        await self._supervisor.current(0)
        return await check_table(self._lake)


def _producer(name: str | None, sequence: int | None, first: int | None) -> tuple[str, int, int] | None:
    if name is None and sequence is None and first is None:
        return None
    if not name or sequence is None:
        raise InvalidInputError("give a producer and a sequence together, or neither")
    if len(name) > PRODUCER_LENGTH_MAX:
        raise InvalidInputError(f"a producer's name has at most {PRODUCER_LENGTH_MAX} characters")
    if not 0 <= sequence < 2**63:
        raise InvalidInputError(f"the sequence must be from 0 to {2**63 - 1}")
    if first is not None and not 0 <= first <= sequence:
        raise InvalidInputError("first_sequence must be from 0 to the sequence")
    return name, int(sequence if first is None else first), int(sequence)
