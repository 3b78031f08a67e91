"""Jobs that meet faults, retries and rivals at their worst moments. The simulation found most of these."""

import anyio
import pytest

from rtd.errors import ConflictError, InvalidInputError, UnavailableError
from rtd.lake.compaction import Compaction
from rtd.tasks import task_group
from tests.simulation.faults import Fault
from tests.simulation.scenes import (
    EXPIRE_HARD,
    FOLDER,
    appending,
    batch,
    keyed,
    keys,
    lake_table,
    numbered,
    rows,
    until,
)
from tests.simulation.world import simulated

MORE_BUCKETS = [{"set": {"option": "bucket", "value": "3"}}]
ONCE = {"producer": "operator", "sequence": 1}


async def filled(machine, make=keyed, options=None):
    table = await make(await machine.start(), options)
    await table.write(numbered(0, 10))
    await table.commit()
    return table


@pytest.mark.parametrize("make", [keyed, appending])
@simulated
async def test_a_late_copy_of_a_delete_that_found_nothing_spares_later_writes(world, make):
    machine = world.machine()
    table = await filled(machine, make)
    async with table.changes() as feed:
        first = await table.jobs.delete_where("k > 100", **ONCE)
        await table.write(batch((200, "later")))
        assert (await anext(aiter(feed)))["k"].to_pylist() == [200]
    table = await (await machine.restart()).table("t")
    again = await table.jobs.delete_where("k > 100", **ONCE)
    assert (again["duplicate"], again["rows"], again["offset"]) == (True, 0, first["offset"])
    assert 200 in await keys(table)
    assert "OVERWRITE" not in [snapshot["kind"] for snapshot in await table.snapshots()]


@simulated
async def test_the_retry_of_a_restore_is_recognised_after_its_tag_has_gone(world):
    table = await filled(world.machine(), options=EXPIRE_HARD)
    await table.tags.create("good")
    await table.write(batch((20, "bad")))
    first = await table.jobs.restore("good", **ONCE)
    await table.tags.delete("good")
    again = await table.jobs.restore("good", **ONCE)
    assert (again["duplicate"], again["offset"]) == (True, first["offset"])


@pytest.mark.parametrize("job", ["delete", "replace"])
@simulated
async def test_a_retry_is_recognised_after_the_column_of_its_condition_has_gone(world, job):
    table = await filled(world.machine())
    work = {
        "delete": lambda **ids: table.jobs.delete_where("v = 'x'", **ids),
        "replace": lambda **ids: table.jobs.replace(batch((1, "x")), "v = 'x'", **ids),
    }[job]
    await work(**ONCE)
    await table.alter([{"add": {"name": "w", "type": "INT"}}, {"drop": "v"}])
    assert (await work(**ONCE))["duplicate"]
    with pytest.raises(InvalidInputError, match="v"):
        await work(producer="operator", sequence=2)


async def replace_in_doubt(world, table, fault, **arguments):
    """A staged replace whose snapshot was sent, and whose call to finish has failed."""
    job = await table.jobs.begin_replace(**arguments)
    await table.jobs.stage(job["id"], batch((50, "new")))
    rule = world.inject(fault, "store create .*snapshot-", times=None)
    blindness = world.inject(Fault.ERROR, f"store read .*snapshot-{await table.commit() + 1}$", times=None, skip=1)
    with pytest.raises(UnavailableError):
        await table.jobs.finish_replace(job["id"])
    return job["id"], lambda: (rule.withdraw(), blindness.withdraw())


@pytest.mark.parametrize(("fault", "state"), [(Fault.LOST_REPLY, "done"), (Fault.ERROR, "cancelled")])
@pytest.mark.parametrize("end", ["cancel", "abandon"])
@simulated
async def test_a_replace_of_unknown_outcome_counts_as_cancelled_only_if_it_has_not_happened(world, fault, state, end):
    table = await filled(world.machine())
    job_id, heal = await replace_in_doubt(world, table, fault, abandon_after_s=100)
    heal()
    await anyio.sleep(40)
    if end == "cancel":
        await table.jobs.cancel(job_id)
    await until(lambda: not table.running.jobs.active, step_s=1)
    assert (await table.jobs.get(job_id))["state"] == state
    assert await keys(table) == ([50] if state == "done" else [*range(10)])


@simulated
async def test_a_cancel_that_cannot_learn_the_outcome_of_a_replace_says_so(world):
    table = await filled(world.machine())
    job_id, _ = await replace_in_doubt(world, table, Fault.LOST_REPLY)
    job = await table.jobs.cancel(job_id)
    assert job["state"] == "failed"
    assert "may or may not" in job["error"]["message"]


@pytest.mark.parametrize("fault", [Fault.POWER, Fault.ERROR])
@simulated
async def test_new_buckets_whose_schema_has_no_file_yet_are_read_and_written_alike(world, fault):
    owner = world.machine()
    table = await filled(owner)
    reader = await (await world.machine("b").start()).table("t")
    assert await keys(reader) == [*range(10)]
    rule = world.inject(fault, "a store create .*schema-1", times=None)
    with pytest.raises(UnavailableError):
        await owner.process.call(lambda _: table.alter(MORE_BUCKETS))
    owner.crash()
    rule.withdraw()
    assert f"{FOLDER}/schema/schema-1" not in world.store.files

    for onlooker in (reader, await (await world.machine("c").start()).table("t")):
        assert (await onlooker.lookup(numbered(0, 10).select(["k"]))).num_rows == 10
        assert await keys(onlooker, where="k = 7") == [7]
        assert onlooker.schema.options.buckets == 3
        with pytest.raises(ConflictError, match="owned"):
            await onlooker.write(batch((1, "theirs")))
    assert f"{FOLDER}/schema/schema-1" not in world.store.files

    table = await (await owner.start()).table("t")
    await table.write(numbered(5, 15, "y"))
    await table.commit()
    assert f"{FOLDER}/schema/schema-1" in world.store.files
    assert await rows(reader) == await rows(table) == [(key, "x" if key < 5 else "y") for key in range(15)]
    assert await table.check() == []


@simulated
async def test_a_refresh_during_a_change_of_buckets_gets_files_and_a_schema_that_agree(world):
    table = await filled(world.machine())
    onlooker = await lake_table(world)
    pause = world.inject(Fault.PAUSE, "^lake store list .*/schema$")
    async with task_group() as tasks:
        tasks.start_soon(onlooker.refresh)
        await until(lambda: pause.hits)
        await table.alter(MORE_BUCKETS)
    assert onlooker.schema.options.buckets == 3
    assert onlooker.write_obstacle() is None


@simulated
async def test_a_drop_ends_the_jobs_of_its_table_and_leaves_none_of_their_files(world):
    machine = world.machine()
    table = await filled(machine)
    job = await table.jobs.begin_replace()
    await table.jobs.stage(job["id"], batch((50, "new")))
    await machine.process.engine.drop_table("t")
    assert (await table.jobs.get(job["id"]))["state"] == "cancelled"
    assert not [path for path in world.store.files if path.startswith(f"{FOLDER}/")]


@simulated
async def test_a_compaction_never_catches_up_with_a_swap(world, monkeypatch):
    rewrite = Compaction.rewrite
    is_waiting = anyio.Event()

    async def until_the_swap_has_landed(work):
        await rewrite(work)
        if work.buckets and not is_waiting.is_set():
            is_waiting.set()
            await until(lambda: b"OVERWRITE" in b"".join(snapshots(world)))
            await anyio.sleep(0.1)

    monkeypatch.setattr(Compaction, "rewrite", until_the_swap_has_landed)
    table = await filled(world.machine(), appending, {"deletion-vectors.enabled": "true"})
    await table.write(numbered(10, 20))
    await table.commit()
    async with task_group() as tasks:
        tasks.start_soon(table.compact)
        await is_waiting.wait()
        world.inject(Fault.PAUSE, "store write .*LATEST")
        await table.jobs.delete_where("k < 5")
    assert await keys(table) == [*range(5, 20)]


def snapshots(world):
    return [data for path, data in world.store.files.items() if "/snapshot-" in path]
