"""The macros that rewritten queries call, in DuckDB's dialect. An error's text starts with its SQLSTATE."""

from collections.abc import Iterable
from functools import reduce

from rtd.pgwire import types
from rtd.pgwire.catalog.identifiers import LOOSE_PART, PART, SEPARATOR, TYPE_SPELLINGS, qualified
from rtd.pgwire.catalog.lookups import COLUMNS_PER_OID
from rtd.pgwire.catalog.pg_types import is_array
from rtd.pgwire.types import BY_OID
from rtd.sql.names import quote

PREFIX = "catalog_"


def _string(text: str) -> str:
    return quote(text, "'")


def _list(texts: Iterable[object]) -> str:
    """One constant is quicker for DuckDB to bind than a list of many."""
    return f"string_split({_string(','.join(map(str, texts)))}, ',')"


def _type_in(*kinds: types.PgType) -> str:
    return f"kind IN ({', '.join(f'{kind.oid}, {kind.array_oid}' for kind in kinds)})"


_TIMES = (types.TIME, types.TIMETZ, types.TIMESTAMP, types.TIMESTAMPTZ)
_SCALAR_NAMES = [kind.sql_name.removesuffix("[]") for kind in BY_OID.values()]
_ARRAY_OIDS = [kind.oid for kind in BY_OID.values() if is_array(kind)]
_TYPE_KEY = reduce(
    lambda key, spelling: f"regexp_replace({key}, {_string(spelling[0])}, {_string(spelling[1])}, 'g')",
    TYPE_SPELLINGS,
    "catalog_folded(x)",
)
_SIZE_UNITS = " ".join(
    f"WHEN abs(x) < {1024**power * 10239 + 1024**power // 2} "
    f"THEN (sign(x) * ((abs(x) + {1024**power // 2}) // {1024**power})) || ' {unit}'"
    for power, unit in enumerate(("kB", "MB", "GB", "TB", "PB"), start=1)
)

_DEFINITIONS = {
    "folded(x)": "translate(x, 'ABCDEFGHIJKLMNOPQRSTUVWXYZ', 'abcdefghijklmnopqrstuvwxyz')",
    "unquoted(parts)": """
        list_transform(parts, lambda part:
            CASE WHEN starts_with(part, '"') THEN replace(part[2:-2], '""', '"') ELSE catalog_folded(part) END)""",
    "parse_ident(x, is_strict)": f"""
        CASE WHEN NOT regexp_matches(x, '^{qualified(PART)}' || CASE WHEN is_strict THEN '$' ELSE '' END)
        THEN error('22023: string is not a valid identifier: "' || x || '"')
        ELSE catalog_unquoted(regexp_extract_all(regexp_extract(x, '^{qualified(PART)}'), '{PART}')) END""",
    "name_key(x)": f"""
        CASE WHEN regexp_full_match(x, '{qualified(LOOSE_PART)}') THEN list_aggregate(
            catalog_unquoted(regexp_extract_all(x, '{LOOSE_PART}')), 'string_agg', chr({ord(SEPARATOR)})) END""",
    "type_key(x)": _TYPE_KEY,
    "column_key(oid, number)": f"oid::BIGINT * {COLUMNS_PER_OID} + number",
    "index_key(oid, number, is_pretty)": """
        catalog_column_key(oid, CASE WHEN number = 0 AND is_pretty THEN -1 ELSE number END)""",
    "written_oid(x)": "CASE WHEN x = '-' THEN 0::UINTEGER WHEN regexp_full_match(x, '[0-9]+') THEN x::UINTEGER END",
    "oid(found, x, message)": "coalesce(catalog_written_oid(x), found, error(replace(message, '%s', x)))",
    "setting(found, name, may_be_missing)": """
        CASE WHEN found IS NOT NULL OR may_be_missing THEN found
        ELSE error('42704: unrecognized configuration parameter "' || name || '"') END""",
    "unknown_user(oid)": "'unknown (OID=' || oid || ')'",
    "nameless(oid)": "CASE WHEN oid = 0 THEN '-' ELSE oid::VARCHAR END",
    "scalar_name(kind)": f"{_list(_SCALAR_NAMES)}[list_position({_list(BY_OID)}, kind::VARCHAR)]",
    "format_type(kind, modifier)": f"""
        CASE WHEN kind = 0 THEN '-' WHEN kind IS NOT NULL THEN coalesce(
            CASE WHEN modifier < 0 AND {_type_in(types.BPCHAR)} THEN 'bpchar'
            WHEN modifier >= 4 AND {_type_in(types.NUMERIC)}
                THEN 'numeric(' || ((modifier - 4) >> 16) || ',' || ((modifier - 4) & 2047) || ')'
            ELSE regexp_replace(catalog_scalar_name(kind), '( with.*)?$', CASE
                WHEN modifier > 4 AND {_type_in(types.BPCHAR, types.VARCHAR)} THEN '(' || (modifier - 4) || ')'
                WHEN modifier >= 0 AND {_type_in(*_TIMES)} THEN '(' || modifier || ')' ELSE '' END || '\\1') END,
            '???') || CASE WHEN list_contains({_list(_ARRAY_OIDS)}, kind::VARCHAR) THEN '[]' ELSE '' END END""",
    "size_pretty(x)": f"CASE WHEN abs(x) < 10240 THEN x || ' bytes' {_SIZE_UNITS} END",
    "listed(x)": r"regexp_split_to_array(upper(trim(x)), '\s*,\s*')",
    "has_privilege(held, asked, known)": """
        CASE WHEN NOT list_has_all(
            string_split(known, ' '), catalog_listed(regexp_replace(asked, ' WITH (GRANT|ADMIN) OPTION', '', 'gi')))
        THEN error('22023: unrecognized privilege type: "' || asked || '"')
        ELSE list_has_any(held, catalog_listed(asked)) END""",
    "has_column(names, x)": """
        CASE WHEN list_contains(names, x) OR catalog_written_oid(x) BETWEEN 1 AND len(names) THEN true
        WHEN names IS NOT NULL AND catalog_written_oid(x) IS NULL
        THEN error('42703: column "' || x || '" does not exist') END""",
}

MACROS = tuple(f"CREATE MACRO {PREFIX}{head} AS ({body.strip()})" for head, body in _DEFINITIONS.items())
