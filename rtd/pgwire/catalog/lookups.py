"""What the catalog's functions know, as maps from a key to a value.

A constant is looked up at once. For any other argument the map is a table, which a subquery searches.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from sqlglot import exp

from rtd.access import Scope
from rtd.pgwire.catalog import pg_types
from rtd.pgwire.catalog.contents import Contents
from rtd.pgwire.catalog.identifiers import key_of, quote
from rtd.pgwire.catalog.pg_catalog import comments
from rtd.pgwire.catalog.relations import PG_CATALOG
from rtd.pgwire.catalog.scene import DATABASE_OID, ROLE_OID, SYSTEM_SCHEMAS, Needs, Scene, scene_of
from rtd.pgwire.context import Context
from rtd.pgwire.types import BOOL, BY_OID, INT8, OID, TEXT, Column, PgType

COLUMNS_PER_OID = 2**16
"""The key of a column is its relation's OID times this, plus its number."""

# No column of the caller's may be taken for one of these, since the subquery holds the caller's expression.
_KEY = "rtd key"
_VALUE = "rtd value"

_Pairs = Callable[[Scene], Mapping[Any, object]]


class Lookup:
    """A map that depends on the scene, and the hidden table of `pg_catalog` that holds it."""

    def __init__(self, pairs: _Pairs, needs: Needs, key: PgType, value: PgType) -> None:
        self.name = f"rtd_{pairs.__name__}"
        self.contents = Contents(
            (Column(_KEY, key), Column(_VALUE, value)),
            needs,
            lambda scene: ({_KEY: key, _VALUE: value} for key, value in pairs(scene).items()),
        )
        self._pairs = lru_cache(1)(pairs)
        self.needs = needs

    async def get(self, key: object, context: Context) -> object:
        scene = await scene_of(context, self.needs)
        return await context.sql.engine.runtime.compute(lambda: self._pairs(scene).get(key), scene.work_bytes)

    def subquery(self, key: exp.Expr) -> exp.Expr:
        """This gives NULL for a key that is not there."""
        table = exp.Table(this=exp.to_identifier(self.name), db=exp.to_identifier(PG_CATALOG))
        # Were the key in the condition, DuckDB might work it out once for each pair of rows.
        wanted = exp.Select(expressions=[exp.Alias(this=key, alias=exp.to_identifier(_KEY, quoted=True))])
        select = exp.Select(
            expressions=[exp.column(_VALUE, quoted=True)],
            from_=exp.From(this=exp.Subquery(this=wanted, alias=exp.TableAlias(this=exp.to_identifier("rtd_wanted")))),
            joins=[exp.Join(this=table, using=[exp.to_identifier(_KEY, quoted=True)])],
        )
        return exp.Subquery(this=select)


LOOKUPS: list[Lookup] = []


def _lookup(needs: Needs, key: PgType, value: PgType) -> Callable[[_Pairs], Lookup]:
    def declare(pairs: _Pairs) -> Lookup:
        LOOKUPS.append(Lookup(pairs, needs, key, value))
        return LOOKUPS[-1]

    return declare


@_lookup(Needs.SCHEMAS, TEXT, OID)
def relation_oids(scene: Scene) -> dict[str, int]:
    oids = {}
    for entry in scene.entries:
        oids[key_of(entry.schema, entry.name)] = entry.oid
        oids[key_of(scene.database, entry.schema, entry.name)] = entry.oid
        if entry.oid in scene.visible:
            oids[entry.name] = entry.oid
    return oids


@_lookup(Needs.SCHEMAS, OID, TEXT)
def relation_names(scene: Scene) -> dict[int, str]:
    return {entry.oid: scene.shortest_name(entry) for entry in scene.entries}


@_lookup(Needs.NAMES, TEXT, OID)
def schema_oids(scene: Scene) -> dict[str, int]:
    return scene.schemas


@_lookup(Needs.NAMES, OID, TEXT)
def schema_names(scene: Scene) -> dict[int, str]:
    return {oid: quote(name) for name, oid in scene.schemas.items()}


@_lookup(Needs.NOTHING, TEXT, OID)
def type_oids(_: Scene) -> dict[str, int]:
    return {spelling: kind.oid for spelling, kind in pg_types.spellings().items()}


@_lookup(Needs.NOTHING, OID, TEXT)
def type_names(_: Scene) -> dict[int, str]:
    return {oid: kind.sql_name for oid, kind in BY_OID.items()}


@_lookup(Needs.NOTHING, TEXT, OID)
def function_oids(_: Scene) -> dict[str, int]:
    return {key: oid for name, oid in pg_types.FUNCTIONS.items() for key in (name, key_of(PG_CATALOG, name))}


@_lookup(Needs.NOTHING, OID, TEXT)
def function_names(_: Scene) -> dict[int, str]:
    return {oid: name for name, oid in pg_types.FUNCTIONS.items()}


@_lookup(Needs.SESSION, TEXT, OID)
def role_oids(scene: Scene) -> dict[str, int]:
    return {scene.user: ROLE_OID}


@_lookup(Needs.SESSION, OID, TEXT)
def role_names(scene: Scene) -> dict[int, str]:
    return {ROLE_OID: quote(scene.user)}


@_lookup(Needs.SESSION, OID, TEXT)
def user_names(scene: Scene) -> dict[int, str]:
    return {ROLE_OID: scene.user}


@_lookup(Needs.SESSION, TEXT, OID)
def database_oids(scene: Scene) -> dict[str, int]:
    return {scene.database: DATABASE_OID}


@_lookup(Needs.SCHEMAS, OID, BOOL)
def visibility(scene: Scene) -> dict[int, bool]:
    return {entry.oid: entry.oid in scene.visible for entry in scene.entries}


@_lookup(Needs.SCHEMAS, INT8, TEXT)
def descriptions(scene: Scene) -> dict[int, str]:
    return {oid * COLUMNS_PER_OID + number: text for oid, number, text in comments(scene)}


@_lookup(Needs.SCHEMAS, INT8, TEXT)
def index_definitions(scene: Scene) -> dict[int, str]:
    """Column 0 stands for the whole index, and column -1 for its pretty form, which may leave out the schema."""
    texts = {}
    for key in scene.keys:
        whole = map(key.index_definition, (scene.shortest_name(key.table), key.table.qualified_name))
        for number, text in enumerate([*whole, *(quote(column.name) for column in key.index.columns)], start=-1):
            texts[key.index.oid * COLUMNS_PER_OID + number] = text
    return texts


@_lookup(Needs.SCHEMAS, OID, TEXT)
def constraint_definitions(scene: Scene) -> dict[int, str]:
    return {key.oid: f"PRIMARY KEY ({key.column_list})" for key in scene.keys}


@_lookup(Needs.SCHEMAS, OID, TEXT.array)
def column_names(scene: Scene) -> dict[int, list[str]]:
    return {entry.oid: [column.name for column in entry.columns] for entry in scene.entries}


@_lookup(Needs.SCHEMAS, OID, TEXT.array)
def table_privileges(scene: Scene) -> dict[int, list[str]]:
    return {entry.oid: scene.privileges(entry) for entry in scene.entries}


@_lookup(Needs.NAMES, OID, TEXT.array)
def schema_privileges(scene: Scene) -> dict[int, list[str]]:
    def may_create(name: str) -> bool:
        return name not in SYSTEM_SCHEMAS and scene.grant.scope_on(f"{name}.*") >= Scope.ADMIN

    return {oid: ["USAGE", "CREATE"] if may_create(name) else ["USAGE"] for name, oid in scene.schemas.items()}


@_lookup(Needs.SESSION, OID, TEXT.array)
def database_privileges(scene: Scene) -> dict[int, list[str]]:
    return {DATABASE_OID: ["CONNECT", "CREATE"] if scene.grant.everywhere >= Scope.ADMIN else ["CONNECT"]}


@_lookup(Needs.SCHEMAS | Needs.SIZES, OID, INT8)
def sizes(scene: Scene) -> dict[int, int]:
    """Those of the relations, and that of the database."""
    known = {entry.oid: size.bytes for entry in scene.entries if (size := scene.size(entry))}
    return known | {DATABASE_OID: sum(known.values())}


@_lookup(Needs.SETTINGS, TEXT, TEXT)
def settings(scene: Scene) -> dict[str, str]:
    return dict(scene.settings)
