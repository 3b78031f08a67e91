"""A buffer that turns single rows into batches."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Self

from rtd.errors import InvalidInputError
from rtd.format.kinds import KIND_COLUMN

Row = dict[str, Any]
OnRefused = Callable[[Row, InvalidInputError], object]


class BufferedWriter:
    """Rows land in order. They are durable once `flush` returns or the `async with` block ends, and not before.

    A failed write ends the writer: every later call raises its error, and `unsent` keeps the rows. Only a row that
    `on_refused` has taken is given up. One task sends, and it alone takes rows from the front of `unsent`.
    """

    unsent: list[Row]
    """The rows that have not been acknowledged."""

    def __init__(
        self,
        write: Callable[[list[Row]], Awaitable[object]],
        rows_max: int,
        delay_s: float,
        on_refused: OnRefused | None,
    ) -> None:
        if rows_max < 1 or delay_s < 0:
            raise InvalidInputError("rows_max must be at least 1, and delay_s at least 0")
        self.unsent = []
        self._write = write
        self._rows_max = rows_max
        self._delay_s = delay_s
        self._on_refused = on_refused
        self._accepted = 0
        self._finished = 0
        self._failure: Exception | None = None
        self._has_rows = asyncio.Event()
        self._urgent = asyncio.Event()
        self._sent = asyncio.Event()
        self._sender: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        # One task does all the sending, so a caller who is cancelled cannot leave a batch in doubt.
        self._sender = asyncio.create_task(self._keep_sending())
        return self

    async def __aexit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        try:
            if error is None or (isinstance(error, Exception) and error is not self._failure):
                await self.flush()
        finally:
            sender = self._sender
            self._sender = None
            self._sent.set()
            if sender is not None:
                sender.cancel()
                await asyncio.wait([sender])

    async def write(self, row: Mapping[str, Any]) -> None:
        """Add a row. This waits only while one full batch is on its way and the next is full too."""
        self._check()
        while len(self.unsent) >= 2 * self._rows_max:
            await self._wait_for_a_batch()
        self.unsent.append(dict(row))
        self._accepted += 1
        self._has_rows.set()
        if len(self.unsent) % self._rows_max == 0:
            self._urgent.set()
            await asyncio.sleep(0)

    async def delete(self, key: Mapping[str, Any]) -> None:
        await self.write({**key, KIND_COLUMN: "-D"})

    async def flush(self) -> None:
        """Return once every row added so far is durable."""
        self._check()
        goal = self._accepted
        while self._finished < goal:
            await self._wait_for_a_batch()

    def _check(self) -> None:
        if self._failure is not None:
            raise self._failure
        if self._sender is None:
            raise RuntimeError("the writer is not open; use it inside `async with`")

    async def _wait_for_a_batch(self) -> None:
        self._urgent.set()
        await self._sent.wait()
        self._check()

    async def _keep_sending(self) -> None:
        while self._failure is None:
            await self._has_rows.wait()
            if len(self.unsent) < self._rows_max:
                timer = asyncio.get_running_loop().call_later(self._delay_s, self._urgent.set)
                await self._urgent.wait()
                timer.cancel()
            self._urgent.clear()
            try:
                await self._send(min(len(self.unsent), self._rows_max))
            except Exception as error:
                self._failure = error
            if not self.unsent:
                self._has_rows.clear()
                self._urgent.clear()
            sent = self._sent
            self._sent = asyncio.Event()
            sent.set()

    async def _send(self, count: int) -> None:
        """Send the first rows. A refused write keeps nothing, so its halves are sent in turn to find the bad rows."""
        rows = self.unsent[:count]
        if any(KIND_COLUMN in row for row in rows):
            rows = [{KIND_COLUMN: "+I", **row} for row in rows]
        try:
            await self._write(rows)
        except InvalidInputError as refusal:
            if self._on_refused is None:
                raise
            if count > 1:
                await self._send(count // 2)
                await self._send(count - count // 2)
                return
            if inspect.isawaitable(handling := self._on_refused(self.unsent[0], refusal)):
                await handling
        del self.unsent[:count]
        self._finished += count
