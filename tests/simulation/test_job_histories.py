import anyio
import pytest

from rtd.engine import table_jobs
from rtd.engine.conflicts import Basis
from rtd.engine.dispatcher import Dispatcher
from rtd.engine.ledger import Ledger
from rtd.errors import ConflictError
from rtd.lake import erasure, expiry
from rtd.staging.area import StagingArea
from rtd.staging.copying import Copier
from rtd.staging.deleting import Delete
from rtd.staging.removal import Removal
from rtd.wal import LogCursor
from tests.simulation.faults import Fault
from tests.simulation.job_history import JobHistory
from tests.simulation.plan import Plan
from tests.simulation.sabotage import assert_caught
from tests.simulation.sweep import JOB_SCRIPTS, at_each_step


@pytest.mark.parametrize("seed", range(12))
def test_a_seeded_history_with_jobs_keeps_every_promise(seed):
    JobHistory(Plan.with_jobs(seed)).play()


@pytest.mark.parametrize("script", JOB_SCRIPTS)
def test_a_fault_at_the_end_of_a_job_leaves_the_old_table_or_the_new_one(script):
    """Power is lost as the last snapshot, schema or tag is sent, or that arrives late."""
    plans = at_each_step(JOB_SCRIPTS[script], [Fault.POWER, Fault.LATE], lambda step: " store create " in step)
    assert plans
    for plan in plans[-2:]:
        assert JobHistory(plan).play().world.faults == dict([plan.only_fault])


def test_a_seed_with_jobs_replays_exactly():
    assert JobHistory(Plan.with_jobs(1)).play().digest == JobHistory(Plan.with_jobs(1)).play().digest


def without_the_last_plan(patch):
    """A delete goes by the rows that it found before the writes were paused."""
    plan = Delete.plan

    async def plan_once(change, *arguments):
        change.first_plan = getattr(change, "first_plan", None) or await plan(change, *arguments)
        return change.first_plan

    patch.setattr(Delete, "plan", plan_once)


def without_replaying_into_new_buckets(patch):
    async def replay(_, staged, __):
        return staged

    patch.setattr(Copier, "replay", replay)


def miscounting(patch):
    find = Removal.find

    async def find_one_more(*arguments):
        return await find(*arguments) + 1

    patch.setattr(Removal, "find", find_one_more)


def forgetting_jobs(patch):
    patch.setattr(Ledger, "earlier_job", lambda *_: None)


def swapping_without_an_offset(patch):
    commit = Dispatcher._commit_at_an_offset
    patch.setattr(
        Dispatcher,
        "_commit_at_an_offset",
        lambda self, edit, _, session: commit(self, edit, session.watermark, session),
    )


def revising_blindly(patch):
    async def check(*_):
        pass

    patch.setattr(Basis, "check", check)


def answering_before_the_swap(patch):
    async def swap_in(table, job, *_):
        watermark = (await table.running.serving()).watermark
        job.result = table_jobs.JobResult(None, watermark, table.running.versions.version.id)

    patch.setattr(table_jobs, "swap_in", swap_in)


def leaving_followers_waiting(patch):
    read = LogCursor.read

    async def read_or_wait(cursor, *arguments):
        try:
            return await read(cursor, *arguments)
        except ConflictError:
            await anyio.sleep_forever()

    patch.setattr(LogCursor, "read", read_or_wait)


def keeping_staged_files(patch):
    async def keep_all(*_):
        pass

    patch.setattr(StagingArea, "keep_only", keep_all)


def expiring_tagged_files(patch):
    async def nothing(_):
        return set()

    patch.setattr(expiry, "_tagged", nothing)


def purging_no_file(patch):
    async def erase_before(*_):
        return True

    patch.setattr(erasure, "erase_before", erase_before)


@pytest.mark.parametrize(
    ("sabotage", "script", "finding"),
    [
        (without_the_last_plan, "delete by a swap", "wrong rows"),
        (without_replaying_into_new_buckets, "change of buckets", "wrong rows"),
        (miscounting, "delete by a swap", "has counted"),
        (forgetting_jobs, "replace", "happened twice"),
        (swapping_without_an_offset, "replace", "ends at"),
        (revising_blindly, "revision through the log", "wrong rows"),
        (answering_before_the_swap, "replace", "is done, and is not in snapshot"),
        (leaving_followers_waiting, "replace", "the follower hangs"),
        (keeping_staged_files, "abandoned replace", "staged files are left"),
        (expiring_tagged_files, "tag", "was deleted while tag-"),
        (purging_no_file, "purge", "a purge has left"),
    ],
)
def test_it_catches_a_job(sabotage, script, finding):
    assert_caught(sabotage, JobHistory, JOB_SCRIPTS[script], finding)
