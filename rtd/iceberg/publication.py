"""Keeping one table's Iceberg metadata up to date with its Paimon snapshots, schemas and tags.

`Publication.publish` takes these steps:

1. Load the current metadata file, and repair the hint.
2. Choose the metadata to build on. The history starts anew if that is missing or damaged, or cannot take the schema.
3. Write the manifests of each new version, and commit one metadata file that has them all.
4. If the tags may have changed, commit another with the table's tags.
5. Delete the files that were written and that no commit has used.
"""

import logging
from collections.abc import Iterable, Sequence
from functools import partial

from msgspec.structs import replace

from rtd.errors import ConflictError, CorruptionError, NotFoundError, UnavailableError, UnsupportedError
from rtd.format.iceberg_rules import location_obstacles, misfits, table_obstacles
from rtd.format.schema import TableSchema
from rtd.iceberg.audit import audit_files
from rtd.iceberg.folder import IcebergFolder
from rtd.iceberg.head import Head, retry_after_concurrent_update
from rtd.iceberg.manifests import ManifestFormat
from rtd.iceberg.name_mapping import keeps_mapping, needs_mapping, with_mapping
from rtd.iceberg.pending_checks import Check, PendingChecks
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


def is_publishable(schema: TableSchema, version: Version) -> bool:
    """A version that waits for its lift cannot be published, since no deletion vector marks its replaced rows yet."""
    return version.snapshot is not None and not (schema.has_lifts and version.with_level_0)


class Publication:
    """The Iceberg side of one table: what its readers see, and the ways to change that.

    Make one call at a time. Each call first performs the pending checks that it depends on, so it is safe after any
    error or cancellation. Callers may add to `checks` at any moment, and only read the other attributes.
    """

    def __init__(self, versions: VersionSet) -> None:
        self.folder = IcebergFolder(versions.files)
        self.checks = PendingChecks()
        self.head = Head(versions, self.folder, self.checks)
        self.tags_left_out: dict[str, str] = {}
        """The reason why each of these tags is not published, by the tag's name."""
        self._versions = versions
        self._table = versions.files
        self._contents: Contents | None = None
        """The manifests of the snapshot that was last written or read, so that the next one need not read them."""
        self._form: ManifestFormat | None = None
        self._tags = TagCache(versions.files)
        self._unfit_tags: dict[tuple[str, int], str] = {}
        """Why the current schema rules out a tag, by name and snapshot id. Finding that out reads its manifests."""

    @property
    def metadata(self) -> TableMetadata | None:
        """The metadata that readers see, as far as this process knows."""
        return self.head.file.metadata if self.head.file else None

    @property
    def snapshot_id(self) -> int:
        """The id of the snapshot that readers see, or 0."""
        return (self.metadata and self.metadata.current_snapshot_id) or 0

    def unload(self) -> None:
        """Free the cached manifests and tags of a table that nobody uses."""
        self._contents = None
        self._tags = TagCache(self._table)
        self.checks.add(Check.METADATA | Check.FILES | Check.TAGS)

    async def is_up_to_date(self) -> bool:
        """Whether `publish` would find nothing to do. This writes nothing, and raises `CorruptionError` at damage."""
        await self.head.load()
        schema = self._versions.schema
        metadata = self.metadata
        if schema.options.iceberg is None:
            return not self.head.number
        if metadata is None or not self.head.is_hint_current:
            return False
        if (self.snapshot_id, metadata.current_schema_id) != (self._versions.version.id, schema.id):
            return False
        await self._verify(metadata, Check.LINEAGE | Check.FILES)
        return metadata.tags == await self._tags.snapshot_ids()

    # Publishing.

    async def publish(self, versions: Sequence[Version], *, is_retry: bool = False) -> None:
        """Publish the table's schema, its tags, and those of `versions` that are newer than the current snapshot.

        The versions must be publishable, fit the table's schema and be in rising order. If the option is off, this
        removes all of Iceberg's files instead. `is_retry` says that the last call failed.
        """
        schema = self._versions.schema
        format_version = schema.options.iceberg
        if format_version is None:
            await self._remove_all()
            return
        try:
            await retry_after_concurrent_update(partial(self._publish, schema, format_version, versions, is_retry))
        except Exception:
            await self.folder.discard_uncommitted()
            raise
        await self.folder.discard_uncommitted()  # A tag that was left out may have written some of its files.

    async def _publish(
        self, schema: TableSchema, format_version: int, versions: Sequence[Version], is_retry: bool
    ) -> None:
        await self.head.load()
        # If the metadata's folder still refuses writes, a retry fails here, before it has written any manifests.
        await self.head.repair_hint(force=is_retry)
        if self._form is None or self._form.schema is not schema:
            self._form = await self._table.runtime.compute(partial(self._checked_format, schema, format_version))
            self._unfit_tags = {}
        with self.checks.performing(Check.LINEAGE | Check.FILES | Check.HISTORY) as due:
            await self._publish_versions(self._form, versions, due)
        with self.checks.performing(Check.TAGS) as due:
            if due:
                await self._publish_tags()

    def _checked_format(self, schema: TableSchema, format_version: int) -> ManifestFormat:
        for obstacle in (*table_obstacles(schema), *location_obstacles(self.folder.url)):
            raise UnsupportedError(obstacle)
        return ManifestFormat(schema, format_version)

    async def _publish_versions(self, form: ManifestFormat, versions: Sequence[Version], checks: Check) -> None:
        metadata = self._metadata_to_build_on(form)
        contents = None
        try:
            if metadata and checks:
                await self._verify(metadata, checks)
            if metadata and Check.LINEAGE in checks:
                metadata = await self._without_expired(metadata)
            if metadata and any(version.id > self.snapshot_id for version in versions):
                contents = await self._current_contents(metadata, form)
        except CorruptionError as error:
            await self._versions.check_current()  # The files are not damaged if a later owner has removed them.
            log.warning("the Iceberg metadata of %s is damaged, and will be written anew: %s", self._table.name, error)
            metadata = None
        if metadata is None:
            if self._versions.version.id and not versions:  # Metadata without a snapshot would show an empty table.
                if self.head.number:
                    raise ConflictError("its metadata must be written anew, which waits for the newest rows' lift")
                return
            await self._versions.check_current()  # The metadata may be missing because the table has been dropped.
            metadata = self._start_history(form)
        for version in versions:
            if version.id > (metadata.current_snapshot_id or 0):
                writer = SnapshotWriter(self._table, self.folder, form, version, contents, metadata.next_row_id)
                try:
                    contents = await writer.write()
                except OutdatedFilesError:
                    if version is versions[-1]:
                        raise
                    continue  # A later version may come from the compaction that rewrote those files.
                metadata = metadata.with_current(contents.snapshot)
        await self._commit(metadata)
        self._contents = contents or self._contents

    def _metadata_to_build_on(self, form: ManifestFormat) -> TableMetadata | None:
        """Return the current metadata with the new schema, or `None` if its history cannot be continued."""
        metadata = self.metadata
        schema = form.schema
        if metadata is None or metadata.format_version != form.format_version:
            return None
        earlier = self._table.schemas.get(metadata.current_schema_id)
        if earlier is None or self.snapshot_id > self._versions.version.id:  # Another engine has rolled the table back.
            return None
        if not keeps_mapping(metadata, self._table.schemas, schema):
            return None
        if earlier is not schema and any(misfits(earlier, schema)):
            return None
        return metadata.with_current_schema(schema)

    async def _verify(self, metadata: TableMetadata, checks: Check) -> None:
        """Perform these checks of the snapshots, and raise `CorruptionError` if one fails."""
        current = metadata.current
        if current is None:
            return
        if Check.LINEAGE in checks:
            original = await self._table.metadata.snapshot(current.snapshot_id)
            if original is None or original.time_ms != current.timestamp_ms:
                raise CorruptionError(f"another engine has expired or rolled back snapshot {current.snapshot_id}")
        if checks & (Check.FILES | Check.HISTORY):
            await audit_files(self.folder, metadata, metadata.snapshots if Check.HISTORY in checks else [current])

    async def _without_expired(self, metadata: TableMetadata) -> TableMetadata:
        """Drop the start of the history if another engine has expired it, and so deleted its data files."""
        history = metadata.snapshot_log
        if len(history) < 2 or await self._table.storage.exists(snapshot_path(history[0].snapshot_id)):
            return metadata
        return metadata.with_history((await self._versions.kept_snapshots()).start, len(history))

    def _start_history(self, form: ManifestFormat) -> TableMetadata:
        """Return metadata without snapshots or tags.

        It keeps the UUID, since clients refuse a change of that, and so it must not give out any row id again.
        """
        self.checks.add(Check.TAGS)
        self._unfit_tags = {}
        uuid = self.metadata.table_uuid if self.metadata else self._table.runtime.uuid()
        metadata = TableMetadata.empty(form.schema, form.format_version, uuid, self.folder.url)
        if self.metadata and self.metadata.format_version == form.format_version:
            metadata = replace(metadata, next_row_id=self.metadata.next_row_id)
        return replace(metadata, properties=self.head.identifying_properties)

    async def _current_contents(self, metadata: TableMetadata, form: ManifestFormat) -> Contents | None:
        current = metadata.current
        if current is None:
            return None
        if self._contents is None or self._contents.snapshot != current:
            self._contents = await Contents.load(self._table, self.folder, form, current)
        return self._contents

    async def _publish_tags(self) -> None:
        metadata = self.metadata
        if metadata is None:
            return
        tags = {}
        left_out = {}
        unfit = {}
        for name, snapshot_id in (await self._tags.snapshot_ids()).items():
            if snapshot_id > self.snapshot_id:
                self.checks.add(Check.TAGS)
                left_out[name] = "its snapshot has yet to be published"
                continue
            try:
                metadata = await self._with_tagged_snapshot(metadata, name, snapshot_id)
                tags[name] = snapshot_id
            except UnsupportedError as error:
                left_out[name] = str(error)
                unfit[name, snapshot_id] = str(error)
            except (CorruptionError, NotFoundError) as error:
                left_out[name] = str(error)
        self._unfit_tags = unfit
        await self._commit(metadata.with_tags(tags))
        self.tags_left_out = left_out

    async def _with_tagged_snapshot(self, metadata: TableMetadata, name: str, snapshot_id: int) -> TableMetadata:
        """Add a tag's snapshot to the metadata, with manifests of its own, unless the metadata has it already."""
        if name == MAIN_BRANCH:
            raise UnsupportedError("Iceberg keeps this name for the table's branch")
        if metadata.snapshot(snapshot_id):
            return metadata
        if reason := self._unfit_tags.get((name, snapshot_id)):
            raise UnsupportedError(reason)
        async with version_as_of(self._versions, TAG_PREFIX + name) as version:
            if version.id != snapshot_id:
                raise NotFoundError("it has just been deleted")
            schema = schema_at(self._versions, version)
            form = await self._table.runtime.compute(partial(self._checked_format, schema, metadata.format_version))
            for obstacle in misfits(schema, self._versions.schema):
                raise UnsupportedError(obstacle)
            if not is_publishable(schema, version):
                raise UnsupportedError("its snapshot has rows that were not lifted yet")
            contents = await SnapshotWriter(self._table, self.folder, form, version, None, metadata.next_row_id).write()
        return metadata.with_past(contents.snapshot, schema)

    async def _commit(self, metadata: TableMetadata, oldest_id: int = 0) -> None:
        """Make this the current metadata, without the history below `oldest_id`, if that changes anything."""
        if needs_mapping(metadata):
            metadata = await self._table.runtime.compute(partial(with_mapping, metadata, self._table.schemas))
        metadata = metadata.with_history(oldest_id, self._versions.schema.options.iceberg_snapshots_max)
        if metadata != self.metadata:
            await self.head.commit(metadata.updated_at(self._table.runtime.steady_ms()))

    # Removing.

    async def expire_snapshots(self, survivor: int) -> None:
        """Take the snapshots below `survivor` and the deleted tags out of the metadata, so that their files may go."""
        if self._versions.schema.options.iceberg is None:
            await self._remove_all()
            return
        try:
            await retry_after_concurrent_update(partial(self._expire_snapshots, survivor))
        except StorageFullError:  # Expiry is what frees a full disk, so it must get through.
            await self.folder.make_room()
            await self._expire_snapshots(survivor)

    async def _expire_snapshots(self, survivor: int) -> None:
        await self.head.load()
        await self.head.repair_hint()
        metadata = self.metadata
        if metadata is None:
            return
        if 0 < self.snapshot_id < survivor:
            raise ConflictError(f"Iceberg's readers are still shown snapshot {self.snapshot_id}")
        existing = {tag.name: tag.snapshot.id for tag in await list_tags(self._table)}
        kept = {name: snapshot_id for name, snapshot_id in metadata.tags.items() if existing.get(name) == snapshot_id}
        if existing.keys() != kept.keys() | self.tags_left_out.keys():
            self.checks.add(Check.TAGS)  # Another engine has made a tag.
        await self._commit(metadata.with_tags(kept), survivor)

    async def unused_among(self, paths: Iterable[str], survivor: int) -> list[str]:
        """Return those of the listed files that only snapshots below `survivor` needed.

        Nothing that this process publishes later names them, so they may be deleted while other calls go on.
        """
        await self.head.load()
        if self.head.has_commit_in_flight:  # That metadata would name files that look unused.
            raise UnavailableError(f"a metadata file that was sent to {self.folder.url} may yet arrive")
        if self.metadata is None:
            return []
        return await find_unused(self.folder, self._table.cache, paths, self.metadata, survivor)

    async def _remove_all(self) -> None:
        """With the option off, any metadata would go on showing old rows, and soon name files that have expired."""
        await self.head.remove_all()
        self.tags_left_out = {}
        self._contents = None
