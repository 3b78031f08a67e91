"""From the JSON in which clients read a map, a row or a nested array, back to such a value.

DuckDB's own cast would keep base64 as the bytes, pass decimals through floats, and refuse a map's pairs.
"""

from rtd.format.types import BINARIES, DataType, Field
from rtd.pgwire.dialect.casts import convert
from rtd.pgwire.dialect.typed import OPAQUE, Value, string
from rtd.pgwire.types import JSON, TEXT, column_of
from rtd.sql.names import quote

_STRING_OR_NUMBER = string(r'"((?:[^"\\]|\\.)*)"|(-?[0-9][-+.0-9eE]*)')
_COUNT = DataType("INT")


def from_json(value: Value, kind: DataType) -> Value:
    """Numbers are put in quotes first, so that they keep all of their digits."""
    quoted = f"""regexp_replace({convert(value, JSON).sql}, {_STRING_OR_NUMBER}, '"\\1\\2"', 'g')"""
    return Value(_with(f"CAST({quoted} AS JSON)", "_json", _read("_json", kind)), OPAQUE)


def _read(json: str, kind: DataType) -> str:
    """`json` may be repeated, so it has to be short."""
    inner = [child.type for child in kind.children]
    match kind.root:
        case "ARRAY":
            return f"list_transform(CAST({json} AS JSON[]), lambda _json: {_read('_json', inner[0])})"
        case "MAP" | "MULTISET":
            key = _read("_pair[1]", inner[0])
            item = _read("_pair[2]", inner[1] if kind.root == "MAP" else _COUNT)
            entry = f"CASE WHEN len(_pair) = 2 THEN ({key}, {item}) ELSE {_refusal('a pair', 'to_json(_pair)')} END"
            return f"map_from_entries(list_transform({_pairs(json)}, lambda _pair: {entry}))"
        case "ROW":
            shape = ", ".join(f"{quote(child.name)} JSON" for child in kind.children)
            members = ", ".join(
                f"{quote(child.name)} := {_read(f'struct_extract(_row, {string(child.name)})', child.type)}"
                for child in kind.children
            )
            row = f"CASE WHEN _row IS NOT NULL THEN struct_pack({members}) END"
            return _with(f"CAST({json} AS STRUCT({shape}))", "_row", row)
    return _scalar(json, kind)


def _scalar(json: str, kind: DataType) -> str:
    is_nested = f"json_type({json}) IN ('ARRAY', 'OBJECT')"
    text = f"(CASE WHEN {is_nested} THEN {_refusal('a single value', json)} ELSE json_extract_string({json}, '$') END)"
    if kind.root in BINARIES:
        return f"from_base64({text})"
    if kind.root == "DECIMAL":
        return f"CAST({text} AS DECIMAL({kind.precision}, {kind.scale}))"
    return convert(Value(text, TEXT), column_of(Field(-1, "", kind).arrow).type).sql


def _pairs(json: str) -> str:
    entries = f"map_entries(CAST({json} AS MAP(VARCHAR, JSON)))"
    of_object = f"list_transform({entries}, lambda _entry: [to_json(_entry.key), _entry.value])"
    return f"CASE WHEN json_type({json}) = 'ARRAY' THEN CAST({json} AS JSON[][]) ELSE {of_object} END"


def _with(value: str, name: str, body: str) -> str:
    return f"invoke(lambda {name}: {body}, {value})"


def _refusal(wanted: str, json: str) -> str:
    return f"error('invalid input syntax for a nested value: expected {wanted}, but got ' || left({json}, 80))"
