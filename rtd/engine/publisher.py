"""The task that shows a table's commits to Iceberg's readers.

It works beside the committer and takes none of its locks, so a commit neither waits for it nor fails with it. Only the
caller who asked for the commit waits.
"""

import logging
import math
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio

from rtd.backoff import Backoff, RetryPolicy
from rtd.engine.monitor import Component, Monitor
from rtd.errors import RtdError, UnavailableError
from rtd.format.schema import TableSchema
from rtd.iceberg.name_mapping import needs_mapping
from rtd.iceberg.publication import OvertakenError, Publication, Shown, is_whole
from rtd.lake.storage import RETRY_BRIEFLY, RETRY_NEVER
from rtd.lake.version import Version
from rtd.lake.version_set import StaleError, VersionSet
from rtd.tasks import Signal

log = logging.getLogger(__name__)

_RETRIES = RetryPolicy(0.5, 30.0)
_WAITING_MAX = 8
"""If commits outrun the publisher by more than this, Iceberg's history skips some of them."""
_OUTAGE_S = 6
"""A caller stops waiting once storage has failed or hung for this long."""
_WAIT_S_MAX = 600


class Publisher:
    """Publishes one table. It lasts through the table's restarts, and each session runs its task.

    Attempts are numbered from 1 as they begin. A commit, an alter or a tag asks for the next one, and any task may
    wait for that. Upkeep calls in before and after it deletes files. A lock keeps those calls and the attempts apart.
    A table that never had the option costs nothing here.
    """

    def __init__(self, versions: VersionSet, monitor: Monitor) -> None:
        self._versions = versions
        self._monitor = monitor
        self._publication = Publication(versions)
        self._waiting: deque[tuple[TableSchema, Version]] = deque(maxlen=_WAITING_MAX)
        """The whole versions that were committed since the last attempt began."""
        self._may_write = False
        self._wanted = 0
        self._begun = 0
        self._finished = 0
        self._failure: str | None = None
        """Why the last attempt failed, if it did."""
        self._lock = anyio.Lock(fast_acquire=True)
        self._wake = Signal()
        self._attempted = Signal()
        versions.on_commit = self._note_commit

    @property
    def is_concerned(self) -> bool:
        """Whether the table has the option, or had it once and so may have files left."""
        return any(schema.options.iceberg for schema in self._versions.files.schemas.values())

    @property
    def is_idle(self) -> bool:
        return self._finished >= self._wanted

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

    # For the table's task.

    def note_reload(self) -> None:
        """The table has been read from storage again, so someone else may have published it too."""
        self._waiting.clear()
        self._publication.doubt()

    def note_close(self) -> None:
        self._publication.unload()

    def begin_session(self, *, may_write: bool) -> None:
        """Without `may_write`, attempts only read what the table's owner has published."""
        if may_write and not self._may_write:
            self._publication.doubt()
        self._may_write = may_write
        self._ask()

    async def run(self) -> None:
        """Make an attempt whenever one is wanted, and repeat one that has failed."""
        backoff = Backoff(_RETRIES, self._versions.files.runtime.random)
        retry_at = math.inf
        while True:
            if self.is_idle and anyio.current_time() < retry_at:
                await self._wake.wait_until(retry_at)
                continue
            await self.attempt()
            if self._failure:
                retry_at = anyio.current_time() + (backoff.next_delay_s() or 0)
            else:
                retry_at = math.inf
                backoff.reset()

    async def attempt(self) -> Exception | None:
        """Publish all that is committed. It reports and returns any error but a `StaleError`, which ends a session."""
        if not self.is_concerned:
            return None
        fault = None
        async with self._lock:
            self._begun += 1
            # While attempts fail, callers should not each have to wait out the retries.
            self._publication.folder.storage.retry = RETRY_NEVER if self._failure else RETRY_BRIEFLY
            try:
                await self._publish()
            except StaleError:
                raise
            except Exception as error:
                fault = error
                self._report(f"Iceberg's readers see an older version, since publishing failed: {error}", error)
            else:
                self._failure = None
                self._monitor.clear(Component.ICEBERG)
            self._finished = self._begun
        self._attempted.notify()
        return fault

    async def _publish(self) -> None:
        if not self._may_write:
            self._publication.doubt()
            await self._publication.load()
            return
        self._note_latest()
        waiting = list(self._waiting)
        self._waiting.clear()

        async def publish() -> None:
            versions = self._versions
            # An earlier schema's version may hold files that this one does not fit.
            fitting = [version for schema, version in waiting if schema is versions.schema]
            await self._publication.publish([version for version in fitting if version.id >= versions.expired_below])

        await self._despite_late_writes(publish)

    async def _despite_late_writes(self, change: Callable[[], Awaitable[None]]) -> None:
        """A file that a cancelled attempt or the last owner sent may land late. The second try builds on it."""
        try:
            await change()
        except OvertakenError as error:
            log.info("%s; reading it", error)
            await change()

    def _report(self, problem: str, error: Exception | None = None) -> None:
        if problem != self._failure:
            is_expected = error is None or isinstance(error, RtdError)
            log.warning("table %s: %s", self._versions.name, problem, exc_info=not is_expected)
        self._failure = problem
        self._monitor.report(Component.ICEBERG, problem)

    # Asking for attempts.

    def _note_commit(self) -> None:
        if self._note_latest() or not self._versions.schema.options.iceberg:
            self._ask()

    def _note_latest(self) -> bool:
        """Queue the latest version if it is to be published, and return whether it is."""
        schema = self._versions.schema
        version = self._versions.version
        if schema.options.iceberg and is_whole(schema, version):
            self._waiting.append((schema, version))
            return True
        return False

    def note_tags(self) -> None:
        self._publication.doubt_tags()
        self._ask()

    def _ask(self) -> None:
        if self.is_concerned:
            self._wanted = self._begun + 1
            self._wake.notify()

    async def wait(self, is_running: Callable[[], bool]) -> None:
        """Return once Iceberg's readers see all that is committed, or else a problem says why they do not."""
        if self._failure or not self._may_write:
            self._ask()
        wanted = self._wanted
        deadline = anyio.current_time() + _WAIT_S_MAX
        stalled_s = 0
        while self._finished < wanted and is_running():
            if await self._attempted.wait_until(anyio.current_time() + 1):
                continue
            stall = self.stall() or self._versions.files.storage.stall()
            stalled_s = stalled_s + 1 if stall else 0
            if stalled_s >= (1 if self._failure else _OUTAGE_S) or anyio.current_time() >= deadline:
                self._report(f"Iceberg's readers see an older version, since {stall or 'publishing is slow'}")
                return

    def shown(self) -> Shown:
        """The current metadata file of a table that has the option."""
        if self._publication.shown is None:
            cause = self._failure or "its owner has yet to lift or publish its rows"
            raise UnavailableError(f"table {self._versions.name} has no Iceberg metadata yet: {cause}")
        return self._publication.shown

    def oldest_shown(self) -> int | None:
        """The snapshot with which Iceberg's history begins."""
        shown = self._publication.shown
        return shown.metadata.snapshot_log[0].snapshot_id if shown and shown.metadata.snapshot_log else None

    # For upkeep.

    async def oldest_needed(self) -> int:
        """The snapshot that readers are shown, which must not expire, or 0."""
        if self._versions.schema.options.iceberg is None:
            return 0
        async with self._lock:
            await self._publication.load()
            return self._publication.snapshot_id

    async def let_go(self, survivor: int) -> None:
        """Call this just before deleting the files of the snapshots below `survivor`, or of tags that are gone."""
        if self.is_concerned:
            async with self._lock:
                await self._despite_late_writes(partial(self._publication.let_go, survivor))
            self._ask()  # It may have found another engine's tag.

    async def sweep(self, survivor: int) -> None:
        """Call this afterwards, to delete Iceberg's own files of those."""
        if self.is_concerned:
            async with self._lock:
                await self._publication.sweep(survivor)
