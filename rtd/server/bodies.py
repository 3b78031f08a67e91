"""Reading and decoding request bodies within the memory budget."""

import asyncio
import io
import json
import logging
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Protocol, Self, TypeVar

import pyarrow as pa

from rtd.codecs.decoding import ReadOptions, decode, decode_in_place
from rtd.codecs.decoding.options import DEFAULT_OPTIONS
from rtd.codecs.media import ARROW, JSON
from rtd.errors import InvalidInputError, TooLargeError
from rtd.format.schema import TableSchema
from rtd.server.body_memory import Holding
from rtd.server.replies import HangUp, HttpError
from rtd.server.request import Request
from rtd.server.routing import Parameters
from rtd.units import KIB, MIB, format_size

log = logging.getLogger(__name__)

DOCUMENT_BYTES_MAX = 4 * MIB
# Each byte that arrives buys a little time, and a client cannot save up more than `client_timeout`.
BYTES_PER_SECOND_MIN = 32 * KIB

# The first try at decoding allows this much. It covers nearly all bodies, and keeps a small one's work small.
_SWELLING = 8
_FIRST_TRY_BYTES_MIN = 256 * KIB

# A large body's reservation is compared with its pace at each interval, and may be only so far ahead of it.
_REVIEWED_BYTES_MIN = MIB
_REVIEW_INTERVAL_S = 0.25
_INTERVALS_AHEAD = 8


class _Sized(Protocol):
    def get_total_buffer_size(self) -> int: ...


T = TypeVar("T", bound=_Sized)
P = TypeVar("P", bound=Parameters)


def check_media_type(request: Request, allowed: Collection[str]) -> None:
    media_type = request.media_type
    if media_type in allowed:
        return
    if media_type == "application/x-www-form-urlencoded":
        fault = f"Content-Type is {media_type}, which curl sends unless told otherwise"
    else:
        fault = f"cannot read Content-Type {media_type!r}" if media_type else "Content-Type is missing"
    options = f" (or {', '.join(other for other in allowed if other != JSON)})" if len(allowed) > 1 else ""
    raise InvalidInputError(f"{fault}; say what the body is, as in -H 'Content-Type: {JSON}'{options}")


class Body:
    """`async with Body(request) as body` reads it. Its memory, and that of what it decodes to, is held for the block.

    A body that came as a message of a stream is passed in as `received`.
    """

    def __init__(self, request: Request, bytes_max: int | None = None, *, received: bytes | None = None) -> None:
        self.data = received or b""
        self._is_received = received is not None
        self._request = request
        self._engine = request.service.engine
        self._memory = Holding(request.service.body_memory)
        self._bytes_max = self._engine.budget.request_bytes_max if bytes_max is None else bytes_max
        self._arrived_bytes = 0
        self._review: asyncio.TimerHandle | None = None

    async def __aenter__(self) -> Self:
        declared = len(self.data) if self._is_received else int(self._request.headers.get("content-length", 0))
        self._check_size(declared)
        await self._memory.reserve(declared)
        if self._is_received:
            return self
        try:
            if declared > _REVIEWED_BYTES_MIN:
                self._review_later()
            self.data = await self._receive()
        except BaseException:
            self._memory.resize(0)
            raise
        finally:
            if self._review is not None:
                self._review.cancel()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.data = b""
        self._memory.resize(0)

    async def rows(
        self, schema: TableSchema, media_type: str, encoding: str | None = None, options: ReadOptions = DEFAULT_OPTIONS
    ) -> pa.Table | pa.RecordBatch:
        """Decode the body as rows for a table."""
        is_plain_arrow = media_type == ARROW and encoding is None and options is DEFAULT_OPTIONS
        if is_plain_arrow and (batch := decode_in_place(self.data, schema, limit_bytes=self._bytes_max)) is not None:
            return batch
        return await self.decode(
            lambda data, limit: decode(data, media_type, schema, limit_bytes=limit, encoding=encoding, options=options)
        )

    async def evolved_rows(
        self, schema: TableSchema, media_type: str, encoding: str | None, options: ReadOptions
    ) -> pa.Table:
        """Decode the body as rows for `evolve_for`. The body is kept, so this can be repeated under a newer schema."""
        data = self.data
        read = partial(decode, media_type=media_type, schema=schema, encoding=encoding, options=options, evolve=True)
        rows = await self.decode(lambda data, limit: read(data, limit_bytes=limit))
        self.data = data
        await self._memory.grow(len(data) + rows.get_total_buffer_size())
        return rows

    async def decode(self, decoder: Callable[[bytes, int], T]) -> T:
        """Run `decoder(data, limit_bytes)`, which raises `TooLargeError` rather than pass the limit."""
        size = len(self.data)
        compute = self._engine.runtime.compute
        first_limit = min(max(size * _SWELLING, _FIRST_TRY_BYTES_MIN), self._bytes_max)
        try:
            await self._memory.grow(size + first_limit)
            decoded = await compute(partial(decoder, self.data, first_limit), size)
        except TooLargeError:
            if first_limit == self._bytes_max:
                raise
            await self._memory.grow(size + self._bytes_max)
            decoded = await compute(partial(decoder, self.data, self._bytes_max), self._bytes_max)
        self.data = b""
        self._memory.resize(max(size, decoded.get_total_buffer_size()))
        return decoded

    async def _receive(self) -> bytes:
        timeout_s = self._request.service.config.client_timeout
        clock = asyncio.get_running_loop().time
        credit_s = timeout_s
        received = io.BytesIO()
        while True:
            began = clock()
            try:
                # This costs a third of what an anyio deadline does, and `receive` has no cleanup to shield.
                async with asyncio.timeout_at(began + credit_s):
                    message = await self._request.receive()
            except TimeoutError:
                log.warning("dropped a client of %s whose body came too slowly", self._request.path)
                pace = f"pause for less than {timeout_s:g} s and keep up {format_size(BYTES_PER_SECOND_MIN)}/s"
                raise HttpError(408, "timeout", f"the body is too slow; {pace}", {"connection": "close"}) from None
            if message["type"] == "http.disconnect":
                raise HangUp
            chunk: bytes = message["body"]
            credit_s = min(timeout_s, credit_s - (clock() - began) + len(chunk) / BYTES_PER_SECOND_MIN)
            self._arrived_bytes += len(chunk)
            if self._arrived_bytes > self._memory.size:
                self._check_size(self._arrived_bytes)
                await self._memory.grow(self._arrived_bytes)
            if not message["more_body"] and self._arrived_bytes == len(chunk):
                return chunk
            received.write(chunk)
            if not message["more_body"]:
                return received.getvalue()

    def _review_later(self) -> None:
        loop = asyncio.get_running_loop()
        self._review = loop.call_later(_REVIEW_INTERVAL_S, self._give_back_unused, self._arrived_bytes)

    def _give_back_unused(self, arrived_before: int) -> None:
        """A slow upload keeps only what it has sent or is about to, and not all that it has declared."""
        expected = self._arrived_bytes + _INTERVALS_AHEAD * (self._arrived_bytes - arrived_before)
        self._memory.resize(min(self._memory.size, expected))
        self._review_later()

    def _check_size(self, size: int) -> None:
        if size > self._bytes_max:
            raise TooLargeError(f"the body is larger than the limit of {format_size(self._bytes_max)} for one request")


async def read_parameters(request: Request, model: type[P], *, needs_body: bool = True) -> P:
    """Read a body that is a JSON object of parameters. A member that is null counts as absent."""
    has_body = int(request.headers.get("content-length", 0)) or "transfer-encoding" in request.headers
    document = await read_document(request) if has_body or needs_body else {}
    return model.parse({name: value for name, value in document.items() if value is not None}, strict=True)


async def read_document(request: Request, parse_float: Callable[[str], object] = float) -> dict[str, Any]:
    """Read a body that is a JSON object."""
    if "content-type" in request.headers:
        check_media_type(request, (JSON,))
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise InvalidInputError("only rows may be sent compressed; leave out Content-Encoding")
    engine = request.service.engine
    async with Body(request, min(DOCUMENT_BYTES_MAX, engine.budget.request_bytes_max)) as body:
        return await engine.runtime.compute(partial(_parse_document, body.data, parse_float), len(body.data))


def _parse_document(data: bytes, parse_float: Callable[[str], object]) -> dict[str, Any]:
    if not data:
        raise InvalidInputError("the body is empty, which is not valid JSON; this route needs a JSON object")
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats, parse_float=parse_float)
        # JSON can spell half of a surrogate pair, which no file or Arrow array can hold.
        json.dumps(document, ensure_ascii=False, allow_nan=False, default=str).encode()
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
