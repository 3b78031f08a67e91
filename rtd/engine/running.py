"""The task of one table. It runs sessions, one after another, and decides what follows when one ends."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Literal

import anyio
from anyio.abc import TaskGroup

from rtd.backoff import Backoff, RetryPolicy
from rtd.engine.commands import Claim, Close, Command, Drain, GuardedWrite, Mailbox, Stop, Takeover, Write
from rtd.engine.committer import CommitFailedError, Committer
from rtd.engine.dispatcher import Dispatcher
from rtd.engine.hold import WriteHold
from rtd.engine.jobs import JobList
from rtd.engine.lifecycle import Closed, Dropped, Failed, Lifecycle, Recovering, Restart, Serving, Stopped, refusal
from rtd.engine.monitor import BRIEFLY_S, Component, Monitor
from rtd.engine.ownership import Inherited, Owned, Ownership, Unowned, resume
from rtd.engine.publisher import Publisher
from rtd.engine.session import TableSession
from rtd.engine.settings import Shared
from rtd.engine.upkeep import Schedule
from rtd.engine.watcher import Watcher
from rtd.errors import CorruptionError, NotFoundError, OverloadedError, RtdError, UnavailableError
from rtd.iceberg.pending_checks import Check
from rtd.lake.version_set import StaleError, VersionSet
from rtd.tasks import loop_time, task_group

log = logging.getLogger(__name__)

CLOSE_AFTER_S = 900.0
_RESTARTS = RetryPolicy(0.1, 30.0)
_POLL_WAIT_S = 40.0
"""How long a request waits for the watcher to hear from storage."""


class _UnlistedChangeError(UnavailableError):
    """Storage has told of someone else's change, as by refusing a snapshot's number, and then shows none."""


Ending = Restart | CommitFailedError | _UnlistedChangeError | Failed | Closed | Stopped | Dropped
"""Why a session ended."""


class RunningTable:
    """The state of one table, and the one task that changes it.

    Callers read `lifecycle` and `ownership`, post commands, and end the task through `stop` or `abort`. Only the task
    sets those two attributes, claims or releases the table, and changes its schema. The exception is a closed table,
    which has no task: there a caller's request moves it to `Recovering` and starts one, and `abort` ends it.
    """

    _scope: anyio.CancelScope
    """Cancelling it ends the task."""
    _aborted_as: Stopped | Dropped
    """The state in which that cancellation leaves the table."""

    def __init__(
        self, versions: VersionSet, shared: Shared, tasks: TaskGroup, on_end: Callable[["RunningTable"], None]
    ) -> None:
        """`versions` has just been loaded. The task lives in `tasks`, and calls `on_end` when it has ended for good."""
        self.name = versions.name
        self.versions = versions
        self.shared = shared
        self.monitor = Monitor()
        self.lifecycle: Lifecycle = Closed()
        self.ownership: Ownership = Unowned()
        """The ownership as it was worked out at the start of the latest session."""
        self.evolving = anyio.Lock()
        """Writes that add columns take turns, or two could add `note` and `Note`, which input cannot tell apart."""
        self.jobs = JobList(self.name, shared.runtime, tasks)
        self.hold = WriteHold(self.name, shared.settings.write_wait_s)
        self.publisher = Publisher(versions, self.monitor)
        self._outside_changes = 0
        self._used_at = loop_time()
        self._watcher = Watcher(versions, self.monitor.changed)
        self._mailbox = Mailbox()
        self._dispatcher = Dispatcher(versions, self._mailbox, shared, self.monitor, self._is_unused)
        self._schedule = Schedule()
        self._backoff = Backoff(_RESTARTS, shared.runtime.random)
        self._tasks = tasks
        self._on_end = on_end
        self._start(Restart(reload=False))

    # For callers.

    @property
    def session(self) -> TableSession | None:
        """The session that serves the table at this moment. Requests use `serving`, which waits for one."""
        return self.lifecycle.session if isinstance(self.lifecycle, Serving) else None

    @property
    def is_closed(self) -> bool:
        return isinstance(self.lifecycle, Closed)

    @property
    def epoch(self) -> int:
        """This rises whenever rows may have changed otherwise than by a write here, or by a large insert."""
        return self._outside_changes + self._dispatcher.rewrites + self.shared.logs.set_aside_count(self.name)

    async def serving(self, age_max_s: float = 0, *, polls_as_owner: bool | Literal["now"] = True) -> TableSession:
        """Wait until a session serves the table, and until the watcher has polled storage lately enough.

        For a table that we do not own, the poll must have begun within `age_max_s`. For one that we do own, the watcher
        decides whether a poll is needed, unless `polls_as_owner` says that none is, or that one is needed "now".
        """
        watcher = self._watcher
        began = loop_time()
        self._used_at = began
        poll = None
        while True:
            lifecycle = self.lifecycle
            wait_s = self.shared.settings.write_wait_s
            if isinstance(lifecycle, Serving):
                has_log = lifecycle.session.ownership.log is not None
                if poll is None and has_log and polls_as_owner == "now":
                    poll = watcher.ask_as_owner_now()
                elif poll is None and has_log:
                    poll = watcher.ask_as_owner() if polls_as_owner else 0
                elif poll is None:
                    poll = watcher.ask(age_max_s)
                if watcher.has_finished(poll):
                    if poll and not has_log:
                        watcher.raise_last_error()
                    return lifecycle.session
                wait_s = _POLL_WAIT_S
            elif isinstance(lifecycle, Failed | Stopped | Dropped):
                raise refusal(lifecycle, self.name)
            self._open_if_closed()
            if not await self.monitor.changed.wait_until(began + wait_s + (_POLL_WAIT_S if poll else 0)):
                cause = self.versions.files.storage.fault or "it is recovering, or its storage is slow"
                raise UnavailableError(f"table {self.name} is out of service: {cause}")

    async def published(self) -> None:
        """Wait until Iceberg's readers see all that is committed, or until a problem says why they do not."""
        if self.publisher.was_ever_enabled:
            if not self.ownership.log and not self.is_closed:  # Another daemon may have published.
                self.publisher.request_attempt(Check.METADATA)
            await self.publisher.wait(lambda: isinstance(self.lifecycle, Serving | Recovering))

    def post(self, command: Command) -> None:
        self._open_if_closed()
        self._mailbox.post(command)

    async def stop(self) -> bool:
        """Commit the table's rows and release it. Returns False if that failed, so that they stay in the log."""
        is_clean = True
        self.jobs.close(partial(refusal, Stopped(), self.name))
        if not self.is_closed or self.ownership.log:
            command = Stop()
            self.post(command)
            self._mailbox.close(partial(refusal, Stopped(), self.name))
            try:
                with anyio.fail_after(self.shared.settings.stop_timeout_s), suppress(NotFoundError):
                    await command.reply.wait()
            except (RtdError, TimeoutError) as error:
                cause = str(error) or self.versions.files.storage.fault or "it took too long"
                log.error("stopping without a last commit of %s, whose log keeps its rows: %s", self.name, cause)
                is_clean = False
        await self.abort(Stopped())
        return is_clean

    async def abort(self, lifecycle: Stopped | Dropped) -> None:
        """End the table for good, without a commit."""
        self._aborted_as = lifecycle
        self._scope.cancel()
        if self.is_closed:
            self._end(lifecycle)
        while not isinstance(self.lifecycle, Stopped | Dropped):
            await self.monitor.changed.wait()
        await self.jobs.ended()

    # For the memory budget. A write may wait for memory through a restart, so these ask the table and not a session.

    def is_stuck(self) -> bool:
        """Whether the table cannot commit just now, so that its memory will not soon be free."""
        session = self.session
        return self._awaits_replay or (session is not None and session.is_stuck())

    def memory_bytes(self) -> int:
        """What the table's uncommitted rows take of `Budget.buffers`. Until a replay has shown that, it may be all."""
        if self._awaits_replay:
            return self.shared.budget.buffers.limit
        session = self.session
        return session.context.memory_bytes if session else 0

    def headroom_bytes(self) -> int:
        """What the table's writes must leave free for other tables, since its commits may get stuck at any moment."""
        return self.memory_bytes() // (1 if self._awaits_replay else 8)

    @property
    def _awaits_replay(self) -> bool:
        """Whether a restart has freed the memory of uncommitted rows, which the next session will take again."""
        session = self.session
        is_restarting = session.context.has_ended if session else isinstance(self.lifecycle, Recovering)
        return is_restarting and self.monitor.uncommitted_since is not None

    # The task.

    def _open_if_closed(self) -> None:
        if self.is_closed:
            self._start(Restart(reload=not self.ownership.log))

    def _start(self, restart: Restart) -> None:
        # Cancelling the engine must not end a table before its last commit, so only `abort` gets through this shield.
        self._scope = anyio.CancelScope(shield=True)
        self._aborted_as = Stopped()
        self._enter(Recovering())
        self._tasks.start_soon(self._run, restart)

    async def _run(self, restart: Restart) -> None:
        lifecycle = None
        try:
            with self._scope:
                lifecycle = await self._run_sessions(restart)
        finally:
            if isinstance(lifecycle, Closed) and not self._scope.cancel_called:
                # An owner keeps its list of files, so that it can open again and take writes while storage is down.
                if not self.ownership.log:
                    self.versions.unload()
                self.publisher.note_close()
                self._enter(lifecycle)
            else:
                self._end(lifecycle if isinstance(lifecycle, Stopped | Dropped) else self._aborted_as)

    def _enter(self, lifecycle: Lifecycle) -> None:
        self.lifecycle = lifecycle
        self.monitor.changed.notify()
        self.shared.budget.buffers.changed.notify()  # Waiting writes must ask for the table's headroom again.

    def _end(self, lifecycle: Stopped | Dropped) -> None:
        self._enter(lifecycle)
        self._mailbox.close(partial(refusal, lifecycle, self.name))
        self._mailbox.refuse(partial(refusal, lifecycle, self.name))
        self.jobs.close(partial(refusal, lifecycle, self.name))
        self._on_end(self)

    async def _run_sessions(self, restart: Restart) -> Closed | Stopped | Dropped:
        while True:
            began = anyio.current_time()
            commits = self.monitor.counters.commits
            tried = self._mailbox.waiting(Takeover, Stop)
            ending = await self._run_session(restart)
            has_committed = self.monitor.counters.commits > commits and not isinstance(ending, Failed)
            # A session that lasted was healthy, but the time for which its commit was put off does not count.
            if has_committed or anyio.current_time() - began - restart.commit_delay_s > _RESTARTS.delay_max_s:
                self._backoff.reset()
            match ending:
                case Restart():
                    restart = ending
                case CommitFailedError():
                    restart = self._after_failed_commit(ending.error)
                case _UnlistedChangeError():
                    restart = self._after_unlisted_change(ending, restart.commit_delay_s, tried)
                case Failed():
                    await self._back_off(ending, tried)
                    restart = Restart()
                case Closed() if not self._mailbox.is_empty:  # A command came while the session was ending.
                    restart = Restart(reload=False)
                case _:
                    return ending

    # One session.

    async def _run_session(self, restart: Restart) -> Ending:
        """Load the snapshot, work out the ownership, replay the log, and serve until something ends the session."""
        has_recovered = False
        try:
            if restart.reload:
                await self._reload(restart.stale)
            self.ownership = await resume(self.versions, self.shared.logs, self._dispatcher.claimant)
            async with self._new_session() as session:
                is_taking_over = bool(self._mailbox.waiting(Takeover))
                log_fault = await session.recover(self._refuse_writes, abandons_damaged_log=is_taking_over)
                if not log_fault:
                    has_recovered = True
                    return await self._serve(session, restart)
            assert self.ownership.log
            await self.shared.logs.set_aside(self.ownership.log, log_fault)
            return Restart(reload=False)
        except StaleError as error:
            log.info("%s; reloading it", error)
            return Restart(stale=error, can_serve=has_recovered)
        except _UnlistedChangeError as error:
            return error if restart.can_serve else Failed(error)
        except CommitFailedError as failure:
            return failure
        except NotFoundError:
            return Dropped(by_another=True)
        except Exception as error:
            return Failed(error)

    async def _reload(self, stale: StaleError | None) -> None:
        version = self.versions.version
        schema = self.versions.schema
        try:
            await self._watcher.load()
        except StaleError:  # The latest snapshot expired while it was being read. That should not happen twice.
            try:
                await self._watcher.load()
            except StaleError as error:
                raise UnavailableError(str(error)) from error
        finally:
            self.publisher.note_reload()
            self._outside_changes += self.versions.version is not version
        if stale and self.versions.version is version and self.versions.schema is schema:
            raise _UnlistedChangeError(f"{stale}, but storage lists no such change")

    @asynccontextmanager
    async def _new_session(self) -> AsyncIterator[TableSession]:
        """Leaving the block ends the session's tasks, and returns the commands that they had to the mailbox."""
        session = None
        try:
            async with task_group() as tasks:
                session = TableSession(
                    self.versions,
                    self.ownership,
                    self._watcher,
                    self.publisher,
                    self._schedule,
                    self.shared,
                    self.monitor,
                    tasks,
                )
                try:
                    yield session
                finally:
                    if self.session:
                        self._enter(Recovering())
                    tasks.cancel_scope.cancel()
        finally:
            if session:
                self._mailbox.put_back(session.close())

    def _refuse_writes(self) -> None:
        """The end of a session frees the memory of its rows, so writes may have been given what the replay needs."""
        self._mailbox.refuse(
            lambda: OverloadedError(f"the memory for the uncommitted rows of {self.name} is in use; try again shortly"),
            spared=lambda command: not isinstance(command, Write),
        )

    async def _serve(self, session: TableSession, restart: Restart) -> Ending:
        # While storage takes no snapshot, claims are put off. So is publishing, which would only end each session.
        delay_s = restart.commit_delay_s if restart.problem else 0
        session.start(restart.commit_delay_s, delay_s)
        session.tasks.start_soon(self._keep_offering_to_close)
        if isinstance(session.ownership, Inherited) and session.stages:
            session.tasks.start_soon(self._keep_claiming, session.stages.committer, delay_s)
        else:
            self.monitor.clear(Component.CLAIM)
        if session.stages is None:  # No success can clear these, since the work is no longer ours.
            for component in (Component.COMMIT, Component.COMPACTION, Component.EXPIRY, Component.ORPHAN_REMOVAL):
                self.monitor.clear(component)
        if restart.problem:  # The report outlasts the back-off, and lapses if nothing is left to try again.
            self.monitor.report(Component.COMMIT, restart.problem, BRIEFLY_S)
        self.monitor.clear(Component.TABLE)
        self._enter(Serving(session))
        return await self._dispatcher.run(session)

    async def _keep_claiming(self, committer: Committer, delay_s: float) -> None:
        """Ask for a new tenure once the inherited log is committed, without waiting for a write to do so."""
        if delay_s:
            await anyio.sleep(delay_s)
        while not committer.is_idle:
            await committer.finished.wait()
        backoff = Backoff(_RESTARTS, self.shared.runtime.random)
        while True:  # A claim that succeeds ends the session, and this task with it.
            command = Claim()
            self._mailbox.post(command)
            with suppress(RtdError):  # The dispatcher has reported the error.
                await command.reply.wait()
            await backoff.pause()

    async def _keep_offering_to_close(self) -> None:
        while True:
            await anyio.sleep(CLOSE_AFTER_S)
            self._mailbox.post(Close())

    def _is_unused(self) -> bool:
        return loop_time() - self._used_at >= CLOSE_AFTER_S and not self.jobs.active

    # After a failure. `tried` are the stops and takeovers that were waiting when the failed session began.

    def _after_failed_commit(self, error: Exception) -> Restart:
        """The next session serves at once, and only its first commit backs off."""
        delay_s = self._backoff.next_delay_s() or 0
        if isinstance(error, StaleError):
            log.info("%s; reloading it", error)
            if delay_s > 2 * _RESTARTS.first_delay_s:  # Losing a race or two is no problem.
                self.monitor.report(Component.COMMIT, f"commits keep failing: {error}")
            return Restart(stale=error, commit_delay_s=delay_s)
        problem = f"the commit of {self.name} failed, and will be tried again: {error}"
        self._report_failure(Component.COMMIT, problem, error)
        self._mailbox.refuse(lambda: UnavailableError(problem), spared=_needs_only_the_log)
        return Restart(commit_delay_s=delay_s)

    def _after_unlisted_change(self, error: _UnlistedChangeError, delay_s: float, tried: list[Command]) -> Restart:
        """Serve what we have, and put off every snapshot. `delay_s` is the back-off, if a failed commit has drawn it.

        A command that needs a snapshot would try again at once, so it is refused. An owner's writes need none.
        """
        delay_s = delay_s or self._backoff.next_delay_s() or 0
        self._schedule.put_off(Component.COMPACTION, delay_s)
        self._report_failure(Component.COMMIT, str(error), error)
        takes_writes = isinstance(self.ownership, Owned)
        self._mailbox.refuse(
            lambda: UnavailableError(str(error)),
            spared=lambda command: takes_writes if isinstance(command, Write) else _is_owed_an_attempt(tried, command),
        )
        return Restart(reload=False, commit_delay_s=delay_s, problem=str(error))

    async def _back_off(self, failed: Failed, tried: list[Command]) -> None:
        """Refuse requests for a while, or until a command comes that is owed an attempt."""
        self._report_failure(Component.TABLE, str(failed.error), failed.error)
        self._enter(failed)
        with anyio.move_on_after(self._backoff.next_delay_s()):
            while True:
                self._mailbox.refuse(partial(refusal, failed, self.name), spared=partial(_is_owed_an_attempt, tried))
                if not self._mailbox.is_empty:
                    break
                await self._mailbox.arrived.wait()
        # Damage is likely to fail the next attempt too, so requests are then still refused and do not wait for it.
        if not isinstance(failed.error, CorruptionError):
            self._enter(Recovering())

    def _report_failure(self, component: Component, problem: str, error: Exception) -> None:
        is_expected = isinstance(error, RtdError | OSError)
        log.error("table %s failed, and will be restarted: %s", self.name, error, exc_info=not is_expected and error)
        self.monitor.report(component, problem)
        self.monitor.counters.restarts += 1


def _needs_only_the_log(command: Command) -> bool:
    return isinstance(command, Write | GuardedWrite | Drain)


def _is_owed_an_attempt(tried: list[Command], command: Command) -> bool:
    """However a table fails, each stop and each takeover gets one new session of its own, at once."""
    return isinstance(command, Takeover | Stop) and command not in tried
