"""Storage on any other fsspec file system, through its blocking methods, in threads."""

import posixpath
import re
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from typing import Any, TypeVar

import anyio
import fsspec

from rtd.backend import Backend, Entry
from rtd_backends.paths import check_path, check_range, folder_prefix

T = TypeVar("T")

# fsspec has no standard name for the time of the last change.
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "updated", "modified", "created")
_AZURE = {"abfs", "abfss", "az"}
_OBJECT_STORES = _AZURE | {"gcs", "gs", "memory", "oci", "ocilake", "oss", "s3", "s3a", "tos"}


@asynccontextmanager
async def open_generic(url: str, options: Mapping[str, Any]) -> AsyncIterator[Backend]:
    """Open any URL that fsspec knows. The options go to its file system."""
    yield await anyio.to_thread.run_sync(GenericBackend, url, options)


class GenericBackend:
    """Its calls run side by side in threads. Only creates take turns, under a lock."""

    creates_atomically = False

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        scheme, _, rest = url.partition("://")
        scheme = scheme.lower()
        if not re.fullmatch(r"[a-z][a-z0-9+._-]*", scheme):
            raise ValueError("a storage URL starts with one scheme, as in gs://bucket/prefix")
        if scheme not in fsspec.available_protocols() and scheme not in fsspec.registry:
            raise ValueError(f"no storage plugin or fsspec file system knows the scheme {scheme!r}")
        url = f"{scheme}://{rest}"
        try:
            kind = fsspec.get_filesystem_class(scheme)
        except ImportError as error:
            raise ValueError(f"the scheme {scheme!r} needs a package that is not installed: {error}") from error
        # These two methods are what every file system implements for fsspec. Its public `url_to_fs` would refuse
        # an option that overrides the URL, and take a `::` in a password or an IPv6 address for a chain of URLs.
        settings = kind._get_kwargs_from_urls(url) | dict(options)
        self._files = kind(**settings | {"skip_instance_cache": True, "use_listings_cache": False})
        self._root = kind._strip_protocol(url).rstrip("/")
        # A file system may be registered under any scheme, so the names that it gives itself count too.
        protocol = self._files.protocol
        names = {scheme, protocol} if isinstance(protocol, str) else {scheme, *protocol}
        self._is_object_store = bool(names & _OBJECT_STORES)
        # An Azure account with a hierarchical namespace has real folders, which outlast their files.
        self._keeps_empty_folders = not self._is_object_store or bool(names & _AZURE)
        self._creating = threading.Lock()
        # A user name stays, since Azure's URLs have the container there.
        self.url = f"{scheme}://" + re.sub(r"^([^/:]*):[^/]*@", r"\1@", rest).partition("?")[0].rstrip("/")

    async def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        check_range(start, end)
        return await self._run(self._read, check_path(path), start, end)

    async def write(self, path: str, data: bytes | memoryview) -> None:
        await self._run(self._write, check_path(path), data)

    async def create(self, path: str, data: bytes) -> None:
        await self._run(self._create, check_path(path), data)

    async def list(self, folder: str) -> Sequence[Entry]:
        return await self._run(self._list, folder_prefix(folder))

    async def delete(self, path: str) -> None:
        await self._run(self._delete, check_path(path))

    async def tidy(self, folder: str) -> Sequence[str]:
        """This only names the emptied folders, since a recursive `rmdir` could take a new file with it."""
        return await self._run(self._emptied, folder_prefix(folder)) if self._keeps_empty_folders else []

    async def _run(self, work: Callable[..., T], path: str, *arguments: object) -> T:
        try:
            return await anyio.to_thread.run_sync(work, f"{self._root}/{path}", *arguments)
        except OSError:
            raise
        except Exception as error:  # Each file system lets its own library's errors through.
            raise OSError(f"storage failed on {self.url}/{path}: {type(error).__name__}: {error}") from error

    def _read(self, path: str, start: int, end: int | None) -> bytes:
        try:
            if (start, end) == (0, None):
                return bytes(self._files.cat_file(path))
            # File systems disagree about ranges that are empty or pass the end.
            size = self._files.size(path)
            stop = size if end is None else min(end, size)
            return bytes(self._files.cat_file(path, start=start, end=stop)) if start < stop else b""
        except (IsADirectoryError, NotADirectoryError):
            raise FileNotFoundError(path) from None

    def _write(self, path: str, data: bytes | memoryview) -> None:
        if self._is_object_store:  # An object appears whole, and needs no folder.
            self._files.pipe_file(path, bytes(data))
            return
        folder = posixpath.dirname(path)
        temporary = f"{folder}/.{secrets.token_hex(8)}.tmp"
        try:
            self._files.makedirs(folder, exist_ok=True)
        except FileExistsError:
            raise NotADirectoryError(folder) from None
        self._files.pipe_file(temporary, bytes(data))
        self._files.mv(temporary, path)

    def _create(self, path: str, data: bytes) -> None:
        with self._creating:  # This settles races within this process only.
            try:
                self._files.info(path)  # Unlike `exists`, this does not take a fault for absence.
            except FileNotFoundError:
                self._write(path, data)
            else:
                raise FileExistsError(path)

    def _list(self, prefix: str) -> Sequence[Entry]:
        children = self._children(prefix)
        if not self._keeps_empty_folders:
            return children
        # Emptied folders are hidden and not removed, since `rmdir` is recursive on some file systems.
        return [entry for entry in children if self._has_files(prefix, entry)]

    def _emptied(self, prefix: str) -> Sequence[str]:
        emptied = []
        for entry in self._children(prefix):
            if not self._has_files(prefix, entry):
                emptied.append(entry.name)
            elif entry.is_folder:
                emptied += [f"{entry.name}/{inner}" for inner in self._emptied(f"{prefix}{entry.name}/")]
        return emptied

    def _has_files(self, prefix: str, entry: Entry) -> bool:
        inner = f"{prefix}{entry.name}/"
        return not entry.is_folder or any(self._has_files(inner, child) for child in self._children(inner))

    def _children(self, prefix: str) -> Sequence[Entry]:
        try:
            children = self._files.ls(prefix.rstrip("/") or "/", detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [
            Entry(posixpath.basename(name), child["type"] == "directory", child.get("size") or 0, _modified_ms(child))
            for child in children
            if (name := child["name"].strip("/")) != prefix.strip("/")
        ]

    def _delete(self, path: str) -> None:
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            self._files.rm_file(path)


def _modified_ms(details: Mapping[str, Any]) -> int:
    for key in _TIME_KEYS:
        match details.get(key):
            case datetime() as moment:
                return int(moment.timestamp() * 1000)
            case int() | float() as seconds:
                return int(seconds * 1000)
            case str() as text:
                with suppress(ValueError):
                    return int(datetime.fromisoformat(text).timestamp() * 1000)
    # A file of unknown age counts as new, so that it is never collected as an old orphan.
    return time.time_ns() // 1_000_000
