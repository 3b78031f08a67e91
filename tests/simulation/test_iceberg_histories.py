import re
from dataclasses import replace

import pytest

from rtd.engine import publisher
from rtd.engine.publisher import Publisher
from rtd.engine.running import RunningTable
from rtd.iceberg import publication
from rtd.iceberg.folder import IcebergFolder
from rtd.iceberg.publication import Publication
from rtd.iceberg.snapshots import SnapshotWriter
from rtd.lake.version_set import VersionSet
from tests.simulation.faults import Fault
from tests.simulation.job_history import history_of
from tests.simulation.plan import Plan
from tests.simulation.sabotage import assert_caught
from tests.simulation.sweep import ICEBERG_JOB_SCRIPTS, ICEBERG_SCRIPTS, at_each_step, is_publishing

slow = pytest.mark.iceberg


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=slow) for seed in range(2, 12))])
def test_a_seeded_history_keeps_every_promise_to_icebergs_readers(seed):
    assert history_of(Plan.of(seed).with_iceberg()).play().figures["Iceberg metadata files checked"]


@slow
@pytest.mark.parametrize("seed", range(4))
def test_a_seeded_history_with_jobs_keeps_them_too(seed):
    assert history_of(Plan.with_jobs(seed).with_iceberg()).play().figures["Iceberg metadata files checked"]


@slow
@pytest.mark.parametrize("fault", [Fault.POWER, Fault.LATE])
def test_a_fault_at_each_publishing_write_in_turn_heals(fault):
    plans = at_each_step(
        ICEBERG_SCRIPTS["short"], [fault], lambda step: is_publishing(step) and step.split()[2] in ("write", "create")
    )
    assert plans
    for plan in plans:
        assert history_of(plan).play().world.faults == dict([plan.only_fault])


@slow
def test_a_seed_with_iceberg_replays_exactly():
    plan = Plan.with_jobs(1).with_iceberg()
    assert history_of(plan).play().digest == history_of(plan).play().digest


async def nothing(*_, **__):
    pass


def publishing_before_the_lift(patch):
    patch.setattr(publisher, "is_publishable", lambda _, version: version.snapshot is not None)
    patch.setattr("rtd.iceberg.snapshots.check_buckets", lambda *_: None)


def without_delete_files(patch):
    async def write_none(*_):
        return []

    patch.setattr(SnapshotWriter, "_write_deletes", write_none)


def replying_before_publishing(patch):
    patch.setattr(RunningTable, "published", nothing)


def failing_in_silence(patch):
    patch.setattr(Publisher, "_report", lambda self, error: setattr(self, "_failure", error))


def never_clearing_the_problem(patch):
    report = Publisher._report

    def report_for_ever(self, error):
        report(self, error)
        self._abandoned_attempt = 2**60

    patch.setattr(Publisher, "_report", report_for_ever)


def expiring_what_iceberg_names(patch):
    patch.setattr(Publisher, "expire_snapshots", nothing)


def sweeping_inherited_manifests(patch):
    async def all_older(folder, cache, paths, metadata, survivor):
        return [path for path in paths if int(re.search("[0-9]+", path)[0]) < survivor]

    patch.setattr(publication, "find_unused", all_older)


def without_fence(patch):
    """A daemon that has been deposed takes its successor's metadata for a rollback, and starts the history anew."""
    patch.setattr(VersionSet, "check_current", nothing)


def hinting_at_the_oldest_file(patch):
    update_hint = IcebergFolder.update_hint

    async def update_twice(folder, number):
        await folder.storage.write("metadata/version-hint.text", b"%d" % min(await folder.metadata_numbers()))
        return await update_hint(folder, number)

    patch.setattr(IcebergFolder, "update_hint", update_twice)


def forgetting_tags(patch):
    patch.setattr(Publication, "_publish_tags", nothing)


UPSERTS = Plan(0, "deletion-vectors", requests=4, chores=("commit", "commit", "rest", "commit"), iceberg="v3")
OUTAGES = replace(UPSERTS, fault_rate=0.03, fault_kinds=(Fault.PAUSE,), fault_devices=("store",))
TAKEOVERS = replace(OUTAGES, machines=2, chores=("takeover",) * 3, fault_rate=0.01, iceberg="v2")


@slow
@pytest.mark.parametrize(
    ("sabotage", "plan", "finding"),
    [
        (publishing_before_the_lift, UPSERTS, "Iceberg has wrong rows"),
        (without_delete_files, UPSERTS, "Iceberg has wrong rows"),
        (replying_before_publishing, UPSERTS, "was called committed, and Iceberg lacks it"),
        (failing_in_silence, OUTAGES, "was called committed, and Iceberg lacks it"),
        (never_clearing_the_problem, OUTAGES, "Iceberg does not heal"),
        (expiring_what_iceberg_names, replace(UPSERTS, sweeps=True), "was deleted while Iceberg"),
        (sweeping_inherited_manifests, UPSERTS, "was deleted while Iceberg"),
        (without_fence, TAKEOVERS, "Iceberg has gone back"),
        (hinting_at_the_oldest_file, UPSERTS, "hint has gone back"),
        (forgetting_tags, ICEBERG_JOB_SCRIPTS["tag"], "Iceberg does not agree"),
    ],
)
def test_it_catches_a_publisher(sabotage, plan, finding):
    played = assert_caught(sabotage, history_of, plan, finding)
    history_of(played[-1]).play()  # The same history is sound without the sabotage.
