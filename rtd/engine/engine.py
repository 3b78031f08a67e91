"""The engine: it opens, creates and drops tables, and its one task group owns all of their tasks."""

import logging
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

import anyio
import pyarrow as pa
from anyio.abc import TaskGroup

from rtd.backend import Backend, open_backend
from rtd.backoff import Backoff, RetryPolicy
from rtd.budget import Budget
from rtd.engine import reporting
from rtd.engine.defaults import with_defaults
from rtd.engine.directory import Directory
from rtd.engine.filling import fill
from rtd.engine.lifecycle import Dropped, Recovering
from rtd.engine.monitor import BRIEFLY_S, Component
from rtd.engine.ownership import Inherited, check_free
from rtd.engine.publisher import needs_publishing
from rtd.engine.roster import Roster
from rtd.engine.running import RunningTable
from rtd.engine.scheduler import Scheduler
from rtd.engine.settings import EngineSettings, Shared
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
from rtd.format.options import TableOptions
from rtd.lake.catalog import Catalog, full_name
from rtd.lake.storage import StorageFullError
from rtd.lake.version import Edit
from rtd.lake.version_set import VersionSet
from rtd.runtime import Runtime
from rtd.tasks import map_concurrently, task_group
from rtd.wal import Disk, LogLimits, open_logs

log = logging.getLogger(__name__)

_REOPENS = RetryPolicy(1.0, 5.0)
_SURVEYS = RetryPolicy(10.0, 900.0)
_SURVEY_DELAY_S = 2.0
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
        claimed = await logs.claimed_tables()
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
            engine = Engine(Shared(settings, runtime, budget, logs), catalog, tasks, logged, claimed)
            try:
                yield engine
            finally:
                with anyio.CancelScope(shield=True):
                    await engine.stop()
                tasks.cancel_scope.cancel()


class Engine:
    """All tables of one warehouse. Those with a log are opened at the start, and any other when it is first used.

    Shortly after the start it also opens those for which the scheduler has chores, or whose Iceberg metadata is behind.

    Any task on the event loop may call it. Opening, creating and dropping a table happen under the lock of its name.
    A table that closes itself for lack of use stays here, so that its handle, counters and ownership last. That costs
    little more than the memory of its schema.
    """

    def __init__(
        self, shared: Shared, catalog: Catalog, tasks: TaskGroup, logged: list[str], claimed: list[str]
    ) -> None:
        """`logged` are the tables that have a log in the state directory, and `claimed` all that ever had one."""
        self.settings = shared.settings
        self.runtime = shared.runtime
        self.budget = shared.budget
        self.state_id = shared.logs.id
        self.notes = catalog.notes
        """Small files in the warehouse that belong to no table."""
        self.is_listed = False
        """Whether `list_tables` has succeeded in this run. Until then `known_tables` lacks those that nobody used."""
        self.left_uncommitted: list[str] = []
        """The tables whose last commit failed at the stop."""
        self._shared = shared
        self._logs = shared.logs
        self._catalog = catalog
        self._tasks = tasks
        self._tables: dict[str, Table] = {}
        self._stranded_logs: dict[str, str] = {}
        """For each table whose log can be neither replayed nor set aside yet, the reason. Rows may wait in it."""
        self._roster = Roster()
        self.directory = Directory(catalog, self._roster, self._tables)
        self._locks: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()
        self._recovered = anyio.Event()
        self._is_stopping = False
        self._scheduler = Scheduler(shared, self._tables)
        self._scheduling = anyio.CancelScope()
        shared.budget.buffers.on_pressure = self._commit_early
        shared.logs.space.on_pressure = self._commit_early
        tasks.start_soon(self._recover, logged)
        tasks.start_soon(self._prune_history)
        tasks.start_soon(self._schedule, claimed)

    # Opening, creating and dropping tables.

    async def table(self, name: str) -> Table:
        table = self._find(name)
        if table is None or table.running.is_closed:
            name = full_name(name)
            async with self._lock(name):
                table = await self._open(name)
        return table

    async def list_tables(self) -> list[str]:
        names = await self._roster.relist(self._catalog.names)
        self.is_listed = True
        return sorted(names)

    async def create_table(self, name: str, definition: TableDefinition) -> bool:
        """Returns whether the table is new. One that exists must be as the definition says."""
        name = full_name(name)
        if_new, warnings = with_defaults(definition, self.settings)
        async with self._lock(name):
            created = await self._catalog.create(name, if_new)
            await self._note_existing(name, is_new=created)
        if created:
            self._log_warnings(name, warnings)
        await self._publish_new(name, if_new if created else definition)
        return created

    async def create_filled(
        self, name: str, definition: TableDefinition, batches: AsyncIterable[pa.RecordBatch]
    ) -> int:
        """Create a table with these rows, and return their number. Raises `ConflictError` if the name is taken.

        The table appears with all of the rows, or not at all. Until then its name is free for others to take.
        """
        name = full_name(name)
        definition, warnings = with_defaults(definition, self.settings)
        async with self._lock(name):
            versions = await self._catalog.plan(name, definition)

        async def publish(edit: Edit) -> None:
            async with self._lock(name):
                await self._catalog.create_with(versions, edit)
                await self._note_existing(name, is_new=True)

        rows = await fill(versions, batches, self._shared, publish)
        self._log_warnings(name, warnings)
        await self._publish_new(name, definition)
        return rows

    def _log_warnings(self, name: str, warnings: list[str]) -> None:
        for warning in warnings:
            log.warning("table %s: %s", name, warning)

    async def _publish_new(self, name: str, definition: TableDefinition) -> None:
        """Iceberg's readers find a new table before its first write. It exists by now, so a failure is only logged."""
        if TableOptions({**definition.defaults, **definition.options}).iceberg:
            try:
                running = (await self.table(name)).running
                await running.serving()
                await running.published()
            except RtdError as error:
                log.warning("table %s gets its Iceberg metadata when it is next used: %s", name, error)

    async def _note_existing(self, name: str, *, is_new: bool) -> None:
        self._roster.note_present(name)
        self.directory.forget(name)
        if is_new and name in self._tables:  # Another process must have dropped the table that we have open.
            await self._tables[name].running.abort(Dropped(by_another=True))

    async def drop_table(self, name: str) -> None:
        name = full_name(name)
        async with self._lock(name):
            table = await self._open_to_drop(name)
            try:
                await self._drop(name, table)
            except BaseException:
                # If the drop's marker is in storage, opening the table finishes the drop. If not, it serves again.
                self._tasks.start_soon(self._keep_opening, name)
                raise

    async def _open_to_drop(self, name: str) -> Table | None:
        """Refuse a table that another daemon owns. One that cannot be read may be dropped unopened."""
        try:
            table = await self._open(name)
        except (UnsupportedError, CorruptionError) as error:
            log.warning("dropping a table that cannot be read: %s", error)
            return None
        await table.describe()  # This has the watcher find out who owns the table, unless the table is failing.
        check_free(table.running.ownership, name)
        return table

    async def _drop(self, name: str, table: Table | None) -> None:
        await self._logs.note_drop(name)
        with anyio.CancelScope(shield=True):
            # The table stops first, so that no commit can bring back a part of it. Its log is kept until `begin_drop`
            # has put the marker in storage, since the drop may fail before that.
            if table:
                await table.running.abort(Dropped(by_another=False))
            await self._catalog.begin_drop(name)
            self._roster.note_gone(name)
            self._stranded_logs.pop(name, None)
            await self._logs.remove(name)
        await self._catalog.finish_drop(name)
        await self._logs.finish_drop(name)

    def _find(self, name: str) -> Table | None:
        return self._tables.get(name) or self._tables.get(f"default.{name}")

    def _lock(self, name: str) -> anyio.Lock:
        return self._locks.setdefault(name, anyio.Lock(fast_acquire=True))

    async def _open(self, name: str) -> Table:
        """The caller holds the lock of the name."""
        table = self._tables.get(name)
        if table and table.running.is_closed:
            # This wakes the table. If it was dropped while it was closed it ends, and the name may be a new table's.
            with suppress(NotFoundError):
                await table.describe()
        if name not in self._tables:
            versions = await self._load(name)
            if self._is_stopping:
                raise UnavailableError("the daemon is stopping")
            self._tables[name] = Table(RunningTable(versions, self._shared, self._tasks, self._forget))
        self._scheduler.wake.notify()
        return self._tables[name]

    async def _load(self, name: str) -> VersionSet:
        try:
            versions = await self._catalog.open(name)
        except NotFoundError:
            self._roster.note_gone(name)
            raise
        except RtdError as error:
            # While storage is down a misspelt name fails just as a table does, so it must not join the roster then.
            if name in self._roster.tables or not isinstance(error, UnavailableError):
                self._roster.note_present(name, unreadable=str(error))
            raise
        self._roster.note_present(name)
        return versions

    def _forget(self, running: RunningTable) -> None:
        del self._tables[running.name]
        self.directory.forget(running.name)
        if running.lifecycle == Dropped(by_another=True) and not self._is_stopping:
            self._tasks.start_soon(self._keep_opening, running.name)  # This sets the table's log aside.

    # Starting and stopping.

    @property
    def is_recovered(self) -> bool:
        return self._recovered.is_set()

    async def recovered(self) -> None:
        """Wait until every table with a log has been replayed and committed, or has failed to be."""
        await self._recovered.wait()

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
        table = None
        try:
            async with self._lock(name):
                try:
                    table = await self._open(name)
                except NotFoundError:
                    for log_name in await self._logs.names(name):
                        await self._logs.set_aside(log_name, "the warehouse has no such table")
        except Exception as error:
            is_expected = isinstance(error, RtdError | OSError)
            log.error("cannot open table %s, which has a log here: %s", name, error, exc_info=not is_expected)
            self._stranded_logs[name] = str(error)
            return False
        self._stranded_logs.pop(name, None)
        if table:
            await _until_recovered(table.running)
        return True

    async def stop(self) -> None:
        """Commit and release all tables, side by side."""
        self._is_stopping = True
        self._scheduling.cancel()
        tables = [table.running for table in self._tables.values()]
        clean = await map_concurrently(RunningTable.stop, tables, len(tables))
        self.left_uncommitted += [table.name for table, is_clean in zip(tables, clean, strict=True) if not is_clean]

    # Chores that time makes due.

    async def _schedule(self, claimed: list[str]) -> None:
        with self._scheduling:
            async with task_group() as tasks:
                tasks.start_soon(self._scheduler.run)
                await self._recovered.wait()
                await anyio.sleep(_SURVEY_DELAY_S)  # The clients that have waited for the start come first.
                await self._survey(claimed)

    async def _survey(self, names: list[str]) -> None:
        """Find the tables with chores among those that earlier runs have claimed. It takes one at a time."""
        backoff = Backoff(_SURVEYS, self.runtime.random)
        while names := [name for name in names if not await self._open_for_chores(name)]:
            await backoff.pause()

    async def _open_for_chores(self, name: str) -> bool:
        """Open a table if it has chores or needs publishing. Returns False if that must be tried again."""
        await self._shared.pacer.wait_for_turn()
        try:
            async with self._lock(name):
                table = self._tables.get(name)
                versions = table.running.versions if table else await self._catalog.open(name)
            if await self._scheduler.has_chores(versions) or (not table and await needs_publishing(versions)):
                await self.table(name)
        except NotFoundError:
            log.debug("table %s, which was once claimed here, is gone", name)
        except Exception as error:
            is_expected = isinstance(error, RtdError | OSError)
            log.warning("cannot see whether table %s has chores: %s", name, error, exc_info=not is_expected)
            return not isinstance(error, UnavailableError | OSError)
        return True

    # Freeing memory and log space.

    def _commit_early(self) -> None:
        for table in self._tables.values():
            if (session := table.running.session) and session.stages:
                session.stages.committer.note_pressure()

    async def _prune_history(self) -> None:
        while True:
            await self._logs.space.prune()
            await anyio.sleep(_PRUNE_INTERVAL_S)

    # Reporting. None of this asks storage, opens a table or keeps one open.

    @property
    def log_stalls(self) -> int:
        return self._logs.space.stalls

    def problems(self) -> dict[str, str]:
        found = {running.name: reporting.problem(running) for running in self._open_tables()}
        return self._stranded_logs | {name: problem for name, problem in found.items() if problem}

    def report_slow_client(self, table: str, problem: str) -> None:
        if found := self._find(table):
            found.running.monitor.report(Component.CLIENT, problem, BRIEFLY_S)

    def statistics(self) -> list[reporting.TableStatistics]:
        return [reporting.statistics(running) for running in self._open_tables()]

    async def describe_if_open(self, name: str) -> dict[str, Any] | None:
        table = self._find(name)
        return None if table is None or table.running.is_closed else await reporting.describe(table.running)

    def known_tables(self) -> list[reporting.KnownTable]:
        """All tables, open or not. What others have made or dropped shows only after `list_tables`."""
        written = {name: table.running.monitor.counters.rows_written for name, table in self._tables.items()}
        roster = self._roster.tables
        return [reporting.KnownTable(name, written.get(name, 0), roster[name]) for name in sorted(roster)]

    def _open_tables(self) -> list[RunningTable]:
        return [table.running for _, table in sorted(self._tables.items()) if not table.running.is_closed]


async def _until_recovered(running: RunningTable) -> None:
    """Wait until a table is served under a tenure of this run.

    Its first commit waits out any outage, so a problem of the table or a fault of its storage ends the wait too.
    """

    def is_under_way() -> bool:
        is_claiming = running.session and running.session.stages and isinstance(running.ownership, Inherited)
        return bool(is_claiming or isinstance(running.lifecycle, Recovering)) and not running.monitor.problems()

    while True:
        with anyio.move_on_after(_STUCK_S):
            while is_under_way():
                await running.monitor.changed.wait()
            return
        if running.versions.files.storage.fault:
            return
