"""Comparisons. One with a literal becomes a test on stored values, which statistics can answer."""

import math
import operator
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rtd.filters.arithmetic import calculate, common_type, converted
from rtd.filters.literals import (
    NULL,
    Family,
    Literal,
    MismatchError,
    Operand,
    constant,
    family_of,
    neighbours,
    read_as,
    tick_of,
)
from rtd.filters.nodes import UNKNOWN, Beyond, IsNull, Node, OneOf, Values, all_of, any_of, call, folded, truth
from rtd.format.types import stored_type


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
    kind = operand.type
    others = [equal(operand, choice) for choice in choices if isinstance(choice, Node)]
    values: set[Any] = set()
    has_null = has_nan = False
    for choice in choices:
        if isinstance(choice, Literal):
            below, above = neighbours(read_as(choice, family), kind)
            has_null |= choice.family is Family.NULL
            has_nan |= _is_nan(below)
            if below == above and below is not None:
                values.add(below)
    if has_null:
        others.append(UNKNOWN)
    if has_nan:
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


def _compare_literals(test: Any, left: Literal, right: Literal) -> Node:
    if NULL in (left, right):
        return UNKNOWN
    family = right.family if left.family is Family.TEXT else left.family
    values = [read_as(literal, family).value for literal in (left, right)]
    if any(isinstance(value, float) for value in values):
        values = [(True, 0) if _is_nan(value) else (False, float(Decimal(value))) for value in values]
    return truth(test(*values))


def _comparable_family(operand: Node) -> Family:
    family = family_of(operand)
    if family is Family.NESTED:
        raise MismatchError(f"{family} cannot be compared; test a member of a row, or use IS NULL")
    return family


def _alike(left: Node, right: Node) -> tuple[Node, Node]:
    family = _comparable_family(left)
    if family is not family_of(right):
        raise MismatchError(f"{family} cannot be compared with {family_of(right)}")
    if left.type == right.type:
        return left, right
    if family is Family.MOMENT:  # As numbers, since a far date overflows a fine timestamp.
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
