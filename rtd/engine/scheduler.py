"""The chores that time alone makes due: retention and automatic tags. They are done for closed tables too.

Each chore says when it next has work, so a table is opened only for that, and once a day to see what other engines have
written. In between, the scheduler only compares what is in memory.
"""

import logging
import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

import anyio

from rtd.backoff import Backoff, RetryPolicy
from rtd.engine.monitor import Component
from rtd.engine.ownership import Foreign
from rtd.engine.retention import Outlook, expire_partitions, expire_rows, uncommitted_s
from rtd.engine.settings import Shared
from rtd.engine.table import Table
from rtd.engine.tags import keep_tags
from rtd.errors import NotFoundError, RtdError
from rtd.format.retention import PARTITION_LIFETIME, ROW_LIFETIME
from rtd.format.schema import TableSchema
from rtd.format.tagging import has_tagging
from rtd.lake.tags import list_tags
from rtd.lake.version_set import VersionSet
from rtd.tasks import Signal, loop_time, task_group

log = logging.getLogger(__name__)

_TICK_S = 2.0
_CLOSED_TICK_S = 30.0
"""While every table is closed nothing is written or altered, so the scheduler can look less often."""
_RECHECK_MS = 86400 * 1000
_RETRIES = RetryPolicy(10.0, 3600.0)


@dataclass(frozen=True)
class _Chore:
    name: str
    component: Component
    is_wanted: Callable[[TableSchema], bool]
    run: Callable[[Table], Awaitable[Outlook]]


def _has_option(key: str) -> Callable[[TableSchema], bool]:
    return lambda schema: key in schema.raw_options


async def _keep_tags(table: Table) -> Outlook:
    delay_s = await keep_tags(table)
    return Outlook(table.running.shared.runtime.steady_ms() + 1000 * delay_s, follows_commits=False)


_TAGGING = _Chore("tagging", Component.TAGGING, has_tagging, _keep_tags)
_CHORES = (
    _Chore("partition expiry", Component.RETENTION, _has_option(PARTITION_LIFETIME), expire_partitions),
    _Chore("row expiry", Component.RETENTION, _has_option(ROW_LIFETIME), expire_rows),
    _TAGGING,
)


@dataclass
class _Plan:
    """When one chore of one table has its next turn. A change of the table's options replaces the plan."""

    options: Mapping[str, str]
    backoff: Backoff
    snapshot_id: int | None = None
    """The snapshot that the last turn began with. Any other may have brought work."""
    follows_commits: bool = True
    uncommitted_s_max: float = math.inf
    due_ms: float = -math.inf
    paused_until: float = -math.inf
    """This is by the event loop's clock."""
    problem: str | None = None
    turn: anyio.CancelScope | None = None
    """The scope of the turn that is under way."""


class Scheduler:
    """Gives each chore of each table its turns. Every turn has a task of its own, so a slow one delays no other.

    It acts only on a table that this state directory has claimed at some time, and that no other daemon owns. The task
    in `run` makes and removes plans, and while a turn is under way only that turn's task changes its plan.
    """

    def __init__(self, shared: Shared, tables: Mapping[str, Table]) -> None:
        """`tables` is the engine's own mapping, which this only reads."""
        self.wake = Signal()
        """Notify this when a table has been opened."""
        self._shared = shared
        self._tables = tables
        self._plans: dict[Table, dict[_Chore, _Plan]] = {}
        self._timed_tags: set[str] = set()
        """The tables that need tagging whatever their options say, because a tag of theirs is going to expire."""

    async def has_chores(self, versions: VersionSet) -> bool:
        """Whether a table that nobody has asked for must be opened all the same. It notes any tags that will expire."""
        if not await self._has_claimed(versions):
            return False
        if has_tagging(versions.schema):
            return True
        if any(tag.expires_ms is not None for tag in await list_tags(versions.files)):
            self._shared.new_timed_tags.add(versions.name)
            return True
        return any(chore.is_wanted(versions.schema) for chore in _CHORES)

    async def run(self) -> None:
        async with task_group() as turns:
            while True:
                self._plans = {table: self._plans.get(table, {}) for table in self._tables.values()}
                for table in self._plans:
                    self._note_timed_tags(table)
                    for chore in _CHORES:
                        plan = self._current_plan(table, chore)
                        if plan and self._is_due(table, plan):
                            plan.turn = anyio.CancelScope()
                            turns.start_soon(self._take_turn, table, chore, plan)
                if all(table.running.is_closed for table in self._plans):
                    await self.wake.wait_until(loop_time() + _CLOSED_TICK_S)
                await anyio.sleep(_TICK_S)

    def _note_timed_tags(self, table: Table) -> None:
        """A turn that is under way may have missed the tag, so the note waits for its end."""
        plan = self._plans[table].get(_TAGGING)
        if table.name in self._shared.new_timed_tags and not (plan and plan.turn):
            self._shared.new_timed_tags.remove(table.name)
            self._timed_tags.add(table.name)
            if plan:
                plan.due_ms = -math.inf

    def _current_plan(self, table: Table, chore: _Chore) -> _Plan | None:
        plans = self._plans[table]
        options = table.schema.raw_options
        is_wanted = chore.is_wanted(table.schema) or (chore is _TAGGING and table.name in self._timed_tags)
        if (plan := plans.get(chore)) and (plan.options != options or not is_wanted):
            if plan.turn:  # It goes by the old options.
                plan.turn.cancel()
            del plans[chore]
            self._show_problems(table, chore.component)
        if chore not in plans and is_wanted:
            plans[chore] = _Plan(options, Backoff(_RETRIES, self._shared.runtime.random))
        return plans.get(chore)

    def _is_due(self, table: Table, plan: _Plan) -> bool:
        running = table.running
        if plan.turn or loop_time() < plan.paused_until or not (running.session or running.is_closed):
            return False
        # A closed table that we do not own has let go of its version.
        has_moved = plan.follows_commits and running.versions.version.id not in (plan.snapshot_id, 0)
        has_waited = uncommitted_s(table) >= plan.uncommitted_s_max
        return has_moved or has_waited or plan.due_ms <= self._shared.runtime.steady_ms()

    async def _take_turn(self, table: Table, chore: _Chore, plan: _Plan) -> None:
        assert plan.turn
        with plan.turn:
            await self._shared.pacer.wait_for_turn()
            try:
                outlook = await self._do_if_ours(table, chore, plan)
                plan.backoff.reset()
            except Exception as error:
                outlook = self._after_failure(table, chore, plan, error)
            plan.due_ms = min(outlook.due_ms, self._shared.runtime.steady_ms() + _RECHECK_MS)
            plan.paused_until = loop_time() + outlook.pause_s
            plan.follows_commits = outlook.follows_commits
            plan.uncommitted_s_max = outlook.uncommitted_s_max
            plan.problem = outlook.problem
            self._show_problems(table, chore.component)
        plan.turn = None

    async def _do_if_ours(self, table: Table, chore: _Chore, plan: _Plan) -> Outlook:
        running = table.running
        plan.snapshot_id = running.versions.version.id
        if not await self._has_claimed(running.versions):
            return Outlook()
        if not running.session:  # This counts as use, so asking it of an open table would keep that from closing.
            await running.serving()
            plan.snapshot_id = running.versions.version.id
        if isinstance(running.ownership, Foreign):
            return Outlook()
        outlook = await chore.run(table)
        if chore is _TAGGING and outlook.due_ms == math.inf:
            self._timed_tags.discard(table.name)
        elif chore is _TAGGING:  # The tags that the options have made outlast a reset of those options.
            self._timed_tags.add(table.name)
        return outlook

    def _after_failure(self, table: Table, chore: _Chore, plan: _Plan, error: Exception) -> Outlook:
        if isinstance(error, NotFoundError) and table not in self._tables.values():
            return Outlook()
        if isinstance(table.running.ownership, Foreign):  # The job found out that the table has been taken over.
            return Outlook()
        problem = f"{chore.name} failed, and will be tried again: {error}"
        if problem != plan.problem:
            log.error("table %s: %s", table.name, problem, exc_info=not isinstance(error, RtdError | OSError) and error)
        return Outlook(-math.inf, plan.backoff.next_delay_s() or 0, problem)

    async def _has_claimed(self, versions: VersionSet) -> bool:
        return await self._shared.logs.has_claimed(versions.name, versions.files.identity)

    def _show_problems(self, table: Table, component: Component) -> None:
        plans = self._plans.get(table, {})
        problems = [plan.problem for chore, plan in plans.items() if chore.component is component and plan.problem]
        if problems:
            table.running.monitor.report(component, "; ".join(problems))
        else:
            table.running.monitor.clear(component)
