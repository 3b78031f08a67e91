"""How a column's values are written as text."""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.faults import BadValueError, first_true, show
from rtd.codecs.remedies import Remedy

TEXT_NULLS = ("", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "\\N")
"""What an unquoted CSV field says for null, in any column."""
VALUE_NULLS = (*TEXT_NULLS, "None", "Null", "NaN", "nan", "NaT", "<NA>")
"""What it may also say in a column that does not hold text."""


@dataclass
class Spelling:
    """One column's conventions. Those left open are settled by the first values that allow only one, and then hold."""

    nulls: frozenset[str] = frozenset()
    decimal: str | None = None
    date_order: str | None = None
    time_zone: str | None = None
    doubts_point: bool = False
    """Whether `1.234` may be a thousand and more, as in files with semicolons."""
    time_unit: str | None = None
    cut_digits: bool = False
    settles: bool = True
    """False where chance decides which rows are read together, so that no value may speak for another."""


class UnreadableError(Exception):
    """One text is refused. The message goes after the text, as in `is not a number`."""

    def __init__(self, problem: str, *remedies: Remedy) -> None:
        super().__init__(problem)
        self.remedies = remedies


def read_distinct(texts: pa.Array, target: pa.DataType, read: Callable[[str], object]) -> pa.Array:
    """The slow way, for spellings that Arrow does not know: Python reads each distinct text once."""
    encoded = texts.dictionary_encode()
    values = []
    for number, text in enumerate(encoded.dictionary.to_pylist()):
        try:
            values.append(read(text))
        except UnreadableError as error:
            index = first_true(pc.equal(encoded.indices, number)) or 0
            raise BadValueError(index, f"{show(text)} {error}", *error.remedies) from None
    return pa.array(values, target).take(encoded.indices)


def read_plain(texts: pa.Array, target: pa.DataType) -> pa.Array | None:
    """Arrow's reading of the texts, if it knows them all."""
    try:
        if len(texts) > 64:  # A failing cast is slow, since it words an error for every row.
            texts.slice(0, 16).cast(target)
        return texts.cast(target)
    except pa.ArrowInvalid:
        return None


def any_match(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.match_substring_regex(texts, pattern).true_count)


def all_match(texts: pa.Array, pattern: str) -> bool:
    return not pc.match_substring_regex(texts, pattern).false_count


def text_bytes(texts: pa.Array) -> pa.Buffer:
    """The bytes of a string array's values, end to end."""
    _, offsets, data = texts.buffers()
    if not len(texts) or data is None:
        return pa.py_buffer(b"")
    ends = memoryview(offsets).cast("B")[4 * texts.offset : 4 * (texts.offset + len(texts) + 1)].cast("i")
    return data[ends[0] : ends[-1]]
