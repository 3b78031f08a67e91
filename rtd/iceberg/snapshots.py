"""Writing the Iceberg snapshot of one Paimon version, from the snapshot before it.

The work follows the change. Only the buckets that differ are looked at, and only the manifests that lose a file are
rewritten. Each of Paimon's index files gets one delete file, which lasts as long as it does.
"""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

from pyroaring import BitMap

from rtd.format.buckets import BucketId
from rtd.format.deletion_vectors import IndexFile
from rtd.format.iceberg_rules import reuses_a_name
from rtd.format.manifests import DataFile
from rtd.iceberg.deletes import encode_positions, encode_puffin
from rtd.iceberg.entries import describe_data_file, partition_of
from rtd.iceberg.folder import FileName, IcebergFolder
from rtd.iceberg.manifests import Content, Entry, Manifest, ManifestFormat, decode_list
from rtd.iceberg.name_mapping import WITHOUT_IDS
from rtd.iceberg.packing import Pack, repack
from rtd.iceberg.table_metadata import Snapshot
from rtd.lake.dead_rows import DeadRows
from rtd.lake.file_reader import FileReader
from rtd.lake.files import TableFiles
from rtd.lake.outdated import check_buckets, check_footers
from rtd.lake.version import Bucket, Version
from rtd.tasks import map_concurrently


@dataclass(frozen=True)
class Contents:
    """A snapshot with its manifests, from which the next one is worked out."""

    snapshot: Snapshot
    manifests: tuple[Manifest, ...]
    delete_files: Mapping[str, str]
    """The URL of each delete file, by the name that `_vectors_of` gives it."""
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


class _Vectors(NamedTuple):
    """One of Paimon's index files, and the names of the live data files in which it marks rows."""

    file: IndexFile
    data_files: list[str]


class _Change(NamedTuple):
    """How a version differs from the snapshot before."""

    readers: list[FileReader]
    """One for each of the new data files."""
    vectors: dict[str, _Vectors]
    """The delete files that must be written, by their URLs."""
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
        if parent and reuses_a_name(table.schemas, parent.snapshot.schema_id, form.schema):
            parent = None
        self._table = table
        self._folder = folder
        self._form = form
        self._version = version
        self._parent = parent
        self._old_manifests = parent.manifests if parent else ()
        self._first_row_id = first_row_id
        self._next_row_id = first_row_id
        self._new_files: dict[str, bytes] = {}

    async def write(self) -> Contents:
        """Raises `UnsupportedError` if Iceberg's readers would get other rows from the version than rtd does."""
        compute = partial(self._table.runtime.compute, bulk=True)
        change = await compute(self._find_change)
        without_ids = await check_footers(self._table, self._form.schema, change.readers)
        written = await map_concurrently(lambda url: self._write_deletes(url, change.vectors[url]), change.vectors)
        deletes = [entry for entries in written for entry in entries]
        contents = await compute(partial(self._encode, change, deletes, without_ids))
        await map_concurrently(lambda url: self._folder.write(url, self._new_files[url]), self._new_files)
        return contents

    def _find_change(self) -> _Change:
        now = self._version.buckets
        before = self._parent.buckets if self._parent else None
        delete_files = dict(self._parent.delete_files if self._parent else {})
        if before is None:
            changed = now
            old_urls = {url for manifest in self._old_manifests for url in manifest.paths} - {*delete_files.values()}
            old_vectors = set(delete_files)
        else:
            changed = {bucket: files for bucket, files in now.items() if before.get(bucket) is not files}
            outdated = {bucket: files for bucket, files in before.items() if now.get(bucket) is not files}
            old_urls = set(self._data_files(outdated))
            old_vectors = set(_vectors_of(outdated))
        check_buckets(self._table, self._form.schema, changed)

        data_files = self._data_files(changed)
        vectors = _vectors_of(changed)
        removed = (old_urls - data_files.keys()) | {delete_files.pop(name) for name in old_vectors - vectors.keys()}
        suffix = "puffin" if self._form.format_version > 2 else "parquet"
        urls = {
            name: self._folder.new_deletes(self._version.id, name, suffix)
            for name in vectors
            if name not in old_vectors
        }
        unwritten = {url: vectors[name] for name, url in urls.items()}
        added = (data_files[url] for url in data_files if url not in old_urls)
        readers = [FileReader(self._table, self._form.schema, bucket, file) for bucket, file in added]
        return _Change(readers, unwritten, removed, delete_files | urls)

    def _bucket_url(self, bucket: BucketId) -> str:
        """With a file's name after it, this is the file's URL."""
        return f"{self._folder.table_url}/{self._table.data_path(bucket, '')}"

    def _data_files(self, buckets: Mapping[BucketId, Bucket]) -> dict[str, tuple[BucketId, DataFile]]:
        """Each data file with its bucket, by its URL."""
        urls = {bucket: self._bucket_url(bucket) for bucket in buckets}
        return {urls[bucket] + file.name: (bucket, file) for bucket, files in buckets.items() for file in files.files}

    def _data_entry(self, reader: FileReader, without_ids: set[str]) -> Entry:
        partition = partition_of(self._form.schema, reader.bucket)
        file = describe_data_file(self._folder.table_url, reader, may_hide_nan=reader.name in without_ids)
        return self._form.entry(file, partition, self._version.id)

    async def _write_deletes(self, url: str, marks: _Vectors) -> list[Entry]:
        table = self._table
        index = marks.file
        dead = await DeadRows.load(table, index.bucket, self._version.bucket(index.bucket))
        bucket_url = self._bucket_url(index.bucket)
        vectors: dict[str, BitMap] = {bucket_url + name: dead.of(name) for name in marks.data_files}

        def encode() -> tuple[bytes, list[Entry]]:
            data, described = (encode_puffin if self._form.format_version > 2 else encode_positions)(url, vectors)
            partition = partition_of(self._form.schema, index.bucket)
            return data, [self._form.entry(file, partition, self._version.id) for file in described]

        size = index.size if self._form.format_version > 2 else 8 * sum(map(len, vectors.values()))
        data, entries = await table.runtime.compute(encode, size, bulk=True)
        await self._folder.write(url, data)
        return entries

    def _encode(self, change: _Change, deletes: list[Entry], without_ids: set[str]) -> Contents:
        """Encode the manifests and their list into `_new_files`."""
        assert self._version.snapshot
        data_files = [self._data_entry(reader, without_ids) for reader in change.readers]
        manifests = (
            *self._manifests(Content.DATA, data_files, change.removed),
            *self._manifests(Content.DELETES, deletes, change.removed),
        )
        snapshot_id = self._version.id
        parent_id = self._parent.snapshot.snapshot_id if self._parent else None
        url = self._folder.new_list(snapshot_id, parent_id)
        header = {"snapshot-id": snapshot_id, "sequence-number": snapshot_id, "parent-snapshot-id": parent_id or "null"}
        added_rows = None
        if self._first_row_id is not None:
            header["first-row-id"] = self._first_row_id
            added_rows = sum(entry.rows for entry in data_files)
        self._new_files[url] = self._form.encode_list(manifests, {key: str(value) for key, value in header.items()})
        snapshot = Snapshot(
            snapshot_id=snapshot_id,
            parent_snapshot_id=parent_id,
            sequence_number=snapshot_id,
            timestamp_ms=self._version.snapshot.time_ms,
            manifest_list=url,
            summary={
                "operation": self._operation(change, manifests),
                **_summary(manifests, snapshot_id),
                **({WITHOUT_IDS: "true"} if without_ids else {}),
            },
            schema_id=self._form.schema.id,
            first_row_id=self._first_row_id,
            added_rows=added_rows,
        )
        return Contents(snapshot, manifests, change.delete_files, self._version.buckets)

    def _manifests(self, content: Content, added: list[Entry], removed_urls: set[str]) -> list[Manifest]:
        """The manifests of one kind after the change."""
        kept, packs = repack((old for old in self._old_manifests if old.content is content), added, removed_urls)
        return [*kept, *(self._new_manifest(content, pack) for pack in packs)]

    def _new_manifest(self, content: Content, pack: Pack) -> Manifest:
        url = self._folder.new_manifest(self._version.id)
        first_row_id = self._next_row_id if content is Content.DATA else None
        data, manifest = self._form.encode_manifest(url, content, self._version.id, *pack, first_row_id)
        self._new_files[url] = data
        if first_row_id is not None:
            self._next_row_id = first_row_id + manifest.line["added_rows_count"]
        return manifest

    def _operation(self, change: _Change, manifests: Sequence[Manifest]) -> str:
        """Readers that follow a table skip a `replace`, so a snapshot is one only if it surely changes no row.

        A compaction changes none, unless it is the one that takes away rows for their age. Readers may skip a `delete`
        too, and one that takes away a delete file may be a restore, which brings rows back.
        """
        assert self._version.snapshot
        if not (change.removed or change.vectors):
            return "append"
        is_next = self._parent and self._parent.snapshot.snapshot_id + 1 == self._version.id
        is_compaction = is_next and self._version.snapshot.kind == "COMPACT"
        if is_compaction and _live_rows(manifests) == _live_rows(self._old_manifests):
            return "replace"
        unmarks = any(manifest.content is Content.DELETES and manifest.has_removals for manifest in manifests)
        return "overwrite" if change.readers or unmarks else "delete"


def _vectors_of(buckets: Mapping[BucketId, Bucket]) -> dict[str, _Vectors]:
    """The index files that mark any row, each by the name that its delete file takes.

    Paimon lets an index file outlive a data file that it marks, and Iceberg does not. So the name has a checksum
    of those that are live.
    """
    found = {}
    for files in buckets.values():
        for index in files.indexes:
            ranges = index.ranges or {}
            marked = [file.name for file in files.files if file.name in ranges and ranges[file.name].dead_rows != 0]
            if marked:
                checksum = zlib.crc32("/".join(sorted(marked)).encode())
                found[f"{index.name}-{checksum:08x}"] = _Vectors(index, marked)
    return found


def _live_rows(manifests: Iterable[Manifest]) -> int:
    return sum(manifest.rows if manifest.content is Content.DATA else -manifest.rows for manifest in manifests)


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
