"""What can be told of a node from the statement around it, before the statement has types."""

from collections.abc import Sequence

from sqlglot import exp

from rtd.pgwire.catalog.functions import FUNCTIONS
from rtd.pgwire.catalog.nodes import function_name, target_of
from rtd.pgwire.catalog.references import KINDS
from rtd.pgwire.catalog.tables import find_contents
from rtd.pgwire.types import Column

COMPARISONS = (exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE, exp.NullSafeEQ, exp.NullSafeNEQ, exp.In)

_CARRIERS = (exp.Paren, exp.Alias, exp.Tuple, exp.Array, exp.Any, exp.All, exp.Values, exp.Subquery, exp.SetOperation)
"""These hand a value on as it is."""
_NUMBERS = ("oid", "oid[]", "int", "integer", "int4", "bigint", "int8", *KINDS)


def catalog_columns(table: exp.Table) -> Sequence[Column]:
    """There are none unless the table is one of the catalog's."""
    contents = find_contents((table.db, table.name) if table.db else (table.name,))
    return contents.columns if contents and isinstance(table.this, exp.Identifier) else ()


class ColumnTypes:
    """The types of the catalog's columns in one statement, and of the aliases that its subqueries give to them.

    It goes by names alone, so it serves only to tell OIDs from the names that stand for them.
    """

    def __init__(self, tree: exp.Expr) -> None:
        tables = tree.find_all(exp.Table)
        self._types = {column.name: column.type.name for table in tables for column in catalog_columns(table)}
        self._aliases: dict[str, tuple[str, exp.Expr | None]] = {}
        for alias in reversed(list(tree.find_all(exp.Alias))):
            if alias.parent is not tree and (kind := self.of(alias.this)):
                self._aliases[alias.alias.lower()] = kind, alias.parent

    def of(self, node: exp.Expr) -> str:
        """The name of the node's type, or else an empty text."""
        node = node.unnest() if isinstance(node, exp.Paren) else node
        if not isinstance(node, exp.Column):
            return target_of(node)
        kind, select = self._aliases.get(node.name.lower(), ("", None))
        return kind if kind and node.parent_select is not select else self._types.get(node.name.lower(), "")


def takes_oid(node: exp.Expr) -> bool:
    """Whether a `regclass` or the like in this place is used as a number, and not as a name."""
    while (parent := node.parent) is not None:
        if isinstance(parent, exp.From) and isinstance(node, exp.Values) and parent.parent and parent.parent.is_star:
            node = parent.parent  # This is how sqlglot reads a VALUES in a UNION.
        elif isinstance(parent, _CARRIERS) or (isinstance(parent, exp.Select) and node.arg_key == "expressions"):
            node = parent
        elif function := FUNCTIONS.get(function_name(parent), {}).get(len(parent.expressions)):
            return function.parameters[node.index or 0] in ("schema", "role", *_NUMBERS)
        else:
            return isinstance(parent, COMPARISONS) or target_of(parent) in _NUMBERS
    return False
