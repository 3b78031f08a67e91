"""What the engine tells of its tables from memory: which there are, and how many rows they have."""

from dataclasses import replace

import anyio
import pytest

from rtd.engine.roster import Roster
from rtd.errors import CorruptionError, NotFoundError, UnavailableError
from rtd.lake.bucket_reader import count_from_metadata
from tests.simulation.scenes import FOLDER, appending, batch, foreign_commit, keyed, keys, lake_table, until
from tests.simulation.world import simulated

HOUR = 3600


def rows_between(start, stop):
    return batch(*((key, "a") for key in range(start, stop)))


def known(engine):
    return {table.name: table.unreadable for table in engine.known_tables()}


@pytest.mark.parametrize(
    ("options", "is_told_after_each_commit"),
    [
        ({}, True),
        ({"bucket": "3"}, True),
        ({"merge-engine": "first-row", "ignore-delete": "true"}, True),
        ({"deletion-vectors.enabled": "false"}, False),
        ({"sequence.field": "v"}, False),
        ({"merge-engine": "partial-update", "partial-update.remove-record-on-delete": "true"}, False),
    ],
)
@simulated
async def test_live_rows_are_those_of_a_scan_or_are_not_told(world, options, is_told_after_each_commit):
    table = await keyed(await world.machine().start(), options)
    for start, stop, delete in [(0, 30, False), (20, 40, False), (5, 15, True), (38, 50, True), (10, 12, False)]:
        await table.write(rows_between(start, stop), delete=delete)
        assert (await table.describe())["live_rows"] in (None, await table.count())
        await table.commit()
        told = (await table.describe())["live_rows"]
        assert told == await table.count() or (told is None and not is_told_after_each_commit)

    await table.compact()
    description = await table.describe()
    assert description["live_rows"] == description["stored_rows"] == await table.count()


@simulated
async def test_an_append_table_tells_its_live_rows_at_every_moment(world):
    machine = world.machine(commit_interval_s=1)
    engine = await machine.start()
    table = await appending(engine)
    await table.write(rows_between(0, 10))
    description = await table.describe()
    while description["committed_offset"] < 10:
        assert description["live_rows"] == 10
        await anyio.sleep(0.001)
        description = await engine.describe_if_open("t")

    await foreign_commit(world, (10, "spark"))
    await anyio.sleep(10)
    await table.write(rows_between(11, 13))
    assert (await table.describe())["live_rows"] == 13
    await table.truncate()
    await table.write(rows_between(0, 2))
    table = await (await machine.restart()).table("t")
    assert (await table.describe())["live_rows"] == 2


@simulated
async def test_a_deletion_vector_of_unknown_size_leaves_the_live_rows_untold(world):
    table = await keyed(await world.machine().start())
    await table.commit_write(await table.write(rows_between(0, 10)))
    await table.commit_write(await table.write(rows_between(0, 3), delete=True))
    versions = await lake_table(world)
    (bucket,) = versions.version.buckets.values()
    assert count_from_metadata(versions.schema, bucket, {}) == 7

    (index,) = bucket.indexes
    ranges = {name: place._replace(dead_rows=None) for name, place in index.ranges.items()}
    assert count_from_metadata(versions.schema, replace(bucket, indexes=(replace(index, ranges=ranges),)), {}) is None


@simulated
async def test_a_watched_table_closes_and_stays_known(world):
    engine = await world.machine().start()
    table = await keyed(engine)
    await table.commit_write(await table.write(rows_between(0, 3)))
    with anyio.fail_after(3 * HOUR):
        while description := await engine.describe_if_open("t"):
            assert description["live_rows"] == 3
            await anyio.sleep(30)
    requests = world.store.requests
    assert [(table.name, table.rows_written) for table in engine.known_tables()] == [("default.t", 3)]
    assert await engine.describe_if_open("t") is None
    assert world.store.requests == requests


@simulated
async def test_a_table_that_another_has_dropped_is_forgotten_at_its_next_use(world):
    engine = await world.machine().start()
    table = await keyed(engine)
    await (await world.machine("b").start()).drop_table("t")
    assert known(engine) == {"default.t": None}
    with pytest.raises(NotFoundError):
        await keys(table)
    await until(lambda: known(engine) == {})


@simulated
async def test_an_unreadable_table_is_known_as_such_until_it_is_dropped(world):
    await lake_table(world)
    world.store.write(f"{FOLDER}/schema/schema-0", b"damaged")
    engine = await world.machine().start()
    with pytest.raises(CorruptionError):
        await engine.table("t")
    await engine.list_tables()
    assert "schema" in known(engine)["default.t"]
    await engine.drop_table("t")
    assert known(engine) == {}


@simulated
async def test_an_outage_does_not_make_a_table_of_a_misspelt_name(world):
    await lake_table(world)
    machine = world.machine()
    engine = await machine.start()
    await engine.list_tables()
    machine.is_cut_off = True
    for name in ("t", "misspelt"):
        with pytest.raises(UnavailableError):
            await engine.table(name)
    assert list(known(engine)) == ["default.t"]
    assert "cannot read" in known(engine)["default.t"]

    machine.is_cut_off = False
    await engine.table("t")
    assert known(engine) == {"default.t": None}


@simulated
async def test_a_slow_listing_does_not_undo_what_happened_meanwhile(world):
    roster = Roster()

    async def list_names():
        roster.note_gone("dropped")
        roster.note_present("made")
        return ["dropped", "kept"]

    await roster.relist(list_names)
    assert roster.tables.keys() == {"kept", "made"}
