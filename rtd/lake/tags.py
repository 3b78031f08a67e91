"""Paimon's tags. The file `tag/tag-<name>` is a copy of a snapshot, whose files no engine's expiry removes.

Deleting a tag removes only that file. What nothing else needs is then left to the sweep for orphans.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Annotated, Any, NamedTuple

import msgspec

from rtd.backend import Entry
from rtd.datetimes import AmbiguousDateError, parse_datetime
from rtd.errors import ConflictError, CorruptionError, InvalidInputError, NotFoundError
from rtd.format.ages import local_time_ms
from rtd.format.json_files import decode_json
from rtd.format.snapshot import Snapshot
from rtd.lake.files import TableFiles
from rtd.lake.metadata import snapshot_path
from rtd.lake.storage import MissingFileError
from rtd.tasks import loop_time, map_concurrently

_PREFIX = "tag-"
_CREATED = "tagCreateTime"
_RETAINED = "tagTimeRetained"
_NAME_BYTES_MAX = 200
_TIME_RESOLUTION_S = 2.0
"""Two writes of a file that are further apart than this get different times in any storage's listing."""
_NEW_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_ISO_TIME = re.compile(r"[0-9]{4}-?[0-9]{2}-?[0-9]{2}([Tt ][0-9][0-9:.,+ Zz-]*)?")


@dataclass(frozen=True)
class Tag:
    name: str
    snapshot: Snapshot
    members: Mapping[str, Any]
    """The snapshot's JSON, including the members that `Snapshot` does not model."""
    created_ms: int | None = None
    """Paimon records this only for a tag that has a time to be retained."""
    retain_s: float | None = None

    @property
    def expires_ms(self) -> int | None:
        if self.created_ms is None or self.retain_s is None:
            return None
        return self.created_ms + round(1000 * self.retain_s)


class _Lifetime(msgspec.Struct):
    created: Annotated[list[int], msgspec.Meta(min_length=5, max_length=7)] | None = msgspec.field(
        name=_CREATED, default=None
    )
    """Year, month, day, hour, minute, second and nanosecond, in the writer's time zone. Java omits final zeros."""
    retain_s: Annotated[float, msgspec.Meta(ge=0, le=2.0**63)] | None = msgspec.field(name=_RETAINED, default=None)


def tag_path(name: str) -> str:
    if not is_storable(name):
        raise InvalidInputError(
            f"{name!r} cannot name a tag: a name has 1 to {_NAME_BYTES_MAX} bytes, and no slash or control character"
        )
    return f"tag/{_PREFIX}{name}"


def is_storable(name: str) -> bool:
    """Whether any engine could have a tag of this name. rtd is stricter about the names that it gives."""
    return name.isprintable() and 0 < len(name.encode()) <= _NAME_BYTES_MAX and not re.search(r"[/\\]", name)


def check_new_name(name: str) -> None:
    """Refuse a name that `as_of` could take for something else, or that some engine or storage cannot spell."""
    if name.isdigit():
        raise InvalidInputError(f"{name!r} cannot name a tag, because as_of reads digits as a snapshot id")
    if could_be_time(name):
        raise InvalidInputError(f"{name!r} cannot name a tag, because as_of could read it as a time")
    if not _NEW_NAME.fullmatch(name) or len(name) > _NAME_BYTES_MAX:
        raise InvalidInputError(
            f"{name!r} cannot name a tag: use up to {_NAME_BYTES_MAX} ASCII letters, digits, '_', '-' and '.', "
            "and begin with neither of the last two"
        )


def could_be_time(text: str) -> bool:
    try:
        parse_datetime(text)
    except ValueError as error:
        return isinstance(error, AmbiguousDateError) or bool(_ISO_TIME.fullmatch(text))
    return True


async def read_tag(files: TableFiles, name: str) -> Tag | None:
    return await _read(files, f"tag/{_PREFIX}{name}", name) if is_storable(name) else None


async def list_tags(files: TableFiles) -> list[Tag]:
    """Every tag, by snapshot and then by name.

    If a listed tag is gone, the folder is listed again, since that tag may have just been copied to another name.
    """
    found: dict[str, Tag | None] = {}
    while True:
        names = [name for name in await _list_entries(files) if name not in found]
        tags = await map_concurrently(lambda name: _read(files, f"tag/{_PREFIX}{name}", name), names)
        found.update(zip(names, tags, strict=True))
        if all(tags):
            return sorted(filter(None, found.values()), key=lambda tag: (tag.snapshot.id, tag.name))


async def _list_entries(files: TableFiles) -> dict[str, Entry]:
    entries = (entry for entry in await files.storage.list("tag") if not entry.is_folder)
    return {entry.name.removeprefix(_PREFIX): entry for entry in entries if entry.name.startswith(_PREFIX)}


class _CachedTag(NamedTuple):
    entry: Entry
    snapshot_id: int
    first_seen_at: float
    is_stable: bool
    """Whether the file was read so long after its last write that another write would change its listed time."""


class TagCache:
    """Finds the snapshots of a table's tags, and reads only the tags whose size or time has changed in the listing.

    Make one call at a time. A listing may lag behind, so code that deletes files uses `list_tags` instead.
    """

    def __init__(self, files: TableFiles) -> None:
        self._files = files
        self._tags: dict[str, _CachedTag] = {}

    async def snapshot_ids(self) -> dict[str, int]:
        """Return the id of each tag's snapshot, by the tag's name."""
        entries = await _list_entries(self._files)
        self._tags = {name: tag for name, tag in self._tags.items() if entries.get(name) == tag.entry}

        async def read(name: str) -> None:
            now = loop_time()
            cached = self._tags.pop(name, None)
            first_seen_at = cached.first_seen_at if cached else now
            if tag := await _read(self._files, f"tag/{_PREFIX}{name}", name):
                is_stable = bool(entries[name].modified_ms) and now - first_seen_at > _TIME_RESOLUTION_S
                self._tags[name] = _CachedTag(entries[name], tag.snapshot.id, first_seen_at, is_stable)

        stable = {name for name, tag in self._tags.items() if tag.is_stable}
        await map_concurrently(read, (name for name in entries if name not in stable))
        return {name: self._tags[name].snapshot_id for name in entries if name in self._tags}


async def create_tag(files: TableFiles, name: str, snapshot: Snapshot, retain_s: float | None = None) -> Tag | None:
    """Tag a snapshot that is kept or has a tag already. Returns `None`, and changes nothing, if the name is taken.

    Call it inside `version_as_of`, whose pin keeps this process's expiry away until the tag does.
    """
    path = tag_path(name)
    members = dict(await _members_of(files, snapshot))
    if retain_s is not None:
        # Java reads this in the zone of its machine, so it is written in that of ours.
        now_ms = files.runtime.steady_ms()
        members[_CREATED] = [*datetime.fromtimestamp(now_ms // 1000).timetuple()[:6], now_ms % 1000 * 1_000_000]
        members[_RETAINED] = float(retain_s)
    data = json.dumps(members, indent=2).encode()
    return _decode(name, data) if await files.storage.create(path, data) else None


async def delete_tag(files: TableFiles, name: str) -> bool:
    """Returns whether there was such a tag. A damaged one is deleted too."""
    path = tag_path(name)
    if not await files.storage.exists(path):
        return False
    await files.storage.delete(path)
    return True


async def _members_of(files: TableFiles, snapshot: Snapshot) -> Mapping[str, Any]:
    if await files.is_gone():
        raise NotFoundError(f"table {files.name} has been dropped")
    kept = await _read(files, snapshot_path(snapshot.id), "")
    for source in [kept] if kept else await list_tags(files):
        if source.snapshot == snapshot:
            return source.members
    raise ConflictError(f"snapshot {snapshot.id} of {files.name} was removed while it was being tagged")


async def _read(files: TableFiles, path: str, name: str) -> Tag | None:
    try:
        return await files.metadata.read(path, partial(_decode, name))
    except MissingFileError:
        return None


def _decode(name: str, data: bytes) -> Tag:
    snapshot = Snapshot.decode(data)
    lifetime = decode_json(data, _Lifetime, "a Paimon tag")
    members = {key: value for key, value in json.loads(data).items() if key not in (_CREATED, _RETAINED)}
    created_ms = None if lifetime.created is None else _epoch_ms(lifetime.created)
    return Tag(name, snapshot, members, created_ms, lifetime.retain_s)


def _epoch_ms(parts: list[int]) -> int:
    year, month, day, hour, minute, second, nanosecond = [*parts, 0, 0][:7]
    try:
        return local_time_ms(datetime(year, month, day, hour, minute, second)) + nanosecond // 1_000_000
    except (ValueError, OverflowError) as error:
        raise CorruptionError(f"not a Paimon tag: its {_CREATED} is {parts}") from error
