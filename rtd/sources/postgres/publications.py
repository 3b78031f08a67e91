"""A mirror's two publications, which are named after its slot.

PostgreSQL refuses an update or a delete that would be published without a replica identity. So a table that lacks one
is in a publication of its own, for inserts and truncates alone, and is moved there if it loses the one that it had.
"""

from collections.abc import Collection, Iterator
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


class _Statement(NamedTuple):
    text: str
    oid: int | None
    """The table that it is for, unless it is for all."""


class Publications:
    """Keeps the publications as the tables need them. One task calls `mend`, and any may ask for a `fault`."""

    def __init__(self, slot: str) -> None:
        self._names = {True: slot, False: f"{slot}_appends"}
        self._failures: dict[_Statement, tuple[float, str]] = {}
        """The statements that are still needed and have failed, each with the time and the cause."""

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
        return next((cause for statement, (_, cause) in self._failures.items() if statement.oid in oids), None)

    async def mend(self, connection: Connection, catalog: Catalog, tables: Collection[UpstreamTable]) -> bool:
        """Make the publications hold these tables and no others. Returns whether anything was changed.

        Each statement stands alone, so that a table which is locked, or is not ours, keeps no other waiting for long.
        """
        statements = list(self._statements(catalog, tables))
        self._failures = {needed: self._failures[needed] for needed in statements if needed in self._failures}
        has_changed = False
        for statement in statements:
            if statement in self._failures and anyio.current_time() < self._failures[statement][0] + _RETRY_S:
                continue
            try:
                await connection.execute(statement.text.encode())
                self._failures.pop(statement, None)
                has_changed = True
            except psycopg.Error as error:
                if connection.broken:
                    raise
                self._failures[statement] = anyio.current_time(), _explain(error, [statement])
        return has_changed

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
        """Tables are taken out before any is put in, since the application's writes may be failing until then."""
        present = {publication.name: publication for publication in catalog.publications}
        members = {member.oid: (member, has_edits) for table in tables for member, has_edits in table.members.items()}
        additions = []
        for has_edits, name in self._names.items():
            yield from _define(name, present.get(name), has_edits)
            lacking = {oid: member for oid, (member, wants_edits) in members.items() if wants_edits == has_edits}
            for entry in present[name].members if name in present else ():
                if entry.is_filtered or lacking.pop(entry.oid, None) is None:
                    yield _alter(name, "DROP", entry.oid, entry.schema, entry.table)
            additions += [_alter(name, "ADD", member.oid, *member.name) for member in lacking.values()]
        yield from additions


def _has_all(publication: Publication, has_edits: bool) -> bool:
    has_actions = publication.has_appends and publication.has_updates == publication.has_deletes == has_edits
    return has_actions and not publication.has_generated


def _define(name: str, present: Publication | None, has_edits: bool) -> Iterator[_Statement]:
    """Both publications are made at the start, since a slot cannot read the log from before one of them."""
    if present and _has_all(present, has_edits) and not present.is_via_root:
        return
    generated = ", publish_generated_columns = none" if present and present.has_generated else ""
    command = "ALTER PUBLICATION {} SET" if present else "CREATE PUBLICATION {} WITH"
    text = sql.SQL(command + " (publish = {}, publish_via_partition_root = false" + generated + ")")
    yield _Statement(
        text.format(sql.Identifier(name), "insert, truncate" + ", update, delete" * has_edits).as_string(), None
    )


def _alter(publication: str, verb: str, oid: int, *table: str) -> _Statement:
    text = sql.SQL("ALTER PUBLICATION {} " + verb + " TABLE ONLY {}")
    return _Statement(text.format(sql.Identifier(publication), sql.Identifier(*table)).as_string(), oid)


def _explain(error: psycopg.Error, statements: list[_Statement]) -> str:
    text = "; ".join(statement.text for statement in statements)
    if not isinstance(error, errors.InsufficientPrivilege):
        return f"{translate(error)}, in {text}"
    return (
        f"PostgreSQL: {error.diag.message_primary}; connect as the tables' owner with CREATE on the database, "
        f"or have that owner or an administrator run: {text}"
    )
