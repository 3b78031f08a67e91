"""Looking at storage for what others have done to a table: a commit, an alter, a takeover or a drop."""

import logging
import math
from collections.abc import Callable

import anyio

from rtd.errors import RtdError, UnavailableError
from rtd.lake.storage import RETRY_BRIEFLY, RETRY_NEVER
from rtd.lake.versions import StaleError, VersionSet
from rtd.tasks import Signal, loop_time

log = logging.getLogger(__name__)

OWNER_LAG_S_MAX = 2.0
"""How far an owner that can reach storage may be behind another engine's commit."""
_LOOK_AHEAD_S = 1.0  # While requests keep coming, looks begin this early, so that none has to wait.
_SLOW_LOOK_S_MAX = 30.0
_IDLE_INTERVAL_S = 900.0
_FULL_LOOK_INTERVAL_S = 10.0


class Watcher:
    """The only part of a running table that looks at storage on behalf of requests. Those share its looks.

    Looks are numbered as they begin. A request asks which one it needs, and waits until that one has been seen. A look
    that finds a change ends the session, and counts as seen once the owner has loaded the table again.
    """

    def __init__(self, versions: VersionSet, changed: Signal) -> None:
        self.used_at = loop_time()
        self._versions = versions
        self._changed = changed
        self._wake = Signal()
        self._wanted = 0
        self._begun = 0
        self._seen = 0
        self._error: RtdError | None = None
        """Why the last look failed, if it did."""
        self._looked_at = loop_time()
        self._looked_fully_at = self._looked_at

    def ask_as_owner(self) -> int:
        """An owner's view is the true one unless someone else has written, so it seldom needs to wait."""
        age_s = loop_time() - self._looked_at
        if age_s < _LOOK_AHEAD_S:
            return 0
        is_under_way = self._begun > self._seen
        look = self._begun if is_under_way else self._want_next()
        is_out_of_reach = self._versions.files.storage.fault or (is_under_way and self._error)
        return 0 if age_s < OWNER_LAG_S_MAX or is_out_of_reach else look

    def ask(self, age_max_s: float) -> int:
        """For a table that we do not own, of which storage alone has the truth."""
        is_recent = not self._error and loop_time() - self._looked_at < age_max_s
        return 0 if is_recent else self._want_next()

    def _want_next(self) -> int:
        self._wanted = self._begun + 1
        self._wake.notify()
        return self._wanted

    def note_use(self) -> None:
        self.used_at = loop_time()

    def has_seen(self, look: int) -> bool:
        return self._seen >= look

    def check_last_look(self) -> None:
        if self._error:
            raise type(self._error)(str(self._error)) from self._error

    async def confirm(self) -> None:
        """For the owner's own chores: return once storage has been looked at lately."""
        look = self.ask_as_owner()
        while not self.has_seen(look):
            await self._changed.wait()

    async def load(self) -> None:
        """Catch up with storage, between two sessions."""
        began = self._begin()
        await self._versions.refresh()
        self._looked_fully_at = began
        self._finish(began, None)

    async def run(self, is_owner: bool, has_uncommitted_rows: Callable[[], bool]) -> None:
        """Raises `StaleError` once someone else has changed the table."""
        self._wanted = max(self._wanted, self._begun)  # The last session may have ended in the middle of a look.
        while True:
            due = math.inf
            if is_owner:  # Rows in the log would be lost to a takeover, and the operator should soon hear of that.
                due = self._looked_at + (OWNER_LAG_S_MAX if has_uncommitted_rows() else _IDLE_INTERVAL_S)
            if self._wanted > self._seen or loop_time() >= due:
                await (self._look_as_owner() if is_owner else self._look())
            else:
                with anyio.CancelScope(deadline=due):
                    await self._wake.wait()

    def note_uncommitted_rows(self) -> None:
        self._wake.notify()

    async def _look_as_owner(self) -> None:
        if not await self._look_within(OWNER_LAG_S_MAX):
            # Requests wait no longer, but storage that is always this slow must be heard all the same.
            await self._look_within(_SLOW_LOOK_S_MAX)

    async def _look_within(self, timeout_s: float) -> bool:
        """Whether the look ended in time, be it with an error."""
        began = self._begin()
        try:
            with anyio.fail_after(timeout_s):
                # A commit of our own is about to find out as much.
                if not self._versions.is_changing:
                    await self._compare(began, is_owner=True)
        except (RtdError, TimeoutError) as error:
            if isinstance(error, StaleError):
                raise
            cause = str(error) or "storage does not answer"
            if not self._error:
                log.warning("cannot look for other commits to %s: %s", self._versions.name, cause)
            self._finish(loop_time(), UnavailableError(cause))
            return not isinstance(error, TimeoutError)
        self._finish(began, None)
        return True

    async def _look(self) -> None:
        began = self._begin()
        try:
            # A claim of our own hides the answer, so wait for its end and look again.
            while not await self._compare(began, is_owner=False):
                await self._versions.settled()
        except StaleError:
            raise
        except RtdError as error:
            self._finish(began, error)
        else:
            self._finish(began, None)

    async def _compare(self, began: float, *, is_owner: bool) -> bool:
        """Whether storage is as we know it. `False` if a change of our own has made that impossible to tell."""
        versions = self._versions
        version = versions.version
        schema = versions.schema
        # After a silence the next snapshot may have come and expired, so its absence would prove nothing.
        follows_silence = began - self._looked_at > 1.25 * OWNER_LAG_S_MAX
        if is_owner and not follows_silence and began - self._looked_fully_at < _FULL_LOOK_INTERVAL_S:
            is_current = not await versions.has_successor(RETRY_NEVER)
        else:
            is_current = await versions.is_current(RETRY_NEVER if is_owner else RETRY_BRIEFLY)
            self._looked_fully_at = began
        if not is_current and versions.version is version and versions.schema is schema and not versions.is_changing:
            raise StaleError(f"table {versions.name} was changed by someone else after snapshot {version.id}")
        return is_current

    def _begin(self) -> float:
        self._begun += 1
        return loop_time()

    def _finish(self, looked_at: float, error: RtdError | None) -> None:
        self._seen = self._begun
        self._looked_at = looked_at
        self._error = error
        self._changed.notify()
