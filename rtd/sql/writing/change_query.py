"""The one query that works out what an UPDATE, DELETE, MERGE or ON CONFLICT does to each row.

It has up to three layers:

1. *Candidates.* The user's expressions are evaluated here, each once, with just the tables in scope that the user
   expects. One CASE picks a row's arm and gives that arm's values as a struct.
2. *Changes.* The values are put together with the old row, and rows that are hit twice are marked or dropped.
3. If keys may change, it is worked out which keys arrive, leave and collide. If the table has no key, the rows that
   stay as they are get added, because a revision of such a table replaces a whole range.

Its columns are named below. Those of the table are numbered, so that no name of a user's can clash with them.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from rtd.format.schema import TableSchema
from rtd.format.types import Field
from rtd.sql.names import folded, quote
from rtd.sql.statement import StatementError
from rtd.sql.writing.assignment import cast, cast_value, find_columns, find_name, fitted, inserted_columns
from rtd.sql.writing.constants import Bindings
from rtd.sql.writing.errors import RefusedError
from rtd.sql.writing.source import is_table
from rtd.sql.writing.syntax import Action, Arm, Assignment, Change, Insert, Match
from rtd.sql.writing.tokens import Kind, Token, Tokens, rewritten, spelled, words

TARGET = "rtd target"
"""The name under which the query is given the table's rows, or at least all that the statement can match."""
PROPOSED = "rtd proposed"
"""The name of the rows of an INSERT, each of which is the struct `excluded`."""

ACTION = "action"
"""An `Action`, or `KEEP` for a row of a table without a key that must be written again as it is."""
KEEP = "KEEP"
NEW = "new"
"""The row afterwards, as a struct. For a row that is deleted, it is the old one."""
OLD = "old"
"""The row before. Like `ARRIVES`, `LEAVES` and `COLLIDES`, it is there only if keys may change."""
ARRIVES = "arrives"
"""Whether the new key is none that the statement found, so that the table must not have it."""
LEAVES = "leaves"
"""Whether no row has the old key afterwards."""
COLLIDES = "collides"
"""Whether another row gets the same key."""
TWICE = "twice"
"""Whether the statement would change this row again."""
REPLACES = "replaces"
"""For a table without a key, whether the statement updates or deletes any row at all."""
SOURCE = "source"
"""The columns that begin so are the row's partners in the source's tables, or the row that an INSERT proposed."""

_EXCLUDED = f"{quote(PROPOSED)}.excluded"
_FOUND = f"{ACTION} IN ('UPDATE', 'DELETE')"
_WRITTEN = f"{ACTION} IN ('INSERT', 'UPDATE')"


class _Step(NamedTuple):
    """An arm in DuckDB's words."""

    action: Action
    match: Match
    condition: str
    values: list[str]
    slots: dict[str, str]
    """For each column that is set, the path to its value in the arm's struct."""


class ChangeQuery:
    """Builds the query for one statement and one schema. Call one of `of_change` and `of_upsert`, once."""

    def __init__(self, schema: TableSchema, alias: str, bindings: Bindings) -> None:
        self._schema = schema
        self._alias = quote(alias)
        self._bindings = bindings
        self._keys = [f"c{at}" for at, field in enumerate(schema.fields) if field.name in schema.primary_keys]
        self._steps: list[_Step] = []
        self._ctes: list[str] = []
        self._numbers_rows = False
        names = (f"rtd row {number}" for number in count())
        self._row = quote(next(name for name in names if not find_name(name, schema.by_name)))

    def of_change(self, change: Change, within: str) -> str:
        """`within` is the condition for the range that is replaced, if the table has no key."""
        self._steps = [self._step(arm) for arm in change.arms]
        target = quote(TARGET)
        self._numbers_rows = replaces_range(change, self._schema)
        if self._numbers_rows:
            numbered = f"SELECT *, row_number() OVER () AS {self._row} FROM {target} WHERE {within}"
            target = self._define("rtd range", numbered)
        target += f" AS {self._alias}"
        aliases = change.source_aliases if change.returning else ()
        identity = ", ".join(f"{OLD}.{key}" for key in self._keys or ["place"])
        if change.command == "MERGE":
            twice = f"{_FOUND} AND count(*) FILTER ({_FOUND}) OVER (PARTITION BY {identity}) > 1"
            candidates = self._merge_candidates(change, target, aliases)
            # DuckDB would move a WHERE below the join, and so evaluate the arms for rows that do not match.
            changes = self._changes(candidates, len(aliases), twice, f"QUALIFY {ACTION} <> 'NOTHING'")
        else:
            source = f", {spelled(change.source)}" if change.source else ""
            tables = f"{target}{source} WHERE {_condition(change.condition)}"
            # As in PostgreSQL, a row that has several partners is changed by any one of them.
            once = f"QUALIFY row_number() OVER (PARTITION BY {identity}) = 1" if source else ""
            changes = self._changes(
                self._candidates(Match.BOTH, tables, _rows_of(aliases)), len(aliases), "false", once
            )
        inserts = any(step.action is Action.INSERT for step in self._steps)
        return self._finished(changes, inserts)

    def of_upsert(self, insert: Insert, proposed: str) -> str:
        """`proposed` is a query for the INSERT's rows, with all of the table's columns."""
        assert insert.conflict
        fields = self._schema.fields
        keys = [quote(name) for name in self._schema.primary_keys]
        members = ", ".join(f"{quote(field.name)}: {quote(field.name)}" for field in fields)
        by_key = f"PARTITION BY {', '.join(f'excluded.{key}' for key in keys)}"
        # `excluded` is a struct and not a table, so that a bare name means the target's column.
        rows = (
            'SELECT excluded, "rtd place", '
            f'"rtd place" = min("rtd place") OVER ({by_key}) AS "rtd first", '
            f'"rtd place" < max("rtd place") OVER ({by_key}) AS "rtd followed" '
            f'FROM (SELECT {{{members}}} AS excluded, row_number() OVER () AS "rtd place" FROM ({proposed}))'
        )
        same_key = " AND ".join(f"{self._alias}.{key} = {_EXCLUDED}.{key}" for key in keys)
        tables = f"({rows}) AS {quote(PROPOSED)} LEFT JOIN {quote(TARGET)} AS {self._alias} ON {same_key}"
        is_new = f"{self._alias}.{keys[0]} IS NULL"
        values = [f"{_EXCLUDED}.{quote(field.name)}" for field in fields]
        slots = {field.name: f"v{at}" for at, field in enumerate(fields)}
        arm = insert.conflict.arm
        self._steps = [
            _Step(Action.INSERT, Match.BOTH, f'{is_new} AND {quote(PROPOSED)}."rtd first"', values, slots),
            _Step(Action.NOTHING, Match.BOTH, is_new, [], {}),
            self._step(_with_full_excluded(arm) if find_name("excluded", self._schema.by_name) else arm),
        ]
        updates = arm.action is Action.UPDATE
        twice = f"{ACTION} <> 'NOTHING' AND \"rtd followed\"" if updates else "false"
        also = f', {quote(PROPOSED)}."rtd place", {quote(PROPOSED)}."rtd followed"'
        candidates = self._candidates(Match.BOTH, tables, [_EXCLUDED], also)
        query = self._finished(self._changes(candidates, 1, twice, also=', "rtd place"'), inserts=False)
        return f'{query} ORDER BY "rtd place"' if insert.returning else query

    def _step(self, arm: Arm) -> _Step:
        assignments = arm.assignments
        if arm.values:
            fields = inserted_columns(self._schema, (), len(arm.values))
            assignments = tuple(Assignment((f.name,), value) for f, value in zip(fields, arm.values, strict=True))
        names = [name for assignment in assignments for name in assignment.columns]
        remaining = iter(find_columns(self._schema, names, "42701" if arm.action is Action.INSERT else "42601"))
        values = []
        slots = {}
        for at, assignment in enumerate(assignments):
            fields = [next(remaining) for _ in assignment.columns]
            if len(fields) == 1:
                values.append(cast_value(assignment.value, fields[0].type, self._bindings))
                slots[fields[0].name] = f"v{at}"
            else:
                values.append(_row_subquery(assignment.value, fields))
                slots |= {field.name: f"v{at}.v{part}" for part, field in enumerate(fields)}
        return _Step(arm.action, arm.match, _condition(arm.condition), values, slots)

    def _define(self, name: str, query: str) -> str:
        """Have a query run once, however often its rows are read."""
        self._ctes.append(f"{quote(name)} AS MATERIALIZED ({query})")
        return quote(name)

    def _merge_candidates(self, change: Change, target: str, aliases: Sequence[str]) -> str:
        source = spelled(change.source)
        if not is_table(change):
            source = f"{self._define('rtd source', f'SELECT * FROM {source}')} AS {quote(change.source_aliases[0])}"
        condition = _condition(change.condition)
        branches = {
            Match.BOTH: (f"{target} JOIN {source} ON {condition}", _rows_of(aliases)),
            Match.SOURCE_ONLY: (f"{source} ANTI JOIN {target} ON {condition}", _rows_of(aliases)),
            Match.TARGET_ONLY: (f"{target} ANTI JOIN {source} ON {condition}", ["NULL"] * len(aliases)),
        }
        used = {step.match for step in self._steps}
        selects = [self._candidates(match, *branch) for match, branch in branches.items() if match in used]
        # This has no rows, and gives their types to the columns that may be null in all others.
        selects.append(self._candidates(None, f"{target}, {source} WHERE false", _rows_of(aliases)))
        return " UNION ALL ".join(selects)

    def _candidates(self, match: Match | None, tables: str, sources: Sequence[str], also: str = "") -> str:
        members = [f"c{at}: {self._alias}.{quote(field.name)}" for at, field in enumerate(self._schema.fields)]
        members += [f"place: {self._alias}.{self._row}"] if self._numbers_rows else ["place: 0"]
        old = "NULL" if match is Match.SOURCE_ONLY else f"{{{', '.join(members)}}}"
        arms = [
            f"WHEN {step.condition} THEN {self._outcome(number)}"
            for number, step in enumerate(self._steps)
            if step.match is match
        ]
        outcome = f"CASE {' '.join(arms)} END" if arms else "NULL"
        partners = "".join(f', {source} AS "rtd source {at}"' for at, source in enumerate(sources))
        return f'SELECT {old} AS "rtd old", {outcome} AS "rtd outcome"{partners}{also} FROM {tables}'

    def _outcome(self, taken: int) -> str:
        members = [f"arm: {taken}", f"action: '{self._steps[taken].action}'"]
        for number, step in enumerate(self._steps):
            if step.values:
                members.append(f"a{number}: {_struct(step.values, 'v') if number == taken else 'NULL'}")
        return f"{{{', '.join(members)}}}"

    def _changes(self, candidates: str, source_count: int, twice: str, clause: str = "", also: str = "") -> str:
        named = (
            f'SELECT * EXCLUDE ("rtd old"), "rtd old" AS {OLD}, '
            f"coalesce(\"rtd outcome\".action, 'NOTHING') AS {ACTION} FROM ({candidates})"
        )
        new = _struct([self._new_value(at, field) for at, field in enumerate(self._schema.fields)], "c")
        sources = "".join(f', "rtd source {at}" AS {SOURCE}{at}' for at in range(source_count))
        return f"SELECT {ACTION}, {new} AS {NEW}, {OLD}, {twice} AS {TWICE}{sources}{also} FROM ({named}) {clause}"

    def _new_value(self, at: int, field: Field) -> str:
        arms = [
            f"WHEN {number} THEN " + fitted(f'"rtd outcome".a{number}.{step.slots[field.name]}', field.type)
            for number, step in enumerate(self._steps)
            if field.name in step.slots
        ]
        return f'CASE "rtd outcome".arm {" ".join(arms)} ELSE {OLD}.c{at} END' if arms else f"{OLD}.c{at}"

    def _finished(self, changes: str, inserts: bool) -> str:
        """`inserts` says whether rows are inserted whose keys the table may have."""
        updated = {name for step in self._steps if step.action is Action.UPDATE for name in step.slots}
        if self._numbers_rows:
            query = self._with_kept_rows(self._define("rtd changes", changes))
        elif self._keys and (inserts or updated.intersection(self._schema.primary_keys)):
            query = self._with_key_moves(self._define("rtd changes", changes))
        else:
            query = f"SELECT * EXCLUDE ({OLD}) FROM ({changes})"
        return f"WITH {', '.join(self._ctes)} {query}" if self._ctes else query

    def _with_kept_rows(self, changes: str) -> str:
        """If the statement finds no row, none is kept either, and the range stays as it is."""
        row = _struct([f"kept.{quote(field.name)}" for field in self._schema.fields], "c")
        found = f"SELECT {OLD}.place FROM {changes} WHERE {_FOUND}"
        return (
            f"SELECT * EXCLUDE ({OLD}), EXISTS ({found}) AS {REPLACES} FROM {changes} UNION ALL BY NAME "
            f"SELECT '{KEEP}' AS {ACTION}, {row} AS {NEW}, false AS {TWICE}, true AS {REPLACES} "
            f'FROM "rtd range" AS kept ANTI JOIN ({found}) AS found ON kept.{self._row} = found.place '
            f"WHERE EXISTS ({found})"
        )

    def _with_key_moves(self, changes: str) -> str:
        def lacks(condition: str, theirs: str, ours: str) -> str:
            same = " AND ".join(f"other.{theirs}.{key} = own.{ours}.{key}" for key in self._keys)
            return f"NOT EXISTS (SELECT 1 FROM {changes} AS other WHERE other.{condition} AND {same})"

        new_key = ", ".join(f"{NEW}.{key}" for key in self._keys)
        return (
            f"SELECT *, {_WRITTEN} AND {lacks(_FOUND, OLD, NEW)} AS {ARRIVES}, "
            f"{_FOUND} AND {lacks(_WRITTEN, NEW, OLD)} AS {LEAVES}, "
            f"{_WRITTEN} AND count(*) OVER (PARTITION BY {_WRITTEN}, {new_key}) > 1 AS {COLLIDES} "
            f"FROM {changes} AS own"
        )


def replaces_range(change: Change, schema: TableSchema) -> bool:
    """Whether rows may go that have no key to name them by."""
    return not schema.primary_keys and any(arm.action in (Action.UPDATE, Action.DELETE) for arm in change.arms)


def check_column_names(schema: TableSchema) -> None:
    if len(set(map(folded, schema.by_name))) < len(schema.fields):
        raise RefusedError("changing the rows of a table whose columns' names differ only in case")


def check_conflict_target(insert: Insert, table: str, schema: TableSchema) -> None:
    assert insert.conflict
    constraint = insert.conflict.constraint
    key_name = f"{table.partition('.')[2]}_pkey"
    if constraint is not None and (not schema.primary_keys or folded(constraint) != folded(key_name)):
        hint = f"; its primary key is called {key_name}" if schema.primary_keys else ""
        raise StatementError(f"table {table} has no constraint {constraint!r}{hint}", "42704")
    named = {field.name for field in find_columns(schema, dict.fromkeys(insert.conflict.columns))}
    if named and named != set(schema.primary_keys):
        key = f"is ({', '.join(schema.primary_keys)})" if schema.primary_keys else "does not exist"
        raise StatementError(f"ON CONFLICT must name the primary key of {table}, which {key}", "42P10")


def _with_full_excluded(arm: Arm) -> Arm:
    """Keep `excluded.n` from being taken for a member of the table's own column `excluded`."""

    def qualify(tokens: Tokens) -> Tokens:
        around = ["", *words(tokens), ""]
        return tuple(
            Token(Kind.WORD, _EXCLUDED, lead=" ")
            if folded(token.name or "") == "excluded" and around[at] != "." and around[at + 2] == "."
            else token
            for at, token in enumerate(tokens)
        )

    assignments = tuple(replace(item, value=rewritten(item.value, qualify)) for item in arm.assignments)
    return replace(arm, condition=rewritten(arm.condition, qualify), assignments=assignments)


def _condition(tokens: Tokens) -> str:
    return f"({spelled(tokens)})" if tokens else "true"


def _struct(values: Sequence[str], prefix: str) -> str:
    return "{" + ", ".join(f"{prefix}{at}: {value}" for at, value in enumerate(values)) + "}"


def _rows_of(aliases: Sequence[str]) -> list[str]:
    return [f"struct_pack(*COLUMNS({quote(alias)}.*))" for alias in aliases]


def _row_subquery(query: Tokens, fields: Sequence[Field]) -> str:
    """The one row of a subquery, as a struct. The UNION adds no row, and has DuckDB check the number of columns."""
    names = [f'"rtd value {at}"' for at in range(len(fields))]
    values = _struct([cast(name, field.type) for name, field in zip(names, fields, strict=True)], "v")
    nothing = f"SELECT {', '.join(['NULL'] * len(fields))} WHERE false"
    return f'(SELECT {values} FROM ({spelled(query)} UNION ALL {nothing}) AS "rtd values" ({", ".join(names)}))'
