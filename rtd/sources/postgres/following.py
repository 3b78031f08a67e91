"""Follows the slot: receive, write, and only then confirm."""

from collections.abc import Sequence
from itertools import cycle, islice

import anyio
from psycopg import sql

from rtd.engine import Engine
from rtd.errors import UnavailableError
from rtd.sources.postgres.applying import Applier
from rtd.sources.postgres.connection import Connection
from rtd.sources.postgres.pgoutput import Changes, Decoder, feedback
from rtd.sources.postgres.slot import Slot, format_lsn
from rtd.sources.postgres.target import Target
from rtd.sources.postgres.tuples import NO_KEY
from rtd.sources.postgres.wire import Wire
from rtd.sources.source import SourceState, SourceStatus
from rtd.tasks import map_concurrently, task_group

# A write costs about the same for one row as for hundreds, so a busy stream is taken no more often than this.
_ROUND_S = 0.05
_IDLE_S = 1.0
_WATCH_INTERVAL_S = 2.0
_WATCHED_AT_ONCE = 10
# Changes are held as messages, as text and as values at once.
_COPIES_IN_MEMORY = 3


class Follower:
    def __init__(
        self, engine: Engine, status: SourceStatus, catalog: Connection, slot: Slot, targets: Sequence[Target]
    ) -> None:
        self._engine = engine
        self._status = status
        self._catalog = catalog
        self._slot = slot
        self._targets = targets
        self._appliers = {target.upstream.oid: Applier(engine, catalog, target) for target in targets}
        self._decoder = Decoder({t.upstream.oid: t.position.next for t in targets if t.position and t.position.next})
        self._transaction_bytes_max = engine.budget.request_bytes_max // 4
        self._confirmed = 0

    async def follow(self, connection: Connection) -> None:
        """Starts where the slot is. That may be before a table's position, and is never past a change that it lacks."""
        wire = Wire(connection)
        command = sql.SQL("START_REPLICATION SLOT {} LOGICAL 0/0 (proto_version '1', publication_names {})")
        await wire.start(command.format(sql.Identifier(self._slot.name), ",".join(self._slot.publications.values())))
        self._status.state = SourceState.FOLLOWING
        async with task_group() as tasks:
            tasks.start_soon(self._watch)
            await self._stream(wire)

    async def _stream(self, wire: Wire) -> None:
        decoder = self._decoder
        status = self._status
        runtime = self._engine.runtime
        changed_at = confirmed_at = anyio.current_time()
        with self._engine.budget.requests.take(0) as memory:
            while wire.is_open:
                began = anyio.current_time()
                is_drained = await runtime.compute(lambda: self._receive(wire))
                memory.resize(_COPIES_IN_MEMORY * decoder.size)
                commit_time_s = decoder.commit_time_s
                await self._apply(
                    await runtime.compute(lambda: decoder.take(self._transaction_bytes_max), decoder.size)
                )
                memory.resize(decoder.size)
                now = anyio.current_time()
                now_s = runtime.now_ms() / 1000
                if commit_time_s is not None:
                    status.lag_s = max(0.0, now_s - commit_time_s)
                    changed_at = now
                elif now - changed_at >= _IDLE_S and not decoder.is_in_transaction:
                    status.lag_s = 0.0
                # Keepalives move `end` too, so the slot advances while our tables are idle, with nothing written here.
                is_due = decoder.end > self._confirmed or decoder.wants_feedback or now - confirmed_at >= _IDLE_S
                if is_due and wire.is_open:
                    await wire.send(feedback(decoder.end, now_s))
                    self._confirmed = decoder.end
                    confirmed_at = now
                    decoder.wants_feedback = False
                    if decoder.end:
                        status.position = format_lsn(decoder.end)
                        status.position_number = decoder.end
                if is_drained and wire.is_open:
                    if commit_time_s is not None or not decoder.is_in_transaction:
                        await anyio.sleep_until(began + _ROUND_S)
                    await wire.readable()
        await wire.finish()
        raise UnavailableError("PostgreSQL has ended the replication stream")

    def _receive(self, wire: Wire) -> bool:
        """Whether all that has arrived was taken. Changes that are dropped count too, so that a round always ends."""
        received = 0
        while wire.is_open and max(received, self._decoder.size) < self._transaction_bytes_max:
            if not (frames := wire.receive()):
                return True
            self._decoder.feed(frames)
            received += sum(map(len, frames))
        return False

    async def _apply(self, changes: Changes) -> None:
        await map_concurrently(lambda oid: self._appliers[oid].apply(changes[oid]), changes)
        self._status.rows += sum(map(len, changes.values()))

    async def _watch(self) -> None:
        """Looks for what the stream is silent about."""
        edits = {target: target.position.edits for target in self._targets if target.position}
        in_turn = cycle(self._targets)
        while True:
            for target in islice(in_turn, min(len(self._targets), _WATCHED_AT_ONCE)):
                upstream, is_published = await self._slot.look_at(target.upstream.name)
                target.check_upstream(upstream, is_published=is_published)
                # A crash of PostgreSQL resets its statistics to zero.
                if not upstream.has_identity and upstream.edits not in (edits[target], 0):
                    raise target.broken(NO_KEY)
                edits[target] = upstream.edits
            if self._confirmed:
                self._status.backlog = max(0, await self._slot.log_end() - self._confirmed)
            await anyio.sleep(_WATCH_INTERVAL_S)
