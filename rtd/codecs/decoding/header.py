"""Finding a CSV text's delimiter and its header."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice

from rtd.codecs.casting.faults import show
from rtd.codecs.casting.names import fold
from rtd.codecs.decoding.options import ReadOptions
from rtd.codecs.decoding.records import Grammar, grammar_of
from rtd.codecs.decoding.streams import TextWindow
from rtd.codecs.remedies import OptionError, Remedy
from rtd.errors import InvalidInputError

_DELIMITERS = ",\t;|"
_SAMPLE_RECORDS = 40
_LINE = re.compile(r"[^\r\n]*+(?:\r\n|\n|\r(?=[^\n]))")
_EXCEL_HINT = re.compile(r'"?sep=([,;|\t])"?[,;]*(?:\r\n|\n|\r)')
_VALUE = re.compile(r"\s*[-+]?[0-9][-0-9.,:/ TZ]*")


@dataclass(frozen=True)
class Header:
    grammar: Grammar
    names: list[str]
    line: int | None
    """None if the names were given, and the text has no header."""
    quotes_all: bool = False
    """Whether even numbers are quoted, so that quotes say nothing about a value."""


@dataclass(frozen=True)
class _Record:
    start: int
    end: int
    fields: list[str]
    follows_blank: bool

    @property
    def filled(self) -> int:
        return sum(1 for field in self.fields if field.strip())

    @property
    def has_values(self) -> bool:
        return any(map(_VALUE.fullmatch, self.fields))


def read_header(window: TextWindow, known: Collection[str] | None, options: ReadOptions, usual: str) -> Header:
    """Use up everything before the first row. `known` are the table's columns; `usual` is the format's delimiter."""
    _skip_lines(window, options.skip_rows or 0)
    delimiters = options.delimiter or usual + _DELIMITERS.replace(usual, "")
    if hint := _EXCEL_HINT.match(window.text):
        delimiters = options.delimiter or hint[1]
        window.take(hint.end())
    folded = {fold(name) for name in known or ()}
    while True:
        text = window.text + "\n" if window.is_last else window.text
        samples = {mark: _sample(grammar_of(mark, not options.no_quotes, False), text) for mark in delimiters}
        if any(samples.values()) or window.is_last:
            break
        window.extend()
    delimiter = max(delimiters, key=lambda mark: _score(samples[mark], folded, mark == usual))
    sample = samples[delimiter]
    if not sample and (options.names is None or text.strip()):
        problem = "a quote is not closed properly" if '"' in text else "the input is empty, with not even a header"
        raise InvalidInputError(f"line {window.line}: {problem}")
    if options.names is not None:
        return Header(grammar_of(delimiter, not options.no_quotes, False), list(options.names), None)
    header = sample[0] if options.skip_rows is not None else _find_header(sample, folded, window)
    raw = text[header.start : header.end]
    padded = delimiter != " " and 0 < raw.count(delimiter + " ") == raw.count(delimiter) and len(header.fields) > 1
    grammar = grammar_of(delimiter, not options.no_quotes, padded)
    line = window.line_at(header.start)
    window.take(header.end)
    names = [name if name in (known or ()) else name.strip() for name in grammar.fields(raw)]
    quotes_all = any(
        any(field.isdigit() for field in row.fields) and grammar.is_all_quoted(text[header.start : row.end])
        for row in sample[sample.index(header) + 1 :][:1]
    )
    return Header(grammar, names, line, quotes_all)


def _skip_lines(window: TextWindow, count: int) -> None:
    while count:
        position = 0
        while count and (line := _LINE.match(window.text, position)):
            position = line.end()
            count = count - 1
        window.take(position)
        if count and window.is_last:
            window.take(len(window.text))
            return
        if count:
            window.extend()


def _sample(grammar: Grammar, text: str) -> list[_Record]:
    sample: list[_Record] = []
    for record in islice(grammar.filled_records(text), _SAMPLE_RECORDS):
        follows_blank = bool(sample) and sample[-1].end < record.start()
        sample.append(_Record(record.start(), record.end(), grammar.fields(record[0]), follows_blank))
    return sample


def _matches(record: _Record, folded: set[str]) -> int:
    return len(folded.intersection(map(fold, record.fields))) if folded else 0


def _usual_width(sample: list[_Record]) -> int:
    return Counter(len(record.fields) for record in reversed(sample)).most_common(1)[0][0]


def _score(sample: list[_Record], folded: set[str], is_usual: bool) -> tuple[float, ...]:
    """Best is a delimiter that brings out the table's names; then one that splits the records evenly."""
    if not sample:
        return (-1,)
    width = _usual_width(sample)
    even = [record for record in sample if len(record.fields) == width]
    matches = max(_matches(record, folded) for record in sample)
    splits = width > 1
    return matches, is_usual and matches > 0, splits * len(even), splits and not even[0].has_values, is_usual, width


def _find_header(sample: list[_Record], folded: set[str], window: TextWindow) -> _Record:
    """A title or a few notes may stand above the header. Nothing that looks like a row is ever skipped."""
    if folded:
        at = max(range(len(sample)), key=lambda index: _matches(sample[index], folded))
        is_sure = 2 * _matches(sample[at], folded) > sample[at].filled and len(sample[at].fields) > 1
    else:
        width = _usual_width(sample)
        at = next((i for i, r in enumerate(sample) if len(r.fields) >= width and 2 * r.filled > width), 0)
        has_values_below = any(record.has_values for record in sample[at + 1 : at + 2])
        is_sure = not sample[at].has_values and (sample[at].follows_blank or has_values_below)
    header = sample[at]
    above = sample[:at]
    are_notes = all(
        record.filled <= 1
        or (header.follows_blank and record.filled < header.filled)
        or 2 * record.filled <= header.filled
        for record in above
    )
    if above and is_sure and are_notes:
        return header
    if above and is_sure:
        line = window.line_at(header.start)
        raise OptionError(
            f"line {line} looks like the header, but what is above it looks like rows",
            Remedy("starts there", skip_rows=line - 1),
            Remedy("starts at the top", skip_rows=0),
        )
    first = sample[0]
    if first.has_values and not _matches(first, folded):
        value = next(filter(_VALUE.fullmatch, first.fields))
        raise OptionError(
            f"line {window.line_at(first.start)} should be the header, but has the value {show(value)}",
            Remedy("names the columns", names="a,b,c"),
            Remedy("says how many lines are above the header, even if that is 0", skip_rows=...),
        )
    return first
