"""Literals and parameters, which take their types from the places where they stand."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal, InvalidOperation
from functools import partial

from sqlglot import exp

from rtd.pgwire import types
from rtd.pgwire.dialect import numeric
from rtd.pgwire.dialect.casts import convert
from rtd.pgwire.dialect.typed import INTEGERS, MOMENTS, OPAQUE, TEXTS, UNKNOWN, Value, string, unsupported
from rtd.pgwire.types import BY_OID, NUMERIC, TEXT, PgType
from rtd.pgwire.values import decode_parameter
from rtd.sql.statement import StatementError

PARAMETERS_MAX = 65_535

# No statement holds a NUL, so this cannot be confused with a user's text.
_MARK = re.compile("\0(\\d+)\0")
_DAYS_FROM_TODAY = {"yesterday": -1, "today": 0, "tomorrow": 1}
# A day that is one of these words alone is left to DuckDB's clock.
_RELATIVE_MOMENT = re.compile(
    r"(?i)(?:yesterday|today|tomorrow)(?:,? +|t)\d|[{,][\s\"]*(?:yesterday|today|tomorrow|now)\b"
)


def null(kind: PgType) -> Value:
    if kind is OPAQUE:
        return Value("NULL", kind)
    return Value(f"CAST(NULL AS {_duckdb_type(kind, 1, 0)})", kind, precision=1, constant=lambda: None)


NULL = Value("NULL", UNKNOWN, constant=lambda: None, settle=null)


def number(text: str) -> Value:
    try:
        exact = Decimal(text)
    except InvalidOperation:
        raise StatementError(f'syntax error at or near "{text}"', "42601") from None
    if text.lstrip("-").isdigit() and -(2**63) <= exact < 2**63:
        whole = int(exact)
        kind = types.INT4 if -(2**31) <= whole < 2**31 else types.INT8
        sql = str(whole) if whole >= 0 else f"CAST({whole} AS {kind.duckdb})"
        return Value(sql, kind, constant=lambda: text)
    if not -37 < exact.adjusted() < 38:
        # No decimal holds it, and it is nearly always meant for a float.
        return Value(f"CAST({string(text)} AS DOUBLE)", types.FLOAT8)
    return numeric.resized(string(f"{exact:f}"), *numeric.digits_of([exact]))


def literal(text: str, time_zone: str) -> Value:
    return Value(string(text), UNKNOWN, constant=lambda: text, settle=partial(_read, text, time_zone))


def _read(text: str, time_zone: str, kind: PgType) -> Value:
    """A string is read as a parameter in text would be."""
    if kind in TEXTS or kind is OPAQUE:
        return Value(string(text[:1] if kind is types.CHAR else text), kind, constant=lambda: text)
    if kind in (*MOMENTS, types.TIME, types.TIMETZ) and (word := text.strip().lower()) in ("now", *_DAYS_FROM_TODAY):
        today = Value(f"(current_date + {_DAYS_FROM_TODAY.get(word)})", types.DATE)
        return convert(Value("now()", types.TIMESTAMPTZ) if word == "now" else today, kind)
    if kind is types.JSONB:
        return convert(_read(text, time_zone, types.JSON), kind)
    decoded = decode_parameter(text.encode(), kind, False, time_zone)
    value = _typed(_spelled(decoded), kind, decoded)
    return replace(value, constant=lambda: str(decoded)) if kind in INTEGERS else value


def is_read_by_the_clock(tree: exp.Expr) -> bool:
    """Whether a string such as `today 09:00` may become a constant that is right only for now."""
    return any(node.is_string and _RELATIVE_MOMENT.search(node.name) for node in tree.find_all(exp.Literal))


def _spelled(decoded: object) -> str:
    match decoded:
        case None:
            return "NULL"
        case list():
            return f"[{', '.join(map(_spelled, decoded))}]"
        case bytes():
            return f"unhex('{decoded.hex()}')"
        case Decimal():
            return string(f"{decoded:f}")
        case timedelta():
            return string(f"{decoded.days} days {decoded.seconds} seconds {decoded.microseconds} microseconds")
    return string(str(decoded))


def _typed(sql: str, kind: PgType, decoded: object) -> Value:
    precision, scale = numeric.digits_of([decoded]) if NUMERIC in (kind, kind.element) else (1, 0)
    duckdb = _duckdb_type(kind, precision, scale) + "[]" * max(_dimensions(decoded) - 1, 0)
    return Value(f"CAST({sql} AS {duckdb})", kind, -1, precision, scale)


def _duckdb_type(kind: PgType, precision: int, scale: int) -> str:
    return kind.duckdb.replace("DECIMAL", numeric.decimal_type(precision, scale))


def _dimensions(decoded: object) -> int:
    return 1 + _dimensions(decoded[0] if decoded else None) if isinstance(decoded, list) else 0


def shape_of(value: object) -> object:
    """All that the cast around a bound value depends on."""
    innermost = value
    while isinstance(innermost, list):
        innermost = next((item for item in innermost if item is not None), None)
    return numeric.digits_of([value]) if isinstance(innermost, Decimal) else (1, 0), max(_dimensions(value), 1)


class Parameters:
    """The parameters of one statement while it is translated. Each keeps the first type that it is given.

    `values` is empty until they are bound. A translation holds only for values with the same shapes at the positions
    in `shaped`, and for the very same values at those in `read`, such as the format of `to_char`.
    """

    def __init__(self, declared: Sequence[int], values: Sequence[object]) -> None:
        self._values = values
        self._types = [BY_OID.get(oid) for oid in declared]
        self.shaped: set[int] = set()
        self.read: set[int] = set()
        if strange := [oid for oid in declared if oid not in (0, UNKNOWN.oid) and oid not in BY_OID]:
            raise unsupported(f"a parameter of the type with OID {strange[0]}")

    @property
    def types(self) -> list[PgType]:
        return [kind or TEXT for kind in self._types]

    def value(self, name: str) -> Value:
        if not name.isdigit() or len(name) > 5 or not 1 <= int(name) <= PARAMETERS_MAX:
            raise StatementError(f"there is no parameter ${name}", "42P02")
        at = int(name) - 1
        self._types += [None] * (at + 1 - len(self._types))
        if kind := self._types[at]:
            return self._settle(at, kind)
        return Value(f"\0{at}\0", UNKNOWN, settle=partial(self._settle, at))

    def number(self, sql: str) -> tuple[str, list[int]]:
        """The finished text, and the positions of the values that it takes. DuckDB allows no gaps among them."""
        used = sorted(set(map(int, _MARK.findall(sql))))
        numbers = {at: f"${number}" for number, at in enumerate(used, start=1)}
        return _MARK.sub(lambda mark: numbers[int(mark[1])], sql), used

    def _settle(self, at: int, wanted: PgType) -> Value:
        kind = self._types[at] = self._types[at] or (TEXT if wanted is OPAQUE else wanted)
        bound = None
        if kind is NUMERIC or kind.element:
            self.shaped.add(at)
            bound = self._values[at] if self._values else None
        value = _typed(f"\0{at}\0", kind, bound)
        if kind is types.JSONB:
            return convert(replace(value, type=types.JSON), kind)
        return replace(value, constant=partial(self._read, at))

    def _read(self, at: int) -> str | None:
        self.read.add(at)
        return str(self._values[at]) if self._values and self._values[at] is not None else None
