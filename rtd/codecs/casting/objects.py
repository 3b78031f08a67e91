"""Python's values, parsed JSON among them, cast to a type."""

import base64
import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, time
from decimal import Decimal
from functools import partial
from itertools import chain
from types import NoneType
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.faults import BadValueError, show
from rtd.codecs.casting.names import NameMatchError, match_names
from rtd.codecs.casting.nesting import build_lists, build_maps, build_rows
from rtd.codecs.casting.numbers import NUMBERS, settle_decimal_mark
from rtd.codecs.casting.scalars import cast_scalars
from rtd.codecs.casting.spelling import Spelling, tidy
from rtd.format.types import BINARIES, FLOATS, INTEGERS, TEXTS, DataType

_SEQUENCES = (list, tuple, np.ndarray)
_STRING = DataType("STRING")
_quoted = json.JSONEncoder(ensure_ascii=False).encode


class JsonNumber(str):
    """A JSON number with a fraction or exponent, as written, so that no digit is lost before its type is known."""

    __slots__ = ()


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON allows a key to occur twice, but one of its two values would be lost."""
    members = dict(pairs)
    if len(members) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the key {show(name)} occurs twice in one object")
    return members


def _integer(text: str) -> int | JsonNumber:
    """`-0` stays text, since a float column keeps its sign."""
    return JsonNumber(text) if text == "-0" else int(text)


JSON_DECODER = json.JSONDecoder(
    parse_float=JsonNumber, parse_int=_integer, parse_constant=JsonNumber, object_pairs_hook=_object
)

# The Python types that Arrow converts exactly as the rules for text would.
_NATIVE: dict[str, type] = {
    **dict.fromkeys(INTEGERS, int),
    **dict.fromkeys(TEXTS, str),
    **dict.fromkeys(BINARIES, bytes),
    "BOOLEAN": bool,
    "DOUBLE": float,
    "DATE": date,
}


def cast_objects(values: Sequence[Any], kind: DataType, spelling: Spelling) -> pa.Array:
    """The values as `kind.arrow`, or a BadValueError. Unless Arrow converts them exactly, they are read as text."""
    if kind.is_nested:
        return _cast_nested(values, kind, spelling)
    types = set(map(type, values)) - {NoneType}
    if kind.root == "DOUBLE" and types <= {JsonNumber}:
        floats = [None if value is None else float(value) for value in values]
        if math.inf not in floats and -math.inf not in floats:
            return pa.array(floats, kind.arrow)
    if types <= {_NATIVE.get(kind.root)}:
        with suppress(OverflowError, ValueError):  # The rules for text will say which value does not fit.
            return cast_scalars(pa.array(values, kind.arrow), kind, spelling)
    texts = _as_texts(values, kind)
    if str not in types:
        return cast_scalars(texts, kind, replace(spelling, nulls=frozenset(), decimal="."))
    if len(types) > 1 and kind.root not in TEXTS + BINARIES:
        return _cast_mixed(texts, pa.array([type(value) is str for value in values]), kind, spelling)
    return cast_scalars(texts, kind, spelling)


def refuse_nested_keys(values: Sequence[Any], kind: DataType) -> None:
    """A text key takes no JSON, since equal objects have many spellings, and a list is likelier meant as many keys."""
    if kind.root in TEXTS and not set(map(type, values)) <= {str}:
        for index, value in enumerate(values):
            if isinstance(value, (Mapping, *_SEQUENCES)):
                raise BadValueError(index, f"{show(value)} is not a single value, as a key must be")


def _cast_mixed(texts: pa.Array, was_text: pa.Array, kind: DataType, spelling: Spelling) -> pa.Array:
    """How the texts spell null and the decimal mark must not change the numbers beside them, such as -999 or 1.234."""
    texts = pc.if_else(was_text, tidy(texts, spelling, keep_nan=kind.root in FLOATS), texts)
    if kind.root in NUMBERS:
        settle_decimal_mark(texts.filter(was_text), spelling)
        if spelling.decimal == ",":
            texts = pc.if_else(was_text, texts, pc.replace_substring(texts, ".", ","))
    without_nulls = replace(spelling, nulls=frozenset())
    array = cast_scalars(texts, kind, without_nulls)
    spelling.decimal = without_nulls.decimal
    spelling.date_order = without_nulls.date_order
    return array


def _as_texts(values: Sequence[Any], kind: DataType) -> pa.Array:
    texts = [value if type(value) is str else _as_text(value, index, kind) for index, value in enumerate(values)]
    try:
        return pa.array(texts, pa.string())
    except UnicodeError as error:
        index = texts.index(getattr(error, "object", None))
        raise BadValueError(index, f"{show(texts[index])} is not valid Unicode") from None


def _as_text(value: Any, index: int, kind: DataType) -> str | None:
    if is_missing(value):
        return None
    if isinstance(value, np.generic) and not isinstance(value, np.datetime64 | np.floating | np.timedelta64):
        value = value.item()
    if kind.root in BINARIES:
        if isinstance(value, bytes | bytearray | memoryview):
            return base64.b64encode(value).decode()
    elif isinstance(value, bool):
        return "true" if value else "false"
    elif isinstance(value, int):
        if value.bit_length() <= 1024:
            return str(int(value))
    elif isinstance(value, float | np.floating):
        if math.isfinite(value) or kind.root in FLOATS:
            return str(value)
    elif isinstance(value, str):
        return str.__str__(value)
    elif isinstance(value, Decimal | UUID | np.datetime64):
        return str(value)
    elif isinstance(value, date | time):
        return value.isoformat()
    elif kind.root in TEXTS and isinstance(value, (Mapping, *_SEQUENCES)):
        try:
            return _as_json(value, index)
        except RecursionError:
            raise BadValueError(index, "the value nests too deeply to be stored as JSON") from None
    raise _wrong_type(value, index, kind)


def _as_json(value: Any, index: int) -> str:
    """Compact JSON text. `json.dumps` cannot write a number with exactly the digits that it came with."""
    if isinstance(value, np.ndarray):
        value = list(value) if value.ndim else value[()]
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise BadValueError(index, f"{show(key)} cannot be a key in JSON, since it is not text")
        return "{" + ",".join(f"{_quoted(key)}:{_as_json(item, index)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join([_as_json(item, index) for item in value]) + "]"
    text = _as_text(value, index, _STRING)
    if text is None:
        return "null"
    if not isinstance(value, JsonNumber | int | float | Decimal | np.number | np.bool_):
        return _quoted(text)
    if "NaN" in text or "Infinity" in text:
        raise BadValueError(index, f"{text} is not a number that JSON has")
    return text


def is_missing(value: object) -> bool:
    if isinstance(value, np.datetime64):
        return bool(np.isnat(value))
    # The missing values of pandas are known by name, since pandas is optional and slow to import.
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def _wrong_type(value: object, index: int, kind: DataType) -> BadValueError:
    shown = str(value)[:80] if isinstance(value, JsonNumber) else show(value)
    return BadValueError(index, f"{shown} cannot be stored as {str(kind).removesuffix(' NOT NULL')}")


def _cast_nested(values: Sequence[Any], kind: DataType, spelling: Spelling) -> pa.Array:
    cast = partial(cast_objects, spelling=spelling)
    values = [_container(value, index, kind) for index, value in enumerate(values)]
    is_null = pa.array([value is None for value in values], pa.bool_())
    if kind.root == "ROW":
        rows = [value or {} for value in values]
        try:
            members = columns_of(rows, [child.name for child in kind.children], noun="member")
        except NameMatchError as error:
            raise BadValueError(first_with(rows, error.name), str(error)) from None
        return build_rows(members, is_null, kind, cast)
    lengths = np.array([0 if value is None else len(value) for value in values], np.int64)
    entries = [entry for value in values if value is not None for entry in value]
    if kind.root == "ARRAY":
        return build_lists(lengths, is_null, entries, kind, cast)
    return build_maps(lengths, is_null, [key for key, _ in entries], [value for _, value in entries], kind, cast)


def _container(value: Any, index: int, kind: DataType) -> Any:
    """A row's mapping, a list's elements or a map's pairs. Text holds them as JSON."""
    if type(value) is str:
        try:
            value = JSON_DECODER.decode(value)
        except (ValueError, RecursionError) as error:
            raise BadValueError(index, f"{show(value)} is not the JSON of a {kind.root}: {error}") from None
    if is_missing(value):
        return None
    if kind.root in ("ROW", "ARRAY"):
        if isinstance(value, Mapping if kind.root == "ROW" else _SEQUENCES):
            return value
    elif isinstance(value, Mapping):
        return value.items()
    elif isinstance(value, _SEQUENCES):
        pairs = [(p["key"], p["value"]) if isinstance(p, dict) and p.keys() == {"key", "value"} else p for p in value]
        if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            return pairs
    raise _wrong_type(value, index, kind)


def names_of(rows: Sequence[Mapping[str, Any]], noun: str = "column") -> list[str]:
    """The keys of all rows, in order of appearance."""
    names = list(dict.fromkeys(chain.from_iterable(rows)))
    for name in names:
        if not isinstance(name, str):
            raise NameMatchError(f"{show(name)} cannot name a {noun}, since it is not text", name)
    return names


def columns_of(
    rows: Sequence[Mapping[str, Any]],
    known: Sequence[str] | Mapping[str, Any],
    *,
    ignore_unknown: bool = False,
    noun: str = "column",
) -> dict[str, list[Any]]:
    """Rows turned into columns, under their known names. A missing key is null."""
    names = names_of(rows, noun)
    positions = match_names(names, known, ignore_unknown=ignore_unknown, noun=noun)
    return {name: [row.get(names[position]) for row in rows] for name, position in positions.items()}


def first_with(rows: Sequence[Mapping[str, Any]], name: str) -> int:
    return next((index for index, row in enumerate(rows) if name in row), 0)
