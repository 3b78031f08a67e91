"""Arithmetic on numerics, which stays exact although DuckDB's decimals have 38 digits and one scale for a column."""

from collections.abc import Iterable, Sequence
from decimal import Decimal

from rtd.pgwire.dialect.typed import DIGITS_MAX, LOOSE_SCALE, Value, fill
from rtd.pgwire.types import NUMERIC
from rtd.sql.statement import StatementError

QUOTIENT_SCALE = 20
SHORT_DIVISOR_DIGITS = 17
_PRODUCT_SCALE_MAX = 24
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
    """The quotient, rounded where PostgreSQL would round it, or at `scale` if that comes first.

    It is worked out on the operands' digits as integers. PostgreSQL gives it 16 to 20 digits, or else the scale of an
    operand, so the types often show that the shifted dividend fits into an integer of 38.
    """
    shift = right.scale - left.scale
    shifted_digits = left.precision + max(left.scale, right.scale) + shift
    is_short = right.precision <= SHORT_DIVISOR_DIGITS and (shifted_digits <= DIGITS_MAX or not right.scale)
    weight = f"postgres_weight(_a * 1e-{left.scale}, _b * 1e-{right.scale})"
    places = f"least(greatest(16 - 4 * {weight}, {_places('_a', left)}, {_places('_b', right)}), {scale})"
    quotient = f"postgres_{'short' if is_short else 'long'}_division(abs(_a), abs(_b), _places + {shift})"
    signed = f"sign(_a) * sign(_b) * {quotient} * postgres_power_of_ten({scale} - _places)"
    digits = f"invoke(lambda _a, _b: invoke(lambda _places: {signed}, {places}), {_digits(left)}, {_digits(right)})"
    return numeric(f"(CAST({digits} AS {decimal_type(DIGITS_MAX, 0)}) * {Decimal(10) ** -scale:f})", DIGITS_MAX, scale)


def _places(digits: str, value: Value) -> str:
    """The scale that PostgreSQL would know the value by, or as much of it as its digits show."""
    if value.scale < LOOSE_SCALE:
        return str(value.scale)
    return f"{value.scale} - length(regexp_extract(CAST({digits} AS VARCHAR), '0*$'))"


def _digits(value: Value) -> str:
    """The integer that is left without the point."""
    if not value.scale:
        return f"CAST({value.sql} AS HUGEINT)"
    exact = resized(value.sql, value.precision, value.scale).sql
    return f"CAST(replace(CAST({exact} AS VARCHAR), '.', '') AS HUGEINT)"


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
