"""From text to sqlglot's tree.

sqlglot reads all of SQL, forgives slips, and backtracks without bound on some of it. So the tokens are screened first:
its parser sees only our few keywords and functions, and every other word as a quoted name.
"""

import re
from typing import ClassVar, NoReturn

from sqlglot import Token, Tokenizer, exp
from sqlglot import TokenType as T
from sqlglot.dialects.duckdb import DuckDB
from sqlglot.errors import ParseError, TokenError

from rtd.errors import InvalidInputError, TooLargeError, UnsupportedError

NESTING_MAX = 24
VALUES_MAX = 100_000
WORDS_MAX = 20_000  # Names and operators.

FUNCTIONS = ("abs", "coalesce", "length", "lower", "starts_with", "upper")
_KEYWORDS = "AND AS BETWEEN DISTINCT ESCAPE FALSE FROM ILIKE IN IS LIKE NOT NULL OR SELECT TRUE"
_TYPE_NAMES = (
    "BIGINT BINARY BLOB BOOL BOOLEAN BYTEA DATE DECIMAL DOUBLE FLOAT INT INTEGER NUMERIC REAL SMALLINT STRING TEXT "
    "TIME TIMESTAMP TIMESTAMPTZ TINYINT VARBINARY VARCHAR"
)
_TYPES = {name: Tokenizer.KEYWORDS.get(name, T.TEXT) for name in _TYPE_NAMES.split()}
# Near enough to the real tokens for counting them. The sign or type of a listed value is part of it.
_LEXEME = re.compile(
    r"""(?P<comment> --[^\n\r]* | /\*.*?(?:\*/|\Z) )
      | (?P<value> (?:,\s*+(?:-|[a-z]++\s*+)?)? (?:(?:'[^']*+'?)++ | (?:\d++\.?\d*+|\.\d++)(?:e[+-]?\d+)?) )
      | "[^"]*"? | `[^`]*`? | \w+ | [<>=!:]{1,2} | \S""",
    re.DOTALL | re.IGNORECASE | re.VERBOSE,
)
_ZONE_WORDS = ("WITH", "WITHOUT", "LOCAL", "TIME", "ZONE")

_LITERALS = {T.NUMBER, T.STRING, T.HEX_STRING, T.NULL, T.TRUE, T.FALSE}
_OPERAND_ENDS = _LITERALS | {T.IDENTIFIER, T.R_PAREN, *_TYPES.values()}
_OPERAND_STARTS = _LITERALS | {T.IDENTIFIER, T.VAR, T.L_PAREN, T.NOT, T.DASH, T.PLUS, T.DOT, *_TYPES.values()}
_INFIXES = {T.EQ, T.NEQ, T.LT, T.LTE, T.GT, T.GTE, T.PLUS, T.DASH, T.STAR, T.SLASH, T.MOD, T.AND, T.OR, T.COMMA}
_INFIXES |= {T.BETWEEN, T.LIKE, T.ILIKE}
_NEGATABLE = {T.IN, T.BETWEEN, T.LIKE, T.ILIKE}
_AFTER_OPERAND = _INFIXES | {T.R_PAREN, T.IS, T.IN, T.NOT, T.ESCAPE, T.DCOLON, T.ALIAS, T.DOT}
# The tokens that may follow each token. None is the start or the end of the text.
_FOLLOWERS: dict[T | None, set[T | None]] = {
    **{kind: {*_OPERAND_STARTS} for kind in (None, T.L_PAREN, T.FROM, *_INFIXES)},
    **{kind: {*_AFTER_OPERAND, None} for kind in _OPERAND_ENDS},
    **{kind: {*_AFTER_OPERAND, None, T.STRING, T.L_PAREN} for kind in _TYPES.values()},
    **{kind: {*_TYPES.values()} for kind in (T.DCOLON, T.ALIAS)},
    T.NOT: {*_OPERAND_STARTS, *_NEGATABLE, T.DISTINCT},
    T.IS: {T.NOT, T.NULL, T.TRUE, T.FALSE, T.DISTINCT},
    T.DISTINCT: {T.FROM},
    T.IN: {T.L_PAREN},
    T.VAR: {T.L_PAREN},
    T.ESCAPE: {T.STRING},
    T.DOT: {T.IDENTIFIER, T.NUMBER},
}


class _Tokenizer(Tokenizer):
    IDENTIFIERS: ClassVar = ['"', "`"]
    HEX_STRINGS: ClassVar = [("x'", "'"), ("X'", "'")]
    NESTED_COMMENTS = False
    KEYWORDS: ClassVar = {
        word: Tokenizer.KEYWORDS[word] for word in (*_KEYWORDS.split(), "::", "<=", ">=", "<>", "!=", "==", "||")
    }


def parse(text: str) -> exp.Expression:
    if found := re.search("[\ud800-\udfff]", text):
        raise InvalidInputError(f"the filter is not valid Unicode at character {found.start() + 1}")
    _check_size(text)
    try:
        tokens = _screen(_Tokenizer().tokenize(text), text)
        tree = DuckDB().parser().parse_into(exp.Condition, tokens, text)[0]
    except TokenError:
        raise InvalidInputError("the filter has an unclosed quote or comment, or a bad x'..' literal") from None
    except (ParseError, RecursionError) as error:
        if not isinstance(error, ParseError) or isinstance(error.__cause__, RecursionError):
            raise TooLargeError("the filter's operators nest deeper than the parser's limit") from None
        near = error.errors[0].get("highlight") if error.errors else None
        raise InvalidInputError(f"the filter is not a valid condition near {(near or text)[:60]!r}") from None
    if not isinstance(tree, exp.Expression):
        raise InvalidInputError("the filter is not a valid condition")
    return tree


def _check_size(text: str) -> None:
    """Done on the bare text, since sqlglot takes seconds to tokenize a megabyte."""
    depth = values = words = 0
    for lexeme in _LEXEME.finditer(text):
        depth += (lexeme[0] == "(") - (lexeme[0] == ")")
        values += lexeme.lastgroup == "value"
        words += lexeme.lastgroup is None
        if depth > NESTING_MAX:
            raise TooLargeError(f"the filter nests deeper than the limit of {NESTING_MAX} parentheses")
        if values > VALUES_MAX:
            raise TooLargeError(f"the filter has more than the limit of {VALUES_MAX} values")
        if words > WORDS_MAX:
            raise TooLargeError(f"the filter has more than the limit of {WORDS_MAX} names and operators; use IN")


def _screen(tokens: list[Token], text: str) -> list[Token]:
    if not tokens:
        raise InvalidInputError("the filter is empty")
    screened: list[Token] = []
    before: T | None = None
    previous: T | None = None
    depth = prefixes = 0
    for index, token in enumerate(tokens):
        token.comments = []
        if token.token_type is T.VAR:
            if previous in (T.TIMESTAMP, T.TIMESTAMPTZ) and token.text.upper() in _ZONE_WORDS:
                continue  # With or without a zone, a timestamp is in UTC.
            token.token_type = _classify(token, previous, tokens[index + 1] if index + 1 < len(tokens) else None)
        kind = token.token_type
        depth += (kind is T.L_PAREN) - (kind is T.R_PAREN)
        prefixes = prefixes + 1 if kind in (T.NOT, T.DASH, T.PLUS) else 0
        if kind not in _FOLLOWERS[previous] or depth < 0 or text[token.start] == "!" == token.text:
            _refuse(token, text)
        if previous is T.NOT and before in _OPERAND_ENDS and kind not in _NEGATABLE:
            _refuse(token, text)
        if kind is T.HEX_STRING and text[token.start] == "0":  # A number in some dialects, and bytes in others.
            _refuse(token, text)
        if prefixes > NESTING_MAX:
            raise TooLargeError(f"the filter's signs and NOTs nest deeper than the limit of {NESTING_MAX}")
        screened.append(token)
        before = previous
        previous = kind
    if depth or None not in _FOLLOWERS[previous]:
        raise InvalidInputError(f"the filter ends too early, after {text[-40:]!r}")
    return screened


def _classify(word: Token, previous: T | None, following: Token | None) -> T:
    """Whether a word is a type, a function or a name. So a column called `date` or `order` needs no quotes."""
    name = word.text.upper()
    then = following.token_type if following else None
    if previous in (T.DCOLON, T.ALIAS) or (then is T.STRING and previous not in _OPERAND_ENDS):
        if name in _TYPES:
            return _TYPES[name]
        if then is not T.STRING or name == "INTERVAL":
            raise UnsupportedError(f"filters do not have the type {word.text[:60]}")
    if name == "TIMESTAMP" and following and then is T.VAR and following.text.upper() in _ZONE_WORDS:
        return T.TIMESTAMP
    if then is T.L_PAREN and previous not in _OPERAND_ENDS:
        if name != "CAST" and name.lower() not in FUNCTIONS:
            raise UnsupportedError(
                f"filters do not have the function {word.text[:60]}; they have {', '.join(FUNCTIONS)}"
            )
        return T.VAR
    if name == "CASE" and following and following.text.upper() == "WHEN":
        raise UnsupportedError("filters do not have CASE")
    return T.IDENTIFIER


def _refuse(token: Token, text: str) -> NoReturn:
    if token.token_type is T.SEMICOLON:
        raise InvalidInputError("a filter is one condition: it takes no ';' and no second statement")
    if token.token_type is T.SELECT:
        raise UnsupportedError("filters do not have SELECT or subqueries")
    found = text[token.start : token.end + 1][:60]
    raise InvalidInputError(f"the filter has an unexpected {found!r} at character {token.start + 1}")
