"""The second half of a purge: removing every file that the table does not need from one snapshot on.

That snapshot is the *fresh start*. Its data files hold no leftovers, and its metadata names nothing but them. Neither
do later snapshots name anything from before it. So once the earlier ones are gone, all the rest are orphans.
"""

import re
from collections.abc import Collection, Iterable

from rtd.backend import TidyingBackend
from rtd.errors import UnavailableError
from rtd.format.snapshot import DurableOffsets
from rtd.lake import expiry
from rtd.lake.files import ICEBERG_FOLDER, TableFiles
from rtd.lake.tags import list_tags
from rtd.lake.version import Edit, Version
from rtd.lake.version_set import VersionSet

# Options can change the names of files. So unlike the daily sweep, this takes all that lies in the writers' folders.
_ROW_BEARING = re.compile(
    r"(manifest|index|statistics|([^/]+=[^/]*/)*bucket-[0-9]+)/[^/]+|metadata/[^/]+[.]offsets|(.+/)?[.][^/]+[.]tmp"
)
_ROWLESS = re.compile(
    r"schema/schema-[0-9]+|snapshot/(snapshot-[0-9]+|EARLIEST|LATEST)|tag/tag-.+|consumer/consumer-[^/]+"
)
# These may hold the bounds of deleted rows, but whoever published them removes them.
_PUBLISHED = re.compile(
    rf"{ICEBERG_FOLDER}/(metadata/(v[0-9]+[.]metadata[.]json|version-hint[.]text)"
    r"|files/[0-9]+-(list-[0-9]+|manifest|deletes-.{36})-[^/]+[.](avro|puffin|parquet))"
)
# Hadoop's checksums and the marks of finished partitions hold no values, but keep a partition's folder in being.
_MARK = re.compile(r"(.+/)?(\.[^/]+\.crc|_SUCCESS)")


def fresh_start(base: Version) -> Edit:
    """The edit that changes no row, and has the metadata forget all files and partitions that are gone."""
    edit = Edit("COMPACT", rewrites_manifests=True)
    edit.indexes = {bucket: () for bucket, files in base.buckets.items() if not files.files}
    if base.offsets.buckets:  # These name partitions. To a daemon, one offset for the whole table says as much.
        edit.offsets = DurableOffsets({}, base.offsets.end)
    return edit


async def find_obstacles(versions: VersionSet, paths: Collection[str], start: float) -> list[str]:
    """What would keep values from before the snapshot `start`, in words. `paths` are all of the table's files."""
    table = versions.files
    consumers = await expiry.consumer_positions(table)
    branches = {path.split("/")[1].removeprefix("branch-") for path in paths if path.startswith("branch/")}
    indexes = {index.type for files in versions.version.buckets.values() for index in files.other_indexes}
    unknown = [path for path in paths if not _is_known(path)]
    return [
        *(f"the tag {tag.name!r}" for tag in await list_tags(table) if tag.snapshot.id < start),
        *(f"the branch {name!r}" for name in sorted(branches)),
        *(f"another engine's consumer, {path}" for path, position in consumers.items() if position < start),
        *(f"another engine's index of the type {kind}" for kind in sorted(indexes)),
        *(f"the file {table.storage.url}/{path}, which rtd does not know" for path in sorted(unknown)),
    ]


def _is_known(path: str) -> bool:
    is_tended = any(pattern.fullmatch(path) for pattern in (_ROWLESS, _MARK, _PUBLISHED))
    return is_tended or path.startswith("branch/") or _may_be_orphan(path)


def _may_be_orphan(path: str) -> bool:
    return not _MARK.fullmatch(path) and bool(_ROW_BEARING.fullmatch(path))


async def erase_before(
    versions: VersionSet, start: int, paths: Collection[str], before_delete: expiry.BeforeDelete
) -> bool:
    """Remove the snapshots below `start`, and those of these files that no other snapshot names, however young.

    No reader may be left below `start`, and none of the files may belong to work that is still to be committed.
    It returns False if some had to stay all the same, for a tag or a reader that has come meanwhile.
    """
    table = versions.files
    numbers = await table.storage.numbers("snapshot")
    survivor = max(start, (await versions.kept_snapshots()).start)
    await before_delete(survivor)
    await expiry.remove_snapshots(table, [number for number in numbers if number < survivor], survivor)
    await expiry.hold_snapshots_from(table, survivor)
    orphans = await expiry.find_orphans(versions, filter(_may_be_orphan, paths))
    await before_delete(survivor)  # A tag may have gone since.
    await expiry.remove_files(table, orphans.free)
    for path in await table.runtime.compute(lambda: _idle_marks(table, versions.version, paths), bulk=True):
        await table.storage.delete(path)
    return not orphans.held


def _idle_marks(table: TableFiles, version: Version, paths: Iterable[str]) -> list[str]:
    """The marks in the folders of partitions that have no data file."""
    in_use = {folder for bucket in version.buckets for folder in _folders_of(table.data_path(bucket, ""))}
    marks = (path for path in paths if _MARK.fullmatch(path))
    return [path for path in marks if any("=" in folder and folder not in in_use for folder in _folders_of(path))]


def _folders_of(path: str) -> list[str]:
    return [path[:end] for end, character in enumerate(path) if character == "/"]


async def tidy(table: TableFiles) -> list[str]:
    """Make the deletes durable and remove emptied folders. Returns the partitions' folders that had to stay."""
    storage = table.storage
    if not isinstance(storage.backend, TidyingBackend):
        return []
    try:
        left = await storage.backend.tidy(storage.url.removeprefix(f"{storage.backend.url}/"))
    except OSError as error:
        raise UnavailableError(f"cannot tidy {storage.url}: {error}") from error
    return [f"{storage.url}/{folder}" for folder in sorted(left) if "=" in folder.rpartition("/")[2]]
