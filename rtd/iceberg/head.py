"""A table's current metadata file: finding it, and making the next one current."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rtd.errors import ConflictError, CorruptionError
from rtd.iceberg.doubts import Doubt, Doubts
from rtd.iceberg.folder import IcebergFolder
from rtd.iceberg.table_metadata import TableMetadata
from rtd.lake.version_set import VersionSet
from rtd.tasks import map_concurrently

log = logging.getLogger(__name__)

_LAYOUT_PROPERTY = "rtd.iceberg-layout"
_LAYOUT = "1"
"""The version of the files' names, and of what their ids mean. Metadata of another one is written anew."""
_TABLE_PROPERTY = "rtd.table"


class _OvertakenError(ConflictError):
    """Someone else has changed the metadata files. It may be an attempt of our own, whose reply was lost."""


class Shown(NamedTuple):
    """The current metadata file."""

    url: str
    metadata: TableMetadata
    text: bytes


class Head:
    """What this process knows of the current metadata file and the hint. Make one call at a time.

    Each change is the creation of the next file, if that is absent, just after storage has shown that the table is
    still ours. A former owner that is held up in between finds the number taken, or else long out of date. What an
    error or a cancellation leaves unknown is put in doubt, and `load` reads it again. Callers only read the attributes.
    """

    def __init__(self, versions: VersionSet, folder: IcebergFolder, doubts: Doubts) -> None:
        self.number = 0
        """That of the newest file. This may be damaged or another table's, and then none is shown."""
        self.shown: Shown | None = None
        self._hint = 0
        self._sent_number = 0
        """That of a file whose request has got no answer."""
        self._versions = versions
        self._folder = folder
        self._doubts = doubts

    @property
    def marks(self) -> dict[str, str]:
        """The properties by which we know a metadata file as ours."""
        return {_LAYOUT_PROPERTY: _LAYOUT, _TABLE_PROPERTY: self._versions.files.identity}

    @property
    def is_hinted(self) -> bool:
        return self._hint == self.number

    @property
    def may_advance(self) -> bool:
        """Whether a file that we have sent may yet arrive."""
        return self._sent_number > self.number

    def recheck(self) -> None:
        """Call this once late writes have had time to arrive."""
        self._doubts.raise_later_ones()
        self._sent_number = 0

    async def load(self) -> None:
        """Find the current file, unless it is known. This writes nothing."""
        with self._doubts.settling(Doubt.METADATA) as doubts:
            if not doubts:
                return
            hint = await self._folder.hint()
            number = max(await self._folder.numbers(hint), default=0)
            shown = await self._read(number)
            if number and shown is None:  # It may have been removed since the listing, for many newer ones.
                number = max(await self._folder.numbers(hint), default=0)
                shown = await self._read(number)
        self._doubts.add(Doubt.LINEAGE if shown is self.shown else Doubt.LINEAGE | Doubt.FILES | Doubt.TAGS)
        self.number = number
        self.shown = shown
        self._hint = hint

    async def _read(self, number: int) -> Shown | None:
        text = await self._folder.read_metadata(number) if number else None
        if text is None:
            return None
        if self.shown and number == self.number and text == self.shown.text:
            return self.shown
        url = self._folder.metadata_url(number)
        try:
            metadata = await self._folder.runtime.compute(lambda: TableMetadata.decode(text), len(text))
        except CorruptionError as error:
            log.warning("%s is damaged, and will be written anew: %s", url, error)
            return None
        is_ours = self.marks.items() <= metadata.properties.items() and metadata.location == self._folder.url
        return Shown(url, metadata, text) if is_ours else None

    async def follow(self) -> None:
        """Find what the table's owner has published. A former owner writes only to undo its own late hint."""
        self._doubts.add(Doubt.METADATA)
        await self.load()
        with self._doubts.settling(Doubt.OWN_HINT) as doubts:
            if doubts and self.shown and self._hint < self.number:
                await self._folder.announce(self.number)

    # Only a daemon that may write the table calls the rest.

    async def advance(self, metadata: TableMetadata) -> None:
        """Make this the current metadata. Raises `StaleError` if someone else has changed the table."""
        text = await self._folder.runtime.compute(metadata.encode, 64 * len(metadata.snapshots), bulk=True)
        await map_concurrently(lambda check: check(), [self._versions.check_current, self._check_shown])
        self._sent_number = self.number + 1
        with self._changing(Doubt.METADATA):
            is_created = await self._folder.create_metadata(self._sent_number, text)
        self._sent_number = 0
        if not is_created:
            raise self._overtaken()
        self.number += 1
        self.shown = Shown(self._folder.metadata_url(self.number), metadata, text)
        await self._announce()

    async def _check_shown(self) -> None:
        """If the file that we build on is gone, then so may be its manifests, or many newer files have come."""
        if self.shown and await self._read(self.number) is not self.shown:
            raise self._overtaken()

    async def mend_hint(self, *, even_if_right: bool = False) -> None:
        """A crash may have come between a metadata file and its hint, or a late write after them."""
        with self._doubts.settling(Doubt.OWN_HINT):
            if self.shown and (even_if_right or not self.is_hinted):
                await self._versions.check_current()
                await self._announce()

    async def _announce(self) -> None:
        with self._changing(Doubt.METADATA | Doubt.OWN_HINT):
            self._hint = await self._folder.announce(self.number)
        if not self.is_hinted:
            raise self._overtaken()

    async def remove_all(self) -> None:
        """Empty the folder, unless it is known to be empty."""
        with self._doubts.settling(Doubt.METADATA) as doubts:
            if not (doubts or self.number):
                return
            numbers = await self._folder.numbers(self.number)
            paths = list(await self._folder.sizes())
            if numbers or paths or await self._folder.hint():
                await self._versions.check_current()
                with self._changing(Doubt.METADATA):
                    await self._folder.remove_all(numbers, paths)
        self.number = 0
        self.shown = None
        self._hint = 0

    @contextmanager
    def _changing(self, doubts: Doubt) -> Iterator[None]:
        """A request that fails may have taken effect, or may do so later. So may one that had to be repeated."""
        self._doubts.add_later(Doubt.METADATA)
        try:
            yield
        except BaseException:
            self._doubts.add(doubts)
            self._doubts.add_later(doubts)
            raise

    def _overtaken(self) -> ConflictError:
        self._doubts.add(Doubt.METADATA)
        return _OvertakenError(f"someone else has changed the Iceberg metadata in {self._folder.url}")


async def despite_late_writes(change: Callable[[], Awaitable[None]]) -> None:
    """A file that a cancelled attempt or the last owner sent may land late. The second try builds on it."""
    try:
        await change()
    except _OvertakenError as error:
        log.info("%s; reading it", error)
        await change()
