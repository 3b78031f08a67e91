"""The engine: one task group that owns every running table."""

import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import anyio
from anyio.abc import TaskGroup

from rtd.backend import Backend, open_backend
from rtd.budget import Budget
from rtd.engine import reporting
from rtd.engine.disk import Disk, is_disk_full
from rtd.engine.log_space import LogSpace
from rtd.engine.ownership import put_away
from rtd.engine.reporting import TableStatistics
from rtd.engine.settings import EngineSettings
from rtd.engine.shared import Shared
from rtd.engine.state import StateDirectory
from rtd.engine.supervisor import State, Supervisor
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
from rtd.runtime import Runtime
from rtd.tasks import map_concurrently, task_group

log = logging.getLogger(__name__)

_REOPEN_DELAY_S = 5.0
_PRUNE_INTERVAL_S = 30.0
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
    async with AsyncExitStack() as stack:
        root = settings.state_dir.absolute()
        with _using(root):
            state = await runtime.block(partial(StateDirectory.lock, disk or Disk(), root, runtime.uuid()))
            stack.callback(state.unlock)
            space = LogSpace(state, runtime, settings)
            await runtime.block(space.load_history)
            logged = sorted({name for name, _ in await runtime.block(lambda: list(state.logs()))})
        try:
            backend = backend or await stack.enter_async_context(
                open_backend(settings.warehouse, settings.storage_options)
            )
        except (ValueError, OSError) as error:
            raise InvalidInputError(f"cannot open the warehouse: {error}") from error
        budget = Budget(settings.memory_bytes, settings.write_wait_s)
        shared = Shared(settings, runtime, budget, state, space)
        catalog = Catalog(backend, runtime, budget)
        try:
            await catalog.probe()
        except UnavailableError as error:
            if not (isinstance(error.__cause__, OSError) and is_disk_full(error.__cause__)):
                raise
            log.warning("%s; starting all the same, so that reads can go on", error)
        async with task_group() as tasks:
            engine = Engine(shared, catalog, tasks, logged)
            try:
                yield engine
            finally:
                with anyio.CancelScope(shield=True):
                    await engine.stop()
                tasks.cancel_scope.cancel()


@contextmanager
def _using(state_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(f"cannot use the state directory {state_dir}: {error}") from error


class Engine:
    """Tables with a log are opened at the start, and any other when it is first used."""

    def __init__(self, shared: Shared, catalog: Catalog, tasks: TaskGroup, logged: list[str]) -> None:
        self.settings, self.runtime, self.budget = shared.settings, shared.runtime, shared.budget
        self.state_id = shared.state.id
        self.left_uncommitted: list[str] = []
        """The tables whose last commit failed at the stop."""
        self._shared, self._catalog, self._tasks = shared, catalog, tasks
        self._running: dict[str, tuple[Supervisor, Table]] = {}
        self._unopened: dict[str, str] = {}
        self._locks: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()
        self._recovered = anyio.Event()
        self._is_stopping = False
        shared.budget.buffers.on_pressure = shared.space.on_pressure = self._relieve
        tasks.start_soon(self._recover, logged)
        tasks.start_soon(self._prune_history)

    @property
    def is_recovered(self) -> bool:
        return self._recovered.is_set()

    @property
    def log_stalls(self) -> int:
        return self._shared.space.stalls

    async def recovered(self) -> None:
        """Wait until every table with a log has been replayed, or has failed to be."""
        await self._recovered.wait()

    def problems(self) -> dict[str, str]:
        found = {name: reporting.problem(supervisor) for name, (supervisor, _) in self._running.items()}
        return self._unopened | {name: problem for name, problem in found.items() if problem}

    def statistics(self) -> list[TableStatistics]:
        return [reporting.statistics(supervisor) for _, (supervisor, _) in sorted(self._running.items())]

    async def list_tables(self) -> list[str]:
        return sorted(await self._catalog.names())

    async def create_table(self, name: str, definition: TableDefinition) -> bool:
        """Whether the table is new. One that exists must be as the definition says."""
        name = full_name(name)
        async with self._lock(name):
            created = await self._catalog.create(name, definition)
            if created and name in self._running:  # Someone else dropped the table that we knew by this name.
                await self._running[name][0].abort(dropped=True)
                self._tasks.start_soon(self._keep_opening, name)
            return created

    async def table(self, name: str) -> Table:
        known = self._running.get(name) or self._running.get(f"default.{name}")
        if known is None:
            name = full_name(name)
            async with self._lock(name):
                known = await self._open(name)
        return known[1]

    async def drop_table(self, name: str) -> None:
        name = full_name(name)
        async with self._lock(name):
            supervisor = await self._droppable(name)
            try:
                with _using(self._shared.state.root):
                    await self._drop(name, supervisor)
            except BaseException:
                # Opening it either finishes the drop or brings the table back, whichever the marker says.
                self._tasks.start_soon(self._keep_opening, name)
                raise

    async def _drop(self, name: str, supervisor: Supervisor | None) -> None:
        state, block = self._shared.state, self.runtime.block
        await block(partial(state.note_drop, name))
        with anyio.CancelScope(shield=True):
            # The table stops first, so that no commit can bring back a part of it. Its log stays until the marker.
            if supervisor:
                await supervisor.abort(dropped=True)
            await self._catalog.begin_drop(name)
            self._shared.space.forget(state.folder(name))
            await block(partial(state.remove_logs, name))
        await self._catalog.finish_drop(name)
        await block(partial(state.disk.remove, state.folder(name)))

    async def _droppable(self, name: str) -> Supervisor | None:
        try:
            supervisor, _ = await self._open(name)
        except (UnsupportedError, CorruptionError) as error:
            log.warning("dropping a table that cannot be read: %s", error)
            return None
        await supervisor.settled()
        if supervisor.session:
            await supervisor.current(0)
        supervisor.ownership.check_free()
        return supervisor

    def _lock(self, name: str) -> anyio.Lock:
        return self._locks.setdefault(name, anyio.Lock(fast_acquire=True))

    async def _open(self, name: str) -> tuple[Supervisor, Table]:
        if name not in self._running:
            supervisor = Supervisor(await self._catalog.open(name), self._shared)
            if self._is_stopping:
                raise UnavailableError("the daemon is stopping")
            self._running[name] = supervisor, Table(supervisor)
            self._tasks.start_soon(self._supervise, name, supervisor)
        return self._running[name]

    async def _supervise(self, name: str, supervisor: Supervisor) -> None:
        try:
            await supervisor.run()
        finally:
            del self._running[name]
        if supervisor.was_dropped_by_another:
            await self._keep_opening(name)

    async def _recover(self, names: list[str]) -> None:
        async def recover(name: str) -> None:
            if not await self._open_logged(name):
                self._tasks.start_soon(self._keep_opening, name)

        await map_concurrently(recover, names, _TABLES_AT_ONCE)
        self._recovered.set()

    async def _keep_opening(self, name: str) -> None:
        while not await self._open_logged(name):  # noqa: ASYNC110 (it is storage that we wait for)
            await anyio.sleep(_REOPEN_DELAY_S)

    async def _open_logged(self, name: str) -> bool:
        """Open a table that has a log here, or set the log aside if the table is gone. Returns whether it could."""
        try:
            async with self._lock(name):
                try:
                    supervisor, _ = await self._open(name)
                except NotFoundError:
                    for _, folder in await self.runtime.block(lambda: list(self._shared.state.logs(name))):
                        await put_away(self._shared, name, folder, "the warehouse has no such table")
                    supervisor = None
        except Exception as error:
            log.error(
                "cannot open table %s, which has a log here: %s", name, error, exc_info=not isinstance(error, RtdError)
            )
            self._unopened[name] = str(error)
            return False
        self._unopened.pop(name, None)
        if supervisor:
            await supervisor.settled_or_stuck()
        return True

    async def _prune_history(self) -> None:
        while True:
            await self._shared.space.prune()
            await anyio.sleep(_PRUNE_INTERVAL_S)

    def _relieve(self) -> None:
        for supervisor, _ in self._running.values():
            supervisor.upkeep.wake.notify()

    async def stop(self) -> None:
        self._is_stopping = True
        running = [supervisor for supervisor, _ in self._running.values() if supervisor.state != State.STOPPED]
        clean = await map_concurrently(Supervisor.stop, running, len(running))
        self.left_uncommitted += [
            each.table.name for each, is_clean in zip(running, clean, strict=True) if not is_clean
        ]
