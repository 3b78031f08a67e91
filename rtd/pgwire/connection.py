"""One client's socket, with bounds on the memory and the time that the client can take."""

import asyncio
import logging
import ssl
import sys
from collections.abc import Callable
from typing import NamedTuple, cast

import anyio

from rtd.budget import Budget, Reservation
from rtd.errors import OverloadedError, RtdError, TooLargeError
from rtd.pgwire.errors import PROTOCOL_VIOLATION, FatalError
from rtd.pgwire.messages import Framer
from rtd.tasks import loop_time
from rtd.units import KIB, format_size

log = logging.getLogger(__name__)

_READ_AHEAD_BYTES = 128 * KIB
_UNRESERVED_BYTES_MAX = 64 * KIB
_OUTPUT_BYTES_MAX = 64 * KIB
_BYTES_PER_S_MIN = 64 * KIB
_CLOSE_WAIT_S = 1.0


class Frame(NamedTuple):
    kind: str
    body: bytes
    refusal: RtdError | None = None
    """Why the body was dropped unread. The messages after it can still be read."""


class Connection(asyncio.Protocol):
    """One task at a time reads and writes, and may be cancelled at any point without tearing a message.

    The socket is read ahead while a statement runs, which is how `on_lost` learns that the client has gone. Output
    gathers until `flush`, so that a pipeline is answered in few packets.
    """

    _transport: asyncio.Transport

    def __init__(self, budget: Budget, timeout_s: float, on_made: Callable[["Connection"], None]) -> None:
        self.on_lost: Callable[[], None] = lambda: None
        self.peer = "an unknown address"
        self.is_lost = False
        self.is_encrypted = False
        self.message_bytes_max = budget.request_bytes_max // 2
        """A message is in memory twice, as it came and as it is parsed."""
        self._budget = budget
        self._timeout_s = timeout_s
        self._on_made = on_made
        self._input = Framer()
        self._wanted_bytes = 0
        self._reservation: Reservation | None = None
        self._output: list[bytes] = []
        self._output_bytes = 0
        self._is_reading = True
        self._may_write = True
        self._changed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)  # uvloop has set TCP_NODELAY on it.
        if address := transport.get_extra_info("peername"):
            self.peer = address[0]
        self._on_made(self)

    def data_received(self, data: bytes) -> None:
        self._input.feed(data)
        if self._is_reading and len(self._input) >= max(self._wanted_bytes, _READ_AHEAD_BYTES):
            self._is_reading = False
            self._transport.pause_reading()
        self._changed.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost = True
        self._changed.set()
        self.on_lost()

    def pause_writing(self) -> None:
        self._may_write = False

    def resume_writing(self) -> None:
        self._may_write = True
        self._changed.set()

    @property
    def has_input(self) -> bool:
        return len(self._input) > 0

    async def wait_for_input(self, timeout_s: float) -> bool:
        """Return whether the next message began in time. The one before it is done with."""
        self._release()
        return await self._fill(1, loop_time() + timeout_s)

    async def receive_startup(self, bytes_max: int) -> bytes:
        await self._expect(4)
        size = self._input.startup_size(bytes_max)
        await self._expect(4 + size)
        return self._input.take(4, size)

    async def receive(self, bytes_max: int | None = None) -> Frame:
        """The next message. A large one holds its part of the budget until the next is asked for."""
        self._release()
        await self._expect(5)
        kind, size = self._input.header()
        bytes_max = bytes_max or self.message_bytes_max
        try:
            if size > bytes_max:
                raise TooLargeError(f"a message of {format_size(size)} passes the limit of {format_size(bytes_max)}")
            if size > _UNRESERVED_BYTES_MAX:
                self._reservation = await self._budget.requests.reserve(2 * size)
        except (TooLargeError, OverloadedError) as refusal:
            self._input.skip(5 + size)
            return Frame(kind, b"", refusal)
        await self._expect(5 + size)
        return Frame(kind, self._input.take(5, size))

    def send(self, data: bytes) -> None:
        self._output.append(data)
        self._output_bytes += len(data)

    async def flush_if_full(self) -> None:
        if self._output_bytes >= _OUTPUT_BYTES_MAX:
            await self.flush()

    async def flush(self) -> None:
        """Send what has gathered, and wait while the client is behind. One that has stopped reading is dropped."""
        self._write()
        if self._may_write:
            return
        with self._budget.results.take(self._transport.get_write_buffer_size()):
            while not self._may_write:
                unsent = self._transport.get_write_buffer_size()
                deadline = loop_time() + self._timeout_s
                while not self._may_write and await self._wait(deadline):
                    pass
                if not self._may_write and self._transport.get_write_buffer_size() >= unsent:
                    log.warning("dropped a client at %s that had not read for %g s", self.peer, self._timeout_s)
                    self._transport.abort()
                    raise _lost()

    async def start_tls(self, context: ssl.SSLContext) -> None:
        """Agree to an SSLRequest, and shake hands."""
        if self.has_input:  # Anyone on the way could have put it there, and it would pass for the client's own.
            raise FatalError("received unencrypted data after SSL request", PROTOCOL_VIOLATION)
        self.send(b"S")
        self._write()
        self._wanted_bytes = sys.maxsize  # The old transport must not be paused once the new one has taken over.
        try:
            transport = await asyncio.get_running_loop().start_tls(self._transport, self, context, server_side=True)
        except OSError as error:
            self.is_lost = True
            raise FatalError(f"the TLS handshake failed: {error}", PROTOCOL_VIOLATION) from None
        except BaseException:
            self.is_lost = True
            raise
        if transport is None:
            raise _lost()
        self._transport = transport
        self._wanted_bytes = 0
        self.is_encrypted = True

    async def close(self) -> None:
        """The client gets a moment to take the last output."""
        self._release()
        self._write()
        self._transport.close()
        with anyio.move_on_after(_CLOSE_WAIT_S, shield=True):
            while not self.is_lost:
                self._changed.clear()
                await self._changed.wait()
        self.abort()

    def abort(self) -> None:
        self._transport.abort()

    def _write(self) -> None:
        if self._output and not self._transport.is_closing():
            self._transport.write(b"".join(self._output))
        self._output.clear()
        self._output_bytes = 0

    def _release(self) -> None:
        if self._reservation is not None:
            self._reservation.release()
            self._reservation = None

    async def _expect(self, size: int) -> None:
        if len(self._input) < size and not await self._fill(size, loop_time() + self._timeout_s):
            raise FatalError("the rest of a message did not come in time", PROTOCOL_VIOLATION)

    async def _fill(self, size: int, deadline: float) -> bool:
        """Return whether so many bytes came in time. Those that come put the deadline off, so a trickle misses it."""
        self._wanted_bytes = size
        try:
            while (had := len(self._input)) < size:
                if not self._is_reading and not self._transport.is_closing():
                    self._is_reading = True
                    self._transport.resume_reading()
                if not await self._wait(deadline):
                    return False
                earned_s = (len(self._input) - had) / _BYTES_PER_S_MIN
                deadline = max(deadline, min(deadline + earned_s, loop_time() + self._timeout_s))
        finally:
            self._wanted_bytes = 0
        return True

    async def _wait(self, deadline: float) -> bool:
        """Wait for anything to happen on the socket. Returns false if the deadline has passed already."""
        if self.is_lost:
            raise _lost()
        if (left_s := deadline - loop_time()) <= 0:
            return False
        self._changed.clear()
        timer = asyncio.get_running_loop().call_later(left_s, self._changed.set)
        try:
            await self._changed.wait()
        finally:
            timer.cancel()
        return True


def _lost() -> FatalError:
    return FatalError("the connection was lost", "08006")
