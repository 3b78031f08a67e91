"""Translating INSERT, UPDATE, DELETE and MERGE. What goes into a column takes that column's type."""

import re
from collections.abc import Callable, Mapping, Sequence

from sqlglot import exp

from rtd.format.types import DataType
from rtd.pgwire.dialect.casts import assign, convert, settled
from rtd.pgwire.dialect.expressions import members
from rtd.pgwire.dialect.nested import from_json
from rtd.pgwire.dialect.queries import Queries
from rtd.pgwire.dialect.relations import declaration, select_list
from rtd.pgwire.dialect.scope import Named, Scope, distinct_names, exposed, no_column, scope_of
from rtd.pgwire.dialect.tables import source_of
from rtd.pgwire.dialect.typed import JSONS, NUMBERS, OPAQUE, TEXTS, UNKNOWN, Value, allow, name_of, unsupported
from rtd.pgwire.types import JSON, TIMETZ, Column
from rtd.sql.names import quote
from rtd.sql.statement import StatementError

_PLAIN = re.compile(r"[0-9]{1,19}(\.[0-9]{1,18})?")


class Changes(Queries):
    _stored: Mapping[str, DataType]
    """The types in which the target table keeps its columns."""

    def statement(self, node: exp.Expr) -> tuple[str, list[Named] | None]:
        """The text, and the columns of the result if there is one."""
        if isinstance(node, exp.Query | exp.Values):
            return _sendable(*self.query(node, Scope()).settled())
        methods = {"insert": self._insert, "update": self._update, "delete": self._delete, "merge": self._merge}
        if node.key not in methods:
            raise StatementError(f'syntax error at or near "{node.sql("postgres")[:40]}"', "42601")
        prefix, outer = self.with_clause(node, Scope())
        table = node.this.this if isinstance(node.this, exp.Schema) else node.this
        if not isinstance(table, exp.Table) or not isinstance(table.this, exp.Identifier) or table.args.get("joins"):
            raise StatementError(f"syntax error: {node.key.upper()} needs the name of one table", "42601")
        target, own = self.table(_without_column_names(table), Scope())
        self._stored = {field.name: field.type for field in self._tables[source_of(table)].fields}
        sql, scope = methods[node.key](node, target, Scope(outer, own.relations, own.columns))
        if not (returning := node.args.get("returning")):
            return prefix + sql, None
        allow(returning, "expressions")
        columns = [Named(name, settled(value)) for name, value in self.outputs(returning.expressions, scope)]
        return f"{prefix}{sql} RETURNING {select_list(columns)}", columns

    def _insert(self, node: exp.Expr, target: str, scope: Scope) -> tuple[str, Scope]:
        allow(node, "this", "expression", "default", "conflict", "returning", "with_")
        names = node.this.expressions if isinstance(node.this, exp.Schema) else _column_names(node.this)
        columns = [_target(name, scope) for name in names] or scope.columns
        outer, source = Scope(scope.parent), node.args.get("expression")
        if node.args.get("default"):
            sql = "DEFAULT VALUES"
        elif source is None:
            raise StatementError("syntax error: INSERT needs VALUES or a query", "42601")
        elif isinstance(source, exp.Values) and not any(map(source.args.get, ("order", "limit", "offset", "with_"))):
            allow(source, "expressions")
            sql = self._rows([row.expressions for row in source.expressions], columns, bool(names), outer, self._cell)
        else:
            sql = self._selected(source, columns, bool(names), outer)
        if conflict := node.args.get("conflict"):
            sql += self._conflict(conflict, scope)
        return f"INSERT INTO {target} {sql}", scope

    def _rows(
        self,
        rows: Sequence[Sequence[exp.Expr]],
        columns: Sequence[Named],
        are_named: bool,
        scope: Scope,
        write: Callable[[exp.Expr, Column, Scope], str],
    ) -> str:
        if len({len(row) for row in rows}) > 1:
            raise StatementError("VALUES lists must all be the same length", "42601")
        targets = _filled(columns, len(rows[0]), are_named)
        texts = (", ".join(map(write, row, targets, [scope] * len(row))) for row in rows)
        return f"{_column_list(targets)} VALUES {', '.join(f'({text})' for text in texts)}"

    def _selected(self, node: exp.Expr, columns: Sequence[Named], are_named: bool, scope: Scope) -> str:
        query = self.query(node, scope)
        targets = _filled(columns, len(query.columns), are_named)
        typed = [
            Named(name, self._converted(value, target) if value.settle else value)
            for (name, value), target in zip(query.columns, targets, strict=True)
        ]
        inner = exposed("rows", typed)
        final = [
            Named(name, self._converted(value, target)) for (name, value), target in zip(inner, targets, strict=True)
        ]
        names = ", ".join(distinct_names([column.name for column in typed]))
        return f'{_column_list(targets)} SELECT {select_list(final)} FROM ({query.write(typed)}) AS "rows"({names})'

    def _cell(self, node: exp.Expr, target: Column, scope: Scope) -> str:
        """An INSERT reads the JSON of its VALUES a column at a time, which is far quicker than `from_json`."""
        if target.type is not OPAQUE or _is_default(node):
            return self._assigned(node, target, scope)
        value = self.value(node, scope)
        return f"CAST({convert(value, JSON).sql} AS JSON)" if _is_json(value) else value.sql

    def _assigned(self, node: exp.Expr, target: Column, scope: Scope) -> str:
        if (
            isinstance(node, exp.Literal)
            and not node.is_string
            and target.type in NUMBERS
            and _PLAIN.fullmatch(node.name)
        ):
            return node.name  # The column rounds it as a cast would, and a long VALUES stays short.
        if _is_default(node):
            return "DEFAULT"
        return self._converted(self.value(node, scope), target).sql

    def _conflict(self, node: exp.Expr, scope: Scope) -> str:
        allow(node, "conflict_keys", "constraint", "index_predicate", "action", "expressions", "where")
        sql = " ON CONFLICT"
        if constraint := node.args.get("constraint"):
            sql += f" ON CONSTRAINT {quote(name_of(constraint))}"
        if keys := node.args.get("conflict_keys"):
            names = (_target(key.this if isinstance(key, exp.Ordered) else key, scope).name for key in keys)
            sql += f" ({', '.join(map(quote, names))}){self.clause('WHERE', node.args.get('index_predicate'), scope)}"
        if not node.expressions:
            return f"{sql} DO NOTHING"
        both = scope.beside(scope_of("excluded", exposed("excluded", scope.columns)))
        changes = self._assignments(node.expressions, scope, both)
        return f"{sql} DO UPDATE SET {changes}{self.clause('WHERE', node.args.get('where'), both)}"

    def _assignments(self, nodes: Sequence[exp.Expr], own: Scope, scope: Scope) -> str:
        pairs = []
        for node in nodes:
            if not isinstance(node, exp.EQ):
                raise StatementError("syntax error: SET needs a column, =, and a value", "42601")
            names = members(node.this) or ([node.this.this] if isinstance(node.this, exp.Paren) else None)
            targets = _filled([_target(name, own) for name in names or [node.this]], len(names or [node]), True)
            if names and isinstance(node.expression, exp.Subquery):
                pairs.append(f"{_column_list(targets)} = {self._from_one_row(node.expression, targets, scope)}")
                continue
            sources = (members(node.expression) if names else None) or [node.expression]
            if len(sources) != len(targets):
                raise StatementError("number of columns does not match number of values", "42601")
            texts = map(self._assigned, sources, targets, [scope] * len(sources))
            pairs += [f"{quote(target.name)} = {text}" for target, text in zip(targets, texts, strict=True)]
        return ", ".join(pairs)

    def _from_one_row(self, node: exp.Expr, targets: Sequence[Column], scope: Scope) -> str:
        """One subquery for all of the columns, since it might give another row if it were run again."""
        sql, columns = self.query(node, scope).settled()
        if len(columns) != len(targets):
            raise StatementError("number of columns does not match number of values", "42601")
        pairs = zip(exposed("row", columns), targets, strict=True)
        values = ", ".join(self._converted(column.value, target).sql for column, target in pairs)
        return f'(SELECT {values} FROM ({sql}) AS "row")'

    def _others(self, word: str, nodes: Sequence[exp.Expr], own: Scope) -> tuple[str, Scope]:
        """The tables that a statement reads besides its target."""
        if not nodes:
            return "", own
        joins = [exp.Join(this=node.copy()) for node in nodes[1:]]
        sql, scope = self.from_items(nodes[0], joins, Scope(own.parent))
        return f" {word} {sql}", own.beside(scope)

    def _update(self, node: exp.Expr, target: str, own: Scope) -> tuple[str, Scope]:
        allow(node, "this", "expressions", "from_", "where", "returning", "with_")
        others, scope = self._others("FROM", [source.this] if (source := node.args.get("from_")) else [], own)
        where = self.clause("WHERE", node.args.get("where"), scope)
        return f"UPDATE {target} SET {self._assignments(node.expressions, own, scope)}{others}{where}", scope

    def _delete(self, node: exp.Expr, target: str, own: Scope) -> tuple[str, Scope]:
        allow(node, "this", "using", "where", "returning", "with_")
        others, scope = self._others("USING", node.args.get("using") or [], own)
        return f"DELETE FROM {target}{others}{self.clause('WHERE', node.args.get('where'), scope)}", scope

    def _merge(self, node: exp.Expr, target: str, own: Scope) -> tuple[str, Scope]:
        allow(node, "this", "using", "on", "whens", "returning", "with_")
        if not node.args.get("on"):
            raise StatementError("syntax error: MERGE needs ON", "42601")
        source, theirs = self.from_items(node.args["using"], [], Scope(own.parent))
        both = own.beside(theirs)
        sql = f"MERGE INTO {target} USING {source} ON {self.condition(node.args['on'], both)}"
        for when in node.args["whens"].expressions:
            case, scope = "MATCHED", both
            if not when.args["matched"]:
                case, scope = ("NOT MATCHED BY SOURCE", own) if when.args.get("source") else ("NOT MATCHED", theirs)
            condition = f" AND {self.condition(test, scope)}" if (test := when.args.get("condition")) else ""
            sql += f" WHEN {case}{condition} THEN {self._action(when.args['then'], own, scope)}"
        return sql, theirs.beside(own)  # In RETURNING *, the source's columns come first.

    def _action(self, node: exp.Expr, own: Scope, scope: Scope) -> str:
        if isinstance(node, exp.Var):
            return node.name.upper()
        allow(node, "this", "expression", "expressions")
        if isinstance(node, exp.Update):
            return f"UPDATE SET {self._assignments(node.expressions, own, scope)}"
        names = node.this.expressions if node.this else []
        if not node.expression:
            if [name.name.lower() for name in names] != ["default"]:
                raise StatementError("syntax error: INSERT needs VALUES", "42601")
            return "INSERT DEFAULT VALUES"
        columns = [_target(name, own) for name in names] or own.columns
        return f"INSERT {self._rows([node.expression.expressions], columns, bool(names), scope, self._assigned)}"

    def _converted(self, value: Value, target: Column) -> Value:
        """A map or a struct is given as JSON, which is also how it is read."""
        if target.type is not OPAQUE:
            return assign(value, target)
        return from_json(value, self._stored[target.name]) if _is_json(value) else value


def _is_json(value: Value) -> bool:
    return value.sql != "NULL" and value.type in (UNKNOWN, *TEXTS, *JSONS)


def _is_default(node: exp.Expr) -> bool:
    word = node.this if isinstance(node, exp.Column) and not node.table else node
    return isinstance(word, exp.Var | exp.Identifier) and not word.args.get("quoted") and word.name.lower() == "default"


def _sendable(sql: str, columns: list[Named]) -> tuple[str, list[Named]]:
    """Arrow has no time with a zone, so those leave DuckDB as text."""
    if all(value.type is not TIMETZ for _, value in columns):
        return sql, columns
    final = [
        Named(name, value.as_sql(f"CAST({value.sql} AS VARCHAR)") if value.type is TIMETZ else value)
        for name, value in exposed("query", columns)
    ]
    return f"SELECT {select_list(final)} FROM ({sql}) AS {declaration('query', columns)}", final


def _target(node: exp.Expr, scope: Scope) -> Named:
    if isinstance(node, exp.Column) and not node.table:
        node = node.this
    if not isinstance(node, exp.Identifier):
        raise unsupported(f"{node.sql('postgres')[:80]} in the place of a column's name")
    if (column := scope.find(name_of(node))) is None:
        raise no_column(name_of(node))
    return column


def _filled(columns: Sequence[Named], count: int, are_named: bool) -> list[Column]:
    """The columns that so many values go into."""
    if count > len(columns):
        raise StatementError("INSERT has more expressions than target columns", "42601")
    if count < len(columns) and are_named:
        raise StatementError("INSERT has more target columns than expressions", "42601")
    return [Column(name, value.type, value.modifier) for name, value in columns[:count]]


def _column_list(columns: Sequence[Column]) -> str:
    return f"({', '.join(quote(column.name) for column in columns)})"


def _column_names(table: exp.Expr) -> list[exp.Expr]:
    """sqlglot may take the columns in `INSERT INTO t AS x (a, b)` for a part of the alias."""
    return list(alias.columns) if (alias := table.args.get("alias")) else []


def _without_column_names(table: exp.Expr) -> exp.Expr:
    if not _column_names(table):
        return table
    bare = table.copy()
    bare.args["alias"].set("columns", None)
    return bare
