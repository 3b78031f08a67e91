"""What clients may not do to a mirror's table.

A mirror sends only what changes at its source, so it would never mend a copy that somebody else had changed.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from rtd.engine import Table
from rtd.errors import ConflictError, UnavailableError
from rtd.format.options import IGNORE_DELETE_OPTIONS
from rtd.format.retention import RETENTION_OPTIONS
from rtd.server.request import Request

_COLUMN_CHANGES = frozenset(("add", "rename", "drop", "retype"))
# These options expire rows, or have a key's row be something other than its last version.
_ROW_OPTIONS = frozenset((*RETENTION_OPTIONS, *IGNORE_DELETE_OPTIONS, "merge-engine", "sequence.field"))
_ROW_OPTION_ENDINGS = ("aggregate-function", ".sequence-group", ".remove-record-on-delete")


def check_not_mirrored(request: Request, table: Table, remedy: str = "change the rows there") -> None:
    if mirror := request.service.sources.mirror_of(table.name):
        if not mirror.writes(table.name):
            raise UnavailableError(
                f"the mirror {mirror.name} is starting, and has yet to see whether {table.name} is one of its tables; "
                "try again shortly"
            )
        raise ConflictError(
            f"table {table.name} is kept equal to {mirror.upstream} by the mirror {mirror.name}; "
            f"{remedy}, or first take the table out with `rtd mirror --without {table.name}`"
        )


def check_alter_keeps_mirror(request: Request, table: Table, changes: Iterable[Mapping[str, Any]]) -> None:
    """A reset is always allowed, since no option's default changes rows. The engine refuses what is malformed."""
    for change in changes:
        if not _COLUMN_CHANGES.isdisjoint(change):
            check_not_mirrored(request, table, "change the columns there")
        match change:
            case {"set": {"option": str() as key}} if key in _ROW_OPTIONS or key.endswith(_ROW_OPTION_ENDINGS):
                check_not_mirrored(request, table, f"do without the option {key}, which would change its rows")
