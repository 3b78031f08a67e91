"""Parsing INSERT, UPDATE, DELETE and MERGE as far as their clauses."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

from rtd.sql.names import folded
from rtd.sql.statement import Reference, StatementError
from rtd.sql.writing.errors import RefusedError, syntax_error
from rtd.sql.writing.syntax import Action, Arm, Assignment, Change, Conflict, Insert, Match
from rtd.sql.writing.tokens import Reader, Token, Tokens, rewritten, split, words

ROW_COMMANDS = ("INSERT", "UPDATE", "DELETE", "MERGE")

_QUERY_WORDS = ("SELECT", "WITH", "VALUES", "FROM", "TABLE")
_AFTER_TARGET = (*_QUERY_WORDS, "SET", "USING", "WHERE", "RETURNING", "DEFAULT", "BY", "OVERRIDING")
_JOIN_WORDS = ("INNER", "LEFT", "RIGHT", "FULL", "OUTER", "CROSS", "NATURAL", "ASOF", "POSITIONAL")
_SET_OPERATORS = ("UNION", "INTERSECT", "EXCEPT")
_CLAUSES = (*_SET_OPERATORS, "WHERE", "GROUP BY", "HAVING", "QUALIFY", "ORDER BY", "LIMIT", "OFFSET")
_GIVING_ROWS = ("unnest", "unlist", "generate_subscripts", "regexp_split_to_table")
_MATCHES = {
    "MATCHED": Match.BOTH,
    "NOT MATCHED BY SOURCE": Match.TARGET_ONLY,
    "NOT MATCHED BY TARGET": Match.SOURCE_ONLY,
    "NOT MATCHED": Match.SOURCE_ONLY,
}


def command_position(tokens: Tokens) -> int | None:
    """Where INSERT, UPDATE, DELETE or MERGE stands, if the statement is one of them."""
    found = words(tokens)
    if found[0] != "WITH":
        return 0 if found[0] in ROW_COMMANDS else None
    for at in range(3, len(found)):
        if found[at - 2] in ("AS", "MATERIALIZED") and found[at - 1] == "(" and found[at] != ",":
            return at if found[at] in ROW_COMMANDS else None
    return None


def parse_rows(tokens: Tokens, start: int) -> Insert | Change:
    """`start` is the position of the command."""
    ctes = tokens[:start]
    reader = Reader(tokens[start:])
    if variant := reader.accept("INSERT OR REPLACE", "INSERT OR IGNORE", "INSERT OVERWRITE"):
        raise RefusedError(variant, "use ON CONFLICT or MERGE")
    command = reader.expect("INSERT INTO", "UPDATE", "DELETE FROM", "MERGE INTO").split()[0]
    reader.accept("ONLY")
    table = reader.reference()
    has_alias = reader.accept("AS") or (reader.peek().name and not reader.sees(*_AFTER_TARGET))
    alias = reader.name() if has_alias else table[-1]
    rest = reader.until() if not reader.is_done else ()
    if len(table) == 2 and not has_alias:
        rest = rewritten(rest, partial(_without_database, table))
    reader = Reader(rest)
    if command == "INSERT":
        return _insert(reader, ctes, table, alias)
    source, condition, arms = {"UPDATE": _update, "DELETE": _delete, "MERGE": _merge}[command](reader)
    returning = _returning(reader)
    return Change(
        command=command,
        ctes=ctes,
        table=table,
        alias=alias,
        returning=returning,
        source=source,
        source_aliases=_aliases(source) if source and (returning or command == "MERGE") else (),
        condition=condition,
        arms=arms,
    )


def _without_database(table: Reference, tokens: Tokens) -> Tokens:
    """In queries the target has an alias, so `shop.orders.id` must become `orders.id`."""
    prefix = [folded(table[0]), ".", folded(table[1]), "."]
    kept: list[Token] = []
    for token in tokens:
        kept.append(token)
        if token.word == "." and [folded(part.name or part.word) for part in kept[-4:]] == prefix:
            kept[-4:] = [kept[-2]._replace(lead=" "), token]
    return tuple(kept)


def _insert(reader: Reader, ctes: Tokens, table: Reference, alias: str) -> Insert:
    by_name = reader.accept("BY NAME", "BY POSITION") == "BY NAME"
    columns = _insert_columns(reader)
    rows: tuple[tuple[Tokens, ...], ...] = ((),)
    query: Tokens = ()
    if not reader.accept("DEFAULT VALUES"):
        query = reader.until("ON CONFLICT", "RETURNING")
        rows = _rows(query)
    if by_name and (rows or columns):
        raise syntax_error("BY NAME takes a SELECT, and no list of columns")
    conflict = _conflict(reader) if reader.accept("ON CONFLICT") else None
    if conflict and conflict.arm.action is Action.UPDATE and folded(alias) == "excluded":
        raise StatementError("in ON CONFLICT, excluded is the proposed row; give the table another alias", "42712")
    return Insert(
        command="INSERT",
        ctes=ctes,
        table=table,
        alias=alias,
        returning=_returning(reader),
        columns=columns,
        by_name=by_name,
        rows=rows,
        query=() if rows else query,
        conflict=conflict,
    )


def _insert_columns(reader: Reader) -> tuple[str, ...]:
    inner = reader.peek().inner
    is_query = len(inner) > 1 and inner[0].word in _QUERY_WORDS and inner[1].word != ","
    columns = reader.names() if inner and inner[0].name and not is_query else ()
    if reader.sees("OVERRIDING"):
        raise RefusedError("OVERRIDING", "no column is generated")
    return columns


def _rows(query: Tokens) -> tuple[tuple[Tokens, ...], ...]:
    """The cells of a query that is nothing but VALUES. Any other has none."""
    if query[0].word != "VALUES" or set(words(query[1::2])) != {"("} or set(words(query[2::2])) - {","}:
        return ()
    rows = tuple(tuple(split(group.inner)) for group in query[1::2])
    if len(set(map(len, rows))) > 1:
        raise syntax_error("the rows of VALUES must all have the same length")
    return rows


def _conflict(reader: Reader) -> Conflict:
    constraint = reader.name() if reader.accept("ON CONSTRAINT") else None
    columns = reader.names() if constraint is None and reader.sees("(") else ()
    if reader.sees("WHERE"):
        raise RefusedError("a WHERE before DO in ON CONFLICT", "there are no partial indexes")
    if reader.expect("DO NOTHING", "DO UPDATE SET") == "DO NOTHING":
        return Conflict(Arm(Action.NOTHING), columns, constraint)
    if not columns and constraint is None:
        raise syntax_error("ON CONFLICT DO UPDATE needs the key's columns, as in ON CONFLICT (id) DO UPDATE")
    assignments = _assignments(reader.until("WHERE", "RETURNING"))
    return Conflict(Arm(Action.UPDATE, condition=_where(reader), assignments=assignments), columns, constraint)


def _update(reader: Reader) -> tuple[Tokens, Tokens, tuple[Arm, ...]]:
    reader.expect("SET")
    assignments = _assignments(reader.until("FROM", "WHERE", "RETURNING"))
    source = reader.until(*_CLAUSES, "RETURNING") if reader.accept("FROM") else ()
    return source, _where(reader), (Arm(Action.UPDATE, assignments=assignments),)


def _delete(reader: Reader) -> tuple[Tokens, Tokens, tuple[Arm, ...]]:
    source = reader.until(*_CLAUSES, "RETURNING") if reader.accept("USING") else ()
    return source, _where(reader), (Arm(Action.DELETE),)


def _merge(reader: Reader) -> tuple[Tokens, Tokens, tuple[Arm, ...]]:
    reader.expect("USING")
    source = reader.until("ON", "WHEN", *_CLAUSES)
    if {"JOIN", ","}.intersection(words(source)):
        raise RefusedError("a join as the source of a MERGE", "put it in a subquery")
    reader.expect("ON")
    condition = reader.until("WHEN")
    arms: list[Arm] = []
    while not arms or reader.sees("WHEN"):
        reader.expect("WHEN")
        match = _MATCHES[reader.expect(*_MATCHES)]
        if any(arm.match is match and not arm.condition for arm in arms):
            raise syntax_error("a WHEN follows one of its kind that has no condition, and so is never reached")
        also = reader.until("THEN") if reader.accept("AND") else ()
        reader.expect("THEN")
        _check_scalar(also, "WHEN")
        arms.append(replace(_merge_action(reader, match), match=match, condition=also))
    return source, condition, tuple(arms)


def _merge_action(reader: Reader, match: Match) -> Arm:
    actions = ("INSERT",) if match is Match.SOURCE_ONLY else ("UPDATE SET", "DELETE")
    match reader.expect(*actions, "DO NOTHING"):
        case "UPDATE SET":
            return Arm(Action.UPDATE, assignments=_assignments(reader.until("WHEN", "RETURNING")))
        case "DELETE":
            return Arm(Action.DELETE)
        case "DO NOTHING":
            return Arm(Action.NOTHING)
    columns = _insert_columns(reader)
    values = split(reader.group()) if reader.expect("VALUES", "DEFAULT VALUES") == "VALUES" else []
    for value in values:
        _check_scalar(value, "VALUES")
    if columns:
        return Arm(Action.INSERT, assignments=_paired(columns, values))
    return Arm(Action.INSERT, values=tuple(values))


def _assignments(tokens: Tokens) -> tuple[Assignment, ...]:
    assignments: list[Assignment] = []
    for item in split(tokens):
        _check_scalar(item[1:], "SET")
        reader = Reader(item)
        is_list = reader.sees("(")
        columns = reader.names() if is_list else (reader.name(),)
        if reader.sees(".", "["):
            raise RefusedError(f"setting a part of {columns[0]}", "set a whole column, named without its table")
        reader.expect("=")
        if not is_list:
            assignments.append(Assignment(columns, reader.until()))
            continue
        reader.accept("ROW")
        group = reader.peek()
        inner = reader.group()
        reader.end()
        if inner and inner[0].word in _QUERY_WORDS:
            assignments.append(Assignment(columns, (group,)))
        else:
            assignments.extend(_paired(columns, split(inner)))
    return tuple(assignments)


def _paired(columns: tuple[str, ...], values: list[Tokens]) -> tuple[Assignment, ...]:
    if len(columns) != len(values):
        raise syntax_error(f"{len(values)} values are given for {len(columns)} columns")
    return tuple(Assignment((column,), value) for column, value in zip(columns, values, strict=True))


def _where(reader: Reader) -> Tokens:
    if reader.sees("WHERE CURRENT OF"):
        raise RefusedError("WHERE CURRENT OF")
    condition = reader.until("RETURNING") if reader.accept("WHERE") else ()
    _check_scalar(condition, "WHERE")
    return condition


def _returning(reader: Reader) -> tuple[Tokens, ...]:
    """This ends the statement."""
    items = split(reader.until("FROM", *_SET_OPERATORS)) if reader.accept("RETURNING") else []
    reader.end()
    if items and items[0][0].word in ("DISTINCT", "ALL"):
        raise syntax_error(f"RETURNING takes no {items[0][0].word}")
    for item in items:
        _check_scalar(item, "RETURNING")
    return tuple(items)


def _check_scalar(expression: Tokens, clause: str) -> None:
    """Refuse what only a SELECT list may have. A clause ends up in one, where DuckDB would take it."""
    if expression and (expression[0].word in _QUERY_WORDS or "SELECT" in words(expression)):
        return
    for before, token in pairwise(expression):
        if token.word == "OVER" and before.word == "(":
            raise StatementError(f"{clause} cannot have a window function, except in a subquery", "42P20")
        name = folded(before.name or "") if token.word == "(" else None
        if name in _GIVING_ROWS or (name == "columns" and clause in ("SET", "VALUES")):
            raise RefusedError(f"{name}() in {clause}", "put it in a subquery")
    for token in expression:
        _check_scalar(token.inner, clause)


def _aliases(source: Tokens) -> tuple[str, ...]:
    """The name by which expressions know each table of a FROM clause."""
    aliases = []
    for item in (item for joined in split(source) for item in split(joined, "JOIN")):
        reader = Reader(item)
        reader.accept("LATERAL")
        alias = None if reader.sees("(") else reader.reference()[-1]
        reader.accept("(")
        reader.accept("AT (", "WITH ORDINALITY")
        if reader.accept("AS") or (reader.peek().name and not reader.sees("ON", "USING", *_JOIN_WORDS)):
            alias = reader.name()
        if alias is None:
            raise syntax_error("a subquery that is a statement's source needs an alias")
        aliases.append(alias)
    return tuple(aliases)
