"""Finding out whether the files that Iceberg's metadata names are still intact."""

from collections.abc import Sequence

from rtd.errors import CorruptionError
from rtd.iceberg.folder import IcebergFolder
from rtd.iceberg.manifests import Content, decode_list, live_records
from rtd.iceberg.table_metadata import Snapshot, TableMetadata
from rtd.tasks import map_concurrently


async def audit_files(folder: IcebergFolder, metadata: TableMetadata, snapshots: Sequence[Snapshot]) -> None:
    """Raise `CorruptionError` if one of these snapshots has a damaged file, or any snapshot has lost its list.

    Manifests are read in full. Delete files may be large, so only their sizes are compared. Data files are not checked.
    """
    lists = await map_concurrently(lambda snapshot: folder.read(snapshot.manifest_list, decode_list), snapshots)
    contents = {line["manifest_path"]: line["content"] for lines in lists for line in lines}
    expected_sizes: dict[str, int | None] = dict.fromkeys(snapshot.manifest_list for snapshot in metadata.snapshots)
    expected_sizes |= {line["manifest_path"]: line["manifest_length"] for lines in lists for line in lines}

    async def read_manifest(url: str) -> None:
        sizes = await folder.read(url, _sizes_in_manifest)
        if contents[url] == Content.DELETES:
            expected_sizes.update(sizes)

    await map_concurrently(read_manifest, contents)
    listed = await folder.list_files()
    for url, size in expected_sizes.items():
        path = folder.path_of(url)
        found = listed[path].size if path in listed else await folder.read(url, len)  # A listing may lag behind.
        if size not in (None, found):
            raise CorruptionError(f"{folder.url}/{path} has {found} bytes, and should have {size}")


def _sizes_in_manifest(manifest: bytes) -> dict[str, int]:
    files = (record["data_file"] for record in live_records(manifest))
    return {file["file_path"]: file["file_size_in_bytes"] for file in files}
