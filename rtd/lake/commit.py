"""The metadata files of one commit. `VersionSet.commit` has them written, and then creates the snapshot."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from operator import attrgetter

from rtd.errors import UnavailableError
from rtd.format.buckets import BucketId
from rtd.format.deletion_vectors import encode_index_manifest
from rtd.format.manifests import Manifest, ManifestEntry, cancel_out, encode_manifest, encode_manifest_list
from rtd.format.offsets import CLIENTS_PROPERTY, OFFSETS_PROPERTY, encode_offsets
from rtd.format.schema import TableSchema
from rtd.format.snapshot import Snapshot
from rtd.lake.files import TableFiles
from rtd.lake.version import FLOOR_PROPERTY, Bucket, Edit, Version, apply
from rtd.tasks import map_concurrently

log = logging.getLogger(__name__)

# What encoding costs, as the bytes of rows that would take as long. It decides whether a thread is worth the hop.
_ENTRY_BYTES = 1024
_INDEX_LINE_BYTES = 512
CLOCK_SKEW_MS_MAX = 600_000
"""A snapshot that is dated further ahead than this was written under a wrong clock."""


async def write_metadata(table: TableFiles, schema: TableSchema, base: Version, edit: Edit, user: str) -> Version:
    """Write every file that the version after this edit needs, but for its snapshot."""
    return await _Draft(table, schema, base, edit, user).write()


async def write_hints(table: TableFiles, snapshot_id: int) -> None:
    try:
        for hint in ("LATEST", "EARLIEST") if snapshot_id == 1 else ("LATEST",):
            await table.storage.write(f"snapshot/{hint}", str(snapshot_id).encode())
    except UnavailableError as error:
        log.warning("%s; readers find the snapshot without the hint", error)


class _Draft:
    """The metadata files of one commit. They are named first, and then written all at once."""

    def __init__(self, table: TableFiles, schema: TableSchema, base: Version, edit: Edit, user: str) -> None:
        self._table = table
        self._schema = schema
        self._base = base
        self._edit = edit
        self._user = user
        self._files: dict[str, bytes] = {}

    async def write(self) -> Version:
        base = self._base
        edit = self._edit
        previous = base.snapshot
        applying = partial(apply, base.buckets, edit.entries, edit.indexes)
        buckets = await self._table.runtime.compute(applying, _ENTRY_BYTES // 8 * len(edit.entries), bulk=True)
        kept = await self._merged(base.manifests)
        delta = await self._manifest(edit.entries)
        changelog = await self._manifest(edit.changelog)
        properties = self._properties()
        delta_rows = edit.delta_rows
        snapshot = Snapshot(
            id=base.id + 1,
            schema_id=self._schema.id,
            base_list=self._add("manifest-list", encode_manifest_list(kept)),
            delta_list=self._add("manifest-list", encode_manifest_list(delta)),
            changelog_list=self._add("manifest-list", encode_manifest_list(changelog)) if changelog else None,
            changelog_rows=sum(entry.file.rows for entry in edit.changelog) or None,
            index_manifest=await self._index_manifest(buckets),
            commit_user=self._user,
            commit_identifier=self._identifier(),
            kind=edit.kind,
            time_ms=self._time_ms(),
            total_rows=base.rows + delta_rows,
            delta_rows=delta_rows,
            watermark=previous.watermark if previous else None,
            statistics=previous.statistics if previous and previous.schema_id == self._schema.id else None,
            properties={key: text for key, text in properties.items() if key != CLIENTS_PROPERTY},
        )
        await map_concurrently(lambda file: self._table.storage.write(*file), self._files.items())
        successor = Version(snapshot, (*kept, *delta), buckets, properties, edit.offsets or base.offsets)
        successor.inherit_summary(base, edit)
        return successor

    def _time_ms(self) -> int:
        """Time travel needs times that never fall, but one wrong date must not be handed down for ever."""
        now_ms = self._table.runtime.steady_ms()
        previous_ms = self._base.snapshot.time_ms if self._base.snapshot else 0
        return previous_ms if now_ms < previous_ms <= now_ms + CLOCK_SKEW_MS_MAX else now_ms

    def _add(self, prefix: str, data: bytes) -> str:
        name = self._table.new_name(prefix)
        self._files[f"manifest/{name}"] = data
        return name

    def _identifier(self) -> int:
        """As in Java, an append and the compaction after it share one."""
        previous = self._base.snapshot
        ours = previous is not None and previous.commit_user == self._user
        paired = ours and previous is not None and (previous.kind, self._edit.kind) == ("APPEND", "COMPACT")
        return self._base.id + (not paired)

    def _properties(self) -> dict[str, str]:
        changed = {**self._base.properties, **self._edit.properties}
        if offsets := self._edit.offsets:
            path = f"metadata/{self._table.runtime.uuid()}.offsets"
            self._files[path] = encode_offsets(offsets.buckets, changed.get(CLIENTS_PROPERTY))
            changed[OFFSETS_PROPERTY] = f"{self._table.storage.url}/{path}"
            if offsets.floor:
                changed[FLOOR_PROPERTY] = str(offsets.floor)
        return {key: text for key, text in changed.items() if text is not None}

    async def _manifest(self, entries: Sequence[ManifestEntry]) -> list[Manifest]:
        if not entries:
            return []
        table = self._table
        encode = partial(encode_manifest, table.new_name("manifest"), entries, self._schema)
        data, manifest = await table.runtime.compute(encode, _ENTRY_BYTES * len(entries), bulk=True)
        self._files[f"manifest/{manifest.name}"] = data
        table.metadata.remember(manifest, entries)
        return [manifest]

    async def _merged(self, manifests: Sequence[Manifest]) -> Sequence[Manifest]:
        """Merge the newest manifests, and older ones only when they are no larger, so work follows the change."""
        limit = self._schema.options.manifests_max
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

        def encode() -> bytes | None:
            lines = list(itertools.chain.from_iterable(map(attrgetter("index_lines"), buckets.values())))
            return encode_index_manifest(lines) if lines else None

        # The format makes every index manifest list the whole table, but only the changed lines are encoded.
        size = _ENTRY_BYTES * len(self._edit.indexes) + _INDEX_LINE_BYTES * len(buckets)
        data = await self._table.runtime.compute(encode, size, bulk=True)
        return None if data is None else self._add("index-manifest", data)
