"""Reading a table's metadata files, and building a version from them."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from rtd.errors import ConflictError, CorruptionError
from rtd.format.buckets import BucketId
from rtd.format.deletion_vectors import IndexFile, decode_index_manifest
from rtd.format.manifests import Manifest, ManifestEntry, decode_manifest, decode_manifest_list
from rtd.format.offsets import OFFSETS_PROPERTY, DurableOffsets, decode_offsets
from rtd.format.schema import TableSchema
from rtd.format.snapshot import Snapshot, check_spelling
from rtd.lake.file_cache import FileCache, Kind
from rtd.lake.storage import MissingFileError, Storage
from rtd.lake.version import FLOOR_PROPERTY, TENURE_PROPERTY, Version, apply
from rtd.runtime import Runtime
from rtd.tasks import map_concurrently

T = TypeVar("T")

log = logging.getLogger(__name__)

DROP_MARKER = "_rtd-dropped"

_ENTRY_BYTES = 2048
_AVRO_EXPANSION = 16
_MANIFEST: Kind[Sequence[ManifestEntry]] = Kind("manifest", lambda entries: _ENTRY_BYTES * len(entries))


def snapshot_path(number: int) -> str:
    return f"snapshot/snapshot-{number}"


def schema_path(number: int) -> str:
    return f"schema/schema-{number}"


def offsets_path(properties: Mapping[str, str]) -> str | None:
    """The property holds a full path, which goes stale when a table moves. Its last part does not."""
    full = properties.get(OFFSETS_PROPERTY)
    return None if full is None else f"metadata/{full.rpartition('/')[2]}"


def has_our_properties(snapshot: Snapshot) -> bool:
    return OFFSETS_PROPERTY in snapshot.properties or FLOOR_PROPERTY in snapshot.properties


def _decode_snapshot(number: int, data: bytes) -> Snapshot:
    snapshot = Snapshot.decode(data)
    if snapshot.id != number:
        raise CorruptionError(f"it calls itself snapshot {snapshot.id}")
    check_spelling(snapshot.properties, (OFFSETS_PROPERTY, FLOOR_PROPERTY, TENURE_PROPERTY))
    floor = snapshot.properties.get(FLOOR_PROPERTY, "0")
    if not (floor.isascii() and floor.isdigit()):
        raise CorruptionError(f"its {FLOOR_PROPERTY} is {floor!r}")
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
        data = await self._storage.read(path)
        try:
            return await self._runtime.compute(lambda: decode(data), expansion * len(data))
        except CorruptionError as error:
            raise CorruptionError(f"{self._storage.url}/{path}: {error}") from error

    async def schema(self, number: int) -> TableSchema:
        return await self.read(schema_path(number), TableSchema.decode)

    async def snapshot(self, number: int) -> Snapshot | None:
        try:
            return await self.read(snapshot_path(number), partial(_decode_snapshot, number))
        except MissingFileError:
            return None

    async def snapshot_ids(self) -> range:
        """The kept snapshots. They have no gaps, so a file below a gap is a stray that was never a commit."""
        numbers = await self._storage.numbers("snapshot")
        last = numbers[-1] if numbers else 0
        first = next((number for at, number in enumerate(numbers) if last - number == len(numbers) - 1 - at), 1)
        return range(first, last + 1)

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
            raise CorruptionError(f"{self._storage.url}/{snapshot_path(snapshot.id)}: {error}") from error

    async def version(self, snapshot: Snapshot, earlier: Version | None = None) -> Version:
        """A snapshot with our latest properties at or before it. The walk back ends early at a known version."""
        version = await self.files(snapshot)
        await self._check(snapshot, version)
        holder: Snapshot | None = snapshot
        while holder and not has_our_properties(holder):
            if earlier and earlier.snapshot == holder:
                return dataclasses.replace(version, properties=earlier.properties, offsets=earlier.offsets)
            holder = await self.snapshot(holder.id - 1)
        if holder is None:
            return version
        ours = {key: text for key, text in holder.properties.items() if key.startswith(("rtd.", "realtime."))}
        path = offsets_path(ours)
        buckets, more = await self.read(path, decode_offsets) if path else ({}, {})
        offsets = DurableOffsets(buckets, int(ours.get(FLOOR_PROPERTY, 0)))
        return dataclasses.replace(version, properties=ours | more, offsets=offsets)

    async def _check(self, snapshot: Snapshot, version: Version) -> None:
        """No metadata file has a checksum, so refuse a version that contradicts itself: it would give wrong rows."""
        place = f"{self._storage.url}/{snapshot_path(snapshot.id)}"
        has_vectors = self._schemas[max(self._schemas)].options.deletion_vectors
        size = _ENTRY_BYTES * len(version.buckets)
        if has_vectors and (fault := await self._runtime.compute(partial(_stray_vector, snapshot, version), size)):
            raise CorruptionError(f"{place}: {fault}")
        rows = await self._runtime.compute(lambda: version.rows, size)
        if snapshot.total_rows not in (rows, None):
            # Some writers count wrongly, and others carry their totals forward. So this alone is no proof of damage.
            miscount = f"{place}: it counts {snapshot.total_rows} rows, and its files have {rows}"
            if cause := await self._damaged_manifest(version) or await self._mistaken_list(snapshot, rows):
                raise CorruptionError(f"{miscount}, since {cause}")
            log.warning("%s; going by the files", miscount)
        may_have_lost_vectors = has_vectors and snapshot.kind != "OVERWRITE" and version.buckets
        if may_have_lost_vectors and not any(files.indexes for files in version.buckets.values()):
            for index in await self._indexes_before(snapshot):
                if kept := [name for name in index.ranges or () if version.bucket(index.bucket).has(name)]:
                    raise CorruptionError(f"{place}: it has lost the deletion vector that {kept[0]} had before")

    async def _damaged_manifest(self, version: Version) -> str | None:
        entries = await map_concurrently(self._entries, version.manifests)
        return await self._runtime.compute(
            partial(_manifest_fault, version.manifests, entries), _ENTRY_BYTES * sum(map(len, entries))
        )

    async def _mistaken_list(self, snapshot: Snapshot, rows: int) -> str | None:
        """Other engines number their lists, so a flipped bit can name another. The right one then gives the total."""
        for entry in await self._storage.list("manifest"):
            mended = []
            if _is_one_bit_away(entry.name, snapshot.base_list):
                mended.append(dataclasses.replace(snapshot, base_list=entry.name))
            if _is_one_bit_away(entry.name, snapshot.delta_list):
                mended.append(dataclasses.replace(snapshot, delta_list=entry.name))
            for candidate in mended:
                if await self._miscount(candidate) == 0 and not await self._inherits_miscount(snapshot, rows):
                    return f"the name of {entry.name} is damaged in it"
        return None

    async def _inherits_miscount(self, snapshot: Snapshot, rows: int) -> bool:
        """Where commits are of one size, another list may give a wrong total by chance."""
        before = await self.snapshot(snapshot.id - 1) if snapshot.id > 1 else None
        miscount = await self._miscount(before) if before else None
        return miscount is not None and snapshot.total_rows == rows + miscount

    async def _miscount(self, snapshot: Snapshot) -> int | None:
        """By how much a snapshot's total exceeds the rows of its files, if it has one and its lists fit together."""
        try:
            return None if snapshot.total_rows is None else snapshot.total_rows - (await self.files(snapshot)).rows
        except CorruptionError as error:
            log.debug("cannot count the rows of %s and %s: %s", snapshot.base_list, snapshot.delta_list, error)
            return None

    async def _indexes_before(self, snapshot: Snapshot) -> list[IndexFile]:
        try:
            before = await self.snapshot(snapshot.id - 1) if snapshot.id > 1 else None
            return await self.indexes(before.index_manifest) if before else []
        except CorruptionError as error:
            # It may be expiring, and in any case its damage is not this snapshot's.
            log.info("cannot compare snapshot %d with the one before: %s", snapshot.id, error)
            return []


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
    for files in version.buckets.values():
        without_vector = {file.name for file in files.files}
        for name in (name for index in files.indexes for name in index.ranges or ()):
            if name not in without_vector:
                return f"{snapshot.index_manifest} has a deletion vector for {name}, which is not live or has another"
            without_vector.remove(name)
    return None
