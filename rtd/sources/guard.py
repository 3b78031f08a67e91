"""What clients may not do to a mirror's table.

A mirror sends only what changes at its source, so it would never mend a copy that somebody else had changed.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from rtd.access import Grant
from rtd.errors import ConflictError, UnavailableError
from rtd.format.options import IGNORE_DELETE_OPTIONS
from rtd.format.retention import RETENTION_OPTIONS
from rtd.sources.registry import Sources

_COLUMN_CHANGES = frozenset(("add", "rename", "drop", "retype"))
# These options expire rows, or have a key's row be something other than its last version.
_ROW_OPTIONS = frozenset((*RETENTION_OPTIONS, *IGNORE_DELETE_OPTIONS, "merge-engine", "sequence.field"))
_ROW_OPTION_ENDINGS = ("aggregate-function", ".sequence-group", ".remove-record-on-delete")


class MirrorGuard:
    """Checks a client's change before it is made, over any protocol. Tables are given by their full names.

    A refusal names the mirror and its upstream only if the client's grant lets it see the sources.
    """

    def __init__(self, sources: Sources) -> None:
        self._sources = sources

    def check_rows(self, table: str, grant: Grant, remedy: str = "change the rows there") -> None:
        if mirror := self._sources.mirror_of(table):
            name = f"the mirror {mirror.name}" if grant.reads_everything else "a mirror"
            upstream = mirror.upstream if grant.reads_everything else "its source"
            if not mirror.writes(table):
                raise UnavailableError(
                    f"{name} is starting, and has yet to see whether {table} is one of its tables; try again shortly"
                )
            raise ConflictError(
                f"table {table} is kept equal to {upstream} by {name}; "
                f"{remedy}, or first take the table out with `rtd mirror --without {table}`"
            )

    def check_alter(self, table: str, changes: Iterable[Mapping[str, Any]], grant: Grant) -> None:
        """A reset is always allowed, since no option's default changes rows. The engine refuses what is malformed."""
        for change in changes:
            if not _COLUMN_CHANGES.isdisjoint(change):
                self.check_rows(table, grant, "change the columns there")
            match change:
                case {"set": {"option": str() as key}} if key in _ROW_OPTIONS or key.endswith(_ROW_OPTION_ENDINGS):
                    self.check_rows(table, grant, f"do without the option {key}, which would change its rows")
