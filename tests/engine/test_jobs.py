"""What callers, followers and readers see of the jobs that change a whole table."""

import anyio
import pytest

from rtd.engine.jobs import JOBS_MAX, Job
from rtd.errors import ConflictError, InvalidInputError, NotFoundError, OverloadedError
from rtd.staging.copying import Copier
from rtd.tasks import task_group
from tests.simulation.scenes import EXPIRE_HARD, FOLDER, appending, batch, keyed, keys, numbered, rows, until
from tests.simulation.world import simulated
from tests.support.tables import create, drain, tuples

MORE_BUCKETS = [{"set": {"option": "bucket", "value": "3"}}]


def data_files(world):
    return {path for path in world.store.files if path.startswith(FOLDER) and path.endswith(".parquet")}


async def kinds_after(table, snapshot_id):
    return [snapshot["kind"] for snapshot in await table.snapshots() if snapshot["id"] > snapshot_id]


async def filled(world, make=keyed, options=None, **settings):
    table = await make(await world.machine().start(**settings), options)
    await table.write(numbered(0, 10))
    await table.commit()
    return table


@simulated
async def test_a_follower_gets_each_deleted_key_and_goes_on_through_a_change_of_buckets(world):
    table = await filled(world)
    before = await table.commit()
    async with table.changes() as feed:
        done = await table.jobs.delete_where("k >= 8")
        assert await kinds_after(table, before) == ["APPEND", "COMPACT"]
        await table.alter(MORE_BUCKETS)
        await table.write(batch((20, "new")))
        seen = []
        async for changes in feed:
            seen += zip(changes["_kind"].to_pylist(), changes["k"].to_pylist(), strict=True)
            if len(seen) >= 3:
                break
    assert seen == [("-D", 8), ("-D", 9), ("+I", 20)]
    assert (done["rows"], done["offset"]) == (2, 12)


@simulated
async def test_a_follower_is_told_of_a_replace(world):
    table = await filled(world)
    async with table.changes() as feed:
        await table.jobs.replace(batch((1, "new")))
        with pytest.raises(ConflictError, match=r"replaced.*follow again"):
            await anext(aiter(feed))


@simulated
async def test_a_delete_of_more_keys_than_a_request_holds_is_an_overwrite(world):
    table = await keyed(await world.machine().start(memory_bytes=16 * 2**20))
    for start in range(0, 80_000, 20_000):
        await table.write(numbered(start, start + 20_000))
    before = await table.commit()
    assert (await table.jobs.delete_where("k >= 5"))["rows"] == 79_995
    assert "OVERWRITE" in await kinds_after(table, before)
    assert await keys(table, committed=True) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("options", "count"), [({}, 2), ({"deletion-vectors.enabled": "false"}, None)])
@simulated
async def test_dropping_a_partition_reads_no_file(world, options, count):
    table = await create(await world.machine().start(), {"k": "BIGINT", "v": "STRING"}, ["v", "k"], ["v"], options)
    for _ in range(2):
        await table.write(batch((1, "old"), (2, "old"), (3, "new")))
        await table.commit()
    for path in data_files(world):
        if "v=old" in path:
            del world.store.files[path]
    del world.steps[:]
    assert (await table.jobs.delete_where("v = 'old'"))["rows"] == count
    assert not [step for step in world.steps if "v=old" in step]
    assert await rows(table) == [(3, "new")]


@simulated
async def test_a_delete_that_matches_nothing_makes_no_snapshot(world):
    table = await filled(world, appending)
    before = await table.commit()
    assert (await table.jobs.delete_where("k > 100"))["rows"] == 0
    assert await table.commit() == before


@simulated
async def test_a_delete_keeps_the_order_of_an_append_table(world):
    table = await filled(world, appending)
    await table.write(batch((3, "later"), (-1, "later")))
    await table.jobs.delete_where("k between 2 and 8")
    await table.jobs.replace(batch((50, "new")), "k >= 9")
    async with table.scan() as plan:
        assert (await drain(plan))["k"].to_pylist() == [0, 1, -1, 50]


@pytest.mark.parametrize("where", ["", "  ", "nothing > 1", "k >", None])
@simulated
async def test_a_bad_condition_starts_no_job(world, where):
    table = await filled(world)
    with pytest.raises(InvalidInputError):
        await table.jobs.delete_where(where)
    assert await table.jobs.list() == []


@pytest.mark.parametrize("make", [keyed, appending])
@simulated
async def test_a_retried_delete_spares_later_rows_even_after_a_restart(world, make):
    machine = world.machine()
    table = await make(await machine.start())
    await table.write(numbered(0, 10))
    first = await table.jobs.delete_where("k < 3", producer="cleaner", sequence=1)
    await table.write(batch((1, "later")))
    table = await (await machine.restart()).table("t")
    again = await table.jobs.delete_where("k < 3", producer="cleaner", sequence=1)
    assert (again["rows"], again["offset"], again["duplicate"]) == (3, first["offset"], True)
    assert (1, "later") in await rows(table)


@simulated
async def test_a_retried_delete_names_a_snapshot_that_has_it(world):
    table = await filled(world)
    # This is what a delete leaves whose reply was lost before its commit.
    await table.write(batch((1, None)).select(["k"]), delete=True, producer="cleaner", sequence=1)
    again = await table.jobs.delete_where("k = 1", producer="cleaner", sequence=1)
    assert again["duplicate"]
    assert 1 not in await keys(table, as_of=again["snapshot_id"])


@simulated
async def test_a_staged_replace_shows_nothing_until_it_ends_and_takes_each_part_once(world):
    machine = world.machine()
    table = await keyed(await machine.start())
    await table.write(numbered(0, 4))
    job = (await table.jobs.begin_replace("k >= 2"))["id"]
    for _ in range(2):
        reply = await table.jobs.stage(job, batch((7, "new")), producer="p", sequence=0)
    assert reply["duplicate"]
    with pytest.raises(InvalidInputError, match="row 2 does not meet the condition k >= 2"):
        await table.jobs.stage(job, batch((8, "new"), (1, "new")))
    await table.write(batch((0, "during"), (9, "during")))
    assert await keys(table) == [0, 1, 2, 3, 9]
    with pytest.raises(InvalidInputError, match="1 rows are staged, and not 2"):
        await table.jobs.finish_replace(job, 2)
    done = await table.jobs.finish_replace(job, 1)
    await table.write(batch((5, "after")))
    assert await table.jobs.finish_replace(job, 1) == done
    table = await (await machine.restart()).table("t")
    assert (await table.jobs.finish_replace(job, 1))["duplicate"]
    assert await rows(table) == [(0, "during"), (1, "x"), (5, "after"), (7, "new")]
    await table.write(batch((6, "named")), producer="loader", sequence=0)
    for unknown in ("0" * 32, "loader"):
        with pytest.raises(NotFoundError):
            await table.jobs.finish_replace(unknown)


@simulated
async def test_new_rows_that_merge_out_of_the_condition_are_refused(world):
    options = {"merge-engine": "aggregation", "fields.v.aggregate-function": "listagg"}
    table = await filled(world, options=options)
    with pytest.raises(InvalidInputError, match="merge into a row"):
        await table.jobs.replace(batch((1, "x"), (1, "x")), "v = 'x'")
    assert await table.count() == 10


@pytest.mark.parametrize("ending", ["cancel", "silence", "stop"])
@simulated
async def test_an_abandoned_staging_leaves_no_file(world, ending):
    machine = world.machine()
    table = await keyed(await machine.start())
    job = (await table.jobs.begin_replace(abandon_after_s=60))["id"]
    await table.jobs.stage(job, numbered(0, 10))
    assert data_files(world)
    if ending == "cancel":
        await table.jobs.cancel(job)
    elif ending == "silence":
        await anyio.sleep(61)
        with pytest.raises(ConflictError, match="abandoned"):
            await table.jobs.finish_replace(job)
    else:
        await machine.stop()
    assert (await table.jobs.get(job))["state"] == "cancelled"
    assert not data_files(world)


@simulated
async def test_a_staging_outlasts_the_sweep_for_orphans_and_stands_in_the_way_of_a_purge(world):
    table = await filled(world)
    job = (await table.jobs.begin_replace(abandon_after_s=4 * 86400))["id"]
    await table.jobs.stage(job, batch((1, "new")))
    with pytest.raises(ConflictError, match=job):
        await table.jobs.purge()
    await anyio.sleep(3 * 86400)
    await table.jobs.finish_replace(job)
    assert await table.check() == []
    assert await rows(table) == [(1, "new")]


@pytest.mark.parametrize("changes", [MORE_BUCKETS, [{"drop": "v"}, {"add": {"name": "v", "type": "STRING"}}]])
@simulated
async def test_a_staging_whose_premises_have_changed_fails(world, changes):
    table = await filled(world)
    job = (await table.jobs.begin_replace("v = 'x'"))["id"]
    await table.jobs.stage(job, batch((1, "x")))
    await table.alter(changes)
    with pytest.raises(ConflictError, match=r"buckets has changed|'v' has been altered"):
        await table.jobs.finish_replace(job)
    assert await table.count() == 10


@simulated
async def test_a_long_job_shows_its_progress_and_can_be_cancelled_while_writes_go_on(world, monkeypatch):
    table = await filled(world)
    files = data_files(world)
    copy = Copier.copy

    async def slow_copy(*arguments):
        await copy(*arguments)
        await anyio.sleep_forever()

    monkeypatch.setattr(Copier, "copy", slow_copy)

    async def alter():
        with pytest.raises(ConflictError, match="cancelled"):
            await table.alter(MORE_BUCKETS)

    async with task_group() as tasks:
        tasks.start_soon(alter)
        await until(lambda: data_files(world) != files)
        await table.write(batch((20, "during")))
        (job,) = (await table.describe())["jobs"]
        assert (job["kind"], job["state"], job["done"], job["total"]) == ("rebucket", "running", 10, 10)
        assert (await table.jobs.cancel(job["id"]))["state"] == "cancelled"
    assert data_files(world) == files
    assert table.schema.options.buckets == 1


@simulated
async def test_a_part_whose_caller_leaves_before_its_turn_is_not_staged(world):
    table = await filled(world)
    job = (await table.jobs.begin_replace())["id"]
    async with table.running.jobs.turn(Job("other", "delete", 0)):
        with anyio.move_on_after(1):
            await table.jobs.stage(job, batch((1, "withdrawn")))
    await table.jobs.stage(job, batch((2, "new")))
    await table.jobs.finish_replace(job)
    assert await rows(table) == [(2, "new")]


@simulated
async def test_a_second_call_to_finish_does_not_show_the_error_of_the_first(world):
    table = await filled(world)
    job = (await table.jobs.begin_replace())["id"]
    with pytest.raises(InvalidInputError):
        await table.jobs.finish_replace(job, 1)
    assert (await table.jobs.finish_replace(job, 0, wait=False))["error"] is None


@simulated
async def test_jobs_have_a_limit(world):
    table = await filled(world)
    for _ in range(JOBS_MAX):
        await table.jobs.begin_replace()
    with pytest.raises(OverloadedError, match="jobs under way"):
        await table.jobs.delete_where("k = 1")


@simulated
async def test_a_scan_keeps_its_rows_through_every_job(world):
    table = await filled(world, options=EXPIRE_HARD)
    async with table.scan() as plan:
        await table.jobs.delete_where("k = 1")
        await table.alter(MORE_BUCKETS)
        await table.jobs.replace(batch((1, "new")))
        await anyio.sleep(200)
        assert sorted(tuples(await drain(plan))) == [(key, "x") for key in range(10)]


@simulated
async def test_memory_does_not_go_on_top_of_a_snapshot_with_other_buckets(world):
    table = await filled(world)
    earlier = await table.commit()
    await table.alter(MORE_BUCKETS)
    await table.write(numbered(0, 10, "y"))
    with pytest.raises(ConflictError, match="number of buckets"):
        await rows(table, snapshot=earlier)


@simulated
async def test_restored_files_outlast_the_expiry_of_the_snapshot_that_dropped_them(world):
    table = await filled(world, options=EXPIRE_HARD)
    await table.jobs.delete_where("k = 0")
    await table.tags.create("good")
    await table.jobs.replace(batch((1, "bad")))
    await table.alter([{"rename": {"from": "v", "to": "w"}}, {"add": {"name": "v", "type": "INT"}}])
    await table.jobs.restore("good")
    await table.tags.delete("good")
    await anyio.sleep(3 * 86400)
    assert await table.check() == []
    assert await rows(table) == [(key, "x", None) for key in range(1, 10)]
