"""Working out plain constants without DuckDB.

Apart from the nearest float to a number, only conversions that lose nothing are made here. All else that rounds or
fails is left to DuckDB.
"""

import re
from collections.abc import Callable, Mapping
from datetime import date, datetime, time
from decimal import Context, Decimal
from functools import lru_cache
from typing import Any

import numpy as np

from rtd.format.types import BINARIES, FLOATS, TEXTS, TIMESTAMPS, DataType
from rtd.sql.writing.tokens import Kind, Token, Tokens, spelled, words

Bindings = Mapping[str, object]
"""The values of a statement's parameters, by the names that they have among its tokens."""

NOT_PLAIN: Any = object()
"""Stands for a value that only DuckDB can work out."""

# No column has a default, so DEFAULT is null.
_WORDS = {"NULL": None, "DEFAULT": None, "TRUE": True, "FALSE": False}
_INTEGER_LIMITS = {"TINYINT": 2**7, "SMALLINT": 2**15, "INT": 2**31, "BIGINT": 2**63}
_FLOAT_MAX = 3 * 10**38
_WIDE = Context(prec=80)
_CAST_ROOTS = {
    **{root: root for root in (*_INTEGER_LIMITS, *FLOATS, "BOOLEAN", "DATE", "TIME", "TIMESTAMP")},
    "INTEGER": "INT",
    "TEXT": "STRING",
    "VARCHAR": "STRING",
    "BLOB": "BYTES",
    "TIMESTAMPTZ": "TIMESTAMP_LTZ",
}
_INTEGER = re.compile(r"-?[0-9]{1,38}")
_FRACTION = re.compile(r"-?(?=.{3,39}$)[0-9]+\.[0-9]+")
_EXPONENTIAL = re.compile(r"-?[0-9]{1,20}(\.[0-9]{1,20})?[eE][+-]?[0-9]{1,2}")
_TIME = re.compile(r"[012][0-9]:[0-9]{2}:[0-9]{2}(\.[0-9]{1,6})?")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_TIMESTAMP = re.compile(f"{_DATE.pattern}[ T]{_TIME.pattern}([+-][01][0-9]:[0-5][0-9])?")


def constant(tokens: Tokens, bindings: Bindings) -> Any:
    """The value of a literal or a parameter, with any casts around it, or else `NOT_PLAIN`."""
    if len(tokens) == 1:
        return _single(tokens[0], bindings)
    match tokens:
        case [Token(word="-"), Token(kind=Kind.NUMBER) as number]:
            value = _number(f"-{number.text}")
            return NOT_PLAIN if value == 0 else value
        case [Token(word="CAST"), Token(word="(", inner=inner)] if "AS" in (found := words(inner)):
            at = found.index("AS")
            return _cast(constant(inner[:at], bindings), spelled(inner[at + 1 :]))
        case [value, Token(word="::"), Token(kind=Kind.WORD)] | [value, Token(word="::"), _, Token(word="(")]:
            return _cast(_single(value, bindings), spelled(tokens[2:]))
        case [Token(word="DATE" | "TIMESTAMP" | "TIMESTAMPTZ" as name), Token(kind=Kind.STRING) as value]:
            return _cast(_single(value, bindings), name)
    return NOT_PLAIN


def exactly(value: Any, kind: DataType) -> Any:
    """The same value as one of this type, or else `NOT_PLAIN`."""
    if value is None:
        return None
    if type(value) is str and kind.root not in TEXTS:
        value = _read(value, kind)
    converter = _CONVERTERS.get(kind.root)
    return converter(value, kind) if converter else NOT_PLAIN


def _single(token: Token, bindings: Bindings) -> Any:
    if token.kind is Kind.PARAMETER:
        return bindings[token.text[1:]]
    if token.kind is Kind.NUMBER:
        return _number(token.text)
    if token.word == "(":
        return constant(token.inner, bindings)
    string = token.string
    return _WORDS.get(token.word, NOT_PLAIN) if string is None else string


def _number(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FRACTION.fullmatch(text):
        return Decimal(text)
    return float(text) if _EXPONENTIAL.fullmatch(text) else NOT_PLAIN


def _cast(value: Any, type_name: str) -> Any:
    kind = _cast_type(type_name[:40])
    return NOT_PLAIN if kind is None else exactly(value, kind)


@lru_cache(256)
def _cast_type(name: str) -> DataType | None:
    if sized := re.fullmatch(r"DECIMAL\(([1-9]|[12][0-9]|3[0-8]), ?([0-9]{1,2})\)", name.upper()):
        precision, scale = map(int, sized.groups())
        return DataType("DECIMAL", precision=precision, scale=scale) if scale <= precision else None
    root = _CAST_ROOTS.get(name.upper())
    return DataType(root, precision=6 if root in (*TIMESTAMPS, "TIME") else 0) if root else None


def _read(text: str, kind: DataType) -> Any:
    if kind.root == "BOOLEAN":
        return {"true": True, "false": False}.get(text.lower(), NOT_PLAIN)
    try:
        if kind.root == "TIME":
            return time.fromisoformat(text) if _TIME.fullmatch(text) else NOT_PLAIN
        if kind.root == "DATE":
            return date.fromisoformat(text) if _DATE.fullmatch(text) else NOT_PLAIN
        if kind.root in TIMESTAMPS:
            return datetime.fromisoformat(text) if _TIMESTAMP.fullmatch(text) else NOT_PLAIN
    except ValueError:  # DuckDB says what is wrong with it.
        return NOT_PLAIN
    number = _number(text)
    return NOT_PLAIN if number == 0 and text.startswith("-") else number


def _integer(value: Any, kind: DataType) -> Any:
    limit = _INTEGER_LIMITS[kind.root]
    return value if type(value) is int and -limit <= value < limit else NOT_PLAIN


def _float(value: Any, kind: DataType) -> Any:
    if type(value) is float and kind.root == "DOUBLE":
        return value
    is_number = type(value) in (int, float) or (type(value) is Decimal and value.is_finite())
    if not is_number or not -_FLOAT_MAX < value < _FLOAT_MAX:
        return NOT_PLAIN
    return float(np.float32(float(value))) if kind.root == "FLOAT" else float(value)


def _decimal(value: Any, kind: DataType) -> Any:
    limit = 10 ** (kind.precision - kind.scale)
    is_number = type(value) is int or (type(value) is Decimal and value.is_finite())
    if not is_number or not -limit < value < limit:
        return NOT_PLAIN
    scaled = _WIDE.quantize(Decimal(value), Decimal(1).scaleb(-kind.scale))
    return scaled if scaled == value else NOT_PLAIN


def _sized(wanted: type[str] | type[bytes]) -> Callable[[Any, DataType], Any]:
    def convert(value: Any, kind: DataType) -> Any:
        return value if type(value) is wanted and not 0 < kind.precision < len(value) else NOT_PLAIN

    return convert


def _timestamp(value: Any, kind: DataType) -> Any:
    if type(value) is not datetime or (value.utcoffset() is None) != (kind.root == "TIMESTAMP"):
        return NOT_PLAIN
    return NOT_PLAIN if value.microsecond % 10 ** max(0, 6 - kind.precision) else value


def _time(value: Any, kind: DataType) -> Any:
    is_exact = type(value) is time and not value.tzinfo and not value.microsecond % 10 ** (6 - min(kind.precision, 3))
    return value if is_exact else NOT_PLAIN


_CONVERTERS: dict[str, Callable[[Any, DataType], Any]] = {
    **dict.fromkeys(_INTEGER_LIMITS, _integer),
    **dict.fromkeys(FLOATS, _float),
    **dict.fromkeys(TEXTS, _sized(str)),
    **dict.fromkeys(BINARIES, _sized(bytes)),
    **dict.fromkeys(TIMESTAMPS, _timestamp),
    "DECIMAL": _decimal,
    "TIME": _time,
    "BOOLEAN": lambda value, _: value if type(value) is bool else NOT_PLAIN,
    "DATE": lambda value, _: value if type(value) is date else NOT_PLAIN,
}
