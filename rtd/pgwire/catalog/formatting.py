"""PostgreSQL's `format`, for a format that is a constant."""

import re

from sqlglot import exp

from rtd.errors import UnsupportedError
from rtd.pgwire.catalog.nodes import Operand, again, call, cast, constant_of, is_null, macro, when
from rtd.sql.statement import StatementError

_SPECIFIER = re.compile(r"%(?:([0-9]{1,4})\$)?(-*)([0-9]{0,4})(.?)", re.DOTALL)


def format_call(pattern: exp.Expr, *arguments: exp.Expr) -> exp.Expr:
    if isinstance(pattern, exp.Null):
        return pattern
    if (text := constant_of(pattern)) is None:
        raise UnsupportedError("the first argument of format must be a constant")
    pieces: list[Operand] = []
    position = 0
    end = 0
    for specifier in _SPECIFIER.finditer(text):
        pieces.append(text[end : specifier.start()])
        end = specifier.end()
        if specifier[0] == "%%":
            pieces.append("%")
            continue
        chosen, left, width, letter = specifier.groups()
        if letter == "*" or letter.isdigit():
            raise UnsupportedError("a width in format must be a number below 10000")
        if letter not in ("s", "I", "L"):
            raise StatementError(f'unrecognized format() type specifier "{letter}"', "22023")
        position = int(chosen) if chosen else position + 1
        if not 0 < position <= len(arguments):
            raise StatementError("too few arguments for format()", "22023")
        piece = _converted(again(arguments[position - 1]), letter)
        pieces.append(cast(macro("padded", piece, -int(width) if left else int(width)), "text") if width else piece)
    return call("concat", *pieces, text[end:])


def _converted(argument: exp.Expr, letter: str) -> exp.Expr:
    # A cast would spell a boolean as `true`, where `concat` gives `t`.
    if letter == "s":
        return call("concat", argument)
    text = when(is_null(again(argument)), None, call("concat", argument))
    return cast(macro("required_ident" if letter == "I" else "quote_nullable", text), "text")
