"""The one way that a table changes: write an edit's metadata, then create the next snapshot only if it is absent."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial

from rtd.errors import ConflictError, UnavailableError
from rtd.format.buckets import BucketId
from rtd.format.deletion_vectors import encode_index_manifest
from rtd.format.manifests import Manifest, ManifestEntry, cancel_out, encode_manifest, encode_manifest_list
from rtd.format.offsets import OFFSETS_PROPERTY, encode_offsets
from rtd.format.schema import TableSchema
from rtd.format.snapshot import Snapshot
from rtd.lake.metadata import schema_path, snapshot_path
from rtd.lake.table import LakeTable, StaleError
from rtd.lake.version import FLOOR_PROPERTY, OWNER_NAME_PROPERTY, TENURE_PROPERTY, Bucket, Edit, Version, apply
from rtd.tasks import map_concurrently

log = logging.getLogger(__name__)

_ENTRY_BYTES = 4096


async def commit(table: LakeTable, base: Version, edit: Edit) -> Version:
    """Publish an edit that was worked out from `base`. Raises `StaleError` if the table has moved on.

    Nothing is ever deleted here: after any error the snapshot may exist, and files that it does not name are orphans.
    """
    async with table.changing:
        if table.version is not base:
            raise StaleError(f"table {table.name} has changed since snapshot {base.id}")
        if TENURE_PROPERTY not in edit.properties:
            check_fence(table)
        async with table.unless_expired(base.id):
            successor = await _Draft(table, base, edit).write()
        await _publish(table, base, successor)
        table.version = successor
        await _write_hints(table, successor.id)
        return successor


async def commit_schema(table: LakeTable, schema: TableSchema) -> None:
    async with table.changing:
        check_fence(table)
        if not await table.is_current() or not await table.storage.create(schema_path(schema.id), schema.encode()):
            raise StaleError(f"table {table.name} was changed by someone else during the alter")
        table.schema = table.schemas[schema.id] = schema


def check_fence(table: LakeTable) -> None:
    properties = table.version.properties
    if properties.get(TENURE_PROPERTY, table.tenure) != table.tenure:
        raise ConflictError(f"table {table.name} is owned by the daemon at {properties.get(OWNER_NAME_PROPERTY)}")


async def _publish(table: LakeTable, base: Version, successor: Version) -> None:
    """A number that was used and then expired can be created again, so look at its predecessor on both sides."""
    assert successor.snapshot
    path = snapshot_path(successor.id)
    if await table.is_current() and await table.storage.create(path, successor.snapshot.encode()):
        if await table.still_has(base):
            return
        if await _is_stray(table, successor.id):
            await table.storage.delete(path)
    raise StaleError(f"table {table.name} was changed by someone else after snapshot {base.id}")


async def _is_stray(table: LakeTable, snapshot_id: int) -> bool:
    """Whether a snapshot that we have just created is surely no part of any table."""
    latest = (await table.metadata.snapshot_ids()).stop - 1
    earliest = await table.storage.read_if_present("snapshot/EARLIEST") or b""
    return (earliest.isdigit() and latest >= int(earliest) > snapshot_id) or await table.is_gone()


async def _write_hints(table: LakeTable, snapshot_id: int) -> None:
    try:
        for hint in ("LATEST", "EARLIEST") if snapshot_id == 1 else ("LATEST",):
            await table.storage.write(f"snapshot/{hint}", str(snapshot_id).encode())
    except UnavailableError as error:
        log.warning("%s; readers find the snapshot without the hint", error)


class _Draft:
    """The metadata files of one commit. They are named first, and then written all at once."""

    def __init__(self, table: LakeTable, base: Version, edit: Edit) -> None:
        self._table, self._base, self._edit = table, base, edit
        self._files: dict[str, bytes] = {}

    async def write(self) -> Version:
        table, base, edit, previous = self._table, self._base, self._edit, self._base.snapshot
        buckets = apply(base.buckets, edit.entries, edit.indexes)
        kept, delta = await self._merged(base.manifests), await self._manifest(edit.entries)
        changelog = await self._manifest(edit.changelog)
        properties = self._properties()
        delta_rows = sum(entry.file.rows if entry.adds else -entry.file.rows for entry in edit.entries)
        rows_before = previous.total_rows if previous else 0
        if rows_before is None:
            rows_before = sum(file.rows for bucket in base.buckets.values() for file in bucket.files)
        snapshot = Snapshot(
            id=base.id + 1,
            schema_id=table.schema.id,
            base_list=self._add("manifest-list", encode_manifest_list(kept)),
            delta_list=self._add("manifest-list", encode_manifest_list(delta)),
            changelog_list=self._add("manifest-list", encode_manifest_list(changelog)) if changelog else None,
            changelog_rows=sum(entry.file.rows for entry in edit.changelog) or None,
            index_manifest=await self._index_manifest(buckets),
            commit_user=table.commit_user,
            commit_identifier=self._identifier(),
            kind=edit.kind,
            time_ms=max(table.runtime.now_ms(), previous.time_ms if previous else 0),
            total_rows=rows_before + delta_rows,
            delta_rows=delta_rows,
            watermark=previous.watermark if previous else None,
            statistics=previous.statistics if previous and previous.schema_id == table.schema.id else None,
            properties=properties,
        )
        await map_concurrently(lambda file: table.storage.write(*file), self._files.items())
        return Version(snapshot, (*kept, *delta), buckets, properties, edit.offsets or base.offsets)

    def _add(self, prefix: str, data: bytes) -> str:
        name = self._table.new_name(prefix)
        self._files[f"manifest/{name}"] = data
        return name

    def _identifier(self) -> int:
        """As in Java, an append and the compaction after it share one."""
        previous = self._base.snapshot
        ours = previous is not None and previous.commit_user == self._table.commit_user
        paired = ours and previous is not None and (previous.kind, self._edit.kind) == ("APPEND", "COMPACT")
        return self._base.id + (not paired)

    def _properties(self) -> dict[str, str]:
        changed = {**self._base.properties, **self._edit.properties}
        if offsets := self._edit.offsets:
            path = f"metadata/{self._table.runtime.uuid()}.offsets"
            self._files[path] = encode_offsets(offsets.buckets)
            changed[OFFSETS_PROPERTY] = f"{self._table.storage.url}/{path}"
            if offsets.floor:
                changed[FLOOR_PROPERTY] = str(offsets.floor)
        return {key: text for key, text in changed.items() if text is not None}

    async def _manifest(self, entries: Sequence[ManifestEntry]) -> list[Manifest]:
        if not entries:
            return []
        table = self._table
        encode = partial(encode_manifest, table.new_name("manifest"), entries, table.schema)
        data, manifest = await table.runtime.compute(encode, _ENTRY_BYTES * len(entries), bulk=True)
        self._files[f"manifest/{manifest.name}"] = data
        table.metadata.remember(manifest, entries)
        return [manifest]

    async def _merged(self, manifests: Sequence[Manifest]) -> Sequence[Manifest]:
        """Merge the newest manifests, and older ones only when they are no larger, so work follows the change."""
        limit = self._table.schema.options.manifests_max
        if len(manifests) < limit:
            return manifests
        sizes = [manifest.added + manifest.deleted for manifest in manifests]
        start = limit // 2 - 1
        while start and sizes[start - 1] <= sum(sizes[start:]):
            start -= 1
        entries = cancel_out(await self._table.metadata.entries(manifests[start:]))
        return [*manifests[:start], *await self._manifest(entries)]

    async def _index_manifest(self, buckets: Mapping[BucketId, Bucket]) -> str | None:
        if not self._edit.indexes:
            return self._base.snapshot.index_manifest if self._base.snapshot else None
        indexes = [index for bucket in buckets.values() for index in bucket.indexes]
        if not indexes:
            return None
        encode = partial(encode_index_manifest, indexes)
        return self._add(
            "index-manifest", await self._table.runtime.compute(encode, _ENTRY_BYTES * len(indexes), bulk=True)
        )
