"""One column's values, from Debezium's encodings to the table's type."""

import base64
import binascii
import hashlib
import json
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.arrays import cast_array
from rtd.codecs.casting.dates import TEMPORALS
from rtd.codecs.casting.faults import BadValueError, bad_value, cast_or_refuse, refuse_where, show
from rtd.codecs.casting.names import NameMatchError, match_names
from rtd.codecs.casting.nesting import build_lists, build_maps, build_rows
from rtd.codecs.casting.numbers import NUMBERS
from rtd.codecs.casting.objects import cast_objects, first_with, names_of
from rtd.codecs.casting.spelling import Spelling
from rtd.format.types import BINARIES, TEXTS, TICKS_PER_SECOND, DataType
from rtd.rows.order import Indices, Mask
from rtd.sources.debezium.events import Values
from rtd.sources.debezium.options import EventOptions
from rtd.sources.debezium.schemas import DECIMAL, TICKS, VARIABLE_DECIMAL, WALL_CLOCK_TEXTS, Declared, member

_Piece = tuple[Indices, Callable[[], pa.Array]]
"""Some of a column's rows, and how to decode them."""

_BASE64 = r"^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
_HEX = r"^([0-9a-f]{2})*$"
_DIGITS = r"^-?([0-9]+(\.[0-9]+)?|Infinity)$"
_WITH_SCHEMA = "or send the schema (schemas.enable=true)"
# These describe Arrow's widest decimal.
_DECIMAL_BYTES = 32
_DECIMAL_DIGITS_MAX = 76


@dataclass(frozen=True)
class ColumnDecoder:
    """Undoes Debezium's encodings, and leaves the rest to the casts that all input goes through."""

    options: EventOptions
    spelling: Spelling
    column: str

    def decode(self, values: Values, kind: DataType, declared: Declared | None) -> pa.Array:
        """The values as `kind`, or a BadValueError. Parsed JSON may mix several forms, and each is decoded apart."""
        if not kind.is_nested and not _is_encoded(kind, declared) and not _has_variable_decimal(values, declared):
            return self._cast(values, kind)
        if not isinstance(values, list):
            rows = np.flatnonzero(values.is_valid())
            pieces = [(rows, partial(self._decode_array, values.drop_null(), kind, declared))]
        else:
            forms: dict[type, list[int]] = {}
            for index, value in enumerate(values):
                forms.setdefault(type(value), []).append(index)
            forms.pop(type(None), None)
            pieces = [
                (np.array(at), partial(self._decode_parsed, [values[index] for index in at], kind, declared))
                for at in forms.values()
            ]
        return _assembled(pieces, len(values), kind)

    def _cast(self, values: Values, kind: DataType) -> pa.Array:
        spelling = replace(self.spelling)  # A cast may settle what the spelling leaves open.
        return cast_objects(values, kind, spelling) if isinstance(values, list) else cast_array(values, kind, spelling)

    def _decode_parsed(self, values: list[Any], kind: DataType, declared: Declared | None) -> pa.Array:
        """Decode parsed JSON values that all have one Python type."""
        form = type(values[0])
        if kind.is_nested:
            return self._decode_containers(values, kind, declared)
        if form is dict and (kind.root == "DECIMAL" or _has_variable_decimal(values, declared)):
            scales = cast_objects([value.get("scale") for value in values], DataType("INT"), Spelling())
            texts = cast_objects([value.get("value") for value in values], DataType("STRING"), Spelling())
            return self._decode_variable(scales, texts, kind)
        if form is dict and kind.root in TEMPORALS:
            raise BadValueError(0, f"{show(values[0])} is from time.precision.mode=structured, which is not supported")
        if form is str or (form is int and _counts_time(kind, declared)):
            plain = cast_objects(values, DataType("STRING" if form is str else "BIGINT"), Spelling())
            return self._decode_array(plain, kind, declared)
        return self._cast(values, kind)

    def _decode_array(self, values: pa.Array, kind: DataType, declared: Declared | None) -> pa.Array:
        """Decode an Arrow array that has no nulls."""
        name = declared.name if declared else ""
        if pa.types.is_list(values.type) and kind.root == "ARRAY":
            elements = values.flatten(), member(declared, "items")
            return build_lists(pc.list_value_length(values).to_numpy(), values.is_null(), elements, kind, self._inner)
        if pa.types.is_struct(values.type) and sorted(values.type.names) == ["scale", "value"]:
            return self._decode_variable(values.field("scale"), values.field("value"), kind)
        if pa.types.is_integer(values.type) and _counts_time(kind, declared):
            return self._cast_decoded(self._moments(values, kind, declared), kind)
        if not pa.types.is_string(values.type) or kind.is_nested:
            return self._cast(values, kind)
        if kind.root in BINARIES:
            return self._cast(self._bytes(values, declared), kind)
        if declared and name == DECIMAL:
            return self._cast_decoded(_unscaled_decimals(values, declared.scale), kind)
        if kind.root in NUMBERS and not declared:
            return self._decode_number_texts(values, kind)
        if kind.root in ("DATE", "TIME") or name in WALL_CLOCK_TEXTS:
            values = pc.replace_substring_regex(values, "Z$", "")
        return self._cast(values, kind)

    def _cast_decoded(self, values: pa.Array, kind: DataType) -> pa.Array:
        """A column of text gets a decoded number or time as it would be printed."""
        return self._cast(values.cast(pa.string()) if kind.root in TEXTS else values, kind)

    def _decode_variable(self, scales: pa.Array, texts: pa.Array, kind: DataType) -> pa.Array:
        """Decode decimals that each bring their own scale."""
        if not pa.types.is_integer(scales.type) or texts.type != pa.string() or scales.null_count + texts.null_count:
            index = int(np.asarray(pc.or_(scales.is_null(), texts.is_null())).argmax())
            raise BadValueError(index, 'a decimal that is an object needs a "scale" and a base64 "value"')

        def piece(scale: int) -> _Piece:
            rows = np.flatnonzero(scales.to_numpy() == scale)
            return rows, lambda: self._cast_decoded(_unscaled_decimals(texts.take(rows), scale), kind)

        return _assembled(map(piece, scales.unique().to_pylist()), len(texts), kind)

    def _decode_number_texts(self, texts: pa.Array, kind: DataType) -> pa.Array:
        """Without a schema, text may be digits or the bytes of an unscaled number."""
        mode = self.options.decimal_mode
        is_base64 = pc.match_substring_regex(texts, _BASE64)
        if mode == "string":
            return self._cast(texts, kind)
        if kind.root != "DECIMAL":
            problem = (
                "may be base64 of a decimal, whose scale is unknown; "
                f"make the column a DECIMAL, set decimal-mode to string if it is digits, {_WITH_SCHEMA}"
            )
            refuse_where(texts, pc.and_not(is_base64, pc.equal(texts, "Infinity")), problem)
            return self._cast(texts, kind)
        if mode is None:
            problem = (
                "is valid both as base64 and as digits; "
                f"set decimal-mode to the connector's decimal.handling.mode, precise or string, {_WITH_SCHEMA}"
            )
            refuse_where(texts, pc.and_(is_base64, pc.match_substring_regex(texts, _DIGITS)), problem)
        encoded = np.asarray(is_base64) | (mode == "precise")
        pieces: list[_Piece] = [
            (np.flatnonzero(encoded), lambda: self._cast(_unscaled_decimals(texts.filter(encoded), kind.scale), kind)),
            (np.flatnonzero(~encoded), lambda: self._cast(texts.filter(~encoded), kind)),
        ]
        return _assembled(pieces, len(texts), kind)

    def _bytes(self, texts: pa.Array, declared: Declared | None) -> pa.Array:
        """A schema says `bytes` only for base64. For any other mode it says `string`."""
        mode = "base64" if declared and declared.type == "bytes" else self.options.binary_mode
        if mode is None:
            problem = "may be hex or base64; set binary-mode to the connector's binary.handling.mode: base64 or hex"
            refuse_where(texts, pc.and_(pc.match_substring_regex(texts, _HEX), pc.not_equal(texts, "")), problem)
        if mode == "hex":
            refuse_where(texts, pc.invert(pc.match_substring_regex(texts, _HEX, ignore_case=True)), "is not hex")
            return pa.array(map(bytes.fromhex, texts.to_pylist()), pa.binary())
        if mode == "base64-url-safe":
            texts = pc.replace_substring(pc.replace_substring(texts, "-", "+"), "_", "/")
        return pa.array(_from_base64(texts), pa.binary())

    def _moments(self, ticks: pa.Array, kind: DataType, declared: Declared | None) -> pa.Array:
        """Dates, times or timestamps from counts. A unit that the schema gives wins over the user's."""
        root = kind.root
        unit = self.options.units.get(self.column) or self.options.units.get("")
        if declared and declared.name in TICKS:
            root, unit = TICKS[declared.name]
        if root == "DATE":
            return cast_or_refuse(ticks, pa.int32(), "is outside the years 1 to 9999").view(pa.date32())
        if not unit:
            advice = "set time-unit to ms, us or ns" + ("" if declared else f", {_WITH_SCHEMA}")
            raise bad_value(ticks, 0, f"may count milliseconds, microseconds or nanoseconds; {advice}")
        if root != "TIME":
            if unit == "ns":
                refuse_where(ticks, pc.is_in(ticks, pa.array([2**63 - 1, -(2**63)])), "stands for infinity")
            return ticks.view(pa.timestamp(unit))
        day = 86400 * TICKS_PER_SECOND[unit]
        refuse_where(ticks, pc.or_(pc.less(ticks, 0), pc.greater_equal(ticks, day)), "is not a time of day")
        return ticks.cast(pa.int32()).view(pa.time32(unit)) if unit == "ms" else ticks.view(pa.time64(unit))

    def _decode_containers(self, values: list[Any], kind: DataType, declared: Declared | None) -> pa.Array:
        form = type(values[0])
        is_null = pa.array(np.zeros(len(values), np.bool_))
        if kind.root == "ROW" and form is dict:
            names = names_of(values)
            try:
                found = match_names(names, [child.name for child in kind.children], noun="member")
            except NameMatchError as error:
                raise BadValueError(first_with(values, error.name), str(error)) from None
            given = {name: names[at] for name, at in found.items()}
            members = {name: ([row.get(at) for row in values], member(declared, at)) for name, at in given.items()}
            return build_rows(members, is_null, kind, self._inner)
        if kind.root == "ARRAY" and form is list:
            elements = [element for value in values for element in value], member(declared, "items")
            return build_lists(np.array(list(map(len, values))), is_null, elements, kind, self._inner)
        if kind.root == "MAP" and form in (dict, list):
            pairs = [pair for value in values for pair in (value.items() if form is dict else value)]
            if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
                keys = [key for key, _ in pairs], member(declared, "keys")
                items = [item for _, item in pairs], member(declared, "values")
                return build_maps(np.array(list(map(len, values))), is_null, keys, items, kind, self._inner)
        return self._cast(values, kind)

    def _inner(self, given: tuple[Values, Declared | None], kind: DataType) -> pa.Array:
        return self.decode(given[0], kind, given[1])


def _is_encoded(kind: DataType, declared: Declared | None) -> bool:
    """Whether values for a column of this type may need more than a cast."""
    if kind.root in TEXTS:
        return declared is not None and (declared.name in TICKS or declared.name in (DECIMAL, VARIABLE_DECIMAL))
    return kind.root != "BOOLEAN"


def _counts_time(kind: DataType, declared: Declared | None) -> bool:
    """Whether integers are to be read as times. A column of numbers keeps the count as it is."""
    return kind.root in TEMPORALS or (kind.root in TEXTS and declared is not None and declared.name in TICKS)


def _assembled(pieces: Iterable[_Piece], count: int, kind: DataType) -> pa.Array:
    """A column of `count` values, with the pieces in their places and null in the rest."""
    arrays = [pa.nulls(1, kind.arrow)]
    picks = np.zeros(count, np.intp)
    end = 1
    for rows, decode in pieces:
        if not len(rows):
            continue
        try:
            array = decode()
        except BadValueError as fault:
            raise fault.inside(int(rows[fault.index]), "") from None
        if len(rows) == count:
            return array
        arrays.append(array)
        picks[rows] = np.arange(end, end + len(rows))
        end += len(rows)
    return pa.concat_arrays(arrays).take(picks)


def _from_base64(texts: pa.Array) -> list[bytes]:
    """Arrow has no base64. Decoding the whole column at once with NumPy is no faster than this."""
    refuse_where(texts, pc.invert(pc.match_substring_regex(texts, _BASE64)), "is not base64")
    return list(map(binascii.a2b_base64, texts.to_pylist()))


def _unscaled_decimals(texts: pa.Array, scale: int) -> pa.Array:
    """Decode a column without nulls, of base64 of big-endian two's complement, as Java's BigInteger gives it."""
    if abs(scale) > _DECIMAL_DIGITS_MAX:
        raise BadValueError(0, f"a scale of {scale} is beyond any DECIMAL")
    words = []
    for index, data in enumerate(_from_base64(texts)):
        if not 0 < len(data) < _DECIMAL_BYTES:
            raise bad_value(texts, index, "is empty, or has too many digits for a DECIMAL")
        words.append(int.from_bytes(data, "big", signed=True).to_bytes(_DECIMAL_BYTES, "little", signed=True))
    return pa.array(words, pa.binary(_DECIMAL_BYTES)).view(pa.decimal256(_DECIMAL_DIGITS_MAX, scale))


def without_placeholders(values: Values, placeholder: str) -> tuple[Values, Mask]:
    """The values with null for each placeholder, and where those were.

    Debezium sends one for a large value that an update left alone, and that PostgreSQL therefore did not log.
    """
    texts, lists = _placeholder_forms(placeholder)
    if isinstance(values, list):
        forms = (*texts, *lists, {placeholder: placeholder})
        marks = [value in forms for value in values]
        return [None if mark else value for mark, value in zip(marks, values, strict=True)], np.array(marks, np.bool_)
    found = np.zeros(len(values), np.bool_)
    if pa.types.is_string(values.type):
        found = np.asarray(pc.is_in(values, pa.array(texts)))
    elif pa.types.is_list(values.type) and not pa.types.is_nested(values.type.value_type):
        joined = pc.binary_join(values.cast(pa.list_(pa.string())), ",")
        lengths = pc.list_value_length(values)
        for form in lists:
            same = pc.and_(pc.equal(joined, ",".join(map(str, form))), pc.equal(lengths, len(form)))
            found |= np.asarray(same.fill_null(False))
    return values.take(pa.array(np.arange(len(values)), mask=found)) if found.any() else values, found


@lru_cache(maxsize=16)
def _placeholder_forms(text: str) -> tuple[list[str], list[list[Any]]]:
    """The placeholder as text, bytea and hstore, and then as arrays of text, bytea, integers and UUIDs."""
    data = text.encode()
    encoded = base64.b64encode(data).decode()
    hstore = json.dumps({text: text}, separators=(",", ":"), ensure_ascii=False)
    named = uuid.UUID(bytes=hashlib.md5(data, usedforsecurity=False).digest(), version=3)
    return [text, encoded, hstore], [[text], [encoded], np.frombuffer(data, np.int8).tolist(), [str(named)]]


def _has_variable_decimal(values: Values, declared: Declared | None) -> bool:
    """Without a schema, only its members tell such a decimal from an object, which a text column takes as JSON."""
    if declared:
        return declared.name == VARIABLE_DECIMAL
    objects = [value for value in values if type(value) is dict] if isinstance(values, list) else []
    return any(members.keys() == {"scale", "value"} for members in objects)
