"""PostgreSQL's operators and their precedence. `parser` adds the operands between them."""

import re
from enum import IntEnum
from typing import Any

from sqlglot import exp
from sqlglot.parsers.postgres import PostgresParser
from sqlglot.tokenizer_core import Token, TokenType

from rtd.pgwire.dialect.tokens import NESTING_MAX, too_deep
from rtd.sql.statement import StatementError

OPERATORS: dict[str, type[exp.Expr]] = {
    "=": exp.EQ,
    "<>": exp.NEQ,
    "<": exp.LT,
    "<=": exp.LTE,
    ">": exp.GT,
    ">=": exp.GTE,
    "+": exp.Add,
    "-": exp.Sub,
    "*": exp.Mul,
    "/": exp.Div,
    "%": exp.Mod,
    "||": exp.DPipe,
}
"""Any other operator is an `Operator` with its symbol."""

_SYMBOL = re.compile(r"(?:(?!--|/\*)[-+*/<>=~!@#%^&|`?]){1,64}")
_REREADS_MAX = 8
_PREFIXES = {"@": "abs", "|/": "sqrt", "||/": "cbrt", "~": "~"}


class Level(IntEnum):
    """How tightly operators bind."""

    OR, AND, NOT, IS, COMPARISON, PATTERN, OTHER, SUM, PRODUCT, POWER, ZONE, COLLATE, SIGN = range(13)


_SYMBOL_LEVELS = {
    **dict.fromkeys(("=", "<>", "!=", "<", "<=", ">", ">="), Level.COMPARISON),
    "+": Level.SUM,
    "-": Level.SUM,
    "^": Level.POWER,
    **dict.fromkeys("*/%", Level.PRODUCT),
}
_WORD_LEVELS = {
    "or": Level.OR,
    "and": Level.AND,
    "at": Level.ZONE,
    "collate": Level.COLLATE,
    "operator": Level.OTHER,
    **dict.fromkeys(("is", "isnull", "notnull"), Level.IS),
    **dict.fromkeys(("between", "in", "like", "ilike", "similar to", "overlaps"), Level.PATTERN),
}


def call_of(name: str, *arguments: exp.Expr) -> exp.Expr:
    return exp.Anonymous(this=name, expressions=list(arguments))


def _nameless(call: exp.Expr) -> exp.Expr:
    """A call that was written as an operator gives no name to its column."""
    call.meta["is_operator"] = True
    return call


def _operation(symbol: str, left: exp.Expr, right: exp.Expr) -> exp.Expr:
    if kind := OPERATORS.get("<>" if symbol == "!=" else symbol):
        return kind(this=left, expression=right)
    return exp.Operator(this=left, operator=symbol, expression=right)


class Grammar(PostgresParser):
    """Reads one statement. `_depth` counts the expressions that are open, and `_reread` the tokens gone back over."""

    _depth = 0
    _reread = 0

    def _retreat(self, index: int) -> None:
        """sqlglot tries some clauses and then reads them again, which doubles the work with each one that nests."""
        self._reread += max(self._index - index, 0)
        if self._reread > _REREADS_MAX * (len(self._tokens) + 1000):
            raise StatementError("the statement is too complex", "54001")
        super()._retreat(index)

    # These are the places at which sqlglot's clauses ask for an expression.

    def _parse_disjunction(self) -> exp.Expr | None:
        return self._optional(Level.OR)

    def _parse_equality(self, *_: Any, **__: Any) -> exp.Expr | None:
        return self._optional(Level.IS)

    def _parse_bitwise(self) -> exp.Expr | None:
        return self._optional(Level.OTHER)

    def _parse_term(self, *_: Any, **__: Any) -> exp.Expr | None:
        return self._optional(Level.SUM)

    def _parse_unnest(self, *_: Any, **__: Any) -> None:
        return None

    def _parse_value(self, values: bool = True) -> exp.Tuple | None:
        """Where a MERGE's INSERT names no columns, its VALUES is not a call."""
        return None if not values and self._curr.token_type == TokenType.VALUES else super()._parse_value(values)

    def _warn_unsupported(self) -> None:
        self.raise_error("Unknown statement", self._tokens[0])

    def _word(self, token: Token) -> str:
        """The token in lower case, unless it is quoted."""
        return "" if not token or self.sql[token.end] in "'\"$" else token.text.lower()

    def _expect(self, *words: str) -> None:
        if not self._match_text_seq(*words):
            self.raise_error(f"Expected {words}")

    def _required(self, level: int = Level.OR) -> exp.Expr:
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
                raise too_deep()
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
            return _SYMBOL_LEVELS.get(symbol, Level.OTHER)
        word, following = self._word(self._curr), self._word(self._next)
        if word == "not":
            return Level.PATTERN if _WORD_LEVELS.get(following) == Level.PATTERN else None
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
                    return _operation("~", left, call_of("similar_to_escape", pattern, *escape))
                symbol = "~~" if word == "like" else "~~*"
                return _nameless(call_of(word, left, pattern, *escape)) if escape else _operation(symbol, left, pattern)
            case "overlaps":
                return call_of(word, *left.expressions, *self._parenthesized().expressions)
            case "at":
                self._expect("TIME", "ZONE")
                return call_of("timezone", self._required(level + 1), left)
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
        return (exp.NullSafeEQ if negate else exp.NullSafeNEQ)(this=left, expression=self._required(Level.COMPARISON))

    def _prefixed(self) -> exp.Expr | None:
        symbol = self._symbol_ahead()
        if symbol == "*":
            self._advance()
            return exp.Star()
        if symbol in ("-", "+"):
            self._take_symbol()
            operand = self._required(Level.SIGN)
            return exp.Neg(this=operand) if symbol == "-" else exp.Paren(this=operand)
        if symbol in _PREFIXES:
            return _nameless(call_of(_PREFIXES[self._take_symbol()], self._required(Level.SUM)))
        if not symbol and self._match(TokenType.NOT):
            return exp.Not(this=self._required(Level.NOT))
        return self._postfixed()

    def _postfixed(self) -> exp.Expr | None:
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
        index = self._optional(Level.OR)
        if self._match(TokenType.COLON):
            index = exp.Slice(this=index, expression=self._optional(Level.OR))
        if index is None:
            self.raise_error("Expected a subscript")
        self._expect("]")
        return index

    def _type(self) -> exp.Expr:
        kind = self._parse_types()
        if kind is None or kind.find(exp.Query, exp.Cast):
            self.raise_error("Expected a type")
        assert kind is not None
        # sqlglot reads no brackets after `oid` and its kin.
        if isinstance(kind, exp.ObjectIdentifier) and self._match_pair(TokenType.L_BRACKET, TokenType.R_BRACKET):
            kind = exp.DataType(this=exp.DType.ARRAY, expressions=[kind], nested=True)
        if not kind.is_type("array") and (self._word(self._prev) == "array" or self._match(TokenType.ARRAY)):
            kind = exp.DataType(this=exp.DType.ARRAY, expressions=[kind], nested=True)
        # PostgreSQL ignores a size, which would otherwise be taken for a subscript.
        if self._match_pair(TokenType.L_BRACKET, TokenType.NUMBER):
            self._expect("]")
            kind = exp.DataType(this=exp.DType.ARRAY, expressions=[kind], nested=True)
        return kind

    def _primary(self) -> exp.Expr | None:
        raise NotImplementedError

    def _parenthesized(self) -> exp.Expr:
        raise NotImplementedError

    def _name(self) -> exp.Expr:
        raise NotImplementedError

    def _path(self) -> list[exp.Expr]:
        raise NotImplementedError
