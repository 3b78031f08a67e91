"""One column's values, from Debezium's encodings to the table's type."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rtd.codecs.casting.arrays import cast_array
from rtd.codecs.casting.faults import BadValueError, bad_value, cast_or_refuse, refuse_where, show
from rtd.codecs.casting.names import NameMatchError, match_names
from rtd.codecs.casting.nesting import build_lists, build_maps, build_rows
from rtd.codecs.casting.objects import cast_objects, first_with, names_of
from rtd.codecs.casting.spelling import Spelling
from rtd.format.types import BINARIES, FLOATS, INTEGERS, TEXTS, TICKS_PER_SECOND, TIMESTAMPS, DataType
from rtd.sources.debezium.binaries import BASE64, HEX, from_base64, from_hex, matches, unscaled_decimals
from rtd.sources.debezium.connect import DECIMAL, TICKS, VARIABLE_DECIMAL, WALL_CLOCK_TEXTS, Declared, member
from rtd.sources.debezium.options import EventOptions
from rtd.sources.debezium.runs import Values

Piece = tuple[NDArray[np.intp], Callable[[], pa.Array]]
"""Some of a column's rows, and how to decode them."""

_NUMBERS = (*INTEGERS, *FLOATS, "DECIMAL")
_TEMPORAL = ("DATE", "TIME", *TIMESTAMPS)
_DIGITS = r"^-?([0-9]+(\.[0-9]+)?|Infinity)$"
_WITH_SCHEMA = "or send the schema (schemas.enable=true)"
_VARIABLE = DataType("INT", False), DataType("STRING", False)


@dataclass(frozen=True)
class ColumnDecoder:
    options: EventOptions
    column: str

    def decode(self, values: Values, kind: DataType, declared: Declared | None) -> pa.Array:
        """The values as `kind`, or a BadValueError."""
        if not kind.is_nested and not _is_encoded(kind, declared):
            return self._cast(values, kind)
        if not isinstance(values, list):
            rows = np.flatnonzero(values.is_valid())
            pieces = [(rows, partial(self._decode_alike, values.drop_null(), kind, declared))]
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
        spelling = Spelling(decimal=".", time_zone=self.options.time_zone)
        return cast_objects(values, kind, spelling) if isinstance(values, list) else cast_array(values, kind, spelling)

    def _decode_parsed(self, values: list[Any], kind: DataType, declared: Declared | None) -> pa.Array:
        """Parsed JSON of one Python type."""
        form = type(values[0])
        if kind.is_nested:
            return self._decode_containers(values, kind, declared)
        if form is dict and (kind.root == "DECIMAL" or (declared and declared.name == VARIABLE_DECIMAL)):
            scales, texts = (
                cast_objects([value.get(name) for value in values], part, Spelling())
                for name, part in zip(("scale", "value"), _VARIABLE, strict=True)
            )
            return self._decode_variable(scales, texts, kind)
        if form is dict and kind.root in _TEMPORAL:
            raise BadValueError(0, f"{show(values[0])} is from time.precision.mode=structured, which is not supported")
        if form is str or (form is int and _counts_time(kind, declared)):
            plain = cast_objects(values, DataType("STRING" if form is str else "BIGINT"), Spelling())
            return self._decode_alike(plain, kind, declared)
        return self._cast(values, kind)

    def _decode_alike(self, values: pa.Array, kind: DataType, declared: Declared | None) -> pa.Array:
        """An Arrow array without nulls."""
        name = declared.name if declared else ""
        if pa.types.is_list(values.type) and kind.root == "ARRAY":
            elements = values.flatten(), member(declared, "items")
            return build_lists(pc.list_value_length(values).to_numpy(), values.is_null(), elements, kind, self._inner)
        if pa.types.is_struct(values.type) and sorted(values.type.names) == ["scale", "value"]:
            return self._decode_variable(values.field("scale"), values.field("value"), kind)
        if pa.types.is_integer(values.type) and _counts_time(kind, declared):
            return self._exactly(self._moments(values, kind, declared), kind)
        if not pa.types.is_string(values.type) or kind.is_nested:
            return self._cast(values, kind)
        if kind.root in BINARIES:
            return self._cast(self._bytes(values, declared), kind)
        if declared and name == DECIMAL:
            return self._exactly(unscaled_decimals(values, declared.scale), kind)
        if kind.root in _NUMBERS and not declared:
            return self._decode_number_texts(values, kind)
        if kind.root in ("DATE", "TIME") or name in WALL_CLOCK_TEXTS:
            values = pc.replace_substring_regex(values, "Z$", "")
        return self._cast(values, kind)

    def _exactly(self, values: pa.Array, kind: DataType) -> pa.Array:
        return self._cast(values.cast(pa.string()) if kind.root in TEXTS else values, kind)

    def _decode_variable(self, scales: pa.Array, texts: pa.Array, kind: DataType) -> pa.Array:
        if not pa.types.is_integer(scales.type) or texts.type != pa.string() or scales.null_count + texts.null_count:
            index = int(np.asarray(pc.or_(scales.is_null(), texts.is_null())).argmax())
            raise BadValueError(index, 'a decimal that is an object needs a "scale" and a base64 "value"')

        def piece(scale: int) -> Piece:
            rows = np.flatnonzero(scales.to_numpy() == scale)
            return rows, lambda: self._exactly(unscaled_decimals(texts.take(rows), scale), kind)

        return _assembled(map(piece, scales.unique().to_pylist()), len(texts), kind)

    def _decode_number_texts(self, texts: pa.Array, kind: DataType) -> pa.Array:
        """Without a schema, text may be digits or the bytes of an unscaled number."""
        mode = self.options.decimal_mode
        is_base64 = matches(texts, BASE64)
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
            refuse_where(texts, pc.and_(is_base64, matches(texts, _DIGITS)), problem)
        encoded = np.asarray(is_base64) | (mode == "precise")
        pieces: list[Piece] = [
            (np.flatnonzero(encoded), lambda: self._cast(unscaled_decimals(texts.filter(encoded), kind.scale), kind)),
            (np.flatnonzero(~encoded), lambda: self._cast(texts.filter(~encoded), kind)),
        ]
        return _assembled(pieces, len(texts), kind)

    def _bytes(self, texts: pa.Array, declared: Declared | None) -> pa.Array:
        mode = "base64" if declared and declared.type == "bytes" else self.options.binary_mode
        if mode is None:
            problem = "may be hex or base64; set binary-mode to the connector's binary.handling.mode: base64 or hex"
            refuse_where(texts, pc.and_(matches(texts, HEX), pc.not_equal(texts, "")), problem)
        if mode == "base64-url-safe":
            texts = pc.replace_substring(pc.replace_substring(texts, "-", "+"), "_", "/")
        return from_hex(texts) if mode == "hex" else from_base64(texts)

    def _moments(self, ticks: pa.Array, kind: DataType, declared: Declared | None) -> pa.Array:
        if declared and declared.name in TICKS:
            root, unit = TICKS[declared.name]
        elif kind.root == "DATE":
            root = "DATE"
            unit = "days"
        else:
            root = kind.root
            unit = self.options.units.get(self.column) or self.options.units.get("", "")
        if not unit:
            advice = "set time-unit to ms, us or ns" + ("" if declared else f", {_WITH_SCHEMA}")
            raise bad_value(ticks, 0, f"may count milliseconds, microseconds or nanoseconds; {advice}")
        if root == "DATE":
            return cast_or_refuse(ticks, pa.int32(), "is outside the years 1 to 9999").view(pa.date32())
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
    if kind.root in TEXTS:
        return declared is not None and (declared.name in TICKS or declared.name in (DECIMAL, VARIABLE_DECIMAL))
    return kind.root != "BOOLEAN"


def _counts_time(kind: DataType, declared: Declared | None) -> bool:
    """A column of numbers keeps the count as it is."""
    return kind.root in _TEMPORAL or (kind.root in TEXTS and declared is not None and declared.name in TICKS)


def _assembled(pieces: Iterable[Piece], count: int, kind: DataType) -> pa.Array:
    """The pieces in their places, and null in the rest."""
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
        picks[rows] = np.arange(end, end := end + len(rows))
    return pa.concat_arrays(arrays).take(picks)
