"""The dialect of a CSV text, and what Arrow's CSV reader needs done before and after it.

Arrow reads the values. But it forgives an unclosed quote by swallowing the rows after it, so a guard runs first. And
it knows no line numbers, so the `csv` module finds the header and the place of an error.
"""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow.compute as pc

from rtd.codecs.casting.names import COLUMNS_MAX
from rtd.codecs.casting.spelling import any_match
from rtd.codecs.decoding.streams import RECORD_CHARS_MAX

_QUOTED = '"(?:[^"]|"")*"'
_LINE = re.compile(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]+")


@dataclass(frozen=True)
class CsvRecord:
    """A header or a row, and where it is in the text. A quoted line end makes it span several lines."""

    start: int
    end: int
    fields: list[str]
    """At most one more than the limit of columns."""
    follows_blank: bool


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    has_quotes: bool
    is_padded: bool = False
    """Whether a space follows each delimiter."""

    @property
    def blank(self) -> str:
        """The characters of a line that holds no row."""
        return " \t\r\n" + self.delimiter

    @property
    def _record_pattern(self) -> str:
        mark = re.escape(self.delimiter)
        # A quote in the middle of a field, as in 5" disk, is an ordinary character.
        field = rf'(?:{_QUOTED}|[^"{mark}\r\n][^{mark}\r\n]*|)'
        later_field = rf'(?: {field}|{_QUOTED}|[^ "{mark}\r\n][^{mark}\r\n]*|)' if self.is_padded else field
        return rf"{field}(?:{mark}{later_field})*[\r\n]"

    def whole_records_end(self, text: str) -> int:
        """Where the records at the start of the text end, up to the first that is unfinished or has a broken quote.

        This is the guard. It runs on Arrow's regular expressions, which are many times faster than the `csv` module.
        """
        if not self.has_quotes or '"' not in text:
            return max(text.rfind("\n"), text.rfind("\r")) + 1
        return len(text) - len(_replace(text, rf"\A(?:{self._record_pattern})*", ""))

    def has_text_after_quote(self, text: str) -> bool:
        """Whether the first record is broken in a way that no further text could mend."""
        return not any(self.whole_records_end(text + ending) for ending in ("\n", '"\n'))

    def is_all_quoted(self, text: str) -> bool:
        separator = rf"(?:{re.escape(self.delimiter)}{' ?' if self.is_padded else ''}|[\r\n]+)"
        return self.has_quotes and text.startswith('"') and any_match([text], rf"\A(?:{_QUOTED}{separator})*\z")

    def records(self, text: str) -> Iterator[CsvRecord]:
        """The records that are not blank, up to the first that is unfinished or has a broken quote.

        One with too many fields is cut short, and is the last. In a padded text, the fields also lose the spaces
        after delimiters that are inside quotes.
        """
        # The module has only this limit for the whole process, which is 128 KiB unless it is raised.
        csv.field_size_limit(max(csv.field_size_limit(), 2 * RECORD_CHARS_MAX))
        mark = re.escape(self.delimiter)
        blank_lines = re.compile(rf"[{re.escape(self.blank)}]*[\r\n]")
        padding = " ?" if self.is_padded else ""
        quoted = f'{padding}"(?:[^"]++|"")*+"|' if self.has_quotes else ""
        too_many_fields = re.compile(rf"(?:(?>{quoted}[^{mark}\r\n]*+){mark}){{{COLUMNS_MAX + 1}}}")
        quoting: Any = csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE
        end = 0

        def lines(stop: int) -> Iterator[str]:
            nonlocal end
            for line in _LINE.finditer(text, end, stop):
                end = line.end()
                yield line[0].replace(self.delimiter + " ", self.delimiter) if self.is_padded else line[0]

        while True:
            last_end = end
            blanks = blank_lines.match(text, end)
            start = blanks.end() if blanks else end
            end = start
            # The module would make an object of each of millions of fields, so it is shown only enough to be too many.
            cut = too_many_fields.match(text, start)
            source = lines(cut.end() if cut else len(text))
            reader = csv.reader(source, delimiter=self.delimiter, quoting=quoting, strict=True)
            try:
                fields = next(reader)
            except (StopIteration, csv.Error):  # The guard finds a broken record too, and its caller words the error.
                return
            if cut or text[end - 1] in "\r\n":
                yield CsvRecord(start, end, fields[: COLUMNS_MAX + 1], follows_blank=start > last_end)
            if cut:
                return

    def without_blanks(self, text: str) -> str:
        """Arrow skips empty lines, but not lines of spaces or bare delimiters."""
        blank = rf"[ \t{re.escape(self.delimiter)}]+[\r\n]"
        # Python searches much faster for a pattern that starts with one fixed character.
        if not (re.match(blank, text) or re.search("\n" + blank, text) or re.search("\r" + blank, text)):
            return text
        record = self._record_pattern if self.has_quotes and '"' in text else r"[^\r\n]*[\r\n]"
        return _replace(text, f"{blank}|({record})", r"\1")

    def without_padding(self, text: str) -> str:
        """Arrow has no setting for this, and would not see a quote that follows a space."""
        if not self.is_padded:
            return text
        if not self.has_quotes or '"' not in text:
            return text.replace(self.delimiter + " ", self.delimiter)
        mark = re.escape(self.delimiter)
        return _replace(text, rf"({_QUOTED}|[^{mark}\r\n]*)(?:({mark}) ?|([\r\n]))", r"\1\2\3")


def _replace(text: str, pattern: str, replacement: str) -> str:
    return str(pc.replace_substring_regex([text], pattern, replacement)[0].as_py())
