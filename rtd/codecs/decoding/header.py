"""Finding a CSV text's delimiter and its header."""

import io
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import islice

from rtd.codecs.casting.faults import show
from rtd.codecs.casting.names import fold
from rtd.codecs.decoding.dialect import CsvRecord, Dialect
from rtd.codecs.decoding.options import ReadOptions
from rtd.codecs.decoding.streams import TextWindow
from rtd.codecs.remedies import OptionError, Remedy
from rtd.errors import InvalidInputError

_DELIMITERS = ",\t;|"
_SAMPLE_RECORDS = 40
_EXCEL_HINT = re.compile(r'"?sep=([,;|\t])"?[,;]*(?:\r\n|\n|\r)')
_VALUE = re.compile(r"\s*[-+]?[0-9][-0-9.,:/ TZ]*")


@dataclass(frozen=True)
class Header:
    dialect: Dialect
    names: list[str]
    line: int | None = None
    """None if the names were given, and the text has no header."""
    quotes_all: bool = False
    """Whether even numbers are quoted, so that quotes say nothing about a value."""


def read_header(window: TextWindow, known: Collection[str], options: ReadOptions, usual: str) -> Header:
    """Use up everything before the first row. `known` are the table's columns; `usual` is the format's delimiter."""
    _skip_lines(window, options.skip_rows or 0)
    folded = {fold(name) for name in known}
    dialect, sample = _choose_dialect(window, folded, options, usual)
    if not sample and (options.names is None or window.text.strip()):
        is_quoted = '"' in window.text
        problem = "a quote is not closed properly" if is_quoted else "the input is empty, with not even a header"
        raise InvalidInputError(f"line {window.line}: {problem}")
    if options.names is not None:
        return Header(dialect, list(options.names))
    at = 0 if options.skip_rows is not None else _find_header(sample, folded, window)
    header = sample[at]
    line = window.line_at(header.start)
    text = window.text + "\n"
    window.take(header.end)
    written = text[header.start : header.end]
    mark = dialect.delimiter
    if mark != " " and len(header.fields) > 1 and written.count(mark + " ") == written.count(mark):
        dialect = replace(dialect, is_padded=True)
    fields = next(Dialect(mark, dialect.has_quotes).records(dialect.without_padding(written)), header).fields
    quotes_all = any(
        any(map(str.isdigit, first_row.fields)) and dialect.is_all_quoted(text[header.start : first_row.end])
        for first_row in sample[at + 1 : at + 2]
    )
    return Header(dialect, [name if name in known else name.strip() for name in fields], line, quotes_all)


def _skip_lines(window: TextWindow, count: int) -> None:
    while not window.is_last and window.line_at(len(window.text)) <= count:
        window.take(len(window.text))
        window.extend()
    if left := min(count + 1 - window.line, len(window.text)):
        window.take(sum(map(len, islice(io.StringIO(window.text, newline=""), left))))


def _choose_dialect(
    window: TextWindow, folded: set[str], options: ReadOptions, usual: str
) -> tuple[Dialect, list[CsvRecord]]:
    """The dialect that fits best, and the first records as it reads them.

    `csv.Sniffer` would not do, since it knows nothing of the table's names and is misled by a title.
    """
    delimiters = usual + _DELIMITERS
    if hint := _EXCEL_HINT.match(window.text):
        delimiters = hint[1]
        window.take(hint.end())
    dialects = [Dialect(mark, not options.no_quotes) for mark in dict.fromkeys(options.delimiter or delimiters)]
    while True:
        text = window.text + "\n" if window.is_last else window.text
        samples = {dialect: list(islice(dialect.records(text), _SAMPLE_RECORDS)) for dialect in dialects}
        if any(samples.values()) or window.is_last:
            best = max(dialects, key=lambda dialect: _score(samples[dialect], folded, dialect.delimiter == usual))
            return best, samples[best]
        window.extend()


def _score(sample: list[CsvRecord], folded: set[str], is_usual: bool) -> tuple[float, ...]:
    """Best is a delimiter that brings out the table's names; then one that splits the records evenly."""
    if not sample:
        return (-1,)
    width = _usual_width(sample)
    even = [record for record in sample if len(record.fields) == width]
    matches = max(_matches(record, folded) for record in sample)
    splits = width > 1
    return matches, is_usual and matches > 0, splits * len(even), splits and not _values(even[0]), is_usual, width


def _find_header(sample: list[CsvRecord], folded: set[str], window: TextWindow) -> int:
    """Which record is the header. A title or notes may stand above it, but nothing that looks like a row is skipped."""
    if folded:
        at = max(range(len(sample)), key=lambda index: _matches(sample[index], folded))
        is_sure = 2 * _matches(sample[at], folded) > _filled(sample[at]) and len(sample[at].fields) > 1
    else:
        width = _usual_width(sample)
        wide = (at for at, record in enumerate(sample) if len(record.fields) >= width and 2 * _filled(record) > width)
        at = next(wide, 0)
        has_values_below = any(map(_values, sample[at + 1 : at + 2]))
        is_sure = not _values(sample[at]) and (sample[at].follows_blank or has_values_below)
    if at and is_sure:
        if all(_is_note(record, sample[at]) for record in sample[:at]):
            return at
        line = window.line_at(sample[at].start)
        raise OptionError(
            f"line {line} looks like the header, but what is above it looks like rows",
            Remedy("starts there", skip_rows=line - 1),
            Remedy("starts at the top", skip_rows=0),
        )
    if (values := _values(sample[0])) and not _matches(sample[0], folded):
        raise OptionError(
            f"line {window.line_at(sample[0].start)} should be the header, but has the value {show(values[0])}",
            Remedy("names the columns", names="a,b,c"),
            Remedy("says how many lines are above the header, even if that is 0", skip_rows=...),
        )
    return 0


def _is_note(record: CsvRecord, header: CsvRecord) -> bool:
    filled = _filled(record)
    return filled <= 1 or 2 * filled <= _filled(header) or (header.follows_blank and filled < _filled(header))


def _usual_width(sample: list[CsvRecord]) -> int:
    return Counter(len(record.fields) for record in reversed(sample)).most_common(1)[0][0]


def _matches(record: CsvRecord, folded: set[str]) -> int:
    """How many of the table's names the record has."""
    return len(folded.intersection(map(fold, record.fields))) if folded else 0


def _filled(record: CsvRecord) -> int:
    return sum(1 for field in record.fields if field.strip())


def _values(record: CsvRecord) -> list[str]:
    """The fields that look like numbers or dates, and so not like names."""
    return list(filter(_VALUE.fullmatch, record.fields))
