"""What operators are told of a mirror's tables: which may differ from PostgreSQL's, why, and what to do."""

from collections.abc import Iterator

from rtd.sources.postgres.context import MirrorContext
from rtd.sources.postgres.table import MirroredTable, Phase


def staleness(context: MirrorContext, table: MirroredTable) -> str | None:
    """Why the table may differ, unless it only lags."""
    upstream = table.upstream
    fault = context.publications.fault(upstream) if upstream else None
    if table.replica:
        return fault or (upstream.doubt() if upstream else None)
    way_out = f"To stop mirroring it, run `rtd mirror --without {table.name}`"
    if table.phase is Phase.UNREAD:
        return f"{table.failure}. {way_out}" if table.failure else "its position has not been read yet"
    if cause := table.obstacle or fault:
        return f"{cause}. {way_out}"
    if table.failure:
        return f"its copy failed, and will be tried again: {table.failure}. {way_out}"
    return f"it is being copied, since {table.reason}" + f" ({table.progress})" * bool(table.progress)


def warnings(table: MirroredTable) -> Iterator[str]:
    if table.was_upgraded:
        yield f"{table.name} was mirrored by an earlier rtd, which could miss migrations; run `rtd mirror --verify`"
    if table.upstream and table.replica:
        yield from table.upstream.warnings(table.replica.table.schema.fields)
