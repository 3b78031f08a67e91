"""Finding the manifests, lists and delete files that no snapshot needs any longer.

They stay as long as Paimon's snapshots do, even once the metadata's shorter history has let theirs go, so that a long
query is as safe in Iceberg as in Paimon. Each file's name has the snapshot that added it. A later snapshot can have
got an older file only from its parent, so few lists must be read. What failed attempts have left goes the same way.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from rtd.errors import CorruptionError
from rtd.iceberg.folder import FileName, IcebergFolder
from rtd.iceberg.manifests import Content, decode_list, live_records
from rtd.iceberg.table_metadata import TableMetadata
from rtd.lake.file_cache import FileCache, Kind
from rtd.tasks import map_concurrently

log = logging.getLogger(__name__)

_Named = Mapping[str, bool]
"""The paths that a list or a manifest names in Iceberg's folder, each with whether it names more of them in turn."""

_PATH_BYTES = 200
# Every sweep comes to the same files of the tags, and to most of the same manifests.
_NAMED: Kind[_Named] = Kind("the names in an Iceberg file", lambda named: _PATH_BYTES * len(named))


async def find_unused(
    folder: IcebergFolder, cache: FileCache, paths: Iterable[str], metadata: TableMetadata, survivor: int
) -> list[str]:
    """Those of these files that only snapshots below `survivor` needed, and that `metadata` does not."""
    compute = partial(folder.runtime.compute, bulk=True)
    unused, heirs = await compute(partial(_older_files_and_heirs, paths, survivor))
    if not unused:
        return []

    async def spare(path: str, decode: Callable[[bytes], _Named] = _named_by_list) -> None:
        named = await cache.get_or_load(_NAMED, path, partial(folder.read, path, decode), size=0, waits=False)
        unused.discard(path)
        unused.difference_update(named)
        await map_concurrently(partial(spare, decode=_named_by_manifest), filter(named.get, named))

    roots = [folder.path_of(url) for url in _root_lists(metadata, survivor)]
    await map_concurrently(spare, roots)
    for path in sorted(heirs.difference(roots)):
        try:
            await spare(path)
        except CorruptionError as error:  # An attempt that failed has written only some of its files.
            log.info("passing over %s, which the metadata does not name: %s", path, error)
    for path in unused:
        cache.discard(_NAMED, path)
    return sorted(unused)


def _older_files_and_heirs(paths: Iterable[str], survivor: int) -> tuple[set[str], set[str]]:
    """The files from before this snapshot, and the later lists whose parents are from before it."""
    names = {path: name for path in paths if (name := FileName.parse(path))}
    older = {path for path, name in names.items() if name.snapshot_id < survivor}
    heirs = {path for path, name in names.items() if 0 < (name.parent_id or 0) < survivor <= name.snapshot_id}
    return older, heirs


def _root_lists(metadata: TableMetadata, survivor: int) -> Iterator[str]:
    """The lists that between them name every file from before `survivor` that the metadata needs.

    A tagged snapshot may have got manifests of its own, so only a parent in the history stands in for its child.
    """
    history = {line.snapshot_id for line in metadata.snapshot_log}
    for snapshot in metadata.snapshots:
        parent_id = snapshot.parent_snapshot_id
        if snapshot.snapshot_id < survivor or (parent_id and parent_id not in history):
            yield snapshot.manifest_list


def _named_by_list(data: bytes) -> _Named:
    lines = decode_list(data)
    return {IcebergFolder.path_of(line["manifest_path"]): line["content"] == Content.DELETES for line in lines}


def _named_by_manifest(data: bytes) -> _Named:
    return {IcebergFolder.path_of(record["data_file"]["file_path"]): False for record in live_records(data)}
