"""A client that has logged in: the simple and the extended query protocol, cancelling, and the session's end."""

import asyncio
import hmac
import logging
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial

import anyio

from rtd.access import NOTHING, Grant, Tokens
from rtd.errors import UnsupportedError
from rtd.pgwire import commands, lexer, messages
from rtd.pgwire.connection import Connection, Frame
from rtd.pgwire.context import Context, Peer
from rtd.pgwire.errors import CANCELED, PROTOCOL_VIOLATION, SYNTAX_ERROR, FatalError, Report, explain
from rtd.pgwire.executor import Executor
from rtd.pgwire.host import Host
from rtd.pgwire.portals import Plan, Portal
from rtd.pgwire.startup import Login
from rtd.pgwire.transaction import Effect, Status
from rtd.pgwire.values import decode_parameter
from rtd.sql.statement import StatementError
from rtd.tasks import loop_time

log = logging.getLogger(__name__)

_MESSAGES_PER_TURN = 64


class Session:
    """One task runs `serve`. Any other on the event loop may call `cancel` and `end`.

    After an error in the extended protocol, messages are dropped up to the next Sync.
    """

    def __init__(
        self, host: Host, connection: Connection, login: Login, process_id: int, sessions: Mapping[int, "Session"]
    ) -> None:
        self.secret = secrets.token_bytes(4)
        self._host = host
        self._connection = connection
        self._login = login
        self._process_id = process_id
        self._sessions = sessions
        self._settings = login.settings
        self._executor = Executor(host, connection, login.settings, self._context)
        self._transaction = self._executor.transaction
        self._shelf = self._executor.shelf
        self._compute = host.sql.engine.runtime.compute
        self._granted: tuple[Tokens, Grant] | None = None
        self._is_skipping = False
        self._life = anyio.CancelScope()
        self._statement: anyio.CancelScope | None = None
        self._is_cancel_requested = False
        self._ending: FatalError | None = None

    def cancel(self) -> None:
        """Cancel the statement that is running, if there is one."""
        if self._statement is not None:
            self._is_cancel_requested = True
            self._statement.cancel()

    def end(self, why: FatalError, grace_s: float = 0) -> None:
        """End the session. A write that is under way gets `grace_s` to finish, so that its outcome can be told."""
        self._ending = self._ending or why
        if grace_s and self._transaction.effect is not Effect.NONE:
            self._life.deadline = loop_time() + grace_s
        else:
            self._life.cancel()

    async def serve(self) -> None:
        """Answer messages until the session ends. The caller closes the connection."""
        self._connection.on_lost = partial(self.end, FatalError("the connection was lost", "08006"))
        try:
            with self._life:
                if self._connection.is_lost:
                    return
                self._connection.send(messages.AUTHENTICATION_OK)
                self._send_settings()
                self._connection.send(messages.backend_key(self._process_id, self.secret))
                await self._send_ready()
                await self._answer_messages()
        except FatalError as error:
            self._ending = self._ending or error
        finally:
            self._say_farewell()
            await self._shelf.clear()

    async def _answer_messages(self) -> None:
        while self._ending is None:
            await self._wait_for_client()
            for _ in range(_MESSAGES_PER_TURN):
                frame = await self._connection.receive()
                if frame.kind == "X":
                    return
                await self._answer(frame)
                if not self._connection.has_input:
                    break
            else:
                await asyncio.sleep(0)  # A long pipeline may never have to wait, and would keep the loop to itself.
            del frame

    async def _wait_for_client(self) -> None:
        if self._connection.has_input:
            return
        in_block = self._transaction.status is not Status.IDLE
        setting = "idle_in_transaction_session_timeout" if in_block else "idle_session_timeout"
        idle_s = min(self._host.limits.idle_s, self._settings.seconds(setting))
        deadline = loop_time() + idle_s
        while (wake_at := await self._shelf.stop_idle_queries()) < deadline:
            if await self._connection.wait_for_input(wake_at - loop_time()):
                return
        if not await self._connection.wait_for_input(deadline - loop_time()):
            raise FatalError(
                f"terminating a connection that was idle for {idle_s:g} s", "25P03" if in_block else "57P05"
            )

    async def _answer(self, frame: Frame) -> None:
        kind = frame.kind
        if kind == "S":
            self._is_skipping = False
        if self._is_skipping or kind in "dcf":  # The rest of a COPY that has failed is dropped as well.
            return
        try:
            await self._dispatch(frame)
        except FatalError:
            raise
        except Exception as error:
            await self._report(error)
            self._is_skipping = kind not in "QFS"
        if kind in "QFS":
            if self._transaction.status is Status.IDLE:
                await self._shelf.end_transaction(committed=True)
                self._transaction.commit()
            self._send_settings()
            await self._send_ready()
        elif kind == "H" or self._is_skipping:
            await self._connection.flush()
        else:
            await self._connection.flush_if_full()

    async def _dispatch(self, frame: Frame) -> None:
        kind, body, refusal = frame
        if refusal:
            raise refusal
        match kind:
            case "Q":
                await self._query(messages.read_text(body))
            case "P":
                await self._parse(messages.read_parse(body))
            case "B":
                await self._bind(await self._compute(partial(messages.read_bind, body), len(body)), len(body))
            case "D":
                self._describe(messages.read_target(body))
            case "E":
                await self._execute(messages.read_execute(body))
            case "C":
                await self._close(messages.read_target(body))
            case "F":
                raise UnsupportedError("the FunctionCall message is not supported; call functions in SQL")
            case "p":
                raise FatalError("no password was asked for", PROTOCOL_VIOLATION)

    async def _query(self, text: str) -> None:
        self._shelf.drop_plan("")
        await self._shelf.drop_portal("")
        statements = await self._compute(partial(lexer.split, text), len(text))
        if not statements:
            self._connection.send(messages.EMPTY_QUERY)
        for number, statement in enumerate(statements):
            with self._running():
                if number:
                    await self._connection.flush_if_full()
                    await asyncio.sleep(0)
                await self._run_simply(await self._plan(statement, []))

    async def _run_simply(self, plan: Plan) -> None:
        if plan.parameters:
            raise StatementError("there is no parameter $1", "42P02")
        binary = [False] * len(plan.columns or ())
        if isinstance(plan.command, commands.Fetch) and binary:
            binary = list(self._shelf.portal(plan.command.name).binary)
        if plan.columns is not None:
            self._connection.send(messages.row_description(plan.columns, binary))
        await self._executor.run(Portal(plan, (), binary))

    async def _plan(self, statement: str, declared: list[int]) -> Plan:
        command = await self._compute(partial(commands.parse, statement), len(statement))
        return await self._executor.plan(command, len(statement) + 8 * len(declared), declared)

    async def _parse(self, parse: messages.Parse) -> None:
        if not parse.name:
            self._shelf.drop_plan("")
        with self._running():
            statements = await self._compute(partial(lexer.split, parse.text), len(parse.text))
            if len(statements) > 1:
                raise StatementError("cannot insert multiple commands into a prepared statement", SYNTAX_ERROR)
            plan = await self._plan(statements[0], parse.parameter_oids) if statements else Plan(commands.Empty(), 0)
        self._shelf.add_plan(parse.name, plan)
        self._connection.send(messages.PARSE_COMPLETE)

    async def _bind(self, bind: messages.Bind, size: int) -> None:
        plan = self._shelf.plan(bind.statement)
        self._executor.check_allowed(plan.command)
        if len(bind.parameters) != len(plan.parameters):
            message = f"bind message supplies {len(bind.parameters)} parameters, but the statement requires "
            raise StatementError(f"{message}{len(plan.parameters)}", PROTOCOL_VIOLATION)
        binary = messages.spread_formats(bind.binary_results, len(plan.columns), "columns") if plan.columns else []
        given = zip(bind.parameters, plan.parameters, bind.binary_parameters, strict=True)
        zone = self._settings.time_zone
        values = await self._compute(lambda: [decode_parameter(*parameter, zone) for parameter in given], size)
        if bind.portal:
            size += plan.size  # It keeps its statement alive, even after that is closed.
        else:
            await self._shelf.drop_portal("")
        self._shelf.add_portal(bind.portal, Portal(plan, values, binary, size))
        self._connection.send(messages.BIND_COMPLETE)

    def _describe(self, target: messages.Target) -> None:
        if target.is_portal:
            portal = self._shelf.portal(target.name)
            self._connection.send(messages.row_description(portal.plan.columns, portal.binary))
        else:
            plan = self._shelf.plan(target.name)
            self._connection.send(messages.parameter_description(plan.parameters))
            self._connection.send(messages.row_description(plan.columns, [False] * len(plan.columns or ())))

    async def _execute(self, execute: messages.Execute) -> None:
        portal = self._shelf.portal(execute.portal)
        self._executor.check_allowed(portal.plan.command)
        try:
            with self._running():
                await self._executor.run(portal, execute.rows_max)
        except Exception:
            await self._shelf.drop_portal(execute.portal)
            raise

    async def _close(self, target: messages.Target) -> None:
        if target.is_portal:
            await self._shelf.drop_portal(target.name)
        else:
            self._shelf.drop_plan(target.name)
        self._connection.send(messages.CLOSE_COMPLETE)

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Wrap the work on one statement, which a cancel or the statement's timeout then turns into an error."""
        if self._ending is not None:
            raise self._ending
        self._grant()
        self._is_cancel_requested = False
        with anyio.CancelScope(deadline=loop_time() + self._settings.seconds("statement_timeout")) as scope:
            self._statement = scope
            try:
                yield
            finally:
                self._statement = None
        if scope.cancelled_caught:
            cause = "user request" if self._is_cancel_requested else "statement timeout"
            raise StatementError(f"canceling statement due to {cause}", CANCELED)

    async def _report(self, error: Exception) -> None:
        report = explain(error, self._granted[1] if self._granted else NOTHING)
        self._host.counters.statements["cancelled" if report.sqlstate == CANCELED else "failed"] += 1
        self._send_error("ERROR", report)
        if self._transaction.status is Status.IDLE:
            await self._shelf.end_transaction(committed=False)

    def _send_error(self, severity: str, report: Report) -> None:
        report = self._transaction.fail(report._replace(message=self._host.redact(report.message)))
        self._connection.send(messages.report(severity, report))

    def _say_farewell(self) -> None:
        transaction = self._transaction
        if writes := transaction.writes + (transaction.effect is not Effect.NONE):
            message = "a session from %s ended inside a transaction; its statements that wrote stay in effect: %d"
            log.warning(message, self._connection.peer, writes)
        if self._ending is not None:
            self._send_error("FATAL", explain(self._ending))

    def _send_settings(self) -> None:
        for name, value in self._settings.take_news():
            self._connection.send(messages.parameter_status(name, value))

    async def _send_ready(self) -> None:
        self._connection.send(messages.ready_for_query(self._transaction.status.value))
        await self._connection.flush()

    def _grant(self) -> Grant:
        """What the token allows at this moment. A session whose token has been revoked ends."""
        tokens = self._host.tokens()
        if self._granted is None or self._granted[0] is not tokens:
            self._granted = tokens, tokens.grant_of(self._login.token)
        if self._granted[1] == NOTHING:
            raise FatalError("the session's token has been revoked", "28000")
        return self._granted[1]

    def _context(self) -> Context:
        settings = self._settings
        return Context(
            sql=self._host.sql,
            grant=self._grant(),
            user=self._login.user,
            database=self._login.database,
            process_id=self._process_id,
            settings=settings.values,
            search_path=settings.search_path,
            time_zone=settings.time_zone,
            may_write=not settings.is_read_only,
            set_config=settings.set,
            cancel_backend=self._cancel_backend,
            before_commit=self._transaction.before_commit,
            peers=cache(self._peers),
        )

    def _shares_token(self, other: "Session") -> bool:
        return hmac.compare_digest(other._login.token.encode(), self._login.token.encode())

    def _peers(self) -> list[Peer]:
        return [
            Peer(other._process_id, other._login.user, other._login.database, other._settings.show("application_name"))
            for other in filter(self._shares_token, self._sessions.values())
        ]

    def _cancel_backend(self, process_id: int, terminate: bool) -> bool:
        other = self._sessions.get(process_id)
        if other is None or not self._shares_token(other):
            return False
        if terminate:
            other.end(FatalError("terminating connection due to administrator command", "57P01"))
        else:
            other.cancel()
        return True
