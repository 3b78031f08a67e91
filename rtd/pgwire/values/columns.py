"""The cells of one column of a COPY FROM, as the values that its table stores."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.arrays import cast_array
from rtd.codecs.casting.faults import BadValueError, first_true
from rtd.codecs.casting.spelling import Spelling, text_bytes
from rtd.format.types import TICKS_PER_SECOND, Field, parse_type, type_from_arrow
from rtd.pgwire import types
from rtd.pgwire.types import PgType, column_of, table_column
from rtd.pgwire.values.calendar import BINARY_EPOCH_DAYS, DAY_US, FIRST_DAY, LAST_DAY, Zone
from rtd.pgwire.values.cells import Vector, from_slots, lists_of, mask_of, patch, sizes_of, slots
from rtd.pgwire.values.readers import ARROW_TYPES, CellError, read_each, read_texts
from rtd.pgwire.values.syntax import Nested, decode_text, out_of_range, parse_array
from rtd.pgwire.values.unpacking import bad_binary, split_usual_arrays, unpack_array, unpack_numerics
from rtd.sql.statement import StatementError

_BARE = r'[^{},"\\\s\v]+'
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_USUAL_ARRAY = rf"(?s)^\{{(?:(?:{_BARE}|{_QUOTED})(?:,(?:{_BARE}|{_QUOTED}))*)?\}}$"
_BINARY_EPOCH_US = BINARY_EPOCH_DAYS * DAY_US


@dataclass(frozen=True)
class ColumnReader:
    """Reads cells as `target`, and rounds them as PostgreSQL would for a column with this type modifier.

    A bad cell raises a `CellError`.
    """

    target: pa.DataType
    kind: PgType
    modifier: int
    is_binary: bool
    zone: Zone

    @classmethod
    def of(cls, field: pa.Field, is_binary: bool, zone: Zone) -> "ColumnReader":
        declared = (field.metadata or {}).get(b"paimon")
        modifier = table_column(Field(-1, field.name, parse_type(declared.decode()))).modifier if declared else -1
        return cls(field.type, column_of(field).type, modifier, is_binary, zone)

    def read(self, cells: pa.Array) -> pa.Array:
        if cells.null_count == len(cells):
            return pa.nulls(len(cells), self.target)
        if self.is_binary and self.kind not in (types.TEXT, types.JSON):
            return self._unpack(cells)
        return self._parse(checked_texts(cells))

    def _parse(self, texts: pa.Array) -> pa.Array:
        if self.kind is types.JSON:
            return self._parse_nested(texts)
        if self.kind.element:
            return self._with_elements(_split_arrays(texts))
        if self.kind is types.TEXT:
            return self._within_length(texts)
        exact = ARROW_TYPES[self.kind.oid] if pa.types.is_temporal(self.target) else self.target
        return self._stored(read_texts(texts, self.kind, exact, self.zone))

    def _unpack(self, cells: pa.Array) -> pa.Array:
        kind = self.kind
        if kind is types.BYTEA:
            return cells
        if kind is types.NUMERIC:
            return unpack_numerics(cells, self.target)
        if kind.element:
            lists = split_usual_arrays(cells, kind.element)
            if lists is None:
                lists = read_each(cells, pa.list_(pa.binary()), lambda data: _at_depth(unpack_array(data, kind), 1))
            return self._with_elements(lists)
        _refuse(sizes_of(cells, kind.size) != kind.size, lambda _: bad_binary(kind))
        fixed = cells.cast(pa.binary(kind.size))
        values = slots(fixed, f">i{kind.size}").astype(f"i{kind.size}")
        if kind is types.BOOL:
            return from_slots(values, pa.int8(), cells).cast(pa.bool_())
        if kind in (types.DATE, types.TIMESTAMP, types.TIMESTAMPTZ):
            epoch = BINARY_EPOCH_DAYS if kind is types.DATE else _BINARY_EPOCH_US
            # What would overflow is far outside of what a table holds, and stays so.
            values = np.minimum(values, np.iinfo(values.dtype).max - epoch) + epoch
        if self.target == pa.int8():
            _refuse(values != values.astype(np.int8), lambda index: out_of_range(int(values[index]), "tinyint"))
            return from_slots(values.astype(np.int8), self.target, cells)
        return self._stored(from_slots(values, ARROW_TYPES[kind.oid], cells))

    def _stored(self, values: pa.Array) -> pa.Array:
        """Round times to the column's precision, and refuse the dates and times that a table does not have."""
        if not pa.types.is_temporal(self.target):
            return values
        if self.kind is types.DATE:
            days = slots(values, np.int32)
            _refuse((days < FIRST_DAY) | (days > LAST_DAY), _outside_the_calendar)
            return values
        tick_us = 10**6 // TICKS_PER_SECOND[self.target.unit]
        step = max(tick_us, 10 ** (6 - self.modifier)) if 0 <= self.modifier < 6 else tick_us
        micros = slots(values, np.int64)
        if self.kind is types.TIME:
            rounded = (micros + step // 2) // step * step
            _refuse((micros < 0) | (micros >= DAY_US) | (rounded >= DAY_US), _not_a_time)
            return from_slots((rounded // tick_us).astype(np.int32), self.target, values)
        # PostgreSQL rounds a tie away from the year 2000.
        half = np.where(micros < _BINARY_EPOCH_US, (step - 1) // 2, step // 2)
        rounded = (np.clip(micros, -(2**62), 2**62) + half) // step * step
        _refuse((rounded < FIRST_DAY * DAY_US) | (rounded >= (LAST_DAY + 1) * DAY_US), _outside_the_calendar)
        return from_slots(rounded // tick_us, self.target, values)

    def _within_length(self, texts: pa.Array) -> pa.Array:
        """As SQL's standard has it, spaces beyond the length are dropped."""
        length = self.modifier - 4
        if length <= 0 or sizes_of(texts).max() <= length:
            return texts
        error = StatementError(f"value too long for a column of {length} characters", "22001")
        _refuse(mask_of(pc.greater(pc.utf8_length(pc.ascii_rtrim(texts, " ")), length)), lambda _: error)
        return pc.utf8_slice_codeunits(texts, 0, length)

    def _with_elements(self, lists: pa.Array) -> pa.Array:
        """Read the cells inside lists, to any depth."""
        sizes = pc.list_value_length(lists).fill_null(0).to_numpy()
        inner = lists.flatten()
        target = self.target.value_type
        reader = replace(self, target=target, kind=column_of(pa.field("", target)).type)
        try:
            elements = (
                reader._with_elements(inner) if pa.types.is_list(target) else reader.read(inner.view(pa.binary()))
            )
        except CellError as error:
            raise CellError(int(np.searchsorted(sizes.cumsum(), error.index, side="right")), error) from None
        return lists_of(sizes, elements, lists).cast(self.target)

    def _parse_nested(self, texts: pa.Array) -> pa.Array:
        """Maps, rows and lists of anything nested are JSON. Such a list may also be written as an array."""
        cells = pa.string()
        depth = 0
        inner = self.target
        while pa.types.is_list(inner):
            cells = pa.list_(cells)
            depth += 1
            inner = inner.value_type
        is_array = pc.match_substring_regex(texts, r"^\s*\{")
        if not depth or not is_array.true_count:
            return self._parse_json(texts)
        arrays = pc.if_else(is_array, texts, None)
        lists = read_each(arrays, cells, lambda text: _at_depth(parse_array(text, is_rectangular=False), depth))
        from_arrays = replace(self, is_binary=False)._with_elements(lists)
        return pc.if_else(is_array, from_arrays, self._parse_json(pc.if_else(is_array, None, texts)))

    def _parse_json(self, texts: pa.Array) -> pa.Array:
        try:
            return cast_array(texts, type_from_arrow(self.target), Spelling())
        except BadValueError as fault:
            problem = f"at {fault.path}: {fault.problem}" if fault.path else fault.problem
            raise CellError(fault.index, StatementError(problem, "22P02")) from None


def _refuse(is_bad: Vector, error: Callable[[int], StatementError]) -> None:
    if is_bad.any():
        index = int(is_bad.argmax())
        raise CellError(index, error(index))


def _outside_the_calendar(_: int) -> StatementError:
    return StatementError("a table holds only dates and timestamps of the years 1 to 9999", "22008")


def _not_a_time(_: int) -> StatementError:
    return StatementError("a table holds only times from 00:00:00 and before 24:00:00", "22008")


def checked_texts(cells: pa.Array) -> pa.Array:
    """The cells as strings, if they are UTF-8 without NUL."""
    try:
        texts = cells.cast(pa.string())
        index = first_true(pc.match_substring(cells, "\0")) if b"\0" in text_bytes(cells).to_pybytes() else None
        if index is None:
            return texts
    except pa.ArrowInvalid:
        pass  # Python finds the value, and says what is wrong with it.
    return read_each(cells, pa.string(), decode_text)


def _split_arrays(texts: pa.Array) -> pa.Array:
    """Lists of the elements' texts."""
    is_usual = pc.match_substring_regex(texts, _USUAL_ARRAY)
    usual = pc.if_else(is_usual, texts, None)
    bodies = pc.utf8_slice_codeunits(usual, 1, -1)
    if b'"' in text_bytes(bodies).to_pybytes():
        # No text holds a NUL, so one can mark the end of each element.
        split = pc.split_pattern(pc.replace_substring_regex(bodies, f"(?s)({_BARE}|{_QUOTED})(?:,|$)", "\\1\0"), "\0")
    else:
        split = pc.split_pattern(bodies, ",")
    # Only an empty array or the last mark gives an empty piece.
    pieces = split.flatten()
    is_element = sizes_of(pieces) > 0
    sizes = np.bincount(pc.list_parent_indices(split).to_numpy()[is_element], minlength=len(texts))
    spelled = pieces.filter(is_element)
    is_null = pc.equal(pc.ascii_upper(spelled), "NULL")
    elements = patch(spelled, mask_of(pc.starts_with(spelled, '"')), _unquote)
    lists = lists_of(sizes, pc.if_else(is_null, None, elements), usual)
    if not is_usual.false_count:
        return lists
    others = read_each(pc.if_else(is_usual, None, texts), lists.type, lambda text: _at_depth(parse_array(text), 1))
    return pc.coalesce(lists, others)


def _unquote(texts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(pc.utf8_slice_codeunits(texts, 1, -1), r"(?s)\\(.)", r"\1")


def _at_depth(array: Nested, depth: int) -> Nested:
    """Check that an array has as many dimensions as its column."""
    for item in array:
        if item is not None and isinstance(item, list) != (depth > 1):
            raise StatementError("an array does not have as many dimensions as its column", "2202E")
        if isinstance(item, list):
            _at_depth(item, depth - 1)
    return array
