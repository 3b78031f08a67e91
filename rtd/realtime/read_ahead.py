"""Running the reads of a scan or a lookup side by side, ahead of its consumer."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple

import anyio
import pyarrow as pa

from rtd.budget import IsStuck, Reservation, Share
from rtd.rows.batches import copied, size_of
from rtd.units import KIB

_WINDOW_MAX = 32
_PIECE_BYTES_MIN = 128 * KIB
_SMALL_JOB_BYTES = 128 * KIB


class Job(NamedTuple):
    """One piece of a read, such as opening a bucket or decoding some row groups."""

    size: int
    """The memory that it needs while it runs."""
    run: Callable[[], Awaitable["Step"]]
    """If it returns rows it may be called again, and must then return the same rows."""


class Step(NamedTuple):
    """What a job returns."""

    rows: pa.RecordBatch | None = None
    then: Sequence[Job] = ()
    """Jobs that begin once these rows have been handed out. Their rows come in this order."""


async def read_ahead(
    jobs: Iterable[Job], share: Share, results: Share, is_stuck: IsStuck | None = None, *, eager: bool = True
) -> AsyncGenerator[pa.RecordBatch, None]:
    """The rows of these jobs, and of those that follow from them, in batches that are not empty. Close it when done.

    Jobs reserve from `share`. The batch that the consumer has is counted in `results`. Unless `eager`, it starts with
    one job at a time, since the first rows may be enough. While `is_stuck`, its jobs keep no other table's waiting.
    """
    ahead = _ReadAhead(jobs, share, results, is_stuck, eager)
    try:
        while (rows := await ahead.next_rows()) is not None:
            with results.take(ahead.handed_bytes):
                yield rows
    finally:
        await ahead.close()


class _ReadAhead:
    """The owner of one stream's tasks. Only the stream's consumer calls it.

    A generator cannot yield inside a task group, so this class does a task group's work: a task's error is raised to
    the consumer in its turn, and `close` cancels the tasks and waits for them. No task ever waits for the consumer or
    for the share. Each runs one job and ends. While the consumer is away, the finished jobs' memory is on offer. So
    one that stays away leaves no task running and keeps nobody waiting, and its jobs run again if it comes back.
    """

    def __init__(
        self, jobs: Iterable[Job], share: Share, results: Share, is_stuck: IsStuck | None, eager: bool
    ) -> None:
        self.handed_bytes = 0
        """The size of the rows that `next_rows` last returned."""
        self._share = share
        self._results = results
        self._is_stuck = is_stuck
        self._eager = eager
        self._window = _WINDOW_MAX if eager else 1
        """How many jobs may have begun without their rows having been handed out."""
        self._unopened = deque(jobs)
        self._lanes: list[_Lane] = []
        self._runs: deque[_Run] = deque()
        """The jobs that have begun, in the order in which their rows are handed out."""

    async def next_rows(self) -> pa.RecordBatch | None:
        while self._runs or self._lanes or self._unopened:
            await self._start_first()
            for run in self._runs:
                run.hold()
            self._fill_window()
            first = self._runs[0]
            await first.wait()
            # The more consumers are holding rows, the less the next one gets, so that all together stay within bounds.
            rows = first.take_rows(max(_PIECE_BYTES_MIN, (self._results.limit - self._results.used) // 2))
            self.handed_bytes = first.taken_bytes
            if first.is_spent:
                self._retire(self._runs.popleft(), had_rows=rows is not None)
            if rows is not None and rows.num_rows:
                if self._eager:
                    self._fill_window()
                self._offer_all()
                return rows
        return None

    async def _start_first(self) -> None:
        """Only the first job waits for memory, and meanwhile all that the others hold is on offer. So none deadlock."""
        if not self._runs:
            lane = self._next_lane()
            assert lane
            self._start(lane, await self._reserve(lane.waiting[0]))
        elif self._runs[0].was_dropped:
            self._window = 1
            self._offer_all()
            self._runs[0].start(await self._reserve(self._runs[0].job))

    async def _reserve(self, job: Job) -> Reservation:
        """A small job is only counted, so that a lookup does not queue behind scans. A stream has one at a time."""
        size = self._size(job)
        if job.size <= _SMALL_JOB_BYTES:
            return self._share.take(size, self._is_stuck)
        return await self._share.reserve(size, self._is_stuck)

    def _offer_all(self) -> None:
        for run in self._runs:
            run.offer()

    async def close(self) -> None:
        tasks = [run.task for run in self._runs if not run.task.done()]
        try:
            for task in tasks:
                task.cancel()
            if tasks:
                with anyio.CancelScope(shield=True):
                    await asyncio.wait(tasks)
        finally:
            for run in self._runs:
                run.reservation.release()

    def _size(self, job: Job) -> int:
        return min(job.size, self._share.limit // 4)  # No stream may take the whole share.

    def _next_lane(self) -> "_Lane | None":
        """What has been begun is finished first, so that few buckets are open at once."""
        lane = next((lane for lane in self._lanes if lane.waiting), None)
        if lane is None and self._unopened:
            lane = _Lane(self._unopened.popleft())
            self._lanes.append(lane)
        return lane

    def _fill_window(self) -> None:
        while len(self._runs) < self._window and (lane := self._next_lane()):
            reservation = self._share.reserve_spare(self._size(lane.waiting[0]), self._is_stuck)
            if reservation is None:
                return
            self._start(lane, reservation)

    def _start(self, lane: "_Lane", reservation: Reservation) -> None:
        run = _Run(lane.waiting.popleft(), lane)
        run.start(reservation)
        lane.running += 1
        self._runs.append(run)

    def _retire(self, run: "_Run", had_rows: bool) -> None:
        run.reservation.release()
        run.lane.running -= 1
        run.lane.waiting.extend(run.then)
        if not run.lane.running and not run.lane.waiting:
            self._lanes.remove(run.lane)
        if had_rows or not run.then:
            self._window = min(self._window + 1, _WINDOW_MAX)


class _Lane:
    """One of the jobs that `read_ahead` was given, and all that follow from it. As a rule they are one bucket's."""

    def __init__(self, first: Job) -> None:
        self.waiting = deque([first])
        self.running = 0


class _Run:
    """A job that has begun. Its task stores the outcome, and the share may drop the rows while they are on offer."""

    task: asyncio.Task[None]
    reservation: Reservation

    def __init__(self, job: Job, lane: _Lane) -> None:
        self.job = job
        self.lane = lane
        self.then: Sequence[Job] = ()
        self.was_dropped = False
        self.is_spent = False
        self.taken_bytes = 0
        self._rows: pa.RecordBatch | None = None
        self._error: Exception | None = None
        self._taken = 0
        self._is_held = True

    def start(self, reservation: Reservation) -> None:
        self.was_dropped = False
        self.reservation = reservation
        self.task = asyncio.create_task(self._run())

    def hold(self) -> None:
        self._is_held = True
        if self._rows is not None:
            self.reservation.withdraw()

    def offer(self) -> None:
        self._is_held = False
        if self._rows is not None and self.reservation.size:
            self.reservation.offer(self._drop)

    async def wait(self) -> None:
        if not self.task.done():
            await asyncio.wait([self.task])
        self.task.result()
        if self._error is not None:
            raise self._error

    def take_rows(self, bytes_max: int) -> pa.RecordBatch | None:
        """The job's rows, or the next piece of them if they pass `bytes_max`. After the last piece it `is_spent`."""
        rows = self._rows
        size = self.reservation.size
        if rows is None or not rows.num_rows or (not self._taken and size <= bytes_max):
            self.is_spent = True
            self.taken_bytes = size
            return rows
        # A slice would keep all the rows in memory.
        piece = copied(rows.slice(self._taken, max(1, rows.num_rows * bytes_max // size)))
        self._taken += piece.num_rows
        self.taken_bytes = piece.get_total_buffer_size()
        self.is_spent = self._taken == rows.num_rows
        return piece

    async def _run(self) -> None:
        try:
            self._rows, self.then = await self.job.run()
        except Exception as error:  # `wait` raises it, unless the consumer stops before it gets this far.
            self._error = error
        self.reservation.resize(0 if self._rows is None else size_of(self._rows))
        if not self._is_held:
            self.offer()

    def _drop(self) -> None:
        self._rows = None
        self.was_dropped = True
