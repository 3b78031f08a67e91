"""The jobs that change a whole table, as callers ask for them. `swapping` says how each takes effect."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from rtd.engine.commands import JobResult, Sequences
from rtd.engine.jobs import EDIT, Job
from rtd.engine.ledger import is_invented
from rtd.engine.ownership import Inherited
from rtd.engine.purge import purge
from rtd.engine.reload import Reload, reloading
from rtd.engine.staged_replace import ReplaceRequest, StagedReplace
from rtd.engine.swapping import has_landed, owned, staging_area, swap_in
from rtd.errors import ConflictError, InvalidInputError, NotFoundError
from rtd.format.types import Field
from rtd.lake.time_travel import version_as_of
from rtd.staging.area import StagingArea
from rtd.staging.change import StagedChange
from rtd.staging.copying import Rebucketing
from rtd.staging.deleting import ChoosePartitions, Delete, DropPartitions, RowExpiry
from rtd.staging.removal import Condition
from rtd.staging.replacement import Replacement
from rtd.staging.restoring import Restore

if TYPE_CHECKING:
    from rtd.engine.table import Table

Document = dict[str, Any]
MakeChange = Callable[[StagingArea, Job], Awaitable[StagedChange]]

ABANDON_AFTER_S = 3600.0
_ABANDON_AFTER_S_MAX = 7 * 86400


class TableJobs:
    """Any number of tasks may call it at once. A job goes on when its caller leaves, and only `cancel` stops it.

    A method that starts a job returns the job's document: once it is done, or without `wait` at once. With a `producer`
    and a `sequence`, as of a write, a retry is recognised and changes nothing.
    """

    def __init__(self, table: "Table") -> None:
        self._table = table
        self._versions = table.running.versions
        self._jobs = table.running.jobs
        self._open_replaces: dict[str, StagedReplace] = {}

    # Jobs that one call asks for.

    async def delete_where(
        self, where: str, *, producer: str | None = None, sequence: int | None = None, wait: bool = True
    ) -> Document:
        """Remove the rows that meet a SQL condition."""
        sequences = Sequences.of(producer, sequence)
        if not isinstance(where, str) or not where.strip():
            raise InvalidInputError("a delete needs a condition; to delete every row, give the condition true")
        condition = None if await self._may_be_retry(sequences) else await self._condition(where)

        async def make(area: StagingArea, job: Job) -> StagedChange:
            return Delete(area, condition or await self._condition(where), job.progress)

        return await self._start("delete", make, sequences).outcome(wait=wait)

    async def replace(
        self,
        data: pa.Table | pa.RecordBatch,
        where: str | None = None,
        *,
        producer: str | None = None,
        sequence: int | None = None,
    ) -> Document:
        """Put these rows in the place of all rows, or of those that meet a condition."""
        sequences = Sequences.of(producer, sequence)
        condition = None if await self._may_be_retry(sequences) else await self._condition(where)
        self._table.check_size(data)

        async def make(area: StagingArea, job: Job) -> StagedChange:
            replacement = Replacement(area, condition or await self._condition(where), job.progress)
            await replacement.add(data, self._versions.schema)
            return replacement

        job = self._start("replace", make, sequences)
        try:
            return await job.outcome()
        finally:  # The caller answers for the rows' memory, so this job cannot go on without it.
            job.cancel(ConflictError("the replace was cancelled, because its caller left"))

    async def restore(
        self, as_of: int | str, *, producer: str | None = None, sequence: int | None = None, wait: bool = True
    ) -> Document:
        """Bring back the rows of a snapshot, a tag or a time, as a new snapshot."""
        sequences = Sequences.of(producer, sequence)
        await self._table.changeable()
        if not await self._may_be_retry(sequences):
            async with version_as_of(self._versions, as_of):
                pass  # A wrong `as_of` is refused here, before a job exists.

        async def work(job: Job) -> None:
            async with AsyncExitStack() as stack:

                async def make(area: StagingArea, job: Job) -> StagedChange:
                    earlier = await stack.enter_async_context(version_as_of(self._versions, as_of))
                    return Restore(area, earlier, job.progress)

                await self._make_change(make, job)

        return await self._jobs.start("restore", work, sequences).outcome(wait=wait)

    async def purge(self, *, wait: bool = True) -> Document:
        """Erase the deleted rows from every file of the warehouse and of the state directory."""
        await self._table.changeable()

        async def work(job: Job) -> None:
            async with self._jobs.turn(job):
                if self._versions.stagings:
                    kinds = ("replace", "copy", EDIT)
                    staging = ", ".join(other.id for other in self._jobs.active if other.kind in kinds)
                    raise ConflictError(f"a replace is being staged, as job {staging}; finish it or cancel it first")
                await owned(self._table)
                await purge(self._table.running, job.progress)
                watermark = (await self._table.running.serving()).watermark
                job.result = JobResult(None, watermark, self._versions.version.id)

        return await self._jobs.start("purge", work).outcome(wait=wait)

    async def rebucket(self, changes: object, *, wait: bool = True) -> Document:
        """Make an alter that changes the number of buckets. `Table.alter` has checked it."""

        async def make(area: StagingArea, job: Job) -> StagedChange:
            return Rebucketing(area, changes, job.progress)

        return await self._start("rebucket", make).outcome(wait=wait)

    async def expire_partitions(self, choose: ChoosePartitions) -> Document:
        """Drop the partitions that `choose` names at the moment of the swap."""

        async def make(area: StagingArea, job: Job) -> StagedChange:
            return DropPartitions(self._versions, choose)

        return await self._start("expiry", make).outcome()

    async def expire_rows(self, where: str) -> Document:
        """Remove the rows that meet a condition, unless the table's options for that change before the swap."""
        schema = self._versions.schema
        condition = await self._condition(where)

        async def make(area: StagingArea, job: Job) -> StagedChange:
            return RowExpiry(area, condition, job.progress, schema)

        return await self._start("expiry", make).outcome()

    def _start(self, kind: str, make: MakeChange, sequences: Sequences | None = None) -> Job:
        return self._jobs.start(kind, partial(self._make_change, make), sequences)

    async def _make_change(self, make: MakeChange, job: Job) -> None:
        async with self._jobs.turn(job), staging_area(self._table, job) as area:
            if not await has_landed(self._table, job):
                with closing(await make(area, job)) as change:
                    await swap_in(self._table, job, area, change)

    async def _may_be_retry(self, sequences: Sequences | None) -> bool:
        """Whether an earlier attempt has taken effect, or still may. Until a claim, an earlier run's may yet land.

        What the request names may be gone by now. So it is checked only once the job has found that it is no retry.
        """
        if sequences is None:
            return False
        session = await self._table.running.serving()
        is_under_way = any(job.sequences == sequences for job in self._jobs.active)
        is_recorded = session.ledger.earlier_job(sequences, self._versions.version.id) is not None
        return is_under_way or is_recorded or isinstance(session.ownership, Inherited)

    async def _condition(self, where: str | None) -> Condition:
        await self._table.changeable()
        if not isinstance(where, str | None):
            raise InvalidInputError(f"the condition must be SQL text, unlike {str(where)[:100]}")
        return await self._versions.files.runtime.compute(partial(Condition, where or "", self._versions.schema))

    # A replace of any size, in several calls.

    async def begin_replace(self, where: str | None = None, abandon_after_s: float = ABANDON_AFTER_S) -> Document:
        """Begin a job that takes its rows through `stage`. It is cancelled if no call comes for `abandon_after_s`."""
        if not 0 < abandon_after_s <= _ABANDON_AFTER_S_MAX:
            raise InvalidInputError(f"abandon_after_s must be above 0 and at most {_ABANDON_AFTER_S_MAX}")
        staged = StagedReplace(self._table, await self._condition(where), abandon_after_s)

        async def work(job: Job) -> None:
            try:
                await staged.run(job)
            finally:
                del self._open_replaces[job.id]

        job = self._jobs.start("replace", work)
        job.state = "staging"
        self._open_replaces[job.id] = staged
        return job.document()

    async def stage(
        self,
        job_id: str,
        data: pa.Table | pa.RecordBatch,
        *,
        producer: str | None = None,
        sequence: int | None = None,
        first_sequence: int | None = None,
    ) -> Document:
        """Add rows to a replace, all or none. Sequences count within the job, and need not follow the table's.

        A part with a `first_sequence` is a duplicate unless all of its sequences are new. The reply then says how far
        its producer has come, so that a retry which cuts its rows elsewhere can go on from there.
        """
        sequences = Sequences.of(producer, sequence, first_sequence)
        self._table.check_size(data)
        job = self._jobs.find(job_id)
        staged = self._open_replaces.get(job_id)
        if staged is None:
            raise _takes_no_rows(job)
        is_new = await staged.ask(ReplaceRequest(data, sequences))
        reply: Document = {"rows": data.num_rows, "duplicate": not is_new}
        if sequences and first_sequence is not None:
            reply["sequence"] = staged.last_sequence(sequences.producer)
        return reply

    def condition_of(self, job_id: str) -> Condition | None:
        """The condition of a replace that is being staged."""
        staged = self._open_replaces.get(job_id)
        return staged.condition if staged else None

    async def finish_replace(self, job_id: str, rows: int | None = None, *, wait: bool = True) -> Document:
        """Swap the staged rows in, unless they are not `rows` many. After an outage it may be called again."""
        try:
            job = self._jobs.find(job_id)
        except NotFoundError:
            # After a restart of the daemon only the table can tell whether the swap had been made.
            job = Job(job_id, "replace", 0)
            if not is_invented(job_id) or not await has_landed(self._table, job):
                raise
            job.state = "done"
            return job.document()
        if job.kind != "replace":
            raise _takes_no_rows(job)
        if staged := self._open_replaces.get(job_id):
            job.error = None  # That of an earlier call to finish must not pass for this one's.
            await staged.ask(ReplaceRequest(None, expected_rows=rows), wait=wait)
        return await job.outcome(wait=wait)

    # A source's new copy of the table.

    def reloading(self, fields: Sequence[Field], primary_key: Sequence[str]) -> AbstractAsyncContextManager[Reload]:
        """A job that replaces every row, and gives the table these columns and this key at the same moment.

        It takes one offset. Leaving the block without `Reload.finish` changes nothing. Columns that do not suit the
        table's partitioning are refused at the start of the block.
        """
        return reloading(self._table, fields, primary_key)

    # Watching and stopping.

    async def list(self) -> list[Document]:
        """The jobs under way and the last few that have ended, oldest first."""
        return [job.document() for job in self._jobs.every]

    async def get(self, job_id: str) -> Document:
        return self._jobs.find(job_id).document()

    async def cancel(self, job_id: str) -> Document:
        """Stop a job, and wait until its staged files are gone. Its state says whether that came too late."""
        job = self._jobs.find(job_id)
        job.cancel(ConflictError(f"the {job.kind} of {self._table.name} was cancelled"))
        await job.ended.wait()
        return job.document()


def _takes_no_rows(job: Job) -> ConflictError:
    cause = f": {job.error}" if job.error else ""
    return ConflictError(f"job {job.id} is not a replace that is being staged; it is a {job.kind}, {job.state}{cause}")
