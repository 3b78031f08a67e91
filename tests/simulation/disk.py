"""A disk in memory that promises no more than POSIX: bytes last after `sync`, and names after `sync_folder`."""

import copy
import errno
import os
from dataclasses import dataclass, field

from rtd.wal.disk import Disk
from tests.simulation.faults import Fault

_SECTOR_BYTES = 128  # Small, so that short records span several.


def _error(number, path=None):
    return OSError(number, os.strerror(number), path and str(path))


@dataclass(eq=False)
class Inode:
    data: bytearray = field(default_factory=bytearray)
    durable: bytes = b""
    dirty: list = field(default_factory=list)
    unwritten: list = field(default_factory=list)
    """Ranges whose fsync failed. As on Linux they can still be read, but no later fsync writes them."""

    def on_platter(self):
        data = bytearray(self.data)
        for start, end in self.unwritten:
            data[start:end] = bytes(len(data[start:end]))
        return data


@dataclass(eq=False)
class Folder:
    entries: dict = field(default_factory=dict)
    durable: dict = field(default_factory=dict)
    """For each name, the number of the last change that reached the disk, and what that left there."""


class Drive:
    """A machine's disk. It outlives the processes that use it."""

    def __init__(self):
        self.root = Folder()
        self.is_full = False
        self._unsynced = []
        self._changes = 0

    def clone(self):
        return copy.deepcopy(self)

    def find(self, path):
        node = self.root
        for name in path.parts[1:]:
            node = node.entries.get(name) if isinstance(node, Folder) else None
        return node

    def get(self, path):
        if (node := self.find(path)) is None:
            raise _error(errno.ENOENT, path)
        return node

    def files(self, folder):
        """Every file below a folder, by path."""
        found = {}
        for name, node in sorted(getattr(self.find(folder), "entries", {}).items()):
            found |= {folder / name: node} if isinstance(node, Inode) else self.files(folder / name)
        return found

    def link(self, *nodes_by_path):
        """Change some names at once. `None` removes one."""
        links = [(self.get(path.parent), path.name, node) for path, node in nodes_by_path]
        for folder, name, node in links:
            folder.entries[name] = node
            if node is None:
                del folder.entries[name]
        self._changes += 1
        self._unsynced.append((self._changes, links))

    def persist(self, chosen):
        waiting, self._unsynced = self._unsynced, []
        for number, links in waiting:
            if not chosen(links):
                self._unsynced.append((number, links))
                continue
            for folder, name, node in links:
                if number > folder.durable.get(name, (0,))[0]:
                    folder.durable[name] = number, node

    def lose_power(self, random):
        """Each unsynced name and sector is kept or lost on its own, so a later one can outlive an earlier one."""
        self.persist(lambda _: random.random() < 0.5)
        self._unsynced = []
        self._restore(self.root, random)

    def _restore(self, node, random):
        if isinstance(node, Folder):
            node.entries = {name: child for name, (_, child) in node.durable.items() if child}
            for child in node.entries.values():
                self._restore(child, random)
            return
        data, safe = node.on_platter(), len(node.durable)
        for start in range(0, min(safe, len(data)), _SECTOR_BYTES) if not data.startswith(node.durable) else ():
            end = min(start + _SECTOR_BYTES, safe, len(data))
            if data[start:end] != node.durable[start:end] and random.random() < 0.5:  # It was overwritten.
                data[start:end] = node.durable[start:end]
        if len(data) < safe:  # It was truncated since the last sync.
            data = random.choice([data + node.durable[len(data) :], data])
        elif len(data) > safe:
            del data[random.choice([safe, random.randint(safe, len(data)), len(data)]) :]
            for start in range(safe, len(data), _SECTOR_BYTES) if random.random() < 0.5 else ():
                if random.random() < 0.3:
                    data[start : start + _SECTOR_BYTES] = bytes(len(data[start : start + _SECTOR_BYTES]))
        node.data, node.durable, node.dirty, node.unwritten = data, bytes(data), [], []


class FakeFile:
    def __init__(self, disk, path, inode):
        self._disk, self.path, self._inode = disk, path, inode
        disk.open_files += 1

    def write(self, start, parts):
        data, inode = b"".join(parts), self._inode
        if error := self._disk.step("append", self.path, needs_room=start + len(data) > len(inode.data)):
            data = data[: self._disk.random.randrange(len(data))]
        inode.data[start : start + len(data)] = data
        inode.dirty.append((start, start + len(data)))
        if error:
            raise error

    def sync(self):
        inode = self._inode
        try:
            error = self._disk.step("sync", self.path)
        except OSError:
            if self._disk.process.is_alive:
                inode.unwritten += inode.dirty
            raise
        inode.durable, inode.dirty = bytes(inode.on_platter()), []
        if error:
            raise error

    def truncate(self, size):
        error = self._disk.step("truncate", self.path)
        del self._inode.data[size:]
        if error:
            raise error

    def close(self):
        self._disk.open_files -= 1


class FakeDisk(Disk):
    """One process's use of a drive."""

    def __init__(self, drive, process, random):
        self.drive, self.process, self.random = drive, process, random
        self.open_files = 0
        self._delay_s = 0

    def step(self, verb, path, needs_room=False):
        """Raises an error that comes before the call's effect, and returns one that comes after it."""
        fault = self.process.step("disk", verb, str(path))
        if not self.process.is_alive or fault == Fault.ERROR:
            raise _error(errno.EIO, path)
        if needs_room and self.drive.is_full:
            if verb == "append":
                return _error(errno.ENOSPC, path)
            raise _error(errno.ENOSPC, path)
        if fault == Fault.PAUSE:
            self._delay_s += self.random.uniform(1, 20)
        return _error(errno.EIO, path) if fault in (Fault.LOST_REPLY, Fault.LATE) else None

    def take_delay_s(self):
        delay_s, self._delay_s = self._delay_s, 0
        return delay_s

    def _call(self, verb, path, effect, needs_room=False):
        error = self.step(verb, path, needs_room)
        result = effect()
        if error:
            raise error
        return result

    def lock(self, path):
        return lambda: None  # A machine runs one daemon at a time.

    def create(self, path):
        def create():
            if self.drive.find(path) is None:
                self.drive.link((path, Inode()))
            inode = self.drive.get(path)
            inode.data, inode.durable, inode.dirty, inode.unwritten = bytearray(), b"", [], []
            return inode

        return FakeFile(self, path, self._call("create", path, create, needs_room=True))

    def rewrite_end(self, path, start, data):
        def rewrite():
            inode = self.drive.get(path)
            inode.data[start:] = data
            inode.unwritten = [(first, min(end, start)) for first, end in inode.unwritten if first < start]
            inode.durable = bytes(inode.on_platter())

        self._call("rewrite", path, rewrite)

    def read(self, path, start, size):
        return self._call("read", path, lambda: bytes(self.drive.get(path).data[start : start + size]))

    def size(self, path):
        return self._call("size", path, lambda: len(self.drive.get(path).data))

    def names(self, folder):
        return self._call("list", folder, lambda: sorted(getattr(self.drive.find(folder), "entries", ())))

    def is_folder(self, path):
        return isinstance(self.drive.find(path), Folder)

    def add_folder(self, folder):
        self._call("mkdir", folder, lambda: self.drive.link((folder, Folder())), needs_room=True)

    def sync_folder(self, folder):
        def sync():
            node = self.drive.get(folder)
            self.drive.persist(lambda links: any(parent is node for parent, _, _ in links))

        self._call("sync-folder", folder, sync)

    def rename(self, source, target):
        self._call("rename", source, lambda: self.drive.link((target, self.drive.get(source)), (source, None)))

    def remove(self, path):
        for name in self.names(path) if self.is_folder(path) else ():
            self.remove(path / name)
        self._call("remove", path, lambda: self.drive.find(path) and self.drive.link((path, None)))
