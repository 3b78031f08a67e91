"""Which scan of a query may narrow which other.

DuckDB hands the keys of a join only to its own scans, so rtd reads the joins from the query's tree. A `Link` says that
a row of one table can reach the result only if a column of it equals a column in some row of another. Whatever is not
certain to mean that gives no link.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rtd.sql.names import folded
from rtd.sql.screening import Tree

# In these the rows of one side matter only where the other side has a match.
_NARROWS_RIGHT = {"INNER", "SEMI", "LEFT", "ANTI"}
_NARROWS_LEFT = {"INNER", "SEMI", "RIGHT"}
_PLAIN_JOINS = {"REGULAR", "CROSS", "NATURAL"}


class Column(NamedTuple):
    """A column as the query names it. Tables are given by their place among the query's mentions of tables."""

    name: str
    among: frozenset[int]
    """The tables that the name may belong to. Only their schemas can tell which."""
    side: frozenset[int]
    """The link holds only if it belongs to one of these."""


class Link(NamedTuple):
    giver: Column
    taker: Column


class _Scope(NamedTuple):
    """What a part of a FROM clause shows to the expressions above it."""

    aliases: Mapping[int, str]
    """The name of each plain table in it."""
    merges_columns: bool = False
    """Whether USING or NATURAL lets a bare name stand for the columns of two tables."""
    is_plain: bool = True
    """Whether it holds nothing but plain tables."""


def find_links(tables: Sequence[Tree], nodes: Iterable[Tree]) -> list[Link]:
    if len(tables) < 2:
        return []
    finder = _LinkFinder(tables)
    links: list[Link] = []
    for node in nodes:
        if node.get("type") == "JOIN" and node["ref_type"] in _PLAIN_JOINS:
            links += finder.in_join(node)
        elif node.get("type") == "SELECT_NODE" and not node["sample"]:
            links += finder.in_where(node)
    return links


class _LinkFinder:
    def __init__(self, tables: Sequence[Tree]) -> None:
        self._numbers = {id(table): number for number, table in enumerate(tables)}

    def in_where(self, select: Tree) -> Iterator[Link]:
        scope = self._scope(select["from_table"])
        every = frozenset(scope.aliases)
        for term in _conjuncts(select["where_clause"]):
            yield from _equated(term, scope, every, every)
            if term["class"] == "SUBQUERY" and term["subquery_type"] == "ANY":
                giver = self._selected(term["subquery"]["node"])
                taker = _column(term["child"], scope, every)
                if giver and taker and term["comparison_type"] == "COMPARE_EQUAL":
                    yield Link(giver, taker)

    def in_join(self, join: Tree) -> Iterator[Link]:
        left = self._scope(join["left"])
        right = self._scope(join["right"])
        directions = [(left, right)] * (join["join_type"] in _NARROWS_RIGHT)
        directions += [(right, left)] * (join["join_type"] in _NARROWS_LEFT)
        both = _joined(left, right)
        for giving, taking in directions:
            givers = frozenset(giving.aliases)
            takers = frozenset(taking.aliases)
            for term in _conjuncts(join["condition"]):
                yield from _equated(term, both, givers, takers)
            if both.is_plain:
                for name in map(folded, join["using_columns"]):
                    yield Link(Column(name, givers, givers), Column(name, takers, takers))

    def _selected(self, query: Tree) -> Column | None:
        """The one column of a subquery, if its values come straight from a table."""
        if query["type"] != "SELECT_NODE" or len(query["select_list"]) != 1:
            return None
        scope = self._scope(query["from_table"])
        return _column(query["select_list"][0], scope, frozenset(scope.aliases))

    def _scope(self, table: Tree) -> _Scope:
        opaque = _Scope({}, _merges_columns(table), is_plain=False)
        if table["sample"]:
            return opaque
        if id(table) in self._numbers and not table["column_name_alias"]:
            return _Scope({self._numbers[id(table)]: folded(table["alias"] or table["table_name"])})
        if table["type"] != "JOIN" or table["ref_type"] not in _PLAIN_JOINS or table["alias"]:
            return opaque
        shown = self._scope(table["left"])
        if table["join_type"] in ("INNER", "LEFT", "RIGHT", "FULL"):
            shown = _joined(shown, self._scope(table["right"]))
        elif table["join_type"] not in ("SEMI", "ANTI"):
            return opaque
        return shown._replace(merges_columns=opaque.merges_columns)


def _merges_columns(table: Tree) -> bool:
    """DuckDB gives a bare name to a merged column, even if a table outside that join has a column of the name too."""
    if table["type"] != "JOIN":
        return False
    merges = bool(table["using_columns"]) or table["ref_type"] == "NATURAL"
    return merges or _merges_columns(table["left"]) or _merges_columns(table["right"])


def _joined(left: _Scope, right: _Scope) -> _Scope:
    merges = left.merges_columns or right.merges_columns
    return _Scope({**left.aliases, **right.aliases}, merges, left.is_plain and right.is_plain)


def _conjuncts(condition: Tree | None) -> Iterator[Tree]:
    if condition and condition["type"] == "CONJUNCTION_AND":
        for term in condition["children"]:
            yield from _conjuncts(term)
    elif condition:
        yield condition


def _equated(term: Tree, scope: _Scope, givers: frozenset[int], takers: frozenset[int]) -> Iterator[Link]:
    if term["type"] == "COMPARE_EQUAL":
        for one, other in (("left", "right"), ("right", "left")):
            giver = _column(term[one], scope, givers)
            taker = _column(term[other], scope, takers)
            if giver and taker:
                yield Link(giver, taker)


def _column(expression: Tree, scope: _Scope, side: frozenset[int]) -> Column | None:
    match [folded(name) for name in expression.get("column_names", ())]:
        case [name] if not scope.merges_columns:
            among = frozenset(scope.aliases)
        case [table, name]:
            among = frozenset(number for number, alias in scope.aliases.items() if alias == table)
        case _:
            return None
    return Column(name, among, side) if among & side else None
