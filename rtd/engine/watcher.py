"""Polling storage for what others have done to a table: a commit, an alter, a takeover or a drop."""

import logging
import math
from collections.abc import Callable

import anyio

from rtd.errors import RtdError, UnavailableError
from rtd.lake.storage import RETRY_BRIEFLY, RETRY_NEVER
from rtd.lake.version_set import StaleError, VersionSet
from rtd.tasks import Signal, loop_time

log = logging.getLogger(__name__)

_OWNER_LAG_S_MAX = 2.0
"""How far an owner that can reach storage may be behind another engine's commit."""
_POLL_AHEAD_S = 1.0
"""While requests keep coming, a poll begins this long after the last one, so that none of them has to wait."""
_SLOW_POLL_S_MAX = 30.0
_IDLE_INTERVAL_S = 900.0
_FULL_POLL_INTERVAL_S = 10.0


class Watcher:
    """Polls storage on behalf of all requests to one table. It lasts through the table's restarts.

    Polls are numbered from 1 as they begin. Any task may ask which poll it needs, and then waits on `changed` until
    that one has finished. The answer 0 means that it need not wait. During a session only the task in `run` polls. A
    poll that finds a change ends the session, and counts as finished once the table's task has called `load`.
    """

    def __init__(self, versions: VersionSet, changed: Signal) -> None:
        self.wake = Signal()
        """Has the watcher's task work out again when its next poll is due."""
        self._versions = versions
        self._changed = changed
        self._wanted = 0
        self._begun = 0
        self._finished = 0
        self._error: RtdError | None = None
        """Why the last poll failed, if it did."""
        self._polled_at = loop_time()
        self._polled_fully_at = self._polled_at

    def ask_as_owner(self) -> int:
        """The poll to wait for. An owner's view is the true one unless someone else has written, so it seldom waits."""
        age_s = loop_time() - self._polled_at
        if age_s < _POLL_AHEAD_S:
            return 0
        poll = self._begun if self._begun > self._finished else self._want_next()
        return 0 if age_s < _OWNER_LAG_S_MAX or self._is_out_of_reach else poll

    def ask_as_owner_now(self) -> int:
        """A poll that has yet to begin, unless storage is out of reach."""
        return 0 if self._is_out_of_reach else self._want_next()

    @property
    def _is_out_of_reach(self) -> bool:
        return bool(self._versions.files.storage.fault or (self._begun > self._finished and self._error))

    def ask(self, age_max_s: float) -> int:
        """The poll to wait for, if we do not own the table. Storage alone then has the truth."""
        is_recent = not self._error and loop_time() - self._polled_at < age_max_s
        return 0 if is_recent else self._want_next()

    def _want_next(self) -> int:
        self._wanted = self._begun + 1
        self.wake.notify()
        return self._wanted

    def has_finished(self, poll: int) -> bool:
        return self._finished >= poll

    def raise_last_error(self) -> None:
        """If the last poll failed, raise a copy of its error, since many requests may share one poll."""
        if self._error:
            raise type(self._error)(str(self._error)) from self._error

    async def wait_for_recent_poll(self) -> None:
        """An owner calls this before it deletes files, in case the table has been taken over."""
        poll = self.ask_as_owner()
        while not self.has_finished(poll):
            await self._changed.wait()

    async def load(self) -> None:
        """Catch up with storage, between two sessions."""
        began = self._begin()
        await self._versions.refresh()
        self._polled_fully_at = began
        self._finish(began, None)

    async def run(self, is_owner: bool, has_uncommitted_rows: Callable[[], bool]) -> None:
        """Poll whenever that is wanted or due. Raises `StaleError` once someone else has changed the table."""
        self._wanted = max(self._wanted, self._begun)  # The last session may have ended in the middle of a poll.
        while True:
            due = math.inf
            if is_owner:  # Rows in the log would be lost to a takeover, and the operator should soon hear of that.
                due = self._polled_at + (_OWNER_LAG_S_MAX if has_uncommitted_rows() else _IDLE_INTERVAL_S)
            if self._wanted <= self._finished and loop_time() < due:
                await self.wake.wait_until(due)
            elif not is_owner:
                await self._poll_as_reader()
            elif not await self._poll_as_owner(_OWNER_LAG_S_MAX):
                # Requests wait no longer, but storage that is always this slow must be heard all the same.
                await self._poll_as_owner(_SLOW_POLL_S_MAX)

    async def _poll_as_owner(self, timeout_s: float) -> bool:
        """Returns whether the poll ended in time, be it with an error."""
        began = self._begin()
        try:
            with anyio.fail_after(timeout_s):
                # A commit of our own would fail if someone else had committed, so it stands in for the poll.
                if not self._versions.is_changing:
                    await self._compare(began, is_owner=True)
        except StaleError:
            raise
        except (RtdError, TimeoutError) as error:
            cause = str(error) or "storage does not answer"
            if not self._error:
                log.warning("cannot look for other commits to %s: %s", self._versions.name, cause)
            self._finish(loop_time(), UnavailableError(cause))
            return not isinstance(error, TimeoutError)
        self._finish(began, None)
        return True

    async def _poll_as_reader(self) -> None:
        began = self._begin()
        try:
            while not await self._compare(began, is_owner=False):
                await self._versions.settled()
        except StaleError:
            raise
        except RtdError as error:
            self._finish(began, error)
        else:
            self._finish(began, None)

    async def _compare(self, began: float, *, is_owner: bool) -> bool:
        """Returns True if storage is as we know it, and raises `StaleError` if someone else has changed it.

        It returns False if we were changing the table ourselves meanwhile, as by a claim, so that it cannot tell.
        """
        versions = self._versions
        version = versions.version
        schema = versions.schema
        # The cheap poll only asks whether the next snapshot exists. After a silence that one may have come and
        # expired, so its absence would prove nothing. The full poll also finds an alter or a drop.
        follows_silence = began - self._polled_at > 1.25 * _OWNER_LAG_S_MAX
        if is_owner and not follows_silence and began - self._polled_fully_at < _FULL_POLL_INTERVAL_S:
            is_current = not await versions.has_successor(RETRY_NEVER)
        else:
            is_current = await versions.is_current(RETRY_NEVER if is_owner else RETRY_BRIEFLY)
            self._polled_fully_at = began
        if not is_current and versions.version is version and versions.schema is schema and not versions.is_changing:
            raise StaleError(f"table {versions.name} was changed by someone else after snapshot {version.id}")
        return is_current

    def _begin(self) -> float:
        self._begun += 1
        return loop_time()

    def _finish(self, polled_at: float, error: RtdError | None) -> None:
        self._finished = self._begun
        self._polled_at = polled_at
        self._error = error
        self._changed.notify()
