"""A folder of a backend, with passing faults retried and the rest turned into rtd's errors."""

import errno
import itertools
import logging
import random
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Self, TypeVar

import anyio

from rtd.backend import Backend, Entry, probe_creates
from rtd.backoff import Backoff, RetryPolicy
from rtd.errors import CorruptionError, InvalidInputError, UnavailableError
from rtd.tasks import loop_time, map_concurrently
from rtd.units import KIB, MIB

T = TypeVar("T")

log = logging.getLogger(__name__)

RETRY_BRIEFLY = RetryPolicy(0.05, 1.0, give_up_s=5.0)
"""This policy is for work that a caller waits for. It outlasts a few seconds of S3's SlowDown."""
RETRY_NEVER = RetryPolicy(0, 0, give_up_s=0)
"""This policy is for a look that will be taken again anyway."""
RETRY_FOREVER = RetryPolicy(0.05, 5.0)
"""This policy is for work that nobody should have to start over."""

# A backend should time out sooner by itself. This is for a plugin that would wait for ever.
_CALL_S_MAX = 300
_BYTES_PER_S_MIN = 64 * KIB
_OVERDUE_S = 5
"""A call counts as hanging after this long, and a second more for each MiB."""


class MissingFileError(CorruptionError):
    """A file that metadata names is not there."""


class StorageFullError(UnavailableError):
    """There is no room for a file. Waiting a few seconds would not help, but deleting may."""


class Storage:
    """Any task on the event loop may call it, with paths that are relative to the folder.

    Each call notes itself in `_calls` while it is under way, and in `_faults` while it is being retried. The copies
    that `retrying` and `recording` make share both records.
    """

    def __init__(self, backend: Backend, folder: str = "", jitter: Callable[[], float] = random.random) -> None:
        self.backend = backend
        self.url = f"{backend.url}/{folder}".removesuffix("/")
        self.retry = RETRY_BRIEFLY
        self._prefix = f"{folder}/" if folder else ""
        self._jitter = jitter
        self._faults: dict[object, str] = {}
        self._calls: dict[object, tuple[float, str, str]] = {}
        """When each call will be overdue, its verb and its path."""
        self._written: set[str] | None = None

    def retrying(self, policy: RetryPolicy) -> Self:
        """The same folder, with another policy for faults."""
        other = copy(self)
        other.retry = policy
        return other

    def subfolder(self, name: str) -> "Storage":
        """A folder inside this one. It has its own record of calls and faults."""
        return Storage(self.backend, self._prefix + name, self._jitter)

    def recording(self, written: set[str]) -> Self:
        """The same folder, but each path is added to `written` before a write to it begins."""
        other = copy(self)
        other._written = written
        return other

    @property
    def fault(self) -> str | None:
        """What is wrong, while any call is being retried."""
        return next(iter(self._faults.values()), None)

    def stall(self) -> str | None:
        """As `fault`, but also while a call hangs without an error."""
        now = loop_time() if self._calls else 0
        overdue = (f"{verb} {self.url}/{path}" for due, verb, path in self._calls.values() if due <= now)
        return self.fault or next((f"storage has not answered a request to {call}" for call in overdue), None)

    @contextmanager
    def naming(self, path: str) -> Iterator[None]:
        """Put a file's location in front of any error that decoding its bytes raises."""
        try:
            yield
        except (CorruptionError, InvalidInputError) as error:
            raise type(error)(f"{self.url}/{path}: {error}") from error

    async def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        size = 0 if end is None else end - start
        try:
            return await self._retry(
                "read", path, lambda at: self.backend.read(at, start, end), FileNotFoundError, size
            )
        except FileNotFoundError as error:
            raise MissingFileError(f"{self.url}/{path} is missing") from error

    async def read_if_present(self, path: str) -> bytes | None:
        try:
            return await self.read(path)
        except MissingFileError:
            return None

    async def exists(self, path: str) -> bool:
        """Use this for small files only, since it reads the file."""
        return await self.read_if_present(path) is not None

    async def write(self, path: str, data: bytes | memoryview) -> None:
        if self._written is not None:
            self._written.add(path)
        await self._retry("write", path, lambda at: self.backend.write(at, data), size=len(data))

    async def create(self, path: str, data: bytes) -> bool:
        """Whether the file now holds these bytes. One that exists may be our own attempt, whose reply was lost."""
        try:
            await self._retry("create", path, lambda at: self.backend.create(at, data), FileExistsError)
        except FileExistsError:
            return await self.read_if_present(path) == data
        return True

    async def probe(self, path: str) -> str | None:
        """What is wrong with the store's conditional creates, if anything."""
        return await self._retry("write", path, lambda at: probe_creates(self.backend, at))

    async def list(self, folder: str) -> Sequence[Entry]:
        entries = await self._retry("list", folder, self.backend.list)
        return sorted(entries, key=lambda entry: entry.name)

    async def numbers(self, folder: str) -> Sequence[int]:
        """The N of each `folder/folder-N`, rising."""
        suffixes = (entry.name.removeprefix(f"{folder}-") for entry in await self.list(folder) if "-" in entry.name)
        return sorted(int(suffix) for suffix in suffixes if suffix.isascii() and suffix.isdigit())

    async def walk(self, without: str | None = None) -> dict[str, Entry]:
        """Every file, at any depth, by path. The folder `without` is not looked into."""
        files: dict[str, Entry] = {}
        folders = [""]
        while folders:
            listings = zip(folders, await map_concurrently(self.list, folders), strict=True)
            found = {f"{parent}/{entry.name}".lstrip("/"): entry for parent, entries in listings for entry in entries}
            files |= {path: entry for path, entry in found.items() if not entry.is_folder}
            folders = [path for path, entry in found.items() if entry.is_folder and path != without]
        return files

    async def delete(self, path: str) -> None:
        await self._retry("delete", path, self.backend.delete)

    async def _retry(
        self,
        verb: str,
        path: str,
        call: Callable[[str], Awaitable[T]],
        answer: type[OSError] | None = None,
        size: int = 0,
    ) -> T:
        """Call the backend until it answers or the policy gives up.

        `answer` is the one error that is a reply and not a fault. `size` is the bytes to be moved, if they are known.
        """
        timeout_s = _CALL_S_MAX + size // _BYTES_PER_S_MIN
        backoff = Backoff(self.retry, self._jitter)
        attempts = itertools.count(1)
        self._calls[backoff] = loop_time() + _OVERDUE_S + size // MIB, verb, path
        try:
            while True:
                try:
                    with anyio.move_on_after(timeout_s):
                        return await call((self._prefix + path).removesuffix("/"))
                    raise TimeoutError(f"there was no answer in {timeout_s} s")
                except OSError as error:
                    if answer and isinstance(error, answer):
                        raise
                    fault = f"cannot {verb} {self.url}/{path}: {error}"
                    if error.errno in (errno.ENOSPC, errno.EDQUOT) and self.retry is not RETRY_FOREVER:
                        raise StorageFullError(fault) from error
                    if (delay_s := backoff.next_delay_s()) is None:
                        raise UnavailableError(fault) from error
                    if next(attempts).bit_count() == 1:  # Only attempts 1, 2, 4, 8 and so on are logged.
                        log.warning("%s; trying again", fault)
                    self._faults[backoff] = fault
                await anyio.sleep(delay_s)
        finally:
            self._faults.pop(backoff, None)
            del self._calls[backoff]
