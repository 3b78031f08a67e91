"""Reading a statement into sqlglot's tree.

sqlglot reads the clauses. Expressions are read here, because sqlglot gives several of PostgreSQL's operators another
precedence, and rewrites calls for the sake of other dialects. Here each call stays an `Anonymous` with its arguments.
"""

import re
from typing import Any

from sqlglot import exp
from sqlglot.tokenizer_core import Token, TokenType

from rtd.pgwire.dialect.precedence import Grammar, Level, call_of
from rtd.pgwire.dialect.tokens import POSTGRES, STRINGS, simplified, syntax_errors
from rtd.pgwire.dialect.typed import unsupported
from rtd.sql.names import folded
from rtd.sql.statement import StatementError

_WORD = re.compile(r"[^\W\d][\w$]*")
_QUERY_STARTS = (TokenType.SELECT, TokenType.WITH, TokenType.VALUES, TokenType.TABLE)
_SESSION_WORDS: dict[str, type[exp.Expr]] = {
    **dict.fromkeys(("user", "current_user", "current_role"), exp.CurrentUser),
    "session_user": exp.SessionUser,
    "current_schema": exp.CurrentSchema,
    "current_catalog": exp.CurrentCatalog,
}
_CLOCK_WORDS = ("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp")
_ARGUMENT_WORDS = {"substring": ("FROM", "FOR", "SIMILAR", "ESCAPE"), "overlay": ("PLACING", "FROM", "FOR")}
_INTERVAL_FIELDS = ("YEAR", "MONTH", "DAY", "HOUR", "MINUTE", "SECOND")
_RESERVED = frozenset(
    "all and as asc case desc distinct else end except fetch for from group having in intersect into limit not "  # noqa: SIM905
    "offset on or order returning select table then union using when where window with".split()
)


def parse(tokens: list[Token], text: str) -> exp.Expr:
    try:
        parser = _Parser(dialect=POSTGRES)
    except TypeError as error:  # A compiled parser cannot be subclassed.
        raise unsupported("SQL on a server that has the package sqlglotc installed") from error
    with syntax_errors():
        (tree,) = parser.parse(list(simplified(tokens)), text)
    if tree is None:
        raise StatementError("syntax error at end of input", "42601")
    return tree


class _Parser(Grammar):
    def _parse_function(self, *_: Any, **__: Any) -> exp.Expr | None:
        is_call = self._next.token_type == TokenType.L_PAREN and self._curr.token_type in self.FUNC_TOKENS
        return self._function() if is_call else None

    def _parse_join(self, *arguments: Any, **options: Any) -> exp.Join | None:
        """sqlglot would take a JOIN without a condition for a CROSS JOIN."""
        is_cross = self._curr.token_type in (TokenType.COMMA, TokenType.CROSS)
        join = super()._parse_join(*arguments, **options)
        if join and not (is_cross or any(map(join.args.get, ("on", "using", "method")))):
            self.raise_error("Expected ON or USING")
        return join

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
        if (
            word in _RESERVED
            or (word == "values" and is_call)
            or (" " in word and self._curr.token_type not in self.TYPE_TOKENS)
        ):
            return None
        is_sized = any(
            token.token_type == TokenType.NUMBER for token in self._tokens[self._index + 2 : self._index + 3]
        )
        may_be_type = self._curr.token_type in self.TYPE_TOKENS and (is_sized or not is_call)
        if may_be_type and (literal := self._try_parse(self._typed_literal)):
            return literal
        if is_call:
            return self._function()
        if word in _SESSION_WORDS or word in _CLOCK_WORDS:
            self._advance()
            return _SESSION_WORDS[word]() if word in _SESSION_WORDS else call_of(word)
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
        subject = self._optional(Level.OR)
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
        call = self._special_call(name) or call_of(name, *self._arguments(name))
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
            return call_of(name, field, self._required())
        if name == "position":
            needle = self._required(Level.OTHER)
            self._expect("IN")
            return call_of(name, self._required(), needle)
        if name == "trim":
            side = self._word(self._prev) if self._match_texts(("BOTH", "LEADING", "TRAILING")) else "both"
            arguments = self._parse_csv(self._parse_disjunction)
            if self._match(TokenType.FROM):
                arguments = [*self._parse_csv(self._parse_disjunction), *arguments]
            return call_of({"both": "btrim", "leading": "ltrim", "trailing": "rtrim"}[side], *arguments)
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
