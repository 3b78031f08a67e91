"""Driving a staged change until it takes effect, while writes go on.

1. The table is claimed and committed, and the change plans itself for that version. This is the long work.
2. Writes have gone on meanwhile, so it commits and plans again, for as long as the rounds get shorter. The writes
   are held to half of the speed at which the last round worked, so that each round leaves less than the one before.
3. A `Replace` has the dispatcher pause the writes, commit the rest, and carry out one last plan.
4. That plan may turn out long, as when a large compaction has just landed. Then the writes go on, and so does step 2.

So every write that is acknowledged before the pause comes before the change, and every other comes after it.
"""

import logging
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import anyio

from rtd.engine.commands import Claim, JobResult, Positions, Replace
from rtd.engine.jobs import Job
from rtd.engine.ownership import Owned
from rtd.engine.session import TableSession
from rtd.errors import RtdError, UnavailableError
from rtd.format.schema import TableSchema
from rtd.lake.version import Version
from rtd.staging.area import StagingArea
from rtd.staging.change import Plan, StagedChange

if TYPE_CHECKING:
    from rtd.engine.table import Table

log = logging.getLogger(__name__)

_ROUNDS_MAX = 20
_SETBACKS_MAX = 3
"""Many writers together can outrun the throttle. After so many long rounds that grew, more would only make it worse."""
_ROWS_PER_S_MIN = 10_000
"""Writes are never throttled below this. A round that handles fewer is slow for other reasons than its rows."""
_SHORT_ROUND_S = 0.2
_PAUSES_MAX = 4
_LONG_ROUND_S = 2.0
"""A last round as long as this shows that the job cannot gain on the writes, so giving up a pause would not help."""
_CLEAN_UP_S_MAX = 30.0
_SETTLE_S_MAX = 10.0


@asynccontextmanager
async def staging_area(table: "Table", job: Job) -> AsyncIterator[StagingArea]:
    """An area whose unpublished files are deleted at the end of the block, even if that is cancelled.

    A refusal or a cancellation tells the caller that nothing has changed. So once a snapshot has been sent, the block
    ends in one only if that snapshot can no longer land.
    """
    area = StagingArea(table.running.versions)
    try:
        yield area
    except anyio.get_cancelled_exc_class():
        if area.has_sent_snapshot and job.result is None:
            await _settle(table, job)
        raise
    except RtdError as error:
        is_in_doubt = error.status < 500 and area.has_sent_snapshot and job.result is None
        if not (is_in_doubt and await _settle(table, job)):
            raise
    finally:
        await clean_up(area)


async def clean_up(area: StagingArea) -> None:
    """Delete the area's unpublished files, even if the task is cancelled, and for as long as is reasonable."""
    try:
        with anyio.fail_after(_CLEAN_UP_S_MAX, shield=True):
            await area.close()
    except (RtdError, TimeoutError) as error:
        cause = str(error) or "storage is slow"
        log.warning("table %s: some staged files are left to the sweep for orphans: %s", area.versions.name, cause)


async def _settle(table: "Table", job: Job) -> bool:
    """Whether the snapshot that the job has sent has landed. Raises `UnavailableError` if that cannot be told."""
    try:
        with anyio.fail_after(_SETTLE_S_MAX, shield=True):
            return await has_landed(table, job)
    except (RtdError, TimeoutError) as error:
        cause = str(error) or "storage is slow"
        raise UnavailableError(f"the {job.kind} of {table.name} may or may not have been made: {cause}") from error


async def owned(table: "Table") -> TableSession:
    """The table's session, once it has been claimed."""
    if not isinstance((await table.running.serving()).ownership, Owned):
        await table.perform(Claim())
    return await table.running.serving()


async def has_landed(table: "Table", job: Job) -> bool:
    """Whether this is a retry of a job that has taken effect. If so, that one's result becomes the job's."""
    session = await owned(table)
    job.result = session.ledger.earlier_job(job.sequences, table.running.versions.version.id)
    if job.result:  # The tombstones of a delete may be only in the log so far, and no snapshot has them yet.
        job.result = replace(job.result, snapshot_id=None)
        snapshot_id = await table.commit_despite_damage()
        job.result = replace(job.result, snapshot_id=snapshot_id)
    return job.result is not None


async def swap_in(
    table: "Table", job: Job, area: StagingArea, change: StagedChange, positions: Positions | None = None
) -> None:
    """Make the change, and set the job's result. Other engines see it on return. The caller has the job's turn."""
    try:
        command = await _pause_for(table, job, area, change, positions)
    finally:
        table.running.jobs.throttle.release()
    if command.write is None:
        job.result = command.result
        with anyio.CancelScope(shield=True):  # A job that is cancelled too late is done, like any other.
            await table.running.published()
        return
    with anyio.CancelScope(shield=True):
        written = await command.write.reply.wait()
        job.result = JobResult(written.rows, written.offset, None)
    change.close()
    job.result = JobResult(written.rows, written.offset, await table.commit_write(written))


async def _pause_for(
    table: "Table", job: Job, area: StagingArea, change: StagedChange, positions: Positions | None
) -> Replace:
    """Catch up, and have the change carried out. Until a snapshot is sent, a pause that fails is tried again."""
    may_be_resent = job.sequences.producer != job.id
    pauses = 0
    while True:
        round_s = await _catch_up(table, change)
        pauses += 1
        is_last = pauses == _PAUSES_MAX or round_s >= _LONG_ROUND_S or area.has_sent_snapshot
        hurried = change if is_last else _Hurried(change, 3 * max(round_s, _SHORT_ROUND_S))
        command = Replace(hurried, area, job.sequences, positions, spare_s=2 * round_s, may_be_resent=may_be_resent)
        table.running.post(command)
        try:
            # The dispatcher may be using the change and its files, so only its answer can end this wait.
            with anyio.CancelScope(shield=True):
                await command.reply.wait()
            return command
        except UnavailableError as error:
            if is_last or area.has_sent_snapshot:
                raise
            log.info("table %s: the %s goes back to catching up: %s", table.name, job.kind, error)


@dataclass
class _Hurried(StagedChange):
    """A change whose plan gives up after `limit_s`."""

    change: StagedChange
    limit_s: float

    async def plan(self, version: Version, schema: TableSchema) -> Plan:
        with anyio.move_on_after(self.limit_s):
            return await self.change.plan(version, schema)
        raise UnavailableError("too much was left to do while writes were paused")


async def _catch_up(table: "Table", change: StagedChange) -> float:
    """Plan until little is left for the pause, or until that stops shrinking. Returns the last round's seconds."""
    versions = table.running.versions
    round_s = math.inf
    planned_up_to = None
    setbacks = 0
    for _ in range(_ROUNDS_MAX):
        earlier_s = round_s
        began = anyio.current_time()
        await change.tidy()
        await table.commit_despite_damage()
        version = versions.version
        with versions.pinned(version.id):
            await change.plan(version, versions.schema)
        round_s = anyio.current_time() - began
        if round_s <= _SHORT_ROUND_S:
            break
        rows = version.rows if planned_up_to is None else version.offsets.end - planned_up_to
        planned_up_to = version.offsets.end
        rows_per_s = rows / round_s / 2
        setbacks += round_s >= max(earlier_s, _LONG_ROUND_S)
        if setbacks == _SETBACKS_MAX or (round_s >= earlier_s and rows_per_s <= _ROWS_PER_S_MIN):
            break
        table.running.jobs.throttle.limit(max(rows_per_s, _ROWS_PER_S_MIN))
    return round_s
