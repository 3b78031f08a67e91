"""Translating queries. Every name is resolved here by PostgreSQL's rules, and DuckDB gets it in full."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sqlglot import exp

from rtd.pgwire import types
from rtd.pgwire.dialect.calls import Calls, direction, function_name, unnested
from rtd.pgwire.dialect.casts import convert, settled, unify
from rtd.pgwire.dialect.constants import Parameters
from rtd.pgwire.dialect.expressions import Query, members
from rtd.pgwire.dialect.scope import Named, Scope, distinct_names, exposed, find, no_column, scope_of
from rtd.pgwire.dialect.tables import Source, reference_of, source_of
from rtd.pgwire.dialect.typed import DIGITS_MAX, Value, allow, name_of, quote, unsupported, value_of
from rtd.pgwire.types import Column
from rtd.sql.statement import StatementError

_ENDINGS = ("with_", "order", "limit", "offset")
_GROUPINGS = {exp.Rollup: "ROLLUP", exp.Cube: "CUBE", exp.GroupingSets: "GROUPING SETS", exp.Tuple: ""}


class Queries(Calls):
    def __init__(self, parameters: Parameters, time_zone: str, tables: Mapping[Source, Sequence[Column]]) -> None:
        super().__init__(parameters, time_zone)
        self._tables = tables
        self._unnamed = 0

    def query(self, node: exp.Expr, outer: Scope) -> Query:
        prefix, outer = self.with_clause(node, outer)
        if isinstance(node, exp.Select):
            body = self._select(node, outer)
        elif isinstance(node, exp.SetOperation | exp.Values | exp.Subquery):
            body = self._ended(node, self._compound(node, outer), outer)
        else:
            raise unsupported(f"{node.key.upper()} within another statement")
        return Query(body.columns, lambda columns: prefix + body.write(columns))

    def with_clause(self, node: exp.Expr, outer: Scope) -> tuple[str, Scope]:
        if not (clause := node.args.get("with_")):
            return "", outer
        allow(clause, "expressions", "recursive")
        definitions = []
        for cte in clause.expressions:
            allow(cte, "this", "alias", "materialized")
            name, body, visible = name_of(cte.args["alias"].this), cte.this, outer
            if clause.args.get("recursive") and isinstance(body, exp.Union):
                first = self.query(body.this, self.with_clause(body, outer)[1]).settled()[1]
                wide = [Named(name, replace(value, precision=DIGITS_MAX)) for name, value in first]
                visible = Scope(outer, ctes={name: _renamed(wide, cte)})
            sql, columns = self.query(body, visible).settled()
            columns = _renamed(columns, cte)
            hint = {True: "MATERIALIZED ", False: "NOT MATERIALIZED "}.get(cte.args.get("materialized"), "")
            definitions.append(f"{_declared(name, columns)} AS {hint}({sql})")
            outer = Scope(outer, ctes={name: columns})
        return f"WITH {'RECURSIVE ' if clause.args.get('recursive') else ''}{', '.join(definitions)} ", outer

    def outputs(self, nodes: Sequence[exp.Expr], scope: Scope) -> list[Named]:
        columns: list[Named] = []
        for node in nodes:
            if isinstance(node, exp.Star):
                if not scope.relations:
                    raise StatementError("SELECT * with no tables specified is not valid", "42601")
                columns += scope.columns
            elif isinstance(node, exp.Column) and isinstance(node.this, exp.Star):
                columns += scope.columns_of(name_of(node.args["table"]))
            elif isinstance(node, exp.Alias):
                columns.append(Named(name_of(node.args["alias"]), self.value(node.this, scope)))
            else:
                value = self.value(node, scope)
                # A column keeps the case that its table has.
                owners = (name for relation in scope.relations for name, own in relation.columns if own is value)
                columns.append(Named(next(owners, name_of(node.this) if isinstance(node, exp.Column) else "?column?"), value))
        return columns

    def clause(self, word: str, node: exp.Expr | None, scope: Scope) -> str:
        return f" {word} {self.condition(node.this, scope)}" if node else ""

    def _select(self, node: exp.Select, outer: Scope) -> Query:
        allow(node, "expressions", "distinct", "from_", "joins", "where", "group", "having", "windows", *_ENDINGS)
        tail, scope = "", Scope(outer)
        if source := node.args.get("from_"):
            sql, scope = self.from_items(source.this, node.args.get("joins") or [], Scope(outer))
            tail = f" FROM {sql}"
        # As in PostgreSQL, a parameter in the select list learns its type from the other clauses, if at all.
        tail += self.clause("WHERE", node.args.get("where"), scope)
        columns = self.outputs(node.expressions, scope)
        if group := node.args.get("group"):
            allow(group, "expressions")
            tail += f" GROUP BY {', '.join(self._group_key(key, columns, scope) for key in group.expressions)}"
        tail += self.clause("HAVING", node.args.get("having"), scope)
        if windows := node.args.get("windows"):
            named = (f"{quote(name_of(window.this))} AS {self.window(window, scope)}" for window in windows)
            tail += f" WINDOW {', '.join(named)}"
        head = "SELECT "
        if distinct := node.args.get("distinct"):
            keys = (members(on) or [on]) if (on := distinct.args.get("on")) else []
            head += f"DISTINCT ON ({', '.join(self._sort_key(key, columns, scope) for key in keys)}) " if on else "DISTINCT "
        tail += self._ending(node, columns, scope)
        return Query(columns, lambda final: head + select_list(final) + tail)

    def _ending(self, node: exp.Expr, columns: Sequence[Named], scope: Scope) -> str:
        sql = ""
        if order := node.args.get("order"):
            keys = [self._sort_key(key.this, columns, scope) for key in order.expressions]
            distinct = node.args.get("distinct")
            if isinstance(distinct, exp.Distinct) and not distinct.args.get("on") and not all(map(str.isdigit, keys)):
                raise StatementError("for SELECT DISTINCT, ORDER BY expressions must appear in select list", "42P10")
            sql += f" ORDER BY {', '.join(key + direction(of) for key, of in zip(keys, order.expressions, strict=True))}"
        for word in ("limit", "offset"):
            if not (clause := node.args.get(word)):
                continue
            allow(clause, "expression", "count", "direction", "limit_options")
            if options := clause.args.get("limit_options"):
                allow(options, "rows")
            count = clause.args.get("expression") or clause.args.get("count") or exp.Literal.number(1)
            if not isinstance(count, exp.Var):
                value = self.value(count, Scope(scope.parent))
                sql += f" {word.upper()} {value.sql if value.sql.isdigit() else convert(value, types.INT8).sql}"
        return sql

    def _position(self, node: exp.Expr, columns: Sequence[Named]) -> int | None:
        """Which of the result's columns a number or a bare name means."""
        if isinstance(node, exp.Literal):
            if node.is_string or not node.name.isdigit():
                raise StatementError("non-integer constant in ORDER BY or GROUP BY", "42601")
            if not 1 <= int(node.name) <= len(columns):
                raise StatementError(f"position {node.name} is not in select list", "42P10")
            return int(node.name)
        if isinstance(node, exp.Column) and not node.table:
            different = list({(column.name, column.value.sql): column for column in columns}.values())
            if found := find(different, name_of(node.this)):
                return columns.index(found) + 1
        return None

    def _sort_key(self, node: exp.Expr, columns: Sequence[Named], scope: Scope) -> str:
        node = node.this if isinstance(node, exp.Paren) else node
        if position := self._position(node, columns):
            return str(position)
        sql = settled(self.value(node, scope)).sql
        same = (str(number) for number, column in enumerate(columns, start=1) if column.value.sql == sql)
        return next(same, f"({sql} + 0)" if sql.isdigit() else sql)

    def _group_key(self, node: exp.Expr, columns: Sequence[Named], scope: Scope) -> str:
        word = _GROUPINGS.get(type(node), {"rollup": "ROLLUP", "cube": "CUBE"}.get(function_name(node)))
        if word is not None:
            return f"{word}({', '.join(self._group_key(key, columns, scope) for key in node.expressions)})"
        node = node.this if isinstance(node, exp.Paren) else node
        is_input = isinstance(node, exp.Column) and find(scope.columns, name_of(node.this))
        position = None if is_input else self._position(node, columns)
        return str(position) if position else settled(self.value(node, scope)).sql

    def _ended(self, node: exp.Expr, body: Query, outer: Scope) -> Query:
        """The ORDER BY and LIMIT of anything but a SELECT."""
        if not (ending := self._ending(node, body.columns, Scope(outer))):
            return body
        return Query(body.columns, lambda final: f"SELECT * FROM ({body.write(final)}){ending}")

    def _compound(self, node: exp.Expr, outer: Scope) -> Query:
        if isinstance(node, exp.Subquery):
            allow(node, "this", "alias", *_ENDINGS)
            return self.query(node.this, outer)
        if isinstance(node, exp.Values):
            allow(node, "expressions", "alias", *_ENDINGS)
            rows = [self.values(row.expressions, outer) for row in node.expressions]
            by_column = [unify(column, "VALUES") for column in _transposed(rows, "VALUES lists must all be the same length")]
            columns = [Named(f"column{number}", column[0]) for number, column in enumerate(by_column, start=1)]
            text = ", ".join(f"({', '.join(value.sql for value in row)})" for row in zip(*by_column, strict=True))
            return _fixed(f"SELECT * FROM (VALUES {text}) AS {_declared('values', columns)}", columns)
        return self._set_operation(node, outer)

    def _set_operation(self, node: exp.Expr, outer: Scope) -> Query:
        """A chain is written as it was read, without parentheses, since DuckDB has the same precedence."""
        branches, words, pending = [], [""], [node]
        while pending:
            item = pending.pop()
            if isinstance(item, exp.Var):
                words.append(item.name)
            elif isinstance(item, exp.SetOperation) and (item is node or not any(map(item.args.get, _ENDINGS))):
                allow(item, "this", "expression", "distinct", *_ENDINGS)
                word = f" {item.key.upper()}{'' if item.args.get('distinct') else ' ALL'} "
                pending += [item.expression, exp.Var(this=word), item.this]
            else:
                branches.append(self.query(item, outer))
        rows = [[column.value for column in branch.columns] for branch in branches]
        message = f"each {node.key.upper()} query must have the same number of columns"
        by_column = [unify(column, node.key.upper()) for column in _transposed(rows, message)]
        names = [column.name for column in branches[0].columns]
        finals = [list(map(Named, names, row)) for row in zip(*by_column, strict=True)] or [[]] * len(branches)
        parts = (f"{word}({branch.write(final)})" for word, branch, final in zip(words, branches, finals, strict=True))
        return _fixed("".join(parts), finals[0])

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
            if join.text("kind").upper() not in ("", "INNER", "OUTER", "CROSS") or join.text("method").upper() not in ("", "NATURAL"):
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
        both = left.beside(right)
        if on := join.args.get("on"):
            return f" ON {self.condition(on, around.beside(both))}", both
        if join.text("kind").upper() == "CROSS":
            return "", both
        names = [name_of(name.this if isinstance(name, exp.Column) else name) for name in join.args.get("using") or ()]
        if join.text("method"):
            names = [column.name for column in left.columns if find(right.columns, column.name)]
        tests, merged, hidden = ["true"], [], []
        for name in names:
            if not (ours := find(left.columns, name)) or not (theirs := find(right.columns, name)):
                raise no_column(name)
            tests.append(self.operate("=", ours.value, theirs.value).sql)
            first, second = unify([ours.value, theirs.value], "JOIN/USING")
            either = first.as_sql(f"coalesce({first.sql}, {second.sql})")
            merged.append(Named(ours.name, {"RIGHT": second, "FULL": either}.get(join.text("side").upper(), first)))
            hidden += [ours, theirs]
        columns = [*merged, *(column for column in both.columns if column not in hidden)]
        return f" ON {' AND '.join(tests[1:] or tests)}", replace(both, columns=columns)

    def _from_item(self, node: exp.Expr, around: Scope) -> tuple[str, Scope]:
        inner = node.this
        if isinstance(node, exp.Table) and isinstance(inner, exp.Identifier):
            return self.table(node, around)
        if isinstance(node, exp.Table | exp.Lateral) and not isinstance(inner, exp.Query):
            allow(node, "this", "db", "alias", "ordinality", "joins")
            return self._function_item(node, around)
        if isinstance(node, exp.Subquery) and (isinstance(inner, exp.Table) or inner.args.get("joins")) and not isinstance(inner, exp.Select):
            sql, scope = self.from_items(inner, [], Scope(around))
            if not node.alias:
                return f"({sql})" if inner.args.get("joins") else sql, scope
            return self._derived(node, f"SELECT {select_list(scope.columns)} FROM {sql}", scope.columns)
        # Only a lateral subquery sees the items ahead of it.
        visible = around if isinstance(node, exp.Lateral) else Scope(around.parent)
        if isinstance(node, exp.Values):
            return self._derived(node, *self._compound(_without_joins(node), visible).settled())
        allow(node, "this", "alias", "joins")
        return self._derived(node, *self.query(inner, visible).settled())

    def _derived(self, node: exp.Expr, sql: str, columns: Sequence[Named], name: str = "") -> tuple[str, Scope]:
        self._unnamed += 1
        name = _alias(node) or name or f"subquery {self._unnamed}"
        columns = _renamed(columns, node)
        declared = _declared(name, columns) if columns else quote(name)
        return f"({sql}) AS {declared}", scope_of(name, exposed(name, columns))

    def table(self, node: exp.Expr, around: Scope) -> tuple[str, Scope]:
        allow(node, "this", "db", "catalog", "alias", "joins", "only", "when")
        reference = reference_of(node)
        name = _alias(node) or reference[-1]
        columns = around.cte(reference[0]) if len(reference) == 1 else None
        if columns is None:
            columns = [Named(column.name, value_of("", column)) for column in self._tables[source_of(node)]]
        sql = ".".join(map(quote, reference))
        if node.alias_column_names:
            columns = _renamed(columns, node)
            sql += f" AS {_declared(name, columns)}"
        elif name != reference[-1]:
            sql += f" AS {quote(name)}"
        if moment := node.args.get("when"):
            kind = moment.text("kind").upper()
            value = self.value(moment.expression, Scope())
            if value.settle and not value.constant:
                value = convert(value, types.INT8 if kind == "VERSION" else types.TIMESTAMPTZ)
            written = moment.expression.sql("duckdb") if not moment.find(exp.Parameter) else value.sql
            sql += f" {moment.name.upper()} ({kind} => {written})"
        return sql, scope_of(name, exposed(name, columns))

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
            counter = f"unnest(generate_series(1, greatest({', '.join(f'len({value.sql})' for value in lists.values())})))"
        blank = (_alias(node) if len(columns) == 1 else "") or function
        columns = [Named(name or blank, value) for name, value in columns]
        if node.args.get("ordinality"):
            columns.append(Named("ordinality", Value(f"CAST({counter} AS BIGINT)", types.INT8)))
        return self._derived(node, f"SELECT {select_list(columns)}{source}", columns, function)


def select_list(columns: Sequence[Named]) -> str:
    """DuckDB needs at least one column."""
    names = distinct_names([column.name for column in columns])
    return ", ".join(f"{column.value.sql} AS {name}" for column, name in zip(columns, names, strict=True)) or "1"


def _fixed(sql: str, columns: Sequence[Named]) -> Query:
    """A query whose text is complete. If its columns are converted after all, that happens around it."""
    outer = exposed("query", columns)

    def write(final: Sequence[Named]) -> str:
        if all(ours.value.sql == theirs.value.sql for ours, theirs in zip(outer, final, strict=True)):
            return sql
        return f"SELECT {select_list(final)} FROM ({sql}) AS {_declared('query', columns)}"

    return Query(outer, write)


def _transposed(rows: Sequence[Sequence[Value]], complaint: str) -> list[tuple[Value, ...]]:
    if len({len(row) for row in rows}) > 1:
        raise StatementError(complaint, "42601")
    return list(zip(*rows, strict=True))


def _without_joins(node: exp.Expr) -> exp.Expr:
    return exp.Values(expressions=[row.copy() for row in node.expressions]) if node.args.get("joins") else node


def _alias(node: exp.Expr) -> str:
    alias = node.args.get("alias")
    return name_of(alias.this) if alias and alias.this else ""


def _renamed(columns: Sequence[Named], node: exp.Expr) -> list[Named]:
    given = alias.args.get("columns") or [] if (alias := node.args.get("alias")) else []
    if not all(isinstance(name, exp.Identifier) for name in given):
        raise unsupported("a list of columns with types")
    if len(given) > len(columns):
        raise StatementError(f'table "{_alias(node)}" has {len(columns)} columns but {len(given)} names', "42P10")
    return [*(Named(name_of(name), old.value) for name, old in zip(given, columns, strict=False)), *columns[len(given) :]]


def _declared(name: str, columns: Sequence[Named]) -> str:
    return f"{quote(name)}({', '.join(distinct_names([column.name for column in columns]))})"
