"""Arithmetic on numerics, which stays exact although DuckDB's decimals have 38 digits and one scale for a column."""

from collections.abc import Iterable, Sequence
from decimal import Decimal

from rtd.pgwire.dialect.typed import DIGITS_MAX, LOOSE_SCALE, Value, fill
from rtd.pgwire.types import NUMERIC
from rtd.sql.statement import StatementError

QUOTIENT_SCALE = 20
_PRODUCT_SCALE_MAX = 24
_DIVISOR_SCALE_MAX = 8
_NARROW_DIGITS = 18


def decimal_type(precision: int, scale: int) -> str:
    return f"DECIMAL({min(precision, DIGITS_MAX)}, {scale})"


def numeric(sql: str, precision: int, scale: int) -> Value:
    return Value(sql, NUMERIC, -1, min(max(precision, scale, 1), DIGITS_MAX), scale)


def resized(sql: str, precision: int, scale: int) -> Value:
    return numeric(f"CAST({sql} AS {decimal_type(max(precision, scale, 1), scale)})", precision, scale)


def digits_of(numbers: Iterable[object]) -> tuple[int, int]:
    """The precision and scale that hold all of these exactly. Lists may nest, and may hold nulls."""
    whole, scale = 1, 0
    for number in numbers:
        if isinstance(number, list):
            inner = digits_of(number)
            whole, scale = max(whole, inner[0] - inner[1]), max(scale, inner[1])
        elif number is not None:
            exact = Decimal(str(number))
            if not isinstance(exponent := exact.as_tuple().exponent, int):
                raise StatementError(f"a numeric cannot be {exact} in rtd; use double precision", "0A000")
            whole, scale = max(whole, exact.adjusted() + 1 if exact else 0), max(scale, -exponent)
    if whole + scale > DIGITS_MAX:
        raise StatementError(f"a numeric has at most {DIGITS_MAX} digits in rtd", "22003")
    return whole + scale, scale


def common_digits(values: Sequence[Value]) -> tuple[int, int]:
    scale = max(value.scale for value in values)
    return min(max(value.precision - value.scale for value in values) + scale, DIGITS_MAX), scale


def from_float(sql: str, digits: int = 15) -> Value:
    """PostgreSQL keeps only those digits of a float that are sure to be right."""
    return resized(f"printf('%.{digits}g', CAST({sql} AS DOUBLE))", DIGITS_MAX, LOOSE_SCALE)


def add(symbol: str, left: Value, right: Value) -> Value:
    precision, scale = common_digits([left, right])
    operands = [
        resized(value.sql, DIGITS_MAX, scale).sql if precision == DIGITS_MAX else value.sql for value in (left, right)
    ]
    return numeric(f"({operands[0]} {symbol} {operands[1]})", precision + 1, scale)


def remainder(left: Value, right: Value) -> Value:
    precision, scale = common_digits([left, right])
    dividend, divisor = (resized(value.sql, precision, scale).sql for value in (left, right))
    return numeric(f"({dividend} % {divisor})", precision, scale)


def multiply(left: Value, right: Value) -> Value:
    precision, scale = left.precision + right.precision, left.scale + right.scale
    if scale <= _PRODUCT_SCALE_MAX or precision <= DIGITS_MAX:
        # DuckDB would rather fail than widen a product beyond 18 digits by itself.
        wide = resized(left.sql, DIGITS_MAX, left.scale) if precision > _NARROW_DIGITS else left
        return numeric(f"({wide.sql} * {right.sql})", precision, scale)
    # The exact product would leave no room ahead of the point, so whole parts and fractions are multiplied apart.
    loose = decimal_type(DIGITS_MAX, LOOSE_SCALE)
    template = (
        "(trunc({0}) * {1} + ({0} % 1) * trunc({1}) + "
        f"CAST(CAST({{0}} % 1 AS DECIMAL(19, 18)) * CAST({{1}} % 1 AS DECIMAL(19, 18)) AS {loose}))"
    )
    return resized(fill(template, f"CAST({left.sql} AS {loose})", f"CAST({right.sql} AS {loose})"), DIGITS_MAX, 18)


def divide(left: Value, right: Value, scale: int = QUOTIENT_SCALE) -> Value:
    """The quotient, rounded where PostgreSQL would round it.

    The whole part and the rest are divided apart, so that the dividend may use all of its digits. That takes a divisor
    of at most 18 digits. With a longer one, the quotient has the 15 digits of a float.
    """
    result = decimal_type(DIGITS_MAX, scale)
    divisor_scale = min(right.scale, _DIVISOR_SCALE_MAX)
    shared = min(max(left.scale, divisor_scale), scale)
    room = DIGITS_MAX - scale - divisor_scale
    dividend = f"CAST({{0}} AS {decimal_type(DIGITS_MAX, shared)})"
    rest = f"({dividend} % CAST({{1}} AS {decimal_type(DIGITS_MAX, shared)}))"
    whole = f"CAST({dividend} - {rest} AS {decimal_type(DIGITS_MAX - divisor_scale, divisor_scale)})"
    divisor = f"CAST({{1}} AS {decimal_type(_NARROW_DIGITS, divisor_scale)})"
    exact = (
        f"CAST(decimal_division({whole}, {divisor}, 0) AS {result}) + "
        f"decimal_division(CAST({rest} AS {decimal_type(room + shared, shared)}), {divisor}, {scale})"
    )
    rough = f"CAST(printf('%.15g', CAST({{0}} AS DOUBLE) / CAST({{1}} AS DOUBLE)) AS {result})"
    fits = f"abs({{1}}) < 1e{_NARROW_DIGITS - divisor_scale} AND {{1}} = round({{1}}, {divisor_scale})"
    is_narrow = right.scale == divisor_scale and right.precision <= _NARROW_DIGITS
    quotient = f"CAST({exact} AS {result})"
    quotient = quotient if is_narrow else f"CASE WHEN {fits} THEN {quotient} ELSE {rough} END"
    least = max((value.scale for value in (left, right) if value.scale < LOOSE_SCALE), default=0)
    steps = " ".join(
        f"WHEN {weight} THEN CAST(round(_quotient, {max(16 - 4 * weight, least)}) AS {result})" for weight in range(5)
    )
    first, second = (f"postgres_magnitude(abs(CAST({slot} AS DOUBLE)))" for slot in ("{0}", "{1}"))
    rounded = f"CASE floor({first} - {second} - 5e-5) {steps} ELSE _quotient END"
    template = f"list_extract(list_transform([{quotient}], lambda _quotient: {rounded}), 1)"
    return numeric(fill(template, left.sql, right.sql), DIGITS_MAX, scale)


def rounded(function: str, value: Value, digits: Value | None = None) -> Value:
    """`round`, `trunc`, `ceil` or `floor`. DuckDB takes only a constant for the digits."""
    wide = resized(value.sql, value.precision + 1, value.scale).sql
    if digits is None:
        return numeric(f"{function}({wide})", value.precision + 1, 0)
    if digits.constant and (text := digits.constant()) is not None:
        scale = min(max(int(text), 0), max(value.scale, LOOSE_SCALE))
        return resized(f"{function}({wide}, {int(text)})", value.precision - value.scale + 1 + scale, scale)
    kind = decimal_type(DIGITS_MAX, value.scale)
    steps = " ".join(f"WHEN {n} THEN CAST({function}({{0}}, {n}) AS {kind})" for n in range(-20, value.scale + 1))
    template = f"CASE WHEN {{1}} IS NOT NULL THEN CASE greatest(least({{1}}, {value.scale}), -20) {steps} END END"
    return numeric(fill(template, wide, digits.sql), DIGITS_MAX, value.scale)
