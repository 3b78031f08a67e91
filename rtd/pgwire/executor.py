"""Planning a session's statements and carrying them out, whichever of the two query protocols they came by."""

import struct
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial

import pyarrow as pa

from rtd.errors import ForbiddenError, TooLargeError
from rtd.pgwire import commands, copying, dialect, messages
from rtd.pgwire.commands import Command
from rtd.pgwire.connection import Connection
from rtd.pgwire.context import Context
from rtd.pgwire.errors import SYNTAX_ERROR, Report
from rtd.pgwire.host import Host
from rtd.pgwire.portals import Plan, Portal, Rows, Shelf
from rtd.pgwire.settings import Settings, spelling_of
from rtd.pgwire.transaction import Effect, Status, Transaction
from rtd.pgwire.types import BY_OID, TEXT, Column
from rtd.pgwire.values import CopyOptions, decode_parameter, encode_rows
from rtd.sql import Result
from rtd.sql.statement import StatementError

_CHANGING_ROWS = ("INSERT", "UPDATE", "DELETE", "MERGE")
_ALLOWED_AFTER_ERROR = (commands.End, commands.RollbackTo, commands.Empty)
_ALL_SETTINGS = (Column("name", TEXT), Column("setting", TEXT), Column("description", TEXT))


class Executor:
    """Holds what a session's statements change. Only the session's task calls it, one call at a time.

    It sends rows, notices and each statement's last message. Errors are raised, and the session reports them.
    """

    def __init__(self, host: Host, connection: Connection, settings: Settings, context: Callable[[], Context]) -> None:
        self.transaction = Transaction(settings, host.limits)
        self.shelf = Shelf(host)
        self._host = host
        self._connection = connection
        self._settings = settings
        self._context = context

    def check_allowed(self, command: Command) -> None:
        if self.transaction.status is Status.FAILED and not isinstance(command, _ALLOWED_AFTER_ERROR):
            message = "current transaction is aborted, commands ignored until end of transaction block"
            raise StatementError(message, "25P02")

    async def plan(self, command: Command, size: int, declared: Sequence[int] = ()) -> Plan:
        """Find a statement's parameters and columns, without running it."""
        self.check_allowed(command)
        columns: Sequence[Column] | None = None
        match command:
            case commands.Query():
                query = await self._prepare(command.text, declared)
                return Plan(command, size, query.parameters, query.columns, query)
            case commands.Declare() | commands.CopyTo():
                query = await self._prepare(command.query.text, declared)
                if query.columns is None:
                    raise StatementError("this takes a statement that returns rows", "0A000")
                return Plan(command, size, query.parameters, None, query)
            case commands.Show(None):
                columns = _ALL_SETTINGS
            case commands.Show(str(name)):
                self._settings.show(name)
                columns = [Column(spelling_of(name), TEXT)]
            case commands.Execute():
                columns = self._target_of(command).columns
            case commands.Fetch(name, only_moves=False):
                columns = self.shelf.portal(name).plan.columns
        return Plan(command, size, [BY_OID.get(oid, TEXT) for oid in declared], columns)

    async def run(self, portal: Portal, rows_max: int | None = None) -> None:
        """Start a portal or go on with it, up to its end or for so many rows."""
        self.check_allowed(portal.plan.command)
        if isinstance(portal.plan.command, commands.Empty):
            self._connection.send(messages.EMPTY_QUERY)
            return
        is_new = portal.tag is None
        if portal.tag is None:
            portal.tag = await self._start(portal)
        elif portal.plan.columns is None:
            raise StatementError("this portal has been run already", "55000")
        else:
            self._check_grant(portal)
        count = await self._send_rows(portal, rows_max)
        if portal.rows is not None:
            self._check_unfinished()
        self.transaction.end_statement()
        self._host.counters.statements["ok"] += is_new
        if portal.rows is None:
            self._connection.send(messages.command_complete(portal.tag.format(count)))
        else:
            self._connection.send(messages.PORTAL_SUSPENDED)

    async def _prepare(self, text: str, declared: Sequence[int] = ()) -> dialect.Prepared:
        # A read-only transaction may prepare a write for later.
        context = self._context()
        return await dialect.prepare(text, declared, context if context.may_write else replace(context, may_write=True))

    async def _start(self, portal: Portal) -> str:
        """Do all but send the rows, and return the command tag."""
        match command := portal.plan.command:
            case commands.Query():
                return await self._start_query(portal, portal.plan)
            case commands.Execute():
                plan = self._target_of(command)
                _check_columns(portal, plan)
                portal.values = await self._evaluate(command.arguments, plan)
                return await self._start_query(portal, plan)
            case commands.Prepare():
                await self._prepare_by_name(command, portal.plan.size)
                return "PREPARE"
            case commands.Declare():
                await self._declare(portal, command)
                return "DECLARE CURSOR"
            case commands.Fetch():
                return await self._fetch(portal, command)
            case commands.CopyTo():
                return f"COPY {await self._copy_out(portal, command)}"
            case commands.CopyFrom():
                self.transaction.check_writable()
                idle_s = self._host.limits.suspended_s
                count = await copying.copy_in(self._connection, command, self.transaction, self._context(), idle_s)
                return f"COPY {count}"
            case commands.Show(name):
                portal.rows = Rows(self._show(name), AsyncExitStack(), self._context().grant)
                return "SHOW"
            case commands.End():
                return await self._end(command)
        return await self._change_session(command, portal)

    async def _change_session(self, command: Command, running: Portal) -> str:
        match command:
            case commands.Set(assignments, is_local, tag):
                if is_local and self.transaction.status is Status.IDLE:
                    self._notify("WARNING", "25P01", "outside a transaction block, this lasts only for one query")
                self._assign(assignments, is_local)
                return tag
            case commands.ResetAll():
                self._settings.reset_all()
                return "RESET"
            case commands.Begin(modes, tag):
                if self.transaction.status is not Status.IDLE:
                    self._notify("WARNING", "25001", "there is already a transaction in progress")
                self._assign(modes, is_local=True)
                self.transaction.begin()
                return tag
            case commands.Savepoint(name):
                self.transaction.save(name, self.shelf.portals_added)
                return "SAVEPOINT"
            case commands.Release(name):
                self.transaction.release(name)
                return "RELEASE"
            case commands.RollbackTo(name):
                portals_added = self.transaction.roll_back_to(name)
                await self.shelf.drop_portals(lambda portal: portal.number <= portals_added or portal is running)
                return "ROLLBACK"
            case commands.Deallocate(None):
                self.shelf.drop_named_plans()
                return "DEALLOCATE ALL"
            case commands.Deallocate(str(name)):
                self.shelf.plan(name)
                self.shelf.drop_plan(name)
                return "DEALLOCATE"
            case commands.Close(None):
                await self.shelf.drop_portals(lambda portal: portal is running)
                return "CLOSE CURSOR ALL"
            case commands.Close(str(name)):
                self.shelf.portal(name)
                await self.shelf.drop_portal(name)
                return "CLOSE CURSOR"
            case commands.DiscardAll():
                if self.transaction.status is not Status.IDLE:
                    raise StatementError("DISCARD ALL cannot run inside a transaction block", "25001")
                self._settings.reset_all()
                self.shelf.drop_named_plans()
                await self.shelf.drop_portals(lambda portal: portal is running)
                return "DISCARD ALL"
            case commands.Needless(tag):
                return tag
        raise TypeError(f"no way to run {command}")

    async def _start_query(self, portal: Portal, plan: Plan) -> str:
        assert isinstance(plan.command, commands.Query)
        assert plan.query is not None
        context = self._context()
        transaction = self.transaction
        self._settings.is_mode_fixed = transaction.status is Status.IN_BLOCK
        if plan.command.may_write:
            transaction.check_writable()
            transaction.effect = Effect.UNKNOWN
        resources = AsyncExitStack()
        with transaction.writing():
            result = await resources.enter_async_context(dialect.execute(plan.query, portal.values, context))
        transaction.effect = Effect.KEPT if _has_written(result) else Effect.NONE
        portal.rows = Rows(aiter(result.rows) if result.rows else _batches(), resources, context.grant)
        if result.notice:
            self._notify("NOTICE", "00000", result.notice)
        return _tag_of(result)

    async def _send_rows(self, portal: Portal, count_max: int | None) -> int:
        """Return how many rows there were. A portal without columns, as that of a MOVE is, passes over them."""
        columns = portal.plan.columns
        count = 0
        try:
            async for batch in portal.batches(count_max):
                count += batch.num_rows
                if columns is not None:
                    encode = partial(encode_rows, batch, columns, portal.binary, self._settings.time_zone)
                    self._connection.send(await self._host.sql.engine.runtime.compute(encode, batch.nbytes))
                    await self._connection.flush_if_full()
        except BaseException:
            await portal.stop()
            if portal.cursor is not None:  # Rows that it gave may be lost, and the next FETCH must not pass over them.
                await portal.cursor.stop()
            raise
        return count

    def _check_grant(self, portal: Portal) -> None:
        if portal.rows is not None and portal.rows.grant != self._context().grant:
            raise ForbiddenError("what the token allows has changed since this query began; run it again")

    def _check_unfinished(self) -> None:
        if self.shelf.unfinished_queries > (limit := self._host.limits.unfinished_queries):
            raise TooLargeError(f"a session has at most {limit} unfinished queries; close a cursor or read to its end")

    async def _declare(self, portal: Portal, command: commands.Declare) -> None:
        if not command.with_hold:
            self.transaction.require_block("DECLARE CURSOR")
        plan = _inner(portal.plan, command.query)
        cursor = Portal(plan, portal.values, [command.is_binary] * len(plan.columns or ()), plan.size + portal.size)
        cursor.with_hold = command.with_hold
        self.shelf.add_portal(command.name, cursor)
        try:
            cursor.tag = await self._start(cursor)
            self._check_unfinished()
        except BaseException:
            await self.shelf.drop_portal(command.name)
            raise

    async def _fetch(self, portal: Portal, command: commands.Fetch) -> str:
        cursor = self.shelf.portal(command.name)
        if not isinstance(cursor.plan.command, commands.Query) or cursor.plan.columns is None:
            raise StatementError(f'portal "{command.name}" is not a query', "55000")
        if not command.only_moves:
            _check_columns(portal, cursor.plan)
        self._check_grant(cursor)
        if cursor.tag is None:
            cursor.tag = await self._start(cursor)
            self._check_unfinished()
        portal.cursor = cursor
        portal.rows = Rows(cursor.batches(command.count), AsyncExitStack(), self._context().grant)
        return "MOVE {}" if command.only_moves else "FETCH {}"

    async def _copy_out(self, portal: Portal, command: commands.CopyTo) -> int:
        options = CopyOptions.of(command.options)
        source = Portal(_inner(portal.plan, command.query), portal.values, ())
        await self._start(source)
        try:
            return await copying.copy_out(self._connection, source, options, self._context())
        finally:
            await source.stop()

    async def _end(self, command: commands.End) -> str:
        transaction = self.transaction
        if command.chains:
            transaction.require_block("AND CHAIN")
        if transaction.status is Status.IDLE:
            self._notify("WARNING", "25P01", "there is no transaction in progress")
        commits = command.commits and transaction.status is not Status.FAILED
        read_only = self._settings.show("transaction_read_only")
        await self.shelf.end_transaction(committed=commits)
        if commits:
            transaction.commit()
        else:
            transaction.roll_back()
        if command.chains:
            self._settings.set("transaction_read_only", read_only, is_local=True)
            transaction.begin()
        return "COMMIT" if commits else "ROLLBACK"

    async def _prepare_by_name(self, command: commands.Prepare, size: int) -> None:
        declared = []
        if command.types:
            nulls = ", ".join(f"CAST(NULL AS {name})" for name in command.types)
            declared = [column.type.oid for column in (await self._prepare(f"SELECT {nulls}")).columns or ()]
        self.shelf.add_plan(command.name, await self.plan(command.query, size, declared))

    def _target_of(self, command: commands.Execute) -> Plan:
        plan = self.shelf.plan(command.name)
        if not isinstance(plan.command, commands.Query):
            raise StatementError("EXECUTE takes a prepared query or write", "0A000")
        if (count := len(command.arguments)) != len(plan.parameters):
            raise StatementError(f"the statement takes {len(plan.parameters)} parameters, not {count}", SYNTAX_ERROR)
        return plan

    async def _evaluate(self, items: list[str], plan: Plan) -> list[object]:
        """The arguments of an EXECUTE, as if a client had sent them with a Bind."""
        if not items:
            return []
        query = await self._prepare(f"SELECT {', '.join(items)}")
        if query.parameters or len(query.columns or ()) != len(items):
            raise StatementError("each argument of EXECUTE must be one value", SYNTAX_ERROR)
        async with dialect.execute(query, (), self._context()) as result:
            assert result.rows is not None
            row = await Rows(aiter(result.rows), AsyncExitStack(), self._context().grant).take(1)
        if row is None:
            raise StatementError("each argument of EXECUTE must be one value", SYNTAX_ERROR)
        zone = self._settings.time_zone
        cells = _cells(encode_rows(row, query.columns or (), [False] * len(items), zone))
        return [decode_parameter(cell, kind, False, zone) for cell, kind in zip(cells, plan.parameters, strict=True)]

    def _show(self, name: str | None) -> AsyncIterator[pa.RecordBatch]:
        if name is not None:
            return _batches(pa.record_batch({name: [self._settings.show(name)]}))
        names = sorted(self._settings.values)
        values = [self._settings.show(name) for name in names]
        columns = {"name": list(map(spelling_of, names)), "setting": values, "description": [""] * len(names)}
        return _batches(pa.record_batch(columns))

    def _assign(self, assignments: commands.Assignments, is_local: bool) -> None:
        for name, value in assignments:
            self._settings.set(name, value, is_local)

    def _notify(self, severity: str, sqlstate: str, message: str) -> None:
        if self._settings.wants(severity):
            self._connection.send(messages.report(severity, Report(sqlstate, message)))


async def _batches(*batches: pa.RecordBatch) -> AsyncIterator[pa.RecordBatch]:
    for batch in batches:
        yield batch


def _inner(plan: Plan, query: commands.Query) -> Plan:
    """The plan of the query within a DECLARE or a COPY."""
    assert plan.query is not None
    return replace(plan, command=query, columns=plan.query.columns)


def _check_columns(portal: Portal, source: Plan) -> None:
    """The client was told the columns of an EXECUTE or a FETCH earlier, when its name may have meant something else."""
    if portal.plan.columns != source.columns:
        raise StatementError("cached plan must not change result type", "0A000")


def _has_written(result: Result) -> bool:
    if result.command in _CHANGING_ROWS:
        return result.count != 0
    return result.command not in ("SELECT", "EXPLAIN") and not result.is_skipped


def _tag_of(result: Result) -> str:
    if result.command == "SELECT":
        return "SELECT {}"
    if result.count is None:
        return result.command
    if result.command in _CHANGING_ROWS:
        return f"{'INSERT 0' if result.command == 'INSERT' else result.command} {result.count}"
    return f"SELECT {result.count}" if result.command.startswith("CREATE") else result.command


def _cells(data_row: bytes) -> list[bytes | None]:
    cells: list[bytes | None] = []
    at = 7
    while at < len(data_row):
        (size,) = struct.unpack_from("!i", data_row, at)
        cells.append(None if size < 0 else data_row[at + 4 : at + 4 + size])
        at += 4 + max(size, 0)
    return cells
