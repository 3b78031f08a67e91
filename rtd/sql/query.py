"""One query, from its text to its last batch.

1. Parse and screen it, which tells the tables that it names.
2. Pin a view of each.
3. Run it in the small lane, to its end. Most queries are done then, and hold nothing but their result.
4. If it turns out to need more rows, time or memory than that lane has, run it again in the large lane, and stream its
   result. It reads the same views, and nobody has seen a row of the first run.

DuckDB's threads pull batches from the event loop, and the caller pulls batches from DuckDB.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import anyio
import pyarrow as pa

from rtd.budget import Reservation
from rtd.client.transport import Batches
from rtd.engine import Engine
from rtd.errors import OverloadedError, RtdError, TooLargeError
from rtd.lake.time_travel import TAG_PREFIX, format_time
from rtd.realtime import TableView
from rtd.sql.failures import OutOfMemoryError
from rtd.sql.information_schema import find_system_table
from rtd.sql.lanes import Lanes, Turn
from rtd.sql.names import find_table, folded
from rtd.sql.narrowing import plan_narrowing
from rtd.sql.parsing import Mention, Moment, Query
from rtd.sql.pushdown import DuckSource
from rtd.sql.recent import RecentQueries
from rtd.sql.sandbox import BoundQuery, Sandbox
from rtd.sql.sources import OutgrownError, Scans, ViewSource
from rtd.sql.statement import Caller, Reference, Statement, StatementError
from rtd.units import KIB, MIB, format_size

T = TypeVar("T")

# A query is small while it stays within all of these.
_SMALL_ROWS_MAX = 500_000
_SMALL_CPU_S_MAX = 0.25
_SMALL_RESULT_BYTES_MAX = MIB

_UNREFUSED_BYTES_MAX = 64 * KIB
_CHECK_INTERVAL_S = 0.05
_GIVE_WAY_AFTER_S = 0.25


@dataclass(frozen=True)
class _Pinned:
    """A query with all that it reads, which stays the same however often it is run."""

    query: Query
    values: Mapping[str, object]
    tables: Mapping[str, pa.Table | TableView]
    """The rows under each name in the query's text."""
    caller: Caller
    is_all_text: bool = False
    """Whether the statement has neither parameters nor given rows, which could make it small another time."""

    def bind(self, scans: Scans) -> BoundQuery:
        narrowings = plan_narrowing(self.query, self.tables)
        sources = {
            name: rows if isinstance(rows, pa.Table) else DuckSource(ViewSource(rows, scans, narrowings[name]))
            for name, rows in self.tables.items()
        }
        return BoundQuery(self.query.text, {name: self.values[name] for name in self.query.parameters}, sources)


class Queries:
    """Runs SELECTs. Any number of tasks on the event loop may call it at once, and cancelling a call stops DuckDB."""

    def __init__(self, engine: Engine, time_limit_s: float) -> None:
        self._engine = engine
        self._time_limit_s = time_limit_s
        self._lanes = Lanes(engine)
        self._recent = RecentQueries()

    async def describe(self, statement: Statement, caller: Caller) -> pa.Schema:
        """The columns of a query's result. The query is not run."""
        return await self._inspect(statement, caller, Sandbox.describe)

    async def explain(self, statement: Statement, caller: Caller) -> str:
        return await self._inspect(statement, caller, Sandbox.explain)

    async def _inspect(self, statement: Statement, caller: Caller, work: Callable[[Sandbox, BoundQuery], T]) -> T:
        async with AsyncExitStack() as stack:
            with self._until(anyio.current_time() + self._time_limit_s):
                pinned = await self._pin(stack, statement, caller)
                scans = Scans(self._engine.budget, 0, may_stop_early=True)
                scans.cancel()
                query = pinned.bind(scans)
                return await self._consult(caller, lambda sandbox: work(sandbox, query))

    @asynccontextmanager
    async def open(self, statement: Statement, caller: Caller) -> AsyncIterator[Batches]:
        """The streamed result of one SELECT. It may be entered, read and left in different tasks."""
        deadline = anyio.current_time() + self._time_limit_s
        async with AsyncExitStack() as stack:
            with self._until(deadline):
                pinned = await self._pin(stack, statement, caller)
                small = None if self._recent.was_large(pinned.query) else await self._run_small(pinned)
                if small is None:
                    rows = await self._run_large(stack, pinned, deadline)
                else:
                    await stack.aclose()
                    stack.enter_context(self._room_for(small))
                    rows = Batches(small.schema, _each(small.to_batches()))
            yield rows

    async def close(self) -> None:
        await self._lanes.close()

    @contextmanager
    def _until(self, deadline: float) -> Iterator[None]:
        if anyio.current_time() < deadline:
            with anyio.CancelScope(deadline=deadline):
                yield
                return
        raise TooLargeError(f"the query ran longer than the limit of {self._time_limit_s:g} s")

    # Before it runs.

    async def _consult(self, caller: Caller, work: Callable[[Sandbox], T]) -> T:
        """Have DuckDB do work that reads no rows. Only a very long text needs the large lane's memory for that."""
        with suppress(OutOfMemoryError):
            async with self._lanes.small(caller) as turn:
                return await turn.worker.call(partial(work, turn.worker.sandbox))
        async with self._lanes.large(caller) as turn:
            try:
                return await turn.worker.call(partial(work, turn.worker.sandbox))
            except OutOfMemoryError as error:
                raise _too_large(turn.worker.sandbox, error) from error

    async def _parse(self, text: str, caller: Caller) -> Query:
        if (query := self._recent.parsed(text, caller.dialect)) is None:
            query = await self._consult(caller, partial(Sandbox.parse, text=text))
            self._recent.keep(text, caller.dialect, query)
        return query

    async def _pin(self, pins: AsyncExitStack, statement: Statement, caller: Caller) -> _Pinned:
        query = await self._parse(statement.text, caller)
        values = query.values(statement.parameters)
        given: dict[Reference, pa.Table | TableView] = {(folded(name),): rows for name, rows in statement.given.items()}
        system_table = caller.system_tables or partial(find_system_table, self._engine, caller=caller)
        views: dict[tuple[str, int | str | None], TableView] = {}

        async def rows_of(mention: Mention) -> pa.Table | TableView:
            rows = given.get(tuple(map(folded, mention.reference)))
            if rows is None:
                rows = await system_table(mention.reference)
            if rows is not None:
                if mention.moment:
                    raise StatementError(f"{mention.reference[-1]} has no history for AT to read", "42809")
                return rows
            table = await find_table(self._engine, mention.reference, caller)
            if not mention.moment and table.name in statement.given:
                return statement.given[table.name]
            as_of = mention.moment and await self._as_of(mention.moment, values, caller)
            if (table.name, as_of) not in views:
                views[table.name, as_of] = await pins.enter_async_context(table.view(as_of=as_of))
            return views[table.name, as_of]

        found: dict[object, pa.Table | TableView] = {}
        tables = {}
        for mention in query.mentions:
            if (key := (mention.reference, mention.moment)) not in found:
                found[key] = await rows_of(mention)
            tables[mention.source] = found[key]
        return _Pinned(query, values, tables, caller, is_all_text=not values and not given)

    async def _as_of(self, moment: Moment, values: Mapping[str, object], caller: Caller) -> int | str:
        """Work out an AT clause, by a query of its own."""
        if moment.unit == "timestamp":
            query = await self._parse(f"SELECT epoch_us(CAST(({moment.expression}) AS TIMESTAMPTZ))", caller)
        else:
            query = await self._parse(f"SELECT ({moment.expression})", caller)
        result = None if query.mentions else await self._run_small(_Pinned(query, values, {}, caller))
        value = result[0][0].as_py() if result is not None and result.shape == (1, 1) else None
        if type(value) is int:
            return format_time(value // 1000) if moment.unit == "timestamp" else value
        if isinstance(value, str):  # Only digits are a snapshot's id, so a tag is never taken for a time.
            return value if value.isdecimal() or value.startswith(TAG_PREFIX) else TAG_PREFIX + value
        wanted = "a finite time" if moment.unit == "timestamp" else "a snapshot's id or a tag's name"
        raise StatementError(f"AT ({moment.unit.upper()} => ...) needs a constant that is {wanted}", "22023")

    # Running it.

    async def _begin(
        self, stack: AsyncExitStack, pinned: _Pinned, lane: AbstractAsyncContextManager[Turn], rows_max: float
    ) -> tuple[Turn, Scans]:
        """The stack ends DuckDB first, then the scans that it reads."""
        scans = Scans(self._engine.budget, rows_max, may_stop_early=pinned.query.may_stop_early)
        stack.push_async_callback(scans.close)
        turn = await stack.enter_async_context(lane)
        stack.callback(scans.cancel)
        return turn, scans

    async def _run_small(self, pinned: _Pinned) -> pa.Table | None:
        """The whole result, or `None` if the query is not small."""
        with suppress(OutgrownError, OutOfMemoryError):
            async with AsyncExitStack() as stack:
                turn, scans = await self._begin(stack, pinned, self._lanes.small(pinned.caller), _SMALL_ROWS_MAX)
                worker = turn.worker
                if not worker.sandbox.is_open:  # This is no part of the query's own time.
                    await worker.call(worker.sandbox.open)
                give_way_at = anyio.current_time() + _GIVE_WAY_AFTER_S
                cpu_s_max = worker.cpu_s() + _SMALL_CPU_S_MAX
                running = worker.submit(partial(_whole_result, worker.sandbox, pinned.bind(scans)))
                while not (await asyncio.wait([running], timeout=_CHECK_INTERVAL_S))[0]:
                    scans.check_size()
                    if worker.cpu_s() > cpu_s_max:
                        raise OutgrownError
                    # A table whose storage is slow must not keep other tables' queries waiting.
                    if scans.is_reading and anyio.current_time() > give_way_at and self._lanes.small_may_give_way:
                        turn.give_way()
                return await _fed_by(scans, running)
        return None

    def _room_for(self, result: pa.Table) -> Reservation:
        """A small query's result stays in memory until it is read, which a cursor may put off for minutes."""
        budget = self._engine.budget
        size = result.get_total_buffer_size()
        if size > _UNREFUSED_BYTES_MAX and budget.results.used > budget.total // 4:
            raise OverloadedError(
                "results that have not been read fill their memory; read or close some, and try again"
            )
        return budget.results.take(size)

    async def _run_large(self, stack: AsyncExitStack, pinned: _Pinned, deadline: float) -> Batches:
        """A query that runs out of memory before its first rows is tried once more, if more can be had."""
        is_greedy = False
        while True:
            async with AsyncExitStack() as run:
                lane = self._lanes.large(pinned.caller, is_greedy=is_greedy)
                turn, scans = await self._begin(run, pinned, lane, math.inf)
                sandbox = turn.worker.sandbox
                try:
                    schema = await _fed_by(scans, turn.worker.call(partial(sandbox.start, pinned.bind(scans))))
                    first = await _fed_by(scans, turn.worker.call(partial(_measured_batch, sandbox)))
                except OutOfMemoryError as error:
                    failure = _too_large(sandbox, error)
                    may_retry = not is_greedy and not error.is_of_disk
                else:
                    self._recent.note_size(pinned.query, is_large=pinned.is_all_text and scans.rows > _SMALL_ROWS_MAX)
                    # The rest goes at the reader's pace, which must not be that of other queries.
                    turn.give_way()
                    turn.follow_use()
                    run.callback(asyncio.get_running_loop().call_at(deadline, sandbox.interrupt).cancel)
                    stack.push_async_exit(run.pop_all())
                    return Batches(schema, self._stream(turn, scans, first, deadline))
            if not may_retry or not await self._lanes.wait_for_more_than(sandbox.setup.memory_bytes):
                raise failure
            is_greedy = True

    async def _stream(
        self, turn: Turn, scans: Scans, batch: pa.RecordBatch | None, deadline: float
    ) -> AsyncIterator[pa.RecordBatch]:
        sandbox = turn.worker.sandbox
        while batch is not None:
            yield batch
            with self._until(deadline):
                try:
                    batch = await _fed_by(scans, turn.worker.call(partial(_measured_batch, sandbox)))
                except OutOfMemoryError as error:
                    raise _too_large(sandbox, error) from error
            turn.follow_use()


async def _fed_by(scans: Scans, work: Awaitable[T]) -> T:
    """DuckDB keeps only the text of a scan's error, and not its type."""
    try:
        return await work
    except RtdError:
        if scans.failure:
            raise scans.failure from None
        raise


def _whole_result(sandbox: Sandbox, query: BoundQuery) -> pa.Table:
    try:
        schema = sandbox.start(query)
        batches = []
        size = 0
        while (batch := sandbox.next_batch()) is not None:
            batches.append(batch)
            size += batch.get_total_buffer_size()
            if size > _SMALL_RESULT_BYTES_MAX:
                raise OutgrownError
        return pa.Table.from_batches(batches, schema)
    finally:
        sandbox.end()


def _measured_batch(sandbox: Sandbox) -> pa.RecordBatch | None:
    batch = sandbox.next_batch()
    if batch is None:
        sandbox.end()
    sandbox.measure()
    return batch


def _too_large(sandbox: Sandbox, cause: OutOfMemoryError) -> TooLargeError:
    memory = format_size(sandbox.setup.memory_bytes)
    spill = format_size(sandbox.setup.spill_bytes)
    error = TooLargeError(
        f"the query needs more than its {memory} of memory and {spill} of disk; "
        "narrow it, or give the engine more memory"
    )
    error.__cause__ = cause
    return error


async def _each(batches: Iterable[pa.RecordBatch]) -> AsyncIterator[pa.RecordBatch]:
    for batch in batches:
        yield batch
