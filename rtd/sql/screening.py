"""The screen of a query's tree, as DuckDB's own parser gives it.

DuckDB is locked away from files, the network and extensions. The screen closes what that leaves open: its settings and
catalog, its spill folder, and the functions that run text as a query.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from rtd.errors import UnsupportedError
from rtd.sql.names import folded
from rtd.sql.statement import Dialect, StatementError

Tree = dict[str, Any]
"""A node of the output of `json_serialize_sql`."""

TABLE_FUNCTIONS = ("generate_series", "json_each", "json_tree", "range", "unnest")
_QUERY_NODES = {"SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE", "CTE_NODE"}
_REFUSED_FUNCTIONS = {
    "current_setting",
    "format_type",
    "get_block_size",
    "getenv",
    "getvariable",
    "json_serialize_plan",
    "sleep_ms",
    "write_log",
}
_MACRO_NAME = re.compile(r'\s*CREATE\s+(?:OR\s+REPLACE\s+)?MACRO\s+"?(\w+)', re.IGNORECASE)
_ONE_SELECT = "rtd runs one SELECT at a time, and no other statement"


def screen(parsed: Tree, dialect: Dialect) -> tuple[list[Tree], list[Tree]]:
    """The nodes of the query that name a table, and all of its nodes. Raises if it may not run."""
    if parsed["error"] and parsed["error_type"] == "parser":
        raise StatementError(f"the query is not valid SQL: {parsed['error_message']}", "42601")
    if parsed["error"] or len(parsed["statements"]) != 1:
        raise StatementError(_ONE_SELECT, "0A000")
    tables = []
    nodes = []
    for node, defined in _walk(parsed["statements"], frozenset()):
        _check(node, _macro_names(dialect))
        nodes.append(node)
        if node.get("type") == "BASE_TABLE":
            name, *more = node["qualified_name"]["path"]
            if more or folded(name) not in defined:
                tables.append(node)
            elif node["at_clause"]:
                raise StatementError(f"AT needs a table, and {name} is given by WITH", "42809")
    return tables, nodes


def nodes_of(tree: object) -> list[Tree]:
    return [node for node, _ in _walk(tree, frozenset())]


def _walk(tree: object, defined: frozenset[str]) -> Iterator[tuple[Tree, frozenset[str]]]:
    """Each node, with the names that a WITH has given at its place. Any other name must be a table of rtd's."""
    if isinstance(tree, list):
        for item in tree:
            yield from _walk(item, defined)
    if not isinstance(tree, dict):
        return
    yield tree, defined
    for entry in tree.get("cte_map", {}).get("map", ()):
        yield from _walk(entry, defined)
        defined |= {folded(entry["key"])}
    for key, child in tree.items():
        if key == "right" and tree.get("type") == "RECURSIVE_CTE_NODE":
            yield from _walk(child, defined | {folded(tree["cte_name"])})
        elif key != "cte_map" and isinstance(child, list | dict):
            yield from _walk(child, defined)


def _check(node: Tree, macros: frozenset[str]) -> None:
    kind = node.get("type")
    if isinstance(kind, str) and kind.endswith("_NODE") and kind not in _QUERY_NODES:
        raise StatementError(_ONE_SELECT, "0A000")
    if kind == "SHOW_REF" and not node["query"]:
        raise StatementError(f"{_ONE_SELECT}; `rtd tables` and `rtd describe` show what there is", "0A000")
    if kind == "TABLE_FUNCTION" and (name := node["function"].get("function_name", "")).lower() not in TABLE_FUNCTIONS:
        raise UnsupportedError(f"a query cannot use {name}; it can read rtd's tables and {', '.join(TABLE_FUNCTIONS)}")
    name = node.get("function_name", "").lower()
    # A dialect's macro hides DuckDB's function of that name, but not from a call that names a schema.
    is_macro = name in macros and not node.get("schema")
    if (name in _REFUSED_FUNCTIONS or name.startswith("pg_")) and not is_macro:
        raise UnsupportedError(f"a query cannot use {name}")


@cache
def _macro_names(dialect: Dialect) -> frozenset[str]:
    return frozenset(found[1].lower() for found in map(_MACRO_NAME.match, dialect.macros) if found)
