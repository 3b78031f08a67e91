"""The names of types, and the ways from one type to another: implicit, by assignment, and by a cast."""

import re
from collections.abc import Sequence
from dataclasses import replace

from rtd.pgwire import types
from rtd.pgwire.dialect import numeric
from rtd.pgwire.dialect.typed import (
    DIGITS_MAX,
    FLOATS,
    INTEGERS,
    JSONS,
    LOOSE_SCALE,
    MOMENTS,
    NUMBERS,
    OPAQUE,
    TEXTS,
    UNKNOWN,
    Value,
    array_of,
    fill,
    string,
    unsupported,
    value_of,
)
from rtd.pgwire.types import BOOL, BPCHAR, BYTEA, INTERVAL, NUMERIC, TEXT, TIME, VARCHAR, Column, PgType
from rtd.sql.statement import StatementError

BY_NAME = {
    **{name: kind for kind in types.BY_OID.values() for name in (kind.name, kind.sql_name)},
    "int": types.INT4,
    "float": types.FLOAT8,
    "decimal": NUMERIC,
    "dec": NUMERIC,
    "char": BPCHAR,
    "char varying": VARCHAR,
}

TYPE_NAME = re.compile(
    r'("?\w+"?(?:\s+(?:precision|varying))?)(?:\s*\(\s*(\d+)\s*(?:,\s*(\d+)\s*)?\))?'
    r"(\s+with(?:out)?\s+time\s+zone)?((?:\s*\[\s*\d*\s*\]|\s+array\b)*)",
    re.IGNORECASE,
)

_INTEGER_DIGITS = {types.INT2: 5, types.INT4: 10, types.OID: 10, types.INT8: 19}
_FAMILIES = (NUMBERS, TEXTS, MOMENTS)
_FLOAT4_BITS = 24
_TEXT_OF = {
    types.FLOAT4: "postgres_float_text({0}, 6)",
    types.FLOAT8: "postgres_float_text({0}, 15)",
    BYTEA: "('\\x' || lower(hex({0})))",
    INTERVAL: "postgres_interval_text({0})",
    types.JSONB: "postgres_jsonb_text({0})",
    BOOL: "left(CAST({0} AS VARCHAR), 1)",
}
_FROM_TEXT = {
    **{kind: f"CAST(postgres_integer({{0}}, '{kind.sql_name}') AS {kind.duckdb})" for kind in INTEGERS},
    types.DATE: "CAST(postgres_moment({0}) AS DATE)",
    **{
        # DuckDB cuts off what is finer than a microsecond.
        kind: rf"""(CAST(postgres_moment({{0}}) AS {kind.duckdb})
            + to_microseconds(CAST(regexp_matches(CAST({{0}} AS VARCHAR), '\.\d{{6,6}}[5-9]') AS INTEGER)))"""
        for kind in (types.TIMESTAMP, types.TIMESTAMPTZ)
    },
    BOOL: "postgres_boolean({0})",
    BYTEA: "postgres_bytea({0})",
    types.JSONB: "CAST(json_normalize(CAST({0} AS JSON)) AS JSON)",
}
_OTHER_CASTS = {
    (types.INT4, BOOL): "({0} <> 0)",
    (BOOL, types.INT4): "CAST({0} AS INTEGER)",
    (types.TIMESTAMP, TIME): "CAST({0} AS TIME)",
    (types.TIMESTAMPTZ, TIME): "CAST(CAST({0} AS TIMESTAMP) AS TIME)",
    (TIME, INTERVAL): "to_microseconds(epoch_us({0}))",
    (INTERVAL, TIME): "(CAST('00:00' AS TIME) + {0})",
    (types.JSON, types.JSONB): _FROM_TEXT[types.JSONB],
    (types.JSONB, types.JSON): "{0}",
    (types.JSONB, BOOL): "CAST({0} AS BOOLEAN)",
    **{(types.JSONB, kind): f"CAST(postgres_json_number({{0}}) AS {kind.duckdb})" for kind in (*INTEGERS, *FLOATS)},
    **{(kind, types.TIMETZ): "CAST({0} AS TIMETZ)" for kind in (TIME, types.TIMESTAMPTZ)},
    (types.TIMETZ, TIME): "CAST({0} AS TIME)",
}


def type_named(spelling: re.Match[str]) -> Column | None:
    """The type of a match of `TYPE_NAME`, with its modifier, if it is one of PostgreSQL's that rtd has."""
    name = " ".join((spelling[1] + (spelling[4] or "")).lower().split())
    if (kind := BY_NAME.get(name) or BY_NAME.get(name.strip('"'))) is None:
        return None
    size = int(spelling[2]) if spelling[2] else 1 if name in ("char", "character") else None
    modifier = -1
    if size is not None and kind is types.FLOAT8:
        kind = types.FLOAT4 if size <= _FLOAT4_BITS else kind
    elif size is not None and kind is NUMERIC:
        if not int(spelling[3] or 0) <= size <= DIGITS_MAX or not size:
            raise unsupported(f"{spelling[0]}, whose digits are not between its scale and {DIGITS_MAX},")
        modifier = (size << 16 | int(spelling[3] or 0)) + 4
    elif size is not None:
        modifier = size + 4 if kind in TEXTS else min(size, 6)
    return Column(kind.name, array_of(kind) if spelling[5] else kind, modifier)


def is_implicit(source: PgType, target: PgType) -> bool:
    if source is target or source is UNKNOWN or OPAQUE in (source, target):
        return True
    if source.element and target.element:
        return target not in types.VECTORS and is_implicit(source.element, target.element)
    if (source in (*TEXTS, types.PG_NODE_TREE) and target in TEXTS) or (source in INTEGERS and target is types.OID):
        return True
    return any(source in kinds and target in kinds[kinds.index(source) :] for kinds in (NUMBERS, MOMENTS))


def convert(value: Value, target: PgType) -> Value:
    """The value as a cast to a type without a modifier gives it."""
    source = value.type
    if value.settle:
        return convert(value.settle(target), target)
    if source is target or target is OPAQUE:
        return value
    if target.element:
        return _convert_array(value, target, target.element)
    if target in TEXTS:
        return _to_text(value, target)
    if target is NUMERIC:
        return _to_numeric(value)
    if source is OPAQUE and target in JSONS:
        return Value(f"to_json({value.sql})", target)
    plain = f"CAST({{0}} AS {target.duckdb})"
    if source in TEXTS:
        template = _FROM_TEXT.get(target, plain)
    elif source is NUMERIC and target in FLOATS and value.scale >= LOOSE_SCALE:
        # DuckDB's direct way from a long decimal can miss the nearest float.
        template = f"CAST(CAST({{0}} AS VARCHAR) AS {target.duckdb})"
    elif source is OPAQUE or source.duckdb == target.duckdb != "JSON" or _are_related(source, target):
        template = plain
    elif (template := _OTHER_CASTS.get((source, target), "")) == "":
        raise StatementError(f"cannot cast type {source.sql_name} to {target.sql_name}", "42846")
    constant = value.constant if source in INTEGERS and target in INTEGERS else None
    return Value(fill(template, value.sql), target, constant=constant)


def cast(value: Value, target: Column) -> Value:
    kind, modifier = target.type, target.modifier
    if modifier < 0:
        return replace(convert(value, kind), modifier=-1)
    if kind.element:
        items = convert(value, kind)
        item = cast(element_of(items, "_item"), Column("", kind.element, modifier))
        return value_of(f"list_transform({items.sql}, lambda _item: {item.sql})", target)
    if kind is NUMERIC:
        sized = value_of("", target)
        exact = value if value.type in TEXTS else convert(value, kind)
        return replace(sized, sql=numeric.resized(exact.sql, sized.precision, sized.scale).sql)
    sql = convert(value, kind).sql
    if kind in (VARCHAR, BPCHAR):
        sql = f"left({sql}, {modifier - 4})" if kind is VARCHAR else f"rpad({sql}, {modifier - 4}, ' ')"
    elif kind in (types.TIMESTAMP, types.TIMESTAMPTZ, TIME) and modifier < 6:
        unit = 10 ** (6 - modifier)
        sql = fill(f"({{0}} + to_microseconds({unit // 2} - (microsecond({{0}}) + {unit // 2}) % {unit}))", sql)
    elif kind is INTERVAL:
        raise unsupported("an interval with a precision")
    return Value(sql, kind, modifier)


def assign(value: Value, target: Column) -> Value:
    """The value as it goes into a column. Text that is too long is left for the table to refuse."""
    source, kind = value.type, target.type
    if kind is BPCHAR and source is BPCHAR:  # A table keeps it without the spaces that fill it.
        return convert(value, TEXT)
    if value.settle and (target.modifier < 0 or kind is VARCHAR):
        return convert(value, kind)
    pair = (source.element, kind.element) if source.element and kind.element else (source, kind)
    is_timed = pair in _OTHER_CASTS and TIME in pair
    if not (is_implicit(*pair) or _are_related(*pair) or pair[1] in TEXTS or is_timed):
        message = f'column "{target.name}" is of type {kind.sql_name} but expression is of type {source.sql_name}'
        raise StatementError(message, "42804")
    if source in INTEGERS and kind in INTEGERS and value.constant:
        return value
    return cast(value, target) if kind in (NUMERIC, TIME, *MOMENTS) else convert(value, kind)


def common_type(values: Sequence[Value], construct: str) -> PgType:
    kinds = list(dict.fromkeys(value.type for value in values if value.type is not UNKNOWN))
    if OPAQUE in kinds:
        return OPAQUE
    chosen = kinds[0] if kinds else TEXT
    for kind in kinds[1:]:
        if not is_implicit(kind, chosen) and not is_implicit(chosen, kind):
            raise StatementError(f"{construct} types {chosen.sql_name} and {kind.sql_name} cannot be matched", "42804")
        if not is_implicit(kind, chosen):
            chosen = kind
    return chosen


def unify(values: Sequence[Value], construct: str) -> list[Value]:
    """The values in the one type that the branches of a CASE or a UNION would have."""
    kind = common_type(values, construct)
    if kind is OPAQUE:
        return [Value(convert(value, kind).sql, kind) for value in values]
    modifiers = {value.modifier if value.type is kind else -1 for value in values}
    modifier = modifiers.pop() if len(modifiers) == 1 else -1
    converted = [convert(value, kind) for value in values]
    if NUMERIC not in (kind, kind.element):
        return [value if value.modifier == modifier else replace(value, modifier=modifier) for value in converted]
    # To make room for all whole digits, DuckDB would give up some of the scale.
    precision, scale = numeric.common_digits(converted)
    duckdb = numeric.decimal_type(precision, scale) + ("[]" if kind.element else "")
    texts = [
        value.sql if (value.precision, value.scale) == (precision, scale) else f"CAST({value.sql} AS {duckdb})"
        for value in converted
    ]
    return [Value(sql, kind, modifier, precision, scale) for sql in texts]


def settled(value: Value) -> Value:
    """Where nothing gives a string or a parameter a type, it is text."""
    return convert(value, TEXT) if value.settle else value


def element_of(array: Value, sql: str) -> Value:
    return Value(sql, array.type.element or OPAQUE, -1, array.precision, array.scale)


def list_of(element: Value, sql: str) -> Value:
    return Value(sql, array_of(element.type), -1, element.precision, element.scale)


def printed(value: Value) -> str:
    """The text that a client would be sent, which is also what `concat` and `format` use."""
    kind = (value := settled(value)).type
    if kind in types.VECTORS:
        return f"array_to_string({value.sql}, ' ')"
    if kind.element:
        items = f"list_transform({{0}}, lambda _item: postgres_array_item({printed(element_of(value, '_item'))}))"
        return fill(f"('{{' || {joined(items, string(','))} || '}}')", value.sql)
    if kind is NUMERIC:
        text = f"CAST({numeric.resized(value.sql, DIGITS_MAX, value.scale).sql} AS VARCHAR)"
        return fill("postgres_trim_zeros({0})", text) if value.scale >= LOOSE_SCALE else text
    return value.sql if kind in TEXTS else fill(_TEXT_OF.get(kind, "CAST({0} AS VARCHAR)"), value.sql)


def joined(texts: str, separator: str) -> str:
    """A template that joins a list of texts and skips its nulls. DuckDB's own needs a constant for the separator."""
    prefixed = f"list_transform({texts}, lambda _text: {separator} || _text)"
    return f"substr(list_aggregate(({prefixed} || ['']), 'string_agg', ''), length({separator}) + 1)"


def _are_related(source: PgType, target: PgType) -> bool:
    return any(source in kinds and target in kinds for kinds in _FAMILIES)


def _to_text(value: Value, target: PgType) -> Value:
    if value.type is BPCHAR:
        return Value(f"rtrim({value.sql}, ' ')", target)
    sql = f"CAST({value.sql} AS VARCHAR)" if value.type is BOOL else printed(value)
    if target is types.CHAR:
        return Value(f"left({sql}, 1)", target)
    return Value(sql, target, constant=value.constant if value.type in TEXTS else None)


def _to_numeric(value: Value) -> Value:
    if digits := _INTEGER_DIGITS.get(value.type):
        return numeric.resized(value.sql, len(value.sql) if value.sql.isdigit() else digits, 0)
    if value.type in FLOATS:
        return numeric.from_float(value.sql, 6 if value.type is types.FLOAT4 else 15)
    if value.type is types.JSONB:
        return numeric.resized(fill("postgres_json_number({0})", value.sql), DIGITS_MAX, LOOSE_SCALE)
    if value.type in (*TEXTS, OPAQUE):
        return numeric.resized(f"CAST({value.sql} AS VARCHAR)", DIGITS_MAX, LOOSE_SCALE)
    raise StatementError(f"cannot cast type {value.type.sql_name} to numeric", "42846")


def _convert_array(value: Value, target: PgType, element: PgType) -> Value:
    if value.type in TEXTS:
        return convert(Value(fill("postgres_array_items({0})", value.sql), TEXT.array), target)
    if value.type is not OPAQUE and not value.type.element:
        raise StatementError(f"cannot cast type {value.type.sql_name} to {target.sql_name}", "42846")
    item = convert(element_of(value, "_item"), element)
    return list_of(item, value.sql if item.sql == "_item" else f"list_transform({value.sql}, lambda _item: {item.sql})")
