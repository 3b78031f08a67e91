"""Old partitions and rows go by themselves, whether or not anyone uses the table."""

import json
from dataclasses import replace
from datetime import datetime

import anyio
import pyarrow as pa
import pytest

from rtd.engine.tags import Tags
from rtd.format.definition import TableDefinition
from tests.engine.test_idle_tables import HOUR, until_closed
from tests.format.test_alteration import setting
from tests.simulation.clock import now_ms
from tests.simulation.faults import Fault
from tests.simulation.scenes import FOLDER, keys, snapshot_ids, staged_rows, until
from tests.simulation.world import simulated
from tests.support.tables import create, definition

DAY = 24 * HOUR
COLUMNS = {"k": "BIGINT", "p": "STRING"}
TWO_DAYS = {"partition.expiration-time": "2 d"}
BY_UPDATES = {"partition.expiration-time": "3 h", "partition.expiration-strategy": "update-time"}


def ago(seconds):
    return datetime.fromtimestamp(now_ms() // 1000 - seconds).isoformat(" ")


def rows_in(*partitions, first=0):
    return pa.record_batch({"k": range(first, first + len(partitions)), "p": partitions})


async def partitioned(engine, options, *partitions, key=("k", "p")):
    table = await create(engine, COLUMNS, key, ["p"], options)
    await table.commit_write(await table.write(rows_in(*partitions)))
    return table


async def timed(engine, lifetime, *ages_s, options=None):
    options = {"record-level.expire-time": lifetime, "record-level.time-field": "t", "bucket": "1", **(options or {})}
    table = await create(engine, {"k": "BIGINT", "t": "BIGINT"}, ["k"], options=options)
    await table.commit_write(await table.write(aged(*ages_s)))
    return table


def aged(*ages_s):
    times = [None if age is None else now_ms() - 1000 * age for age in ages_s]
    return pa.record_batch({"k": range(len(times)), "t": times})


def kinds(world):
    files = (world.store.files[f"{FOLDER}/snapshot/snapshot-{number}"] for number in snapshot_ids(world))
    return [json.loads(file)["commitKind"] for file in files]


@pytest.mark.parametrize("key", [(), ("k", "p")])
@simulated
async def test_a_closed_table_is_opened_when_a_partition_is_due_and_not_before(world, key):
    engine = await world.machine().start()
    table = await partitioned(engine, TWO_DAYS, ago(3 * DAY), ago(2 * DAY - 6 * HOUR), ago(0), key=key)
    await anyio.sleep(10)
    assert await keys(table) == [1, 2]
    assert kinds(world)[-1] == "OVERWRITE"

    await anyio.sleep(2 * HOUR)
    requests = world.store.requests
    await anyio.sleep(3.9 * HOUR)
    assert (world.store.requests, engine.statistics()) == (requests, [])
    await anyio.sleep(HOUR)
    assert kinds(world).count("OVERWRITE") == 2
    assert world.store.requests - requests <= 60
    await until_closed(engine)
    assert await keys(table) == [2]


@simulated
async def test_an_alter_is_followed_at_once_and_a_check_drops_no_more_than_its_limit(world):
    engine = await world.machine().start()
    table = await partitioned(engine, {}, "2020-01-03", "2020-01-01", "2020-01-02")
    await table.alter([setting("partition.expiration-time", "2 d"), setting("partition.expiration-max-num", "2")])
    await anyio.sleep(10)
    assert await keys(table) == [0]
    await table.alter([{"reset": "partition.expiration-time"}])
    await anyio.sleep(2 * HOUR)
    assert await keys(table) == [0]


@simulated
async def test_a_partition_without_a_time_is_kept_and_shown(world):
    engine = await world.machine().start()
    table = await partitioned(engine, TWO_DAYS, "latest", None, "2020-01-01", key=())
    await anyio.sleep(10)
    assert await keys(table) == [0, 1]
    assert "no time can be read from partition p=latest," in engine.problems()["default.t"]
    await table.alter([{"reset": "partition.expiration-time"}])
    await anyio.sleep(10)
    assert engine.problems() == {}


@simulated
async def test_an_uncommitted_write_saves_a_partition_that_goes_by_its_updates(world):
    engine = await world.machine(commit_interval_s=DAY).start()
    table = await partitioned(engine, BY_UPDATES, "a", "b")
    await anyio.sleep(2.9 * HOUR)
    await table.write(rows_in("b", first=2))
    await anyio.sleep(HOUR)
    assert await keys(table) == [1, 2]


@simulated
async def test_a_file_that_java_has_dated_by_its_local_time_does_not_age_its_partition(world, monkeypatch):
    engine = await world.machine().start()
    with monkeypatch.context() as patch:
        patch.setattr(engine.runtime, "now_ms", lambda: now_ms() - 8000 * HOUR)
        table = await partitioned(engine, {}, "a", key=())
    monkeypatch.setattr(engine.runtime, "steady_ms", now_ms)
    await table.alter([setting(key, value) for key, value in BY_UPDATES.items()])
    await anyio.sleep(2.9 * HOUR)
    assert await keys(table) == [0]
    await anyio.sleep(1.2 * HOUR)
    assert await keys(table) == []


@simulated
async def test_a_compaction_that_dates_a_file_by_an_old_delete_does_not_age_its_partition(world):
    engine = await world.machine().start()
    options = {**BY_UPDATES, "sequence.field": "s", "bucket": "1", "num-sorted-run.compaction-trigger": "2"}
    table = await create(engine, {**COLUMNS, "s": "INT"}, ["k", "p"], ["p"], options)
    await table.commit_write(await table.write(pa.record_batch({"k": [0], "p": ["a"], "s": [1]}), delete=True))
    await anyio.sleep(2.5 * HOUR)
    for key in (1, 2):
        await table.commit_write(await table.write(pa.record_batch({"k": [key], "p": ["a"], "s": [1]})))
    await anyio.sleep(2 * HOUR)
    (bucket,) = table.running.versions.version.buckets.values()
    assert max(file.created_ms for file in bucket.files) < now_ms() - 3000 * HOUR
    assert await keys(table) == [1, 2]
    await anyio.sleep(2.5 * HOUR)
    assert await keys(table) == []


@pytest.mark.parametrize("options", [{}, {"deletion-vectors.enabled": "false"}])
@simulated
async def test_rows_go_when_they_are_due_and_a_table_without_more_closes(world, options):
    engine = await world.machine().start()
    table = await timed(engine, "5 h", 6 * HOUR, 3 * HOUR, None, -9 * DAY, options=options)
    await anyio.sleep(10)
    assert await keys(table) == [1, 2, 3]
    assert "OVERWRITE" not in kinds(world)
    await anyio.sleep(1.9 * HOUR)
    assert await keys(table) == [1, 2, 3]
    await anyio.sleep(2 * HOUR)
    requests = world.store.requests
    await anyio.sleep(12 * HOUR)
    assert (world.store.requests, engine.statistics()) == (requests, [])
    assert await keys(table) == [2, 3]


@simulated
async def test_a_row_that_was_renewed_brings_about_no_job(world):
    engine = await world.machine(commit_interval_s=DAY).start()
    table = await timed(engine, "1 h", HOUR - 60, 0)
    await table.write(aged(0))
    snapshots = snapshot_ids(world)
    await anyio.sleep(0.9 * HOUR)
    assert (await keys(table), snapshot_ids(world)[-1]) == ([0, 1], snapshots[-1])


@pytest.mark.parametrize(
    ("key", "value"), [("record-level.expire-time", "9 h"), ("partition.expiration-time", "9 d")], ids=["rows", "days"]
)
@pytest.mark.parametrize("resets", [False, True])
@simulated
async def test_an_expiry_that_waits_for_its_turn_goes_by_an_alter_that_comes_just_before(world, key, value, resets):
    engine = await world.machine().start()
    if key in TWO_DAYS:
        table = await partitioned(engine, TWO_DAYS, ago(2 * DAY - 60))
    else:
        table = await timed(engine, "1 h", HOUR - 60)
    jobs = table.running.jobs

    async def alter_at_the_last_moment(job):
        async with jobs.turn(job):
            await until(lambda: len(jobs.active) == 2, 2 * HOUR, 5)
            await table.alter([{"reset": key} if resets else setting(key, value)])

    await jobs.start("rebucket", alter_at_the_last_moment).outcome()
    await anyio.sleep(HOUR)
    assert (await keys(table), engine.problems()) == ([0], {})


@pytest.mark.parametrize("commit_interval_s", [1, DAY])
@simulated
async def test_a_lifetime_of_seconds_is_kept_to_within_seconds(world, commit_interval_s):
    engine = await world.machine(commit_interval_s=commit_interval_s).start()
    options = {"partition.expiration-time": "3 s", "partition.expiration-check-interval": "1 s"}
    by_partition = await create(engine, COLUMNS, (), ["p"], options, name="partitions")
    by_row = await timed(engine, "3 s", None)
    for _ in range(3):
        await by_partition.write(rows_in(ago(0)))
        await by_row.write(aged(None, 0))
        await anyio.sleep(9)
        assert (await keys(by_partition), await keys(by_row)) == ([], [0])


@simulated
async def test_removals_of_rows_are_prompt_at_first_and_rare_later(world):
    table = await timed(await world.machine().start(), "30 d", 0)
    for _ in range(2):
        await table.commit_write(await table.write(aged(0, 31 * DAY)))
        await anyio.sleep(10)
        assert await keys(table) == [0]
    for _ in range(60):
        await table.commit_write(await table.write(aged(0, 31 * DAY)))
        await anyio.sleep(60)
    assert len(await table.jobs.list()) <= 10


@simulated
async def test_a_clock_that_is_briefly_wrong_expires_nothing(world, monkeypatch):
    engine = await world.machine().start()
    table = await partitioned(engine, TWO_DAYS, ago(0))
    await anyio.sleep(10)
    monkeypatch.setattr(engine.runtime, "now_ms", lambda: now_ms() + 365_000 * DAY)
    await table.commit_write(await table.write(rows_in(ago(0), first=1)))
    await anyio.sleep(3 * HOUR)
    assert await keys(table) == [0, 1]


@pytest.mark.parametrize("is_clean", [True, False])
@simulated
async def test_a_restart_finds_the_tables_that_nobody_touches_and_opens_no_other(world, is_clean):
    machine = world.machine()
    engine = await machine.start()
    await partitioned(engine, TWO_DAYS, ago(2 * DAY - 3 * HOUR), ago(0))
    await (await create(engine, COLUMNS, name="plain")).write(rows_in("a"))
    await machine.stop() if is_clean else machine.crash()
    engine = await machine.start()
    await anyio.sleep(60)
    assert len(engine.statistics()) == (1 if is_clean else 2)
    await until_closed(engine)
    await anyio.sleep(3 * HOUR)
    assert "OVERWRITE" in kinds(world)
    assert await keys(await engine.table("t")) == [1]


async def foreign(world, options, *partitions):
    """Another engine's table, which may have options that rtd would refuse."""
    catalog = world.catalog("spark")
    await catalog.create("t", TableDefinition.from_json(definition(COLUMNS, partition_by=["p"])))
    table = await catalog.open("t")
    await table.commit_schema(replace(table.schema, id=1, raw_options={**table.schema.raw_options, **options}))
    await table.commit(table.version, await staged_rows(table, rows_in(*partitions)))


@pytest.mark.parametrize("had_namesake", [False, True])
@simulated
async def test_a_table_that_was_only_read_is_left_alone_until_it_is_written(world, had_namesake):
    machine = world.machine()
    if had_namesake:
        await partitioned(await machine.start(), {}, "a")
        await machine.stop()
        world.store.files.clear()
    await foreign(world, TWO_DAYS, "2020-01-01")
    engine = await machine.start()
    table = await engine.table("t")
    await anyio.sleep(2 * DAY)
    assert (await keys(table), snapshot_ids(world)) == ([0], [1])
    await table.commit_write(await table.write(rows_in(ago(0), first=1)))
    await anyio.sleep(10)
    assert await keys(table) == [1]


@pytest.mark.parametrize("is_released", [False, True])
@simulated
async def test_a_table_that_another_daemon_owns_is_left_to_it(world, is_released):
    first = world.machine()
    engine = await first.start()
    await partitioned(engine, TWO_DAYS, ago(2 * DAY - 2 * HOUR))
    if is_released:
        await first.stop()
        engine = await first.start()
    await anyio.sleep(60)
    second = world.machine("b")
    await (await (await second.start()).table("t")).takeover()
    second.crash()
    latest = snapshot_ids(world)[-1]
    await anyio.sleep(5 * HOUR)
    assert (snapshot_ids(world)[-1], engine.problems()) == (latest, {})


@simulated
async def test_the_wrong_options_of_another_engine_are_shown_and_stop_no_write(world):
    await foreign(world, {**TWO_DAYS, "partition.timestamp-formatter": "yyyy-ww"}, "2020-01-01")
    engine = await world.machine().start()
    table = await engine.table("t")
    await table.commit_write(await table.write(rows_in(ago(0), first=1)))
    await anyio.sleep(10)
    assert "option partition.timestamp-formatter" in engine.problems()["default.t"]
    await table.alter([{"reset": "partition.timestamp-formatter"}])
    await anyio.sleep(10)
    assert (await keys(table), engine.problems()) == ([1], {})


@simulated
async def test_an_expiry_that_fails_is_shown_and_tried_again(world):
    engine = await world.machine().start()
    table = await partitioned(engine, TWO_DAYS, ago(2 * DAY - 2 * HOUR))
    await anyio.sleep(HOUR)
    rule = world.inject(Fault.ERROR, "store (create|write) .*manifest", times=None)
    await until(lambda: "partition expiry failed" in engine.problems().get("default.t", ""), 2 * HOUR, 5)
    assert await keys(table) == [0]
    rule.withdraw()
    await until(lambda: not engine.problems(), HOUR, 5)
    assert await keys(table) == []


def tag_files(world):
    return [path for path in world.store.files if path.startswith(f"{FOLDER}/tag/")]


@simulated
async def test_an_idle_table_gets_its_automatic_tags_and_closes_in_between(world):
    engine = await world.machine().start()
    await partitioned(engine, {"tag.automatic-creation": "process-time"}, "a")
    await anyio.sleep(60)
    before = len(tag_files(world))
    await until_closed(engine)
    await anyio.sleep(2 * DAY)
    assert len(tag_files(world)) == before + 2


@pytest.mark.parametrize("restarts", [False, True])
@simulated
async def test_a_tag_with_a_time_of_its_own_expires(world, restarts):
    machine = world.machine()
    table = await partitioned(await machine.start(), {}, "a")
    await Tags(table).create("brief", retain="3 h")
    if restarts:
        await machine.stop()
        await machine.start()
    await anyio.sleep(2.9 * HOUR)
    assert tag_files(world)
    await anyio.sleep(0.2 * HOUR)
    assert not tag_files(world)
