"""The task that publishes a table's commits as Iceberg metadata.

It works beside the committer and takes none of its locks, so a commit neither waits for it nor fails with it. Only the
caller who asked for the commit waits, and not for long if storage fails.
"""

import asyncio
import logging
import math
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import anyio

from rtd.backoff import Backoff, RetryPolicy
from rtd.engine.monitor import BRIEFLY_S, Component, Monitor
from rtd.errors import ConflictError, CorruptionError, RtdError, UnavailableError
from rtd.format.options import ICEBERG
from rtd.format.schema import TableSchema
from rtd.iceberg.head import MetadataFile
from rtd.iceberg.name_mapping import needs_mapping
from rtd.iceberg.pending_checks import Check
from rtd.iceberg.publication import Publication, is_publishable
from rtd.lake import expiry
from rtd.lake.outdated import OutdatedFilesError
from rtd.lake.storage import RETRY_BRIEFLY, RETRY_NEVER
from rtd.lake.version import Version
from rtd.lake.version_set import StaleError, VersionSet
from rtd.tasks import Signal, loop_time, map_concurrently, task_group

log = logging.getLogger(__name__)

_RETRIES = RetryPolicy(0.5, 30.0)
_QUEUE_MAX = 8
"""If commits outrun the publisher by more than this, Iceberg's history skips some of them."""
_RECHECK_S = 10.0
"""After this long without an attempt, the publisher checks that no late write has undone its work."""
_AUDIT_S = 600.0
"""At this interval the publisher looks for damage, and for tags that other engines have made."""
_SWEEP_INTERVAL_S = 86400.0
_OUTAGE_S = 6
"""A caller who has waited this long gives up if storage is failing or hanging."""
_FAIL_FAST_S = 1
"""While a problem is reported already, a caller waits only this long."""
_WAIT_S_MAX = 600


def _was_ever_enabled(versions: VersionSet) -> bool:
    return any(schema.raw_options.get(ICEBERG, "off") != "off" for schema in versions.files.schemas.values())


async def needs_publishing(versions: VersionSet) -> bool:
    """Whether an unopened table's Iceberg metadata is behind, damaged or unreadable, so that it must be opened."""
    if not _was_ever_enabled(versions):
        return False
    with anyio.move_on_after(_OUTAGE_S):
        try:
            return not await Publication(versions).is_up_to_date()
        except (CorruptionError, UnavailableError) as error:
            log.info("table %s is opened to publish it again: %s", versions.name, error)
    return True


class Publisher:
    """Publishes one table. The object lasts through the table's restarts, and each session runs its task.

    Only that task makes attempts, which are numbered from 1 as they begin. A commit, an alter or a tag requests the
    next attempt, and any task may wait for it. Upkeep calls in before and after it deletes files, and a lock keeps
    those calls apart from the attempts. For a table that never had the option, no method touches storage.
    """

    def __init__(self, versions: VersionSet, monitor: Monitor) -> None:
        self._versions = versions
        self._monitor = monitor
        self._publication = Publication(versions)
        self._may_write = False
        self._queue: deque[tuple[TableSchema, Version]] = deque(maxlen=_QUEUE_MAX)
        """The versions that have yet to be published, each with the schema that the table had then."""
        self._target_id = 0
        """The id of the last version that was queued. Readers must see it or a later one, even after a reload."""
        self._requested_attempt = 0
        self._begun_attempt = 0
        self._finished_attempt = 0
        self._abandoned_attempt = 0
        """The last attempt that a caller gave up waiting for. The problem stays until it or a later one succeeds."""
        self._failure: Exception | None = None
        """The error of the last attempt, or the reason why a caller has given up waiting since."""
        self._unswept_below = 0
        """Snapshots below this id have left the metadata, and their files are still to be swept. 0 means none."""
        self._audit_at = loop_time() + _AUDIT_S
        self._sweep_at = self._audit_at
        """When `sweep_periodically` is next due."""
        self._lock = anyio.Lock(fast_acquire=True)
        self._wake = Signal()
        self._attempted = Signal()
        versions.on_commit = self._note_commit

    @property
    def was_ever_enabled(self) -> bool:
        """Whether the table has the option, or had it once and so may have files left."""
        return _was_ever_enabled(self._versions)

    @property
    def is_idle(self) -> bool:
        return self._finished_attempt >= self._requested_attempt and not self._publication.checks.delayed

    @property
    def has_name_mapping(self) -> bool:
        """Whether files without field ids have been published, whose columns readers find by name."""
        metadata = self._publication.metadata
        return metadata is not None and needs_mapping(metadata)

    @property
    def oldest_snapshot_id(self) -> int | None:
        """The id of the snapshot with which Iceberg's history begins."""
        metadata = self._publication.metadata
        return metadata.snapshot_log[0].snapshot_id if metadata and metadata.snapshot_log else None

    def stall(self) -> str | None:
        return self._publication.folder.storage.stall()

    def describe(self) -> dict[str, Any] | None:
        """Describe what Iceberg's readers see, without reading storage."""
        format_version = self._versions.schema.options.iceberg
        if format_version is None:
            return None
        publication = self._publication
        return {
            "format": f"v{format_version}",
            "location": publication.folder.url,
            "metadata_location": publication.head.file and publication.head.file.url,
            "snapshot_id": publication.snapshot_id or None,
            "snapshots_behind": max(0, self._versions.version.id - publication.snapshot_id),
            "tags_left_out": dict(publication.tags_left_out),
        }

    def metadata_file(self) -> MetadataFile:
        """Return the current metadata file of a table that has the option, or raise `UnavailableError`."""
        name = self._versions.name
        file = self._publication.head.file
        if self._failure and not self._may_write and Check.METADATA in self._publication.checks.due:
            raise UnavailableError(f"the Iceberg metadata of table {name} cannot be read: {self._failure}")
        if file is None:
            cause = self._failure or "its owner has yet to lift or publish its rows"
            raise UnavailableError(f"table {name} has no Iceberg metadata yet: {cause}")
        return file

    # For the table's task.

    def note_reload(self) -> None:
        """The table has been read from storage again, since someone else may have changed or published it."""
        self._queue.clear()
        self._publication.checks.add(Check.METADATA | Check.TAGS)

    def note_close(self) -> None:
        self._queue.clear()
        self._publication.unload()

    def begin_session(self, *, may_write: bool) -> None:
        """Without `may_write`, attempts only read what the table's owner has published."""
        self._may_write = may_write
        if may_write and self.was_ever_enabled:  # A write of the last session or the last owner may be in flight.
            self._publication.checks.add_delayed(Check.METADATA | Check.TAGS)
        self.request_attempt()

    async def run(self, delay_s: float) -> None:
        """After `delay_s`, make an attempt on each request, and when a retry, a delayed check or an audit is due."""
        if not self.was_ever_enabled:  # An alter that switches the option on begins a new session.
            return
        await anyio.sleep(delay_s)
        publication = self._publication
        backoff = Backoff(_RETRIES, self._versions.files.runtime.random)
        is_audited = self._may_write and self._versions.schema.options.iceberg
        next_attempt_at = math.inf
        while True:
            audit_at = self._audit_at if is_audited else math.inf
            if loop_time() >= audit_at:
                self._audit_at = loop_time() + _AUDIT_S
                self.request_attempt(Check.METADATA | Check.FILES | Check.TAGS)
            elif loop_time() >= next_attempt_at:
                if not self._failure:
                    publication.head.assume_writes_arrived()
                self.request_attempt()
            elif self._finished_attempt >= self._requested_attempt:
                await self._wake.wait_until(min(next_attempt_at, audit_at))
                continue
            await self._attempt()
            if self._failure:
                next_attempt_at = loop_time() + (backoff.next_delay_s() or 0)
            else:
                next_attempt_at = loop_time() + (_RECHECK_S if publication.checks.delayed else math.inf)
                backoff.reset()

    async def sweep_periodically(self) -> None:
        """Stand in for upkeep in a table that we publish without owning it, whose snapshots another engine expires."""
        if not (self._may_write and self._versions.schema.options.iceberg):
            return
        while True:
            await anyio.sleep_until(self._sweep_at)
            try:
                await self.remove_orphans(is_owner=False)
            except Exception as error:
                problem = f"the sweep of Iceberg's files failed: {error}"
                log.warning("table %s: %s", self._versions.name, problem, exc_info=not isinstance(error, RtdError))
                self._monitor.report(Component.ORPHAN_REMOVAL, problem, BRIEFLY_S)
                self._sweep_at = loop_time() + _AUDIT_S
            else:
                self._sweep_at = loop_time() + _SWEEP_INTERVAL_S

    async def _attempt(self) -> None:
        """Any error becomes a problem of the table. Only a `StaleError` ends the session, and the next one retries."""
        async with self._locked():
            self._begun_attempt += 1
            try:
                await self._catch_up()
            except StaleError:
                raise
            except Exception as error:
                self._report(error)
            else:
                self._failure = None
                if self._begun_attempt >= self._abandoned_attempt:
                    self._monitor.clear(Component.ICEBERG)
            self._finished_attempt = self._begun_attempt
        self._attempted.notify()

    async def _catch_up(self) -> None:
        """Publish the queue, or read what the owner has published. Raise if readers still lack committed rows."""
        versions = self._versions
        publication = self._publication
        schema = versions.schema
        is_latest_queued = self._may_write and self._enqueue_latest()
        is_lift_failing = self._may_write and not is_latest_queued and bool(versions.failed_lifts)
        target_id = self._target_id
        if self._may_write:
            # A version of an earlier schema may hold files that do not fit this one.
            fitting = [version for queued_schema, version in self._queue if queued_schema is schema]
            kept = [version for version in fitting if version.id >= versions.expired_below]
            # A retry is likely to fail and should cost little, so the history skips what an outage has held up.
            await publication.publish(kept[-1:] if self._failure else kept, is_retry=bool(self._failure))
        else:
            await publication.head.refresh()
        while self._queue and self._queue[0][1].id <= target_id:
            self._queue.popleft()
        if schema.options.iceberg and is_lift_failing:
            raise ConflictError("a damaged file keeps the newest rows from being lifted")
        if schema.options.iceberg and publication.snapshot_id < target_id:
            step = "to be lifted" if self._may_write else "to be published by the table's new owner"
            raise ConflictError(f"the newest rows have yet {step}")

    @asynccontextmanager
    async def _locked(self) -> AsyncIterator[None]:
        """Hold the lock. After a failure the block fails fast at first, so that callers need not wait out retries.

        Work that lasts longer gets its retries back. Otherwise a single throttled request would always undo it.
        """
        storage = self._publication.folder.storage

        def allow_retries() -> None:
            storage.retry = RETRY_BRIEFLY

        async with self._lock:
            storage.retry = RETRY_NEVER if self._failure else RETRY_BRIEFLY
            timer = asyncio.get_running_loop().call_later(_FAIL_FAST_S, allow_retries)
            try:
                yield
            finally:
                timer.cancel()
                allow_retries()  # A sweep deletes files without the lock.

    def _report(self, error: Exception) -> None:
        problem = f"Iceberg's readers may see an older version: {error}"
        if type(error) is not type(self._failure):  # An outage is logged once, though each error names another file.
            log.warning("table %s: %s", self._versions.name, problem, exc_info=not isinstance(error, RtdError))
        self._failure = error
        self._monitor.report(Component.ICEBERG, problem)

    # Requesting attempts, and waiting for them.

    def request_attempt(self, checks: Check = Check.NONE) -> None:
        """Request an attempt that begins after this call, and that first performs these checks."""
        if self.was_ever_enabled:
            self._publication.checks.add(checks)
            self._requested_attempt = self._begun_attempt + 1
            self._wake.notify()

    def note_tags(self) -> None:
        """A tag has been made or deleted, or a request to do so may still be in flight."""
        if self._may_write and self.was_ever_enabled:
            self._publication.checks.add_delayed(Check.TAGS)
        self.request_attempt(Check.TAGS)

    def _note_commit(self) -> None:
        if self._enqueue_latest() or not self._versions.schema.options.iceberg:  # An alter may have switched it off.
            self.request_attempt()

    def _enqueue_latest(self) -> bool:
        """Queue the latest version if it is to be published, and return whether it is."""
        schema = self._versions.schema
        version = self._versions.version
        if not (schema.options.iceberg and is_publishable(schema, version)):
            return False
        if self._queue and self._queue[-1][1].id == version.id:
            self._queue.pop()
        self._queue.append((schema, version))
        self._target_id = version.id
        return True

    async def publish_now(self, wait_s_max: float = _WAIT_S_MAX) -> Exception | None:
        """Request an attempt, and `wait` for it. Only work that ends with the session may call this."""
        self.request_attempt()
        return await self.wait(lambda: True, wait_s_max)

    async def wait(self, is_running: Callable[[], bool], wait_s_max: float = _WAIT_S_MAX) -> Exception | None:
        """Return `None` once readers see all that is committed. Otherwise report why not, and return that error."""
        if self._failure or self._versions.failed_lifts:
            self.request_attempt()
        attempt = self._requested_attempt
        began = loop_time()
        while self._finished_attempt < attempt:
            waited_s = loop_time() - began
            cause = self._reason_to_give_up(waited_s, wait_s_max) if is_running() else "the table is out of service"
            if cause:
                self._abandoned_attempt = max(self._abandoned_attempt, attempt)
                self._report(self._failure or UnavailableError(cause))
                break
            await self._attempted.wait_until(loop_time() + 1)
        return self._failure

    def _reason_to_give_up(self, waited_s: float, wait_s_max: float) -> str | None:
        stall = self.stall() or self._versions.files.storage.stall()
        if stall and (self._failure or waited_s >= _OUTAGE_S):
            return stall
        if waited_s >= _OUTAGE_S and not self._lock.locked():  # The task would have begun an attempt, if it ran.
            return "the table is being restarted"
        return "publishing is slow" if waited_s >= (_FAIL_FAST_S if self._failure else wait_s_max) else None

    # For upkeep.

    async def wait_for_outdated_files(self) -> None:
        """Return when an attempt next fails on data files that must be rewritten first."""
        while True:
            await self._attempted.wait()
            if isinstance(self._failure, OutdatedFilesError):
                return

    async def current_snapshot_id(self) -> int:
        """Return the id of the snapshot that readers see, which must not expire, or 0."""
        if self._versions.schema.options.iceberg is None:
            return 0
        async with self._failing_at_outage(), self._between_attempts():
            await self._publication.head.load()
        return self._publication.snapshot_id

    async def expire_snapshots(self, survivor: int) -> None:
        """Take the snapshots below `survivor` and the deleted tags out of the metadata, before their files go."""
        if self.was_ever_enabled:
            async with self._failing_at_outage(), self._between_attempts():
                await self._publication.expire_snapshots(survivor)
            self._unswept_below = max(self._unswept_below, survivor)

    async def sweep_expired(self) -> None:
        """Delete Iceberg's own files of the snapshots that have expired. If this fails, the next call tries again."""
        if survivor := self._unswept_below:
            await self.sweep(survivor)
            if self._unswept_below == survivor:
                self._unswept_below = 0

    async def sweep(self, survivor: int, *, is_owner: bool = True) -> None:
        """Delete Iceberg's files that only snapshots below `survivor` needed.

        Listing and deleting take long in a large folder, so attempts go on meanwhile.
        """
        if self._versions.schema.options.iceberg is None:
            return
        folder = self._publication.folder
        async with self._failing_at_outage():
            listed = await folder.list_files(folder.sweep_storage)
            async with self._between_attempts():
                if not is_owner:
                    self._publication.checks.add(Check.METADATA)
                unused = await self._publication.unused_among(listed, survivor)
            if not is_owner:  # Other daemons may publish too, and be about to commit the files that they have written.
                horizon_ms = expiry.orphan_horizon_ms(folder.runtime)
                unused = [path for path in unused if listed[path].modified_ms < horizon_ms]
            elif unused:
                await self._versions.check_current()  # This shows that no listed file is a later owner's.
            await map_concurrently(folder.storage.delete, unused)

    async def remove_orphans(self, *, is_owner: bool = True) -> None:
        """Delete what a crash, a deleted tag or another engine's expiry has left of Iceberg's files."""
        if self.was_ever_enabled:
            await self.sweep((await self._versions.files.metadata.snapshot_ids()).start, is_owner=is_owner)
            folder = self._publication.folder
            async with self._failing_at_outage():
                await expiry.remove_temporary_files(folder.sweep_storage, folder.runtime)

    @asynccontextmanager
    async def _between_attempts(self) -> AsyncIterator[None]:
        """Hold the lock, and leave it to the next attempt to deal with whatever the block has found."""
        try:
            async with self._locked():
                yield
        except CorruptionError:
            self._publication.checks.add(Check.HISTORY)
            raise
        finally:
            if not self._failure:  # The block may have found another engine's tag, or have left its work half done.
                self.request_attempt()

    @asynccontextmanager
    async def _failing_at_outage(self) -> AsyncIterator[None]:
        """Fail the block if storage hangs, since the caller's task and locks also serve compactions and commits."""

        async def watch() -> None:
            began = loop_time()
            while True:
                if (stall := self.stall()) and (self._failure or loop_time() - began >= _OUTAGE_S):
                    self._report(UnavailableError(stall))
                    self.request_attempt()
                    raise UnavailableError(stall)
                await anyio.sleep(1)

        async with task_group() as tasks:
            tasks.start_soon(watch)
            yield
            tasks.cancel_scope.cancel()
