"""The storage protocol, and how its plugins are found. This module is public: see docs/backends.md."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, Protocol, runtime_checkable

__all__ = ["Backend", "BackendOpener", "Entry", "open_backend"]

# These are Hadoop's names for S3.
_SCHEME_ALIASES = {"s3a": "s3", "s3n": "s3"}


@dataclass(frozen=True, slots=True)
class Entry:
    """A file or folder in a listing. A folder's size and time mean nothing."""

    name: str
    is_folder: bool
    size: int = 0
    modified_ms: int = 0


class Backend(Protocol):
    """Files under one root.

    Paths are relative, separated by `/`, and literal: no character in them is a pattern or an escape. A path that
    would leave the root raises `ValueError`. Folders come and go with their files.

    Every storage fault is an `OSError`. After one, a write, create or delete may or may not have happened; rtd sends
    it again with the same bytes.
    """

    @property
    def url(self) -> str:
        """The root as other engines spell it, without secrets or a final slash."""

    @property
    def creates_atomically(self) -> bool:
        """Whether `create` has exactly one winner when processes race."""

    async def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        """The bytes from `start` up to `end`, or to the file's end. Raises `FileNotFoundError`."""

    async def write(self, path: str, data: bytes | memoryview) -> None:
        """Create or replace a file. Readers see all of it or none, and it is durable on return."""

    async def create(self, path: str, data: bytes) -> None:
        """Like `write`, but raises `FileExistsError` and changes nothing if the file exists.

        Raises `NotImplementedError` if the store turns the condition down.
        """

    async def list(self, folder: str) -> Sequence[Entry]:
        """What lies directly in a folder, in any order; nothing if there is no such folder. `""` is the root."""

    async def delete(self, path: str) -> None:
        """Remove a file. A missing file is no error."""


@runtime_checkable
class TidyingBackend(Protocol):
    """What a backend may offer besides, if its deletes can leave something behind. A purge ends by calling it."""

    async def tidy(self, folder: str) -> Sequence[str]:
        """Make the deletes below a folder durable, and remove the folders there that have no file at any depth.

        Writes go on meanwhile. It returns the empty folders that it cannot remove safely, relative to `folder`.
        """


BackendOpener = Callable[[str, Mapping[str, Any]], AbstractAsyncContextManager[Backend]]
"""What an entry point in the group `rtd.backends` names. It is called with the URL and the storage options."""


def open_backend(url: str, options: Mapping[str, Any] | None = None) -> AbstractAsyncContextManager[Backend]:
    """Open a path or URL with the plugin named after its scheme, or else with the one named `fsspec`."""
    scheme, separator, _ = url.partition("://")
    name = scheme.lower() if separator else "file"
    plugins = entry_points(group="rtd.backends")
    if name not in plugins.names:
        name = _SCHEME_ALIASES.get(name, "fsspec")
    opener: BackendOpener = plugins[name].load()
    return opener(url, options or {})


async def probe_creates(backend: Backend, path: str) -> str | None:
    """What is wrong with a store's `create`, if anything: some stores that look like S3 do not honour its condition.

    The probe uses a file at `path`, and removes it. It is harmless to repeat after a storage fault.
    """
    try:
        await backend.create(path, b"first")
        await backend.create(path, b"second")
    except FileExistsError:
        return None
    except NotImplementedError as error:
        return f"refuses If-None-Match ({error})"
    finally:
        await backend.delete(path)
    return "ignores If-None-Match"
