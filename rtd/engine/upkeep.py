"""A table's background work. One task commits, and another does the rest, each in its turn at the table's files."""

import logging
import math
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

import anyio

from rtd.engine.session import Session
from rtd.errors import CorruptionError, InvalidInputError, NotFoundError, RtdError, UnavailableError, UnsupportedError
from rtd.lake import compaction, expiry
from rtd.lake.versions import StaleError
from rtd.tasks import Reply, Signal, task_group

log = logging.getLogger(__name__)

_TIDY_INTERVAL_S = 60.0
_TIDY_SNAPSHOTS = 20
_ORPHAN_INTERVAL_S = 86400.0
_FIRST_ORPHAN_S = 3600.0
_RETRY_S = 30.0
_RUNS_BEYOND_TRIGGER_MAX = 8


@dataclass
class Job:
    """Work that a caller waits for. It stays queued, from one session to the next, until it has an answer."""

    run: Callable[[Session], Awaitable[None]]
    is_barrier: bool = False
    """A barrier runs with everything committed and no write under way, and the table is rebuilt after it."""
    reply: Reply[int | None] = field(default_factory=Reply)


class Upkeep:
    def __init__(self) -> None:
        self.jobs: deque[Job] = deque()
        self.demanded = 0
        """The offset up to which someone is waiting for a commit."""
        self.faults: dict[str, str] = {}
        self.wake = Signal()
        self._due = {"compaction": 0.0, "expiry": 0.0, "orphan removal": anyio.current_time() + _FIRST_ORPHAN_S}
        self._tidied_at = 0

    async def run(self, session: Session, rebuild: Callable[[], None]) -> None:
        async with task_group() as tasks:
            tasks.start_soon(self._commit_when_due, session)
            while True:
                if self.jobs:
                    await self._run_job(session, rebuild)
                if session.ownership.is_ours:
                    if session.candidates and not self.jobs:
                        step = partial(
                            compaction.next_step, session.table, session.candidates, session.ownership.policy
                        )
                        await self._attempt("compaction", partial(session.compact, step), 0)
                    await self._tidy(session)
                with anyio.CancelScope(deadline=self._chore_deadline(session)):
                    await self.wake.wait()

    async def _commit_when_due(self, session: Session) -> None:
        while True:
            if self._commit_wanted(session) or (session.is_pressed and not self._outruns_compaction(session)):
                async with session.turn:
                    await session.commit()
                self.wake.notify()
                await anyio.lowlevel.checkpoint()
            else:
                with anyio.CancelScope(deadline=self._commit_deadline(session)):
                    await self.wake.wait()

    def _outruns_compaction(self, session: Session) -> bool:
        """If so, full buffers bring no early commit, and writers wait."""
        if not session.is_compacting or not session.schema.key_names:
            return False
        limit = session.schema.options.compaction_trigger + _RUNS_BEYOND_TRIGGER_MAX
        return any(len(session.table.version.bucket(bucket).runs) >= limit for bucket in session.candidates)

    def _commit_deadline(self, session: Session) -> float:
        return (
            math.inf if session.dirty_since is None else session.dirty_since + session.shared.settings.commit_interval_s
        )

    def _commit_wanted(self, session: Session) -> bool:
        demanded = session.committed < min(self.demanded, session.watermark)
        return demanded or anyio.current_time() >= self._commit_deadline(session)

    def _chore_deadline(self, session: Session) -> float:
        if self.jobs:
            return -math.inf
        chores = [due for chore, due in self._due.items() if chore != "compaction" or session.candidates]
        return min(chores) if session.ownership.is_ours else math.inf

    async def _run_job(self, session: Session, rebuild: Callable[[], None]) -> None:
        job = self.jobs[0]
        async with session.turn:
            await session.commit()
            if job.is_barrier:
                async with session.writing:
                    await session.commit()
                    if await self._answer(job, session):
                        rebuild()
                        await anyio.sleep_forever()
                return
        await self._answer(job, session)

    async def _answer(self, job: Job, session: Session) -> bool:
        """Whether the job may have changed anything."""
        try:
            await job.run(session)
        except StaleError:
            raise
        except Exception as error:
            self.jobs.popleft().reply.fail(error if isinstance(error, RtdError) else UnavailableError(str(error)))
            if isinstance(error, NotFoundError) or not isinstance(error, RtdError):
                raise
            return not isinstance(error, InvalidInputError)
        self.jobs.popleft().reply.succeed(session.table.version.id or None)
        return True

    async def _tidy(self, session: Session) -> None:
        table = session.table

        async def expire() -> None:
            async with session.turn:
                session.context.tickets.sweep()
                if await expiry.expire(table):
                    await expiry.hold_snapshots_from(table.files, table.expired_below)
                self._tidied_at = table.version.id

        async def remove_orphans() -> None:
            suspects = await expiry.old_files(table.files)  # Listing a large table takes long, and needs no turn.
            async with session.turn:
                await expiry.remove_orphans(table, suspects)

        if table.version.id >= self._tidied_at + _TIDY_SNAPSHOTS and "expiry" not in self.faults:
            self._due["expiry"] = 0
        await self._attempt("expiry", expire, _TIDY_INTERVAL_S)
        await self._attempt("orphan removal", remove_orphans, _ORPHAN_INTERVAL_S)

    async def _attempt(self, chore: str, work: Callable[[], Awaitable[object]], interval_s: float) -> None:
        """Do a chore if it is due. One that fails is reported and put off, and holds up neither writes nor commits."""
        if anyio.current_time() < self._due[chore]:
            return
        try:
            await work()
        except (UnavailableError, CorruptionError, UnsupportedError) as error:
            log.warning("%s failed, and will be tried again: %s", chore, error)
            self.faults[chore] = f"{chore} failed: {error}"
            self._due[chore] = anyio.current_time() + max(_RETRY_S, interval_s / 24)
        else:
            self.faults.pop(chore, None)
            self._due[chore] = anyio.current_time() + interval_s
