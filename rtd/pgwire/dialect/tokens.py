"""The tokens of one statement."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest

from sqlglot.dialects.postgres import Postgres
from sqlglot.errors import ParseError, TokenError
from sqlglot.tokenizer_core import Token, TokenType

from rtd.sql.statement import StatementError

NESTING_MAX = 64
STRINGS = (TokenType.STRING, TokenType.BYTE_STRING, TokenType.HEREDOC_STRING, TokenType.NATIONAL_STRING)

POSTGRES = Postgres()
_LIST_ENDS = {TokenType.COMMA, TokenType.R_PAREN, TokenType.FROM, TokenType.WHERE, TokenType.ORDER_BY}


def tokenize(text: str) -> list[Token]:
    if found := re.search("[\0\ud800-\udfff]", text):
        raise StatementError(f"the statement is not valid text at character {found.start() + 1}", "22021")
    with syntax_errors():
        tokens = POSTGRES.tokenize(text)
    while tokens and tokens[-1].token_type == TokenType.SEMICOLON:
        tokens.pop()
    depth = 0
    for token, following in zip_longest(tokens, tokens[1:]):
        token.comments = []
        depth += (token.token_type == TokenType.L_PAREN) - (token.token_type == TokenType.R_PAREN)
        if depth > NESTING_MAX:
            raise too_deep()
        # sqlglot would overlook a comma with nothing after it.
        if token.token_type == TokenType.COMMA and (not following or following.token_type in _LIST_ENDS):
            raise StatementError(f'syntax error at or near "{(following or token).text}"', "42601")
        if token.token_type == TokenType.SEMICOLON:
            raise StatementError("cannot insert multiple commands into a prepared statement", "42601")
        if "\0" in token.text:
            raise StatementError("a string cannot hold the character 0x00", "22021")
    return tokens


def too_deep() -> StatementError:
    return StatementError(f"the statement nests deeper than the limit of {NESTING_MAX}", "54001")


@contextmanager
def syntax_errors() -> Iterator[None]:
    try:
        yield
    except ParseError as error:
        place = error.errors[0].get("highlight") if error.errors else None
        raise StatementError(f'syntax error at or near "{place}"' if place else "syntax error", "42601") from error
    except TokenError as error:
        raise StatementError(f"syntax error: {str(error.__cause__ or error)[:200]}", "42601") from error


def simplified(tokens: list[Token]) -> Iterator[Token]:
    """All functions and types are in `pg_catalog`, so that name is dropped in front of one. Any word is an alias."""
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
        if token.token_type == TokenType.SELECT and at and tokens[at - 1].token_type == TokenType.ALIAS:
            token.token_type = TokenType.VAR
        yield token
