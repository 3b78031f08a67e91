"""Sending rows in the format that the client asks for, at the pace that it reads."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial

import anyio
import pyarrow as pa

from rtd.codecs.encoding import open_encoder
from rtd.codecs.media import PARQUET, WRITABLE
from rtd.errors import InvalidInputError
from rtd.server.replies import HangUp, HttpError
from rtd.server.request import Request
from rtd.units import KIB, MIB

# A result smaller than this goes out whole, with its length.
_GATHER_BYTES = 64 * KIB
# A client must take this much in each `client_timeout`.
_PIECE_BYTES = MIB


@lru_cache(64)
def negotiate(accept: str | None, offered: Sequence[str] = WRITABLE) -> str:
    """Return the offered type that the Accept header likes best, or the first if it has no preference."""
    ranges = dict(map(_media_range, (accept or "*/*").lower().split(",")))

    def liking(media_type: str) -> tuple[float, int]:
        for vagueness, name in enumerate((media_type, media_type.partition("/")[0] + "/*", "*/*")):
            if name in ranges:
                return ranges[name], -vagueness
        return 0, 0

    best = max(offered, key=liking)
    if not liking(best)[0] > 0:
        raise HttpError(406, "not_acceptable", f"cannot answer in {accept!r}; accept one of {', '.join(offered)}")
    return best


def _media_range(text: str) -> tuple[str, float]:
    name, *parameters = (part.strip() for part in text.split(";"))
    try:
        return name, next((float(part[2:]) for part in parameters if part.startswith("q=")), 1)
    except ValueError:
        raise InvalidInputError(f"in Accept, {text.strip()!r} has a q that is not a number") from None


class RowStream:
    """One reply of rows, which its request's task writes and then finishes.

    The status waits for the first rows, so that an early failure can still be told as an error. Starlette's
    `StreamingResponse` sends the status first, and sets no deadline for a reader that stalls.
    """

    def __init__(
        self,
        request: Request,
        media_type: str,
        schema: pa.Schema,
        headers: Mapping[str, int | None] = {},
        *,
        escape_formulas: bool = True,
    ) -> None:
        self._request = request
        self._engine = request.service.engine
        self._encoder = open_encoder(media_type, schema, escape_formulas=escape_formulas)
        content_type = f"{media_type}; charset=utf-8" if media_type.startswith("text/") else media_type
        self._headers = [(b"content-type", content_type.encode()), (b"vary", b"accept")]
        self._headers += [(name.encode(), str(value).encode()) for name, value in headers.items() if value is not None]
        self._gathered = bytearray()
        self._waited_s = 0.0
        # Parquet saves rows up, so a small batch can set off a lot of work.
        self._saves_up = media_type == PARQUET

    async def write(self, batch: pa.RecordBatch) -> None:
        size = None if self._saves_up else batch.get_total_buffer_size()
        encoded = memoryview(await self._engine.runtime.compute(partial(self._encoder.encode, batch), size))
        if len(self._gathered) + len(encoded) < _GATHER_BYTES:
            self._gathered += encoded
        else:
            await self.flush()
            await self._send_in_pieces(encoded)

    async def flush(self) -> None:
        """Send the status, and the rows so far."""
        if not self._request.has_begun_reply:
            await self._start()
        gathered = self._gathered
        self._gathered = bytearray()
        await self._send_in_pieces(memoryview(gathered))

    async def finish(self) -> None:
        """End the reply as complete. Call it only once the source has closed without error."""
        ending = await self._engine.runtime.compute(self._encoder.finish, None if self._saves_up else 0)
        if self._request.has_begun_reply or len(ending) >= _GATHER_BYTES:
            await self.flush()
            await self._send_in_pieces(memoryview(ending))
            await self._send(b"", more=False)
        else:
            self._gathered += ending
            self._headers.append((b"content-length", b"%d" % len(self._gathered)))
            await self._start()
            await self._request.send({"type": "http.response.body", "body": self._gathered})

    async def _start(self) -> None:
        self._request.has_begun_reply = True
        await self._request.send({"type": "http.response.start", "status": 200, "headers": self._headers})

    async def _send_in_pieces(self, data: memoryview) -> None:
        with self._engine.budget.results.take(len(data)):
            for start in range(0, len(data), _PIECE_BYTES):
                await self._send(data[start : start + _PIECE_BYTES], more=True)

    async def _send(self, piece: bytes | memoryview, *, more: bool) -> None:
        timeout_s = self._request.service.config.client_timeout
        budget = self._engine.budget
        began = anyio.current_time()
        # However steadily it reads, a slow client must not keep writers out with the rows that its scan has pinned.
        if not (self._waited_s > timeout_s and budget.buffers.contended and budget.readers_crowd_writers):
            with anyio.move_on_after(timeout_s):
                await self._request.send({"type": "http.response.body", "body": piece, "more_body": more})
                self._waited_s += anyio.current_time() - began
                return
        self._request.report_slow_client()
        raise HangUp
