"""The tables of a warehouse: naming, listing, creating and dropping them."""

import logging
import re
from collections.abc import Container
from dataclasses import replace

from rtd.backend import Backend
from rtd.budget import Budget
from rtd.errors import (
    ConflictError,
    CorruptionError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
    UnsupportedError,
)
from rtd.format.definition import TableDefinition
from rtd.format.iceberg_rules import check_location
from rtd.format.schema import TableSchema
from rtd.format.snapshot import Snapshot
from rtd.lake.commit import write_metadata
from rtd.lake.files import TableFiles
from rtd.lake.metadata import DROP_MARKER, decode_schema, schema_path, snapshot_path
from rtd.lake.notes import NOTES_FOLDER, Notes
from rtd.lake.storage import Storage
from rtd.lake.version import OWN_SCHEMA_PROPERTY, Edit
from rtd.lake.version_set import VersionSet
from rtd.runtime import Runtime
from rtd.tasks import map_concurrently

log = logging.getLogger(__name__)

_PART = re.compile(r"\w[\w-]*")
_PART_BYTES_MAX = 200


def full_name(name: str) -> str:
    """The name as `db.name`. Neither part can hold a character that means something in a path or a URL."""
    parts = name.split(".") if "." in name else ["default", name]
    if len(parts) != 2 or not all(map(_is_part, parts)):
        raise InvalidInputError(
            f"{name[:300]!r} is not a table name; write name or database.name, "
            f"each of at most {_PART_BYTES_MAX} bytes of letters, digits, _ and -"
        )
    return ".".join(parts)


def _is_part(text: str) -> bool:
    return bool(_PART.fullmatch(text)) and len(text.encode()) <= _PART_BYTES_MAX


def _exists(name: str) -> ConflictError:
    return ConflictError(f"table {name} exists already")


async def _unwritten_first_schema(storage: Storage) -> bytes | None:
    """The schema of a table that was created with rows, if its first snapshot is still its only one, and is whole."""
    data = await storage.read_if_present(snapshot_path(1))
    if data is None or await storage.exists(snapshot_path(2)) or await storage.exists(DROP_MARKER):
        return None
    with storage.naming(snapshot_path(1)):
        snapshot = Snapshot.decode(data)
    # The list is looked for after the marker, since a drop that has just ended has removed both.
    if OWN_SCHEMA_PROPERTY in snapshot.properties and await storage.exists(f"manifest/{snapshot.delta_list}"):
        return None if snapshot.schema_id else snapshot.properties[OWN_SCHEMA_PROPERTY].encode()
    return None


async def _holds_table(storage: Storage) -> bool:
    inside = {entry.name for entry in await storage.list("")}
    if DROP_MARKER in inside:
        return False
    return "schema" in inside or ("snapshot" in inside and await _unwritten_first_schema(storage) is not None)


async def _finish_creating(storage: Storage) -> bool:
    """Write the first schema of a table whose creation with rows was interrupted. Returns whether this is one."""
    if (schema := await _unwritten_first_schema(storage)) is not None:
        await storage.create(schema_path(0), schema)
    return schema is not None


async def _settle_leftovers(storage: Storage) -> None:
    """Finish a creation with rows, or remove what arrived after a drop had passed, so that no new table inherits it.

    If any snapshot still has its manifest lists, this is a table that has lost its first schema, and all of it is left.
    """
    snapshots = [snapshot_path(number) for number in await storage.numbers("snapshot")]
    schemas = [schema_path(number) for number in await storage.numbers("schema") if number]
    if not (snapshots or schemas) or await storage.exists(schema_path(0)) or await _finish_creating(storage):
        return
    for path in snapshots:
        data = await storage.read(path)
        with storage.naming(path):
            snapshot = Snapshot.decode(data)
        lists = [f"manifest/{name}" for name in (snapshot.base_list, snapshot.delta_list)]
        if all(await map_concurrently(storage.exists, lists)):
            return
    await map_concurrently(storage.delete, [*snapshots, *schemas])


class Catalog:
    """The tables below one backend's root, each in `<database>.db/<name>`. It remembers nothing between calls."""

    def __init__(self, backend: Backend, runtime: Runtime, budget: Budget) -> None:
        self.notes = Notes(Storage(backend, NOTES_FOLDER, runtime.random))
        self._backend = backend
        self._runtime = runtime
        self._budget = budget
        self._root = Storage(backend, jitter=runtime.random)

    async def probe(self) -> None:
        """Make sure that the store refuses to create a file twice. Some that look like S3 accept it silently."""
        url = self._backend.url
        if not self._backend.creates_atomically:
            log.warning("%s cannot create a file only if it is absent: never let two writers use it at once", url)
            return
        if flaw := await self._root.probe(f".rtd-probe-{self._runtime.uuid()}"):
            raise UnsupportedError(
                f"{url} {flaw}, so commits would not be safe there; use a store with conditional writes"
            )

    async def names(self, known: Container[str] = (), *, lenient: bool = False) -> list[str]:
        """A `known` table is listed if its folder is there, which saves a request for each.

        With `lenient`, so is a folder that cannot be looked into.
        """

        async def folders(parent: str) -> list[str]:
            return [entry.name for entry in await self._root.list(parent) if entry.is_folder]

        async def is_table(name: str) -> bool:
            if name in known:
                return True
            try:
                return await _holds_table(self._storage(name))
            except (UnavailableError, CorruptionError):
                if lenient:
                    return True
                raise

        databases = [name[:-3] for name in await folders("") if name.endswith(".db") and _is_part(name[:-3])]
        names = [f"{db}.{name}" for db in databases for name in await folders(f"{db}.db") if _is_part(name)]
        return [name for name, found in zip(names, await map_concurrently(is_table, names), strict=True) if found]

    async def open(self, name: str) -> VersionSet:
        name = full_name(name)
        await self.finish_drop(name)
        try:
            return await self._load(name)
        except NotFoundError:
            if not await _finish_creating(self._storage(name)):
                raise
        return await self._load(name)

    async def schema(self, name: str) -> TableSchema:
        """The newest schema that has a file. This takes two requests, and reads no snapshot."""
        storage = self._storage(name)
        numbers = await storage.numbers("schema") or ([0] if await _finish_creating(storage) else [])
        data = await storage.read_if_present(schema_path(numbers[-1])) if 0 in numbers else None
        if data is None:
            raise NotFoundError(f"there is no table {name}")
        with storage.naming(schema_path(numbers[-1])):
            return decode_schema(numbers[-1], data)

    async def create(self, name: str, definition: TableDefinition) -> bool:
        """Whether the table is new. One that exists already must be, or have begun, as the definition says."""
        name = full_name(name)
        schema = definition.to_schema(self._runtime.uuid(), self._runtime.now_ms())
        storage = self._storage(name)
        check_location(schema, storage.url)
        await self.finish_drop(name)
        await _settle_leftovers(storage)
        if await storage.create(schema_path(0), schema.encode()):
            return True
        existing = await self._load(name)
        original = await existing.files.metadata.schema(0) if existing.schema.id else None
        if difference := definition.difference(existing.schema, original):
            raise ConflictError(f"table {name} exists already, and {difference}")
        return False

    async def plan(self, name: str, definition: TableDefinition) -> VersionSet:
        """A table that exists only in memory until `create_with`. Its data files may be written meanwhile."""
        name = full_name(name)
        encoded = definition.to_schema(self._runtime.uuid(), self._runtime.now_ms()).encode()
        await self._check_absent(name)
        schemas = {0: decode_schema(0, encoded)}
        check_location(schemas[0], self._storage(name).url)
        return VersionSet(TableFiles(name, self._storage(name), self._runtime, self._budget, encoded, schemas))

    async def create_with(self, planned: VersionSet, edit: Edit) -> None:
        """Create a planned table with the files of this edit, unless the name has been taken since.

        Every engine knows a table by its first schema, so that is written last. The first snapshot is the commit point
        all the same: it carries the schema, and whoever finds it without the schema's file writes that.
        """
        files = planned.files
        storage = files.storage
        await self._check_absent(planned.name)
        if edit.entries:
            stored = await storage.walk()
            if any(files.data_path(entry.bucket, entry.file.name) not in stored for entry in edit.entries):
                raise ConflictError(f"another table {planned.name} was created and dropped meanwhile; try again")
            edit = replace(edit, properties={OWN_SCHEMA_PROPERTY: files.first_schema.decode()})
            first = await write_metadata(files, planned.schema, planned.version, edit, planned.commit_user)
            assert first.snapshot
            await self._check_absent(planned.name)
            planned.snapshots_sent += 1
            if not await storage.create(snapshot_path(1), first.snapshot.encode()):
                raise _exists(planned.name)
        if not await storage.create(schema_path(0), files.first_schema):
            if edit.entries:  # Another daemon has created the table at this very moment, and these are not its rows.
                await storage.delete(snapshot_path(1))
            raise _exists(planned.name)

    async def _check_absent(self, name: str) -> None:
        await self.finish_drop(name)
        storage = self._storage(name)
        await _settle_leftovers(storage)
        if await storage.exists(schema_path(0)) or await storage.numbers("snapshot"):
            raise _exists(name)

    async def begin_drop(self, name: str) -> None:
        """The table is gone once this returns. Whoever next meets the marker removes what is left."""
        storage = self._storage(name)
        if not await storage.exists(schema_path(0)):
            raise NotFoundError(f"there is no table {name}")
        await storage.write(DROP_MARKER, b"")  # An empty file fits on a full disk, where a drop makes room.

    async def finish_drop(self, name: str) -> None:
        """Remove the files of a table whose drop has begun, if it has. The marker goes last."""
        storage = self._storage(name)
        if await storage.exists(DROP_MARKER):
            await storage.delete(schema_path(0))
            await map_concurrently(storage.delete, sorted((await storage.walk()).keys() - {DROP_MARKER}))
            await storage.delete(DROP_MARKER)

    async def _load(self, name: str) -> VersionSet:
        versions = VersionSet(await TableFiles.open(name, self._storage(name), self._runtime, self._budget))
        await versions.refresh()
        return versions

    def _storage(self, name: str) -> Storage:
        database, table = full_name(name).split(".")
        return Storage(self._backend, f"{database}.db/{table}", self._runtime.random)
