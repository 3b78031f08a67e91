"""The rows of `pg_catalog`. A relation that has no function here is empty, as rtd has nothing of its kind."""

from collections.abc import Iterator

from rtd.pgwire.catalog import pg_types
from rtd.pgwire.catalog.contents import Row, Rows
from rtd.pgwire.catalog.identifiers import KEYWORDS, quote
from rtd.pgwire.catalog.relations import PG_CATALOG, RELATIONS
from rtd.pgwire.catalog.scene import DATABASE_OID, ROLE_OID, SYSTEM_SCHEMAS, TABLE_PRIVILEGES, Entry, Needs, Scene
from rtd.pgwire.settings import spelling_of
from rtd.pgwire.types import BY_OID

PG_CLASS_OID = RELATIONS[PG_CATALOG, "pg_class"].oid
UTF8 = 6
_CATALOG_OID = SYSTEM_SCHEMAS[PG_CATALOG]
_HEAP = 2
_BTREE = 403
_TABLESPACE = 1663
_INTERNAL_LANGUAGE = 12


def _pg_namespace(scene: Scene) -> Iterator[Row]:
    for name, oid in scene.schemas.items():
        yield {"oid": oid, "nspname": name, "nspowner": ROLE_OID}


def _pg_class(scene: Scene) -> Iterator[Row]:
    keyed = {key.table.oid for key in scene.keys}
    for entry in scene.entries:
        yield {
            "oid": entry.oid,
            "relname": entry.name,
            "relnamespace": scene.schemas[entry.schema],
            "relowner": ROLE_OID,
            "relam": {"r": _HEAP, "i": _BTREE}.get(entry.kind),
            "relpages": 0,
            "reltuples": -1,
            "relallvisible": 0,
            "relhasindex": entry.oid in keyed,
            "relpersistence": "p",
            "relkind": entry.kind,
            "relnatts": len(entry.table.fields if entry.table and entry.kind == "r" else entry.columns),
            "relchecks": 0,
            "relispopulated": True,
            "relreplident": "d" if entry.table and entry.kind == "r" else "n",
            "relacl": _acl(scene, entry),
        }


def _acl(scene: Scene, entry: Entry) -> list[str] | None:
    """The session's user owns everything, and no list at all means that the owner has every privilege."""
    held = scene.privileges(entry)
    if entry.kind == "i" or len(held) == len(TABLE_PRIVILEGES):
        return None
    return [f"{quote(scene.user)}={''.join(TABLE_PRIVILEGES[name][0] for name in held)}/{quote(scene.user)}"]


def _pg_attribute(scene: Scene) -> Iterator[Row]:
    by_type = {
        kind.oid: {
            "atttypid": kind.oid,
            "attstattarget": -1,
            "attlen": kind.size,
            "attndims": int(pg_types.is_array(kind)),
            "attcacheoff": -1,
            "attbyval": pg_types.is_by_value(kind),
            "attalign": pg_types.alignment(kind),
            "attstorage": pg_types.storage(kind),
            "attislocal": True,
            "attinhcount": 0,
            "attcollation": pg_types.collation(kind),
        }
        for kind in BY_OID.values()
    }
    for entry in scene.entries:
        fields = entry.table.fields if entry.table and entry.kind == "r" else ()
        required = {field.name for field in fields if not field.type.nullable}
        for number, column in enumerate(entry.columns, start=1):
            yield by_type[column.type.oid] | {
                "attrelid": entry.oid,
                "attname": column.name,
                "attnum": number,
                "atttypmod": column.modifier,
                "attnotnull": column.name in required,
            }


def _pg_index(scene: Scene) -> Iterator[Row]:
    truths = ("indisunique", "indisprimary", "indimmediate", "indisvalid", "indisready", "indislive")
    for key in scene.keys:
        count = len(key.positions)
        yield dict.fromkeys(truths, True) | {
            "indexrelid": key.index.oid,
            "indrelid": key.table.oid,
            "indnatts": count,
            "indnkeyatts": count,
            "indkey": key.positions,
            "indcollation": [pg_types.collation(column.type) for column in key.index.columns],
            "indclass": [0] * count,
            "indoption": [0] * count,
        }


def _pg_constraint(scene: Scene) -> Iterator[Row]:
    for key in scene.keys:
        yield {
            "oid": key.oid,
            "conname": key.index.name,
            "connamespace": scene.schemas[key.table.schema],
            "contype": "p",
            "conrelid": key.table.oid,
            "conindid": key.index.oid,
            "coninhcount": 0,
            "conkey": key.positions,
            **dict.fromkeys(("convalidated", "conislocal", "connoinherit"), True),
            **dict.fromkeys(("confupdtype", "confdeltype", "confmatchtype"), " "),
        }


def comments(scene: Scene) -> Iterator[tuple[int, int, str]]:
    """Each with the OID of its table and the number of its column, which is 0 for the table itself."""
    for entry in scene.tables:
        if entry.table and (schema := entry.table.schema):
            texts = [schema.comment, *(field.description for field in schema.fields)]
            yield from ((entry.oid, number, text) for number, text in enumerate(texts) if text)


def _pg_description(scene: Scene) -> Iterator[Row]:
    for oid, number, text in comments(scene):
        yield {"objoid": oid, "classoid": PG_CLASS_OID, "objsubid": number, "description": text}


def _pg_tables(scene: Scene) -> Iterator[Row]:
    keyed = {key.table.oid for key in scene.keys}
    for entry in scene.entries:
        if entry.kind == "r":
            yield {
                "schemaname": entry.schema,
                "tablename": entry.name,
                "tableowner": scene.user,
                "hasindexes": entry.oid in keyed,
            }


def _pg_views(scene: Scene) -> Iterator[Row]:
    for entry in scene.entries:
        if entry.kind == "v":
            yield {"schemaname": entry.schema, "viewname": entry.name, "viewowner": scene.user}


def _pg_indexes(scene: Scene) -> Iterator[Row]:
    for key in scene.keys:
        yield {
            "schemaname": key.table.schema,
            "tablename": key.table.name,
            "indexname": key.index.name,
            "indexdef": key.index_definition(key.table.qualified_name),
        }


def _pg_stat_user_tables(scene: Scene) -> Iterator[Row]:
    for entry in scene.tables:
        size = scene.size(entry)
        yield {"relid": entry.oid, "schemaname": entry.schema, "relname": entry.name, "n_live_tup": size and size.rows}


def _pg_type(_: Scene) -> Iterator[Row]:
    common = {"typnamespace": _CATALOG_OID, "typowner": ROLE_OID, "typisdefined": True, "typdelim": ","}
    for kind in BY_OID.values():
        yield pg_types.describe(kind) | common | {"typtypmod": -1, "typndims": 0}


def _pg_proc(_: Scene) -> Iterator[Row]:
    common = {"pronamespace": _CATALOG_OID, "proowner": ROLE_OID, "prolang": _INTERNAL_LANGUAGE, "prokind": "f"}
    for name, oid in pg_types.FUNCTIONS.items():
        yield common | {"oid": oid, "proname": name, "prosrc": name}


def _pg_collation(_: Scene) -> Iterator[Row]:
    common = {"collnamespace": _CATALOG_OID, "collowner": ROLE_OID, "collisdeterministic": True, "collencoding": -1}
    for oid, name in pg_types.COLLATIONS.items():
        yield common | {"oid": oid, "collname": name, "collprovider": "d" if name == "default" else "c"}


def _pg_am(_: Scene) -> Iterator[Row]:
    yield {"oid": _HEAP, "amname": "heap", "amtype": "t"}
    yield {"oid": _BTREE, "amname": "btree", "amtype": "i"}


def _pg_language(_: Scene) -> Iterator[Row]:
    yield {"oid": _INTERNAL_LANGUAGE, "lanname": "internal", "lanowner": ROLE_OID}


def _pg_tablespace(_: Scene) -> Iterator[Row]:
    yield {"oid": _TABLESPACE, "spcname": "pg_default", "spcowner": ROLE_OID}


def _pg_database(scene: Scene) -> Iterator[Row]:
    yield {
        "oid": DATABASE_OID,
        "datname": scene.database,
        "datdba": ROLE_OID,
        "encoding": UTF8,
        "datlocprovider": "c",
        "datallowconn": True,
        "datconnlimit": -1,
        "dattablespace": _TABLESPACE,
        "datcollate": "C",
        "datctype": "C",
    }


def _pg_roles(scene: Scene) -> Iterator[Row]:
    yield {"oid": ROLE_OID, "rolname": scene.user, "rolinherit": True, "rolcanlogin": True, "rolconnlimit": -1}


def _pg_user(scene: Scene) -> Iterator[Row]:
    yield {"usesysid": ROLE_OID, "usename": scene.user}


def _pg_settings(scene: Scene) -> Iterator[Row]:
    for name, value in scene.settings:
        yield {"name": spelling_of(name), "setting": value, "pending_restart": False}


def _pg_stat_activity(scene: Scene) -> Iterator[Row]:
    for peer in scene.peers:
        yield {
            "datid": DATABASE_OID,
            "datname": peer.database,
            "pid": peer.process_id,
            "usesysid": ROLE_OID,
            "usename": peer.user,
            "application_name": peer.application_name,
            "backend_type": "client backend",
        }


def keywords(_: Scene) -> Iterator[Row]:
    for word in sorted(KEYWORDS):
        yield {"word": word, "catcode": KEYWORDS[word]}


ROWS: dict[str, tuple[Needs, Rows]] = {
    "pg_am": (Needs.NOTHING, _pg_am),
    "pg_attribute": (Needs.SCHEMAS, _pg_attribute),
    "pg_class": (Needs.SCHEMAS, _pg_class),
    "pg_collation": (Needs.NOTHING, _pg_collation),
    "pg_constraint": (Needs.SCHEMAS, _pg_constraint),
    "pg_database": (Needs.SESSION, _pg_database),
    "pg_description": (Needs.SCHEMAS, _pg_description),
    "pg_index": (Needs.SCHEMAS, _pg_index),
    "pg_indexes": (Needs.SCHEMAS, _pg_indexes),
    "pg_language": (Needs.NOTHING, _pg_language),
    "pg_namespace": (Needs.NAMES, _pg_namespace),
    "pg_proc": (Needs.NOTHING, _pg_proc),
    "pg_roles": (Needs.SESSION, _pg_roles),
    "pg_settings": (Needs.SETTINGS, _pg_settings),
    "pg_stat_activity": (Needs.PEERS, _pg_stat_activity),
    "pg_stat_user_tables": (Needs.SIZES, _pg_stat_user_tables),
    "pg_tables": (Needs.SCHEMAS, _pg_tables),
    "pg_tablespace": (Needs.NOTHING, _pg_tablespace),
    "pg_type": (Needs.NOTHING, _pg_type),
    "pg_user": (Needs.SESSION, _pg_user),
    "pg_views": (Needs.SESSION, _pg_views),
}
