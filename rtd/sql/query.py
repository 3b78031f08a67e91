"""One query, from its text to its last batch.

1. Wait for a turn, and reserve DuckDB's memory from the budget.
2. Screen the query, which tells the tables that it names.
3. Pin a view of each, and show it to DuckDB under the name that the query uses.
4. Run it. DuckDB's threads pull batches from the event loop, and the caller pulls batches from DuckDB.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, TypeVar

import anyio
import pyarrow as pa

from rtd.client.transport import Batches
from rtd.engine import Engine
from rtd.errors import InvalidInputError, TooLargeError
from rtd.runtime import CORES
from rtd.sql.information_schema import find_system_table
from rtd.sql.names import find_table
from rtd.sql.sandbox import Limits, Sandbox
from rtd.sql.sources import Scans, ViewDataset
from rtd.sql.statement import Caller, Reference, Statement
from rtd.units import MIB

T = TypeVar("T")

log = logging.getLogger(__name__)

QUERIES_MAX = 2
_MEMORY_BYTES_MIN = 48 * MIB
_BYTES_PER_THREAD = 48 * MIB
_SPILL_PER_BUDGET = 4


class Queries:
    """Runs SELECTs. Any number of tasks on the event loop may call it at once."""

    def __init__(self, engine: Engine, time_limit_s: float) -> None:
        self._engine = engine
        self._time_limit_s = time_limit_s

    async def describe(self, statement: Statement, caller: Caller) -> pa.Schema:
        """The columns of a query's result. The query is not run."""
        async with self.open(statement, caller) as rows:  # SKELETON: this starts the query.
            return rows.schema

    async def close(self) -> None:
        pass

    @asynccontextmanager
    async def open(self, statement: Statement, caller: Caller) -> AsyncIterator[Batches]:
        """The streamed result of one SELECT. It may be entered, read and left in different tasks."""
        engine = self._engine
        async with AsyncExitStack() as stack:
            share = engine.budget.queries
            reserved = stack.enter_context(await share.reserve(share.limit // QUERIES_MAX))
            limits = Limits(
                memory_bytes=max(reserved.size, _MEMORY_BYTES_MIN),
                threads=max(1, min(CORES, reserved.size // _BYTES_PER_THREAD)),
                spill_root=engine.settings.state_dir / "sql-spill",
                spill_bytes=engine.budget.total * _SPILL_PER_BUDGET,
            )
            # These end in reverse order: DuckDB first, then the scans that it reads, then the views that they scan.
            pins = await stack.enter_async_context(AsyncExitStack())
            scans = Scans(engine.budget)
            stack.push_async_callback(scans.close)
            sandbox = Sandbox(limits)
            worker = _Worker(sandbox, scans, self._time_limit_s)
            stack.push_async_callback(worker.stop)

            await worker.call(partial(sandbox.open, caller.dialect, caller.time_zone))
            datasets: dict[str, ViewDataset] = {}
            views: dict[Reference, object] = {}
            system_table = caller.system_tables or partial(find_system_table, engine, caller=caller)
            for reference in await worker.call(partial(sandbox.screen, statement.text)):
                if len(reference) == 1 and (given := statement.given.get(reference[0])) is not None:
                    views[reference] = given if isinstance(given, pa.Table) else ViewDataset(given, scans)
                    continue
                if (rows := await system_table(reference)) is not None:
                    views[tuple(map(str.lower, reference))] = rows
                    continue
                table = await find_table(engine, reference, caller)
                if table.name not in datasets:
                    datasets[table.name] = ViewDataset(await pins.enter_async_context(table.view()), scans)
                dataset = datasets[table.name]
                if views.setdefault(tuple(map(str.lower, reference)), dataset) is not dataset:
                    raise InvalidInputError(f"SQL ignores case, so one query cannot read {table.name} and its namesake")
            schema = await worker.call(partial(sandbox.start, views, statement.parameters))

            async def batches() -> AsyncIterator[pa.RecordBatch]:
                while (batch := await worker.call(sandbox.next_batch)) is not None:
                    yield batch

            yield Batches(schema, batches())


class _Worker:
    """The query's own thread. It waits for scans, so in a shared pool it could take the thread that they need.

    Its methods run on the event loop, one call at a time. `_unawaited` is the work that a caller gave up waiting for.
    """

    def __init__(self, sandbox: Sandbox, scans: Scans, time_limit_s: float) -> None:
        self._sandbox = sandbox
        self._scans = scans
        self._time_limit_s = time_limit_s
        self._loop = asyncio.get_running_loop()
        self._deadline = self._loop.time() + time_limit_s
        self._thread = ThreadPoolExecutor(1, "rtd-sql")
        self._unawaited: asyncio.Future[Any] | None = None

    async def call(self, work: Callable[[], T]) -> T:
        if (left_s := self._deadline - self._loop.time()) > 0:
            running = self._loop.run_in_executor(self._thread, work)
            self._unawaited = running
            await asyncio.wait([running], timeout=left_s)
            if running.done():
                self._unawaited = None
                # DuckDB keeps only the text of a scan's error, and not its type.
                if running.exception() and self._scans.failure:
                    raise self._scans.failure
                return running.result()
        raise TooLargeError(f"the query ran longer than the limit of {self._time_limit_s:g} s")

    async def stop(self) -> None:
        with anyio.CancelScope(shield=True):
            self._scans.cancel()
            if self._unawaited is not None:
                # An interrupt that comes between two statements is lost, so it is repeated.
                while not self._unawaited.done():
                    self._sandbox.interrupt()
                    await asyncio.wait([self._unawaited], timeout=0.05)
                log.debug("stopped a query", exc_info=self._unawaited.exception())
            try:
                await self._loop.run_in_executor(self._thread, self._sandbox.close)
            finally:
                self._thread.shutdown(wait=False)
