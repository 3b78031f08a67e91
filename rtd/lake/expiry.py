"""Removing old snapshots (`expire`), and the files that nothing names (`old_files` and `remove_orphans`).

Both work out sets of paths: what the snapshots that go have named, less what any snapshot or tag that stays still
needs. Both stop, before deleting anything, at a file that they cannot read and that might have spared another.
"""

import json
import logging
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import msgspec

from rtd.errors import UnsupportedError
from rtd.format.json_files import decode_json
from rtd.format.manifests import ManifestEntry
from rtd.format.snapshot import Snapshot
from rtd.lake.commit import CLOCK_SKEW_MS_MAX
from rtd.lake.files import ICEBERG_FOLDER, TableFiles
from rtd.lake.metadata import has_our_properties, offsets_path, snapshot_path
from rtd.lake.storage import MissingFileError, Storage, StorageFullError
from rtd.lake.tags import list_tags
from rtd.lake.version_set import VersionSet
from rtd.runtime import Runtime
from rtd.tasks import map_concurrently

log = logging.getLogger(__name__)

CONSUMER_PATH = "consumer/consumer-rtd"
ORPHAN_AGE_S = 86400
SNAPSHOTS_PER_PASS = 100


class _Consumer(msgspec.Struct, rename="camel"):
    """A reader's place among the snapshots. No engine expires a snapshot that a consumer has yet to read."""

    next_snapshot: int


BeforeDelete = Callable[[int], Awaitable[None]]
"""This hook takes the snapshots below an id, and the deleted tags, out of other metadata that names their files."""


async def _do_nothing(_: int) -> None:
    pass


async def hold_snapshots_from(table: TableFiles, snapshot_id: int) -> None:
    """Keep other engines' expiry from the snapshots that carry our properties."""
    await table.storage.write(CONSUMER_PATH, json.dumps({"nextSnapshot": snapshot_id}).encode())


async def expire(versions: VersionSet, before_delete: BeforeDelete = _do_nothing) -> int:
    """Remove some of the snapshots that the table's options let go, and return how many."""
    table = versions.files
    kept = await versions.kept_snapshots()
    snapshots = await _expirable(versions, kept)
    if len(snapshots) < 2:
        return 0
    if await table.storage.list("branch"):
        raise UnsupportedError(
            f"{table.name} has branches, whose files rtd does not track; let another engine expire it"
        )
    cut = versions.expire_below(snapshots[-1].id)
    snapshots = [snapshot for snapshot in snapshots if snapshot.id <= cut]
    if len(snapshots) < 2:
        return 0
    *expired, survivor = snapshots

    doomed = await _gather(partial(_named_by, table), expired)
    doomed |= await _gather(partial(_removed_by, table), snapshots[1:])
    doomed -= await _named_by(table, survivor) | await _tagged(table)
    doomed.discard(await _offsets_in_use_from(versions, survivor) or "")
    if _is_read_below(versions, survivor.id):
        return 0

    await before_delete(survivor.id)
    await remove_snapshots(table, [snapshot.id for snapshot in expired], survivor.id, doomed)
    return len(expired)


async def remove_snapshots(
    table: TableFiles, numbers: Iterable[int], survivor: int, doomed: Collection[str] = ()
) -> None:
    """Remove snapshots in rising order, and then the files that only they named. `survivor` is the first that stays.

    Snapshots go first, so that none ever names a missing file. A crash after that leaves only orphans.
    """
    hint = partial(table.storage.write, "snapshot/EARLIEST", str(survivor).encode())
    is_full = False
    try:
        await hint()
    except StorageFullError:  # Readers do without the hint until the deletes have made room for it.
        is_full = True
        await table.storage.delete("snapshot/EARLIEST")
    for number in numbers:
        await table.storage.delete(snapshot_path(number))
    await remove_files(table, doomed)
    if is_full:
        await hint()


async def remove_files(table: TableFiles, paths: Collection[str]) -> None:
    await map_concurrently(table.storage.delete, sorted(paths))
    for path in paths:
        table.metadata.forget(path.removeprefix("manifest/"))


async def _offsets_in_use_from(versions: VersionSet, first: Snapshot) -> str | None:
    """The oldest file of offsets that this snapshot or a later one names.

    Another engine's snapshot names none, but rtd's next one may name the same file as its last one did.
    """
    snapshot: Snapshot | None = first
    while snapshot and not has_our_properties(snapshot) and versions.version.properties:
        snapshot = await versions.files.metadata.snapshot(snapshot.id + 1)
    return offsets_path(snapshot.properties if snapshot else versions.version.properties)


async def _gather(paths_of: Callable[[Snapshot], Awaitable[set[str]]], snapshots: Sequence[Snapshot]) -> set[str]:
    """The paths of all these snapshots together.

    A stray snapshot lacks files, and so does one that another engine began to expire. That only leaves fewer to delete.
    """

    async def gather(snapshot: Snapshot) -> set[str]:
        try:
            return await paths_of(snapshot)
        except MissingFileError as error:
            log.warning("expiring snapshot %d, of which %s", snapshot.id, error)
            return set()

    return set().union(*await map_concurrently(gather, snapshots))


async def _expirable(versions: VersionSet, kept: range) -> list[Snapshot]:
    """The snapshots that may go, oldest first, and then the first that stays."""
    table = versions.files
    options = versions.schema.options
    now_ms = table.runtime.steady_ms()
    horizon_ms = now_ms - 1000 * options.snapshot_retention_s
    latest = min(kept.stop - 1, versions.version.id)
    limit = latest - options.snapshots_min + 1
    if limit <= kept.start:
        return []
    limit = min([limit, await _last_of_ours(versions, limit), *(await consumer_positions(table)).values()])
    snapshots: list[Snapshot] = []
    misdated: list[Snapshot] = []
    for number in range(kept.start, limit + 1):
        snapshot = await table.metadata.snapshot(number) if len(snapshots) <= SNAPSHOTS_PER_PASS else None
        if snapshot is None:
            break
        # A snapshot's age counts from when its successor came: until then, readers could start on it.
        if snapshots and snapshot.time_ms > horizon_ms and number > latest - options.snapshots_max + 1:
            if snapshot.time_ms <= now_ms + CLOCK_SKEW_MS_MAX:
                break
            misdated.append(snapshot)  # It was written under a wrong clock, and is as old as the next one or older.
        else:
            snapshots += [*misdated, snapshot]
            misdated = []
    return snapshots


async def _last_of_ours(versions: VersionSet, default: int) -> int:
    """Other engines do not carry our properties forward, so the last snapshot that has them must stay."""
    snapshot = versions.version.snapshot if versions.version.properties else None
    while snapshot and not has_our_properties(snapshot):
        snapshot = await versions.files.metadata.snapshot(snapshot.id - 1)
    return snapshot.id if snapshot else default


async def consumer_positions(table: TableFiles) -> dict[str, int]:
    """The next snapshot of each consumer but ours, by the path of its file."""
    decode = partial(decode_json, shape=_Consumer, what="a consumer file")
    paths = [path for path in await _files(table, "consumer") if path != CONSUMER_PATH]
    consumers = await map_concurrently(lambda path: table.metadata.read(path, decode), paths)
    return {path: consumer.next_snapshot for path, consumer in zip(paths, consumers, strict=True)}


async def _files(table: TableFiles, folder: str) -> list[str]:
    entries = await table.storage.list(folder)
    return [f"{folder}/{entry.name}" for entry in entries if entry.name.startswith(f"{folder}-")]


async def _tagged(table: TableFiles) -> set[str]:
    """Every file that some tag needs."""
    paths: set[str] = set()
    for tag in await list_tags(table):
        paths |= await _needed_by(table, tag.snapshot, changelog=False)
    return paths


def _is_read_below(versions: VersionSet, snapshot_id: int) -> bool:
    """Whether a reader has come to an older snapshot through a tag. Ask after `_tagged`, as that tag may be gone."""
    return (versions.oldest_pin or snapshot_id) < snapshot_id


async def _named_by(table: TableFiles, snapshot: Snapshot, changelog: bool = True) -> set[str]:
    """Every file that a snapshot needs, but for its data files."""
    metadata = table.metadata
    changelog_list = snapshot.changelog_list if changelog else None
    changes = await metadata.manifest_list(changelog_list)
    manifests = [manifest.name for manifest in (*await metadata.manifests(snapshot), *changes)]
    lists = (snapshot.base_list, snapshot.delta_list, changelog_list, snapshot.index_manifest)
    paths = {f"manifest/{name}" for name in (*manifests, *lists) if name}
    paths |= {table.index_path(index.bucket, index.name) for index in await metadata.indexes(snapshot.index_manifest)}
    paths |= _data_paths(table, await metadata.entries(changes))
    others = (offsets_path(snapshot.properties), snapshot.statistics and f"statistics/{snapshot.statistics}")
    return paths | {path for path in others if path}


async def _needed_by(table: TableFiles, snapshot: Snapshot, changelog: bool = True) -> set[str]:
    """Every file that a snapshot needs, its live data files included."""
    buckets = (await table.metadata.files(snapshot)).buckets
    live = (ManifestEntry(True, bucket, 0, file) for bucket, files in buckets.items() for file in files.files)
    return await _named_by(table, snapshot, changelog) | _data_paths(table, live)


async def _removed_by(table: TableFiles, snapshot: Snapshot) -> set[str]:
    """The data files whose last reader is the snapshot before this one. A file that only changed level is not one."""
    entries = await _delta(table, snapshot)
    added = _data_paths(table, (entry for entry in entries if entry.adds))
    return _data_paths(table, (entry for entry in entries if not entry.adds)) - added


async def _delta(table: TableFiles, snapshot: Snapshot) -> list[ManifestEntry]:
    return await table.metadata.entries(await table.metadata.manifest_list(snapshot.delta_list))


def _data_paths(table: TableFiles, entries: Iterable[ManifestEntry]) -> set[str]:
    return {
        table.data_path(entry.bucket, name) for entry in entries for name in (entry.file.name, *entry.file.extra_files)
    }


def orphan_horizon_ms(runtime: Runtime) -> int:
    """No writer is still going to commit a file from before this time."""
    return runtime.steady_ms() - 1000 * ORPHAN_AGE_S


async def old_files(table: TableFiles) -> set[str]:
    """The files that may be orphans. Young ones are not, since another writer may be about to commit them."""
    horizon_ms = orphan_horizon_ms(table.runtime)
    files = await table.storage.walk(without=ICEBERG_FOLDER)  # A fault there must not hold up the table's upkeep.
    if any(path.startswith(("branch/", "changelog/")) for path in files):
        return set()
    return {path for path, entry in files.items() if entry.modified_ms < horizon_ms and _is_collectable(path)}


async def remove_temporary_files(storage: Storage, runtime: Runtime) -> None:
    """Remove the old files that killed writes have left, from a folder that `old_files` does not look into."""
    horizon_ms = orphan_horizon_ms(runtime)
    files = await storage.walk()
    old = [path for path, entry in files.items() if entry.modified_ms < horizon_ms and _is_temporary(path)]
    await map_concurrently(storage.delete, old)


class Orphans(NamedTuple):
    """Files that no kept snapshot names."""

    free: set[str]
    held: set[str]
    """A tag needs these, or a reader that came through one may."""


async def remove_orphans(
    versions: VersionSet, suspects: Iterable[str], before_delete: BeforeDelete = _do_nothing
) -> int:
    """Remove those of the `old_files` that nothing names: failed commits and compactions leave them behind."""
    orphans = (await find_orphans(versions, suspects)).free
    if orphans:
        await before_delete((await versions.kept_snapshots()).start)
        await remove_files(versions.files, orphans)
        log.info("removed %d orphan files of %s", len(orphans), versions.name)
    return len(orphans)


async def find_orphans(versions: VersionSet, suspects: Iterable[str]) -> Orphans:
    """None of the suspects may belong to work that is still to be committed."""
    table = versions.files
    orphans = set(suspects)
    kept = await versions.kept_snapshots()

    async def spare(number: int) -> None:
        if not orphans:  # As a rule the oldest snapshots account for every old file, and commits wait for this.
            return
        snapshot = await table.metadata.read(snapshot_path(number), Snapshot.decode)
        if number in kept[:2]:  # The first may be a stray, from which the second does not follow.
            needed = await _needed_by(table, snapshot)
        else:
            needed = await _named_by(table, snapshot) | _data_paths(table, await _delta(table, snapshot))
        orphans.difference_update(needed)

    await map_concurrently(spare, kept)
    tagged = await _tagged(table) if orphans else set()
    orphans.discard(offsets_path(versions.version.properties) or "")
    held = orphans if _is_read_below(versions, kept.start) else orphans & tagged
    return Orphans(orphans - held, held)


def _is_temporary(path: str) -> bool:
    return path.rpartition("/")[2].startswith(".") and path.endswith(".tmp")


def _is_collectable(path: str) -> bool:
    """Whether the path is of a kind that writers leave behind. A file that rtd does not recognize is never removed."""
    *folders, name = path.split("/")
    if _is_temporary(path):
        return True
    if folders == ["metadata"]:
        return name.endswith(".offsets")
    in_our_folder = folders in (["manifest"], ["index"]) or (bool(folders) and folders[-1].startswith("bucket-"))
    return in_our_folder and name.startswith(("manifest-", "index-", "data-", "changelog-"))
