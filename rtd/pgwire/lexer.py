"""PostgreSQL's tokens, as far as it takes to split a query into statements and to read a session's commands."""

import re
import string
from collections.abc import Iterator
from typing import NamedTuple

from rtd.errors import TooLargeError
from rtd.pgwire.errors import SYNTAX_ERROR
from rtd.sql.statement import StatementError

STATEMENTS_MAX = 100_000
_TOKENS_MAX = 500_000

_SPACE = " \t\n\r\f\v"
_LETTER = r"A-Za-z_\x80-\U0010ffff"
_OPENINGS = rf"""(?P<line_comment>--[^\n\r]*)
    |(?P<comment>/\*)
    |(?<![{_LETTER}0-9$])(?P<escaped>[eE]')
    |(?P<string>')
    |(?P<name>")
    |(?<![{_LETTER}0-9$])(?P<dollars>\$(?:[{_LETTER}][{_LETTER}0-9]*)?\$)"""
_TOKEN = re.compile(
    rf"""{_OPENINGS}
    |(?P<space>[{_SPACE}]+)
    |(?P<word>[{_LETTER}][{_LETTER}0-9$]*)
    |(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
    |(?P<symbol>.)""",
    re.VERBOSE | re.DOTALL,
)
_SEMICOLON_OR_OPENING = re.compile(rf"""(?=[-/eE'"$;])(?:(?P<semicolon>;)|{_OPENINGS})""", re.VERBOSE)
_COMMENT_MARK = re.compile(r"/\*|\*/")
# Within quotes, a match of one character is the end, and a longer one is an escape.
_QUOTE_MARKS = {"string": re.compile("''?"), "name": re.compile('""?'), "escaped": re.compile(r"(?s)\\.|''?")}
_ESCAPE = re.compile(rb"(?s)''|\\(?:([0-7]{1,3})|x([0-9a-fA-F]{1,2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|(.))")
_CONTROLS = {b"b": b"\b", b"f": b"\f", b"n": b"\n", b"r": b"\r", b"t": b"\t"}
_LOWER_CASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


class Token(NamedTuple):
    kind: str
    """A group of `_TOKEN`, or `end`."""
    text: str
    start: int

    @property
    def value(self) -> str:
        """A word in lower case, or what is between the quotes."""
        match self.kind:
            case "word":
                return self.text.translate(_LOWER_CASE)
            case "string" | "name":
                quote = self.text[0]
                return self.text[1:-1].replace(2 * quote, quote)
            case "escaped":
                return _unescape(self.text[2:-1])
            case "dollars":
                size = self.text.index("$", 1) + 1
                return self.text[size:-size]
        return self.text

    @property
    def is_string(self) -> bool:
        return self.kind in ("string", "escaped", "dollars")

    @property
    def keyword(self) -> str | None:
        """A word or a symbol as the grammar sees it. Nothing in quotes is one."""
        return self.value if self.kind in ("word", "symbol") else None


def tokenize(text: str) -> Iterator[Token]:
    """The tokens, without spaces and comments."""
    at = 0
    for _ in range(_TOKENS_MAX):
        if not (match := _TOKEN.match(text, at)):
            return
        at = _end_of(match)
        if match.lastgroup not in ("space", "comment", "line_comment"):
            yield Token(str(match.lastgroup), text[match.start() : at], match.start())
    raise TooLargeError("the statement is too long")


def split(text: str) -> list[str]:
    """The statements of a query, without their semicolons. Empty ones are left out."""
    pieces = []
    start = at = 0
    # Most queries are one statement, which may be long and need not be looked through.
    if is_single := ";" not in (stripped := text.rstrip(_SPACE + ";")):
        text = stripped
    while not is_single and (match := _SEMICOLON_OR_OPENING.search(text, at)):
        at = _end_of(match)
        if match.lastgroup == "semicolon":
            pieces.append(text[start : match.start()])
            start = at
            if len(pieces) > STATEMENTS_MAX:
                raise TooLargeError(f"a query has at most {STATEMENTS_MAX:,} statements")
    pieces.append(text[start:])
    return [piece[first.start :] for piece in pieces if (first := next(tokenize(piece), None))]


def _end_of(match: re.Match[str]) -> int:
    """Where the token ends that the match begins."""
    text, at, kind = match.string, match.end(), match.lastgroup
    if kind == "comment":
        return _end_of_comment(text, at)
    if kind in _QUOTE_MARKS:
        return _end_of_quotes(text, at, kind)
    if kind != "dollars":
        return at
    if (closing := text.find(match[0], at)) < 0:
        raise StatementError("unterminated dollar-quoted string", SYNTAX_ERROR)
    return closing + len(match[0])


def _end_of_comment(text: str, at: int) -> int:
    depth = 1
    for mark in _COMMENT_MARK.finditer(text, at):
        depth += 1 if mark[0] == "/*" else -1
        if not depth:
            return mark.end()
    raise StatementError("unterminated /* comment", SYNTAX_ERROR)


def _end_of_quotes(text: str, at: int, kind: str) -> int:
    for mark in _QUOTE_MARKS[kind].finditer(text, at):
        if len(mark[0]) == 1:
            return mark.end()
    raise StatementError(f"unterminated quoted {'identifier' if kind == 'name' else 'string'}", SYNTAX_ERROR)


def _unescape(text: str) -> str:
    def replace(match: re.Match[bytes]) -> bytes:
        octal, byte, short, long, other = match.groups()
        if octal or byte:
            return bytes([int(octal, 8) & 0xFF if octal else int(byte, 16)])
        if short or long:
            return chr(int(short or long, 16)).encode()
        return _CONTROLS.get(other, other) if other else b"'"

    try:
        if "\0" not in (value := _ESCAPE.sub(replace, text.encode()).decode()):
            return value
    except (ValueError, OverflowError):
        pass
    raise StatementError('invalid byte sequence for encoding "UTF8"', "22021")


class Reader:
    """Steps through the tokens of one statement. It looks no further than it must, so a long one costs little."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = tokenize(text)
        self._ahead: list[Token] = []

    def peek(self, skipped: int = 0) -> Token:
        while len(self._ahead) <= skipped:
            self._ahead.append(next(self._tokens, None) or Token("end", "", len(self._text)))
        return self._ahead[skipped]

    def take(self) -> Token:
        if self.peek().kind == "end":
            raise self.error()
        return self._ahead.pop(0)

    @property
    def is_at_end(self) -> bool:
        return self.peek().kind == "end"

    def accept(self, *phrases: str) -> str | None:
        """Take the first of these runs of keywords that comes next, and return it."""
        for phrase in phrases:
            keywords = phrase.split()
            if all(self.peek(at).keyword == keyword for at, keyword in enumerate(keywords)):
                del self._ahead[: len(keywords)]
                return phrase
        return None

    def expect(self, *phrases: str) -> str:
        if (phrase := self.accept(*phrases)) is None:
            raise self.error()
        return phrase

    def name(self) -> str:
        if self.peek().kind not in ("word", "name") or not self.peek().value:
            raise self.error()
        return self.take().value

    def names(self, separator: str) -> list[str]:
        names = [self.name()]
        while self.accept(separator):
            names.append(self.name())
        return names

    def constant(self) -> str:
        """A string, a number or a name."""
        sign = "-" if self.accept("-", "+") == "-" else ""
        if self.peek().kind == "symbol":
            raise self.error()
        return sign + self.take().value

    def enclosed(self) -> list[str]:
        """The text up to the parenthesis that closes the one just taken, cut at its outermost commas."""
        items = []
        start = self.peek().start
        depth = 1
        while depth:
            token = self.take()
            depth += (token.text in ("(", "[")) - (token.text in (")", "]"))
            if not depth or (depth, token.text) == (1, ","):
                items.append(self._text[start : token.start])
                start = token.start + 1
        return items

    def rest(self) -> str:
        """The text that is left, which must not be empty."""
        start = self.take().start
        self._tokens = iter(())
        self._ahead.clear()
        return self._text[start:]

    def error(self) -> StatementError:
        place = "at end of input" if self.is_at_end else f'at or near "{self.peek().text[:100]}"'
        return StatementError(f"syntax error {place}", SYNTAX_ERROR)
