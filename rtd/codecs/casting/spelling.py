"""How a column's values are written as text, and the steps that reading any kind of value shares."""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.faults import BadValueError, first_true, show
from rtd.codecs.remedies import Remedy

TEXT_NULLS = ("", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "\\N")
"""An unquoted CSV field with one of these texts is null, in any column."""
VALUE_NULLS = (*TEXT_NULLS, "None", "Null", "NaN", "nan", "NaT", "<NA>")
"""These texts are null in a column that does not hold text."""


@dataclass
class Spelling:
    """One column's conventions.

    Where `decimal` or `date_order` is open, a cast sets it from the first value that allows only one reading. It then
    holds for the column's later batches, so these must be cast in order, by one thread at a time.
    """

    nulls: frozenset[str] = frozenset()
    decimal: str | None = None
    date_order: str | None = None
    time_zone: str | None = None
    doubts_point: bool = False
    """Whether `1.234` may mean 1234, as it often does in files with semicolons."""
    time_unit: str | None = None
    cut_digits: bool = False
    settles: bool = True
    """Whether a value may settle what is open. It must not where chance decides which rows are read together."""


class UnreadableError(Exception):
    """One text is refused. The message goes after the text, as in `is not a number`."""

    def __init__(self, problem: str, *remedies: Remedy) -> None:
        super().__init__(problem)
        self.remedies = remedies


def tidy(texts: pa.Array, spelling: Spelling, *, keep_nan: bool) -> pa.Array:
    """Drop the spaces around values, and read null's spellings, quoted or not: here they cannot be meant as text."""
    data = text_bytes(texts).to_pybytes()
    if not data.isascii() or any(space in data for space in b" \t\r\n"):
        texts = pc.utf8_trim_whitespace(texts)
    nulls = spelling.nulls - {"NaN", "nan"} if keep_nan else spelling.nulls
    if nulls:
        is_null = pc.is_in(texts, pa.array(nulls, pa.string()))
        if is_null.true_count:
            return pc.if_else(is_null, None, texts)
    return texts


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
