"""Arrays as text and as JSON, a column at a time. Arrow has no JSON writer, and Python's would touch every row."""

import binascii
import json
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.arrays import as_entries, is_list, plain
from rtd.codecs.casting.names import without_repeats
from rtd.codecs.casting.spelling import text_bytes
from rtd.datetimes import DAY_S
from rtd.errors import UnsupportedError
from rtd.format.types import is_number

_NANOS_PER_S = 10**9
_PLAIN_IN_JSON = bytes(byte for byte in range(0x20, 256) if byte not in b'"\\')


@lru_cache(maxsize=1024)
def _scalar(text: str) -> pa.Scalar:
    """Making a scalar costs more than joining a few rows."""
    return pa.scalar(text, pa.string())


def join(*pieces: pa.Array | str) -> pa.Array:
    """Each row's pieces, end to end. The result is null where any piece is null."""
    return pc.binary_join_element_wise(
        *(_scalar(piece) if isinstance(piece, str) else piece for piece in (*pieces, ""))
    )


def as_text(array: pa.Array) -> pa.Array:
    """A plain array's values as `casting` reads them back. Nulls stay null."""
    arrow = array.type
    if pa.types.is_string(arrow):
        return array
    if pa.types.is_floating(arrow):
        return _floats(array)
    if is_number(arrow) or pa.types.is_boolean(arrow) or pa.types.is_null(arrow):
        return array.cast(pa.string())
    if pa.types.is_timestamp(arrow) or pa.types.is_date(arrow) or pa.types.is_time(arrow):
        return _time_text(array)
    if pa.types.is_union(arrow):
        return _chosen(array, lambda member: as_text(plain(member)))
    if pa.types.is_nested(arrow):
        return pc.if_else(array.is_valid(), as_json(array), None)
    return pa.array(map(_spell, array.to_pylist()), pa.string())


def _spell(value: object) -> str | None:
    """Arrow has no base64, and no text for the intervals that SQL can return."""
    if isinstance(value, bytes):
        return binascii.b2a_base64(value, newline=False).decode()
    if isinstance(value, pa.MonthDayNano):
        return _interval_text(value)
    return None if value is None else str(value)


def as_json(array: pa.Array) -> pa.Array:
    """Each value as JSON, null included."""
    array = plain(array)
    arrow = array.type
    if pa.types.is_struct(arrow):
        objects = json_objects(without_repeats([member.name for member in arrow]), array.flatten(), len(array))
        texts = pc.if_else(array.is_valid(), objects, None)
    elif pa.types.is_map(arrow):
        entries = as_entries(array)
        keys, values = map(as_json, entries.flatten().flatten())
        if plain(array.keys.slice(0, 0)).type == pa.string():
            texts = join("{", _join_lists(entries, join(keys, ":", values)), "}")
        else:
            texts = join("[", _join_lists(entries, join("[", keys, ",", values, "]")), "]")
    elif pa.types.is_union(arrow):
        texts = _chosen(array, as_json)
    elif is_list(arrow):
        texts = join("[", _join_lists(array, as_json(array.flatten())), "]")
    elif pa.types.is_floating(arrow):
        texts = as_text(array)
        if (finite := pc.is_finite(array)).false_count:  # JSON has no such numbers.
            texts = pc.if_else(finite, texts, join('"', texts, '"'))
    elif is_number(arrow) or pa.types.is_boolean(arrow):
        texts = as_text(array)
    else:
        texts = join('"', as_text(array) if pa.types.is_timestamp(arrow) else _escape(as_text(array)), '"')
    return texts.fill_null(_scalar("null")) if texts.null_count else texts


def json_objects(names: Sequence[str], columns: Sequence[pa.Array], rows: int, end: str = "") -> pa.Array:
    if not names:
        return pa.repeat("{}" + end, rows)
    pieces: list[pa.Array | str] = []
    for name, column in zip(names, columns, strict=True):
        pieces += [("," if pieces else "{") + json.dumps(name, ensure_ascii=False) + ":", as_json(column)]
    return join(*pieces, "}" + end)


def _join_lists(lists: pa.Array, entries: pa.Array) -> pa.Array:
    offsets = np.concatenate(([0], np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy())))
    return pc.binary_join(pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), entries, mask=lists.is_null()), ",")


def _floats(array: pa.Array) -> pa.Array:
    texts = array.cast(pa.string())
    whole = pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-"))
    if whole.true_count:  # With a point, the next reader sees a float too.
        texts = pc.if_else(whole, join(texts, ".0"), texts)
    if pc.is_finite(array).false_count:
        texts = pc.replace_substring(pc.replace_substring(texts, "inf", "Infinity"), "nan", "NaN")
    return texts


def _chosen(union: pa.Array, spell: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Each value of one of DuckDB's unions, spelled as the member that holds it."""
    codes = np.frombuffer(union.buffers()[1] or b"", np.int8, union.offset + len(union))[union.offset :]
    members = map(union.field, range(union.type.num_fields))
    return pc.choose(pa.array(codes), *map(spell, members))


def _escape(texts: pa.Array) -> pa.Array:
    special = text_bytes(texts).to_pybytes().translate(None, _PLAIN_IN_JSON)
    for character in map(chr, sorted(set(special), reverse=True)):  # The backslash goes first, as the others add more.
        texts = pc.replace_substring(texts, character, json.dumps(character)[1:-1])
    return texts


def _time_text(array: pa.Array) -> pa.Array:
    """Dates, times of day or timestamps. Those with a zone are given in UTC."""
    arrow = array.type
    is_timestamp = pa.types.is_timestamp(arrow)
    texts = (array.view(pa.timestamp(arrow.unit)) if is_timestamp else array).cast(pa.string())
    # Arrow does not fail on a value beyond its calendar, but writes `<value out of range: ...>`.
    beyond = pc.starts_with(texts, "<") if b"<" in text_bytes(texts).to_pybytes() else None
    if not pa.types.is_date(arrow) and arrow.unit != "s":
        texts = pc.ascii_rtrim(pc.ascii_rtrim(texts, "0"), ".")
    if is_timestamp:
        texts = pc.replace_substring(texts, " ", "T", max_replacements=1)
        if arrow.tz:
            texts = pc.binary_replace_slice(texts, 64, 64, "Z")  # A slice past the end appends.
    return texts if beyond is None else pc.if_else(beyond, _extremes(array, beyond), texts)


def _extremes(array: pa.Array, beyond: pa.Array) -> pa.Array:
    """Text for the values that DuckDB gives a meaning to. Any other that is `beyond` is refused."""
    arrow = array.type
    greatest = 2 ** (arrow.bit_width - 1) - 1
    names = {DAY_S * 10**6: "24:00:00"} if pa.types.is_time(arrow) else {greatest: "infinity", -greatest: "-infinity"}
    ticks = array.view(pa.int32() if arrow.bit_width == 32 else pa.int64())
    texts = pa.array(names.values()).take(pc.index_in(ticks, pa.array(names, ticks.type)))
    if pc.and_(beyond, texts.is_null()).true_count:
        raise UnsupportedError(
            f"a {arrow} value is too far off to be written as text; ask for Arrow, or cast it to VARCHAR in SQL"
        )
    return texts


def _interval_text(interval: pa.MonthDayNano) -> str:
    """Such as `P1Y2M3DT4H5M6.5S`. Months, days and time each have their own sign, as in PostgreSQL."""
    years, months = _divide(interval.months, 12)
    hours, nanos = _divide(interval.nanoseconds, 3600 * _NANOS_PER_S)
    minutes, nanos = _divide(nanos, 60 * _NANOS_PER_S)
    days = "".join(f"{count}{unit}" for count, unit in zip((years, months, interval.days), "YMD", strict=True) if count)
    clock = "".join(f"{count}{unit}" for count, unit in zip((hours, minutes), "HM", strict=True) if count)
    if nanos or not (days or clock):
        clock += f"{nanos / _NANOS_PER_S:.9f}".rstrip("0").rstrip(".") + "S"
    return f"P{days}T{clock}" if clock else f"P{days}"


def _divide(count: int, size: int) -> tuple[int, int]:
    """Both the quotient and the rest take the sign of `count`."""
    whole, rest = divmod(abs(count), size)
    return (whole, rest) if count >= 0 else (-whole, -rest)
