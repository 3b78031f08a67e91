"""What operators are told of a mirror: how far it has come, which tables may differ, why, and what to do."""

from collections.abc import Iterator

import anyio

from rtd.sources.postgres.checkpoints import Checkpointer
from rtd.sources.postgres.context import MirrorContext
from rtd.sources.postgres.roster import Roster
from rtd.sources.postgres.slot import format_lsn
from rtd.sources.postgres.table import MirroredTable, Phase
from rtd.sources.postgres.watching import Sighting
from rtd.sources.source import SourceState

# Changes that come together are reported together.
_GATHER_S = 0.02
# A server or a stream that hangs raises no error. So tables are stale once nothing has shown them current for so long.
_SILENCE_S_MAX = 60.0


class Reporter:
    """Keeps the source's status. Any task may call it, and nothing but `run` waits."""

    def __init__(self, context: MirrorContext, roster: Roster, checkpointer: Checkpointer) -> None:
        self.is_started = False
        """Whether each table has been read once. Until then the source keeps the state that it had."""
        self._context = context
        self._status = context.status
        self._roster = roster
        self._checkpointer = checkpointer
        self._current_at = anyio.current_time()
        """The stream has brought all that was committed before this time."""
        self._goal = 0, self._current_at
        """Where the log ended at a later time."""

    async def run(self) -> None:
        while True:
            await self._context.changed.wait_until(anyio.current_time() + _SILENCE_S_MAX / 10)
            await anyio.sleep(_GATHER_S)
            self.report()

    def report(self) -> None:
        status = self._status
        tables = self._roster.tables
        status.stale = {table.name: cause for table in tables if (cause := self._staleness(table))}
        status.warnings = [*filter(None, [self._checkpointer.fault]), *self._roster.passed_by]
        status.warnings += [warning for table in tables for warning in self._warnings(table)]
        if not self.is_started:
            return
        busy = [table for table in tables if self._is_being_copied(table)]
        shown = [f"{table.upstream_name}: {table.progress}" for table in busy if table.progress][:2]
        others = f"; {len(busy) - len(shown)} more to copy" * (len(busy) > len(shown))
        status.progress = "; ".join(shown) + others if shown else None
        if busy:
            status.state = SourceState.COPYING
        elif self._context.watch.stream_end and not any(table.is_unreviewed for table in tables):
            status.state = SourceState.FOLLOWING

    def report_look(self, sighting: Sighting) -> None:
        """The position stands for migrations too, so it moves only once the tables have been compared with a look."""
        stream_end = self._context.watch.stream_end
        if stream_end >= self._goal[0]:
            self._current_at = self._goal[1]
            self._goal = sighting.look.flushed, anyio.current_time()
        self.report()
        status = self._status
        if stream_end:
            status.backlog = max(0, sighting.look.flushed - stream_end)
        tables = self._roster.tables
        reaches = [0 if table.needs_review(sighting) else table.replica.reach for table in tables if table.replica]
        position = min([sighting.stream_end, *reaches])
        if status.state is SourceState.FOLLOWING and position > (status.position_number or 0):
            status.position = format_lsn(position)
            status.position_number = position

    def _is_being_copied(self, table: MirroredTable) -> bool:
        """Whether a copy of the table is under way or about to be, and can be expected to succeed."""
        if table.replica:
            return table.is_with_copier or (self._checkpointer.lacks(table) and not self._checkpointer.fault)
        is_barred = table.obstacle or (table.upstream and self._context.publications.fault(table.upstream))
        return not table.is_failing and not is_barred and (table.is_due or not table.is_resting)

    def _staleness(self, table: MirroredTable) -> str | None:
        """Why the table may differ, unless it only lags as the whole mirror does."""
        upstream = table.upstream
        fault = self._context.publications.fault(upstream) if upstream else None
        if table.replica and anyio.current_time() - self._current_at > _SILENCE_S_MAX:
            return fault or (
                f"the mirror has not caught up for over {_SILENCE_S_MAX:g} s; "
                "unless its backlog is shrinking, see whether PostgreSQL answers, and what its WAL sender waits for"
            )
        if table.replica:
            is_behind = table.is_with_copier or table.replica.reach < (self._status.position_number or 0)
            doubt = upstream.doubt if upstream else None
            return fault or doubt or ("it is catching up with the other tables" if is_behind else None)
        way_out = f"To stop mirroring it, run `rtd mirror --without {table.name}`"
        if table.phase is Phase.UNREAD:
            meanwhile = " Meanwhile the slot keeps PostgreSQL's log." if table.entry() else ""
            return f"{table.failure}.{meanwhile} {way_out}" if table.failure else "its position has not been read yet"
        if cause := table.obstacle or fault:
            return f"{cause}. {way_out}"
        if table.failure:
            return f"its copy failed, and will be tried again: {table.failure}. {way_out}"
        return f"it is being copied, since {table.reason}" + f" ({table.progress})" * bool(table.progress)

    def _warnings(self, table: MirroredTable) -> Iterator[str]:
        if table.was_upgraded:
            yield (
                f"{table.name} was mirrored by an earlier rtd, which could miss migrations; "
                f"run `rtd mirror --verify {self._context.source}`"
            )
        if table.upstream and table.replica:
            yield from table.upstream.warnings(table.replica.table.schema.fields)
