"""Arrays as text and as JSON, a column at a time."""

import base64
import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.arrays import as_entries, is_list, plain
from rtd.codecs.casting.names import without_repeats
from rtd.codecs.casting.spelling import text_bytes
from rtd.codecs.encoding.times import interval_text, time_text
from rtd.format.types import is_number

_types = pa.types
_PLAIN_IN_JSON = bytes(byte for byte in range(0x20, 256) if byte not in b'"\\')


@lru_cache(maxsize=1024)
def _scalar(text: str) -> pa.Scalar:
    return pa.scalar(text, pa.string())


def join(*pieces: pa.Array | str) -> pa.Array:
    """Each row's pieces, end to end; null if any is."""
    return pc.binary_join_element_wise(
        *(_scalar(piece) if isinstance(piece, str) else piece for piece in (*pieces, ""))
    )


def as_text(array: pa.Array) -> pa.Array:
    """A plain array's values as `casting` reads them back. Nulls stay null."""
    arrow = array.type
    if _types.is_string(arrow):
        return array
    if _types.is_floating(arrow):
        return _floats(array)
    if is_number(arrow) or _types.is_boolean(arrow) or _types.is_null(arrow):
        return array.cast(pa.string())
    if _types.is_timestamp(arrow) or _types.is_date(arrow) or _types.is_time(arrow):
        return time_text(array)
    if _types.is_union(arrow):
        return _chosen(array, lambda member: as_text(plain(member)))
    if _is_container(arrow):
        return pc.if_else(array.is_valid(), as_json(array), None)
    # Arrow has no base64, and no text for the intervals that SQL can return.
    spell: Callable[[Any], str] = (
        _base64 if _types.is_binary(arrow) else interval_text if _types.is_interval(arrow) else str
    )
    return pa.array([None if value is None else spell(value) for value in array.to_pylist()], pa.string())


def as_json(array: pa.Array) -> pa.Array:
    """Each value as JSON, null included."""
    array = plain(array)
    arrow = array.type
    if _types.is_struct(arrow):
        objects = json_objects(without_repeats([member.name for member in arrow]), array.flatten(), len(array))
        texts = pc.if_else(array.is_valid(), objects, None)
    elif _types.is_map(arrow):
        entries = as_entries(array)
        keys, values = map(as_json, entries.flatten().flatten())
        if plain(array.keys.slice(0, 0)).type == pa.string():
            texts = join("{", _join_lists(entries, join(keys, ":", values)), "}")
        else:
            texts = join("[", _join_lists(entries, join("[", keys, ",", values, "]")), "]")
    elif _types.is_union(arrow):
        texts = _chosen(array, as_json)
    elif is_list(arrow):
        texts = join("[", _join_lists(array, as_json(array.flatten())), "]")
    elif _types.is_floating(arrow):
        texts = as_text(array)
        if (finite := pc.is_finite(array)).false_count:  # JSON has no such numbers.
            texts = pc.if_else(finite, texts, join('"', texts, '"'))
    elif is_number(arrow) or _types.is_boolean(arrow):
        texts = as_text(array)
    else:
        texts = join('"', as_text(array) if _types.is_timestamp(arrow) else _escape(as_text(array)), '"')
    return texts.fill_null(_scalar("null")) if texts.null_count else texts


def json_objects(names: Sequence[str], columns: Sequence[pa.Array], rows: int, end: str = "") -> pa.Array:
    if not names:
        return pa.repeat("{}" + end, rows)
    pieces: list[pa.Array | str] = []
    for name, column in zip(names, columns, strict=True):
        pieces += [("," if pieces else "{") + json.dumps(name, ensure_ascii=False) + ":", as_json(column)]
    return join(*pieces, "}" + end)


def _is_container(arrow: pa.DataType) -> bool:
    return bool(_types.is_struct(arrow) or _types.is_map(arrow) or is_list(arrow))


def _join_lists(lists: pa.Array, entries: pa.Array) -> pa.Array:
    offsets = np.concatenate(([0], np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy())))
    return pc.binary_join(pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), entries, mask=lists.is_null()), ",")


def _floats(array: pa.Array) -> pa.Array:
    texts = array.cast(pa.string())
    whole = pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-"))
    if whole.true_count:  # So that the next reader sees a float too.
        texts = pc.if_else(whole, join(texts, ".0"), texts)
    if pc.is_finite(array).false_count:
        texts = pc.replace_substring(pc.replace_substring(texts, "inf", "Infinity"), "nan", "NaN")
    return texts


def _base64(value: bytes) -> str:
    return base64.b64encode(value).decode()


def _chosen(union: pa.Array, spell: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Each value of one of DuckDB's unions, spelled as the member that holds it."""
    codes = np.frombuffer(union.buffers()[1] or b"", np.int8, union.offset + len(union))[union.offset :]
    members = map(union.field, range(union.type.num_fields))
    return pc.choose(pa.array(codes), *map(spell, members))


def _escape(texts: pa.Array) -> pa.Array:
    special = text_bytes(texts).to_pybytes().translate(None, _PLAIN_IN_JSON)
    for character in map(chr, sorted(set(special), reverse=True)):  # The backslash first, since the others add more.
        texts = pc.replace_substring(texts, character, json.dumps(character)[1:-1])
    return texts
