"""Translating queries. Every name is resolved here by PostgreSQL's rules, and DuckDB gets it in full."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from sqlglot import exp

from rtd.pgwire import types
from rtd.pgwire.dialect.calls import direction, function_name
from rtd.pgwire.dialect.casts import convert, settled, unify
from rtd.pgwire.dialect.constants import Parameters
from rtd.pgwire.dialect.expressions import Query, members
from rtd.pgwire.dialect.operators import ordered
from rtd.pgwire.dialect.relations import Relations, declaration, name_of_cte, renamed, select_list
from rtd.pgwire.dialect.scope import Named, Outputs, Scope, exposed
from rtd.pgwire.dialect.tables import Tables
from rtd.pgwire.dialect.typed import DIGITS_MAX, LOOSE_SCALE, Value, allow, name_of, unsupported
from rtd.sql.names import quote
from rtd.sql.statement import StatementError

COLUMNS_MAX = 10_000
QUERIES_MAX = 10_000
"""The start of a recursive query is translated more than once, so nesting multiplies the work."""

_ENDINGS = ("with_", "order", "limit", "offset")
_GROUPINGS: dict[type, str] = {exp.Rollup: "ROLLUP", exp.Cube: "CUBE", exp.GroupingSets: "GROUPING SETS", exp.Tuple: ""}


class Queries(Relations):
    def __init__(self, parameters: Parameters, time_zone: str, tables: Tables) -> None:
        super().__init__(parameters, time_zone, tables)
        self._queries = 0

    def query(self, node: exp.Expr | None, outer: Scope) -> Query:
        if node is None:  # sqlglot leaves out a query that is missing.
            raise StatementError("syntax error: a query is missing", "42601")
        self._queries += 1
        if self._queries > QUERIES_MAX:
            raise StatementError(f"the statement has more than {QUERIES_MAX:,} queries within it", "54001")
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
            name = name_of(cte.args["alias"].this)
            is_recursive = clause.args.get("recursive") and isinstance(cte.this, exp.Union)
            sql, columns = self._recursive(name, cte, outer) if is_recursive else self.query(cte.this, outer).settled()
            columns = renamed(columns, cte)
            hint = {True: "MATERIALIZED ", False: "NOT MATERIALIZED "}.get(cte.args.get("materialized"), "")
            definitions.append(f"{declaration(name_of_cte(name), columns)} AS {hint}({sql})")
            outer = Scope(outer, ctes={name: columns})
        return f"WITH {'RECURSIVE ' if clause.args.get('recursive') else ''}{', '.join(definitions)} ", outer

    def _recursive(self, name: str, cte: exp.Expr, outer: Scope) -> tuple[str, list[Named]]:
        """The first branch gives the types. Its numerics are made wide, since later rounds may need more digits."""
        first = self.query(cte.this.this, self.with_clause(cte.this, outer)[1]).settled()[1]
        own = [Named(label, replace(value, precision=DIGITS_MAX)) for label, value in renamed(first, cte)]
        sql, columns = self.query(cte.this, Scope(outer, ctes={name: own})).settled()
        if all(ours.value.scale == theirs.value.scale for ours, theirs in zip(own, columns, strict=True)):
            return sql, columns
        loose = [Named(label, replace(value, scale=LOOSE_SCALE)) for label, value in own]
        return self.query(cte.this, Scope(outer, ctes={name: loose})).settled()

    def outputs(self, nodes: Sequence[exp.Expr], scope: Scope) -> list[Named]:
        columns: list[Named] = []
        for node in nodes:
            if isinstance(node, exp.Star):
                if not scope.relations:
                    raise StatementError("SELECT * with no tables specified is not valid", "42601")
                columns += scope.columns
            elif isinstance(node, exp.Column) and isinstance(node.this, exp.Star):
                columns += scope.required(name_of(node.args["table"])).columns
            elif isinstance(node, exp.Alias):
                columns.append(Named(name_of(node.args["alias"]), self.value(node.this, scope)))
            else:
                value = self.value(node, scope)
                columns.append(Named(_own_name(node, scope) if isinstance(node, exp.Column) else "?column?", value))
            if len(columns) > COLUMNS_MAX:
                raise StatementError(f"a query can have at most {COLUMNS_MAX:,} columns", "54011")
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
        rest = self.clause("HAVING", node.args.get("having"), scope)
        if windows := node.args.get("windows"):
            named = (f"{quote(name_of(window.this))} AS {self.window(window, scope)}" for window in windows)
            rest += f" WINDOW {', '.join(named)}"
        head, outputs = "SELECT ", Outputs(columns)
        if distinct := node.args.get("distinct"):
            keys = (members(on) or [on]) if (on := distinct.args.get("on")) else []
            head += (
                f"DISTINCT ON ({', '.join(self._sort_key(key, outputs, scope) for key in keys)}) "
                if on
                else "DISTINCT "
            )
        rest += self._ending(node, outputs, scope)
        if group := node.args.get("group"):
            tail += self._group(group, outputs, scope, head + select_list(columns) + rest)
        return Query(columns, lambda final: head + select_list(final) + tail + rest)

    def _group(self, node: exp.Expr, outputs: Outputs, scope: Scope, users: str) -> str:
        """A table's key stands for all of its columns, so those that the text `users` has are grouped too."""
        allow(node, "expressions")
        if node.args.get("all") is False:
            raise unsupported("GROUP BY DISTINCT")
        keys = [self._group_key(key, outputs, scope) for key in node.expressions]
        grouped = {outputs.values[int(key) - 1].sql if key.isdigit() else key for key in keys}
        for relation in scope.relations:
            own = {name: value.sql for name, value in relation.columns}
            if relation.keys and {own.get(name) for name in relation.keys} <= grouped:
                keys += [sql for sql in own.values() if sql in users and sql not in grouped]
        return f" GROUP BY {', '.join(keys)}"

    def _ending(self, node: exp.Expr, outputs: Outputs, scope: Scope) -> str:
        sql = ""
        if order := node.args.get("order"):
            keys = [self._sort_key(key.this, outputs, scope, ordered) for key in order.expressions]
            distinct = node.args.get("distinct")
            if isinstance(distinct, exp.Distinct) and not distinct.args.get("on") and not all(map(str.isdigit, keys)):
                raise StatementError("for SELECT DISTINCT, ORDER BY expressions must appear in select list", "42P10")
            sql += (
                f" ORDER BY {', '.join(key + direction(of) for key, of in zip(keys, order.expressions, strict=True))}"
            )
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

    def _position(self, node: exp.Expr, outputs: Outputs) -> int | None:
        """Which of the result's columns a number or a bare name means."""
        if isinstance(node, exp.Literal):
            if node.is_string or not node.name.isdigit():
                raise StatementError("non-integer constant in ORDER BY or GROUP BY", "42601")
            if not 1 <= int(node.name) <= len(outputs.values):
                raise StatementError(f"position {node.name} is not in select list", "42P10")
            return int(node.name)
        if isinstance(node, exp.Column) and not node.table:
            return outputs.position_of_name(name_of(node.this))
        return None

    def _sort_key(
        self, node: exp.Expr, outputs: Outputs, scope: Scope, checked: Callable[[Value], Value] = settled
    ) -> str:
        node = node.this if isinstance(node, exp.Paren) else node
        if position := self._position(node, outputs):
            if not outputs.values[position - 1].settle:
                checked(outputs.values[position - 1])
            return str(position)
        sql = checked(self.value(node, scope)).sql
        return str(outputs.position_of_sql(sql) or (f"({sql} + 0)" if sql.isdigit() else sql))

    def _group_key(self, node: exp.Expr, outputs: Outputs, scope: Scope) -> str:
        word = _GROUPINGS.get(type(node), {"rollup": "ROLLUP", "cube": "CUBE"}.get(function_name(node)))
        if word is not None:
            return f"{word}({', '.join(self._group_key(key, outputs, scope) for key in node.expressions)})"
        node = node.this if isinstance(node, exp.Paren) else node
        is_input = isinstance(node, exp.Column) and not node.table and scope.find(name_of(node.this))
        position = None if is_input else self._position(node, outputs)
        return str(position) if position else settled(self.value(node, scope)).sql

    def _ended(self, node: exp.Expr, body: Query, outer: Scope) -> Query:
        """The ORDER BY and LIMIT of anything but a SELECT."""
        if not (ending := self._ending(node, Outputs(body.columns), Scope(outer))):
            return body
        return Query(body.columns, lambda final: f"SELECT * FROM ({body.write(final)}){ending}")

    def _compound(self, node: exp.Expr, outer: Scope) -> Query:
        if isinstance(node, exp.Subquery):
            allow(node, "this", "alias", *_ENDINGS)
            return self.query(node.this, outer)
        if isinstance(node, exp.Values):
            allow(node, "expressions", "alias", *_ENDINGS)
            rows = [self.values(row.expressions, outer) for row in node.expressions]
            by_column = [
                unify(column, "VALUES") for column in _transposed(rows, "VALUES lists must all be the same length")
            ]
            columns = [Named(f"column{number}", column[0]) for number, column in enumerate(by_column, start=1)]
            text = ", ".join(f"({', '.join(value.sql for value in row)})" for row in zip(*by_column, strict=True))
            return _fixed(f"SELECT * FROM (VALUES {text}) AS {declaration('values', columns)}", columns)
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


def _own_name(node: exp.Column, scope: Scope) -> str:
    """A column keeps the case that its table has."""
    name = name_of(node.this)
    if node.table:
        relation = scope.relation(name_of(node.args["table"]))
        found = relation.find(name) if relation else None
    else:
        found = scope.column(name)
    return found.name if found else name


def _fixed(sql: str, columns: Sequence[Named]) -> Query:
    """A query whose text is complete. If its columns are converted after all, that happens around it."""
    outer = exposed("query", columns)

    def write(final: Sequence[Named]) -> str:
        if all(ours.value.sql == theirs.value.sql for ours, theirs in zip(outer, final, strict=True)):
            return sql
        return f"SELECT {select_list(final)} FROM ({sql}) AS {declaration('query', columns)}"

    return Query(outer, write)


def _transposed(rows: Sequence[Sequence[Value]], complaint: str) -> list[tuple[Value, ...]]:
    if len({len(row) for row in rows}) > 1:
        raise StatementError(complaint, "42601")
    return list(zip(*rows, strict=True))
