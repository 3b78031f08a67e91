"""Tag files, and the versions that an `as_of` names."""

import json
from dataclasses import replace

import anyio
import pytest

from rtd.errors import CorruptionError, InvalidInputError, NotFoundError
from rtd.lake import compaction
from rtd.lake.expiry import ORPHAN_AGE_S, expire, old_files, remove_orphans
from rtd.lake.tags import check_new_name, create_tag, delete_tag, list_tags
from rtd.lake.time_travel import format_time, version_as_of
from rtd.lake.version import FLOOR_PROPERTY, Edit
from rtd.realtime import plan_scan
from rtd.tasks import task_group
from tests.simulation.faults import Fault
from tests.simulation.scenes import EXPIRE_HARD, FOLDER, add, lake_table, staged, until
from tests.simulation.world import simulated
from tests.support.tables import drain, scan, tuples


async def tag(table, name, as_of=None, retain_s=None):
    async with version_as_of(table, as_of or table.version.id) as version:
        return await create_tag(table.files, name, version.snapshot, retain_s)


async def found(table, as_of):
    async with version_as_of(table, as_of) as version:
        return version.id


async def overwrite_and_age(table):
    await add(table, (1, "new"))
    await compaction.everything(table).run()
    await anyio.sleep(2)


async def only_tagged(world, name="old"):
    """A table in which nothing but a tag keeps the row (1, "old") of snapshot 2."""
    table = await lake_table(world, EXPIRE_HARD)
    await add(table, (1, "old"))
    await tag(table, name)
    await overwrite_and_age(table)
    assert await expire(table) > 2
    return table


async def history(world, count):
    """Snapshots that lie a minute apart, and their times by id."""
    table = await lake_table(world, EXPIRE_HARD)
    times = {}
    for _ in range(count):
        version = await table.commit(table.version, Edit("COMPACT", properties={FLOOR_PROPERTY: "0"}))
        times[version.id] = version.snapshot.time_ms
        await anyio.sleep(60)
    return table, times


async def edit_json(table, path, **members):
    storage = table.files.storage
    await storage.write(path, json.dumps(json.loads(await storage.read(path)) | members).encode())


@pytest.mark.parametrize(
    "name",
    [
        *("7", "20261228", "2026-12-28", "2026.12.28", "2026-12-28T10", "20261228T101500Z", "1-2-2026", "28-Dec-2026"),
        *("", " ", "..", "../x", "a/b", "a\\b", "a\0", "a\n", "tag:x", "-x", "é", "\ud800", "x" * 201),
    ],
)
def test_a_name_that_is_ambiguous_or_unsafe_is_refused(name):
    with pytest.raises(InvalidInputError, match="cannot name a tag"):
        check_new_name(name)


@pytest.mark.parametrize("name", ["v1.2", "before_load", "2026-12-28-backup", "2026-Q4", "1.0", "x" * 200])
def test_usual_names_are_taken(name):
    check_new_name(name)


@simulated
async def test_a_tag_is_its_snapshot_with_the_members_that_rtd_does_not_model(world):
    table = await lake_table(world)
    await add(table, (1, "a"))
    await edit_json(table, "snapshot/snapshot-2", nextRowId=5, logOffsets={"0": 3})
    await tag(table, "t")
    stored = json.loads(world.store.read(f"{FOLDER}/tag/tag-t"))
    assert stored == json.loads(world.store.read(f"{FOLDER}/snapshot/snapshot-2"))
    assert await tag(table, "t", 1) is None
    assert [(tag.name, tag.snapshot.id) for tag in await list_tags(table.files)] == [("t", 2)]


@simulated
async def test_a_copy_of_a_tag_outlives_it_and_does_not_inherit_its_retention(world):
    table = await only_tagged(world)
    brief = await tag(table, "brief", "old", retain_s=1.5)
    assert abs(brief.expires_ms - 1500 - table.files.runtime.now_ms()) < 1000
    await delete_tag(table.files, "old")
    assert (await tag(table, "copy", "brief")).expires_ms is None
    assert tuples(await scan(table, as_of="copy")) == [(1, "old")]


@simulated
async def test_listing_skips_folders_and_names_a_damaged_tag_which_can_be_deleted(world):
    table = await only_tagged(world)
    await table.files.storage.write("tag/tag-success-file/old_SUCCESS", b"{}")
    assert len(await list_tags(table.files)) == 1
    await edit_json(table, "tag/tag-old", tagCreateTime=[2026, 13, 1, 0, 0])
    with pytest.raises(CorruptionError, match="tag/tag-old"):
        await list_tags(table.files)
    assert [await delete_tag(table.files, "old") for _ in range(2)] == [True, False]


@simulated
async def test_a_listing_finds_a_tag_that_is_renamed_meanwhile(world):
    table = await only_tagged(world)
    listed = []

    async def list_them():
        listed.extend(await list_tags(table.files))

    async with task_group() as tasks:
        pause = world.inject(Fault.PAUSE, "read.*tag-old")
        tasks.start_soon(list_them)
        await until(lambda: pause.hits)
        await tag(table, "new", "old")
        await delete_tag(table.files, "old")
    assert [tag.name for tag in listed] == ["new"]


@simulated
async def test_a_time_names_the_latest_snapshot_at_or_before_it(world):
    table, times = await history(world, 40)
    for number, time_ms in times.items():
        before = world.store.requests
        assert await found(table, format_time(time_ms)) == number
        assert world.store.requests - before < 15
        assert await found(table, format_time(time_ms + 59_000)) == number
        assert number == 1 or await found(table, format_time(time_ms - 1)) == number - 1
    with pytest.raises(NotFoundError, match=f"oldest that it keeps is 1, of {format_time(times[1])}"):
        await found(table, format_time(times[1] - 1))


@simulated
async def test_a_time_is_in_utc_unless_it_has_a_zone(world):
    table, _ = await history(world, 4)  # The simulation begins at 08:00 UTC.
    for text in ("2027-01-15T08:01:30", "2027-01-15 08:01:30Z", "2027-01-15T10:01:30.123456789+02:00"):
        assert await found(table, text) == 2
    assert [await found(table, text) for text in ("20270115T080130Z", "2027-01-15T09")] == [2, 4]


@simulated
async def test_a_plus_sign_that_a_url_has_made_a_space_is_understood(world):
    table, _ = await history(world, 4)
    for text in ("2027-01-15T10:01:30 02:00", "2027-01-15 10:01:30.5 0200", "2027-01-15T10:01:59 02"):
        assert await found(table, text) == 2


@simulated
async def test_a_tag_serves_a_time_only_if_no_snapshot_can_have_come_between(world):
    table, times = await history(world, 6)
    for number in (1, 2, 5):
        await tag(table, f"v{number}", number)
    assert await expire(table) == 5
    assert [await found(table, format_time(times[number] + 5)) for number in (1, 5, 6)] == [1, 5, 6]
    for number in (2, 3, 4):
        with pytest.raises(NotFoundError, match="the last tag before that time is 'v2'"):
            await found(table, format_time(times[number] + 5))


@simulated
async def test_digits_are_an_id_and_an_existing_tag_wins_over_a_time(world):
    table, _ = await history(world, 3)
    for name in ("2", "20270116", "2027-01-16"):
        await tag(table, name, 1)
    asked = {2: 2, "2": 2, "tag:2": 1, "tag:20270116": 1, "2027-01-16": 1, "2027-01-17": 3}
    assert {as_of: await found(table, as_of) for as_of in asked} == asked
    with pytest.raises(NotFoundError, match="write tag:20270116"):
        await found(table, "20270116")


@simulated
async def test_a_wrong_as_of_is_refused_and_leaves_no_pin(world):
    table, _ = await history(world, 1)
    for as_of in ("", "tag:", "../../x", "a\0", True, -1, 1.0, 10**5000, "9" * 5000, "2026-02-30", "12:00"):
        with pytest.raises(InvalidInputError, match="as_of"):
            await found(table, as_of)
    for as_of in (0, 9, "9" * 200, "nope", "tag:2027-01-16", "0001-01-01T00:00+23:00"):
        with pytest.raises(NotFoundError):
            await found(table, as_of)
    for other in ({"committed": True}, {"snapshot_id": 1}, {"up_to": 1}):
        with pytest.raises(InvalidInputError, match="not both"):
            await plan_scan(table, as_of=1, **other)
    assert table.oldest_pin is None


@simulated
async def test_time_travel_includes_the_level_0_that_other_engines_skip(world):
    table = await lake_table(world)
    await table.commit(table.version, await staged(table, (1, "a")))
    assert tuples(await scan(table, as_of=1)) == [(1, "a")]
    assert tuples(await scan(table, snapshot_id=1, committed=True)) == []


@simulated
async def test_a_snapshot_that_brought_a_schema_is_read_with_it(world):
    table = await lake_table(world)
    await add(table, *((key, "a") for key in range(20)))
    key, value = table.schema.fields
    options = {**table.schema.raw_options, "bucket": "8"}
    schema = replace(table.schema, id=1, fields=(key, replace(value, name="w")), raw_options=options)
    await table.commit(table.version, Edit("OVERWRITE", schema=schema))
    assert (await scan(table, as_of=2)).column_names == ["k", "v"]
    # The files are still in one bucket, and the schema says eight.
    rows = await scan(table, as_of=3, where="k IN (3, 4)")
    assert rows.to_pylist() == [{"k": 3, "w": "a"}, {"k": 4, "w": "a"}]


@simulated
async def test_a_tag_and_its_id_are_read_after_the_snapshot_has_expired(world):
    table = await only_tagged(world)
    for as_of in ("old", 2):
        assert tuples(await scan(await lake_table(world), as_of=as_of)) == [(1, "old")]
    with pytest.raises(NotFoundError, match="expired"):
        await scan(table, as_of=1)


@simulated
async def test_the_sweep_takes_a_deleted_tags_files_only_when_its_readers_are_done(world):
    table = await only_tagged(world)
    await anyio.sleep(ORPHAN_AGE_S + 1)
    async with await plan_scan(table, as_of="old") as plan:
        await delete_tag(table.files, "old")
        assert await remove_orphans(table, await old_files(table.files)) == 0
        assert tuples(await drain(plan)) == [(1, "old")]
    assert await remove_orphans(table, await old_files(table.files)) > 0
    assert sum(path.endswith(".parquet") for path in world.store.files) == 1


@simulated
async def test_an_expiry_under_way_spares_the_reader_of_a_tag_that_is_then_deleted(world):
    table = await lake_table(world, EXPIRE_HARD)
    await add(table, (1, "old"))
    await tag(table, "old")
    await overwrite_and_age(table)
    async with task_group() as tasks:
        pause = world.inject(Fault.PAUSE, "list.*/tag")
        tasks.start_soon(expire, table)
        await until(lambda: pause.hits)
        plan = await plan_scan(table, as_of="old")
        await delete_tag(table.files, "old")
    async with plan:
        assert tuples(await drain(plan)) == [(1, "old")]
    assert world.store.read(f"{FOLDER}/snapshot/snapshot-2")
