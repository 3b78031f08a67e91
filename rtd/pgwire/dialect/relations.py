"""Translating FROM: tables, subqueries, functions, and the joins between them."""

from abc import ABC
from collections.abc import Sequence
from dataclasses import replace

from sqlglot import exp

from rtd.pgwire import types
from rtd.pgwire.dialect.calls import Calls, function_name, unnested
from rtd.pgwire.dialect.casts import convert, settled, unify
from rtd.pgwire.dialect.constants import Parameters
from rtd.pgwire.dialect.scope import Named, Scope, alias_for, distinct_names, exposed, no_column, scope_of
from rtd.pgwire.dialect.tables import Tables, reference_of, source_of
from rtd.pgwire.dialect.typed import Value, allow, name_of, unsupported, value_of
from rtd.sql.names import quote
from rtd.sql.statement import StatementError

_WORK_PER_COLUMN = 200
"""In characters of an expression. A few words of FROM can bring in thousands of columns."""


class Relations(Calls, ABC):
    def __init__(self, parameters: Parameters, time_zone: str, tables: Tables) -> None:
        super().__init__(parameters, time_zone)
        self._tables = tables
        self._unnamed = 0

    def from_items(self, first: exp.Expr, joins: Sequence[exp.Expr], around: Scope) -> tuple[str, Scope]:
        """The text after FROM, and `around` with all that it adds. A comma binds more loosely than JOIN."""
        sql, joined = self._from_item(first, around)
        for join in [*(first.args.get("joins") or []), *joins]:
            allow(join, "this", "on", "using", "side", "kind", "method")
            if not any(map(join.args.get, ("on", "using", "side", "kind", "method"))):
                around = around.beside(joined)
                item, joined = self._joined_item(join.this, around)
                sql += f", {item}"
                continue
            item, right = self._joined_item(join.this, around.beside(joined))
            words = " ".join(filter(None, (join.text("side"), join.text("kind"), "JOIN"))).upper()
            if join.text("kind").upper() not in ("", "INNER", "OUTER", "CROSS") or join.text("method").upper() not in (
                "",
                "NATURAL",
            ):
                raise unsupported(f"{join.text('method')} {words}".strip())
            condition, joined = self._join_condition(join, joined, right, around)
            sql += f" {words} {item}{condition}"
        return sql, around.beside(joined)

    def _joined_item(self, node: exp.Expr, around: Scope) -> tuple[str, Scope]:
        if not node.args.get("joins"):
            return self._from_item(node, around)
        sql, scope = self.from_items(node, [], Scope(around))
        return f"({sql})", scope

    def _join_condition(self, join: exp.Expr, left: Scope, right: Scope, around: Scope) -> tuple[str, Scope]:
        side = join.text("side").upper()
        left = left.optional() if side in ("RIGHT", "FULL") else left
        both = left.beside(right.optional() if side in ("LEFT", "FULL") else right)
        if on := join.args.get("on"):
            return f" ON {self.condition(on, around.beside(both))}", both
        if join.text("kind").upper() == "CROSS":
            return "", both
        names = [name_of(name.this if isinstance(name, exp.Column) else name) for name in join.args.get("using") or ()]
        if join.text("method"):
            names = [column.name for column in left.columns if right.find(column.name)]
        tests, merged, hidden = ["true"], [], set[int]()
        for name in names:
            if not (ours := left.find(name)) or not (theirs := right.find(name)):
                raise no_column(name)
            tests.append(self.operate("=", ours.value, theirs.value).sql)
            first, second = unify([ours.value, theirs.value], "JOIN/USING")
            either = first.as_sql(f"coalesce({first.sql}, {second.sql})")
            merged.append(Named(ours.name, {"RIGHT": second, "FULL": either}.get(side, first)))
            hidden |= {id(ours), id(theirs)}
        columns = [*merged, *(column for column in both.columns if id(column) not in hidden)]
        return f" ON {' AND '.join(tests[1:] or tests)}", replace(both, columns=columns)

    def _from_item(self, node: exp.Expr, around: Scope) -> tuple[str, Scope]:
        inner = node.this
        if isinstance(node, exp.Table) and isinstance(inner, exp.Identifier):
            return self.table(node, around)
        if isinstance(node, exp.Table | exp.Lateral) and not isinstance(inner, exp.Query):
            allow(node, "this", "db", "alias", "ordinality", "joins")
            return self._function_item(node, around)
        if (
            isinstance(node, exp.Subquery)
            and (isinstance(inner, exp.Table) or inner.args.get("joins"))
            and not isinstance(inner, exp.Select)
        ):
            sql, scope = self.from_items(inner, [], Scope(around))
            if not node.alias:
                return f"({sql})" if inner.args.get("joins") else sql, scope
            return self._derived(node, f"SELECT {select_list(scope.columns)} FROM {sql}", scope.columns)
        # Only a lateral subquery sees the items ahead of it.
        visible = around if isinstance(node, exp.Lateral) else Scope(around.parent)
        if isinstance(node, exp.Values):
            return self._derived(node, *self.query(_without_joins(node), visible).settled())
        allow(node, "this", "alias", "joins")
        return self._derived(node, *self.query(inner, visible).settled())

    def _derived(self, node: exp.Expr, sql: str, columns: Sequence[Named], function: str = "") -> tuple[str, Scope]:
        self._unnamed += 1
        name = _alias(node) or function or f"subquery {self._unnamed}"
        columns = renamed(columns, node)
        self._count(_WORK_PER_COLUMN * len(columns))
        declared = declaration(name, columns) if columns else alias_for(name)
        return f"({sql}) AS {declared}", scope_of(
            name, exposed(name, columns), is_scalar=bool(function) and len(columns) == 1
        )

    def table(self, node: exp.Expr, around: Scope) -> tuple[str, Scope]:
        allow(node, "this", "db", "catalog", "alias", "joins", "only", "when")
        reference = reference_of(node)
        name = _alias(node) or reference[-1]
        columns = around.cte(reference[0]) if len(reference) == 1 else None
        keys: Sequence[str] = ()
        sql = alias_for(name_of_cte(reference[0]))
        if columns is None:
            sql = ".".join(map(quote, reference))
            shape = self._tables[source_of(node)]
            columns, keys = [Named(column.name, value_of("", column)) for column in shape.columns], shape.keys
        if node.alias_column_names:
            columns, keys = renamed(columns, node), ()
            sql += f" AS {declaration(name, columns)}"
        elif alias_for(name) not in (sql, sql.rpartition(".")[2]):
            sql += f" AS {alias_for(name)}"
        if moment := node.args.get("when"):
            kind = moment.text("kind").upper()
            value = self.value(moment.expression, Scope())
            if value.settle and not value.constant:
                value = convert(value, types.INT8 if kind == "VERSION" else types.TIMESTAMPTZ)
            written = moment.expression.sql("duckdb") if not moment.find(exp.Parameter) else value.sql
            sql += f" {moment.name.upper()} ({kind} => {written})"
        self._count(_WORK_PER_COLUMN * len(columns))
        return sql, scope_of(name, list(map(_padded, exposed(name, columns))), keys)

    def _function_item(self, node: exp.Expr, around: Scope) -> tuple[str, Scope]:
        call = node.this.expression if isinstance(node.this, exp.Dot) else node.this
        function = function_name(call) or "?column?"
        lists = self.lists(call, around)
        source = ""
        if lists is None:
            columns, counter = [Named("", settled(self.value(call, around)))], "1"
        elif function == "generate_series" and lists[""].type is not types.NUMERIC:
            # As a table, a series need not fit in memory.
            source = f" FROM {lists[''].sql}{' WITH ORDINALITY' * bool(node.args.get('ordinality'))} AS _series(_item)"
            columns, counter = [Named("", unnested(lists[""], "_item"))], "ordinality"
        else:
            columns = [Named(name.strip(), unnested(value, f"unnest({value.sql})")) for name, value in lists.items()]
            counter = (
                f"unnest(generate_series(1, greatest({', '.join(f'len({value.sql})' for value in lists.values())})))"
            )
        blank = (_alias(node) if len(columns) == 1 else "") or function
        columns = [Named(name or blank, value) for name, value in columns]
        if node.args.get("ordinality"):
            columns.append(Named("ordinality", Value(f"CAST({counter} AS BIGINT)", types.INT8)))
        return self._derived(node, f"SELECT {select_list(columns)}{source}", columns, function)


def select_list(columns: Sequence[Named]) -> str:
    """DuckDB needs at least one column."""
    names = distinct_names([column.name for column in columns])
    return ", ".join(f"{column.value.sql} AS {name}" for column, name in zip(columns, names, strict=True)) or "1"


def name_of_cte(name: str) -> str:
    """DuckDB would let a WITH hide a table whose name differs from its own in case."""
    return f"with {name}"


def _padded(column: Named) -> Named:
    """A table keeps a `char(n)` without the spaces that fill it."""
    name, value = column
    if value.type is not types.BPCHAR or value.modifier < 0:
        return column
    return Named(name, replace(value, sql=f"rpad({value.sql}, {value.modifier - 4}, ' ')"))


def _without_joins(node: exp.Expr) -> exp.Expr:
    return exp.Values(expressions=[row.copy() for row in node.expressions]) if node.args.get("joins") else node


def _alias(node: exp.Expr) -> str:
    alias = node.args.get("alias")
    return name_of(alias.this) if alias and alias.this else ""


def renamed(columns: Sequence[Named], node: exp.Expr) -> list[Named]:
    given = alias.args.get("columns") or [] if (alias := node.args.get("alias")) else []
    if not all(isinstance(name, exp.Identifier) for name in given):
        raise unsupported("a list of columns with types")
    if len(given) > len(columns):
        raise StatementError(f'table "{_alias(node)}" has {len(columns)} columns but {len(given)} names', "42P10")
    return [
        *(Named(name_of(name), old.value) for name, old in zip(given, columns, strict=False)),
        *columns[len(given) :],
    ]


def declaration(name: str, columns: Sequence[Named]) -> str:
    return f"{alias_for(name)}({', '.join(distinct_names([column.name for column in columns]))})"
