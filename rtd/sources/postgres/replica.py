"""A whole copy of a table, and the writes that keep it equal to PostgreSQL's."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, groupby, pairwise
from operator import attrgetter, itemgetter

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from rtd.engine import OffsetMovedError, Standing, Table
from rtd.errors import InvalidInputError, NotFoundError, TooLargeError
from rtd.format.types import Field
from rtd.rows.order import Mask
from rtd.sources.postgres.catalog import Look
from rtd.sources.postgres.columns import alteration, bound, chosen_types
from rtd.sources.postgres.context import MirrorContext
from rtd.sources.postgres.definition import (
    CopyNeededError,
    Definition,
    Layout,
    UnkeyedEditError,
    advance,
    unproven_parts,
)
from rtd.sources.postgres.pgoutput import Change, Places, Relation, read_rows
from rtd.sources.postgres.position import ChangeId, Entry, Position, parse_position
from rtd.sources.postgres.slot import format_lsn
from rtd.sources.postgres.upstream import UpstreamTable
from rtd.sources.unchanged import fill_unchanged

_LSN = attrgetter("lsn")
RESTORED = "PostgreSQL lacks a transaction that the table has, so it has been restored or has failed over"


class UnknownLabelError(CopyNeededError):
    """An enum has a label that the definition lacks. A look at the catalog may show that it is merely new."""


class Replica:
    """An rtd table whose rows are PostgreSQL's as of `position`. One task at a time calls it.

    It raises `CopyNeededError` if the stream cannot keep that so. After any other error a write may still land, so the
    replica must be given up, and the position read again.
    """

    def __init__(self, context: MirrorContext, table: Table, position: Position, reach: int, trusted: int) -> None:
        self.table = table
        self.position = position
        self.reach = reach
        """The stream has brought all transactions that were committed before this LSN, in the server's history."""
        self._trusted = trusted
        """A slot that has gone beyond both this and `reach` has discarded changes which the table may lack."""
        self._context = context
        self._committed: Position | None = None
        """The latest position that is known to be in a snapshot."""
        self._is_unproven = False
        """Whether the stream has yet to show that the table's last transaction is in the server's history."""
        lsn, start_us = position.migrated or (0, 0)
        self._is_migration_unproven = lsn > reach and start_us != context.server.start_us
        """Whether a restore may have undone the last migration, and given its identifiers to another."""
        self._skipped = 0
        """How many of the changes that the position's `skip` stands for have come on this stream."""
        self._reviewed: tuple[object, int] | None = None
        """The catalog and the schema's id that the definition was last compared with."""
        self._layouts: dict[int, tuple[Relation, Layout]] = {}
        self._define(Definition.parse(position.definition))

    def _define(self, definition: Definition) -> None:
        self.definition = definition
        self._parts = {part.oid: part for part in definition.parts}

    # Trusting the stream.

    def resume(self, confirmed: int) -> None:
        """Check that a stream from a slot which is at this LSN goes on where the rows end."""
        if confirmed > max(self.reach, self._trusted):
            raise CopyNeededError(
                f"the slot has gone on to {format_lsn(confirmed)}, and the table has the changes only up to "
                f"{format_lsn(max(self.reach, self._trusted))}"
            )
        self.reach = max(self.reach, confirmed)
        # A restored server has its slot as it was at the backup. So what came before that is in its history.
        is_in_doubt = self.position.last.lsn >= self.reach
        if is_in_doubt and self.position.server_start_us not in (None, self._context.server.start_us):
            raise CopyNeededError("PostgreSQL restarted so soon after the copy that it may have been restored")
        self._is_unproven = is_in_doubt and self.position.commit_us is not None
        self._skipped = 0

    def pass_to(self, end: int) -> None:
        """Note that the table has all of its changes from before this LSN."""
        if self._is_unproven and end > self.position.last.lsn:
            raise CopyNeededError(RESTORED)
        self.reach = max(self.reach, end)

    def entry(self, earlier: Entry | None) -> Entry | None:
        """What the checkpoint may say of the table now, given what it may have said before."""
        if self._awaits_commit:
            with suppress(NotFoundError):  # The next review finds that the table has been dropped.
                self.note_commit(self.table.standing_if_open())
        position = self._committed if self._awaits_commit else self.position
        if position is None:
            return earlier
        if not self._awaits_commit:
            return Entry(position.copy, position.last, self.reach)
        # The changes that are not committed all came after the earlier entry, if that was of a committed position.
        vouched = earlier.reach_of(position) if earlier else None
        return Entry(position.copy, position.last, min(self.reach, vouched or position.last.reach))

    @property
    def _awaits_commit(self) -> bool:
        return self._context.settings.confirm == "committed" and self._committed != self.position

    def note_commit(self, standing: Standing | None) -> None:
        text = standing.committed_positions.get(self._context.source) if standing else None
        stored = parse_position(text) if text else None
        if isinstance(stored, Position) and stored.copy == self.position.copy:
            self._committed = stored

    # Following migrations.

    async def review(self, upstream: UpstreamTable, look: Look) -> None:
        """Compare the table with a look that is later than its definition, and alter it to fit."""
        standing = self.table.standing_if_open()
        if standing is None and self._awaits_commit:  # It was committed and closed between two checkpoints.
            self.note_commit(await self.table.standing())
        position = self.position
        if standing and (standing.offset, standing.outside_snapshot) != (position.offset, position.outside_snapshot):
            raise OffsetMovedError(f"the rows of {self.table.name} have changed")
        if standing and standing.foreign_owner:
            raise OffsetMovedError(f"table {self.table.name} has been taken over")
        if self._reviewed != (look.catalog, self.table.schema.id):
            await self._migrate(upstream, look)
            self._reviewed = look.catalog, self.table.schema.id
        self.definition.check_edits(look.edits)

    async def _migrate(self, upstream: UpstreamTable, look: Look) -> None:
        unproven = unproven_parts(self.definition, upstream)
        empty_at = await self._context.watch.found_empty(unproven) if unproven else None
        definition = advance(self.definition, upstream, look.lsn, self.reach, empty_at)
        if self._is_migration_unproven and not self.definition.stands_in(definition, self.reach):
            raise CopyNeededError("PostgreSQL restarted between two migrations, so a restore may have undone the first")
        self._is_migration_unproven = False
        try:
            upstream.check()
            fields = upstream.fields(chosen_types(self.definition, self.table.schema, upstream))
            if changes := alteration(definition, fields, self.table.schema):
                await self.table.alter(changes)
        except InvalidInputError as error:
            raise CopyNeededError(str(error)) from None
        definition = bound(definition, self.table.schema, upstream)
        if definition != self.definition:
            migrated = look.lsn, self._context.server.start_us
            await self._write(None, replace(self.position, definition=definition.to_text(), migrated=migrated))
            self._define(definition)

    # Applying changes.

    def has_changes_in(self, changes: Mapping[int, Sequence[Change]]) -> bool:
        return not self._parts.keys().isdisjoint(changes)

    async def apply(self, changes: Sequence[Change], end: int) -> None:
        """Write changes, but none twice. The transactions from before `end` are whole."""
        lacking = changes[bisect_right(changes, self.position.last, key=itemgetter(0, 1)) :]
        runs = [list(run) for _, run in groupby(lacking, attrgetter("is_truncate"))]
        for run, following in zip(runs, [*(run[0].lsn for run in runs[1:]), end], strict=False):
            if run[0].is_truncate:
                await self._truncate(run, following)
            else:
                await self._write_changes(run, following)

    def pick(self, changes: Mapping[int, Sequence[Change]]) -> list[Change]:
        """The changes of a round that are the table's, and that it lacks, in order. Call it once for each round."""
        own = [(self._parts[oid].since, changes[oid]) for oid in changes.keys() & self._parts.keys()]
        merged = sorted(chain.from_iterable(part[bisect_left(part, since, key=_LSN) :] for since, part in own))
        position = self.position
        last = position.last
        if self._is_unproven and (at := bisect_left(merged, last.lsn, key=_LSN)) < len(merged):
            if (merged[at].lsn, merged[at].commit_us) != (last.lsn, position.commit_us):
                raise CopyNeededError(RESTORED)
            self._is_unproven = False
        lacking = merged[bisect_right(merged, last, key=itemgetter(0, 1)) :]
        if position.skip:
            lsn, count = position.skip
            skipped = min(count - self._skipped, bisect_right(lacking, lsn, key=_LSN))
            self._skipped += skipped
            del lacking[:skipped]
        return lacking

    def _after(self, change: Change, following: int) -> Position:
        """The position after a change, given an LSN before which the table has no later one."""
        last = ChangeId.before(change.lsn + 1) if change.lsn < following else ChangeId(change.lsn, change.number)
        return replace(self.position, last=last, commit_us=change.commit_us, server_start_us=None, skip=None)

    async def _truncate(self, run: Sequence[Change], following: int) -> None:
        # A partitioned table's own OID is in the stream only if it is published through its root.
        root = self.definition.parts[0]
        if len(self._parts) > 1 and (root.file or all(change.relation.oid != root.oid for change in run)):
            raise CopyNeededError("a partition or a child of it has been truncated")
        position = replace(self._after(run[-1], following), offset=self.position.offset + 1)
        await self.table.truncate((self._context.source, position.to_text()), if_offset=self.position.offset)
        self.position = position

    async def _write_changes(self, changes: Sequence[Change], following: int) -> None:
        """A batch that fails is halved, so that everything before the transaction at fault is applied.

        The cuts are between transactions. One transaction is cut only if it is too large for a write.
        """
        engine = self._context.engine
        try:
            rows = await fill_unchanged(engine, self.table, *await engine.runtime.compute(partial(self._read, changes)))
            await self._write(rows, self._after(changes[-1], following))
            self._context.status.rows += len(changes)
            return
        except InvalidInputError as error:
            cuts = [at for at, (one, other) in enumerate(pairwise(changes), 1) if one.lsn != other.lsn]
            if not cuts and not (isinstance(error, TooLargeError) and len(changes) > 1):
                raise CopyNeededError(f"{error} (transaction {format_lsn(changes[0].lsn)})") from None
        rows = None  # The halves need its memory.
        cut = cuts[len(cuts) // 2] if cuts else len(changes) // 2
        await self._write_changes(changes[:cut], changes[cut].lsn)
        await self._write_changes(changes[cut:], following)

    def _read(self, changes: Sequence[Change]) -> tuple[pa.RecordBatch, dict[str, Mask], pa.RecordBatch | None]:
        schema = self.table.schema
        by_id = {field.id: field for field in schema.fields}
        columns = self.definition.columns
        fields: list[Field] = [by_id[column.field_id or 0] for column in columns]
        indexes = {column.number: at for at, column in enumerate(columns)}
        places: dict[Relation, Places] = {}
        for first in sorted({change.relation: change for change in reversed(changes)}.values()):
            relation = first.relation
            layout = self._layout(first)
            places[relation] = tuple(map(indexes.get, layout.columns))
            if not layout.logs_key and any(change.is_edit for change in changes if change.relation is relation):
                raise UnkeyedEditError
        read = read_rows(changes, places, fields, schema.primary_keys)
        for column, values in zip(columns, read[0].columns, strict=False):
            known = self.definition.known_values(column, changes[0].lsn)
            if known is None or values.null_count == len(values):
                continue
            if not known or not pc.all(pc.is_in(values.drop_null(), pa.array(list(known)))).as_py():
                raise UnknownLabelError(f"the type of column {column.name!r} may have been altered")
        return read

    def _layout(self, change: Change) -> Layout:
        """A relation keeps the layout that was worked out at its first change, whatever is migrated later."""
        relation = change.relation
        known = self._layouts.get(relation.oid)
        if known is None or known[0] is not relation:
            known = relation, self.definition.layout(self._parts[relation.oid], relation, change.lsn)
            self._layouts[relation.oid] = known
        return known[1]

    async def _write(self, rows: pa.RecordBatch | None, position: Position) -> None:
        """Store the rows, if there are any, and the position in one atomic write."""
        rows = self.table.schema.arrow.empty_table() if rows is None else rows
        position = replace(position, offset=self.position.offset + (rows.num_rows or 1))
        await self.table.write(
            rows, position=(self._context.source, position.to_text()), if_offset=self.position.offset
        )
        self.position = position
