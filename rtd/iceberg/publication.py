"""Keeping one table's Iceberg metadata in step with its Paimon snapshots, schemas and tags."""

import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Flag, auto
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from rtd.errors import ConflictError, CorruptionError, NotFoundError, UnavailableError, UnsupportedError
from rtd.format.iceberg_rules import location_obstacles, misfits, table_obstacles
from rtd.format.schema import TableSchema
from rtd.iceberg.audit import check_files
from rtd.iceberg.folder import IcebergFolder
from rtd.iceberg.manifests import ManifestFormat
from rtd.iceberg.name_mapping import keeps_mapping, needs_mapping, with_mapping
from rtd.iceberg.snapshots import Contents, SnapshotWriter
from rtd.iceberg.sweep import find_unused
from rtd.iceberg.table_metadata import MAIN_BRANCH, TableMetadata
from rtd.lake.metadata import snapshot_path
from rtd.lake.outdated import OutdatedFilesError
from rtd.lake.storage import StorageFullError
from rtd.lake.tags import list_tags
from rtd.lake.time_travel import TAG_PREFIX, schema_at, version_as_of
from rtd.lake.version import Version
from rtd.lake.version_set import VersionSet
from rtd.tasks import map_concurrently

log = logging.getLogger(__name__)

_LAYOUT_PROPERTY = "rtd.iceberg-layout"
_LAYOUT = "1"
"""The version of the files' names, and of what their ids mean. Metadata of another one is written anew."""
_TABLE_PROPERTY = "rtd.table"


class Doubt(Flag):
    """What must be looked at in storage before it is relied on."""

    NONE = 0
    METADATA = auto()
    """Which metadata file is current, and what the hint says."""
    OWN_HINT = auto()
    """Whether a write of ours, which was cut short, has turned the hint back."""
    LINEAGE = auto()
    """Whether Paimon still has the snapshot that is shown. Another engine may have rolled it back or expired it."""
    FILES = auto()
    """Whether the files of that snapshot are sound."""
    HISTORY = auto()
    """Whether those of all snapshots are."""
    TAGS = auto()
    """Which tags the table has."""


class _OvertakenError(ConflictError):
    """Someone else has changed the metadata files. It may be an attempt of our own, whose reply was lost."""


class Shown(NamedTuple):
    """The current metadata file."""

    url: str
    metadata: TableMetadata
    text: bytes


def is_whole(schema: TableSchema, version: Version) -> bool:
    """Whether a version may be published. One that waits for its lift holds replaced rows that no vector marks."""
    return version.snapshot is not None and not (schema.has_lifts and version.with_level_0)


class Publication:
    """What Iceberg's readers see of one table, and the ways to change that. Make one call at a time.

    Each change is the creation of the next metadata file, if that is absent, just after storage has shown that the
    table is still ours. So readers see whole versions, in order. What an error or a cancellation leaves unknown stays
    in doubt, and the next call reads it again. Callers only read `shown` and `tags_left_out`, but may raise a doubt at
    any moment.
    """

    def __init__(self, versions: VersionSet) -> None:
        self.folder = IcebergFolder(versions.files)
        self.shown: Shown | None = None
        self.tags_left_out: dict[str, str] = {}
        """Why Iceberg's readers do not see a tag, by its name."""
        self.later_doubts = Doubt.NONE
        """What a write that is still on its way could change. `recheck` raises these doubts."""
        self._versions = versions
        self._table = versions.files
        self._doubts = Doubt.METADATA | Doubt.FILES | Doubt.TAGS
        self._number = 0
        """The number of the newest metadata file. That may be damaged or another table's, and then none is shown."""
        self._hint = 0
        self._sent_number = 0
        """The last metadata file that we sent. Until its number is taken, it may be on its way."""
        self._contents: Contents | None = None
        self._form: ManifestFormat | None = None

    @property
    def snapshot_id(self) -> int:
        """The id of the snapshot that readers see, or 0."""
        return (self.shown and self.shown.metadata.current_snapshot_id) or 0

    @property
    def is_loaded(self) -> bool:
        return Doubt.METADATA not in self._doubts

    def doubt(self, doubts: Doubt) -> None:
        self._doubts |= doubts

    def recheck(self) -> None:
        self.doubt(self.later_doubts)
        self.later_doubts = Doubt.NONE
        self._is_create_unanswered = False

    def unload(self) -> None:
        """Free the manifests of a table that nobody uses."""
        self._contents = None
        self.doubt(Doubt.METADATA | Doubt.FILES | Doubt.TAGS)

    @contextmanager
    def _settling(self, among: Doubt) -> Iterator[Doubt]:
        """Gives those of these doubts that stand. They end if the block succeeds, unless they are raised meanwhile."""
        doubts = self._doubts & among
        self._doubts &= ~doubts
        try:
            yield doubts
        except BaseException:
            self.doubt(doubts)
            raise

    @contextmanager
    def _changing_metadata(self, doubts: Doubt = Doubt.METADATA) -> Iterator[None]:
        """A request that fails may have taken effect, and one that was repeated may take effect again."""
        self.later_doubts |= Doubt.METADATA
        try:
            yield
        except BaseException:
            self.doubt(doubts)
            self.later_doubts |= doubts
            raise

    async def load(self) -> None:
        """Find the current metadata file, unless it is known. This writes nothing."""
        with self._settling(Doubt.METADATA) as doubts:
            if not doubts:
                return
            hint = await self.folder.hint()
            number = max(await self.folder.numbers(hint), default=0)
            shown = await self._read(number) if number else None
            if number and shown is None:  # Ten newer ones may have come since the listing.
                number = max(await self.folder.numbers(hint), default=0)
                shown = await self._read(number)
        self.doubt(Doubt.LINEAGE if shown is self.shown else Doubt.LINEAGE | Doubt.FILES | Doubt.TAGS)
        self.shown = shown
        self._number = number
        self._hint = hint

    async def follow(self) -> None:
        """Find what the table's owner has published. A former owner writes only to undo its own late hint."""
        self.doubt(Doubt.METADATA)
        await self.load()
        with self._settling(Doubt.OWN_HINT) as doubts:
            if doubts and self.shown and self._hint < self._number:
                await self.folder.announce(self._number)

    async def _read(self, number: int) -> Shown | None:
        path = self.folder.metadata_path(number)
        text = await self.folder.storage.read_if_present(path)
        if text is None:
            return None
        if self.shown and number == self._number and text == self.shown.text:
            return self.shown
        try:
            metadata = await self._table.runtime.compute(lambda: TableMetadata.decode(text), len(text))
        except CorruptionError as error:
            log.warning("%s/%s is damaged, and will be written anew: %s", self.folder.url, path, error)
            return None
        is_ours = self._marks().items() <= metadata.properties.items() and metadata.location == self.folder.url
        return Shown(f"{self.folder.url}/{path}", metadata, text) if is_ours else None

    def _marks(self) -> dict[str, str]:
        return {_LAYOUT_PROPERTY: _LAYOUT, _TABLE_PROPERTY: self._table.identity}

    # Publishing.

    async def publish(self, versions: Sequence[Version], *, has_failed: bool = False) -> None:
        """Show the table's schema, its tags, and those of these rising versions that are new.

        Each version must be whole and fit that schema. If the option is off, this removes all of the files instead.
        `has_failed` says that the last call did.
        """
        schema = self._versions.schema
        if schema.options.iceberg is None:
            await self._withdraw()
            return
        try:
            await _despite_late_writes(partial(self._publish, schema, schema.options.iceberg, versions, has_failed))
        except UnavailableError:
            await self.folder.discard_unnamed()
            raise

    async def _publish(
        self, schema: TableSchema, format_version: int, versions: Sequence[Version], has_failed: bool
    ) -> None:
        await self.load()
        # While the metadata's folder refuses writes, this keeps each attempt from leaving more manifests behind.
        await self._mend_hint(is_probe=has_failed)
        for obstacle in (*table_obstacles(schema), *location_obstacles(self.folder.url)):
            raise UnsupportedError(obstacle)
        with self._settling(Doubt.LINEAGE | Doubt.FILES | Doubt.HISTORY) as doubts:
            await self._publish_rows(schema, format_version, versions, doubts)
        with self._settling(Doubt.TAGS) as doubts:
            if doubts:
                await self._publish_tags()

    async def _publish_rows(
        self, schema: TableSchema, format_version: int, versions: Sequence[Version], doubts: Doubt
    ) -> None:
        if self._form is None or self._form.schema is not schema:
            self._form = await self._table.runtime.compute(lambda: ManifestFormat(schema, format_version))
        metadata = self._continued(schema, format_version)
        contents = None
        try:
            if metadata and doubts:
                await self._check(metadata, doubts)
            if metadata and Doubt.LINEAGE in doubts:
                metadata = await self._without_expired(metadata)
            if metadata and any(version.id > self.snapshot_id for version in versions):
                contents = await self._current_contents(metadata, self._form)
        except CorruptionError as error:
            await self._versions.check_current()  # A later owner may have removed the files, and then all is well.
            log.warning("the Iceberg metadata of %s is damaged, and will be written anew: %s", self._table.name, error)
            metadata = None
        if metadata is None:
            if self._versions.version.id and not versions:  # An empty table would be no version that ever was.
                if self._number:
                    raise ConflictError("its metadata must be written anew, which waits for the newest rows' lift")
                return
            await self._versions.check_current()  # The metadata may be missing because the table has been dropped.
            metadata = self._fresh(schema, format_version)
        for version in versions:
            if version.id > (metadata.current_snapshot_id or 0):
                writer = SnapshotWriter(self._table, self.folder, self._form, version, contents, metadata.next_row_id)
                try:
                    contents = await writer.write()
                except OutdatedFilesError:
                    if version is versions[-1]:
                        raise
                    continue  # A compaction may have rewritten those files since.
                metadata = metadata.with_current(contents.snapshot)
        await self._commit(metadata)
        self._contents = contents or self._contents

    def _continued(self, schema: TableSchema, format_version: int) -> TableMetadata | None:
        """The current metadata with this schema, unless Iceberg has no way from the one to the other."""
        metadata = self.shown and self.shown.metadata
        if metadata is None or metadata.format_version != format_version:
            return None
        earlier = self._table.schemas.get(metadata.current_schema_id)
        if earlier is None or self.snapshot_id > self._versions.version.id:  # Another engine has rolled the table back.
            return None
        if not keeps_mapping(metadata, self._table.schemas, schema):
            return None
        return None if earlier is not schema and any(misfits(earlier, schema)) else metadata.with_current_schema(schema)

    async def _check(self, metadata: TableMetadata, doubts: Doubt) -> None:
        """Raise `CorruptionError` if these doubts are well founded."""
        current = metadata.current
        if current is None:
            return
        if Doubt.LINEAGE in doubts:
            original = await self._table.metadata.snapshot(current.snapshot_id)
            if original is None or original.time_ms != current.timestamp_ms:
                raise CorruptionError(f"another engine has expired or rolled back snapshot {current.snapshot_id}")
        if doubts & (Doubt.FILES | Doubt.HISTORY):
            await check_files(self.folder, metadata, metadata.snapshots if Doubt.HISTORY in doubts else [current])

    async def _without_expired(self, metadata: TableMetadata) -> TableMetadata:
        """Another engine may have expired the start of the history, and deleted its files."""
        log = metadata.snapshot_log
        if len(log) < 2 or await self._table.storage.exists(snapshot_path(log[0].snapshot_id)):
            return metadata
        return metadata.with_history((await self._versions.kept_snapshots()).start, len(log))

    def _fresh(self, schema: TableSchema, format_version: int) -> TableMetadata:
        """Metadata without a history. Clients that hold the table refuse another UUID, so that is kept."""
        self.doubt(Doubt.TAGS)
        uuid = self.shown.metadata.table_uuid if self.shown else self._table.runtime.uuid()
        metadata = TableMetadata.empty(schema, format_version, uuid, self.folder.url)
        return replace(metadata, properties=self._marks())

    async def _current_contents(self, metadata: TableMetadata, form: ManifestFormat) -> Contents | None:
        current = metadata.current
        if current and not (self._contents and self._contents.snapshot == current):
            self._contents = await Contents.load(self._table, self.folder, form, current)
        return self._contents if current else None

    async def _publish_tags(self) -> None:
        if self.shown is None:
            return
        metadata = self.shown.metadata
        tags = {}
        left_out = {}
        for tag in await list_tags(self._table):
            try:
                metadata = await self._with_tagged(metadata, tag.name, tag.snapshot.id)
                tags[tag.name] = tag.snapshot.id
            except (UnsupportedError, CorruptionError, NotFoundError) as error:
                left_out[tag.name] = str(error)
        await self._commit(metadata.with_tags(tags))
        self.tags_left_out = left_out

    async def _with_tagged(self, metadata: TableMetadata, name: str, snapshot_id: int) -> TableMetadata:
        """The metadata with a tag's snapshot. One that the history lacks gets manifests of its own."""
        if name == MAIN_BRANCH:
            raise UnsupportedError("Iceberg keeps this name for the table's branch")
        if metadata.snapshot(snapshot_id):
            return metadata
        if snapshot_id > (metadata.current_snapshot_id or 0):
            self.doubt(Doubt.TAGS)
            raise UnsupportedError("its snapshot has yet to be published")
        async with version_as_of(self._versions, TAG_PREFIX + name) as version:
            schema = schema_at(self._versions, version)
            for obstacle in (*table_obstacles(schema), *misfits(schema, self._versions.schema)):
                raise UnsupportedError(obstacle)
            if version.id != snapshot_id:
                raise NotFoundError("it has just been deleted")
            if not is_whole(schema, version):
                raise UnsupportedError("its snapshot has rows that were not lifted yet")
            form = ManifestFormat(schema, metadata.format_version)
            contents = await SnapshotWriter(self._table, self.folder, form, version, None, metadata.next_row_id).write()
        return metadata.with_past(contents.snapshot, schema)

    async def _commit(self, metadata: TableMetadata, oldest_id: int = 0) -> None:
        """Make this the current metadata, without the history below `oldest_id`, if that changes anything."""
        if needs_mapping(metadata):
            metadata = await self._table.runtime.compute(partial(with_mapping, metadata, self._table.schemas))
        metadata = metadata.with_history(oldest_id, self._versions.schema.options.iceberg_snapshots_max)
        if self.shown and metadata == self.shown.metadata:
            return
        metadata = metadata.updated_at(self._table.runtime.steady_ms())
        text = await self._table.runtime.compute(metadata.encode, 64 * len(metadata.snapshots), bulk=True)
        await map_concurrently(lambda check: check(), [self._versions.check_current, self._check_shown])
        with self._changing_metadata():
            self._sent_number = self._number + 1
            if not await self.folder.create_metadata(self._sent_number, text):
                raise self._overtaken()
        self._number += 1
        self._sent_number = 0
        self.shown = Shown(f"{self.folder.url}/{self.folder.metadata_path(self._number)}", metadata, text)
        await self._announce()

    async def _check_shown(self) -> None:
        """If the file that we build on is gone, then so may be its manifests, or many newer files have come."""
        if self.shown and await self._read(self._number) is not self.shown:
            raise self._overtaken()

    async def _mend_hint(self, *, is_probe: bool = False) -> None:
        """A crash may have come between a metadata file and its hint, or a late write after them."""
        with self._settling(Doubt.OWN_HINT):
            if self.shown and (is_probe or self._hint != self._number):
                await self._versions.check_current()
                await self._announce()

    async def _announce(self) -> None:
        with self._changing_metadata(Doubt.METADATA | Doubt.OWN_HINT):
            self._hint = await self.folder.announce(self._number)
        if self._hint != self._number:
            raise self._overtaken()

    def _overtaken(self) -> ConflictError:
        self.doubt(Doubt.METADATA)
        return _OvertakenError(f"someone else has changed the Iceberg metadata in {self.folder.url}")

    # Removing.

    async def let_go(self, survivor: int) -> None:
        """Stop showing the snapshots below this one, and the tags that are gone. Their files may then be deleted."""
        if self._versions.schema.options.iceberg is None:
            await self._withdraw()
            return
        try:
            await _despite_late_writes(partial(self._let_go, survivor))
        except StorageFullError:  # Expiry is what frees a full disk, so it must get through.
            await self.folder.make_room()
            await self._let_go(survivor)

    async def _let_go(self, survivor: int) -> None:
        await self.load()
        await self._mend_hint()
        if self.shown is None:
            return
        if 0 < self.snapshot_id < survivor:
            raise ConflictError(f"Iceberg's readers are still shown snapshot {self.snapshot_id}")
        tags = {(tag.name, tag.snapshot.id) for tag in await list_tags(self._table)}
        shown = self.shown.metadata.tags.items()
        metadata = self.shown.metadata.with_tags({name: tagged for name, tagged in shown if (name, tagged) in tags})
        if {name for name, _ in tags} != metadata.tags.keys() | self.tags_left_out.keys():
            self.doubt(Doubt.TAGS)  # Another engine has made one.
        await self._commit(metadata, survivor)

    async def sweep(self, survivor: int) -> None:
        """Remove the files that only the snapshots below this one needed. `let_go` must have passed for it."""
        if self._versions.schema.options.iceberg is None:
            return
        await self.load()
        if self._sent_number > self._number:  # That file would name files that look unused.
            raise UnavailableError(f"a metadata file that was sent to {self.folder.url} may yet arrive")
        if self.shown and (unused := await find_unused(self.folder, self._table.cache, self.shown.metadata, survivor)):
            await self._versions.check_current()  # So none of the listed files is a later owner's.
            await map_concurrently(self.folder.storage.delete, unused)

    async def _withdraw(self) -> None:
        """Metadata that was left would go on showing old rows, and soon name files that have expired."""
        with self._settling(Doubt.METADATA) as doubts:
            if not (doubts or self._number):
                return
            numbers = await self.folder.numbers(self._number)
            paths = await self.folder.listing()
            if numbers or paths or await self.folder.hint():
                await self._versions.check_current()
                with self._changing_metadata():
                    await self.folder.remove_all(numbers, paths)
        self.shown = None
        self.tags_left_out = {}
        self._number = 0
        self._hint = 0
        self._contents = None


async def _despite_late_writes(change: Callable[[], Awaitable[None]]) -> None:
    """A file that a cancelled attempt or the last owner sent may land late. The second try builds on it."""
    try:
        await change()
    except _OvertakenError as error:
        log.info("%s; reading it", error)
        await change()
