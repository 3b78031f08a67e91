"""Translating expressions. Each kind of node has a method, and any other is refused."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sqlglot import exp

from rtd.pgwire import types
from rtd.pgwire.dialect import bounds, casts, constants, containers, datetimes, operators, strings
from rtd.pgwire.dialect.casts import convert, element_of, list_of, settled, unify
from rtd.pgwire.dialect.operators import COMPARISONS, comparable
from rtd.pgwire.dialect.overloads import Overloads, apply, undefined
from rtd.pgwire.dialect.precedence import OPERATORS
from rtd.pgwire.dialect.scope import Named, Scope, distinct_names, exposed, no_column
from rtd.pgwire.dialect.typed import (
    INTEGERS,
    JSONS,
    MOMENTS,
    NUMBERS,
    OPAQUE,
    TEXTS,
    Value,
    allow,
    array_of,
    fill,
    name_of,
    string,
    unsupported,
)
from rtd.pgwire.types import BOOL, INT4, Column
from rtd.sql.statement import StatementError

FUNCTIONS = Overloads(operators.RULES | containers.RULES | strings.RULES | datetimes.RULES)

WRITTEN_LENGTH_MAX = 2**25
"""Of all expressions together, inner ones included. Some repeat their operands, so a short text could grow hugely."""

_ROW_FIELDS_MAX = 1664
_SYMBOLS = {kind: symbol for symbol, kind in OPERATORS.items()}
_BYTEWISE_COLLATIONS = ("default", "C", "POSIX", "ucs_basic")
_IS_MEMBER = """
    CASE WHEN list_contains({1}, {0}) THEN true WHEN len({1}) = 0 THEN false
    WHEN {0} IS NOT NULL AND list_count({1}) = len({1}) THEN false END"""


@dataclass(frozen=True)
class Query:
    """A translated query. Its columns may still lack types, so `write` takes them once they are settled."""

    columns: Sequence[Named]
    write: Callable[[Sequence[Named]], str]

    def settled(self) -> tuple[str, list[Named]]:
        columns = [Named(name, settled(value)) for name, value in self.columns]
        return self.write(columns), columns


def type_of(node: exp.Expr) -> Column:
    """Paimon's and DuckDB's own types are opaque, and the column's name is then their spelling."""
    text = node.sql("postgres").replace("pg_catalog.", "")
    if (spelling := casts.TYPE_NAME.fullmatch(text)) and (column := casts.type_named(spelling)):
        return column
    if isinstance(node, exp.DataType) and node.is_type("map", "struct"):
        return Column(node.sql("duckdb"), OPAQUE)
    raise StatementError(f'type "{text.lower()}" does not exist in rtd', "42704")


def members(node: exp.Expr) -> list[exp.Expr] | None:
    """The fields of a row, if the node is one."""
    is_row = isinstance(node, exp.Tuple) or (isinstance(node, exp.Anonymous) and node.name == "row")
    return node.expressions if is_row else None


class Expressions(ABC):
    """The translation of one statement, whose state is that of its parameters and a count of its work."""

    def __init__(self, parameters: constants.Parameters, time_zone: str) -> None:
        self._parameters = parameters
        self._time_zone = time_zone
        self._written = 0

    @abstractmethod
    def query(self, node: exp.Expr, outer: Scope) -> Query: ...

    @abstractmethod
    def _call(self, node: exp.Expr, scope: Scope) -> Value: ...

    def value(self, node: exp.Expr, scope: Scope) -> Value:
        if type(node) in _SYMBOLS or isinstance(node, exp.Operator):
            value = self._operation(node, scope)
        else:
            method: Callable[[Any, Scope], Value] = getattr(self, f"_of_{node.key}", self._call)
            value = method(node, scope)
        self._count(len(value.sql))
        return value

    def _count(self, length: int) -> None:
        self._written += length
        if self._written > WRITTEN_LENGTH_MAX:
            raise StatementError("the statement is too complex", "54001")

    def values(self, nodes: Sequence[exp.Expr], scope: Scope) -> list[Value]:
        return [self.value(node, scope) for node in nodes]

    def condition(self, node: exp.Expr, scope: Scope, *, is_filter: bool = True) -> str:
        """In a filter, null is as good as false, which allows simpler forms that reach the scan."""
        while isinstance(node, exp.Paren):
            node = node.this
        if isinstance(node, exp.And | exp.Or):
            terms = (self.condition(term, scope, is_filter=is_filter) for term in node.flatten(unnest=False))
            return f"({f' {node.key.upper()} '.join(terms)})"
        if is_filter and isinstance(node, exp.EQ) and isinstance(node.expression, exp.Any):
            return self._quantified("=", node.this, node.expression, scope, is_filter=True).sql
        value = self.value(node, scope)
        if not casts.is_implicit(value.type, BOOL):
            raise StatementError(f"a condition must be type boolean, not type {value.type.sql_name}", "42804")
        return convert(value, BOOL).sql

    def operate(self, symbol: str, left: Value, right: Value) -> Value:
        if symbol in COMPARISONS:
            test = f" {symbol} ".join(comparable([left, right], symbol))
            return Value(f"({' AND '.join([test, *bounds.implied(symbol, left, right, self._time_zone)])})", BOOL)
        if symbol in operators.ARITHMETIC and left.settle and right.settle:
            raise StatementError(f"operator is not unique: unknown {symbol} unknown", "42725")
        if operators.is_arithmetic(symbol, left, right):
            return operators.arithmetic(symbol, left, right)
        if symbol == "||" and OPAQUE in (left.type, right.type):
            return Value(f"({settled(left).sql} || {settled(right).sql})", OPAQUE)
        if symbol in ("->", "->>", "#>", "#>>") and left.type in (types.TEXT, types.VARCHAR):
            left = convert(left, types.JSON)  # Tables keep JSON as text.
        if symbol == "||" and types.JSONB in (left.type, right.type) and types.TEXT not in (left.type, right.type):
            raise unsupported("the operator || on jsonb")
        return apply(FUNCTIONS, symbol, [left, right])

    def _of_literal(self, node: exp.Literal, _: Scope) -> Value:
        return constants.literal(node.this, self._time_zone) if node.is_string else constants.number(str(node.this))

    def _of_null(self, *_: object) -> Value:
        return constants.NULL

    def _of_boolean(self, node: exp.Boolean, _: Scope) -> Value:
        return Value("true" if node.this else "false", BOOL)

    def _of_parameter(self, node: exp.Parameter, _: Scope) -> Value:
        return self._parameters.value(node.name)

    def _of_paren(self, node: exp.Paren, scope: Scope) -> Value:
        return self.value(node.this, scope)

    def _of_collate(self, node: exp.Collate, scope: Scope) -> Value:
        if node.expression.name not in _BYTEWISE_COLLATIONS:
            raise unsupported(f'the collation "{node.expression.name}"')
        return self.value(node.this, scope)

    def _of_column(self, node: exp.Column, scope: Scope) -> Value:
        table = name_of(node.args["table"]) if node.args.get("table") else None
        if isinstance(node.this, exp.Star) and table:
            return self._whole_row(table, scope)
        name = name_of(node.this)
        if table and not scope.relation(table) and (whole := scope.column(table)) and whole.value.type is OPAQUE:
            return Value(f"struct_extract({whole.value.sql}, {string(name)})", OPAQUE)
        if found := scope.required(table).find(name) if table else scope.column(name):
            return found.value
        if not table and (relation := scope.relation(name)):
            return relation.columns[0].value if relation.is_scalar else self._whole_row(name, scope)
        raise no_column(f"{table}.{name}" if table else name)

    def _whole_row(self, table: str, scope: Scope) -> Value:
        columns = scope.required(table).columns
        row = self._row(columns)
        if not (relation := scope.relation(table)) or not relation.is_optional:
            return row
        exists = " OR ".join(f"{column.value.sql} IS NOT NULL" for column in columns)
        return row.as_sql(f"CASE WHEN {exists} THEN {row.sql} END")

    def _row(self, columns: Sequence[Named]) -> Value:
        names = distinct_names([column.name for column in columns])
        # A row reaches a client only as JSON, which has its own way to write times.
        texts = (containers.as_json(value) if value.type in MOMENTS else settled(value).sql for _, value in columns)
        fields = (f"{name} := {text}" for name, text in zip(names, texts, strict=True))
        return Value(f"struct_pack({', '.join(fields)})", OPAQUE)

    def _of_tuple(self, node: exp.Expr, scope: Scope) -> Value:
        values = self.values(node.expressions, scope)
        return self._row([Named(f"f{number}", value) for number, value in enumerate(values, start=1)])

    def _of_neg(self, node: exp.Neg, scope: Scope) -> Value:
        if isinstance(node.this, exp.Literal) and not node.this.is_string:
            return constants.number(f"-{node.this.this}")
        value = self.value(node.this, scope)
        if value.type not in (*NUMBERS, types.INTERVAL, OPAQUE):
            raise undefined("-", [value])
        return value.as_sql(f"(- {value.sql})")

    def _of_and(self, node: exp.Expr, scope: Scope) -> Value:
        return Value(self.condition(node, scope, is_filter=False), BOOL)

    _of_or = _of_and

    def _of_not(self, node: exp.Not, scope: Scope) -> Value:
        return Value(f"(NOT {self.condition(node.this, scope, is_filter=False)})", BOOL)

    def _of_is(self, node: exp.Is, scope: Scope) -> Value:
        test = "IS NOT" if node.args.get("negate") else "IS"
        if isinstance(node.expression, exp.Boolean):
            truth = self.condition(node.this, scope, is_filter=False)
            return Value(f"({truth} {test} {self.value(node.expression, scope).sql})", BOOL)
        tests = (f"{value.sql} {test} NULL" for value in self.values(members(node.this) or [node.this], scope))
        return Value(f"({' AND '.join(tests)})", BOOL)

    def _of_nullsafeeq(self, node: exp.Expr, scope: Scope) -> Value:
        pairs = self._pairs(node.this, node.expression, scope)
        same = " AND ".join(f"({' IS NOT DISTINCT FROM '.join(comparable(pair))})" for pair in pairs)
        return Value(f"({same})" if isinstance(node, exp.NullSafeEQ) else f"(NOT ({same}))", BOOL)

    _of_nullsafeneq = _of_nullsafeeq

    def _pairs(self, left: exp.Expr, right: exp.Expr, scope: Scope) -> list[tuple[Value, Value]]:
        lefts, rights = members(left), members(right)
        if lefts and len(lefts) > _ROW_FIELDS_MAX:
            raise StatementError(f"rows that are compared can have at most {_ROW_FIELDS_MAX:,} fields", "54011")
        if lefts and isinstance(right, exp.Subquery):
            return self._against_row(self.values(lefts, scope), right, scope)
        if not lefts or not rights:
            lefts, rights = [left], [right]
        if len(lefts) != len(rights):
            raise StatementError("unequal number of entries in row expressions", "42601")
        return list(zip(self.values(lefts, scope), self.values(rights, scope), strict=True))

    def _against_row(self, values: Sequence[Value], node: exp.Expr, scope: Scope) -> list[tuple[Value, Value]]:
        """Each value with its field of a subquery's one row."""
        sql, columns = self._counted_columns(node, len(values), scope)
        fields = (field.as_sql(f'(SELECT {field.sql} FROM ({sql}) AS "row")') for _, field in exposed("row", columns))
        return list(zip(values, fields, strict=True))

    def _counted_columns(self, node: exp.Expr, count: int, scope: Scope) -> tuple[str, list[Named]]:
        sql, columns = self.query(node, scope).settled()
        if len(columns) != count:
            raise StatementError(f"subquery has too {'many' if len(columns) > count else 'few'} columns", "42601")
        return sql, columns

    def _operation(self, node: exp.Expr, scope: Scope) -> Value:
        symbol = _SYMBOLS.get(type(node)) or node.args["operator"].removeprefix("pg_catalog.")
        if isinstance(node.expression, exp.Any | exp.All):
            return self._quantified(symbol, node.this, node.expression, scope)
        if symbol in COMPARISONS:
            return self._compared(symbol, node.this, node.expression, scope)
        return self.operate(symbol, self.value(node.this, scope), self.value(node.expression, scope))

    def _compared(self, symbol: str, left: exp.Expr, right: exp.Expr, scope: Scope) -> Value:
        """Rows are compared field by field, as DuckDB's would count two nulls as equal."""
        *leading, last = self._pairs(left, right, scope)
        sql = self.operate(symbol, *last).sql
        for pair in reversed(leading):
            equal, strict = self.operate("=", *pair).sql, self.operate(symbol.rstrip("=") or "=", *pair).sql
            either = {"=": f"{equal} AND", "<>": f"{strict} OR"}.get(symbol, f"{strict} OR {equal} AND")
            sql = f"({either} {sql})"
        return Value(sql, BOOL)

    def _quantified(self, symbol: str, left: exp.Expr, right: exp.Expr, scope: Scope, is_filter: bool = False) -> Value:
        is_any = isinstance(right, exp.Any)
        is_query = isinstance(right.this, exp.Query)
        if is_query and symbol in COMPARISONS:
            return self._against_query(symbol, "ANY" if is_any else "ALL", left, right.this, scope)
        value = self.value(left, scope)
        array = self._array_of_query(right.this, scope) if is_query else self.value(right.this, scope)
        if array.settle:
            array = convert(array, array_of(types.TEXT if value.type is types.VARCHAR else settled(value).type))
        if not array.type.element and array.type is not OPAQUE:
            raise StatementError("op ANY/ALL (array) requires array on right side", "42809")
        if (symbol, is_any) in (("=", True), ("<>", False)):
            sql, item = comparable([value, element_of(array, "_item")])
            if is_filter and {value.type, array.type.element} <= {*INTEGERS} and value.type is not array.type.element:
                item = f"TRY_CAST(_item AS {value.type.duckdb})"  # A cast of the column would not reach the scan.
            is_member = "list_contains({1}, {0})" if is_filter else _IS_MEMBER
            items = array.sql if item == "_item" else f"list_transform({array.sql}, lambda _item: {item})"
            return Value(f"({'' if is_any else 'NOT '}{fill(is_member, sql, items)})", BOOL)
        value = convert(value, array.type.element or OPAQUE) if value.settle else value
        test = self.operate(symbol, value.as_sql("{0}"), element_of(array, "_item")).sql
        negation = "" if is_any else "NOT "
        tests = fill(f"list_transform({{1}}, lambda _item: {negation}{test})", value.sql, array.sql)
        return Value(f"({negation}{fill('postgres_any({0})', tests)})", BOOL)

    def _against_query(self, symbol: str, quantifier: str, left: exp.Expr, node: exp.Expr, scope: Scope) -> Value:
        values = self.values(members(left) or [left], scope)
        sql, columns = self._counted_columns(node, len(values), scope)
        sides = [comparable([value, column.value], symbol)[0] for value, column in zip(values, columns, strict=True)]
        test = "IN" if (symbol, quantifier) == ("=", "ANY") else f"{symbol} {quantifier}"
        return Value(f"(({', '.join(sides)}) {test} ({sql}))", BOOL)

    def _of_in(self, node: exp.In, scope: Scope) -> Value:
        allow(node, "this", "query", "expressions")
        if query := node.args.get("query"):
            return self._against_query("=", "ANY", node.this, query, scope)
        if members(node.this):
            tests = (self._compared("=", node.this, row, scope).sql for row in node.expressions)
            return Value(f"({' OR '.join(tests)})", BOOL)
        first, *others = comparable(self.values([node.this, *node.expressions], scope))
        return Value(f"({first} IN ({', '.join(others)}))", BOOL)

    def _of_between(self, node: exp.Between, scope: Scope) -> Value:
        value, low, high = self.values([node.this, node.args["low"], node.args["high"]], scope)
        operands = comparable([value, low, high], ">=")
        if node.args.get("symmetric"):
            return Value(fill("({0} BETWEEN {1} AND {2} OR {0} BETWEEN {2} AND {1})", *operands), BOOL)
        ends = bounds.implied(">=", value, low, self._time_zone) + bounds.implied("<=", value, high, self._time_zone)
        return Value(f"({' AND '.join([fill('{0} BETWEEN {1} AND {2}', *operands), *ends])})", BOOL)

    def _of_case(self, node: exp.Case, scope: Scope) -> Value:
        branches = node.args["ifs"]
        if node.this:
            tested = self.values([node.this, *(branch.this for branch in branches)], scope)
            subject, *conditions = comparable(tested)
        else:
            subject, conditions = "", [self.condition(branch.this, scope) for branch in branches]
        outcomes = [*(branch.args["true"] for branch in branches), node.args.get("default") or exp.Null()]
        *typed, last = self.values(outcomes, scope)
        default, *results = unify([last, *typed], "CASE")  # Among equals, the type of ELSE wins.
        steps = (f"WHEN {test} THEN {result.sql}" for test, result in zip(conditions, results, strict=True))
        return replace(
            default.as_sql(f"CASE {subject} {' '.join(steps)} ELSE {default.sql} END"), modifier=default.modifier
        )

    def _of_cast(self, node: exp.Cast, scope: Scope) -> Value:
        target = type_of(node.args["to"])
        if target.type is OPAQUE:
            return Value(f"CAST({settled(self.value(node.this, scope)).sql} AS {target.name})", OPAQUE)
        if isinstance(node.this, exp.Array) and target.type.element:
            return casts.cast(self._of_array(node.this, scope, target.type.element), target)
        operand = node.this.this if isinstance(node.this, exp.Paren) else node.this
        if target.type in TEXTS and (fields := self._fields(operand, scope)):
            return casts.cast(containers.record_text(fields), target)
        return casts.cast(self.value(node.this, scope), target)

    def _fields(self, node: exp.Expr, scope: Scope) -> list[Value] | None:
        """Those of a row that is written out, or named by its table."""
        if isinstance(node, exp.Column) and (isinstance(node.this, exp.Star) or not node.table):
            name = name_of(node.args.get("table") or node.this)
            relation = scope.relation(name) if node.table or not scope.column(name) else None
            if relation and relation.is_optional and not relation.is_scalar:
                raise unsupported("the text of a whole row on the optional side of a join")
            return [value for _, value in relation.columns] if relation and not relation.is_scalar else None
        return self.values(members(node) or (), scope)

    def _of_array(self, node: exp.Array, scope: Scope, element: types.PgType | None = None) -> Value:
        items = node.expressions
        if len(items) == 1 and isinstance(items[0], exp.Query | exp.Values) and not isinstance(items[0], exp.Subquery):
            return self._array_of_query(items[0], scope)
        if not items and element is None:
            raise StatementError("cannot determine type of empty array", "42P18")
        values = [
            self._of_array(item, scope, element) if isinstance(item, exp.Array) else self.value(item, scope)
            for item in items
        ]
        if element:
            values = [value if value.type.element else convert(value, element) for value in values]
        values = unify(values or [constants.null(element or OPAQUE)], "ARRAY")
        sql = f"list_value({', '.join(value.sql for value in values)})"
        return list_of(values[0], sql if items else f"list_slice({sql}, 1, 0)")

    def _array_of_query(self, node: exp.Expr, scope: Scope) -> Value:
        sql, value = self._single_column(node, scope)
        return list_of(value, f"ARRAY({sql})")

    def _of_bracket(self, node: exp.Bracket, scope: Scope) -> Value:
        whole, (index,) = self.value(node.this, scope), node.expressions
        if whole.type in JSONS:
            return self.operate("->", whole, self.value(index, scope))
        if whole.type is OPAQUE and not isinstance(index, exp.Slice):
            return Value(f"({whole.sql})[{settled(self.value(index, scope)).sql}]", OPAQUE)
        is_inner = isinstance(node.this, exp.Bracket)
        if not (whole.type.element or whole.type is OPAQUE or is_inner):
            raise StatementError(f"cannot subscript type {whole.type.sql_name}", "42804")

        def position(bound: exp.Expr | None, default: str = "") -> str:
            sql = convert(self.value(bound, scope), INT4).sql if bound else default
            return f"({sql} + 1)" if bound and whole.type in types.VECTORS else sql

        # DuckDB counts negative positions from the end.
        if isinstance(index, exp.Slice):
            if is_inner:
                raise unsupported("a slice of an array's second dimension")
            bounds = position(index.this, "1"), position(index.args.get("expression"), "2147483647")
            template = (
                "CASE WHEN {1} + {2} * 0 IS NOT NULL THEN list_slice({0}, greatest({1}, 1), greatest({2}, 0)) END"
            )
            return whole.as_sql(fill(template, whole.sql, *bounds))
        sql = f"list_extract({whole.sql}, greatest({position(index)}, 0))"
        return whole.as_sql(sql) if is_inner else element_of(whole, sql)

    def _single_column(self, node: exp.Expr, scope: Scope) -> tuple[str, Value]:
        sql, columns = self.query(node, scope).settled()
        if len(columns) != 1:
            raise StatementError("subquery must return only one column", "42601")
        return sql, columns[0].value

    def _of_subquery(self, node: exp.Expr, scope: Scope) -> Value:
        sql, value = self._single_column(node, scope)
        return replace(value.as_sql(f"({sql})"), modifier=value.modifier)

    _of_select = _of_subquery

    def _of_exists(self, node: exp.Exists, scope: Scope) -> Value:
        return Value(f"EXISTS({self.query(node.this, scope).settled()[0]})", BOOL)
