"""Where a table's Iceberg files lie, and how they are read, written and removed.

    iceberg/metadata/v<N>.metadata.json              The highest N is current.
    iceberg/metadata/version-hint.text               That N, for readers that do not list the folder
    iceberg/files/<S>-list-<parent>-<uuid>.avro      The manifest list of snapshot S
    iceberg/files/<S>-manifest-<uuid>.avro           A manifest that snapshot S added
    iceberg/files/<S>-deletes-<uuid>-<index file>.*  The vectors of a Paimon index file, as snapshot S added them

The table's own `metadata` folder is not used, because Java Paimon's Iceberg mode may delete it.
"""

import logging
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import anyio

from rtd.backend import Entry
from rtd.backoff import Backoff
from rtd.errors import UnavailableError
from rtd.lake.files import ICEBERG_FOLDER, TableFiles
from rtd.lake.storage import RETRY_NEVER, Storage, StorageFullError
from rtd.tasks import map_concurrently

T = TypeVar("T")

log = logging.getLogger(__name__)

FILES = "files"

_HINT = "metadata/version-hint.text"
_METADATA_NAME = re.compile(r"v([1-9][0-9]{0,17})\.metadata\.json")
_FILE_NAME = re.compile(r"([0-9]+)-(?:list-([0-9]+)-.+|manifest-.+|deletes-.{36}-(.+))\.(?:avro|puffin|parquet)")
_OLDER_KEPT = 10
"""This many older metadata files are kept, for readers that have just read the hint."""


class FileName(NamedTuple):
    """The parts of the name of a file in `FILES`."""

    snapshot_id: int
    parent_id: int | None
    """Only a manifest list has one. It is 0 if the list shares no manifest with an earlier one."""
    index_name: str | None
    """Only a delete file has one."""

    @classmethod
    def parse(cls, path: str) -> "FileName | None":
        match = _FILE_NAME.fullmatch(path.rpartition("/")[2])
        return match and cls(int(match[1]), None if match[2] is None else int(match[2]), match[3])


class IcebergFolder:
    """The folder `iceberg` of one table. It has its own `Storage`, so that a fault here does not slow the table.

    No name in `FILES` is used twice, so a late write or delete harms no other file. The only state is the list of the
    files that were written since the last metadata file was sent, so writers must take turns.
    """

    def __init__(self, files: TableFiles) -> None:
        self.storage = files.storage.subfolder(ICEBERG_FOLDER)
        self.sweep_storage = files.storage.subfolder(ICEBERG_FOLDER)
        """A sweep lists through this. A large folder takes long to list, which `storage` would report as a stall."""
        # Some readers refuse a path without a scheme. Iceberg escapes nothing in a URL.
        self.table_url = files.storage.url if "://" in files.storage.url else f"file://{files.storage.url}"
        self.url = f"{self.table_url}/{ICEBERG_FOLDER}"
        self.runtime = files.runtime
        self._uncommitted: list[str] = []

    def new_list(self, snapshot_id: int, parent_id: int | None) -> str:
        return f"{self.url}/{FILES}/{snapshot_id}-list-{parent_id or 0}-{self.runtime.uuid()}.avro"

    def new_manifest(self, snapshot_id: int) -> str:
        return f"{self.url}/{FILES}/{snapshot_id}-manifest-{self.runtime.uuid()}.avro"

    def new_deletes(self, snapshot_id: int, index_name: str, suffix: str) -> str:
        return f"{self.url}/{FILES}/{snapshot_id}-deletes-{self.runtime.uuid()}-{index_name}.{suffix}"

    @staticmethod
    def path_of(url: str) -> str:
        """Only the name is taken from a file's URL, since that goes stale when a table moves."""
        return f"{FILES}/{url.rpartition('/')[2]}"

    async def read(self, url: str, decode: Callable[[bytes], T]) -> T:
        path = self.path_of(url)
        data = await self.storage.read(path)
        with self.storage.naming(path):
            return await self.runtime.compute(lambda: decode(data), bulk=True)

    async def write(self, url: str, data: bytes) -> None:
        self._uncommitted.append(self.path_of(url))
        await self.storage.write(self.path_of(url), data)

    async def create_metadata(self, number: int, text: bytes) -> bool:
        """Return whether the number was free. The file may exist after an error, so the files that it names stay."""
        self._uncommitted = []
        return await self.storage.create(self.metadata_path(number), text)

    async def discard_uncommitted(self) -> None:
        """Delete the files that no metadata file can name. Otherwise every failing retry would add to them."""
        paths = self._uncommitted
        self._uncommitted = []
        try:
            await map_concurrently(self.storage.retrying(RETRY_NEVER).delete, paths)
        except UnavailableError as error:
            log.info("%s; the file is left to the sweep", error)

    @staticmethod
    def metadata_path(number: int) -> str:
        return f"metadata/v{number}.metadata.json"

    def metadata_url(self, number: int) -> str:
        return f"{self.url}/{self.metadata_path(number)}"

    async def read_metadata(self, number: int) -> bytes | None:
        return await self.storage.read_if_present(self.metadata_path(number))

    async def metadata_numbers(self, hint: int = 0) -> list[int]:
        """Return the metadata files' numbers, rising. A listing may lag behind, so newer files are probed by name."""
        numbers = await self._listed_numbers()
        following = max(max(numbers, default=0) + 1, hint)
        while await self.storage.exists(self.metadata_path(following)):
            numbers.append(following)
            following += 1
        return numbers

    async def _listed_numbers(self) -> list[int]:
        matches = (_METADATA_NAME.fullmatch(entry.name) for entry in await self.storage.list("metadata"))
        return sorted(int(match[1]) for match in matches if match)

    async def read_hint(self) -> int:
        """Return the number in the hint, or 0 if that is missing or damaged."""
        text = await self.storage.read_if_present(_HINT) or b""
        return int(text) if re.fullmatch(rb"[1-9][0-9]{0,17}", text) else 0

    async def update_hint(self, number: int) -> int:
        """Point the hint at this metadata file or a newer one, remove old files, and return the hint's number.

        Storage cannot fence the hint, so a former owner's late write may set it back. That writer then repairs it,
        because it looks for newer files after each write.
        """
        numbers = await self._listed_numbers()
        hinted = 0
        backoff = Backoff(self.storage.retry, self.runtime.random)
        while (number := max([number, *numbers])) != hinted:
            try:  # Storage would retry with the same number, which a new owner may have passed by then.
                await self.storage.retrying(RETRY_NEVER).write(_HINT, str(number).encode())
                hinted = number
            except UnavailableError as error:
                delay_s = backoff.next_delay_s()
                if delay_s is None or isinstance(error, StorageFullError):
                    raise
                log.info("%s; trying again", error)
                await anyio.sleep(delay_s)
            numbers = await self.metadata_numbers(number)
        await self._remove_metadata([old for old in numbers if old < number - _OLDER_KEPT])
        return number

    async def make_room(self) -> None:
        """On a full disk, remove the metadata files that neither the listing nor the hint leads to."""
        hint = await self.read_hint()
        await self._remove_metadata([old for old in (await self.metadata_numbers())[:-1] if old != hint])

    async def list_files(self, storage: Storage | None = None) -> dict[str, Entry]:
        """List the manifests, manifest lists and delete files, by their paths."""
        entries = await (storage or self.storage).list(FILES)
        return await self.runtime.compute(
            lambda: {f"{FILES}/{entry.name}": entry for entry in entries if FileName.parse(entry.name)},
            64 * len(entries),
            bulk=True,
        )

    async def remove_all(self, numbers: list[int], paths: Iterable[str]) -> None:
        """Remove the metadata files first, so that no reader finds a table that lacks a part."""
        await self.storage.delete(_HINT)
        await self._remove_metadata(numbers)
        await map_concurrently(self.storage.delete, paths)

    async def _remove_metadata(self, numbers: list[int]) -> None:
        for number in numbers:  # The oldest go first, so that a reader who lists them is never sent back in time.
            await self.storage.delete(self.metadata_path(number))
