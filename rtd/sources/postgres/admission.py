"""The checks before a mirror is added or changed. They make nothing, here or in PostgreSQL."""

from collections.abc import Collection
from typing import Any

from rtd.errors import InvalidInputError, NotFoundError
from rtd.sources.postgres.catalog import Catalog, Interest, ask
from rtd.sources.postgres.connection import Connection, connect, query
from rtd.sources.postgres.loading import find
from rtd.sources.postgres.publications import Publications
from rtd.sources.postgres.selection import Selection
from rtd.sources.postgres.settings import PostgresSettings
from rtd.sources.postgres.slot import identify
from rtd.sources.postgres.snapshot import check_readable
from rtd.sources.postgres.upstream import UpstreamTable
from rtd.sources.source import Source


async def check_new_mirror(
    source: Source[PostgresSettings],
    present: Source[Any] | None,
    mirrored: Collection[str],
    admin: Connection,
    publications: Publications,
) -> None:
    """Raise for whatever is asked for by name and cannot be done.

    What the `present` mirror has already is not checked again, and nor is a table that is only in a mirrored schema.
    Their troubles are reported as the mirror runs, and must not bar the other tables. The same goes for a mirror that
    is added again on a new host, which is known by its publications and by the tables that it has `mirrored`.
    """
    settings = source.settings
    earlier: PostgresSettings | None = present.settings if present else None
    async with connect(settings, replication=True) as replication:
        await identify(replication)
    answer = await ask(admin, Interest(publications.names, list(settings.targets), (), settings.schemas))
    catalog = (await source.engine.runtime.compute(answer.parse)).catalog
    kept = set(present.tables) if present else set()
    if not present and mirrored and publications.exist(catalog):
        earlier = settings
        kept = set(mirrored)
    await _check_schemas(admin, set(settings.schemas) - set(earlier.schemas if earlier else ()))
    _check_types_name_columns(catalog, settings, earlier)
    selection = Selection(settings, dict.fromkeys(earlier.exclude if earlier else (), ()))
    names = [*settings.targets, *(name for name, reason in selection.discover(catalog) if not reason)]
    named_anew = []
    for name in names:
        if name in settings.targets and settings.targets[name] not in kept:
            named_anew.append(selection.resolve(catalog, name))
            await _check_named_table(source, admin, named_anew[-1])
        elif name in catalog.by_name:
            _check_choices(selection.resolve(catalog, name), settings, earlier)
    for name in names:
        selection.check_exclusions(name, names)
    await publications.rehearse(admin, catalog, named_anew)


async def _check_schemas(admin: Connection, schemas: set[str]) -> None:
    present = await query(admin, "SELECT nspname FROM pg_namespace WHERE nspname = ANY(%s)", [list(schemas)])
    if missing := schemas - {name for (name,) in present}:
        raise NotFoundError(f"PostgreSQL has no schema {min(missing)}; spell it as the catalog does, with no quotes")


def _check_types_name_columns(catalog: Catalog, settings: PostgresSettings, earlier: PostgresSettings | None) -> None:
    columns = {f"{table.name}.{column.name}" for table in catalog.relations for column in table.attributes}
    if missing := settings.types.keys() - columns - set(earlier.types if earlier else ()):
        raise InvalidInputError(f"types: PostgreSQL has no column {min(missing)}; spell it as the catalog does")


async def _check_named_table(source: Source[PostgresSettings], admin: Connection, upstream: UpstreamTable) -> None:
    upstream.check()
    upstream.check_followable()
    await check_readable(admin, upstream)
    upstream.fields({})
    if stored := await find(source.engine, source.name, source.settings.targets[upstream.name]):
        await stored.check(str(upstream.name), source.name, may_differ=True)
        if stored.is_made_by_user:
            stored.check_made_for(upstream)


def _check_choices(upstream: UpstreamTable, settings: PostgresSettings, earlier: PostgresSettings | None) -> None:
    name = upstream.name
    if settings.excluded_from(name) != (earlier.excluded_from(name) if earlier else []):
        upstream.check()
    if settings.types_of(name) != (earlier.types_of(name) if earlier else {}):
        upstream.fields({})
