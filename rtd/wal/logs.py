"""The state directory and all the logs in it. docs/formats.md has its layout.

`Logs` is for a running engine, and `list_logs` for getting rows out without one. `_StateDirectory` knows the paths.
"""

import json
import logging
import socket
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import anyio
import pyarrow as pa

from rtd.budget import Budget
from rtd.errors import ConflictError, CorruptionError, UnavailableError, UnsupportedError
from rtd.runtime import Runtime
from rtd.wal.cursor import LogCursor, as_changes
from rtd.wal.disk import Disk, is_disk_full
from rtd.wal.log import DiskFullError, Log, LogName
from rtd.wal.segment import Segment, SegmentReader, segment_paths
from rtd.wal.space import HISTORY, LogLimits, LogSpace

logger = logging.getLogger(__name__)

_VERSION = 1
_DROPPING = "dropping"
_SPILL = "sql-spill"


@asynccontextmanager
async def open_logs(
    root: Path, limits: LogLimits, runtime: Runtime, budget: Budget, disk: Disk | None = None
) -> AsyncIterator["Logs"]:
    """Lock a state directory for the block. It is made if it is not there."""
    state = _StateDirectory(disk or Disk(), root)
    space = LogSpace(state.disk, runtime, limits)
    with ExitStack() as locked:
        with _using(root):
            state_id = await runtime.block(partial(state.lock, locked, runtime.uuid()))
            await runtime.block(partial(space.load_history, root / "tables"))
        yield Logs(state, state_id, space, runtime, budget)


@contextmanager
def _using(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(f"cannot use the state directory {root}: {error}") from error


class Logs:
    """The logs of a locked state directory. Different tables may call it at the same time, on the event loop.

    While a table runs, only its task makes, opens and sets aside its logs. The engine notes a drop, and removes or sets
    aside the logs of a table that has ended or is gone.
    """

    def __init__(
        self, state: "_StateDirectory", state_id: str, space: LogSpace, runtime: Runtime, budget: Budget
    ) -> None:
        self.id = state_id
        """A random id that the state directory got when it was made."""
        self.owner_name = f"{socket.gethostname()}:{state.root}"
        self.space = space
        self._state = state
        self._runtime = runtime
        self._budget = budget
        self._latest: dict[tuple[str, str], Log] = {}
        """The log that was last opened, by table and identity. One that has been closed has no segments."""
        self._set_aside_counts = Counter[str]()
        self._reading_large_record = anyio.Lock()

    async def names(self, table: str | None = None) -> list[LogName]:
        """The logs of one table, or of all. Those that are set aside are left out."""
        with _using(self._state.root):
            found = await self._runtime.block(lambda: list(self._state.logs(table)))
        return [LogName(name, folder.parent.name, folder.name) for name, folder in found]

    async def claimed_tables(self) -> list[str]:
        """The tables that this state directory has ever claimed and not dropped. A clean stop leaves their folders."""
        with _using(self._state.root):
            return await self._runtime.block(self._state.tables)

    async def has_claimed(self, table: str, identity: str) -> bool:
        """Whether this state directory has ever made a log for this very table, and not just for one of its name."""
        with _using(self._state.root):
            return identity in await self._runtime.block(partial(self._state.disk.names, self._state.folder(table)))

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
        """Open a log that `create` has made. The table's previous log must have been closed."""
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
            # It is counted first, since a move that fails may have happened all the same.
            self._set_aside_counts[name.table] += 1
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

    def set_aside_count(self, table: str) -> int:
        """How many of this table's logs, other than empty ones, have been set aside in this run.

        Acknowledged rows may leave the table with such a log. So whoever relies on earlier writes compares this count.
        """
        return self._set_aside_counts[table]

    async def abandoned(self, table: str, current: LogName | None) -> list[str]:
        """Where the table has logs besides its current one. Nothing trims these, so only an operator removes them."""
        state = self._state

        def find() -> list[str]:
            folders = [folder for aside in (True, False) for _, folder in state.logs(table, aside=aside)]
            others = [folder for folder in folders if current is None or folder != self._folder(current)]
            return [str(folder) for folder in others if segment_paths(state.disk, folder)]

        with _using(state.root):
            return await self._runtime.block(find)

    async def reaches_below(self, name: LogName, offset: int) -> bool:
        """Whether a segment that begins below the offset has yet to be trimmed from this log."""
        with _using(self._state.root):
            paths = await self._runtime.block(partial(segment_paths, self._state.disk, self._folder(name)))
        return any(int(path.stem) < offset for path in paths)

    async def history(self, table: str) -> "History":
        """All that is kept for followers at this moment, also of earlier tables of this name."""
        with _using(self._state.root):
            return History(table, await self._runtime.block(partial(self._state.history, table)))

    async def erase(self, history: "History") -> None:
        """Delete this history, durably. A follower that has yet to read it is told that its changes are not kept."""
        self.space.discard(history.paths)
        with _using(self._state.root):
            await self._runtime.block(partial(self._state.erase, history))

    async def note_drop(self, table: str) -> None:
        """Leave an empty log until `finish_drop`, so that a start opens the table and finishes an interrupted drop."""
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


@dataclass(frozen=True)
class History:
    """The committed segments that a table had at one moment. Only `Logs` looks inside."""

    table: str
    paths: frozenset[Path]


@dataclass(frozen=True)
class StoredLog:
    """A log as it lies on disk, for `rtd log export`."""

    table: str
    path: Path
    set_aside: bool
    disk: Disk = field(repr=False, compare=False)

    def changes(self) -> Iterator[pa.RecordBatch]:
        """The rows in order, with `_offset` and `_kind`. Damage raises after the rows before it."""
        disk = self.disk
        paths = segment_paths(disk, self.path)
        for path in paths:
            reader = SegmentReader(disk, may_be_torn=path == paths[-1])
            size = disk.size(path)
            while records := reader.read(path, size):
                assert reader.schema
                yield as_changes(records, reader.schema, reader.schema)


def list_logs(state_dir: Path, disk: Disk | None = None) -> list[StoredLog]:
    """The logs that hold anything, those that are set aside too. This only reads, so it needs no lock."""
    disk = disk or Disk()
    state = _StateDirectory(disk, state_dir)
    logs = [StoredLog(table, path, aside, disk) for aside in (True, False) for table, path in state.logs(aside=aside)]
    return [log for log in logs if segment_paths(disk, log.path)]


@dataclass(frozen=True)
class _StateDirectory:
    """Where things lie in a state directory, and the steps that change it. Its calls block."""

    disk: Disk
    root: Path

    def lock(self, locked: ExitStack, new_id: str) -> str:
        """Lock the directory until `locked` is closed, and return its id. A new directory gets `new_id`."""
        self.disk.make_folder(self.root)
        try:
            locked.callback(self.disk.lock(self.root / "lock"))
        except BlockingIOError:
            raise ConflictError(f"the state directory {self.root} is in use by another rtd") from None
        state_id = _identify(self.disk, self.root, new_id)
        if self.disk.is_folder(self.root / _SPILL):  # A crash leaves rows there, which no purge would know of.
            self.disk.remove(self.root / _SPILL)
            self.disk.sync_folder(self.root)
        return state_id

    def folder(self, table: str, identity: str = "", *, aside: bool = False) -> Path:
        return self.root.joinpath("set-aside" if aside else "tables", *table.split("."), identity)

    def tables(self, *, aside: bool = False) -> list[str]:
        top = self.root / ("set-aside" if aside else "tables")
        names = self.disk.names
        return [f"{database}.{name}" for database in names(top) for name in names(top / database)]

    def logs(self, table: str | None = None, *, aside: bool = False) -> Iterator[tuple[str, Path]]:
        """Each log's table and folder. The folder is named after a tenure, its parent after an identity."""
        names = self.disk.names
        for name in [table] if table else self.tables(aside=aside):
            for identity in names(self.folder(name, aside=aside)):
                parent = self.folder(name, identity, aside=aside)
                yield from ((name, parent / tenure) for tenure in names(parent) if tenure != HISTORY)

    def history(self, table: str) -> frozenset[Path]:
        return frozenset(folder / name for folder in self._histories(table) for name in self.disk.names(folder))

    def erase(self, history: History) -> None:
        for path in sorted(history.paths):
            self.disk.remove(path)
        # Pruning does not sync, so a loss of power could also bring back segments that are not listed here.
        for folder in self._histories(history.table):
            self.disk.sync_folder(folder)

    def _histories(self, table: str) -> list[Path]:
        folders = (self.folder(table, identity) / HISTORY for identity in self.disk.names(self.folder(table)))
        return [folder for folder in folders if self.disk.is_folder(folder)]

    def note_drop(self, table: str) -> None:
        try:
            self.disk.make_folder(self.folder(table, _DROPPING) / "0")
        except OSError as error:
            if not is_disk_full(error):  # Dropping a table is one way to make room.
                raise

    def remove_logs(self, table: str) -> None:
        for identity in self.disk.names(self.folder(table)):
            if identity != _DROPPING:
                self.disk.remove(self.folder(table, identity))
                self.disk.sync_folder(self.folder(table))

    def set_aside(self, table: str, log: Path) -> Path:
        parent = self.folder(table, log.parent.name, aside=True)
        self.disk.make_folder(parent)
        copies = sum(name.startswith(log.name) for name in self.disk.names(parent))
        target = parent / (f"{log.name}.{copies}" if copies else log.name)
        self.disk.rename(log, target)
        self.disk.sync_folder(parent)
        self.disk.sync_folder(log.parent)
        return target


def _identify(disk: Disk, root: Path, new_id: str) -> str:
    """Read the directory's id, after writing it if there is none, and check the directory's version."""
    path = root / "state.json"
    if path.name not in disk.names(root):
        draft = path.with_suffix(".tmp")
        file = disk.create(draft)
        try:
            file.write(0, [json.dumps({"version": _VERSION, "id": new_id}).encode()])
            file.sync()
        finally:
            file.close()
        disk.rename(draft, path)
        disk.sync_folder(root)
    try:
        document = json.loads(disk.read(path, 0, disk.size(path)))
        version = document["version"]
        identity = str(document["id"])
    except (ValueError, KeyError, TypeError) as error:
        raise CorruptionError(f"{path} is damaged: {error!r}") from error
    if version != _VERSION:
        raise UnsupportedError(f"the state directory {root} has version {version}, so a newer rtd wrote it")
    return identity
