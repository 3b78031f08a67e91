"""Checking a stream of batches, and gathering them in pieces that fit in memory."""

import re
from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import pyarrow as pa

from rtd.budget import Budget, IsStuck, Reservation
from rtd.engine.pipeline import overhead_of
from rtd.engine.settings import Shared
from rtd.errors import InvalidInputError
from rtd.lake.version_set import VersionSet
from rtd.realtime.admission import admit
from rtd.rows.batches import Changes, size_of
from rtd.rows.merging import MergeEngine

_PIECES_IN_SHARE = 4
_ROW_NUMBER = re.compile(r"^row (\d+)")


def piece_bytes(budget: Budget) -> int:
    """How many rows are staged at a time. Two jobs at once can then each gather one piece while they write another."""
    return budget.stagings.limit // _PIECES_IN_SHARE


@dataclass(eq=False)
class Piece:
    """Checked rows that are written together, and their memory."""

    reservation: Reservation
    parts: list[Changes] = field(default_factory=list)
    size: int = 0


async def write_piece(piece: Piece, add: Callable[[Sequence[Changes]], Awaitable[None]], versions: VersionSet) -> int:
    """Stage a gathered piece through `add`, free it, and return the number of its rows."""
    files = versions.files
    rows = sum(changes.rows.num_rows for changes in piece.parts)
    if rows:
        with await files.budget.stagings.reserve(piece.size, files.storage.stall):
            piece.reservation.release()  # The writer of the staged files counts the rows as its own.
            await add(piece.parts)
    piece.parts.clear()
    return rows


class Gathering:
    """One task reads a stream through it, inside a `with` block. That frees the pieces which nobody else has freed.

    The rows count as uncommitted ones. A stream may stall for long, so all gatherings of an engine together keep to
    half of that share: beyond it they end their pieces early, and so are staged.
    """

    def __init__(
        self,
        batches: AsyncIterable[pa.RecordBatch],
        engine: MergeEngine,
        shared: Shared,
        is_stuck: IsStuck | None = None,
    ) -> None:
        self.rows = 0
        """How many rows have been read."""
        self.is_at_end = False
        self._batches = aiter(batches)
        self._check: Callable[[pa.RecordBatch], Changes] = partial(admit, engine=engine)
        self._shared = shared
        self._is_stuck = is_stuck
        self._reservations: list[Reservation] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for reservation in self._reservations:
            reservation.release()
        self._shared.gathered.difference_update(self._reservations)

    async def first_piece(self) -> Piece:
        """If the stream `is_at_end` after it, this has all of the rows, and they fit in one request."""
        return await self._piece(self._shared.budget.request_bytes_max)

    async def next_piece(self) -> Piece:
        """As many rows as are staged at a time. The last piece may be empty."""
        return await self._piece(piece_bytes(self._shared.budget))

    async def _piece(self, bytes_max: int) -> Piece:
        buffers = self._shared.budget.buffers
        gathered = self._shared.gathered
        gathered.difference_update(reservation for reservation in self._reservations if not reservation.size)
        piece = Piece(buffers.take(0))
        self._reservations = [*(held for held in self._reservations if held.size), piece.reservation]
        gathered.add(piece.reservation)
        while (changes := await self._next()) is not None:
            size = size_of(changes.rows) + overhead_of(changes.rows)
            # One batch may be of any size. It is in memory already, so it waits for no more room than a piece takes.
            with await buffers.reserve(min(size, piece_bytes(self._shared.budget)), self._is_stuck):
                piece.size += size
                piece.reservation.resize(piece.size)
            piece.parts.append(changes)
            is_large = 256 * piece.size > buffers.limit
            if piece.size > bytes_max or (is_large and 2 * sum(held.size for held in gathered) > buffers.limit):
                return piece
        self.is_at_end = True
        return piece

    async def _next(self) -> Changes | None:
        async for batch in self._batches:
            if batch.num_rows:
                try:
                    changes = await self._shared.runtime.compute(partial(self._check, batch), size_of(batch))
                except InvalidInputError as error:  # It counts the rows of its batch, and the user those of the stream.
                    message = _ROW_NUMBER.sub(lambda match: f"row {self.rows + int(match[1])}", str(error))
                    raise type(error)(message) from error
                self.rows += batch.num_rows
                return changes
        return None
