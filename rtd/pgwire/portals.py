"""What a session keeps by name: prepared statements, and portals, which are statements bound to their parameters."""

import math
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

import anyio
import pyarrow as pa

from rtd.access import Grant
from rtd.budget import Reservation
from rtd.errors import OverloadedError, TooLargeError
from rtd.pgwire.commands import Command
from rtd.pgwire.dialect import Prepared
from rtd.pgwire.host import Host
from rtd.pgwire.types import Column, PgType
from rtd.sql.statement import StatementError
from rtd.tasks import loop_time
from rtd.units import KIB, MIB, format_size

_SLICE_BYTES = MIB
_UNRESERVED_BYTES_MAX = 256 * KIB


@dataclass(frozen=True)
class Plan:
    """A prepared statement."""

    command: Command
    size: int
    parameters: Sequence[PgType] = ()
    columns: Sequence[Column] | None = None
    query: Prepared | None = None
    """The SQL that the command is or contains."""


class Rows:
    """The result of a statement that has started. It holds the query's memory and snapshots until it is closed."""

    def __init__(self, batches: AsyncIterator[pa.RecordBatch], resources: AsyncExitStack, grant: Grant) -> None:
        self.grant = grant
        self.read_at = loop_time()
        self._batches = batches
        self._resources = resources
        self._rest: pa.RecordBatch | None = None

    async def take(self, count_max: int | None) -> pa.RecordBatch | None:
        """The next rows, few enough to encode at once, or `None` after the last."""
        while self._rest is None or not self._rest.num_rows:
            self._rest = await anext(self._batches, None)
            if self._rest is None:
                return None
        self.read_at = loop_time()
        rest = self._rest
        count = rest.num_rows if rest.num_rows == 1 else max(1, rest.num_rows * _SLICE_BYTES // (rest.nbytes + 1))
        count = min(count, count_max or count)
        if count >= rest.num_rows:
            self._rest = None
            return rest
        self._rest = rest.slice(count)
        return rest.slice(0, count)

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._resources.aclose()


@dataclass
class Portal:
    """A cursor is a portal as well."""

    plan: Plan
    values: Sequence[object]
    binary: Sequence[bool]
    """The format of each column."""
    size: int = 0
    number: int = 0
    """Its place in the order in which the session's portals were added."""
    with_hold: bool = False
    has_outlived_transaction: bool = False
    tag: str | None = None
    """Its command tag once it has started, in which `{}` stands for the rows sent."""
    rows: Rows | None = None
    """Those that are still to be sent."""
    is_broken: bool = False
    """Whether it was stopped before its last row."""
    cursor: "Portal | None" = None
    """Where the rows of a FETCH or a MOVE come from."""

    async def take(self, count_max: int | None) -> pa.RecordBatch | None:
        """As `Rows.take`. The query is closed after its last row, and after an error."""
        if self.is_broken:
            raise StatementError("this portal's query has ended, after an error or because it lay idle", "55000")
        if (rows := self.rows) is None:
            return None
        try:
            batch = await rows.take(count_max)
        except BaseException:
            await self.stop()
            raise
        if batch is None:
            self.rows = None
            await rows.close()
        return batch

    async def batches(self, count_max: int | None = None) -> AsyncIterator[pa.RecordBatch]:
        """The next so many rows, or all that are left."""
        while count_max != 0 and (batch := await self.take(count_max)) is not None:
            count_max = count_max and count_max - batch.num_rows
            yield batch

    async def stop(self) -> None:
        if (rows := self.rows) is not None:
            self.rows = None
            self.is_broken = True
            await rows.close()


class Shelf:
    """One session's statements and portals, within its limits. Only the session's task uses it, and must `clear` it.

    The empty name is an ordinary key, whose entry the next one replaces. What a session keeps beyond a small allowance
    counts against the budget's share for requests, of which all sessions together may keep half.
    """

    def __init__(self, host: Host) -> None:
        self.portals_added = 0
        self._host = host
        self._plans: dict[str, Plan] = {}
        self._portals: dict[str, Portal] = {}
        self._bytes = 0
        self._named_bytes = 0
        self._share = host.sql.engine.budget.requests
        self._reservation = Reservation(self._share)

    @property
    def unfinished_queries(self) -> int:
        return sum(portal.rows is not None for portal in self._portals.values())

    def plan(self, name: str) -> Plan:
        if name not in self._plans:
            raise StatementError(f'prepared statement "{name}" does not exist', "26000")
        return self._plans[name]

    def portal(self, name: str) -> Portal:
        if name not in self._portals:
            raise StatementError(f'portal "{name}" does not exist', "34000")
        return self._portals[name]

    def add_plan(self, name: str, plan: Plan) -> None:
        if name in self._plans:
            raise StatementError(f'prepared statement "{name}" already exists', "42P05")
        if name and len(self._plans) - ("" in self._plans) >= self._host.limits.statements:
            raise TooLargeError(f"a session has at most {self._host.limits.statements} prepared statements")
        self._admit(name, plan.size)
        self._plans[name] = plan

    def add_portal(self, name: str, portal: Portal) -> None:
        if name in self._portals:
            raise StatementError(f'portal "{name}" already exists', "42P03")
        if name and len(self._portals) - ("" in self._portals) >= self._host.limits.portals:
            raise TooLargeError(f"a session has at most {self._host.limits.portals} portals and cursors")
        self._admit(name, portal.size)
        self.portals_added += 1
        portal.number = self.portals_added
        self._portals[name] = portal

    def drop_plan(self, name: str) -> None:
        if (plan := self._plans.pop(name, None)) is not None:
            self._account(name, -len(name) - plan.size)

    def drop_named_plans(self) -> None:
        for name in list(filter(None, self._plans)):
            self.drop_plan(name)

    async def drop_portal(self, name: str) -> None:
        if (portal := self._portals.pop(name, None)) is not None:
            self._account(name, -len(name) - portal.size)
            await portal.stop()

    async def drop_portals(self, is_spared: Callable[[Portal], bool] = lambda portal: False) -> None:
        for name, portal in list(self._portals.items()):
            if not is_spared(portal):
                await self.drop_portal(name)

    async def end_transaction(self, *, committed: bool) -> None:
        for portal in self._portals.values():
            portal.has_outlived_transaction |= committed and portal.with_hold
        await self.drop_portals(lambda portal: portal.has_outlived_transaction)

    async def stop_idle_queries(self) -> float:
        """Stop those that have not been read for too long, and return the time at which the next one will be due."""
        next_due = math.inf
        for portal in self._portals.values():
            due = portal.rows.read_at + self._host.limits.suspended_s if portal.rows else math.inf
            if due <= loop_time():
                await portal.stop()
            else:
                next_due = min(next_due, due)
        return next_due

    async def clear(self) -> None:
        self.drop_plan("")
        self.drop_named_plans()
        await self.drop_portals()

    def _admit(self, name: str, size: int) -> None:
        size += len(name)
        if name and self._named_bytes + size > (limit := self._host.limits.named_bytes):
            raise TooLargeError(f"a session's named statements and portals take at most {format_size(limit)}")
        if self._bytes + size > _UNRESERVED_BYTES_MAX and self._host.kept_bytes + size > self._share.limit // 2:
            raise OverloadedError("the memory for statements and their parameters is in use; send or keep less")
        self._account(name, size)

    def _account(self, name: str, change: int) -> None:
        self._bytes += change
        self._named_bytes += change if name else 0
        reserved = max(0, self._bytes - _UNRESERVED_BYTES_MAX)
        if reserved != self._reservation.size:
            self._host.kept_bytes += reserved - self._reservation.size
            self._reservation.resize(reserved)
