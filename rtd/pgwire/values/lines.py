"""Finding the rows and the cells of COPY's text and CSV formats, with a flag for each byte.

Arrow's CSV reader has other rules: it knows no quote in the middle of a field, no octal escape, and no error for a
quote that is never closed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.pgwire.values.cells import Vector, constant, cut_cells, mask_of
from rtd.pgwire.values.options import CopyOptions, chosen_columns
from rtd.pgwire.values.splitting import Rows, malformed

_NEWLINE, _RETURN, _BACKSLASH, _POINT = b"\n\r\\."
_UNESCAPED = np.frombuffer(bytes.maketrans(b"bfnrtv", b"\b\f\n\r\t\v"), np.uint8)
_DIGIT_VALUES = np.array([int(chr(n), 16) if chr(n) in "0123456789abcdefABCDEF" else 16 for n in range(256)], np.uint8)


@dataclass(frozen=True)
class _Marks:
    """What quotes and escapes make of some bytes. The flags are `None` if there are none of those."""

    octets: Vector
    is_protected: Vector | None = None
    """Whether a delimiter or the end of a line would be data here."""
    is_markup: Vector | None = None
    """Whether this is a quote or an escape that is not part of the value."""

    def find(self, byte: int) -> Vector:
        """Flags for where the byte is not protected."""
        found: Vector = self.octets == byte
        return found if self.is_protected is None else found & ~self.is_protected

    def head(self, size: int) -> "_Marks":
        if self.is_protected is None or self.is_markup is None:
            return _Marks(self.octets[:size])
        return _Marks(self.octets[:size], self.is_protected[:size], self.is_markup[:size])


def _after(flags: Vector) -> Vector:
    """The flag of the byte before each one."""
    return np.concatenate([[False], flags[:-1]])


def _before(flags: Vector) -> Vector:
    """The flag of the byte after each one."""
    return np.concatenate([flags[1:], [False]])


def _escapes(data: bytes, escape: bytes) -> Vector:
    """Flags for the escapes that are not themselves escaped. `replace` pairs them from the left, as a parser would."""
    paired = data.replace(escape * 2, escape + b"\0")
    return np.asarray(np.frombuffer(paired, np.uint8) == escape[0])


def _mark_text(data: bytes) -> _Marks:
    octets = np.frombuffer(data, np.uint8)
    if b"\\" not in data:
        return _Marks(octets)
    is_escape = _escapes(data, b"\\")
    return _Marks(octets, _after(is_escape), is_escape)


def _mark_csv(data: bytes, quote: bytes, escape: bytes) -> _Marks:
    octets = np.frombuffer(data, np.uint8)
    if quote not in data:
        return _Marks(octets)
    is_quote = octets == quote[0]
    if escape == quote:
        is_inside = np.logical_xor.accumulate(is_quote)
        return _Marks(octets, is_inside, is_quote & ~(is_inside & _after(is_quote)))
    # An escape counts only inside quotes. So a quote that follows one is either data or an opening, and what comes
    # next is inside in both cases. Such a quote flips the state exactly if the others have left it outside.
    is_escape = _escapes(data, escape)
    is_escaped = is_quote & _after(is_escape)
    flips = is_quote & ~is_escaped
    flips[is_escaped] = np.diff(~np.logical_xor.accumulate(flips)[is_escaped], prepend=False)
    is_inside = np.logical_xor.accumulate(flips)
    return _Marks(octets, is_inside, flips | (is_escape & is_inside & _before(is_quote | (octets == escape[0]))))


class LineSplitter:
    """Splits input that starts at the start of a row. It keeps nothing between calls."""

    def __init__(self, names: Sequence[str], options: CopyOptions) -> None:
        self._names = names
        self._options = options
        self._force_null = chosen_columns("FORCE_NULL", options.force_null, names)
        self._force_not_null = chosen_columns("FORCE_NOT_NULL", options.force_not_null, names)

    def first_row_size(self, data: bytes) -> int | None:
        ends = self._mark(data).find(_NEWLINE)
        return int(ends.argmax()) + 1 if ends.any() else None

    def split(self, data: bytes) -> Rows:
        """The whole rows at the start of `data`."""
        marks = self._mark(data)
        bounds = np.concatenate([[0], np.flatnonzero(marks.find(_NEWLINE)) + 1])
        lines = self._count_lines(marks, bounds)
        starts = bounds[:-1]
        octets = marks.octets
        has_return = marks.find(_RETURN) if b"\r" in data else None
        ends = bounds[1:] - 1
        if has_return is not None:
            ends = ends - (has_return[ends - 1] & (ends > starts))
            has_return[ends] = False

        is_end_mark = ends - starts == 2
        is_end_mark &= (octets[starts] == _BACKSLASH) & (octets[ends - 1] == _POINT)
        is_last = bool(is_end_mark.any())
        count = int(is_end_mark.argmax()) if is_last else len(starts)
        size = int(bounds[count])

        def refuse(flags: Vector, problem: str) -> None:
            if flags[:size].any():
                raise malformed(int(lines[np.searchsorted(bounds, flags.argmax(), side="right") - 1]), problem)

        if has_return is not None:
            refuse(has_return, "a carriage return must be quoted or escaped, unless a newline follows it")
        if marks.is_protected is not None and not self._options.is_csv:
            refuse(marks.is_protected & (octets == _POINT), "end-of-copy marker is not alone on its line")
        columns = self._cut(marks.head(size), starts[:count], ends[:count], lines) if count else []
        return Rows(columns, np.diff(bounds[: count + 1]), lines[: count + 1], int(bounds[count + is_last]), is_last)

    def _mark(self, data: bytes) -> _Marks:
        options = self._options
        return _mark_csv(data, options.quote, options.escape) if options.is_csv else _mark_text(data)

    @staticmethod
    def _count_lines(marks: _Marks, bounds: Vector) -> Vector:
        """How many lines come before each bound. A row may take several."""
        is_newline = marks.octets == _NEWLINE
        if np.count_nonzero(is_newline) == len(bounds) - 1:
            return np.arange(len(bounds))
        return np.searchsorted(np.flatnonzero(is_newline), bounds)

    def _cut(self, marks: _Marks, starts: Vector, ends: Vector, lines: Vector) -> list[pa.Array]:
        firsts, lasts = self._fields(marks, starts, ends, lines)
        written = _columns(marks.octets, firsts, lasts)
        values = written
        if marks.is_markup is not None:
            is_csv = self._options.is_csv
            octets, is_markup = (marks.octets, marks.is_markup) if is_csv else _unescape(marks.octets, marks.is_markup)
            dropped = np.zeros(len(octets) + 1, np.int32)
            np.cumsum(is_markup, out=dropped[1:])
            values = _columns(octets[~is_markup], firsts - dropped[firsts], lasts - dropped[lasts])
        return list(map(self._with_nulls, written, values, self._force_null, self._force_not_null))

    def _with_nulls(self, written: pa.Array, values: pa.Array, force_null: bool, force_not_null: bool) -> pa.Array:
        """A field is null if it is written as null is, before quotes and escapes are undone."""
        null = constant(self._options.null)
        is_plain_null = mask_of(pc.equal(written, null))
        is_null = is_plain_null & (not force_not_null)
        if force_null:
            is_null |= mask_of(pc.equal(values, null)) & ~is_plain_null
        return pc.if_else(is_null, None, values) if is_null.any() else values

    def _fields(self, marks: _Marks, starts: Vector, ends: Vector, lines: Vector) -> tuple[Vector, Vector]:
        """Where each field of each row starts and ends."""
        is_delimiter = marks.find(self._options.delimiter[0])
        expected = len(self._names) - 1
        # Counting comes first, so that a flood of delimiters is refused before it takes memory.
        if np.count_nonzero(is_delimiter) == expected * len(starts):
            delimiters = np.flatnonzero(is_delimiter).reshape(len(starts), expected)
            firsts = np.column_stack([starts, delimiters + 1])
            lasts = np.column_stack([delimiters, ends])
            if (firsts[:, 0] <= lasts[:, 0]).all() and (firsts[:, -1] <= ends).all():
                return firsts, lasts
        counts = np.add.reduceat(is_delimiter, starts, dtype=np.int32)
        row = int((counts != expected).argmax())
        if counts[row] > expected:
            raise malformed(int(lines[row]), "extra data after last expected column")
        raise malformed(int(lines[row]), f'missing data for column "{self._names[counts[row] + 1]}"')


def _columns(octets: Vector, firsts: Vector, lasts: Vector) -> list[pa.Array]:
    return [cut_cells(octets, starts, ends) for starts, ends in zip(firsts.T, lasts.T, strict=True)]


def _unescape(octets: Vector, is_escape: Vector) -> tuple[Vector, Vector]:
    """Put the meaning of each escape after its backslash, and flag what is then left over."""
    places = np.flatnonzero(is_escape) + 1
    letters = octets[places]
    first, second, third = (_DIGIT_VALUES[octets.take(places + step, mode="clip")] for step in range(3))
    is_octal = first < 8
    is_hex = (letters == ord("x")) & (second < 16)
    has_second = is_hex | (is_octal & (second < 8))
    has_third = has_second & (third < np.where(is_hex, 16, 8).astype(np.uint8))
    bases = np.where(is_hex, np.uint8(16), np.uint8(8))
    numbers = first * is_octal
    numbers = np.where(has_second, numbers * bases + second, numbers)
    numbers = np.where(has_third, numbers * bases + third, numbers)
    meanings = octets.copy()
    meanings[places] = np.where(is_octal | is_hex, numbers, _UNESCAPED[letters])
    is_markup = is_escape.copy()
    is_markup[places[has_second] + 1] = True
    is_markup[places[has_third] + 2] = True
    return meanings, is_markup
