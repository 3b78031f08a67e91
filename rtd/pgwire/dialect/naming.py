"""The names that PostgreSQL gives to the columns of a result."""

from sqlglot import exp

from rtd.pgwire.dialect.casts import TYPE_NAME, type_named
from rtd.pgwire.dialect.typed import name_of

_WORDS: dict[type, str] = {
    exp.Array: "array",
    exp.Tuple: "row",
    exp.Exists: "exists",
    exp.CurrentUser: "current_user",
    exp.SessionUser: "session_user",
    exp.CurrentSchema: "current_schema",
    exp.CurrentCatalog: "current_catalog",
}


def name_outputs(tree: exp.Expr) -> None:
    """Give an alias to each output that is more than a column. This comes first, as the catalog replaces calls."""
    # Inner queries come first, since a scalar subquery is named after its own column.
    for owner in reversed(list(tree.find_all(exp.Select, exp.Returning))):
        owner.set("expressions", [_named(node) for node in owner.expressions])


def _named(node: exp.Expr) -> exp.Expr:
    if isinstance(node, exp.Alias | exp.Star | exp.Column):
        return node
    return exp.Alias(this=node, alias=exp.Identifier(this=_own_name(node) or _fallback(node), quoted=True))


def _own_name(node: exp.Expr | None) -> str | None:
    match node:
        case exp.Alias():
            return name_of(node.args["alias"])
        case exp.Identifier():
            return name_of(node)
        case exp.Anonymous():
            return node.name if not node.meta.get("is_operator") else None
        case exp.Dot():
            return _own_name(node.expression)
        case exp.Case():
            return _own_name(node.args.get("default"))
        case exp.Select():
            return _own_name(node.expressions[0]) if node.expressions else None
        case (
            exp.Column()
            | exp.Cast()
            | exp.Paren()
            | exp.Collate()
            | exp.Bracket()
            | exp.Subquery()
            | exp.SetOperation()
        ):
            return _own_name(node.this)
        case exp.Window() | exp.Filter() | exp.WithinGroup():
            return _own_name(node.this)
    return _WORDS.get(type(node)) if node else None


def _fallback(node: exp.Expr) -> str:
    while isinstance(node, exp.Paren | exp.Collate | exp.Bracket):
        node = node.this
    if isinstance(node, exp.Cast):
        text = node.args["to"].sql("postgres")
        column = type_named(spelling) if (spelling := TYPE_NAME.fullmatch(text)) else None
        return column.name if column else text.lower()
    return "case" if isinstance(node, exp.Case) else "?column?"
