"""Finding the manifests, lists and delete files that no snapshot needs any longer.

These files stay for as long as Paimon keeps their snapshot, even if Iceberg's shorter history has dropped it, so that a
long query is as safe in Iceberg as in Paimon. The files of failed attempts are found in the same way.

1. A file's name has the snapshot that added it. Files from before the oldest kept snapshot are the candidates.
2. A later snapshot can have inherited such a file only from its parent. So the only lists to read are those of older
   tagged snapshots, and those whose parent is no longer kept.
3. Whatever those lists lead to is kept, and the other candidates are unused.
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

_References = Mapping[str, bool]
"""The paths that a list or a manifest names in Iceberg's folder, each with whether it names further paths there."""

_PATH_BYTES = 200
# These are cached, since every sweep visits the same files of the tags, and most of the same manifests.
_REFERENCES: Kind[_References] = Kind("the names in an Iceberg file", lambda references: _PATH_BYTES * len(references))


async def find_unused(
    folder: IcebergFolder, cache: FileCache, paths: Iterable[str], metadata: TableMetadata, survivor: int
) -> list[str]:
    """Return those of `paths` that only snapshots below `survivor` needed, and that `metadata` does not."""
    compute = partial(folder.runtime.compute, bulk=True)
    unused, children = await compute(partial(_older_files_and_children, paths, survivor))
    if not unused:
        return []

    async def keep(path: str, decode: Callable[[bytes], _References] = _references_of_list) -> None:
        references = await cache.get_or_load(_REFERENCES, path, partial(folder.read, path, decode), size=0, waits=False)
        unused.discard(path)
        unused.difference_update(references)
        await map_concurrently(partial(keep, decode=_references_of_manifest), filter(references.get, references))

    roots = [folder.path_of(url) for url in _root_lists(metadata, survivor)]
    await map_concurrently(keep, roots)
    for path in sorted(children.difference(roots)):
        try:
            await keep(path)
        except CorruptionError as error:  # An attempt that failed has written only some of its files.
            log.info("passing over %s, which the metadata does not name: %s", path, error)
    for path in unused:
        cache.discard(_REFERENCES, path)
    return sorted(unused)


def _older_files_and_children(paths: Iterable[str], survivor: int) -> tuple[set[str], set[str]]:
    """Return the files from before `survivor`, and the later manifest lists whose parents are from before it."""
    names = {path: name for path in paths if (name := FileName.parse(path))}
    older = {path for path, name in names.items() if name.snapshot_id < survivor}
    children = {path for path, name in names.items() if 0 < (name.parent_id or 0) < survivor <= name.snapshot_id}
    return older, children


def _root_lists(metadata: TableMetadata, survivor: int) -> Iterator[str]:
    """Yield the manifest lists that together lead to every file from before `survivor` that the metadata needs.

    A tagged snapshot may have got manifests of its own, so only a parent in the history stands in for its child.
    """
    history = {line.snapshot_id for line in metadata.snapshot_log}
    for snapshot in metadata.snapshots:
        parent_id = snapshot.parent_snapshot_id
        if snapshot.snapshot_id < survivor or (parent_id and parent_id not in history):
            yield snapshot.manifest_list


def _references_of_list(data: bytes) -> _References:
    lines = decode_list(data)
    return {IcebergFolder.path_of(line["manifest_path"]): line["content"] == Content.DELETES for line in lines}


def _references_of_manifest(data: bytes) -> _References:
    return {IcebergFolder.path_of(record["data_file"]["file_path"]): False for record in live_records(data)}
