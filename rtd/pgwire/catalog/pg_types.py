"""What the catalog says of each type, beyond what the protocol needs."""

from rtd.pgwire import types
from rtd.pgwire.types import BY_OID, PgType

DEFAULT_COLLATION = 100
COLLATIONS = {DEFAULT_COLLATION: "default", 950: "C", 951: "POSIX"}

_CATEGORIES = {
    "B": "bool",
    "D": "date time timetz timestamp timestamptz",
    "N": "int2 int4 int8 float4 float8 numeric oid regproc regclass regtype regnamespace",
    "P": "void",
    "S": "name text bpchar varchar",
    "T": "interval",
    "X": "unknown",
    "Z": "char pg_node_tree",
}
_CATEGORY = {name: category for category, names in _CATEGORIES.items() for name in names.split()}
_PREFERRED = (types.BOOL, types.TEXT, types.OID, types.FLOAT8, types.TIMESTAMPTZ, types.INTERVAL)
_WITH_UNDERSCORE = "date time timetz timestamp timestamptz interval numeric json jsonb uuid void pg_node_tree"
"""The types whose functions are named like `date_in`, and not like `int4in`."""
_OTHER_SPELLINGS = {"int": types.INT4, "float": types.FLOAT8, "decimal": types.NUMERIC, "char": types.BPCHAR}


def is_array(kind: PgType) -> bool:
    return kind.name.startswith("_")


def function_name(kind: PgType, verb: str) -> str:
    """The function that reads or writes a type's values. Drivers choose their decoders by it."""
    if is_array(kind):
        return f"array_{verb}"
    if kind is types.ACLITEM and verb in ("recv", "send"):
        return "-"
    return f"{kind.name}_{verb}" if kind.name in _WITH_UNDERSCORE.split() else kind.name + verb


_VERBS = {"typinput": "in", "typoutput": "out", "typreceive": "recv", "typsend": "send"}
_FUNCTION_NAMES = {function_name(kind, verb) for kind in BY_OID.values() for verb in _VERBS.values()} - {"-"}
FUNCTIONS = {name: oid for oid, name in enumerate(sorted(_FUNCTION_NAMES), start=14000)}


def collation(kind: PgType) -> int:
    scalar = kind.element or kind
    if scalar is types.NAME:
        return 950
    return DEFAULT_COLLATION if _CATEGORY.get(scalar.name) == "S" or kind is types.PG_NODE_TREE else 0


def storage(kind: PgType) -> str:
    if kind is types.NUMERIC:
        return "m"
    return "x" if kind.size == -1 and kind not in types.VECTORS else "p"


def alignment(kind: PgType) -> str:
    scalar = kind.element or kind
    if scalar.size >= 8 and scalar not in (types.NAME, types.UUID):
        return "d"
    return {-1: "i", 2: "s", 4: "i"}.get(kind.size, "c")


def is_by_value(kind: PgType) -> bool:
    return 0 < kind.size <= 8


def describe(kind: PgType) -> dict[str, object]:
    """A type's own columns of `pg_type`."""
    return {
        "oid": kind.oid,
        "typname": kind.name,
        "typlen": kind.size,
        "typbyval": is_by_value(kind),
        "typtype": "p" if kind in (types.VOID, types.UNKNOWN) else "b",
        "typcategory": "A" if kind.element else _CATEGORY.get(kind.name, "U"),
        "typispreferred": kind in _PREFERRED,
        "typelem": kind.element and kind.element.oid,
        "typarray": kind.array_oid,
        "typalign": alignment(kind),
        "typstorage": storage(kind),
        "typcollation": collation(kind),
        **{column: function_name(kind, verb) for column, verb in _VERBS.items()},
    }


def spellings() -> dict[str, PgType]:
    """Every way to name a type, as `identifiers.type_key` gives it."""
    named = {name: kind for kind in BY_OID.values() for name in (kind.name, f'"{kind.name}"', kind.sql_name)}
    named |= _OTHER_SPELLINGS
    return named | {f"{name}[]": kind.array for name, kind in named.items() if kind.array_oid}
