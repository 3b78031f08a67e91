import os
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace

import anyio
import pytest

from rtd.engine import running
from rtd.engine.committer import Committer
from rtd.engine.ownership import Owned
from rtd.engine.session import TableSession
from rtd.engine.upkeep import Upkeep
from rtd.engine.watcher import Watcher
from rtd.errors import UnavailableError
from rtd.lake import expiry
from rtd.lake.version_set import VersionSet
from rtd.wal import Log
from tests.simulation.disk import FakeDisk, FakeFile
from tests.simulation.faults import Fault
from tests.simulation.history import History
from tests.simulation.plan import Plan
from tests.simulation.sabotage import assert_caught
from tests.simulation.sweep import SCRIPTS, at_each_step
from tests.support.prerequisites import ROOT


@pytest.mark.parametrize("seed", range(24))
def test_a_seeded_history_keeps_every_promise(seed):
    History(Plan.of(seed)).play()


def changes_something(step):
    return step.split()[2] not in ("read", "list", "size")


@pytest.mark.parametrize("fault", [Fault.POWER, Fault.LOST_REPLY])
def test_a_fault_at_each_change_in_turn_loses_nothing(fault):
    for plan in at_each_step(SCRIPTS["short"], [fault], changes_something):
        assert History(plan).play().world.faults == dict([plan.only_fault])


def test_a_seed_replays_exactly_even_in_another_process():
    seeds = [seed for seed in range(40) if Plan.of(seed).machines == 2 and Plan.of(seed).fault_rate >= 0.02][:3]
    program = (
        "from tests.simulation.history import History\nfrom tests.simulation.plan import Plan\n"
        f"for seed in {seeds}: print(History(Plan.of(seed)).play().digest)"
    )
    env = os.environ | {"PYTHONHASHSEED": "1"}
    elsewhere = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=env, capture_output=True, check=True)
    digests = [History(Plan.of(seed)).play().digest for seed in seeds]
    assert elsewhere.stdout.decode().split() == digests
    assert len(set(digests)) == 3


def without_fsync(patch):
    sync = FakeFile.sync
    patch.setattr(FakeFile, "sync", lambda file: None if file.path.suffix == ".log" else sync(file))


def without_folder_sync(patch):
    sync = FakeDisk.sync_folder
    patch.setattr(FakeDisk, "sync_folder", lambda disk, path: None if "-" in path.name else sync(disk, path))


def without_fence(patch):
    """A daemon writes to a table that another one owns, and each trusts its own log."""
    resume = running.resume
    held = {}

    async def resume_own_log(versions, logs, claimant):
        ownership = held.get(claimant) or await resume(versions, logs, claimant)
        if isinstance(ownership, Owned):
            held[claimant] = ownership
        return ownership

    patch.setattr(VersionSet, "_check_fence", lambda *_: None)
    patch.setattr(running, "resume", resume_own_log)


def without_conditional_create(patch):
    async def publish(_, table, base, successor):
        await table.storage.write(f"snapshot/snapshot-{successor.id}", successor.snapshot.encode())

    patch.setattr(VersionSet, "_create_snapshot", publish)


def without_deduplication(patch):
    patch.setattr("rtd.engine.pipeline._WriteGroup._duplicate", lambda *_: None)


def with_greedy_expiry(patch):
    patch.setattr(expiry, "_removed_by", expiry._needed_by)


def acknowledging_before_its_own_sync(patch):
    """Each record is synced, but only when the next one is written."""
    write = FakeFile.write
    sync = FakeFile.sync

    def sync_and_write(file, *arguments):
        sync(file)
        write(file, *arguments)

    without_fsync(patch)
    patch.setattr(FakeFile, "write", sync_and_write)


def without_syncing_the_replayed_tail(patch):
    patch.setattr(Log, "_rewrite_tail", lambda *_: None)


def restarting_after_a_failed_poll(patch):
    """An owner that cannot see the store loads the table again, and so refuses requests until the store is back."""
    finish = Watcher._finish

    def finish_or_fail(watcher, polled_at, error):
        finish(watcher, polled_at, error)
        if error:
            raise error

    patch.setattr(Watcher, "_finish", finish_or_fail)


def refusing_reads_on_a_full_disk(patch):
    pin = TableSession.pin

    async def pin_unless_full(session, *arguments):
        if session.stages and session.stages.pipeline.is_disk_full:
            raise UnavailableError("the disk is full")
        return await pin(session, *arguments)

    patch.setattr(TableSession, "pin", pin_unless_full)


def committing_before_serving(patch):
    recover = TableSession.recover

    async def recover_and_commit(session, *arguments, **keywords):
        fault = await recover(session, *arguments, **keywords)
        if session.stages:
            await session.stages.committer.commit()
        return fault

    patch.setattr(TableSession, "recover", recover_and_commit)


def with_one_commit_at_a_time(patch):
    """A table whose commit is stuck holds up those of all others."""
    commit = Committer.commit
    locks = defaultdict(anyio.Lock)

    async def commit_in_turn(committer):
        async with locks[committer._shared.runtime]:
            await commit(committer)

    patch.setattr(Committer, "commit", commit_in_turn)


def sweeping_beside_a_commit(patch):
    async def sweep(upkeep):
        await expiry.remove_orphans(upkeep._versions, await expiry.old_files(upkeep._versions.files))
        return 1

    patch.setattr(Upkeep, "_remove_orphans", sweep)


def without_sweeping(patch):
    patch.setattr(expiry, "_is_collectable", lambda _: False)


def failing_small_writes_together(patch):
    patch.setattr("rtd.engine.pipeline.InvalidInputError", ())


CRASHES = Plan(0, "append", chores=("power", "power"), requests=3, fault_rate=0.02, fault_kinds=(Fault.POWER,))
TAKEOVERS = Plan(0, "append", machines=2, producers=3, requests=4, chores=("takeover",) * 3)
RESTARTS = Plan(0, "append", producers=3, requests=4, chores=("read-only restart",) * 2)
OUTAGES = Plan(0, "append", requests=4, fault_rate=0.05, fault_kinds=(Fault.OUTAGE,), fault_devices=("store",))


@pytest.mark.parametrize(
    ("sabotage", "plan", "finding"),
    [
        (without_fsync, CRASHES, "lost"),
        (without_folder_sync, CRASHES, "lost"),
        (without_fence, TAKEOVERS, "lost|doubled"),
        (without_conditional_create, TAKEOVERS, "lost|overwritten"),
        (without_deduplication, replace(CRASHES, kind="sum"), "doubled"),
        (with_greedy_expiry, replace(CRASHES, chores=("commit", "rest", "kill"), fault_rate=0), "was deleted while"),
        (acknowledging_before_its_own_sync, CRASHES, "lost"),
        (without_syncing_the_replayed_tail, RESTARTS, "lost"),
        (restarting_after_a_failed_poll, replace(OUTAGES, producers=1, requests=12), "out of service"),
        (refusing_reads_on_a_full_disk, replace(OUTAGES, fault_devices=("disk",)), "out of service: a read"),
        (committing_before_serving, RESTARTS, "out of service after a restart"),
        (with_one_commit_at_a_time, replace(OUTAGES, has_neighbour=True), "out of service: a commit of u"),
        (sweeping_beside_a_commit, replace(OUTAGES, sweeps=True, fault_kinds=(Fault.PAUSE,)), "names the missing file"),
        (without_sweeping, Plan(0, "append", sweeps=True), "orphans are left"),
        (failing_small_writes_together, Plan(0, "sum", chores=("burst",)), "null is not allowed"),
    ],
)
def test_it_catches_an_engine(sabotage, plan, finding):
    for seeded in assert_caught(sabotage, History, plan, finding):
        History(seeded).play()  # The same history is sound without the sabotage.
