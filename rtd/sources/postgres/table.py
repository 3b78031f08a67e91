"""One table's life in a mirror. Whatever goes wrong with it ends here, and so is no other table's trouble.

unread ──► joining ◄──► following ──► unread, after a fault of rtd's own table
   │          ▲             │
   ▼          │             ▼
waiting ─► copying ─► aside      waiting, if the stream cannot keep it equal
"""

import logging
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from operator import attrgetter

import anyio
import psycopg

from rtd.backoff import Backoff, RetryPolicy
from rtd.errors import OverloadedError, RtdError, UnavailableError
from rtd.sources.postgres.catalog import Catalog
from rtd.sources.postgres.connection import translate
from rtd.sources.postgres.context import MirrorContext
from rtd.sources.postgres.definition import CopyNeededError, UnkeyedEditError
from rtd.sources.postgres.loading import ForeignTableError, UnfitTableError, find, resume
from rtd.sources.postgres.pgoutput import Round
from rtd.sources.postgres.position import ON_TRUST, Entry
from rtd.sources.postgres.replica import Replica, UnknownLabelError
from rtd.sources.postgres.settings import TableName
from rtd.sources.postgres.snapshot import MigratedMeanwhileError
from rtd.sources.postgres.stalls import check_storage, unless_stalled
from rtd.sources.postgres.upstream import UpstreamTable
from rtd.sources.postgres.watching import Sighting
from rtd.tasks import drop_tracebacks

log = logging.getLogger(__name__)

_RETRIES = RetryPolicy(first_delay_s=0.25, delay_max_s=10.0)
# After this long without a setback, the next one begins with a short delay again.
_HEALTHY_S = 60.0
# A table that is copied again and again leaves the server alone for this many times as long as each attempt takes.
_REST_PER_COPY = 5
# The other tables wait this long for one whose storage fails.
_STALL_S_MAX = 1.0


class Phase(Enum):
    UNREAD = auto()
    """Its position must be read. It keeps its entry in the checkpoint, and so keeps the slot back."""
    WAITING = auto()
    """It needs a copy. Its old rows stay readable, and it does not keep the slot back."""
    COPYING = auto()
    ASIDE = auto()
    """It has a whole copy, and a copier or a check keeps it off the mirror's stream."""
    JOINING = auto()
    """It waits for the mirror's stream to start again from where its rows end."""
    FOLLOWING = auto()


class MirroredTable:
    """Any task may call it. Those that use the replica take turns under a lock, and so does whoever takes it away.

    While it is `COPYING` only the copier moves it on. A reader of a slot moves it only if it is expected or followed.
    """

    def __init__(
        self, context: MirrorContext, name: str, upstream_name: TableName, oid: int | None, entry: Entry | None
    ) -> None:
        self.name = name
        self.upstream_name = upstream_name
        self.oid = oid
        self.upstream: UpstreamTable | None = None
        """PostgreSQL's table as of the latest catalog, if it is there."""
        self.obstacle: str | None = None
        """What in that catalog keeps it from being copied."""
        self.phase = Phase.UNREAD
        self.replica: Replica | None = None
        self.reason: str | None = None
        """Why it needs a copy."""
        self.failure: RtdError | None = None
        """Why the last attempt to read, write or copy it failed."""
        self.progress: str | None = None
        self.is_with_copier = False
        """Whether a copier has it, which lasts until the new copy has caught up."""
        self.is_resting = False
        """Whether its next copy is put off only to spare the server."""
        self.is_recopy_asked = False
        self.was_upgraded = False
        self.until: int | None = None
        """An LSN at which it is to step aside."""
        self._context = context
        self._lock = anyio.Lock(fast_acquire=True)
        self._entry = entry
        self._reader: object = None
        self._catalog: Catalog | None = None
        self._reviewed = 0
        """The number of the latest look that the definition is as new as."""
        self._backoff = Backoff(_RETRIES, context.engine.runtime.random)
        self._due = 0.0
        self._put_off_until = 0.0
        """The same as of the last setback, even if the wait has since been cut short."""
        self._copy_s = 0.0
        self._is_untried = False
        """Whether it has a new copy that has yet to join the mirror's stream."""

    @property
    def is_due(self) -> bool:
        return anyio.current_time() >= self._due

    def see(self, catalog: Catalog) -> None:
        """Find PostgreSQL's table in the latest catalog."""
        if catalog is self._catalog:
            return
        self._catalog = catalog
        earlier = self.upstream
        self.upstream = None
        self.obstacle = None
        try:
            self.upstream = self._context.selection.resolve(catalog, self.upstream_name, self.oid)
            self.oid = self.upstream.root.oid
            self.upstream.check()
        except RtdError as error:
            self.obstacle = str(error)
        if self.phase is Phase.WAITING and self.upstream and (not earlier or earlier.parts != self.upstream.parts):
            self._due = 0.0  # The migration may have mended it.

    # Reading the position.

    def take_on_trust(self) -> None:
        self._entry = ON_TRUST

    async def load(self) -> None:
        context = self._context
        async with self._lock:
            if self.phase is not Phase.UNREAD:
                return
            with self._setbacks():
                stored = await find(context.engine, context.source, self.name)
                if stored:
                    await stored.check(str(self.upstream_name), context.source, may_differ=self.is_recopy_asked)
                    if self.failure:
                        check_storage(stored.table)
                look = context.watch.latest.look
                self.see(look.catalog)
                self.replica = await resume(context, stored, self._entry, self.upstream, look)
                self.was_upgraded |= self._entry == ON_TRUST
                self._reviewed = 0
                self.failure = None
                self._enter(Phase.JOINING)

    def entry(self) -> Entry | None:
        """What the checkpoint may say of the table now."""
        if self.replica:
            self._entry = self.replica.entry(self._entry)
        return self._entry

    # Following a stream.

    def expect(self, reader: object) -> None:
        """Note that this reader is starting a stream for the table as it is. Any change of phase undoes that."""
        self._reader = reader

    def join(self, reader: object, confirmed: int) -> None:
        """Take changes from this reader, whose slot is at `confirmed`, if it is still expected."""
        if self.replica and self._reader is reader:
            with self._setbacks():
                self.replica.resume(confirmed)
                self._is_untried &= self.is_with_copier
                self._enter(Phase.FOLLOWING, reader)

    def leave(self, reader: object) -> None:
        if self._follows(reader):
            self._enter(Phase.JOINING)

    def _follows(self, reader: object) -> bool:
        return self.phase is Phase.FOLLOWING and self._reader is reader

    @property
    def is_unreviewed(self) -> bool:
        """Whether its rows have yet to be compared with any look, which may show that they need a new copy."""
        return self.replica is not None and not self._reviewed

    def needs_review(self, sighting: Sighting) -> bool:
        return self.replica is not None and sighting.number > self._reviewed

    async def review(self) -> None:
        """Follow the migrations that the latest look shows."""
        async with self._lock:
            with self._setbacks():
                await self._review()

    async def _review(self) -> None:
        sighting = self._context.watch.latest
        if self.replica and self.needs_review(sighting):
            self.see(sighting.look.catalog)
            if self.upstream is None:
                raise CopyNeededError(self.obstacle)
            with unless_stalled(self.replica.table, _STALL_S_MAX):
                await self.replica.review(self.upstream, sighting.look)
            self._reviewed = sighting.number

    def try_to_pass(self, reader: object, stretch: Round) -> bool:
        """Go past a round that has nothing for the table. Returns `False` if it must be applied instead."""
        if not self._follows(reader) or self.replica is None:
            return True
        if self._lock.locked() or self.replica.has_changes_in(stretch.changes):
            return False
        with self._setbacks():
            self._pass_to(self.replica, stretch.end)
        return True

    async def apply(self, reader: object, stretch: Round) -> None:
        async with self._lock:
            replica = self.replica
            if not self._follows(reader) or replica is None:
                return
            with self._setbacks(), unless_stalled(replica.table, _STALL_S_MAX):
                changes = replica.pick(stretch.changes)
                if self.until is not None:
                    del changes[bisect_left(changes, self.until, key=attrgetter("lsn")) :]
                try:
                    await replica.apply(changes, stretch.end)
                except UnknownLabelError:
                    await self._context.watch.fresh()
                    await self._review()
                    await replica.apply(changes, stretch.end)
                self._pass_to(replica, stretch.end)

    def _pass_to(self, replica: Replica, end: int) -> None:
        replica.pass_to(end if self.until is None else min(end, self.until))
        if self.until is not None and end >= self.until:
            self._enter(Phase.ASIDE)

    async def step_aside(self) -> bool:
        """Leave the mirror's stream, if the table is on it."""
        async with self._lock:
            is_on_it = self.phase in (Phase.JOINING, Phase.FOLLOWING) and not self.is_with_copier
            if is_on_it:
                self._enter(Phase.ASIDE)
            return is_on_it

    def rejoin(self, until: int | None = None) -> None:
        self.until = until
        if self.phase is Phase.ASIDE:
            self._enter(Phase.JOINING)

    # Being copied.

    async def recopy(self) -> None:
        async with self._lock:
            self._entry = None
            self.is_recopy_asked = True
            self.failure = None
            if self.replica:
                self._give_up_replica(CopyNeededError("a new copy was asked for"))
            self._due = 0.0
            self._context.changed.notify()

    def begin_copy(self) -> None:
        self.is_with_copier = True
        self._enter(Phase.COPYING)

    def end_copy(self, outcome: Replica | RtdError | None, seconds: float = 0.0) -> None:
        """Take the new copy, or the error that prevented it. With neither, the table's turn did not come."""
        self.progress = None
        self._copy_s = seconds
        if isinstance(outcome, Replica):
            self.replica = outcome
            self._reviewed = 0
            self._is_untried = True
            self.is_recopy_asked = False
            self.was_upgraded = False
            self.reason = None
            self.failure = None
            self._enter(Phase.ASIDE)
            return
        if outcome:
            is_passing = isinstance(outcome, UnavailableError | OverloadedError)
            self._note_failure(outcome, 0.0 if is_passing else _REST_PER_COPY * seconds)
        self._enter(Phase.WAITING)

    def leave_copier(self) -> None:
        self.is_with_copier = False
        self.rejoin()
        self._context.changed.notify()

    # Setbacks.

    @contextmanager
    def _setbacks(self) -> Iterator[None]:
        try:
            yield
        except CopyNeededError as reason:
            self._give_up_replica(reason)
        except RtdError as error:
            self._read_again_after(error)
        except psycopg.Error as error:
            self._read_again_after(translate(error))
        except Exception as error:
            log.exception("source %s has met an unexpected error in %s", self._context.source, self.name)
            self._is_untried = True
            self._give_up_replica(CopyNeededError(f"there was an unexpected {error!r}"))

    def _read_again_after(self, error: RtdError) -> None:
        self._entry = None if isinstance(error, UnfitTableError) else self.entry()
        self.replica = None
        self._note_failure(error)
        self._enter(Phase.UNREAD)

    def _give_up_replica(self, reason: CopyNeededError) -> None:
        log.info("source %s will copy %s: %s", self._context.source, self.name, reason)
        self.replica = None
        self._entry = None
        self.failure = None
        self.reason = str(reason)
        self._due = 0.0
        self.is_resting = isinstance(reason, UnkeyedEditError)
        if self.is_resting:
            self._put_off(_REST_PER_COPY * self._copy_s)
        elif self._is_untried:  # Whatever has spoilt this copy may spoil the next.
            self._put_off(0.0)
        self._enter(Phase.WAITING)

    def _note_failure(self, error: RtdError, rest_s: float = 0.0) -> None:
        if str(error) != str(self.failure):
            cause = self._context.settings.redact(str(error))
            log.warning("source %s cannot mirror %s for now: %s", self._context.source, self.name, cause)
        drop_tracebacks(error)
        self.failure = error
        self.is_resting = False
        self._put_off(rest_s)

    def _put_off(self, rest_s: float) -> None:
        now = anyio.current_time()
        if now - self._put_off_until > _HEALTHY_S:
            self._backoff.reset()
        self._due = now + rest_s + (self._backoff.next_delay_s() or 0.0)
        self._put_off_until = self._due

    def _enter(self, phase: Phase, reader: object = None) -> None:
        self.phase = phase
        self._reader = reader
        self._context.changed.notify()

    @property
    def is_failing(self) -> bool:
        """Whether it has a failure that the next attempt is not expected to mend."""
        return self.failure is not None and not isinstance(self.failure, MigratedMeanwhileError)

    async def is_dropped(self) -> bool:
        """Whether the rtd table is known not to exist. This asks storage only now and then."""
        if not self.is_due:
            return False
        self._put_off(0.0)
        try:
            return await find(self._context.engine, self._context.source, self.name) is None
        except RtdError as error:
            self._note_failure(error)
            return False

    @property
    def is_foreign(self) -> bool:
        return isinstance(self.failure, ForeignTableError)
