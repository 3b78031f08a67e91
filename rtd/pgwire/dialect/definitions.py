"""Translating CREATE, ALTER, DROP and the like.

These go token by token, so that all that the user wrote is handed on, to be accepted or refused by name. Only the case
of names, the quoting of strings, and the types of columns change.
"""

import re
from collections.abc import Sequence

from sqlglot.tokenizer_core import Token, TokenType

from rtd.pgwire import types
from rtd.pgwire.dialect.casts import TYPE_NAME, type_named
from rtd.pgwire.dialect.numeric import decimal_type
from rtd.pgwire.dialect.tokens import STRINGS
from rtd.pgwire.dialect.typed import TEXTS, string, value_of
from rtd.pgwire.types import Column
from rtd.sql.names import folded, quote
from rtd.sql.statement import StatementError

COMMANDS = ("create", "alter", "drop", "truncate", "comment")

_CONSTRAINTS = ("constraint", "primary key", "foreign key", "unique", "check", "exclude", "like")
# What comes just ahead of a column's type in ALTER TABLE, where a quoted name is `"`.
_ALTERED = re.compile(
    r"(?:\badd (?:column )?(?:if not exists )?|\balter (?:column )?)(?P<name>\S+)(?P<type> (?:set data )?type)?$"
)
_NOT_NAMES = ("column", "if", *_CONSTRAINTS, "key")
_TIME_DIGITS = 3


def split_query(tokens: Sequence[Token]) -> tuple[list[Token], list[Token], list[Token]]:
    """The tokens ahead of the query in CREATE ... AS, those of the query, and those of a WITH DATA after it."""
    depth = 0
    for at, token in enumerate(tokens):
        depth += (token.token_type == TokenType.L_PAREN) - (token.token_type == TokenType.R_PAREN)
        if token.token_type == TokenType.ALIAS and not depth and tokens[0].token_type == TokenType.CREATE:
            words = [other.text.lower() for other in tokens[-3:]]
            end = len(tokens) - (3 if words == ["with", "no", "data"] else 2 if words[1:] == ["with", "data"] else 0)
            if end <= at + 1:
                raise StatementError("syntax error: AS needs a query", "42601")
            return list(tokens[: at + 1]), list(tokens[at + 1 : end]), list(tokens[end:])
    return list(tokens), [], []


def translate_definition(tokens: Sequence[Token], text: str) -> str:
    pieces: list[str] = []
    words: list[str] = []
    depth = lists = 0
    end = 0
    for token in tokens:
        if token.start < end:
            continue
        # Spaces stay as they were, since some operators are several tokens.
        pieces.append(" " if token.start > end else "")
        end = token.end + 1
        is_listed = depth == 1 and lists == 1 and words[0] == "create"
        if _is_at_type(words, is_listed, depth):
            spelling = TYPE_NAME.match(text, token.start)
            if spelling and (column := type_named(spelling)):
                pieces.append(f"{_type_for_table(column)} ")
                words.append("?")
                end = spelling.end()
                continue
        if token.token_type in STRINGS:
            pieces.append(string(token.text))
        elif token.token_type == TokenType.IDENTIFIER:
            pieces.append(quote(token.text))
        else:
            word = folded(text[token.start : end])
            pieces.append(quote(word) if word == "default" and text[end : end + 1] == "." else word)
        words.append('"' if text[token.end] in "'\"$" else " ".join(token.text.lower().split()))
        lists += words[-1] == "(" and not depth and (1 if lists or words[-2:-1] not in (["with"], ["by"]) else 2)
        depth += (words[-1] == "(") - (words[-1] == ")")
    return "".join(pieces).strip()


def _is_at_type(words: Sequence[str], is_listed: bool, depth: int) -> bool:
    if is_listed:
        return len(words) > 2 and words[-2] in ("(", ",") and words[-1] not in (*_CONSTRAINTS, "(", ")")
    if depth or not words or words[0] != "alter" or not (match := _ALTERED.search(" ".join(words[2:][-8:]))):
        return False
    return match["name"] not in _NOT_NAMES and match[0].startswith("add") != bool(match["type"])


def _type_for_table(column: Column) -> str:
    kind, modifier = column.type.element or column.type, column.modifier
    name = kind.duckdb
    if kind is types.NUMERIC:
        sized = value_of("", column)
        name = decimal_type(sized.precision, sized.scale)
    elif kind in TEXTS:
        name = f"{'CHAR' if kind is types.BPCHAR else 'VARCHAR'}({modifier - 4})" if modifier > 0 else "TEXT"
    elif kind is types.TIME:
        name = f"TIME({min(modifier, _TIME_DIGITS) if modifier >= 0 else _TIME_DIGITS})"
    elif kind in (types.TIMESTAMP, types.TIMESTAMPTZ) and modifier >= 0:
        name += f"({modifier})"
    return f"{name}[]" if column.type.element else name
