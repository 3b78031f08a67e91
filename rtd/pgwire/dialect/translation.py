"""One statement, from its text to a `Translation`, and the cache of those.

1. Parse the text, and name its outputs.
2. Let the catalog replace its functions.
3. Look up the columns of the tables that it names.
4. Write it in DuckDB's dialect, which gives the types of its parameters and its result.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from cachetools import LRUCache
from sqlglot import exp
from sqlglot.tokenizer_core import Token

from rtd.pgwire import catalog
from rtd.pgwire.context import Context
from rtd.pgwire.dialect import definitions
from rtd.pgwire.dialect.changes import Changes
from rtd.pgwire.dialect.constants import Parameters, is_read_by_the_clock, shape_of
from rtd.pgwire.dialect.naming import name_outputs
from rtd.pgwire.dialect.parser import parse
from rtd.pgwire.dialect.tables import Tables, look_up, sources_in
from rtd.pgwire.dialect.tokens import tokenize
from rtd.pgwire.dialect.typed import OPAQUE, unsupported
from rtd.pgwire.types import TEXT, Column, PgType, column_of
from rtd.sql import Caller, Statement
from rtd.sql.statement import StatementError
from rtd.units import KIB, MIB

T = TypeVar("T")

STATEMENT_LENGTH_MAX = 2 * MIB
CACHE_BYTES_MAX = 16 * MIB
_INLINE_LENGTH_MAX = 500
_INLINE_PARENTHESES_MAX = 4
_UNRESERVED_LENGTH_MAX = 16 * KIB
_TREE_BYTES_PER_CHARACTER = 100
_BYTES_PER_ITEM = 200
_STARTS = ("select", "with", "values", "table", "(", "insert", "update", "delete", "merge")
_EXPLAIN_OPTION = re.compile(
    r"[\s(]*+(analy[sz]e|buffers|costs|format|generic_plan|settings|summary|timing|verbose|wal)\b", re.IGNORECASE
)
_OTHER_COMMANDS = (
    "analyze call checkpoint cluster do grant import listen load lock notify reassign refresh reindex revoke "
    "security vacuum"
)


@dataclass(frozen=True)
class Translation:
    """A statement in DuckDB's dialect, which holds as long as `tables` does and as its parameters allow."""

    sql: str
    used: Sequence[int]
    """The positions of the values that `sql` takes."""
    parameters: Sequence[PgType]
    columns: Sequence[Column] | None
    tables: Tables
    shaped: Sequence[int]
    read: Sequence[int]
    is_lasting: bool
    """It is not if the catalog or the clock has put something of this moment into it."""
    is_explained: bool = False
    """Whether the plan of `sql` is asked for, and not its rows."""

    def statement(self, values: Sequence[object]) -> Statement:
        return Statement(self.sql, [values[at] if values else None for at in self.used])

    def variant(self, values: Sequence[object]) -> Hashable:
        """What of these values the text depends on."""
        return tuple(shape_of(values[at]) for at in self.shaped), tuple(values[at] for at in self.read)


@dataclass(frozen=True)
class _Parsed:
    """A definition has a tree only for its query, and is otherwise in `head` and `tail`."""

    tree: exp.Expr | None
    head: str = ""
    tail: str = ""
    is_explained: bool = False


# Only the event loop uses it.
_cache = LRUCache[Hashable, tuple[Translation, int]](CACHE_BYTES_MAX, getsizeof=lambda entry: entry[1])


async def is_current(translation: Translation, context: Context, caller: Caller) -> bool:
    """This looks the tables up anew, and so also raises if the caller may not read one."""
    return translation.is_lasting and await look_up(translation.tables, context, caller) == translation.tables


async def translate(
    text: str,
    declared: Sequence[int],
    context: Context,
    caller: Caller,
    values: Sequence[object] | None = None,
    variant: Hashable = None,
) -> Translation:
    """`values` are given only if the statement is about to run, and functions such as `set_config` then take effect."""
    key = (text, tuple(declared), context.grant, tuple(context.search_path), context.time_zone, variant)
    if (entry := _cache.get(key)) and await is_current(entry[0], context, caller):
        return entry[0]
    if len(text) > STATEMENT_LENGTH_MAX:
        raise StatementError(f"the statement is longer than the limit of {STATEMENT_LENGTH_MAX:,} characters", "54000")
    try:
        with await _room_for(text, context):
            translation = await _Translator(text, declared, context, caller, values).translate()
    except RecursionError:
        raise StatementError("the statement nests too deeply", "54001") from None
    items = len(translation.parameters) + len(translation.columns or ())
    items += sum(len(table.columns) for table in translation.tables.values())
    size = len(f"{text}{translation.sql}{variant}".encode()) + _BYTES_PER_ITEM * (items + 8)
    # Once its parameters are bound, a call may read more of them than the key holds.
    is_keyed = values is None or variant == translation.variant(values)
    if translation.is_lasting and is_keyed and size <= CACHE_BYTES_MAX // 64:
        _cache[key] = translation, size
    return translation


async def _room_for(text: str, context: Context) -> AbstractContextManager[object]:
    """Half of the share is the most, since the session may hold some of it for the message."""
    if len(text) <= _UNRESERVED_LENGTH_MAX:
        return nullcontext()
    share = context.sql.engine.budget.requests
    return await share.reserve(min(len(text) * _TREE_BYTES_PER_CHARACTER, share.limit // 2))


@dataclass(frozen=True)
class _Translator:
    text: str
    declared: Sequence[int]
    context: Context
    caller: Caller
    values: Sequence[object] | None

    async def translate(self) -> Translation:
        parsed = await self._compute(partial(_parse, self.text))
        if (tree := parsed.tree) is None:
            return Translation(parsed.head, (), Parameters(self.declared, ()).types, None, {}, (), (), is_lasting=True)
        if needs_catalog := await self._compute(partial(catalog.is_needed, tree)):
            will_run = self.values is not None and not parsed.is_explained
            tree = await catalog.rewrite(tree, self.context, self._evaluate if will_run else None)
        translation = await self._written(replace(parsed, tree=tree))
        is_lasting = not needs_catalog or catalog.is_lasting(tree)
        is_lasting = is_lasting and not await self._compute(partial(is_read_by_the_clock, tree))
        return await self._described(replace(translation, is_lasting=is_lasting))

    async def _compute(self, work: Callable[[], T]) -> T:
        """Each level of nesting can multiply the work, so a short text is cheap only if it has few of those."""
        is_cheap = len(self.text) <= _INLINE_LENGTH_MAX and self.text.count("(") <= _INLINE_PARENTHESES_MAX
        return work() if is_cheap and not self.values else await self.context.sql.engine.runtime.compute(work)

    async def _written(self, parsed: _Parsed) -> Translation:
        assert parsed.tree is not None
        tables = await look_up(await self._compute(partial(sources_in, parsed.tree)), self.context, self.caller)
        parameters = Parameters(self.declared, self.values or ())
        return await self._compute(partial(_write, parsed, parameters, tables, self.context.time_zone))

    async def _evaluate(self, query: exp.Expr) -> list[tuple[object, ...]]:
        statement = (await self._written(_Parsed(query))).statement(self.values or ())
        async with self.context.sql.run(statement, self.caller) as result:
            assert result.rows is not None
            return [tuple(row.values()) async for batch in result.rows for row in batch.to_pylist()]

    async def _described(self, translation: Translation) -> Translation:
        """DuckDB is asked only for the types that nothing else can tell."""
        if not translation.columns or all(column.type is not OPAQUE for column in translation.columns):
            return translation
        schema = await self.context.sql.describe(translation.statement(self.values or ()), self.caller)
        columns = [
            replace(column_of(field), name=column.name) if column.type is OPAQUE else column
            for column, field in zip(translation.columns, schema or (), strict=True)
        ]
        return replace(translation, columns=columns)


def _parse(text: str) -> _Parsed:
    tokens = tokenize(text)
    if tokens and text[tokens[0].start : tokens[0].end + 1].lower() == "explain":
        return _parse_explained(text[tokens[0].end + 1 :])
    return _parse_statement(tokens, text)


def _parse_statement(tokens: list[Token], text: str) -> _Parsed:
    first = text[tokens[0].start : tokens[0].end + 1].lower() if tokens else ""
    head = tail = ""
    if first in definitions.COMMANDS:
        leading, tokens, trailing = definitions.split_query(tokens)
        head, tail = (definitions.translate_definition(part, text) for part in (leading, trailing))
        if not tokens:
            return _Parsed(None, head)
    elif first in _OTHER_COMMANDS.split():
        raise unsupported(first.upper())
    elif first not in _STARTS:
        raise StatementError(f'syntax error at or near "{first[:40]}"', "42601")
    tree = parse(tokens, text)
    name_outputs(tree)
    return _Parsed(tree, head, tail)


def _parse_explained(text: str) -> _Parsed:
    if option := _EXPLAIN_OPTION.match(text):
        raise unsupported(f"EXPLAIN with {option[1].upper()}")
    parsed = _parse_statement(tokenize(text), text)
    if parsed.head or not isinstance(parsed.tree, exp.Query | exp.Values):
        raise unsupported("EXPLAIN of anything but a query")
    return replace(parsed, is_explained=True)


def _write(parsed: _Parsed, parameters: Parameters, tables: Tables, time_zone: str) -> Translation:
    assert parsed.tree is not None
    sql, outputs = Changes(parameters, time_zone, tables).statement(parsed.tree)
    sql, used = parameters.number(f"{parsed.head} {sql} {parsed.tail}".strip())
    columns = None
    if outputs is not None and not parsed.head:
        columns = [Column(name, value.type, value.modifier) for name, value in outputs]
    if parsed.is_explained:
        columns = [Column("QUERY PLAN", TEXT)]
    shaped, read = sorted(parameters.shaped), sorted(parameters.read)
    return Translation(sql, used, parameters.types, columns, tables, shaped, read, True, parsed.is_explained)
