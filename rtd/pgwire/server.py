"""Accepting clients, up to the limits, and ending their sessions when the daemon stops."""

import asyncio
import hmac
import itertools
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import anyio
from anyio.abc import TaskGroup

from rtd.errors import RtdError
from rtd.pgwire import messages
from rtd.pgwire.connection import Connection
from rtd.pgwire.errors import FatalError, explain
from rtd.pgwire.host import Host
from rtd.pgwire.session import Session
from rtd.pgwire.settings import time_zones
from rtd.pgwire.startup import Login, log_in
from rtd.tasks import task_group

log = logging.getLogger(__name__)

_BACKLOG = 1024


@asynccontextmanager
async def serve_postgres(listener: socket.socket, host: Host) -> AsyncIterator[None]:
    """Serve clients during the block. Leaving it ends their sessions, and no statement outlives it."""
    engine = host.sql.engine
    await engine.runtime.block(time_zones)
    async with task_group() as tasks:
        clients = _Clients(host, tasks)
        connect = partial(Connection, engine.budget, host.client_timeout_s, clients.accept)
        accepting = await asyncio.get_running_loop().create_server(connect, sock=listener, backlog=_BACKLOG)
        try:
            yield
        finally:
            accepting.close()
            clients.stop()


class _Clients:
    """The open connections, each of which has a task. All of this lives on the event loop."""

    def __init__(self, host: Host, tasks: TaskGroup) -> None:
        self._host = host
        self._tasks = tasks
        self._startups: set[anyio.CancelScope] = set()
        self._sessions: dict[int, Session] = {}
        self._process_ids = itertools.count()
        self._is_stopping = False

    def accept(self, connection: Connection) -> None:
        if self._is_stopping:
            connection.abort()
        else:
            self._tasks.start_soon(self._serve, connection)

    def stop(self) -> None:
        self._is_stopping = True
        for startup in self._startups:
            startup.cancel()
        for session in self._sessions.values():
            session.end(_stopping(), self._host.limits.stop_grace_s)

    async def _serve(self, connection: Connection) -> None:
        # Only `stop` ends a session, so that its client is told why.
        with anyio.CancelScope(shield=True):
            try:
                if login := await self._start(connection):
                    await self._run_session(connection, login)
            except Exception:
                log.exception("a connection from %s failed", connection.peer)
            finally:
                await connection.close()

    async def _start(self, connection: Connection) -> Login | None:
        limits = self._host.limits
        try:
            if len(self._startups) >= limits.startups:
                raise FatalError("too many clients are connecting; try again shortly", "53300")
            login = await self._log_in(connection)
            if isinstance(login, messages.CancelRequest):
                session = self._sessions.get(login.process_id)
                if session and hmac.compare_digest(session.secret, login.secret):
                    session.cancel()
                return None
            if len(self._sessions) >= limits.sessions:
                raise FatalError(f"too many clients already: the limit is {limits.sessions}", "53300")
        except RtdError as error:
            log.debug("refused a connection from %s: %s", connection.peer, error)
            self._host.counters.connections["refused"] += 1
            connection.send(messages.report("FATAL", explain(error)))
            return None
        return login

    async def _log_in(self, connection: Connection) -> Login | messages.CancelRequest:
        login = None
        with anyio.move_on_after(self._host.client_timeout_s) as startup:
            self._startups.add(startup)
            try:
                if not self._is_stopping:
                    login = await log_in(connection, self._host)
            finally:
                self._startups.remove(startup)
        if self._is_stopping:
            raise _stopping()
        if login is None:
            raise FatalError(f"the client did not log in within {self._host.client_timeout_s:g} s", "57014")
        return login

    async def _run_session(self, connection: Connection, login: Login) -> None:
        counters = self._host.counters
        numbers = (number % (2**31 - 1) + 1 for number in self._process_ids)
        process_id = next(number for number in numbers if number not in self._sessions)
        session = Session(self._host, connection, login, process_id, self._sessions)
        self._sessions[process_id] = session
        counters.connections["accepted"] += 1
        counters.sessions += 1
        try:
            await session.serve()
        finally:
            counters.sessions -= 1
            del self._sessions[process_id]


def _stopping() -> FatalError:
    return FatalError("terminating connection because the daemon is stopping", "57P01")
