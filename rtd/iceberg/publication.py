"""Keeping one table's Iceberg metadata in step with its Paimon snapshots, schemas and tags."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from rtd.errors import ConflictError, CorruptionError, NotFoundError, UnsupportedError
from rtd.format.iceberg_rules import misfits, table_obstacles
from rtd.format.schema import TableSchema
from rtd.iceberg.folder import IcebergFolder
from rtd.iceberg.manifests import ManifestFormat
from rtd.iceberg.name_mapping import keeps_mapping, needs_mapping, with_mapping
from rtd.iceberg.snapshots import Contents, SnapshotWriter
from rtd.iceberg.sweep import find_unused
from rtd.iceberg.table_metadata import MAIN_BRANCH, TableMetadata
from rtd.lake.storage import MissingFileError, StorageFullError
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


class OvertakenError(ConflictError):
    """Someone else has written the next metadata file. It may be an attempt of our own, whose reply was lost."""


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
    table is still ours. So readers see whole versions, in order. After an error or a cancellation the next call first
    reads storage again. Callers only read `shown` and `tags_left_out`.
    """

    def __init__(self, versions: VersionSet) -> None:
        self.folder = IcebergFolder(versions.files)
        self.shown: Shown | None = None
        self.tags_left_out: dict[str, str] = {}
        """Why Iceberg's readers do not see a tag, by its name."""
        self._versions = versions
        self._table = versions.files
        self._number = 0
        """The number of the newest metadata file. That may be damaged or another table's, and then none is shown."""
        self._is_loaded = False
        self._is_announced = False
        self._is_withdrawn = False
        self._are_tags_current = False
        self._contents: Contents | None = None
        self._form: ManifestFormat | None = None

    @property
    def snapshot_id(self) -> int:
        """The id of the snapshot that readers see, or 0."""
        return (self.shown and self.shown.metadata.current_snapshot_id) or 0

    def doubt(self) -> None:
        """Have the next call read storage again, since someone else may have published."""
        self._is_loaded = False
        self._is_withdrawn = False
        self._are_tags_current = False

    def doubt_tags(self) -> None:
        self._are_tags_current = False

    def unload(self) -> None:
        """Free the manifests of a table that nobody uses."""
        self._contents = None
        self.doubt()

    async def load(self) -> None:
        """Find the current metadata file, unless it is known. This writes nothing."""
        while not self._is_loaded:
            self._number = max(await self.folder.numbers(), default=0)
            try:
                self.shown = await self._read(self._number) if self._number else None
            except MissingFileError:  # Ten newer ones have come since the listing.
                continue
            self._is_announced = not self._number or await self.folder.hint() == self._number
            self._is_loaded = True

    async def _read(self, number: int) -> Shown | None:
        path = self.folder.metadata_path(number)
        text = await self.folder.storage.read(path)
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

    async def publish(self, versions: Sequence[Version]) -> None:
        """Show the table's schema, its tags, and those of these rising versions that are new.

        Each version must be whole and fit that schema. If the option is off, this removes all of the files instead.
        """
        schema = self._versions.schema
        if schema.options.iceberg is None:
            await self._withdraw()
            return
        self._is_withdrawn = False
        await self.load()
        if not self._is_announced:  # A crash has come between a metadata file and its hint.
            await self._announce()
        for obstacle in table_obstacles(schema):
            raise UnsupportedError(obstacle)
        await self._publish_rows(schema, schema.options.iceberg, versions)
        if not self._are_tags_current:
            self._are_tags_current = True  # A tag that comes while these are listed sets it back.
            try:
                await self._publish_tags()
            except BaseException:
                self._are_tags_current = False
                raise

    async def _publish_rows(self, schema: TableSchema, format_version: int, versions: Sequence[Version]) -> None:
        if self._form is None or self._form.schema is not schema:
            self._form = await self._table.runtime.compute(lambda: ManifestFormat(schema, format_version))
        metadata = self._continued(schema, format_version)
        contents = None
        if metadata and any(version.id > self.snapshot_id for version in versions):
            try:
                contents = await self._current_contents(metadata, self._form)
            except CorruptionError as error:
                log.warning(
                    "the Iceberg metadata of %s is damaged, and will be written anew: %s", self._table.name, error
                )
                metadata = None
        if metadata is None:
            if self._versions.version.id and not versions:  # An empty table would be no version that ever was.
                return
            metadata = self._fresh(schema, format_version)
        for version in versions:
            if version.id > (metadata.current_snapshot_id or 0):
                writer = SnapshotWriter(self._table, self.folder, self._form, version, contents, metadata.next_row_id)
                contents = await writer.write()
                metadata = metadata.with_current(contents.snapshot)
        self._contents = contents or self._contents
        await self._commit(metadata)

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

    def _fresh(self, schema: TableSchema, format_version: int) -> TableMetadata:
        """Metadata without a history. Clients that hold the table refuse another UUID, so that is kept."""
        self._are_tags_current = False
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
            self._are_tags_current = False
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
        path = self.folder.metadata_path(self._number + 1)
        await self._versions.check_current()
        self._is_loaded = False
        if not await self.folder.storage.create(path, text):
            raise self._overtaken()
        self._number += 1
        self.shown = Shown(f"{self.folder.url}/{path}", metadata, text)
        await self._announce()

    async def _announce(self) -> None:
        self._is_loaded = False
        if await self.folder.announce(self._number) != self._number:
            raise self._overtaken()
        self._is_announced = True
        self._is_loaded = True

    def _overtaken(self) -> OvertakenError:
        return OvertakenError(f"someone else has written Iceberg metadata in {self.folder.url}")

    # Removing.

    async def let_go(self, survivor: int) -> None:
        """Stop showing the snapshots below this one, and the tags that are gone. Their files may then be deleted."""
        if self._versions.schema.options.iceberg is None:
            await self._withdraw()
            return
        await self.load()
        if self.shown is None:
            return
        if 0 < self.snapshot_id < survivor:
            raise ConflictError(f"Iceberg's readers are still shown snapshot {self.snapshot_id}")
        tags = {(tag.name, tag.snapshot.id) for tag in await list_tags(self._table)}
        shown = self.shown.metadata.tags.items()
        metadata = self.shown.metadata.with_tags({name: tagged for name, tagged in shown if (name, tagged) in tags})
        if {name for name, _ in tags} != metadata.tags.keys() | self.tags_left_out.keys():
            self._are_tags_current = False  # Another engine has made one.
        number = self._number
        try:
            await self._commit(metadata, survivor)
        except StorageFullError:  # Expiry is what frees a full disk, so it must get through.
            await self.folder.make_room(number)
            await self.load()
            await (self._commit(metadata, survivor) if self._number == number else self._announce())

    async def sweep(self, survivor: int) -> None:
        """Remove the files that only the snapshots below this one needed. `let_go` must have passed for it."""
        if self._versions.schema.options.iceberg is None:
            return
        await self.load()
        if self.shown and (unused := await find_unused(self.folder, self.shown.metadata, survivor)):
            await self._versions.check_current()  # So none of the listed files is a later owner's.
            await map_concurrently(self.folder.storage.delete, sorted(unused))

    async def _withdraw(self) -> None:
        """Metadata that was left would go on showing old rows, and soon name files that have expired."""
        if self._is_withdrawn:
            return
        self.unload()
        self.shown = None
        self.tags_left_out = {}
        numbers = await self.folder.numbers()
        paths = await self.folder.listing()
        if numbers or paths:
            await self._versions.check_current()
            await self.folder.remove_all(numbers, paths)
        self._is_withdrawn = True
