"""Events as they arrive: lines of a body or a file, or the keys and values of a topic."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, count

from rtd.codecs.casting.faults import Place
from rtd.codecs.decoding.streams import RECORD_CHARS_MAX
from rtd.errors import TooLargeError
from rtd.units import format_size


@dataclass(frozen=True)
class Records:
    values: Sequence[bytes]
    """JSON texts. A topic's null value is `null`."""
    place: Place
    keys: Sequence[bytes | None] | None = None
    """None for lines, which may hold their own."""

    def __len__(self) -> int:
        return len(self.values)

    def slice(self, start: int, stop: int) -> "Records":
        keys = None if self.keys is None else self.keys[start:stop]
        return Records(self.values[start:stop], lambda index: self.place(start + index), keys)


def read_records(blocks: Iterator[bytes]) -> Iterator[Records]:
    """The lines that are not blank, a block at a time."""
    number = 1
    rest = b""
    for block in blocks:
        *lines, rest = (rest + block).split(b"\n")
        if len(rest) > RECORD_CHARS_MAX:
            limit = format_size(RECORD_CHARS_MAX)
            raise TooLargeError(f"line {number + len(lines)}: an event is longer than the limit of {limit}")
        yield from _numbered(lines, number)
        number += len(lines)
    yield from _numbered([rest], number)


def _numbered(lines: list[bytes], first: int) -> Iterator[Records]:
    if first == 1 and lines:
        lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
    lines = list(map(bytes.strip, lines))
    if values := list(filter(None, lines)):
        numbers = list(compress(count(first), lines))
        yield Records(values, lambda index: f"line {numbers[index]}")
