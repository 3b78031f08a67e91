"""JSON: objects one after another, as in JSON Lines, or in one array."""

import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from enum import Enum, auto
from typing import Any, NoReturn

import pyarrow as pa

from rtd.codecs.casting.faults import Place, show
from rtd.codecs.casting.names import check_column_count
from rtd.codecs.casting.objects import JSON_DECODER, names_of
from rtd.codecs.decoding.options import ReadOptions
from rtd.codecs.decoding.parts import Part
from rtd.codecs.decoding.streams import TextWindow, count_lines
from rtd.errors import InvalidInputError, TooLargeError
from rtd.format.types import NESTING_MAX
from rtd.units import KIB

_PART_ROWS_MAX = 4096
_ARROW_CHARS_MIN = 4 * KIB
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_BETWEEN_ELEMENTS = re.compile(r"\}\s{0,64},\s{0,64}\{")


class _Expect(Enum):
    START = auto()
    OBJECT = auto()
    FIRST_ELEMENT = auto()
    ELEMENT = auto()
    COMMA = auto()


_AFTER_MARK = {
    (_Expect.START, "["): _Expect.FIRST_ELEMENT,
    (_Expect.FIRST_ELEMENT, "]"): _Expect.START,
    (_Expect.COMMA, "]"): _Expect.START,
    (_Expect.COMMA, ","): _Expect.ELEMENT,
}
_IN_ARRAY = (_Expect.FIRST_ELEMENT, _Expect.ELEMENT, _Expect.COMMA)


Parse = Callable[[str], pa.RecordBatch | None]
"""Reads objects with commas between them as columns, or leaves them to Python's parser."""


def read_documents(window: TextWindow, parse: Parse, options: ReadOptions, helper: Executor | None) -> Iterator[Part]:
    return _Reader(window, parse, options, helper).parts()


class _Reader:
    def __init__(self, window: TextWindow, parse: Parse, options: ReadOptions, helper: Executor | None) -> None:
        self._helper = helper
        self._window = window
        self._parse = parse
        self._options = options
        self._expect = _Expect.START
        self._rows_before = 0

    def parts(self) -> Iterator[Part]:
        window = self._window
        while True:
            yield from self._by_arrow()
            yield from self._by_python()
            if window.is_last:
                break
            window.extend()
        if self._expect in _IN_ARRAY:
            raise InvalidInputError(f"line {window.line}: the JSON ends before its array is closed")

    def _by_arrow(self) -> Iterator[Part]:
        """The window's whole objects in one go, if they are plain enough."""
        window = self._window
        text = self._window.text
        if len(text) < _ARROW_CHARS_MIN or (start := text.find("{")) < 0:
            return
        expect: _Expect | None = self._expect
        for mark in _NOT_SPACE.findall(text, 0, start):
            expect = expect and _AFTER_MARK.get((expect, mark))
        if expect in (_Expect.FIRST_ELEMENT, _Expect.ELEMENT):
            # A guess: if it is inside a string or an object, what is before it will not parse.
            cuts = [cut.start() for cut in _BETWEEN_ELEMENTS.finditer(text, max(start, len(text) - 64 * KIB))]
            end = cuts[-1] + 1 if cuts else 0
            expect = _Expect.COMMA
            batch = self._parse(text[start:end]) if end > start else None
        elif expect in (_Expect.START, _Expect.OBJECT):
            end = len(text) if window.is_last else text.rfind("\n") + 1
            expect = _Expect.OBJECT
            batch = self._parse_in_halves(text, start, end) if end > start else None
        else:
            return
        if batch is not None:
            place = self._place(lambda index: _start_of(text, start, index), batch.num_rows, expect is _Expect.COMMA)
            window.take(end)
            self._expect = expect
            yield Part(batch.schema.names, batch.columns, batch.num_rows, place, self._options.spelling(), is_json=True)

    def _parse_in_halves(self, text: str, start: int, end: int) -> pa.RecordBatch | None:
        """The helper takes half of the lines. If the cut is inside an object, neither half will parse."""
        cut = text.find("\n{", (start + end) // 2, end) + 1
        if not cut or self._helper is None:
            return self._parse_lines(text[start:end])
        second = self._helper.submit(self._parse_lines, text[cut:end])
        halves = [self._parse_lines(text[start:cut]), second.result()]
        return None if any(half is None for half in halves) else pa.concat_batches(halves)

    def _parse_lines(self, lines: str) -> pa.RecordBatch | None:
        objects = lines.replace("\n{", ",\n{")
        batch = self._parse(objects)
        commas_added = len(objects) - len(lines)
        return batch if batch is not None and batch.num_rows == commas_added + 1 else None

    def _by_python(self) -> Iterator[Part]:
        text = self._window.text
        position = 0
        rows: list[dict[str, Any]] = []
        starts: list[int] = []
        while found := _NOT_SPACE.search(text, position):
            position = found.start()
            mark = found[0]
            if mark != "{" or self._expect is _Expect.COMMA:
                self._expect = _AFTER_MARK.get((self._expect, mark)) or self._refuse_mark(position)
                position += 1
                continue
            if (parsed := self._parse_object(position)) is None:
                break
            rows.append(parsed[0])
            starts.append(position)
            position = parsed[1]
            self._expect = _Expect.COMMA if self._expect in _IN_ARRAY else _Expect.OBJECT
            if len(rows) == _PART_ROWS_MAX:
                yield self._part(rows, starts)
                rows = []
                starts = []
        if rows:
            yield self._part(rows, starts)
        self._window.take(position if found else len(text))

    def _parse_object(self, position: int) -> tuple[Any, int] | None:
        """The object and its end, or None if the window ends inside it."""
        window = self._window
        try:
            return JSON_DECODER.raw_decode(window.text, position)
        except json.JSONDecodeError as error:
            if not window.is_last and (error.pos > len(window.text) - 16 or error.msg.startswith("Unterminated")):
                return None
            found = window.text[error.pos : error.pos + 30]
            where = window.line_at(error.pos if found else position)
            problem = f"{error.msg.removesuffix(' at').lower()} at {show(found) if found else 'the end'}"
            raise InvalidInputError(f"line {where}: this is not JSON: {problem}") from None
        except ValueError as error:
            raise InvalidInputError(f"line {window.line_at(position)}: {str(error).split(';')[0]}") from None
        except RecursionError:
            raise TooLargeError(
                f"line {window.line_at(position)}: the JSON nests deeper than the limit of {NESTING_MAX} levels"
            ) from None

    def _refuse_mark(self, position: int) -> NoReturn:
        wanted = "a comma or a closing bracket" if self._expect is _Expect.COMMA else "a row, as a JSON object"
        found = show(self._window.text[position : position + 30])
        raise InvalidInputError(f"line {self._window.line_at(position)}: expected {wanted}, but found {found}")

    def _part(self, rows: list[dict[str, Any]], starts: list[int]) -> Part:
        names = names_of(rows)
        check_column_count(len(names))
        place = self._place(starts.__getitem__, len(rows), self._expect is not _Expect.OBJECT)
        columns = [[row.get(name) for row in rows] for name in names]
        return Part(names, columns, len(rows), place, self._options.spelling(), is_json=True)

    def _place(self, start_of: Callable[[int], int], rows: int, in_array: bool) -> Place:
        text = self._window.text
        first_line = self._window.line
        first_row = self._rows_before + 1
        self._rows_before += rows

        def place(index: int) -> str:
            line = f"line {first_line + count_lines(text[: start_of(index)])}"
            return f"{line}, row {first_row + index}" if in_array else line  # An array may be all on one line.

        return place


def _start_of(text: str, start: int, index: int) -> int:
    skipper = json.JSONDecoder(parse_int=str)
    for _ in range(index):
        start = text.index("{", skipper.raw_decode(text, start)[1])
    return start
