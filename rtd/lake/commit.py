"""The metadata files of one commit. `VersionSet.commit` has them written, and then creates the snapshot.

A commit writes a manifest of its edit's entries, and two manifest lists: the *delta* list names that manifest, and the
*base* list names those of the version before. It may also write a changelog's manifest and list, an index manifest,
and a file of offsets. Nothing names any of these until the snapshot exists, so they are all written side by side.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from rtd.format.buckets import BucketId
from rtd.format.deletion_vectors import encode_index_manifest
from rtd.format.manifests import Manifest, ManifestEntry, cancel_out, encode_manifest, encode_manifest_list
from rtd.format.schema import TableSchema
from rtd.format.snapshot import CLIENTS_PROPERTY, OFFSETS_PROPERTY, Snapshot, encode_offsets
from rtd.format.stats import Bounds, Stats
from rtd.format.types import DataType
from rtd.lake.breaks import has_other_key
from rtd.lake.files import TableFiles
from rtd.lake.version import FLOOR_PROPERTY, Bucket, Edit, Version, apply
from rtd.tasks import map_concurrently

# What encoding costs, as the bytes of rows that would take as long. It decides whether a thread is worth the hop.
_ENTRY_BYTES = 1024
_INDEX_LINE_BYTES = 512
CLOCK_SKEW_MS_MAX = 600_000
"""A snapshot that is dated further ahead than this was written under a wrong clock."""


async def write_metadata(table: TableFiles, schema: TableSchema, base: Version, edit: Edit, user: str) -> Version:
    """Write every file that the version after this edit needs, but for its snapshot, and return that version."""
    previous = base.snapshot
    applying = partial(apply, base.buckets, edit.entries, edit.indexes)
    # Applying an entry is counted as an eighth of the work of encoding it.
    buckets = await table.runtime.compute(applying, _ENTRY_BYTES // 8 * len(edit.entries), bulk=True)

    named_schema = edit.own_schema or schema
    new = _NewFiles(table, named_schema)
    entries = edit.entries
    if edit.schema and has_other_key(schema, edit.schema):  # Such an edit deletes every file that was live.
        blanking = partial(_without_old_keys, entries, max(len(schema.key_names), len(edit.schema.key_names)))
        entries = await table.runtime.compute(blanking, _ENTRY_BYTES // 8 * len(entries), bulk=True)
        kept = await new.manifests([entry._replace(adds=True) for entry in entries if not entry.adds])
    elif edit.rewrites_manifests:
        kept = await new.live_manifests(base)
    else:
        kept = await new.merged_manifests(base.manifests)
    delta = await new.manifests(entries)
    changelog = await new.manifests(edit.changelog)
    properties = new.properties(base, edit)
    # Another engine's statistics may quote rows that are gone, as the old manifests do.
    keeps_statistics = previous and previous.schema_id == named_schema.id and not edit.rewrites_manifests
    snapshot = Snapshot(
        id=base.id + 1,
        schema_id=named_schema.id,
        base_list=new.manifest_list(kept),
        delta_list=new.manifest_list(delta),
        changelog_list=new.manifest_list(changelog) if changelog else None,
        changelog_rows=sum(entry.file.rows for entry in edit.changelog) or None,
        index_manifest=await new.index_manifest(previous, edit, buckets),
        commit_user=user,
        commit_identifier=_commit_identifier(previous, edit, user),
        kind=edit.kind,
        time_ms=_time_ms(previous, table.runtime.steady_ms()),
        total_rows=base.rows + edit.delta_rows,
        delta_rows=edit.delta_rows,
        watermark=previous.watermark if previous else None,
        statistics=previous.statistics if previous and keeps_statistics else None,
        properties={key: text for key, text in properties.items() if key != CLIENTS_PROPERTY},
    )
    await map_concurrently(lambda path: table.storage.write(path, new.contents[path]), new.contents)

    successor = Version(snapshot, (*kept, *delta), buckets, properties, edit.offsets or base.offsets)
    successor.inherit_summary(base, edit)
    return successor


def _without_old_keys(entries: Sequence[ManifestEntry], width: int) -> list[ManifestEntry]:
    """The entries with `width` nulls in the place of each deleted file's keys.

    pypaimon decodes the keys of every entry by the table's newest key, even those of a file that a later entry deletes.
    Nulls can be decoded as any type. The entries themselves must stay, since each engine's expiry goes by them.
    """
    stats = Stats.of([Bounds(None, None, None, 0)] * width, [DataType("INT")] * width)
    blank = partial(replace, min_key=stats.lows, max_key=stats.highs, key_stats=stats)
    return [entry if entry.adds else entry._replace(file=blank(entry.file)) for entry in entries]


def _commit_identifier(previous: Snapshot | None, edit: Edit, user: str) -> int:
    """This is the new snapshot's id. But as in Java, a compaction shares the identifier of the append before it."""
    if previous is None:
        return 1
    is_paired = previous.commit_user == user and previous.kind == "APPEND" and edit.kind == "COMPACT"
    return previous.id if is_paired else previous.id + 1


def _time_ms(previous: Snapshot | None, now_ms: int) -> int:
    """Time travel needs times that never fall, but one wrong date must not be handed down for ever."""
    return previous.time_ms if previous and now_ms < previous.time_ms <= now_ms + CLOCK_SKEW_MS_MAX else now_ms


class _NewFiles:
    """Encodes and names the files of one commit, and collects them in `contents` by path. It writes none of them."""

    def __init__(self, table: TableFiles, schema: TableSchema) -> None:
        self._table = table
        self._schema = schema
        self.contents: dict[str, bytes] = {}

    async def manifests(self, entries: Sequence[ManifestEntry]) -> Sequence[Manifest]:
        """One manifest of these entries, or none if there are no entries."""
        if not entries:
            return []
        encode = partial(encode_manifest, self._table.new_name("manifest"), entries, self._schema)
        data, manifest = await self._table.runtime.compute(encode, _ENTRY_BYTES * len(entries), bulk=True)
        self.contents[f"manifest/{manifest.name}"] = data
        self._table.metadata.remember(manifest, entries)
        return [manifest]

    async def merged_manifests(self, manifests: Sequence[Manifest]) -> Sequence[Manifest]:
        """The same entries in fewer manifests, if there are too many.

        The newer half is merged. An older manifest joins in only if it is no larger than those after it together, so
        that the work follows the size of the change and not that of the table.
        """
        limit = self._schema.options.manifests_max
        if len(manifests) < limit:
            return manifests
        sizes = [manifest.added + manifest.deleted for manifest in manifests]
        start = limit // 2 - 1
        while start and sizes[start - 1] <= sum(sizes[start:]):
            start -= 1
        entries = cancel_out(await self._table.metadata.entries(manifests[start:]))
        return [*manifests[:start], *await self.manifests(entries)]

    async def live_manifests(self, version: Version) -> Sequence[Manifest]:
        """A manifest that adds the version's files, and says nothing of any file that has been deleted."""

        def entries() -> list[ManifestEntry]:
            return [
                ManifestEntry(True, bucket, files.total_buckets or -1, file)
                for bucket, files in version.buckets.items()
                for file in files.files
            ]

        size = _ENTRY_BYTES // 8 * sum(manifest.added for manifest in version.manifests)
        return await self.manifests(await self._table.runtime.compute(entries, size, bulk=True))

    def manifest_list(self, manifests: Sequence[Manifest]) -> str:
        return self._add("manifest-list", encode_manifest_list(manifests))

    async def index_manifest(
        self, previous: Snapshot | None, edit: Edit, buckets: Mapping[BucketId, Bucket]
    ) -> str | None:
        """The name of the index manifest. It stays that of the previous snapshot if the edit changes no index file."""
        if not edit.indexes:
            return previous.index_manifest if previous else None

        def encode() -> bytes | None:
            lines = [line for files in buckets.values() for line in files.index_lines]
            return encode_index_manifest(lines) if lines else None

        # The format makes every index manifest list the whole table, but only the changed lines are encoded.
        size = _ENTRY_BYTES * len(edit.indexes) + _INDEX_LINE_BYTES * len(buckets)
        data = await self._table.runtime.compute(encode, size, bulk=True)
        return None if data is None else self._add("index-manifest", data)

    def properties(self, base: Version, edit: Edit) -> dict[str, str]:
        """The properties after the edit. If it moves the offsets, they name a new file that holds those."""
        changed = {**base.properties, **edit.properties}
        if edit.offsets:
            path = f"metadata/{self._table.runtime.uuid()}.offsets"
            self.contents[path] = encode_offsets(edit.offsets.buckets, changed.get(CLIENTS_PROPERTY))
            changed[OFFSETS_PROPERTY] = f"{self._table.storage.url}/{path}"
            if edit.offsets.floor:
                changed[FLOOR_PROPERTY] = str(edit.offsets.floor)
        return {key: text for key, text in changed.items() if text is not None}

    def _add(self, prefix: str, data: bytes) -> str:
        name = self._table.new_name(prefix)
        self.contents[f"manifest/{name}"] = data
        return name
