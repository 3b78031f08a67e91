"""Finding and pinning the version that an `as_of` names.

| `as_of`                     | It names                                                                 |
|-----------------------------|--------------------------------------------------------------------------|
| An integer, or only digits  | The snapshot of that id, while it is kept or has a tag                   |
| `tag:` and a name           | That tag, whatever its name looks like                                   |
| The name of an existing tag | That tag. It wins over a time, since automatic tags are named like times |
| A time                      | The latest snapshot at or before it. A time without a zone is in UTC     |
"""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta

from rtd.datetimes import parse_datetime
from rtd.errors import InvalidInputError, NotFoundError
from rtd.format.schema import TableSchema
from rtd.format.snapshot import Snapshot
from rtd.format.tagging import is_automatic_name
from rtd.lake.tags import Tag, could_be_time, is_storable, list_tags, read_tag
from rtd.lake.version import SCHEMA_PROPERTY, Version
from rtd.lake.version_set import VersionSet

TAG_PREFIX = "tag:"
_ID_DIGITS_MAX = 19
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_LOST_PLUS = re.compile(r"(:[0-9.,]+) (?=[0-9]{2}(:?[0-9]{2})?$)")
"""In a URL, the unescaped plus sign before a zone arrives as a space."""


@asynccontextmanager
async def version_as_of(versions: VersionSet, as_of: int | str) -> AsyncIterator[Version]:
    """The version that `as_of` names. This process removes none of its files during the block, even if its tag goes.

    It always has a snapshot, and the table's `files.schemas` then has that snapshot's schema.
    """
    found = await _find(versions, as_of)
    snapshot_id = found.snapshot.id if isinstance(found, Tag) else found
    with versions.pinned(snapshot_id):
        version = await (_tagged_version(versions, found) if isinstance(found, Tag) else _version(versions, found))
        await versions.files.load_schemas([_schema_id(version)])
        yield version


def schema_at(versions: VersionSet, version: Version) -> TableSchema:
    """The schema of a version that `version_as_of` gave. Its `bucket` may differ from that of the version's files."""
    return versions.files.schemas[_schema_id(version)]


def _schema_id(version: Version) -> int:
    """A snapshot that brings the next schema still names the one before it."""
    assert version.snapshot
    return version.snapshot.schema_id + (SCHEMA_PROPERTY in version.snapshot.properties)


def others_skip_level_0(schema: TableSchema) -> bool:
    options = schema.options
    return bool(schema.key_names) and options.hides_level_0 and not (options.deletion_vectors and options.merge_on_read)


def hides_rows(versions: VersionSet, version: Version) -> bool:
    """Whether other engines would skip some of this version's files."""
    return bool(version.with_level_0) and others_skip_level_0(schema_at(versions, version))


async def lifted(versions: VersionSet, version: Version) -> Version:
    """The version that shows other engines the rows of this pinned one: itself, or else its lift if that is kept."""
    later = version
    while hides_rows(versions, later):
        is_kept = later.id + 1 >= versions.expired_below
        successor = await versions.files.metadata.snapshot(later.id + 1) if is_kept else None
        if successor is None or successor.kind != "COMPACT":
            return version
        later = await versions.version_at(successor.id)
        await versions.files.load_schemas([_schema_id(later)])
    return later


def format_time(time_ms: int) -> str:
    """A time as `as_of` takes it."""
    try:
        return (_EPOCH + time_ms * _MILLISECOND).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    except OverflowError:
        return f"{time_ms} ms after 1970"


async def _find(versions: VersionSet, as_of: object) -> int | Tag:
    """The snapshot's id, or the tag. Nothing is pinned yet, so either may be gone by the time that it is read."""
    text = str(as_of) if type(as_of) is int and 0 <= as_of < 10**_ID_DIGITS_MAX else as_of
    if not isinstance(text, str) or not is_storable(text.removeprefix(TAG_PREFIX)):
        raise InvalidInputError("as_of must be a snapshot id, a tag or a time such as 2024-01-31T23:59:30Z")
    if text.isascii() and text.isdigit():
        return int(text)
    name = text.removeprefix(TAG_PREFIX)
    if tag := await read_tag(versions.files, name):
        return tag
    if is_automatic_name(versions.schema, text):  # The tag holds its period's end, and the time would mean its start.
        raise NotFoundError(f"table {versions.name} has no tag {name!r}; for a time, write it like 2024-01-31T00:00Z")
    if text.startswith(TAG_PREFIX) or not (could_be_time(text) or ":" in text):
        raise NotFoundError(f"table {versions.name} has no tag {name!r}")
    return await _at_time(versions, _parse_time_ms(text))


def _parse_time_ms(text: str) -> int:
    spelled = _LOST_PLUS.sub(r"\1+", text)
    with suppress(ValueError):  # ISO 8601 has more forms than a column's values may, such as 20240131T235930Z.
        spelled = datetime.fromisoformat(spelled).isoformat()
    try:
        time, fraction = parse_datetime(spelled)
    except ValueError as error:
        raise InvalidInputError(f"as_of {text!r} is neither one of the table's tags nor a time: {error}") from None
    return (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // _MILLISECOND + int(fraction[:3].ljust(3, "0"))


async def _at_time(versions: VersionSet, time_ms: int) -> int | Tag:
    """Search the kept snapshots, whose times never fall. One that expires meanwhile counts as early enough."""
    kept = await versions.kept_snapshots()
    low = kept.start
    high = kept.stop
    before: Snapshot | None = None
    after: Snapshot | None = None
    while low < high:
        middle = (low + high) // 2
        snapshot = await versions.files.metadata.snapshot(middle)
        if snapshot and snapshot.time_ms > time_ms:
            after = snapshot
            high = middle
        else:
            before = snapshot
            low = middle + 1
    if before:
        return before.id
    if after is None:
        raise NotFoundError(f"table {versions.name} has no snapshot yet")
    return await _tag_at_time(versions, time_ms, after)


async def _tag_at_time(versions: VersionSet, time_ms: int, oldest: Snapshot) -> Tag:
    """A tag stands in for an expired snapshot only if the very next snapshot is known to have come after the time."""
    tags = await list_tags(versions.files)
    later = {snapshot.id for snapshot in (oldest, *(tag.snapshot for tag in tags)) if snapshot.time_ms > time_ms}
    earlier = [tag for tag in tags if tag.snapshot.time_ms <= time_ms]
    if earlier and earlier[-1].snapshot.id + 1 in later:
        return earlier[-1]
    problem = (
        f"table {versions.name} has no snapshot as of {format_time(time_ms)}: "
        f"the oldest that it keeps is {oldest.id}, of {format_time(oldest.time_ms)}"
    )
    if earlier:
        problem += f"; the last tag before that time is {earlier[-1].name!r}"
    raise NotFoundError(problem)


async def _version(versions: VersionSet, snapshot_id: int) -> Version:
    """The version of a pinned id, from its snapshot or else from a tag."""
    try:
        return await versions.version_at(snapshot_id)
    except NotFoundError as error:
        tags = await list_tags(versions.files)
        if tag := next((tag for tag in tags if tag.snapshot.id == snapshot_id), None):
            return await _tagged_version(versions, tag)
        if any(tag.name == str(snapshot_id) for tag in tags):
            raise NotFoundError(f"{error}. For the tag of that name, write {TAG_PREFIX}{snapshot_id}") from None
        raise


async def _tagged_version(versions: VersionSet, tag: Tag) -> Version:
    """The version of a pinned tag. It is read again, since its files are safe only if it has outlasted the pinning."""
    files = versions.files
    if tag.snapshot == versions.version.snapshot:
        return versions.version
    again = await read_tag(files, tag.name)
    if again is None or again.snapshot != tag.snapshot:
        raise NotFoundError(f"tag {tag.name!r} of {versions.name} has just been deleted")
    await files.load_schemas(range(tag.snapshot.schema_id + 1))
    return await files.metadata.version(tag.snapshot, versions.version, is_past=True)
