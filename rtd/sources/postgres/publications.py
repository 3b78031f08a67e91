"""A mirror's two publications, which are named after its slot.

PostgreSQL refuses an update or a delete that would be published without a replica identity. So a table that lacks one
is in a publication of its own, for inserts and truncates alone, and is moved there if it loses the one that it had.
The application's writes come before the mirror's: if a lock keeps that move waiting while they fail, no table's updates
and deletes are published until it has been made.
"""

from collections.abc import Collection, Iterator
from enum import IntEnum, auto
from typing import NamedTuple

import anyio
import psycopg
from psycopg import errors, sql

from rtd.errors import InvalidInputError
from rtd.sources.postgres.catalog import Catalog, Publication
from rtd.sources.postgres.connection import Connection, query, translate
from rtd.sources.postgres.upstream import UpstreamTable

# A statement that has failed is not repeated sooner, since each failure is a line in PostgreSQL's log.
_RETRY_S = 3.0
# CREATE INDEX CONCURRENTLY and VACUUM hold the lock that a change of the publication needs, and let writers in.
_IS_LOCKED_FOR_US_ALONE = """
    SELECT true FROM pg_locks
    WHERE relation = %s AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
    HAVING bool_or(mode = 'ShareUpdateExclusiveLock')
        AND NOT bool_or(mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock'))
"""


class _Urgency(IntEnum):
    """Statements are run in this order. Among equals, those that have failed come last."""

    OPTIONS = auto()
    RESCUE = auto()
    """It takes out a table whose updates and deletes PostgreSQL refuses until then."""
    ROUTINE = auto()


class _Statement(NamedTuple):
    text: str
    oid: int | None
    """The table that it is for, unless it is for all."""
    urgency: _Urgency


class Publications:
    """Keeps the publications as the tables need them. One task calls `mend`, and any may ask for a `fault`."""

    def __init__(self, slot: str) -> None:
        self._names = {True: slot, False: f"{slot}_appends"}
        self._failures: dict[_Statement, tuple[float, str]] = {}
        """The statements that are still needed and have failed, each with the time and the cause."""
        self._is_suspended = False
        """Whether the publication for updates and deletes has stopped publishing them."""

    @property
    def names(self) -> list[str]:
        return list(self._names.values())

    def exist(self, catalog: Catalog) -> bool:
        return len(catalog.publications) == len(self._names)

    def carry(self, table: UpstreamTable) -> bool:
        """Whether the stream has all of the table's changes that it can have."""
        return all(
            any(
                publication.name == self._names[has_edits]
                and _has_all(publication, has_edits)
                and not entry.is_filtered
                for publication, entry in table.catalog.memberships.get(member.oid, ())
            )
            for member, has_edits in table.members.items()
        )

    def fault(self, table: UpstreamTable) -> str | None:
        """What is wrong with the way that a table is published, and cannot be mended from here."""
        oids: set[int | None] = {member.oid for member in table.members}
        # Publishing through the root hides which partition a change is of, and does no other harm.
        if table.root.is_partitioned or table.root.is_partition or not self.carry(table):
            oids.add(None)
        for statement, (_, cause) in self._failures.items():
            is_rescue = statement.urgency is _Urgency.RESCUE
            if statement.oid in oids:
                return "it has no replica identity, so PostgreSQL may refuse its updates: " * is_rescue + cause
            if is_rescue and self._is_suspended and any(table.members.values()):
                return f"no update is published until a table without a replica identity has been taken out: {cause}"
        return None

    async def mend(self, connection: Connection, catalog: Catalog, tables: Collection[UpstreamTable]) -> bool:
        """Make the publications hold these tables and no others. Returns whether to look at the catalog again at once.

        Each statement stands alone, so that a table which is locked, or is not ours, keeps no other waiting for long.
        """
        with_updates = {publication.name for publication in catalog.publications if publication.has_updates}
        self._is_suspended = self._names[True] not in with_updates
        statements = list(self._statements(catalog, tables))
        self._failures = {needed: self._failures[needed] for needed in statements if needed in self._failures}
        failed_at = {statement: at for statement, (at, _) in self._failures.items()}
        has_changed = False
        for statement in sorted(statements, key=lambda statement: (statement.urgency, failed_at.get(statement, 0.0))):
            if statement in failed_at and anyio.current_time() < failed_at[statement] + _RETRY_S:
                continue
            error = await self._execute(connection, statement)
            has_changed |= error is None
            if not isinstance(error, errors.LockNotAvailable):
                continue
            if statement.urgency is not _Urgency.RESCUE:
                return True  # A rescue may have become necessary during the wait.
            if not self._is_suspended and await query(connection, _IS_LOCKED_FOR_US_ALONE, [statement.oid]):
                # This takes no lock on any table.
                self._is_suspended = not await self._execute(connection, _define(self._names[True], has_edits=False))
                has_changed |= self._is_suspended
        return has_changed

    async def _execute(self, connection: Connection, statement: _Statement) -> psycopg.Error | None:
        """Returns the error of a statement that has failed, which `fault` then reports."""
        try:
            await connection.execute(statement.text.encode())
        except psycopg.Error as error:
            if connection.broken:
                raise
            self._failures[statement] = anyio.current_time(), _explain(error, [statement])
            return error
        self._failures.pop(statement, None)
        return None

    async def rehearse(self, connection: Connection, catalog: Catalog, tables: Collection[UpstreamTable]) -> None:
        """Raise unless `mend` could publish these tables, and change nothing."""
        oids = {None, *(member.oid for table in tables for member in table.members)}
        statements = [statement for statement in self._statements(catalog, tables) if statement.oid in oids]
        if self.exist(catalog):  # They may be an administrator's, whose options are then reported and not refused.
            statements = [statement for statement in statements if statement.oid]
        try:
            async with connection.transaction(force_rollback=True):
                for statement in statements:
                    await connection.execute(statement.text.encode())
        except errors.InsufficientPrivilege as error:
            raise InvalidInputError(_explain(error, statements)) from None

    def check_exist(self, catalog: Catalog) -> None:
        if not self.exist(catalog):
            causes = [cause for statement, (_, cause) in self._failures.items() if statement.oid is None]
            raise InvalidInputError("; ".join(causes) or f"the publication {self._names[True]} has been dropped")

    async def drop(self, connection: Connection) -> None:
        """Drop the publications, unless they are an administrator's."""
        text = "SELECT pubname FROM pg_publication WHERE pubname = ANY(%s) AND pg_has_role(pubowner, 'USAGE')"
        for (name,) in await query(connection, text, [self.names]):
            await connection.execute(sql.SQL("DROP PUBLICATION {}").format(sql.Identifier(name)))

    def _statements(self, catalog: Catalog, tables: Collection[UpstreamTable]) -> Iterator[_Statement]:
        present = {publication.name: publication for publication in catalog.publications}
        wanted = {member.oid: (member, has_edits) for table in tables for member, has_edits in table.members.items()}
        for_edits = present.get(self._names[True])
        published = {entry.oid for entry in for_edits.members} if for_edits else set()
        endangered = {oid for oid, (_, has_edits) in wanted.items() if oid in published and not has_edits}
        for has_edits, name in self._names.items():
            publication = present.get(name)
            # Updates are not published again while a table that would refuse them is still in.
            must_wait = has_edits and endangered and self._is_suspended
            if publication is None:
                yield _define(name, has_edits=has_edits, is_new=True)
            elif (publication.is_via_root or not _has_all(publication, has_edits)) and not must_wait:
                yield _define(name, has_edits=has_edits, had_generated=publication.has_generated)
            lacking = {oid: member for oid, (member, wants_edits) in wanted.items() if wants_edits == has_edits}
            for entry in publication.members if publication else ():
                if entry.is_filtered or lacking.pop(entry.oid, None) is None:
                    urgency = _Urgency.RESCUE if has_edits and entry.oid in endangered else _Urgency.ROUTINE
                    yield _alter(name, "DROP", entry.oid, (entry.schema, entry.table), urgency)
            for member in lacking.values():
                if member.oid not in endangered:  # Otherwise it would wait for the same lock a second time.
                    yield _alter(name, "ADD", member.oid, member.name, _Urgency.ROUTINE)


def _has_all(publication: Publication, has_edits: bool) -> bool:
    has_actions = publication.has_appends and publication.has_updates == publication.has_deletes == has_edits
    return has_actions and not publication.has_generated


def _define(name: str, *, has_edits: bool, is_new: bool = False, had_generated: bool = False) -> _Statement:
    """Both publications are made at the start, since a slot cannot read the log from before one of them."""
    command = "CREATE PUBLICATION {} WITH" if is_new else "ALTER PUBLICATION {} SET"
    options = "publish = {}, publish_via_partition_root = false" + ", publish_generated_columns = none" * had_generated
    actions = "insert, truncate" + ", update, delete" * has_edits
    text = sql.SQL(f"{command} ({options})").format(sql.Identifier(name), actions)
    return _Statement(text.as_string(), None, _Urgency.OPTIONS)


def _alter(publication: str, verb: str, oid: int, table: tuple[str, str], urgency: _Urgency) -> _Statement:
    text = sql.SQL("ALTER PUBLICATION {} " + verb + " TABLE ONLY {}")
    return _Statement(text.format(sql.Identifier(publication), sql.Identifier(*table)).as_string(), oid, urgency)


def _explain(error: psycopg.Error, statements: list[_Statement]) -> str:
    text = "; ".join(statement.text for statement in statements)
    if not isinstance(error, errors.InsufficientPrivilege):
        return f"{translate(error)}, in {text}"
    return (
        f"PostgreSQL: {error.diag.message_primary}; connect as the tables' owner with CREATE on the database, "
        f"or have that owner or an administrator run: {text}"
    )
