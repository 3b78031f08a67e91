"""Reading what an rtd table holds of a mirror, and deciding whether the stream can go on from there."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from rtd.engine import Engine, Standing, Table
from rtd.errors import ConflictError, NotFoundError, RtdError
from rtd.format.retention import wants_retention
from rtd.format.types import DataType
from rtd.sources.postgres.catalog import Look
from rtd.sources.postgres.columns import bound, by_number, chosen_types
from rtd.sources.postgres.context import MirrorContext
from rtd.sources.postgres.definition import CopyNeededError, Definition
from rtd.sources.postgres.position import ON_TRUST, UPGRADED, ChangeId, Entry, FirstPosition, Position, parse_position
from rtd.sources.postgres.replica import RESTORED, Replica
from rtd.sources.postgres.types import TEXT
from rtd.sources.postgres.upstream import UpstreamTable
from rtd.tasks import map_concurrently

log = logging.getLogger(__name__)

# Version 1 read money under lc_monetary = 'C', which prints it so.
_MONEY_IN_C = "-$1,234,567.89"


class UnfitTableError(ConflictError):
    """The rtd table must not be written until an operator has acted. It will need a new copy then."""


class ForeignTableError(ConflictError):
    """Another daemon owns the table."""


@dataclass(frozen=True)
class Stored:
    """An rtd table as the mirror found it."""

    table: Table
    standing: Standing
    position: Position | FirstPosition | None

    def chosen_types(self, upstream: UpstreamTable) -> dict[int, DataType]:
        """The types that a new copy is to keep: those that were chosen before, or by whoever created the table."""
        schema = self.table.schema
        types = {column.name: column.type for column in schema.fields}
        match self.position:
            case Position(definition=text):
                return chosen_types(Definition.parse(text), schema, upstream)
            case FirstPosition():
                return by_number({name: kind for name, kind in types.items() if kind.root == TEXT.root}, upstream)
        return by_number(types, upstream) if self.is_made_by_user else {}

    @property
    def is_made_by_user(self) -> bool:
        """Whether a user has created the table, and no copy has filled it yet."""
        return self.position is None and not self.table.schema.options.creating_mirror

    async def check(self, upstream: str, source: str, *, may_differ: bool = False) -> None:
        """Raise unless the table is the mirror's to write. With `may_differ`, others may have changed its rows."""
        name = self.table.name
        schema = self.table.schema
        options = schema.options
        position = self.position
        if self.standing.foreign_owner:
            raise ForeignTableError(
                f"table {name} is owned by the daemon at {self.standing.foreign_owner}; if that one is gone, run "
                f"`rtd takeover {name}`"
            )
        if position is None and await self.table.count():
            raise UnfitTableError(
                f"table {name} has rows that are not this mirror's; drop it, or choose another name, "
                f"as in {upstream}=database.name"
            )
        if options.merge_engine != "deduplicate" or options.sequence_fields or options.ignore_delete:
            raise UnfitTableError(
                f"table {name} has merge-engine, sequence.field or ignore-delete set, so it would not be a mirror; "
                "drop it, and the mirror makes it anew"
            )
        if wants_retention(schema):
            raise UnfitTableError(
                f"table {name} expires rows or partitions, so it would not be a mirror; "
                "reset those options with `rtd alter`, or drop it, and the mirror makes it anew"
            )
        figures = self.standing.offset, self.standing.outside_snapshot
        if (
            isinstance(position, Position)
            and figures != (position.offset, position.outside_snapshot)
            and not may_differ
        ):
            raise UnfitTableError(
                f"something other than the mirror {source} has changed the rows of {name}; "
                f"to put PostgreSQL's in their place, run `rtd mirror --recopy {name}`"
            )

    def check_made_for(self, upstream: UpstreamTable) -> None:
        """Raise unless a copy would keep the key and the columns that a user has created the table with."""
        name = self.table.name
        schema = self.table.schema
        if set(schema.primary_keys) != set(upstream.key_names):
            keys = f"({', '.join(schema.primary_keys)}), and {upstream.name} has ({', '.join(upstream.key_names)})"
            raise ConflictError(f"table {name} has the key {keys}; drop it, or create it with that key")
        wanted = {column.name: column.type for column in upstream.fields(self.chosen_types(upstream))}
        for column in schema.fields:
            if column.name not in wanted:
                raise ConflictError(f"table {name} has a column {column.name!r}, and {upstream.name} has none")
            if replace(column.type, nullable=True) != wanted[column.name]:
                raise ConflictError(
                    f"column {column.name!r} of {name} is {column.type}, and would be mirrored as "
                    f"{wanted[column.name]}; drop the table, or create it with that type or STRING"
                )


async def find(engine: Engine, source: str, name: str) -> Stored | None:
    try:
        table = await engine.table(name)
        standing = await table.standing()
    except NotFoundError:
        return None
    text = standing.positions.get(source)
    return Stored(table, standing, parse_position(text) if text else None)


class Survey(NamedTuple):
    found: list[Stored]
    """The tables that a mirror has created or written."""
    failures: list[RtdError]
    """The errors of the tables that cannot be read."""


async def survey(engine: Engine, source: str, names: Iterable[str]) -> Survey:
    failures: list[RtdError] = []

    async def read(name: str) -> Stored | None:
        try:
            return await find(engine, source, name)
        except RtdError as error:
            failures.append(error)
            return None

    tables = filter(None, await map_concurrently(read, sorted(names)))
    return Survey(
        [one for one in tables if one.position or one.table.schema.options.creating_mirror == source], failures
    )


async def resume(
    context: MirrorContext, stored: Stored | None, entry: Entry | None, upstream: UpstreamTable | None, look: Look
) -> Replica:
    """The replica that a table and its entry in the checkpoint vouch for. Raises `CopyNeededError` if there is none."""
    position = stored.position if stored else None
    if stored is None or position is None or (isinstance(position, FirstPosition) and not position.next):
        raise CopyNeededError("it has no copy yet")
    if isinstance(position, FirstPosition) and entry == ON_TRUST and upstream and position.slot == context.slot.name:
        position = await _upgrade(context, stored, position, upstream, look)
    trusted = entry.reach_of(position) if entry and isinstance(position, Position) else None
    if entry is None or trusted is None or not isinstance(position, Position):
        raise CopyNeededError("the slot cannot be shown to have the changes that it lacks")
    # The look may be older than the table's last change, so only a new one can show that the log is too short.
    if position.last.lsn >= look.lsn and position.last.lsn >= (await context.watch.fresh()).look.lsn:
        raise CopyNeededError(RESTORED)
    return Replica(context, stored.table, position, min(trusted, entry.reach), trusted)


async def _upgrade(
    context: MirrorContext, stored: Stored, first: FirstPosition, upstream: UpstreamTable, look: Look
) -> Position:
    """Version 1 kept neither a definition nor a checkpoint. So the catalog and the slot are taken on trust, once."""
    assert first.next
    schema = stored.table.schema
    ours = {column.name: replace(column.type, nullable=True) for column in schema.fields}
    is_alike = ours.keys() == {column.name for column in upstream.columns} and all(
        ours[column.name] in (TEXT, upstream.types[column.number].natural) for column in upstream.columns
    )
    if not is_alike or first.oid != upstream.root.oid or set(schema.primary_keys) != set(upstream.key_names):
        raise CopyNeededError("it was migrated under an earlier rtd, which did not follow that")
    if look.catalog.money != _MONEY_IN_C and any(kind.has_money for kind in upstream.types.values()):
        raise CopyNeededError("an earlier rtd read its money in the wrong currency")
    definition = bound(Definition.of(upstream, look.edits), schema, upstream)
    if sum(part.edits or 0 for part in definition.parts) not in (0, first.edits):
        raise CopyNeededError("a row was updated or deleted under an earlier rtd, which did not follow that")
    confirmed = await context.slot.confirmed() or 0
    position = Position(
        slot=first.slot,
        offset=stored.standing.offset + 1,
        outside_snapshot=stored.standing.outside_snapshot,
        copy=UPGRADED,
        definition=definition.to_text(),
        last=ChangeId.before(max(first.next.lsn, confirmed)),
        skip=first.next if first.next.lsn >= confirmed else None,
    )
    stored_position = context.source, position.to_text()
    await stored.table.write(schema.arrow.empty_table(), position=stored_position, if_offset=stored.standing.offset)
    await stored.table.commit()
    name = stored.table.name
    log.warning("table %s goes on from an earlier rtd; check it with `rtd mirror --verify %s`", name, name)
    return position
