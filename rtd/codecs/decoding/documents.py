"""JSON: objects one after another, as in JSON Lines, or in an array.

Each block goes to Arrow's parser first. Python's reads what that leaves, which is small bodies, unusual values and
errors, and knows the line of each.
"""

import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from enum import Enum, auto
from itertools import pairwise
from typing import Any

import pyarrow as pa

from rtd.codecs.casting.faults import Place, show
from rtd.codecs.casting.names import check_column_count
from rtd.codecs.casting.objects import JSON_DECODER, names_of
from rtd.codecs.decoding.arrow_json import ArrowParser
from rtd.codecs.decoding.options import ReadOptions
from rtd.codecs.decoding.parts import Part
from rtd.codecs.decoding.streams import BLOCK_BYTES, TextWindow, count_lines
from rtd.errors import InvalidInputError, TooLargeError
from rtd.format.types import NESTING_MAX
from rtd.units import KIB

_PART_ROWS_MAX = 4096
# Threads share this many blocks at a time. With fewer, they spend a quarter of their time waiting for one another.
_SHARED_BLOCKS = 4
_ARROW_CHARS_MIN = 4 * KIB
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_BETWEEN_ELEMENTS = re.compile(r"\}\s{0,64},\s{0,64}\{")


class _Expect(Enum):
    """What may come next. At the START that is an object or an array; after an object outside one, only an OBJECT."""

    START = auto()
    OBJECT = auto()
    FIRST_ELEMENT = auto()
    ELEMENT = auto()
    COMMA = auto()


# What comes next after a mark. The mark { stands for a whole object.
_NEXT = {
    (_Expect.START, "{"): _Expect.OBJECT,
    (_Expect.OBJECT, "{"): _Expect.OBJECT,
    (_Expect.START, "["): _Expect.FIRST_ELEMENT,
    (_Expect.FIRST_ELEMENT, "{"): _Expect.COMMA,
    (_Expect.FIRST_ELEMENT, "]"): _Expect.START,
    (_Expect.COMMA, ","): _Expect.ELEMENT,
    (_Expect.COMMA, "]"): _Expect.START,
    (_Expect.ELEMENT, "{"): _Expect.COMMA,
}
_IN_ARRAY = (_Expect.FIRST_ELEMENT, _Expect.ELEMENT, _Expect.COMMA)


class JsonReader:
    """Reads one text. Only the thread that iterates over `parts` changes it; `threads` parse blocks side by side."""

    def __init__(
        self,
        window: TextWindow,
        new_parser: Callable[[], ArrowParser | None],
        options: ReadOptions,
        threads: Executor | None,
    ) -> None:
        self._window = window
        self._new_parser = new_parser
        self._spelling = options.spelling()
        self._threads = threads
        self._expect = _Expect.START
        self._rows_before = 0

    def parts(self) -> Iterator[Part]:
        window = self._window
        while True:
            window.take(self._next_object(0))
            parser = self._new_parser() if len(window.text) >= _ARROW_CHARS_MIN else None
            if parser is not None and parser.honours(self._spelling):
                yield from self._by_arrow(parser)
            yield from self._by_python()
            if window.is_last:
                break
            is_shared = self._threads is not None and self._expect is _Expect.OBJECT
            window.extend(_SHARED_BLOCKS * BLOCK_BYTES - BLOCK_BYTES // 2 if is_shared else 0)
        if self._expect in _IN_ARRAY:
            raise InvalidInputError(f"line {window.line}: the JSON ends before its array is closed")

    def _next_object(self, position: int) -> int:
        """Pass the marks between objects. Returns where the next object starts, or else where the text ends."""
        text = self._window.text
        for mark in _NOT_SPACE.finditer(text, position):
            if (self._expect, mark[0]) not in _NEXT:
                wanted = "a comma or a closing bracket" if self._expect is _Expect.COMMA else "a row, as a JSON object"
                found = show(text[mark.start() : mark.start() + 30])
                line = self._window.line_at(mark.start())
                raise InvalidInputError(f"line {line}: expected {wanted}, but found {found}")
            if mark[0] == "{":
                return mark.start()
            self._expect = _NEXT[self._expect, mark[0]]
        return len(text)

    def _by_arrow(self, parser: ArrowParser) -> Iterator[Part]:
        """The window's whole objects as one part, if they are plain enough.

        Where objects end is a guess. If a cut falls inside an object or a string, what is before it will not parse.
        """
        text = self._window.text
        if self._expect in _IN_ARRAY:
            ends = _BETWEEN_ELEMENTS.finditer(text, max(0, len(text) - 64 * KIB))
            end = max((cut.start() + 1 for cut in ends), default=0)
            batches = [parser.parse_elements(text[:end])] if end else []
        else:
            end = len(text) if self._window.is_last else text.rfind("\n{") + 1
            count = _SHARED_BLOCKS if self._threads else 1
            cuts = sorted({0, end, *(text.find("\n{", end * at // count, end) + 1 for at in range(1, count))})
            pieces = (text[start:stop] for start, stop in pairwise(cuts))
            batches = list((self._threads.map if self._threads else map)(parser.parse_lines, pieces))
        if batches and all(batch is not None for batch in batches):
            batch = pa.concat_batches(batches)
            self._expect = _NEXT[self._expect, "{"]
            place = self._place(lambda index: _start_of(text, index), batch.num_rows)
            self._window.take(end)
            yield Part(batch.schema.names, batch.columns, batch.num_rows, place, self._spelling, is_json=True)

    def _by_python(self) -> Iterator[Part]:
        """The window's remaining whole objects."""
        position = 0
        rows: dict[int, dict[str, Any]] = {}
        while (position := self._next_object(position)) < len(self._window.text):
            if (parsed := self._parse_object(position)) is None:
                break
            row, end = parsed
            rows[position] = row
            position = end
            self._expect = _NEXT[self._expect, "{"]
            if len(rows) == _PART_ROWS_MAX:
                yield self._part(rows)
                rows = {}
        if rows:
            yield self._part(rows)
        self._window.take(position)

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
            if found.startswith(("}", "]")) and window.text[: error.pos].rstrip().endswith(","):
                problem = f"illegal trailing comma before {show(found)}"  # Python says so itself only from 3.13 on.
            raise InvalidInputError(f"line {where}: this is not JSON: {problem}") from None
        except ValueError as error:
            raise InvalidInputError(f"line {window.line_at(position)}: {str(error).split(';')[0]}") from None
        except RecursionError:
            raise TooLargeError(
                f"line {window.line_at(position)}: the JSON nests deeper than the limit of {NESTING_MAX} levels"
            ) from None

    def _part(self, by_start: dict[int, dict[str, Any]]) -> Part:
        rows = list(by_start.values())
        names = names_of(rows)
        check_column_count(len(names))
        place = self._place(lambda index: list(by_start)[index], len(rows))
        columns = [[row.get(name) for row in rows] for name in names]
        return Part(names, columns, len(rows), place, self._spelling, is_json=True)

    def _place(self, start_of: Callable[[int], int], rows: int) -> Place:
        """Names the next `rows` rows, given where each starts in the window as it is now."""
        text = self._window.text
        first_line = self._window.line
        first_row = self._rows_before + 1
        self._rows_before += rows
        in_array = self._expect is not _Expect.OBJECT

        def place(index: int) -> str:
            line = f"line {first_line + count_lines(text[: start_of(index)])}"
            return f"{line}, row {first_row + index}" if in_array else line  # An array may be all on one line.

        return place


def _start_of(text: str, index: int) -> int:
    """Where an object starts in a text that Arrow has parsed."""
    skipper = json.JSONDecoder(parse_int=str)
    start = 0
    for _ in range(index):
        start = text.index("{", skipper.raw_decode(text, start)[1])
    return start
