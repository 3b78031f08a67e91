"""HTTP requests to one daemon, with every failure turned into an rtd error."""

import asyncio
import json
import os
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
import pyarrow as pa
from yarl import URL

from rtd.client import ipc
from rtd.client.sockets import IDLE_S, Socket, Sockets
from rtd.client.transport import ArrowRows, Batches, Document, Executed, NotSentError, UnreachableError, error_of
from rtd.codecs import messages
from rtd.codecs.media import ARROW, JSON
from rtd.codecs.messages import StreamReply, StreamRequest
from rtd.errors import InvalidInputError, RtdError, UnavailableError
from rtd.units import MIB

Query = Mapping[str, str | int | bool | None]
"""A parameter that is None is left out."""

PROMPT = aiohttp.ClientTimeout(sock_connect=10, sock_read=30)
"""For requests that the daemon answers, or refuses, within seconds. A longer silence means that it is gone."""
PATIENT = aiohttp.ClientTimeout(sock_connect=10)
"""For requests whose work grows with the table."""

_CALLS_MAX = 128
_SLICE_BYTES = MIB
_INLINE_BYTES_MAX = 4 * MIB
_UPLOAD_BYTES_PER_S_MIN = 100_000
_NETWORK_ERRORS = (aiohttp.ClientError, OSError)


@dataclass(frozen=True)
class Encoded:
    """A body that is sent as it is."""

    media_type: str
    data: bytes


Body = Document | ArrowRows | Encoded


class Answer(NamedTuple):
    """What comes back on a table's stream."""

    head: StreamReply
    rows: bytes
    """An Arrow stream, or nothing."""


class Connection:
    """It is usable between `open` and `close`, and only on the event loop that opened it, so it needs no lock."""

    _session: aiohttp.ClientSession
    _sockets: Sockets

    def __init__(self, url: str, token: str | None, ca_file: str | os.PathLike[str] | None) -> None:
        self._url = _checked_url(url)
        self._headers = _authorization(token)
        self._tls = True if ca_file is None else _trusting(ca_file)
        self._reached = False
        """Whether anything has ever answered. Until then, a failure to connect means that the address is wrong."""
        # Streams are not counted, or followers of changes could starve the writers.
        self._calls = asyncio.Semaphore(_CALLS_MAX)

    async def open(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._tls, keepalive_timeout=IDLE_S),
            headers=self._headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=MIB,
            middlewares=[_refuse_redirected_stream],
        )
        self._sockets = Sockets(self._open_socket)

    async def close(self) -> None:
        try:
            await self._sockets.close()
        finally:
            await self._session.close()

    async def ask(self, path: str, request: StreamRequest, rows: ArrowRows | None = None) -> Answer | None:
        """Make a small request on a table's stream. Returns None if it has to take its route instead."""
        if not self._sockets.are_carried:
            return None
        if rows is not None and rows.get_total_buffer_size() > messages.REQUEST_BYTES_MAX:
            return None
        try:
            message = messages.pack(request) if rows is None else messages.pack(request, *ipc.encode_small(rows))
        except UnicodeError:  # The text holds half of a surrogate pair, which the route's checks will name.
            return None
        if len(message) > messages.REQUEST_BYTES_MAX:
            return None
        try:
            answer = await self._sockets.exchange(path, message)
        except _NETWORK_ERRORS as error:
            raise self._translate(error) from error
        if answer is None:
            return None
        try:
            reply, found = messages.unpack(answer, StreamReply)
        except InvalidInputError as error:
            raise UnavailableError(f"{self._url} answered on a stream, and not as rtd does: {error}") from None
        if reply.error is not None:
            raise error_of(reply.status, reply.error.code, reply.error.message)
        return Answer(reply, found)

    async def call(
        self,
        method: str,
        path: str,
        query: Query | None = None,
        body: Body | None = None,
        timeouts: aiohttp.ClientTimeout = PROMPT,
    ) -> Document:
        """A request whose reply is a JSON object."""
        async with self._calls, await self._send(method, path, query, body, (JSON,), timeouts) as response:
            return dict(json.loads(await self._read(response)))

    async def fetch(self, path: str, body: ArrowRows) -> pa.Table:
        """A request whose reply is rows, all of which are wanted at once."""
        async with self._calls, self.stream("POST", path, body=body, timeouts=PROMPT) as reply:
            return pa.Table.from_batches([batch async for batch in reply], reply.schema)

    async def execute(self, path: str, body: Document) -> Executed:
        """A request whose reply is rows or a count, as its statement decides."""
        async with self._calls, await self._send("POST", path, None, body, (ARROW, JSON), PATIENT) as response:
            if response.content_type == JSON:
                reply = json.loads(await self._read(response))
                return Executed(reply["rows"], reply["command"], notice=reply.get("notice"))
            rows = Batches(*await ipc.decode(self._chunks(response)))
            return await Executed.with_rows(rows, _number(response, "rtd-rows"))

    @asynccontextmanager
    async def stream(
        self,
        method: str,
        path: str,
        query: Query | None = None,
        body: Body | None = None,
        timeouts: aiohttp.ClientTimeout = PATIENT,
    ) -> AsyncIterator[Batches]:
        """A request whose reply is an Arrow stream."""
        async with await self._send(method, path, query, body, (ARROW,), timeouts) as response:
            schema, batches = await ipc.decode(self._chunks(response))
            yield Batches(schema, batches, _number(response, "rtd-snapshot"), _number(response, "rtd-offset"))

    async def _open_socket(self, path: str) -> Socket:
        url = URL(self._url + path, encoded=True)
        socket = await self._session.ws_connect(url, protocols=[messages.PROTOCOL])
        self._reached = True
        if socket.protocol != messages.PROTOCOL:
            await socket.close()
            raise aiohttp.ClientConnectionError("the subprotocol was not agreed")
        return socket

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        try:
            return await response.read()
        except _NETWORK_ERRORS as error:
            raise self._translate(error) from error

    async def _chunks(self, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        try:
            async for chunk, _ in response.content.iter_chunks():
                yield chunk
        except _NETWORK_ERRORS as error:
            raise UnavailableError(f"the reply from {self._url} broke off; the daemon's log may say why") from error

    async def _send(
        self,
        method: str,
        path: str,
        query: Query | None,
        body: Body | None,
        accepted: tuple[str, ...],
        timeouts: aiohttp.ClientTimeout,
    ) -> aiohttp.ClientResponse:
        """The response, with its body unread. A refusal raises, and so does a reply of a type that is not accepted.

        Rows are asked for in the first of the types.
        """
        headers = {"Accept": accepted[0]}
        data: memoryview | AsyncIterator[memoryview] | None = None
        if body is not None:
            encoded = await _encode(body)
            headers["Content-Type"] = encoded.media_type
            data = memoryview(encoded.data).cast("B")
            if len(data) > _SLICE_BYTES:
                headers["Content-Length"] = str(len(data))
                # The wait for a reply starts only after the upload, which can stall as well.
                total_s = 60 + len(data) / _UPLOAD_BYTES_PER_S_MIN
                timeouts = aiohttp.ClientTimeout(total_s, None, timeouts.sock_read, timeouts.sock_connect)
                data = _slices(data)
        url = URL(self._url + path, encoded=True)
        params = {name: _spell(name, value) for name, value in (query or {}).items() if value is not None}
        try:
            response = await self._session.request(
                method, url, params=params, data=data, headers=headers, timeout=timeouts, allow_redirects=False
            )
        except _NETWORK_ERRORS as error:
            raise self._translate(error) from error
        self._reached = True
        if response.status < 300 and response.content_type in accepted:
            return response
        async with response:
            raise self._refusal(response, await self._read(response))

    def _refusal(self, response: aiohttp.ClientResponse, body: bytes) -> RtdError:
        try:
            error = json.loads(body)["error"]
            return error_of(response.status, error["code"], error["message"])
        except (ValueError, KeyError, TypeError):
            message = f"{self._url} answered {response.status} {response.reason}, and not as rtd does"
            return error_of(response.status, None, message)

    def _translate(self, error: Exception) -> UnavailableError:
        if isinstance(error, aiohttp.ClientSSLError):
            return UnreachableError(
                f"no trusted TLS connection to {self._url}: {error}. For a private CA, set RTD_CA_FILE or pass ca_file"
            )
        cause = str(error) or type(error).__name__
        if isinstance(error, aiohttp.ClientConnectorError) and (error.errno or 0) > 0:
            cause = os.strerror(error.errno or 0)
        is_unsent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
        if is_unsent and not self._reached:
            return UnreachableError(
                f"cannot reach a daemon at {self._url} ({cause}); start one with `rtd serve`, or correct RTD_URL"
            )
        # Something listens there, so it may be a daemon that is restarting.
        self._reached = True
        kind = NotSentError if is_unsent else UnavailableError
        return kind(f"no answer from {self._url} ({cause})")


async def _refuse_redirected_stream(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Rows go to the given address and nowhere else, but `ws_connect` has no way to turn redirects off."""
    response = await send(request)
    if 300 <= response.status < 400 and "Upgrade" in request.headers:
        response.close()
        raise aiohttp.ClientConnectionError("the stream was redirected")
    return response


async def _encode(body: Body) -> Encoded:
    if isinstance(body, Encoded):
        return body
    if isinstance(body, dict):
        return Encoded(JSON, json.dumps(body).encode())
    is_small = body.get_total_buffer_size() <= _INLINE_BYTES_MAX
    return Encoded(ARROW, ipc.encode(body) if is_small else await asyncio.to_thread(ipc.encode, body))


async def _slices(body: memoryview) -> AsyncIterator[memoryview]:
    """A large body goes in slices, so that it is not copied whole into the socket's buffer."""
    for start in range(0, len(body), _SLICE_BYTES):
        yield body[start : start + _SLICE_BYTES]


def _spell(name: str, value: str | int | bool) -> str:
    """A parameter as text. yarl takes no booleans, and would drop half of a surrogate pair without a word."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if text.encode(errors="ignore").decode() != text:
        raise InvalidInputError(f"{name} is not valid Unicode: {text!a}")
    return text


def _number(response: aiohttp.ClientResponse, header: str) -> int | None:
    value = response.headers.get(header, "")
    return int(value) if value.isdigit() else None


def _checked_url(text: str) -> str:
    try:
        url = URL(text if "://" in text else f"http://{text}")
    except ValueError:
        url = URL()
    if url.user is not None or url.password is not None:
        raise InvalidInputError("the daemon's URL must not hold credentials; pass a token instead")
    if url.scheme not in ("http", "https") or not url.host or url.query_string or url.fragment:
        raise InvalidInputError(f"{text!r} is not a daemon's URL; write it like http://127.0.0.1:8470")
    return str(url).rstrip("/")


def _authorization(token: str | None) -> dict[str, str]:
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidInputError("the token must be one line of printable ASCII")
    return {"Authorization": f"Bearer {token}"} if token else {}


def _trusting(ca_file: str | os.PathLike[str]) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise InvalidInputError(f"cannot read CA certificates from {ca_file}: {error}") from error
