"""Keeping the application's writes from failing while a mirror is not running. This needs no storage and no slot.

PostgreSQL refuses to update a published table that has lost its replica identity. A running mirror then moves the table
to its other publication. The guard only takes it out, which the mirror notices later, and answers with a new copy.
"""

import logging
from collections.abc import Callable

import anyio
from psycopg import errors, sql

from rtd.errors import RtdError, UnavailableError
from rtd.runtime import Runtime
from rtd.sources.postgres.catalog import Interest, ask
from rtd.sources.postgres.connection import connect, query
from rtd.sources.postgres.settings import PostgresSettings
from rtd.sources.postgres.upstream import UpstreamTable

log = logging.getLogger(__name__)

_PAUSE_S = 5.0
# A login that is refused again and again fills the server's log, and may get the account locked.
_PAUSE_AFTER_REFUSAL_S = 60.0
_MEMBERS = """
    SELECT pubname, prrelid AS oid FROM pg_publication p JOIN pg_publication_rel ON prpubid = p.oid
    WHERE pubname ~ %s AND (pubupdate OR pubdelete) AND pg_has_role(pubowner, 'USAGE')
"""


async def keep_guard(settings: PostgresSettings, runtime: Runtime, unwatched: Callable[[], str | None]) -> None:
    """`unwatched` gives a regular expression for the names of the publications, or `None` while the mirror runs."""
    pause_s = _PAUSE_S
    while True:
        await anyio.sleep(pause_s)
        pause_s = _PAUSE_S
        try:
            if pattern := unwatched():
                await _withdraw_unsafe_tables(settings, runtime, pattern)
        except UnavailableError as error:  # The source reports an outage itself.
            log.debug("the publications cannot be checked: %s", settings.redact(str(error)))
        except Exception as error:  # No source may take the daemon down.
            cause = settings.redact(str(error) if isinstance(error, RtdError) else repr(error))
            log.warning("the publications at %s cannot be checked: %s", settings.address, cause)
            pause_s = _PAUSE_AFTER_REFUSAL_S


async def _withdraw_unsafe_tables(settings: PostgresSettings, runtime: Runtime, pattern: str) -> None:
    async with connect(settings) as connection:
        await connection.execute("SET lock_timeout = '2s'")
        members = await query(connection, _MEMBERS, [pattern])
        answer = await ask(connection, Interest((), oids=[member.oid for member in members]))
        catalog = (await runtime.compute(answer.parse)).catalog
        for member in members:
            table = catalog.by_oid.get(member.oid)
            if table is None or UpstreamTable(catalog, table, table.name, (), settings).members.get(table):
                continue
            command = sql.SQL("ALTER PUBLICATION {} DROP TABLE ONLY {}")
            try:
                await connection.execute(command.format(sql.Identifier(member.pubname), sql.Identifier(*table.name)))
                log.warning("%s has no replica identity, so it has left the publication %s", table.name, member.pubname)
            except (errors.LockNotAvailable, errors.UndefinedTable, errors.UndefinedObject) as error:
                log.warning("%s could not leave the publication %s yet: %s", table.name, member.pubname, error)
