"""A table in storage, as this process last saw it."""

import hashlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Self

import anyio

from rtd.budget import Budget
from rtd.errors import ConflictError, NotFoundError, UnsupportedError
from rtd.format.buckets import BucketId
from rtd.format.partitions import bucket_folder
from rtd.format.schema import TableSchema
from rtd.format.support import read_obstacle, write_obstacle
from rtd.lake.metadata import DROP_MARKER, Metadata, schema_path, snapshot_path
from rtd.lake.storage import MissingFileError, Storage
from rtd.lake.version import Version
from rtd.runtime import Runtime
from rtd.tasks import map_concurrently


class StaleError(ConflictError):
    """Someone else has changed the table since it was last loaded."""


class LakeTable:
    def __init__(self, name: str, storage: Storage, runtime: Runtime, budget: Budget, first_schema: bytes) -> None:
        self.name = name
        self.storage = storage
        self.runtime = runtime
        self.budget = budget
        self.metadata = Metadata(storage, runtime, budget.cache)
        self.schema = TableSchema.decode(first_schema)
        self.schemas = {self.schema.id: self.schema}
        self.identity = hashlib.sha256(first_schema).hexdigest()[:32]
        """Tells this table from an earlier or later one of the same name. Our own tables have a UUID in these bytes."""
        self.version = Version()
        self.commit_user = f"rtd-{runtime.uuid()}"
        self.tenure: str | None = None
        """Set while a daemon in this process owns the table."""
        self.changing = anyio.Lock(fast_acquire=True)
        """Held while `schema` or `version` is being replaced."""
        self.expired_below = 0
        self._first_schema = first_schema
        self._pins: Counter[int] = Counter()

    @classmethod
    async def load(cls, name: str, storage: Storage, runtime: Runtime, budget: Budget) -> Self:
        first_schema = await storage.read_if_present(schema_path(0))
        if first_schema is None:
            raise NotFoundError(f"there is no table {name}")
        table = cls(name, storage, runtime, budget, first_schema)
        await table.refresh()
        return table

    async def refresh(self) -> None:
        """Catch up with storage."""
        async with self.changing:
            if await self.is_gone():
                raise self._dropped()
            kept = await self.metadata.snapshot_ids()
            snapshot = await self.metadata.snapshot(kept[-1]) if kept else None
            if kept and snapshot is None:
                raise self._expired(kept[-1])
            # Schemas are listed second, so that they include every one that the snapshot's files use.
            unknown = [number for number in await self.storage.numbers("schema") if number not in self.schemas]
            self.schemas |= {schema.id: schema for schema in await map_concurrently(self.metadata.schema, unknown)}
            schema = self.schemas[max(self.schemas)]
            if obstacle := read_obstacle(schema):
                raise UnsupportedError(f"rtd cannot read table {self.name}: {obstacle}")
            if snapshot != self.version.snapshot:
                async with self.unless_expired(snapshot.id if snapshot else 0):
                    self.version = await self.metadata.version(snapshot, self.version) if snapshot else Version()
            self.schema = schema

    @asynccontextmanager
    async def unless_expired(self, snapshot_id: int) -> AsyncIterator[None]:
        """For reading a snapshot's files. One that is missing is no damage if someone else has expired the snapshot."""
        try:
            yield
        except MissingFileError as error:
            if await self._exists(snapshot_path(snapshot_id)):
                raise
            raise self._expired(snapshot_id) from error

    def _expired(self, snapshot_id: int) -> StaleError:
        return StaleError(f"snapshot {snapshot_id} of {self.name} was removed while it was being read")

    async def is_current(self) -> bool:
        """Whether storage is as we last saw it. Cheaper than `refresh`, and changes nothing."""
        version = self.version
        checks: list[Callable[[], Awaitable[bool]]] = [
            lambda: self.still_has(version),
            lambda: self._exists(snapshot_path(version.id + 1)),
            lambda: self._exists(schema_path(self.schema.id + 1)),
        ]
        intact, successor, next_schema = await map_concurrently(lambda check: check(), checks)
        return intact and not successor and not next_schema

    async def still_has(self, version: Version) -> bool:
        """Whether storage still holds this version's snapshot, so that the next number has never been used."""
        if version.snapshot:
            return await self.metadata.snapshot(version.id) == version.snapshot
        # Nothing comes before snapshot 1, so only the lack of a successor shows that it is no stray.
        return not await self.is_gone() and (await self.metadata.snapshot_ids()).stop <= 2

    async def is_gone(self) -> bool:
        """Whether the name now belongs to another table, or to none."""
        return await self.storage.read_if_present(schema_path(0)) != self._first_schema

    async def check_not_dropped(self) -> None:
        """After an interrupted drop a table looks whole, but whoever opens it next will remove it."""
        if await self._exists(DROP_MARKER):
            raise self._dropped()

    def _dropped(self) -> NotFoundError:
        return NotFoundError(f"table {self.name} has been dropped")

    async def _exists(self, path: str) -> bool:
        return await self.storage.read_if_present(path) is not None

    @contextmanager
    def pinned(self, snapshot_id: int) -> Iterator[None]:
        """Keep this process's expiry from a snapshot."""
        self._pins[snapshot_id] += 1
        try:
            yield
        finally:
            self._pins[snapshot_id] -= 1
            if not self._pins[snapshot_id]:
                del self._pins[snapshot_id]

    @property
    def oldest_pin(self) -> int | None:
        return min((number for number in self._pins if number), default=None)

    async def version_at(self, snapshot_id: int) -> Version:
        """Any kept snapshot. Pin it first."""
        if snapshot_id == self.version.id > 0:
            return self.version
        snapshot = await self.metadata.snapshot(snapshot_id) if snapshot_id >= self.expired_below else None
        if snapshot is None:
            raise NotFoundError(f"table {self.name} has no snapshot {snapshot_id}; it has expired or is yet to come")
        for number in set(range(snapshot.schema_id + 1)) - self.schemas.keys():
            self.schemas[number] = await self.metadata.schema(number)
        return await self.metadata.version(snapshot, self.version)

    def write_obstacle(self) -> str | None:
        """Why rtd cannot write this table, if it cannot."""
        obstacle = write_obstacle(self.schema)
        if not obstacle and self.schema.options.buckets > 0 and not self.hashes_keys():
            return f"its files were written with another number of buckets than bucket={self.schema.options.buckets}"
        return obstacle

    def hashes_keys(self) -> bool:
        """Whether every key lies in the bucket that rtd would give it."""
        options = self.schema.options
        counts = {bucket.total_buckets for bucket in self.version.buckets.values()}
        return options.buckets > 0 and options.bucket_function == "default" and counts <= {options.buckets, None}

    def data_path(self, bucket: BucketId, name: str) -> str:
        return f"{bucket_folder(self.schema, bucket)}/{name}"

    def index_path(self, bucket: BucketId, name: str) -> str:
        return self.data_path(bucket, name) if self.schema.options.index_in_bucket else f"index/{name}"

    def new_name(self, prefix: str) -> str:
        return f"{prefix}-{self.runtime.uuid()}-0"
