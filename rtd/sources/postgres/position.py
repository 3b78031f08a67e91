"""How far a mirror has come: a position in each table, and one checkpoint for all. Nothing here does I/O.

A position is stored with each write, so it moves only when its table changes. But the slot must move on while a table
is idle. So before an LSN is confirmed, the checkpoint records that each table lacks nothing up to there. A table is
trusted as far as the checkpoint says, provided that it still has the position that the checkpoint saw.
"""

from typing import NamedTuple, Self

import msgspec
from msgspec.structs import replace

from rtd.errors import CorruptionError
from rtd.sources.postgres.selection import ColumnId
from rtd.sources.postgres.settings import TableName

_WHOLE = 2**53
"""This stands for the number of a transaction's last change."""
UPGRADED = ""
"""The id of a copy that was made under version 1 of the position."""


class ChangeId(NamedTuple):
    lsn: int
    number: int

    @classmethod
    def before(cls, lsn: int) -> Self:
        """The last change of all transactions that were committed before this LSN."""
        return cls(lsn - 1, _WHOLE)

    @property
    def reach(self) -> int:
        """Whoever has the changes up to this one has all transactions that were committed before this LSN."""
        return self.lsn + (self.number == _WHOLE)


class FirstPosition(msgspec.Struct, frozen=True, tag_field="version", tag=1):
    """Version 1, which is only read. `next` is the first change that the table lacks, counted among its own."""

    slot: str
    oid: int
    files: int
    edits: int
    next: ChangeId | None = None


class Position(msgspec.Struct, frozen=True, tag_field="version", tag=2, omit_defaults=True):
    slot: str
    offset: int
    outside_snapshot: int = 0
    """These two are the table's own figures after the write. They differ once anything else has changed its rows."""
    copy: str = UPGRADED
    """A new id for each copy."""
    definition: str = ""
    last: ChangeId = ChangeId(0, 0)
    commit_us: int | None = None
    """When the last change was committed. A restored server may have another transaction at the same LSN."""
    server_start_us: int | None = None
    """Until a change follows the copy, when the server that gave the copy had started."""
    migrated: tuple[int, int] | None = None
    """If the definition has changed since the copy, an LSN after that change, and when the server had started."""
    skip: tuple[int, int] | None = None
    """An LSN, and how many of its own changes in that transaction the table has. Only an upgrade leaves this."""

    def to_text(self) -> str:
        return msgspec.json.encode(self).decode()


def parse_position(text: str) -> Position | FirstPosition:
    try:
        position: Position | FirstPosition = msgspec.json.decode(text, type=Position | FirstPosition)
    except msgspec.DecodeError as error:
        raise CorruptionError(
            f"{text[:200]!r} is not the position of a PostgreSQL source, or a newer rtd wrote it: {error}"
        ) from None
    return position


class Entry(msgspec.Struct, frozen=True, array_like=True):
    """A table that has this copy, and the changes up to `last`, lacks none that was committed before `reach`."""

    copy: str
    last: ChangeId
    reach: int

    def reach_of(self, position: Position) -> int | None:
        """How far a table with this position can be trusted, if at all."""
        if position.copy != self.copy:
            return None
        return max(position.last.reach, self.reach if position.last >= self.last else 0)


ON_TRUST = Entry(UPGRADED, ChangeId(0, 0), 0)
"""The entry of a table whose slot is older than checkpoints are."""


class Checkpoint(msgspec.Struct, frozen=True, tag_field="version", tag=1):
    system: str
    timeline: int
    tables: dict[str, Entry] = {}
    """A table that is not here needs a copy."""
    oids: list[tuple[TableName, int]] = []
    """Every table that has been seen, so that one which is renamed is found, and one which is dropped is missed."""
    withheld: dict[str, list[ColumnId]] = {}

    def up_to(self, lsn: int | None) -> Self:
        """The checkpoint without its word that tables were idle after this LSN, which a restore can make untrue.

        With no LSN it vouches for no table.
        """
        tables = {name: replace(entry, reach=min(entry.reach, lsn)) for name, entry in self.tables.items() if lsn}
        return replace(self, tables=tables)

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    @classmethod
    def decode(cls, data: bytes, name: str) -> Self:
        try:
            return msgspec.json.decode(data, type=cls)
        except msgspec.DecodeError as error:
            raise CorruptionError(
                f"{name} in the warehouse is damaged, or a newer rtd wrote it: {error}. "
                "If it is damaged, remove it, and every table is copied again"
            ) from None
