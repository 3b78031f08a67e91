"""From text to sqlglot's tree.

The grammar is sqlglot's, and the binder refuses whatever filters do not have. But sqlglot is made for trusted SQL, so
three things are done first:

1. The tokens are counted on the bare text, since sqlglot takes seconds and hundreds of megabytes to cut up a megabyte.
2. Every word but a few is marked as a name. So a column called `date` or `order` needs no quotes, and sqlglot cannot
   reach the parts of SQL on which it backtracks without bound.
3. The slips that sqlglot forgives, and that leave no trace in its tree, are refused.
"""

import re
from itertools import pairwise
from typing import ClassVar, cast

from sqlglot import Token, Tokenizer, exp
from sqlglot import TokenType as T
from sqlglot.dialects.duckdb import DuckDB
from sqlglot.errors import ParseError, TokenError

from rtd.errors import InvalidInputError, TooLargeError, UnsupportedError
from rtd.format.types import BINARIES, FLOATS, INTEGERS, TEXTS, TIMESTAMPS, parse_type

NESTING_MAX = 24
VALUES_MAX = 100_000
WORDS_MAX = 20_000  # Names and operators.
FUNCTIONS = ("abs", "coalesce", "length", "lower", "starts_with", "upper")

# This is near enough to the real tokens for counting them. The sign or type of a listed value is part of the value.
_LEXEME = re.compile(
    r"""(?P<comment> --[^\n\r]* | /\*.*?(?:\*/|\Z) )
      | (?P<value> (?:,\s*+(?:-|[a-z]++\s*+)?)? (?:(?:'[^']*+'?)++ | (?:\d++\.?\d*+|\.\d++)(?:e[+-]?\d+)?) )
      | "[^"]*"? | `[^`]*`? | \w+ | [<>=!:]{1,2} | \S""",
    re.DOTALL | re.IGNORECASE | re.VERBOSE,
)
_KEYWORDS = "AND AS BETWEEN DISTINCT ESCAPE FALSE FROM ILIKE IN IS LIKE NOT NULL OR SELECT TRUE :: <= >= <> != == ||"
_OPERATORS = {*_KEYWORDS.split(), *"(),.+-*/%=<>"} - {"SELECT", "||"}

# sqlglot's token for each of Paimon's types.
_TYPES = {
    **{root: T[root] for root in (*INTEGERS, *FLOATS, "BOOLEAN", "DATE", "DECIMAL", "TIME")},
    **dict.fromkeys(TEXTS, T.TEXT),
    **dict.fromkeys(BINARIES, T.VARBINARY),
    **dict.fromkeys(TIMESTAMPS, T.TIMESTAMP),
}
# These words may follow a type's name, and change nothing in a filter. With or without a zone, a timestamp is in UTC.
_TYPE_SUFFIXES: dict[T | None, tuple[str, ...]] = {
    T.DOUBLE: ("PRECISION",),
    T.TEXT: ("VARYING",),
    T.TIME: ("WITHOUT", "TIME", "ZONE"),
    T.TIMESTAMP: ("WITH", "WITHOUT", "LOCAL", "TIME", "ZONE"),
}
_ATOMS = {T.NUMBER, T.STRING, T.HEX_STRING, T.NULL, T.TRUE, T.FALSE, T.IDENTIFIER, *_TYPES.values()}
_OPERAND_STARTS = {*_ATOMS, T.VAR, T.L_PAREN}
_OPERAND_ENDS = {*_ATOMS, T.R_PAREN}


class _Tokenizer(Tokenizer):
    IDENTIFIERS: ClassVar = ['"', "`"]
    HEX_STRINGS: ClassVar = [("x'", "'"), ("X'", "'")]
    NESTED_COMMENTS = False
    KEYWORDS: ClassVar = {word: Tokenizer.KEYWORDS[word] for word in _KEYWORDS.split()}


def parse(text: str) -> exp.Expression:
    if found := re.search("[\ud800-\udfff]", text):
        raise InvalidInputError(f"the filter is not valid Unicode at character {found.start() + 1}")
    _check_size(text)
    try:
        tokens = _screen(_Tokenizer().tokenize(text), text)
        return cast(exp.Expression, DuckDB().parser().parse_into(exp.Condition, tokens, text)[0])
    except TokenError:
        raise InvalidInputError("the filter has an unclosed quote or comment, or a bad x'..' literal") from None
    except (ParseError, RecursionError) as error:
        if not isinstance(error, ParseError) or isinstance(error.__cause__, RecursionError):
            raise TooLargeError("the filter's operators nest deeper than the parser's limit") from None
        near = error.errors[0].get("highlight") or text
        raise InvalidInputError(f"the filter is not a valid condition near {near[:60]!r}") from None


def _check_size(text: str) -> None:
    depth = 0
    counts = {"comment": 0, "value": 0, "word": 0}
    for lexeme in _LEXEME.finditer(text):
        depth += (lexeme[0] == "(") - (lexeme[0] == ")")
        counts[lexeme.lastgroup or "word"] += 1
        if depth > NESTING_MAX:
            raise TooLargeError(f"the filter nests deeper than the limit of {NESTING_MAX} parentheses")
        if counts["value"] > VALUES_MAX:
            raise TooLargeError(f"the filter has more than the limit of {VALUES_MAX} values")
        if counts["word"] > WORDS_MAX:
            raise TooLargeError(f"the filter has more than the limit of {WORDS_MAX} names and operators; use IN")


def _screen(tokens: list[Token], text: str) -> list[Token]:
    """The tokens for sqlglot's parser, with each word marked as a name, a type or a function."""
    if not tokens:
        raise InvalidInputError("the filter is empty")
    screened = []
    earlier: list[T | None] = [None]
    depth = 0
    prefixes = 0
    for token, following in pairwise([*tokens, Token(T.UNKNOWN, "")]):
        token.comments = []  # sqlglot takes directions from some comments.
        if token.token_type is T.VAR:
            is_sized = earlier[-3:] == [T.L_PAREN, T.NUMBER, T.R_PAREN]
            if token.text.upper() in _TYPE_SUFFIXES.get(earlier[-4 if is_sized else -1], ()):
                continue
            token.token_type = _classify(token.text, earlier[-1], following)
        kind = token.token_type
        spelling = text[token.start : token.end + 1]
        depth += (kind is T.L_PAREN) - (kind is T.R_PAREN)
        is_known = kind in _OPERAND_STARTS or spelling.upper() in _OPERATORS
        # 0x10 is a number in some dialects, and bytes in others.
        is_unclear = kind is T.HEX_STRING and spelling.startswith("0")
        if depth < 0 or not is_known or is_unclear or _is_slip(kind, earlier):
            raise _unexpected(token, spelling)
        prefixes = prefixes + 1 if kind in (T.NOT, T.DASH, T.PLUS) else 0
        if prefixes > NESTING_MAX:
            raise TooLargeError(f"the filter's signs and NOTs nest deeper than the limit of {NESTING_MAX}")
        screened.append(token)
        earlier.append(kind)
    if depth or earlier[-1] not in _OPERAND_ENDS:
        raise InvalidInputError(f"the filter ends too early, after {text[-40:]!r}")
    return screened


def _classify(word: str, previous: T | None, following: Token) -> T:
    """Whether a word is a type, a function or a name."""
    name = word.upper()
    is_cast = previous in (T.DCOLON, T.ALIAS)
    if is_cast or following.token_type in (T.STRING, T.VAR):
        try:
            # A table definition refuses BLOB, which means something else to Paimon.
            return _TYPES[parse_type("BYTES" if name == "BLOB" else name).root]
        except UnsupportedError:
            if is_cast or name == "INTERVAL":
                raise UnsupportedError(f"filters do not have the type {word[:60]}") from None
    if following.token_type is T.L_PAREN and previous not in _OPERAND_ENDS:
        if name != "CAST" and name.lower() not in FUNCTIONS:
            raise UnsupportedError(f"filters do not have the function {word[:60]}; they have {', '.join(FUNCTIONS)}")
        return T.VAR
    if name == "CASE" and following.text.upper() == "WHEN":
        raise UnsupportedError("filters do not have CASE")
    return T.IDENTIFIER


def _is_slip(kind: T, earlier: list[T | None]) -> bool:
    """sqlglot would read `BETWEEN 1 2`, `IN (1,)`, `x NOT NULL`, `x IS -NULL` and `(FROM t)` without complaint."""
    previous = earlier[-1]
    if kind in (T.STRING, T.L_PAREN) and previous in _TYPES.values():  # As in DATE '2024-01-31' and DECIMAL(5, 2).
        return False
    if previous in _OPERAND_ENDS:
        return kind in _OPERAND_STARTS
    if previous is T.NOT and earlier[-2] in _OPERAND_ENDS:
        return kind not in (T.IN, T.BETWEEN, T.LIKE, T.ILIKE)
    if previous is T.IS:
        return kind not in (T.NOT, T.NULL, T.TRUE, T.FALSE, T.DISTINCT)
    return kind in (T.COMMA, T.R_PAREN) or (kind is T.FROM) != (previous is T.DISTINCT)


def _unexpected(token: Token, spelling: str) -> InvalidInputError:
    if token.token_type is T.SEMICOLON:
        return InvalidInputError("a filter is one condition: it takes no ';' and no second statement")
    if token.token_type is T.SELECT:
        return UnsupportedError("filters do not have SELECT or subqueries")
    return InvalidInputError(f"the filter has an unexpected {spelling[:60]!r} at character {token.start + 1}")
