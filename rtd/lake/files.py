"""Where one table's files lie, and the means to read and write them."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from rtd.backoff import RetryPolicy
from rtd.budget import Budget
from rtd.errors import CorruptionError, NotFoundError
from rtd.format.buckets import BucketId, bucket_folder
from rtd.format.manifests import DataFile
from rtd.format.schema import TableSchema
from rtd.lake.file_cache import FileCache
from rtd.lake.metadata import Metadata, decode_schema, schema_path
from rtd.lake.storage import Storage
from rtd.runtime import Runtime
from rtd.tasks import map_concurrently

ICEBERG_FOLDER = "iceberg"
"""`rtd.iceberg` alone writes and removes the files in this folder of a table."""


@dataclass(frozen=True, eq=False)
class TableFiles:
    """What readers and writers of single files are given. It knows no snapshot, and cannot change the table."""

    name: str
    storage: Storage
    runtime: Runtime
    budget: Budget
    first_schema: bytes
    """The bytes of `schema/schema-0`, by which the table is recognized."""
    schemas: dict[int, TableSchema]
    """The schema files that have been read, by id. They never change, so this only grows."""

    @classmethod
    async def open(cls, name: str, storage: Storage, runtime: Runtime, budget: Budget) -> Self:
        first_schema = await storage.read_if_present(schema_path(0))
        if first_schema is None:
            raise NotFoundError(f"there is no table {name}")
        with storage.naming(schema_path(0)):
            return cls(name, storage, runtime, budget, first_schema, {0: decode_schema(0, first_schema)})

    @cached_property
    def identity(self) -> str:
        """This tells the table from an earlier or later one of its name, as rtd puts a UUID in each first schema."""
        return hashlib.sha256(self.first_schema).hexdigest()[:32]

    @cached_property
    def cache(self) -> FileCache:
        return FileCache(self.budget, self.identity, self.storage.stall)

    @cached_property
    def metadata(self) -> Metadata:
        return Metadata(self.storage, self.runtime, self.cache, self.schemas)

    @property
    def schema(self) -> TableSchema:
        """The newest schema that has been read. Its options say where files lie and how they are written."""
        return self.schemas[max(self.schemas)]

    def schema_of(self, file: DataFile) -> TableSchema:
        """The schema that a data file was written under."""
        if file.schema_id not in self.schemas:
            raise CorruptionError(
                f"{self.storage.url}/{schema_path(file.schema_id)} is missing, and {file.name} needs it"
            )
        return self.schemas[file.schema_id]

    def retrying(self, policy: RetryPolicy) -> Self:
        """The same files, with another policy for storage's faults."""
        return self if policy is self.storage.retry else replace(self, storage=self.storage.retrying(policy))

    def under(self, schema: TableSchema) -> Self:
        """The same files with this schema as their newest, whatever the table's becomes."""
        earlier = {number: other for number, other in self.schemas.items() if number < schema.id}
        return replace(self, schemas={**earlier, schema.id: schema})

    async def load_schemas(self, ids: Iterable[int]) -> None:
        unknown = [number for number in ids if number not in self.schemas]
        for schema in await map_concurrently(self.metadata.schema, unknown):
            self.schemas.setdefault(schema.id, schema)

    async def is_gone(self) -> bool:
        """Whether the name now belongs to another table, or to none."""
        return await self.storage.read_if_present(schema_path(0)) != self.first_schema

    def data_path(self, bucket: BucketId, name: str) -> str:
        return f"{bucket_folder(self.schema, bucket)}/{name}"

    def index_path(self, bucket: BucketId, name: str) -> str:
        return self.data_path(bucket, name) if self.schema.options.index_in_bucket else f"index/{name}"

    def new_name(self, prefix: str) -> str:
        return f"{prefix}-{self.runtime.uuid()}-0"
