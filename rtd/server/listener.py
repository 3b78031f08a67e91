"""The listening socket, and uvicorn on it, with bounds on what a client can hold."""

import asyncio
import logging
import os
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from functools import partial
from http import HTTPStatus
from typing import Any, cast

import anyio
import uvicorn
from starlette.types import ASGIApp, Receive, Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from rtd.codecs import messages
from rtd.errors import InvalidInputError, RtdError, UnavailableError
from rtd.server.config import Address, Config
from rtd.server.iceberg_errors import error_reply_at
from rtd.server.replies import HangUp, HttpError
from rtd.tasks import task_group
from rtd.units import KIB, format_size

log = logging.getLogger(__name__)

HEAD_BYTES_MAX = 60 * KIB
STOP_GRACE_S = 10
_BACKLOG = 2048
_HEAD_TOO_LARGE = HttpError(
    431,
    "too_large",
    f"the URL and headers pass {format_size(HEAD_BYTES_MAX)}; send a long filter in a POST to .../scan",
)


@contextmanager
def bind(address: Address, timeout_s: float, flag: str = "--listen") -> Iterator[socket.socket]:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise UnavailableError(f"cannot listen on {address}: {reason}; choose another address with {flag}") from None
    with listener:
        # Connections inherit these. They find a follower whose machine went away without a word.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        probe_s = min(max(1, int(timeout_s / 3)), 3600)
        for option, value in (
            ("TCP_KEEPIDLE", probe_s),
            ("TCP_KEEPINTVL", probe_s),
            # Later than a reply's own deadline, which also names the slow client among the table's problems.
            ("TCP_USER_TIMEOUT", 2 * timeout_s * 1e3),
        ):
            if hasattr(socket, option):
                listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), min(int(value), 2**31 - 1))
        yield listener


def load_certificate(config: Config, context: ssl.SSLContext | None = None) -> ssl.SSLContext | None:
    """Return the TLS context, if TLS is configured. New connections on a given context get the new certificate."""
    if not (config.tls_cert and config.tls_key):
        return None
    try:
        # A bad pair would leave a live context unusable, so it is tried on a fresh one first.
        fresh = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        for target in filter(None, (fresh, context)):
            target.load_cert_chain(config.tls_cert, config.tls_key, password="")
    except OSError as error:
        raise InvalidInputError(
            f"tls_cert, tls_key: cannot load {config.tls_cert} with {config.tls_key}: {error.strerror}; "
            "give a PEM certificate chain and its unencrypted key"
        ) from None
    return context or fresh


@asynccontextmanager
async def accept(
    listener: socket.socket, app: ASGIApp, tls: ssl.SSLContext | None, timeout_s: float
) -> AsyncIterator[None]:
    """Serve `app` during the block. Requests under way then get a while to finish, and none outlives the block."""
    server = _Server(
        uvicorn.Config(
            app,
            ws=_WebSocket,
            ws_max_size=messages.REQUEST_BYTES_MAX,
            ws_per_message_deflate=False,
            ws_ping_interval=None,  # An idle stream is closed, like any other idle connection.
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            headers=[("x-content-type-options", "nosniff")],
            timeout_keep_alive=int(timeout_s) + 1,
        )
    )
    # uvicorn would listen by itself, but it has no setting that bounds a TLS handshake.
    tls_options: dict[str, Any] = {"ssl": tls, "ssl_handshake_timeout": timeout_s} if tls else {}
    connect = partial(_Connection, server, timeout_s)
    async with task_group() as tasks:
        loop = asyncio.get_running_loop()
        accepting = await loop.create_server(connect, sock=listener, backlog=_BACKLOG, **tls_options)
        tasks.start_soon(server.serve_until_stop)
        try:
            yield
        finally:
            accepting.close()
            with anyio.CancelScope(shield=True):
                await server.stop()


class _Server(uvicorn.Server):
    """uvicorn as one of the daemon's tasks. It runs from `serve_until_stop` until `stop` returns."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self._stopped = anyio.Event()

    def capture_signals(self) -> Any:
        return nullcontext()  # The daemon handles the signals, because it must commit after the server has stopped.

    async def serve_until_stop(self) -> None:
        try:
            with anyio.CancelScope(shield=True):
                await self.serve(sockets=[])
        finally:
            self._stopped.set()

    async def stop(self) -> None:
        """uvicorn's own wait would include idle TLS connections, whose clients need not answer their closing."""
        state = self.server_state
        self.should_exit = True
        self.force_exit = True
        with anyio.move_on_after(STOP_GRACE_S):
            await self._stopped.wait()
            # There is no event for the end of the last reply.
            while state.tasks or any(one.transport.get_write_buffer_size() for one in state.connections):  # noqa: ASYNC110
                await anyio.sleep(0.005)
        for connection in list(state.connections):
            connection.transport.abort()
        if state.tasks:
            log.info("dropping %d unfinished requests", len(state.tasks))
            await asyncio.wait(state.tasks)


class _WebSocket(WebSocketsSansIOProtocol):
    def shutdown(self) -> None:
        """uvicorn would close it at once. The stream's handler closes it, after the reply that is under way."""


class _OnePacket:
    """Stands in for the transport of one reply, and sends its head with its body, so that the client wakes once."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.close = transport.close
        self.is_closing = transport.is_closing
        self._transport = transport
        self._head: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._head is None:
            self._head = data
        else:
            self._transport.writelines((self._head, data))
            self._head = b""


class _Connection(HttpToolsProtocol):
    """uvicorn's HTTP, with the limits that an ASGI application cannot enforce.

    A request's head has a size limit and a deadline. A request lasts no longer than its connection, and `HangUp` breaks
    the connection of a reader that has stalled. This relies on uvicorn's internals, so pyproject.toml caps its version.
    """

    def __init__(self, server: uvicorn.Server, timeout_s: float) -> None:
        super().__init__(server.config, server.server_state, {})
        self.app = self._serve
        self.url = b""
        self._timeout_s = timeout_s
        self._head_deadline: asyncio.TimerHandle | None = None
        self._head_bytes = 0
        self._request: anyio.CancelScope | None = None
        self._served: RequestResponseCycle | None = None
        self._closes_after_body = False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._set_head_deadline(self._timeout_s)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > HEAD_BYTES_MAX:
            self._refuse(_HEAD_TOO_LARGE)

    def on_headers_complete(self) -> None:
        # The bytes that have arrived may be mostly body, so the head is measured if they are too many.
        is_suspect = self._head_bytes > HEAD_BYTES_MAX
        if is_suspect and len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > HEAD_BYTES_MAX:
            self._refuse(_HEAD_TOO_LARGE)
            raise HangUp  # This stops the parser.
        self._head_bytes = 0
        self._set_head_deadline(None)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if not self.pipeline:
            self.flow.resume_reading()  # A large body pauses reading, and nobody would then see the client leave.
        if self._closes_after_body and self.cycle.response_complete:
            self.transport.close()

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self._set_head_deadline(self._timeout_s)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        # The kernel has given up on the client, which no handler learns of.
        if isinstance(exc, TimeoutError) and self.cycle is not None and not self.cycle.response_complete:
            log.warning("dropped a client of %s that had stopped reading or answering", self.cycle.scope["path"])
        super().connection_lost(exc)
        self._set_head_deadline(None)
        if self._request is not None and self._served is not None:
            self._served.disconnected = True
            self._request.cancel()

    def send_400_response(self, msg: str) -> None:
        self._refuse(InvalidInputError("this is not a valid HTTP request; are its path and query percent-encoded?"))

    async def _serve(self, scope: Scope, receive: Receive, send: Any) -> None:
        # With pipelining, `self.cycle` is the request that arrived last, and not the one that is being served.
        # uvicorn's `send` is a bound method of the cycle that we need.
        cycle: RequestResponseCycle = send.__self__
        self._served = cycle
        try:
            if not self.transport.is_closing():
                with anyio.CancelScope() as self._request:
                    await self.config.loaded_app(scope, receive, partial(self._send, cycle))
        except HangUp:
            self.transport.abort()  # Closing would wait for the client to read what is buffered.
        # If the client is gone, uvicorn must not log the missing reply as a fault of the application.
        cycle.disconnected |= self.transport.is_closing()

    def _send(self, cycle: RequestResponseCycle, message: Any) -> Awaitable[None]:
        # A write that fails closes the transport at once, but `connection_lost` is only called later.
        cycle.disconnected |= self.transport.is_closing()
        if message["type"] == "http.response.start":
            # Closing on an unread body resets the connection, and the client would never see why it was refused.
            if cycle.more_body and not (cycle.keep_alive or cycle.waiting_for_100_continue):
                cycle.keep_alive = True
                self._closes_after_body = True
            if cycle.scope["method"] != "HEAD" and b"content-length" in dict(message["headers"]):
                cycle.transport = cast(asyncio.Transport, _OnePacket(self.transport))
        return cycle.send(message)

    def _set_head_deadline(self, delay_s: float | None) -> None:
        if self._head_deadline is not None:
            self._head_deadline.cancel()
        self._head_deadline = None if delay_s is None else self.loop.call_later(delay_s, self.transport.abort)

    def _refuse(self, error: RtdError) -> None:
        if self.transport.is_closing():
            return
        reply = error_reply_at(self.url.decode("latin-1"), error, str(error))
        status = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}".encode()
        head = [status, *(b"%s: %s" % header for header in reply.raw_headers), b"connection: close"]
        self.transport.write(b"\r\n".join([*head, b"", reply.body]))
        self.transport.close()
