"""One column's values, from Debezium's encodings to the table's type."""

import binascii
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from decimal import MAX_PREC, Context, Decimal
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.arrays import cast_array
from rtd.codecs.casting.dates import TEMPORALS
from rtd.codecs.casting.faults import BadValueError, bad_value, refuse_where, show
from rtd.codecs.casting.names import NameMatchError, match_names
from rtd.codecs.casting.nesting import build_lists, build_maps, build_rows
from rtd.codecs.casting.numbers import NUMBERS
from rtd.codecs.casting.objects import cast_objects, first_with, names_of
from rtd.codecs.casting.spelling import Spelling
from rtd.format.types import BINARIES, FLOATS, TEXTS, DataType
from rtd.rows.order import Indices
from rtd.sources.debezium.events import Values
from rtd.sources.debezium.options import EventOptions
from rtd.sources.debezium.schemas import (
    DECIMAL,
    STRUCTURED,
    TICKS,
    VARIABLE_DECIMAL,
    WALL_CLOCK_TEXTS,
    Declared,
    are_positions,
    member,
)
from rtd.sources.debezium.times import moment_texts, moments, needs_unit, structured_texts

_Piece = tuple[Indices, Callable[[], pa.Array]]
"""Some of a column's rows, and how to decode them."""

_BASE64 = r"^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
_HEX = r"^([0-9a-f]{2})*$"
_DIGITS = r"^-?([0-9]+(\.[0-9]+)?|Infinity)$"
_ENCODED_NAMES = {*TICKS, DECIMAL, VARIABLE_DECIMAL}
_WITH_SCHEMA = "or send the schema (schemas.enable=true)"
# These describe Arrow's widest decimal.
_DECIMAL_BYTES = 32
_DECIMAL_DIGITS_MAX = 76
# A decimal that is spelled out has at most this many bytes and this scale, which bounds the work and the text.
_SPELLED_MAX = 2048
_EXACT = Context(prec=MAX_PREC)
# `decimal.handling.mode=string` has its own words for these.
_NOT_FINITE = {"NAN": "NaN", "POSITIVE_INFINITY": "Infinity", "NEGATIVE_INFINITY": "-Infinity"}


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
        if form is dict and (kind.root in TEMPORALS or _is_structured(declared)):
            return self._decode_array(structured_texts(values), kind, declared)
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
            return self._cast(self._moments(values, kind, declared), kind)
        if not pa.types.is_string(values.type) or kind.is_nested:
            return self._cast(values, kind)
        if kind.root in BINARIES:
            return self._cast(self._bytes(values, declared), kind)
        if declared and name == DECIMAL:
            return self._cast(_decimals(values, declared.scale, kind), kind)
        if declared and declared.type == "bytes" and kind.root not in TEXTS:
            raise bad_value(values, 0, "is base64 of bytes, so its column must be BYTES")
        if kind.root == "DECIMAL" and pc.max(pc.binary_length(values)).as_py() > _DECIMAL_DIGITS_MAX:
            # Debezium misreads PostgreSQL's negative scales, and spells such a number with about 2,000 zeros.
            values = pc.replace_substring_regex(values, r"\.0+$", "")
        if kind.root in FLOATS:
            words = pc.index_in(values, pa.array(list(_NOT_FINITE)))
            values = pc.coalesce(pa.array(list(_NOT_FINITE.values())).take(words), values)
        if kind.root in NUMBERS and not declared:
            return self._decode_number_texts(values, kind)
        if kind.root in ("DATE", "TIME") or name in WALL_CLOCK_TEXTS:
            values = pc.replace_substring_regex(values, "Z$", "")
        return self._cast(values, kind)

    def _decode_variable(self, scales: pa.Array, texts: pa.Array, kind: DataType) -> pa.Array:
        """Decode decimals that each bring their own scale."""
        if not pa.types.is_integer(scales.type) or texts.type != pa.string() or scales.null_count + texts.null_count:
            index = int(np.asarray(pc.or_(scales.is_null(), texts.is_null())).argmax())
            raise BadValueError(index, 'a decimal that is an object needs a "scale" and a base64 "value"')

        def piece(scale: int) -> _Piece:
            rows = np.flatnonzero(scales.to_numpy() == scale)
            return rows, lambda: self._cast(_decimals(texts.take(rows), scale, kind), kind)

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
            return self._evident_bytes(texts)
        return _from_encoding(texts, mode)

    def _evident_bytes(self, texts: pa.Array) -> pa.Array:
        """Hex with an odd number of bytes is never base64, and the two kinds of base64 agree where they overlap."""
        is_hex = pc.and_(pc.match_substring_regex(texts, _HEX), pc.not_equal(texts, ""))
        problem = "may be hex or base64; set binary-mode to the connector's binary.handling.mode: base64 or hex"
        refuse_where(texts, pc.and_(is_hex, pc.match_substring_regex(texts, _BASE64)), problem)
        chosen = np.asarray(is_hex)
        pieces: list[_Piece] = [
            (np.flatnonzero(chosen), lambda: _from_encoding(texts.filter(chosen), "hex")),
            (np.flatnonzero(~chosen), lambda: _from_encoding(texts.filter(~chosen), "base64-url-safe")),
        ]
        return _assembled(pieces, len(texts), DataType("BYTES"))

    def _moments(self, ticks: pa.Array, kind: DataType, declared: Declared | None) -> pa.Array:
        """Dates, times or timestamps from counts, or their texts. A unit that the schema gives wins over the user's."""
        root = "TIMESTAMP" if kind.root == "TIMESTAMP_LTZ" else kind.root
        unit = "days" if root == "DATE" else self.options.units.get(self.column) or self.options.units.get("")
        if declared and declared.name in TICKS:
            root, unit = TICKS[declared.name]
        elif declared and declared.name.startswith("io.debezium.time."):
            raise bad_value(ticks, 0, f"is an {show(declared.name)}, so its column must be one of numbers")
        if not unit:
            advice = "set time-unit to ms, us or ns" + ("" if declared else f", {_WITH_SCHEMA}")
            problem = f"may count milliseconds, microseconds or nanoseconds; {advice}"
            refuse_where(ticks, needs_unit(ticks, root), problem)
            unit = "ns"
        return moment_texts(ticks, root, unit) if kind.root in TEXTS else moments(ticks, root, unit)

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
        if kind.root == "ARRAY" and form is dict and all(map(are_positions, values)):
            return self._decode_containers([list(value.values()) for value in values], kind, _as_array(declared))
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
        return _is_structured(declared) or (declared is not None and declared.name in _ENCODED_NAMES)
    return kind.root != "BOOLEAN"


def _is_structured(declared: Declared | None) -> bool:
    return declared is not None and declared.name.startswith(STRUCTURED)


def _as_array(declared: Declared | None) -> Declared | None:
    """The schema of an array that came as a document. It says something only if all elements are alike."""
    items = list(declared.members.values()) if declared else []
    return Declared("array", "", {"items": items[0]}) if items and items.count(items[0]) == len(items) else None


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


def _from_encoding(texts: pa.Array, mode: str) -> pa.Array:
    if mode == "hex":
        refuse_where(texts, pc.invert(pc.match_substring_regex(texts, _HEX, ignore_case=True)), "is not hex")
        return pa.array(map(bytes.fromhex, texts.to_pylist()), pa.binary())
    if mode == "base64-url-safe":
        texts = pc.replace_substring(pc.replace_substring(texts, "-", "+"), "_", "/")
    return pa.array(_from_base64(texts), pa.binary())


def _from_base64(texts: pa.Array) -> list[bytes]:
    """Arrow has no base64. Decoding the whole column at once with NumPy is no faster than this."""
    refuse_where(texts, pc.invert(pc.match_substring_regex(texts, _BASE64)), "is not base64")
    return list(map(binascii.a2b_base64, texts.to_pylist()))


def _decimals(texts: pa.Array, scale: int, kind: DataType) -> pa.Array:
    """Unscaled numbers in a form to cast to `kind`. That is their digits, unless Arrow's decimals are sure to do."""
    if kind.root not in TEXTS and abs(scale) <= _DECIMAL_DIGITS_MAX:
        is_short = pc.max(pc.binary_length(texts)).as_py() < _DECIMAL_BYTES * 4 // 3
        if is_short or kind.root not in FLOATS:
            return _unscaled_decimals(texts, scale)
    if abs(scale) > _SPELLED_MAX:
        raise BadValueError(0, f"a scale of {scale} is beyond the limit of {_SPELLED_MAX}")
    digits = []
    for index, data in enumerate(_from_base64(texts)):
        if not 0 < len(data) <= _SPELLED_MAX:
            raise bad_value(texts, index, "is empty, or has too many digits")
        number = Decimal(int.from_bytes(data, "big", signed=True)).scaleb(-scale, _EXACT)
        digits.append(format(number if kind.root in TEXTS else number.normalize(_EXACT), "f"))
    return pa.array(digits, pa.string())


def _unscaled_decimals(texts: pa.Array, scale: int) -> pa.Array:
    """Decode a column without nulls, of base64 of big-endian two's complement, as Java's BigInteger gives it."""
    words = []
    for index, data in enumerate(_from_base64(texts)):
        if not 0 < len(data) < _DECIMAL_BYTES:
            raise bad_value(texts, index, "is empty, or has too many digits for a DECIMAL")
        words.append(int.from_bytes(data, "big", signed=True).to_bytes(_DECIMAL_BYTES, "little", signed=True))
    return pa.array(words, pa.binary(_DECIMAL_BYTES)).view(pa.decimal256(_DECIMAL_DIGITS_MAX, scale))


def _has_variable_decimal(values: Values, declared: Declared | None) -> bool:
    """Without a schema, only its members tell such a decimal from an object, which a text column takes as JSON."""
    if declared:
        return declared.name == VARIABLE_DECIMAL
    objects = [value for value in values if type(value) is dict] if isinstance(values, list) else []
    return any(members.keys() == {"scale", "value"} for members in objects)
