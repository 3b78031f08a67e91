"""Reading a table's metadata files, and building a version from them.

No metadata file has a checksum. So a version is checked against itself, and refused if it would give wrong rows.
"""

import dataclasses
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import msgspec.structs

from rtd.errors import ConflictError, CorruptionError, UnsupportedError
from rtd.format.buckets import BucketId
from rtd.format.deletion_vectors import IndexFile, decode_index_manifest
from rtd.format.json_files import check_spelling
from rtd.format.manifests import Manifest, ManifestEntry, decode_manifest, decode_manifest_list
from rtd.format.schema import TableSchema
from rtd.format.snapshot import OFFSETS_PROPERTY, DurableOffsets, Snapshot, decode_offsets
from rtd.lake.breaks import until_break
from rtd.lake.file_cache import FileCache, Kind
from rtd.lake.option_changes import Schemas, files_obstacle, has_kept_vectors
from rtd.lake.storage import MissingFileError, Storage
from rtd.lake.version import COMMIT_USER_PREFIX, FLOOR_PROPERTY, OUTSIDE_PROPERTY, TENURE_PROPERTY, Version, apply
from rtd.runtime import Runtime
from rtd.tasks import map_concurrently

T = TypeVar("T")

log = logging.getLogger(__name__)

DROP_MARKER = "_rtd-dropped"
"""A file of this name in a table's folder says that its drop has begun."""

_ENTRY_BYTES = 2048
_AVRO_EXPANSION = 16
_MANIFEST: Kind[Sequence[ManifestEntry]] = Kind("manifest", lambda entries: _ENTRY_BYTES * len(entries))


def snapshot_path(number: int) -> str:
    return f"snapshot/snapshot-{number}"


def schema_path(number: int) -> str:
    return f"schema/schema-{number}"


def offsets_path(properties: Mapping[str, str]) -> str | None:
    """Only the name is taken from the property, since its full path goes stale when a table moves."""
    full = properties.get(OFFSETS_PROPERTY)
    return None if full is None else f"metadata/{full.rpartition('/')[2]}"


def has_our_properties(snapshot: Snapshot) -> bool:
    return OFFSETS_PROPERTY in snapshot.properties or FLOOR_PROPERTY in snapshot.properties


def _outside_change(snapshot: Snapshot | None) -> dict[str, str]:
    """The property that names this snapshot, if another engine appended or overwrote rows in it."""
    if (
        snapshot
        and snapshot.kind in ("APPEND", "OVERWRITE")
        and not snapshot.commit_user.startswith(COMMIT_USER_PREFIX)
    ):
        return {OUTSIDE_PROPERTY: str(snapshot.id)}
    return {}


def decode_schema(number: int, data: bytes) -> TableSchema:
    schema = TableSchema.decode(data)
    if schema.id != number:
        raise CorruptionError(f"it calls itself schema {schema.id}")
    return schema


def _decode_snapshot(number: int, data: bytes) -> Snapshot:
    snapshot = Snapshot.decode(data)
    if snapshot.id != number:
        raise CorruptionError(f"it calls itself snapshot {snapshot.id}")
    check_spelling(snapshot.properties, (OFFSETS_PROPERTY, FLOOR_PROPERTY, TENURE_PROPERTY))
    for key in (FLOOR_PROPERTY, OUTSIDE_PROPERTY):
        text = snapshot.properties.get(key, "0")
        if not (text.isascii() and text.isdigit()):
            raise CorruptionError(f"its {key} is {text!r}")
    return snapshot


class Metadata:
    """Reads one table's metadata files. It changes nothing but the cache. `schemas` is the table's growing map."""

    def __init__(
        self, storage: Storage, runtime: Runtime, cache: FileCache, schemas: Mapping[int, TableSchema]
    ) -> None:
        self._storage = storage
        self._runtime = runtime
        self._cache = cache
        self._schemas = schemas

    async def read(self, path: str, decode: Callable[[bytes], T], expansion: int = 1) -> T:
        """Read and decode a file. `expansion` is how much more work it is than rows of the same size would be."""
        data = await self._storage.read(path)
        with self._storage.naming(path):
            return await self._runtime.compute(lambda: decode(data), expansion * len(data))

    async def schema(self, number: int) -> TableSchema:
        return await self.read(schema_path(number), partial(decode_schema, number))

    async def snapshot(self, number: int) -> Snapshot | None:
        try:
            return await self.read(snapshot_path(number), partial(_decode_snapshot, number))
        except MissingFileError:
            return None

    async def snapshot_ids(self) -> range:
        """The kept snapshots. They have no gaps, so a file below a gap is a stray that was never a commit."""
        numbers = await self._storage.numbers("snapshot")
        if not numbers:
            return range(1, 1)
        after_gaps = [number for before, number in itertools.pairwise(numbers) if number != before + 1]
        return range(max(after_gaps, default=numbers[0]), numbers[-1] + 1)

    async def manifest_list(self, name: str | None) -> list[Manifest]:
        return [] if name is None else await self.read(f"manifest/{name}", decode_manifest_list, _AVRO_EXPANSION)

    async def manifests(self, snapshot: Snapshot) -> list[Manifest]:
        base, delta = await map_concurrently(self.manifest_list, (snapshot.base_list, snapshot.delta_list))
        return base + delta

    async def entries(self, manifests: Sequence[Manifest]) -> list[ManifestEntry]:
        return [entry for entries in await map_concurrently(self._entries, manifests) for entry in entries]

    def remember(self, manifest: Manifest, entries: Sequence[ManifestEntry]) -> None:
        """Keep a manifest that was just written, since a merge or an expiry will soon read it."""
        self._cache.put(_MANIFEST, manifest.name, entries)

    def forget(self, manifest: str) -> None:
        self._cache.discard(_MANIFEST, manifest)

    async def _entries(self, manifest: Manifest) -> Sequence[ManifestEntry]:
        cached = self._cache.get(_MANIFEST, manifest.name)
        return cached or await self.read(f"manifest/{manifest.name}", decode_manifest, _AVRO_EXPANSION)

    async def indexes(self, name: str | None) -> list[IndexFile]:
        return [] if name is None else await self.read(f"manifest/{name}", decode_index_manifest, _AVRO_EXPANSION)

    async def files(self, snapshot: Snapshot) -> Version:
        """A snapshot's files, without our properties and offsets."""
        manifests = await self.manifests(snapshot)
        entries = await self.entries(manifests)
        indexes: dict[BucketId, tuple[IndexFile, ...]] = defaultdict(tuple)
        for index in await self.indexes(snapshot.index_manifest):
            indexes[index.bucket] += (index,)

        def build() -> Version:
            deleted = {entry.identity for entry in entries if not entry.adds}  # As in Java, order does not count.
            live = (entry for entry in entries if entry.adds and entry.identity not in deleted)
            return Version(snapshot, tuple(manifests), apply({}, live, indexes))

        try:
            return await self._runtime.compute(build, _ENTRY_BYTES * len(entries))
        except ConflictError as error:
            raise CorruptionError(f"{self._place(snapshot)}: {error}") from error

    async def version(self, snapshot: Snapshot, earlier: Version | None = None, *, is_past: bool = False) -> Version:
        """A snapshot's checked version, with rtd's properties and offsets.

        Other engines' snapshots lack those, so they are sought backwards, but no further than the `earlier` version.
        The latest change of rows that is met on the way joins the properties, and so outlasts its own snapshot.

        A snapshot that `is_past` need not suit the schemas that a later reload has brought.
        """
        version = await self.files(snapshot)
        await self._check(
            snapshot, version, until_break(self._schemas, snapshot.schema_id) if is_past else self._schemas
        )
        holder: Snapshot | None = snapshot
        outside = _outside_change(snapshot)
        while holder and not has_our_properties(holder):
            if earlier and earlier.snapshot == holder:
                return dataclasses.replace(
                    version, properties={**earlier.properties, **outside}, offsets=earlier.offsets
                )
            holder = await self.snapshot(holder.id - 1)
            outside = outside or _outside_change(holder)
        if holder is None:
            return dataclasses.replace(version, properties=outside)
        ours = {key: text for key, text in holder.properties.items() if key.startswith(("rtd.", "realtime."))}
        path = offsets_path(ours)
        buckets, more = await self.read(path, decode_offsets) if path else ({}, {})
        offsets = DurableOffsets(buckets, int(ours.get(FLOOR_PROPERTY, 0)))
        return dataclasses.replace(version, properties=ours | more | outside, offsets=offsets)

    async def check_options(self, version: Version) -> None:
        """Raise if the newest schema's options would have the version's files read wrongly."""
        await self._check_options(version, self._schemas)

    async def _check_options(self, version: Version, schemas: Schemas) -> None:
        if len(schemas) == 1:
            return
        check = partial(files_obstacle, dict(schemas), version.buckets)
        if obstacle := await self._runtime.compute(check, _ENTRY_BYTES * len(version.buckets)):
            raise UnsupportedError(f"rtd cannot read {self._storage.url}: {obstacle}")

    async def _check(self, snapshot: Snapshot, version: Version, schemas: Schemas) -> None:
        await self._check_options(version, schemas)
        has_vectors = has_kept_vectors(schemas)
        fault: str | None = None
        if has_vectors:
            size = _ENTRY_BYTES * len(version.buckets)
            fault = await self._runtime.compute(partial(_stray_vector, snapshot, version), size)
        fault = fault or await self._wrong_total(snapshot, version)
        if has_vectors:
            fault = fault or await self._lost_vector(snapshot, version)
        if fault:
            raise CorruptionError(f"{self._place(snapshot)}: {fault}")

    def _place(self, snapshot: Snapshot) -> str:
        return f"{self._storage.url}/{snapshot_path(snapshot.id)}"

    async def _wrong_total(self, snapshot: Snapshot, version: Version) -> str | None:
        """Some writers count wrongly, and others carry such totals forward. So a miscount alone is no fault."""
        rows = await self._runtime.compute(lambda: version.rows, _ENTRY_BYTES * len(version.buckets))
        if snapshot.total_rows in (rows, None):
            return None
        miscount = f"it counts {snapshot.total_rows} rows, and its files have {rows}"
        if cause := await self._damaged_manifest(version) or await self._mistaken_list(snapshot, rows):
            return f"{miscount}, since {cause}"
        log.warning("%s: %s; going by the files", self._place(snapshot), miscount)
        return None

    async def _lost_vector(self, snapshot: Snapshot, version: Version) -> str | None:
        """If a snapshot has no deletion vector at all, none of its files may have had one in the snapshot before."""
        has_indexes = any(files.indexes for files in version.buckets.values())
        if has_indexes or not version.buckets or snapshot.kind == "OVERWRITE":
            return None
        try:
            before = await self._predecessor(snapshot)
            indexes = await self.indexes(before.index_manifest) if before else []
        except CorruptionError as error:
            # That snapshot may be expiring, and in any case its damage is not this one's.
            log.info("cannot compare snapshot %d with the one before: %s", snapshot.id, error)
            return None
        kept = [name for index in indexes for name in index.ranges or () if version.bucket(index.bucket).has(name)]
        return f"it has lost the deletion vector that {kept[0]} had before" if kept else None

    async def _predecessor(self, snapshot: Snapshot) -> Snapshot | None:
        return await self.snapshot(snapshot.id - 1) if snapshot.id > 1 else None

    async def _damaged_manifest(self, version: Version) -> str | None:
        entries = await map_concurrently(self._entries, version.manifests)
        return await self._runtime.compute(
            partial(_manifest_fault, version.manifests, entries), _ENTRY_BYTES * sum(map(len, entries))
        )

    async def _mistaken_list(self, snapshot: Snapshot, rows: int) -> str | None:
        """Other engines number their lists, so a flipped bit can name another. The right one then gives the total."""
        for entry in await self._storage.list("manifest"):
            for member in ("base_list", "delta_list"):
                if not _is_one_bit_away(entry.name, getattr(snapshot, member)):
                    continue
                mended = msgspec.structs.replace(snapshot, **{member: entry.name})
                if await self._miscount(mended) == 0 and not await self._inherits_miscount(snapshot, rows):
                    return f"the name of {entry.name} is damaged in it"
        return None

    async def _inherits_miscount(self, snapshot: Snapshot, rows: int) -> bool:
        """Whether the snapshot before is off by as much. Then another list gives the total only by chance."""
        before = await self._predecessor(snapshot)
        miscount = await self._miscount(before) if before else None
        return miscount is not None and snapshot.total_rows == rows + miscount

    async def _miscount(self, snapshot: Snapshot) -> int | None:
        """By how much a snapshot's total exceeds the rows of its files, if it has one and its lists fit together."""
        try:
            return None if snapshot.total_rows is None else snapshot.total_rows - (await self.files(snapshot)).rows
        except CorruptionError as error:
            log.debug("cannot count the rows of %s and %s: %s", snapshot.base_list, snapshot.delta_list, error)
            return None


def _is_one_bit_away(name: str, other: str) -> bool:
    difference = int.from_bytes(name.encode()) ^ int.from_bytes(other.encode())
    return difference.bit_count() == 1


def _manifest_fault(manifests: Sequence[Manifest], entries: Sequence[Sequence[ManifestEntry]]) -> str | None:
    added = {entry.identity for listed in entries for entry in listed if entry.adds}
    for manifest, listed in zip(manifests, entries, strict=True):
        removed = [entry for entry in listed if not entry.adds]
        if (len(listed) - len(removed), len(removed)) != (manifest.added, manifest.deleted):
            return f"{manifest.name} has other entries than its list says"
        if unknown := [entry.file.name for entry in removed if entry.identity not in added]:
            return f"{manifest.name} removes {unknown[0]}, which was never added"
    return None


def _stray_vector(snapshot: Snapshot, version: Version) -> str | None:
    """Each deletion vector must belong to a live data file of its bucket, and no file may have two."""
    for files in version.buckets.values():
        without_vector = {file.name for file in files.files}
        for name in (name for index in files.indexes for name in index.ranges or ()):
            if name not in without_vector:
                return f"{snapshot.index_manifest} has a deletion vector for {name}, which is not live or has another"
            without_vector.remove(name)
    return None
