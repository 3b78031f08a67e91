"""Comparisons, arithmetic and LIKE, as nodes.

A comparison with a literal becomes a test on stored values, which statistics can answer. So does the fixed start of a
pattern. Arithmetic cannot fail on data: exact types widen until any result fits, and dividing by zero gives null.
"""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from itertools import takewhile
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rtd.errors import InvalidInputError, TooLargeError
from rtd.filters.literals import (
    NULL,
    Family,
    Literal,
    MismatchError,
    Operand,
    constant,
    decimal_type,
    family_of,
    neighbours,
    read_as,
    tick_of,
)
from rtd.filters.nodes import UNKNOWN, Beyond, IsNull, Node, OneOf, Values, all_of, any_of, call, folded, truth
from rtd.format.types import stored_type

PATTERN_LENGTH_MAX = 1000

_KERNELS = {"+": pc.add, "-": pc.subtract, "*": pc.multiply, "/": pc.divide, "%": pc.remainder}
_INTEGER_DIGITS = {8: 3, 16: 5, 32: 10, 64: 19}
_WIDER_INTEGERS = {pa.int8(): pa.int16(), pa.int16(): pa.int32(), pa.int32(): pa.int64()}
# A pattern's pieces are single characters, but for these regular expressions, which stand for its wildcards.
_WILDCARDS = {"%": "(?s:.*)", "_": "(?s:.)"}


def equal(left: Operand, right: Operand) -> Node:
    if isinstance(left, Literal):
        return _compare_literals(operator.eq, left, right) if isinstance(right, Literal) else among(right, [left])
    if isinstance(right, Literal):
        return among(left, [right])
    left, right = _alike(left, right)
    return call(_floats_equal if pa.types.is_floating(left.type) else pc.equal, pa.bool_(), left, right)


def less(left: Operand, right: Operand) -> Node:
    if isinstance(left, Literal):
        if isinstance(right, Literal):
            return _compare_literals(operator.lt, left, right)
        return _beyond(right, left, above=True)
    if isinstance(right, Literal):
        return _beyond(left, right, above=False)
    left, right = _alike(left, right)
    return call(_float_less if pa.types.is_floating(left.type) else pc.less, pa.bool_(), left, right)


def is_null(operand: Operand) -> Node:
    return truth(operand == NULL) if isinstance(operand, Literal) else folded(IsNull(operand))


def not_distinct(left: Operand, right: Operand) -> Node:
    if NULL in (left, right):
        return all_of([is_null(left), is_null(right)])
    both_known = all_of([equal(left, right), is_null(left).negated(), is_null(right).negated()])
    return any_of([both_known, all_of([is_null(left), is_null(right)])])


def among(operand: Operand, choices: Sequence[Operand]) -> Node:
    if isinstance(operand, Literal):
        return any_of([equal(operand, choice) for choice in choices])
    family = _comparable_family(operand)
    literals = [read_as(choice, family) for choice in choices if isinstance(choice, Literal)]
    nearest = [neighbours(literal, operand.type) for literal in literals]
    # A literal that lies between two of the type's values equals none of them.
    values: set[Any] = {below for below, above in nearest if below == above and below is not None}
    others = [equal(operand, choice) for choice in choices if isinstance(choice, Node)]
    if NULL in literals:
        others.append(UNKNOWN)
    if any(_is_nan(below) for below, _ in nearest):  # Only NaN is above infinity.
        others.append(Beyond(operand, math.inf, above=True, inclusive=False))
    return any_of([OneOf(operand, tuple(sorted(values))), *others] if values or not others else others)


def _beyond(operand: Node, literal: Literal, *, above: bool) -> Node:
    literal = read_as(literal, _comparable_family(operand))
    if literal == NULL:
        return UNKNOWN
    floor, ceiling = neighbours(literal, operand.type)
    limit = ceiling if above else floor
    if limit is None or (above and _is_nan(limit)):
        return OneOf(operand, ())
    if _is_nan(limit):
        return Beyond(operand, math.inf, above=False, inclusive=True)
    return Beyond(operand, limit, above, inclusive=floor != ceiling)


def _compare_literals(test: Callable[[Any, Any], bool], left: Literal, right: Literal) -> Node:
    if NULL in (left, right):
        return UNKNOWN
    family = right.family if left.family is Family.TEXT else left.family
    values = [read_as(literal, family).value for literal in (left, right)]
    if any(isinstance(value, float) for value in values):  # As pairs, NaN equals itself and is the greatest.
        values = [(True, 0) if _is_nan(value) else (False, float(Decimal(value))) for value in values]
    return truth(test(*values))


def _comparable_family(operand: Node) -> Family:
    family = family_of(operand)
    if family is Family.NESTED:
        raise MismatchError(f"{family} cannot be compared; test a member of a row, or use IS NULL")
    return family


def _alike(left: Node, right: Node) -> tuple[Node, Node]:
    """Both operands in one type."""
    family = _comparable_family(left)
    if family is not family_of(right):
        raise MismatchError(f"{family} cannot be compared with {family_of(right)}")
    if left.type == right.type:
        return left, right
    if family is Family.MOMENT:  # They are compared as numbers, since a far date overflows a fine timestamp.
        tick = min(tick_of(left.type), tick_of(right.type))
        left, right = (_counted(side, int(tick_of(side.type) / tick)) for side in (left, right))
    kind = common_type([left.type, right.type])
    return converted(left, kind), converted(right, kind)


def _counted(moment: Node, factor: int) -> Node:
    ticks = converted(moment, stored_type(moment.type))
    return ticks if factor == 1 else calculate("*", ticks, constant(Literal(Family.NUMBER, factor)))


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _floats_equal(left: Values, right: Values) -> Values:
    return pc.or_(pc.equal(left, right), pc.and_(pc.is_nan(left), pc.is_nan(right)))


def _float_less(left: Values, right: Values) -> Values:
    return pc.or_(pc.less(left, right), pc.and_not(pc.is_nan(right), pc.is_nan(left)))


def calculate(sign: str, left: Node, right: Node) -> Node:
    """`sign` is one of `+`, `-`, `*`, `/` and `%`."""
    kinds = (left.type, right.type)
    are_integers = all(map(pa.types.is_integer, kinds))
    if any(map(pa.types.is_floating, kinds)) or (are_integers and sign == "%"):
        kind = common_type(kinds)
    elif sign == "/":
        kind = pa.float64()
    elif are_integers and pa.int64() not in kinds:
        kind = _WIDER_INTEGERS[common_type(kinds)]
    else:
        return _calculate_decimal(sign, left, right)
    return call(partial(_apply, sign, kind), kind, converted(left, kind), converted(right, kind))


def _calculate_decimal(sign: str, left: Node, right: Node) -> Node:
    left_whole, left_scale = _digits(left.type)
    right_whole, right_scale = _digits(right.type)
    if sign == "*":
        scale = left_scale + right_scale
        kind = decimal_type(left_whole + right_whole + scale + 1, scale)
    else:
        left_scale = max(left_scale, right_scale)
        right_scale = left_scale
        kind = decimal_type(max(left_whole, right_whole) + left_scale + 1, left_scale)
    sized = pa.decimal256 if pa.types.is_decimal256(kind) else pa.decimal128
    left = converted(left, sized(left_whole + left_scale, left_scale))
    right = converted(right, sized(right_whole + right_scale, right_scale))
    return call(partial(_apply, sign, kind), kind, left, right)


def _apply(sign: str, kind: pa.DataType, left: Values, right: Values) -> Values:
    if sign in "/%":
        right = pc.if_else(pc.equal(right, pa.scalar(0, right.type)), pa.scalar(None, right.type), right)
    result = _KERNELS[sign](left, right)
    return result.cast(kind) if sign == "%" else result  # Arrow gives the remainder of decimals another precision.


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


def like(operand: Node, pattern: str, escape: str, *, ignore_case: bool) -> Node:
    """This builds its own regular expression, since `pc.match_like` is wrong for some patterns with a backslash.

    It finds no text that ends with one, for example. Nor does it take any other escape character.
    """
    pieces = _split(pattern, escape)
    if ignore_case:
        operand = call(pc.utf8_lower, pa.string(), operand)
        pieces = pc.utf8_lower(pa.array(pieces, pa.string())).to_pylist()
    prefix = "".join(takewhile(lambda piece: len(piece) == 1, pieces))
    rest = set(pieces[len(prefix) :])
    if not rest:
        return folded(OneOf(operand, (prefix,)))
    anything = _WILDCARDS["%"]
    if rest == {anything}:
        return starts_with(operand, prefix)
    regex = "".join(rf"\x{{{ord(piece):x}}}" if len(piece) == 1 else piece for piece in pieces)
    # Without needless anchors, RE2 can skip ahead and stop early.
    regex = rf"\A{regex}\z".removeprefix(rf"\A{anything}").removesuffix(rf"{anything}\z")
    matches = call(partial(pc.match_substring_regex, pattern=regex), pa.bool_(), operand)
    return all_of([starts_with(operand, prefix), matches]) if prefix and not ignore_case else matches


def starts_with(operand: Node, prefix: str) -> Node:
    """The range from the prefix up to the first text beyond it."""
    terms = [Beyond(operand, prefix, above=True, inclusive=True)]
    if stem := prefix.rstrip(chr(sys.maxunicode)):
        following = 0xE000 if stem[-1] == "\ud7ff" else ord(stem[-1]) + 1  # Surrogates are no characters.
        terms.append(Beyond(operand, stem[:-1] + chr(following), above=False, inclusive=False))
    return all_of(map(folded, terms))


def _split(pattern: str, escape: str) -> list[str]:
    """One piece for each wildcard, and for each character to match."""
    if len(pattern) > PATTERN_LENGTH_MAX:
        raise TooLargeError(f"a LIKE pattern is longer than the limit of {PATTERN_LENGTH_MAX} characters")
    if len(escape) > 1:
        raise InvalidInputError("ESCAPE takes one character")
    pieces = []
    characters = iter(pattern)
    for character in characters:
        if character != escape:
            pieces.append(_WILDCARDS.get(character, character))
        elif escaped := next(characters, None):
            pieces.append(escaped)
        else:
            raise InvalidInputError(f"the LIKE pattern {pattern[:60]!r} ends with its escape character")
    return pieces
