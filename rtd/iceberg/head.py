"""A table's current metadata file: finding it, and making the next one current."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rtd.errors import ConflictError, CorruptionError
from rtd.iceberg.folder import IcebergFolder
from rtd.iceberg.pending_checks import Check, PendingChecks
from rtd.iceberg.table_metadata import TableMetadata
from rtd.lake.version_set import VersionSet
from rtd.tasks import map_concurrently

log = logging.getLogger(__name__)

_LAYOUT_PROPERTY = "rtd.iceberg-layout"
_LAYOUT = "1"
"""This versions the files' names and the meaning of their ids. Metadata with another layout is rebuilt."""
_TABLE_PROPERTY = "rtd.table"


class _ConcurrentUpdateError(ConflictError):
    """The metadata files have changed behind our back, perhaps by a write of our own whose reply was lost."""


class MetadataFile(NamedTuple):
    url: str
    metadata: TableMetadata
    text: bytes


class Head:
    """This process's copy of the current metadata file and the version hint.

    Make one call at a time, and only read the attributes. Only a daemon that may write the table calls `commit`,
    `repair_hint` and `remove_all`.

    A commit first asks storage whether the table is still ours, and then creates the next file if that is absent. A
    former owner that stalls between the two finds its number taken, or so old that no reader uses it. If an error or a
    cancellation leaves the outcome of a write unknown, a check becomes due, and `load` reads storage again.
    """

    def __init__(self, versions: VersionSet, folder: IcebergFolder, checks: PendingChecks) -> None:
        self.number = 0
        """The number of the newest metadata file, or 0 if there is none."""
        self.file: MetadataFile | None = None
        """The newest metadata file. It is `None` if that is missing, damaged or another table's."""
        self._hint = 0
        self._in_flight_number = 0
        """The number of a metadata file that we have sent without getting an answer, or 0."""
        self._versions = versions
        self._folder = folder
        self._checks = checks

    @property
    def identifying_properties(self) -> dict[str, str]:
        """The table properties that mark a metadata file as this table's."""
        return {_LAYOUT_PROPERTY: _LAYOUT, _TABLE_PROPERTY: self._versions.files.identity}

    @property
    def is_hint_current(self) -> bool:
        return self._hint == self.number

    @property
    def has_commit_in_flight(self) -> bool:
        return self._in_flight_number > self.number

    def assume_writes_arrived(self) -> None:
        """Call this once the writes that got no answer have had time to arrive."""
        self._checks.make_delayed_due()
        self._in_flight_number = 0

    async def load(self) -> None:
        """Read the newest metadata file and the hint, if that check is due. This writes nothing."""
        with self._checks.performing(Check.METADATA) as due:
            if not due:
                return
            hint = await self._folder.read_hint()
            number = max(await self._folder.metadata_numbers(hint), default=0)
            file = await self._read(number)
            if number and file is None:  # Many newer files may have come since the listing, and displaced this one.
                number = max(await self._folder.metadata_numbers(hint), default=0)
                file = await self._read(number)
        self._checks.add(Check.LINEAGE if file is self.file else Check.LINEAGE | Check.FILES | Check.TAGS)
        self.number = number
        self.file = file
        self._hint = hint

    async def _read(self, number: int) -> MetadataFile | None:
        """Return `self.file` itself if storage has the same bytes, so that callers can compare by identity."""
        text = await self._folder.read_metadata(number) if number else None
        if text is None:
            return None
        if self.file and number == self.number and text == self.file.text:
            return self.file
        url = self._folder.metadata_url(number)
        try:
            metadata = await self._folder.runtime.compute(lambda: TableMetadata.decode(text), len(text))
        except CorruptionError as error:
            log.warning("%s is damaged, and will be written anew: %s", url, error)
            return None
        is_ours = self.identifying_properties.items() <= metadata.properties.items()
        return MetadataFile(url, metadata, text) if is_ours and metadata.location == self._folder.url else None

    async def refresh(self) -> None:
        """Read what the table's owner has published. A former owner writes only to undo its own late hint."""
        self._checks.add(Check.METADATA)
        await self.load()
        with self._checks.performing(Check.OWN_HINT) as due:
            if due and self.file and self._hint < self.number:
                await self._folder.update_hint(self.number)

    async def commit(self, metadata: TableMetadata) -> None:
        """Make this the current metadata. Raises `StaleError` if someone else has changed the table."""
        text = await self._folder.runtime.compute(metadata.encode, 64 * len(metadata.snapshots), bulk=True)
        await map_concurrently(lambda check: check(), [self._versions.check_current, self._check_base])
        self._in_flight_number = self.number + 1
        with self._writing(Check.METADATA):
            is_created = await self._folder.create_metadata(self._in_flight_number, text)
        self._in_flight_number = 0
        if not is_created:
            raise self._concurrent_update()
        self.number += 1
        self.file = MetadataFile(self._folder.metadata_url(self.number), metadata, text)
        await self._update_hint()

    async def _check_base(self) -> None:
        """The file that a commit builds on must exist. Otherwise its manifests may be gone, or its successor too."""
        if self.file and await self._read(self.number) is not self.file:
            raise self._concurrent_update()

    async def repair_hint(self, *, force: bool = False) -> None:
        """Rewrite the hint if a crash or a late write has left it wrong. With `force`, rewrite it in any case."""
        with self._checks.performing(Check.OWN_HINT):
            if self.file and (force or not self.is_hint_current):
                await self._versions.check_current()
                await self._update_hint()

    async def _update_hint(self) -> None:
        with self._writing(Check.METADATA | Check.OWN_HINT):
            self._hint = await self._folder.update_hint(self.number)
        if not self.is_hint_current:
            raise self._concurrent_update()

    async def remove_all(self) -> None:
        """Empty the folder, unless it is known to be empty."""
        with self._checks.performing(Check.METADATA) as due:
            if not (due or self.number):
                return
            numbers = await self._folder.metadata_numbers(self.number)
            paths = await self._folder.list_files()
            if numbers or paths or await self._folder.read_hint():
                await self._versions.check_current()
                with self._writing(Check.METADATA):
                    await self._folder.remove_all(numbers, paths)
        self.number = 0
        self.file = None
        self._hint = 0

    @contextmanager
    def _writing(self, checks_after_failure: Check) -> Iterator[None]:
        """Schedule the checks that must follow a write.

        A write that fails may have taken effect, or may do so later. Even one that succeeds may have been retried, and
        its first request may still arrive.
        """
        self._checks.add_delayed(Check.METADATA)
        try:
            yield
        except BaseException:
            self._checks.add(checks_after_failure)
            self._checks.add_delayed(checks_after_failure)
            raise

    def _concurrent_update(self) -> ConflictError:
        self._checks.add(Check.METADATA)
        return _ConcurrentUpdateError(f"someone else has changed the Iceberg metadata in {self._folder.url}")


async def retry_after_concurrent_update(change: Callable[[], Awaitable[None]]) -> None:
    """Try once more if a metadata file lands late, as from a cancelled attempt or the last owner, and build on it."""
    try:
        await change()
    except _ConcurrentUpdateError as error:
        log.info("%s; reading it", error)
        await change()
