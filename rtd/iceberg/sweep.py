"""Finding the manifests, lists and delete files that no snapshot needs any longer.

They stay as long as Paimon's snapshots do, even once the metadata's shorter history has let theirs go, so that a long
query is as safe in Iceberg as in Paimon. Each file's name has the snapshot that added it. A later snapshot can have
got an older file only from its parent, so few lists must be read. What failed attempts have left goes the same way.
"""

import logging
from collections.abc import Iterable

from rtd.errors import CorruptionError
from rtd.iceberg.folder import FileName, IcebergFolder
from rtd.iceberg.manifests import Content, decode_list, live_records
from rtd.iceberg.table_metadata import TableMetadata
from rtd.tasks import map_concurrently

log = logging.getLogger(__name__)


async def find_unused(folder: IcebergFolder, metadata: TableMetadata, survivor: int) -> set[str]:
    """The paths of the files that only snapshots below `survivor` needed, and that `metadata` does not."""
    paths = await folder.listing()
    names = await folder.runtime.compute(lambda: {path: FileName.parse(path) for path in paths}, bulk=True)
    unused = {path for path, name in names.items() if name and name.snapshot_id < survivor}
    if not unused:
        return unused
    kept = {snapshot.snapshot_id for snapshot in metadata.snapshots}
    for snapshot in metadata.snapshots:
        if snapshot.snapshot_id < survivor or snapshot.parent_snapshot_id not in kept:
            unused -= await _needed_by(folder, snapshot.manifest_list)
    for path, name in names.items():
        if name and name.parent_id and name.parent_id < survivor <= name.snapshot_id and name.snapshot_id not in kept:
            try:
                unused -= await _needed_by(folder, path)
            except CorruptionError as error:  # An attempt that failed has written only some of its files.
                log.info("passing over %s, which the metadata does not name: %s", path, error)
    return unused


async def _needed_by(folder: IcebergFolder, manifest_list: str) -> set[str]:
    lines = await folder.read(manifest_list, decode_list)
    delete_manifests = [line["manifest_path"] for line in lines if line["content"] == Content.DELETES]
    delete_files = await map_concurrently(lambda url: folder.read(url, _file_urls), delete_manifests)
    urls = [manifest_list, *(line["manifest_path"] for line in lines), *(url for part in delete_files for url in part)]
    return set(map(folder.path_of, urls))


def _file_urls(manifest: bytes) -> Iterable[str]:
    return {record["data_file"]["file_path"] for record in live_records(manifest)}
