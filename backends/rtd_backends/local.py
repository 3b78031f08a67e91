"""Storage on a local disk. A call is at most one hop to a thread, which does all of its system calls."""

import asyncio
import errno
import os
import secrets
import stat
import threading
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote
from weakref import WeakValueDictionary

import anyio
from aiofiles.base import wrap

from rtd.backend import Backend, Entry
from rtd_backends.paths import check_path, check_range, folder_prefix

T = TypeVar("T")

# These are enough that reads do not queue behind a commit's fsyncs.
_THREADS_MAX = 16
_FOLDER_ATTEMPTS_MAX = 100
# The files of a group are synced one after another, so a large or a long one would lose more time than it saves.
_GROUP_FILES_MAX = 8
_GROUPED_BYTES_MAX = 64 * 1024

_folder_locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
_folder_locks_guard = threading.Lock()
# A forked child has none of the threads that hold these locks, and would wait for them for ever.
os.register_at_fork(
    before=_folder_locks_guard.acquire,
    after_in_parent=_folder_locks_guard.release,
    after_in_child=_folder_locks_guard.release,
)
os.register_at_fork(after_in_child=_folder_locks.clear)


class _NewFile(NamedTuple):
    path: str
    data: bytes | memoryview
    place: Callable[[str, str], None]
    """The function that moves a temporary file to the path."""


@dataclass
class _Group:
    """Files for one folder that share a hop to a thread, and one sync of the folder."""

    files: list[_NewFile] = field(default_factory=list)
    replies: list[asyncio.Future[None]] = field(default_factory=list)

    def answer(self, published: "asyncio.Future[list[Exception | None]]") -> None:
        for number, reply in enumerate(self.replies):
            error = published.exception() or published.result()[number]
            if reply.cancelled():
                continue
            if error:
                reply.set_exception(error)
            else:
                reply.set_result(None)


@asynccontextmanager
async def open_local(url: str, options: Mapping[str, Any]) -> AsyncIterator[Backend]:
    """Open a path or a `file://` URL. There are no options, and the root is made by the first write."""
    root = _root_of(url)
    threads = ThreadPoolExecutor(_THREADS_MAX, thread_name_prefix="rtd-disk")
    try:
        yield LocalBackend(root, threads)
    finally:
        # A cancelled call runs on in its thread. Waiting here means that nothing lands after closing.
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(threads.shutdown)


class LocalBackend:
    """Small files that are written to one folder in the same turn of the event loop are published as a group.

    Only the event loop changes the groups that are forming. A thread gets a group once it is closed.
    """

    creates_atomically = True

    def __init__(self, root: str, threads: Executor) -> None:
        self.url = root
        self._threads = threads
        self._forming: dict[str, _Group] = {}

    async def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        check_range(start, end)
        return await self._run(_read, self._locate(path), start, end)

    async def write(self, path: str, data: bytes | memoryview) -> None:
        await self._publish(_NewFile(self._locate(path), data, os.replace))

    async def create(self, path: str, data: bytes) -> None:
        await self._publish(_NewFile(self._locate(path), data, _link))

    async def list(self, folder: str) -> Sequence[Entry]:
        return await self._run(_list, os.path.join(self.url, folder_prefix(folder)))

    async def delete(self, path: str) -> None:
        await self._run(_delete, self._locate(path), self.url)

    async def tidy(self, folder: str) -> Sequence[str]:
        top = self._locate(folder)
        return [path.removeprefix(f"{top}/") for path in await self._run(_tidy, top)]

    def _locate(self, path: str) -> str:
        return os.path.join(self.url, check_path(path))

    async def _publish(self, file: _NewFile) -> None:
        loop = asyncio.get_running_loop()
        folder = os.path.dirname(file.path)
        is_small = len(file.data) <= _GROUPED_BYTES_MAX
        group = self._forming.get(folder) if is_small else None
        if group is None or len(group.files) == _GROUP_FILES_MAX:
            group = _Group()
            loop.call_soon(self._submit, folder, group)
            if is_small:
                self._forming[folder] = group
        reply = loop.create_future()
        group.files.append(file)
        group.replies.append(reply)
        await reply

    def _submit(self, folder: str, group: _Group) -> None:
        if self._forming.get(folder) is group:
            del self._forming[folder]
        loop = asyncio.get_running_loop()
        try:
            published = loop.run_in_executor(self._threads, _publish, folder, group.files)
        except RuntimeError as error:  # The backend is closed, and the callers must hear of it.
            published = loop.create_future()
            published.set_exception(error)
        published.add_done_callback(group.answer)

    async def _run(self, work: Callable[..., T], *arguments: object) -> T:
        return await wrap(work)(*arguments, executor=self._threads)


def _root_of(url: str) -> str:
    path = url
    if url.lower().startswith("file://"):
        host, slash, rest = url[len("file://") :].partition("/")
        if host not in ("", "localhost"):
            raise ValueError("a file URL takes no host: write file:///absolute/path, or a plain path")
        path = unquote(slash + rest)
    if not path:
        raise ValueError("the storage path is empty")
    return os.path.abspath(path)


def _read(path: str, start: int, end: int | None) -> bytes:
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            stop = size if end is None else min(end, size)
            if start >= stop:
                return b""
            file.seek(start)
            return file.read(stop - start)
    except (IsADirectoryError, NotADirectoryError):
        raise FileNotFoundError(errno.ENOENT, "No such file", path) from None


def _publish(folder: str, files: Sequence[_NewFile]) -> list[Exception | None]:
    """Each file's error, if it has one of its own. A failure to sync the folder is raised, since it concerns all."""
    errors: list[Exception | None] = []
    for file in files:
        try:
            _write_and_place(folder, file)
        except (OSError, NotImplementedError) as error:
            errors.append(error)
        else:
            errors.append(None)
    # A file that was there already needs the sync too: it may be our own earlier attempt, which failed before it.
    if any(error is None or isinstance(error, FileExistsError) for error in errors):
        with suppress(FileNotFoundError):  # The files have been deleted since, and the folder with them.
            _sync_folder(folder)
    return errors


def _write_and_place(folder: str, file: _NewFile) -> None:
    temporary = f"{folder}/.{secrets.token_hex(8)}.tmp"
    # A file object would add several system calls, and each of them has to win the interpreter's lock back.
    descriptor = _in_folder(folder, partial(os.open, temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
    try:
        try:
            unwritten = memoryview(file.data).cast("B")
            while unwritten:
                unwritten = unwritten[os.write(descriptor, unwritten) :]
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        file.place(temporary, file.path)
    except BaseException:
        with suppress(FileNotFoundError):
            os.unlink(temporary)
        raise


def _link(temporary: str, path: str) -> None:
    try:
        os.link(temporary, path)
    except OSError as error:
        if error.errno in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
            raise NotImplementedError(f"the file system of {path} has no hard links") from error
        raise
    with suppress(FileNotFoundError):
        os.unlink(temporary)


def _in_folder(folder: str, add_entry: Callable[[], T]) -> T:
    """Add an entry to a folder, which is first made and synced if it is missing."""
    with _lock_of(folder):
        for _ in range(_FOLDER_ATTEMPTS_MAX):
            with suppress(FileNotFoundError):
                return add_entry()
            # Another process may prune a folder between any two of these steps.
            with suppress(FileNotFoundError):
                _make_folder(folder)
    raise OSError(f"cannot make the folder {folder}: it keeps vanishing, or is a broken link")


def _make_folder(folder: str) -> None:
    parent = os.path.dirname(folder)
    # If a file is in the way, the next step says so. FileExistsError would pass for a lost race.
    with suppress(FileExistsError):
        _in_folder(parent, partial(os.mkdir, folder))
    try:
        _sync_folder(parent)
    except OSError:
        # Left in place, the folder would pass for durable when the write is sent again.
        with suppress(OSError):
            os.rmdir(folder)
        raise


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _lock_of(folder: str) -> threading.Lock:
    """The lock for making a folder or adding to it, so that no write relies on a folder that is not yet synced.

    A thread that holds one takes only those of the folders above it, so no two can wait for each other.
    """
    with _folder_locks_guard:
        return _folder_locks.setdefault(folder, threading.Lock())


def _list(folder: str) -> list[Entry]:
    try:
        children = os.scandir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    entries = []
    with children:
        for child in children:
            with suppress(FileNotFoundError):  # It may have been deleted since the scan.
                status = child.stat()
                is_folder = stat.S_ISDIR(status.st_mode)
                entries.append(Entry(child.name, is_folder, status.st_size, status.st_mtime_ns // 1_000_000))
    return entries


def _tidy(folder: str) -> list[str]:
    """Remove the empty folders below this one, sync the rest, and return the empty ones that had to stay."""
    stuck = []
    for path in (os.path.join(folder, entry.name) for entry in _list(folder) if entry.is_folder):
        stuck += _tidy(path)
        with _lock_of(path):
            try:
                os.rmdir(path)
            except OSError as error:
                # A link, a mount point or a lack of rights is in the way, unless the folder is in use or gone.
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT) and not _list(path):
                    stuck.append(path)
    with suppress(FileNotFoundError):
        _sync_folder(folder)
    return stuck


def _delete(path: str, root: str) -> None:
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
        os.unlink(path)
    folder = os.path.dirname(path)
    while folder != root:
        try:
            with _lock_of(folder):
                os.rmdir(folder)
        except FileNotFoundError:
            pass  # An earlier attempt got this far.
        except OSError:
            return  # It is in use, a link or a mount point. The file is gone, which is all that was promised.
        folder = os.path.dirname(folder)
