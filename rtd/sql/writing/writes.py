"""Where a statement that writes comes in: telling it from a query, parsing it, and checking that it may run."""

import re
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import pyarrow as pa

from rtd.access import Scope
from rtd.engine import Engine, Table
from rtd.errors import TooLargeError
from rtd.sql.names import find_table
from rtd.sql.query import Queries
from rtd.sql.statement import Caller, Guard, Reference, Result, Statement, StatementError
from rtd.sql.writing.assignment import conformed_batch, find_columns
from rtd.sql.writing.change_query import check_conflict_target
from rtd.sql.writing.defining import define
from rtd.sql.writing.errors import RefusedError, syntax_error
from rtd.sql.writing.execution import Execution, bind
from rtd.sql.writing.inserting import insert_rows
from rtd.sql.writing.returning import Returning
from rtd.sql.writing.revising import describe_sources, revise_rows
from rtd.sql.writing.row_parser import ROW_COMMANDS, command_position, parse_rows
from rtd.sql.writing.syntax import Change, Insert, TableStatement
from rtd.sql.writing.table_parser import parse_table_statement
from rtd.sql.writing.tokens import Kind, Tokens, spelled, tokenize, words
from rtd.units import KIB, MIB

LENGTH_MAX = 2 * MIB
_SHORT_LENGTH = 2 * KIB
"""A text of up to this length is parsed on the event loop, and cached."""
_BYTES_PER_CHARACTER = 48
"""About what a text's tokens take in memory."""

_COMMANDS = {*ROW_COMMANDS, "CREATE", "ALTER", "DROP", "TRUNCATE", "COMMENT", "COPY"}
_FIRST_WORD = re.compile(r"(?:[\s;]++|--[^\n\r]*+|/\*(?:(?!/\*|\*/).)*+\*/)*+(\w+|/\*)", re.DOTALL)
_ROW_COMMAND = re.compile(rf"\)\s*(?:/\*|--|(?:{'|'.join(ROW_COMMANDS)})\b)", re.IGNORECASE)


@dataclass(frozen=True)
class Write:
    """A statement that is known to write. It is parsed when it is run or described, under a reservation of memory."""

    statement: Statement
    command: str


class _Parsed(NamedTuple):
    syntax: Insert | Change | TableStatement
    parameters: frozenset[str]


class Writes:
    """Runs statements that write. It holds no state of its own, so any number of tasks may call it at once."""

    def __init__(self, engine: Engine, queries: Queries, guard: Guard | None) -> None:
        self._engine = engine
        self._queries = queries
        self._guard = guard

    async def parse(self, statement: Statement, caller: Caller) -> Write | None:
        """`None` for anything that is to be tried as a query. Every query passes here, so that case must be quick."""
        text = statement.text
        first = _FIRST_WORD.match(text, 0, LENGTH_MAX)
        command: str | None = first[1].upper() if first else None
        needs_tokens = command == "/*" or (command == "WITH" and _ROW_COMMAND.search(text, 0, LENGTH_MAX))
        if command not in _COMMANDS and not needs_tokens:
            return None
        if len(text) > LENGTH_MAX:
            raise TooLargeError(f"the statement is longer than the limit of {LENGTH_MAX:,} characters")
        if needs_tokens:
            command = await self._engine.runtime.compute(partial(_command_of, text), len(text) * _BYTES_PER_CHARACTER)
        if command == "COPY":
            raise RefusedError("COPY here", "use /v1/tables/{table}/rows, or COPY over PostgreSQL's protocol")
        return Write(statement, command) if command in _COMMANDS else None

    @asynccontextmanager
    async def execute(self, write: Write, caller: Caller) -> AsyncIterator[Result]:
        """The statement is durable when the block begins. The rows of its result last until the block ends."""
        _check_may_write(caller, write.command)
        async with self._prepared(write, caller) as (statement, execution):
            if isinstance(statement, Insert | Change):
                yield await self._write_rows(statement, execution)
            else:
                yield await define(statement, execution, self._guard)

    async def describe(self, write: Write, caller: Caller) -> pa.Schema | None:
        async with self._prepared(write, caller) as (statement, execution):
            if not isinstance(statement, Insert | Change) or not statement.returning:
                return None
            schema = (await find_table(self._engine, statement.table, caller, Scope.WRITE)).schema
            besides = await describe_sources(statement, schema, execution) if isinstance(statement, Change) else None
            return await Returning(statement, execution).describe(schema, besides)

    async def copy_schema(self, table: Reference, columns: Sequence[str] | None, caller: Caller) -> pa.Schema:
        _check_may_write(caller, "COPY")
        schema = (await self._writable(table, caller)).schema
        fields = find_columns(schema, columns) if columns else schema.fields
        # Arrow's types have no length or precision, which decide how the values are rounded.
        return pa.schema([field.arrow.with_metadata({"paimon": str(field.type)}) for field in fields])

    async def copy_in(self, table: Reference, batches: AsyncIterable[pa.RecordBatch], caller: Caller) -> int:
        _check_may_write(caller, "COPY")
        target = await self._writable(table, caller)
        schema = target.schema

        async def checked() -> AsyncIterator[pa.RecordBatch]:
            async for batch in batches:
                named = batch.rename_columns([field.name for field in find_columns(schema, batch.schema.names)])
                yield await self._engine.runtime.compute(partial(conformed_batch, named, schema), batch.nbytes)
            caller.before_commit()

        return await target.edits.insert(checked())

    @asynccontextmanager
    async def _prepared(
        self, write: Write, caller: Caller
    ) -> AsyncIterator[tuple[Insert | Change | TableStatement, Execution]]:
        text = write.statement.text
        share = self._engine.budget.requests
        is_short = len(text) <= _SHORT_LENGTH
        size = len(text) * _BYTES_PER_CHARACTER
        # The request that brought the text holds a part of this share, so waiting for all of it would never end.
        with share.take(0) if is_short else await share.reserve(min(size, share.limit // 2)) as memory:
            parsed = _parse_short(text) if is_short else await self._engine.runtime.compute(partial(_parse, text))
            bindings = bind(parsed.parameters, write.statement.parameters)
            ctes = spelled(parsed.syntax.ctes) if isinstance(parsed.syntax, Insert | Change) else ""
            given = write.statement.given
            execution = Execution(self._engine, self._queries, caller, bindings, memory, size, ctes, given)
            yield parsed.syntax, execution

    async def _write_rows(self, statement: Insert | Change, execution: Execution) -> Result:
        table = await self._writable(statement.table, execution.caller)
        returning = Returning(statement, execution)
        if isinstance(statement, Insert) and statement.conflict:
            check_conflict_target(statement, table.name, table.schema)
        # Without a key nothing conflicts.
        if isinstance(statement, Insert) and not (statement.conflict and table.schema.primary_keys):
            count = await insert_rows(statement, table, execution, returning)
        else:
            count = await revise_rows(statement, table, execution, returning)
        return Result(statement.command, count, returning.rows)

    async def _writable(self, reference: Reference, caller: Caller) -> Table:
        table = await find_table(self._engine, reference, caller, Scope.WRITE)
        if self._guard:
            self._guard.check_rows(table.name, caller.grant)
        await table.changeable()
        return table


def _check_may_write(caller: Caller, command: str) -> None:
    if not caller.may_write:
        raise StatementError(
            f"{command} writes, and this request or session is read-only; to write, "
            'send "write": true to POST /v1/sql, call db.execute, or run rtd sql --write',
            "25006",
        )


def _statements(text: str) -> list[Tokens]:
    tokens = tokenize(text)
    ends = [at for at, word in enumerate(words(tokens)) if word == ";"]
    parts = (tokens[start + 1 : end] for start, end in zip([-1, *ends], [*ends, len(tokens)], strict=True))
    return [part for part in parts if part]


def _command_of(text: str) -> str | None:
    statements = _statements(text)
    return statements[0][command_position(statements[0]) or 0].word if statements else None


def _parse(text: str) -> _Parsed:
    statements = _statements(text)
    if len(statements) != 1:
        raise syntax_error("rtd runs one statement at a time")
    tokens = statements[0]
    start = command_position(tokens)
    syntax = parse_table_statement(tokens) if start is None else parse_rows(tokens, start)
    return _Parsed(syntax, frozenset(_parameters(tokens)))


def _parameters(tokens: Tokens) -> list[str]:
    names = []
    for token in tokens:
        if token.inner:
            names += _parameters(token.inner)
        elif token.kind is Kind.PARAMETER:
            names.append(token.text[1:])
    return names


_parse_short = lru_cache(256)(_parse)
