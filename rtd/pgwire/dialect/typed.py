"""An expression in DuckDB's dialect, together with the type that PostgreSQL would give it."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from sqlglot import exp

from rtd.pgwire import types
from rtd.pgwire.types import Column, PgType
from rtd.sql.names import folded, quote
from rtd.sql.statement import StatementError

UNKNOWN = types.UNKNOWN
"""The type of a string, a NULL or a parameter until its place gives it one."""
OPAQUE = PgType(0, "opaque", "record", -1, "")
"""Stands for whatever only DuckDB knows: maps, structs, and the results of its own functions."""

INTEGERS = (types.INT2, types.INT4, types.OID, types.INT8)
FLOATS = (types.FLOAT4, types.FLOAT8)
NUMBERS = (*INTEGERS, types.NUMERIC, *FLOATS)
TEXTS = (types.CHAR, types.BPCHAR, types.VARCHAR, types.NAME, types.TEXT)
MOMENTS = (types.DATE, types.TIMESTAMP, types.TIMESTAMPTZ)
JSONS = (types.JSON, types.JSONB)

DIGITS_MAX = 38
LOOSE_SCALE = 18
"""The scale of a numeric whose own is not known. From here on, trailing zeros say nothing."""

_REPEATED_LENGTH_MAX = 160
_SLOT = re.compile(r"\{(\d+)\}")


@dataclass(frozen=True, slots=True)
class Value:
    """`sql` can stand anywhere without more parentheses. Only numerics and their arrays have a precision and scale."""

    sql: str
    type: PgType
    modifier: int = -1
    precision: int = DIGITS_MAX
    scale: int = 0
    constant: Callable[[], str | None] | None = None
    """Gives the text of a literal or parameter, which is `None` for NULL and until the parameter is bound."""
    settle: Callable[[PgType], "Value"] | None = None
    """Gives a value of the type `UNKNOWN` another."""

    @property
    def text(self) -> str:
        """The text of a constant that is not NULL."""
        return (self.constant and self.constant()) or ""

    def as_sql(self, sql: str) -> "Value":
        """Another expression of the same type."""
        return Value(sql, self.type, -1, self.precision, self.scale)


def value_of(sql: str, column: Column) -> Value:
    if types.NUMERIC not in (column.type, column.type.element):
        return Value(sql, column.type, column.modifier)
    if column.modifier < 0:
        return Value(sql, column.type, scale=LOOSE_SCALE)
    return Value(sql, column.type, column.modifier, (column.modifier - 4) >> 16, (column.modifier - 4) & 0xFFFF)


def array_of(kind: PgType) -> PgType:
    return kind.array if kind.array_oid or kind.element else OPAQUE


def fill(template: str, *arguments: str) -> str:
    """Put arguments in the place of `{0}`, `{1}` and so on.

    A template or a macro may repeat an argument. One that is long or random is then computed once, ahead of the
    template, since nested calls would otherwise grow exponentially or see several values.
    """
    slots = _SLOT.findall(template)
    repeated = {int(slot) for slot in slots if slots.count(slot) > 1 or "postgres_" in template}
    is_costly = any(len(arguments[at]) > _REPEATED_LENGTH_MAX or "random" in arguments[at] for at in repeated)
    # DuckDB takes no subquery or set of rows in the body of a lambda.
    if is_costly or ("lambda" in template and any("SELECT " in sql or "unnest(" in sql for sql in arguments)):
        used = sorted(set(map(int, slots)))
        body = _SLOT.sub(r"_once\1", template)
        names = ", ".join(f"_once{at}" for at in used)
        return f"invoke(lambda {names}: {body}, {', '.join(arguments[at] for at in used)})"
    return _SLOT.sub(lambda slot: arguments[int(slot[1])], template)


def string(text: str) -> str:
    return quote(text, "'")


def template_string(text: str) -> str:
    """A string for use in a template, where none of its braces may be taken for a slot."""
    return string(text) if "{" not in text else "(" + " || '{' || ".join(map(string, text.split("{"))) + ")"


def name_of(identifier: exp.Expr) -> str:
    return identifier.name if identifier.args.get("quoted") else folded(identifier.name)


def unsupported(what: str) -> StatementError:
    return StatementError(f"{what} is not supported", "0A000")


def allow(node: exp.Expr, *parts: str) -> None:
    """Refuse a node with any other parts, which would otherwise be dropped in silence."""
    for key, part in node.args.items():
        if key not in parts and (isinstance(part, exp.Expr) or part):
            names = {"locks": "FOR UPDATE or FOR SHARE", "into": "SELECT INTO", "sample": "TABLESAMPLE"}
            raise unsupported(names.get(key, f"{key.strip('_').upper()} in {node.key.upper()}"))
