"""Scans that other machines carry out, and the leases that hold their rows in place.

A *plan* is a scan divided into tasks. It pins nothing, and can be run many times. Each *run* has one *lease*: a moment
of the table, pinned by whichever of the run's tasks comes first. A run whose lease has ended never gets another, so its
tasks cannot see two moments.
"""

import zlib
from collections import OrderedDict, defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

import anyio
from pyroaring import BitMap

from rtd.access import Grant
from rtd.engine import Engine, Table
from rtd.errors import ConflictError, InvalidInputError, NotFoundError, OverloadedError
from rtd.format.schema import TableSchema
from rtd.realtime import Split, TableView
from rtd.tasks import task_group
from rtd.units import KIB, MIB

LEASES_MAX = 64
TASKS_MAX = 1024
RUN_MAX = 2**32 - 1
GRACE_S = 5.0
"""Even when room is short, a lease that was used this recently stays. Writers wait longer than this for memory."""

_PLAN_BYTES = 2 * KIB
_PLANS_BYTES_MAX = 8 * MIB
_SWEEP_INTERVAL_S = 0.5


@dataclass(eq=False)
class Plan:
    id: str
    table: str
    identity: str
    schema: TableSchema
    where: str | None
    snapshot: int | None
    committed: bool
    as_of: int | str | None
    tasks: int
    runs: BitMap = field(default_factory=BitMap)
    """Every run that has had a lease."""
    granting: anyio.Lock = field(default_factory=anyio.Lock)

    @property
    def size(self) -> int:
        return _PLAN_BYTES + len(self.where or "")

    def task_of(self, split: Split) -> int:
        """The same in every run, so each bucket is read once even if an engine reuses a task's earlier result."""
        return (zlib.crc32(split.id.partition) + split.id.bucket) % self.tasks


@dataclass(eq=False)
class Lease:
    table: str
    view: TableView
    splits_by_task: dict[int, list[Split]]
    has_memory: bool
    held: AsyncExitStack
    used_at: float

    @property
    def ttl_s(self) -> float:
        return self.view.schema.options.view_ttl_s

    @property
    def idle_s(self) -> float:
        return anyio.current_time() - self.used_at


class Leases:
    """The daemon's plans and leases, which live in memory only. Requests and the sweep change them, on the event loop.

    A plan's `granting` lock lets only one of a run's tasks pin its lease. A lease holds its view until `end`, which any
    task may call, and more than once. The least recently used plans are forgotten when they take too much memory.
    To a token that may not read its table, a plan or a lease does not exist.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # Both have the least recently used first.
        self._plans: OrderedDict[str, Plan] = OrderedDict()
        self._leases: OrderedDict[tuple[str, int], Lease] = OrderedDict()
        self._plans_bytes = 0

    @asynccontextmanager
    async def lapsing(self) -> AsyncIterator[None]:
        """Unused leases lapse during the block, and the rest end with it."""
        try:
            async with task_group() as tasks:
                tasks.start_soon(self._sweep)
                yield
                tasks.cancel_scope.cancel()
        finally:
            for key in list(self._leases):
                await self.end(*key)

    async def plan(
        self, table: Table, where: str | None, snapshot: int | None, committed: bool, as_of: int | str | None = None
    ) -> Plan:
        async with table.view(snapshot, committed, as_of) as view, view.scan(where) as scan:
            tasks = max(1, min(len(scan.splits), TASKS_MAX))
        identity = view.table.identity
        plan_id = self._engine.runtime.uuid()
        plan = Plan(plan_id, table.name, identity, view.schema, where, snapshot, committed, as_of, tasks)
        self._plans[plan.id] = plan
        self._plans_bytes += plan.size
        while self._plans_bytes > _PLANS_BYTES_MAX:
            self._plans_bytes -= self._plans.popitem(last=False)[1].size
        return plan

    async def hold(self, plan_id: str, run: int, grant: Grant) -> Lease:
        """Grant a run its lease, or renew it."""
        if run > RUN_MAX:
            raise InvalidInputError(f"a run's number is at most {RUN_MAX}")
        plan = self._plans.get(plan_id)
        if plan is None or not grant.may_read(plan.table):
            raise NotFoundError("there is no such plan: it is old, or the daemon has restarted; load the table again")
        self._plans.move_to_end(plan_id)
        async with plan.granting:
            if run not in plan.runs:
                self._leases[plan_id, run] = await self._pin(plan)
                plan.runs.add(run)
        return self.renew(plan_id, run, grant)

    def renew(self, plan_id: str, run: int, grant: Grant) -> Lease:
        lease = self._find(plan_id, run, grant)
        if lease is None:
            raise NotFoundError(
                "the read has lost its lease, which was released or went unused for too long "
                "(realtime.read-view-ttl, or seconds if the daemon was short of room); start the read again"
            )
        self._leases.move_to_end((plan_id, run))
        lease.used_at = anyio.current_time()
        return lease

    async def release(self, plan_id: str, run: int, grant: Grant) -> bool:
        return self._find(plan_id, run, grant) is not None and await self.end(plan_id, run)

    async def end(self, plan_id: str, run: int) -> bool:
        lease = self._leases.pop((plan_id, run), None)
        if lease is not None:
            await lease.held.aclose()
        return lease is not None

    def _find(self, plan_id: str, run: int, grant: Grant) -> Lease | None:
        lease = self._leases.get((plan_id, run))
        return lease if lease and grant.may_read(lease.table) else None

    async def _pin(self, plan: Plan) -> Lease:
        table = await self._engine.table(plan.table)
        async with AsyncExitStack() as held:
            view = await held.enter_async_context(table.view(plan.snapshot, plan.committed, plan.as_of))
            if (view.table.identity, view.schema.id) != (plan.identity, plan.schema.id):
                raise ConflictError(f"table {plan.table} was altered or replaced after the plan; load the table again")
            splits_by_task = defaultdict(list)
            async with view.scan(plan.where) as scan:
                for split in scan.splits:
                    splits_by_task[plan.task_of(split)].append(split)
            has_memory = bool(await view.buckets_in_memory())
            while len(self._leases) >= LEASES_MAX:
                if not await self._end_idlest():
                    raise OverloadedError(f"all {LEASES_MAX} leases are in use; try again shortly")
            while has_memory and self._engine.budget.readers_crowd_writers:
                if not await self._end_idlest(with_memory=True):
                    raise OverloadedError("other reads are holding committed rows in memory; try again shortly")
            return Lease(plan.table, view, dict(splits_by_task), has_memory, held.pop_all(), anyio.current_time())

    async def _sweep(self) -> None:
        while True:
            await anyio.sleep(_SWEEP_INTERVAL_S)
            for key in [key for key, lease in self._leases.items() if lease.idle_s > lease.ttl_s]:
                await self.end(*key)
            while self._engine.budget.buffers.contended and self._engine.budget.readers_crowd_writers:
                if not await self._end_idlest(with_memory=True):
                    break

    async def _end_idlest(self, *, with_memory: bool = False) -> bool:
        for key, lease in self._leases.items():
            if lease.has_memory or not with_memory:
                return lease.idle_s > GRACE_S and await self.end(*key)
        return False
