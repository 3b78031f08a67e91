"""Which request bodies may hold memory, and which must wait.

A body's declared length is reserved before it is read. What it needs beyond that shows only on the way: a chunked
body keeps coming, a compressed one swells. If requests waited for that while holding their first part, they could all
wait for each other. So they grow without waiting while the share has room, and when it has none, one of them at a time
may overdraw it. That one waits for no memory, so it always finishes and lets the next go on.

One large body can fill the share for as long as it takes to arrive. Small bodies therefore have a fixed allowance on
top of it, within which they never wait.
"""

import anyio

from rtd.budget import Reservation, Share
from rtd.errors import OverloadedError
from rtd.units import MIB

_SMALL_BYTES_MAX = 2 * MIB
_ALLOWANCE_BYTES_MAX = 16 * MIB


class BodyMemory:
    """What all bodies share. Only a `Holding` changes it, on the event loop."""

    def __init__(self, share: Share, wait_s: float) -> None:
        self.share = share
        self.wait_s = wait_s
        self.overdraft = anyio.Semaphore(1)
        self.allowance_left = min(share.limit // 4, _ALLOWANCE_BYTES_MAX)


class Holding:
    """The memory of one body, until its request calls `resize(0)`."""

    def __init__(self, memory: BodyMemory) -> None:
        self._memory = memory
        self._reservation = Reservation(memory.share)
        self._from_allowance = 0
        self._overdrawn = False

    @property
    def size(self) -> int:
        return self._reservation.size

    async def reserve(self, size: int) -> None:
        """The first bytes. Nothing is held yet, so this can wait its turn."""
        if not self._take_allowance(size):
            self._reservation = await self._memory.share.reserve(size)

    async def grow(self, size: int) -> None:
        share = self._memory.share
        if self._take_allowance(size):
            return
        if not self._overdrawn and share.used - self.size + size > share.limit:
            with anyio.move_on_after(self._memory.wait_s):
                await self._memory.overdraft.acquire()
                self._overdrawn = True
            if not self._overdrawn:
                raise OverloadedError(f"the memory for {share.name} is in use; try again shortly")
        self.resize(size)

    def resize(self, size: int) -> None:
        """Follow the real use, without waiting."""
        memory = self._memory
        self._reservation.resize(size)
        if self._from_allowance:
            kept = min(size, self._from_allowance) if size <= _SMALL_BYTES_MAX else 0
            memory.allowance_left += self._from_allowance - kept
            self._from_allowance = kept
        if self._overdrawn and (not size or memory.share.used <= memory.share.limit):
            self._overdrawn = False
            memory.overdraft.release()

    def _take_allowance(self, size: int) -> bool:
        more = size - self._from_allowance
        if size > _SMALL_BYTES_MAX or more > self._memory.allowance_left:
            return False
        self._memory.allowance_left -= more
        self._from_allowance = size
        self._reservation.resize(size)
        return True
