"""CSV and TSV, read a block at a time into columns of text."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rtd.codecs.casting.faults import show
from rtd.codecs.casting.names import COLUMNS_MAX, check_column_count
from rtd.codecs.casting.spelling import TEXT_NULLS, VALUE_NULLS
from rtd.codecs.decoding.dialect import Dialect
from rtd.codecs.decoding.header import Header, read_header
from rtd.codecs.decoding.options import ReadOptions
from rtd.codecs.decoding.parts import Part
from rtd.codecs.decoding.streams import TextWindow, count_lines
from rtd.codecs.remedies import OptionError, Remedy
from rtd.errors import InvalidInputError
from rtd.units import KIB

_DELIMITERS_MAX = 1 << 20
_FOOTER_CHARS_MAX = 64 * KIB
_FOOTER_LINES_MAX = 100
_TOTALS = re.compile(r"\s*(grand )?totals?:?\s*", re.IGNORECASE)


def read_delimited(window: TextWindow, known: Collection[str], options: ReadOptions, usual: str) -> Iterator[Part]:
    """There is always at least one part, so that a header without rows is checked too."""
    header = read_header(window, known, options, usual)
    check_column_count(len(header.names))
    delimiter = header.dialect.delimiter
    nulls = frozenset(VALUE_NULLS if options.null is None else ("", *options.null))
    spelling = replace(options.spelling(), nulls=nulls, doubts_point=delimiter == ";")
    for line, text in _chunks(window, header.dialect, options):
        columns = _parse(text, line, header, options)
        # Spreadsheets leave columns with neither a name nor values.
        kept = [at for at, name in enumerate(header.names) if name or pc.max(pc.binary_length(columns[at])).as_py()]
        yield Part(
            names=[header.names[at] for at in kept],
            columns=[columns[at] for at in kept],
            rows=len(columns[0]),
            place=partial(_place, text, line, header.dialect),
            spelling=spelling,
            delimiter=delimiter,
            header_line=header.line,
            quotes_all=header.quotes_all,
        )


def _chunks(window: TextWindow, dialect: Dialect, options: ReadOptions) -> Iterator[tuple[int, str]]:
    """Runs of whole records, each after the number of its first line. Enough is held back to find a footer in."""
    while not window.is_last:
        if end := dialect.whole_records_end(window.text[:-_FOOTER_CHARS_MAX]):
            yield window.line, window.take(end)
        elif dialect.has_text_after_quote(window.text):
            raise _bad_quote(window, dialect)
        window.extend()
    text = _without_footer(window.text, options.skip_footer or 0, dialect)
    if (end := dialect.whole_records_end(text)) < len(text):
        window.take(end)
        raise _bad_quote(window, dialect)
    if options.skip_footer is None:
        _refuse_totals(text, window.line, dialect)
    yield window.line, text


def _bad_quote(window: TextWindow, dialect: Dialect) -> InvalidInputError:
    problem = "text follows a closing quote" if dialect.has_text_after_quote(window.text) else "a quote is never closed"
    return OptionError(
        f"line {window.line}: {problem}; a quote inside a quoted field is written twice",
        Remedy("reads quotes as ordinary characters", no_quotes=True),
    )


def _last_line_start(text: str, dialect: Dialect) -> int:
    """Where the last line that is not blank starts."""
    end = len(text.rstrip(dialect.blank))
    return max(text.rfind("\n", 0, end), text.rfind("\r", 0, end)) + 1


def _without_footer(text: str, lines: int, dialect: Dialect) -> str:
    if lines > _FOOTER_LINES_MAX:
        remedy = Remedy(f"takes at most {_FOOTER_LINES_MAX} lines", skip_footer=...)
        raise OptionError(f"a footer of {lines} lines is too long", remedy)
    for _ in range(lines):
        text = text[: _last_line_start(text, dialect)]
    return text.rstrip("\r\n") + "\n"


def _refuse_totals(text: str, line: int, dialect: Dialect) -> None:
    start = _last_line_start(text, dialect)
    fields = text[start:].splitlines()[0].split(dialect.delimiter, COLUMNS_MAX)
    if start and _TOTALS.fullmatch(fields[0]) and "" in fields and dialect.whole_records_end(text[:start]) == start:
        raise OptionError(
            f"line {line + count_lines(text[:start])} starts with {show(fields[0])} and looks like a line of totals",
            Remedy("leaves it out", skip_footer=1),
            Remedy("reads it as a row", skip_footer=0),
        )


def _place(text: str, line: int, dialect: Dialect, index: int) -> str:
    record = next(islice(dialect.records(text), index, None), None)
    return f"line {line + count_lines(text[: record.start if record else 0])}"


def _parse(text: str, line: int, header: Header, options: ReadOptions) -> list[pa.Array]:
    dialect = header.dialect
    # Only a huge record brings this many delimiters into a block, and Arrow would take memory for each of its fields.
    if len(text) > _DELIMITERS_MAX and text.count(dialect.delimiter) > _DELIMITERS_MAX:
        _refuse_uneven(text, line, header)
    labels = [str(at) for at in range(len(header.names))]
    # The line end in front keeps Arrow from dropping a U+FEFF that starts a value.
    data = ("\n" + dialect.without_padding(dialect.without_blanks(text))).encode()
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=labels),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter, quote_char='"' if dialect.has_quotes else False, newlines_in_values=True
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(labels, pa.string()),
                null_values=TEXT_NULLS if options.null is None else ("", *options.null),
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
    except pa.ArrowInvalid as error:
        _refuse_uneven(text, line, header)
        raise InvalidInputError(f"from line {line}: {error}") from None
    columns = [column.combine_chunks() for column in table.columns]
    return list(map(pc.utf8_trim_whitespace, columns)) if options.trim else columns


def _refuse_uneven(text: str, line: int, header: Header) -> None:
    source = "the list of names" if header.line is None else f"the header on line {header.line}"
    for record in header.dialect.records(text):
        if (count := len(record.fields)) != len(header.names):
            raise OptionError(
                f"line {line + count_lines(text[: record.start])} has {count} field{'' if count == 1 else 's'}, "
                f"but {source} has {len(header.names)}: {show(text[record.start : record.end].strip())}. "
                f"The delimiter is {header.dialect.delimiter!r}",
                Remedy("sets another", delimiter=...),
                Remedy("leaves out lines above the table", skip_rows=...),
                Remedy("leaves out lines below it", skip_footer=...),
            ) from None
