"""The tasks that do the buckets' work: they append rows to the stores, and seal them."""

import zlib
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial

import anyio
from anyio.abc import TaskGroup

from rtd.format.buckets import BucketId
from rtd.realtime.context import RealtimeContext
from rtd.realtime.intake import SortedRows
from rtd.tasks import Reply, map_concurrently

TASKS_MAX = 32
"""A table with more buckets shares them out."""
_BUCKETS_PER_TURN = 8  # Thousands of buckets must not hold up the event loop.

_Work = Callable[[BucketId], Awaitable[None]]
_Job = tuple[_Work, Sequence[BucketId], Reply[None]]


class BucketTasks:
    """Each bucket belongs to one task, which takes jobs from its queue in order. Only that task writes to the store.

    No job waits for storage: the writer flushes sealed rows beside these tasks, and releases the committed ones. So
    rows go on leaving the intake however long a flush takes.

    One job covers all of a task's buckets, so a call costs a hand-off for each task and not for each bucket. A
    task lives only while it has jobs. The writer's locks let one append and one seal be under way at a time,
    which bounds each queue at two jobs. Without a task group to live in, the tasks belong to the call that feeds them.
    """

    def __init__(self, context: RealtimeContext, group: TaskGroup | None) -> None:
        self._context = context
        self._group = group
        self._queues: dict[int, deque[_Job]] = {}

    async def append(self, rows: SortedRows) -> None:
        """Append each bucket's part of these rows to its store."""
        await self._in_each(rows.routes, partial(self._append, rows))

    async def seal(self, buckets: Iterable[BucketId], up_to: int) -> None:
        """Seal the rows below an offset in these buckets."""
        await self._in_each(buckets, partial(self._seal, up_to))

    async def _append(self, rows: SortedRows, bucket: BucketId) -> None:
        state = self._context.state_of(bucket)
        place = rows.routes[bucket]
        state.end = int(rows.rows.offsets[place.stop - 1]) + 1
        await state.store.write(rows.stored.slice(place.start, place.stop - place.start))
        state.readable_end = state.end
        self._context.account(state)

    async def _seal(self, up_to: int, bucket: BucketId) -> None:
        state = self._context.buckets.get(bucket)
        if state and (end := min(state.readable_end, up_to)) > state.sealed_end:
            await state.store.seal(end)
            state.sealed_end = end
            self._context.account(state)

    async def _in_each(self, buckets: Iterable[BucketId], work: _Work) -> None:
        """Have the tasks of these buckets do the work in each, side by side."""
        by_task = defaultdict[int, list[BucketId]](list)
        for bucket in buckets:
            by_task[(zlib.crc32(bucket.partition) + bucket.bucket) % TASKS_MAX].append(bucket)
        if self._group is None:
            await map_concurrently(partial(self._do, work), by_task.values(), TASKS_MAX)
        else:
            replies = [self._enqueue(number, work, own, self._group) for number, own in by_task.items()]
            for reply in replies:
                await reply.wait()

    def _enqueue(self, number: int, work: _Work, buckets: Sequence[BucketId], group: TaskGroup) -> Reply[None]:
        if number not in self._queues:
            self._queues[number] = deque()
            group.start_soon(self._serve, number)
        reply = Reply[None]()
        self._queues[number].append((work, buckets, reply))
        return reply

    async def _serve(self, number: int) -> None:
        queue = self._queues[number]
        while queue:
            work, buckets, reply = queue.popleft()
            try:
                await self._do(work, buckets)
                reply.succeed(None)
            except Exception as error:
                reply.fail(error)
        del self._queues[number]

    async def _do(self, work: _Work, buckets: Sequence[BucketId]) -> None:
        for count, bucket in enumerate(buckets, 1):
            self._context.check()
            await work(bucket)
            if count % _BUCKETS_PER_TURN == 0:
                await anyio.lowlevel.checkpoint()
