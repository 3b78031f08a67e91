"""All that the catalog's rows are made from: what one session may see, and the OID of each thing in it."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Flag, auto
from functools import cached_property

from rtd.access import NOTHING, Grant, Scope
from rtd.engine.directory import TableSize
from rtd.pgwire.catalog.identifiers import quote
from rtd.pgwire.catalog.relations import INFORMATION_SCHEMA, PG_CATALOG, RELATIONS
from rtd.pgwire.context import Context, Peer
from rtd.pgwire.types import Column, table_column
from rtd.sql.listing import ListedTable, databases_of, list_tables

DATABASE_OID = 5
ROLE_OID = 10
SYSTEM_SCHEMAS = {PG_CATALOG: 11, INFORMATION_SCHEMA: 13000}
USER_OID_MIN = 16384
_OIDS_PER_NAME = 3
"""A table, the index of its key, and the key's constraint."""
_SLOTS = (2**31 - USER_OID_MIN) // _OIDS_PER_NAME
"""Some drivers keep an OID in a signed integer."""

TABLE_PRIVILEGES = {
    "INSERT": ("a", Scope.WRITE),
    "SELECT": ("r", Scope.READ),
    "UPDATE": ("w", Scope.WRITE),
    "DELETE": ("d", Scope.WRITE),
    "TRUNCATE": ("D", Scope.WRITE),
    "REFERENCES": ("x", Scope.ADMIN),
    "TRIGGER": ("t", Scope.ADMIN),
}
"""The letter of each in an ACL, and the scope that it takes."""


class Needs(Flag):
    """The parts of a scene that cost something to fill, or that change often."""

    NOTHING = 0
    SESSION = auto()
    NAMES = auto()
    SCHEMAS = auto()
    SIZES = auto()
    SETTINGS = auto()
    PEERS = auto()


@dataclass(frozen=True)
class Entry:
    """A row of `pg_class`: one of rtd's tables, the index of its key, or a table or view of the catalog."""

    oid: int
    schema: str
    name: str
    kind: str
    table: ListedTable | None = None

    @cached_property
    def columns(self) -> Sequence[Column]:
        if self.table is None:
            return RELATIONS[self.schema, self.name].columns
        if self.kind == "i" and self.table.schema:
            return [table_column(self.table.schema.field(name)) for name in self.table.key]
        return list(map(table_column, self.table.fields))

    @property
    def qualified_name(self) -> str:
        return f"{quote(self.schema)}.{quote(self.name)}"


@dataclass(frozen=True)
class Key:
    """A table's primary key."""

    oid: int
    """That of its constraint."""
    table: Entry
    index: Entry
    positions: list[int]

    @property
    def column_list(self) -> str:
        return ", ".join(quote(column.name) for column in self.index.columns)

    def index_definition(self, table_name: str) -> str:
        return f"CREATE UNIQUE INDEX {quote(self.index.name)} ON {table_name} USING btree ({self.column_list})"


SYSTEM_ENTRIES = [Entry(one.oid, one.schema, one.name, "v" if one.is_view else "r") for one in RELATIONS.values()]


@dataclass(frozen=True)
class Scene:
    """It holds nothing of a table that the session may not read. Equal scenes give equal rows."""

    grant: Grant = NOTHING
    user: str = ""
    database: str = ""
    search_path: tuple[str, ...] = ()
    listed: tuple[ListedTable, ...] = ()
    sizes: tuple[tuple[str, TableSize | None], ...] = ()
    settings: tuple[tuple[str, str], ...] = ()
    peers: tuple[Peer, ...] = ()

    @property
    def work_bytes(self) -> int | None:
        """For `Runtime.compute`, which keeps only the work on a scene without tables on the event loop."""
        return None if self.listed else 0

    @cached_property
    def schemas(self) -> dict[str, int]:
        return {name: self._oids[name] for name in databases_of(self.listed)} | SYSTEM_SCHEMAS

    @cached_property
    def tables(self) -> list[Entry]:
        """rtd's own."""
        return [
            Entry(self._oids[table.full_name], table.database, table.name, "r", table)
            for table in self.listed
            if (table.database, table.name) not in RELATIONS
        ]

    @cached_property
    def keys(self) -> list[Key]:
        return [
            Key(
                entry.oid + 2,
                entry,
                replace(entry, oid=entry.oid + 1, name=entry.table.key_name, kind="i"),
                [list(entry.table.schema.by_name).index(name) + 1 for name in entry.table.key],
            )
            for entry in self.tables
            if entry.table and entry.table.schema and entry.table.key
        ]

    @property
    def entries(self) -> Iterator[Entry]:
        yield from self.tables
        yield from (key.index for key in self.keys)
        yield from SYSTEM_ENTRIES

    def searched(self, *, with_implicit: bool) -> list[str]:
        """The schemas on the search path that exist."""
        path = [name for name in dict.fromkeys(self.search_path) if name in self.schemas]
        return [PG_CATALOG, *path] if with_implicit and PG_CATALOG not in path else path

    @cached_property
    def visible(self) -> set[int]:
        """The OIDs of the entries that a name without a schema finds."""
        path = self.searched(with_implicit=True)
        on_path = [entry for entry in self.entries if entry.schema in path]
        last_first = sorted(on_path, key=lambda entry: -path.index(entry.schema))
        return set({entry.name: entry.oid for entry in last_first}.values())

    def shortest_name(self, entry: Entry) -> str:
        return quote(entry.name) if entry.oid in self.visible else entry.qualified_name

    def privileges(self, entry: Entry) -> list[str]:
        scope = self.grant.scope_on(entry.table.full_name) if entry.table else Scope.READ
        return [name for name, (_, needed) in TABLE_PRIVILEGES.items() if scope >= needed]

    def size(self, entry: Entry) -> TableSize | None:
        return self._sizes.get(entry.table.full_name) if entry.table and entry.kind == "r" else TableSize(0, 0)

    @cached_property
    def _sizes(self) -> dict[str, TableSize | None]:
        return dict(self.sizes)

    @cached_property
    def _oids(self) -> dict[str, int]:
        """An OID is a hash of the name, so it needs no storing. Of two names with one hash, the later moves along."""
        names: dict[int, str] = {}
        for name in [*databases_of(self.listed), *(table.full_name for table in self.listed)]:
            slot = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) % _SLOTS
            while slot in names:
                slot = (slot + 1) % _SLOTS
            names[slot] = name
        return {name: USER_OID_MIN + _OIDS_PER_NAME * slot for slot, name in names.items()}


async def scene_of(context: Context, needs: Needs) -> Scene:
    if not needs:
        return Scene()
    engine = context.sql.engine
    listed: tuple[ListedTable, ...] = ()
    if needs & (Needs.NAMES | Needs.SCHEMAS | Needs.SIZES):
        listed = await list_tables(engine, context.grant, with_schemas=Needs.SCHEMAS in needs)
    sizes = await engine.directory.sizes([table.full_name for table in listed]) if Needs.SIZES in needs else {}
    return Scene(
        context.grant,
        context.user,
        context.database,
        tuple(context.search_path),
        listed,
        tuple(sizes.items()),
        tuple(sorted(context.settings.items())) if Needs.SETTINGS in needs else (),
        tuple(context.peers()) if Needs.PEERS in needs else (),
    )
