"""The engine: one task group that owns every running table."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

import anyio
from anyio.abc import TaskGroup

from rtd.backend import Backend, open_backend
from rtd.backoff import Backoff, RetryPolicy
from rtd.budget import Budget
from rtd.engine import reporting
from rtd.engine.monitor import BRIEFLY_S, Part
from rtd.engine.ownership import Inherited, check_free
from rtd.engine.reporting import KnownTable, TableStatistics
from rtd.engine.roster import Roster
from rtd.engine.running import RunningTable
from rtd.engine.settings import EngineSettings
from rtd.engine.shared import Shared
from rtd.engine.state import Closed, Dropped, Recovering
from rtd.engine.table import Table
from rtd.errors import (
    CorruptionError,
    InvalidInputError,
    NotFoundError,
    RtdError,
    UnavailableError,
    UnsupportedError,
)
from rtd.format.definition import TableDefinition
from rtd.lake.catalog import Catalog, full_name
from rtd.lake.storage import StorageFullError
from rtd.lake.versions import VersionSet
from rtd.runtime import Runtime
from rtd.tasks import map_concurrently, task_group
from rtd.wal import Disk, LogLimits, open_logs

log = logging.getLogger(__name__)

_REOPENS = RetryPolicy(1.0, 5.0)
_PRUNE_INTERVAL_S = 30.0
_STUCK_S = 5.0
_TABLES_AT_ONCE = 4


@asynccontextmanager
async def open_engine(
    settings: EngineSettings,
    *,
    runtime: Runtime | None = None,
    disk: Disk | None = None,
    backend: Backend | None = None,
) -> AsyncIterator["Engine"]:
    """Lock the state directory and start recovering. Leaving commits and releases every table, even if cancelled."""
    runtime = runtime or Runtime()
    budget = Budget(settings.memory_bytes, settings.write_wait_s)
    limits = LogLimits(settings.log_bytes_max, settings.changes_retention_s, settings.write_wait_s)
    async with AsyncExitStack() as stack:
        logs = await stack.enter_async_context(open_logs(settings.state_dir.absolute(), limits, runtime, budget, disk))
        logged = sorted({name.table for name in await logs.names()})
        try:
            backend = backend or await stack.enter_async_context(
                open_backend(settings.warehouse, settings.storage_options)
            )
        except (ValueError, OSError) as error:
            raise InvalidInputError(f"cannot open the warehouse: {error}") from error
        catalog = Catalog(backend, runtime, budget)
        try:
            await catalog.probe()
        except StorageFullError as error:
            log.warning("%s; starting all the same, so that reads can go on", error)
        async with task_group() as tasks:
            engine = Engine(Shared(settings, runtime, budget, logs), catalog, tasks, logged)
            try:
                yield engine
            finally:
                with anyio.CancelScope(shield=True):
                    await engine.stop()
                tasks.cancel_scope.cancel()


class Engine:
    """Tables with a log are opened at the start, and any other when it is first used.

    Opening, creating and dropping a table happen under the lock of its name. A table that closes itself for lack of
    use stays known, at the cost of its schema, so that its handles, counters and ownership last.
    """

    def __init__(self, shared: Shared, catalog: Catalog, tasks: TaskGroup, logged: list[str]) -> None:
        self.settings = shared.settings
        self.runtime = shared.runtime
        self.budget = shared.budget
        self.state_id = shared.logs.id
        self.left_uncommitted: list[str] = []
        """The tables whose last commit failed at the stop."""
        self._shared = shared
        self._logs = shared.logs
        self._catalog = catalog
        self._tasks = tasks
        self._known: dict[str, RunningTable] = {}
        self._handles: dict[str, Table] = {}
        self._unopened: dict[str, str] = {}
        self._roster = Roster()
        self._locks: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()
        self._recovered = anyio.Event()
        self._is_stopping = False
        shared.budget.buffers.on_pressure = self._relieve
        shared.logs.space.on_pressure = self._relieve
        tasks.start_soon(self._recover, logged)
        tasks.start_soon(self._prune_history)

    @property
    def is_recovered(self) -> bool:
        return self._recovered.is_set()

    @property
    def log_stalls(self) -> int:
        return self._logs.space.stalls

    async def recovered(self) -> None:
        """Wait until every table with a log has been replayed and committed, or has failed to be."""
        await self._recovered.wait()

    def problems(self) -> dict[str, str]:
        found = {running.name: reporting.problem(running) for running in self._open_tables()}
        return self._unopened | {name: problem for name, problem in found.items() if problem}

    def report_slow_client(self, table: str, problem: str) -> None:
        if running := self._find(table):
            running.monitor.report(Part.CLIENT, problem, BRIEFLY_S)

    def statistics(self) -> list[TableStatistics]:
        return [reporting.statistics(running) for running in self._open_tables()]

    async def describe_if_open(self, name: str) -> dict[str, Any] | None:
        """A description from memory. It does not count as a use, so it neither opens a table nor keeps one open."""
        running = self._find(name)
        if running is None or isinstance(running.state.lifecycle, Closed):
            return None
        return await reporting.describe(running)

    @property
    def is_listed(self) -> bool:
        """Whether `list_tables` has succeeded in this run. Until then `known_tables` lacks those that nobody used."""
        return self._roster.is_listed

    def known_tables(self) -> list[KnownTable]:
        """Open or not, without a request to storage. What others have made or dropped shows after `list_tables`."""
        written = {name: running.monitor.counters.rows_written for name, running in self._known.items()}
        unreadable = self._roster.unreadable
        return [KnownTable(name, written.get(name, 0), unreadable.get(name)) for name in sorted(self._roster.names)]

    def _open_tables(self) -> list[RunningTable]:
        return [
            running for _, running in sorted(self._known.items()) if not isinstance(running.state.lifecycle, Closed)
        ]

    async def list_tables(self) -> list[str]:
        return sorted(await self._roster.relist(self._catalog.names))

    async def create_table(self, name: str, definition: TableDefinition) -> bool:
        """Whether the table is new. One that exists must be as the definition says."""
        name = full_name(name)
        async with self._lock(name):
            created = await self._catalog.create(name, definition)
            self._roster.note_present(name)
            if created and name in self._known:
                await self._known[name].abort(Dropped(by_another=True))
            return created

    async def table(self, name: str) -> Table:
        running = self._find(name)
        if running is None or isinstance(running.state.lifecycle, Closed):
            name = full_name(name)
            async with self._lock(name):
                running = await self._open(name)
        return self._handles[running.name]

    async def drop_table(self, name: str) -> None:
        name = full_name(name)
        async with self._lock(name):
            running = await self._droppable(name)
            try:
                await self._drop(name, running)
            except BaseException:
                # Opening it either finishes the drop or brings the table back, whichever the marker says.
                self._tasks.start_soon(self._keep_opening, name)
                raise

    async def _drop(self, name: str, running: RunningTable | None) -> None:
        await self._logs.note_drop(name)
        with anyio.CancelScope(shield=True):
            # The table stops first, so that no commit can bring back a part of it. Its log stays until the marker.
            if running:
                await running.abort(Dropped(by_another=False))
            await self._catalog.begin_drop(name)
            self._roster.note_gone(name)
            self._unopened.pop(name, None)
            await self._logs.remove(name)
        await self._catalog.finish_drop(name)
        await self._logs.finish_drop(name)

    async def _droppable(self, name: str) -> RunningTable | None:
        try:
            running = await self._open(name)
        except (UnsupportedError, CorruptionError) as error:
            log.warning("dropping a table that cannot be read: %s", error)
            return None
        await self._handles[name].describe()  # This has the watcher look at who owns the table, unless it is failing.
        check_free(running.state.ownership, name)
        return running

    def _find(self, name: str) -> RunningTable | None:
        return self._known.get(name) or self._known.get(f"default.{name}")

    def _lock(self, name: str) -> anyio.Lock:
        return self._locks.setdefault(name, anyio.Lock(fast_acquire=True))

    async def _open(self, name: str) -> RunningTable:
        running = self._known.get(name)
        if running and isinstance(running.state.lifecycle, Closed):
            with suppress(NotFoundError):  # It was dropped while it was closed, and the name may be a new table's.
                await self._handles[name].describe()
        if name not in self._known:
            versions = await self._load(name)
            if self._is_stopping:
                raise UnavailableError("the daemon is stopping")
            self._known[name] = RunningTable(versions, self._shared, self._tasks, self._forget)
            self._handles[name] = Table(self._known[name])
        return self._known[name]

    async def _load(self, name: str) -> VersionSet:
        try:
            versions = await self._catalog.open(name)
        except NotFoundError:
            self._roster.note_gone(name)
            raise
        except RtdError as error:
            # While storage is down, a misspelt name fails just as a table does.
            if name in self._roster.names or not isinstance(error, UnavailableError):
                self._roster.note_unreadable(name, str(error))
            raise
        self._roster.note_present(name)
        return versions

    def _forget(self, running: RunningTable) -> None:
        del self._known[running.name]
        del self._handles[running.name]
        if running.state.lifecycle == Dropped(by_another=True) and not self._is_stopping:
            self._tasks.start_soon(self._keep_opening, running.name)

    async def _recover(self, names: list[str]) -> None:
        async def recover(name: str) -> None:
            if not await self._open_logged(name):
                self._tasks.start_soon(self._keep_opening, name)

        await map_concurrently(recover, names, _TABLES_AT_ONCE)
        self._recovered.set()

    async def _keep_opening(self, name: str) -> None:
        backoff = Backoff(_REOPENS, self.runtime.random)
        while not await self._open_logged(name):
            await backoff.pause()

    async def _open_logged(self, name: str) -> bool:
        """Open a table that has a log here, or set the log aside if the table is gone. Returns whether it could."""
        try:
            async with self._lock(name):
                try:
                    running = await self._open(name)
                except NotFoundError:
                    for log_name in await self._logs.names(name):
                        await self._logs.set_aside(log_name, "the warehouse has no such table")
                    running = None
        except Exception as error:
            is_expected = isinstance(error, RtdError | OSError)
            log.error("cannot open table %s, which has a log here: %s", name, error, exc_info=not is_expected)
            self._unopened[name] = str(error)
            return False
        self._unopened.pop(name, None)
        if running:
            await _until_recovered(running)
        return True

    async def _prune_history(self) -> None:
        while True:
            await self._logs.space.prune()
            await anyio.sleep(_PRUNE_INTERVAL_S)

    def _relieve(self) -> None:
        for running in self._known.values():
            if (session := running.state.session) and session.stages:
                session.stages.committer.note_pressure()

    async def stop(self) -> None:
        self._is_stopping = True
        tables = list(self._known.values())
        clean = await map_concurrently(RunningTable.stop, tables, len(tables))
        self.left_uncommitted += [table.name for table, is_clean in zip(tables, clean, strict=True) if not is_clean]


async def _until_recovered(running: RunningTable) -> None:
    """Wait until a table is served under a tenure of this run, or has a problem: its commit would try for ever."""

    def is_under_way() -> bool:
        state = running.state
        session = state.session
        is_claiming = session and session.stages and isinstance(state.ownership, Inherited)
        return bool(is_claiming or isinstance(state.lifecycle, Recovering)) and not running.monitor.problems()

    while True:
        with anyio.move_on_after(_STUCK_S):
            while is_under_way():
                await running.monitor.changed.wait()
            return
        if running.versions.files.storage.fault:
            return
