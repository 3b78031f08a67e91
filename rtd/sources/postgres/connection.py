"""Connections to PostgreSQL, the COPY data that they carry, and what their failures mean."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from itertools import chain, repeat, takewhile
from operator import itemgetter
from typing import Any, Self, TypeAlias

import anyio
import psycopg
from psycopg import errors, pq, sql
from psycopg.rows import namedtuple_row

from rtd.errors import ConflictError, InvalidInputError, RtdError, UnavailableError
from rtd.sources.postgres.settings import PostgresSettings

Connection: TypeAlias = psycopg.AsyncConnection[Any]

# The URL may override these. A dead network must show within a minute, on an idle connection too.
_DEFAULTS = {
    "fallback_application_name": "rtd",
    "connect_timeout": "10",
    "keepalives_idle": "20",
    "keepalives_interval": "10",
    "keepalives_count": "3",
    "tcp_user_timeout": "50000",
}
# Values arrive as text, so their spelling must not depend on the server's or the role's settings. But lc_monetary is
# left alone, since only it tells whether an amount of money counts cents or yen. With JIT, a look at the catalog
# would spend a second on being compiled. A session that is read-only by default could not keep the publications safe.
_SESSION = """
    SET DateStyle = ISO; SET TimeZone = UTC; SET IntervalStyle = iso_8601; SET extra_float_digits = 3;
    SET bytea_output = hex; SET search_path = ''; SET row_security = off; SET jit = off;
    SET default_transaction_read_only = off;
    SELECT set_config(name, '0', false) FROM pg_settings WHERE name IN ('statement_timeout', 'lock_timeout',
        'transaction_timeout', 'idle_session_timeout', 'idle_in_transaction_session_timeout')
"""
# The SQLSTATEs of passing faults start with these: connections, rollbacks, resources, a slot or lock in use, shutdowns.
_PASSING = ("08", "40", "53000", "53100", "53200", "53300", "53400", "55006", "55P03", "57")
# libpq gives no SQLSTATE for a failure to connect, so lasting ones are known by their text. Each has its fix.
_REFUSALS = {
    r"password authentication failed|no password supplied": "correct the user or the password",
    r"pg_hba\.conf": "allow this user, database and host in pg_hba.conf",
    r"start walsender|start WAL sender": (
        "as a superuser, run ALTER ROLE ... REPLICATION for this user; on Amazon RDS, GRANT rds_replication to it"
    ),
    r'(database|role) ".*" does not exist': "correct the URL",
}
_WAIT_MAX_S = 1.0
_CANCEL_S_MAX = 2.0
_SENDING = (pq.ExecStatus.COPY_OUT, pq.ExecStatus.COPY_BOTH)


class _Cursor(psycopg.AsyncClientCursor[Any]):
    async def execute(self, *arguments: Any, **options: Any) -> Self:
        """When psycopg is cancelled, it has the server cancel the query. But anyio would interrupt that too, and the
        query would go on. So it runs in a task of its own, which is cancelled just once."""
        task = asyncio.create_task(super().execute(*arguments, **options))
        try:
            return await asyncio.shield(task)
        finally:
            while task.cancel():
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([task], timeout=_CANCEL_S_MAX)


@asynccontextmanager
async def connect(settings: PostgresSettings, *, replication: bool = False) -> AsyncIterator[Connection]:
    """Any of the driver's errors within the block leaves it as an `RtdError`."""
    parameters: dict[str, Any] = _DEFAULTS | settings.parameters
    parameters |= {"client_encoding": "UTF8", "replication": "database" if replication else "false"}
    try:
        # A replication connection takes simple queries alone: none prepared, and no parameters sent apart.
        connection = await psycopg.AsyncConnection.connect(
            autocommit=True,
            prepare_threshold=None,
            cursor_factory=_Cursor,
            row_factory=namedtuple_row,
            **parameters,
        )
        try:
            await connection.execute(_SESSION)
            yield connection
        finally:
            await connection.close()
    except psycopg.Error as error:
        raise translate(error) from None


async def query(connection: Connection, text: Any, parameters: Any = None) -> list[Any]:
    return await (await connection.execute(text, parameters)).fetchall()


def translate(error: psycopg.Error) -> RtdError:
    parts = (error.diag.message_primary or str(error), error.diag.message_detail, error.diag.message_hint)
    message = "PostgreSQL: " + "; ".join(" ".join(part.split()) for part in parts if part)
    if error.sqlstate:
        return (UnavailableError if error.sqlstate.startswith(_PASSING) else ConflictError)(message)
    for pattern, fix in _REFUSALS.items():
        if re.search(pattern, message):
            return InvalidInputError(f"{message}; {fix}")
    return (UnavailableError if isinstance(error, psycopg.OperationalError) else ConflictError)(message)


class CopyStream:
    """The COPY data of one command, which carries either a table's rows or the replication stream.

    psycopg has no replication API, so this uses its libpq layer. psycopg2 has one, but upon a keepalive it may confirm
    a position by itself, past transactions that were received and are not durable yet.

    One task owns the stream. Nothing here blocks. `receive` may run in a thread, but not during another call.
    """

    def __init__(self, connection: Connection) -> None:
        self._libpq = connection.pgconn
        self.is_open = False
        self.row_count: int | None = None
        """How many rows the server says that it has sent, once the command has succeeded."""

    async def start(self, command: sql.Composed) -> None:
        self._libpq.send_query(command.as_string().encode())
        await self._flush()
        await self._next_result()
        self.is_open = True

    def receive(self, take: Callable[[Iterator[memoryview]], object]) -> bool:
        """Have `take` read all whole messages that have arrived, and return whether there were any.

        They are at most a socket buffer's worth, or else one.
        """
        self._libpq.consume_input()
        # A copy has a message for each row. Iterators keep that loop out of the interpreter.
        replies = map(self._libpq.get_copy_data, repeat(1))
        messages = takewhile(len, map(itemgetter(1), replies))
        if (first := next(messages, None)) is not None:
            take(chain([first], messages))
        result = None if self._libpq.is_busy() else self._result()
        self.is_open = result is not None and result.status in _SENDING
        return first is not None

    async def wait_readable(self) -> None:
        """This returns after a while in any case, since TLS may hold bytes that the socket no longer shows."""
        with anyio.move_on_after(_WAIT_MAX_S):
            await anyio.wait_readable(self._libpq.socket)

    async def send(self, message: bytes) -> None:
        while not self._libpq.put_copy_data(message):
            await self._flush()
        await self._flush()

    async def finish(self) -> None:
        """Once the stream is no longer open, raise its error if it had one."""
        while (result := await self._next_result()) is not None:
            # The server has ended its half of a replication stream, and the command lasts until this half ends too.
            if result.status == pq.ExecStatus.COPY_IN:
                self._libpq.put_copy_end()
                await self._flush()

    async def _flush(self) -> None:
        while self._libpq.flush():
            await anyio.wait_writable(self._libpq.socket)

    async def _next_result(self) -> pq.abc.PGresult | None:
        while self._libpq.is_busy():
            await self.wait_readable()
            self._libpq.consume_input()
        return self._result()

    def _result(self) -> pq.abc.PGresult | None:
        result = self._libpq.get_result()
        if result is not None and result.status == pq.ExecStatus.FATAL_ERROR:
            error = errors.error_from_result(result)
            # An error that the server did not send is libpq's own, about the connection.
            raise error if error.sqlstate else errors.OperationalError(str(error))
        if result is not None and result.status == pq.ExecStatus.COMMAND_OK:
            self.row_count = result.command_tuples
        return result
