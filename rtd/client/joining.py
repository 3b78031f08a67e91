"""Joining concurrent small calls into one request, without ever holding a call back for a timer.

Calls are joined when they are made in the same turn of the event loop, or while earlier requests are under way. Only
rows whose values have one reading are joined, so no call can change how another's are read. If the joined request is
refused, each caller sends its own, and so gets its own result or its own error.
"""

import asyncio
import copy
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Generic, TypeVar

import pyarrow as pa

from rtd.client.schemas import PlainRows
from rtd.client.session import Session
from rtd.client.transport import Document, WriteResult
from rtd.errors import InvalidInputError, RtdError, UnavailableError
from rtd.units import KIB

R = TypeVar("R")

# A joined request is converted on the event loop, and should fit in a message of the table's stream.
_ROWS_MAX = 512
_BYTES_MAX = 96 * KIB
# After this many calls without company, the next does not spend a turn of the event loop on looking for any.
_LONE_CALLS_MAX = 16
# A cold lookup can take long, and should not hold up all that come after it.
_LOOKUPS_AT_ONCE = 4


@dataclass(slots=True, eq=False)
class _WaitingCall(Generic[R]):
    rows: PlainRows
    answer: asyncio.Future[R | None]
    request: "_JoinedRequest | None" = None


@dataclass(slots=True, eq=False)
class _JoinedRequest:
    task: asyncio.Task[object]
    callers: int
    """How many callers are still waiting for it."""


class Joiner(Generic[R]):
    """The calls of one kind to one table. It lives on the session's event loop, and needs no lock.

    `send` makes one request for several calls. It returns a result for each, or None if they must go one by one.
    A call that is alone is sent by its caller. A joined request is sent by a task of the session's, so that no caller's
    cancellation harms the others, and is given up only when all its callers have left. The queue holds one call for
    each caller that is waiting, so the callers bound it.
    """

    def __init__(
        self,
        session: Session,
        send: Callable[[Sequence[PlainRows]], Awaitable[Sequence[R] | None]],
        requests_max: int,
    ) -> None:
        self._session = session
        self._send = send
        self._free_slots = requests_max
        self._waiting: deque[_WaitingCall[R]] = deque()
        self._lone_calls = 0
        """How many calls there have been since one overlapped with another."""
        self._open_calls = 0

    async def call(self, rows: PlainRows) -> R | None:
        """The call's own result, or None if nothing of it was kept and the caller should send it alone."""
        if rows.size > _BYTES_MAX:
            return None
        call: _WaitingCall[R] = _WaitingCall(rows, self._session.loop.create_future())
        self._waiting.append(call)
        self._lone_calls = 0 if self._open_calls else self._lone_calls + 1
        self._open_calls += 1
        try:
            if self._free_slots and len(self._waiting) == 1:
                self._free_slots -= 1
                try:
                    if self._lone_calls <= _LONE_CALLS_MAX:
                        await asyncio.sleep(0)  # The tasks that are ready to run get their chance to join.
                    if len(self._waiting) == 1 and self._waiting[0] is call:
                        self._waiting.clear()
                        results = await self._send([rows])
                        return None if results is None else results[0]
                except asyncio.CancelledError:
                    call.answer.cancel()
                    raise
                finally:
                    self._free_slots += 1
                    self._start_requests()
            return await call.answer
        except asyncio.CancelledError:
            if call.request is not None:
                call.request.callers -= 1
                if not call.request.callers:
                    call.request.task.cancel()
            raise
        finally:
            self._open_calls -= 1

    def _start_requests(self) -> None:
        while self._waiting and self._free_slots:
            if calls := self._take_calls():
                self._start_request(calls)

    def _take_calls(self) -> list[_WaitingCall[R]]:
        calls: list[_WaitingCall[R]] = []
        shape = self._waiting[0].rows.shape
        count = 0
        size = 0
        while self._waiting:
            call = self._waiting[0]
            if not call.answer.cancelled():
                count += len(call.rows.values)
                size += call.rows.size
                if call.rows.shape is not shape or count > _ROWS_MAX or size > _BYTES_MAX:
                    break
                calls.append(call)
            self._waiting.popleft()
        return calls

    def _start_request(self, calls: list[_WaitingCall[R]]) -> None:
        def finish(_: object) -> None:
            for call in calls:
                if not call.answer.done():
                    call.answer.set_exception(
                        UnavailableError("the database was closed during the call; a write may or may not have landed")
                    )
            self._free_slots += 1
            self._start_requests()

        task = self._session.start(self._answer(calls))
        # The callers that it wakes run before this does, so their next calls are in time for the next request.
        task.add_done_callback(finish)
        self._free_slots -= 1
        request = _JoinedRequest(task, len(calls))
        for call in calls:
            call.request = request

    async def _answer(self, calls: list[_WaitingCall[R]]) -> None:
        try:
            results = await self._send([call.rows for call in calls])
        except Exception as error:
            for call in calls:
                if not call.answer.done():
                    own = copy.copy(error)  # Raising adds to an error's traceback, so callers cannot share one.
                    own.__cause__ = error
                    call.answer.set_exception(own)
        else:
            for number, call in enumerate(calls):
                if not call.answer.done():
                    call.answer.set_result(None if results is None else results[number])


class SmallCalls:
    """The joiners of one table. Writes go one request at a time, which makes the requests as large as they can be."""

    def __init__(self, session: Session, table: str) -> None:
        self._session = session
        self._table = table
        self.writes = Joiner(session, partial(self._write, delete=False), 1)
        self.deletes = Joiner(session, partial(self._write, delete=True), 1)
        self.gets = Joiner(session, self._get, _LOOKUPS_AT_ONCE)
        self.lookups = Joiner(session, self._look_up, _LOOKUPS_AT_ONCE)

    async def _write(self, calls: Sequence[PlainRows], *, delete: bool) -> list[WriteResult] | None:
        """The calls share one producer and sequence, so a retry repeats all of them or none."""
        if (batch := _joined(calls)) is None:
            return None
        try:
            offset = await self._session.write(self._table, batch, delete=delete) - batch.num_rows
        except InvalidInputError:
            return None
        results = []
        for call in calls:
            offset += len(call.values)
            results.append(WriteResult(len(call.values), offset, False))
        return results

    async def _get(self, calls: Sequence[PlainRows]) -> list[list[Document]] | None:
        """For each call, a list that holds its row if that exists."""
        if len(calls) == 1:
            try:
                rows = await self._session.transport.get(self._table, calls[0].values[0])
            except RtdError:
                return None
            if rows is not None:
                return [rows]
        if (found := await self._find(calls)) is None:
            return None
        rows = found.to_pylist()
        if len(calls) == 1:
            return [rows]
        if (shares := _share_out(rows, calls)) is None:
            return None
        # Callers who asked for the same key each get a row of their own, which they are free to change.
        if sum(map(len, shares)) > len(rows):
            return [[copy.deepcopy(rows[position]) for position in share] for share in shares]
        return [[rows[position] for position in share] for share in shares]

    async def _look_up(self, calls: Sequence[PlainRows]) -> list[pa.Table] | None:
        if (found := await self._find(calls)) is None:
            return None
        if len(calls) == 1:
            return [found]
        keys = found.select([name for name in found.schema.names if name in calls[0].values[0]])
        if (shares := _share_out(keys.to_pylist(), calls)) is None:
            return None
        return [found.take(pa.array(share, pa.int64())) for share in shares]

    async def _find(self, calls: Sequence[PlainRows]) -> pa.Table | None:
        if (keys := _joined(calls)) is None:
            return None
        try:
            return await self._session.transport.lookup(self._table, keys)
        except RtdError:
            # It may be one key's file that fails. Each caller tries again alone, and gets the error if it is its own.
            return None


def _joined(calls: Sequence[PlainRows]) -> pa.RecordBatch | None:
    return calls[0].shape.joined([row for call in calls for row in call.values])


def _share_out(rows: list[Document], calls: Sequence[PlainRows]) -> list[list[int]] | None:
    """The positions of each call's rows.

    None if the rows do not match the keys, as when the table has been made again with other columns.
    """
    key_of = itemgetter(*calls[0].values[0])
    try:
        position_of = {key_of(row): position for position, row in enumerate(rows)}
    except (KeyError, TypeError):
        return None
    shares = [
        [position_of[key] for key in dict.fromkeys(map(key_of, call.values)) if key in position_of] for call in calls
    ]
    return shares if len(set(chain.from_iterable(shares))) == len(rows) else None
