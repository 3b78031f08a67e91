"""Arithmetic that cannot fail on data: exact types widen until any result fits, and dividing by zero gives null."""

from collections.abc import Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from rtd.filters.literals import decimal_type
from rtd.filters.nodes import Node, Values, call

_INTEGER_DIGITS = {8: 3, 16: 5, 32: 10, 64: 19}
_KERNELS = {"+": pc.add, "-": pc.subtract, "*": pc.multiply}


def calculate(operator: str, left: Node, right: Node) -> Node:
    kinds = (left.type, right.type)
    if any(map(pa.types.is_floating, kinds)) or operator == "/":
        kind = common_type(kinds) if any(map(pa.types.is_floating, kinds)) else pa.float64()
        function = {**_KERNELS, "/": _divide, "%": partial(_remainder, kind)}[operator]
        return call(function, kind, converted(left, kind), converted(right, kind))
    if all(map(pa.types.is_integer, kinds)):
        width = max(kind.bit_width for kind in kinds)
        if operator == "%":
            kind = common_type(kinds)
            return call(partial(_remainder, kind), kind, converted(left, kind), converted(right, kind))
        if width < 64:
            kind = {8: pa.int16(), 16: pa.int32(), 32: pa.int64()}[width]
            return call(_KERNELS[operator], kind, converted(left, kind), converted(right, kind))
    return _calculate_decimal(operator, left, right)


def _calculate_decimal(operator: str, left: Node, right: Node) -> Node:
    left_whole, left_scale = _digits(left.type)
    right_whole, right_scale = _digits(right.type)
    if operator == "*":
        scale = left_scale + right_scale
        kind = decimal_type(left_whole + right_whole + scale + 1, scale)
    else:
        scale = left_scale = right_scale = max(left_scale, right_scale)
        kind = decimal_type(max(left_whole, right_whole) + scale + 1, scale)
    sized = pa.decimal256 if pa.types.is_decimal256(kind) else pa.decimal128
    left = converted(left, sized(left_whole + left_scale, left_scale))
    right = converted(right, sized(right_whole + right_scale, right_scale))
    return call(partial(_remainder, kind) if operator == "%" else _KERNELS[operator], kind, left, right)


def absolute(operand: Node) -> Node:
    if pa.types.is_integer(operand.type):  # The least integer has no opposite in its own type.
        operand = converted(operand, pa.int64() if operand.type.bit_width < 64 else pa.decimal128(19, 0))
    return call(pc.abs, operand.type, operand)


def common_type(kinds: Sequence[pa.DataType]) -> pa.DataType:
    """The widest float among numeric types, or else a type that holds all their values exactly."""
    floats = [kind for kind in kinds if pa.types.is_floating(kind)]
    if floats or all(map(pa.types.is_integer, kinds)):
        return max(floats or kinds, key=lambda kind: kind.bit_width)
    whole, scale = map(max, zip(*map(_digits, kinds), strict=True))
    return decimal_type(whole + scale, scale)


def converted(operand: Node, kind: pa.DataType) -> Node:
    return operand if operand.type == kind else call(partial(_convert, kind), kind, operand)


def _digits(kind: pa.DataType) -> tuple[int, int]:
    """How many digits an exact type has before the point, and after it."""
    if pa.types.is_decimal(kind):
        return kind.precision - kind.scale, kind.scale
    return _INTEGER_DIGITS[kind.bit_width], 0


def _convert(kind: pa.DataType, values: Values) -> Values:
    if pa.types.is_decimal(values.type) and pa.types.is_floating(kind):
        # Arrow's direct cast can miss the nearest float, and then the decimal 0.3 would not equal the double 0.3.
        values = pc.cast(values, pa.string())
    return pc.cast(values, kind, safe=False)


def _nonzero(values: Values) -> Values:
    return pc.if_else(pc.equal(values, pa.scalar(0, values.type)), pa.scalar(None, values.type), values)


def _divide(left: Values, right: Values) -> Values:
    return pc.divide(left, _nonzero(right))


def _remainder(kind: pa.DataType, left: Values, right: Values) -> Values:
    return pc.cast(pc.remainder(left, _nonzero(right)), kind)
