"""Writing the Iceberg snapshot of one Paimon version, from the snapshot before it.

The work follows the change. Only the buckets that differ are looked at, and only the manifests that lose a file are
rewritten. Each of Paimon's index files gets one delete file, which lasts as long as it does.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

from pyroaring import BitMap

from rtd.format.buckets import BucketId
from rtd.format.deletion_vectors import IndexFile
from rtd.iceberg.deletes import encode_positions, encode_puffin
from rtd.iceberg.entries import describe_data_file, partition_of
from rtd.iceberg.folder import FileName, IcebergFolder
from rtd.iceberg.manifests import Content, Entry, Manifest, ManifestFormat, decode_list
from rtd.iceberg.name_mapping import WITHOUT_IDS
from rtd.iceberg.table_metadata import Snapshot
from rtd.lake.dead_rows import DeadRows
from rtd.lake.file_reader import FileReader
from rtd.lake.files import TableFiles
from rtd.lake.outdated import check_buckets, check_footers
from rtd.lake.version import Bucket, Version
from rtd.tasks import map_concurrently

_MANIFEST_ENTRIES_MAX = 256
"""Removing one file rewrites its manifest, so manifests stay small."""
_MANIFEST_ENTRIES_MIN = 32
"""A smaller manifest costs readers more than it costs to write again."""


@dataclass(frozen=True)
class Contents:
    """A snapshot with its manifests, from which the next one is worked out."""

    snapshot: Snapshot
    manifests: tuple[Manifest, ...]
    delete_files: Mapping[str, str]
    """The URL of each delete file, by the name of Paimon's index file."""
    buckets: Mapping[BucketId, Bucket] | None
    """Paimon's files at this snapshot. They are unknown if it was read from storage."""

    @classmethod
    async def load(cls, table: TableFiles, folder: IcebergFolder, form: ManifestFormat, snapshot: Snapshot) -> Self:
        lines = await folder.read(snapshot.manifest_list, decode_list)
        manifests = await map_concurrently(
            lambda line: folder.read(line["manifest_path"], partial(form.decode_manifest, line)), lines
        )
        urls = (url for manifest in manifests if manifest.content is Content.DELETES for url in manifest.paths)
        delete_files = await table.runtime.compute(
            lambda: {name.index_name or "": url for url in urls if (name := FileName.parse(url))}, bulk=True
        )
        return cls(snapshot, tuple(manifests), delete_files, None)


class _Change(NamedTuple):
    """How a version differs from the snapshot before."""

    readers: list[FileReader]
    """One for each of the new data files."""
    data_files: list[Entry]
    indexes: list[IndexFile]
    """The index files that have no delete file yet."""
    removed: set[str]
    """The URLs of the data files and delete files that are gone."""
    delete_files: dict[str, str]


class SnapshotWriter:
    """Writes the files of one snapshot, which nothing names yet. One task calls `write`, once."""

    def __init__(
        self,
        table: TableFiles,
        folder: IcebergFolder,
        form: ManifestFormat,
        version: Version,
        parent: Contents | None,
        first_row_id: int | None,
    ) -> None:
        """`first_row_id` is the table's next row id, in a version of the format that has those."""
        self._table = table
        self._folder = folder
        self._form = form
        self._version = version
        self._parent = parent
        self._old_manifests = parent.manifests if parent else ()
        self._first_row_id = first_row_id
        self._next_row_id = first_row_id
        self._new_files: dict[str, bytes] = {}
        self._marks: dict[str, str] = {}

    async def write(self) -> Contents:
        """Raises `UnsupportedError` if Iceberg's readers would get other rows from the version than rtd does."""
        compute = partial(self._table.runtime.compute, bulk=True)
        change = await compute(self._find_change)
        if await check_footers(self._table, self._form.schema, change.readers):
            self._marks[WITHOUT_IDS] = "true"
        written = await map_concurrently(lambda index: self._write_deletes(index, change), change.indexes)
        deletes = [entry for entries in written for entry in entries]
        contents = await compute(partial(self._encode, change, deletes))
        await map_concurrently(lambda url: self._folder.write(url, self._new_files[url]), self._new_files)
        return contents

    def _find_change(self) -> _Change:
        now = self._version.buckets
        before = self._parent.buckets if self._parent else None
        delete_files = dict(self._parent.delete_files if self._parent else {})
        if before is None:
            changed = now
            old_urls = {url for manifest in self._old_manifests for url in manifest.paths} - {*delete_files.values()}
            old_indexes = set(delete_files)
        else:
            changed = {bucket: files for bucket, files in now.items() if before.get(bucket) is not files}
            outdated = {bucket: files for bucket, files in before.items() if now.get(bucket) is not files}
            old_urls = set(self._readers(outdated))
            old_indexes = set(_vector_files(outdated))
        check_buckets(self._table, self._form.schema, changed)

        readers = self._readers(changed)
        indexes = _vector_files(changed)
        removed = (old_urls - readers.keys()) | {delete_files.pop(name) for name in old_indexes - indexes.keys()}
        new_indexes = [index for name, index in indexes.items() if name not in old_indexes]
        suffix = "puffin" if self._form.format_version > 2 else "parquet"
        delete_files |= {
            index.name: self._folder.deletes(self._version.id, index.name, suffix) for index in new_indexes
        }
        added = [reader for url, reader in readers.items() if url not in old_urls]
        return _Change(added, list(map(self._data_entry, added)), new_indexes, removed, delete_files)

    def _readers(self, buckets: Mapping[BucketId, Bucket]) -> dict[str, FileReader]:
        """A reader for each data file, by its URL."""
        reader = partial(FileReader, self._table, self._form.schema)
        readers = (reader(bucket, file) for bucket, files in buckets.items() for file in files.files)
        return {f"{self._folder.table_url}/{reader.path}": reader for reader in readers}

    def _data_entry(self, reader: FileReader) -> Entry:
        partition = partition_of(self._form.schema, reader.bucket)
        return self._form.entry(describe_data_file(self._folder.table_url, reader), partition, self._version.id)

    async def _write_deletes(self, index: IndexFile, change: _Change) -> list[Entry]:
        table = self._table
        files = self._version.bucket(index.bucket)
        dead = await DeadRows.load(table, index.bucket, files)
        url = change.delete_files[index.name]
        bucket_url = f"{self._folder.table_url}/{table.data_path(index.bucket, '')}"
        vectors: dict[str, BitMap] = {bucket_url + name: dead.of(name) for name in _marked_files(index, files)}

        def encode() -> tuple[bytes, list[Entry]]:
            data, described = (encode_puffin if self._form.format_version > 2 else encode_positions)(url, vectors)
            partition = partition_of(self._form.schema, index.bucket)
            return data, [self._form.entry(file, partition, self._version.id) for file in described]

        size = index.size if self._form.format_version > 2 else 8 * sum(map(len, vectors.values()))
        data, entries = await table.runtime.compute(encode, size, bulk=True)
        await self._folder.write(url, data)
        return entries

    def _encode(self, change: _Change, deletes: list[Entry]) -> Contents:
        """Encode the manifests and their list into `_new_files`."""
        assert self._version.snapshot
        manifests = (
            *self._manifests(Content.DATA, change.data_files, change.removed),
            *self._manifests(Content.DELETES, deletes, change.removed),
        )
        snapshot_id = self._version.id
        parent_id = self._parent.snapshot.snapshot_id if self._parent else None
        url = self._folder.new_list(snapshot_id, parent_id)
        header = {"snapshot-id": snapshot_id, "sequence-number": snapshot_id, "parent-snapshot-id": parent_id or "null"}
        added_rows = None
        if self._first_row_id is not None:
            header["first-row-id"] = self._first_row_id
            added_rows = sum(entry.rows for entry in change.data_files)
        self._new_files[url] = self._form.encode_list(manifests, {key: str(value) for key, value in header.items()})
        snapshot = Snapshot(
            snapshot_id=snapshot_id,
            parent_snapshot_id=parent_id,
            sequence_number=snapshot_id,
            timestamp_ms=self._version.snapshot.time_ms,
            manifest_list=url,
            summary={"operation": self._operation(change), **_summary(manifests, snapshot_id), **self._marks},
            schema_id=self._form.schema.id,
            first_row_id=self._first_row_id,
            added_rows=added_rows,
        )
        return Contents(snapshot, manifests, change.delete_files, self._version.buckets)

    def _manifests(self, content: Content, added: list[Entry], removed_urls: set[str]) -> list[Manifest]:
        """The manifests of one kind after the change.

        One that records removals is not carried on, so that the bounds of a file outlast it by only one snapshot. A
        small one joins the new entries if it is no larger than they are, which keeps the number of small ones low.
        """
        kept: list[Manifest] = []
        live = list(added)
        removed: list[Entry] = []
        for manifest in (manifest for manifest in self._old_manifests if manifest.content is content):
            if manifest.has_removals or not manifest.paths.isdisjoint(removed_urls):
                live += (entry for entry in manifest.entries if entry.path not in removed_urls)
                removed += (entry for entry in manifest.entries if entry.path in removed_urls)
            else:
                kept.append(manifest)
        kept.sort(key=lambda manifest: -len(manifest.entries))
        while live and kept and _is_worth_joining(len(kept[-1].entries), len(live)):
            live += kept.pop().entries
        # Neighbouring partitions share a manifest, so that readers can skip the others.
        live.sort(key=lambda entry: [(value is not None, value) for value in entry.partition])
        entries = [*live, *removed]
        for start in range(0, len(entries), _MANIFEST_ENTRIES_MAX):
            part = entries[start : start + _MANIFEST_ENTRIES_MAX]
            live_count = max(0, len(live) - start)
            kept.append(self._new_manifest(content, part[:live_count], part[live_count:]))
        return kept

    def _new_manifest(self, content: Content, live: Sequence[Entry], removed: Sequence[Entry]) -> Manifest:
        url = self._folder.new_manifest(self._version.id)
        first_row_id = self._next_row_id if content is Content.DATA else None
        data, manifest = self._form.encode_manifest(url, content, self._version.id, live, removed, first_row_id)
        self._new_files[url] = data
        if first_row_id is not None:
            self._next_row_id = first_row_id + manifest.line["added_rows_count"]
        return manifest

    def _operation(self, change: _Change) -> str:
        """Readers that follow a table skip a `replace`, so a snapshot is one only if it surely changes no row."""
        assert self._version.snapshot
        if not (change.removed or change.indexes):
            return "append"
        is_next = self._parent and self._parent.snapshot.snapshot_id + 1 == self._version.id
        if is_next and self._version.snapshot.kind == "COMPACT":
            return "replace"
        return "overwrite" if change.data_files else "delete"


def _is_worth_joining(entries: int, new_entries: int) -> bool:
    return entries <= min(max(new_entries, _MANIFEST_ENTRIES_MIN), _MANIFEST_ENTRIES_MAX // 2)


def _vector_files(buckets: Mapping[BucketId, Bucket]) -> dict[str, IndexFile]:
    """The index files that mark any row, by name."""
    return {index.name: index for files in buckets.values() for index in files.indexes if _marked_files(index, files)}


def _marked_files(index: IndexFile, files: Bucket) -> list[str]:
    ranges = index.ranges or {}
    return [file.name for file in files.files if file.name in ranges and ranges[file.name].dead_rows != 0]


def _summary(manifests: Sequence[Manifest], snapshot_id: int) -> dict[str, str]:
    """Some readers count a table's rows by these figures."""
    data = [manifest for manifest in manifests if manifest.content is Content.DATA]
    deletes = [manifest for manifest in manifests if manifest.content is Content.DELETES]

    def changed(among: Iterable[Manifest], figure: str) -> int:
        return sum(manifest.line[figure] for manifest in among if manifest.line["added_snapshot_id"] == snapshot_id)

    changes = {
        "added-data-files": changed(data, "added_files_count"),
        "deleted-data-files": changed(data, "deleted_files_count"),
        "added-records": changed(data, "added_rows_count"),
        "deleted-records": changed(data, "deleted_rows_count"),
        "added-delete-files": changed(deletes, "added_files_count"),
        "removed-delete-files": changed(deletes, "deleted_files_count"),
        "added-position-deletes": changed(deletes, "added_rows_count"),
        "removed-position-deletes": changed(deletes, "deleted_rows_count"),
    }
    totals = {
        "total-data-files": sum(len(manifest.entries) for manifest in data),
        "total-delete-files": sum(len(manifest.entries) for manifest in deletes),
        "total-records": sum(manifest.rows for manifest in data),
        "total-position-deletes": sum(manifest.rows for manifest in deletes),
        "total-equality-deletes": 0,
        "total-files-size": sum(manifest.size for manifest in manifests),
    }
    return {name: str(figure) for name, figure in (changes | totals).items() if figure or name in totals}
