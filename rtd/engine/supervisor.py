"""Keeps one table running. When a session fails or another engine commits, it recovers a new one."""

import logging
from collections import deque
from collections.abc import Callable
from enum import StrEnum

import anyio

from rtd.engine.disk import is_disk_full
from rtd.engine.ingest import PendingWrite
from rtd.engine.log_reader import DamagedLogError
from rtd.engine.ownership import Ownership
from rtd.engine.session import Counters, Session
from rtd.engine.shared import Shared
from rtd.engine.upkeep import Job, Upkeep
from rtd.errors import CorruptionError, NotFoundError, RtdError, UnavailableError
from rtd.lake.versions import StaleError, VersionSet
from rtd.tasks import Signal, task_group

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 2.0
_POLL_TIMEOUT_S = 2.0
_STUCK_S = 10.0
_FIRST_DELAY_S = 0.1
_DELAY_MAX_S = 30.0


class State(StrEnum):
    RECOVERING = "recovering"
    RUNNING = "running"
    FAILED = "failed"
    STOPPED = "stopped"


class Supervisor:
    def __init__(self, table: VersionSet, shared: Shared) -> None:
        self.table, self.shared = table, shared
        self.ownership = Ownership(table, shared)
        self.upkeep = Upkeep()
        self.counters = Counters()
        self.state = State.RECOVERING
        self.failure: Exception | None = None
        self.session: Session | None = None
        self.moved = Signal()
        """The state, the watermark or the committed offset has changed."""
        self.uncommitted_since: float | None = None
        """That of the last session, while there is none."""
        self.abandons_damaged_log = False
        self.was_dropped_by_another = False
        self.scope = anyio.CancelScope(shield=True)
        """Cancelling the engine must not end a table before its last commit, so only this does."""
        self._inbox: deque[PendingWrite] = deque()
        self._arrived, self._retry = Signal(), Signal()
        self._ending = anyio.Event()
        self._checked_at = anyio.current_time()
        self._is_loaded = True
        self._is_stopping = False

    async def run(self) -> None:
        delay_s = _FIRST_DELAY_S
        try:
            with self.scope:
                while True:
                    began = anyio.current_time()
                    try:
                        await self._run_session()
                    except StaleError as error:
                        log.info("%s; reloading it", error)
                    except NotFoundError as error:
                        self.failure, self.was_dropped_by_another = error, True
                        return
                    except Exception as error:
                        delay_s = _FIRST_DELAY_S if anyio.current_time() - began > _DELAY_MAX_S else delay_s
                        await self._back_off(error, delay_s)
                        delay_s = min(2 * delay_s, _DELAY_MAX_S)
        finally:
            self.ownership.close()
            self._enter(State.STOPPED)
            self._refuse_waiting()

    async def _back_off(self, error: Exception, delay_s: float) -> None:
        expected = isinstance(error, RtdError | OSError)
        log.error("table %s failed, and will be restarted: %s", self.table.name, error, exc_info=not expected)
        self.failure = error
        self.counters.restarts += 1
        self._enter(State.FAILED)
        self._refuse_waiting()
        with anyio.move_on_after(delay_s):
            await self._retry.wait()
        if not isinstance(error, CorruptionError):  # Requests should not wait for what is likely to fail again.
            self._enter(State.RECOVERING)

    async def _run_session(self) -> None:
        self._ending = anyio.Event()
        loaded, self._is_loaded = self._is_loaded, False
        if not loaded:
            await self.table.refresh()
        self._checked_at = anyio.current_time()
        await self.ownership.resume()
        async with task_group() as tasks:
            session = Session(
                self.table, self.ownership, self.shared, tasks, self.counters, self.moved, self.upkeep.wake
            )
            try:
                await self._recover(session)
                self.session, self.failure = session, None
                self._enter(State.RUNNING)
                tasks.start_soon(self._ingest, session)
                tasks.start_soon(self._keep_up, session, tasks.cancel_scope)
                tasks.start_soon(self._watch)
                await self._ending.wait()
                async with session.writing:  # No request is left in doubt.
                    tasks.cancel_scope.cancel()
            finally:
                self._withdraw()
                session.close()

    async def _recover(self, session: Session) -> None:
        ownership = self.ownership
        if ownership.log is None:
            return
        ownership.check_version()
        try:
            await session.replay(ownership.log)
        except DamagedLogError:
            if not self.abandons_damaged_log:
                raise
            await session.commit()
            await ownership.put_away(ownership.log.folder, "it is damaged, and a takeover was asked for")
        if ownership.log and not ownership.is_ours and not self.table.write_obstacle():
            try:
                await ownership.claim()
            except OSError as error:
                if not is_disk_full(error):
                    raise
                session.disk_fault = str(error)  # Reads can go on, and the next write tries again.

    async def _keep_up(self, session: Session, scope: anyio.CancelScope) -> None:
        try:
            await self.upkeep.run(session, lambda: self._end(scope.cancel))
        except StaleError as error:  # No failure, so a write under way is left to finish.
            log.info("%s; reloading it", error)
            self._end(self._ending.set)

    async def _ingest(self, session: Session) -> None:
        while True:
            while not self._inbox:
                await self._arrived.wait()
            async with session.writing:
                if self.ownership.is_ours or await self._claim(session):
                    await session.log_group(self._inbox)
            if session.is_pressed:
                self.upkeep.wake.notify()
            await anyio.lowlevel.checkpoint()

    async def _claim(self, session: Session) -> bool:
        """The first write claims the table. If it cannot, nothing has been kept."""
        try:
            await self.ownership.claim()
        except (StaleError, NotFoundError):
            raise
        except (RtdError, OSError) as error:
            if isinstance(error, OSError):
                if not is_disk_full(error):
                    raise
                session.disk_fault = str(error)
                await self.shared.space.prune(everything=True)
            while self._inbox:
                self._inbox.popleft().fail(error if isinstance(error, RtdError) else UnavailableError(str(error)))
            return False
        return True

    async def _watch(self) -> None:
        """An owner looks out for other engines' commits, and for a takeover, even while idle."""
        while True:
            await anyio.sleep(POLL_INTERVAL_S)
            if self.ownership.log:
                await self._check_storage()

    async def _check_storage(self) -> None:
        table, session, started = self.table, self.session, anyio.current_time()
        # Without a log, storage alone has the truth. A claim may be held up, so wait for its end and look again.
        while self.ownership.log is None and session is self.session and not await self._compare_with_storage():
            await table.settled()
        if self.ownership.log and not table.is_changing and not table.files.storage.fault:
            # The owner's view is the true one unless someone else has written, so it need not wait for storage.
            try:
                with anyio.move_on_after(_POLL_TIMEOUT_S):
                    await self._compare_with_storage()
            except UnavailableError as error:
                log.warning("cannot look for other commits to %s: %s", table.name, error)
        self._checked_at = max(self._checked_at, started)

    async def _compare_with_storage(self) -> bool:
        """End the session if someone else has changed the table. False if a change of our own hides the answer."""
        table, version, schema, session = self.table, self.table.version, self.table.schema, self.session
        if await table.is_current():
            return True
        if table.version is not version or table.schema is not schema or table.is_changing:
            return False
        if session is self.session:
            self._end(self._ending.set)
        return True

    def _end(self, how: Callable[[], None]) -> None:
        self._withdraw()
        how()

    def _withdraw(self) -> None:
        if self.session:
            self.uncommitted_since = self.session.uncommitted_since
        self.session = None
        if self.state == State.RUNNING:
            self._enter(State.RECOVERING)

    def _enter(self, state: State) -> None:
        self.state = state
        self.moved.notify()

    def _refusal(self) -> RtdError:
        if isinstance(self.failure, NotFoundError):
            return NotFoundError(str(self.failure))
        if self.state == State.FAILED:
            return UnavailableError(f"table {self.table.name} has failed, and is being restarted: {self.failure}")
        why = "the daemon is stopping" if self._is_stopping or self.state == State.STOPPED else "it is recovering"
        return UnavailableError(f"table {self.table.name} is out of service: {self.table.files.storage.fault or why}")

    def _refuse_waiting(self) -> None:
        while self._inbox:
            self._inbox.popleft().fail(self._refusal())
        while self.upkeep.jobs:
            self.upkeep.jobs.popleft().reply.fail(self._refusal())

    async def current(self, age_max_s: float | None = None) -> Session:
        """The running session, once there is one. With `age_max_s`, storage was seen unchanged that recently."""
        if self.session and age_max_s is not None and anyio.current_time() - self._checked_at >= age_max_s:
            await self._check_storage()
        if self.session is None:
            with anyio.move_on_after(self.shared.settings.write_wait_s):
                while self.session is None and self.state == State.RECOVERING:
                    await self.moved.wait()
        if self.session is None:
            raise self._refusal()
        return self.session

    async def settled(self) -> None:
        """Wait until recovery has ended, one way or the other."""
        while self.state == State.RECOVERING and not self.failure:
            await self.moved.wait()

    async def settled_or_stuck(self) -> None:
        """The same, or until storage is seen to fail it: the replay's commit would try for ever."""
        while True:
            with anyio.move_on_after(_STUCK_S):
                return await self.settled()
            if self.table.files.storage.fault:
                return None

    def check_in_service(self) -> None:
        if self.state in (State.FAILED, State.STOPPED):
            raise self._refusal()

    def submit(self, write: PendingWrite) -> None:
        if self._is_stopping or self.state in (State.FAILED, State.STOPPED):
            write.fail(self._refusal())
        else:
            self._inbox.append(write)
            self._arrived.notify()

    async def perform(self, job: Job) -> int | None:
        if self.state == State.STOPPED:
            raise self._refusal()
        self.upkeep.jobs.append(job)
        if job.is_barrier and self.session:  # A stop must not wait for what may take minutes.
            self.session.give_up_compaction()
        self.upkeep.wake.notify()
        self._retry.notify()
        return await job.reply.wait()

    async def stop(self) -> bool:
        """Commit what the table holds and release it. False if that failed, and the log keeps it for the next start."""

        async def finish(session: Session) -> None:
            while self._inbox and self.ownership.is_ours:
                await session.log_group(self._inbox)
            await session.commit()
            await self.ownership.release()
            self.scope.cancel()

        self._is_stopping = is_clean = True
        try:
            with anyio.fail_after(self.shared.settings.stop_timeout_s):
                if self.state != State.STOPPED:
                    await self.perform(Job(finish, is_barrier=True))
        except (RtdError, TimeoutError) as error:
            cause = str(error) or self.table.files.storage.fault or "it took too long"
            log.error("stopping without a last commit of %s, whose log keeps its rows: %s", self.table.name, cause)
            is_clean = False
        await self.abort()
        return is_clean

    async def abort(self, *, dropped: bool = False) -> None:
        if dropped:
            self.failure = NotFoundError(f"table {self.table.name} has been dropped")
        self._is_stopping = True
        self.scope.cancel()
        while self.state != State.STOPPED:
            await self.moved.wait()
