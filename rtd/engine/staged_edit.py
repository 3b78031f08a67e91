"""The job of an edit that does not go through the log."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from typing import TYPE_CHECKING

import anyio

from rtd.engine.conflicts import Basis, Guarded, OvertakenError
from rtd.engine.gathering import Gathering, Piece, write_piece
from rtd.engine.jobs import EDIT, Job
from rtd.engine.swapping import owned, staging_area, swap_in
from rtd.errors import ConflictError
from rtd.staging.area import StagingArea
from rtd.staging.change import ChangeWithRows, StagedChange
from rtd.staging.revising import KeyedRevising
from rtd.tasks import Signal

if TYPE_CHECKING:
    from rtd.engine.table import Table

MakeChange = Callable[[StagingArea], ChangeWithRows]


@asynccontextmanager
async def staged_edit(
    table: "Table", make: MakeChange, basis: Basis | None = None, *, has_turn: bool = False
) -> AsyncIterator["StagedEdit"]:
    """Leaving the block without `finish` changes nothing. `has_turn` says that the caller has the turn of the jobs."""
    edit = StagedEdit(table, make, basis, has_turn)
    try:
        yield edit
    finally:
        with anyio.CancelScope(shield=True):  # The job's own clean-up has a deadline.
            await edit.close()


class StagedEdit:
    """The caller's task gathers the rows, and the job's task writes one piece while the next is gathered.

    The files and the swap belong to the job's task, so no way of cancelling the caller can leave them half done.
    """

    def __init__(self, table: "Table", make: MakeChange, basis: Basis | None, has_turn: bool) -> None:
        self._table = table
        self._make = make
        self._basis = basis
        self._has_turn = has_turn
        self._piece: Piece | None = None
        """The piece that the job is to write, until it has."""
        self._is_complete = False
        self._has_ended = False
        self._changed = Signal()
        self._overtaken: OvertakenError | None = None
        """This is kept apart from the job's error, since it is no failure to be logged."""
        self._job = table.running.jobs.start(EDIT, self._run)
        self._job.state = "staging"

    async def add(self, first: Piece, rest: Gathering) -> None:
        await self._hand_over(first)
        await self._wait_for_writing()  # The first piece is large, so no other is gathered beside it.
        while not rest.is_at_end:
            await self._hand_over(await rest.next_piece())

    async def _hand_over(self, piece: Piece) -> None:
        await self._wait_for_writing()
        self._piece = piece
        self._changed.notify()

    async def _wait_for_writing(self) -> None:
        while self._piece and not self._has_ended:
            await self._changed.wait()
        if self._has_ended:
            await self._job.outcome()

    async def finish(self) -> None:
        """Swap the edit in. With a basis, it raises `OvertakenError` if anything has got in its way."""
        self._is_complete = True
        self._changed.notify()
        await self._job.outcome()
        if self._overtaken:
            raise self._overtaken

    async def close(self) -> None:
        """End the job unless it is done, and wait until the staged files are gone."""
        self._job.cancel(ConflictError(f"the edit of {self._table.name} was given up"))
        await self._job.ended.wait()

    # The job's task.

    async def _run(self, job: Job) -> None:
        table = self._table
        try:
            await owned(table)
            async with staging_area(table, job) as area:
                change = self._make(area)
                await self._write_pieces(change, job)
                async with nullcontext() if self._has_turn else table.running.jobs.turn(job):
                    await swap_in(table, job, area, self._guarded(change))
        except OvertakenError as error:
            self._overtaken = error
        finally:
            self._has_ended = True
            self._changed.notify()

    async def _write_pieces(self, change: ChangeWithRows, job: Job) -> None:
        while self._piece or not self._is_complete:
            if piece := self._piece:
                job.progress.done += await write_piece(piece, change.add, self._table.running.versions)
                self._piece = None
                self._changed.notify()
            else:
                await self._changed.wait()

    def _guarded(self, change: ChangeWithRows) -> StagedChange:
        if self._basis is None:
            return change
        return Guarded(change, self._basis, change.touches if isinstance(change, KeyedRevising) else None)
