"""A table's long jobs: their tasks, their turns, their progress and their ends."""

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Literal

import anyio
from anyio.abc import TaskGroup

from rtd.engine.commands import JobResult, Sequences
from rtd.errors import ConflictError, NotFoundError, OverloadedError, RtdError
from rtd.runtime import Runtime
from rtd.staging.change import Progress
from rtd.tasks import Signal, drop_tracebacks

log = logging.getLogger(__name__)

JOBS_MAX = 32
EDIT = "edit"
"""The kind of the jobs that SQL's changes may need. These have a bound of their own, and are not kept once ended."""
_ENDED_JOBS_KEPT = 100
_THROTTLED_S_MAX = 5.0

State = Literal["staging", "waiting", "running", "done", "failed", "cancelled"]


class Job:
    """One job. Only its own task changes it, but any task on the event loop may wait for it or cancel it."""

    def __init__(self, job_id: str, kind: str, started_ms: int, sequences: Sequences | None = None) -> None:
        self.id = job_id
        self.kind = kind
        self.sequences = sequences or Sequences.of_job(job_id)
        """By these the table recognises a job that has taken effect."""
        self.state: State = "waiting"
        self.progress = Progress()
        self.result: JobResult | None = None
        """This is set as soon as the change is durable. From then on a cancellation cannot undo the job."""
        self.error: Exception | None = None
        self.ended = anyio.Event()
        self._started_ms = started_ms
        self._scope = anyio.CancelScope()
        self._cancellation: RtdError | None = None

    def cancel(self, reason: RtdError) -> None:
        """Ask the job to stop. Whoever waits for it gets `reason`, unless it is too late to stop it."""
        self._cancellation = self._cancellation or reason
        self._scope.cancel()

    @property
    def is_cancelled(self) -> bool:
        """Whether it has been asked to stop."""
        return self._cancellation is not None

    async def run(self, work: Callable[["Job"], Awaitable[None]]) -> None:
        try:
            with self._scope:
                await work(self)
                self.state = "done"
        except Exception as error:
            self.error = error
            self.state = "failed"
        finally:
            if self.state not in ("done", "failed"):
                self.state = "done" if self.result else "cancelled"
                self.error = None if self.result else self._cancellation or ConflictError("the job was cancelled")
            self.ended.set()

    async def outcome(self, *, wait: bool = True) -> dict[str, Any]:
        """The job's document. With `wait`, that is once it is done, and any other end raises its error."""
        if wait:
            await self.ended.wait()
            if self.error:
                raise self.error
        return self.document()

    def document(self) -> dict[str, Any]:
        result = self.result
        error = self.error
        return {
            "id": self.id,
            "kind": self.kind,
            "state": self.state,
            "started_ms": self._started_ms,
            "done": self.progress.done,
            "total": max(self.progress.total, self.progress.done),
            "rows": result.rows if result else None,
            "offset": result.offset if result else None,
            "snapshot_id": result.snapshot_id if result else None,
            "duplicate": bool(result and result.duplicate),
            "error": error and {"code": getattr(error, "code", RtdError.code), "message": str(error)},
        }


class Throttle:
    """Slows a table's writes, so that a job can gain on them. Only the job that has the turn sets the rate."""

    def __init__(self) -> None:
        self._rows_per_s = math.inf
        self._free_at: dict[bool, float] = {}
        """When the next large write may go, and the next small one, which should not wait behind the large."""
        self._released = Signal()

    def limit(self, rows_per_s: float) -> None:
        self._rows_per_s = rows_per_s

    def release(self) -> None:
        self._rows_per_s = math.inf
        self._free_at = {}
        self._released.notify()

    async def admit(self, rows: int, *, is_large: bool) -> None:
        """Wait until the earlier writes have had their time, but never so long that a caller would give up."""
        if self._rows_per_s < math.inf:
            now = anyio.current_time()
            start = min(max(now, self._free_at.get(is_large, now)), now + _THROTTLED_S_MAX)
            self._free_at[is_large] = start + rows / self._rows_per_s
            if start > now:
                await self._released.wait_until(start)


class JobList:
    """The jobs of one table that are under way, and the last few that have ended. It lasts through restarts.

    Any task on the event loop may call it. Each job has a task in the engine's group, so it goes on when its caller
    leaves. Jobs take turns, since each must see the whole result of the one before it.
    """

    def __init__(self, table: str, runtime: Runtime, tasks: TaskGroup) -> None:
        self.throttle = Throttle()
        self._table = table
        self._runtime = runtime
        self._tasks = tasks
        self._jobs: dict[str, Job] = {}
        self.turn_lock = anyio.Lock()
        """Jobs take it through `turn`. A revision that must not be overtaken holds it from before its view."""
        self._refusal: Callable[[], RtdError] | None = None

    @property
    def every(self) -> list[Job]:
        return list(self._jobs.values())

    @property
    def active(self) -> list[Job]:
        return [job for job in self._jobs.values() if not job.ended.is_set()]

    def find(self, job_id: str) -> Job:
        if job_id not in self._jobs:
            raise NotFoundError(
                f"table {self._table} has no job {job_id[:100]!r}; a job does not outlast a restart of the daemon"
            )
        return self._jobs[job_id]

    def start(self, kind: str, work: Callable[[Job], Awaitable[None]], sequences: Sequences | None = None) -> Job:
        if self._refusal:
            raise self._refusal()
        if kind != EDIT and sum(job.kind != EDIT for job in self.active) >= JOBS_MAX:
            raise OverloadedError(f"table {self._table} has {JOBS_MAX} jobs under way; wait for one, or cancel one")
        ended = [job for job in self._jobs.values() if job.ended.is_set()]
        for old in ended[:-_ENDED_JOBS_KEPT]:
            del self._jobs[old.id]
        job = Job(self._runtime.uuid().replace("-", ""), kind, self._runtime.now_ms(), sequences)
        self._jobs[job.id] = job
        self._tasks.start_soon(self._run, job, work)
        return job

    async def _run(self, job: Job, work: Callable[[Job], Awaitable[None]]) -> None:
        await job.run(work)
        if job.kind == EDIT:
            self._jobs.pop(job.id, None)
        if job.state == "failed":
            is_expected = isinstance(job.error, RtdError)
            log.warning(
                "table %s: the %s failed: %s", self._table, job.kind, job.error, exc_info=not is_expected and job.error
            )
        drop_tracebacks(job.error)

    @asynccontextmanager
    async def turn(self, job: Job) -> AsyncIterator[None]:
        """In the block, no other job works on the table."""
        job.state = "waiting"
        async with self.turn_lock:
            job.state = "running"
            yield

    def close(self, refusal: Callable[[], RtdError]) -> None:
        """Cancel all jobs, and refuse new ones."""
        self._refusal = refusal
        for job in self.active:
            job.cancel(refusal())

    async def ended(self) -> None:
        for job in self.active:
            await job.ended.wait()
