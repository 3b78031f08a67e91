"""Reading a statement into sqlglot's tree.

sqlglot reads the clauses. Expressions are read here, because sqlglot gives several of PostgreSQL's operators another
precedence, and rewrites calls for the sake of other dialects. Here each call stays an `Anonymous` with its arguments.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

from sqlglot import exp
from sqlglot.dialects.postgres import Postgres
from sqlglot.errors import ParseError, TokenError
from sqlglot.parsers.postgres import PostgresParser
from sqlglot.tokens import Token, TokenType

from rtd.pgwire.dialect.typed import folded, unsupported
from rtd.sql.statement import StatementError

NESTING_MAX = 64

OPERATORS: dict[str, type[exp.Expr]] = {
    **{"=": exp.EQ, "<>": exp.NEQ, "<": exp.LT, "<=": exp.LTE, ">": exp.GT, ">=": exp.GTE},
    **{"+": exp.Add, "-": exp.Sub, "*": exp.Mul, "/": exp.Div, "%": exp.Mod, "||": exp.DPipe},
}
"""Any other operator is an `Operator` with its symbol."""

STRINGS = (TokenType.STRING, TokenType.BYTE_STRING, TokenType.HEREDOC_STRING, TokenType.NATIONAL_STRING)

_POSTGRES = Postgres()
_SYMBOL = re.compile(r"(?:(?!--|/\*)[-+*/<>=~!@#%^&|`?])+")
_WORD = re.compile(r"[^\W\d][\w$]*")
_QUERY_STARTS = (TokenType.SELECT, TokenType.WITH, TokenType.VALUES, TokenType.TABLE)
_PREFIXES = {"@": "abs", "|/": "sqrt", "||/": "cbrt", "~": "~"}
_SESSION_WORDS: dict[str, type[exp.Expr]] = {
    **dict.fromkeys(("user", "current_user", "current_role"), exp.CurrentUser),
    **{"session_user": exp.SessionUser, "current_schema": exp.CurrentSchema, "current_catalog": exp.CurrentCatalog},
}
_CLOCK_WORDS = ("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp")
_ARGUMENT_WORDS = {"substring": ("FROM", "FOR", "SIMILAR", "ESCAPE"), "overlay": ("PLACING", "FROM", "FOR")}
_INTERVAL_FIELDS = ("YEAR", "MONTH", "DAY", "HOUR", "MINUTE", "SECOND")
_RESERVED = frozenset(
    "all and as asc case desc distinct else end except fetch for from group having in intersect into limit not "  # noqa: SIM905
    "offset on or order returning select table then union using when where window with".split()
)


class _Level(IntEnum):
    """How tightly operators bind."""

    OR, AND, NOT, IS, COMPARISON, PATTERN, OTHER, SUM, PRODUCT, POWER, ZONE, COLLATE, SIGN = range(13)


_SYMBOL_LEVELS = {
    **dict.fromkeys(("=", "<>", "!=", "<", "<=", ">", ">="), _Level.COMPARISON),
    **{"+": _Level.SUM, "-": _Level.SUM, "^": _Level.POWER, **dict.fromkeys("*/%", _Level.PRODUCT)},
}
_WORD_LEVELS = {
    **{"or": _Level.OR, "and": _Level.AND, "at": _Level.ZONE, "collate": _Level.COLLATE, "operator": _Level.OTHER},
    **dict.fromkeys(("is", "isnull", "notnull"), _Level.IS),
    **dict.fromkeys(("between", "in", "like", "ilike", "similar to", "overlaps"), _Level.PATTERN),
}


def tokenize(text: str) -> list[Token]:
    if found := re.search("[\0\ud800-\udfff]", text):
        raise StatementError(f"the statement is not valid text at character {found.start() + 1}", "22021")
    with _syntax_errors():
        tokens = _POSTGRES.tokenize(text)
    while tokens and tokens[-1].token_type == TokenType.SEMICOLON:
        tokens.pop()
    for token in tokens:
        token.comments = []
        if token.token_type == TokenType.SEMICOLON:
            raise StatementError("cannot insert multiple commands into a prepared statement", "42601")
        if "\0" in token.text:
            raise StatementError("a string cannot hold the character 0x00", "22021")
    return tokens


def parse(tokens: list[Token], text: str) -> exp.Expr:
    with _syntax_errors():
        (tree,) = _Parser(dialect=_POSTGRES).parse(list(_without_catalog(tokens)), text)
    if tree is None:
        raise StatementError("syntax error at end of input", "42601")
    return tree


@contextmanager
def _syntax_errors() -> Iterator[None]:
    try:
        yield
    except ParseError as error:
        place = error.errors[0].get("highlight") if error.errors else None
        raise StatementError(f'syntax error at or near "{place}"' if place else "syntax error", "42601") from error
    except TokenError as error:
        raise StatementError(f"syntax error: {str(error.__cause__ or error)[:200]}", "42601") from error


def _without_catalog(tokens: list[Token]) -> Iterator[Token]:
    """All functions and types are in `pg_catalog`, so that name says nothing in front of one."""
    skipped = -1
    for at, token in enumerate(tokens):
        if token.token_type == TokenType.DOT and at == skipped:
            continue
        if len(token.text) == len("pg_catalog") and token.text.lower() == "pg_catalog":
            after = [other.token_type for other in tokens[at + 1 : at + 4]]
            is_type = tokens[at - 1].token_type in (TokenType.DCOLON, TokenType.ALIAS)
            if after[:1] == [TokenType.DOT] and (is_type or after[2:] in ([TokenType.L_PAREN], [TokenType.STRING])):
                skipped = at + 1
                continue
        yield token


def _call(name: str, *arguments: exp.Expr) -> exp.Expr:
    return exp.Anonymous(this=name, expressions=list(arguments))


def _operation(symbol: str, left: exp.Expr, right: exp.Expr) -> exp.Expr:
    if kind := OPERATORS.get("<>" if symbol == "!=" else symbol):
        return kind(this=left, expression=right)
    return exp.Operator(this=left, operator=symbol, expression=right)


class _Parser(PostgresParser):
    """Reads one statement. `_depth` counts the expressions that are open."""

    _depth = 0

    # These are the places at which sqlglot's clauses ask for an expression.

    def _parse_disjunction(self) -> exp.Expr | None:
        return self._optional(_Level.OR)

    def _parse_equality(self) -> exp.Expr | None:
        return self._optional(_Level.IS)

    def _parse_bitwise(self) -> exp.Expr | None:
        return self._optional(_Level.OTHER)

    def _parse_term(self, *_: Any, **__: Any) -> exp.Expr | None:
        return self._optional(_Level.SUM)

    def _parse_unnest(self, *_: Any, **__: Any) -> None:
        return None

    def _parse_function(self, *_: Any, **__: Any) -> exp.Expr | None:
        is_call = self._next.token_type == TokenType.L_PAREN and self._curr.token_type in self.FUNC_TOKENS
        return self._function() if is_call else None

    def _warn_unsupported(self) -> None:
        self.raise_error("Unknown statement", self._tokens[0])

    def _word(self, token: Token) -> str:
        """The token in lower case, unless it is quoted."""
        return "" if not token or self.sql[token.end] in "'\"$" else token.text.lower()

    def _expect(self, *words: str) -> None:
        if not self._match_text_seq(*words):
            self.raise_error(f"Expected {words}")

    def _required(self, level: int = _Level.OR) -> exp.Expr:
        found = self._optional(level)
        if found is None:
            self.raise_error("Expected an expression")
        assert found is not None
        return found

    def _list(self, end: str) -> list[exp.Expr]:
        items = [] if self._word(self._curr) == end else [self._required()]
        while self._match(TokenType.COMMA):
            items.append(self._required())
        self._expect(end)
        return items

    def _optional(self, level: int) -> exp.Expr | None:
        """An expression whose operators bind at least as tightly as `level`."""
        self._depth += 1
        try:
            if self._depth > NESTING_MAX:
                raise StatementError(f"the statement nests deeper than the limit of {NESTING_MAX}", "54001")
            left = self._prefixed()
            while left is not None and (found := self._level_ahead()) is not None and found >= level:
                left = self._infix(left, found)
            return left
        finally:
            self._depth -= 1

    def _symbol_ahead(self) -> str:
        """sqlglot cuts some operators in pieces, so they are read from the text."""
        symbol = found[0] if self._curr and (found := _SYMBOL.match(self.sql, self._curr.start)) else ""
        if len(symbol) > 1 and not set(symbol) & set("~!@#%^&|`?"):
            symbol = symbol.rstrip("+-") or symbol[0]
        return "" if symbol == "=>" or (symbol and self.sql[self._curr.end] in "'\"$") else symbol

    def _take_symbol(self) -> str:
        symbol = self._symbol_ahead()
        end = self._curr.start + len(symbol)
        while self._curr and self._curr.start < end:
            self._advance()
        if not symbol or self._prev.end != end - 1:
            self.raise_error("Expected an operator")
        return symbol

    def _level_ahead(self) -> int | None:
        if not self._curr or self._curr.token_type in (TokenType.COMMA, TokenType.R_PAREN):
            return None
        if symbol := self._symbol_ahead():
            return _SYMBOL_LEVELS.get(symbol, _Level.OTHER)
        word, following = self._word(self._curr), self._word(self._next)
        if word == "not":
            return _Level.PATTERN if _WORD_LEVELS.get(following) == _Level.PATTERN else None
        return _WORD_LEVELS.get(word) if {"at": "time", "operator": "("}.get(word, following) == following else None

    def _infix(self, left: exp.Expr, level: int) -> exp.Expr:
        if self._symbol_ahead():
            return _operation(self._take_symbol(), left, self._required(level + 1))
        word = self._word(self._curr)
        self._advance()
        match word:
            case "and" | "or":
                return (exp.And if word == "and" else exp.Or)(this=left, expression=self._required(level + 1))
            case "not":
                test = self._infix(left, level)
                # In `NOT LIKE ALL`, the negation belongs to each comparison and not to the whole.
                if isinstance(test, exp.Operator):
                    return _operation(f"!{test.args['operator']}", test.this, test.expression)
                return exp.Not(this=test)
            case "is" | "isnull" | "notnull":
                return self._test(left, word)
            case "between":
                symmetric = self._match_texts(("SYMMETRIC", "ASYMMETRIC")) and self._word(self._prev) == "symmetric"
                low = self._required(level + 1)
                self._expect("AND")
                return exp.Between(this=left, low=low, high=self._required(level + 1), symmetric=symmetric)
            case "in":
                if isinstance(right := self._parenthesized(), exp.Subquery):
                    return exp.In(this=left, query=right)
                return exp.In(this=left, expressions=right.expressions or [right.this])
            case "like" | "ilike" | "similar to":
                pattern = self._required(level + 1)
                escape = [self._required(level + 1)] if self._match_text_seq("ESCAPE") else []
                if word == "similar to":
                    return _operation("~", left, _call("similar_to_escape", pattern, *escape))
                symbol = "~~" if word == "like" else "~~*"
                return _call(word, left, pattern, *escape) if escape else _operation(symbol, left, pattern)
            case "overlaps":
                return _call(word, *left.expressions, *self._parenthesized().expressions)
            case "at":
                self._expect("TIME", "ZONE")
                return _call("timezone", self._required(level + 1), left)
            case "collate":
                return exp.Collate(this=left, expression=exp.Var(this=self._path()[-1].name))
        self._expect("(")
        self._match_text_seq("PG_CATALOG", ".")
        symbol = self._take_symbol()
        self._expect(")")
        return _operation(symbol, left, self._required(level + 1))

    def _test(self, left: exp.Expr, word: str) -> exp.Expr:
        negate = word == "notnull" or (word == "is" and bool(self._match(TokenType.NOT)))
        if word != "is" or self._match_texts(("NULL", "UNKNOWN")):
            return exp.Is(this=left, expression=exp.Null(), negate=negate)
        if self._match_texts(("TRUE", "FALSE")):
            return exp.Is(this=left, expression=exp.Boolean(this=self._word(self._prev) == "true"), negate=negate)
        self._expect("DISTINCT", "FROM")
        return (exp.NullSafeEQ if negate else exp.NullSafeNEQ)(this=left, expression=self._required(_Level.COMPARISON))

    def _prefixed(self) -> exp.Expr | None:
        symbol = self._symbol_ahead()
        if symbol == "*":
            self._advance()
            return exp.Star()
        if symbol in ("-", "+"):
            self._take_symbol()
            operand = self._required(_Level.SIGN)
            return exp.Neg(this=operand) if symbol == "-" else exp.Paren(this=operand)
        if symbol in _PREFIXES:
            return _call(_PREFIXES[self._take_symbol()], self._required(_Level.SUM))
        if not symbol and self._match(TokenType.NOT):
            return exp.Not(this=self._required(_Level.NOT))
        operand = self._primary()
        while operand is not None:
            if self._match(TokenType.DCOLON):
                operand = exp.Cast(this=operand, to=self._type())
            elif self._match(TokenType.L_BRACKET):
                operand = exp.Bracket(this=operand, expressions=[self._subscript()])
            elif self._match(TokenType.DOT):
                operand = exp.Dot(this=operand, expression=self._name())
            else:
                break
        return operand

    def _subscript(self) -> exp.Expr | None:
        index = self._optional(_Level.OR)
        if self._match(TokenType.COLON):
            index = exp.Slice(this=index, expression=self._optional(_Level.OR))
        if index is None:
            self.raise_error("Expected a subscript")
        self._expect("]")
        return index

    def _type(self) -> exp.Expr:
        start = self._index
        kind = self._parse_types()
        if kind is None:
            self.raise_error("Expected a type")
        assert kind is not None
        is_spelled_out = self._word(self._prev) == "array" and self._index > start + 1
        if is_spelled_out and not (isinstance(kind, exp.DataType) and kind.is_type("array")):
            return exp.DataType(this=exp.DType.ARRAY, expressions=[kind], nested=True)
        return kind

    def _primary(self) -> exp.Expr | None:
        token = self._curr
        if token.token_type == TokenType.NUMBER:
            self._advance()
            return exp.Literal(this=token.text, is_string=False)
        if token.token_type in STRINGS:
            return self._string()
        if self._match_pair(TokenType.DOT, TokenType.NUMBER):
            return exp.Literal(this=f"0.{self._prev.text}", is_string=False)
        if self._match_pair(TokenType.PARAMETER, TokenType.NUMBER):
            return exp.Parameter(this=exp.Literal(this=self._prev.text, is_string=False))
        if token.token_type == TokenType.L_PAREN:
            return self._parenthesized()
        if token.token_type in (TokenType.BIT_STRING, TokenType.HEX_STRING, TokenType.UNICODE_STRING):
            raise unsupported(f"the literal {self.sql[token.start : token.end + 1][:40]}")
        is_word = _WORD.match(self._word(token))
        return self._worded() if is_word or token.token_type == TokenType.IDENTIFIER else None

    def _string(self) -> exp.Expr:
        self._advance()
        pieces = [self._prev.text]
        while self._curr.token_type == TokenType.STRING and "\n" in self.sql[self._prev.end : self._curr.start]:
            self._advance()
            pieces.append(self._prev.text)
        return exp.Literal(this="".join(pieces), is_string=True)

    def _parenthesized(self) -> exp.Expr:
        self._expect("(")
        if self._curr.token_type in _QUERY_STARTS and self._starts_query():
            query = self._parse_select()
            self._expect(")")
            return exp.Subquery(this=query)
        if self._match(TokenType.R_PAREN):
            return exp.Tuple()
        first = self._required()
        if self._match(TokenType.COMMA):
            return exp.Tuple(expressions=[first, self._required(), *self._rest()])
        if isinstance(first, exp.Subquery):
            first = exp.Subquery(this=self._parse_query_modifiers(self._parse_set_operations(first)))
        self._expect(")")
        return first if isinstance(first, exp.Subquery) else exp.Paren(this=first)

    def _rest(self) -> list[exp.Expr]:
        items = []
        while self._match(TokenType.COMMA):
            items.append(self._required())
        self._expect(")")
        return items

    def _starts_query(self) -> bool:
        return self._curr.token_type != TokenType.VALUES or self._next.token_type == TokenType.L_PAREN

    def _worded(self) -> exp.Expr | None:
        word = self._word(self._curr)
        is_call = self._next.token_type == TokenType.L_PAREN
        if word in ("null", "true", "false"):
            self._advance()
            return exp.Null() if word == "null" else exp.Boolean(this=word == "true")
        if self._match(TokenType.CASE):
            return self._case()
        if word == "array" or (is_call and word in ("any", "some", "all", "exists")):
            self._advance()
            return self._array() if self._match(TokenType.L_BRACKET) else self._quantified(word)
        if word in _RESERVED or (" " in word and self._curr.token_type not in self.TYPE_TOKENS):
            return None
        if self._curr.token_type in self.TYPE_TOKENS and (literal := self._try_parse(self._typed_literal)):
            return literal
        if is_call:
            return self._function()
        if word in _SESSION_WORDS or word in _CLOCK_WORDS:
            self._advance()
            return _SESSION_WORDS[word]() if word in _SESSION_WORDS else _call(word)
        path = self._path()
        if self._curr.token_type == TokenType.L_PAREN and len(path) == 2:
            self._retreat(self._index - 1)
            return exp.Dot(this=path[0], expression=self._function())
        return exp.Column(**dict(zip(("this", "table", "db", "catalog"), reversed(path), strict=False)))

    def _name(self) -> exp.Expr:
        token = self._curr
        is_quoted = token.token_type == TokenType.IDENTIFIER
        if not (is_quoted or token.token_type == TokenType.STAR or _WORD.fullmatch(self._word(token))):
            self.raise_error("Expected a name")
        self._advance()
        return exp.Star() if token.token_type == TokenType.STAR else exp.Identifier(this=token.text, quoted=is_quoted)

    def _path(self) -> list[exp.Expr]:
        path = [self._name()]
        while len(path) < 4 and self._match(TokenType.DOT):
            path.append(self._name())
        return path

    def _case(self) -> exp.Expr:
        subject = self._optional(_Level.OR)
        branches: list[exp.Expr] = []
        while not branches or self._curr.token_type == TokenType.WHEN:
            self._expect("WHEN")
            condition = self._required()
            self._expect("THEN")
            branches.append(exp.If(this=condition, true=self._required()))
        default = self._required() if self._match(TokenType.ELSE) else None
        self._expect("END")
        return exp.Case(this=subject, ifs=branches, default=default)

    def _array(self) -> exp.Expr:
        if self._curr.token_type != TokenType.L_BRACKET:
            return exp.Array(expressions=self._list("]"))
        rows: list[exp.Expr] = []
        while not rows or self._match(TokenType.COMMA):
            self._expect("[")
            rows.append(self._array())
        self._expect("]")
        return exp.Array(expressions=rows)

    def _quantified(self, word: str) -> exp.Expr:
        operand = self._parenthesized()
        if word not in ("array", "exists"):
            return (exp.All if word == "all" else exp.Any)(this=operand)
        if not isinstance(operand, exp.Subquery):
            self.raise_error("Expected a query", self._prev)
        return exp.Exists(this=operand.this) if word == "exists" else exp.Array(expressions=[operand.this])

    def _typed_literal(self) -> exp.Expr | None:
        if not self._match(TokenType.INTERVAL):
            kind = self._parse_types()
            return exp.Cast(this=self._string(), to=kind) if self._curr.token_type in STRINGS else None
        if self._curr.token_type not in STRINGS:
            return None
        text = self._string()
        interval = exp.DataType(this=exp.DType.INTERVAL)
        if not self._match_texts(_INTERVAL_FIELDS):
            return exp.Cast(this=text, to=interval)
        field = self._word(self._prev)
        if self._match_text_seq("TO") or not re.fullmatch(r"\s*[-+]?\d+\s*", text.name):
            raise unsupported("an interval whose fields follow anything but a whole number")
        return exp.Cast(this=exp.Literal.string(f"{text.name} {field}"), to=interval)

    def _function(self) -> exp.Expr | None:
        name = self._curr.text if self._curr.token_type == TokenType.IDENTIFIER else folded(self._curr.text)
        self._advance(2)
        call = self._special_call(name) or _call(name, *self._arguments(name))
        self._expect(")")
        return self._parse_window(call)

    def _special_call(self, name: str) -> exp.Expr | None:
        if name == "cast":
            operand = self._required()
            self._expect("AS")
            return exp.Cast(this=operand, to=self._type())
        if name == "extract" and self._next.token_type == TokenType.FROM:
            field = exp.Literal.string(self._curr.text)
            self._advance(2)
            return _call(name, field, self._required())
        if name == "position":
            needle = self._required(_Level.OTHER)
            self._expect("IN")
            return _call(name, self._required(), needle)
        if name == "trim":
            side = self._word(self._prev) if self._match_texts(("BOTH", "LEADING", "TRAILING")) else "both"
            arguments = self._parse_csv(self._parse_disjunction)
            if self._match(TokenType.FROM):
                arguments = [*self._parse_csv(self._parse_disjunction), *arguments]
            return _call({"both": "btrim", "leading": "ltrim", "trailing": "rtrim"}[side], *arguments)
        return None

    def _arguments(self, name: str) -> list[exp.Expr]:
        if self._curr.token_type == TokenType.R_PAREN:
            return []
        is_distinct = not self._match(TokenType.ALL) and self._match(TokenType.DISTINCT)
        arguments = [self._argument()]
        while self._match(TokenType.COMMA) or self._match_texts(_ARGUMENT_WORDS.get(name, ())):
            if self._word(self._prev) == "for" and len(arguments) == 1:
                arguments.append(exp.Literal.number(1))
            arguments.append(self._argument())
        if is_distinct:
            arguments = [exp.Distinct(expressions=arguments)]
        return [*arguments[:-1], self._parse_order(arguments[-1]) or arguments[-1]]

    def _argument(self) -> exp.Expr:
        if self._next.token_type not in (TokenType.FARROW, TokenType.COLON_EQ):
            return self._required()
        name = exp.Var(this=folded(self._curr.text))
        self._advance(2)
        return exp.Kwarg(this=name, expression=self._required())
