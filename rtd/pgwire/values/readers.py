"""A column of texts, as values of an Arrow type.

Arrow reads the texts in the usual spelling, which a pattern picks out, since on others its casts differ from
PostgreSQL's. The rest go through `syntax` and `time_syntax`, each distinct one once.
"""

import binascii
from collections.abc import Callable
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.faults import first_true
from rtd.codecs.casting.spelling import text_bytes
from rtd.pgwire import types
from rtd.pgwire.types import PgType
from rtd.pgwire.values import syntax, time_syntax
from rtd.pgwire.values.calendar import SECOND_US, Zone
from rtd.pgwire.values.cells import from_offsets, from_slots, offsets_of, slots
from rtd.sql.statement import StatementError

ARROW_TYPES = {
    types.BOOL.oid: pa.bool_(),
    types.INT2.oid: pa.int16(),
    types.INT4.oid: pa.int32(),
    types.INT8.oid: pa.int64(),
    types.OID.oid: pa.uint32(),
    types.XID.oid: pa.uint32(),
    types.FLOAT4.oid: pa.float32(),
    types.FLOAT8.oid: pa.float64(),
    types.BYTEA.oid: pa.binary(),
    types.UUID.oid: pa.binary(16),
    types.DATE.oid: pa.date32(),
    types.TIME.oid: pa.time64("us"),
    types.TIMESTAMP.oid: pa.timestamp("us"),
    types.TIMESTAMPTZ.oid: pa.timestamp("us", "UTC"),
    types.INTERVAL.oid: pa.month_day_nano_interval(),
}
"""The Arrow type that has the same values, by OID. The values of other types are handled as text."""

_Shortcut = tuple[str, Callable[[pa.Array], pa.Array]]
"""A pattern, and a function that reads the texts that match it or raises `ArrowInvalid`."""

_CLOCK = r"\d\d:[0-5]\d:[0-5]\d(?:\.\d{1,6})?"
_OFFSET = r"(?:Z|[+-](?:0\d|1[0-5])(?::[0-5]\d)?)"
_DAY = r"(?:[1-9]\d{3}|0[1-9]\d\d)-\d\d-\d\d"
_ROUNDING = Context(prec=80, rounding=ROUND_HALF_UP)
_TRUTHS = pa.array(["t", "true", "1"])


class CellError(StatementError):
    """The value at `index` of a column is refused. Whoever knows the column and its lines names them."""

    def __init__(self, index: int, error: StatementError) -> None:
        super().__init__(str(error), error.sqlstate)
        self.index = index


def read_each(cells: pa.Array, target: pa.DataType, read: Callable[[Any], object]) -> pa.Array:
    """Python reads each distinct cell once."""
    encoded = cells.dictionary_encode()
    values = []
    for number, cell in enumerate(encoded.dictionary.to_pylist()):
        try:
            values.append(read(cell))
        except StatementError as error:
            raise CellError(first_true(pc.equal(encoded.indices, number)) or 0, error) from None
    return pa.array(values, target).take(encoded.indices)


def read_texts(texts: pa.Array, kind: PgType, target: pa.DataType, zone: Zone) -> pa.Array:
    """Read strings of a type in `ARROW_TYPES`, or numerics. `target` may be narrower, or any decimal."""
    parts = []
    rest = texts
    for pattern, read in _shortcuts(kind, target, zone):
        is_usual = pc.match_substring_regex(rest, f"^(?:{pattern})$")
        if not is_usual.true_count:
            continue
        try:
            parts.append(read(pc.if_else(is_usual, rest, None) if is_usual.false_count else rest))
        except pa.ArrowInvalid:
            break  # Python finds the value, and says what is wrong with it.
        if not is_usual.false_count:
            return pc.coalesce(*parts)
        rest = pc.if_else(is_usual, None, rest)
    return pc.coalesce(*parts, read_each(rest, target, parser_of(kind, target, zone)))


def parser_of(kind: PgType, target: pa.DataType, zone: Zone) -> Callable[[str], object]:
    """A function from one text to its value, as `target` stores it."""
    match kind:
        case types.INT2 | types.INT4 | types.INT8 | types.OID | types.XID:
            return partial(syntax.parse_integer, arrow=target, type_name=kind.sql_name)
        case types.FLOAT4 | types.FLOAT8:
            return partial(syntax.parse_float, arrow=target, type_name=kind.sql_name)
        case types.NUMERIC:
            return lambda text: round_numeric(syntax.parse_numeric(text), target)
        case types.BOOL:
            return syntax.parse_boolean
        case types.BYTEA:
            return syntax.parse_bytea
        case types.UUID:
            return lambda text: syntax.parse_uuid(text).bytes
        case types.DATE:
            return partial(time_syntax.parse_date, zone=zone)
        case types.TIME:
            return lambda text: time_syntax.parse_timetz(text, 0)[0]
        case types.INTERVAL:
            return _parse_interval
    return partial(time_syntax.parse_timestamp, zone=zone, is_instant=kind is types.TIMESTAMPTZ)


def _parse_interval(text: str) -> tuple[int, int, int]:
    """The nanoseconds wrap around as DuckDB's do, which `interval_fields` undoes."""
    months, days, micros = time_syntax.parse_interval(text)
    if abs(micros) >= 2**60:
        raise syntax.out_of_range(text, "interval", "22015")
    return months, days, (micros * 1000 + 2**63) % 2**64 - 2**63


def round_numeric(number: Decimal, target: pa.DataType) -> Decimal:
    limit = 10 ** (target.precision - target.scale)
    if number.is_finite() and number.copy_abs() < limit:
        rounded = number.quantize(Decimal(f"1e-{target.scale}"), context=_ROUNDING)
        if rounded.copy_abs() < limit:
            return rounded
    raise syntax.out_of_range(number, f"numeric({target.precision},{target.scale})")


def round_numerics(texts: pa.Array, scale: int, target: pa.DataType) -> pa.Array:
    """Plain numbers of up to `scale` places, and of up to 75 digits with those."""
    wide = texts.cast(pa.decimal256(76, scale))
    return pc.round(wide, target.scale, round_mode="half_towards_infinity").cast(target)


def _shortcuts(kind: PgType, target: pa.DataType, zone: Zone) -> list[_Shortcut]:
    def cast(texts: pa.Array) -> pa.Array:
        return texts.cast(target)

    match kind:
        case types.INT2 | types.INT4 | types.INT8:
            return [(r"-?\d{1,19}", cast)]
        case types.FLOAT4:  # None of these can overflow or underflow.
            return [(r"-?\d{1,20}(?:\.\d{1,20})?(?:[eE][+-]?(?:0?\d|1[0-7]))?", cast)]
        case types.FLOAT8:
            return [(r"-?\d{1,40}(?:\.\d{1,40})?(?:[eE][+-]?1?\d?\d)?", cast)]
        case types.NUMERIC:  # Arrow's parser wraps around silently, so it gets only what is sure to fit.
            whole = target.precision - target.scale
            digits = rf"-?\d{{1,{whole}}}" if whole else "-?0"
            exact = digits + (rf"(?:\.\d{{1,{target.scale}}})?" if target.scale else "")
            places = 75 - max(whole, 1)
            return [
                (exact, cast),
                (rf"{digits}\.\d{{1,{places}}}", lambda texts: round_numerics(texts, places, target)),
            ]
        case types.BOOL:
            return [("[tf01]|true|false", lambda texts: pc.if_else(texts.is_valid(), pc.is_in(texts, _TRUTHS), None))]
        case types.BYTEA:
            return [(r"\\x(?:[0-9a-fA-F]{2})*", lambda texts: _from_hex(pc.binary_replace_slice(texts, 0, 2, "")))]
        case types.UUID:
            pattern = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
            return [(pattern, lambda texts: _from_hex(pc.replace_substring(texts, "-", "")).cast(target))]
        case types.DATE:
            return [(_DAY, cast)]
        case types.TIME:
            return [(_CLOCK, _read_times)]
        case types.TIMESTAMP | types.TIMESTAMPTZ:
            return _timestamp_shortcuts(target, zone)
    return []


def _from_hex(digits: pa.Array) -> pa.Array:
    """Arrow's functions leave no bytes under a null, so one call can decode them all."""
    offsets = offsets_of(digits)
    return from_offsets((offsets - offsets[0]) // 2, binascii.unhexlify(text_bytes(digits)), digits)


def _read_times(texts: pa.Array) -> pa.Array:
    """Arrow has no parser for times."""
    return pc.binary_replace_slice(texts, 0, 0, "1970-01-01 ").cast(pa.timestamp("us")).view(pa.time64("us"))


def _timestamp_shortcuts(target: pa.DataType, zone: Zone) -> list[_Shortcut]:
    local = f"{_DAY}(?:[ T]{_CLOCK})?"
    zoned = f"{_DAY}[ T]{_CLOCK}{_OFFSET}"
    if target.tz is None:
        return [
            (local, lambda texts: texts.cast(target)),
            (zoned, lambda texts: pc.replace_substring_regex(texts, f"{_OFFSET}$", "").cast(target)),
        ]

    def read_local(texts: pa.Array) -> pa.Array:
        ticks = slots(texts.cast(pa.timestamp("us")), np.int64)
        return from_slots(ticks - zone.offsets(ticks // SECOND_US, zone.at_wall_clock) * SECOND_US, target, texts)

    return [(zoned, lambda texts: texts.cast(target)), (local, read_local)]
