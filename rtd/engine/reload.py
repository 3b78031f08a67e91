"""The job of a reload: a source's new copy of a table, which may have other columns and another key."""

from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

import anyio
import pyarrow as pa

from rtd.engine.commands import Positions
from rtd.engine.gathering import Piece, piece_bytes
from rtd.engine.jobs import Job
from rtd.engine.pipeline import overhead_of
from rtd.engine.swapping import owned, staging_area, swap_in
from rtd.errors import ConflictError
from rtd.format.reloading import reloaded
from rtd.format.schema import TableSchema
from rtd.format.types import Field
from rtd.realtime.admission import admit
from rtd.rows.batches import Changes, size_of
from rtd.rows.merging import merge_engine
from rtd.staging.reloading import Reloading
from rtd.staging.replacement import refuse_retractions
from rtd.tasks import Signal

if TYPE_CHECKING:
    from rtd.engine.table import Table

_GIVE_WAY_AFTER_S = 1.0


@asynccontextmanager
async def reloading(table: "Table", fields: Sequence[Field], primary_key: Sequence[str]) -> AsyncIterator["Reload"]:
    """`TableJobs.reloading` explains it."""
    schema = reloaded((await table.changeable()).schema, fields, primary_key, table.running.shared.runtime.now_ms())
    await owned(table)
    reload = Reload(table, schema, tuple(fields))
    try:
        yield reload
    finally:
        with anyio.CancelScope(shield=True):  # The job's own clean-up has a deadline.
            await reload.close()


class Reload:
    """One task adds the rows, and then finishes. It gathers them in pieces, which the job's task writes meanwhile.

    A piece's memory is reserved whole before its first row, so nobody waits for memory while holding a piece that only
    they could complete. Both tasks run on the event loop, and either may close the piece that is being gathered.
    """

    def __init__(self, table: "Table", schema: TableSchema, fields: Sequence[Field]) -> None:
        self.schema = schema
        """The table's columns and key after `finish`."""
        self._table = table
        self._fields = fields
        self._engine = merge_engine(schema)
        self._share = table.running.shared.budget.stagings
        self._piece_bytes = piece_bytes(table.running.shared.budget)
        self._gathering: Piece | None = None
        self._closed_pieces: deque[Piece] = deque()
        """The first stays here while it is being written."""
        self._positions: Positions | None = None
        """`finish` sets this."""
        self._has_ended = False
        self._changed = Signal()
        self._job = table.running.jobs.start("copy", self._run)
        self._job.state = "staging"

    async def add(self, batch: pa.RecordBatch | pa.Table) -> None:
        """Take rows, which the caller must not change afterwards. Rows that are refused leave the reload as it was."""
        await self._check_open()
        running = self._table.running
        changes = await running.shared.runtime.compute(partial(self._checked, batch), batch.get_total_buffer_size())
        if not changes.rows.num_rows:
            return
        while len(self._closed_pieces) > 1:
            await self._changed.wait()
        if self._gathering is None:
            self._gathering = Piece(await self._share.reserve(self._piece_bytes, running.versions.files.storage.stall))
        piece = self._gathering
        await self._check_open()
        piece.parts.append(changes)
        piece.size += size_of(changes.rows) + overhead_of(changes.rows)
        self._job.progress.total += changes.rows.num_rows
        if piece.size >= self._piece_bytes:
            piece.reservation.resize(piece.size)
            self._close_piece()

    def _checked(self, batch: pa.RecordBatch | pa.Table) -> Changes:
        changes = admit(batch, self._engine)
        refuse_retractions(changes)
        return changes

    async def finish(self, positions: Positions) -> None:
        """Swap the rows in, together with what `positions` gives. Other engines see them on return.

        `positions` is called while writes are paused, and again if the swap must be tried again. After an
        `UnavailableError` or a cancellation the swap may have been made, which the table's positions then show.
        """
        await self._check_open()
        self._positions = positions
        self._close_piece()
        await self._job.outcome()

    async def close(self) -> None:
        """End the job unless it is done, and wait until the staged files are gone."""
        self._job.cancel(ConflictError(f"the copy of {self._table.name} was given up"))
        await self._job.ended.wait()
        self._drop_pieces()

    async def _check_open(self) -> None:
        if self._has_ended or self._job.is_cancelled:
            await self._job.outcome()
        if self._positions:
            raise ConflictError(f"the copy of {self._table.name} has been finished")

    def _close_piece(self) -> None:
        if self._gathering:
            self._closed_pieces.append(self._gathering)
            self._gathering = None
        self._changed.notify()

    def _drop_pieces(self) -> None:
        self._close_piece()
        while self._closed_pieces:
            self._closed_pieces.popleft().reservation.release()

    # The job's task.

    async def _run(self, job: Job) -> None:
        table = self._table
        async with staging_area(table, job) as area:
            change = Reloading(area, self.schema, self._fields, job.progress)
            try:
                while await self._wait_for_piece():
                    await change.add(self._closed_pieces[0].parts)
                    self._closed_pieces.popleft().reservation.release()
                    self._changed.notify()
            finally:
                self._has_ended = True
                self._drop_pieces()
            async with table.running.jobs.turn(job):
                await swap_in(table, job, area, change, self._positions)

    async def _wait_for_piece(self) -> bool:
        """Returns False once there will be no more. A slow source's piece is closed early if others need its memory."""
        while not self._closed_pieces and self._positions is None:
            is_woken = await self._changed.wait_until(anyio.current_time() + _GIVE_WAY_AFTER_S)
            if not is_woken and self._share.contended:
                self._close_piece()
        return bool(self._closed_pieces)
