"""The atomic changes of any size that SQL makes: adding rows, and revising rows by what they hold.

An edit that fits in one request, and that the log can say exactly, is one write. Any other is staged, and swapped in.

A revision is worked out from a view while writes go on, and takes effect only if none of them is in its way. Each time
that one is, the next attempt shuts out more of them:

1. The first waits for nobody, so a short revision does not wait for a long one.
2. The second takes turns with the other revisions that have been overtaken.
3. The third also keeps the table's writes waiting, from before its view until it has taken effect.
4. Later ones also keep the table's jobs waiting. So does any that follows a staged one, since it must wait for them.
"""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import anyio
import pyarrow as pa

from rtd.engine.commands import Drain, GuardedWrite, OffsetMovedError, SchemaChangedError, Write
from rtd.engine.conflicts import Basis, KeySet, OvertakenError, Touches
from rtd.engine.exactness import is_exact_as_a_write
from rtd.engine.gathering import Gathering, Piece
from rtd.engine.staged_edit import MakeChange, staged_edit
from rtd.engine.swapping import owned
from rtd.errors import InvalidInputError, OverloadedError
from rtd.format.kinds import KIND_COLUMN, KIND_SPELLINGS
from rtd.format.schema import TableSchema
from rtd.realtime import TableView
from rtd.rows.batches import Changes
from rtd.rows.merging import merge_engine
from rtd.staging.inserting import Insertion
from rtd.staging.removal import Condition
from rtd.staging.revising import AppendRevising, KeyedRevising, unmerged

if TYPE_CHECKING:
    from rtd.engine.table import Table

EDITS_MAX = 1024
_ATTEMPTS_MAX = 10
_CATCH_UP_ROUNDS = 3
_PAUSE_S_MAX = 1.0
"""A revision's last look at the writes in its way keeps later ones waiting for at most this long."""


@dataclass(frozen=True)
class Revision:
    """What is to become of a table's rows, as worked out from one view of it.

    With a primary key, `batches` have all of the table's columns and `_kind`. A row of kind `-D` is an old row that
    goes. A row of kind `+I` is what its key holds afterwards, exactly, whatever the merge engine. No key comes twice.

    Without a primary key, the rows that meet the filter `removes` go, and `batches` are added. They have all of the
    table's columns and no `_kind`, and need not meet the filter.
    """

    batches: AsyncIterable[pa.RecordBatch]
    removes: str | None = None
    """A filter of rtd's, in which `true` stands for every row. With `None` no row goes."""


Revise = Callable[[TableView], AbstractAsyncContextManager[Revision]]


class TableEdits:
    """Any number of tasks may call it at once. Each call is atomic, and is durable when it returns.

    If the batches raise an error, or the call is cancelled before they end, nothing is changed.
    """

    def __init__(self, table: "Table") -> None:
        self._table = table
        self._running = table.running
        self._under_way = 0
        self._turn = anyio.Lock()

    async def insert(self, batches: AsyncIterable[pa.RecordBatch]) -> int:
        """Do what one `Table.write` of all of these rows would do, and return their number."""
        with self._counted():
            schema = (await self._table.changeable()).schema
            with _gathering(self._table, batches, schema) as gathering:
                first = await gathering.first_piece()
                if gathering.is_at_end:
                    await _write(self._table, first)
                else:
                    async with staged_edit(self._table, partial(Insertion, schema=schema)) as edit:
                        await edit.add(first, gathering)
                        await edit.finish()
                return gathering.rows

    async def revise(self, revise: Revise) -> None:
        """Carry out a revision without losing any concurrent write.

        If writes get in its way, `revise` is called again with a later view, and only its last revision counts.
        That view may have other columns. `revise` must not write to the table itself.
        After too many attempts it raises `OvertakenError`.
        """
        with self._counted():
            await self._table.changeable()
            was_staged = False
            for number in range(1, _ATTEMPTS_MAX + 1):
                # An append table's writes are never in the way, so they are never held.
                holds_writes = number >= 3 and bool(self._table.schema.primary_keys)
                attempt = _Attempt(self._table, holds_writes, holds_jobs=number >= 4 or was_staged)
                try:
                    async with self._shutting_out(attempt, takes_turn=number >= 2):
                        return await attempt.run(revise)
                except OvertakenError as error:
                    cause = str(error)
                    was_staged = attempt.is_staged
        raise OvertakenError(
            f"the change to {self._table.name} was overtaken {_ATTEMPTS_MAX} times, last because {cause}; "
            "nothing was changed, so try again"
        )

    @asynccontextmanager
    async def _shutting_out(self, attempt: "_Attempt", *, takes_turn: bool) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            if takes_turn:
                await stack.enter_async_context(self._turn)
            if attempt.holds_jobs:
                await stack.enter_async_context(self._running.jobs.turn_lock)
            if attempt.holds_writes:
                await stack.enter_async_context(self._running.hold.holding())
                await self._table.perform(Drain())
            yield

    @contextmanager
    def _counted(self) -> Iterator[None]:
        if self._under_way >= EDITS_MAX:
            raise OverloadedError(f"table {self._table.name} has {EDITS_MAX} changes under way; try again shortly")
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1


class _Attempt:
    """One try at a revision, in its caller's task. The caller shuts out what the attempt is said to hold."""

    def __init__(self, table: "Table", holds_writes: bool, holds_jobs: bool) -> None:
        self.holds_writes = holds_writes
        self.holds_jobs = holds_jobs
        self.is_staged = False
        self._table = table
        self._running = table.running

    async def run(self, revise: Revise) -> None:
        """Raises `OvertakenError` if it must be tried again.

        The view and the revision end before the change is made, so their memory is free and their errors count.
        """
        table = self._table
        is_keyed = bool((await owned(table)).schema.primary_keys)
        if not is_keyed:  # Its rows are told apart by their places in files, so all of them must be in files.
            await table.commit_despite_damage()
        epoch = self._running.epoch
        async with AsyncExitStack() as stack:
            async with table.view(committed=not is_keyed) as view:
                schema = view.schema
                if bool(schema.primary_keys) != is_keyed:
                    raise OvertakenError("its primary key changed")
                basis = Basis(self._running, schema, view.offset, epoch)
                async with revise(view) as revision:
                    checked_by = unmerged(schema) if is_keyed else schema
                    gathering = stack.enter_context(_gathering(table, revision.batches, checked_by))
                    make = await self._removal(view, revision.removes, stack)
                    first = await gathering.first_piece()
                    if is_keyed and not (gathering.is_at_end and await is_exact_as_a_write(view, first.parts)):
                        make = partial(KeyedRevising, schema=schema)
                    elif make is None and not gathering.is_at_end:
                        make = partial(Insertion, schema=schema)
                    if make:
                        self.is_staged = True
                        edit = await stack.enter_async_context(
                            staged_edit(table, make, basis, has_turn=self.holds_jobs)
                        )
                        await edit.add(first, gathering)
            if make:
                await edit.finish()
            elif first.parts:
                await self._write_unless_overtaken(first, basis)

    async def _removal(self, view: TableView, removes: str | None, stack: AsyncExitStack) -> MakeChange | None:
        """The change that removes rows from an append table, unless there are none to remove."""
        if removes is None:
            return None
        if view.schema.primary_keys:
            raise InvalidInputError("a table with a primary key is revised by its keys, and not by a filter")
        async with view.scan(removes, (), limit=1) as batches:
            if not sum([batch.num_rows async for batch in batches]):
                return None
        condition = await view.table.runtime.compute(partial(Condition, removes, view.schema))
        stack.enter_context(self._running.versions.pinned(view.version.id))
        return partial(AppendRevising, schema=view.schema, base=view.version, condition=condition)

    async def _write_unless_overtaken(self, piece: Piece, basis: Basis) -> None:
        """Look through the writes since the view while more go on, and through the last few while they wait."""
        table = self._table
        runtime = self._running.shared.runtime
        changes = await runtime.compute(partial(Changes.joined, piece.parts), piece.size // 8)
        piece.parts = [changes]
        touches = KeySet([changes.rows], basis.schema, runtime).touches if basis.schema.primary_keys else None
        # Only a poll finds another engine's commit. A swap needs none, since storage would refuse its snapshot.
        await self._running.serving(polls_as_owner="now")
        for _ in range(_CATCH_UP_ROUNDS):
            await basis.check((await self._running.serving()).watermark, touches)
        reservation = await table.reserve(changes.rows, is_holder=self.holds_writes)
        write = Write(changes, changes.rows.num_rows, basis.schema, reservation)
        command = GuardedWrite(write, partial(_check_briefly, basis, touches))
        try:
            await table.perform(command)
        finally:
            if not command.is_handed_on:
                reservation.release()
        try:
            await table.answer_to(write)
        except (OffsetMovedError, SchemaChangedError) as error:
            raise OvertakenError("it was restarted") from error


async def _check_briefly(basis: Basis, touches: Touches | None, end: int) -> None:
    with anyio.move_on_after(_PAUSE_S_MAX):
        return await basis.check(end, touches)
    raise OvertakenError("it was written faster than the writes could be looked through")


def _gathering(table: "Table", batches: AsyncIterable[pa.RecordBatch], schema: TableSchema) -> Gathering:
    return Gathering(batches, merge_engine(schema), table.running.shared, table.running.is_stuck)


async def _write(table: "Table", piece: Piece) -> None:
    """Make one plain write of the rows. That checks them again, in case the table has been altered meanwhile."""

    def joined() -> pa.RecordBatch:
        changes = Changes.joined(piece.parts)
        piece.parts.clear()
        if changes.kinds is None:
            return changes.rows
        return changes.rows.append_column(KIND_COLUMN, pa.array(KIND_SPELLINGS).take(changes.kinds))

    if piece.parts:
        await table.write(await table.running.shared.runtime.compute(joined, piece.size // 8))
