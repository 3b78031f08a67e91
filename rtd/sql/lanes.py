"""When a query may run, and with how much memory and how many threads.

Every query has a DuckDB to itself, so none can use up another's memory. There are two lanes, and nothing in one waits
for the other. The small lane gives one thread and a little memory, for a short while. The large lane gives all cores
and half of the memory that is free, and the query spills beyond that.

A large query passes its place on once it has its first rows, and from then on holds only the memory that it uses. If
others need that, the rest of its result goes to disk.
"""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from rtd.budget import Reservation
from rtd.engine import Engine
from rtd.errors import OverloadedError
from rtd.runtime import CORES
from rtd.sql.sandbox import Setup
from rtd.sql.statement import Caller
from rtd.sql.workers import Worker, Workers
from rtd.tasks import loop_time
from rtd.units import MIB

_SMALL_BYTES = 24 * MIB
_SMALL_TURNS_MAX = 16
_LARGE_BYTES_MIN = 48 * MIB
_LARGE_TURNS_MAX = 8
_BYTES_PER_LARGE_TURN = 128 * MIB
_BYTES_PER_THREAD = 48 * MIB
_SPILL_PER_BUDGET = 4
# DuckDB does not count all that it uses, and its allocator cannot use what Arrow's has freed. So this much of a
# query's limit is reserved, which only the cache notices.
_RESERVED_PERCENT = 150
# What an open result holds that DuckDB does not count, apart from its batches: its instance, thread and buffers.
_STREAM_BYTES = 12 * MIB
_STREAMS_MIN = 4
_STREAMS_MAX = 100
_STREAMS_BYTES_MIN = 128 * MIB
_IDLE_S = 1.0
_WAITERS_MAX = 1000


class Turn:
    """One query's place in a lane, with its worker and its memory. Only that query and the lanes use it."""

    def __init__(self, worker: Worker, memory: Reservation, lane: "_Lane") -> None:
        self.worker = worker
        self.memory = memory
        self.stream_bytes = _STREAM_BYTES
        """What its open result holds that cannot move to disk."""
        self._lane = lane
        self._read_at = math.inf
        self._setting_aside: asyncio.Future[None] | None = None

    @property
    def is_idle(self) -> bool:
        return loop_time() > self._read_at + _IDLE_S

    @property
    def is_freeing_memory(self) -> bool:
        return self._setting_aside is not None and not self._setting_aside.done()

    def give_way(self) -> None:
        """Let the next query of the lane begin, while this one keeps its worker."""
        self._lane.release(self)

    def follow_use(self) -> None:
        """Hold only the memory that DuckDB was last seen to use. Call it after each batch."""
        self._read_at = loop_time()
        sandbox = self.worker.sandbox
        # The reader has one batch, and DuckDB works ahead on the next.
        self.stream_bytes = _STREAM_BYTES + 2 * sandbox.batch_bytes
        if self in self._lane.aside:
            self.memory.resize(sandbox.used_bytes + self.stream_bytes)

    def set_aside(self) -> None:
        """Move the rest of the result to disk, if that frees much memory."""
        sandbox = self.worker.sandbox
        if self._setting_aside is None and sandbox.used_bytes > _STREAM_BYTES:
            self._setting_aside = self.worker.submit(sandbox.set_aside)
            self._setting_aside.add_done_callback(lambda _: self.follow_use())


class _Lane:
    """Admits so many queries at once, in order of arrival."""

    def __init__(self, width: int) -> None:
        self.running: set[Turn] = set()
        self.aside: set[Turn] = set()
        """The queries that have given way, and have not ended."""
        self._places = asyncio.Semaphore(width)
        self._waiters = 0

    async def enter(self) -> None:
        if self._waiters >= _WAITERS_MAX:
            raise OverloadedError(f"{_WAITERS_MAX} queries are waiting for their turn; try again shortly")
        self._waiters += 1
        try:
            await self._places.acquire()
        finally:
            self._waiters -= 1

    def leave(self) -> None:
        self._places.release()

    def release(self, turn: Turn) -> None:
        """Pass on the place of a query, if it still has one."""
        if turn in self.running:
            self.running.remove(turn)
            self.aside.add(turn)
            self.leave()


class Lanes:
    """The turns of all queries of one engine. Any task on the event loop may ask for one."""

    def __init__(self, engine: Engine) -> None:
        self._budget = engine.budget
        self._spill_root = engine.settings.state_dir / "sql-spill"
        self._workers = Workers()
        limit = self._budget.queries.limit
        self._small = _Lane(max(2, min(_SMALL_TURNS_MAX, limit // 2 // _SMALL_BYTES)))
        self._large = _Lane(max(2, min(_LARGE_TURNS_MAX, limit // _BYTES_PER_LARGE_TURN)))
        self._streams_bytes_max = max(_STREAMS_BYTES_MIN, limit)
        self._large_bytes_min = max(_LARGE_BYTES_MIN, limit // 32)

    async def close(self) -> None:
        await self._workers.close()

    @property
    def small_may_give_way(self) -> bool:
        return not self._is_crowded(self._small)

    @asynccontextmanager
    async def small(self, caller: Caller) -> AsyncIterator[Turn]:
        await self._small.enter()
        setup = Setup(caller.dialect, caller.time_zone, _SMALL_BYTES, 1, self._spill_root, 0)
        async with self._turn(self._small, setup) as turn:
            yield turn

    @asynccontextmanager
    async def large(self, caller: Caller, *, is_greedy: bool = False) -> AsyncIterator[Turn]:
        """A greedy query takes all the memory that is free, and not half."""
        await self._large.enter()
        if self._is_crowded(self._large):
            self._large.leave()
            raise OverloadedError(f"{len(self._large.aside)} large results are open; read or close some, and try again")
        free = self._free_bytes()
        if free < self._budget.queries.limit // 2:
            self._set_results_aside(only_idle=free > 0)
        memory = self._grant(free if is_greedy else free // 2)
        threads = max(1, min(CORES, memory // _BYTES_PER_THREAD))
        spill = self._budget.total * _SPILL_PER_BUDGET
        setup = Setup(caller.dialect, caller.time_zone, memory, threads, self._spill_root, spill)
        async with self._turn(self._large, setup) as turn:
            yield turn

    async def wait_for_more_than(self, size: int) -> bool:
        """Wait until a greedy query would get more memory than this. It is false if that is not to be expected."""
        changed = self._budget.queries.changed
        while self._grant(self._free_bytes()) <= size:
            self._set_results_aside(only_idle=True)
            may_come = self._large.running or any(turn.is_freeing_memory for turn in self._large.aside)
            if not may_come or size >= self._budget.queries.limit:
                return False
            await changed.wait_until(anyio.current_time() + 1)
        return True

    def _is_crowded(self, lane: _Lane) -> bool:
        """Whether the queries that have given way hold all that they may."""
        count = len(lane.aside)
        held = sum(turn.stream_bytes for turn in lane.aside)
        return count >= _STREAMS_MAX or (count >= _STREAMS_MIN and held >= self._streams_bytes_max)

    def _set_results_aside(self, *, only_idle: bool) -> None:
        for turn in self._large.aside:
            if turn.is_idle or not only_idle:
                turn.set_aside()

    def _free_bytes(self) -> int:
        """What the large lane has left of its share, or of the budget if that is less. The cache gives way."""
        budget = self._budget
        held = sum(turn.worker.sandbox.setup.memory_bytes for turn in self._large.running)
        held += sum(turn.memory.size for turn in self._large.aside)
        return min(budget.queries.limit - held, budget.total - budget.reserved)

    def _grant(self, wanted: int) -> int:
        """The nearest of a few sizes below, since a sandbox can be used again only with the same memory."""
        limit = self._budget.queries.limit
        sizes = (limit * eighths // 8 >> halvings for halvings in range(5) for eighths in (8, 6))
        return max(self._large_bytes_min, next((size for size in sizes if size <= wanted), 0))

    @asynccontextmanager
    async def _turn(self, lane: _Lane, setup: Setup) -> AsyncIterator[Turn]:
        """The caller has entered the lane."""
        with self._budget.queries.take(setup.memory_bytes * _RESERVED_PERCENT // 100) as memory:
            async with self._workers.borrow(setup) as worker:
                turn = Turn(worker, memory, lane)
                lane.running.add(turn)
                try:
                    yield turn
                finally:
                    lane.release(turn)
                    lane.aside.remove(turn)
