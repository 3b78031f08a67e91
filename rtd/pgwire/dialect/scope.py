"""What the names in a statement stand for."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from rtd.pgwire.dialect.typed import Value
from rtd.sql.names import folded, quote
from rtd.sql.statement import StatementError

RELATIONS_MAX = 500


class Named(NamedTuple):
    name: str
    value: Value


class _Columns:
    """Finds one of `columns` by its name. They must not change after the first time."""

    columns: Sequence[Named]

    def find(self, name: str) -> Named | None:
        """Tables that were made elsewhere often have capitals in their names, so another case will do if need be."""
        alike = self._by_folded_name.get(folded(name), [])
        found = [column for column in alike if column.name == name] or alike
        if len(found) > 1:
            raise StatementError(f'column reference "{name}" is ambiguous', "42702")
        return found[0] if found else None

    @cached_property
    def _by_folded_name(self) -> dict[str, list[Named]]:
        index: dict[str, list[Named]] = {}
        for column in self.columns:
            index.setdefault(folded(column.name), []).append(column)
        return index


class Outputs(_Columns):
    """A select list as ORDER BY and GROUP BY see it. Columns with the same name and expression count as one."""

    def __init__(self, columns: Sequence[Named]) -> None:
        self.values = [column.value for column in columns]
        numbered = list(enumerate(columns, start=1))[::-1]
        self._by_column = {(name, value.sql): number for number, (name, value) in numbered}
        self._by_sql = {value.sql: number for number, (_, value) in numbered}
        self.columns = [columns[number - 1] for number in self._by_column.values()]

    def position_of_name(self, name: str) -> int | None:
        found = self.find(name)
        return self._by_column[found.name, found.value.sql] if found else None

    def position_of_sql(self, sql: str) -> int | None:
        return self._by_sql.get(sql)


@dataclass(frozen=True)
class Relation(_Columns):
    """One item of FROM. If it is a function with one column, its name alone means that column."""

    name: str
    columns: Sequence[Named]
    keys: Sequence[str] = ()
    is_scalar: bool = False
    is_optional: bool = False
    """Whether an outer join may give nulls in the place of its row."""


@dataclass(frozen=True)
class Scope(_Columns):
    """The names that one level of a query can see. `columns` is what `*` gives, in which USING has merged some."""

    parent: "Scope | None" = None
    relations: Sequence[Relation] = ()
    columns: Sequence[Named] = ()
    ctes: Mapping[str, Sequence[Named]] = field(default_factory=dict)

    def beside(self, other: "Scope") -> "Scope":
        if len(self.relations) + len(other.relations) > RELATIONS_MAX:
            raise StatementError(f"a FROM can have at most {RELATIONS_MAX} items", "54001")
        for relation in other.relations:
            if any(relation.name == own.name for own in self.relations):
                raise StatementError(f'table name "{relation.name}" specified more than once', "42712")
        return replace(self, relations=[*self.relations, *other.relations], columns=[*self.columns, *other.columns])

    def optional(self) -> "Scope":
        return replace(self, relations=[replace(relation, is_optional=True) for relation in self.relations])

    def cte(self, name: str) -> Sequence[Named] | None:
        return next((scope.ctes[name] for scope in self._outwards() if name in scope.ctes), None)

    def relation(self, name: str) -> Relation | None:
        relations = [relation for scope in self._outwards() for relation in scope.relations]
        exact = (relation for relation in relations if relation.name == name)
        return next(exact, None) or next((other for other in relations if folded(other.name) == folded(name)), None)

    def required(self, table: str) -> Relation:
        if (relation := self.relation(table)) is None:
            raise StatementError(f'missing FROM-clause entry for table "{table}"', "42P01")
        return relation

    def column(self, name: str) -> Named | None:
        return next(filter(None, (scope.find(name) for scope in self._outwards())), None)

    def _outwards(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent


def scope_of(name: str, columns: Sequence[Named], keys: Sequence[str] = (), *, is_scalar: bool = False) -> Scope:
    return Scope(None, [Relation(name, columns, keys, is_scalar)], columns)


def no_column(name: str) -> StatementError:
    return StatementError(f'column "{name}" does not exist', "42703")


def distinct_names(names: Sequence[str]) -> list[str]:
    """Quoted names that DuckDB can tell apart, although it ignores case."""
    seen: set[str] = set()
    chosen = []
    for at, name in enumerate(names):
        unique = name
        while folded(unique) in seen:
            unique = f"{unique}:{at}"
        seen.add(folded(unique))
        chosen.append(quote(unique))
    return chosen


def alias_for(name: str) -> str:
    """What DuckDB calls an item of FROM. It would take names that differ only in case for the same."""
    capitals = [f":{at}" for at, letter in enumerate(name) if "A" <= letter <= "Z"]
    return quote(name + "".join(capitals))


def exposed(table: str, columns: Sequence[Named]) -> list[Named]:
    """The columns of a subquery or a table as those around it refer to them."""
    names = distinct_names([column.name for column in columns])
    alias = alias_for(table)
    return [
        Named(name, Value(f"{alias}.{inner}", value.type, value.modifier, value.precision, value.scale))
        for (name, value), inner in zip(columns, names, strict=True)
    ]
