"""The open streams to a daemon's tables. Each is a WebSocket that carries one small request at a time."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable

import aiohttp

log = logging.getLogger(__name__)

Socket = aiohttp.ClientWebSocketResponse

_SOCKETS_MAX = 128
# This is shorter than the time for which servers commonly keep an idle connection.
IDLE_S = 4.0
_REPLY_WAIT_S = 30.0
_HANDSHAKE_WAIT_S = 10.0
_CLOSE_WAIT_S = 1.0
_SWEEP_INTERVAL_S = 1.0
# After this long it is worth asking again: the daemon may have been upgraded, or the fault may have passed.
_DECLINED_FOR_S = 60.0


class Sockets:
    """A pool on one event loop. A socket is idle, spent, or held by the one call that is waiting for its reply.

    Calls take and return sockets, and a sweeper task closes those that are spent or have been idle for long, and
    fails the calls whose replies are overdue. It runs only while a socket is open, and `close` ends it.
    """

    def __init__(self, connect: Callable[[str], Awaitable[Socket]]) -> None:
        self._connect = connect
        self._idle: defaultdict[str, list[tuple[Socket, float]]] = defaultdict(list)
        """The idle sockets of each path, with the times of their last use. The most recent is last."""
        self._spent: list[Socket] = []
        self._deadlines: dict[asyncio.Timeout, float] = {}
        self._count = 0
        self._declined_until = 0.0
        self._sweeper: asyncio.Task[None] | None = None

    @property
    def are_carried(self) -> bool:
        """False for a while once a proxy or an older daemon has turned a stream away."""
        return time.monotonic() >= self._declined_until

    async def exchange(self, path: str, request: bytes) -> bytes | None:
        """The reply, or None if nothing was sent and the caller should use a route. Raises network errors."""
        socket = self._take_idle(path)
        is_new = socket is None
        socket = socket or await self._open(path)
        if socket is None:
            return None
        try:
            # The sweeper sets this deadline off, since a timer of its own is a real part of a small call's cost.
            async with asyncio.timeout(None) as deadline:
                self._deadlines[deadline] = time.monotonic() + _REPLY_WAIT_S
                try:
                    await socket.send_bytes(request)
                    reply = await socket.receive()
                finally:
                    del self._deadlines[deadline]
            if reply.type is not aiohttp.WSMsgType.BINARY:
                raise ConnectionResetError("the stream was closed")
        except BaseException as error:
            # Its reply may still come, and must not be taken for that of another request.
            self._spent.append(socket)
            if isinstance(error, Exception):
                self._retire(idle_since=time.monotonic())  # Whatever broke it has probably broken the others.
                if is_new:
                    self._decline(error)
            raise
        self._idle[path].append((socket, time.monotonic()))
        return bytes(reply.data)

    async def close(self) -> None:
        if self._sweeper is not None:
            self._sweeper.cancel()
            await asyncio.wait([self._sweeper])
        self._retire(idle_since=time.monotonic())
        await self._close_spent()

    def _take_idle(self, path: str) -> Socket | None:
        idle = self._idle.get(path)
        while idle:
            socket, used_at = idle.pop()
            # A connection that the other side has dropped no longer has a peer.
            if time.monotonic() - used_at < IDLE_S and socket.get_extra_info("peername") is not None:
                return socket
            self._spent.append(socket)
        return None

    async def _open(self, path: str) -> Socket | None:
        if self._count >= _SOCKETS_MAX:
            return None
        socket = None
        self._count += 1
        try:
            async with asyncio.timeout(_HANDSHAKE_WAIT_S):
                socket = await self._connect(path)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise  # A route would fare no better.
        except (aiohttp.ClientError, OSError) as error:
            self._decline(error)
            return None
        finally:
            if socket is None:
                self._count -= 1
        if self._sweeper is None or self._sweeper.done():
            self._sweeper = asyncio.create_task(self._sweep(), name="rtd socket sweeper")
        return socket

    def _decline(self, cause: Exception) -> None:
        # The error's own text could quote the request's headers, and so the token.
        reason = f"status {cause.status}" if isinstance(cause, aiohttp.ClientResponseError) else type(cause).__name__
        log.info("streams are not carried (%s), so small requests go as HTTP requests", reason)
        self._declined_until = time.monotonic() + _DECLINED_FOR_S

    async def _sweep(self) -> None:
        while self._count:
            await asyncio.sleep(_SWEEP_INTERVAL_S)
            now = time.monotonic()
            for deadline, due in self._deadlines.items():
                if due <= now and not deadline.expired():
                    deadline.reschedule(0)
            self._retire(idle_since=now - IDLE_S)
            await self._close_spent()

    def _retire(self, idle_since: float) -> None:
        for path, idle in list(self._idle.items()):
            while idle and idle[0][1] <= idle_since:
                self._spent.append(idle.pop(0)[0])
            if not idle:
                del self._idle[path]

    async def _close_spent(self) -> None:
        spent = self._spent
        self._spent = []
        self._count -= len(spent)
        await asyncio.gather(*map(_close, spent))


async def _close(socket: Socket) -> None:
    try:
        async with asyncio.timeout(_CLOSE_WAIT_S):
            await socket.close()
    except TimeoutError:
        log.debug("the daemon did not answer the close of a stream, so its connection was dropped")
