"""The watch on the catalog, for all that the stream is silent about."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import anyio
from psycopg import errors

from rtd.runtime import Runtime
from rtd.sources.postgres.catalog import Interest, Look, ask
from rtd.sources.postgres.connection import Connection, query
from rtd.tasks import Signal

_PAUSE_S_MIN = 0.5
_PAUSE_S_MAX = 4.0
_PAUSES_PER_LOOK = 200
_UNSEEN_PAUSE_S = 0.02
# The LSN is read first. A transaction that was committed before it has then left no row in an empty file.
_EMPTY = """
    SELECT lsn FROM (SELECT (pg_current_wal_insert_lsn() - '0/0')::int8 AS lsn OFFSET 0) now
    WHERE NOT EXISTS (SELECT FROM unnest(%s::oid[]) part WHERE lsn > 0 AND pg_relation_size(part) IS DISTINCT FROM 0)
"""


def pause_after(look_s: float) -> float:
    """A look and the review after it cost about the same. They take a hundredth of the time, if that is enough."""
    return min(max(_PAUSES_PER_LOOK * look_s, _PAUSE_S_MIN), _PAUSE_S_MAX)


@dataclass(frozen=True)
class Sighting:
    """A look of the watch."""

    number: int
    look: Look
    stream_end: int
    """How far the stream had been applied when the look began."""


class CatalogWatch:
    """Looks at the catalog now and then, and at once if a task asks. Only `run` and `look` change it.

    Looks have a connection of their own, so that nothing which waits for a lock can delay them.
    """

    latest: Sighting

    def __init__(
        self, runtime: Runtime, connection: Connection, admin: Connection, interest: Callable[[], Interest]
    ) -> None:
        self.stream_end = 0
        """Whoever follows the slot sets this."""
        self.begun = 0
        """The number of the latest look that has begun."""
        self._runtime = runtime
        self._connection = connection
        self._admin = admin
        self._interest = interest
        self._earlier: Look | None = None
        self._wanted = 0
        self._asked = Signal()
        self._looked = Signal()

    async def run(self) -> None:
        look_s = 0.0
        while True:
            if self._wanted <= self.begun:
                await self._asked.wait_until(anyio.current_time() + pause_after(look_s))
            began = anyio.current_time()
            await self.look()
            look_s = anyio.current_time() - began

    async def look(self) -> Look:
        """Only `run` may call this, once it has started."""
        self.begun += 1
        stream_end = self.stream_end
        answer = await ask(self._connection, self._interest())
        self._earlier = await self._runtime.compute(partial(answer.parse, self._earlier), len(answer.catalog) // 8)
        self.latest = Sighting(self.begun, self._earlier, stream_end)
        self._looked.notify()
        return self._earlier

    async def after(self, number: int) -> Sighting:
        """Wait for a look that is later than this one."""
        while self.latest.number <= number:
            await self._looked.wait()
        return self.latest

    def hurry(self) -> None:
        """Have a look begin as soon as it can."""
        self._wanted = self.begun + 1
        self._asked.notify()

    async def fresh(self) -> Sighting:
        """A look that begins after this call."""
        self.hurry()
        return await self.after(self.begun)

    async def seeing(self, xids: Collection[int]) -> Sighting:
        """A look that shows these transactions. The stream can have one a moment before other sessions see it."""
        sighting = self.latest
        is_first = True
        while not all(map(sighting.look.sees, xids)):
            await anyio.sleep(0 if is_first else _UNSEEN_PAUSE_S)
            sighting = await self.fresh()
            is_first = False
        return sighting

    async def found_empty(self, oids: list[int]) -> int | None:
        """An LSN after which these tables were all found empty, if they are."""
        try:
            found = await query(self._admin, _EMPTY, [oids])
        except errors.LockNotAvailable:
            return None
        return found[0].lsn if found else None
