"""Keeping one table's Iceberg metadata in step with its Paimon snapshots, schemas and tags."""

import logging
from collections.abc import Iterable, Sequence
from functools import partial

from msgspec.structs import replace

from rtd.errors import ConflictError, CorruptionError, NotFoundError, UnavailableError, UnsupportedError
from rtd.format.iceberg_rules import location_obstacles, misfits, table_obstacles
from rtd.format.schema import TableSchema
from rtd.iceberg.audit import check_files
from rtd.iceberg.doubts import Doubt, Doubts
from rtd.iceberg.folder import IcebergFolder
from rtd.iceberg.head import Head, Shown, despite_late_writes
from rtd.iceberg.manifests import ManifestFormat
from rtd.iceberg.name_mapping import keeps_mapping, needs_mapping, with_mapping
from rtd.iceberg.snapshots import Contents, SnapshotWriter
from rtd.iceberg.sweep import find_unused
from rtd.iceberg.table_metadata import MAIN_BRANCH, TableMetadata
from rtd.lake.metadata import snapshot_path
from rtd.lake.outdated import OutdatedFilesError
from rtd.lake.storage import StorageFullError
from rtd.lake.tags import TagCache, list_tags
from rtd.lake.time_travel import TAG_PREFIX, schema_at, version_as_of
from rtd.lake.version import Version
from rtd.lake.version_set import VersionSet

log = logging.getLogger(__name__)


def is_whole(schema: TableSchema, version: Version) -> bool:
    """Whether a version may be published. One that waits for its lift holds replaced rows that no vector marks."""
    return version.snapshot is not None and not (schema.has_lifts and version.with_level_0)


class Publication:
    """What Iceberg's readers see of one table, and the ways to change that. Make one call at a time.

    Readers see whole versions, in order. Each call first settles the doubts that concern it, so it can follow any
    error or cancellation. Callers may raise a doubt at any moment, and only read the other attributes.
    """

    def __init__(self, versions: VersionSet) -> None:
        self.folder = IcebergFolder(versions.files)
        self.doubts = Doubts()
        self.head = Head(versions, self.folder, self.doubts)
        self.tags_left_out: dict[str, str] = {}
        """Why Iceberg's readers do not see a tag, by its name."""
        self._versions = versions
        self._table = versions.files
        self._contents: Contents | None = None
        self._form: ManifestFormat | None = None
        self._tags = TagCache(versions.files)
        self._unfit_tags: dict[tuple[str, int], str] = {}
        """Why the present schema rules out a tag, by its name and snapshot. Finding that out reads its manifests."""

    @property
    def shown(self) -> Shown | None:
        return self.head.shown

    @property
    def snapshot_id(self) -> int:
        """The id of the snapshot that readers see, or 0."""
        return (self.shown and self.shown.metadata.current_snapshot_id) or 0

    def unload(self) -> None:
        """Free the manifests of a table that nobody uses."""
        self._contents = None
        self._tags = TagCache(self._table)
        self.doubts.add(Doubt.METADATA | Doubt.FILES | Doubt.TAGS)

    async def is_in_step(self) -> bool:
        """Whether `publish` would find nothing to do. It writes nothing, and raises `CorruptionError` at damage."""
        await self.head.load()
        schema = self._versions.schema
        if self.shown is None or schema.options.iceberg is None:
            return schema.options.iceberg is None and not self.head.number
        metadata = self.shown.metadata
        is_latest = (self.snapshot_id, metadata.current_schema_id) == (self._versions.version.id, schema.id)
        if not (is_latest and self.head.is_hinted):
            return False
        await self._check(metadata, Doubt.LINEAGE | Doubt.FILES)
        return metadata.tags == {tag.name: tag.snapshot.id for tag in await list_tags(self._table)}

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
            await despite_late_writes(partial(self._publish, schema, schema.options.iceberg, versions, has_failed))
        except Exception:
            await self.folder.discard_unnamed()
            raise
        await self.folder.discard_unnamed()  # A tag that was left out may have written some of its files.

    async def _publish(
        self, schema: TableSchema, format_version: int, versions: Sequence[Version], has_failed: bool
    ) -> None:
        await self.head.load()
        # While the metadata's folder refuses writes, this keeps each attempt from leaving more manifests behind.
        await self.head.mend_hint(even_if_right=has_failed)
        if self._form is None or self._form.schema is not schema:
            self._form = await self._table.runtime.compute(partial(self._checked_format, schema, format_version))
            self._unfit_tags = {}
        with self.doubts.settling(Doubt.LINEAGE | Doubt.FILES | Doubt.HISTORY) as doubts:
            await self._publish_rows(self._form, versions, doubts)
        with self.doubts.settling(Doubt.TAGS) as doubts:
            if doubts:
                await self._publish_tags()

    def _checked_format(self, schema: TableSchema, format_version: int) -> ManifestFormat:
        for obstacle in (*table_obstacles(schema), *location_obstacles(self.folder.url)):
            raise UnsupportedError(obstacle)
        return ManifestFormat(schema, format_version)

    async def _publish_rows(self, form: ManifestFormat, versions: Sequence[Version], doubts: Doubt) -> None:
        schema = form.schema
        format_version = form.format_version
        metadata = self._continued(schema, format_version)
        contents = None
        try:
            if metadata and doubts:
                await self._check(metadata, doubts)
            if metadata and Doubt.LINEAGE in doubts:
                metadata = await self._without_expired(metadata)
            if metadata and any(version.id > self.snapshot_id for version in versions):
                contents = await self._current_contents(metadata, form)
        except CorruptionError as error:
            await self._versions.check_current()  # A later owner may have removed the files, and then all is well.
            log.warning("the Iceberg metadata of %s is damaged, and will be written anew: %s", self._table.name, error)
            metadata = None
        if metadata is None:
            if self._versions.version.id and not versions:  # An empty table would be no version that ever was.
                if self.head.number:
                    raise ConflictError("its metadata must be written anew, which waits for the newest rows' lift")
                return
            await self._versions.check_current()  # The metadata may be missing because the table has been dropped.
            metadata = self._fresh(schema, format_version)
        for version in versions:
            if version.id > (metadata.current_snapshot_id or 0):
                writer = SnapshotWriter(self._table, self.folder, form, version, contents, metadata.next_row_id)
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
        self.doubts.add(Doubt.TAGS)
        self._unfit_tags = {}
        uuid = self.shown.metadata.table_uuid if self.shown else self._table.runtime.uuid()
        metadata = TableMetadata.empty(schema, format_version, uuid, self.folder.url)
        return replace(metadata, properties=self.head.marks)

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
        unfit = {}
        for name, snapshot_id in (await self._tags.snapshot_ids()).items():
            if snapshot_id > self.snapshot_id:
                self.doubts.add(Doubt.TAGS)
                left_out[name] = "its snapshot has yet to be published"
                continue
            try:
                metadata = await self._with_tagged(metadata, name, snapshot_id)
                tags[name] = snapshot_id
            except UnsupportedError as error:
                left_out[name] = unfit[name, snapshot_id] = str(error)
            except (CorruptionError, NotFoundError) as error:
                left_out[name] = str(error)
        self._unfit_tags = unfit
        await self._commit(metadata.with_tags(tags))
        self.tags_left_out = left_out

    async def _with_tagged(self, metadata: TableMetadata, name: str, snapshot_id: int) -> TableMetadata:
        """The metadata with a tag's snapshot. One that the history lacks gets manifests of its own."""
        if name == MAIN_BRANCH:
            raise UnsupportedError("Iceberg keeps this name for the table's branch")
        if metadata.snapshot(snapshot_id):
            return metadata
        if reason := self._unfit_tags.get((name, snapshot_id)):
            raise UnsupportedError(reason)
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
        if not (self.shown and metadata == self.shown.metadata):
            await self.head.advance(metadata.updated_at(self._table.runtime.steady_ms()))

    # Removing.

    async def let_go(self, survivor: int) -> None:
        """Stop showing the snapshots below this one, and the tags that are gone. Their files may then be deleted."""
        if self._versions.schema.options.iceberg is None:
            await self._withdraw()
            return
        try:
            await despite_late_writes(partial(self._let_go, survivor))
        except StorageFullError:  # Expiry is what frees a full disk, so it must get through.
            await self.folder.make_room()
            await self._let_go(survivor)

    async def _let_go(self, survivor: int) -> None:
        await self.head.load()
        await self.head.mend_hint()
        if self.shown is None:
            return
        if 0 < self.snapshot_id < survivor:
            raise ConflictError(f"Iceberg's readers are still shown snapshot {self.snapshot_id}")
        tags = {(tag.name, tag.snapshot.id) for tag in await list_tags(self._table)}
        shown = self.shown.metadata.tags.items()
        metadata = self.shown.metadata.with_tags({name: tagged for name, tagged in shown if (name, tagged) in tags})
        if {name for name, _ in tags} != metadata.tags.keys() | self.tags_left_out.keys():
            self.doubts.add(Doubt.TAGS)  # Another engine has made one.
        await self._commit(metadata, survivor)

    async def unused_among(self, paths: Iterable[str], survivor: int) -> list[str]:
        """Those of these listed files that only the snapshots below this one needed. Nothing will name them again."""
        await self.head.load()
        if self.head.may_advance:  # That file would name files that look unused.
            raise UnavailableError(f"a metadata file that was sent to {self.folder.url} may yet arrive")
        if self.shown is None:
            return []
        unused = await find_unused(self.folder, self._table.cache, paths, self.shown.metadata, survivor)
        if unused:
            await self._versions.check_current()  # So none of the listed files is a later owner's.
        return unused

    async def _withdraw(self) -> None:
        """Metadata that was left would go on showing old rows, and soon name files that have expired."""
        await self.head.remove_all()
        self.tags_left_out = {}
        self._contents = None
