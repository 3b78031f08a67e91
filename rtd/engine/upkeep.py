"""The background maintenance of a table that we own: compaction, snapshot expiry, and the sweep for orphan files.

These are its three *chores*. One that fails is reported and tried again later, and stops nothing else.
"""

import logging
import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

import anyio

from rtd.engine.commands import Scrub, UpkeepRequest
from rtd.engine.committer import Committer
from rtd.engine.monitor import BRIEFLY_S, Component, Monitor
from rtd.engine.pacer import PlaceInLine
from rtd.engine.publisher import Publisher
from rtd.engine.settings import Shared
from rtd.engine.watcher import Watcher
from rtd.errors import NotFoundError, RtdError, UnavailableError
from rtd.format.buckets import BucketId
from rtd.lake import compaction, damage, expiry
from rtd.lake.compaction import Compaction, Outcome
from rtd.lake.outdated import find_outdated
from rtd.lake.storage import RETRY_FOREVER
from rtd.lake.version import Edit, Version
from rtd.lake.version_set import CommitPolicy, StaleError, VersionSet
from rtd.realtime import RealtimeContext
from rtd.tasks import Signal, task_group

log = logging.getLogger(__name__)

_EXPIRY_INTERVAL_S = 60.0
_EXPIRY_SNAPSHOTS = 20
_FIRST_SWEEP_S = 780.0  # Soon, so that neither restarts nor the closing of an unused table can put it off for ever.
_SWEEP_INTERVAL_S = 86400.0
_RETRY_S = 30.0
_RUNS_BEYOND_TRIGGER_MAX = 8

_ChooseWithOutdated = Callable[[VersionSet, CommitPolicy, frozenset[str]], Compaction]


@dataclass(eq=False)
class Errand(UpkeepRequest):
    """Another task's work, which must not overlap a compaction. After a restart it is done again from its start."""

    work: Callable[["Upkeep"], Awaitable[None]]


class Schedule:
    """When each chore is next due. It lasts through a table's restarts.

    During a session only `Upkeep` changes it, and between two sessions only the table's task.
    """

    def __init__(self) -> None:
        now = anyio.current_time()
        self.due = {Component.COMPACTION: now, Component.EXPIRY: now, Component.ORPHAN_REMOVAL: now + _FIRST_SWEEP_S}
        self.failing: set[Component] = set()
        """The chores whose last attempt failed."""
        self.expired_at = 0
        """The id of the snapshot that was the latest when expiry last ran."""

    def put_off(self, chore: Component, delay_s: float) -> None:
        self.due[chore] = max(self.due[chore], anyio.current_time() + delay_s)


class Upkeep:
    """Runs the chores of one session, in two tasks. One compacts and sweeps, and the other expires snapshots.

    Expiry has a task of its own and does not take the files lock, so that it can free space while a commit is stuck on
    a full disk. Other tasks only add requests, cancel a blocking compaction, and read. An `Errand` runs in the first
    task, and may also call `compact`, `commit` and `deleting`.
    """

    def __init__(
        self,
        context: RealtimeContext,
        committer: Committer,
        policy: CommitPolicy,
        schedule: Schedule,
        watcher: Watcher,
        publisher: Publisher,
        shared: Shared,
        monitor: Monitor,
    ) -> None:
        self.requests: deque[UpkeepRequest] = deque()
        """The commands that are not answered yet. The first stays here while it is carried out."""
        self._versions = context.versions
        self._context = context
        self._committer = committer
        # A snapshot of ours that landed unknown to us would restart the table, perhaps in the midst of an outage.
        self.policy = replace(policy, final_retry=RETRY_FOREVER)
        self._schedule = schedule
        self._shared = shared
        self._monitor = monitor
        self._watcher = watcher
        self._publisher = publisher
        self._candidates = set(self._versions.version.buckets)
        """The buckets that may need compacting."""
        self._awaiting_calm: set[BucketId] = set()
        """The buckets that were judged while the table was busy. Once it is calm, fewer dead rows merit a rewrite."""
        self._has_outdated = False
        """Whether another engine has left files that keep the table from Iceberg's readers."""
        self._is_compacting = False
        self._place = PlaceInLine(shared.pacer)
        self._blocking_rewrite: anyio.CancelScope | None = None
        self._deleting = anyio.Lock(fast_acquire=True)
        """This lock keeps expiry and the sweep apart. Whoever needs the files lock too takes that one first."""
        self._wake = Signal()

    def request(self, command: UpkeepRequest) -> None:
        self.requests.append(command)
        self._wake.notify()

    def cancel_blocking_compaction(self) -> None:
        """Give up a compaction that keeps commits waiting. What it has written is left to the sweep."""
        if self._blocking_rewrite:
            self._blocking_rewrite.cancel()

    @property
    def is_idle(self) -> bool:
        """Whether nothing is left to do until the next commit, but for the daily sweep."""
        has_work = self.requests or self._has_outdated or self._candidates or self._awaiting_calm
        return not has_work and self._schedule.due[Component.EXPIRY] == math.inf

    def is_compaction_behind(self) -> bool:
        """Whether commits add sorted runs more quickly than the compaction that is under way can merge them."""
        return self._is_compacting and self._has_too_many_runs()

    def _has_too_many_runs(self) -> bool:
        schema = self._versions.schema
        if not schema.key_names:
            return False
        limit = schema.options.compaction_trigger + _RUNS_BEYOND_TRIGGER_MAX
        return any(len(self._versions.version.bucket(bucket).runs) >= limit for bucket in self._candidates)

    async def run(self) -> None:
        """Start the tasks, and wake them after each commit."""
        async with task_group() as tasks:
            tasks.start_soon(self._compact_when_due)
            tasks.start_soon(self._expire_when_due)
            tasks.start_soon(self._note_outdated)
            while True:
                self._candidates |= self._committer.touched
                self._committer.touched = set()
                if self._place.is_waiting and self._has_too_many_runs():
                    self._place.skip()
                self._wake.notify()
                await self._committer.finished.wait()

    async def _note_outdated(self) -> None:
        while True:
            await self._publisher.wait_for_outdated_files()
            self._has_outdated = True
            self._wake.notify()

    async def run_before_claim(self) -> None:
        """For an inherited log. The claim usually follows at once, but on a full disk expiry must first make room."""
        await anyio.sleep(_RETRY_S)
        await self._expire_when_due()

    async def _compact_when_due(self) -> None:
        due = self._schedule.due
        while True:
            compaction_due = self._compaction_due()
            if self.requests:
                await self._answer(self.requests[0])
                self.requests.popleft()
            elif anyio.current_time() >= due[Component.ORPHAN_REMOVAL]:
                await self._attempt(Component.ORPHAN_REMOVAL, self._remove_orphans)
            elif anyio.current_time() >= compaction_due:
                await self._attempt(Component.COMPACTION, self._compact_a_step)
            else:
                await self._wake.wait_until(min(compaction_due, due[Component.ORPHAN_REMOVAL]))

    def _compaction_due(self) -> float:
        not_before = self._schedule.due[Component.COMPACTION]
        if self._candidates or self._has_outdated:
            return not_before
        return max(not_before, self._committer.calm_at) if self._awaiting_calm else math.inf

    async def _expire_when_due(self) -> None:
        due = self._schedule.due
        while True:
            new_snapshots = self._versions.version.id - self._schedule.expired_at
            if new_snapshots and Component.EXPIRY not in self._schedule.failing:
                delay_s = 0 if new_snapshots >= _EXPIRY_SNAPSHOTS else _EXPIRY_INTERVAL_S
                due[Component.EXPIRY] = min(due[Component.EXPIRY], anyio.current_time() + delay_s)
            if anyio.current_time() >= due[Component.EXPIRY]:
                await self._attempt(Component.EXPIRY, self._expire)
            else:
                await self._wake.wait_until(due[Component.EXPIRY])

    async def _attempt(self, chore: Component, work: Callable[[], Awaitable[float]]) -> None:
        """Do a chore, which returns the seconds until it is next due. One that fails is reported and put off."""
        await self._wait_for_turn(chore)
        try:
            delay_s = await work()
        except (StaleError, NotFoundError):
            raise
        except Exception as error:
            self._report(chore, error)
            self._schedule.failing.add(chore)
            # A sweep lists the whole table, so it is repeated soon only if waiting may have helped.
            is_costly = chore is Component.ORPHAN_REMOVAL and not isinstance(error, UnavailableError)
            delay_s = _FIRST_SWEEP_S if is_costly else _RETRY_S
        else:
            self._schedule.failing.discard(chore)
            self._monitor.clear(chore)
        self._schedule.due[chore] = anyio.current_time() + delay_s

    async def _wait_for_turn(self, chore: Component) -> None:
        """A busy table's commits skip the line of background jobs. So does its compaction, once it is far behind."""
        if chore is Component.EXPIRY:
            await self._shared.pacer.wait_for_turn()
        elif not self._has_too_many_runs():
            await self._place.wait()

    def _report(self, chore: Component, error: Exception, for_s: float = math.inf) -> None:
        problem = f"{chore.name.lower().replace('_', ' ')} failed: {error}"
        log.warning("table %s: %s", self._versions.name, problem, exc_info=not isinstance(error, RtdError))
        self._monitor.report(chore, problem, for_s)

    async def _answer(self, command: UpkeepRequest) -> None:
        if command.reply.is_given:
            return
        try:
            if isinstance(command, Errand):
                await command.work(self)
            elif isinstance(command, Scrub):
                await self._scrub(command)
            elif outcome := await self._compact_outdated(compaction.everything):
                outcome.raise_damage()
            else:
                command.fail(
                    UnavailableError(f"the compaction of {self._versions.name} gave way to a stop or a change")
                )
        except (StaleError, NotFoundError):
            raise
        except Exception as error:
            if not isinstance(command, Errand):  # Its owner knows what the error means, and reports it.
                self._report(Component.COMPACTION, error, BRIEFLY_S)
            command.fail(error)
        command.reply.succeed(self._versions.version.id or None)
        self._wake.notify()

    async def _compact_outdated(self, choose: _ChooseWithOutdated) -> Outcome | None:
        versions = self._versions
        with versions.pinned(versions.version.id):
            outdated = await find_outdated(versions.files, versions.version.buckets)
        return await self.compact(partial(choose, versions, self.policy, outdated))

    async def _scrub(self, command: Scrub) -> None:
        versions = self._versions
        with versions.pinned(versions.version.id):
            command.damaged = await damage.find_damage(versions.files, versions.version)
        for bucket in (versions.failed_lifts.keys() | versions.failed_compactions.keys()) - command.damaged.keys():
            versions.failed_lifts.pop(bucket, None)
            versions.failed_compactions.pop(bucket, None)
        if not command.damaged:
            self._monitor.clear(Component.READ)

    async def _compact_a_step(self) -> float:
        if self._has_outdated:
            outcome = await self._compact_outdated(compaction.only_outdated)
            self._has_outdated = False
        else:
            outcome = await self.compact(self._next_step)
        self._wake.notify()
        # The command that cancelled it is about to restart the table. The delay matters only if that command fails.
        return 0 if outcome else _RETRY_S

    def _next_step(self) -> Compaction:
        is_calm = anyio.current_time() >= self._committer.calm_at
        if is_calm:
            self._candidates |= self._awaiting_calm
            self._awaiting_calm.clear()
        else:
            self._awaiting_calm |= self._candidates
        return compaction.next_step(self._versions, self._candidates, self.policy, is_calm=is_calm)

    async def compact(self, choose: Callable[[], Compaction]) -> Outcome | None:
        """Choose a compaction, write its files and publish them. Returns `None` if it was cancelled for a commit.

        Choosing and publishing take the files lock. In between, most compactions leave it to commits, and then catch
        up by marking the rows that those commits have replaced. One that cannot do so keeps the lock, and blocks them.
        """
        lock = self._committer.files_lock
        self._is_compacting = True
        try:
            async with AsyncExitStack() as pin, AsyncExitStack() as locked:
                await locked.enter_async_context(lock)
                pin.enter_context(self._versions.pinned(self._versions.version.id))
                work = choose()
                with anyio.CancelScope() as rewriting:
                    if work.lets_commits_pass:
                        await locked.aclose()
                    else:
                        self._blocking_rewrite = rewriting
                    await work.rewrite()
                    await work.catch_up(self._versions.version)  # This leaves little to catch up under the lock.
                if rewriting.cancelled_caught:
                    return None
                if work.lets_commits_pass:
                    await locked.enter_async_context(lock)
                await work.catch_up(self._versions.version)
                outcome = await work.publish()
        finally:
            self._is_compacting = False
            self._blocking_rewrite = None
            self._committer.note_pressure()
        self._monitor.counters.compactions += bool(outcome.changed)
        self._candidates -= work.buckets - outcome.changed
        return outcome

    async def commit(self, make_edit: Callable[[Version], Edit]) -> int:
        """Wait for the commit of rows that is under way, commit an edit, and return its snapshot's id."""
        async with self._committer.files_lock:
            base = self._versions.version
            return (await self._versions.commit(base, make_edit(base), self.policy)).id

    @asynccontextmanager
    async def deleting(self) -> AsyncIterator[None]:
        """In the block, expiry and the sweep delete nothing."""
        await self._watcher.wait_for_recent_poll()
        async with self._deleting:
            yield

    async def _expire(self) -> float:
        """Expire old snapshots, and return the seconds until more may be old enough."""
        versions = self._versions
        async with self.deleting():
            latest = versions.version.snapshot
            began_ms = self._shared.runtime.steady_ms()
            self._context.drop_lapsed_views()
            is_pinned_by_reader = (versions.oldest_pin or math.inf) < versions.version.id
            published_id = await self._publisher.current_snapshot_id()
            is_pinned_by_reader |= 0 < published_id < versions.version.id
            if Component.EXPIRY in self._schedule.failing and (oldest_published := self._publisher.oldest_snapshot_id):
                # What lies before Iceberg's history can go even if that history cannot be changed.
                await self._expire_up_to(oldest_published)
            expired = await self._expire_up_to(published_id)
        await self._publisher.sweep_expired()
        self._schedule.expired_at = latest.id if latest else 0
        if expired >= expiry.SNAPSHOTS_PER_PASS:
            return 0
        if is_pinned_by_reader:
            return _EXPIRY_INTERVAL_S
        # Without further commits, one more pass is enough: when the latest snapshot has come of age.
        retention_s = versions.schema.options.snapshot_retention_s
        left_s = min(retention_s, retention_s - (began_ms - latest.time_ms) / 1000) if latest else 0
        return max(left_s + 1, _EXPIRY_INTERVAL_S) if left_s > 0 else math.inf

    async def _expire_up_to(self, spared: int) -> int:
        """Make one pass, which stops before this snapshot unless that is 0. Returns how many it has removed."""
        versions = self._versions
        with versions.pinned(spared):
            expired = await expiry.expire(versions, self._publisher.expire_snapshots)
        if expired:
            survivor = min(versions.expired_below, spared or versions.expired_below)  # A failed pass aimed higher.
            await expiry.hold_snapshots_from(versions.files, survivor)
        return expired

    async def _remove_orphans(self) -> float:
        """Sweep, unless a job has staged files. No snapshot names those yet, however old they have grown."""
        if self._versions.stagings:
            return _FIRST_SWEEP_S
        suspects = await expiry.old_files(self._versions.files)  # Listing a large table takes long, and needs no lock.
        if suspects:
            await self._watcher.wait_for_recent_poll()
            async with self._committer.files_lock, self._deleting:
                if self._versions.stagings:
                    return _FIRST_SWEEP_S
                await expiry.remove_orphans(self._versions, suspects, self._publisher.expire_snapshots)
        await self._publisher.remove_orphans()
        return _SWEEP_INTERVAL_S
