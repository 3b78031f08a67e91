"""The server that a mirror reads, and the replication slot that it keeps there."""

import zlib
from typing import NamedTuple

from psycopg import errors, sql

from rtd.backoff import Backoff, RetryPolicy
from rtd.errors import ConflictError, InvalidInputError, UnavailableError, UnsupportedError
from rtd.sources.postgres.connection import Connection, query

AWAIT_RELEASE = RetryPolicy(first_delay_s=0.02, delay_max_s=0.2, give_up_s=5.0)
"""The server takes a moment to notice that a slot's reader is gone."""

_VERSION_MIN = 13
_FAILOVER_FROM = 17
_SERVER = """
    SELECT current_setting('wal_level') AS wal_level, pg_is_in_recovery() AS is_standby,
        (extract(epoch FROM pg_postmaster_start_time()) * 1e6)::int8 AS start_us,
        (SELECT oid FROM pg_database WHERE datname = current_database()) AS database
"""
_SLOT = """
    SELECT (confirmed_flush_lsn - '0/0')::int8 AS confirmed, to_jsonb(s) ->> 'failover' AS failover
    FROM pg_replication_slots s
    WHERE slot_name = %s AND database = current_database() AND wal_status IS DISTINCT FROM 'lost'
        AND to_jsonb(s) ->> 'invalidation_reason' IS NULL AND confirmed_flush_lsn <= pg_current_wal_insert_lsn()
"""
# The first key of rtd's advisory locks spells its name.
_LOCK_CLASS = int.from_bytes(b"rtd")
# The server would keep a vanished host's session, and with it the lock, for hours.
_KEEPALIVES = """
    SET tcp_keepalives_idle = 20; SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 3;
    SET tcp_user_timeout = '50s'
"""
_HOLDER = """
    SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND (classid, objid, objsubid) = (%s::oid, %s::oid, 2)
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


def format_lsn(lsn: int) -> str:
    return f"{lsn >> 32:X}/{lsn & 0xFFFFFFFF:X}"


def parse_lsn(text: str) -> int:
    high, low = text.split("/")
    return int(high, 16) << 32 | int(low, 16)


class Server(NamedTuple):
    """One run of one server. Between two runs it may have been restored or replaced."""

    system: str
    """The ids of the cluster and of the database. OIDs and LSNs mean nothing under any others."""
    timeline: int
    start_us: int

    async def check_is_at(self, replication: Connection) -> None:
        if await identify(replication) != self:
            raise UnavailableError("PostgreSQL has restarted, or its address now leads to another server")


async def identify(replication: Connection) -> Server:
    """Raise an error that gives the fix, unless the server can be mirrored."""
    if replication.info.server_version < _VERSION_MIN * 10_000:
        raise UnsupportedError(f"a mirror needs PostgreSQL {_VERSION_MIN} or later")
    (server,) = await query(replication, _SERVER)
    if server.is_standby:
        # It may be on its way to being promoted.
        raise UnavailableError(
            "this server is a standby, where a mirror can neither keep its publications nor see every update; "
            "give the primary's address, or list both hosts with target_session_attrs=read-write"
        )
    if server.wal_level != "logical":
        raise InvalidInputError(
            f"PostgreSQL's wal_level is {server.wal_level}; run ALTER SYSTEM SET wal_level = logical, "
            "or on Amazon RDS set rds.logical_replication to 1, and restart it"
        )
    (system,) = await query(replication, "IDENTIFY_SYSTEM")
    return Server(f"{system.systemid}/{server.database}", system.timeline, server.start_us)


async def shared_history_end(replication: Connection, server: Server, timeline: int) -> int:
    """The LSN at which the server left an earlier timeline, or 0 if it was never on it."""
    if timeline > server.timeline:
        return 0
    cursor = await replication.execute(sql.SQL("TIMELINE_HISTORY {}").format(server.timeline))
    assert cursor.pgresult
    # The versions disagree on this column's type, so it is read as it came.
    lines = [line.split() for line in (cursor.pgresult.get_value(0, 1) or b"").splitlines()]
    return max((parse_lsn(words[1].decode()) for words in lines if words[:1] == [b"%d" % timeline]), default=0)


class Slot:
    """The slot of this name, whether or not it exists. All state is the server's."""

    def __init__(self, name: str, connection: Connection) -> None:
        self.name = name
        self._connection = connection

    async def claim(self, connection: Connection) -> None:
        """Keep other daemons from the slot, its publications and its checkpoint, for as long as the connection lasts.

        Owning the tables is not enough, since a daemon owns none until it has written to it.
        """
        keys = [_LOCK_CLASS, zlib.crc32(self.name.encode()) >> 1]
        await connection.execute(_KEEPALIVES)
        backoff = Backoff(AWAIT_RELEASE)
        while not (await query(connection, "SELECT pg_try_advisory_lock(%s, %s) AS is_ours", keys))[0].is_ours:
            if not await backoff.pause() and (holders := await query(connection, _HOLDER, keys)):
                raise UnavailableError(
                    f"another daemon is running this mirror, with the slot {self.name}; stop that one, or if it "
                    f"hangs, run SELECT pg_terminate_backend({holders[0].pid}) in PostgreSQL"
                )

    async def confirmed(self) -> int | None:
        """The stream has the transactions that were committed from this LSN on. A slot that is of no use has none."""
        found = await query(self._connection, _SLOT, [self.name])
        return found[0].confirmed if found else None

    async def create(self, replication: Connection) -> None:
        """This waits for the server's open transactions to end."""
        can_fail_over = replication.info.server_version >= _FAILOVER_FROM * 10_000
        options = sql.SQL("(SNAPSHOT 'nothing', FAILOVER)" if can_fail_over else "NOEXPORT_SNAPSHOT")
        command = sql.SQL("CREATE_REPLICATION_SLOT {} LOGICAL pgoutput {}")
        try:
            await replication.execute(command.format(sql.Identifier(self.name), options))
        except errors.DuplicateObject:
            raise ConflictError(
                f"the tables were mirrored from another database of this server, which still has the slot {self.name}; "
                f"if no daemon needs it, run SELECT pg_drop_replication_slot('{self.name}') in that database"
            ) from None

    async def enable_failover(self, replication: Connection) -> None:
        """Have standbys keep a copy of a slot that was made without that, if the server can."""
        if any(slot.failover == "false" for slot in await query(self._connection, _SLOT, [self.name])):
            await replication.execute(sql.SQL("ALTER_REPLICATION_SLOT {} (FAILOVER)").format(sql.Identifier(self.name)))

    async def drop(self) -> None:
        """Drop the slot. The server may not have noticed yet that its reader is gone, so that reader is ended."""
        ours = "FROM pg_replication_slots WHERE slot_name = %s AND database = current_database()"
        backoff = Backoff(AWAIT_RELEASE)
        while True:
            try:
                await self._connection.execute(f"SELECT pg_drop_replication_slot(slot_name) {ours}", [self.name])
                return
            except errors.ObjectInUse:
                await self._connection.execute(f"SELECT pg_terminate_backend(active_pid) {ours}", [self.name])
                if not await backoff.pause():
                    raise
