"""CSV and TSV, read a block at a time into columns of text."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rtd.codecs.casting.faults import Place, show
from rtd.codecs.casting.names import check_column_count
from rtd.codecs.casting.spelling import TEXT_NULLS, VALUE_NULLS
from rtd.codecs.decoding.header import Header, read_header
from rtd.codecs.decoding.options import ReadOptions
from rtd.codecs.decoding.parts import Part
from rtd.codecs.decoding.records import Grammar
from rtd.codecs.decoding.streams import TextWindow, count_lines
from rtd.codecs.remedies import OptionError, Remedy
from rtd.errors import InvalidInputError
from rtd.units import KIB

_FOOTER_CHARS_MAX = 64 * KIB
_TOTALS = re.compile(r"\s*(grand )?totals?:?\s*", re.IGNORECASE)


def read_delimited(
    window: TextWindow, known: Collection[str] | None, options: ReadOptions, usual: str
) -> Iterator[Part]:
    """At least one part, so that a header alone is checked too."""
    header = read_header(window, known, options, usual)
    check_column_count(len(header.names))
    delimiter = header.grammar.delimiter
    nulls = frozenset(VALUE_NULLS if options.null is None else ("", *options.null))
    spelling = replace(options.spelling(), nulls=nulls, doubts_point=delimiter == ";")
    for text, line in _chunks(window, header.grammar, options):
        columns = _parse(text, line, header, options)
        # Spreadsheets leave columns with neither a name nor values.
        kept = [at for at, name in enumerate(header.names) if name or not _is_empty(columns[at])]
        names = [header.names[at] for at in kept]
        place = _place(text, line, header.grammar)
        rows = len(columns[0])
        columns = [columns[at] for at in kept]
        yield Part(names, columns, rows, place, spelling, delimiter, header.line, header.quotes_all)


def _is_empty(column: pa.Array) -> bool:
    return not pc.max(pc.binary_length(column)).as_py()


def _chunks(window: TextWindow, grammar: Grammar, options: ReadOptions) -> Iterator[tuple[str, int]]:
    """Whole records, with the line on which they start. The last chunk holds any footer."""
    while not window.is_last:
        if end := grammar.whole_records(window.text, max(1, len(window.text) - _FOOTER_CHARS_MAX)):
            line = window.line
            yield window.take(end), line
        elif grammar.has_text_after_quote(window.text):
            raise _bad_quote(window, grammar)
        window.extend()
    text = _without_footer(window.text.rstrip("\r\n") + "\n", options.skip_footer or 0, grammar)
    if (end := grammar.whole_records(text, len(text))) < len(text):
        window.take(end)
        raise _bad_quote(window, grammar)
    if options.skip_footer is None:
        _refuse_totals(text, window.line, grammar)
    yield text, window.line


def _bad_quote(window: TextWindow, grammar: Grammar) -> InvalidInputError:
    problem = "text follows a closing quote" if grammar.has_text_after_quote(window.text) else "a quote is never closed"
    return OptionError(
        f"line {window.line}: {problem}; a quote inside a quoted field is written twice",
        Remedy("reads quotes as ordinary characters", no_quotes=True),
    )


def _last_line_start(text: str, grammar: Grammar) -> int:
    """Where the last line that is not blank starts."""
    end = len(text.rstrip(" \t\r\n" + grammar.delimiter))
    return max(text.rfind("\n", 0, end), text.rfind("\r", 0, end)) + 1


def _without_footer(text: str, lines: int, grammar: Grammar) -> str:
    if lines > 100:
        raise OptionError(f"a footer of {lines} lines is too long", Remedy("takes at most 100 lines", skip_footer=...))
    for _ in range(lines):
        text = text[: _last_line_start(text, grammar)]
    return text.rstrip("\r\n") + "\n"


def _refuse_totals(text: str, line: int, grammar: Grammar) -> None:
    start = _last_line_start(text, grammar)
    fields = text[start:].splitlines()[0].split(grammar.delimiter)
    if start and _TOTALS.fullmatch(fields[0]) and "" in fields and grammar.whole_records(text, start + 1) == start:
        raise OptionError(
            f"line {line + count_lines(text[:start])} starts with {show(fields[0])} and looks like a line of totals",
            Remedy("leaves it out", skip_footer=1),
            Remedy("reads it as a row", skip_footer=0),
        )


def _place(text: str, line: int, grammar: Grammar) -> Place:
    def place(index: int) -> str:
        record = next(islice(grammar.filled_records(text), index, None), None)
        return f"line {line + count_lines(text[: record.start() if record else 0])}"

    return place


def _parse(text: str, line: int, header: Header, options: ReadOptions) -> list[pa.Array]:
    grammar = header.grammar
    labels = [str(at) for at in range(len(header.names))]
    # The line end in front keeps Arrow from dropping a U+FEFF that starts a value.
    data = ("\n" + grammar.cleaned(text)).encode()
    nulls = TEXT_NULLS if options.null is None else ("", *options.null)
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=labels),
            pyarrow.csv.ParseOptions(
                delimiter=grammar.delimiter, quote_char=grammar.quotes and '"', newlines_in_values=True
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(labels, pa.string()),
                null_values=nulls,
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
    except pa.ArrowInvalid as error:
        raise _uneven(text, line, header) or InvalidInputError(f"from line {line}: {error}") from None
    columns = [column.combine_chunks() for column in table.columns]
    return list(map(pc.utf8_trim_whitespace, columns)) if options.trim else columns


def _uneven(text: str, line: int, header: Header) -> InvalidInputError | None:
    for record in header.grammar.filled_records(text):
        if (count := len(header.grammar.fields(record[0]))) != len(header.names):
            source = "the list of names" if header.line is None else f"the header on line {header.line}"
            fields = "1 field" if count == 1 else f"{count} fields"
            return OptionError(
                f"line {line + count_lines(text[: record.start()])} has {fields}, but {source} has "
                f"{len(header.names)}: {show(record[0].strip())}. The delimiter is {header.grammar.delimiter!r}",
                Remedy("sets another", delimiter=...),
                Remedy("leaves out lines above the table", skip_rows=...),
                Remedy("leaves out lines below it", skip_footer=...),
            )
    return None
