"""The versions of one table that this process knows, and the only ways in which they change."""

import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import anyio

from rtd.backoff import RetryPolicy
from rtd.errors import ConflictError, CorruptionError, NotFoundError, UnavailableError, UnsupportedError
from rtd.format.buckets import BucketId
from rtd.format.schema import TableSchema
from rtd.format.snapshot import Snapshot
from rtd.format.support import read_obstacle, write_obstacle
from rtd.lake.commit import write_metadata
from rtd.lake.file_reader import DamagedFileError
from rtd.lake.files import TableFiles
from rtd.lake.metadata import DROP_MARKER, decode_schema, schema_path, snapshot_path
from rtd.lake.storage import RETRY_BRIEFLY, MissingFileError
from rtd.lake.version import (
    COMMIT_USER_PREFIX,
    OWN_SCHEMA_PROPERTY,
    OWNER_NAME_PROPERTY,
    SCHEMA_PROPERTY,
    TENURE_PROPERTY,
    Edit,
    Version,
)
from rtd.tasks import map_concurrently

log = logging.getLogger(__name__)


class StaleError(ConflictError):
    """Someone else has changed the table since it was last loaded."""


@dataclass(frozen=True)
class CommitPolicy:
    """On whose behalf commits are made, and how hard they try."""

    tenure: str | None = None
    """The fence. While a table has an owner, only commits that name the owner's tenure pass."""
    rebases: bool = True
    """Whether a writer that finds someone else's commit catches up and tries again, or leaves that to its caller."""
    retry: RetryPolicy = RETRY_BRIEFLY
    final_retry: RetryPolicy | None = None
    """This replaces `retry` once the snapshot is sent, after which giving up would leave the outcome unknown."""


DEFAULT_POLICY = CommitPolicy()


class VersionSet:
    """A table's latest schema and version, as this process last saw them, and the snapshots that readers have pinned.

    Only `refresh`, `commit`, `commit_schema` and `unload` replace the schema or the version, one call at a time. Both
    are frozen values, so a reader keeps the pair that it began with, and pins the snapshot to keep expiry from it.
    Callers only read `expired_below`, `snapshots_sent` and `listing_fault`. All calls are made on the event loop.

    `failed_lifts` and `failed_compactions` note the damage that last stopped each bucket's work. Compactions add to
    them, and any task that has read the files again may take notes out: damage that is still there is noted anew.
    """

    def __init__(self, files: TableFiles) -> None:
        self.files = files
        self.name = files.name
        self._schema = files.schema
        self._is_schema_unwritten = False
        """Whether the schema came with the latest snapshot, and may have no file of its own yet."""
        self._version = Version()
        self.commit_user = COMMIT_USER_PREFIX + files.runtime.uuid()
        self._changing = anyio.Lock(fast_acquire=True)
        self._pins: Counter[int] = Counter()
        self.expired_below = 0
        """No reader may begin on a snapshot below this one."""
        self.snapshots_sent = 0
        """A commit that fails without raising this count has surely had no effect."""
        self.listing_fault: str | None = None
        """This says so if storage's last listing was out of date, which other engines may not cope with."""
        self.stagings: set[object] = set()
        """The stagings that may have files which no snapshot names. Each adds itself, and takes itself out again."""
        self.on_commit: Callable[[], None] = lambda: None
        """This is called as soon as a commit or an alter of ours has changed the version or the schema."""
        self.failed_lifts: dict[BucketId, DamagedFileError] = {}
        self.failed_compactions: dict[BucketId, DamagedFileError] = {}

    @property
    def schema(self) -> TableSchema:
        return self._schema

    @property
    def version(self) -> Version:
        return self._version

    @property
    def is_changing(self) -> bool:
        """Whether a commit or a refresh is under way, so that storage may be ahead of `version`."""
        return self._changing.locked()

    async def settled(self) -> None:
        """Wait for the commit or refresh that is under way."""
        async with self._changing:
            pass

    async def refresh(self) -> None:
        """Catch up with storage."""
        files = self.files
        async with self._changing:
            if await files.is_gone():
                raise self._dropped()
            kept = await files.metadata.snapshot_ids()
            snapshot = await files.metadata.snapshot(kept[-1]) if kept else None
            if kept and snapshot is None:
                raise self._expired(kept[-1])
            snapshot = await self._beyond_listing(snapshot)
            while True:
                # Schemas are listed second, so that they include every one that the snapshot's files use.
                listed = await files.storage.numbers("schema")
                await files.load_schemas(listed)
                if not (successor := await self._successor_if_altered(snapshot)):
                    break
                snapshot = successor
            is_unwritten = await self._load_next_schema(snapshot, listed)
            schema = files.schema
            with files.storage.naming(schema_path(schema.id)):  # The options are parsed at their first use.
                obstacle = read_obstacle(schema)
            if obstacle:
                raise UnsupportedError(f"rtd cannot read table {self.name}: {obstacle}")
            if snapshot != self._version.snapshot:
                async with self._unless_expired(snapshot.id if snapshot else 0):
                    self._version = await files.metadata.version(snapshot, self._version) if snapshot else Version()
            elif schema is not self._schema:
                await files.metadata.check_options(self._version)
            self._schema = schema
            self._is_schema_unwritten = is_unwritten

    async def _successor_if_altered(self, snapshot: Snapshot | None) -> Snapshot | None:
        """A swap may have landed since this snapshot was read, and brought a schema that fits only its own files."""
        files = self.files
        if (snapshot.schema_id if snapshot else 0) >= files.schema.id:
            return None
        return await files.metadata.snapshot(snapshot.id + 1 if snapshot else 1)

    async def _load_next_schema(self, snapshot: Snapshot | None, listed: Sequence[int]) -> bool:
        """Take in a schema that came with this snapshot and has no file yet. Returns whether there is one."""
        files = self.files
        if self._is_schema_unwritten and self._schema.id in listed:
            stored = await files.metadata.schema(self._schema.id)
            if stored != self._schema:  # Another engine has altered the table, and has taken the number.
                files.schemas[stored.id] = stored
        if snapshot and OWN_SCHEMA_PROPERTY in snapshot.properties:
            return self._load_own_schema(snapshot, listed)
        if snapshot is None or SCHEMA_PROPERTY not in snapshot.properties or snapshot.schema_id + 1 in listed:
            return self._is_schema_unwritten and self._schema.id not in listed
        with files.storage.naming(snapshot_path(snapshot.id)):
            schema = decode_schema(snapshot.schema_id + 1, snapshot.properties[SCHEMA_PROPERTY].encode())
        files.schemas.setdefault(schema.id, schema)
        return True

    def _load_own_schema(self, snapshot: Snapshot, listed: Sequence[int]) -> bool:
        """Take in the schema that this snapshot's files were written under. Returns whether it lacks its file."""
        files = self.files
        with files.storage.naming(snapshot_path(snapshot.id)):
            schema = TableSchema.decode(snapshot.properties[OWN_SCHEMA_PROPERTY].encode())
        if files.schemas.get(schema.id) != schema:
            if schema.id in listed:
                raise CorruptionError(
                    f"{files.storage.url}/{schema_path(schema.id)} is not the schema that snapshot {snapshot.id} was "
                    "written under, since another engine's alter has taken its number; remove that file, and rtd "
                    "writes the right one"
                )
            files.schemas[schema.id] = schema
        return schema.id not in listed

    async def _beyond_listing(self, listed: Snapshot | None) -> Snapshot | None:
        """The latest snapshot. Going by a listing that lags behind would take the table back in time."""
        latest = listed
        while successor := await self.files.metadata.snapshot(latest.id + 1 if latest else 1):
            latest = successor
        self.listing_fault = None
        # Someone may have committed just now, but then a second listing has it.
        if latest and latest is not listed:
            await self._listed_up_to(latest.id)
        return latest

    async def kept_snapshots(self) -> range:
        """The numbers of the kept snapshots, including any that this process knows and a lagging listing lacks."""
        return await self._listed_up_to(self._version.id)

    async def _listed_up_to(self, known: int) -> range:
        listed = await self.files.metadata.snapshot_ids()
        self.listing_fault = None
        if not known or known < listed.stop:
            return listed
        self.listing_fault = f"storage's listing lags behind: it lacks snapshot {known} of {self.name}"
        return range(listed.start if listed else 1, known + 1)

    def unload(self) -> None:
        """Free the list of files of a table that nobody uses. The next `refresh` reads it again."""
        self._version = Version()

    async def commit(self, base: Version, edit: Edit, policy: CommitPolicy = DEFAULT_POLICY) -> Version:
        """Publish an edit that was worked out from `base`. Raises `StaleError` if the table has moved on.

        1. Check that `base` is still the latest version here, and that the table is the caller's to change.
        2. Write the manifests and their lists, which nothing names yet.
        3. Ask storage whether anyone has committed, altered or dropped the table since `base`.
        4. Create the snapshot if its number is free. This is the commit point.
        5. Write the hints by which other engines find it quickly.
        6. Install the new version. No other task sees it before the caller does, who may have to end their work.

        After any error the snapshot may exist, so nothing is deleted. Files that no snapshot names are orphans.

        Paimon's schema file takes effect apart from any snapshot. So an edit's schema travels in the snapshot, where
        rtd's readers find it, and gets its file straight afterwards. If that fails, the next commit writes the file.
        """
        files = self.files.retrying(policy.retry)
        async with self._changing:
            if self._version is not base:
                raise StaleError(f"table {self.name} has changed since snapshot {base.id}")
            if TENURE_PROPERTY not in edit.properties:  # An edit that changes the owner passes the fence.
                self._check_fence(policy)
            await self._write_unwritten_schema(files)
            carried: dict[str, str | None] = dict.fromkeys((SCHEMA_PROPERTY, OWN_SCHEMA_PROPERTY))
            if edit.schema:
                carried[OWN_SCHEMA_PROPERTY if edit.own_schema else SCHEMA_PROPERTY] = edit.schema.encode().decode()
            edit = replace(edit, properties={**edit.properties, **carried})
            async with self._unless_expired(base.id):
                successor = await write_metadata(files, self._schema, base, edit, self.commit_user)
            if not await self.is_current(policy.retry):
                raise self._changed_after(base)
            self.snapshots_sent += 1
            await self._create_snapshot(self.files.retrying(policy.final_retry or policy.retry), base, successor)
            is_schema_unwritten = edit.schema is not None
            try:
                if edit.schema:
                    await self._create_schema(files, edit.schema)
                    is_schema_unwritten = False
                await _write_hints(files, successor.id)
            finally:
                self._version = successor
                self._is_schema_unwritten = is_schema_unwritten
                if edit.schema:
                    self._install(edit.schema)
                self.on_commit()
            return successor

    async def commit_schema(self, schema: TableSchema, policy: CommitPolicy = DEFAULT_POLICY) -> None:
        """Publish the next schema. Raises `StaleError` if the table has moved on."""
        files = self.files.retrying(policy.retry)
        async with self._changing:
            self._check_fence(policy)
            if not await self.is_current(policy.retry):
                raise self._changed_during_alter()
            await self._write_unwritten_schema(files)
            await self._create_schema(files, schema)
            self._install(schema)
            self.on_commit()

    async def _write_unwritten_schema(self, files: TableFiles) -> None:
        if self._is_schema_unwritten:
            await self._create_schema(files, self._schema)
            self._is_schema_unwritten = False

    async def _create_schema(self, files: TableFiles, schema: TableSchema) -> None:
        if not await files.storage.create(schema_path(schema.id), schema.encode()):
            raise self._changed_during_alter()

    def _install(self, schema: TableSchema) -> None:
        self.files.schemas[schema.id] = schema
        self._schema = schema

    def _check_fence(self, policy: CommitPolicy) -> None:
        properties = self._version.properties
        if properties.get(TENURE_PROPERTY, policy.tenure) != policy.tenure:
            raise ConflictError(f"table {self.name} is owned by the daemon at {properties.get(OWNER_NAME_PROPERTY)}")

    async def _create_snapshot(self, files: TableFiles, base: Version, successor: Version) -> None:
        """Create the snapshot, or raise `StaleError`.

        Creating it is not proof enough, since a number that was used and then expired is free again. Expiry removes the
        oldest snapshots first, so the number was new if its predecessor is still there.
        """
        assert successor.snapshot
        path = snapshot_path(successor.id)
        if await files.storage.create(path, successor.snapshot.encode()):
            if await _still_has(files, base):
                return
            if await _is_stray(files, successor.id):
                await files.storage.delete(path)
        raise self._changed_after(base)

    async def is_current(self, retry: RetryPolicy = RETRY_BRIEFLY) -> bool:
        """Whether storage is as we last saw it. It takes three requests, side by side, and changes nothing."""
        files = self.files.retrying(retry)
        checks = [
            partial(_still_has, files, self._version),
            partial(files.storage.exists, snapshot_path(self._version.id + 1)),
            partial(files.storage.exists, schema_path(self._schema.id + 1)),
        ]
        is_intact, has_successor, has_next_schema = await map_concurrently(lambda check: check(), checks)
        return is_intact and not has_successor and not has_next_schema

    async def check_current(self) -> None:
        """Raise `StaleError` if someone else has changed the table. Our own commits may go on meanwhile."""
        while True:
            version = self._version
            schema = self._schema
            if await self.is_current():
                return
            await self.settled()
            # A commit of our own explains the answer, but someone else's may have followed it.
            if self._version is version and self._schema is schema:
                raise self._changed_after(version)

    async def has_successor(self, retry: RetryPolicy) -> bool:
        """Whether the next snapshot exists. One request finds a recent commit, but not an alter or a drop."""
        return await self.files.storage.retrying(retry).exists(snapshot_path(self._version.id + 1))

    async def check_not_dropped(self) -> None:
        """After an interrupted drop a table looks whole, but whoever opens it next will remove it."""
        if await self.files.storage.exists(DROP_MARKER):
            raise self._dropped()

    @contextmanager
    def pinned(self, snapshot_id: int) -> Iterator[None]:
        """Keep this process's expiry from a snapshot."""
        self.pin(snapshot_id)
        try:
            yield
        finally:
            self.unpin(snapshot_id)

    def pin(self, snapshot_id: int) -> None:
        self._pins[snapshot_id] += 1

    def unpin(self, snapshot_id: int) -> None:
        self._pins[snapshot_id] -= 1
        if not self._pins[snapshot_id]:
            del self._pins[snapshot_id]

    @property
    def oldest_pin(self) -> int | None:
        return min((number for number in self._pins if number), default=None)

    def expire_below(self, snapshot_id: int) -> int:
        """Let no reader begin below this snapshot, or below the oldest pin if that is lower. Returns which it was."""
        survivor = min(snapshot_id, self.oldest_pin or snapshot_id)
        self.expired_below = max(self.expired_below, survivor)
        return survivor

    async def version_at(self, snapshot_id: int) -> Version:
        """Any kept snapshot. Pin it first."""
        if snapshot_id == self._version.id > 0:
            return self._version
        snapshot = await self.files.metadata.snapshot(snapshot_id) if snapshot_id >= self.expired_below else None
        if snapshot is None:
            raise NotFoundError(f"table {self.name} has no snapshot {snapshot_id}; it has expired or is yet to come")
        await self.files.load_schemas(range(snapshot.schema_id + 1))
        return await self.files.metadata.version(snapshot, self._version, is_past=True)

    def forget_dropped_damage(self) -> None:
        """Take out the notes on damaged files that are no longer live."""
        for notes in (self.failed_lifts, self.failed_compactions):
            for bucket, error in list(notes.items()):
                if not self._version.bucket(bucket).has(error.file_name):
                    del notes[bucket]

    def write_obstacle(self) -> str | None:
        """Why rtd cannot write this table, if it cannot."""
        obstacle = write_obstacle(self._schema)
        buckets = self._schema.options.buckets
        if not obstacle and buckets > 0 and not self._version.hashes_keys(self._schema):
            return f"its files were written with another number of buckets than bucket={buckets}"
        return obstacle

    @asynccontextmanager
    async def _unless_expired(self, snapshot_id: int) -> AsyncIterator[None]:
        """Guard the reading of a snapshot's files. A missing one is no damage if the snapshot has just been expired."""
        try:
            yield
        except MissingFileError as error:
            if await self.files.storage.exists(snapshot_path(snapshot_id)):
                raise
            raise self._expired(snapshot_id) from error

    def _changed_after(self, base: Version) -> StaleError:
        return StaleError(f"table {self.name} was changed by someone else after snapshot {base.id}")

    def _changed_during_alter(self) -> StaleError:
        return StaleError(f"table {self.name} was changed by someone else during the alter")

    def _expired(self, snapshot_id: int) -> StaleError:
        return StaleError(f"snapshot {snapshot_id} of {self.name} was removed while it was being read")

    def _dropped(self) -> NotFoundError:
        return NotFoundError(f"table {self.name} has been dropped")


async def _write_hints(files: TableFiles, snapshot_id: int) -> None:
    try:
        for hint in ("LATEST", "EARLIEST") if snapshot_id == 1 else ("LATEST",):
            await files.storage.write(f"snapshot/{hint}", str(snapshot_id).encode())
    except UnavailableError as error:
        log.warning("%s; readers find the snapshot without the hint", error)


async def _still_has(files: TableFiles, version: Version) -> bool:
    """Whether storage still holds this version's snapshot, so that the next number has never been used."""
    if version.snapshot:
        return await files.metadata.snapshot(version.id) == version.snapshot
    # Nothing comes before snapshot 1, so only the lack of a successor shows that it is no stray.
    return not await files.is_gone() and (await files.metadata.snapshot_ids()).stop <= 2


async def _is_stray(files: TableFiles, snapshot_id: int) -> bool:
    """Whether a snapshot that we have just created is surely no part of any table."""
    latest = (await files.metadata.snapshot_ids()).stop - 1
    earliest = await files.storage.read_if_present("snapshot/EARLIEST") or b""
    return (earliest.isdigit() and latest >= int(earliest) > snapshot_id) or await files.is_gone()
