"""Where the records of a CSV text begin and end.

Arrow parses the fields, but it forgives an unclosed quote by swallowing the rows after it, and knows no line numbers.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

from rtd.codecs.casting.names import COLUMNS_MAX

_END = r"(?:\r\n|\n|\r(?=[^\n]))"


def _many(pattern: str) -> str:
    """`(?:pattern)*+`, which Python before 3.11.5 gets wrong. The inner bound keeps the matcher's stack small."""
    return f"(?>(?:(?>(?:{pattern}){{1,512}}))*)"


class Grammar:
    """`padded` means that a space follows each delimiter. Every text given here ends with a line end."""

    def __init__(self, delimiter: str, quotes: bool, padded: bool) -> None:
        self.delimiter = delimiter
        self.quotes = quotes
        self.padded = padded
        mark = re.escape(delimiter)
        inside = rf"[^{mark}\r\n]"
        at_start = rf"(?:(?<!{inside})|(?<={mark} ))" if padded else rf"(?<!{inside})"
        closed = '"[^"]*+' + _many('""[^"]*+') + '"'
        quoted = rf"{at_start}{closed}(?!{inside})" if quotes else "(?!)"
        # A quote in the middle of a field, as in 5" disk, is an ordinary character.
        plain = r'[^"\r\n]*+'
        body = plain + _many(rf'(?:{quoted}|(?!{at_start})"){plain}') if quotes else r"[^\r\n]*+"
        self._record = re.compile(body + _END)
        self._records = re.compile(_many(body + _END))
        self._field = re.compile(rf"({quoted}|{inside}*)(?:{mark}{' ?' * padded}|[\r\n]+)")
        self._blanks = re.compile(rf"[ \t{mark}\r\n]*[\r\n]")
        # Apart, since a pattern that starts with one fixed character is searched for much faster.
        self._later_blanks = [re.compile(rf"{end}[ \t{mark}]*+[\r\n]") for end in (r"\n", r"\r(?!\n)")]
        self._padding = re.compile(rf"({quoted})|({mark}) ")
        self._overrun = re.compile(rf"{body}{closed}{inside}")

    def whole_records(self, text: str, end: int) -> int:
        """Where the last whole, well-formed record before `end` ends."""
        if not self.quotes or '"' not in text:
            return max(text.rfind("\n", 0, end), text.rfind("\r", 0, end - 1)) + 1
        match = self._records.match(text, 0, end)
        return match.end() if match else 0

    def has_text_after_quote(self, text: str) -> bool:
        return self.quotes and self._overrun.match(text) is not None

    def filled_records(self, text: str) -> Iterator[re.Match[str]]:
        position = 0
        while True:
            blanks = self._blanks.match(text, position)
            if not (record := self._record.match(text, blanks.end() if blanks else position)):
                return
            yield record
            position = record.end()

    def fields(self, record: str) -> list[str]:
        """Up to one more than the limit of columns."""
        found = (match[1] for match in islice(self._field.finditer(record), COLUMNS_MAX + 1))
        return [field[1:-1].replace('""', '"') if self.quotes and field[:1] == '"' else field for field in found]

    def is_all_quoted(self, record: str) -> bool:
        return self.quotes and all(match[1].startswith('"') for match in self._field.finditer(record))

    def cleaned(self, text: str) -> str:
        """The records without blank ones and without padding."""
        if self._blanks.match(text) or any(blank.search(text) for blank in self._later_blanks):
            text = "".join(record[0] for record in self.filled_records(text))
        return self._padding.sub(r"\1\2", text) if self.padded else text


grammar_of = lru_cache(maxsize=64)(Grammar)
