"""Keeping a table's writes waiting, for a revision that they would otherwise overtake again and again."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from rtd.errors import OverloadedError
from rtd.tasks import Signal


class WriteHold:
    """Any task on the event loop may wait at it, and only the revision that has the table's turn holds it."""

    def __init__(self, table: str, wait_s: float) -> None:
        self.is_held = False
        self._table = table
        self._wait_s = wait_s
        self._waiting = 0
        self._released = Signal()

    @asynccontextmanager
    async def holding(self) -> AsyncIterator[None]:
        """The writes that the last hold has kept waiting go first, so that a row of revisions starves none."""
        while self._waiting:
            await anyio.lowlevel.checkpoint()
        self.is_held = True
        try:
            yield
        finally:
            self.is_held = False
            self._released.notify()

    async def wait(self) -> None:
        self._waiting += 1
        try:
            if not await self._released.wait_until(anyio.current_time() + self._wait_s):
                raise OverloadedError(f"a long change to {self._table} keeps its writes waiting; try again shortly")
        finally:
            self._waiting -= 1
