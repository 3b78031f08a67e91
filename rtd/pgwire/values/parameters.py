"""A parameter's bytes, as a Python value that DuckDB binds."""

import struct
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from decimal import ROUND_DOWN, Context, Decimal
from typing import Any
from uuid import UUID

from rtd.codecs.casting.faults import show
from rtd.datetimes import EPOCH
from rtd.pgwire import types
from rtd.pgwire.types import PgType
from rtd.pgwire.values.calendar import (
    BINARY_EPOCH_DAYS,
    DAY_US,
    FIRST_DAY,
    INFINITE_DATE,
    INFINITE_TIMESTAMP,
    LAST_DAY,
    Zone,
    spell_clock,
    spell_day,
    spell_offset,
    zone_named,
)
from rtd.pgwire.values.readers import ARROW_TYPES, parser_of
from rtd.pgwire.values.syntax import Nested, check_json, decode_text, out_of_range, parse_array, parse_numeric
from rtd.pgwire.values.time_syntax import DATES, TIMESTAMPS, parse_interval, parse_timetz
from rtd.pgwire.values.unpacking import bad_binary, unpack_array, unpack_numeric
from rtd.sql.statement import StatementError

_DIGITS_MAX = 38
"""DuckDB takes a longer decimal for a double. It counts the zero before the point."""
_EXACT = Context(prec=_DIGITS_MAX)
_LAYOUTS = {
    kind.oid: struct.Struct(f"!{layout}")
    for layout, kinds in {
        "?": (types.BOOL,),
        "h": (types.INT2,),
        "i": (types.INT4, types.DATE),
        "q": (types.INT8, types.TIME, types.TIMESTAMP, types.TIMESTAMPTZ),
        "I": (types.OID, types.XID, *types.OID_ALIASES),
        "f": (types.FLOAT4,),
        "d": (types.FLOAT8,),
        "qi": (types.TIMETZ,),
        "qii": (types.INTERVAL,),
        "16s": (types.UUID,),
    }.items()
    for kind in kinds
}


def decode_parameter(data: bytes | None, kind: PgType, binary: bool, time_zone: str) -> object:
    """A Python value that DuckDB binds, and that `CAST($1 AS <kind.duckdb>)` turns into exactly what was sent.

    A numeric is a `Decimal` that needs no cast, or a float if it is not finite. An array is a list. An interval is
    text, as is a date or a time that Python does not have.
    """
    if data is None:
        return None
    zone = zone_named(time_zone)
    element = kind.element
    if element is None:
        return _from_binary(data, kind) if binary else _from_text(decode_text(data), kind, zone)
    if binary:
        array = _mapped(unpack_array(data, kind), lambda cell: _from_binary(cell, element))
    else:
        text = decode_text(data)
        texts = text.split() if kind in types.VECTORS else parse_array(text)
        array = _mapped(texts, lambda text: _from_text(text, element, zone))
    if element is types.NUMERIC:
        _check_common_type(list(_leaves(array)))
    return array


def _mapped(array: Nested, read: Callable[[Any], object]) -> Nested:
    return [_mapped(item, read) if isinstance(item, list) else None if item is None else read(item) for item in array]


def _leaves(array: Nested) -> Iterator[Any]:
    for item in array:
        if isinstance(item, list):
            yield from _leaves(item)
        elif item is not None:
            yield item


def _from_text(text: str, kind: PgType, zone: Zone) -> object:
    match kind:
        case types.NUMERIC:
            return _bindable_numeric(parse_numeric(text))
        case types.INTERVAL:
            return _spell_interval(*parse_interval(text))
        case types.TIMETZ:
            return _spell_timetz(*parse_timetz(text, zone.at_instant(int(time.time()))))
        case types.JSON | types.JSONB:
            return check_json(text)
    if kind.oid not in ARROW_TYPES:
        return text
    return _bindable(parser_of(kind, ARROW_TYPES[kind.oid], zone)(text), kind)


def _from_binary(data: bytes, kind: PgType) -> object:
    layout = _LAYOUTS.get(kind.oid)
    if layout is None:
        return _from_varying(data, kind)
    if len(data) != layout.size:
        raise bad_binary(kind)
    value, *others = layout.unpack(data)
    match kind:
        case types.DATE:
            value = _since_1970(value, BINARY_EPOCH_DAYS, INFINITE_DATE, DATES, kind)
        case types.TIMESTAMP | types.TIMESTAMPTZ:
            value = _since_1970(value, BINARY_EPOCH_DAYS * DAY_US, INFINITE_TIMESTAMP, TIMESTAMPS, kind)
        case types.TIME | types.TIMETZ if not 0 <= value <= DAY_US:
            raise out_of_range(value, kind.sql_name, "22008")
        case types.TIMETZ:
            return _spell_timetz(value, -others[0])
        case types.INTERVAL:
            return _spell_interval(others[1], others[0], value)
    return _bindable(value, kind)


def _from_varying(data: bytes, kind: PgType) -> object:
    match kind:
        case types.BYTEA:
            return data
        case types.NUMERIC:
            return _bindable_numeric(unpack_numeric(data))
        case types.JSON:
            return check_json(decode_text(data))
        case types.JSONB:
            if not data.startswith(b"\x01"):
                raise bad_binary(kind)
            return check_json(decode_text(data[1:]))
        case types.CHAR if data == b"\0":
            return ""
    return decode_text(data)


def _since_1970(ticks: int, epoch: int, infinity: int, allowed: range, kind: PgType) -> int:
    if ticks in (infinity, -infinity - 1):
        return max(ticks, -infinity)
    if ticks + epoch not in allowed:
        raise out_of_range(ticks, kind.sql_name, "22008")
    return ticks + epoch


def _bindable(value: Any, kind: PgType) -> object:
    """From a value as Arrow stores it."""
    match kind:
        case types.DATE:
            if abs(value) == INFINITE_DATE:
                return "infinity" if value > 0 else "-infinity"
            return EPOCH.date() + timedelta(value) if FIRST_DAY <= value <= LAST_DAY else _spell_date(value)
        case types.TIMESTAMP | types.TIMESTAMPTZ:
            return _bindable_timestamp(value, kind is types.TIMESTAMPTZ)
        case types.TIME:
            return spell_clock(value) if value == DAY_US else (EPOCH + timedelta(microseconds=value)).time()
        case types.UUID:
            return UUID(bytes=value)
    return value


def _bindable_timestamp(micros: int, is_instant: bool) -> datetime | str:
    if abs(micros) == INFINITE_TIMESTAMP:
        return "infinity" if micros > 0 else "-infinity"
    days, rest = divmod(micros, DAY_US)
    if FIRST_DAY <= days <= LAST_DAY:
        return (EPOCH + timedelta(microseconds=micros)).replace(tzinfo=UTC if is_instant else None)
    return f"{_spell_date(days)} {spell_clock(rest)}{'+00' * is_instant}"


def _spell_date(days: int) -> str:
    day, is_bc = spell_day(days)
    return day + " (BC)" * is_bc


def _spell_timetz(micros: int, offset: int) -> str:
    if abs(offset) >= 16 * 3600:
        raise out_of_range(offset, "time with time zone", "22009")
    return spell_clock(micros) + spell_offset(offset)


def _spell_interval(months: int, days: int, micros: int) -> str:
    """A `timedelta` has no months, and would turn hours into days."""
    return f"{months} months {days} days {micros} microseconds"


def _size(number: Decimal) -> tuple[int, int]:
    """How many digits there are before the point, and after it."""
    return max(number.adjusted() + 1, 1) if number else 1, max(-int(number.as_tuple().exponent), 0)


def _bindable_numeric(number: Decimal) -> Decimal | float:
    if not number.is_finite():
        return float(number)
    whole, scale = _size(number)
    if whole <= _DIGITS_MAX:
        # Zeros at the end may be dropped to make it fit.
        shortened = number.quantize(Decimal(f"1e-{min(scale, _DIGITS_MAX - whole)}"), ROUND_DOWN, _EXACT)
        if shortened == number:
            return shortened
    raise StatementError(f"the numeric {show(number)} has more than the {_DIGITS_MAX} digits allowed", "22003")


def _check_common_type(numbers: list[Decimal | float]) -> None:
    """DuckDB gives a list's elements one type, and rounds those that it does not hold."""
    sizes = [_size(number) for number in numbers if isinstance(number, Decimal)]
    if sizes and (len(sizes) < len(numbers) or sum(map(max, zip(*sizes, strict=True))) > _DIGITS_MAX):
        raise StatementError(f"no one type of up to {_DIGITS_MAX} digits holds all the numerics of an array", "22003")
