"""The owner of one table's state: a task that runs sessions, one after another, and carries out commands in them."""

import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import anyio
from anyio.abc import TaskGroup

from rtd.backoff import Backoff, RetryPolicy
from rtd.engine.commands import (
    Alter,
    Claim,
    Close,
    Command,
    Commit,
    Compact,
    Mailbox,
    Repair,
    Replace,
    SchemaChangedError,
    Stop,
    Survey,
    Takeover,
    Write,
)
from rtd.engine.committer import CommitFailedError
from rtd.engine.ledger import LOSS_PROPERTY
from rtd.engine.monitor import BRIEFLY_S, Monitor, Part
from rtd.engine.ownership import (
    Inherited,
    Owned,
    Unowned,
    check_free,
    check_writable,
    claim,
    log_of,
    policy_of,
    release,
    resume,
)
from rtd.engine.session import Session, Stages
from rtd.engine.shared import Shared
from rtd.engine.state import Closed, Dropped, Failed, Lifecycle, Recovering, Serving, Stopped, TableState, refusal
from rtd.engine.upkeep import Schedule
from rtd.engine.watcher import Watcher
from rtd.errors import CorruptionError, NotFoundError, OverloadedError, RtdError, UnavailableError
from rtd.format.alteration import altered
from rtd.format.offsets import DurableOffsets
from rtd.lake.compaction import needs_lift
from rtd.lake.damage import discarding
from rtd.lake.version import TENURE_PROPERTY, Edit, overwriting
from rtd.lake.versions import StaleError, VersionSet
from rtd.tasks import task_group

log = logging.getLogger(__name__)

CLOSE_AFTER_S = 900.0
_RESTARTS = RetryPolicy(0.1, 30.0)
_WRITES_PER_TURN = 256
_OUTAGE_S = 5
"""A command that needs a commit gives up, and lets writes go on, once storage has failed for this long."""
_PAUSE_S_MAX = 20
"""Such a command never keeps writes waiting for longer, which is well within their own deadline."""
_REPAIRED_ROWS_PER_S = 500_000


@dataclass(frozen=True)
class Restart:
    reload: bool = True
    """False after a change of our own, which storage need not be asked about."""
    stale: StaleError | None = None
    """What made us think that someone else has changed the table."""
    commit_delay_s: float = 0
    can_serve: bool = True
    """False if the replay could not go on without a commit, so that nothing can be served until one succeeds."""
    problem: str | None = None
    """Why storage takes no snapshot just now. Claims and compactions are then put off for as long as commits."""


class _UnlistedChangeError(UnavailableError):
    """Storage has told of someone else's change, as by refusing a snapshot's number, and then shows none."""


Ending = Restart | CommitFailedError | _UnlistedChangeError | Failed | Closed | Stopped | Dropped
"""Why a session ended."""


class RunningTable:
    """Only this object's own task claims or releases the table, changes its schema or, while it runs, replaces `state`.

    A closed table has no task, so there a caller's `open` moves it to `Recovering` and starts one, and `abort` ends it.
    Otherwise callers only read `state`, post commands, and cancel the task through `abort`.

    The task takes commands in order. It hands writes, commits and compactions on to the session's stages, and does the
    rest itself, so that no write is taken meanwhile. A function for a command returns `None` to go on, or else why the
    session ends.
    """

    def __init__(
        self, versions: VersionSet, shared: Shared, tasks: TaskGroup, on_end: Callable[["RunningTable"], None]
    ) -> None:
        """`versions` has just been loaded. The task lives in `tasks`, and calls `on_end` when it has ended for good."""
        self.name = versions.name
        self.versions = versions
        self.shared = shared
        self.monitor = Monitor()
        self.watcher = Watcher(versions, self.monitor.changed)
        self._state = TableState(Closed(), Unowned())
        self._mailbox = Mailbox()
        self._schedule = Schedule()
        self._backoff = Backoff(_RESTARTS, shared.runtime.random)
        self._claimant = shared.runtime.uuid()
        self._tasks = tasks
        self._on_end = on_end
        self._abort: tuple[anyio.CancelScope, Stopped | Dropped]
        """Cancels the task, and says what state that leaves."""
        self._start(Restart(reload=False))

    @property
    def state(self) -> TableState:
        return self._state

    def is_stuck(self) -> bool:
        """Whether the table cannot commit just now, so that its memory will not soon be free."""
        session = self._state.session
        return self._awaits_replay or (session is not None and session.is_stuck())

    def memory_bytes(self) -> int:
        """What its uncommitted rows take of `buffers`. Until a replay has shown how much that is, it may be all."""
        if self._awaits_replay:
            return self.shared.budget.buffers.limit
        session = self._state.session
        return session.context.memory_bytes if session else 0

    def headroom_bytes(self) -> int:
        """What its writes must leave free of `buffers`, since its commits may get stuck at any moment."""
        return self.memory_bytes() // (1 if self._awaits_replay else 8)

    @property
    def _awaits_replay(self) -> bool:
        """Whether a restart has freed the memory of uncommitted rows, which the next session will take again."""
        session = self._state.session
        is_restarting = session.context.has_ended if session else isinstance(self._state.lifecycle, Recovering)
        return is_restarting and self.monitor.uncommitted_since is not None

    def open(self) -> None:
        """Wake the table if it is closed."""
        if isinstance(self._state.lifecycle, Closed):
            self._start(Restart(reload=not log_of(self._state.ownership)))

    def post(self, command: Command) -> None:
        self.open()
        self._mailbox.post(command)

    async def stop(self) -> bool:
        """Commit what the table holds and release it. False if that failed, and the log keeps it for the next start."""
        is_clean = True
        if not isinstance(self._state.lifecycle, Closed) or log_of(self._state.ownership):
            command = Stop()
            self.post(command)
            self._mailbox.shut(partial(self._refusal, Stopped()))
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
        scope, _ = self._abort
        self._abort = scope, lifecycle
        scope.cancel()
        if isinstance(self._state.lifecycle, Closed):
            self._end(lifecycle)
        while not isinstance(self._state.lifecycle, Stopped | Dropped):
            await self.monitor.changed.wait()

    # The lifecycle.

    def _start(self, restart: Restart) -> None:
        # Cancelling the engine must not end a table before its last commit, so only `abort` does.
        self._abort = anyio.CancelScope(shield=True), Stopped()
        self._enter(Recovering())
        self._tasks.start_soon(self._run, restart)

    async def _run(self, restart: Restart) -> None:
        lifecycle = None
        try:
            with self._abort[0]:
                lifecycle = await self._run_sessions(restart)
        finally:
            if isinstance(lifecycle, Closed) and not self._abort[0].cancel_called:
                # An owner keeps its list of files, so that it can open again and take writes while storage is down.
                if not log_of(self._state.ownership):
                    self.versions.unload()
                self._enter(lifecycle)
            else:
                self._end(lifecycle if isinstance(lifecycle, Stopped | Dropped) else self._abort[1])

    async def _run_sessions(self, restart: Restart) -> Closed | Stopped | Dropped:
        while True:
            began = anyio.current_time()
            commits = self.monitor.counters.commits
            tried = self._mailbox.waiting(Takeover, Stop)
            ending = await self._run_session(restart)
            has_committed = self.monitor.counters.commits > commits and not isinstance(ending, Failed)
            # The time for which its commit was put off does not show that a session was healthy.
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
                case Closed() if self._mailbox:
                    restart = Restart(reload=False)
                case _:
                    return ending

    async def _run_session(self, restart: Restart) -> Ending:
        has_recovered = False
        try:
            if restart.reload:
                await self._reload(restart.stale)
            ownership = await resume(self.versions, self.shared.logs, self._claimant)
            self._state = replace(self._state, ownership=ownership)
            async with self._session() as (session, tasks):
                is_taking_over = bool(self._mailbox.waiting(Takeover))
                fault = await session.recover(self._turn_writes_away, abandons_damaged_log=is_taking_over)
                if not fault:
                    has_recovered = True
                    return await self._serve(session, tasks, restart)
            name = log_of(ownership)
            assert name
            await self.shared.logs.set_aside(name, fault)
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

    def _turn_writes_away(self) -> None:
        """The end of a session frees the memory of its rows, so writes may have been given what the replay needs."""
        self._mailbox.refuse(
            lambda: OverloadedError(f"the memory for the uncommitted rows of {self.name} is in use; try again shortly"),
            spared=lambda command: not isinstance(command, Write),
        )

    async def _reload(self, stale: StaleError | None) -> None:
        version = self.versions.version
        schema = self.versions.schema
        try:
            await self.watcher.load()
        except StaleError:  # The latest snapshot expired while it was being read. That should not happen twice.
            try:
                await self.watcher.load()
            except StaleError as error:
                raise UnavailableError(str(error)) from error
        if stale and self.versions.version is version and self.versions.schema is schema:
            raise _UnlistedChangeError(f"{stale}, but storage lists no such change")

    @asynccontextmanager
    async def _session(self) -> AsyncIterator[tuple[Session, TaskGroup]]:
        session = None
        try:
            async with task_group() as tasks:
                session = Session(
                    self.versions, self._state.ownership, self.watcher, self._schedule, self.shared, self.monitor, tasks
                )
                try:
                    yield session, tasks
                finally:
                    if self._state.session:
                        self._enter(Recovering())
                    tasks.cancel_scope.cancel()
        finally:
            if session:
                self._mailbox.put_back(session.close())

    async def _serve(self, session: Session, tasks: TaskGroup, restart: Restart) -> Ending:
        session.start(restart.commit_delay_s)
        tasks.start_soon(self._close_when_unused)
        if isinstance(session.ownership, Inherited) and session.stages:
            tasks.start_soon(self._keep_claiming, session, restart.commit_delay_s if restart.problem else 0)
        else:
            self.monitor.clear(Part.CLAIM)
        if session.stages is None:
            self.monitor.clear(Part.COMMIT)
        if restart.problem:  # This outlasts the back-off, and lapses if nothing is left to try again.
            self.monitor.report(Part.COMMIT, restart.problem, BRIEFLY_S)
        self.monitor.clear(Part.TABLE)
        self._enter(Serving(session))
        claimant = self._claimant
        tenure = self.versions.version.properties.get(TENURE_PROPERTY)
        while True:
            command = await self._mailbox.first()
            try:
                if ending := await self._carry_out(command, session):
                    return ending
            except (StaleError, NotFoundError):
                raise
            except RtdError as error:
                command.fail(error)
                if self._claimant != claimant or self.versions.version.properties.get(TENURE_PROPERTY) != tenure:
                    return Restart(reload=False)  # It failed too late to leave the ownership as it was.

    def _after_failed_commit(self, error: Exception) -> Restart:
        """The next session serves at once. It is its first commit that backs off."""
        delay_s = self._backoff.next_delay_s() or 0
        if isinstance(error, StaleError):
            log.info("%s; reloading it", error)
            if delay_s > 2 * _RESTARTS.first_delay_s:  # Losing a race or two is no problem.
                self.monitor.report(Part.COMMIT, f"commits keep failing: {error}")
            return Restart(stale=error, commit_delay_s=delay_s)
        problem = f"the commit of {self.name} failed, and will be tried again: {error}"
        self._note_failure(Part.COMMIT, problem, error)
        self._mailbox.refuse(lambda: UnavailableError(problem), spared=lambda command: isinstance(command, Write))
        return Restart(commit_delay_s=delay_s)

    def _after_unlisted_change(self, error: _UnlistedChangeError, delay_s: float, tried: list[Command]) -> Restart:
        """Serve what we have, and put off every snapshot. `delay_s` is the back-off, if a failed commit has drawn it.

        A command that needs a snapshot would try again at once, so it is refused. An owner's writes need none.
        """
        delay_s = delay_s or self._backoff.next_delay_s() or 0
        self._schedule.put_off(Part.COMPACTION, delay_s)
        self._note_failure(Part.COMMIT, str(error), error)
        takes_writes = isinstance(self._state.ownership, Owned)

        def is_spared(command: Command) -> bool:
            if isinstance(command, Write):
                return takes_writes
            return isinstance(command, Takeover | Stop) and command not in tried

        self._mailbox.refuse(lambda: UnavailableError(str(error)), spared=is_spared)
        return Restart(reload=False, commit_delay_s=delay_s, problem=str(error))

    async def _back_off(self, failed: Failed, tried: list[Command]) -> None:
        """Refuse requests for a while. A stop or a takeover gets one attempt of its own, at once."""
        self._note_failure(Part.TABLE, str(failed.error), failed.error)
        self._enter(failed)
        with anyio.move_on_after(self._backoff.next_delay_s()):
            while True:
                self._mailbox.refuse(
                    partial(self._refusal, failed),
                    spared=lambda command: isinstance(command, Takeover | Stop) and command not in tried,
                )
                if self._mailbox:
                    break
                await self._mailbox.wait()
        if not isinstance(failed.error, CorruptionError):  # Requests should not wait for what is likely to fail again.
            self._enter(Recovering())

    def _note_failure(self, part: Part, problem: str, error: Exception) -> None:
        is_expected = isinstance(error, RtdError | OSError)
        log.error("table %s failed, and will be restarted: %s", self.name, error, exc_info=not is_expected and error)
        self.monitor.report(part, problem)
        self.monitor.counters.restarts += 1

    def _enter(self, lifecycle: Lifecycle) -> None:
        self._state = replace(self._state, lifecycle=lifecycle)
        self.monitor.changed.notify()
        self.shared.budget.buffers.wake_waiters()  # The table's headroom depends on its state.

    def _end(self, lifecycle: Stopped | Dropped) -> None:
        self._enter(lifecycle)
        self._mailbox.shut(partial(self._refusal, lifecycle))
        self._mailbox.refuse(partial(self._refusal, lifecycle))
        self._on_end(self)

    def _refusal(self, lifecycle: Failed | Stopped | Dropped) -> RtdError:
        error = refusal(lifecycle, self.name)
        assert error
        return error

    async def _keep_claiming(self, session: Session, delay_s: float) -> None:
        """Ask for a new tenure once the inherited log is committed, without waiting for a write to do so."""
        assert session.stages
        if delay_s:
            await anyio.sleep(delay_s)
        while not session.stages.committer.is_idle:
            await session.stages.committer.finished.wait()
        backoff = Backoff(_RESTARTS, self.shared.runtime.random)
        while True:
            command = Claim()
            self._mailbox.post(command)
            with suppress(RtdError):  # The claim has reported it.
                await command.reply.wait()
            await backoff.pause()

    async def _close_when_unused(self) -> None:
        while True:
            await anyio.sleep(CLOSE_AFTER_S)
            self._mailbox.post(Close())

    # The commands.

    async def _carry_out(self, command: Command, session: Session) -> Ending | None:
        if not isinstance(session.ownership, Owned) and self._needs_tenure(command, session):
            return await self._claim(session)  # The command stays for the next session.
        match command:
            case Write():
                await self._write(session)
            case Commit():
                self._commit(command, session)
            case Compact() | Survey():
                self._compact(command, session)
            case Alter():
                return await self._alter(command, session)
            case Replace():
                return await self._replace(command, session)
            case Repair():
                return await self._repair(command, session)
            case Claim() | Takeover():
                return await self._take(command, session)
            case Close():
                return self._close(command, session)
            case Stop():
                return await self._stop(command, session)
        return None

    def _needs_tenure(self, command: Command, session: Session) -> bool:
        if isinstance(command, Commit) and isinstance(session.ownership, Unowned) and session.writer:
            # An earlier owner may have stopped with rows that a damaged file kept from other engines.
            return session.committed > 0 and needs_lift(self.versions)
        return isinstance(command, Write | Compact | Survey | Repair | Replace)

    async def _write(self, session: Session) -> None:
        if session.stages is None:
            check_writable(self.versions)
        assert session.stages
        writes = self._mailbox.take_writes(_WRITES_PER_TURN)
        for write in writes:
            if write.schema is not session.schema:
                write.fail(SchemaChangedError(f"table {self.name} has been altered"))
        session.stages.pipeline.submit([write for write in writes if write.schema is session.schema])
        if len(writes) == _WRITES_PER_TURN:
            await anyio.lowlevel.checkpoint()

    def _commit(self, command: Commit, session: Session) -> None:
        if command.losses != self.shared.logs.losses(self.name) or command.end > session.watermark:
            raise UnavailableError(f"table {self.name} was taken over before the commit, and its log is set aside")
        if session.stages:
            self._mailbox.take_first()
            session.stages.committer.request(command)
            if command.is_urgent:
                session.stages.upkeep.give_way()
        else:
            self._succeed(command)

    def _compact(self, command: Compact | Survey, session: Session) -> None:
        check_writable(self.versions)
        assert session.stages
        self._mailbox.take_first()
        session.stages.upkeep.request(command)

    async def _alter(self, command: Alter, session: Session) -> Ending:
        """Rows are committed first, so that a replay never crosses schemas."""
        check_writable(self.versions)
        check_free(session.ownership, self.name)
        schema = altered(session.schema, command.changes, self.shared.runtime.now_ms())
        try:
            async with self._everything_committed(session):
                try:
                    await self.versions.commit_schema(schema, policy_of(session.ownership))
                except anyio.get_cancelled_exc_class():  # Doing it again would not be harmless.
                    command.fail(UnavailableError(f"the alter of {self.name} may or may not have been made"))
                    raise
        except UnavailableError as error:
            # If the schema lands after all, it is taken in like another engine's.
            self.monitor.report(Part.ALTER, f"an alter failed: {error}", BRIEFLY_S)
            raise
        self.monitor.clear(Part.ALTER)
        self._succeed(command)
        return Restart(reload=False)

    async def _replace(self, command: Replace, session: Session) -> Ending:
        check_writable(self.versions)
        async with self._everything_committed(session):
            edit = overwriting(self.versions.version)
            properties = session.ledger.properties(self.shared.runtime.steady_ms(), command.position)
            edit.properties = {**properties, LOSS_PROPERTY: None}
            await self._commit_at_an_offset(edit, session)
        self._succeed(command)
        return Restart(reload=False)

    async def _repair(self, command: Repair, session: Session) -> Ending:
        versions = self.versions
        check_writable(versions)
        # Lost deletion vectors are worked out again from all keys of their bucket.
        rows = sum(file.rows for bucket in command.suspects for file in versions.version.bucket(bucket).files)
        async with self._everything_committed(session, _PAUSE_S_MAX + rows // _REPAIRED_ROWS_PER_S):
            edit, names = await discarding(versions.files, versions.version, command.suspects)
            # This comes first, since the snapshot may land even if the commit fails or is cut short and done again.
            command.discarded = sorted({*command.discarded, *names})
            for name in names:
                log.warning("table %s: discarding %s, which cannot be read", self.name, name)
            if names:
                edit.properties = {LOSS_PROPERTY: "true"} if session.ledger.positions else {}
                await self._commit_at_an_offset(edit, session)
        for bucket in command.suspects:
            versions.failed_lifts.pop(bucket, None)
            versions.failed_compactions.pop(bucket, None)
        self.monitor.clear(Part.READ)
        self.monitor.clear(Part.COMPACTION)
        self._succeed(command)
        return Restart(reload=False)

    async def _commit_at_an_offset(self, edit: Edit, session: Session) -> None:
        """A change to the rows that is not in the log takes one offset, so that no follower can pass it unaware."""
        edit.offsets = DurableOffsets({}, session.watermark + 1)
        # If the snapshot landed late, it would take the offset of an acknowledged row. So until it is known to
        # have landed, the tenure counts as given up: claiming the next one shuts out a snapshot still on its way.
        claimant = self._claimant
        self._claimant = self.shared.runtime.uuid()
        sent = self.versions.snapshots_sent
        try:
            await self.versions.commit(self.versions.version, edit, policy_of(session.ownership))
            self._claimant = claimant
        finally:
            if self.versions.snapshots_sent == sent:
                self._claimant = claimant

    async def _take(self, command: Claim | Takeover, session: Session) -> Ending | None:
        if not isinstance(session.ownership, Owned):
            ending = await self._claim(session, force=isinstance(command, Takeover))
        elif isinstance(command, Claim) or await self.versions.is_current():
            ending = None
        else:
            raise StaleError(f"table {self.name} has been changed by someone else")
        self._succeed(command)
        return ending

    async def _claim(self, session: Session, *, force: bool = False) -> Ending:
        """If it fails, no write that is waiting for it has been kept, and all of them are told."""
        try:
            if not force:
                check_free(session.ownership, self.name)
            await self.shared.pacer.wait_for_turn(is_awaited=True)
            async with self._everything_committed(session):
                await claim(self.versions, self.shared.logs, self._claimant)
        except (StaleError, NotFoundError):
            raise
        except RtdError as error:
            if error.status >= 500:
                self.monitor.report(Part.CLAIM, str(error), BRIEFLY_S)
                self.monitor.changed.notify()
            for write in self._mailbox.waiting(Write):
                write.fail(error)
            raise
        return Restart(reload=False)

    def _close(self, command: Close, session: Session) -> Ending | None:
        self._succeed(command)
        is_unused = anyio.current_time() - self.watcher.used_at >= CLOSE_AFTER_S
        return Closed() if is_unused and session.is_idle and not self._mailbox else None

    async def _stop(self, command: Stop, session: Session) -> Ending:
        if name := log_of(session.ownership):
            async with self._everything_committed(session, math.inf):
                await release(self.versions, self.shared.logs, name)
        self._succeed(command)
        return Stopped()

    def _succeed(self, command: Commit | Alter | Replace | Repair | Claim | Takeover | Close | Stop) -> None:
        command.reply.succeed(self.versions.version.id or None)

    @asynccontextmanager
    async def _everything_committed(self, session: Session, limit_s: float = _PAUSE_S_MAX) -> AsyncIterator[None]:
        """In the block the log is empty, and nothing else changes the table. A compaction may still write its files.

        Writes wait meanwhile, so after `limit_s` in all it is cut short with an error.
        """
        with anyio.move_on_after(limit_s) as pause:
            if session.stages is None:
                yield
            else:
                await self._commit_and_lock(session, session.stages, waits_out_outage=limit_s == math.inf)
                try:
                    yield
                finally:
                    session.stages.committer.files_lock.release()
        if pause.cancelled_caught:
            cause = self.versions.files.storage.stall() or "storage is slow"
            raise UnavailableError(
                f"a change to {self.name} took over {limit_s} s, and may or may not have been made: {cause}"
            )

    async def _commit_and_lock(self, session: Session, stages: Stages, *, waits_out_outage: bool) -> None:
        await stages.pipeline.drain()
        commit = Commit(session.watermark, session.watermark, self.shared.logs.losses(self.name), is_urgent=True)
        stages.committer.request(commit)
        failing_s = 0
        try:
            while True:
                stages.upkeep.give_way()
                with anyio.move_on_after(1):
                    await commit.reply.wait()
                    await stages.committer.files_lock.acquire()
                    return
                fault = self.versions.files.storage.stall()
                failing_s = failing_s + 1 if fault else 0
                if failing_s == _OUTAGE_S and not waits_out_outage:
                    raise UnavailableError(f"the rows of {self.name} must be committed first, and cannot be: {fault}")
        finally:
            commit.reply.succeed(None)
