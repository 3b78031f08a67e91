"""A statement as a tree of DuckDB's own tokens, and a reader that steps through one level of it."""

import re
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple, NoReturn

import duckdb

from rtd.errors import TooLargeError
from rtd.sql.names import folded
from rtd.sql.statement import Reference, StatementError
from rtd.sql.writing.errors import RefusedError, syntax_error

POSITIONAL = "rtd_parameter_"
"""`?` and `$1` are given names that begin so, since a query may use only some of a statement's parameters."""

_DEPTH_MAX = 200
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_SPACE = " \t\n\r\f\v"
_PARAMETER = re.compile(rb"\$([\w\x80-\xff]+)")
_PLAIN_STRING = re.compile(r"'[^']*(?:''[^']*)*'")


class Kind(Enum):
    WORD = auto()
    QUOTED_NAME = auto()
    STRING = auto()
    NUMBER = auto()
    OPERATOR = auto()
    PARAMETER = auto()
    GROUP = auto()


class Token(NamedTuple):
    kind: Kind
    text: str
    word: str = ""
    """What it is in the grammar: a bare word in upper case, an operator, or the bracket that opens a group."""
    lead: str = ""
    """The space before it."""
    inner: "Tokens" = ()
    """What a group has between its brackets."""

    @property
    def name(self) -> str | None:
        if self.kind is Kind.QUOTED_NAME:
            return self.text[1:-1].replace(2 * self.text[0], self.text[0])
        return self.text if self.kind is Kind.WORD else None

    @property
    def string(self) -> str | None:
        """The value of a string that has no prefix, and so no escapes."""
        is_plain = self.kind is Kind.STRING and _PLAIN_STRING.fullmatch(self.text)
        return self.text[1:-1].replace("''", "'") if is_plain else None


Tokens = tuple[Token, ...]

_KINDS = {
    duckdb.token_type.identifier: Kind.WORD,
    duckdb.token_type.keyword: Kind.WORD,
    duckdb.token_type.string_const: Kind.STRING,
    duckdb.token_type.numeric_const: Kind.NUMBER,
    duckdb.token_type.operator: Kind.OPERATOR,
}


def spelled(tokens: Sequence[Token]) -> str:
    return "".join([token.lead + token.text for token in tokens]).lstrip(_SPACE)


def words(tokens: Sequence[Token]) -> list[str]:
    return [token.word for token in tokens]


def tokenize(text: str) -> Tokens:
    """The text without its comments. Each pair of brackets is one token, with all that lies between them."""
    level: list[Token] = []
    opened: list[tuple[Token, list[Token]]] = []
    for token in _flat_tokens(text):
        if token.word in _CLOSERS:
            opened.append((token, level))
            level = []
            if len(opened) > _DEPTH_MAX:
                raise TooLargeError(f"the statement nests deeper than the limit of {_DEPTH_MAX} brackets")
        elif token.word in (")", "]", "}"):
            if not opened or _CLOSERS[opened[-1][0].word] != token.word:
                raise syntax_error(f"a {token.word} closes nothing")
            opener, outer = opened.pop()
            outer.append(_group(opener, level))
            level = outer
        else:
            level.append(token)
    if opened:
        raise syntax_error(f"a {opened[-1][0].word} is never closed")
    return tuple(level)


def parameters_in(query: str) -> set[str]:
    """The names of the parameters in a text that was spelled from tokens."""
    encoded = query.encode()
    operators = (start for start, kind in duckdb.tokenize(query) if kind == duckdb.token_type.operator)
    return {found[1].decode() for start in operators if (found := _PARAMETER.match(encoded, start))}


def rewritten(tokens: Tokens, rewrite: Callable[[Tokens], Tokens]) -> Tokens:
    """The tokens, with `rewrite` applied to each level."""
    level = []
    for token in tokens:
        inner = rewritten(token.inner, rewrite) if token.inner else ()
        level.append(token if inner == token.inner else _group(token, inner))
    return rewrite(tuple(level))


def split(tokens: Tokens, separator: str = ",") -> list[Tokens]:
    """The items of a list, which may end with a separator as in DuckDB."""
    ends = [at for at, token in enumerate(tokens) if token.word == separator]
    if not ends or ends[-1] != len(tokens) - 1:
        ends.append(len(tokens))
    items = [tokens[start + 1 : end] for start, end in zip([-1, *ends], ends, strict=False)]
    if not all(items):
        raise syntax_error("a list lacks an item")
    return items


def _group(opener: Token, inner: Sequence[Token]) -> Token:
    text = opener.word + spelled(inner) + _CLOSERS[opener.word]
    return Token(Kind.GROUP, text, opener.word, opener.lead, tuple(inner))


def _flat_tokens(text: str) -> list[Token]:
    tokens: list[Token] = []
    marks = 0
    for kind, piece, lead in _pieces(text):
        before = tokens[-1].word if tokens else ""
        is_numbered = piece.isdecimal() and before in ("$", "?")
        if not lead and (is_numbered or (kind is Kind.WORD and before == "$")):
            name = POSITIONAL + piece.lstrip("0") if is_numbered else folded(piece)
            tokens[-1] = Token(Kind.PARAMETER, f"${name}", "", tokens[-1].lead or " ")
        elif piece == "?":
            marks += 1
            tokens.append(Token(Kind.PARAMETER, f"${POSITIONAL}{marks}", "?", lead or " "))
        elif kind is Kind.OPERATOR:
            if piece == "." and before == "DEFAULT":  # This is how rtd lists a table, but DEFAULT is reserved.
                tokens[-1] = Token(Kind.QUOTED_NAME, '"default"', "", tokens[-1].lead)
            tokens.append(Token(kind, piece, piece, lead))
        elif kind is not Kind.WORD:
            tokens.append(Token(kind, piece, "", lead))
        elif piece[0] in '"`':
            if len(piece) < 3 or piece.count(piece[0]) % 2:
                raise syntax_error(f"the quoted name {piece[:40]} is empty or never closed")
            tokens.append(Token(Kind.QUOTED_NAME, piece, "", lead))
        else:
            word = piece.upper() if before != "." and piece.isascii() else ""
            # A word must not run into the name that a `?` before it was given.
            tokens.append(Token(kind, piece, word, lead or (" " if before == "?" else "")))
    return tokens


def _pieces(text: str) -> Iterator[tuple[Kind, str, str]]:
    """Each token's kind, its text, and the space before it."""
    if found := re.search("[\0\ud800-\udfff]", text):
        raise StatementError(f"the statement is not valid text at character {found.start() + 1}", "22021")
    encoded = text.encode()
    starts = duckdb.tokenize(text)
    lead = ""
    for at, (start, token_type) in enumerate(starts, 1):
        spaced = encoded[start : starts[at][0] if at < len(starts) else None].decode()
        piece = spaced.rstrip(_SPACE)
        kind = _KINDS.get(token_type)
        if kind is None:
            if piece.startswith("/*") and piece.count("/*") > piece.count("*/"):
                raise syntax_error("a comment is never closed")
            lead += "\n" if "\n" in spaced else " "
            continue
        if kind is Kind.OPERATOR and piece.startswith(">>") and not piece.strip(">"):
            # These may close the brackets of a nested type. In an expression they are spelled as one again.
            yield kind, ">", lead
            yield from [(kind, ">", "")] * (len(piece) - 1)
        else:
            yield kind, piece, lead
        lead = spaced[len(piece) :]


class Reader:
    """Steps through one level of tokens, for one parser. A method that does not find what it needs raises."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._at = 0

    @property
    def is_done(self) -> bool:
        return self._at >= len(self._tokens)

    def peek(self) -> Token:
        """The next token, or at the end one that matches nothing."""
        return Token(Kind.OPERATOR, "") if self.is_done else self._tokens[self._at]

    def sees(self, *phrases: str) -> bool:
        """Whether one of these comes next. A phrase is words with spaces between them."""
        word = self.peek().word
        for phrase in phrases:
            if word and phrase.startswith(word):
                wanted = phrase.split()
                if words(self._tokens[self._at : self._at + len(wanted)]) == wanted:
                    return True
        return False

    def accept(self, *phrases: str) -> str | None:
        """Pass over the first of these that comes next, and return it."""
        for phrase in phrases:
            if self.sees(phrase):
                self._at += phrase.count(" ") + 1
                return phrase
        return None

    def expect(self, *phrases: str) -> str:
        return self.accept(*phrases) or self.fail(" or ".join(phrases))

    def take(self) -> Token:
        token = self.peek()
        self._at += 1
        return token

    def name(self) -> str:
        name = self.peek().name or self.fail("a name")
        self._at += 1
        return name

    def string(self) -> str:
        string = self.peek().string
        if string is None:
            self.fail("a string in single quotes")
        self._at += 1
        return string

    def reference(self) -> Reference:
        parts = [self.name()]
        while self.accept("."):
            parts.append(self.name())
        if len(parts) > 2:
            raise RefusedError(f"the table name {'.'.join(parts)}", "write name or database.name")
        return tuple(parts)

    def group(self) -> Tokens:
        """What is in the parentheses that come next."""
        return self.take().inner if self.sees("(") else self.fail("(")

    def names(self) -> tuple[str, ...]:
        """A list of names in parentheses."""
        names = []
        for item in split(self.group()):
            reader = Reader(item)
            names.append(reader.name())
            reader.end()
        return tuple(names)

    def until(self, *phrases: str) -> Tokens:
        """At least one token, and all up to the end or the first of these that is outside every CASE."""
        start = self._at
        cases = 0
        while not self.is_done and (cases > 0 or not self.sees(*phrases) or self._is_comparison()):
            word = self.take().word
            cases += (word == "CASE") - (word == "END" and cases > 0)
        return self._tokens[start : self._at] or self.fail("an expression")

    def end(self) -> None:
        if not self.is_done:
            self.fail("nothing more")

    def fail(self, expected: str) -> NoReturn:
        found = "the end" if self.is_done else repr(self.peek().text[:60])
        raise syntax_error(f"expected {expected}, but found {found}")

    def _is_comparison(self) -> bool:
        """Whether the next word is the FROM of IS DISTINCT FROM, which begins no clause."""
        return self.sees("FROM") and self._at > 0 and self._tokens[self._at - 1].word == "DISTINCT"
