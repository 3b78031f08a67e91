"""The rows of `information_schema`, with PostgreSQL's types. A view that has no function here is empty."""

from collections.abc import Iterator

from rtd.pgwire import types
from rtd.pgwire.catalog.contents import Row, Rows
from rtd.pgwire.catalog.pg_types import is_array
from rtd.pgwire.catalog.relations import PG_CATALOG
from rtd.pgwire.catalog.scene import SYSTEM_ENTRIES, Entry, Key, Needs, Scene
from rtd.pgwire.types import Column

_BINARY_DIGITS = {types.INT2: 16, types.INT4: 32, types.INT8: 64, types.FLOAT4: 24, types.FLOAT8: 53}
_WITH_FRACTIONS = (types.TIME, types.TIMESTAMP, types.TIMESTAMPTZ)
_TEXT_BYTES_MAX = 2**30


def _schemata(scene: Scene) -> Iterator[Row]:
    for name in scene.schemas:
        yield {"catalog_name": scene.database, "schema_name": name, "schema_owner": scene.user}


def _tables(scene: Scene) -> Iterator[Row]:
    for entry in (*scene.tables, *SYSTEM_ENTRIES):
        yield _place(scene, entry) | {
            "table_type": "VIEW" if entry.kind == "v" else "BASE TABLE",
            "is_insertable_into": _yes_or_no(entry.table is not None),
            "is_typed": "NO",
        }


def _views(scene: Scene) -> Iterator[Row]:
    for entry in SYSTEM_ENTRIES:
        if entry.kind == "v":
            yield _place(scene, entry) | {"check_option": "NONE", "is_updatable": "NO", "is_insertable_into": "NO"}


def _columns(scene: Scene) -> Iterator[Row]:
    for entry in (*scene.tables, *SYSTEM_ENTRIES):
        required = {field.name for field in entry.table.fields if not field.type.nullable} if entry.table else ()
        common = _place(scene, entry) | {
            "udt_catalog": scene.database,
            "udt_schema": PG_CATALOG,
            "is_generated": "NEVER",
            "is_updatable": _yes_or_no(entry.table is not None),
            **dict.fromkeys(("is_self_referencing", "is_identity", "identity_cycle"), "NO"),
        }
        for position, column in enumerate(entry.columns, start=1):
            yield {
                **common,
                **_measures(column),
                "column_name": column.name,
                "ordinal_position": position,
                "is_nullable": _yes_or_no(column.name not in required),
                "data_type": "ARRAY" if is_array(column.type) else column.type.sql_name,
                "udt_name": column.type.name,
                "dtd_identifier": str(position),
            }


def _measures(column: Column) -> Row:
    kind = column.type
    declared = column.modifier - 4
    if kind in _BINARY_DIGITS:
        scale = None if kind in (types.FLOAT4, types.FLOAT8) else 0
        return {"numeric_precision": _BINARY_DIGITS[kind], "numeric_precision_radix": 2, "numeric_scale": scale}
    if kind is types.NUMERIC:
        return {"numeric_precision": declared >> 16, "numeric_precision_radix": 10, "numeric_scale": declared & 0xFFFF}
    if kind in (types.TEXT, types.VARCHAR, types.BPCHAR):
        if declared < 0:
            return {"character_octet_length": _TEXT_BYTES_MAX}
        return {"character_maximum_length": declared, "character_octet_length": 4 * declared}
    if kind in _WITH_FRACTIONS:
        return {"datetime_precision": 6 if column.modifier < 0 else column.modifier}
    return {"datetime_precision": 0} if kind is types.DATE else {}


def _table_constraints(scene: Scene) -> Iterator[Row]:
    for key in scene.keys:
        yield _constraint(scene, key) | {
            "constraint_type": "PRIMARY KEY",
            "is_deferrable": "NO",
            "initially_deferred": "NO",
            "enforced": "YES",
        }


def _key_columns(scene: Scene) -> Iterator[Row]:
    for key in scene.keys:
        for position, column in enumerate(key.index.columns, start=1):
            yield _constraint(scene, key) | {"column_name": column.name, "ordinal_position": position}


def _table_privileges(scene: Scene) -> Iterator[Row]:
    for entry in scene.tables:
        for privilege in scene.privileges(entry):
            yield _place(scene, entry) | {
                "grantor": scene.user,
                "grantee": scene.user,
                "privilege_type": privilege,
                "is_grantable": "NO",
                "with_hierarchy": _yes_or_no(privilege == "SELECT"),
            }


def _place(scene: Scene, entry: Entry) -> dict[str, object]:
    return {"table_catalog": scene.database, "table_schema": entry.schema, "table_name": entry.name}


def _constraint(scene: Scene, key: Key) -> dict[str, object]:
    return _place(scene, key.table) | {
        "constraint_catalog": scene.database,
        "constraint_schema": key.table.schema,
        "constraint_name": key.index.name,
    }


def _yes_or_no(truth: bool) -> str:
    return "YES" if truth else "NO"


ROWS: dict[str, tuple[Needs, Rows]] = {
    "columns": (Needs.SCHEMAS, _columns),
    "constraint_column_usage": (Needs.SCHEMAS, _key_columns),
    "key_column_usage": (Needs.SCHEMAS, _key_columns),
    "schemata": (Needs.NAMES, _schemata),
    "table_constraints": (Needs.SCHEMAS, _table_constraints),
    "table_privileges": (Needs.NAMES, _table_privileges),
    "tables": (Needs.NAMES, _tables),
    "views": (Needs.SESSION, _views),
}
