"""The tasks that do the buckets' work: they append rows to the stores, and seal them."""

import zlib
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import anyio
from anyio.abc import TaskGroup

from rtd.format.buckets import BucketId
from rtd.realtime.context import BucketState, RealtimeContext
from rtd.realtime.intake import SortedRows
from rtd.tasks import Reply, map_concurrently

TASKS_MAX = 32
"""A table with more buckets shares them out."""
_BUCKETS_PER_TURN = 8  # Thousands of buckets must not hold up the event loop.


@dataclass(frozen=True)
class Append:
    rows: SortedRows


@dataclass(frozen=True)
class Seal:
    up_to: int


Command = Append | Seal


@dataclass(frozen=True)
class _Job:
    command: Command
    buckets: Sequence[BucketId]
    reply: Reply[None]


class BucketTasks:
    """Each bucket belongs to one task, which takes jobs from its queue in order. Only that task writes to the store.

    No job waits for storage: the writer flushes sealed rows beside these tasks, and releases the committed ones. So
    rows go on leaving the intake however long a flush takes.

    One job covers all of a task's buckets, so a command costs a hand-off for each task and not for each bucket. A
    task lives only while it has jobs. The writer's locks let one append and one seal be under way at a time,
    which bounds each queue at two jobs. Without a task group to live in, the tasks belong to the call that feeds them.
    """

    def __init__(self, context: RealtimeContext, group: TaskGroup | None) -> None:
        self._context = context
        self._group = group
        self._queues: dict[int, deque[_Job]] = {}

    async def run(self, command: Command, buckets: Iterable[BucketId]) -> None:
        """Carry out a command in these buckets, side by side."""
        shares = defaultdict[int, list[BucketId]](list)
        for bucket in buckets:
            shares[(zlib.crc32(bucket.partition) + bucket.bucket) % TASKS_MAX].append(bucket)
        if self._group is None:
            await map_concurrently(lambda share: self._do(command, share), shares.values(), TASKS_MAX)
        else:
            jobs = {number: _Job(command, share, Reply()) for number, share in shares.items()}
            for number, job in jobs.items():
                self._enqueue(number, job, self._group)
            for job in jobs.values():
                await job.reply.wait()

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
                await self._do(job.command, job.buckets)
                job.reply.succeed(None)
            except Exception as error:
                job.reply.fail(error)
        del self._queues[number]

    async def _do(self, command: Command, buckets: Sequence[BucketId]) -> None:
        for count, bucket in enumerate(buckets, 1):
            self._context.check()
            if isinstance(command, Append):
                await self._append(self._context.state_of(bucket), command.rows)
            elif state := self._context.buckets.get(bucket):
                await self._seal(state, command.up_to)
            if count % _BUCKETS_PER_TURN == 0:
                await anyio.lowlevel.checkpoint()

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
