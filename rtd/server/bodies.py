"""Reading and decoding request bodies within the memory budget.

A body's declared length is reserved before it is read. What it needs beyond that shows only on the way: a chunked
body keeps coming, a compressed one swells. If requests waited for that while holding their first part, they could all
wait for each other. So they grow without waiting while the share has room, and when it has none, one of them at a time
may overdraw it. That one waits for no memory, so it always finishes and lets the next go on.
"""

import asyncio
import io
import json
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Protocol, Self, TypeVar

import anyio

from rtd.budget import Reservation
from rtd.errors import InvalidInputError, OverloadedError, TooLargeError
from rtd.rows.media import JSON
from rtd.server.call import Call
from rtd.server.replies import HangUp, HttpError
from rtd.units import KIB, MIB, format_size

DOCUMENT_BYTES_MAX = 4 * MIB
# Each byte that arrives buys a little time, and a client cannot save up more than `client_timeout`.
BYTES_PER_SECOND_MIN = 32 * KIB

# The first try at decoding allows this much. It covers nearly all bodies, and keeps a small one's work small.
_SWELLING = 8
_FIRST_TRY_BYTES_MIN = 256 * KIB


class _Sized(Protocol):
    def get_total_buffer_size(self) -> int: ...


T = TypeVar("T", bound=_Sized)


def check_media_type(call: Call, allowed: Collection[str]) -> None:
    media_type = call.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type in allowed:
        return
    if media_type == "application/x-www-form-urlencoded":
        fault = f"Content-Type is {media_type}, which curl sends unless told otherwise"
    else:
        fault = f"cannot read Content-Type {media_type!r}" if media_type else "Content-Type is missing"
    options = f" (or {', '.join(other for other in allowed if other != JSON)})" if len(allowed) > 1 else ""
    raise InvalidInputError(f"{fault}; say what the body is, as in -H 'Content-Type: {JSON}'{options}")


class Body:
    """`async with Body(call) as body` reads it. Its memory, and that of what it decodes to, is held for the block."""

    _reservation: Reservation

    def __init__(self, call: Call, bytes_max: int | None = None) -> None:
        self.data = b""
        self._call = call
        self._engine = call.service.engine
        self._share = self._engine.budget.requests
        self._bytes_max = self._engine.budget.request_bytes_max if bytes_max is None else bytes_max
        self._overdrawn = False

    async def __aenter__(self) -> Self:
        declared = int(self._call.headers.get("content-length", 0))
        self._check_size(declared)
        self._reservation = await self._share.reserve(declared)
        try:
            self.data = await self._receive()
        except BaseException:
            self._settle(0)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.data = b""
        self._settle(0)

    async def decode(self, decode: Callable[[bytes, int], T]) -> T:
        """Run `decode(data, limit_bytes)`, which raises `TooLargeError` rather than pass the limit."""
        size = len(self.data)
        compute = self._engine.runtime.compute
        first_limit = min(max(size * _SWELLING, _FIRST_TRY_BYTES_MIN), self._bytes_max)
        try:
            await self._grow(size + first_limit)
            decoded = await compute(partial(decode, self.data, first_limit), size)
        except TooLargeError:
            if first_limit == self._bytes_max:
                raise
            await self._grow(size + self._bytes_max)
            decoded = await compute(partial(decode, self.data, self._bytes_max), self._bytes_max)
        self.data = b""
        self._settle(max(size, decoded.get_total_buffer_size()))
        return decoded

    async def _receive(self) -> bytes:
        timeout_s = self._call.service.config.client_timeout
        clock = asyncio.get_running_loop().time
        credit_s = timeout_s
        received = io.BytesIO()
        while True:
            began = clock()
            try:
                # A third the cost of an anyio deadline, and `receive` has no cleanup to shield.
                async with asyncio.timeout_at(began + credit_s):
                    message = await self._call.receive()
            except TimeoutError:
                pace = f"pause for less than {timeout_s:g} s and keep up {format_size(BYTES_PER_SECOND_MIN)}/s"
                raise HttpError(408, "timeout", f"the body is too slow; {pace}", {"connection": "close"}) from None
            if message["type"] == "http.disconnect":
                raise HangUp
            chunk: bytes = message["body"]
            credit_s = min(timeout_s, credit_s - (clock() - began) + len(chunk) / BYTES_PER_SECOND_MIN)
            size = received.tell() + len(chunk)
            if size > self._reservation.size:
                self._check_size(size)
                await self._grow(size)
            if not message["more_body"] and size == len(chunk):
                return chunk
            received.write(chunk)
            if not message["more_body"]:
                return received.getvalue()

    def _check_size(self, size: int) -> None:
        if size > self._bytes_max:
            raise TooLargeError(f"the body is larger than the limit of {format_size(self._bytes_max)} for one request")

    async def _grow(self, size: int) -> None:
        if not self._overdrawn and self._share.used - self._reservation.size + size > self._share.limit:
            with anyio.move_on_after(self._call.service.config.write_wait):
                await self._call.service.overdraft.acquire()
                self._overdrawn = True
            if not self._overdrawn:
                raise OverloadedError(f"the memory for {self._share.name} is in use; try again shortly")
        self._reservation.resize(size)

    def _settle(self, size: int) -> None:
        self._reservation.resize(size)
        if self._overdrawn and (not size or self._share.used <= self._share.limit):
            self._overdrawn = False
            self._call.service.overdraft.release()


async def read_document(call: Call) -> dict[str, Any]:
    """The body as a JSON object."""
    if "content-type" in call.headers:
        check_media_type(call, (JSON,))
    if call.headers.get("content-encoding", "identity").lower() != "identity":
        raise InvalidInputError("only rows may be sent compressed; leave out Content-Encoding")
    engine = call.service.engine
    async with Body(call, min(DOCUMENT_BYTES_MAX, engine.budget.request_bytes_max)) as body:
        return await engine.runtime.compute(partial(_parse_document, body.data), len(body.data))


def _parse_document(data: bytes) -> dict[str, Any]:
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
        # JSON can spell half of a surrogate pair, which no file or Arrow array can hold.
        json.dumps(document, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise InvalidInputError("the body's JSON is nested too deeply") from None
    except ValueError as error:
        raise InvalidInputError(f"the body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise InvalidInputError("the body must be a JSON object")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r} is given twice")
        members[key] = value
    return members
