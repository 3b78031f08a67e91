"""Verifying what Iceberg's readers would find in storage: that no file is missing, and that it shows the table's rows.

`audit` looks only at Iceberg's own files, which a publisher can rebuild. This module compares them with Paimon's.
"""

from collections.abc import Mapping
from typing import NamedTuple

from anyio.lowlevel import checkpoint

from rtd.errors import CorruptionError, NotFoundError
from rtd.format.options import ICEBERG
from rtd.iceberg.folder import IcebergFolder
from rtd.iceberg.manifests import Content, decode_list, live_records
from rtd.iceberg.publication import Publication, is_publishable
from rtd.iceberg.table_metadata import Snapshot, TableMetadata
from rtd.lake.dead_rows import DeadRows
from rtd.lake.file_reader import DamagedFileError
from rtd.lake.time_travel import version_as_of
from rtd.lake.version_set import VersionSet
from rtd.tasks import map_concurrently

_REMEDY = f"setting {ICEBERG} to off and back writes Iceberg's files anew"


class _ManifestSummary(NamedTuple):
    data_files: set[str]
    deleted_rows: int


async def check_published(versions: VersionSet) -> list[str]:
    """Return a sentence for each problem. Being behind the table is not one, since `describe` reports that."""
    should_exist = is_publishable(versions.schema, versions.version)
    metadata = await _read_metadata(versions)
    if metadata is None:
        remedy = f"if the table's owner cannot write it anew, `rtd describe {versions.name}` there says why"
        return [f"Iceberg's metadata is missing or damaged; {remedy}"] if should_exist else []
    checker = _SnapshotChecker(versions)
    found = {snapshot.manifest_list: await checker.find_problem(snapshot, metadata) for snapshot in metadata.snapshots}
    # A snapshot that has expired meanwhile may lack files. Expiry takes it out of the metadata before it deletes any.
    later = await _read_metadata(versions)
    kept = later.snapshots if later else ()
    problems = (found.get(snapshot.manifest_list) for snapshot in kept)
    return [f"Iceberg's metadata: {problem}; {_REMEDY}" for problem in dict.fromkeys(problems) if problem]


async def _read_metadata(versions: VersionSet) -> TableMetadata | None:
    publication = Publication(versions)
    await publication.head.load()
    return publication.metadata


class _SnapshotChecker:
    """Checks snapshots one at a time. It reads each manifest once, however many snapshots share it."""

    def __init__(self, versions: VersionSet) -> None:
        self._versions = versions
        self._table = versions.files
        self._folder = IcebergFolder(versions.files)
        self._manifests: dict[str, _ManifestSummary] = {}
        self._present: set[str] = set()

    async def find_problem(self, snapshot: Snapshot, metadata: TableMetadata) -> str | None:
        try:
            urls = [line["manifest_path"] for line in await self._folder.read(snapshot.manifest_list, decode_list)]
            listed = dict(zip(urls, await map_concurrently(self._read_manifest, urls), strict=True))
            if snapshot.snapshot_id == metadata.current_snapshot_id:
                return await self._compare_with_paimon(snapshot.snapshot_id, listed)
        except DamagedFileError:  # The check of the table itself reports its deletion vectors.
            return None
        except (CorruptionError, NotFoundError) as error:
            return str(error)
        return None

    async def _read_manifest(self, url: str) -> _ManifestSummary:
        if url not in self._manifests:
            files = [record["data_file"] for record in await self._folder.read(url, live_records)]
            await map_concurrently(self._check_exists, {file["file_path"] for file in files} - self._present)
            self._manifests[url] = _ManifestSummary(
                {file["file_path"] for file in files if file["content"] == Content.DATA},
                sum(file["record_count"] for file in files if file["content"] == Content.DELETES),
            )
        return self._manifests[url]

    async def _check_exists(self, url: str) -> None:
        await self._table.storage.read(url.removeprefix(f"{self._folder.table_url}/"), 0, 1)  # The file may be large.
        self._present.add(url)

    async def _compare_with_paimon(self, snapshot_id: int, listed: Mapping[str, _ManifestSummary]) -> str | None:
        table = self._table
        data_files: set[str] = set()
        dead_rows = 0
        async with version_as_of(self._versions, snapshot_id) as version:
            for bucket, files in version.buckets.items():
                dead = await DeadRows.load(table, bucket, files)
                dead_rows += sum(dead.count(file.name) for file in files.files)
                data_files |= {f"{self._folder.table_url}/{table.data_path(bucket, file.name)}" for file in files.files}
                await checkpoint()  # A bucket without deletion vectors needs no I/O, and there may be thousands.
        if data_files != {url for manifest in listed.values() for url in manifest.data_files}:
            return f"snapshot {snapshot_id} has other data files than Paimon's"
        if (deleted := sum(manifest.deleted_rows for manifest in listed.values())) != dead_rows:
            return f"snapshot {snapshot_id} deletes {deleted} rows, and Paimon's deletes {dead_rows}"
        return None
