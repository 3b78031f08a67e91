"""The tasks that do the buckets' work: they append rows to the stores, seal them, and flush them as files."""

import zlib
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import anyio
from anyio.abc import TaskGroup

from rtd.format.buckets import BucketId
from rtd.lake.files import TableFiles
from rtd.realtime.context import BucketState, RealtimeContext
from rtd.realtime.flush import Flush as BucketFlush
from rtd.realtime.intake import SortedRows
from rtd.realtime.progress import RealtimeCommitProgress
from rtd.tasks import Reply, map_concurrently

TASKS_MAX = 32
"""Enough to hide the latency of an object store. A table with more buckets shares them out."""
_BUCKETS_PER_TURN = 8  # Thousands of buckets must not hold up the event loop.


@dataclass(frozen=True)
class Append:
    rows: SortedRows


@dataclass(frozen=True)
class Seal:
    up_to: int


@dataclass(frozen=True)
class Flush:
    """Seal the rows below an offset, and write all sealed rows below it as files."""

    up_to: int


Command = Append | Seal | Flush


@dataclass(frozen=True)
class _Job:
    command: Command
    buckets: Sequence[BucketId]
    reply: Reply[list[RealtimeCommitProgress]]


class BucketTasks:
    """Each bucket belongs to one task, which takes jobs from its queue in order. Only that task changes the bucket.

    One job covers all of a task's buckets, so a command costs a hand-off for each task and not for each bucket. A
    task lives only while it has jobs. The writer's locks let one append and one seal or flush be under way at a time,
    which bounds each queue at two jobs. Without a task group to live in, the tasks belong to the call that feeds them.
    """

    def __init__(self, context: RealtimeContext, table: TableFiles, group: TaskGroup | None) -> None:
        self._context = context
        self._table = table
        self._group = group
        self._queues: dict[int, deque[_Job]] = {}

    async def run(self, command: Command, buckets: Iterable[BucketId]) -> list[RealtimeCommitProgress]:
        """Carry out a command in these buckets, side by side. Returns what was flushed."""
        shares = defaultdict[int, list[BucketId]](list)
        for bucket in buckets:
            shares[(zlib.crc32(bucket.partition) + bucket.bucket) % TASKS_MAX].append(bucket)
        if self._group is None:
            results = await map_concurrently(lambda share: self._do(command, share), shares.values(), TASKS_MAX)
        else:
            jobs = {number: _Job(command, share, Reply()) for number, share in shares.items()}
            for number, job in jobs.items():
                self._enqueue(number, job, self._group)
            results = [await job.reply.wait() for job in jobs.values()]
        return [progress for result in results for progress in result]

    def _enqueue(self, number: int, job: _Job, group: TaskGroup) -> None:
        if number not in self._queues:
            self._queues[number] = deque()
            group.start_soon(self._serve, number)
        self._queues[number].append(job)

    async def _serve(self, number: int) -> None:
        queue = self._queues[number]
        while queue:
            job = queue.popleft()
            try:
                job.reply.succeed(await self._do(job.command, job.buckets))
            except Exception as error:
                job.reply.fail(error)
        del self._queues[number]

    async def _do(self, command: Command, buckets: Sequence[BucketId]) -> list[RealtimeCommitProgress]:
        flushed = []
        for count, bucket in enumerate(buckets, 1):
            self._context.check()
            if isinstance(command, Append):
                await self._append(self._context.state_of(bucket), command.rows)
            elif state := self._context.buckets.get(bucket):
                await self._seal(state, command.up_to)
                if isinstance(command, Flush) and (progress := await self._flush(state, command.up_to)):
                    flushed.append(progress)
            if count % _BUCKETS_PER_TURN == 0:
                await anyio.lowlevel.checkpoint()
        return flushed

    async def _append(self, state: BucketState, rows: SortedRows) -> None:
        place = rows.routes[state.id]
        state.end = int(rows.rows.offsets[place.stop - 1]) + 1
        await state.store.write(rows.stored.slice(place.start, place.stop - place.start))
        state.readable_end = state.end
        self._context.account(state)

    async def _seal(self, state: BucketState, up_to: int) -> None:
        end = min(state.readable_end, up_to)
        if end > state.sealed_end:
            await state.store.seal(end)
            state.sealed_end = end
            self._context.account(state)

    async def _flush(self, state: BucketState, up_to: int) -> RealtimeCommitProgress | None:
        end = min(state.sealed_end, up_to)
        return await BucketFlush(self._context, state, self._table).run(end) if state.prepared_end < end else None
