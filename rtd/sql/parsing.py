"""From a query's text to a `Query`, in which every table goes by one plain name that rtd gives its rows under.

So no name can lead to DuckDB's own schemas, whatever a database is called, and one table can stand in a query at
several moments. The text is edited in place, since DuckDB does not print every tree back as it was meant.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import NamedTuple

import duckdb

from rtd.errors import TooLargeError, UnsupportedError
from rtd.sql.joins import Link, find_links
from rtd.sql.names import folded, quote
from rtd.sql.screening import Tree, nodes_of, screen
from rtd.sql.statement import Dialect, Parameters, Reference, StatementError
from rtd.units import KIB

QUERY_LENGTH_MAX = 256 * KIB
# The tree does not say where the table after one of these words is.
_TAKE_A_TABLE = {"table", "describe", "desc", "summarize", "show"}


class Moment(NamedTuple):
    """The `AT (unit => expression)` of a table."""

    unit: str
    expression: str


class Mention(NamedTuple):
    """One place where a query names a table."""

    reference: Reference
    moment: Moment | None
    source: str
    """The name that stands there in the edited text. Mentions that no link tells apart may share one."""


@dataclass(frozen=True)
class Query:
    """A query that has passed the screen. It depends on nothing but its text and dialect, so it may be kept."""

    text: str
    mentions: Sequence[Mention]
    links: Sequence[Link]
    parameters: frozenset[str]
    """The numbers or folded names of the parameters in `text`."""
    all_parameters: frozenset[str]
    """Those, and the ones of its moments."""
    may_stop_early: bool
    """Whether a LIMIT may be met by the first rows that are read."""

    def values(self, parameters: Parameters) -> dict[str, object]:
        """The caller's parameters by number or folded name. Raises unless they are those that the query takes."""
        wanted = self.all_parameters
        if isinstance(parameters, Mapping):
            values = {folded(name): value for name, value in parameters.items()}
            if len(values) < len(parameters):
                raise StatementError("two parameters have names that differ only in case", "42P02")
            if missing := wanted - values.keys():
                raise StatementError(f"no value is given for the parameter ${min(missing)}", "42P02")
            if unknown := values.keys() - wanted:
                raise StatementError(f"the query has no parameter ${min(unknown)}", "42P02")
            return values
        if named := [name for name in wanted if not name.isdecimal()]:
            raise StatementError(f"the parameter ${min(named)} needs a value by name", "42P02")
        if (number := max(map(int, wanted), default=0)) != len(parameters):
            raise StatementError(f"the query takes {number} parameters, and was given {len(parameters)}", "42P02")
        return {str(number): value for number, value in enumerate(parameters, 1)}


def parse(text: str, dialect: Dialect, serialize: Callable[[str], str]) -> Query:
    """`serialize` is DuckDB's `json_serialize_sql`."""
    if len(text) > QUERY_LENGTH_MAX:
        raise TooLargeError(f"the query is longer than the limit of {QUERY_LENGTH_MAX:,} characters")
    if found := re.search("[\0\ud800-\udfff]", text):
        raise StatementError(f"the query is not valid text at character {found.start() + 1}", "22021")
    try:
        return _parse(_quote_default(text), lambda sql: screen(json.loads(serialize(sql)), dialect))
    except RecursionError:
        raise TooLargeError("the query nests too deeply") from None


def _parse(text: str, screened: Callable[[str], tuple[list[Tree], list[Tree]]]) -> Query:
    tables, nodes = screened(text)
    links = find_links(tables, nodes)
    all_parameters = _parameters(nodes)
    tokens = _Tokens(text)
    mentions = _rename_tables(tokens, tables, nodes, links)
    if (edited := str(tokens)) != text:
        tables, nodes = screened(edited)
        sources = {(mention.source,) for mention in mentions}
        if strays := [table for table in tables if _reference(table) not in sources or table["at_clause"]]:
            raise UnsupportedError(f"rtd cannot read {strays[0]['table_name']} as this query names it")
    text = tokens.without_semicolons()
    return Query(text, mentions, links, _parameters(nodes), all_parameters, _may_stop_early(nodes))


def _may_stop_early(nodes: list[Tree]) -> bool:
    """A guess, which decides only how far scans read ahead."""
    modifiers = {modifier["type"] for node in nodes for modifier in node.get("modifiers", ())}
    groups = any(node.get("group_sets") or node.get("aggregate_handling") == "FORCE_AGGREGATES" for node in nodes)
    return modifiers == {"LIMIT_MODIFIER"} and not groups


def _rename_tables(tokens: "_Tokens", tables: list[Tree], nodes: list[Tree], links: list[Link]) -> list[Mention]:
    if any(table["at_clause"] for table in tables):  # A `?` that is cut out must not change the numbers of the others.
        for node in nodes:
            if node.get("class") == "PARAMETER" and node["query_location_length"] == 1:
                tokens.replace(tokens.at(node), 1, f"${node['identifier']} ")
    aliases = _shorten_columns(tokens, tables, nodes)
    linked = {number for link in links for column in link for number in column.among}
    # No source may take a name that WITH gives, unless the query itself calls the table so.
    defined = {folded(node["key"]) for node in nodes if "key" in node}
    taken: set[str] = set()
    sources: dict[object, str] = {}
    mentions = []
    for number, table in enumerate(tables):
        reference = _reference(table)
        is_placed = tokens.has_place(table)
        first = tokens.find(reference, table)
        moment = tokens.cut_moment(first) if table["at_clause"] else None
        identity = number if number in linked else (reference, moment)
        if identity not in sources:
            name = ".".join(reference)
            names = (f"{name} #{suffix}" if suffix > 1 else name for suffix in count(1))
            free = (n for n in names if folded(n) not in taken and ((n,) == reference or folded(n) not in defined))
            sources[identity] = next(free)
            taken.add(folded(sources[identity]))
        source = sources[identity]
        if (source,) != reference:
            alias = f" AS {quote(aliases[reference])} " if is_placed and not table["alias"] else ""
            tokens.replace(first, 2 * len(reference) - 1, f" {quote(source)}{alias}")
        mentions.append(Mention(reference, moment, source))
    return mentions


def _shorten_columns(tokens: "_Tokens", tables: list[Tree], nodes: list[Tree]) -> dict[Reference, str]:
    """Turn `database.table.column` into `alias.column`, and return the alias for each name of a table.

    That is the table's own name, unless a column needs the database to tell it from something else of that
    name, such as another table, a subquery or what WITH gives.
    """
    unaliased = {tuple(map(folded, _reference(table))) for table in tables if not table["alias"]}
    namesakes: dict[str, set[Reference]] = defaultdict(set)
    for node in nodes:
        if "sample" in node and node.get("alias"):  # Of all that has an alias, only a part of FROM has a sample.
            namesakes[folded(node["alias"])].add(())
        elif node.get("type") == "BASE_TABLE":
            namesakes[folded(node["table_name"])].add(tuple(map(folded, _reference(node))))
    longer: dict[Reference, str] = {}
    for node in nodes:
        names: list[str] = node["column_names"] if node.get("class") == "COLUMN_REF" else []
        if len(names) > 2 and (prefix := tuple(map(folded, names[:2]))) in unaliased:
            if len(namesakes[prefix[1]]) > 1:
                longer[prefix] = ".".join(prefix)
            tokens.replace(tokens.at(node), 3, f" {quote(longer.get(prefix, names[1]))}")
    for reference in longer:
        _refuse_short_name(reference, nodes)
    return {name: longer.get(tuple(map(folded, name)), name[-1]) for name in map(_reference, tables)}


def _refuse_short_name(reference: Reference, nodes: list[Tree]) -> None:
    """A table that goes by its full name would lose the columns that use its short one to an outer namesake."""
    name = reference[-1]
    # For each column that is qualified by the short name, this is what has that name in the nearest FROM.
    meanings: dict[int, set[Reference]] = {}
    for select in (node for node in nodes if node.get("type") == "SELECT_NODE"):  # The outer ones come first.
        parts = _parts_of(select["from_table"])
        called_so = [part for part in parts if folded(part["alias"] or part.get("table_name", "")) == name]
        meaning = {() if part["alias"] else tuple(map(folded, _reference(part))) for part in called_so}
        for node in nodes_of(select) if meaning else ():
            names = tuple(map(folded, node["column_names"])) if node.get("class") == "COLUMN_REF" else ()
            if len(names) > 1 and names[0] == name and names[:2] != reference:
                meanings[id(node)] = meaning
    if {reference} in meanings.values():
        raise StatementError(f"the query calls several things {name}; give {'.'.join(reference)} an alias", "42P09")


def _parts_of(source: Tree) -> list[Tree]:
    """The tables and subqueries that one FROM joins."""
    return [*_parts_of(source["left"]), *_parts_of(source["right"])] if source["type"] == "JOIN" else [source]


def _reference(table: Tree) -> Reference:
    return tuple(table["qualified_name"]["path"])


def _parameters(nodes: list[Tree]) -> frozenset[str]:
    return frozenset(folded(node["identifier"]) for node in nodes if node.get("class") == "PARAMETER")


class _Tokens:
    """A query's text, cut where its tokens begin, so that it can be edited by the places that its tree gives."""

    def __init__(self, text: str) -> None:
        encoded = text.encode()
        starts = [start for start, _ in duckdb.tokenize(text)]
        ends = dict(pairwise([*starts, len(encoded)]))
        starts = [start for start in starts if not encoded.startswith((b"--", b"/*"), start)]
        self._length = len(encoded)
        self._numbers = {start: number for number, start in enumerate(starts)}
        self._lead = encoded[: starts[0]].decode()
        self._words = [folded(encoded[start : ends[start]].decode().rstrip()) for start in starts]
        """Each token as it was, without the spaces and comments after it."""
        self._pieces = [encoded[start:end].decode() for start, end in pairwise([*starts, len(encoded)])]
        self._found: set[int] = set()

    def __str__(self) -> str:
        return self._lead + "".join(self._pieces)

    def without_semicolons(self) -> str:
        return "".join(piece for piece, word in zip(self._pieces, self._words, strict=True) if word != ";")

    def has_place(self, node: Tree) -> bool:
        return bool(node["query_location"] < self._length)

    def at(self, node: Tree) -> int:
        if node["query_location"] not in self._numbers:
            raise UnsupportedError("rtd cannot tell where a name in this query begins")
        return self._numbers[node["query_location"]]

    def replace(self, first: int, length: int, text: str) -> None:
        self._pieces[first : first + length] = [text, *[""] * (length - 1)]

    def find(self, reference: Reference, table: Tree) -> int:
        """The first token of a table's name. An alias may come before it, as in `o: orders`."""
        if self.has_place(table):
            first = self.at(table)
            return first + 2 if self._words[first + 1 : first + 2] == [":"] else first
        for first, word in enumerate(self._words, 1):
            if word in _TAKE_A_TABLE and first not in self._found and self._name_at(first) == [*map(folded, reference)]:
                self._found.add(first)
                return first
        raise UnsupportedError(f"rtd cannot read {reference[-1]} as this query names it")

    def _name_at(self, first: int) -> list[str]:
        last = first
        while self._words[last + 1 : last + 2] == ["."]:
            last += 2
        parts = self._words[first : last + 1 : 2]
        return [part[1:-1].replace(2 * part[0], part[0]) if part[0] in "\"'" else part for part in parts]

    def cut_moment(self, table: int) -> Moment:
        """Take out the first AT clause after this token."""
        words = self._words
        first = next(n for n in range(table, len(words)) if words[n : n + 2] == ["at", "("] and words[n + 3] == "=>")
        depth = 0
        for last in range(first + 1, len(words)):
            depth += (words[last] == "(") - (words[last] == ")")
            if not depth:
                break
        moment = Moment(words[first + 2], "".join(self._pieces[first + 4 : last]))
        self.replace(first, last + 1 - first, " ")
        return moment


def _quote_default(text: str) -> str:
    """`default.orders` is how rtd lists a table, but DEFAULT is a reserved word."""
    if "default" not in text.lower():
        return text
    encoded = text.encode()
    for start, kind in reversed(duckdb.tokenize(text)):
        if kind != duckdb.token_type.string_const and encoded[start : start + 8].lower() == b"default.":
            encoded = encoded[:start] + b'"default".' + encoded[start + 8 :]
    return encoded.decode()
