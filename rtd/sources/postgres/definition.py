"""The definition under which a table's rows were read, and what a later one means for them. Nothing here does I/O.

PostgreSQL sends no event for a migration. So a mirror stores what the catalog said of a table, by PostgreSQL's own
identifiers, and `advance` compares that with what it says now. Any number of migrations may lie between the two, and
may have undone one another. Whatever cannot be shown to leave the rows as they are raises `CopyNeededError`.
"""

import base64
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import combinations, islice
from typing import NamedTuple, Self

import msgspec
from msgspec.structs import replace

from rtd.errors import CorruptionError
from rtd.sources.postgres.catalog import CatalogTable
from rtd.sources.postgres.pgoutput import Relation
from rtd.sources.postgres.types import Spelling, family
from rtd.sources.postgres.upstream import UpstreamTable

_READINGS_MAX = 1000


class CopyNeededError(Exception):
    """The stream cannot keep the table equal to PostgreSQL's. The message says why."""


class UnkeyedEditError(CopyNeededError):
    def __init__(self) -> None:
        super().__init__("a row was updated or deleted, and PostgreSQL logs no key for it")


class Column(msgspec.Struct, frozen=True, array_like=True):
    """A mirrored column, by its number in PostgreSQL and its id in the rtd table."""

    number: int
    name: str
    spelling: Spelling
    field_id: int | None = None
    is_chosen: bool = False
    """Whether its rtd type is not the natural one, and so is to be kept."""
    is_configured: bool = False
    """Whether the settings choose its type under this name. If they no longer do, the choice has been withdrawn."""
    settled_labels: tuple[str, ...] | None = None
    """The labels that it had when the definition was last settled, if it has gained some. For a new column whose type
    can be altered this is empty, since nothing is known of that type's past."""


class Cell(NamedTuple):
    """One of the values that the stream has for each row of a part."""

    number: int
    family: int
    column: int
    """The number of the mirrored column that it belongs in, or 0."""


class Part(msgspec.Struct, frozen=True, array_like=True):
    """The table itself, a partition of it, or a table that inherits from it. The stream names each by its own OID."""

    oid: int
    link: str
    """This changes if the part leaves the table or its publication, however briefly."""
    file: int
    stamp: int
    highest: int
    cells: tuple[Cell, ...]
    edits: int | None
    """The statistics' count of updates and deletes, for a part whose own are not published."""
    since: int = 0
    """Changes before this LSN are not the table's."""
    settled: int = 0
    gone: tuple[Cell, ...] = ()
    """A change from before `Definition.unsettled_until` may lack the cells above `settled`, and may have these."""
    filled: tuple[int, ...] = ()
    """The columns in which older rows have a default. After a restore, a column may be added again with one."""


class Layout(NamedTuple):
    """How to read the changes of one relation."""

    columns: tuple[int, ...]
    """For each value, the number of the mirrored column that it belongs in, or 0."""
    logs_key: bool
    """Whether an update or a delete tells which row it is of."""


class Definition(msgspec.Struct, frozen=True, tag_field="version", tag=1):
    columns: tuple[Column, ...]
    key: tuple[int, ...]
    key_oid: int
    parts: tuple[Part, ...]
    """The table itself comes first."""
    counting_since: str | None
    unsettled_until: int = 0
    """Changes that were committed before this LSN may have been made under the columns of an earlier definition."""

    @classmethod
    def of(cls, upstream: UpstreamTable, edits: Mapping[int, int]) -> Self:
        """The definition of a table as it is, with no field ids yet."""
        columns = tuple(Column(at.number, at.name, upstream.types[at.number].spelling) for at in upstream.columns)
        parts = tuple(_part(upstream, table, edits.get(table.oid, 0)) for table in upstream.parts)
        is_counted = any(part.edits is not None for part in parts)
        key_oid = upstream.key.oid if upstream.key else 0
        return cls(
            columns, upstream.key_columns, key_oid, parts, upstream.catalog.counting_since if is_counted else None
        )

    @property
    def oid(self) -> int:
        return self.parts[0].oid

    def to_text(self) -> str:
        """Every snapshot carries this text. Partitions are much alike, so it is compressed."""
        return base64.b64encode(zlib.compress(msgspec.json.encode(self))).decode()

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            return msgspec.json.decode(zlib.decompress(base64.b64decode(text)), type=cls)
        except (ValueError, zlib.error, msgspec.DecodeError) as error:
            raise CorruptionError(f"a mirror's definition is damaged, or a newer rtd wrote it: {error}") from None

    def stands_in(self, later: "Definition", lsn: int) -> bool:
        """Whether nothing has touched the table since this definition, which skips no change from `lsn` on."""
        marks, later_marks = ([(part.oid, part.file, part.stamp) for part in one.parts] for one in (self, later))
        return marks == later_marks and all(part.since <= lsn for part in self.parts)

    def check_edits(self, edits: Mapping[int, int]) -> None:
        if any(part.edits not in (None, edits.get(part.oid)) for part in self.parts):
            raise UnkeyedEditError

    def known_values(self, column: Column, lsn: int) -> Collection[str] | None:
        """The only texts that are sure to mean now what they meant in a change at `lsn`. `None` stands for all."""
        labels = column.spelling.labels
        if column.settled_labels is None or lsn >= self.unsettled_until:
            return labels
        # Of two new labels, one may have taken over a name that the other had when the change was made.
        is_unambiguous = labels is not None and len(labels) <= len(column.settled_labels) + 1
        return labels if is_unambiguous else column.settled_labels

    def settled(self) -> Self:
        """The definition without what it keeps for reading changes from before `unsettled_until`."""
        columns = tuple(replace(column, settled_labels=None) for column in self.columns)
        parts = tuple(replace(part, settled=part.highest, gone=()) for part in self.parts)
        return replace(self, columns=columns, parts=parts)

    def layout(self, part: Part, relation: Relation, lsn: int) -> Layout:
        """Work out which columns a relation of the stream has, as of a change that was committed at `lsn`.

        The stream gives no column numbers, and names can be swapped or used again. But it gives the columns in the
        order of their numbers, so their count and their types leave only one reading, as a rule.
        """
        is_settled = lsn >= self.unsettled_until
        readings = [part.cells] if is_settled else list(islice(_readings(part, len(relation.types)), _READINGS_MAX))
        found = {tuple(cell.column for cell in cells) for cells in readings if _fits(cells, relation)}
        if len(found) != 1 or len(readings) == _READINGS_MAX:
            raise CopyNeededError("rows were written between migrations, and it cannot be told which columns they had")
        (columns,) = found
        identity = {column for column, is_identity in zip(columns, relation.identity, strict=True) if is_identity}
        return Layout(columns, bool(self.key) and identity >= set(self.key))


def _part(upstream: UpstreamTable, table: CatalogTable, edits: int) -> Part:
    numbers = {column.name: column.number for column in upstream.columns}
    sent = [column for column in table.attributes if not column.is_generated]
    cells = tuple(Cell(column.number, family(column.type_oid), numbers.get(column.name, 0)) for column in sent)
    # Partitions are published through their table.
    member = upstream.root if upstream.root.is_partitioned else table
    memberships = upstream.catalog.memberships.get(member.oid, [])
    links = [f"{publication.stamp}.{entry.link}" for publication, entry in memberships if member is table]
    links += [f"{parent}:{stamp}" for parent, stamp in table.parents if table is not upstream.root]
    has_edits = any(publication.has_updates and publication.has_deletes for publication, _ in memberships)
    highest = table.highest_column
    counted = None if has_edits else edits
    filled = tuple(column.number for column in sent if column.has_missing_value)
    link = " ".join(links)
    return Part(table.oid, link, table.file, table.stamp, highest, cells, counted, settled=highest, filled=filled)


def _readings(part: Part, count: int) -> Iterator[tuple[Cell, ...]]:
    """Each list of `count` cells that the part may have had at some time since it was last settled."""
    old = [cell for cell in part.cells if cell.number <= part.settled]
    for length in range(len(old), min(len(part.cells), count) + 1):
        for others in combinations(part.gone, count - length):
            yield tuple(sorted((*part.cells[:length], *others)))


def _fits(cells: tuple[Cell, ...], relation: Relation) -> bool:
    if len(cells) != len(relation.types):
        return False
    # The values of a column that is not mirrored are not read, so its type may have changed in any way.
    return all(not cell.column or cell.family == family(oid) for cell, oid in zip(cells, relation.types, strict=True))


def unproven_parts(old: Definition, upstream: UpstreamTable) -> list[int]:
    """The new partitions that may have brought rows of their own. They need no copy if they are empty."""
    known = {part.oid for part in old.parts}
    attached = [table for table in upstream.parts if table.oid not in known and not table.is_born_inside]
    return [part.oid for table in attached for part in upstream.catalog.tree(table) if part.file]


def advance(old: Definition, upstream: UpstreamTable, lsn: int, reach: int, empty_at: int | None) -> Definition:
    """The definition that goes on from `old` with the same rows. Columns that are new have no field id.

    The catalog is from before `lsn`, and the table has all changes from before `reach`. `empty_at` is an LSN after
    which all `unproven_parts` were found empty, if they were.
    """
    if reach >= old.unsettled_until:
        old = old.settled()
    new = Definition.of(upstream, {})
    if new.oid != old.oid:
        raise CopyNeededError("another table has taken its name in PostgreSQL")
    if (new.key, new.key_oid) != (old.key, old.key_oid):
        raise CopyNeededError("its key has changed")
    earlier = {part.oid: part for part in old.parts}
    if earlier.keys() - {part.oid for part in new.parts}:
        raise CopyNeededError("a partition or a child has left it")
    columns = _advance_columns(old, new, upstream)
    added = {column.number for column in columns if column.field_id is None}
    unproven = set(unproven_parts(old, upstream))
    parts = []
    for part, table in zip(new.parts, upstream.parts, strict=True):
        if part.oid in earlier:
            parts.append(_advance_part(earlier[part.oid], part, table, added))
        else:
            parts.append(_adopt_part(part, table, empty_at if part.oid in unproven else 0))
    if new.counting_since != old.counting_since:
        raise CopyNeededError("PostgreSQL's statistics were reset, which alone would show its updates and deletes")
    unsettled_until = old.unsettled_until if _shape(new) == _shape(old) else lsn
    return replace(new, columns=columns, parts=tuple(parts), unsettled_until=unsettled_until)


def _shape(definition: Definition) -> object:
    """All that decides how a change is read."""
    parts = [(part.oid, part.highest, part.cells) for part in definition.parts]
    return parts, [column.spelling for column in definition.columns]


def _advance_columns(old: Definition, new: Definition, upstream: UpstreamTable) -> tuple[Column, ...]:
    earlier = {column.number: column for column in old.columns}
    for attribute in upstream.root.attributes:
        # Dropping it would leave its values in the files.
        if attribute.number in earlier and attribute.number not in upstream.types:
            raise CopyNeededError(f"column {attribute.name!r} is now left out")
    columns = []
    for column in new.columns:
        if column.number in earlier:
            columns.append(_advance_column(earlier[column.number], column))
        else:
            columns.append(replace(column, settled_labels=() if upstream.types[column.number].is_alterable else None))
    return tuple(columns)


def _advance_column(old: Column, new: Column) -> Column:
    if not old.spelling.is_kept_by(new.spelling):
        raise CopyNeededError(f"the type of column {new.name!r} has changed")
    settled_labels = old.settled_labels
    if settled_labels is None and new.spelling != old.spelling:
        settled_labels = tuple(old.spelling.labels or ())
    return replace(old, name=new.name, spelling=new.spelling, settled_labels=settled_labels)


def _advance_part(old: Part, new: Part, table: CatalogTable, added: Collection[int]) -> Part:
    if new.link != old.link:
        raise CopyNeededError(f"{table.name} has been detached or published anew, so changes may be missing")
    # A TRUNCATE is in the stream, and VACUUM FULL changes no value. But ALTER COLUMN … USING may change every value,
    # and a partition may have been unlogged for a while, which PostgreSQL forbids only for a table that is named.
    if new.file != old.file and (new.stamp != old.stamp or table.is_partition):
        raise CopyNeededError(f"{table.name} has been rewritten or truncated")
    if new.highest < old.highest:
        raise CopyNeededError("a restore of PostgreSQL has undone a migration of it")
    earlier = {cell.number: cell for cell in old.cells}
    attributes = {attribute.number: attribute for attribute in table.attributes}
    for cell in new.cells:
        attribute = attributes[cell.number]
        is_filled = cell.column and attribute.has_missing_value and cell.number not in old.filled
        is_old = cell.number <= old.highest
        was_generated = is_old and cell.number not in earlier
        # A child may have had the column before its parent got it.
        if was_generated or is_filled or (cell.column in added and is_old):
            raise CopyNeededError(f"its old rows have values in the new column {attribute.name!r}")
        if cell.column and cell.column not in added and cell != earlier.get(cell.number):
            raise CopyNeededError(f"the type of column {attribute.name!r} has changed")
    gone = _gone([*earlier, *range(old.highest + 1, new.highest + 1)], new)
    return replace(new, edits=old.edits, since=old.since, settled=old.settled, gone=(*old.gone, *gone))


def _adopt_part(part: Part, table: CatalogTable, since: int | None) -> Part:
    """A new partition needs no copy if the stream, from `since` on, has all that was ever done to its rows."""
    # A child is not published until the mirror has seen it. A table's first file has the table's own number.
    is_untouched = part.file in (0, part.oid) and not any(column.has_missing_value for column in table.attributes)
    if since is None or not table.is_partition or not is_untouched:
        raise CopyNeededError(f"{table.name} has joined it, with rows that the stream may lack")
    return replace(part, since=since, settled=0, gone=_gone(range(1, part.highest + 1), part))


def _gone(numbers: Iterable[int], part: Part) -> tuple[Cell, ...]:
    present = {cell.number for cell in part.cells}
    return tuple(Cell(number, 0, 0) for number in numbers if number not in present)
