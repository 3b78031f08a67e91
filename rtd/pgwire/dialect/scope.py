"""What the names in a statement stand for."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rtd.pgwire.dialect.typed import Value, folded, quote
from rtd.sql.statement import StatementError


class Named(NamedTuple):
    name: str
    value: Value


@dataclass(frozen=True)
class Relation:
    """One item of FROM. If it is a function with one column, its name alone means that column."""

    name: str
    columns: Sequence[Named]
    keys: Sequence[str] = ()
    is_scalar: bool = False
    is_optional: bool = False
    """Whether an outer join may give nulls in the place of its row."""


@dataclass(frozen=True)
class Scope:
    """The names that one level of a query can see. `columns` is what `*` gives, in which USING has merged some."""

    parent: "Scope | None" = None
    relations: Sequence[Relation] = ()
    columns: Sequence[Named] = ()
    ctes: Mapping[str, Sequence[Named]] = field(default_factory=dict)

    def beside(self, other: "Scope") -> "Scope":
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

    def columns_of(self, table: str) -> Sequence[Named]:
        if (relation := self.relation(table)) is None:
            raise StatementError(f'missing FROM-clause entry for table "{table}"', "42P01")
        return relation.columns

    def column(self, name: str) -> Named | None:
        return next(filter(None, (find(scope.columns, name) for scope in self._outwards())), None)

    def _outwards(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent


def scope_of(name: str, columns: Sequence[Named], keys: Sequence[str] = (), *, is_scalar: bool = False) -> Scope:
    return Scope(None, [Relation(name, columns, keys, is_scalar)], columns)


def find(columns: Sequence[Named], name: str) -> Named | None:
    """Tables that were made elsewhere often have capitals in their names, so another case will do if need be."""
    found = [column for column in columns if column.name == name]
    found = found or [column for column in columns if folded(column.name) == folded(name)]
    if len(found) > 1:
        raise StatementError(f'column reference "{name}" is ambiguous', "42702")
    return found[0] if found else None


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


def exposed(table: str, columns: Sequence[Named]) -> list[Named]:
    """The columns of a subquery or a table as those around it refer to them."""
    names = distinct_names([column.name for column in columns])
    return [
        Named(name, Value(f"{quote(table)}.{inner}", value.type, value.modifier, value.precision, value.scale))
        for (name, value), inner in zip(columns, names, strict=True)
    ]
