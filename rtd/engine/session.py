"""A table between two recoveries: one context, one writer, and the offsets that say how far each stage has got.

Recovery:

1. Load the latest snapshot, and open the log of its tenure if we have it. Set any other log aside.
2. Replay the records beyond the snapshot's offset, committing whenever memory fills.
3. Commit the rest, lift level 0, and trim the log to nothing. Bytes that were read from the page cache but never
   reached the disk therefore cannot be lost later.
4. If a former run held the table, claim a new tenure.
"""

from collections import deque
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, replace
from functools import partial

import anyio
import numpy as np
from anyio.abc import TaskGroup

from rtd.engine.bucket_tasks import BucketTasks
from rtd.engine.ingest import Group, PendingWrite
from rtd.engine.ledger import Ledger
from rtd.engine.log import DiskFullError, Log
from rtd.engine.log_format import Record
from rtd.engine.ownership import Ownership
from rtd.engine.shared import Shared
from rtd.errors import UnavailableError
from rtd.format.schema import TableSchema
from rtd.lake import compaction
from rtd.lake.compaction import Compaction
from rtd.lake.storage import RETRY_FOREVER
from rtd.lake.versions import VersionSet
from rtd.realtime import ArrowRealtimeStore, RealtimeContext, RealtimeWriter
from rtd.realtime.writer import Routed
from rtd.rows.evolution import evolve_batch
from rtd.tasks import Signal, task_group
from rtd.units import KIB, MIB

_OVERLAP_BYTES_MIN = 128 * KIB
_PLAIN_BYTES_MAX = 64 * MIB


@dataclass
class Counters:
    rows_written: int = 0
    requests_written: int = 0
    duplicates: int = 0
    commits: int = 0
    compactions: int = 0
    restarts: int = 0


class Session:
    def __init__(
        self,
        table: VersionSet,
        ownership: Ownership,
        shared: Shared,
        tasks: TaskGroup,
        counters: Counters,
        moved: Signal,
        wake: Signal,
    ) -> None:
        self.table, self.ownership, self.shared, self.counters = table, ownership, shared, counters
        stores = partial(ArrowRealtimeStore, keeps_bounds=table.schema.options.store_stats, runtime=table.files.runtime)
        self.context = RealtimeContext(table, stores)
        self.hashes_keys = table.version.hashes_keys(table.schema)
        self.ledger = Ledger(table.version.properties)
        self.watermark = table.version.offsets.end
        """Where the acknowledged rows end. It moves only between requests, and views and commits are cut at it."""
        self.committed = self.watermark
        """Where the rows that other engines can see end."""
        self.dirty_since: float | None = None
        self.uncommitted_since: float | None = None
        self.disk_fault: str | None = None
        self.candidates = set(table.version.buckets)
        """The buckets that may need compacting."""
        self.writing = anyio.Lock(fast_acquire=True)
        """Held from taking a group of requests until they are answered."""
        self.turn = anyio.Lock(fast_acquire=True)
        """Held by the upkeep that is changing the table's files. Take it before `writing`."""
        self.is_compacting = False
        self._rewriting = anyio.CancelScope()
        self._tasks, self._moved, self._wake = tasks, moved, wake
        self._writer: RealtimeWriter | None = None
        self._buckets: BucketTasks | None = None

    @property
    def schema(self) -> TableSchema:
        return self.context.engine.schema

    @property
    def writer(self) -> RealtimeWriter:
        """Made on first use, since a table that rtd cannot write can have none."""
        self._writer = self._writer or RealtimeWriter(self.context)
        return self._writer

    @property
    def buckets(self) -> BucketTasks:
        self._buckets = self._buckets or BucketTasks(self.writer, self._tasks)
        return self._buckets

    def close(self) -> None:
        if self._buckets:
            self._buckets.retire()
        self.context.close()

    async def replay(self, log: Log) -> None:
        async with aclosing(log.replay()) as records:
            async for schema, record in records:
                if record.end <= self.watermark:
                    continue
                if record.offset != self.watermark:
                    gap = f"it goes on from offset {record.offset}, but the table's rows end at {self.watermark}"
                    await self.commit()
                    await self.ownership.put_away(log.folder, gap)
                    return
                if schema.id != self.schema.id:  # Another engine altered the table.
                    rows = evolve_batch(record.changes.rows, schema.by_id, self.schema.fields)
                    record = replace(record, changes=replace(record.changes, rows=rows))
                size = record.changes.rows.nbytes
                await self._apply(record, await self.table.files.runtime.compute(partial(self._route, record), size))
                if self.is_pressed:
                    await self.commit()
        await self.commit()

    async def log_group(self, inbox: deque[PendingWrite]) -> None:
        """Log the waiting requests, make them readable, and answer them. The caller holds `writing`."""
        runtime, log = self.table.files.runtime, self.ownership.log
        assert log
        group = Group(inbox, self.schema, self.ledger, self.watermark, runtime.now_ms())
        try:
            if group.has_record:
                record = await runtime.compute(group.record, group.bytes_to_join)
                is_spread = self.schema.options.buckets > 1 or self.schema.partition_keys
                size = group.size if is_spread else record.changes.rows.num_rows  # Or the rows are only numbered.
                routing = partial(runtime.compute, partial(self._route, record), size)
                if size < _OVERLAP_BYTES_MIN:
                    parts = await routing()
                    await log.append(record, self.schema)
                else:  # Routing changes nothing, so it can use the time that the disk takes.
                    async with task_group() as tasks:
                        tasks.start_soon(log.append, record, self.schema)
                        parts = await routing()
                self.disk_fault = None
                await self._apply(record, parts)
        except DiskFullError as error:
            self.disk_fault = str(error)
            for write in group.results:
                write.fail(error)
            return
        except BaseException as error:
            cause = str(error) if isinstance(error, Exception) else "it was interrupted"
            for write in group.results:
                write.fail(UnavailableError(f"the write to {self.table.name} may or may not have been kept: {cause}"))
            raise
        for write, result in group.results.items():
            self.counters.duplicates += result.duplicate
            self.counters.requests_written += not result.duplicate
            self.counters.rows_written += 0 if result.duplicate else result.rows
            write.succeed(result)

    def _route(self, record: Record) -> list[Routed]:
        return self.writer.route(record.changes, np.arange(record.offset, record.offset + record.changes.rows.num_rows))

    async def _apply(self, record: Record, parts: list[Routed]) -> None:
        await self.buckets.write(parts)
        self.watermark = record.end
        self.ledger.note(record)
        if self.dirty_since is None:
            self.dirty_since = anyio.current_time()
            self.uncommitted_since = self.uncommitted_since or self.dirty_since
            self._wake.notify()
        self._moved.notify()

    @property
    def is_pressed(self) -> bool:
        """Whether memory or the log is filling, and a commit of this table would make a difference."""
        buffers, space, log = self.shared.budget.buffers, self.shared.space, self.ownership.log
        if self.dirty_since is None:
            return False
        if buffers.contended or space.contended or self.disk_fault:
            return True
        # Rows that need no sort gain nothing by waiting for more than a file's worth.
        is_plain = not self.schema.key_names and len(self.context.buckets) == 1
        if is_plain and self.context.statistics().building_bytes >= _PLAIN_BYTES_MAX:
            return True
        if 2 * buffers.used > buffers.limit and 10 * self.context.statistics().building_bytes > buffers.used:
            return True
        return 2 * space.live_bytes > space.limit and log is not None and 10 * log.size > space.live_bytes

    async def commit(self) -> None:
        """Make every acknowledged row visible to other engines. Waits out a storage outage, while writes go on."""
        table, log = self.table, self.ownership.log
        if log is None:
            return
        cut, properties = self.watermark, self.ledger.properties(table.files.runtime.now_ms())
        self.dirty_since = None
        log.roll()
        policy = replace(self.ownership.policy, retry=RETRY_FOREVER)
        if cut > self.committed:
            self.writer.policy = policy
            progress = await self.writer.prepare_commit_with_progress(cut)
            await self.writer.commit_with_progress(progress, lift=False, up_to=cut, properties=properties)
            await self.writer.refresh_committed_snapshot()
            self.candidates |= {entry.bucket for part in progress for entry in part.files}
            self.counters.commits += 1
            self.buckets.retire(self.context.buckets)
        if compaction.needs_lift(table) and not table.write_obstacle():
            (await compaction.lift(table, policy)).raise_damage()
        await log.trim(cut)
        self.committed, self.uncommitted_since = cut, self.dirty_since
        self._moved.notify()

    async def compact(self, choose: Callable[[], Compaction]) -> bool:
        """Compact, and meanwhile leave the turn to commits if they can do no harm. False if it was given up."""
        self.is_compacting = True
        try:
            async with AsyncExitStack() as turn:
                await turn.enter_async_context(self.turn)
                work = choose()
                if work.lets_commits_pass:
                    await turn.aclose()
                with self._rewriting:
                    await work.rewrite()
                    await work.catch_up(self.table.version)  # So that little of it is left for the turn.
                if self._rewriting.cancelled_caught:
                    return False
                if work.lets_commits_pass:
                    await turn.enter_async_context(self.turn)
                await work.catch_up(self.table.version)
                outcome = await work.publish()
                outcome.raise_damage()
                changed = outcome.changed
        finally:
            self.is_compacting, self._rewriting = False, anyio.CancelScope()
            self._wake.notify()
        self.counters.compactions += bool(changed)
        self.candidates -= work.buckets - changed
        return True

    def give_up_compaction(self) -> None:
        """End the rewrite under way, or else the next. What it wrote is left to the removal of orphans."""
        self._rewriting.cancel()
