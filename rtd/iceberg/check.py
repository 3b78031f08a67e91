"""Verifying what Iceberg's readers would find in storage: that it is whole, and that it shows the table's rows.

`audit` looks only at Iceberg's own files, which a publisher can write anew. This compares them with Paimon's.
"""

from collections.abc import Mapping
from typing import NamedTuple

from rtd.errors import CorruptionError, NotFoundError
from rtd.format.options import ICEBERG
from rtd.iceberg.folder import IcebergFolder
from rtd.iceberg.manifests import Content, decode_list, live_records
from rtd.iceberg.publication import Publication, is_whole
from rtd.iceberg.table_metadata import Snapshot, TableMetadata
from rtd.lake.dead_rows import DeadRows
from rtd.lake.file_reader import DamagedFileError
from rtd.lake.time_travel import version_as_of
from rtd.lake.version_set import VersionSet
from rtd.tasks import map_concurrently

_REMEDY = f"setting {ICEBERG} to off and back writes Iceberg's files anew"


class _Listed(NamedTuple):
    """What one manifest lists."""

    data_files: set[str]
    deleted_rows: int


async def check_published(versions: VersionSet) -> list[str]:
    """A sentence for each problem. Metadata that is only behind the table has none, since `describe` says so."""
    is_due = is_whole(versions.schema, versions.version)
    metadata = await _current(versions)
    if metadata is None:
        return [f"Iceberg's metadata is missing or damaged; {_REMEDY}"] if is_due else []
    check = _Check(versions)
    faults = {snapshot.manifest_list: await check.fault_of(snapshot, metadata) for snapshot in metadata.snapshots}
    later = await _current(versions)  # Expiry takes a snapshot out of the metadata before it deletes any file.
    kept = later.snapshots if later else ()
    problems = (faults.get(snapshot.manifest_list) for snapshot in kept)
    return [f"Iceberg's metadata: {problem}; {_REMEDY}" for problem in dict.fromkeys(problems) if problem]


async def _current(versions: VersionSet) -> TableMetadata | None:
    publication = Publication(versions)
    await publication.head.load()
    return publication.shown.metadata if publication.shown else None


class _Check:
    """One task calls it. It reads each manifest once, however many snapshots share it."""

    def __init__(self, versions: VersionSet) -> None:
        self._versions = versions
        self._table = versions.files
        self._folder = IcebergFolder(versions.files)
        self._manifests: dict[str, _Listed] = {}
        self._present: set[str] = set()

    async def fault_of(self, snapshot: Snapshot, metadata: TableMetadata) -> str | None:
        try:
            urls = [line["manifest_path"] for line in await self._folder.read(snapshot.manifest_list, decode_list)]
            listed = dict(zip(urls, await map_concurrently(self._read_manifest, urls), strict=True))
            if snapshot.snapshot_id == metadata.current_snapshot_id:
                return await self._disagreement(snapshot.snapshot_id, listed)
        except DamagedFileError:  # The check of the table itself reports its deletion vectors.
            return None
        except (CorruptionError, NotFoundError) as error:
            return str(error)
        return None

    async def _read_manifest(self, url: str) -> _Listed:
        if url not in self._manifests:
            files = [record["data_file"] for record in await self._folder.read(url, live_records)]
            await map_concurrently(self._look_for, {file["file_path"] for file in files} - self._present)
            self._manifests[url] = _Listed(
                {file["file_path"] for file in files if file["content"] == Content.DATA},
                sum(file["record_count"] for file in files if file["content"] == Content.DELETES),
            )
        return self._manifests[url]

    async def _look_for(self, url: str) -> None:
        await self._table.storage.read(url.removeprefix(f"{self._folder.table_url}/"), 0, 1)  # The file may be large.
        self._present.add(url)

    async def _disagreement(self, snapshot_id: int, listed: Mapping[str, _Listed]) -> str | None:
        table = self._table
        data_files = set()
        dead_rows = 0
        async with version_as_of(self._versions, snapshot_id) as version:
            for bucket, files in version.buckets.items():
                dead = await DeadRows.load(table, bucket, files)
                dead_rows += sum(dead.count(file.name) for file in files.files)
                data_files |= {f"{self._folder.table_url}/{table.data_path(bucket, file.name)}" for file in files.files}
        if data_files != {url for manifest in listed.values() for url in manifest.data_files}:
            return f"snapshot {snapshot_id} has other data files than Paimon's"
        if (deleted := sum(manifest.deleted_rows for manifest in listed.values())) != dead_rows:
            return f"snapshot {snapshot_id} deletes {deleted} rows, and Paimon's deletes {dead_rows}"
        return None
