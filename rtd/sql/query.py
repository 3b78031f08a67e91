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
from rtd.engine import Engine, Table
from rtd.errors import InvalidInputError, NotFoundError, TooLargeError
from rtd.runtime import CORES
from rtd.sql.sandbox import Limits, Reference, Sandbox
from rtd.sql.sources import Scans, ViewDataset
from rtd.units import MIB

T = TypeVar("T")

log = logging.getLogger(__name__)

QUERIES_MAX = 2
_MEMORY_BYTES_MIN = 48 * MIB
_BYTES_PER_THREAD = 48 * MIB
_SPILL_PER_BUDGET = 4


@asynccontextmanager
async def open_query(engine: Engine, text: str, time_limit_s: float) -> AsyncIterator[Batches]:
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
        worker = _Worker(sandbox, scans, time_limit_s)
        stack.push_async_callback(worker.stop)

        await worker.call(sandbox.open)
        datasets: dict[str, ViewDataset] = {}
        views: dict[Reference, ViewDataset] = {}
        for reference in await worker.call(partial(sandbox.screen, text)):
            table = await _find_table(engine, ".".join(reference))
            if table.name not in datasets:
                datasets[table.name] = ViewDataset(await pins.enter_async_context(table.view()), scans)
            if views.setdefault(tuple(map(str.lower, reference)), datasets[table.name]) is not datasets[table.name]:
                raise InvalidInputError(f"SQL ignores case, so one query cannot read {table.name} and its namesake")
        schema = await worker.call(partial(sandbox.start, views))

        async def batches() -> AsyncIterator[pa.RecordBatch]:
            while (batch := await worker.call(sandbox.next_batch)) is not None:
                yield batch

        yield Batches(schema, batches())


async def _find_table(engine: Engine, name: str) -> Table:
    """SQL ignores case, so a name that no table has exactly may still mean one."""
    try:
        return await engine.table(name)
    except NotFoundError:
        wanted = (name.lower(), f"default.{name.lower()}")
        namesakes = [other for other in await engine.list_tables() if other.lower() in wanted]
        if len(namesakes) != 1:
            raise
        return await engine.table(namesakes[0])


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
