"""A purge, which erases the values of deleted and replaced rows from every file. docs/purge.md has its promises.

1. Refuse, if something would keep old values.
2. Commit, until the log has nothing from before the purge.
3. Rewrite the data files that hold leftovers, a few buckets at a time.
4. Commit the *fresh start*, a snapshot whose metadata names only what is live, and wait for the readers of older ones.
5. List the table's files, and then commit an empty snapshot, the *fence*. A commit that was under way during the
   listing, be it another daemon's, has by then landed or lost its number. So a listed file that no snapshot names
   never will be named, however young it is.
6. Look for obstacles again, and remove the older snapshots, the orphans, and the followers' and Iceberg's history.

Steps 1 and 3 to 6 are errands of `Upkeep`, so no other compaction holds a pin or unpublished files meanwhile. Nothing
is recorded: each step leaves a whole table, and a purge that follows a crash finds for itself what is left to do.
"""

import math
import sys
from collections.abc import Awaitable, Callable, Collection
from functools import partial

import anyio

from rtd.engine.commands import Commit, Operation
from rtd.engine.running import RunningTable
from rtd.engine.upkeep import Errand, Upkeep
from rtd.errors import ConflictError, UnavailableError
from rtd.iceberg.pending_checks import Check
from rtd.lake import erasure
from rtd.lake.file_reader import DamagedFileError
from rtd.lake.leftovers import Rewrite
from rtd.lake.metadata import snapshot_path
from rtd.lake.version import no_change
from rtd.staging.change import Progress

_READERS_WAIT_S = 15.0
_READERS_POLL_S = 0.05
_COMMITS_MAX = 10
_OBSTACLES_SHOWN = 10


async def purge(running: RunningTable, progress: Progress) -> None:
    """Returns once no file holds a value that had been deleted or replaced before the call.

    It raises `ConflictError` if something stands in the way. No other job of the table may have staged files meanwhile.
    """
    await _Purge(running, progress).run()


class _Purge:
    """One purge. Its job's task and that of `Upkeep` take turns with it, since the first waits for each errand."""

    _rewrite: Rewrite

    def __init__(self, running: RunningTable, progress: Progress) -> None:
        self._running = running
        self._versions = running.versions
        self._logs = running.shared.logs
        self._publisher = running.publisher
        self._progress = progress
        self._has_ended = False
        """An errand goes on after its job was cancelled, and learns of that here."""

    async def run(self) -> None:
        try:
            await self._running.serving()
            await self._in_upkeep(self._check)
            await self._empty_log()
            history = await self._logs.history(self._running.name)
            await self._in_upkeep(self._plan)
            self._progress.total = self._rewrite.total_rows
            while not self._rewrite.is_done:
                await self._in_upkeep(self._rewrite_a_step)
                self._progress.done = self._rewrite.done_rows
            await self._in_upkeep(self._erase)
            await self._logs.erase(history)
            folders = await erasure.tidy(self._versions.files)
            self._refuse([f"the empty folder {folder}, which rtd cannot remove" for folder in folders])
        except DamagedFileError as error:
            self._refuse([f"a damaged file, which must be restored or dropped by `rtd repair` ({error})"])
        finally:
            self._has_ended = True

    async def _check(self, upkeep: Upkeep) -> None:
        await self._check_obstacles(await self._versions.files.storage.walk(), math.inf)
        if self._versions.oldest_pin:  # A new snapshot tells the readers that last from those that come and go.
            await self._wait_for_readers(await upkeep.commit(no_change))

    async def _empty_log(self) -> None:
        """A write that is on its way to the disk keeps its segment in the log, so this may take a further commit."""
        cut = (await self._running.serving()).watermark
        for _ in range(_COMMITS_MAX):
            set_aside_count = self._logs.set_aside_count(self._running.name)
            watermark = (await self._running.serving()).watermark
            await self._perform(Commit(watermark, watermark, set_aside_count, is_urgent=True))
            log = self._running.ownership.log
            if log is None or not await self._logs.reaches_below(log, cut):
                return
        raise UnavailableError(f"the log of {self._running.name} has kept its old rows through {_COMMITS_MAX} commits")

    async def _plan(self, _: Upkeep) -> None:
        self._rewrite = await Rewrite.plan(self._versions)

    async def _rewrite_a_step(self, upkeep: Upkeep) -> None:
        """A step that has given way to a commit is simply taken again."""
        if outcome := await upkeep.compact(partial(self._rewrite.next_step, upkeep.policy)):
            outcome.raise_damage()
            self._rewrite.finish_step()

    async def _erase(self, upkeep: Upkeep) -> None:
        versions = self._versions
        await self._publish()  # Iceberg's next snapshot then records the removal of no file that had leftovers.
        start = await upkeep.commit(erasure.fresh_start)
        await self._wait_for_readers(start)
        async with upkeep.deleting():  # Expiry must not remove the latest snapshot that the listing is tested by.
            latest = versions.version.id
            paths = await versions.files.storage.walk()
        if snapshot_path(latest) not in paths:
            raise UnavailableError(f"storage's listing lags behind: it lacks snapshot {latest} of {versions.name}")
        await upkeep.commit(no_change)
        await self._publish()
        async with upkeep.deleting():
            await self._check_obstacles(paths, start)
            await self._wait_for_readers(start)
            if self._has_ended:  # The next job may have staged some of the listed files.
                return
            # A tag is made under a pin, so from here on this process makes none below the start.
            versions.expire_below(start)
            await self._check_obstacles(paths, start)
            is_complete = await erasure.erase_before(versions, start, paths, self._publisher.expire_snapshots)
            # A history that has begun anew, as after another engine's rollback, may have left files of any number.
            await self._publisher.sweep(sys.maxsize)
        # Another engine can make a tag or a branch at any moment.
        await self._check_obstacles(await versions.files.storage.walk(), start)
        if not is_complete:
            self._refuse(["a tag of an older snapshot, or a reader of one, that came while files were being removed"])

    async def _publish(self) -> None:
        # A write that was given up may have landed since the option was switched off.
        self._publisher.request_attempt(Check.METADATA)
        if error := await self._publisher.publish_now():
            self._refuse([f"Iceberg's metadata, which cannot be brought up to date ({error})"])

    async def _check_obstacles(self, paths: Collection[str], start: float) -> None:
        obstacles = await erasure.find_obstacles(self._versions, paths, start)
        for folder in await self._logs.abandoned(self._running.name, self._running.ownership.log):
            obstacles.append(f"the set-aside log {folder}, whose rows `rtd log export` gets out")
        if self._versions.stagings:
            obstacles.append("the staged files of another job")
        self._refuse(obstacles)

    async def _wait_for_readers(self, start: int) -> None:
        """When this returns no reader is below the snapshot, and no other task has run since that was seen."""
        deadline = anyio.current_time() + _READERS_WAIT_S
        while (pin := self._versions.oldest_pin) and pin < start:
            if anyio.current_time() >= deadline:
                self._refuse([f"a scan, a query or a Spark job that is still reading snapshot {pin}"])
            if session := self._running.session:
                session.context.drop_lapsed_views()
            await anyio.sleep(_READERS_POLL_S)

    def _refuse(self, obstacles: list[str]) -> None:
        """Raise `ConflictError` if there are any."""
        if obstacles:
            hidden = len(obstacles) - _OBSTACLES_SHOWN
            shown = "; ".join(obstacles[:_OBSTACLES_SHOWN]) + (f"; and {hidden} more" if hidden > 0 else "")
            raise ConflictError(f"cannot purge {self._running.name} until these are out of the way: {shown}")

    async def _in_upkeep(self, work: Callable[[Upkeep], Awaitable[None]]) -> None:
        await self._perform(Errand(work))

    async def _perform(self, command: Operation) -> None:
        self._running.post(command)
        try:
            await command.reply.wait()
        finally:
            command.reply.succeed(None)  # If the job was cancelled, this withdraws a command that has not begun.
