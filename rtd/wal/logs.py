"""All the logs of one state directory: making, opening, setting aside and removing them."""

import logging
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path

import anyio

from rtd.budget import Budget
from rtd.errors import UnavailableError
from rtd.runtime import Runtime
from rtd.wal.cursor import LogCursor
from rtd.wal.directory import HISTORY, StateDirectory
from rtd.wal.disk import Disk, is_disk_full
from rtd.wal.log import DiskFullError, Log, LogName, segment_paths
from rtd.wal.space import LogLimits, LogSpace, Segment

logger = logging.getLogger(__name__)


@asynccontextmanager
async def open_logs(
    root: Path, limits: LogLimits, runtime: Runtime, budget: Budget, disk: Disk | None = None
) -> AsyncIterator["Logs"]:
    """Lock a state directory for the block. It is made if it is not there."""
    with ExitStack() as stack:
        with _using(root):
            state = await runtime.block(partial(StateDirectory.lock, disk or Disk(), root, runtime.uuid()))
            stack.callback(state.unlock)
            space = LogSpace(state, runtime, limits)
            await runtime.block(space.load_history)
        yield Logs(state, space, runtime, budget)


@contextmanager
def _using(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(f"cannot use the state directory {root}: {error}") from error


class Logs:
    """Different tables may call it at the same time. While a table runs, only its owner changes its logs.

    The engine notes a drop, and removes or sets aside the logs of a table that has ended or is gone.
    """

    def __init__(self, state: StateDirectory, space: LogSpace, runtime: Runtime, budget: Budget) -> None:
        self.id = state.id
        self.owner_name = state.owner_name
        self.space = space
        self._state = state
        self._runtime = runtime
        self._budget = budget
        self._latest: dict[tuple[str, str], Log] = {}
        """The log that was last opened, by table and identity. One that has been closed has no segments."""
        self._losses = Counter[str]()
        self._reading_large_record = anyio.Lock()

    async def names(self, table: str | None = None) -> list[LogName]:
        """The logs of one table, or of all. Those that are set aside are left out."""
        with _using(self._state.root):
            found = await self._runtime.block(lambda: list(self._state.logs(table)))
        return [LogName(name, folder.parent.name, folder.name) for name, folder in found]

    async def create(self, name: LogName) -> None:
        """Make an empty log, durably. Making it again is harmless."""
        folder = self._folder(name)
        try:
            for needed in (folder.with_name(HISTORY), folder):
                await self._runtime.block(partial(self._state.disk.make_folder, needed))
        except OSError as error:
            if not is_disk_full(error):
                raise
            await self.space.prune(everything=True)
            raise DiskFullError(f"cannot make the log in {folder}: {error.strerror}; nothing was kept") from error

    def open(self, name: LogName) -> Log:
        """Replay it before appending to it, and close it before opening another of the table."""
        log = Log(name, self._folder(name), self._state.disk, self._runtime, self.space)
        self._latest[name.table, name.identity] = log
        return log

    def follow(self, table: str, identity: str, offset: int) -> LogCursor:
        """The table's changes from an offset on, out of its history and its open log."""

        def segments() -> list[Segment]:
            log = self._latest.get((table, identity))
            return [*self.space.history.get(self._state.folder(table, identity), ()), *(log.segments if log else ())]

        disk = self._state.disk
        return LogCursor(table, offset, segments, disk, self._runtime, self._budget, self._reading_large_record)

    async def set_aside(self, name: LogName, reason: str, *, keep_empty: bool = False) -> None:
        """Move a closed log to where nothing replays or deletes it. An empty one is removed instead."""
        state = self._state
        folder = self._folder(name)
        if await self._runtime.block(partial(segment_paths, state.disk, folder)):
            self._losses[name.table] += 1  # First, since a move that fails may have happened all the same.
            try:
                target = await self._runtime.block(partial(state.set_aside, name.table, folder))
            except OSError as error:
                if not is_disk_full(error):
                    raise
                raise DiskFullError(f"cannot set the log in {folder} aside: {error.strerror}") from error
            logger.error(
                "set a log of %s aside, because %s. It may hold acknowledged rows that are not in the table. "
                "It is now at %s, and `rtd log export` gets its rows out",
                *(name.table, reason, target),
            )
        elif not keep_empty:
            await self._runtime.block(partial(state.disk.remove, folder))

    def losses(self, table: str) -> int:
        """A number that rises whenever a log of this table that is not empty is set aside."""
        return self._losses[table]

    async def note_drop(self, table: str) -> None:
        """Until `finish_drop`, each start will open the table, and thereby finish a drop that was interrupted."""
        with _using(self._state.root):
            await self._runtime.block(partial(self._state.note_drop, table))

    async def remove(self, table: str) -> None:
        """Delete the logs and the history of a table that has been dropped."""
        self.space.forget(self._state.folder(table))
        self._latest = {key: log for key, log in self._latest.items() if key[0] != table}
        with _using(self._state.root):
            await self._runtime.block(partial(self._state.remove_logs, table))

    async def finish_drop(self, table: str) -> None:
        with _using(self._state.root):
            await self._runtime.block(partial(self._state.disk.remove, self._state.folder(table)))

    def _folder(self, name: LogName) -> Path:
        return self._state.folder(name.table, name.identity) / name.tenure
