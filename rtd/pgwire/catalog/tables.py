"""Finding a table of the catalog by its name."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa

from rtd.pgwire import types
from rtd.pgwire.catalog import information_schema, pg_catalog
from rtd.pgwire.catalog.contents import Contents
from rtd.pgwire.catalog.lookups import LOOKUPS
from rtd.pgwire.catalog.relations import INFORMATION_SCHEMA, PG_CATALOG, RELATIONS, parse_columns
from rtd.pgwire.context import Context
from rtd.pgwire.types import Column
from rtd.sql.statement import Reference

TABLE_FUNCTIONS = {"pg_get_keywords": "rtd_keywords", "pg_available_extensions": "pg_available_extensions"}
"""For each function that gives rows, the table of `pg_catalog` that has them."""


def _all() -> Iterator[tuple[Reference, Contents]]:
    rows = {PG_CATALOG: pg_catalog.ROWS, INFORMATION_SCHEMA: information_schema.ROWS}
    for (schema, name), relation in RELATIONS.items():
        yield (schema, name), Contents(relation.columns, *rows[schema].get(name, ()))
    for lookup in LOOKUPS:
        yield (PG_CATALOG, lookup.name), lookup.contents
    keywords = Contents(parse_columns("word:text catcode:char"), rows=pg_catalog.keywords)
    yield (PG_CATALOG, TABLE_FUNCTIONS["pg_get_keywords"]), keywords


# As in PostgreSQL, a name without a schema is looked for in `pg_catalog` first.
_CONTENTS = dict(_all())
_CONTENTS |= {(name,): _CONTENTS[schema, name] for schema, name in RELATIONS if schema == PG_CATALOG}


def find_contents(reference: Reference) -> Contents | None:
    return _CONTENTS.get(tuple(map(str.lower, reference)))


async def find_system_table(context: Context, reference: Reference) -> pa.Table | None:
    """The rows of a table of the catalog, as far as the session may see them, or `None` for any other name."""
    contents = find_contents(reference)
    return await contents.read(context) if contents else None


def system_columns(reference: Reference) -> list[Column] | None:
    """The columns of a table of the catalog, or `None` for any other name. A `regproc` holds its name, as text."""
    if (contents := find_contents(reference)) is None:
        return None
    return [replace(one, type=types.TEXT) if one.type is types.REGPROC else one for one in contents.columns]
