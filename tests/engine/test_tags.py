"""A running table's tags, by request and automatic. The simulation begins on 2027-01-15, at 08:00 UTC."""

import math
from dataclasses import replace

import anyio
import pytest

from rtd.engine.tags import Tags, keep_tags
from rtd.errors import ConflictError, InvalidInputError, NotFoundError, UnavailableError, UnsupportedError
from rtd.format.tagging import has_tagging
from rtd.lake.expiry import expire
from rtd.realtime.opening import open_view
from rtd.tasks import task_group
from tests.simulation.faults import Fault
from tests.simulation.scenes import EXPIRE_HARD, batch, keyed, lake_rows, lake_table, snapshot_ids, until
from tests.simulation.world import simulated
from tests.support.tables import drain, running, tuples

HOUR = 3600
HOURLY = {"tag.automatic-creation": "process-time", "tag.creation-period": "hourly", "sink.process-time-zone": "UTC"}
A = (1, "a")
B = (2, "b")


@pytest.fixture(autouse=True)
def _without_scheduler(monkeypatch):
    """These tests call `keep_tags` themselves. Those of retention leave it to the scheduler."""
    monkeypatch.setattr("rtd.engine.scheduler._CHORES", ())


async def written(world, options=None):
    table = await keyed(await world.machine().start(), options)
    await table.write(batch(A))
    return table


async def pin(table, as_of):
    return await (await table.running.serving()).pin(as_of=as_of)


async def rows_as_of(table, as_of):
    with await pin(table, as_of) as view:
        async with view.scan() as plan:
            return tuples(await drain(plan))


async def names(table):
    return [tag["name"] for tag in await Tags(table).list()]


async def keep_for(table, seconds):
    with anyio.move_on_after(seconds):
        while True:
            delay_s = await keep_tags(table)
            await anyio.sleep(delay_s)


@simulated
async def test_a_tag_of_now_shows_every_engine_the_acknowledged_rows_and_never_moves(world):
    table = await written(world)
    made = await Tags(table).create("t")
    assert made.pop("created")
    await table.write(batch(B))
    assert await Tags(table).create("t") == made | {"created": False}
    assert await Tags(table).list() == [made]
    assert await rows_as_of(table, "t") == await lake_rows(world, snapshot_id=made["snapshot_id"]) == [A]
    assert [(await Tags(table).delete("t"))["deleted"] for _ in range(2)] == [True, False]


@simulated
async def test_a_repeat_must_agree_with_the_tag(world):
    table = await written(world)
    lift = await table.commit()
    tags = Tags(table)
    assert (await tags.create("t", lift - 1, "1d"))["snapshot_id"] == lift
    assert not (await tags.create("t", lift - 1, "24 h"))["created"]
    for arguments in ({"as_of": 1}, {"retain": "2d"}):
        with pytest.raises(ConflictError, match="delete it first"):
            await tags.create("t", **arguments)


@simulated
async def test_bad_input_changes_nothing(world):
    table = await written(world)
    for arguments in (["12"], ["a/b"], ["t", None, "soon"], ["t", None, 5], ["t", None, "0s"], ["t", ""]):
        with pytest.raises(InvalidInputError):
            await Tags(table).create(*arguments)
    with pytest.raises(InvalidInputError):
        await Tags(table).delete("x/../../snapshot/snapshot-1")
    assert snapshot_ids(world) == [1]
    assert await names(table) == []


@simulated
async def test_a_tag_waits_for_the_lift_that_is_under_way(world):
    table = await written(world)
    async with task_group() as tasks:
        pause = world.inject(Fault.PAUSE, "create.*snapshot-3")
        tasks.start_soon(table.commit)
        await until(lambda: pause.hits)
        assert (await Tags(table).create("t", as_of=2))["snapshot_id"] == 3


@simulated
async def test_expiry_spares_a_snapshot_whose_tag_is_slow_to_land(world):
    table = await written(world, EXPIRE_HARD)
    async with task_group() as tasks:
        pause = world.inject(Fault.PAUSE, "create.*tag-t")
        tasks.start_soon(Tags(table).create, "t")
        await until(lambda: pause.hits)
        await table.truncate()
        await anyio.sleep(1.5)
        assert await expire(table.running.versions)
    await until(lambda: len(snapshot_ids(world)) == 1, step_s=5)
    assert await rows_as_of(table, "t") == [A]


@simulated
async def test_a_tag_whose_reply_is_lost_is_made_once(world):
    table = await written(world)
    world.inject(Fault.LOST_REPLY, "create.*tag-t")
    assert (await Tags(table).create("t", retain="1h"))["created"]


@simulated
async def test_a_tag_has_the_columns_of_its_time_even_if_no_rows_came(world):
    table = await keyed(await world.machine().start())
    await Tags(table).create("empty")
    await table.write(batch(A))
    await Tags(table).create("narrow")
    await table.alter([{"add": {"name": "w", "type": "INT"}}])
    await Tags(table).create("wide")
    await table.write(batch(B))
    assert [await rows_as_of(table, name) for name in ("empty", "narrow", "wide")] == [[], [A], [(*A, None)]]


@simulated
async def test_a_daemon_that_is_not_the_owner_only_reads_tags(world):
    table = await written(world, HOURLY)
    await Tags(table).create("t")
    other = await (await world.machine("b").start()).table("t")
    for change in (Tags(other).create, Tags(other).delete):
        with pytest.raises(ConflictError, match="owned by"):
            await change("t")
    assert await keep_tags(other) < math.inf
    assert await names(other) == ["t"]
    assert await rows_as_of(other, "t") == [A]


async def test_another_process_opens_the_view_of_a_tag_whose_snapshot_has_expired(tmp_path):
    async with running(tmp_path) as engine:
        table = await keyed(engine, {"snapshot.num-retained.min": "1", "snapshot.num-retained.max": "1"})
        await table.write(batch(A))
        made = await Tags(table).create("t")
        await table.truncate()
        await expire(table.running.versions)
        assert made["snapshot_id"] not in [snapshot["id"] for snapshot in await table.snapshots()]
        with await pin(table, "t") as view:
            async with view.scan() as plan:
                exported = await view.export(plan.splits)
            async with open_view("t", exported, None) as opened, opened.scan() as plan:
                assert tuples(await drain(plan)) == [A]


@simulated
async def test_each_period_gets_a_tag_and_a_snapshot_of_its_own_though_the_table_is_idle(world):
    table = await written(world, HOURLY | {"tag.num-retained-max": "3"})
    assert has_tagging(table.schema)
    await Tags(table).create("mine")
    assert await keep_tags(table) == pytest.approx(HOUR, abs=10)
    await table.write(batch(B))
    await keep_for(table, 3.5 * HOUR)
    tags = await Tags(table).list()
    assert [tag["name"] for tag in tags] == ["mine", "2027-01-15 08", "2027-01-15 09", "2027-01-15 10"]
    assert len({tag["snapshot_id"] for tag in tags}) == 4
    assert await rows_as_of(table, "2027-01-15 08") == [A, B]


@simulated
async def test_an_alter_that_keeps_more_tags_holds_for_a_pass_that_is_under_way(world, monkeypatch):
    table = await written(world, HOURLY | {"tag.num-retained-max": "1"})
    await keep_tags(table)
    await anyio.sleep(HOUR)
    commit = table.commit

    async def alter_and_commit():
        await table.alter([{"reset": "tag.num-retained-max"}])
        return await commit()

    monkeypatch.setattr(table, "commit", alter_and_commit)
    await keep_tags(table)
    assert len(await Tags(table).list()) == 2


@pytest.mark.parametrize(("completes", "count"), [("false", 2), ("true", 31)])
@simulated
async def test_missed_periods_are_tagged_only_if_the_options_say(world, completes, count):
    machine = world.machine()
    table = await keyed(await machine.start(), HOURLY | {"tag.automatic-completion": completes})
    await table.write(batch(A))
    await keep_tags(table)
    await machine.stop()
    await anyio.sleep(30 * HOUR)
    table = await (await machine.start()).table("t")
    await keep_for(table, 600)
    tags = await Tags(table).list()
    assert len({tag["snapshot_id"] for tag in tags}) == len(tags) == count
    assert tags[-1]["name"] == "2027-01-16 13"


@simulated
async def test_an_automatic_tag_that_has_expired_is_neither_made_again_nor_read_as_a_time(world):
    daily = {"tag.creation-period": "daily", "tag.default-time-retained": "10 h"}
    table = await written(world, HOURLY | daily)
    await keep_for(table, 9 * HOUR)
    assert await names(table) == ["2027-01-14"]
    await keep_for(table, 2 * HOUR)
    await keep_tags(table)
    assert await names(table) == []
    with pytest.raises(NotFoundError, match="has no tag '2027-01-14'"):
        await rows_as_of(table, "2027-01-14")


@pytest.mark.parametrize(("expires", "left"), [("true", ["kept"]), ("false", ["brief", "kept"])])
@simulated
async def test_a_tag_goes_when_its_time_is_over(world, expires, left):
    table = await written(world, {"tag.time-expire-enabled": expires})
    await Tags(table).create("kept")
    await Tags(table).create("brief", retain="10 min")
    await keep_for(table, 590)
    assert await names(table) == ["brief", "kept"]
    await anyio.sleep(20)
    assert await keep_tags(table) == math.inf
    assert await names(table) == left


@simulated
async def test_a_snapshot_that_cannot_be_committed_fails_only_the_tag(world):
    table = await written(world, HOURLY)
    await anyio.sleep(await keep_tags(table))
    fault = world.inject(Fault.ERROR, "write.*manifest-list", times=None)
    with pytest.raises(UnavailableError):
        await keep_tags(table)
    fault.withdraw()
    await table.write(batch(B))
    await keep_tags(table)
    assert await rows_as_of(table, "2027-01-15 08") == [A, B]


@simulated
async def test_another_engines_watermark_tags_are_reported_and_its_table_stays_writable(world):
    theirs = await lake_table(world)
    options = {**theirs.schema.raw_options, "tag.automatic-creation": "watermark"}
    await theirs.commit_schema(replace(theirs.schema, id=1, raw_options=options))
    table = await (await world.machine().start()).table("t")
    await table.write(batch(A))
    await Tags(table).create("t")
    assert has_tagging(table.schema)
    with pytest.raises(UnsupportedError, match="watermark"):
        await keep_tags(table)
