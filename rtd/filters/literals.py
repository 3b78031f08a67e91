"""Literals. They stay exact until they meet an operand, whose type says how to read them."""

import math
import re
from dataclasses import dataclass
from datetime import UTC
from decimal import Decimal
from enum import StrEnum
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from rtd.datetimes import DAY_S, EPOCH, SECOND, parse_datetime, parse_time
from rtd.errors import InvalidInputError, TooLargeError
from rtd.filters.nodes import Constant, Node, array_of, truth
from rtd.format.types import TICKS_PER_SECOND, Stored, stored_type

DIGITS_MAX = 76
_NUMBER_LENGTH_MAX = 400

_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.ASCII | re.IGNORECASE)
_NOT_FINITE = re.compile(r"[+-]?(?:nan|inf|infinity)", re.ASCII | re.IGNORECASE)


class MismatchError(InvalidInputError):
    """A value's type does not suit its place. The binder adds the names of the columns around it."""


class Family(StrEnum):
    """Types whose values can be compared with each other."""

    NULL = "NULL"
    BOOLEAN = "a boolean"
    NUMBER = "a number"
    TEXT = "a string"
    BYTES = "a binary string"
    MOMENT = "a date or timestamp"
    TIME = "a time"
    NESTED = "an array, map or row"


@dataclass(frozen=True, slots=True)
class Literal:
    """A number is an int, a Decimal or a float; a moment or a time is a Fraction of seconds.

    `is_double` marks what SQL takes for a DOUBLE, such as `1e-1`, though its digits are kept.
    """

    family: Family
    value: Any = None
    is_double: bool = False

    def __str__(self) -> str:
        return repr(self.value)[:60] if self.family is Family.TEXT else self.family


NULL = Literal(Family.NULL)
Operand = Node | Literal

_OWN_TYPES = {
    Family.TEXT: pa.string(),
    Family.BYTES: pa.binary(),
    Family.MOMENT: pa.timestamp("us"),
    Family.TIME: pa.time32("ms"),
}


def family_of(operand: Operand) -> Family:
    return operand.family if isinstance(operand, Literal) else _family_of_type(operand.type)


@cache
def _family_of_type(kind: pa.DataType) -> Family:
    tests = {
        Family.BOOLEAN: pa.types.is_boolean,
        Family.TEXT: pa.types.is_string,
        Family.BYTES: pa.types.is_binary,
        Family.TIME: pa.types.is_time,
        Family.MOMENT: pa.types.is_temporal,
        Family.NESTED: pa.types.is_nested,
    }
    return next((family for family, test in tests.items() if test(kind)), Family.NUMBER)


def number(text: str) -> Literal:
    if len(text) > _NUMBER_LENGTH_MAX:
        raise TooLargeError(f"a number is longer than the limit of {_NUMBER_LENGTH_MAX} characters")
    if found := _NUMBER.fullmatch(text):
        is_whole = text.lstrip("+-").isdigit()
        return Literal(Family.NUMBER, int(text) if is_whole else Decimal(text), is_double=bool(found[1]))
    if _NOT_FINITE.fullmatch(text):
        return Literal(Family.NUMBER, float(text))
    raise MismatchError(f"{text[:60]!r} is not a number")


def read_as(literal: Literal, family: Family) -> Literal:
    """The literal as a member of a family. Only a string can be read as another family."""
    if literal.family in (family, Family.NULL):
        return literal
    if literal.family is Family.TEXT:
        text = literal.value.strip()
        if family is Family.NUMBER:
            return number(text)
        if family is Family.BYTES:
            return Literal(family, literal.value.encode())
        if family is Family.BOOLEAN and text.lower() in ("true", "false"):
            return Literal(family, text.lower() == "true")
        if family in (Family.TIME, Family.MOMENT):
            try:
                return Literal(family, _seconds(text, family))
            except ValueError as error:
                raise MismatchError(f"expected {family}, but found {literal}: {error}") from None
    raise MismatchError(f"expected {family}, but found {literal}")


def _seconds(text: str, family: Family) -> Fraction:
    """The exact seconds since midnight, or since 1970. A timestamp without an offset is in UTC."""
    if family is Family.TIME:
        whole, fraction = parse_time(text)
    else:
        moment, fraction = parse_datetime(text)
        whole = (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH.replace(tzinfo=UTC)) // SECOND
    return whole + Fraction(f"0.{fraction}0")


@cache
def tick_of(kind: pa.DataType) -> Fraction:
    """The distance between neighbouring values of an integer, decimal or temporal type."""
    if pa.types.is_decimal(kind):
        return Fraction(1, 10**kind.scale)
    if pa.types.is_date(kind):
        return Fraction(DAY_S)
    return Fraction(1, TICKS_PER_SECOND[kind.unit] if pa.types.is_temporal(kind) else 1)


def neighbours(literal: Literal, kind: pa.DataType) -> tuple[Stored, Stored]:
    """The type's nearest stored values at or below, and at or above, the literal. None where it has none."""
    value = literal.value
    if literal.family not in (Family.NUMBER, Family.MOMENT, Family.TIME):
        return value, value
    if pa.types.is_floating(kind):
        return _float_neighbours(literal, kind)
    is_decimal = pa.types.is_decimal(kind)
    greatest = 10**kind.precision - 1 if is_decimal else 2 ** (kind.bit_width - 1) - 1
    least = -greatest if is_decimal else -greatest - 1
    ticks: int | Fraction
    if isinstance(value, float) and not math.isfinite(value):
        ticks = least - 1 if value < 0 else greatest + 1
    elif isinstance(value, int) and not is_decimal:
        ticks = value
    else:
        ticks = _exact(value) / tick_of(kind)

    def stored(count: int) -> Stored:
        return Decimal(f"{count}e-{kind.scale}") if is_decimal else count

    return (
        stored(min(math.floor(ticks), greatest)) if ticks >= least else None,
        stored(max(math.ceil(ticks), least)) if ticks <= greatest else None,
    )


def _exact(value: int | float | Decimal | Fraction) -> Fraction:
    """A float counts as its shortest spelling, so that 0.1 equals the decimal 0.1."""
    return Fraction(repr(value) if isinstance(value, float) else value)


def _float_neighbours(literal: Literal, kind: pa.DataType) -> tuple[float, float]:
    value = float(Decimal(literal.value))
    if kind == pa.float64():
        return value, value
    with np.errstate(over="ignore", under="ignore"):
        nearest = np.float32(value)
        rounded = float(nearest)
        # As in DuckDB, a plain number is rounded to FLOAT, but a DOUBLE is not.
        if rounded == value or math.isnan(value) or (math.isfinite(rounded) and not literal.is_double):
            return rounded, rounded
        other = float(np.nextafter(nearest, np.float32(math.inf if rounded < value else -math.inf)))
    return min(rounded, other), max(rounded, other)


def cast(literal: Literal, kind: pa.DataType) -> Literal:
    """SQL's CAST: numbers are rounded, half away from zero, and a date drops the time of day."""
    literal = read_as(literal, _family_of_type(kind))
    if pa.types.is_date(kind) and literal.family is Family.MOMENT:
        return Literal(Family.MOMENT, Fraction(literal.value // DAY_S * DAY_S))
    if literal.family is not Family.NUMBER:
        return literal
    below: Any
    above: Any
    below, above = neighbours(Literal(Family.NUMBER, literal.value), kind)
    if pa.types.is_floating(kind) and (below == above or math.isnan(below)):
        return Literal(Family.NUMBER, below, is_double=kind == pa.float64())
    if below is None or above is None or pa.types.is_floating(kind):
        raise InvalidInputError(f"{literal.value} is out of range for the type that it is cast to")
    # This is positive if the value is nearer to the neighbour above.
    lean = 2 * _exact(literal.value) - Fraction(below) - Fraction(above)
    return Literal(Family.NUMBER, above if lean > 0 or (lean == 0 and above > 0) else below)


def decimal_type(precision: int, scale: int) -> pa.DataType:
    if precision > DIGITS_MAX:
        raise TooLargeError(f"exact arithmetic here could need more than the limit of {DIGITS_MAX} digits")
    return (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)


def constant(literal: Literal, kind: pa.DataType | None = None) -> Node:
    """The literal as a node of the given type, which must hold it exactly, or else of its own."""
    if kind is None:
        kind = _own_type(literal)
    literal = read_as(literal, _family_of_type(kind))
    if kind == pa.bool_():
        return truth(literal.value)
    below, above = neighbours(literal, kind)
    if below != above and not pa.types.is_floating(kind):
        raise MismatchError(f"{literal} does not fit the type {kind} of the values beside it")
    return Constant(array_of([below], kind)[0], kind)


def _own_type(literal: Literal) -> pa.DataType:
    value = literal.value
    if literal.family is not Family.NUMBER:
        return _OWN_TYPES.get(literal.family, pa.bool_())
    if literal.is_double or isinstance(value, float):
        return pa.float64() if literal.is_double else pa.float32()
    for kind in (pa.int8(), pa.int16(), pa.int32(), pa.int64()):
        if isinstance(value, int) and abs(value) < 2 ** (kind.bit_width - 1):
            return kind
    whole, _, fraction = f"{Decimal(value):f}".lstrip("-").partition(".")
    return decimal_type(len(whole) + len(fraction), len(fraction))


def literal_of(node: Constant) -> Literal:
    value = node.value.cast(stored_type(node.type)).as_py()
    if value is None:
        return NULL
    if pa.types.is_temporal(node.type):
        value *= tick_of(node.type)
    return Literal(family_of(node), value, is_double=node.type == pa.float64())
