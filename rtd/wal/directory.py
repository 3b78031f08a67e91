"""The state directory: its lock, its version and where things lie in it. docs/formats.md has the layout."""

import json
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rtd.errors import ConflictError, CorruptionError, UnsupportedError
from rtd.wal.disk import Disk, is_disk_full

_VERSION = 1
HISTORY = "history"
_DROPPING = "dropping"


@dataclass(frozen=True)
class StateDirectory:
    """Its calls block."""

    disk: Disk
    root: Path
    id: str = ""
    unlock: Callable[[], None] = lambda: None

    @classmethod
    def lock(cls, disk: Disk, root: Path, new_id: str) -> Self:
        disk.make_folder(root)
        try:
            unlock = disk.lock(root / "lock")
        except BlockingIOError:
            raise ConflictError(f"the state directory {root} is in use by another rtd") from None
        try:
            return cls(disk, root, _identify(disk, root, new_id), unlock)
        except BaseException:
            unlock()
            raise

    @property
    def owner_name(self) -> str:
        return f"{socket.gethostname()}:{self.root}"

    def folder(self, table: str, identity: str = "", *, aside: bool = False) -> Path:
        return self.root.joinpath("set-aside" if aside else "tables", *table.split("."), identity)

    def logs(self, table: str | None = None, *, aside: bool = False) -> Iterator[tuple[str, Path]]:
        """Each log's table and folder. The folder is named after a tenure, its parent after an identity."""
        top = self.root / ("set-aside" if aside else "tables")
        names = self.disk.names
        for name in [table] if table else [f"{db}.{name}" for db in names(top) for name in names(top / db)]:
            for identity in names(self.folder(name, aside=aside)):
                parent = self.folder(name, identity, aside=aside)
                yield from ((name, parent / tenure) for tenure in names(parent) if tenure != HISTORY)

    def note_drop(self, table: str) -> None:
        """Leave an empty log, so that the next start opens the table and thereby finishes an interrupted drop."""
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
