"""The tables of a warehouse: naming, listing, creating and dropping them."""

import logging
import re
from collections.abc import Container

from rtd.backend import Backend
from rtd.budget import Budget
from rtd.errors import ConflictError, InvalidInputError, NotFoundError, UnavailableError, UnsupportedError
from rtd.format.definition import TableDefinition
from rtd.format.schema import TableSchema
from rtd.format.snapshot import Snapshot
from rtd.lake.files import TableFiles
from rtd.lake.metadata import DROP_MARKER, decode_schema, schema_path, snapshot_path
from rtd.lake.notes import NOTES_FOLDER, Notes
from rtd.lake.storage import Storage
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


async def _remove_latecomers(storage: Storage) -> None:
    """Remove the snapshots and schemas that arrived after a drop had passed, so that no new table inherits them.

    If any snapshot still has its manifest lists, this is a table that has lost its first schema, and all of it is left.
    """
    snapshots = [snapshot_path(number) for number in await storage.numbers("snapshot")]
    schemas = [schema_path(number) for number in await storage.numbers("schema") if number]
    if not (snapshots or schemas) or await storage.exists(schema_path(0)):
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
                inside = {entry.name for entry in await self._storage(name).list("")}
            except UnavailableError:
                if lenient:
                    return True
                raise
            return "schema" in inside and DROP_MARKER not in inside

        databases = [name[:-3] for name in await folders("") if name.endswith(".db") and _is_part(name[:-3])]
        names = [f"{db}.{name}" for db in databases for name in await folders(f"{db}.db") if _is_part(name)]
        return [name for name, found in zip(names, await map_concurrently(is_table, names), strict=True) if found]

    async def open(self, name: str) -> VersionSet:
        name = full_name(name)
        await self.finish_drop(name)
        return await self._load(name)

    async def schema(self, name: str) -> TableSchema:
        """The newest schema that has a file. This takes two requests, and reads no snapshot."""
        storage = self._storage(name)
        numbers = await storage.numbers("schema")
        data = await storage.read_if_present(schema_path(numbers[-1])) if 0 in numbers else None
        if data is None:
            raise NotFoundError(f"there is no table {name}")
        with storage.naming(schema_path(numbers[-1])):
            return decode_schema(numbers[-1], data)

    async def create(self, name: str, definition: TableDefinition) -> bool:
        """Whether the table is new. One that exists already must be, or have begun, as the definition says."""
        name = full_name(name)
        schema = definition.to_schema(self._runtime.uuid(), self._runtime.now_ms())
        await self.finish_drop(name)
        storage = self._storage(name)
        await _remove_latecomers(storage)
        if await storage.create(schema_path(0), schema.encode()):
            return True
        existing = await self._load(name)
        original = await existing.files.metadata.schema(0) if existing.schema.id else None
        if difference := definition.difference(existing.schema, original):
            raise ConflictError(f"table {name} exists already, and {difference}")
        return False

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
