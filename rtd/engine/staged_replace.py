"""The job of a replace whose rows come in many requests."""

from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import anyio
import pyarrow as pa

from rtd.engine.commands import Sequences
from rtd.engine.jobs import Job
from rtd.engine.swapping import has_landed, owned, staging_area, swap_in
from rtd.errors import ConflictError, InvalidInputError, OverloadedError, UnavailableError
from rtd.staging.area import StagingArea
from rtd.staging.removal import Condition
from rtd.staging.replacement import Replacement
from rtd.tasks import Reply, Signal

if TYPE_CHECKING:
    from rtd.engine.table import Table

_PARTS_WAITING_MAX = 1024
_PRODUCERS_MAX = 100_000


@dataclass(eq=False)
class ReplaceRequest:
    """A part of a staged replace, or without rows the call to finish it. The reply says whether it was new."""

    data: pa.Table | pa.RecordBatch | None
    sequences: Sequences | None = None
    expected_rows: int | None = None
    reply: Reply[bool] = field(default_factory=Reply)


class StagedReplace:
    """Any task may `ask`. The job's task carries the requests out in order, and takes the table's turn for each."""

    def __init__(self, table: "Table", condition: Condition, abandon_after_s: float) -> None:
        self.condition = condition
        self._table = table
        self._abandon_after_s = abandon_after_s
        self._requests: deque[ReplaceRequest] = deque()
        self._current: ReplaceRequest | None = None
        """The first of the requests, once it has the table's turn."""
        self._arrived = Signal()
        self._staged_sequences: dict[str, int] = {}
        self._refusal: ConflictError | None = None

    async def ask(self, request: ReplaceRequest, *, wait: bool = True) -> bool:
        if self._refusal and request.data is not None:
            raise self._refusal
        if self._refusal:
            return False  # The job is ending, and its own outcome answers a call to finish it.
        if len(self._requests) >= _PARTS_WAITING_MAX:
            raise OverloadedError("too many parts of the replace are waiting; try again shortly")
        self._requests.append(request)
        self._arrived.notify()
        if not wait:
            return True
        try:
            return await request.reply.wait()
        finally:
            # If the caller has left, its rows are no longer in any budget, so a request that has not begun must go.
            request.reply.succeed(False)
            if request in self._requests and request is not self._current:
                self._requests.remove(request)

    def last_sequence(self, producer: str) -> int | None:
        return self._staged_sequences.get(producer)

    async def run(self, job: Job) -> None:
        async with staging_area(self._table, job) as area:
            replacement = Replacement(area, self.condition, job.progress)
            try:
                while job.result is None:
                    await self._wait_for_request(job)
                    async with self._table.running.jobs.turn(job):
                        if self._requests:
                            self._current = self._requests[0]
                            await self._answer(self._current, job, area, replacement)
                            self._current = None
                            self._requests.popleft()
            finally:
                self._refusal = ConflictError(f"job {job.id} has ended, and takes no more rows")
                for request in self._requests:
                    if request.data is None:
                        request.reply.succeed(False)
                    else:
                        request.reply.fail(self._refusal)
                self._requests.clear()

    async def _wait_for_request(self, job: Job) -> None:
        job.state = "staging"
        deadline = anyio.current_time() + self._abandon_after_s
        while not self._requests:
            if not await self._arrived.wait_until(deadline):
                job.cancel(ConflictError(f"the replace was abandoned: nothing came for {self._abandon_after_s} s"))
                await anyio.lowlevel.checkpoint()

    async def _answer(self, request: ReplaceRequest, job: Job, area: StagingArea, replacement: Replacement) -> None:
        """A bad part fails alone, and an outage fails only the request that meets it. Anything else ends the job."""
        job.error = None
        try:
            if request.data is None:
                await self._finish(request, job, area, replacement)
            else:
                job.state = "staging"
                await self._add(request, request.data, replacement)
        except (InvalidInputError, UnavailableError, OverloadedError) as error:
            request.reply.fail(error)
            if request.data is None:
                job.error = error  # A caller that did not wait finds it there.

    async def _add(self, request: ReplaceRequest, data: pa.Table | pa.RecordBatch, replacement: Replacement) -> None:
        sequences = request.sequences
        if sequences and sequences.first <= self._staged_sequences.get(sequences.producer, -1):
            request.reply.succeed(False)
            return
        if replacement.is_sealed:
            request.reply.fail(ConflictError("the replace is being finished, and takes no more rows"))
            return
        is_new_producer = sequences and sequences.producer not in self._staged_sequences
        if is_new_producer and len(self._staged_sequences) >= _PRODUCERS_MAX:
            raise InvalidInputError(f"a replace takes its rows from at most {_PRODUCERS_MAX} producers")
        await replacement.add(data, (await owned(self._table)).schema)
        if sequences:
            self._staged_sequences[sequences.producer] = sequences.last
        request.reply.succeed(True)

    async def _finish(self, request: ReplaceRequest, job: Job, area: StagingArea, replacement: Replacement) -> None:
        if request.expected_rows not in (None, replacement.rows):
            raise InvalidInputError(f"{replacement.rows} rows are staged, and not {request.expected_rows}")
        if not await has_landed(self._table, job):
            await swap_in(self._table, job, area, replacement)
        request.reply.succeed(True)
