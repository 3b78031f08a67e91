"""The state directory's disk. Every call blocks, and a test replaces the whole class with one that loses power."""

import errno
import fcntl
import os
from collections.abc import Callable, Sequence
from pathlib import Path

Bytes = bytes | memoryview

_sync_data = getattr(os, "fdatasync", os.fsync)


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class File:
    """A new file. Nothing written is safe until `sync`."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_CLOEXEC, 0o600)

    def write(self, start: int, parts: Sequence[Bytes]) -> None:
        written = os.pwritev(self._descriptor, parts, start)
        if written < sum(map(len, parts)):
            data = memoryview(b"".join(parts))
            while written < len(data):
                written += os.pwrite(self._descriptor, data[written:], start + written)

    def sync(self) -> None:
        _sync_data(self._descriptor)

    def truncate(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)

    def close(self) -> None:
        os.close(self._descriptor)


class Disk:
    """The local file system. A new, renamed or removed name survives a loss of power only after `sync_folder`."""

    def lock(self, path: Path) -> Callable[[], None]:
        """Lock a file until the result is called or the process ends. Raises `BlockingIOError` if another holds it."""
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(descriptor)
            raise
        locked_in = os.getpid()

        def unlock() -> None:
            if os.getpid() == locked_in:
                # Closing is not enough, as a forked child has the descriptor too.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

        return unlock

    def create(self, path: Path) -> File:
        return File(path)

    def rewrite_end(self, path: Path, start: int, data: bytes) -> None:
        """Write bytes over a file from `start` on, cut it off after them, and sync it."""
        with path.open("r+b") as file:
            file.seek(start)
            file.write(data)
            file.truncate()
            _sync_data(file.fileno())

    def read(self, path: Path, start: int, size: int) -> bytes:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(size)

    def size(self, path: Path) -> int:
        return path.stat().st_size

    def names(self, folder: Path) -> list[str]:
        """The sorted names in a folder. There are none if there is no such folder."""
        try:
            return sorted(os.listdir(folder))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def make_folder(self, folder: Path) -> None:
        """Make a folder and its parents, durably."""
        if not self.is_folder(folder):
            self.make_folder(folder.parent)
            self.add_folder(folder)
        self.sync_folder(folder.parent)

    def is_folder(self, path: Path) -> bool:
        return path.is_dir()

    def add_folder(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)

    def sync_folder(self, folder: Path) -> None:
        descriptor = os.open(folder, os.O_RDONLY | os.O_CLOEXEC)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def rename(self, source: Path, target: Path) -> None:
        source.rename(target)

    def remove(self, path: Path) -> None:
        """Remove a file, or a folder with all that is in it. A missing one is no error."""
        if path.is_dir():
            for name in self.names(path):
                self.remove(path / name)
            path.rmdir()
        else:
            path.unlink(missing_ok=True)
