"""The memory budget, which is the one bound on all that grows with the data.

Each kind of work reserves from a share of its own, so that writers can never starve the commit that would free them.
The cache lives in whatever the shares are not using, and gives way when they need it.
"""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Any, Self

import anyio

from rtd.errors import OverloadedError
from rtd.tasks import Reply, Signal, loop_time
from rtd.units import GIB, MIB, format_size

# Offered memory is taken back only after this long, so that work which is merely between two steps keeps its own.
_IDLE_S = 0.25
# Nothing signals that work has become stuck, or is no longer, so those who wait look again this often.
_RECHECK_S = 1.0
_STUCK_RECHECK_S = 30.0

IsStuck = Callable[[], object]
"""Gives something true while a table's work cannot get on."""


class Cache:
    """An LRU cache of values that can be computed again. Only tasks on the event loop use it.

    Values that were put as `spare` are evicted before all others, and never push one of those out. It is not a
    library's cache because of that, and because its room changes with every reservation.
    """

    def __init__(self, room: Callable[[], int]) -> None:
        self.used = 0
        self.loading: dict[Hashable, Reply[Any]] = {}
        """The values that some task is loading, which others wait for."""
        self._room = room
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._spares: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._spare_bytes = 0

    @property
    def spare_room(self) -> int:
        """The bytes that spare values may take in all."""
        return self._room() - self.used + self._spare_bytes

    def get(self, key: Hashable) -> Any:
        for entries in (self._entries, self._spares):
            if (entry := entries.get(key)) is not None:
                entries.move_to_end(key)
                return entry[0]
        return None

    def put(self, key: Hashable, value: Any, size: int, *, spare: bool = False) -> None:
        self.discard(key)
        if size <= (self.spare_room if spare else self._room()):
            (self._spares if spare else self._entries)[key] = (value, size)
            self.used += size
            self._spare_bytes += spare * size
            self.shrink()

    def discard(self, key: Hashable) -> None:
        spare_size = self._spares.pop(key, (None, 0))[1]
        self._spare_bytes -= spare_size
        self.used -= spare_size + self._entries.pop(key, (None, 0))[1]

    def shrink(self) -> None:
        room = self._room()
        while self.used > room:
            self.discard(next(iter(self._spares or self._entries)))


class _WaitQueue:
    """The waiters that have the same `IsStuck`, which as a rule are those of one table.

    Only the one that holds `front` checks for room, so a crowd of them costs the others nothing.
    """

    def __init__(self) -> None:
        self.turns: deque[int] = deque()
        """Each waiter's number in the order of arrival at the share."""
        self.front = asyncio.Lock()


class Share:
    """A part of the budget, granted in order of arrival. Any task on the event loop may reserve from it.

    A holder that could do without its memory may offer it, and loses it when others need the room.

    One table's trouble must not stall the others. So while work is stuck, as on storage that hangs, later arrivals may
    pass it. They may also overdraw the share by what stuck work holds, up to `overdraft` bytes.

    A reservation waits for at most `wait_s`, or for ever if that is `None`.
    """

    def __init__(self, name: str, limit: int, cache: Cache, wait_s: float | None, overdraft: int = 0) -> None:
        self.name = name
        self.limit = limit
        self.used = 0
        self.stalls = 0
        self.on_pressure: Callable[[], None] = lambda: None
        """Called whenever a reservation begins to wait."""
        self.changed = Signal()
        """Has the waiters check again. Notify it whenever something that keeps them waiting has changed."""
        self.offers: dict[Reservation, tuple[float, Callable[[], None]]] = {}
        """The reservations on offer, oldest first, each with the time of its offer and the call that frees it."""
        self.may_stick: dict[Reservation, IsStuck] = {}
        """The reservations whose holders can tell whether they are stuck."""
        self._overdraft = overdraft
        self._cache = cache
        self._wait_s = wait_s
        self._queues: dict[IsStuck | None, _WaitQueue] = {}

    @property
    def contended(self) -> bool:
        """Whether any reservation is waiting."""
        return bool(self._queues)

    async def reserve(
        self, size: int, is_stuck: IsStuck | None = None, headroom: Callable[[], int] = lambda: 0
    ) -> "Reservation":
        """Wait for room, or raise `OverloadedError`. Work larger than the share takes all of it, and so runs alone.

        `headroom` gives the bytes that must stay free besides.
        """
        size = min(size, self.limit)
        if size and (self._queues or not self._make_room(self.limit - size - headroom())):
            await self._wait_for(size, is_stuck, headroom)
        return self.take(size, is_stuck)

    def reserve_spare(self, size: int, is_stuck: IsStuck | None = None) -> "Reservation | None":
        """Reserve for work that is not needed yet, such as reading ahead. It never waits, and leaves a quarter free."""
        if self._queues or not self._make_room(self.limit * 3 // 4 - size):
            return None
        return self.take(size, is_stuck)

    def _make_room(self, used_max: int) -> bool:
        """Take back offered memory until at most `used_max` is in use, and return whether that was enough."""
        while self.used > used_max and self.offers:
            reservation, (since, give_up) = next(iter(self.offers.items()))
            if anyio.current_time() - since < _IDLE_S:
                break
            reservation.release()
            give_up()
        return self.used <= used_max

    def take(self, size: int, is_stuck: IsStuck | None = None) -> "Reservation":
        """Account for memory that is in use already. Later reservations wait for it."""
        reservation = Reservation(self)
        reservation.resize(size)
        if is_stuck and self._overdraft:
            self.may_stick[reservation] = is_stuck
        return reservation

    async def _wait_for(self, size: int, is_stuck: IsStuck | None, headroom: Callable[[], int]) -> None:
        self.stalls += 1
        turn = self.stalls
        queue = self._queues.setdefault(is_stuck, _WaitQueue())
        queue.turns.append(turn)
        self.on_pressure()
        try:
            with anyio.move_on_after(self._wait_s):
                async with queue.front:
                    while True:
                        stuck = bool(is_stuck and is_stuck())
                        if self._may_go(turn, self.limit - size - headroom(), stuck):
                            return
                        recheck_s = _STUCK_RECHECK_S if stuck else _RECHECK_S
                        await self.changed.wait_until(anyio.current_time() + (_IDLE_S if self.offers else recheck_s))
        finally:
            queue.turns.remove(turn)
            if not queue.turns:
                del self._queues[is_stuck]
            self.changed.notify()
        raise OverloadedError(f"the memory for {self.name} ({format_size(self.limit)}) is in use; try again shortly")

    def _may_go(self, turn: int, used_max: int, stuck: bool) -> bool:
        if stuck:  # The room comes first: in an outage every queue is stuck, and each would ask all the others.
            return self._make_room(used_max) and self._is_next(turn)
        return self._is_next(turn) and self._make_room(used_max + self._held_by_stuck_work())

    def _is_next(self, turn: int) -> bool:
        """Whether all waiters that came earlier are stuck."""
        return all(is_stuck and is_stuck() for is_stuck, queue in self._queues.items() if queue.turns[0] < turn)

    def _held_by_stuck_work(self) -> int:
        return min(self._overdraft, sum(held.size for held, is_stuck in self.may_stick.items() if is_stuck()))

    def adjust(self, change: int) -> None:
        self.used += change
        if change > 0:
            self._cache.shrink()
        else:
            self.changed.notify()


class Reservation:
    """Bytes held in a share until `release`, or the end of a `with` block."""

    def __init__(self, share: Share) -> None:
        self.size = 0
        self._share = share

    def resize(self, size: int) -> None:
        """Follow the real use, without waiting."""
        self._share.adjust(size - self.size)
        self.size = size

    def offer(self, give_up: Callable[[], None]) -> None:
        """Until `withdraw`, the share may release this for others' sake. It then calls `give_up` to free the memory."""
        self.withdraw()
        self._share.offers[self] = loop_time(), give_up
        self._share.changed.notify()

    def withdraw(self) -> None:
        self._share.offers.pop(self, None)

    def release(self) -> None:
        self.withdraw()
        self._share.may_stick.pop(self, None)
        self.resize(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Budget:
    """The shares and the cache of one process, which all its tables use. Their limits never change.

    Any task on the event loop may reserve from a share, and no thread may, so there is no lock. Whoever has a
    `Reservation` must release it, and whoever adds to `held_for_readers` must take as much off again.
    """

    def __init__(self, total: int = GIB, wait_s: float = 10) -> None:
        self.total = total
        self.cache = Cache(self._cache_room)
        self.requests = Share("request bodies", total * 13 // 100, self.cache, wait_s)
        # A bucket's rows are merged as single Arrow arrays, whose offsets have 31 bits.
        self.buffers = Share("uncommitted rows", min(total * 40 // 100, 1536 * MIB), self.cache, wait_s)
        self.scans = Share("scans", total * 12 // 100, self.cache, wait_s, overdraft=total * 12 // 100)
        # One table that is stuck on storage may hold all of this share, and the others must still commit.
        self.upkeep = Share("commits and compaction", total // 4, self.cache, None, overdraft=total // 4)
        self.compactions = Share("compaction", total // 8, self.cache, None, overdraft=total // 8)
        """A compaction reserves here before it does in `upkeep`, so that half of that is always left to commits."""
        # These four have no room set aside. They push the cache out, as the others do.
        self.queries = Share("SQL queries", total // 2, self.cache, None)
        """A query takes only what the budget has free when it begins, so nobody waits for this share."""
        self.loads = Share("reads into the cache", total // 16, self.cache, wait_s, overdraft=total // 16)
        self.stagings = Share("staged rows", total // 8, self.cache, None, overdraft=total // 8)
        self.results = Share("rows on their way to readers", total // 16, self.cache, None)
        """Nobody waits for this share, so a slow reader holds nobody up. The fuller it is, the smaller batches get."""
        self.held_for_readers = 0
        """The part of `buffers` whose rows are committed, and stay in memory only because a reader has pinned them."""

    @property
    def left_to_commits(self) -> int:
        """The most of `upkeep` that can be had without waiting for a compaction."""
        return self.upkeep.limit - min(self.compactions.used, self.compactions.limit)

    @property
    def buffers_ceiling(self) -> int:
        """How far small writes may overdraw `buffers`."""
        return self.buffers.limit * 9 // 8

    @property
    def readers_crowd_writers(self) -> bool:
        """Whether slow readers hold so many committed rows in memory that writers may stall."""
        return 4 * self.held_for_readers > self.buffers.limit

    @property
    def request_bytes_max(self) -> int:
        """The largest write, as sent, decompressed or decoded."""
        return min(self.total // 8, 512 * MIB)

    @property
    def reserved(self) -> int:
        in_shares = self.requests.used + self.buffers.used + self.scans.used + self.upkeep.used + self.queries.used
        return in_shares + self.loads.used + self.stagings.used + self.results.used

    def _cache_room(self) -> int:
        return max(0, min(self.total - self.reserved, self.total * 3 // 4))
