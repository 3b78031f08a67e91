"""Comparisons, arithmetic, and the functions of numbers."""

from collections.abc import Sequence
from functools import partial

from rtd.pgwire import types
from rtd.pgwire.dialect import numeric
from rtd.pgwire.dialect.casts import common_type, convert, is_implicit, settled
from rtd.pgwire.dialect.overloads import Rule, undefined
from rtd.pgwire.dialect.typed import FLOATS, INTEGERS, NUMBERS, OPAQUE, TEXTS, UNKNOWN, Value, fill, unsupported
from rtd.pgwire.types import FLOAT4, FLOAT8, NUMERIC, TEXT

COMPARISONS = ("=", "<>", "<", "<=", ">", ">=")
ARITHMETIC = ("+", "-", "*", "/", "%")


def comparable(values: Sequence[Value], symbol: str = "=") -> list[str]:
    """The operands of a comparison. Columns stay bare where DuckDB compares alike, so that filters reach the scan."""
    known = [value for value in values if value.type is not UNKNOWN]
    for value in known:
        first, other = known[0].type, value.type
        is_catalog = first.duckdb == other.duckdb or (types.XID in (first, other) and {first, other} & {*INTEGERS})
        if first is types.JSON or not (is_implicit(first, other) or is_implicit(other, first) or is_catalog):
            raise undefined(symbol, [known[0], value])
        if symbol not in ("=", "<>"):
            ordered(value)
    kinds = {value.type for value in known}
    if kinds <= {*TEXTS}:
        is_padded = kinds - {types.VARCHAR} == {types.BPCHAR}
        untyped = types.BPCHAR if is_padded else kinds.pop() if len(kinds) == 1 and types.VARCHAR not in kinds else TEXT
        typed = [convert(value, untyped) if value.settle or is_padded else value for value in values]
        return [convert(value, TEXT).sql for value in typed]
    if len(kinds) > 1 and kinds <= {*NUMBERS} and kinds & {*FLOATS}:
        return [convert(value, FLOAT8).sql for value in values]
    kind = common_type(known, symbol) if kinds <= {*NUMBERS} else known[0].type
    return [convert(value, kind).sql if value.settle else value.sql for value in values]


def ordered(value: Value) -> Value:
    """A value to sort by. DuckDB would sort JSON by its text, so that 10 came before 9."""
    if value.type is types.JSONB:
        raise unsupported("ordering by jsonb, rather than by the text of ->> or a cast of it,")
    return settled(value)


def is_arithmetic(symbol: str, left: Value, right: Value) -> bool:
    kinds = {left.type, right.type} - {UNKNOWN}
    return symbol in ARITHMETIC and bool(kinds) and (kinds <= {*NUMBERS} or OPAQUE in kinds)


def arithmetic(symbol: str, left: Value, right: Value) -> Value:
    kind = common_type([left, right], symbol) if OPAQUE not in (left.type, right.type) else OPAQUE
    if kind is FLOAT4 and {left.type, right.type} - {FLOAT4, UNKNOWN}:
        kind = FLOAT8
    if symbol == "%" and kind in FLOATS:
        raise undefined(symbol, [left, right])
    left, right = convert(left, kind), convert(right, kind)
    if kind is NUMERIC:
        special = {"*": numeric.multiply, "/": numeric.divide, "%": numeric.remainder}.get(symbol)
        return special(left, right) if special else numeric.add(symbol, left, right)
    return Value(f"({left.sql} {'//' if symbol == '/' and kind in INTEGERS else symbol} {right.sql})", kind)


def _by_floats(template: str, *arguments: Value) -> Value:
    """DuckDB has these functions only for floats."""
    return numeric.from_float(fill(template, *(convert(value, FLOAT8).sql for value in arguments)))


def _power(base: Value, exponent: Value) -> Value:
    """Squares and cubes are common, and can be exact."""
    times = {numeric.resized(str(n), 1, 0).sql: n for n in (2, 3)}.get(exponent.sql)
    if times is None:
        return _by_floats("pow({0}, {1})", base, exponent)
    square = numeric.multiply(base, base)
    return square if times == 2 else numeric.multiply(square, base)


def _whole_quotient(left: Value, right: Value) -> Value:
    whole = numeric.add("-", left, numeric.remainder(left, right))
    return numeric.divide(whole, right, 0)


def _shift_left(bits: int) -> str:
    """Bits that leave on the left are lost, where DuckDB would fail."""
    shifted = f"((CAST({{0}} AS HUGEINT) * (CAST(1 AS HUGEINT) << ({{1}} & {bits - 1})) + {2 ** (bits - 1)})"
    return f"{shifted} & {2**bits - 1}) - {2 ** (bits - 1)}"


_INTEGER_BITS = {"int4": 32, "int8": 64, "int2": 16}
_SAME_FOR_FLOATS = "ceil ceiling floor trunc sign sqrt cbrt ln log10 sin cos tan cot asin acos atan sinh cosh tanh"
_BUCKET = """
    CASE WHEN {3} <= 0 OR {1} = {2} THEN error('2201G: width_bucket needs a count above zero and two different bounds')
    WHEN {0} + {1} + {2} + {3} IS NOT NULL
    THEN greatest(0, least({3} + 1, floor({3} * ({0} - {1}) / ({2} - {1})) + 1)) END"""

RULES: dict[str, Rule] = {
    **{f"{name}(float8) float8": f"{name}({{0}})" for name in _SAME_FOR_FLOATS.split()},
    **{f"abs({kind}) same": "abs({0})" for kind in ("float8", "float4", "numeric", *_INTEGER_BITS)},
    **{f"mod({kind}, {kind})": partial(arithmetic, "%") for kind in (*_INTEGER_BITS, "numeric")},
    **{f"{op}({kind}, {kind}) {kind}": f"({{0}} {op} {{1}})" for kind in _INTEGER_BITS for op in "&|"},
    **{f"#({kind}, {kind}) {kind}": "xor({0}, {1})" for kind in _INTEGER_BITS},
    **{f"~({kind}) {kind}": "(-1 - {0})" for kind in _INTEGER_BITS},
    **{f"<<({kind}, int4) {kind}": _shift_left(bits) for kind, bits in _INTEGER_BITS.items()},
    **{f">>({kind}, int4) {kind}": f"({{0}} >> ({{1}} & {max(n, 32) - 1}))" for kind, n in _INTEGER_BITS.items()},
    **{
        f"{name}({kind}, {kind}) {kind}": f"{name}({{0}}, {{1}})"
        for kind in ("int4", "int8")
        for name in ("gcd", "lcm")
    },
    **{f"{name}(numeric)": partial(numeric.rounded, name) for name in ("round", "trunc", "ceil", "ceiling", "floor")},
    **{f"{name}(numeric, int4)": partial(numeric.rounded, name) for name in ("round", "trunc")},
    **{f"{name}(numeric)": partial(_by_floats, f"{name}({{0}})") for name in ("sqrt", "ln", "exp", "log", "log10")},
    **{f"{name}(float8) float8": f"{name}({{0}})" for name in ("degrees", "radians", "asinh", "acosh", "atanh")},
    "round(float8) float8": "round_even({0}, 0)",
    "sign(numeric)": lambda value: numeric.resized(f"sign({value.sql})", 1, 0),
    "exp(float8) float8": "CASE WHEN isinf({0}) THEN exp({0}) ELSE postgres_finite(exp({0})) END",
    "log(float8) float8": "log10({0})",
    "log(numeric, numeric)": partial(_by_floats, "ln({1}) / ln({0})"),
    "power pow ^(float8, float8) float8": """
        CASE WHEN {0} < 0 AND {1} <> floor({1})
        THEN error('2201F: a negative number raised to a non-integer power yields a complex result')
        WHEN isinf({0}) OR isinf({1}) THEN pow({0}, {1}) ELSE postgres_finite(pow({0}, {1})) END""",
    "power pow ^(numeric, numeric)": _power,
    "div(numeric, numeric)": _whole_quotient,
    "atan2(float8, float8) float8": "atan2({0}, {1})",
    "pi() float8": "pi()",
    "random() float8": "random()",
    "factorial(int8)": lambda value: numeric.resized(f"factorial(CAST({value.sql} AS INTEGER))", 38, 0),
    "trim_scale(numeric)": lambda value: numeric.resized(value.sql, 38, max(value.scale, 18)),
    "width_bucket(element, array) int4": """
        CASE WHEN {0} IS NOT NULL THEN len(list_filter({1}, lambda _bound: _bound <= {0})) END""",
    "min_scale(numeric) int4": "length(rtrim(split_part(CAST({0} AS VARCHAR), '.', 2), '0'))",
    "width_bucket(float8, float8, float8, int4) int4": _BUCKET,
}
