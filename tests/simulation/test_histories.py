import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from rtd.engine import running
from rtd.engine.ownership import Owned
from rtd.lake import expiry
from rtd.lake.versions import VersionSet
from tests.simulation.disk import FakeDisk, FakeFile
from tests.simulation.faults import Fault
from tests.simulation.history import History, Plan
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
        f"from tests.simulation.history import *\nfor seed in {seeds}: print(History(Plan.of(seed)).play().digest)"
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

    patch.setattr(VersionSet, "_publish", publish)


def without_deduplication(patch):
    patch.setattr("rtd.engine.pipeline._Group._duplicate", lambda *_: None)


def with_greedy_expiry(patch):
    patch.setattr(expiry, "_removed_by", expiry._needed_by)


CRASHES = Plan(0, "append", chores=("power", "power"), requests=3, fault_rate=0.02, fault_kinds=(Fault.POWER,))
TAKEOVERS = Plan(0, "append", machines=2, producers=3, requests=4, chores=("takeover",) * 3)


@pytest.mark.parametrize(
    ("sabotage", "plan", "finding"),
    [
        (without_fsync, CRASHES, "lost"),
        (without_folder_sync, CRASHES, "lost"),
        (without_fence, TAKEOVERS, "lost|doubled"),
        (without_conditional_create, TAKEOVERS, "lost|overwritten"),
        (without_deduplication, replace(CRASHES, kind="sum"), "doubled"),
        (with_greedy_expiry, replace(CRASHES, chores=("commit", "rest", "kill"), fault_rate=0), "was deleted while"),
    ],
)
def test_it_catches_an_engine(sabotage, plan, finding, monkeypatch):
    def play_seeds():
        for seed in range(20):
            history = History(replace(plan, seed=seed))
            played.append(history.plan)
            try:
                history.play()
            except AssertionError as error:  # A broken engine fails in other ways too, and those do not count.
                if re.search(finding, str(error)):
                    raise

    played = []
    with monkeypatch.context() as patch:
        sabotage(patch)
        with pytest.raises(AssertionError, match=finding):
            play_seeds()
    for seeded in played:
        History(seeded).play()  # The same history is sound without the sabotage.
