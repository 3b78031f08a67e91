"""Translating calls of functions, with their DISTINCT, ORDER BY, FILTER and OVER."""

from abc import ABC
from collections.abc import Sequence
from dataclasses import replace

from sqlglot import exp

from rtd.pgwire import types
from rtd.pgwire.dialect.aggregates import AGGREGATES, Clauses, aggregate
from rtd.pgwire.dialect.casts import BY_NAME, convert, settled, unify
from rtd.pgwire.dialect.containers import SETS, Lists
from rtd.pgwire.dialect.datetimes import NAMED_PARAMETERS
from rtd.pgwire.dialect.expressions import FUNCTIONS, Expressions
from rtd.pgwire.dialect.operators import comparable, ordered
from rtd.pgwire.dialect.overloads import apply, undefined
from rtd.pgwire.dialect.scope import Scope
from rtd.pgwire.dialect.typed import INTEGERS, NUMBERS, OPAQUE, Value, allow, name_of, string, unsupported
from rtd.sql.names import folded, quote

_CHOICES = ("coalesce", "greatest", "least")
# PostgreSQL has these, and DuckDB's functions of the same names mean something else.
_FALSE_FRIENDS = ("array_sort", "array_reverse", "json_array", "json_object", "json_value", "json_exists", "setseed")


def function_name(node: exp.Expr) -> str:
    return folded(node.name) if isinstance(node, exp.Anonymous) else ""


def direction(node: exp.Expr) -> str:
    allow(node, "this", "desc", "nulls_first")
    return f"{' DESC' if node.args.get('desc') else ''} NULLS {'FIRST' if node.args.get('nulls_first') else 'LAST'}"


def unnested(column: Value, sql: str) -> Value:
    """DuckDB's series are all of bigints."""
    return column.as_sql(f"CAST({sql} AS {column.type.duckdb})" if column.type in INTEGERS else sql)


class Calls(Expressions, ABC):
    def lists(self, node: exp.Expr, scope: Scope) -> Lists | None:
        """The columns of a call that gives a set of rows, or `None` for any other node."""
        node = node.expression if isinstance(node, exp.Dot) else node
        if (name := function_name(node)) not in SETS:
            return None
        form, arguments = SETS.choose(name, self.values(node.expressions, scope))
        return form.rule(*arguments)

    def window(self, node: exp.Expr, scope: Scope) -> str:
        """What follows OVER, or the AS of a named window."""
        allow(node, "this", "alias", "partition_by", "order", "spec", "over")
        parts = [quote(name_of(base))] if (base := node.args.get("alias")) else []
        if partition := node.args.get("partition_by"):
            parts.append(f"PARTITION BY {', '.join(settled(key).sql for key in self.values(partition, scope))}")
        distance = types.INT8
        if order := node.args.get("order"):
            keys = self._order_keys(order, scope)
            parts.append(_order_by(keys, order))
            if (spec := node.args.get("spec")) and spec.text("kind").upper() == "RANGE":
                distance = keys[0].type if keys[0].type in NUMBERS else types.INTERVAL
        if spec := node.args.get("spec"):
            start, end = (self._frame_bound(spec, side, distance, scope) for side in ("start", "end"))
            parts.append(f"{spec.text('kind').upper()} BETWEEN {start} AND {end}")
            parts += [f"EXCLUDE {spec.text('exclude')}"] if spec.args.get("exclude") else []
        return parts[0] if base and len(parts) == 1 and node.args.get("over") else f"({' '.join(parts)})"

    def _frame_bound(self, spec: exp.Expr, side: str, distance: types.PgType, scope: Scope) -> str:
        bound = spec.args.get(side) or "CURRENT ROW"
        if isinstance(bound, exp.Expr):
            value = self.value(bound, scope)
            bound = (convert(value, distance) if value.settle else value).sql
        return f"{bound} {spec.text(f'{side}_side').upper()}"

    def _order_keys(self, node: exp.Expr, scope: Scope) -> list[Value]:
        return [ordered(self.value(key.this, scope)) for key in node.expressions]

    def _of_dot(self, node: exp.Dot, scope: Scope) -> Value:
        if isinstance(node.this, exp.Identifier):
            if name_of(node.this) not in ("pg_catalog", "information_schema"):
                raise undefined(f"{name_of(node.this)}_{node.expression.name}", [])
            return self.value(node.expression, scope)
        if not isinstance(node.expression, exp.Identifier):
            raise unsupported("(...).*")
        name, inner = name_of(node.expression), node.this.unnest()
        if (lists := self.lists(inner, scope)) and name in lists:
            return unnested(lists[name], f"unnest({lists[name].sql})")
        if isinstance(inner, exp.Column) and not inner.table and not scope.column(name_of(inner.this)):
            return self.value(exp.Column(this=node.expression.copy(), table=inner.this.copy()), scope)
        return Value(f"struct_extract({self.value(node.this, scope).sql}, {string(name)})", OPAQUE)

    def _call(self, node: exp.Expr, scope: Scope) -> Value:
        clauses = Clauses()
        if isinstance(node, exp.Window):
            clauses, node = Clauses(window=self.window(node, scope)), node.this
        if isinstance(node, exp.Filter):
            condition = self.condition(node.expression.this, scope)
            clauses, node = replace(clauses, condition=condition), node.this
        if isinstance(node, exp.WithinGroup):
            keys = self._order_keys(node.expression, scope)
            is_descending = bool(node.expression.expressions[0].args.get("desc"))
            order = f" {_order_by(keys, node.expression)}"
            clauses, node = replace(clauses, order=order, within=keys[0], is_descending=is_descending), node.this
        if not isinstance(node, exp.Anonymous):
            raise unsupported(f"the expression {node.sql('postgres')[:80]}")
        name, nodes = function_name(node), list(node.expressions)
        if nodes and isinstance(nodes[-1], exp.Order):
            clauses = replace(clauses, order=f" {_order_by(self._order_keys(nodes[-1], scope), nodes[-1])}")
            nodes[-1] = nodes[-1].this
        if nodes and isinstance(nodes[0], exp.Distinct):
            clauses, nodes = replace(clauses, distinct="DISTINCT "), nodes[0].expressions
        if name == "count" and len(nodes) == 1 and isinstance(nodes[0], exp.Star):
            return Value(clauses.call(name, "*"), types.INT8)
        if name in SETS and clauses == Clauses():
            return self._set(node, scope)
        if name == "row":
            return self._of_tuple(node, scope)
        arguments = self.values(_in_order(name, nodes), scope)
        if name in AGGREGATES and not (name in ("sum", "avg") and arguments and arguments[0].type is OPAQUE):
            return aggregate(name, arguments, clauses)
        return (clauses == Clauses() and _known(name, arguments)) or _duckdb_function(name, arguments, clauses)

    def _set(self, node: exp.Expr, scope: Scope) -> Value:
        """In a select list, a function with several columns gives rows."""
        lists = self.lists(node, scope) or {}
        columns = {name: unnested(column, f"unnest({column.sql})") for name, column in lists.items()}
        if len(columns) == 1:
            return columns.popitem()[1]
        fields = (f"{quote(name)} := {column.sql}" for name, column in columns.items())
        return Value(f"struct_pack({', '.join(fields)})", OPAQUE)


def _order_by(keys: Sequence[Value], node: exp.Expr) -> str:
    return f"ORDER BY {', '.join(key.sql + direction(of) for key, of in zip(keys, node.expressions, strict=True))}"


def _known(name: str, arguments: Sequence[Value]) -> Value | None:
    if name in _CHOICES and arguments:
        values = unify(arguments, name.upper())
        sql = f"{name}({', '.join(value.sql for value in values)})"
        return replace(values[0].as_sql(sql), modifier=values[0].modifier)
    if name == "nullif" and len(arguments) == 2:
        value = unify(arguments, "NULLIF")[0]
        is_kept = not arguments[0].settle and {value.type, arguments[0].type} <= {*INTEGERS}
        kept = arguments[0] if is_kept else value
        sql = f"CASE WHEN {' = '.join(comparable(arguments))} THEN NULL ELSE {kept.sql} END"
        return replace(kept.as_sql(sql), modifier=kept.modifier)
    if name in ("num_nulls", "num_nonnulls") and arguments:
        test = "IS NULL" if name == "num_nulls" else "IS NOT NULL"
        return Value(f"({' + '.join(f'CAST({value.sql} {test} AS INTEGER)' for value in arguments)})", types.INT4)
    if name == "pg_typeof" and len(arguments) == 1:
        return Value(string(arguments[0].type.sql_name), types.TEXT)
    if name in FUNCTIONS:
        return apply(FUNCTIONS, name, arguments)
    return convert(arguments[0], BY_NAME[name]) if name in BY_NAME and len(arguments) == 1 else None


def _duckdb_function(name: str, arguments: Sequence[Value], clauses: Clauses) -> Value:
    """DuckDB's own functions may be used too. It says whether there is one, and what it gives."""
    is_ours = name.startswith(("pg_", "postgres_")) or name in FUNCTIONS
    if is_ours or name in _FALSE_FRIENDS or not name.isidentifier():
        raise undefined(name, arguments)
    return Value(clauses.call(quote(name), *(settled(value).sql for value in arguments)), OPAQUE)


def _in_order(name: str, nodes: list[exp.Expr]) -> list[exp.Expr]:
    if (names := NAMED_PARAMETERS.get(name)) is None or len(nodes) > len(names):
        return nodes
    given = {
        node.this.name if isinstance(node, exp.Kwarg) else place: node.expression
        if isinstance(node, exp.Kwarg)
        else node
        for place, node in zip(names, nodes, strict=False)
    }
    if strange := given.keys() - set(names):
        raise unsupported(f"the argument {min(strange)} of {name}")
    return [given.get(place) or exp.Literal.number(0) for place in names]
