"""The listening socket and its connections: uvicorn's HTTP, with bounds on what a client can hold."""

import asyncio
import logging
import os
import socket
import ssl
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import asynccontextmanager, contextmanager
from email.utils import formatdate
from functools import partial
from http import HTTPStatus
from typing import Any, cast

import anyio
import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from rtd.codecs import messages
from rtd.errors import InvalidInputError, RtdError, UnavailableError
from rtd.server.config import Address, Config
from rtd.server.replies import HangUp, HttpError, error_reply
from rtd.tasks import task_group
from rtd.units import KIB, format_size

log = logging.getLogger(__name__)

HEAD_BYTES_MAX = 60 * KIB
STOP_GRACE_S = 10
_BACKLOG = 2048


@contextmanager
def bind(address: Address, timeout_s: float) -> Iterator[socket.socket]:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise UnavailableError(f"cannot listen on {address}: {reason}; choose another address with --listen") from None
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
    """The TLS context, if TLS is configured. New connections on a given context get the new certificate."""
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


class _Joiner:
    """Stands in for the transport of one reply, and sends its head with its body: one system call and one packet."""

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
    """A request lasts no longer than its connection, and its head has a size limit."""

    def __init__(self, config: uvicorn.Config, state: ServerState) -> None:
        super().__init__(config, state, {})
        self._application: ASGIApp = self.app
        self.app = self._serve
        self._request: anyio.CancelScope | None = None
        # uvicorn's `self.cycle` is the request that arrived last. With pipelining, an earlier one is being served.
        self._served: RequestResponseCycle | None = None
        self._waiting: deque[RequestResponseCycle] = deque()
        self._answered_at = time.monotonic()
        self._head_bytes = 0
        self._lingering = False

    def idle_s(self) -> float:
        """How long the client has owed us a whole request head."""
        busy = self.cycle is not None and not self.cycle.response_complete
        return 0 if busy else time.monotonic() - self._answered_at

    def hang_up(self) -> None:
        self._give_up_reply()
        # Closing would wait for the client to read what is buffered.
        self.transport.abort()

    def _give_up_reply(self) -> None:
        """Have uvicorn drop the rest of the reply, and not log its absence as a fault of the application."""
        if self._served is not None:
            self._served.disconnected = True

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._served = self._waiting.popleft()
        if self.transport.is_closing():
            return self.hang_up()
        try:
            with anyio.CancelScope() as self._request:
                await self._application(scope, receive, partial(self._send, self._served))
        except HangUp:
            self.hang_up()

    def _send(self, cycle: RequestResponseCycle, message: Any) -> Awaitable[None]:
        if self.transport.is_closing():
            # A write that fails closes the transport at once, but `connection_lost` is only called later.
            self._give_up_reply()
        elif message["type"] == "http.response.start":
            # Closing on an unread body resets the connection, and the client would never see why it was refused.
            if cycle.more_body and not (cycle.keep_alive or cycle.waiting_for_100_continue):
                self._lingering = cycle.keep_alive = True
            if cycle.scope["method"] != "HEAD" and b"content-length" in dict(message["headers"]):
                cycle.transport = cast(asyncio.Transport, _Joiner(self.transport))
        return cycle.send(message)

    def connection_lost(self, exc: Exception | None) -> None:
        # The kernel has given up on the client, which no handler learns of.
        if isinstance(exc, TimeoutError) and self.cycle is not None and not self.cycle.response_complete:
            log.warning("dropped a client of %s that had stopped reading or answering", self.cycle.scope["path"])
        super().connection_lost(exc)
        self._give_up_reply()
        if self._request is not None:
            self._request.cancel()

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > HEAD_BYTES_MAX:
            self._refuse_head()

    def on_headers_complete(self) -> None:
        # What has arrived may be mostly body, so only a suspect is measured.
        suspect = self._head_bytes > HEAD_BYTES_MAX
        self._head_bytes = 0
        if suspect and len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > HEAD_BYTES_MAX:
            self._refuse_head()
            raise HangUp  # Stops the parser.
        previous = self.cycle
        super().on_headers_complete()
        if self.cycle is not previous:  # An upgrade to a WebSocket gets no cycle.
            self._waiting.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self._lingering and self.cycle.response_complete:
            self.transport.close()

    def on_response_complete(self) -> None:
        self._answered_at = time.monotonic()
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(InvalidInputError("this is not a valid HTTP request; are its path and query percent-encoded?"))

    def _refuse_head(self) -> None:
        message = f"the URL and headers pass {format_size(HEAD_BYTES_MAX)}; send a long filter in a POST to .../scan"
        self._refuse(HttpError(431, "too_large", message))

    def _refuse(self, error: RtdError) -> None:
        if self.transport.is_closing():
            return
        reply = error_reply(error, str(error))
        status = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}".encode()
        head = [status, *(b"%s: %s" % header for header in reply.raw_headers), b"connection: close"]
        self.transport.write(b"\r\n".join([*head, b"", reply.body]))
        self.transport.close()


@asynccontextmanager
async def accept(
    listener: socket.socket, app: ASGIApp, tls: ssl.SSLContext | None, timeout_s: float
) -> AsyncIterator[None]:
    """Serve `app` during the block. Requests under way then get a while to finish; none outlives the block."""
    settings = uvicorn.Config(
        app,
        http="httptools",
        ws="websockets-sansio",
        ws_max_size=messages.REQUEST_BYTES_MAX,
        ws_per_message_deflate=False,
        ws_ping_interval=None,  # An idle stream is closed, like any other idle connection.
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=int(timeout_s) + 1,
    )
    settings.load()
    state = ServerState()
    _stamp_headers(state)
    tls_options: dict[str, Any] = {"ssl": tls, "ssl_handshake_timeout": timeout_s} if tls else {}
    server = await asyncio.get_running_loop().create_server(
        lambda: _Connection(settings, state), sock=listener, backlog=_BACKLOG, **tls_options
    )
    try:
        async with task_group() as tasks:
            tasks.start_soon(_sweep_connections, state, timeout_s)
            yield
            tasks.cancel_scope.cancel()
    finally:
        server.close()
        with anyio.CancelScope(shield=True):
            await _drain(state)


def _connections(state: ServerState) -> list[_Connection]:
    return [connection for connection in state.connections if isinstance(connection, _Connection)]


def _stamp_headers(state: ServerState) -> None:
    state.default_headers = [(b"date", formatdate(usegmt=True).encode()), (b"x-content-type-options", b"nosniff")]


async def _sweep_connections(state: ServerState, timeout_s: float) -> None:
    while True:
        await anyio.sleep(min(1, timeout_s / 4))
        _stamp_headers(state)
        for connection in _connections(state):
            if connection.idle_s() > timeout_s:
                connection.hang_up()


async def _drain(state: ServerState) -> None:
    for connection in _connections(state):
        connection.shutdown()
    with anyio.move_on_after(STOP_GRACE_S):
        # uvicorn has no event for the last connection's end.
        while state.tasks or any(c.transport.get_write_buffer_size() for c in state.connections):  # noqa: ASYNC110
            await anyio.sleep(0.005)
    if state.tasks:
        log.info("dropping %d unfinished requests", len(state.tasks))
    for connection in _connections(state):
        connection.hang_up()
    for stream in state.connections - set(_connections(state)):
        stream.transport.abort()
    if state.tasks:
        await asyncio.wait(state.tasks)
