"""Functions and operators of arrays and JSON, and the functions that give sets of rows."""

from collections.abc import Callable, Sequence
from functools import partial

from rtd.pgwire import types
from rtd.pgwire.dialect import numeric, strings
from rtd.pgwire.dialect.casts import convert, element_of, joined, list_of, printed, unify
from rtd.pgwire.dialect.overloads import Overloads, Rule
from rtd.pgwire.dialect.typed import FLOATS, INTEGERS, JSONS, OPAQUE, Value, fill, unsupported
from rtd.pgwire.types import INT4, JSON, JSONB, TEXT, PgType
from rtd.sql.statement import StatementError

Lists = dict[str, Value]
"""The columns of a set of rows by name, each as one list. The values have the types of the lists' elements."""

_ISO_MOMENT = "replace(CAST({0} AS VARCHAR), ' ', 'T')"
_JSON_TEXTS = {
    types.TIMESTAMP: _ISO_MOMENT,
    types.TIMESTAMPTZ: rf"regexp_replace({_ISO_MOMENT}, '([-+]\d\d)$', '\1:00')",
}
_AT_PATH = "postgres_json_at({0}, {1})"
_TEXT_AT_PATH = f"json_extract_string({_AT_PATH}, '$')"
_JSON_KIND = """
    CASE json_type({0}) WHEN 'OBJECT' THEN 'object' WHEN 'ARRAY' THEN 'array' WHEN 'VARCHAR' THEN 'string'
    WHEN 'BOOLEAN' THEN 'boolean' WHEN 'NULL' THEN 'null' ELSE left('number' || json_type({0}), 6) END"""
_HAS_KEY = """
    CASE json_type({0}) WHEN 'OBJECT' THEN list_contains(json_keys({0}), KEY)
    WHEN 'ARRAY' THEN list_contains(json_extract({0}, '$[*]'), to_json(KEY)) ELSE {0} = to_json(KEY) END"""


def as_json(value: Value) -> str:
    """The value in a form that DuckDB's JSON functions write as PostgreSQL's would."""
    if value.type in _JSON_TEXTS:
        return fill(_JSON_TEXTS[value.type], value.sql)
    if value.type is types.NUMERIC:
        return f"CAST({printed(value)} AS JSON)"
    if value.type in FLOATS:  # JSON has no number that is not finite.
        return fill("CASE WHEN isfinite({0}) THEN CAST({1} AS JSON) ELSE to_json({1}) END", value.sql, printed(value))
    if value.type.element and (item := as_json(element_of(value, "_item"))) != "_item":
        return f"list_transform({value.sql}, lambda _item: {item})"
    return printed(value) if value.type in (types.BYTEA, types.INTERVAL) else value.sql


def json_value(kind: PgType, sql: str) -> Value:
    return convert(Value(sql, JSON), kind)


def _object(kind: PgType, *values: Value) -> Value:
    if len(values) % 2:
        raise StatementError("argument list must have even number of elements", "22023")
    members = (as_json(value) if at % 2 else printed(value) for at, value in enumerate(values))
    return json_value(kind, f"json_object({', '.join(members)})")


def _at_path(template: str, _: Value, *keys: Value) -> str:
    return template.replace("{1}", f"[{', '.join(f'{{{at + 1}}}' for at in range(len(keys)))}]")


def record_text(fields: Sequence[Value]) -> Value:
    items = (fill("postgres_record_item({0})", printed(field)) for field in fields)
    return Value("concat('(', " + ", ',', ".join(items) + ", ')')", TEXT)


def _checked(shape: str, template: str) -> str:
    failure = f"error('22023: the JSON value is not an {shape}')"
    return f"CASE WHEN json_type({{0}}) <> '{shape.upper()}' THEN {failure} ELSE {template} END"


def _joined(array: Value, _: Value, null_text: Value | None = None) -> str:
    item = printed(element_of(array, "_item"))
    texts = f"list_transform({{0}}, lambda _item: {f'coalesce({item}, {{2}})' if null_text else item})"
    return joined(texts, "{1}")


def _concatenated(*parts: Value) -> Value:
    """Arrays and single elements in a row. A null array counts as empty, but a null element stays."""
    lists = unify([part if part.type.element else list_of(part, f"[{part.sql}]") for part in parts], "ARRAY")
    template = "CASE WHEN {0} IS NOT NULL OR {1} IS NOT NULL THEN list_concat({0}, {1}) END"
    return lists[0].as_sql(fill(template, *(value.sql for value in lists)))


def _bound(end: str, array: Value, dimension: Value) -> str:
    if not dimension.text:  # It is NULL, or a parameter that is not bound yet.
        return "CAST(NULL AS INTEGER)"
    if dimension.text not in ("1", "2"):
        raise unsupported(f"the dimension {dimension.text} of an array")
    size = "len({0})" if dimension.text == "1" else "len(list_extract({0}, 1))"
    first = int(array.type not in types.VECTORS)
    return f"CASE WHEN {size} > 0 THEN { {'lower': first, 'upper': f'{size} + {first - 1}', 'length': size}[end] } END"


def _json_rules(kind: PgType) -> dict[str, Rule]:
    name = kind.name
    return {
        f"->({name}, text) same": "json_extract({0}, postgres_json_key({1}))",
        f"->({name}, int4) same": "json_extract({0}, {1})",
        f"->>({name}, text) text": "json_extract_string({0}, postgres_json_key({1}))",
        f"->>({name}, int4) text": "json_extract_string({0}, {1})",
        f"#>({name}, _text) same": _AT_PATH,
        f"#>>({name}, _text) text": _TEXT_AT_PATH,
        f"{name}_extract_path({name}, text, text...) same": partial(_at_path, _AT_PATH),
        f"{name}_extract_path_text({name}, text, text...) text": partial(_at_path, _TEXT_AT_PATH),
        f"{name}_typeof({name}) text": _JSON_KIND,
        f"{name}_array_length({name}) int4": _checked("array", "json_array_length({0})"),
        f"{name}_strip_nulls({name}) same": "json_strip_nulls({0})",
        f"{name}_build_object(any...)": partial(_object, kind),
        f"{name}_build_array(any...)": lambda *values: json_value(
            kind, f"json_array({', '.join(map(as_json, values))})"
        ),
        f"to_{name}(any)": lambda value: json_value(kind, f"to_json({as_json(value)})"),
    }


_HAS_KEYS = f"list_transform({{1}}, lambda _key: {_HAS_KEY.replace('KEY', '_key')})"
_CONTAINS = "(list_has_all({0}, {1}) AND list_count({1}) = len({1}))"

RULES: dict[str, Rule] = {
    "array_cat ||(array, array)": _concatenated,
    "array_append ||(array, element)": _concatenated,
    "array_prepend ||(element, array)": _concatenated,
    "@>(array, array) bool": _CONTAINS,
    "<@(array, array) bool": _CONTAINS.format("{1}", "{0}"),
    "&&(array, array) bool": "list_has_any({0}, {1})",
    **{f"array_{end}(array, int4!) int4": partial(_bound, end) for end in ("lower", "upper", "length")},
    "cardinality(array) int4": "len({0})",
    "trim_array(array, int4) same": """
        CASE WHEN {1} < 0 OR {1} > len({0}) THEN error('2202E: the array has no ' || {1} || ' elements to trim')
        ELSE list_slice({0}, 1, len({0}) - {1}) END""",
    "array_position(array, element) int4": "list_position({0}, {1})",
    "array_positions(array, element) _int4": """
        CAST(list_filter(range(1, len({0}) + 1), lambda _at: list_extract({0}, _at) IS NOT DISTINCT FROM {1})
        AS INTEGER[])""",
    "array_remove(array, element) same": "list_filter({0}, lambda _item: _item IS DISTINCT FROM {1})",
    "array_replace(array, element, element) same": """
        list_transform({0}, lambda _item: CASE WHEN _item IS DISTINCT FROM {1} THEN _item ELSE {2} END)""",
    "array_to_string(array, text) text": _joined,
    "array_to_string(array, text, text) text": _joined,
    **_json_rules(JSON),
    **_json_rules(JSONB),
    "row_to_json array_to_json(any)": lambda value: Value(f"to_json({as_json(value)})", JSON),
    "?(jsonb, text) bool": _HAS_KEY.replace("KEY", "{1}"),
    "?|(jsonb, _text) bool": f"list_contains({_HAS_KEYS}, true)",
    "?&(jsonb, _text) bool": f"(NOT list_contains({_HAS_KEYS}, false))",
    # DuckDB looks for the part at any depth, so both sides are put under a key that only the top has.
    "@>(jsonb, jsonb) bool": "json_contains(json_object(chr(1), {0}), json_object(chr(1), {1}))",
    "<@(jsonb, jsonb) bool": "json_contains(json_object(chr(1), {1}), json_object(chr(1), {0}))",
}


def _series(start: Value, stop: Value, step: Value | None = None) -> Lists:
    bounds = ", ".join(value.sql for value in (start, stop, step) if value)
    if step and step.type in INTEGERS and step.text == "0":
        raise StatementError("step size cannot equal zero", "22023")
    return {"": start.as_sql(f"generate_series({bounds})")}


def _numeric_series(start: Value, stop: Value, step: Value | None = None) -> Lists:
    step = step or numeric.resized("1", 1, 0)
    last = numeric.rounded("floor", numeric.divide(numeric.add("-", stop, start), step))
    item = numeric.add("+", start, numeric.multiply(numeric.resized("_at", 12, 0), step))
    return {"": item.as_sql(f"list_transform(generate_series(0, CAST({last.sql} AS BIGINT)), lambda _at: {item.sql})")}


def _subscripts(array: Value, dimension: Value) -> Lists:
    ends = (fill(_bound(end, array, dimension), array.sql) for end in ("lower", "upper"))
    return {"": Value(f"generate_series({', '.join(ends)})", INT4)}


def _listed(kind: PgType, name: str, template: str, *arguments: Value) -> Lists:
    return {name: Value(fill(template, *(value.sql for value in arguments)), kind)}


def _members(kind: PgType, document: Value) -> Lists:
    values = f"{'json_extract' if kind in JSONS else 'json_extract_string'}({{0}}, '$.*')"
    return _listed(TEXT, "key", _KEYS, document) | _listed(kind, "value", values, document)


def _expanded(array: Value) -> Lists:
    return {"x": element_of(array, array.sql), "n": Value(f"generate_series(1, len({array.sql}))", INT4)}


def _unnested(*arrays: Value) -> Lists:
    if any(not array.type.element and array.type is not OPAQUE for array in arrays):
        raise StatementError("unnest takes only arrays", "42883")
    return {" " * at: element_of(array, array.sql) for at, array in enumerate(arrays)}


_KEYS = _checked("object", "json_keys({0})")
_ITEMS = _checked("array", "json_extract({0}, '$[*]')")
_ITEM_TEXTS = _checked("array", "json_extract_string({0}, '$[*]')")

SETS = Overloads[Callable[..., Lists]](
    {
        "unnest(any, any...)": _unnested,
        **{f"generate_series({', '.join([kind] * n)})": _series for kind in ("int4", "int8") for n in (2, 3)},
        **{f"generate_series({', '.join(['numeric'] * n)})": _numeric_series for n in (2, 3)},
        **{f"generate_series({kind}, {kind}, interval)": _series for kind in ("timestamptz", "timestamp")},
        "generate_subscripts(array, int4!)": _subscripts,
        "_pg_expandarray(array)": _expanded,
        "string_to_table(text, text)": partial(_listed, TEXT, "", strings.SPLIT),
        "regexp_split_to_table(text, text)": lambda *given: {"": Value(strings.regexp_split(*given).sql, TEXT)},
        "regexp_matches(text, text!)": lambda *arguments: {"": strings.regexp_matches(*arguments)},
        "regexp_matches(text, text!, text!)": lambda *arguments: {"": strings.regexp_matches(*arguments)},
        **{f"{kind.name}_array_elements({kind.name})": partial(_listed, kind, "value", _ITEMS) for kind in JSONS},
        **{
            f"{kind.name}_array_elements_text({kind.name})": partial(_listed, TEXT, "value", _ITEM_TEXTS)
            for kind in JSONS
        },
        **{f"{kind.name}_object_keys({kind.name})": partial(_listed, TEXT, "", _KEYS) for kind in JSONS},
        **{f"{kind.name}_each({kind.name})": partial(_members, kind) for kind in JSONS},
        **{f"{kind.name}_each_text({kind.name})": partial(_members, TEXT) for kind in JSONS},
    }
)
"""A column with a blank name is named after the function or its alias."""
