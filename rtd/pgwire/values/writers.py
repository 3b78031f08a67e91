"""A column of values as cells, in the text format or the binary one."""

import binascii
import struct
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.arrays import is_list
from rtd.codecs.casting.spelling import text_bytes
from rtd.codecs.encoding.values import as_json, as_text, join
from rtd.format.types import is_number
from rtd.pgwire import types
from rtd.pgwire.types import PgType, column_of
from rtd.pgwire.values.calendar import BINARY_EPOCH_DAYS, DAY_US, Zone
from rtd.pgwire.values.cells import (
    Vector,
    concatenate,
    constant,
    from_offsets,
    from_rows,
    lists_of,
    mask_of,
    offsets_of,
    patch,
    sized,
    slots,
)
from rtd.pgwire.values.fitting import fit, simplified
from rtd.pgwire.values.numerals import pack_numerics, spell_floats, spell_numerics
from rtd.pgwire.values.readers import ARROW_TYPES, read_each
from rtd.pgwire.values.syntax import parse_numeric
from rtd.pgwire.values.time_syntax import parse_timetz
from rtd.pgwire.values.times import interval_fields, spell_dates, spell_intervals, spell_times, spell_timestamps
from rtd.sql.statement import StatementError

_BOOLEANS = (pa.scalar("t"), pa.scalar("f"))
_NEEDS_QUOTES = r'(?i)^(null)?$|[{}",\\ \t\n\r\v\f]'
_BINARY_INTERVAL = np.dtype([("micros", ">i8"), ("days", ">i4"), ("months", ">i4")])


def write_texts(array: pa.Array, kind: PgType, zone: Zone) -> pa.Array:
    """The values as strings."""
    array = simplified(array)
    if kind is types.VOID:
        return pa.repeat("", len(array))
    if array.null_count == len(array):
        return pa.nulls(len(array), pa.string())
    if kind.element:
        return _spell_arrays(array, kind, kind.element, zone)
    if kind is types.NUMERIC:
        return _spell_any_numerics(array)
    if kind in (types.JSON, types.JSONB) and not pa.types.is_string(array.type):
        return pc.if_else(array.is_valid(), as_json(array), None)
    if kind is types.UUID and pa.types.is_string(array.type):
        return array
    if kind.oid not in ARROW_TYPES:
        return _spell_as_text(array, zone)
    return _spell(fit(array, kind, zone), zone)


def _spell(array: pa.Array, zone: Zone) -> pa.Array:
    arrow = array.type
    if pa.types.is_integer(arrow):
        return array.cast(pa.string())
    if pa.types.is_floating(arrow):
        return spell_floats(array)
    if pa.types.is_timestamp(arrow):
        return spell_timestamps(array, zone)
    if pa.types.is_boolean(arrow):
        return pc.if_else(array, *_BOOLEANS)
    if pa.types.is_date(arrow):
        return spell_dates(array)
    if pa.types.is_time(arrow):
        return spell_times(array)
    if pa.types.is_binary(arrow):
        return join("\\x", _hex(array))
    if pa.types.is_fixed_size_binary(arrow):
        digits = _hex(array.cast(pa.binary()))
        for place in (20, 16, 12, 8):
            digits = pc.binary_replace_slice(digits, place, place, "-")
        return digits
    return spell_intervals(array)


def _hex(cells: pa.Array) -> pa.Array:
    offsets = offsets_of(cells).astype(np.int64)
    return from_offsets(2 * (offsets - offsets[0]), binascii.hexlify(text_bytes(cells)), cells).view(pa.string())


def _spell_as_text(array: pa.Array, zone: Zone) -> pa.Array:
    """Values of any type, in a column that holds text."""
    arrow = array.type
    if pa.types.is_string(arrow):
        return array
    if pa.types.is_union(arrow) or pa.types.is_boolean(arrow):
        return as_text(array)
    if getattr(arrow, "unit", "") == "ns" and not pa.types.is_duration(arrow):
        return _spell(array, zone)
    kind = column_of(pa.field("", arrow)).type
    return as_text(array) if kind is types.TEXT else write_texts(array, kind, zone)


def _spell_any_numerics(array: pa.Array) -> pa.Array:
    if is_number(array.type):
        return spell_numerics(array)
    if not pa.types.is_string(array.type):
        raise StatementError(f"values of the type {array.type} cannot be sent as numeric", "42804")
    return read_each(array, pa.string(), lambda text: f"{parse_numeric(text):f}")


def _unnested(lists: pa.Array, kind: PgType) -> tuple[Vector, pa.Array]:
    """The size of each list, and the elements of them all."""
    if not is_list(lists.type):
        raise StatementError(f"values of the type {lists.type} cannot be sent as {kind.sql_name}", "42804")
    sizes = pc.list_value_length(lists)
    return (sizes.fill_null(0) if sizes.null_count else sizes).to_numpy(), simplified(lists.flatten())


def _dimensions(lists: pa.Array, kind: PgType) -> tuple[list[Vector], pa.Array]:
    """The length of each array in each dimension, and the elements. Ragged lists are refused."""
    counts, inner = _unnested(lists, kind)
    dimensions = [counts]
    while is_list(inner.type):
        sizes, elements = _unnested(inner, kind)
        lengths = np.zeros(len(lists), np.int64)
        lengths[np.repeat(np.arange(len(lists)), counts)] = sizes
        if not sizes.all() or (np.repeat(lengths, counts) != sizes).any():
            raise StatementError("the lists inside an array differ in length or are empty; cast it to json", "2202E")
        dimensions.append(lengths)
        counts = counts * lengths
        inner = elements
    return dimensions, inner


def _spell_arrays(lists: pa.Array, kind: PgType, element: PgType, zone: Zone) -> pa.Array:
    if pa.types.is_string(lists.type):
        return lists
    dimensions, elements = _dimensions(lists, kind)
    texts = write_texts(elements, element, zone)
    if kind in types.VECTORS:
        return pc.binary_join(lists_of(dimensions[0], texts, lists), " ")
    if not is_number(elements.type):
        texts = patch(texts, mask_of(pc.match_substring_regex(texts, _NEEDS_QUOTES)), _quote)
    texts = texts.fill_null("NULL")
    for depth in reversed(range(len(dimensions))):
        sizes = np.repeat(dimensions[depth], np.prod(dimensions[:depth], axis=0, dtype=np.int64))
        texts = join("{", pc.binary_join(lists_of(sizes, texts, None if depth else lists), ","), "}")
    return texts


def _quote(texts: pa.Array) -> pa.Array:
    return join('"', pc.replace_substring(pc.replace_substring(texts, "\\", "\\\\"), '"', '\\"'), '"')


def write_binary(array: pa.Array, kind: PgType, zone: Zone) -> pa.Array:
    """The values in their binary forms."""
    array = simplified(array)
    if array.null_count == len(array) and kind is not types.VOID:
        return pa.nulls(len(array), pa.binary())
    if kind.element:
        return _pack_arrays(array, kind, kind.element, zone)
    if kind in types.OID_ALIASES:
        if pa.types.is_string(array.type) and pc.ascii_is_decimal(array).false_count:
            raise StatementError(f"a {kind.name} cannot be sent in binary; cast it to text or to oid", "0A000")
        kind = types.OID
    if kind.oid in ARROW_TYPES:
        return _pack(fit(array, kind, zone))
    texts = write_texts(array, kind, zone)
    return _FROM_TEXT[kind.oid](texts) if kind.oid in _FROM_TEXT else texts.view(pa.binary())


_FROM_TEXT: dict[int, Callable[[pa.Array], pa.Array]] = {
    types.NUMERIC.oid: pack_numerics,
    types.JSONB.oid: lambda texts: join("\x01", texts).view(pa.binary()),
    types.CHAR.oid: lambda texts: pc.binary_slice(join(texts, "\0").view(pa.binary()), 0, 1),
    types.TIMETZ.oid: lambda texts: read_each(texts, pa.binary(), _pack_timetz),
}


def _pack_timetz(text: str) -> bytes:
    micros, offset = parse_timetz(text, 0)
    return struct.pack("!qi", micros, -offset)


def _pack(array: pa.Array) -> pa.Array:
    arrow = array.type
    if pa.types.is_binary(arrow):
        return array
    if pa.types.is_fixed_size_binary(arrow):
        return array.cast(pa.binary())
    if pa.types.is_boolean(arrow):
        return from_rows(mask_of(array).view(np.uint8), array)
    if pa.types.is_interval(arrow) or pa.types.is_duration(arrow):
        fields = np.empty(len(array), _BINARY_INTERVAL)
        fields["months"], fields["days"], fields["micros"] = interval_fields(array)
        return from_rows(fields, array)
    values = slots(array, f"i{arrow.byte_width}")
    if pa.types.is_timestamp(arrow) or pa.types.is_date(arrow):
        values = _since_2000(values, BINARY_EPOCH_DAYS * (1 if pa.types.is_date(arrow) else DAY_US))
    return from_rows(values.byteswap(), array)


def _since_2000(ticks: Vector, epoch: int) -> Vector:
    """PostgreSQL's infinities are the greatest integer and the least."""
    greatest = 2 ** (8 * ticks.itemsize - 1) - 1
    is_extreme = (ticks == greatest) | (ticks < epoch - greatest)
    if not is_extreme.any():
        return ticks - epoch
    if (is_extreme & (ticks < 0) & (ticks > -greatest)).any():
        raise StatementError("a date or timestamp is too early to be sent in binary", "22008")
    return np.where(is_extreme, np.where(ticks > 0, greatest, -greatest - 1), ticks - epoch).astype(ticks.dtype)


def _pack_arrays(lists: pa.Array, kind: PgType, element: PgType, zone: Zone) -> pa.Array:
    """Each has its number of dimensions, a flag for nulls, its type, each dimension's length and start, and fields."""
    dimensions, elements = _dimensions(lists, kind)
    counts = np.prod(dimensions, axis=0)
    cells = write_binary(elements, element, zone)
    is_vector = kind in types.VECTORS
    has_dimensions = (counts > 0) | is_vector
    heads = np.zeros((len(lists), 3), ">i4")
    heads[:, 0] = len(dimensions) * has_dimensions
    heads[:, 2] = element.oid
    if cells.null_count:
        heads[np.repeat(np.arange(len(lists)), counts)[mask_of(cells.is_null())], 1] = 1
    bounds = np.full((len(lists), 2 * len(dimensions)), 0 if is_vector else 1, ">i4")
    bounds[:, ::2] = np.transpose(dimensions)
    fields = pc.binary_join(lists_of(counts, concatenate(sized(cells))), constant(b""))
    packed = concatenate([from_rows(heads), pc.if_else(has_dimensions, from_rows(bounds), None), fields])
    return pc.if_else(lists.is_valid(), packed, None) if lists.null_count else packed
