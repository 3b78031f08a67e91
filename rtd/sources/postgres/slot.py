"""What a mirror keeps in PostgreSQL: a replication slot, and two publications that are named after it."""

import itertools
from collections.abc import Sequence

from psycopg import errors, sql

from rtd.backoff import Backoff, RetryPolicy
from rtd.errors import InvalidInputError, UnsupportedError
from rtd.sources.postgres.catalog import UpstreamTable
from rtd.sources.postgres.connection import Connection, query

_VERSION_MIN = 13
_AWAIT_RELEASE = RetryPolicy(first_delay_s=0.05, delay_max_s=0.2, give_up_s=5.0)
_MEMBERS = """
    SELECT prrelid AS oid, nspname, relname FROM pg_publication p
    JOIN pg_publication_rel ON prpubid = p.oid JOIN pg_class c ON c.oid = prrelid
    JOIN pg_namespace n ON n.oid = relnamespace WHERE pubname = %s
"""


def format_lsn(lsn: int) -> str:
    return f"{lsn >> 32:X}/{lsn & 0xFFFFFFFF:X}"


def parse_lsn(text: str) -> int:
    high, low = text.split("/")
    return int(high, 16) << 32 | int(low, 16)


async def check_server(connection: Connection) -> None:
    if connection.info.server_version < _VERSION_MIN * 10_000:
        raise UnsupportedError(f"a mirror needs PostgreSQL {_VERSION_MIN} or later")
    (server,) = await query(connection, "SHOW wal_level")
    if server.wal_level != "logical":
        raise InvalidInputError(
            f"PostgreSQL's wal_level is {server.wal_level}; run ALTER SYSTEM SET wal_level = logical, and restart it"
        )


class Slot:
    """The slot of this name, whether or not it exists. All state is the server's.

    Tables without a replica identity have a publication of their own, for inserts and truncates alone. Publishing
    their updates and deletes would make those fail in PostgreSQL.
    """

    def __init__(self, name: str, connection: Connection) -> None:
        self.name = name
        self._connection = connection
        self.publications = {True: name, False: f"{name}_appends"}
        """The publications' names, by whether their tables have a replica identity."""

    async def is_usable(self) -> bool:
        text = "SELECT 1 FROM pg_replication_slots WHERE slot_name = %s AND wal_status IS DISTINCT FROM 'lost'"
        return bool(await query(self._connection, text, [self.name]))

    async def log_end(self) -> int:
        return parse_lsn((await query(self._connection, "SELECT pg_current_wal_flush_lsn()::text AS lsn"))[0].lsn)

    def publishes(self, table: UpstreamTable) -> bool:
        return self.publications[table.has_identity] in table.publications

    async def publish(self, tables: Sequence[UpstreamTable], *, rehearse: bool = False) -> None:
        """Make the publications hold these tables and no others. Any that an administrator made is used as it is."""
        for table, parent in itertools.product(tables, tables):
            if parent.oid in table.ancestors:  # Its changes would come as the parent's alone.
                raise InvalidInputError(f"{table.name} is a partition of {parent.name}; mirror one, or use two mirrors")
        statements = [
            statement
            for has_identity in self.publications
            for statement in await self._statements(has_identity, [t for t in tables if t.has_identity == has_identity])
        ]
        try:
            async with self._connection.transaction(force_rollback=rehearse):
                # The locks that these take hold up no write, but would hold up other DDL while they wait.
                await self._connection.execute("SET LOCAL lock_timeout = '5s'")
                for statement in statements:
                    await self._connection.execute(statement)
        except errors.InsufficientPrivilege as error:
            raise InvalidInputError(
                f"PostgreSQL: {error.diag.message_primary}; connect as the tables' owner with CREATE on the database, "
                f"or have a superuser run: {sql.SQL('; ').join(statements).as_string()}"
            ) from None

    async def _statements(self, has_identity: bool, tables: Sequence[UpstreamTable]) -> list[sql.Composed]:
        """The statements that make one of the publications hold exactly these tables."""
        name = self.publications[has_identity]
        statements = []
        publication = sql.Identifier(name)
        # Both are made at the start, since a slot cannot read the log from before one of its publications.
        if not await query(self._connection, "SELECT 1 FROM pg_publication WHERE pubname = %s", [name]):
            create = sql.SQL("CREATE PUBLICATION {} WITH (publish = {}, publish_via_partition_root = true)")
            statements.append(create.format(publication, "insert, truncate" + ", update, delete" * has_identity))
        members = {member.oid: member for member in await query(self._connection, _MEMBERS, [name])}
        for table in tables:
            if members.pop(table.oid, None) is None:
                statements.append(sql.SQL("ALTER PUBLICATION {} ADD TABLE {}").format(publication, table.sql))
        drop = sql.SQL("ALTER PUBLICATION {} DROP TABLE ONLY {}")
        return statements + [drop.format(publication, sql.Identifier(*other[1:])) for other in members.values()]

    async def drop(self) -> None:
        """Drop the slot. The server may not have noticed yet that its reader is gone, so that reader is ended."""
        ours = "FROM pg_replication_slots WHERE slot_name = %s"
        backoff = Backoff(_AWAIT_RELEASE)
        while True:
            try:
                await self._connection.execute(f"SELECT pg_drop_replication_slot(slot_name) {ours}", [self.name])
                return
            except errors.ObjectInUse:
                await self._connection.execute(f"SELECT pg_terminate_backend(active_pid) {ours}", [self.name])
                if not await backoff.pause():
                    raise

    async def unpublish(self) -> None:
        """Drop the publications, unless they are an administrator's."""
        text = "SELECT pubname FROM pg_publication WHERE pubname = ANY(%s) AND pg_has_role(pubowner, 'USAGE')"
        for (name,) in await query(self._connection, text, [list(self.publications.values())]):
            await self._connection.execute(sql.SQL("DROP PUBLICATION {}").format(sql.Identifier(name)))
