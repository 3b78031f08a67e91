"""Making and reading the few kinds of sqlglot's nodes that the catalog deals in."""

from functools import cache

from sqlglot import exp

from rtd.errors import TooLargeError
from rtd.pgwire.catalog.macros import PREFIX

_COPIED_NODES_MAX = 500
_WORDS: dict[type, str] = {
    exp.CurrentCatalog: "current_catalog",
    exp.CurrentSchema: "current_schema",
    exp.CurrentUser: "current_user",
    exp.SessionUser: "session_user",
}
"""The functions that are written without parentheses."""

Operand = exp.Expr | str | int | None
"""A node, or a constant."""


def node_of(value: Operand) -> exp.Expr:
    if isinstance(value, exp.Expr):
        return value
    if isinstance(value, bool):
        return exp.Boolean(this=value)
    return exp.Null() if value is None else exp.Literal(this=str(value), is_string=isinstance(value, str))


def call(name: str, *arguments: Operand) -> exp.Expr:
    return exp.Anonymous(this=name, expressions=list(map(node_of, arguments)))


def macro(name: str, *arguments: Operand) -> exp.Expr:
    return call(PREFIX + name, *arguments)


def cast(value: Operand, type_name: str) -> exp.Expr:
    node = node_of(value)
    return node if target_of(node) == type_name else exp.Cast(this=node, to=_type(type_name).copy())


def when(condition: exp.Expr, then: Operand, otherwise: Operand = None) -> exp.Expr:
    return exp.Case(ifs=[exp.If(this=condition, true=node_of(then))], default=node_of(otherwise))


def equals(left: Operand, right: Operand) -> exp.Expr:
    return exp.EQ(this=node_of(left), expression=node_of(right))


def is_null(node: exp.Expr) -> exp.Expr:
    return exp.Is(this=node, expression=exp.Null())


def again(node: exp.Expr) -> exp.Expr:
    """A copy, for an argument that is needed twice. Without a limit, nested calls would grow exponentially."""
    if any(number >= _COPIED_NODES_MAX for number, _ in enumerate(node.walk())):
        raise TooLargeError("the catalog's functions and casts nest too deeply")
    return node.copy()


def function_name(node: exp.Expr | None) -> str:
    """It is empty unless the node is a call."""
    return node.name.lower() if isinstance(node, exp.Anonymous) else _WORDS.get(type(node), "")


def target_of(node: exp.Expr | None) -> str:
    """The type that a node casts to, in lower case. It is empty unless the node is a cast."""
    if not isinstance(node, exp.Cast):
        return ""
    text: str = node.args["to"].sql("postgres")
    return text.lower().replace('"', "").removeprefix("pg_catalog.")


def constant_of(node: exp.Expr) -> str | None:
    """The text of a string or a number, which may be in parentheses or cast to text."""
    while isinstance(node, exp.Paren) or target_of(node) in ("text", "varchar", "name"):
        node = node.this
    return node.name if isinstance(node, exp.Literal) else None


@cache
def _type(name: str) -> exp.Expr:
    if name.endswith("[]"):  # sqlglot would drop the brackets of `oid[]`.
        return exp.DataType(this=exp.DType.ARRAY, expressions=[_type(name.removesuffix("[]")).copy()], nested=True)
    return exp.DataType.build(name, dialect="postgres", udt=True)
