"""The task that shows a table's commits to Iceberg's readers.

It works beside the committer and takes none of its locks, so a commit neither waits for it nor fails with it. Only the
caller who asked for the commit waits, and not for long if storage fails.
"""

import logging
import math
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import anyio

from rtd.backoff import Backoff, RetryPolicy
from rtd.engine.monitor import Component, Monitor
from rtd.errors import ConflictError, CorruptionError, RtdError, UnavailableError
from rtd.format.options import ICEBERG
from rtd.format.schema import TableSchema
from rtd.iceberg.doubts import Doubt
from rtd.iceberg.head import Shown
from rtd.iceberg.name_mapping import needs_mapping
from rtd.iceberg.publication import Publication, is_whole
from rtd.lake import expiry
from rtd.lake.outdated import OutdatedFilesError
from rtd.lake.storage import RETRY_BRIEFLY, RETRY_NEVER
from rtd.lake.version import Version
from rtd.lake.version_set import StaleError, VersionSet
from rtd.tasks import Signal, loop_time, map_concurrently, task_group

log = logging.getLogger(__name__)

_RETRIES = RetryPolicy(0.5, 30.0)
_PENDING_MAX = 8
"""If commits outrun the publisher by more than this, Iceberg's history skips some of them."""
_RECHECK_S = 10.0
"""After so long a silence, it looks whether a write that came late has undone its work."""
_AUDIT_S = 600.0
"""So often it looks for damage, and for tags of which nobody has told it."""
_OUTAGE_S = 6
"""Whoever has waited for so long gives up at a fault of storage."""
_WAIT_S_MAX = 600


def _is_concerned(versions: VersionSet) -> bool:
    """Whether the table has the option, or had it once and so may have files left."""
    return any(schema.raw_options.get(ICEBERG, "off") != "off" for schema in versions.files.schemas.values())


async def needs_publishing(versions: VersionSet) -> bool:
    """Whether a table that nobody has asked for must be opened for Iceberg's sake. That is so in case of doubt."""
    if not _is_concerned(versions):
        return False
    with anyio.move_on_after(_OUTAGE_S):
        try:
            return not await Publication(versions).is_in_step()
        except (CorruptionError, UnavailableError) as error:
            log.info("table %s is opened to publish it again: %s", versions.name, error)
    return True


class Publisher:
    """Publishes one table. It lasts through the table's restarts, and each session runs its task.

    Attempts are numbered from 1 as they begin, and only that task makes them. A commit, an alter or a tag asks for the
    next one, and any task may wait for that. Upkeep calls in before and after it deletes files. A lock keeps those
    calls and the attempts apart. A table that never had the option costs nothing here.
    """

    def __init__(self, versions: VersionSet, monitor: Monitor) -> None:
        self._versions = versions
        self._monitor = monitor
        self._publication = Publication(versions)
        self._may_write = False
        self._pending: deque[tuple[TableSchema, Version]] = deque(maxlen=_PENDING_MAX)
        """The whole versions that have yet to be published."""
        self._promised_id = 0
        """The last of those. Readers must get to see it or a later one, even if a reload makes us forget it."""
        self._wanted = 0
        self._begun = 0
        self._finished = 0
        self._abandoned = 0
        """The last attempt that a caller gave up waiting for. The problem is shown until that one has succeeded."""
        self._failure: Exception | None = None
        self._unswept_below = 0
        """Snapshots below this id have left the metadata, and their files are still to be swept. 0 means none."""
        self._audit_at = loop_time() + _AUDIT_S
        self._lock = anyio.Lock(fast_acquire=True)
        self._wake = Signal()
        self._attempted = Signal()
        versions.on_commit = self._note_commit

    @property
    def is_concerned(self) -> bool:
        return _is_concerned(self._versions)

    @property
    def is_idle(self) -> bool:
        return self._finished >= self._wanted and not self._publication.doubts.later

    @property
    def maps_names(self) -> bool:
        """Whether files without field ids have been published, whose columns readers find by name."""
        shown = self._publication.shown
        return shown is not None and needs_mapping(shown.metadata)

    def stall(self) -> str | None:
        return self._publication.folder.storage.stall()

    def describe(self) -> dict[str, Any] | None:
        """What Iceberg's readers see, from memory alone."""
        format_version = self._versions.schema.options.iceberg
        if format_version is None:
            return None
        publication = self._publication
        return {
            "format": f"v{format_version}",
            "location": publication.folder.url,
            "metadata_location": publication.shown and publication.shown.url,
            "snapshot_id": publication.snapshot_id or None,
            "snapshots_behind": max(0, self._versions.version.id - publication.snapshot_id),
            "tags_left_out": dict(publication.tags_left_out),
        }

    def shown(self) -> Shown:
        """The current metadata file of a table that has the option."""
        name = self._versions.name
        if self._failure and not self._may_write and Doubt.METADATA in self._publication.doubts.standing:
            raise UnavailableError(f"the Iceberg metadata of table {name} cannot be read: {self._failure}")
        if self._publication.shown is None:
            cause = self._failure or "its owner has yet to lift or publish its rows"
            raise UnavailableError(f"table {name} has no Iceberg metadata yet: {cause}")
        return self._publication.shown

    def oldest_shown(self) -> int | None:
        """The snapshot with which Iceberg's history begins."""
        shown = self._publication.shown
        return shown.metadata.snapshot_log[0].snapshot_id if shown and shown.metadata.snapshot_log else None

    # For the table's task.

    def note_reload(self) -> None:
        """The table has been read from storage again, since someone else may have changed or published it."""
        self._pending.clear()
        self._publication.doubts.add(Doubt.METADATA | Doubt.TAGS)

    def note_close(self) -> None:
        self._pending.clear()
        self._publication.unload()

    def begin_session(self, *, may_write: bool) -> None:
        """Without `may_write`, attempts only read what the table's owner has published."""
        self._may_write = may_write
        if may_write and self.is_concerned:  # A write of the last session or the last owner may be on its way.
            self._publication.doubts.add_later(Doubt.METADATA | Doubt.TAGS)
        self.ask()

    async def run(self, delay_s: float) -> None:
        """After `delay_s`, make an attempt whenever one is wanted or due."""
        if not self.is_concerned:
            return
        await anyio.sleep(delay_s)
        publication = self._publication
        backoff = Backoff(_RETRIES, self._versions.files.runtime.random)
        is_audited = self._may_write and self._versions.schema.options.iceberg
        due = math.inf
        while True:
            audit_at = self._audit_at if is_audited else math.inf
            if loop_time() >= audit_at:
                self._audit_at = loop_time() + _AUDIT_S
                self.ask(Doubt.METADATA | Doubt.FILES | Doubt.TAGS)
            elif loop_time() >= due:
                if not self._failure:
                    publication.head.recheck()
                self.ask()
            elif self._finished >= self._wanted:
                await self._wake.wait_until(min(due, audit_at))
                continue
            await self._attempt()
            if self._failure:
                due = loop_time() + (backoff.next_delay_s() or 0)
            else:
                due = loop_time() + (_RECHECK_S if publication.doubts.later else math.inf)
                backoff.reset()

    async def _attempt(self) -> None:
        """It reports any error but a `StaleError`, which ends the session. The next one then makes the attempt."""
        async with self._locked():
            self._begun += 1
            try:
                await self._catch_up()
            except StaleError:
                raise
            except Exception as error:
                self._report(error)
            else:
                self._failure = None
                if self._begun >= self._abandoned:
                    self._monitor.clear(Component.ICEBERG)
            self._finished = self._begun
        self._attempted.notify()

    async def _catch_up(self) -> None:
        versions = self._versions
        publication = self._publication
        schema = versions.schema
        is_held_back = self._may_write and not self._note_latest() and bool(versions.failed_lifts)
        promised_id = self._promised_id
        if self._may_write:
            # An earlier schema's version may hold files that this one does not fit.
            fitting = [version for its, version in self._pending if its is schema]
            kept = [version for version in fitting if version.id >= versions.expired_below]
            # Attempts that are likely to fail should cost little, so the history skips what an outage has held up.
            await publication.publish(kept[-1:] if self._failure else kept, has_failed=bool(self._failure))
        else:
            await publication.head.follow()
        while self._pending and self._pending[0][1].id <= promised_id:
            self._pending.popleft()
        if schema.options.iceberg and is_held_back:
            raise ConflictError("a damaged file keeps the newest rows from being lifted")
        if schema.options.iceberg and publication.snapshot_id < promised_id:
            step = "to be lifted" if self._may_write else "to be published by the table's new owner"
            raise ConflictError(f"the newest rows have yet {step}")

    @asynccontextmanager
    async def _locked(self) -> AsyncIterator[None]:
        async with self._lock:
            # While attempts fail, callers should not each have to wait out the retries.
            self._publication.folder.storage.retry = RETRY_NEVER if self._failure else RETRY_BRIEFLY
            yield

    def _report(self, error: Exception) -> None:
        problem = f"Iceberg's readers may see an older version: {error}"
        if type(error) is not type(self._failure):  # An outage is logged once, though each error names another file.
            log.warning("table %s: %s", self._versions.name, problem, exc_info=not isinstance(error, RtdError))
        self._failure = error
        self._monitor.report(Component.ICEBERG, problem)

    # Asking for attempts, and waiting for them.

    def ask(self, doubt: Doubt = Doubt.NONE) -> None:
        """Have another attempt made, which first looks at these things in storage."""
        if self.is_concerned:
            self._publication.doubts.add(doubt)
            self._wanted = self._begun + 1
            self._wake.notify()

    def note_tags(self) -> None:
        """A tag has been made or deleted, or the request for that may yet arrive."""
        if self._may_write and self.is_concerned:
            self._publication.doubts.add_later(Doubt.TAGS)
        self.ask(Doubt.TAGS)

    def _note_commit(self) -> None:
        if self._note_latest() or not self._versions.schema.options.iceberg:  # An alter may have switched it off.
            self.ask()

    def _note_latest(self) -> bool:
        """Queue the latest version if it is to be published, and return whether it is."""
        schema = self._versions.schema
        version = self._versions.version
        if not (schema.options.iceberg and is_whole(schema, version)):
            return False
        if self._pending and self._pending[-1][1].id == version.id:
            self._pending.pop()
        self._pending.append((schema, version))
        self._promised_id = version.id
        return True

    async def attempt(self) -> Exception | None:
        """Ask for an attempt, and `wait` for it. Only work that ends with the session may call this."""
        self.ask()
        return await self.wait(lambda: True)

    async def wait(self, is_running: Callable[[], bool]) -> Exception | None:
        """Return once Iceberg's readers see all that is committed. Otherwise return why not, once that is reported."""
        if self._failure or self._versions.failed_lifts:
            self.ask()
        wanted = self._wanted
        began = loop_time()
        while self._finished < wanted:
            cause = self._hindrance(loop_time() - began) if is_running() else "the table is out of service"
            if cause:
                self._abandoned = max(self._abandoned, wanted)
                self._report(self._failure or UnavailableError(cause))
                break
            await self._attempted.wait_until(loop_time() + 1)
        return self._failure

    def _hindrance(self, waited_s: float) -> str | None:
        """Why a caller should wait no longer. While a problem is known, only a quick success is waited for."""
        stall = self.stall() or self._versions.files.storage.stall()
        if stall and (self._failure or waited_s >= _OUTAGE_S):
            return stall
        if waited_s >= _OUTAGE_S and not self._lock.locked():
            return "the table is being restarted"
        return "publishing is slow" if waited_s >= (1 if self._failure else _WAIT_S_MAX) else None

    # For upkeep.

    async def found_outdated(self) -> None:
        """Return when an attempt next fails on data files that must be rewritten first."""
        while True:
            await self._attempted.wait()
            if isinstance(self._failure, OutdatedFilesError):
                return

    async def oldest_needed(self) -> int:
        """The snapshot that readers are shown, which must not expire, or 0."""
        if self._versions.schema.options.iceberg is None:
            return 0
        async with self._failing_at_outage(), self._between_attempts():
            await self._publication.head.load()
        return self._publication.snapshot_id

    async def let_go(self, survivor: int) -> None:
        """Call this just before deleting the files of the snapshots below `survivor`, or of tags that are gone."""
        if self.is_concerned:
            async with self._failing_at_outage(), self._between_attempts():
                await self._publication.let_go(survivor)
            self._unswept_below = max(self._unswept_below, survivor)

    async def sweep_expired(self) -> None:
        """Call this afterwards, to delete Iceberg's own files of those. If it fails, the next call tries again."""
        if survivor := self._unswept_below:
            await self.sweep(survivor)
            if self._unswept_below == survivor:
                self._unswept_below = 0

    async def sweep(self, survivor: int) -> None:
        """Delete Iceberg's files that only snapshots below `survivor` needed.

        Listing and deleting take long in a large folder, so attempts go on meanwhile.
        """
        if self._versions.schema.options.iceberg is None:
            return
        folder = self._publication.folder
        async with self._failing_at_outage():
            paths = await folder.sizes(folder.sweep_storage)
            async with self._between_attempts():
                unused = await self._publication.unused_among(paths, survivor)
            await map_concurrently(folder.storage.delete, unused)

    async def remove_orphans(self) -> None:
        """Delete what a crash or a deleted tag has left of Iceberg's files."""
        if self.is_concerned:
            await self.sweep((await self._versions.kept_snapshots()).start)
            folder = self._publication.folder
            async with self._failing_at_outage():
                await expiry.remove_temporary_files(folder.sweep_storage, folder.runtime)

    @asynccontextmanager
    async def _between_attempts(self) -> AsyncIterator[None]:
        try:
            async with self._locked():
                yield
        except CorruptionError:
            self._publication.doubts.add(Doubt.HISTORY)
            raise
        finally:
            if not self._failure:  # The block may have found another engine's tag, or have left its work half done.
                self.ask()

    @asynccontextmanager
    async def _failing_at_outage(self) -> AsyncIterator[None]:
        """The block fails if storage hangs, since the caller's task and locks also serve compactions and commits."""
        async with task_group() as tasks:
            tasks.start_soon(self._fail_at_outage)
            yield
            tasks.cancel_scope.cancel()

    async def _fail_at_outage(self) -> None:
        began = loop_time()
        while True:
            if (stall := self.stall()) and (self._failure or loop_time() - began >= _OUTAGE_S):
                self._report(UnavailableError(stall))
                self.ask()
                raise UnavailableError(stall)
            await anyio.sleep(1)
